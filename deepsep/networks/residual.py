"""The default network: a per-pixel perceptron that predicts the error of a linear estimate."""

import keras
from keras import ops

from deepsep.networks.backend import Tensor, compile_differentiable_kernel
from deepsep.networks.dropout import NoiseKeys
from deepsep.networks.layers import DropoutDense, Shape

PIXELS_PER_EXAMPLE = 256

# The inputs have an rms of order 1 where foregrounds are faint. Above this rms, the error grows
# with the foregrounds.
_BRIGHT_INPUT_RMS = 10.0

# The dropout regularizer counts each patch of about 15 degrees as an independent example.
# Counting whole skies would raise the learned rate and reduce the accuracy.
_PATCHES_PER_SKY = 192


@compile_differentiable_kernel
def _compute_half_asinh(x: Tensor) -> Tensor:
    sign = ops.where(x < 0, -1.0, 1.0)
    return sign * ops.log(sign * x + ops.sqrt(1.0 + x * x)) / 2.0


@keras.saving.register_keras_serializable("deepsep")
class Compress(keras.layers.Layer):
    """Compute ``asinh(x) / 2`` from a logarithm; TensorFlow's asinh is much slower on a CPU."""

    def call(self, x: Tensor) -> Tensor:
        return _compute_half_asinh(x)

    def compute_output_shape(self, x_shape: Shape) -> Shape:
        return x_shape


@compile_differentiable_kernel
def _combine_maps(maps: Tensor, coefficients: Tensor, others: Tensor) -> Tensor:
    log_scale, offset, log_variance = ops.unstack(others, axis=-1)
    brightness = ops.sqrt(1.0 + ops.mean(ops.square(maps), axis=-1) / _BRIGHT_INPUT_RMS**2)
    combination = ops.sum(maps * coefficients, axis=-1) / maps.shape[-1] ** 0.5
    error = combination * ops.exp(ops.minimum(log_scale, 8.0)) / brightness + offset * ops.sqrt(
        brightness
    )
    # The tanh bound makes far out-of-distribution maps give a large sigma instead of an overflow.
    return ops.stack([error, -10.0 * ops.tanh(log_variance / 5.0) - ops.log(brightness)], axis=-1)


@keras.saving.register_keras_serializable("deepsep")
class LocalCombination(keras.layers.Layer):
    """Combine the n input maps m with predicted per-pixel coefficients c.

    With ``others = (a, o, v)`` and ``b = sqrt(1 + mean(m**2) / 100)``, the two outputs are::

        error         = exp(min(a, 8)) * sum(c * m) / (b * sqrt(n)) + o * sqrt(b)
        log precision = -10 * tanh(v / 5) - log(b)

    Predicting coefficients rather than the error itself lets the network follow Galactic
    emission over many orders of magnitude.
    """

    def call(self, maps: Tensor, coefficients: Tensor, others: Tensor) -> Tensor:
        return _combine_maps(maps, coefficients, others)

    def compute_output_shape(self, maps_shape: Shape, *_: Shape) -> Shape:
        return (*maps_shape[:-1], 2)


def build_residual_network(
    channel_count: int,
    *,
    feature_count: int = 96,
    layer_count: int = 3,
    dropout_sky_count: int | None = None,
) -> keras.Model:
    """Build the network of the residual method. Before training, it predicts an error of zero.

    Parameters
    ----------
    channel_count
        Number of input maps.
    feature_count, layer_count
        Width and number of the hidden layers.
    dropout_sky_count
        Number of training skies. If given, the coefficient layer uses concrete dropout.

    Returns
    -------
    keras.Model
        Maps ``(batch, PIXELS_PER_EXAMPLE, channel_count)`` to ``(batch, PIXELS_PER_EXAMPLE, 2)``.
        Pixels are independent and may come in any order. Channel 0 is the scaled error of the
        linear estimate, and channel 1 is its log precision, ``-log(sigma**2)``.
    """
    inputs = keras.Input((PIXELS_PER_EXAMPLE, channel_count), name="maps")
    x = keras.layers.Dense(feature_count, "silu", name="layer1")(Compress()(inputs))
    for layer_number in range(2, layer_count + 1):
        x = x + keras.layers.Dense(feature_count, "silu", name=f"layer{layer_number}")(x)
    if dropout_sky_count is None:
        coefficients = keras.layers.Dense(
            channel_count, kernel_initializer="zeros", name="coefficients"
        )(x)
    else:
        head = DropoutDense(
            channel_count,
            rate=0.002,
            skies=dropout_sky_count * _PATCHES_PER_SKY,
            name="coefficients",
        )
        coefficients = head(x, NoiseKeys(name="noise")(inputs))
    others = keras.layers.Dense(3, kernel_initializer="zeros", name="others")(x)
    outputs = LocalCombination()(inputs, coefficients, others)
    return keras.Model(inputs, outputs, name="residual_network")
