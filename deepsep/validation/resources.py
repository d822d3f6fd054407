"""The resource checks of validation, and of a training run, which ends with a validation."""

from pathlib import Path
from typing import TYPE_CHECKING

from deepsep.ilc.resources import estimate_ilc_memory
from deepsep.io.files import PathLike
from deepsep.methods.base import Method
from deepsep.methods.model import Model
from deepsep.options.training import TrainingConfig
from deepsep.runtime.footprint import PYTHON_BYTES, TENSORFLOW_BYTES, TRAINING_GRAPH_BYTES
from deepsep.runtime.resources import check_resource_limits, count_npz_bytes
from deepsep.simulate.resources import estimate_simulation_memory
from deepsep.sky.instrument import AnyGrid, Grid, Instrument
from deepsep.validation.task import ValidationTask

if TYPE_CHECKING:
    from deepsep.datasets.skies import DatasetPlan


def _estimate_validation_memory(
    method: Method | None, instrument: Instrument, grid: AnyGrid, cached_sky_count: int
) -> float:
    sky_bytes = grid.geometry.size * (4 * len(instrument.bands) + 40)
    prediction_bytes = method.estimate_prediction_memory(instrument, grid) if method else 0
    separation_bytes = max(prediction_bytes, estimate_ilc_memory("nilc", instrument, grid))
    simulation_bytes = estimate_simulation_memory(instrument, grid)
    return cached_sky_count * sky_bytes + simulation_bytes + separation_bytes


def check_validation_resources(
    task: ValidationTask,
    model: Model | None,
    cached_sky_count: int,
    saved_sky_count: int,
    output_directory: PathLike | None,
) -> None:
    """Raise `InputError` unless there is enough memory and disk space to validate.

    `cached_sky_count` skies are held in memory, and `saved_sky_count` are written as FITS files.
    """
    instrument, grid, method = task.instrument, task.grid, model.metadata.method if model else None
    suite_bytes = _estimate_validation_memory(method, instrument, grid, cached_sky_count)
    check_resource_limits(
        memory_bytes=PYTHON_BYTES + bool(model) * TENSORFLOW_BYTES + suite_bytes,
        disk_bytes=saved_sky_count * 4 * (1 + len(instrument.bands)) * grid.geometry.size,
        output_path=output_directory,
        remedy="use fewer --skies",
    )


def check_training_resources(
    method: Method,
    config: TrainingConfig,
    plan: DatasetPlan,
    record_bytes: int,
    output_directory: Path,
) -> None:
    """Raise `InputError` unless there is enough memory and disk space to simulate, train and test.

    `record_bytes` is the size of the TFRecords that remain to be written.
    """
    instrument, grid, sky_count = plan.instrument, plan.grid, sum(plan.counts.values())
    training = method.estimate_training_resources(config, instrument, grid, sky_count)
    cached_sky_count = 4 if isinstance(grid, Grid) else 16
    suite_bytes = _estimate_validation_memory(method, instrument, grid, cached_sky_count)
    peak_bytes = max(
        estimate_simulation_memory(instrument, grid, sky_count), training.memory_bytes + suite_bytes
    )
    check_resource_limits(
        memory_bytes=PYTHON_BYTES + TENSORFLOW_BYTES + TRAINING_GRAPH_BYTES + peak_bytes,
        disk_bytes=record_bytes + max(0, training.disk_bytes - count_npz_bytes(output_directory)),
        output_path=output_directory,
        remedy="use fewer skies or pixels, or a higher --accumulate",
    )
