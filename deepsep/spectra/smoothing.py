"""The smoothed spectrum from which the variance of bins with few modes is computed.

A variance that is computed from the measured bandpower is underestimated wherever that bandpower
fluctuates low. Bins with few modes therefore take their amplitude from a local power-law fit.
"""

import numpy as np
import scipy

_MIN_MODE_COUNT = 300
_SLOPE_SIGNIFICANCE = 3.0  # in standard errors; a less significant slope is shrunk to 0
_MIN_FIT_PROBABILITY = 1e-3
_MAX_SLOPE = 12.0
_FIT_MODE_COUNT = 30  # a power law describes a real spectrum to about sqrt(2 / 30)


def _fit_power_law(
    log_ell: np.ndarray, amplitudes: np.ndarray, mode_counts: np.ndarray
) -> tuple[float, float]:
    """Fit a power law to chi-squared amplitudes by maximum likelihood.

    Returns the deviance, and the ratio of the fitted to the measured value of ``amplitudes[0]``.
    """
    offsets = log_ell - np.average(log_ell, weights=mode_counts)

    def compute_score(slope: float) -> float:
        return float(np.sum(mode_counts * amplitudes * np.exp(-slope * offsets) * offsets))

    if not compute_score(-_MAX_SLOPE) > 0 > compute_score(_MAX_SLOPE):
        return np.inf, 1.0
    slope = scipy.optimize.brentq(compute_score, -_MAX_SLOPE, _MAX_SLOPE, xtol=1e-9)
    significance = slope * np.sqrt(mode_counts @ offsets**2 / 2)
    shape = np.exp(-np.expm1(-((significance / _SLOPE_SIGNIFICANCE) ** 4)) * slope * offsets)
    fitted = shape * np.average(amplitudes / shape, weights=mode_counts)
    ratios = amplitudes / fitted
    return float(mode_counts @ (ratios - 1 - np.log(ratios))), float(1 / ratios[0])


def smooth_amplitudes(
    ell: np.ndarray, amplitudes: np.ndarray, mode_counts: np.ndarray, template: np.ndarray
) -> np.ndarray:
    """Average the amplitude of each bin with under 300 modes with a local fit.

    The fit is a power law, alone or times `template`, to the nearest bins that have 300 modes
    in total. While a chi-squared test rejects both models, the number of bins is halved. In the
    average, the fit has the weight of 30 modes.

    Parameters
    ----------
    ell, amplitudes, mode_counts, template
        Shape ``(bin_count,)``: the bin centers, the measured D_l, the effective mode counts and the
        expected shape of D_l.
    """
    smoothed, usable_bins = amplitudes.copy(), np.flatnonzero((amplitudes > 0) & (template > 0))
    for index in usable_bins[mode_counts[usable_bins] < _MIN_MODE_COUNT]:
        nearest_bins = usable_bins[np.argsort(np.abs(usable_bins - index), kind="stable")]
        bin_count = 1 + int(np.searchsorted(np.cumsum(mode_counts[nearest_bins]), _MIN_MODE_COUNT))
        while len(bins := nearest_bins[:bin_count]) > 1:
            deviance, factor = min(
                _fit_power_law(np.log(ell[bins]), amplitudes[bins] / shape, mode_counts[bins])
                for shape in (1.0, template[bins])
            )
            if scipy.special.chdtrc(len(bins), deviance) > _MIN_FIT_PROBABILITY:
                smoothed[index] *= 1 + (factor - 1) / (1 + mode_counts[index] / _FIT_MODE_COUNT)
                break
            bin_count = len(bins) // 2
    return smoothed
