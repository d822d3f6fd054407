"""The traits, resource estimates and entry points of the residual method."""

from typing import TYPE_CHECKING

from deepsep.methods.base import BaselinePredictor, Method, MethodTraits, TrainingResources
from deepsep.methods.residual import prediction
from deepsep.methods.residual.features import (
    MAX_VALIDATION_PIXEL_COUNT,
    ResidualScaling,
    select_working_geometry,
)
from deepsep.options.training import TrainingConfig
from deepsep.sky.instrument import AnyGrid, Instrument

if TYPE_CHECKING:
    from deepsep.methods.training import TrainingOutcome, TrainingRun


class ResidualMethod(Method):
    """A per-pixel network that corrects an adaptive needlet ILC, for the CMB and for y."""

    traits = MethodTraits(
        label="signal-preserving network",
        config_design="signal-preserving",
        targets=("cmb", "y"),
        dropout_targets=("cmb",),
        samples_per_call=4,  # only the last layer has dropout
        preserves_signal=True,
    )
    scaling_type = ResidualScaling

    predict_map = staticmethod(prediction.predict_map)
    sample_maps = staticmethod(prediction.sample_maps)
    compute_input_statistics = staticmethod(prediction.compute_input_statistics)

    def estimate_prediction_memory(self, instrument: Instrument, grid: AnyGrid) -> float:
        band_count = len(instrument.bands)
        feature_bytes = select_working_geometry(grid).size * 45 * band_count
        return grid.geometry.size * (30 + 8 * band_count) + feature_bytes

    def estimate_training_resources(
        self, config: TrainingConfig, instrument: Instrument, grid: AnyGrid, sky_count: int
    ) -> TrainingResources:
        example_count = min(
            config.pixels + MAX_VALIDATION_PIXEL_COUNT, sky_count * grid.geometry.size
        )
        # The float32 examples are held in memory and cached on disk.
        example_bytes = example_count * 4 * (9 * len(instrument.bands) + 30)
        return TrainingResources(example_bytes, example_bytes)

    def get_baseline_predictors(self) -> dict[str, BaselinePredictor]:
        return {"Fixed weights": prediction.apply_fixed_weights}

    def train_model(self, run: TrainingRun) -> TrainingOutcome:
        from deepsep.methods.residual.training import train_model

        return train_model(run)


METHOD = ResidualMethod()
