"""The layers of SZU, which act on volumes of shape (batch, depth, row, column, feature).

The weights are named after the modules of the authors' PyTorch program, with underscores for
dots, and are initialized as in PyTorch. The argument ``below`` is a volume of the next coarser
level, padded by `Rim`; a layer treats it as if it had been upsampled by a factor of two.
"""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from deepsep.networks.backend import Tensor, compile_differentiable_kernel
from deepsep.networks.convolution import convolve, convolve_upsampled
from deepsep.networks.normalization import (
    BatchNormTerm,
    batch_normalize_and_activate,
    compute_batch_statistics,
    normalize_and_activate,
)
from deepsep.networks.scales import Shape, pad_edges

_LEAKY_RELU_SLOPE = 0.01
_BATCH_NORM_MOMENTUM = 0.9


class _SzuLayer(keras.layers.Layer):
    """Base of the layers that own convolution and batch normalization weights."""

    def __init__(self, features: int, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})  # overrides the global dtype policy
        self.features = features

    def _add_conv_weights(self, prefix: str, *shape: int) -> list[keras.Variable]:
        """Add a kernel of `shape` and its bias."""
        limit = 1 / math.sqrt(math.prod(shape[:-1]))
        return [
            self.add_weight(
                weight_shape, keras.initializers.RandomUniform(-limit, limit), name=prefix + suffix
            )
            for suffix, weight_shape in {"weight": shape, "bias": shape[-1:]}.items()
        ]

    def _add_norm_weights(self, prefix: str, feature_count: int) -> list[keras.Variable]:
        """Add gamma, beta, the running mean and the running variance."""
        initializers = {
            "weight": "ones",
            "bias": "zeros",
            "running_mean": "zeros",
            "running_var": "ones",
        }
        return [
            self.add_weight(
                (feature_count,),
                initializer,
                name=f"{prefix}_{suffix}",
                trainable="running" not in suffix,
            )
            for suffix, initializer in initializers.items()
        ]

    def _normalize_and_activate(
        self,
        *branches: tuple[list[Tensor], Tensor, list[keras.Variable]],
        slope: float,
        residuals: Sequence[Tensor] = (),
        training: bool,
    ) -> Tensor:
        """Compute ``leaky_relu(sum of the batch-normalized branches) + sum(residuals)``.

        A branch consists of the summands of a convolution, its bias and its normalization weights.
        """
        terms = []
        if not (training and self.trainable):
            for (first, *others), bias, (gamma, beta, mean, variance) in branches:
                terms.append(BatchNormTerm(first, gamma, beta, mean - bias, variance))
                terms += [BatchNormTerm(x, gamma, 0.0, 0.0, variance) for x in others]
            return normalize_and_activate(terms, slope, residuals)
        for summands, bias, (gamma, beta, *running_statistics) in branches:
            x = sum(summands[1:], summands[0])
            mean, variance = compute_batch_statistics(x)
            # The bias cancels in training. `0 * bias` gives it the zero gradient that optimizers
            # expect instead of None.
            terms.append(BatchNormTerm(x, gamma, beta + 0 * bias, mean, variance))
            for running, current in zip(running_statistics, (mean + bias, variance), strict=True):
                running.assign(
                    _BATCH_NORM_MOMENTUM * running + (1 - _BATCH_NORM_MOMENTUM) * current
                )
        return batch_normalize_and_activate(terms, slope, residuals)

    def compute_output_shape(self, x_shape: Shape) -> Shape:
        return (*x_shape[:-1], self.features)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "features": self.features}


@keras.saving.register_keras_serializable("deepsep")
class Convolution(_SzuLayer):
    """A zero-padded convolution of size 3, with bias, over an image or a volume."""

    def build(self, x_shape: Shape) -> None:
        self.conv = self._add_conv_weights(
            "", *[3] * (len(x_shape) - 2), x_shape[-1], self.features
        )

    def call(self, x: Tensor) -> Tensor:
        return convolve(x, self.conv[0]) + self.conv[1]


