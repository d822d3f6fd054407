"""Robustness tests on skies with unseen foregrounds or systematics, and the null test."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import scipy

from deepsep.simulate.variants import Variant
from deepsep.sky.maps import LabeledSky, Separation
from deepsep.sky.pixels import compute_robust_std
from deepsep.sky.plane import Plane
from deepsep.sky.sampling_error import (
    Estimates,
    estimate_percentage,
    estimate_ratio,
    estimate_rms_ratio,
)
from deepsep.sky.unit_response import compute_moments, compute_unit_response_mse
from deepsep.validation.scores import compute_residual, summarize_over_skies
from deepsep.validation.sky_factory import SkyFactory
from deepsep.validation.source_leakage import DETECTION_THRESHOLD_SIGMAS
from deepsep.validation.task import NILC, Separator, ValidationTask

_SQUARE_DEGREES_PER_SR = (180 / np.pi) ** 2

# By variant and method name, the scores of each sky.
type RobustnessScores = Mapping[str, Mapping[str, list[dict[str, float]]]]


def list_variants(task: ValidationTask) -> list[Variant]:
    """List the simulator variants to run: ``usual`` is nominal, and ``empty`` is the null test."""
    variants: list[Variant] = ["usual", "empty", "unseen", "gain", "beam", "band-pass"]
    return [*variants, "cosmology"] if task.target == "cmb" else variants


def _count_peaks(values: np.ndarray, plane: Plane) -> int:
    """Count the local maxima above the detection threshold, in robust standard deviations."""
    valid_values = values[~np.isnan(values)]
    image = plane.to_image(np.nan_to_num(values - np.median(valid_values)))
    is_maximum = image == scipy.ndimage.maximum_filter(image, 5)
    threshold = DETECTION_THRESHOLD_SIGMAS * compute_robust_std(valid_values)
    return int(np.sum(is_maximum & (image > threshold)))


def _score_sky(
    labeled_sky: LabeledSky,
    separation: Separation,
    mask: np.ndarray,
    variant: Variant,
    slope: float,
) -> dict[str, float]:
    true_map, geometry = labeled_sky.truth, labeled_sky.sky.geometry
    residual = compute_residual(separation.values, true_map, mask)[mask]
    moments = compute_moments(residual, true_map[mask])
    scores = {
        "rms": float(np.sqrt(moments[0])),
        "unit_response_rms": float(np.sqrt(compute_unit_response_mse(moments, slope))),
    }
    if separation.sigma is not None:
        for multiple in (1, 2):
            is_covered = np.abs(residual) < multiple * separation.sigma.ravel()[mask]
            scores[f"within_{multiple}_sigma_percent"] = float(100 * is_covered.mean())
    if variant == "empty" and isinstance(geometry, Plane):
        scores["false_peaks"] = _count_peaks(separation.values, geometry)
        scores["square_degrees"] = mask.sum() * geometry.pixel_sr * _SQUARE_DEGREES_PER_SR
    return scores


def _compute_estimates(scores: RobustnessScores, tested_name: str) -> Estimates:
    def get_column(variant: str, key: str, name: str = tested_name) -> np.ndarray:
        return np.array([row[key] for row in scores[variant][name] if key in row])

    estimates, nominal_mse = {}, get_column("usual", "unit_response_rms") ** 2
    for variant in scores:
        mse = get_column(variant, "unit_response_rms") ** 2
        estimates[f"{variant}_growth"] = estimate_rms_ratio(mse, nominal_mse)
        estimates[f"{variant}_coverage"] = estimate_percentage(
            get_column(variant, "within_1_sigma_percent"), 100
        )
        if tested_name != NILC:
            baseline_mse = get_column(variant, "unit_response_rms", NILC) ** 2
            estimates[f"{variant}_error"] = estimate_rms_ratio(mse, baseline_mse)
    peak_counts = get_column("empty", "false_peaks")
    if len(peak_counts):
        areas = get_column("empty", "square_degrees") / 100  # the rate is per 100 deg^2
        poisson_error = max(1, peak_counts.sum()) ** 0.5 / areas.sum()
        estimates["false_peaks"] = estimate_ratio(peak_counts, areas, min_error=poisson_error)
    return {key: {"": estimate} for key, estimate in estimates.items()}


def run_robustness_tests(
    sky_factory: SkyFactory,
    separators: Mapping[str, Separator],
    slopes: Mapping[str, float],
    cases: Iterable[tuple[Variant, int]],
) -> tuple[dict[str, dict[str, Any]], Estimates]:
    """Score each method on each variant of the simulated skies.

    Parameters
    ----------
    separators, slopes
        The method under test, then the needlet ILC; and their slopes on the test skies.
    cases
        Pairs of a variant and a sky index. Every variant must have the same indices.

    Returns
    -------
    summary : dict
        The ``stress`` entry of ``scores.json``: the scores by variant and method name.
    estimates : Estimates
        The statistics for the checks of the method under test.
    """
    scores: dict[str, dict[str, list[dict[str, float]]]] = defaultdict(lambda: defaultdict(list))
    for variant, sky_index in cases:
        labeled_sky = sky_factory.simulate_sky(sky_index, variant)
        mask = sky_factory.task.compute_score_mask(labeled_sky.sky)
        for name, separator in separators.items():
            row = _score_sky(labeled_sky, separator(labeled_sky.sky), mask, variant, slopes[name])
            scores[variant][name].append(row)
    summary = {
        variant: {name: summarize_over_skies(rows) for name, rows in rows_by_method.items()}
        for variant, rows_by_method in scores.items()
    }
    return summary, _compute_estimates(scores, next(iter(separators)))
