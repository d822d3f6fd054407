"""Zero-padded convolutions of odd size, arranged to use few operations and full SIMD vectors.

A convolution with few output features leaves most vector lanes idle. Column folding computes
several adjacent output columns at once, as extra features of a wider, strided kernel.
"""

from keras import ops

from deepsep.networks.backend import (
    Kernel,
    Tensor,
    attach_custom_gradient,
    compile_differentiable_kernel,
    compute_vjp,
)
from deepsep.networks.scales import upsample_bilinear


def _choose_fold_count(kernel: Tensor) -> int:
    """Choose the number of columns to fold, from the number of output features."""
    return 1 if kernel.shape[-1] > 8 else 2 if kernel.shape[-1] > 4 else 4


def _convolve_pointwise(x: Tensor, kernel: Tensor) -> Tensor:
    """Apply a kernel of size 1 as one block-diagonal matrix product."""
    (input_count, output_count), fold_count = kernel.shape[-2:], _choose_fold_count(kernel)
    blocks = (
        ops.reshape(kernel, (1, input_count, 1, output_count))
        * ops.eye(fold_count)[:, None, :, None]
    )
    product = ops.reshape(x, (-1, fold_count * input_count)) @ ops.reshape(
        blocks, (fold_count * input_count, -1)
    )
    return ops.reshape(product, (*ops.shape(x)[:-1], output_count))


def _convolve_folded(x: Tensor, kernel: Tensor, fold_count: int) -> Tensor:
    leading_padding = [(0, 0)] * (len(kernel.shape) - 3)
    shifted_kernels = [
        ops.pad(kernel, [*leading_padding, (i, fold_count - 1 - i), (0, 0), (0, 0)])
        for i in range(fold_count)
    ]
    y = ops.conv(
        x, ops.concatenate(shifted_kernels, -1), (*[1] * len(leading_padding), fold_count), "same"
    )
    return ops.reshape(y, (*ops.shape(x)[:-1], kernel.shape[-1]))


@attach_custom_gradient
def _convolve_spatial(x: Tensor, kernel: Tensor) -> tuple[Tensor, Kernel]:
    """Convolve, with a separate fold count for the output and for each of the two gradients."""

    def compute_gradients(upstream: Tensor) -> tuple[Tensor, Tensor]:
        adjoint = ops.swapaxes(ops.flip(kernel, tuple(range(len(kernel.shape) - 2))), -1, -2)
        fold_count = _choose_fold_count(kernel) if kernel.shape[-2] > 16 else 1
        kernel_gradient = compute_vjp(
            lambda weights: _convolve_folded(x, weights, fold_count), kernel, upstream
        )
        return _convolve_folded(upstream, adjoint, _choose_fold_count(adjoint)), kernel_gradient

    return _convolve_folded(x, kernel, _choose_fold_count(kernel)), compute_gradients


@compile_differentiable_kernel
def _sum_depth_taps(taps: Tensor) -> Tensor:
    return taps[:, :-2, ..., :1] + taps[:, 1:-1, ..., 1:2] + taps[:, 2:, ..., 2:]


def convolve(x: Tensor, kernel: Tensor) -> Tensor:
    """Cross-correlate an image or a volume with `kernel`, with zero padding.

    Parameters
    ----------
    x
        Shape ``(batch, [depth,] row, column, input)``. The number of columns must be a multiple
        of 4 if the kernel has up to 4 inputs or outputs, and of 2 if it has up to 8.
    kernel
        Shape ``([depth,] row, column, input, output)``, of odd size.
    """
    *kernel_size, _, output_count = kernel.shape
    if max(kernel_size) == 1:
        return _convolve_pointwise(x, kernel)
    if output_count == 1 and kernel_size == [3, 3, 3]:  # fold the depth taps into features too
        taps = _convolve_spatial(x, ops.transpose(kernel, (4, 1, 2, 3, 0)))
        return _sum_depth_taps(ops.pad(taps, [(0, 0), (1, 1), (0, 0), (0, 0), (0, 0)]))
    return _convolve_spatial(x, kernel)


def convolve_upsampled(coarse: Tensor, kernel: Tensor) -> Tensor:
    """Compute ``convolve(upsample_bilinear(coarse), kernel)`` for the output of `pad_edges`.

    The sums over features and depth commute with upsampling, so they are done first, on a quarter
    of the pixels.
    """
    tap_count, *_, input_count, _ = kernel.shape
    depth_kernel = ops.reshape(
        ops.transpose(kernel, (0, 3, 2, 1, 4)), (tap_count, 1, 1, input_count, -1)
    )
    return upsample_bilinear(convolve(coarse, depth_kernel), tap_count)
