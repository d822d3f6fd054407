"""Resampling by a factor of two of volumes of shape (batch, depth, row, column, feature).

Only rows and columns are resampled. Upsampling is bilinear with half-pixel centers, as in
PyTorch's ``align_corners=False``.
"""

import functools
from typing import Any

import keras
import numpy as np
from keras import ops

from deepsep.networks.backend import (
    Kernel,
    Tensor,
    attach_custom_gradient,
    compile_differentiable_kernel,
    compile_kernel,
)

Shape = tuple[Any, ...]


@compile_differentiable_kernel
def _average_pool(x: Tensor) -> Tensor:
    *_, row_count, column_count, feature_count = ops.shape(x)
    blocks = ops.reshape(x, (-1, 2, column_count // 2, 2, feature_count))
    total = blocks[:, 0, :, 0] + blocks[:, 0, :, 1] + blocks[:, 1, :, 0] + blocks[:, 1, :, 1]
    return ops.reshape(
        total / 4, (*ops.shape(x)[:-3], row_count // 2, column_count // 2, feature_count)
    )


@keras.saving.register_keras_serializable("deepsep")
class Halve(keras.layers.Layer):
    """Average each block of 2 x 2 pixels."""

    def call(self, x: Tensor) -> Tensor:
        return _average_pool(x)

    def compute_output_shape(self, x_shape: Shape) -> Shape:
        return (*x_shape[:-3], *(size and size // 2 for size in x_shape[-3:-1]), x_shape[-1])


def _compute_interpolation_weights(
    coarse_indices: Tensor, length: Tensor, tap_count: int, shift: int
) -> Tensor:
    """Compute the weights of a linear upsampling that is followed by a zero-padded convolution.

    Entry ``[i, child, tap]`` is the weight of coarse pixel ``coarse_indices[i] + shift - 1`` in
    fine pixel ``2 * coarse_indices[i] + child``, through that tap. `length` is the number of
    coarse pixels.
    """
    fine_offsets = np.arange(2)[:, None] + np.arange(tap_count) - tap_count // 2
    weights = np.maximum(0, 1 - np.abs((fine_offsets - 0.5) / 2 - (shift - 1))).astype("float32")
    fine_indices = 2 * coarse_indices[:, None, None] + fine_offsets.astype("int32")
    return ops.where(ops.logical_and(fine_indices >= 0, fine_indices < 2 * length), weights, 0.0)


@compile_kernel
def _interpolate_axis(x: Tensor) -> Tensor:
    """Map (outer, n + 2, middle, tap, inner) to (outer, n, child, middle, inner), summing taps."""
    length, tap_count = ops.shape(x)[1] - 2, x.shape[3]
    total = 0.0
    for shift in range(3):
        weights = _compute_interpolation_weights(ops.arange(length), length, tap_count, shift)[
            :, :, None, :, None
        ]
        for tap in range(tap_count):
            if abs(shift - 1 - (tap - tap_count // 2)) < 2:  # otherwise the weight is zero
                total += weights[:, :, :, tap] * x[:, shift : shift + length, None, :, tap]
    return total


@functools.cache
def _compile_interpolation_adjoint(tap_count: int) -> Kernel:
    """Compile the adjoint of `_interpolate_axis`, for a gradient zero-padded by 2 on axis 1."""

    @compile_kernel
    def apply_adjoint(padded: Tensor) -> Tensor:
        length, total = ops.shape(padded)[1] - 4, 0.0
        for shift in range(3):
            weights = _compute_interpolation_weights(
                ops.arange(length + 2) - shift, length, tap_count, shift
            )
            for child in range(2):
                shifted = padded[:, 2 - shift : 4 - shift + length, child, :, None]
                total += weights[:, child, None, :, None] * shifted
        return total

    return apply_adjoint


@attach_custom_gradient
def _upsample_axis(x: Tensor) -> tuple[Tensor, Kernel]:
    padding = [(0, 0), (2, 2), (0, 0), (0, 0), (0, 0)]
    return _interpolate_axis(x), lambda upstream: _compile_interpolation_adjoint(x.shape[3])(
        ops.pad(upstream, padding)
    )


def pad_edges(x: Tensor) -> Tensor:
    """Replicate the outermost rows and columns once, as `upsample_bilinear` requires."""
    x = ops.concatenate([x[:, :, :1], x, x[:, :, -1:]], axis=2)
    return ops.concatenate([x[:, :, :, :1], x, x[:, :, :, -1:]], axis=3)


def upsample_bilinear(x: Tensor, tap_count: int = 1) -> Tensor:
    """Upsample the output of `pad_edges` to twice its unpadded height and width.

    With ``tap_count=3``, the feature axis of `x` is read as (column tap, row tap, feature). Each
    tap is upsampled, shifted by its offset and summed, which completes a 3 x 3 convolution.
    """
    batch_size, depth, row_count, column_count, _ = ops.shape(x)
    feature_count = x.shape[-1] // tap_count**2
    x = _upsample_axis(ops.reshape(x, (-1, column_count, 1, tap_count, tap_count * feature_count)))
    row_shape = (2 * (column_count - 2), tap_count, feature_count)
    x = _upsample_axis(ops.reshape(x, (-1, row_count, *row_shape)))
    return ops.reshape(
        x, (batch_size, depth, 2 * (row_count - 2), 2 * (column_count - 2), feature_count)
    )
