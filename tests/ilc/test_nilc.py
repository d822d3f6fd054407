"""The weight solver, the needlet windows and the needlet ILC."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import deepsep
from benchmarks import real_wmap
from benchmarks.shared import COMMON_MASK, WMAP_FILES
from deepsep.ilc import needlets
from deepsep.ilc.nilc import NilcConfig, compute_needlet_ilc
from deepsep.ilc.pixel import compute_pixel_ilc
from deepsep.ilc.solver import compute_ilc_weights
from deepsep.sky.responses import compute_band_response
from deepsep.sky.signal_free import apply_band_response, build_low_foreground_mask
from deepsep.validation.injected_signals import draw_gaussian_clusters, draw_gaussian_signal
from deepsep.validation.scores import measure_response, score_map


@given(st.integers(0, 1000), st.integers(1, 3))
def test_constrained_weights_match_closed_form(seed, component_count):
    rng = np.random.default_rng(seed)
    maps = rng.normal(size=(4, 5, 30)) * 10.0 ** rng.integers(-2, 3, (5, 1))
    covariance, responses = maps @ maps.mT, rng.normal(size=(component_count, 5))
    weighted_responses = np.linalg.solve(covariance, responses.T[None])
    expected = (weighted_responses @ np.linalg.inv(responses @ weighted_responses))[..., 0]
    np.testing.assert_allclose(
        compute_ilc_weights(covariance, responses), expected, rtol=1e-4, atol=1e-9
    )


@given(st.lists(st.integers(0, 400), min_size=1, max_size=8, unique=True))
def test_needlet_windows_sum_to_one(peaks):
    for needlet_set in (
        needlets.build_cosine_needlets(sorted(peaks), 300),
        needlets.build_gaussian_needlets([30, 60, 200], 300),
    ):
        window_sum = sum(
            np.pad(needlet.analysis * needlet.synthesis, (0, 300 - needlet.lmax))
            for needlet in needlet_set
        )
        np.testing.assert_allclose(window_sum, 1, atol=1e-6)


@pytest.mark.parametrize("mask", [None, COMMON_MASK])
def test_nilc_of_real_wmap_is_close_to_commander(shared, mask):
    result = deepsep.separate_cmb(WMAP_FILES, method="nilc", instrument="wmap-1deg", mask=mask)
    assert real_wmap.compute_rms_from_commander(result.cmb)[0] < 6.5


def test_nilc_outperforms_pixel_ilc_on_sphere(wmap_sky):
    sky, mask = wmap_sky.sky, build_low_foreground_mask(wmap_sky.sky)
    results = (
        compute_needlet_ilc(sky, np.ones(5), target="cmb").separation,
        compute_pixel_ilc(sky, mask),
    )
    nilc_scores, pixel_ilc_scores = (score_map(result, wmap_sky.truth, mask) for result in results)
    assert nilc_scores["rms_uk"] < pixel_ilc_scores["rms_uk"]
    assert nilc_scores["whole_sky_rms_uk"] < 0.5 * pixel_ilc_scores["whole_sky_rms_uk"]


def test_nilc_signal_loss_follows_bias_option(wmap_sky, rng):
    sky, injected_map = wmap_sky.sky, draw_gaussian_signal(wmap_sky.sky.grid, rng) / 100
    for bias in (0.01, 0.04):

        def separate_sky(sky, bias=bias):
            return compute_needlet_ilc(
                sky, np.ones(5), target="cmb", config=NilcConfig(bias=bias)
            ).separation

        loss = 1 - measure_response(
            separate_sky, sky, separate_sky(sky), injected_map, mask=build_low_foreground_mask(sky)
        )
        assert 0.3 * bias < loss < 1.6 * bias


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_nilc_weights_meet_constraints_with_unequal_beams(hfi, hfi_patch, rng, preset):
    sky = hfi_patch.sky.smooth_to_fwhm(8)  # narrower than the 100 GHz beam
    responses = np.array([compute_band_response(name, hfi) for name in ("y", "cib", "cmb")])
    fitted = compute_needlet_ilc(sky, responses, target="y", config=NilcConfig(preset=preset))
    injected_map = draw_gaussian_clusters(sky.grid, rng)
    for response, expected_response in zip(responses, (1, 0, 0), strict=True):
        maps = apply_band_response(sky, injected_map, response * responses[0, 1] / response[1])
        result = compute_needlet_ilc(
            replace(sky, uk_cmb=maps),
            responses,
            target="y",
            config=fitted.config,
            weights=fitted.weights,
        )
        assert (
            np.ptp(result.separation.values - expected_response * injected_map)
            < 2e-3 * injected_map.max()
        )


def test_nilc_outperforms_pixel_ilc_on_images(hfi, hfi_patch):
    sky, response = hfi_patch.sky.smooth_to_fwhm(10), compute_band_response("y", hfi)
    results = (
        compute_needlet_ilc(sky, response, target="y").separation,
        compute_pixel_ilc(sky, sky.valid, response),
    )
    nilc_rms, pixel_ilc_rms = (np.std(result.values - hfi_patch.truth) for result in results)
    assert nilc_rms < 0.97 * pixel_ilc_rms < 2e-6


def test_y_band_response_matches_planck():
    expected = [-5.336, -5.178, -4.766, -4.031, -2.785, 0.187, 6.205, 14.455, 26.335]
    actual = compute_band_response("y", deepsep.load_instrument("planck")) / 1e6
    np.testing.assert_allclose(actual, expected, rtol=0.02, atol=0.01)


def test_gain_regularization_reduces_cmb_error():
    errors = []
    for sky_index in range(4):
        labeled_sky = deepsep.simulate_sky(sky_index, instrument="planck", nside=32, cosmologies=1)
        regularized = deepsep.separate_cmb(labeled_sky.sky, method="nilc", instrument="planck").cmb
        unregularized = compute_needlet_ilc(
            labeled_sky.sky, np.ones(9), target="cmb"
        ).separation.cmb
        errors.append(
            [
                (cmb - labeled_sky.truth)[build_low_foreground_mask(labeled_sky.sky)].std()
                for cmb in (regularized, unregularized)
            ]
        )
    assert np.divide(*np.mean(errors, axis=0)) < 0.7


def test_nilc_preserves_aliased_multipoles(rng):
    sky = deepsep.simulate_sky(instrument="wmap-1deg", nside=32, cosmologies=1).sky
    fitted = compute_needlet_ilc(sky, np.ones(5), target="cmb")
    injected_map = sky.geometry.synthesize_maps(
        sky.geometry.draw_gaussian_modes(1.0 * (np.arange(96) > 80), rng)
    )
    signal_only = replace(sky, uk_cmb=np.tile(injected_map, (5, 1)))
    with_aliased_weights, needlets_only = (
        compute_needlet_ilc(
            signal_only, np.ones(5), target="cmb", config=fitted.config, weights=weights
        )
        for weights in (fitted.weights, fitted.weights[:-1])
    )
    assert np.std(with_aliased_weights.separation.values - injected_map) < 0.01 * injected_map.std()
    assert np.polyfit(injected_map, needlets_only.separation.values, 1)[0] < 0.97
