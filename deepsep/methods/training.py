"""The argument and the return value of `Method.train_model`. Importing this loads Keras."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deepsep.datasets.run_dataset import Dataset
from deepsep.methods.base import Scaling
from deepsep.methods.model import Model
from deepsep.methods.ood import OOD_REFERENCE_COUNT
from deepsep.methods.storage import Calibration, ModelMetadata
from deepsep.options.training import CmbTrainingConfig, SzTrainingConfig
from deepsep.sky.maps import LabeledSky
from deepsep.training.backends.base import TrainingBackend
from deepsep.training.checkpoints import EpochLosses
from deepsep.training.steps import TrainStep
from deepsep.training.trainer import TrainingSchedule, train_network
from deepsep.training.workers import exit_non_chief_workers

if TYPE_CHECKING:
    import keras


@dataclass(frozen=True)
class TrainingRun:
    """One training run, after its TFRecords are written and its output directory is locked."""

    config: CmbTrainingConfig | SzTrainingConfig
    dataset: Dataset
    backend: TrainingBackend
    output_directory: Path
    progress: bool

    def train_network(
        self, train_step: TrainStep, schedule: TrainingSchedule, directory: Path | None = None
    ) -> list[EpochLosses]:
        """Run the training loop, with its checkpoint in `directory` or `output_directory`."""
        return train_network(
            train_step,
            schedule,
            directory or self.output_directory,
            seed=self.config.seed,
            progress=self.progress,
        )

    def release_workers(self) -> None:
        """Wait for all workers, then exit all but the chief. Call it after the last training."""
        exit_non_chief_workers(self.backend)

    def build_model(self, scaling: Scaling, network: keras.Model, **metadata_fields: Any) -> Model:
        """Combine a trained network with this run's metadata, which `metadata_fields` extend."""
        run_fields = {
            "target": self.dataset.target,
            "instrument": self.dataset.instrument,
            "grid": self.dataset.grid,
            "passes": self.config.passes if isinstance(self.config, CmbTrainingConfig) else None,
            "configuration": self.config.dump_effective_keys(),
        }
        metadata = ModelMetadata(scaling=scaling, **run_fields | metadata_fields)
        return Model(str(self.output_directory / "model"), metadata, lambda: network)


@dataclass(frozen=True)
class TrainingOutcome:
    """A trained model and its learning curve.

    Attributes
    ----------
    epoch_index
        The zero-based epoch whose weights the model has. Default: the lowest validation loss.
    studies
        Further entries for `scores.json`.
    """

    model: Model
    history: list[EpochLosses]
    epoch_index: int | None = None
    studies: Mapping[str, Any] = field(default_factory=dict)


def fit_ood_reference(model: Model, training_skies: Iterable[LabeledSky]) -> None:
    """Set `model.calibration` to the input statistics of the first `training_skies`."""
    labeled_skies = itertools.islice(training_skies, OOD_REFERENCE_COUNT[model.metadata.target])
    reference = model.compute_ood_reference(labeled.sky for labeled in labeled_skies)
    model.calibration = Calibration(input_statistics=reference)
