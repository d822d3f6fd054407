"""A direct implementation of SZU with Keras's built-in layers: the speed baseline."""

from typing import Any

import keras
from keras import layers, ops


def _apply_batch_norm(x: Any) -> Any:
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x)


def _apply_residual_block(x: Any, width: int) -> Any:
    inner = x
    for _ in range(2):
        inner = layers.LeakyReLU(0.01)(
            _apply_batch_norm(layers.Conv3D(width, 3, padding="same")(inner))
        )
    return inner + layers.Conv3D(width, 1)(x)


def _apply_attention_gate(skip: Any, gating: Any, width: int) -> Any:
    combined = _apply_batch_norm(layers.Conv3D(width, 1)(gating)) + _apply_batch_norm(
        layers.Conv3D(width, 1)(skip)
    )
    return skip * ops.sigmoid(_apply_batch_norm(layers.Conv3D(1, 1)(ops.relu(combined))))


def _upsample(x: Any) -> Any:
    _, depth, rows, columns, features = x.shape
    images = ops.reshape(x, (-1, rows, columns, features))
    doubled = layers.UpSampling2D(interpolation="bilinear")(images)
    return ops.reshape(doubled, (-1, depth, 2 * rows, 2 * columns, features))


def build_plain_szu(band_count: int, side: int) -> keras.Model:
    """Build SZU small, which maps patches `(band_count, side, side)` to y `(side, side)`."""
    widths = (8, 16, 32, 64, 128)
    maps = keras.Input((band_count, side, side))
    x = {(0, 0): _apply_residual_block(ops.expand_dims(maps, -1), widths[0])}
    for i in range(1, 5):
        x[i, 0] = _apply_residual_block(layers.AveragePooling3D((1, 2, 2))(x[i - 1, 0]), widths[i])
    gated = {}
    for j in range(1, 5):
        for i in range(5 - j):
            upsampled = _upsample(x[i + 1, j - 1])
            gated[i, j] = _apply_attention_gate(x[i, j - 1], upsampled, widths[i])
            joined = ops.concatenate([upsampled, *(gated[i, k] for k in range(1, j + 1))], -1)
            x[i, j] = _apply_residual_block(joined, widths[i])
    fused = layers.Conv3D(1, 3, padding="same")(ops.concatenate([x[0, j] for j in range(1, 5)], -1))
    y = layers.Conv2D(1, 3, padding="same")(ops.transpose(fused[..., 0], (0, 2, 3, 1)))
    return keras.Model(maps, y[..., 0])
