"""Calibration of the predicted sigma, which is too small in bright regions unseen in training."""

import numpy as np

_ONE_SIGMA_COVERAGE = 0.6827
_LOW_SIGMA_FRACTION = 0.7
_GROWTH_RANGE = (-0.1, 0.25)  # a few validation skies constrain the exponent poorly


def fit_sigma_calibration(errors: np.ndarray, sigmas: np.ndarray) -> tuple[float, float]:
    """Fit `scale` and `growth` so that ``scale * sigmas ** (1 + growth)`` has 68.3 % coverage.

    `growth` equalizes the coverage of the 70 % of pixels with the smallest sigma and of the rest.
    Both arguments are one-dimensional, in the units of the network's output.
    """
    pulls, log_sigmas = np.abs(errors) / sigmas, np.log(sigmas)
    low, high = np.split(np.argsort(sigmas), [int(_LOW_SIGMA_FRACTION * len(sigmas))])
    low_log_pull, high_log_pull = (
        np.log(np.quantile(pulls[indices], _ONE_SIGMA_COVERAGE)) for indices in (low, high)
    )
    log_sigma_range = max(log_sigmas[high].mean() - log_sigmas[low].mean(), 1e-3)
    growth = float(np.clip((high_log_pull - low_log_pull) / log_sigma_range, *_GROWTH_RANGE))
    return float(np.quantile(pulls / sigmas**growth, _ONE_SIGMA_COVERAGE)), growth