def _convolve_concatenated(below: Tensor, x: Tensor, kernel: Tensor) -> list[Tensor]:
    """Return the summands of the convolution of ``concatenate([upsample(below), x])``."""
    if below is None:
        return [convolve(x, kernel)]
    below_kernel, x_kernel = ops.split(kernel, [below.shape[-1]], axis=-2)
    return [convolve_upsampled(below, below_kernel), convolve(x, x_kernel)]


@keras.saving.register_keras_serializable("deepsep")
class Block(_SzuLayer):
    """A residual block: two of (3x3x3 convolution, batch norm, leaky ReLU), plus a 1x1x1 shortcut.

    The input is ``x``, preceded on the feature axis by the upsampled ``below`` if that is given.
    """

    def build(self, x_shape: Shape, below_shape: Shape | None = None) -> None:
        fan_in, features = x_shape[-1] + (below_shape[-1] if below_shape else 0), self.features
        self.conv1 = self._add_conv_weights("conv1_", 3, 3, 3, fan_in, features)
        self.conv2 = self._add_conv_weights("conv2_", 3, 3, 3, features, features)
        self.shortcut = self._add_conv_weights("conv_res_", 1, 1, 1, fan_in, features)
        self.norm1, self.norm2 = (self._add_norm_weights(name, features) for name in ("bn1", "bn2"))

    def call(self, x: Tensor, below: Tensor = None, training: bool = False) -> Tensor:
        first = _convolve_concatenated(below, x, self.conv1[0]), self.conv1[1], self.norm1
        y = self._normalize_and_activate(first, slope=_LEAKY_RELU_SLOPE, training=training)
        second = [convolve(y, self.conv2[0])], self.conv2[1], self.norm2
        residuals = [*_convolve_concatenated(below, x, self.shortcut[0]), self.shortcut[1]]
        return self._normalize_and_activate(
            second, slope=_LEAKY_RELU_SLOPE, residuals=residuals, training=training
        )


_apply_attention = compile_differentiable_kernel(lambda x, score: x * score)


@keras.saving.register_keras_serializable("deepsep")
class Gate(_SzuLayer):
    """An additive attention gate, ``x * sigmoid(psi(relu(W_gate(below) + W_x(x))))``.

    Each of ``W_gate``, ``W_x`` and ``psi`` is a 1x1x1 convolution followed by batch norm.
    """

    def build(self, x_shape: Shape, below_shape: Shape) -> None:
        features = self.features
        self.gate_conv = self._add_conv_weights("W_gate_0_", 1, 1, 1, below_shape[-1], features)
        self.x_conv = self._add_conv_weights("W_x_0_", 1, 1, 1, x_shape[-1], features)
        self.psi_conv = self._add_conv_weights("psi_0_", 1, 1, 1, features, 1)
        self.gate_norm = self._add_norm_weights("W_gate_1", features)
        self.x_norm = self._add_norm_weights("W_x_1", features)
        self.psi_norm = self._add_norm_weights("psi_1", 1)

    def call(self, x: Tensor, below: Tensor, training: bool = False) -> Tensor:
        hidden = self._normalize_and_activate(
            ([convolve_upsampled(below, self.gate_conv[0])], self.gate_conv[1], self.gate_norm),
            ([convolve(x, self.x_conv[0])], self.x_conv[1], self.x_norm),
            slope=0,
            training=training,
        )
        psi = [convolve(hidden, self.psi_conv[0])], self.psi_conv[1], self.psi_norm
        logit = self._normalize_and_activate(psi, slope=1, training=training)
        return _apply_attention(x, ops.sigmoid(logit))


@keras.saving.register_keras_serializable("deepsep")
class Rim(keras.layers.Layer):
    """Pad the rows and columns by one pixel on each side, replicating the edge."""

    def call(self, x: Tensor) -> Tensor:
        return pad_edges(x)

    def compute_output_shape(self, x_shape: Shape) -> Shape:
        return (*x_shape[:-3], *(size and size + 2 for size in x_shape[-3:-1]), x_shape[-1])
