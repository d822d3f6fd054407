"""Checks of stated and assumed beams against the power spectrum of a map."""

import healpy as hp
import numpy as np
import pytest
from astropy.io import fits
from hypothesis import given, settings
from hypothesis import strategies as st

import deepsep
from benchmarks.beam_checks import change_beams, check_header_beam, check_instrument_beams
from benchmarks.shared import COMMANDER, COMMON_MASK, MILCA, WMAP_FILES
from deepsep import InputError
from deepsep.sky.beams import Beam
from deepsep.sky.fiducial import compute_fiducial_c_ell
from deepsep.sky.plane import Plane
from deepsep.sky.row_spectra import select_segments
from deepsep.sky.sphere import Sphere

SPHERE, PLANE = Sphere(128), Plane.build_square(300, 2)


def draw_map(geometry, spectrum, fwhm_arcmin, seed=0):
    window = Beam(fwhm_arcmin=fwhm_arcmin).compute_window(len(spectrum) - 1)
    modes = geometry.draw_gaussian_modes(spectrum * window**2, np.random.default_rng(seed))
    return geometry.synthesize_maps(modes)


def check_full_map(values, geometry, fwhm_arcmin, target):
    check_header_beam(values, geometry, fwhm_arcmin, target, np.ones(geometry.size, bool))


@pytest.mark.parametrize(("geometry", "scale"), [(SPHERE, 80), (PLANE, 1000)])
def test_row_power_matches_analytic_projection_of_gaussian_spectrum(geometry, scale):
    spectrum = np.exp(-((np.arange(geometry.lmax + 1) / scale) ** 2) / 2)
    segments = select_segments(np.ones(geometry.size, bool), geometry, "G")
    expected = scale / np.sqrt(2 * np.pi) * np.exp(-((segments.multipoles / scale) ** 2) / 2)
    in_range = segments.multipoles < 2 * scale
    projected = segments.project_spectrum(spectrum)
    np.testing.assert_allclose(projected[in_range], expected[in_range], rtol=0.02)
    power = np.abs(segments.compute_modes(draw_map(geometry, spectrum, 0))) ** 2
    assert np.mean(power / expected, where=in_range) == pytest.approx(1, abs=0.08)


@settings(max_examples=12)
@given(
    fwhm_arcmin=st.floats(1, 300),
    noise_uk=st.sampled_from([0, 3, 30, 300]),
    lmax=st.sampled_from([128, 200, 256, 383]),
    seed=st.integers(0, 1000),
)
def test_true_beam_is_accepted(fwhm_arcmin, noise_uk, lmax, seed):
    values = draw_map(SPHERE, compute_fiducial_c_ell()[: lmax + 1], fwhm_arcmin, seed)
    values += np.random.default_rng(seed).normal(0, noise_uk, SPHERE.size)
    assert check_full_map(values, SPHERE, fwhm_arcmin, "cmb") is None


@pytest.mark.parametrize("fwhm_arcmin", [1, 141, 300, 600, 3600])
def test_cmb_header_beam_in_wrong_unit_is_rejected(fwhm_arcmin, write_map):
    values = draw_map(
        SPHERE, compute_fiducial_c_ell()[:384] * SPHERE.compute_pixel_window(383) ** 2, 60
    )
    path = write_map("cmb.fits", values, cards=[("FWHM", fwhm_arcmin)])
    with pytest.raises(InputError, match=r"keyword FWHM.*--fwhm"):
        deepsep.power_spectrum(path)
    assert deepsep.power_spectrum(path, fwhm_arcmin=60).table.meta["fwhm_arcmin"] == [60]


@pytest.mark.parametrize("fwhm_arcmin", [1 / 6, 30, 600])
def test_y_header_beam_in_wrong_unit_is_rejected(fwhm_arcmin):
    values = draw_map(PLANE, 1e-16 / (100 + np.arange(PLANE.lmax)), 10)
    check_full_map(values, PLANE, 10, "y")
    with pytest.raises(InputError, match="--fwhm"):
        check_full_map(values, PLANE, fwhm_arcmin, "y")


@pytest.mark.parametrize(
    "fwhms_arcmin", [{"V": 25, "W": 24}, {"W": 24}, {"V": 90}, {"V": 120, "W": 120}]
)
def test_assumed_band_beam_mismatch_is_rejected(fwhms_arcmin, wmap, wmap_sky):
    maps = dict(zip(wmap_sky.sky.bands, wmap_sky.sky.uk_cmb, strict=True))
    changed = change_beams(maps, wmap, SPHERE, **fwhms_arcmin)
    options = {"method": "ilc", "instrument": wmap, "unit": "uK", "out_fwhm_arcmin": 120}
    with pytest.raises(InputError, match=r"states no beam.*--fwhm [QVW]=ARCMIN"):
        deepsep.separate_cmb(changed, **options)
    actual = deepsep.separate_cmb(changed, fwhm_arcmin=fwhms_arcmin, **options).cmb
    expected = deepsep.separate_cmb(maps, **options).cmb
    assert np.median(np.abs(actual - expected)) < 0.5


def test_planck_patch_smoothed_to_common_beam_is_rejected(hfi):
    cmb_cl = compute_fiducial_c_ell()
    maps = {band.name: draw_map(PLANE, cmb_cl, 10) for band in hfi.bands[:3]}
    with pytest.raises(InputError, match="--fwhm"):
        check_instrument_beams(maps, hfi, PLANE)
    check_instrument_beams(
        {band.name: draw_map(PLANE, cmb_cl, band.beam.fwhm_arcmin) for band in hfi.bands[:3]},
        hfi,
        PLANE,
    )


def test_real_wmap_at_native_beams_is_rejected(shared, wmap):
    maps = {name: hp.read_map(path, dtype=float) for name, path in WMAP_FILES.items()}
    fwhms_arcmin = {band.name: band.native_beam.fwhm_arcmin for band in wmap.bands}
    options = {"method": "ilc", "instrument": wmap, "unit": "mK", "mask": COMMON_MASK}
    with pytest.raises(InputError, match="--fwhm"):
        deepsep.separate_cmb(change_beams(maps, wmap, SPHERE, **fwhms_arcmin), **options)


def test_real_maps_with_beam_in_wrong_unit_are_rejected(shared, cli, tmp_path, write_map):
    with fits.open(MILCA) as hdus:
        next(hdu for hdu in hdus if hdu.size).header["BMAJ"] = 10
        hdus.writeto(y_path := tmp_path / "y.fits")
    (catalog := tmp_path / "coma.csv").write_text("RA,DEC,theta500\n194.95,27.98,40\n")
    status, output = cli("clusters", y_path, "--catalog", catalog, "--out", tmp_path / "y.ecsv")
    assert (status, "BMAJ" in output, "--fwhm" in output) == (2, True, True)
    cmb_path = write_map("cmb.fits", hp.read_map(COMMANDER), cards=[("FWHM", 1)])
    status, output = cli("spectrum", cmb_path, "--mask", COMMON_MASK, "--out", tmp_path / "cl")
    assert (status, "FWHM" in output, "--fwhm" in output) == (2, True, True)
