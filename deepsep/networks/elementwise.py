"""Element-wise and pooling operations, written to make as few passes over memory as possible.

Tensors have shape (batch, pixel, feature) in NESTED order, so every four consecutive pixels are
the children of one pixel at half the nside.
"""

from keras import ops

from deepsep.networks.backend import Kernel, Tensor, attach_custom_gradient, compile_kernel


def split_child_pixels(x: Tensor) -> list[Tensor]:
    """Return ``[x[:, 0::4], x[:, 1::4], x[:, 2::4], x[:, 3::4]]``."""
    return ops.unstack(ops.reshape(x, (-1, x.shape[1] // 4, 4, x.shape[2])), axis=2)


@compile_kernel
def _compute_elu(x: Tensor, bias: Tensor) -> Tensor:
    x += bias
    # Near 0, this Taylor series is as accurate as expm1 and takes half the time.
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))))
    return ops.where(x > 0, x, ops.where(x > -0.2, series, ops.exp(x) - 1))


@compile_kernel
def _compute_elu_gradients(upstream: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    x_gradient = upstream * ops.minimum(y + 1, 1)
    return x_gradient, ops.sum(x_gradient, axis=(0, 1))


@attach_custom_gradient
def apply_biased_elu(x: Tensor, bias: Tensor) -> tuple[Tensor, Kernel]:
    """Compute ``elu(x + bias)``, with one bias per feature."""
    y = _compute_elu(x, bias)
    return y, lambda upstream: _compute_elu_gradients(upstream, y)


@compile_kernel
def _compute_max_and_argmax(x: Tensor) -> tuple[Tensor, Tensor]:
    a, b, c, d = split_child_pixels(x)
    y = ops.maximum(ops.maximum(a, b), ops.maximum(c, d))
    argmax = ops.where(a == y, 0, ops.where(b == y, 1, ops.where(c == y, 2, 3)))
    return y, ops.cast(argmax, "int8")


@compile_kernel
def _scatter_to_argmax(upstream: Tensor, argmax: Tensor) -> Tensor:
    is_argmax = argmax[:, :, None] == ops.cast(ops.arange(4)[:, None], "int8")
    children = ops.where(is_argmax, upstream[:, :, None], 0.0)
    return ops.reshape(children, (-1, 4 * argmax.shape[1], argmax.shape[2]))


@attach_custom_gradient
def max_pool_children(x: Tensor) -> tuple[Tensor, Kernel]:
    """Take the maximum of every four pixels. In a tie, the first receives the gradient."""
    y, argmax = _compute_max_and_argmax(x)
    return y, lambda upstream: _scatter_to_argmax(upstream, argmax)


@compile_kernel
def _sum_children(x: Tensor) -> Tensor:
    return sum(split_child_pixels(x))


@attach_custom_gradient
def repeat_to_children(x: Tensor) -> tuple[Tensor, Kernel]:
    """Repeat every pixel four times, which doubles nside."""
    children = ops.concatenate([x] * 4, axis=-1)
    return ops.reshape(children, (-1, 4 * x.shape[1], x.shape[2])), _sum_children
