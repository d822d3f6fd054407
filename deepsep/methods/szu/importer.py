"""Conversion of the PyTorch state dicts published by Pratt et al. (2025)."""

import math
import pickle
from pathlib import Path

import numpy as np

from deepsep.io.files import PathLike, wrap_input_errors
from deepsep.io.instruments import load_instrument
from deepsep.methods.model import Model
from deepsep.methods.storage import ModelMetadata
from deepsep.methods.szu.features import SzuScaling
from deepsep.options.training import SZ_PRESETS, SzTrainingConfig
from deepsep.runtime.errors import InputError
from deepsep.sky.default_grids import build_training_grid

# The authors' standardization of Planck's PR4 maps from 30 to 857 GHz, in uK_CMB.
_MEAN_UK = (1170.97, 1328.03, 141.115, 30.7031, 58.6967, 301.074, 3920.69, 56256.1, 4064260.0)
_SCALE_UK = (2380.19, 2327.72, 2311.59, 2320.16, 2333.73, 2406.65, 3134.57, 36018.3, 2677660.0)

_LABEL_FWHM_ARCMIN = 10 / math.sqrt(2)
_BEAM_NOTE = (
    "The Gaussian in the released code lacks the factor 1/2 in its exponent. These weights were "
    "trained with injected beams too narrow by sqrt(2), and their label has a FWHM of 7.07 arcmin, "
    "not 10."
)


def import_model(path: PathLike) -> Model:
    """Build a model for Planck's nine bands from a `.pth` file. This requires PyTorch."""
    instrument = load_instrument("planck")
    with wrap_input_errors(path):
        state_dict = _read_state_dict(path)
        from deepsep.networks import szu, szu_weights  # loads Keras, so only for a readable file

        band_count, size = szu_weights.infer_architecture(state_dict)
        if band_count != len(instrument.bands):
            raise InputError(
                f"the network takes {band_count} bands, but the authors' standardization is for "
                f"Planck's {len(instrument.bands)}."
            )
        network = szu(band_count, size)
        szu_weights.load_state_dict(network, state_dict)
    config = SzTrainingConfig(**SZ_PRESETS["paper"] | {"fwhm_arcmin": _LABEL_FWHM_ARCMIN})
    metadata = ModelMetadata(
        target="y",
        instrument=instrument,
        grid=build_training_grid(config, instrument),
        scaling=SzuScaling(mean_uk=_MEAN_UK, scale_uk=_SCALE_UK),
        configuration={
            "imported_from": "Pratt et al. 2025",
            "file": Path(path).name,
            "size": size,
            "note": _BEAM_NOTE,
        },
    )
    return Model(str(path), metadata, lambda: network)


def _read_state_dict(path: PathLike) -> dict[str, np.ndarray]:
    try:
        import torch
    except ImportError as error:
        raise InputError("reading it requires PyTorch: pip install torch") from error
    try:
        # A .pth file is a pickle; `weights_only` restricts it to tensors and executes no code.
        state_dict = torch.load(path, map_location="cpu", weights_only=True)
        return {name: tensor.detach().float().numpy() for name, tensor in state_dict.items()}
    except (
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        AttributeError,
        KeyError,
        IndexError,
    ) as error:
        raise InputError(
            "the file is damaged, or contains more than a state dict. Save only model.state_dict()."
        ) from error
