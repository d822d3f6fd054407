"""The correspondence between the weights of `sphere_unet` and those of the authors' program."""

from collections.abc import Iterator, Mapping

import keras
import numpy as np

VARIABLE_NAMES = ("kernel", "bias", "p_logit")


def iterate_original_names(network: keras.Model) -> Iterator[tuple[keras.Variable, list[str]]]:
    """Yield each trainable variable with the original name of each of its groups.

    A group's slice of a variable, when flattened, equals the flattened original variable.
    """
    for layer in network.layers:
        if not layer.trainable_weights:
            continue
        base_name, _, band_suffix = layer.name.partition("_band")
        scopes = base_name.split("_")
        if scopes[0] in ("encoder", "skip"):
            bands = [int(band_suffix)] if band_suffix else range(layer.groups)
            paths = [[*scopes[:2], f"band{band}", *scopes[2:]] for band in bands]
        else:
            paths = [scopes]
        for name in VARIABLE_NAMES:
            yield getattr(layer, name), ["/".join([*path, name]) for path in paths]


def list_checkpoint_layers(nside: int, band_count: int) -> list[str]:
    """List the original layer names in the order in which the authors' checkpoints number them."""
    nsides = [1 << level for level in range(nside.bit_length())]
    names = [
        f"encoder/nside{n}/band{band}/{conv}"
        for n in reversed(nsides)
        for conv in ("conv1", "conv2")
        for band in range(band_count)
    ]
    for n in nsides:
        skips = [f"skip/nside{n}/band{band}" for band in range(band_count)]
        names += [f"decoder/nside{n}/conv1", *skips, f"decoder/nside{n}/conv2"] if n > 1 else skips
    return [*names, "head"]


def set_original_weights(network: keras.Model, weights: Mapping[str, np.ndarray]) -> None:
    """Assign weights with the original names, such as ``encoder/nside16/band0/conv1/kernel``."""
    for variable, names in iterate_original_names(network):
        variable.assign(np.reshape([weights[name] for name in names], variable.shape))
