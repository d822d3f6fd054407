"""Batch normalization across replicas, fused with its activation to save passes over memory."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from keras import ops

from deepsep.networks.backend import (
    Kernel,
    Tensor,
    attach_custom_gradient,
    compile_differentiable_kernel,
    compile_kernel,
    sum_over_replicas,
)

_EPSILON = 1e-5


class BatchNormTerm(NamedTuple):
    """The operands of ``gamma * (x - mean) / sqrt(variance + epsilon) + beta``."""

    x: Tensor
    gamma: Tensor
    beta: Tensor
    mean: Tensor
    variance: Tensor


@compile_kernel
def _sum_per_feature(left: Tensor, right: Tensor) -> Tensor:
    """Return shape ``(3, feature)``: ``sum(left)``, ``sum(left * right)`` and the element count."""
    # Merging the column and feature axes fills the SIMD lanes even with few features.
    column_count, feature_count = ops.shape(left)[-2], left.shape[-1]
    left, right = (ops.reshape(x, (-1, column_count * feature_count)) for x in (left, right))
    count = ops.full((column_count * feature_count,), ops.cast(ops.shape(left)[0], "float32"))
    column_sums = ops.stack([ops.sum(left, axis=0), ops.sum(left * right, axis=0), count])
    return ops.sum(ops.reshape(column_sums, (3, column_count, feature_count)), axis=1)


def compute_batch_statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    """Compute each feature's mean and biased variance over all replicas, without gradients."""
    total, squares, count = ops.unstack(
        sum_over_replicas(_sum_per_feature(*[ops.stop_gradient(x)] * 2))
    )
    return total / count, ops.maximum(squares / count - (total / count) ** 2, 0.0)


def _to_affine_operands(terms: Sequence[BatchNormTerm]) -> list[Tensor]:
    """Express the sum of `terms` as ``[shift, x_0, scale_0, x_1, scale_1, ...]``."""
    scales = [term.gamma * ops.rsqrt(term.variance + _EPSILON) for term in terms]
    pairs = list(zip(terms, scales, strict=True))
    shift = sum(term.beta - term.mean * scale for term, scale in pairs)
    return [shift, *(operand for term, scale in pairs for operand in (term.x, scale))]


def _evaluate_affine(operands: Sequence[Tensor]) -> Tensor:
    """Compute ``shift + sum_i x_i * scale_i`` from the output of `_to_affine_operands`."""
    return sum(
        (x * scale for x, scale in zip(operands[1::2], operands[2::2], strict=True)), operands[0]
    )


@functools.cache
def _compile_activation_kernels(slope: float, residual_count: int) -> tuple[Kernel, Kernel]:
    """Return the forward kernel, and the kernel that multiplies by the activation's derivative."""

    def multiply_by_derivative(x: Tensor, *operands: Tensor) -> Tensor:
        return ops.where(_evaluate_affine(operands) > 0, x, slope * x)

    def forward(*args: Tensor) -> Tensor:
        return sum(
            args[:residual_count],
            multiply_by_derivative(_evaluate_affine(args[residual_count:]), *args[residual_count:]),
        )

    return compile_differentiable_kernel(forward), compile_kernel(multiply_by_derivative)


def normalize_and_activate(
    terms: Sequence[BatchNormTerm], slope: float, residuals: Sequence[Tensor] = ()
) -> Tensor:
    """Compute ``leaky_relu(sum(terms)) + sum(residuals)`` with fixed means and variances.

    `slope` applies to negative values: 0 gives a ReLU and 1 the identity.
    """
    return _compile_activation_kernels(slope, len(residuals))[0](
        *residuals, *_to_affine_operands(terms)
    )


_combine_linearly = compile_kernel(lambda upstream, x, a, b, c: a * upstream + b * x + c)


def _compute_term_gradients(upstream: Tensor, term: BatchNormTerm) -> list[Tensor]:
    """Return the gradients for x, gamma and beta, given that the statistics are those of x."""
    beta_gradient, weighted_sum, count = ops.unstack(_sum_per_feature(upstream, term.x))
    inverse_std = ops.rsqrt(term.variance + _EPSILON)
    gamma_gradient = (weighted_sum - term.mean * beta_gradient) * inverse_std
    global_beta_gradient, global_gamma_gradient, count = ops.unstack(
        sum_over_replicas(ops.stack([beta_gradient, gamma_gradient, count]))
    )
    scale, slope = term.gamma * inverse_std, global_gamma_gradient / count * inverse_std
    x_gradient = _combine_linearly(
        upstream,
        term.x,
        scale,
        -scale * slope,
        scale * (slope * term.mean - global_beta_gradient / count),
    )
    return [x_gradient, gamma_gradient, beta_gradient]


def batch_normalize_and_activate(
    terms: Sequence[BatchNormTerm], slope: float, residuals: Sequence[Tensor] = ()
) -> Tensor:
    """Compute `normalize_and_activate` for statistics from `compute_batch_statistics`.

    The gradient includes the dependence of each term's mean and variance on its x.
    """

    @attach_custom_gradient
    def forward(*args: Tensor) -> tuple[Tensor, Kernel]:
        residual_args, term_args = args[: len(residuals)], args[len(residuals) :]
        traced_terms = [
            BatchNormTerm._make(term_args[3 * i : 3 * i + 3] + term[3:])
            for i, term in enumerate(terms)
        ]

        def compute_gradients(upstream: Tensor) -> tuple[Tensor, ...]:
            sum_gradient = _compile_activation_kernels(slope, len(residuals))[1](
                upstream, *_to_affine_operands(traced_terms)
            )
            # A one-dimensional residual is a bias, whose gradient is summed per feature.
            residual_gradients = [
                upstream if len(x.shape) > 1 else _sum_per_feature(upstream, upstream)[0]
                for x in residual_args
            ]
            return *residual_gradients, *(
                gradient
                for term in traced_terms
                for gradient in _compute_term_gradients(sum_gradient, term)
            )

        return normalize_and_activate(traced_terms, slope, residual_args), compute_gradients

    return forward(*residuals, *(operand for term in terms for operand in term[:3]))
