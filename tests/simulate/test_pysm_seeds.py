"""PySM's components with random draws, on small local templates."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import healpy as hp
import numpy as np
import pytest
from astropy.io import fits

import deepsep
from deepsep.datasets.skies import build_simulator
from deepsep.io.pysm import read_pysm_components
from deepsep.io.training_config import load_cmb_config
from deepsep.simulate.pysm import draw_pysm_galaxy, serialize_pysm_components
from deepsep.sky.sphere import Sphere

NSIDE, LMAX = 8, 20

REALIZATION = """
largescale_alm = "log_amplitude.fits"
amplitude_modulation_temp_alm = "one.fits"
amplitude_modulation_pol_alm = "one.fits"
small_scale_cl = "amplitude_cl.fits"
"""
# The classes and keys of the presets d6, d11 and s6.
TABLES = {
    "d6": """
class = "DecorrelatedModifiedBlackBody"
correlation_length = 5.0
map_I = "dust.fits"
map_Q = "dust.fits"
map_U = "dust.fits"
freq_ref_I = "545 GHz"
freq_ref_P = "353 GHz"
map_mbb_index = 1.6
map_mbb_temperature = 20
unit_mbb_temperature = "K"
""",
    "d11": f"""
class = "ModifiedBlackBodyRealization"
freq_ref = "353 GHz"
largescale_alm_mbb_index = "one.fits"
small_scale_cl_mbb_index = "index_cl.fits"
largescale_alm_mbb_temperature = "temperature.fits"
small_scale_cl_mbb_temperature = "temperature_cl.fits"
{REALIZATION}""",
    "s6": f"""
class = "PowerLawRealization"
freq_ref = "23 GHz"
largescale_alm_pl_index = "zero.fits"
small_scale_cl_pl_index = "index_cl.fits"
{REALIZATION}""",
    "fixed": """
class = "PowerLaw"
map_I = "dust.fits"
freq_ref_I = "23 GHz"
map_pl_index = -3.1
has_polarization = false
""",
}


@pytest.fixture
def write_components(tmp_path, write_map):
    def set_unit(path, unit):
        with fits.open(path, "update") as hdus:
            for hdu in hdus[1:]:
                hdu.header["TUNIT1"] = unit

    for name, levels, unit in [
        ("log_amplitude", [5, 0, 0], "uK_RJ"),
        ("one", [1], "1"),
        ("zero", [0], "1"),
        ("temperature", [20], "K"),
    ]:
        alm = np.zeros((len(levels), hp.Alm.getsize(LMAX)), complex)
        alm[:, 0] = np.sqrt(4 * np.pi) * np.array(levels)
        hp.write_alm(path := tmp_path / f"{name}.fits", list(alm))
        set_unit(path, unit)
    spectrum = np.full(LMAX + 1, 1e-4)
    for name, spectra, unit in [
        ("amplitude_cl", [spectrum] * 3 + [0 * spectrum], "uK_RJ2"),
        ("index_cl", spectrum, "1"),
        ("temperature_cl", spectrum, "K2"),
    ]:
        hp.write_cl(path := tmp_path / f"{name}.fits", spectra)
        set_unit(path, unit)
    write_map("dust.fits", np.linspace(100, 300, 12 * NSIDE**2), "uK_RJ")

    def write_toml(*names, extra_keys=""):
        text = "".join(f"[{name}]{TABLES[name]}" for name in names)
        (path := tmp_path / "galaxy.toml").write_text(text + extra_keys)
        return path

    return write_toml


def build_emission(path, seed):
    components = serialize_pysm_components(read_pysm_components(path)[0], (), download=False)
    return draw_pysm_galaxy(components, Sphere(NSIDE), np.random.default_rng(seed))


@pytest.mark.parametrize("name", ["d6", "d11", "s6"])
def test_pysm_draws_depend_only_on_the_generator(write_components, name):
    from pysm3.sky import PRESET_MODELS

    path = write_components(name)
    assert read_pysm_components(path)[0][name]["class"] == PRESET_MODELS[name]["class"]
    first, repeated, other = (build_emission(path, seed) for seed in (1, 1, 2))
    expected = [first(ghz) for ghz in (30, 150)]
    np.testing.assert_array_equal([repeated(ghz) for ghz in (150, 30)][::-1], expected)
    assert np.abs(other(150) / first(150) - 1).max() > 0.01


@pytest.mark.parametrize(("name", "seeds"), [("d11", [8192, 777, 888]), ("s6", [555, 444])])
def test_explicit_seeds_reproduce_pysm_realization(write_components, name, seeds):
    import pysm3

    path, ghz = write_components(name, extra_keys=f"seeds = {seeds}"), np.exp(4.5)
    sky = pysm3.Sky(nside=NSIDE, component_config=read_pysm_components(path)[0])
    expected = sky.get_emission(ghz * pysm3.units.GHz)[0].value
    for seed in (1, 2):
        np.testing.assert_allclose(build_emission(path, seed)(ghz), expected, rtol=1e-5)


def test_fixed_and_random_components_are_summed(write_components):
    total, fixed, random = (
        build_emission(write_components(*names), 1)(70)
        for names in (["fixed", "s6"], ["fixed"], ["s6"])
    )
    np.testing.assert_allclose(total, fixed + random, rtol=1e-5)


def test_skies_repeat_across_threads_and_keep_the_global_generator(write_components):
    keywords = {"instrument": "wmap-1deg", "nside": NSIDE, "cosmologies": 1, "seed": 3}
    keywords["pysm_file"] = write_components(*TABLES)

    def simulate_bands(index):
        return deepsep.simulate_sky(index, **keywords).sky.uk_cmb

    expected = [simulate_bands(index) for index in range(3)]
    np.random.standard_normal()  # noqa: NPY002
    state = pickle.dumps(np.random.get_state())  # noqa: NPY002
    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_array_equal(list(pool.map(simulate_bands, [2, 1, 0]))[::-1], expected)
    assert pickle.dumps(np.random.get_state()) == state  # noqa: NPY002


def test_seed_and_sky_index_both_change_the_galaxy(write_components):
    path, galaxies = write_components("d11"), []
    for seed, index in [(0, 0), (0, 1), (1, 0)]:
        simulator = build_simulator(
            load_cmb_config(pysm_file=path, seed=seed, cosmologies=1), NSIDE
        )
        galaxies.append(simulator.draw_background_components(index, Sphere(NSIDE)).continua[0](353))
    assert np.abs(np.corrcoef(galaxies)[np.triu_indices(3, 1)]).max() < 0.3
