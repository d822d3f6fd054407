"""The files of a model directory, and a loader that executes no code from them."""

import importlib
import importlib.metadata
import json
import os
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field, SerializeAsAny, field_validator

from deepsep import __version__
from deepsep.io.files import PathLike, wrap_input_errors
from deepsep.io.npz import DAMAGED_FILE_MESSAGE, ZIP_ERRORS
from deepsep.io.versions import VersionedRecord
from deepsep.methods.base import Method, Scaling
from deepsep.methods.registry import find_stored_method
from deepsep.runtime.errors import InputError
from deepsep.sky.instrument import AnyGrid, Instrument
from deepsep.sky.maps import TargetComponent
from deepsep.spectra.correction import BiasCorrection

if TYPE_CHECKING:
    import keras

NETWORK_FILE, CALIBRATION_FILE, METADATA_FILE = "network.keras", "calibration.json", "model.json"

_SHIPPED_MODEL_DIRECTORY = Path(__file__).parents[1] / "models"
_RECORDED_PACKAGES = ("tensorflow", "keras", "numpy", "healpy", "ducc0", "camb")

# An allowlist is needed because the safe mode of Keras admits layers that read files and URLs.
_KERAS_CLASSES = {"Functional", "InputLayer", "Dense", "Concatenate", "ELU", "DTypePolicy", "Zeros"}
_KERAS_CLASSES |= {"GlorotUniform", "Add", "ExpandDims", "GetItem", "Transpose"}
_LITERAL_CLASSES = {"__keras_tensor__", "__ellipsis__", "__tuple__", "__slice__"}


def _get_package_versions() -> dict[str, str]:
    versions = {name: importlib.metadata.version(name) for name in _RECORDED_PACKAGES}
    return {"deepsep": __version__} | versions


class ModelMetadata(VersionedRecord):
    """The content of `model.json`: what prediction needs besides the network, and its provenance.

    Attributes
    ----------
    grid
        The training grid and the output beam. A CMB model accepts this grid only.
    scaling
        The method's input transformation; its `design` identifies the method.
    sigma_scale, sigma_growth
        The uncertainty calibration ``sigma_scale * sigma ** (1 + sigma_growth)``, where sigma is in
        the units of the network's output.
    passes
        The default number of Monte Carlo dropout samples.
    configuration
        The training configuration, or the origin of imported weights.
    """

    target: TargetComponent = Field("cmb", alias="signal")
    instrument: Instrument
    grid: AnyGrid
    scaling: SerializeAsAny[Scaling]
    sigma_scale: float = Field(1.0, gt=0)
    sigma_growth: float = Field(0.0, gt=-1, le=1)
    passes: int | None = Field(None, ge=2)
    configuration: dict[str, Any]
    versions: dict[str, str] = Field(default_factory=_get_package_versions)

    @field_validator("scaling", mode="before")
    @classmethod
    def _parse_scaling(cls, scaling: object) -> Scaling:
        if isinstance(scaling, Scaling):
            return scaling
        design = scaling.get("design") if isinstance(scaling, dict) else None
        return find_stored_method(design).scaling_type.model_validate(scaling)

    @property
    def method(self) -> Method:
        """The method that trained the model."""
        return find_stored_method(self.scaling.design)

    @property
    def input_fwhm_arcmin(self) -> float:
        """The FWHM to which the bands are smoothed, or 0 if each keeps its native beam."""
        return 0 if self.method.traits.has_native_beams else self.grid.fwhm_arcmin


class Calibration(VersionedRecord):
    """The content of `calibration.json`.

    Attributes
    ----------
    correction
        The bandpower bias correction of a CMB model.
    input_statistics
        The input statistics of training skies, one row per sky or tile: the reference of
        `ood.compute_ood_score`.
    """

    correction: BiasCorrection | None = None
    input_statistics: tuple[tuple[float, ...], ...] = Field((), alias="spreads")


def find_model_directory(name_or_directory: PathLike) -> Path:
    """Resolve a packaged model's name, or a model or run directory, to a model directory."""
    packaged = {
        path.parent.name: path.parent
        for path in _SHIPPED_MODEL_DIRECTORY.glob(f"*/{METADATA_FILE}")
    }
    name = os.fspath(name_or_directory)
    directory = packaged.get(name, Path(name))
    if (directory / "model" / METADATA_FILE).is_file():
        directory /= "model"
    if not all((directory / file_name).is_file() for file_name in (METADATA_FILE, NETWORK_FILE)):
        raise InputError(
            f"No model {name!r}. Give one of {', '.join(sorted(packaged))}, or a directory that "
            f"contains {METADATA_FILE} and {NETWORK_FILE}."
        )
    return directory


def _list_disallowed_classes(path: Path, keras_classes: set[str]) -> list[str]:
    """List the classes in a `.keras` file that are neither deepsep's nor in `keras_classes`."""
    disallowed = []

    def check_object(config: dict[str, Any]) -> dict[str, Any]:
        name, module = str(config.get("class_name")), str(config.get("module"))
        registered_name = config.get("registered_name")
        is_allowed = (
            (name in _LITERAL_CLASSES and "module" not in config)
            or (
                name in keras_classes
                and module.split(".")[0] == "keras"
                and registered_name in (None, name)
            )
            or (module.startswith("deepsep.networks.") and registered_name == f"deepsep>{name}")
        )
        if "class_name" in config and not is_allowed:
            disallowed.append(name)
        return config

    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if archive.testzip() is None:
                    json.loads(archive.read("config.json"), object_hook=check_object)
                    return disallowed
        except (*ZIP_ERRORS, OSError) as error:
            raise InputError(DAMAGED_FILE_MESSAGE) from error
    raise InputError(DAMAGED_FILE_MESSAGE)


def read_network(path: Path, metadata: ModelMetadata) -> keras.Model:
    """Load a `.keras` file after checking its checksums and its classes against an allowlist.

    Raises `InputError` if the file is damaged, contains another class, or does not take the number
    of channels that `metadata` states.
    """
    method, channel_count = metadata.method, metadata.scaling.channel_count
    with wrap_input_errors(path):
        keras_classes = _KERAS_CLASSES.union(method.traits.extra_keras_classes)
        if disallowed := _list_disallowed_classes(path, keras_classes):
            names = ", ".join(map(repr, dict.fromkeys(disallowed)))
            raise InputError(
                f"the file contains {names}, which is not allowed in a deepsep network."
            )
        method.prepare_network_load(metadata)
        importlib.import_module("deepsep.networks")  # registers the layers; imports Keras quietly
        import keras

        try:
            network = keras.saving.load_model(path, compile=False, safe_mode=True)
        except (KeyError, TypeError) as error:
            raise InputError(DAMAGED_FILE_MESSAGE) from error
        if channel_count not in network.input_shape:
            raise InputError(
                f"this is not the network that {METADATA_FILE} describes: its input shape is "
                f"{network.input_shape}, expected {channel_count} channels."
            )
        return network
