"""Loss functions, written with ``keras.ops`` so that they run on any backend."""

import math
from collections.abc import Callable
from typing import NamedTuple

from keras import ops

from deepsep.networks.backend import Tensor

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


def _count_examples(target: Tensor) -> Tensor:
    return ops.cast(ops.shape(target)[0], "float32")


class Loss(NamedTuple):
    """A loss of the form ``sum(compute_terms(target, output)) / compute_weight(target)``.

    The numerator and the denominator are summed separately over micro-batches and replicas, so
    the result does not depend on how a batch is split. The default weight is the batch size.
    """

    compute_terms: Callable[[Tensor, Tensor], Tensor]
    compute_weight: Callable[[Tensor], Tensor] = _count_examples


def gaussian_loss(target: Tensor, output: Tensor) -> Tensor:
    """Compute the heteroscedastic Gaussian negative log likelihood, without its constant.

    The loss of an example is the pixel mean of ``((target - mu)**2 * exp(s) - s) / 2``.

    Parameters
    ----------
    target
        Shape ``(batch, ...)``. NaN marks a pixel that is excluded from the mean.
    output
        Shape ``(batch, ..., 2)``: the mean ``mu`` and the log precision ``s = -log(sigma**2)``.

    Returns
    -------
    Tensor
        Shape ``(batch,)``; 0 for an example with no valid pixel.
    """
    is_valid = ops.logical_not(ops.isnan(target))
    mean, log_precision = ops.unstack(output, axis=-1)
    sigma = ops.exp(-0.5 * log_precision)
    # Simplifying these expressions changes the rounding, and so the weights of a resumed run.
    pull = ops.where(is_valid, target, mean) / sigma - mean / sigma
    log_likelihood = -0.5 * ops.square(pull) - (_HALF_LOG_TWO_PI + ops.log(sigma))
    pixel_loss = -log_likelihood - _HALF_LOG_TWO_PI
    pixel_axes = tuple(range(1, len(target.shape)))
    loss_sum = ops.sum(ops.where(is_valid, pixel_loss, 0.0), pixel_axes)
    return ops.divide_no_nan(loss_sum, ops.sum(ops.cast(is_valid, loss_sum.dtype), pixel_axes))
