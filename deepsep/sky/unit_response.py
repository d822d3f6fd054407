"""Residuals at unit response, which a method cannot lower by attenuating the signal.

With the true map t and the residual ``e = estimate - t``, the slope of a method is
``R = 1 + <e t> / <t t>``, and its residual at unit response is ``estimate / R - t``.
"""

import numpy as np

# Below this slope a map holds no usable signal, and its residual at unit response is undefined.
_MIN_SLOPE = 1e-4


def compute_moments(residual: np.ndarray, true_map: np.ndarray) -> np.ndarray:
    """Compute the central moments ``[<e e>, <e t>, <t t>]`` of two ``(pixel_count,)`` arrays."""
    covariance = np.cov(residual, true_map, bias=True)
    return covariance[np.triu_indices(2)]


def fit_slope(moments: np.ndarray) -> float:
    """Fit R to `moments` of shape ``(3, sky_count)``, ordered as in `compute_moments`."""
    _, cross_moment, true_moment = moments.sum(axis=1)
    return float(1 + cross_moment / true_moment) if true_moment else np.nan


def get_rescaling(slope: float) -> float:
    """Return ``1 / slope``, or NaN if the slope is too small to invert."""
    return 1 / slope if slope > _MIN_SLOPE else np.nan


def compute_unit_response_mse(moments: np.ndarray, slope: float) -> np.ndarray:
    """Compute ``<(estimate / slope - t)^2>`` from `moments` of shape ``(3, ...)``.

    The result has the shape ``moments.shape[1:]``. It is NaN if `get_rescaling` returns NaN.
    """
    residual_moment, cross_moment, true_moment = moments
    bias = slope - 1
    unscaled_mse = residual_moment - 2 * bias * cross_moment + bias**2 * true_moment
    return np.maximum(unscaled_mse, 0) * get_rescaling(slope) ** 2
