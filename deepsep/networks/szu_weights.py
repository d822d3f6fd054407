"""The correspondence between the weights of `szu` and the authors' PyTorch state dict."""

from collections.abc import Mapping
from typing import Literal

import keras
import numpy as np


def _normalize_key(name: str) -> str:
    """Drop the prefix that ``DataParallel`` adds, and replace dots by underscores."""
    return name.removeprefix("module.").replace(".", "_")


def get_variables_by_key(network: keras.Model) -> dict[str, keras.Variable]:
    """Return the variables by state dict key, with underscores for dots."""
    return {
        f"{layer.name}_{variable.name}": variable
        for layer in network.layers
        for variable in layer.weights
    }


def to_channels_last(weight: np.ndarray) -> np.ndarray:
    """Convert a kernel from PyTorch's ``(out, in, ...)`` to Keras's ``(..., in, out)``."""
    return np.moveaxis(weight, (0, 1), (-1, -2)) if weight.ndim > 1 else weight


def infer_architecture(state: Mapping[str, np.ndarray]) -> tuple[int, Literal["small", "large"]]:
    """Infer the arguments ``bands`` and ``size`` of `szu` from a state dict."""
    arrays = {_normalize_key(name): values for name, values in state.items()}
    if not {"final_map2_weight", "conv0_0_conv1_weight"} <= arrays.keys():
        raise ValueError("it is not a state dict of SZU: conv0_0 or final_map2 is missing.")
    is_small = len(arrays["conv0_0_conv1_weight"]) == 8
    return arrays["final_map2_weight"].shape[1], "small" if is_small else "large"


def load_state_dict(network: keras.Model, state: Mapping[str, np.ndarray]) -> None:
    """Assign every variable from a state dict, ignoring unused keys such as ``bn_final_map1``."""
    arrays = {_normalize_key(name): to_channels_last(values) for name, values in state.items()}
    for key, variable in get_variables_by_key(network).items():
        if key not in arrays or arrays[key].shape != variable.shape:
            raise ValueError(
                f"{key} is missing or has the wrong shape; expected {tuple(variable.shape)} with "
                "channels last."
            )
        if not np.isfinite(arrays[key]).all():
            raise ValueError(f"{key} is not finite.")
        variable.assign(arrays[key])
