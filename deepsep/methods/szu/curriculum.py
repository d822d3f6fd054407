"""The curriculum loss and the model selection rule of Pratt et al. (2025).

The loss covers only pixels whose label exceeds a threshold, which falls with each epoch. Labels and
thresholds are in scaled y, ``y / SCALED_Y_UNIT``.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import scipy.stats
from keras import ops

from deepsep.networks.backend import Tensor
from deepsep.training.loss import Loss

MIN_THRESHOLD = 10.0  # below it, the unlabeled y of a real background dominates the label


def compute_threshold(start_threshold: float, epoch: int) -> float:
    """Compute ``max(MIN_THRESHOLD, start_threshold - 2 * epoch)`` for a zero-based `epoch`."""
    return max(MIN_THRESHOLD, start_threshold - 2 * epoch)


def mask_targets_below_threshold(labels: np.ndarray, threshold: float) -> np.ndarray:
    """Convert `labels` to float32, with NaN (as in invalid pixels) where at most `threshold`."""
    labels = labels.astype(np.float32)
    return np.where(labels > np.float32(threshold), labels, np.nan)


def subtract_image_medians(images: Tensor) -> Tensor:
    """Subtract each image's median from a batch `(image, row, column)` of even pixel count."""
    pixels = ops.reshape(images, (ops.shape(images)[0], -1))
    upper_half, _ = ops.top_k(pixels, ops.shape(pixels)[1] // 2 + 1)
    return images - ops.mean(upper_half[:, -2:], axis=1)[:, None, None]


def _compute_absolute_errors(labels: Tensor, output: Tensor) -> Tensor:
    prediction = subtract_image_medians(output)
    return ops.abs(prediction - ops.where(ops.isnan(labels), prediction, labels))


def _count_labeled_pixels(labels: Tensor) -> Tensor:
    return ops.sum(ops.cast(ops.logical_not(ops.isnan(labels)), "float32"))


# The mean absolute error over the pixels of a batch whose label is not NaN.
MASKED_MAE_LOSS = Loss(_compute_absolute_errors, _count_labeled_pixels)


def select_by_rank_sum(candidates: Sequence[Mapping[str, Mapping[str, float | None]]]) -> int:
    """Return the index of the candidate with the lowest sum of ranks; the last one of a tie.

    Each candidate maps an amplitude class to its `bias` and `error`. The absolute values of both
    are ranked in every class.
    """
    table = [
        [statistics[key] for statistics in candidate.values() for key in ("bias", "error")]
        for candidate in candidates
    ]
    ranks = scipy.stats.rankdata(np.nan_to_num(np.abs(np.array(table, float))), axis=0)
    return int(len(candidates) - 1 - np.argmin(ranks.sum(axis=1)[::-1]))
