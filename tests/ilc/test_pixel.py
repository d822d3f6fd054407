"""The pixel ILC and the choice of its fit mask."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import deepsep
from benchmarks.real_wmap import compute_rms_from_commander
from benchmarks.shared import COMMON_MASK, WMAP_FILES
from deepsep.ilc.pixel import compute_brightness, compute_default_pixel_ilc, compute_pixel_ilc
from deepsep.ilc.solver import compute_ilc_weights
from deepsep.sky.responses import compute_band_response
from deepsep.sky.signal_free import apply_band_response, build_low_foreground_mask


@given(st.integers(1, 9), st.integers(0, 2**32))
def test_weights_match_closed_form_over_eight_orders_of_magnitude(band_count, seed):
    rng = np.random.default_rng(seed)
    covariance = np.atleast_2d(np.cov(rng.normal(size=(band_count, 50))))
    response, scale = rng.uniform(0.5, 2, band_count), 10 ** rng.uniform(-4, 4, band_count)
    expected = np.linalg.solve(covariance, response)
    actual = compute_ilc_weights(covariance * np.outer(scale, scale), response * scale) * scale
    np.testing.assert_allclose(actual, expected / (expected @ response), atol=1e-9)


def test_pixel_ilc_removes_fixed_sed_foregrounds_without_noise(small_sky, rng):
    cmb = small_sky.truth - small_sky.truth.mean(dtype=float)
    templates = rng.normal(size=(2, len(cmb)))
    templates -= np.outer(templates @ cmb, cmb) / (cmb @ cmb)
    sky = replace(small_sky.sky, uk_cmb=cmb + 1e3 * rng.uniform(size=(5, 2)) @ templates)
    np.testing.assert_allclose(compute_pixel_ilc(sky, sky.valid).cmb, cmb, atol=1e-3)


def test_low_resolution_band_reduces_pixel_ilc_error():
    labeled_sky = deepsep.simulate_sky(
        bands=["30", "70", "100"], nside=256, fwhm_arcmin=26, cosmologies=1
    )
    sky, mask = labeled_sky.sky, build_low_foreground_mask(labeled_sky.sky)
    assert sky.has_grid_beam.tolist() == [False, True, True]
    high_resolution_only = replace(
        sky, uk_cmb=sky.uk_cmb[1:], bands=sky.bands[1:], beams=sky.beams[1:]
    )
    errors = [
        (compute_pixel_ilc(input_sky, mask).cmb - labeled_sky.truth)[mask].std()
        for input_sky in (sky, high_resolution_only)
    ]
    assert errors[0] < 0.95 * errors[1]


def test_low_foreground_mask_does_not_depend_on_cmb(small_sky, rng):
    sky = small_sky.sky
    injected_sky = replace(sky, uk_cmb=sky.uk_cmb + rng.normal(0, 500, len(sky.valid)))
    np.testing.assert_array_equal(
        build_low_foreground_mask(injected_sky), build_low_foreground_mask(sky)
    )
    assert build_low_foreground_mask(sky).mean() == pytest.approx(0.75, abs=0.001)


def test_pixel_ilc_of_real_wmap_has_known_rms_from_commander(shared):
    result = deepsep.separate_cmb(
        WMAP_FILES, method="ilc", instrument="wmap-1deg", mask=COMMON_MASK
    )
    assert compute_rms_from_commander(result.cmb)[0] == pytest.approx(6.78, abs=0.01)


def test_pixel_ilc_of_real_wmap_needs_no_mask(shared):
    result = deepsep.separate_cmb(WMAP_FILES, method="ilc", instrument="wmap-1deg")
    assert compute_rms_from_commander(result.cmb)[0] < 1.05 * 6.78


@pytest.mark.parametrize("fwhm_arcmin", [10, 4.3])  # six bands resolve 10, and one 4.3
def test_brightness_does_not_depend_on_y(hfi, hfi_patch, fwhm_arcmin):
    sky, response = hfi_patch.sky.smooth_to_fwhm(fwhm_arcmin), compute_band_response("y", hfi)
    sky = replace(sky, uk_cmb=sky.uk_cmb.astype(float))
    injected_sky = replace(
        sky, uk_cmb=sky.uk_cmb + apply_band_response(sky, 20 * hfi_patch.truth, response)
    )
    expected = compute_brightness(sky, response)
    np.testing.assert_allclose(compute_brightness(injected_sky, response), expected, 1e-3, 1e-3)


def test_default_fit_mask_excludes_galactic_plane_for_y(hfi):
    labeled_sky = deepsep.simulate_sky(signal="y", instrument="planck-hfi", nside=64, cosmologies=1)
    sky, response = labeled_sky.sky, compute_band_response("y", hfi)
    mask = sky.build_high_latitude_mask()
    default_rms, masked_rms, full_sky_rms = (
        (result.values - labeled_sky.truth)[mask].std()
        for result in (
            deepsep.separate_y(sky, method="ilc", instrument="planck-hfi"),
            compute_pixel_ilc(sky, mask, response),
            compute_pixel_ilc(sky, sky.valid, response),
        )
    )
    assert default_rms < 1.3 * masked_rms < full_sky_rms


def test_default_fit_mask_excludes_bright_strip_on_image(hfi, hfi_patch, rng):
    sky, response = hfi_patch.sky.smooth_to_fwhm(10), compute_band_response("y", hfi)
    strip = np.arange(sky.geometry.size) < 1500
    contaminated = replace(sky, uk_cmb=sky.uk_cmb + strip * rng.normal(0, 1e3, sky.uk_cmb.shape))
    clean_result, contaminated_result = (
        compute_default_pixel_ilc(input_sky, response[None], target="y")
        for input_sky in (sky, contaminated)
    )
    assert clean_result.weights == compute_pixel_ilc(sky, sky.valid, response).weights
    errors = [
        (result.values - hfi_patch.truth)[~strip].std()
        for result in (contaminated_result, clean_result)
    ]
    assert errors[0] < 1.05 * errors[1]


def test_default_fit_keeps_all_pixels_if_weights_clean_the_plane():
    sky = deepsep.simulate_sky(instrument="planck", nside=32, cosmologies=1).sky
    assert compute_brightness(sky, np.ones(9)).mean() > 100
    result = compute_default_pixel_ilc(sky, np.ones((1, 9)), target="cmb")
    assert result.weights == compute_pixel_ilc(sky, sky.valid).weights
