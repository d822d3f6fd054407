"""Layers on NESTED HEALPix maps, of shape (batch, pixel, feature).

A layer with ``groups`` evaluates that many independent copies in one tensor: group g owns the g-th
slice of the feature axis. In the network of Petroff et al. (2020), each band's encoder is a group.

Class names, constructor and call arguments, and the order of ``add_weight`` calls are part of the
stored model format.
"""

import math
import zlib
from typing import Any

import healpy as hp
import keras
import numpy as np
from keras import ops

from deepsep.networks.backend import Tensor, add_control_dependency, compile_differentiable_kernel
from deepsep.networks.chebyshev import apply_chebyshev_filter
from deepsep.networks.dropout import apply_concrete_dropout
from deepsep.networks.elementwise import apply_biased_elu, max_pool_children, repeat_to_children
from deepsep.networks.graph import get_largest_eigenvalue

Shape = tuple[int, ...]

_PRIOR_LENGTH_SCALE = 1e-4


@compile_differentiable_kernel
def _compute_dropout_penalty(kernel: Tensor, p_logit: Tensor, fan_in: Tensor) -> Tensor:
    """Compute the regularizer of concrete dropout for a training set of one example.

    It is the sum over groups of ``l**2 * sum(W**2) / (1 - p) - 2 * fan_in * H(p)``, where l is
    the prior length scale and H the entropy of a Bernoulli variable.
    """
    p = ops.sigmoid(p_logit)
    squared_norms = ops.sum(ops.square(ops.reshape(kernel, (p.shape[0], -1))), axis=1)
    entropy = ops.softplus(p_logit) - p * p_logit
    return ops.sum(_PRIOR_LENGTH_SCALE**2 * squared_norms / (1.0 - p) - 2.0 * fan_in * entropy)


