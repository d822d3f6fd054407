"""Statistics pooled over independent samples, with jackknife confidence intervals."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import scipy
from numpy.typing import ArrayLike

# The one-sided confidence level of each end of an interval.
CONFIDENCE = 0.95

_MIN_LOG_ARGUMENT = 1e-12


class Estimate(NamedTuple):
    """A statistic, its standard error and its confidence interval.

    `value` is NaN if the statistic is undefined. The other floats are also NaN if `sample_count`
    is below 2.
    """

    value: float
    error: float
    lower_bound: float
    upper_bound: float
    sample_count: int


# By quantity, the estimate in each labeled bin. A quantity without bins has the label "".
type Estimates = Mapping[str, Mapping[str, Estimate]]

NO_SAMPLES = Estimate(math.nan, math.nan, math.nan, math.nan, 0)


def _estimate_transformed_ratio(
    numerators: ArrayLike,
    denominators: ArrayLike,
    transform: Callable[[np.ndarray], np.ndarray],
    min_error: float = 0,
) -> Estimate:
    """Estimate ``transform(sum(numerators) / sum(denominators))`` by the delete-one jackknife."""
    samples = np.array(np.broadcast_arrays(numerators, denominators), float)
    samples = samples[:, samples.any(axis=0)]
    count, totals = samples.shape[1], samples.sum(axis=1)
    if not count:
        return NO_SAMPLES
    with np.errstate(divide="ignore", invalid="ignore"):
        value = float(transform(np.divide(*totals)))
        if count < 2 or not math.isfinite(value):
            return NO_SAMPLES._replace(value=value, sample_count=count)
        replicates = transform(np.divide(*(totals[:, None] - samples)))
        error = float(np.maximum(np.sqrt((count - 1) * replicates.var()), min_error))
    half_width = float(scipy.special.stdtrit(count - 1, CONFIDENCE)) * error
    return Estimate(value, error, value - half_width, value + half_width, count)


def estimate_ratio(
    numerators: ArrayLike, denominators: ArrayLike, *, min_error: float = 0
) -> Estimate:
    """Estimate ``sum(numerators) / sum(denominators)`` from independent samples.

    The standard error comes from the delete-one jackknife. The interval is ``value ± t * error``,
    where t is the `CONFIDENCE` quantile of Student's distribution with ``sample_count - 1`` degrees
    of freedom. A sample whose two terms are both 0 is not counted.

    Parameters
    ----------
    numerators, denominators
        One term per sample, broadcast to ``(sample_count,)``. Denominators of 1 give the mean.
    min_error
        A lower limit on the standard error, such as the Poisson error of a count.
    """
    return _estimate_transformed_ratio(numerators, denominators, np.asarray, min_error)


def estimate_percentage(hit_counts: ArrayLike, total_counts: ArrayLike) -> Estimate:
    """Estimate ``100 * sum(hit_counts) / sum(total_counts)``, with bounds clipped to [0, 100]."""
    estimate = estimate_ratio(np.multiply(100, hit_counts), total_counts)
    lower, upper = np.clip([estimate.lower_bound, estimate.upper_bound], 0, 100).tolist()
    return estimate._replace(lower_bound=lower, upper_bound=upper)


def estimate_rms_ratio(squares: ArrayLike, reference_squares: ArrayLike) -> Estimate:
    """Estimate ``sqrt(sum(squares) / sum(reference_squares))`` from independent samples.

    As `estimate_ratio`, with the jackknife and the interval applied to the logarithm.
    """
    logarithm = _estimate_transformed_ratio(
        squares, reference_squares, lambda ratio: np.log(np.maximum(ratio, _MIN_LOG_ARGUMENT)) / 2
    )
    value, lower_bound, upper_bound = np.exp(
        [logarithm.value, logarithm.lower_bound, logarithm.upper_bound]
    ).tolist()
    return Estimate(
        value, value * logarithm.error, lower_bound, upper_bound, logarithm.sample_count
    )
