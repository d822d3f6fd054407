"""The traits, resource estimates and entry points of the Petroff method."""

import os
from typing import TYPE_CHECKING

from deepsep.io.files import PathLike
from deepsep.methods.base import Method, MethodTraits, TrainingResources, check_batch_size
from deepsep.methods.model import Model
from deepsep.methods.petroff import prediction
from deepsep.methods.petroff.features import PetroffScaling
from deepsep.methods.storage import ModelMetadata
from deepsep.options.training import TrainingConfig
from deepsep.runtime.sharding import get_worker_shard
from deepsep.sky.instrument import AnyGrid, Instrument

if TYPE_CHECKING:
    from deepsep.methods.training import TrainingOutcome, TrainingRun

# Above nside 1024 the network evaluates its per-band encoders sequentially to save memory.
_MAX_PARALLEL_PIXEL_COUNT = 12 * 1024**2


class PetroffMethod(Method):
    """A graph-convolutional U-Net on the full HEALPix sphere, with concrete dropout."""

    traits = MethodTraits(
        label="paper network",
        config_design="paper",
        targets=("cmb",),
        dropout_targets=("cmb",),
        requires_common_beam=True,
        bias_correction="paper",
    )
    scaling_type = PetroffScaling

    predict_map = staticmethod(prediction.predict_map)
    sample_maps = staticmethod(prediction.sample_maps)
    compute_input_statistics = staticmethod(prediction.compute_input_statistics)

    def estimate_prediction_memory(self, instrument: Instrument, grid: AnyGrid) -> float:
        pixel_count = grid.geometry.size
        if pixel_count > _MAX_PARALLEL_PIXEL_COUNT:
            return pixel_count * 250
        return pixel_count * (40 + 120 * len(instrument.bands))

    def estimate_training_resources(
        self, config: TrainingConfig, instrument: Instrument, grid: AnyGrid, sky_count: int
    ) -> TrainingResources:
        micro_batch_size = config.batch // config.accumulate // get_worker_shard().count
        bytes_per_pixel = 400 + 200 * len(instrument.bands)
        return TrainingResources(micro_batch_size * grid.geometry.size * bytes_per_pixel)

    def check_example_count(self, config: TrainingConfig, example_count: int) -> None:
        check_batch_size(config, example_count, "skies")

    def prepare_network_load(self, metadata: ModelMetadata) -> None:
        if metadata.grid.geometry.size > _MAX_PARALLEL_PIXEL_COUNT:
            # TensorFlow's memory pool would retain 4 GiB more. The variable is read at start-up.
            os.environ.setdefault("TF_ONEDNN_USE_SYSTEM_ALLOCATOR", "1")

    def train_model(self, run: TrainingRun) -> TrainingOutcome:
        from deepsep.methods.petroff.training import train_model

        return train_model(run)

    def import_model(self, weights_path: PathLike, scaling_path: PathLike | None = None) -> Model:
        from deepsep.methods.petroff.importer import import_model

        if scaling_path is None:
            raise TypeError("scaling_path must be the authors' normalization file, got None.")
        return import_model(weights_path, scaling_path)


METHOD = PetroffMethod()
