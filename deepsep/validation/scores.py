"""Scores of one map against the true map, and their summaries over skies."""

from collections.abc import Mapping, Sequence

import numpy as np

from deepsep.sky.maps import Separation, SkyMaps
from deepsep.sky.sampling_error import Estimate, estimate_rms_ratio
from deepsep.validation.injected_signals import inject_signal
from deepsep.validation.task import Separator


def compute_residual(estimate: np.ndarray, true_map: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Compute ``estimate - true_map`` minus its mean in `mask`: the zero level is arbitrary."""
    residual = estimate - true_map
    return residual - residual[mask].mean()


def score_map(
    separation: Separation, true_map: np.ndarray, mask: np.ndarray, unit_suffix: str = "_uk"
) -> dict[str, float]:
    """Score the residual within `mask` and over all valid pixels.

    Parameters
    ----------
    true_map, mask
        Arrays of shape ``(pixel_count,)``. `mask` is Boolean.
    unit_suffix
        The suffix of the keys whose values are in map units.

    Returns
    -------
    dict
        The rms and the mean absolute residual. If `separation` has a sigma, also its median in
        `mask` and the coverage in percent over all valid pixels.
    """
    residual = compute_residual(separation.values, true_map, mask)
    scores = {
        "rms": np.sqrt(np.mean(residual[mask] ** 2, dtype=float)),
        "mean_absolute": np.abs(residual[mask]).mean(),
        "whole_sky_rms": np.sqrt(np.nanmean(residual**2)),
        "whole_sky_mean_absolute": np.nanmean(np.abs(residual)),
    }
    scores = {name + unit_suffix: value for name, value in scores.items()}
    if separation.sigma is not None:
        sigma = separation.sigma.ravel()
        scores["median_sigma" + unit_suffix] = np.median(sigma[mask])
        for multiple in (1, 2, 3):
            is_covered = (np.abs(residual) < multiple * sigma)[np.isfinite(residual)]
            scores[f"within_{multiple}_sigma_percent"] = 100 * is_covered.mean()
    return {name: float(value) for name, value in scores.items()}


def compute_pull_coverage(pulls: np.ndarray) -> dict[str, float] | None:
    """Compute the percentage of independent `pulls` within 1 and 2, ignoring NaN.

    Each standard error is the binomial one at the Gaussian coverage. Returns None without pulls.
    """
    pulls = np.abs(pulls[~np.isnan(pulls)])
    if not len(pulls):
        return None
    coverage: dict[str, float] = {"count": len(pulls)}
    for multiple, expected in ((1, 0.6827), (2, 0.9545)):
        key = f"within_{multiple}_sigma_percent"
        coverage[key] = float(100 * np.mean(pulls < multiple))
        coverage[key + "_error"] = 100 * (expected * (1 - expected) / len(pulls)) ** 0.5
    return coverage


def estimate_pull_rms(pulls_by_sky: Sequence[np.ndarray]) -> Estimate:
    """Estimate the rms of pulls (normalized residuals), with each sky as one sample.

    NaN is not counted. Values are clipped at 3, which lowers a Gaussian's rms by 0.25 %, so that
    one outlier, such as a cluster injected on a bright source, does not determine the result.
    """
    return estimate_rms_ratio(
        [np.nansum(pulls.clip(-3, 3) ** 2) for pulls in pulls_by_sky],
        [np.sum(~np.isnan(pulls)) for pulls in pulls_by_sky],
    )


def compute_pooled_ratio(
    numerators: np.ndarray, denominators: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the ratio of sums over skies (axis 0), and its standard error from their scatter."""
    total = denominators.sum(axis=0)
    ratio = numerators.sum(axis=0) / total
    return ratio, np.linalg.norm(numerators - ratio * denominators, axis=0) / total


def fit_response(injected_map: np.ndarray, change: np.ndarray, pixels: np.ndarray) -> float:
    """Fit the least-squares slope of `change` against `injected_map` at a mask or at indices."""
    return float(np.polyfit(injected_map[pixels].astype(float), change[pixels], 1)[0])


def measure_response(
    separator: Separator,
    sky: SkyMaps,
    unperturbed: Separation,
    injected_map: np.ndarray,
    *,
    mask: np.ndarray,
    band_gains: np.ndarray | float = 1.0,
) -> float:
    """Measure a method's response to a signal that is injected into the bands.

    Parameters
    ----------
    unperturbed
        The result of ``separator(sky)``.
    injected_map, band_gains
        Each band receives its gain times the map, of shape ``(pixel_count,)``.
    mask
        The pixels over which the change in the output is regressed on `injected_map`.

    Returns
    -------
    float
        The slope of the regression, which is 1 for an unbiased method.
    """
    perturbed = separator(inject_signal(sky, injected_map.astype(float), band_gains))
    return fit_response(injected_map, perturbed.values - unperturbed.values, mask)


def summarize_over_skies(
    scores_by_sky: Sequence[Mapping[str, float]],
) -> dict[str, dict[str, float]]:
    """Compute the mean and scatter of each score of the first sky, over all skies with it."""
    columns = {key: [row[key] for row in scores_by_sky if key in row] for key in scores_by_sky[0]}
    return {
        key: {"mean": float(np.mean(values)), "scatter": float(np.std(values))}
        for key, values in columns.items()
    }
