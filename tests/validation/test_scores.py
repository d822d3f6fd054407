"""Tests of the scores of a single map."""

from functools import partial

import numpy as np
import pytest

from deepsep.sky.instrument import Grid
from deepsep.sky.maps import Separation
from deepsep.validation.scores import measure_response, score_map


def test_score_map_matches_analytic_values_for_gaussian_residuals(rng):
    true_map, mask = rng.normal(0, 70, 196608), np.arange(196608) % 2 == 0
    estimate = true_map + rng.normal(100, 5, len(true_map))
    estimate[1] = np.nan
    grid, ones = Grid(nside=128, fwhm_arcmin=60), np.ones(len(true_map))
    scores = score_map(Separation(estimate, grid, "G", "test", 3 * ones, 4 * ones), true_map, mask)
    expected = {"rms_uk": 5, "whole_sky_mean_absolute_uk": 5 * np.sqrt(2 / np.pi)}
    expected |= {"within_1_sigma_percent": 68.27, "within_2_sigma_percent": 95.45}
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=0.01)


def test_measure_response_recovers_the_attenuation(small_sky, rng):
    def attenuate_band(sky):
        return Separation(0.9 * sky.uk_cmb[2], sky.grid, "G", "test")

    sky, injected_map = small_sky.sky, rng.normal(size=3072)
    measure = partial(measure_response, attenuate_band, sky, attenuate_band(sky), injected_map)
    assert measure(mask=sky.valid) == pytest.approx(0.9, abs=1e-4)
    assert measure(mask=sky.valid, band_gains=np.arange(5)) == pytest.approx(1.8, abs=1e-4)
