"""Uncommon but valid inputs, which the plausibility checks must accept unchanged."""

import healpy as hp
import numpy as np
import pytest

import deepsep
from benchmarks.beam_checks import check_header_beam
from deepsep.io.maps import open_raw_map
from deepsep.preprocess.masks import project_mask
from deepsep.sky.beams import Beam
from deepsep.sky.geometry import regrade_map
from deepsep.sky.plane import Plane
from deepsep.sky.responses import compute_band_response
from deepsep.sky.sphere import Sphere

SPHERE = Sphere(64)
SIN_LATITUDE = SPHERE.compute_unit_vectors()[2]


@pytest.mark.parametrize(
    ("binary", "fwhm_deg"),
    [(SIN_LATITUDE > 0.87, 2), (SIN_LATITUDE > 0.87, 10), (np.abs(SIN_LATITUDE) > 0.34, 5)],
)
def test_smoothed_mask_is_thresholded_at_one_half(binary, fwhm_deg):
    smoothed = hp.smoothing(1.0 * binary, np.radians(fwhm_deg)).clip(0, 1)
    np.testing.assert_array_equal(project_mask(open_raw_map(smoothed), SPHERE), smoothed > 0.5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_zero_region_is_unobserved_after_dipole_removal(dtype, rng):
    is_observed = SIN_LATITUDE > -0.5
    values = hp.remove_dipole(rng.normal(5, 100, SPHERE.size) * is_observed).astype(dtype)
    np.testing.assert_array_equal(np.isfinite(open_raw_map(values).read()), is_observed)
    assert np.isfinite(open_raw_map((3000 * SIN_LATITUDE).astype(dtype)).read()).all()


@pytest.mark.parametrize("spectral_index", [-2, -2.5, -3])
def test_beam_check_accepts_power_law_sky(spectral_index, rng):
    sphere, ell = Sphere(128), np.arange(384).clip(2)
    spectrum = 10 * (ell / 25) ** spectral_index * Beam(fwhm_arcmin=60).compute_window(383) ** 2
    values = sphere.synthesize_maps(sphere.draw_gaussian_modes(spectrum, rng))
    assert check_header_beam(values, sphere, 60, "cmb", np.ones(sphere.size, bool)) is None


def test_separate_y_accepts_simulation_without_cmb(hfi, make_wcs, rng):
    plane = Plane.build_square(128, 1.7)
    radius_arcmin = 1.7 * np.hypot(*(np.indices(plane.shape) - 63.5)).ravel()
    y_map = 1e-4 / (1 + (radius_arcmin / 6) ** 2) ** 1.5
    maps = {}
    for band, response in zip(hfi.bands, compute_band_response("y", hfi), strict=True):
        band_map = regrade_map(response * y_map, Beam(fwhm_arcmin=0), plane, output_beam=band.beam)
        maps[band.name] = plane.to_image(
            band_map + rng.normal(0, band.noise_uk_arcmin / 1.7, plane.size)
        )
    wcs = make_wcs(plane.shape, 1.7)
    result = deepsep.separate_y(maps, method="ilc", instrument=hfi, unit="uK_CMB", wcs=wcs)
    expected = regrade_map(y_map, Beam(fwhm_arcmin=0), plane, output_beam=Beam(fwhm_arcmin=10))
    assert np.std(result.y.ravel() - expected) < 1.5e-6
