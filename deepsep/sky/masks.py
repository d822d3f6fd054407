"""The interpretation of a ``--mask`` file as a mask, a weight map or hit counts."""

import logging
import re

import numpy as np

from deepsep.runtime.errors import InputError
from deepsep.sky.maps import RawMap

log = logging.getLogger(__name__)

_RANGE_TOLERANCE = 0.01
_WEIGHT_UNIT = re.compile(r"hit|count|obs|weight|-2|^1 ?/.*2", re.IGNORECASE)

# In a mask, even a widely apodized one, this fraction of the pixels above half the maximum is
# within 3 % of it. An apodization or the ringing of a smoothed mask also has values near 0.
_MIN_PLATEAU_FRACTION = 0.2
_NEAR_ZERO, _MIN_NEAR_ZERO_FRACTION = 0.05, 0.01
_MAX_LOW_FRACTION = 1 / 3  # of the positive pixels of an averaged binary mask, at 1/2 or less
_MIN_RELATIVE_WEIGHT = 1e-3  # of the weighted median weight


def read_mask_values(mask: RawMap) -> tuple[np.ndarray, float]:
    """Read a mask's values normalized to the range 0 to 1, and the divisor that was applied."""
    values = np.nan_to_num(mask.keep_fill_values().read(), copy=False)
    low, high = float(values.min()), float(values.max())
    scale = high if high > 1 + _RANGE_TOLERANCE else 1.0
    if low < -_RANGE_TOLERANCE:
        raise InputError(
            f"{mask.source} ranges from {low:.3g} to {high:.3g}, so it is no mask. Expected "
            "weights of at least 0: 0 where the sky is excluded, and 1 where it has full weight."
        )
    if scale > 1:
        if not (_WEIGHT_UNIT.search(mask.unit or "") or np.array_equal(values, np.rint(values))):
            raise InputError(
                f"{mask.source} ranges from {low:.3g} to {high:.3g} (unit: {mask.unit or 'none'}), "
                "so it is no mask. Expected values from 0 to 1, integer hit counts, or a unit of "
                "hits or inverse variance. If it holds weights, divide it by its maximum."
            )
        log.info("%s holds hit counts or weights of up to %.4g.", mask.source, scale)
        values /= scale
    return values.clip(0, 1, out=values), scale


def select_weighted_pixels(values: np.ndarray, source: str) -> np.ndarray:
    """Return a mask unchanged, and a weight map as 1 where it is positive and 0 elsewhere.

    `values` ranges from 0 to 1 and is modified in place.
    """
    sample = values[:: 1 + len(values) // 1_000_003]
    positive = sample[sample > 0]
    if not len(positive):
        return values
    relative = positive / positive.max()
    has_plateau = np.mean(relative[relative > 0.5] > 0.97) >= _MIN_PLATEAU_FRACTION
    is_apodized = np.mean(relative < _NEAR_ZERO) > _MIN_NEAR_ZERO_FRACTION
    # Without zeros, low values are the only way to exclude pixels.
    is_mostly_low = len(positive) < len(sample) and np.mean(positive <= 0.5) > _MAX_LOW_FRACTION
    if has_plateau and (is_apodized or not is_mostly_low):
        return values
    median = np.quantile(positive, 0.5, weights=positive, method="inverted_cdf")
    log.info("%s is a weight map: all pixels of significant weight are used, equally.", source)
    return np.greater(values, _MIN_RELATIVE_WEIGHT * median, out=values)
