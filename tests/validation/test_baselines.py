"""Tests of the Wiener-filtered baseline, and of the cache through which it shares the ILC."""

import weakref
from dataclasses import replace

import numpy as np
import pytest

from deepsep.sky.maps import LabeledSky, Separation
from deepsep.validation.baselines import fit_wiener_filter
from deepsep.validation.task import ValidationTask, cache_last_sky


def test_wiener_filter_halves_the_mse_for_equal_signal_and_noise(wmap, wmap_sky, rng):
    sky = wmap_sky.sky
    task, sphere = ValidationTask("cmb", wmap, sky.grid), sky.geometry
    true_map, noise = (
        sphere.synthesize_maps(sphere.draw_gaussian_modes(np.ones(250), rng)) for _ in range(2)
    )

    def separate(_):
        return Separation(true_map + noise, sky.grid, "G", "test")

    filtered = fit_wiener_filter(task, separate, [LabeledSky(sky, true_map)])(sky).values
    assert np.var(filtered - true_map) == pytest.approx(np.var(noise) / 2, rel=0.02)


def test_cache_last_sky_reuses_a_result_until_the_sky_changes_or_is_released(small_sky):
    compute_mean = cache_last_sky(lambda sky: sky.uk_cmb.mean(axis=0))
    first_sky = small_sky.sky
    second_sky = replace(first_sky, uk_cmb=2 * first_sky.uk_cmb)
    first_mean = compute_mean(first_sky)
    assert compute_mean(first_sky) is first_mean
    np.testing.assert_array_equal(compute_mean(second_sky), 2 * first_mean)
    cached_mean = weakref.ref(compute_mean(second_sky))
    assert cached_mean() is not None
    del second_sky
    assert cached_mean() is None
