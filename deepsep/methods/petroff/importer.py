"""Conversion of the TensorFlow checkpoint published by Petroff et al. (2020)."""

import re
from pathlib import Path

import numpy as np

from deepsep.io.files import PathLike, wrap_input_errors
from deepsep.io.instruments import load_instrument
from deepsep.io.npz import load_npz
from deepsep.methods.model import Model
from deepsep.methods.petroff.features import PetroffScaling
from deepsep.methods.storage import ModelMetadata
from deepsep.networks import sphere_unet
from deepsep.networks.petroff_weights import list_checkpoint_layers, set_original_weights
from deepsep.options.training import CMB_PRESETS, PETROFF_BANDS, CmbTrainingConfig
from deepsep.runtime.errors import InputError
from deepsep.simulate.cib import PLANCK_CIB_MONOPOLES_MJY_SR
from deepsep.sky.default_grids import build_training_grid
from deepsep.sky.instrument import Instrument
from deepsep.sky.units import compute_uk_cmb_per_unit

# The CIB monopole of the authors' training skies, by frequency in GHz.
_TRAINING_MONOPOLES_MJY_SR = {100: 0.0032, 143: 0.010, 217: 0.032, 353: 0.10, 545: 0.26, 857: 0.55}

_VARIABLE_PATTERN = re.compile(
    r"layer_with_weights-(\d+)/(?:layer/)?(kernel|bias|p_logit)/\.ATTRIBUTES/VARIABLE_VALUE"
)


def import_model(checkpoint_prefix: PathLike, normalization_path: PathLike) -> Model:
    """Build a model for Planck's 70 to 857 GHz bands from a checkpoint and its normalization."""
    instrument = load_instrument("planck").select_bands(PETROFF_BANDS)
    scaling = _read_scaling(normalization_path, instrument)
    prefix = str(checkpoint_prefix).removesuffix(".index")
    with wrap_input_errors(prefix):
        nside, weights = _read_checkpoint(prefix)
        network = sphere_unet(nside, len(PETROFF_BANDS))
        set_original_weights(network, weights)
    config = CmbTrainingConfig(**CMB_PRESETS["paper"] | {"nside": nside})
    metadata = ModelMetadata(
        instrument=instrument,
        grid=build_training_grid(config, instrument),
        scaling=scaling,
        passes=config.passes,
        configuration={"imported_from": "Petroff et al. 2020", "checkpoint": Path(prefix).name},
    )
    return Model(prefix, metadata, lambda: network)


def _read_scaling(path: PathLike, instrument: Instrument) -> PetroffScaling:
    """Read `x_max` in K_CMB and `y_max` in uK, and add the CIB offsets of Planck's maps."""
    arrays = load_npz(path, ["x_max", "y_max"], "expected an .npz file with x_max and y_max.")
    with wrap_input_errors(path):
        x_max_k, y_max_uk = arrays["x_max"].astype(float).ravel(), arrays["y_max"].item()
        if len(x_max_k) != len(instrument.bands):
            raise InputError(
                f"x_max must have {len(instrument.bands)} values, one per band, got {len(x_max_k)}."
            )
        offsets_mjy_sr = {
            str(ghz): PLANCK_CIB_MONOPOLES_MJY_SR[ghz] - monopole
            for ghz, monopole in _TRAINING_MONOPOLES_MJY_SR.items()
        }
        offsets_uk = [
            offsets_mjy_sr.get(band.name, 0) * compute_uk_cmb_per_unit("MJy/sr", band)
            for band in instrument.bands
        ]
        x_max_uk = (1e6 * x_max_k).tolist()
        return PetroffScaling(x_max_uk=x_max_uk, y_max_uk=y_max_uk, offsets_uk=offsets_uk)


def _read_checkpoint(prefix: str) -> tuple[int, dict[str, np.ndarray]]:
    """Return the nside that the layer count implies, and the weights by the authors' names."""
    import tensorflow as tf  # after deepsep.networks, which suppresses its start-up log

    try:
        reader = tf.train.load_checkpoint(prefix)
        matches = filter(None, map(_VARIABLE_PATTERN.fullmatch, reader.get_variable_to_shape_map()))
        variables = {(int(match[1]), match[2]): reader.get_tensor(match[0]) for match in matches}
    except (tf.errors.OpError, ValueError, IndexError) as error:
        raise InputError(
            "not a complete TensorFlow checkpoint. Give the path of the .index file without "
            "that suffix, with the .data files in the same directory."
        ) from error
    for nside in (2**order for order in range(2, 12)):
        layer_names = list_checkpoint_layers(nside, len(PETROFF_BANDS))
        if len(variables) == 3 * len(layer_names) and max(variables)[0] == len(layer_names) - 1:
            return nside, {
                f"{layer_names[layer_index]}/{variable_name}": value
                for (layer_index, variable_name), value in variables.items()
            }
    raise InputError(
        f"its {len(variables)} variables do not match the seven-band Petroff network at any nside."
    )
