"""SZU, the attention nested U-Net of Pratt et al. (2025)."""

from collections.abc import Sequence
from typing import Literal

import keras

from deepsep.networks.backend import Tensor
from deepsep.networks.blocks import Block, Convolution, Gate, Rim
from deepsep.networks.scales import Halve

_LEVEL_WIDTHS = {"small": (8, 16, 32, 64, 128), "large": (16, 32, 64, 128, 256)}


def _build_backbone(x: Tensor, widths: Sequence[int]) -> Tensor:
    """Build the nested U-Net, and concatenate the decoder outputs of its finest level.

    Node ``(i, j)`` is at resolution level i, and j counts along the skip path; j = 0 is the
    encoder.
    """
    level_count = len(widths)
    nodes = {(0, 0): Block(widths[0], name="conv0_0")(x)}
    for i in range(1, level_count):
        nodes[i, 0] = Block(widths[i], name=f"conv{i}_0")(Halve()(nodes[i - 1, 0]))
    gated_skips: list[list[Tensor]] = [[] for _ in widths]
    for j in range(1, level_count):
        for i in range(level_count - j):
            below = Rim()(nodes[i + 1, j - 1])
            gated_skips[i].append(Gate(widths[i], name=f"attn{i}_{j}")(nodes[i, j - 1], below))
            skips = keras.layers.Concatenate()([*gated_skips[i]]) if j > 1 else gated_skips[i][0]
            nodes[i, j] = Block(widths[i], name=f"conv{i}_{j}")(skips, below)
    return keras.layers.Concatenate()([nodes[0, j] for j in range(1, level_count)])


def szu(bands: int = 9, size: Literal["small", "large"] = "small") -> keras.Model:
    """Build the network of Pratt et al. (2025), which estimates Compton y from flat patches.

    The bands form the depth axis of a volume with one feature, to which 3D convolutions apply.

    Parameters
    ----------
    bands
        Number of frequency bands.
    size
        ``"small"`` has 8 to 128 features per level, and ``"large"`` has 16 to 256.

    Returns
    -------
    keras.Model
        Maps ``(batch, bands, H, W)`` to ``(batch, H, W)``, where H and W are multiples of 16.
    """
    if size not in _LEVEL_WIDTHS:
        raise ValueError(f"size must be 'small' or 'large', got {size!r}.")
    maps = keras.Input((bands, None, None), name="maps")
    x = _build_backbone(keras.ops.expand_dims(maps, -1), _LEVEL_WIDTHS[size])
    x = keras.ops.transpose(Convolution(1, name="final_map1")(x)[..., 0], (0, 2, 3, 1))
    return keras.Model(maps, Convolution(1, name="final_map2")(x)[..., 0], name=f"szu_{size}")
