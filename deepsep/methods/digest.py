"""The digests that identify a model in the `MODELID` keyword of its results."""

import hashlib
import io
import json
import tempfile
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING

import h5py

from deepsep.io.files import wrap_input_errors
from deepsep.io.npz import DAMAGED_FILE_MESSAGE, ZIP_ERRORS
from deepsep.methods.storage import NETWORK_FILE, ModelMetadata
from deepsep.runtime.errors import InputError

if TYPE_CHECKING:
    import keras

_HEX_DIGIT_COUNT = 16
_PROVENANCE_FIELDS = {"format_version", "configuration", "versions"}  # no result depends on them


def hash_stored_weights(path: Path) -> str:
    """Hash the path, shape, dtype and values of each layer variable in a `.keras` file.

    Keras derives the paths from the classes and the order of the layers, so the hash survives
    loading and saving. Optimizer variables are excluded. TensorFlow is not imported.
    """
    digest = hashlib.sha256()

    def hash_dataset(name: str, node: h5py.HLObject) -> None:
        if isinstance(node, h5py.Dataset):
            digest.update(f"{name} {node.shape} {node.dtype.str}".encode())
            digest.update(node[()].tobytes())

    with wrap_input_errors(path), path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                content = io.BytesIO(archive.read("model.weights.h5"))
            with h5py.File(content) as weights:
                weights["layers"].visititems(hash_dataset)  # in lexicographic order
        except (*ZIP_ERRORS, OSError) as error:
            raise InputError(DAMAGED_FILE_MESSAGE) from error
    return digest.hexdigest()


def hash_network_weights(network: keras.Model) -> str:
    """Compute what `hash_stored_weights` returns for the file that `network.save` writes."""
    with tempfile.TemporaryDirectory() as directory:
        network.save(path := Path(directory, NETWORK_FILE))
        return hash_stored_weights(path)


def compute_model_digest(metadata: ModelMetadata, weights_hash: str) -> str:
    """Hash the weights together with every field of `model.json` that affects a result.

    Fields at their defaults are omitted, so a field that a later release adds changes no digest.
    """
    fields = metadata.model_dump(mode="json", exclude=_PROVENANCE_FIELDS, exclude_defaults=True)
    return _hash_text(f"{json.dumps(fields, sort_keys=True)} {weights_hash}")


def compute_scaling_digest(metadata: ModelMetadata) -> str:
    """Hash `scaling` and `sigma_scale` only: the `MODELID` of maps written in format version 1."""
    return _hash_text(f"{metadata.scaling.model_dump_json()} {metadata.sigma_scale}")


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:_HEX_DIGIT_COUNT]
