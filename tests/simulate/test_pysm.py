"""PySM 3 as the source of Galactic emission, with local templates."""

import healpy as hp
import numpy as np
import pytest

import deepsep
from deepsep.datasets.skies import build_simulator
from deepsep.io.training_config import load_sz_config
from deepsep.simulate.pysm import draw_pysm_galaxy
from deepsep.sky.plane import Plane
from deepsep.sky.sed import compute_modified_blackbody_sed
from deepsep.sky.sphere import Sphere

X, _, Z = hp.pix2vec(16, np.arange(3072))
DUST, SYNCHROTRON = 300 * (1.2 - Z**2), 200 * (2 + X)

COMPONENTS = """
[dust]
class = "ModifiedBlackBody"
map_I = "dust.fits"
freq_ref_I = "353 GHz"
freq_ref_P = "353 GHz"
map_mbb_index = 1.6
map_mbb_temperature = 20
unit_mbb_temperature = "K"
map_Q = "dust.fits"
map_U = "dust.fits"

[synchrotron]
class = "PowerLaw"
map_I = "synchrotron.fits"
freq_ref_I = "23 GHz"
map_pl_index = -3.1
has_polarization = false
"""


@pytest.fixture
def pysm_path(tmp_path, write_map):
    write_map("dust.fits", DUST, "uK_RJ")
    write_map("synchrotron.fits", SYNCHROTRON, "uK_RJ")
    (path := tmp_path / "galaxy.toml").write_text(COMPONENTS)
    return path


def test_pysm_galaxy_reproduces_template_seds_on_sphere_and_patch(pysm_path):
    components = build_simulator(load_sz_config(pysm_file=pysm_path), 16).pysm_components
    emission = draw_pysm_galaxy(components, Sphere(16), np.random.default_rng(0))
    pivot_sed = compute_modified_blackbody_sed(353, 1.6, 20, 353)
    for ghz in (22.8, 41.3, 100, 217.5, 857):
        dust_sed = compute_modified_blackbody_sed(ghz, 1.6, 20, 353) / pivot_sed
        expected = DUST * dust_sed + SYNCHROTRON * (ghz / 23) ** -3.1
        np.testing.assert_allclose(emission(ghz), expected, rtol=1e-3)
    patch = Plane.build_square(16, 3).with_center(*hp.pix2ang(16, 700, lonlat=True))
    patch_emission = draw_pysm_galaxy(components, patch, np.random.default_rng(0))
    np.testing.assert_allclose(patch_emission(23), emission(23)[700], rtol=1e-4)


def test_pysm_share_replaces_only_the_galaxy(pysm_path):
    keywords = {"instrument": "wmap-1deg", "nside": 16, "cosmologies": 1, "point_sources": False}
    nominal = deepsep.simulate_sky(**keywords)
    with_pysm, without_pysm = (
        deepsep.simulate_sky(**keywords, pysm_file=pysm_path, pysm_share=fraction)
        for fraction in (1, 0)
    )
    np.testing.assert_array_equal(without_pysm.sky.uk_cmb, nominal.sky.uk_cmb)
    np.testing.assert_array_equal(with_pysm.truth, nominal.truth)
    slope = np.polyfit(SYNCHROTRON, with_pysm.sky.uk_cmb[0] - with_pysm.truth, 1)[0]
    assert slope == pytest.approx(1.07, abs=0.07)


def test_invalid_pysm_config_raises_offline(pysm_path, cli, tmp_path, write_map, monkeypatch):
    monkeypatch.setattr("socket.getaddrinfo", lambda *args: pytest.fail(f"looked up {args}"))
    write_map("partial.map", np.where(Z > 0.9, hp.UNSEEN, SYNCHROTRON), "uK_RJ")
    status, output = cli("simulate", "--pysm", "d1,c1", "--out", tmp_path / "skies")
    assert (status, "'c1'" in output) == (2, True)
    for invalid_text, message in [
        (COMPONENTS.replace("dust.fits", "missing.fits"), "no template .*missing.fits"),
        (COMPONENTS.replace("PowerLaw", "Powerlaw"), "Powerlaw"),
        (COMPONENTS.replace("map_pl_index", "index"), "index"),
        (COMPONENTS.replace("has_polarization = false", ""), "needs has_polarization"),
        (COMPONENTS.replace("synchrotron.fits", "partial.map"), "invalid pixels"),
        (COMPONENTS.replace("synchrotron.fits", "pysm_2/absent"), "allow_internet is False"),
        ('class = "PowerLaw"', "a table for each"),
    ]:
        pysm_path.write_text(invalid_text)
        with pytest.raises(deepsep.InputError, match=message):
            deepsep.simulate_sky(nside=16, cosmologies=1, pysm_file=pysm_path)
