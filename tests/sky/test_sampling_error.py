"""Tests of the jackknife intervals, the residual at unit response and the binned statistics."""

import numpy as np
import pytest
import scipy

from deepsep.sky.binned_statistics import BinnedResiduals
from deepsep.sky.sampling_error import estimate_ratio, estimate_rms_ratio
from deepsep.sky.unit_response import compute_moments, compute_unit_response_mse, fit_slope


def test_estimate_ratio_of_a_mean_gives_the_student_t_interval(rng):
    samples = rng.normal(3, 2, 7)
    estimate = estimate_ratio(samples, 1)
    expected = scipy.stats.ttest_1samp(samples, 0).confidence_interval(0.9)
    assert (estimate.lower_bound, estimate.upper_bound) == pytest.approx(tuple(expected))


def test_estimate_rms_ratio_interval_has_90_percent_coverage(rng):
    squares = rng.chisquare(20, (1000, 2, 8))
    estimates = [estimate_rms_ratio(4 * first, second) for first, second in squares]
    coverage = np.mean([entry.lower_bound < 2 < entry.upper_bound for entry in estimates])
    assert coverage == pytest.approx(0.9, abs=0.03)


def test_unit_response_mse_equals_the_mse_of_the_rescaled_map(rng):
    true_map, noise = rng.normal(size=(2, 1000))
    estimate = 0.4 * true_map + 0.1 * noise
    moments = compute_moments(estimate - true_map, true_map)
    slope = fit_slope(moments[:, None])
    assert slope == pytest.approx(np.polyfit(true_map, estimate, 1)[0])
    expected = np.var(estimate / slope - true_map)
    assert compute_unit_response_mse(moments, slope) == pytest.approx(expected)


def test_merge_sparse_bins_keeps_every_pixel():
    true_map = np.repeat(np.arange(6) + 0.5, [1, 500, 490, 6, 0, 3])
    residuals = BinnedResiduals(range(8))
    residuals.add_sky(0 * true_map, true_map)
    counts = {
        edges: sums.pixel_count.sum() for edges, sums in residuals.merge_sparse_bins().items()
    }
    assert counts == {(0, 2): 501, (2, 3): 490, (3, 6): 9}
