"""`preprocess_maps`: units, orderings, the solar dipole, inpainting, masks and invalid inputs."""

import healpy as hp
import numpy as np
import pytest

import deepsep
from deepsep.io.bands import open_bands
from deepsep.io.maps import InputLayout, open_raw_map
from deepsep.preprocess.dipole import detect_dipole
from deepsep.preprocess.pipeline import preprocess_maps
from deepsep.runtime.errors import InputError
from deepsep.sky.instrument import Grid
from deepsep.sky.sphere import Sphere

LON, LAT = hp.pix2ang(16, np.arange(3072), lonlat=True)
DIPOLE = 3366.6 * hp.ang2vec(263.986, 48.247, lonlat=True) @ hp.pix2vec(16, np.arange(3072))


@pytest.fixture
def maps(small_sky):
    return dict(zip(small_sky.sky.bands, small_sky.sky.uk_cmb.astype(float), strict=True))


@pytest.fixture
def preprocess_arrays(wmap):
    """Return a function that preprocesses arrays of WMAP's bands, by default in uK at 10 deg."""

    def preprocess(
        maps, *, mask=None, nside=16, output_fwhm_arcmin=600, nest=False, frame=None, **metadata
    ):
        metadata = {"unit": "uK", "fwhm_arcmin": 600} | metadata
        raw_maps = open_bands(maps, wmap, InputLayout(nest, frame), **metadata)
        grid = Grid(nside=nside, fwhm_arcmin=output_fwhm_arcmin)
        raw_mask = None if mask is None else open_raw_map(mask)
        return preprocess_maps(raw_maps, wmap, grid, mask=raw_mask)

    return preprocess


def test_output_is_independent_of_band_order_unit_and_ordering(preprocess_arrays, maps, small_sky):
    nested_mk = {name.lower(): hp.reorder(maps[name], r2n=True) / 1e3 for name in reversed(maps)}
    sky = preprocess_arrays(nested_mk, unit="mK", nest=True)
    np.testing.assert_allclose(sky.uk_cmb, small_sky.sky.uk_cmb)


@pytest.mark.parametrize("mask", [LAT > -91, LAT > 20, LON < 100])
def test_solar_dipole_is_subtracted_only_if_present(preprocess_arrays, maps, mask):
    expected = preprocess_arrays(maps, mask=mask).uk_cmb
    np.testing.assert_array_equal(expected[0, mask], maps["K"][mask])
    with_dipole = {name: values + DIPOLE for name, values in maps.items()}
    actual = preprocess_arrays(with_dipole, mask=mask).uk_cmb
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_detect_dipole_has_no_false_positive_on_small_discs(wmap_sky, rng):
    values = wmap_sky.sky.uk_cmb[3]
    for center in rng.normal(size=(200, 3)):
        valid = np.zeros(len(values), bool)
        valid[hp.query_disc(128, center, np.radians(rng.uniform(4, 12)))] = True
        assert not detect_dipole({"V": (values, valid, Sphere(hp.npix2nside(len(values))))}, "G")


def test_target_cancels_when_only_one_band_has_the_output_beam(preprocess_arrays, maps, rng):
    undersampled = dict.fromkeys(maps, rng.normal(0, 70, 3072))
    fwhms_arcmin = dict.fromkeys(maps, 59.0) | {"K": 60.0}
    sky = preprocess_arrays(undersampled, fwhm_arcmin=fwhms_arcmin, output_fwhm_arcmin=60)
    assert np.diff(sky.uk_cmb, axis=0).std() < 0.1


def test_invalid_pixels_of_one_band_are_inpainted_in_all_bands(preprocess_arrays, small_sky):
    maps = {name: small_sky.truth.astype(float) for name in small_sky.sky.bands}
    maps["Q"][LAT > 50] = np.nan
    sky = preprocess_arrays(maps, output_fwhm_arcmin=900)
    assert np.abs(np.diff(sky.uk_cmb, axis=0)).max() < 1e-9
    assert not sky.valid[LAT > 48].any()
    assert sky.valid[LAT < 38].all()


def test_smoothing_ignores_masked_pixels(preprocess_arrays, maps):
    mask = np.abs(LAT) > 15
    corrupted = {name: np.where(mask, values, 1e12) for name, values in maps.items()}
    expected = preprocess_arrays(maps, mask=mask, output_fwhm_arcmin=900).uk_cmb
    actual = preprocess_arrays(corrupted, mask=mask, output_fwhm_arcmin=900).uk_cmb
    np.testing.assert_array_equal(actual, expected)


def test_amplitude_check_accepts_galactic_plane_survey():
    sky = deepsep.simulate_sky(nside=64, cosmologies=1).sky
    mask = np.abs(hp.pix2ang(64, np.arange(49152), lonlat=True)[1]) < 3
    result = deepsep.separate_cmb(sky, method="ilc", instrument="planck", mask=mask)
    np.testing.assert_array_equal(np.isfinite(result.cmb), mask)


def test_mask_may_be_uint8_apodized_or_at_another_nside(preprocess_arrays, maps):
    expected = LAT > 10
    for mask in (hp.ud_grade(expected * 1.0, 64).astype(np.uint8), 0.2 + 0.7 * expected):
        np.testing.assert_array_equal(preprocess_arrays(maps, mask=mask).valid, expected)


@pytest.mark.parametrize(
    ("corrupt", "options", "message"),
    [
        (lambda maps: maps.pop("Q"), {}, "Missing band Q"),
        (None, {"unit": None}, "states no unit"),
        (None, {"unit": "counts"}, "not known"),
        (None, {"fwhm_arcmin": 700}, "700 arcmin, too coarse"),
        (
            None,
            {"fwhm_arcmin": 200, "output_fwhm_arcmin": 200, "nside": 32},
            "nside 16, too coarse",
        ),
        (lambda maps: maps.update(V=maps["V"] * 1e3), {}, "Band V .* unit looks wrong"),
        (lambda maps: maps.update(W=maps["W"] / 1e3), {}, "Band W .* unit looks wrong"),
        (lambda maps: maps.update(K=maps["Ka"], Ka=maps["K"]), {}, "swapped"),
        (lambda maps: maps.update(K=maps["K"] * np.nan), {}, "no valid pixel"),
        (
            lambda maps: maps.update(K=maps["Ka"], Ka=maps["K"]),
            {"mask": np.abs(LAT) > 15},
            "swapped",
        ),
        (lambda maps: maps.update(V=0 * maps["V"]), {}, "Band V is constant"),
        (lambda maps: maps.update(V=maps["V"] + DIPOLE), {}, "Band V contains the solar dipole"),
        (None, {"mask": LAT > 0, "frame": "C"}, "frames differ"),
        (None, {"mask": np.zeros(768)}, "empty"),
        (None, {"mask": LAT}, "no mask"),
    ],
)
def test_invalid_input_raises_with_its_cause(preprocess_arrays, maps, corrupt, options, message):
    if corrupt:
        corrupt(maps)
    with pytest.raises(InputError, match=message):
        preprocess_arrays(maps, **options)
