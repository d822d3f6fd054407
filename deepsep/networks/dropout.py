"""Concrete dropout (Gal et al. 2017) with counter-based noise.

Each uniform variate is a hash of the seed, the step, the example's index in the global batch, the
layer, the pixel and the feature. The noise is therefore independent of the number of replicas and
of interruptions, and the backward pass can regenerate the mask instead of storing it.
"""

from typing import Any

import keras
import numpy as np
from keras import ops

from deepsep.networks.backend import Kernel, Tensor, compile_kernel, compute_replica_offset
from deepsep.networks.elementwise import split_child_pixels


def _to_uint32(value: int) -> Tensor:
    return ops.convert_to_tensor(np.uint32(value))


def _hash_uint32(x: Tensor) -> Tensor:
    """Apply the MurmurHash3 finalizer, a bijection in which each input bit affects all outputs."""
    x = (x ^ ops.right_shift(x, _to_uint32(16))) * _to_uint32(0x85EBCA6B)
    x = (x ^ ops.right_shift(x, _to_uint32(13))) * _to_uint32(0xC2B2AE35)
    return x ^ ops.right_shift(x, _to_uint32(16))


def _arange_uint32(size: Tensor) -> Tensor:
    return ops.cast(ops.arange(size, dtype="int32"), "uint32")


def generate_uniform_noise(
    keys: Tensor, stream: Tensor, pixel_count: int, feature_count: int
) -> Tensor:
    """Generate uniform variates in (0, 1), of shape ``(batch, pixel_count, feature_count)``.

    `keys` holds one uint32 per example, and the uint32 `stream` identifies the layer.
    """
    key = _hash_uint32(keys ^ stream)[:, None]
    pixel_hash = _hash_uint32(_arange_uint32(pixel_count) ^ key) + key
    feature_hash = _hash_uint32(_arange_uint32(feature_count) + _hash_uint32(key))
    bits = _hash_uint32(pixel_hash[:, :, None] ^ feature_hash[:, None, :])
    return (
        ops.cast(ops.cast(ops.right_shift(bits, _to_uint32(9)), "int32"), "float32") + 0.5
    ) / 2**23


def _sample_keep_mask(x: Tensor, p_logit: Tensor, keys: Tensor, stream: Tensor) -> Tensor:
    """Sample ``1 - z``, where z is a relaxed Bernoulli variate of temperature 2/3."""
    u = generate_uniform_noise(keys, stream, *x.shape[1:])
    sqrt_odds = u * ops.rsqrt(u * (1.0 - u))
    # At this temperature, 1 - sigmoid(1.5 log r) = 1 / (1 + r**1.5), which needs no logarithm.
    return 1.0 / (1.0 + ops.exp(1.5 * p_logit) * (sqrt_odds * sqrt_odds * sqrt_odds))


@compile_kernel
def _apply_mask(x: Tensor, p_logit: Tensor, *noise_keys: Tensor) -> Tensor:
    return x * _sample_keep_mask(x, p_logit, *noise_keys) * (1.0 + ops.exp(p_logit))


@compile_kernel
def _compute_logit_gradient_terms(
    y: Tensor, upstream: Tensor, x_gradient: Tensor, p_logit: Tensor
) -> Tensor:
    """Compute ``upstream * y * (p + 1.5 * (keep_mask - 1))``, summed over every four pixels.

    The mask is not regenerated, since ``upstream * keep_mask = (1 - p) * x_gradient``.
    """
    p, children = (
        ops.sigmoid(p_logit),
        zip(
            split_child_pixels(y),
            split_child_pixels(upstream),
            split_child_pixels(x_gradient),
            strict=True,
        ),
    )
    return sum(a * ((p - 1.5) * b + 1.5 * (1.0 - p) * c) for a, b, c in children)


def apply_concrete_dropout(x: Tensor, p_logit: Tensor, keys: Tensor, stream: Tensor) -> Tensor:
    """Compute ``x * (1 - z) / (1 - p)``, with ``z = sigmoid((logit(p) + logit(u)) / (2/3))``.

    Parameters
    ----------
    x
        Shape ``(batch, pixel, feature)``; the number of pixels is a multiple of 4.
    p_logit
        Shape ``(feature,)``: the logit of the dropout rate p.
    keys, stream
        Select the uniform variates u; see `generate_uniform_noise`.
    """
    noise_keys = (keys, ops.convert_to_tensor(stream))

    @ops.custom_gradient
    def forward(x: Tensor, p_logit: Tensor) -> tuple[Tensor, Kernel]:
        y = _apply_mask(x, p_logit, *noise_keys)

        def compute_gradients(upstream: Tensor) -> tuple[Tensor, Tensor]:
            x_gradient = _apply_mask(upstream, p_logit, *noise_keys)
            # The sum stays outside XLA, whose reductions are slow when fused with arithmetic.
            return x_gradient, ops.sum(
                _compute_logit_gradient_terms(y, upstream, x_gradient, p_logit), axis=(0, 1)
            )

        return y, compute_gradients

    return forward(x, p_logit)


@keras.saving.register_keras_serializable("deepsep")
class NoiseKeys(keras.layers.Layer):
    """Produce one uint32 dropout key per example, new at each call with ``training=True``."""

    def __init__(self, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.seed = seed
        self.generator = keras.random.SeedGenerator(seed)

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        batch_size = ops.shape(x)[0]
        if not training:
            return _arange_uint32(batch_size)
        seed, step = ops.unstack(ops.cast(self.generator.next(), "uint32"))
        example_indices = _arange_uint32(batch_size) + ops.cast(
            compute_replica_offset(batch_size), "uint32"
        )
        return _hash_uint32(_hash_uint32(_hash_uint32(seed) + step) + example_indices)

    def compute_output_spec(self, x: Tensor, training: bool = False) -> Tensor:
        return keras.KerasTensor(x.shape[:1], "uint32")

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "seed": self.seed}


def has_dropout(network: keras.Model) -> bool:
    """Return whether `network` samples dropout when called with ``training=True``."""
    return any(isinstance(layer, NoiseKeys) for layer in network.layers)


def set_dropout_seed(network: keras.Model, seed: int, step: int = 0) -> None:
    """Make the next call with ``training=True`` draw number `step` of the sequence of `seed`.

    A network without dropout is left unchanged.
    """
    if has_dropout(network):
        network.get_layer("noise").generator.state.assign(np.array([seed, step]))
