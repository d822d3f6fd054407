"""The traits, resource estimates and entry points of SZU."""

from typing import TYPE_CHECKING

from deepsep.io.files import PathLike
from deepsep.methods.base import Method, MethodTraits, TrainingResources, check_batch_size
from deepsep.methods.model import Model
from deepsep.methods.szu import prediction
from deepsep.methods.szu.features import SzuScaling
from deepsep.options.training import SzTrainingConfig, TrainingConfig
from deepsep.runtime.resources import GIB
from deepsep.runtime.sharding import get_worker_shard
from deepsep.sky.instrument import AnyGrid, Instrument

if TYPE_CHECKING:
    from deepsep.methods.training import TrainingOutcome, TrainingRun

_WEIGHT_BYTES = {"small": 7_200_000, "large": 28_500_000}
_EXTRA_WEIGHT_COPIES = 5  # the checkpoint and the model, besides one copy per epoch


class SzuMethod(Method):
    """A nested U-Net on flat tiles of the bands at their native beams, with no uncertainty."""

    traits = MethodTraits(
        label="SZU network",
        config_design="paper",
        targets=("y",),
        has_native_beams=True,
        is_tiled=True,
    )
    scaling_type = SzuScaling

    predict_map = staticmethod(prediction.predict_map)
    compute_input_statistics = staticmethod(prediction.compute_input_statistics)

    def estimate_prediction_memory(self, instrument: Instrument, grid: AnyGrid) -> float:
        return 0.9 * GIB + grid.geometry.size * (30 + 16 * len(instrument.bands))

    def estimate_training_resources(
        self, config: TrainingConfig, instrument: Instrument, grid: AnyGrid, sky_count: int
    ) -> TrainingResources:
        assert isinstance(config, SzTrainingConfig)
        micro_batch_size = config.batch // config.accumulate // get_worker_shard().count
        bytes_per_pixel = len(instrument.bands) * (6000 if "large" in config.sizes else 3000)
        runs_per_size = config.folds * len(config.start_thresholds)
        weight_bytes = sum(_WEIGHT_BYTES[size] for size in config.sizes)
        return TrainingResources(
            micro_batch_size * config.crop**2 * bytes_per_pixel,
            runs_per_size * (config.epochs + _EXTRA_WEIGHT_COPIES) * weight_bytes,
        )

    def check_example_count(self, config: TrainingConfig, example_count: int) -> None:
        check_batch_size(config, example_count, "crops")

    def train_model(self, run: TrainingRun) -> TrainingOutcome:
        from deepsep.methods.szu.training import train_model

        return train_model(run)

    def import_model(self, weights_path: PathLike, scaling_path: PathLike | None = None) -> Model:
        from deepsep.methods.szu.importer import import_model

        return import_model(weights_path)


METHOD = SzuMethod()
