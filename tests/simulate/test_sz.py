"""The pressure profile, the halo population, the SZ sky and signal injection."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.ndimage
from scipy.integrate import quad

from benchmarks.shared import PSZ2
from deepsep.io.catalog.reader import read_catalog
from deepsep.simulate.halos import draw_halos
from deepsep.simulate.inject import SignalPatch, inject_signal
from deepsep.simulate.sz import draw_sz_templates
from deepsep.sky import pressure
from deepsep.sky.beams import ARCMIN, Beam
from deepsep.sky.plane import Plane
from deepsep.sky.sphere import Sphere


def test_y_profile_equals_line_of_sight_integral():
    compute_pressure = pressure.UNIVERSAL_PROFILE.compute_pressure

    def integrate_line_of_sight(radius):
        half_length = np.sqrt(25 - radius**2)
        return 2 * quad(lambda depth: compute_pressure(np.hypot(radius, depth)), 0, half_length)[0]

    volume_integral = quad(lambda r: 4 * np.pi * r**2 * compute_pressure(r), 0, 5)[0]
    radii = np.array([0.3, 1, 2, 3.5])
    expected = [integrate_line_of_sight(radius) / volume_integral / 20**2 for radius in radii]
    np.testing.assert_allclose(pressure.compute_y_profile(20 * radii, 20, 0.6), expected, rtol=0.01)


@pytest.mark.parametrize("theta500_arcmin", [0.05, 2, 50])
def test_smoothed_y_profile_integrates_to_one(theta500_arcmin):
    radii = np.linspace(0, 300, 30000)
    profile = pressure.compute_y_profile(radii, theta500_arcmin, 10)
    assert np.trapezoid(2 * np.pi * radii * profile, radii) == pytest.approx(1, abs=0.003)


def test_scaling_relation_and_halo_counts_agree_with_psz2(shared, rng):
    catalog = read_catalog(PSZ2)
    has_mass = ~np.isnan(catalog.m500_msun)
    expected_y = pressure.compute_expected_y_arcmin2(
        catalog.m500_msun[has_mass], catalog.redshift[has_mass]
    )
    y_ratio = catalog.listed_y_arcmin2[has_mass] / expected_y
    assert np.median(y_ratio) == pytest.approx(1.1, abs=0.35)
    bright_counts = [
        np.sum(draw_halos(0.83 * 4 * np.pi, rng, max_count=10**5).y_arcmin2 > 0.01)
        for _ in range(9)
    ]
    assert 0.4 < np.median(bright_counts) / np.sum(expected_y > 0.01) < 3


@pytest.mark.parametrize("geometry", [Sphere(64), Plane.build_square(128, 3)])
def test_y_is_skewed_and_correlated_with_halo_emission(geometry, rng):
    templates = draw_sz_templates(geometry, rng, correlated=True)
    y, infrared, radio = (geometry.synthesize_maps(modes) for modes, _ in templates)
    assert np.mean((y - y.mean()) ** 3) > y.std() ** 3
    assert np.corrcoef(y, infrared)[0, 1] > 0.1
    assert np.corrcoef(y, radio)[0, 1] > 0


def test_inject_signal_applies_each_band_beam_and_crops_valid_pixels(hfi_patch, rng):
    plane = hfi_patch.sky.geometry
    valid = rng.uniform(size=plane.size) > 0.2
    beams = tuple(Beam(fwhm_arcmin=beam.fwhm_arcmin) for beam in hfi_patch.sky.beams)
    background = replace(hfi_patch.sky, uk_cmb=np.zeros((6, plane.size)), valid=valid, beams=beams)
    y = scipy.ndimage.gaussian_filter(rng.normal(size=plane.shape), 2)
    signal_patch = SignalPatch(y.reshape(1, -1), np.arange(1.0, 7)[None])
    result = inject_signal(background, signal_patch, fwhm_arcmin=10, corner=(30, 50), side=32)
    maps = [*result.sky.uk_cmb, result.truth]
    fwhms_arcmin = [*(beam.fwhm_arcmin for beam in beams), 10]
    for actual, fwhm_arcmin, response in zip(maps, fwhms_arcmin, [*range(1, 7), 1], strict=True):
        smoothed_y = scipy.ndimage.gaussian_filter(y, fwhm_arcmin / 2.3548 / 2.5)
        expected = response * smoothed_y[30:62, 50:82]
        np.testing.assert_allclose(actual, expected.ravel(), atol=0.01 * expected.std())
    assert result.sky.valid.tolist() == plane.to_image(valid)[30:62, 50:82].ravel().tolist()
    center = plane.coordinates_to_vectors(np.array(45.5), np.array(65.5))
    assert np.linalg.norm(result.sky.geometry.compute_bounding_cap()[0] - center) < 0.01 * ARCMIN
