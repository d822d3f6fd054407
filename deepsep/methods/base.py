"""The interface that every learned separation method implements."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from deepsep.runtime.errors import InputError
from deepsep.runtime.frozen_model import FrozenModel

if TYPE_CHECKING:
    from deepsep.io.files import PathLike
    from deepsep.methods.model import Model
    from deepsep.methods.storage import ModelMetadata
    from deepsep.methods.tile_cache import TileCache
    from deepsep.methods.training import TrainingOutcome, TrainingRun
    from deepsep.options.training import TrainingConfig
    from deepsep.options.validate import CorrectionProcedure
    from deepsep.sky.instrument import AnyGrid, Instrument
    from deepsep.sky.maps import Separation, SkyMaps, TargetComponent


# A function that estimates the target from a model's scaling, without its network.
type BaselinePredictor = Callable[[Model, SkyMaps], Separation]


class Scaling(FrozenModel):
    """The fitted constants that turn band maps into network inputs: `scaling` in `model.json`.

    A subclass gives `design` a default that no other method uses. That value selects the method
    when a model is loaded.
    """

    design: str

    @property
    @abstractmethod
    def channel_count(self) -> int:
        """The number of input channels of the network."""


@dataclass(frozen=True, kw_only=True)
class MethodTraits:
    """The properties of a method on which code outside its package may branch.

    Attributes
    ----------
    label
        The value of `Separation.method` and of the FITS keyword `METHOD`.
    config_design
        The value of the training key `design` that selects the method.
    targets
        The components that the method can be trained for.
    dropout_targets
        The components for which it predicts by Monte Carlo dropout and implements `sample_maps`.
    samples_per_call
        The number of dropout samples per network call. They share the layers before the first
        dropout layer, but each needs memory for the remaining ones.
    has_native_beams
        Whether the network takes each band at its own beam instead of the output beam.
    requires_common_beam
        Whether every band must be convertible to the output beam, instead of at least one.
    is_tiled
        Whether prediction runs on flat tiles and uses `PredictionRequest.tile_cache`.
    preserves_signal
        Whether the response to the target is 1 by construction. Other methods can lower their
        error by shrinking the signal, so validation adds a Wiener-filtered baseline for them.
    bias_correction
        The procedure that fits the bandpower bias correction of a CMB model.
    extra_keras_classes
        Built-in Keras classes in the network that `storage.read_network` does not already allow.
    """

    label: str
    config_design: str
    targets: tuple[TargetComponent, ...]
    dropout_targets: tuple[TargetComponent, ...] = ()
    samples_per_call: int = 1
    has_native_beams: bool = False
    requires_common_beam: bool = False
    is_tiled: bool = False
    preserves_signal: bool = False
    bias_correction: CorrectionProcedure = "default"
    extra_keras_classes: tuple[str, ...] = ()


class PredictionRequest(NamedTuple):
    """The arguments of one prediction. Methods without dropout ignore `sample_count` and `seed`."""

    sample_count: int
    seed: int
    progress: bool = False
    tile_cache: TileCache | None = None


class TrainingResources(NamedTuple):
    """The peak memory of the training loop, and the disk space it needs besides the TFRecords."""

    memory_bytes: float
    disk_bytes: float = 0


class Method(Protocol):
    """A learned separation method: its resource estimates, training and prediction.

    Subclass it to inherit the optional methods. Every `sky` argument already has the model's bands
    and input beam, and for the CMB its grid. Importing an implementation must not import Keras, so
    `train_model` and `import_model` import their modules when called.
    """

    traits: MethodTraits
    scaling_type: type[Scaling]

    @abstractmethod
    def estimate_prediction_memory(self, instrument: Instrument, grid: AnyGrid) -> float:
        """Estimate the peak bytes of `predict_map` on `grid`, excluding Python and TensorFlow."""

    @abstractmethod
    def estimate_training_resources(
        self, config: TrainingConfig, instrument: Instrument, grid: AnyGrid, sky_count: int
    ) -> TrainingResources:
        """Estimate the resources of `train_model` for `sky_count` skies over all splits."""

    @abstractmethod
    def train_model(self, run: TrainingRun) -> TrainingOutcome:
        """Train a model, resuming from the checkpoint in `run.output_directory` if there is one.

        Every worker calls this, and only the chief returns: see `TrainingRun.release_workers`.
        """

    @abstractmethod
    def predict_map(self, model: Model, sky: SkyMaps, request: PredictionRequest) -> Separation:
        """Estimate the target on the pixels of `sky`."""

    def sample_maps(
        self, model: Model, sky: SkyMaps, request: PredictionRequest
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the mean map and the uncalibrated noise sigma of each dropout sample."""
        raise TypeError(f"The {self.traits.label} has no dropout.")

    def compute_input_statistics(self, model: Model, sky: SkyMaps) -> np.ndarray:
        """Compute `predict_map(...).input_statistics` without running the network.

        `sky` is on the training grid. The shape is `(region_count, channel_count)`. The default
        has no rows, which disables the out-of-distribution check.
        """
        return np.zeros((0, model.metadata.scaling.channel_count))

    def get_baseline_predictors(self) -> dict[str, BaselinePredictor]:
        """Return the network-free stages of the method, by the label that validation gives them."""
        return {}

    def check_example_count(self, config: TrainingConfig, example_count: int) -> None:
        """Raise `InputError` if `example_count` training skies (for y, crops) are too few."""
        return

    def prepare_network_load(self, metadata: ModelMetadata) -> None:
        """Configure the process before Keras is imported to load a network."""
        return

    def import_model(self, weights_path: PathLike, scaling_path: PathLike | None = None) -> Model:
        """Convert published weights, and their input normalization if that is a separate file."""
        raise InputError(f"The {self.traits.label} has no weight importer.")


def check_batch_size(config: TrainingConfig, example_count: int, example_name: str) -> None:
    """Raise `InputError` unless the training examples fill one batch."""
    if example_count < config.batch:
        raise InputError(
            f"--batch {config.batch} exceeds the number of training {example_name}, "
            f"{example_count}. Lower --batch, or add {example_name}."
        )


def check_band_beams(method: Method, instrument: Instrument, grid: AnyGrid) -> None:
    """Raise `InputError` unless the bands that `method` needs at the output beam can reach it."""
    bands = [band for band in instrument.bands if not band.beam.can_convert_to(grid.beam)]
    if len(bands) == len(instrument.bands) or (bands and method.traits.requires_common_beam):
        raise InputError(
            f"Band {', '.join(band.name for band in bands)} cannot reach an output beam of "
            f"{grid.fwhm_arcmin:.4g} arcmin. Use --fwhm "
            f"{max(band.beam.fwhm_arcmin for band in bands):.4g}, or select other --bands."
        )