class _DropoutLayer(keras.layers.Layer):
    """Base of the layers that apply concrete dropout to their input, with a learned rate per group.

    Parameters
    ----------
    groups
        Number of independent copies of the layer.
    rate
        Initial dropout rate.
    skies
        Size of the training set, by which the dropout regularizer is divided.
    """

    def __init__(self, groups: int = 1, rate: float = 0.1, skies: int = 800, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.groups = groups
        self.rate = rate
        self.skies = skies

    def _add_rate_weight(self, fan_in: int) -> None:
        initializer = keras.initializers.Constant(math.log(self.rate / (1 - self.rate)))
        # A regularizer is used because the replicas' threads would share the list of `add_loss`.
        self.p_logit = self.add_weight(
            (self.groups,),
            initializer,
            regularizer=lambda p_logit: (
                _compute_dropout_penalty(self.kernel, p_logit, float(fan_in)) / self.skies
            ),
            name="p_logit",
        )

    def _apply_dropout(self, x: Tensor, keys: Tensor, training: bool) -> Tensor:
        fan_in = x.shape[-1] // self.groups
        if not training:
            return x
        stream = np.uint32(zlib.crc32(self.name.encode()))
        return apply_concrete_dropout(x, ops.repeat(self.p_logit, fan_in), keys, stream)

    def get_config(self) -> dict[str, Any]:
        config = {"groups": self.groups, "rate": self.rate, "skies": self.skies}
        return {**super().get_config(), **config}


@keras.saving.register_keras_serializable("deepsep")
class ChebyshevConv(_DropoutLayer):
    """Concrete dropout, then the graph convolution ``sum_k T_k(L) x W_k + b + plus``.

    The kernel has shape (group, input, order, output). ``plus`` is an optional call argument.

    Parameters
    ----------
    features
        Number of outputs per group.
    order
        Number of Chebyshev terms; the receptive field has a radius of ``order - 1`` pixels.
    elu
        Whether to apply the ELU activation to the result.
    eigenvalue
        Largest eigenvalue of the normalized Laplacian. Default: the value for the input's nside,
        which is then stored in the configuration.
    """

    def __init__(
        self,
        features: int,
        order: int = 9,
        elu: bool = False,
        eigenvalue: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.features = features
        self.order = order
        self.elu = elu
        self.eigenvalue = eigenvalue

    def build(self, x_shape: Shape) -> None:
        self.nside = hp.npix2nside(x_shape[1])
        self.eigenvalue = self.eigenvalue or get_largest_eigenvalue(self.nside)
        fan_in = x_shape[2] // self.groups
        kernel_initializer = keras.initializers.TruncatedNormal(
            stddev=(fan_in * (self.order + 0.5) / 2) ** -0.5
        )
        bias_initializer = keras.initializers.RandomUniform(-0.05, 0.05)
        kernel_shape = (self.groups, fan_in, self.order, self.features)
        self.kernel = self.add_weight(kernel_shape, kernel_initializer, name="kernel")
        self.bias = self.add_weight((self.groups, self.features), bias_initializer, name="bias")
        self._add_rate_weight(fan_in)

    def call(self, x: Tensor, keys: Tensor, plus: Tensor = None, training: bool = False) -> Tensor:
        x = self._apply_dropout(x, keys, training)
        assert self.eigenvalue
        y = apply_chebyshev_filter(x, self.kernel, self.eigenvalue)
        add_bias = apply_biased_elu if self.elu else ops.add
        return add_bias(y if plus is None else y + plus, ops.reshape(self.bias, (-1,)))

    def compute_output_shape(self, x_shape: Shape) -> Shape:
        return (*x_shape[:2], self.groups * self.features)

    def get_config(self) -> dict[str, Any]:
        names = ("features", "order", "elu", "eigenvalue")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}


@keras.saving.register_keras_serializable("deepsep")
class DropoutDense(_DropoutLayer):
    """Concrete dropout, then ``x W + b`` in each pixel. W and b are initialized to zero."""

    def __init__(self, features: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.features = features

    def build(self, x_shape: Shape) -> None:
        self.kernel = self.add_weight((x_shape[2], self.features), "zeros", name="kernel")
        self.bias = self.add_weight((self.features,), "zeros", name="bias")
        self._add_rate_weight(x_shape[2])

    def call(self, x: Tensor, keys: Tensor, training: bool = False) -> Tensor:
        return ops.matmul(self._apply_dropout(x, keys, training), self.kernel) + self.bias

    def compute_output_shape(self, x_shape: Shape) -> Shape:
        return (*x_shape[:2], self.features)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "features": self.features}


@keras.saving.register_keras_serializable("deepsep")
class Skip(_DropoutLayer):
    """A skip connection: concrete dropout, then ``sum_g (w_g x_g + b_g)`` with scalar w_g, b_g."""

    def build(self, x_shape: Shape) -> None:
        self.kernel = self.add_weight((self.groups,), "ones", name="kernel")
        self.bias = self.add_weight((self.groups,), "zeros", name="bias")
        self._add_rate_weight(x_shape[2] // self.groups)

    def call(self, x: Tensor, keys: Tensor, training: bool = False) -> Tensor:
        feature_count = x.shape[-1] // self.groups
        sum_matrix = self.kernel[:, None, None] * np.eye(feature_count, dtype="float32")
        x = self._apply_dropout(x, keys, training)
        y = ops.reshape(x, (-1, x.shape[-1])) @ ops.reshape(sum_matrix, (-1, feature_count))
        offset = ops.broadcast_to(ops.sum(self.bias), (feature_count,))
        return ops.reshape(y, (-1, x.shape[1], feature_count)) + offset

    def compute_output_shape(self, x_shape: Shape) -> Shape:
        return (*x_shape[:2], x_shape[2] // self.groups)


@keras.saving.register_keras_serializable("deepsep")
class Band(keras.layers.Layer):
    """Select one band of ``maps`` once ``after`` has been computed, to serialize the encoders."""

    def __init__(self, band: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.band = band

    def call(self, maps: Tensor, after: Tensor) -> Tensor:
        return add_control_dependency(after, maps)[..., self.band : self.band + 1]

    def compute_output_shape(self, maps_shape: Shape) -> Shape:
        return (*maps_shape[:2], 1)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "band": self.band}


@keras.saving.register_keras_serializable("deepsep")
class Pool(keras.layers.Layer):
    """Halve nside by taking the maximum of each pixel's four children."""

    def call(self, x: Tensor) -> Tensor:
        return max_pool_children(x)

    def compute_output_shape(self, x_shape: Shape) -> Shape:
        return (x_shape[0], x_shape[1] // 4, x_shape[2])


@keras.saving.register_keras_serializable("deepsep")
class Unpool(keras.layers.Layer):
    """Double nside by copying each pixel's value to its four children."""

    def call(self, x: Tensor) -> Tensor:
        return repeat_to_children(x)

    def compute_output_shape(self, x_shape: Shape) -> Shape:
        return (x_shape[0], 4 * x_shape[1], x_shape[2])
