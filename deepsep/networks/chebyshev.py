"""The Chebyshev graph filter ``y = sum_k T_k(L) x W_k`` and its gradient.

``L`` is the scaled Laplacian of the HEALPix graph. It is symmetric, so the backward pass applies
the same filter to the upstream gradient, and the forward pass need not store any term.
"""

import math
from functools import partial

import numpy as np
from keras import ops

from deepsep.networks.backend import (
    Kernel,
    Tensor,
    attach_custom_gradient,
    compile_kernel,
    gather_pixels,
    is_cpu_kernel_enabled,
)
from deepsep.networks.graph import Stencil, build_stencil
from deepsep.networks.recurrence import run_chebyshev_recurrence


# Each term is a separate kernel. If XLA fuses several, it recomputes every term for each of the
# eight neighbors that read it, and the cost grows exponentially with the order.
@compile_kernel
def _compute_next_term(
    coefficients: Tensor, current: Tensor, previous: Tensor, *stencil_fields: Tensor
) -> Tensor:
    """Compute ``coefficients[0] * 2 L current - coefficients[1] * previous``."""
    stencil = Stencil(*stencil_fields)
    product = stencil.diagonal * current
    for i in range(8):
        product += stencil.weights[:, i : i + 1] * gather_pixels(current, stencil.neighbors[:, i])
    return coefficients[0] * product - coefficients[1] * previous


def apply_portable_filter(
    x: Tensor, kernel: Tensor, forward_input: Tensor = None, *, eigenvalue: float
) -> tuple[Tensor, Tensor]:
    """Run the forward or the backward pass of the filter with ``keras.ops``, on any device.

    Parameters
    ----------
    x
        Shape ``(batch, pixel, feature)``: the input or, in the backward pass, the gradient with
        respect to the output.
    kernel
        Shape ``(group, input, order, output)``.
    forward_input
        The input of the forward pass. Giving it selects the backward pass.
    eigenvalue
        Largest eigenvalue of the normalized Laplacian.

    Returns
    -------
    tuple
        ``(output, None)``, or the gradients with respect to `forward_input` and `kernel`.
    """
    group_count, input_count, order, output_count = kernel.shape
    # One block-diagonal product is faster than a product per group, despite the extra arithmetic.
    eye = np.eye(group_count, dtype="float32")[:, None, None, :, None]
    blocks = ops.reshape(kernel[:, :, :, None] * eye, (group_count * input_count, order, -1))
    y, block_gradients = 0.0, []

    def compute_term(
        stencil: Stencil, k: int, a: float, current: Tensor, b: float, previous: Tensor
    ) -> Tensor:
        return _compute_next_term(ops.array([a, b], "float32"), current, previous, *stencil)

    def accumulate_term(stencil: Stencil, k: int, term: Tensor) -> None:
        nonlocal y
        y += ops.matmul(
            term, blocks[:, k] if forward_input is None else ops.transpose(blocks[:, k])
        )
        if forward_input is not None:
            left, right = (ops.reshape(z, (-1, z.shape[-1])) for z in (forward_input, term))
            block_gradients.append(ops.matmul(ops.transpose(left), right))

    stencil = build_stencil(math.isqrt(x.shape[1] // 12), eigenvalue)
    run_chebyshev_recurrence(compute_term, accumulate_term, stencil, x, order)
    if forward_input is None:
        return y, None
    dense_gradient = ops.reshape(
        ops.stack(block_gradients, axis=1),
        (group_count, input_count, order, group_count, output_count),
    )
    return y, ops.sum(dense_gradient * eye, axis=3)


def apply_chebyshev_filter(x: Tensor, kernel: Tensor, eigenvalue: float) -> Tensor:
    """Apply a grouped, differentiable Chebyshev filter, using the CPU kernel where possible.

    Parameters
    ----------
    x
        Shape ``(batch, pixel, group * input)``, in NESTED order.
    kernel
        Shape ``(group, input, order, output)``. Each group filters its own slice of features.
    eigenvalue
        Largest eigenvalue of the normalized Laplacian.

    Returns
    -------
    Tensor
        Shape ``(batch, pixel, group * output)``.
    """
    run_filter = partial(apply_portable_filter, eigenvalue=eigenvalue)
    if is_cpu_kernel_enabled():
        from deepsep.networks.cpu.filter import apply_cpu_filter  # imports Numba, which is slow

        run_filter = partial(apply_cpu_filter, eigenvalue=eigenvalue)

    @attach_custom_gradient
    def forward(x: Tensor, kernel: Tensor) -> tuple[Tensor, Kernel]:
        return run_filter(x, kernel)[0], lambda upstream: run_filter(upstream, kernel, x)

    return forward(x, kernel)
