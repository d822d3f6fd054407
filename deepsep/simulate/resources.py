"""The memory estimate and the resource check of the simulator."""

from pathlib import Path

from deepsep.runtime.footprint import PYTHON_BYTES, TENSORFLOW_BYTES
from deepsep.runtime.resources import GIB, check_resource_limits
from deepsep.runtime.threads import MAX_PARALLEL_PIXEL_COUNT, get_thread_count
from deepsep.sky.instrument import AnyGrid, Instrument


def estimate_simulation_memory(instrument: Instrument, grid: AnyGrid, sky_count: int = 1) -> float:
    """Estimate the peak bytes of simulating `sky_count` skies, in parallel if they are small."""
    pixel_count = grid.geometry.size
    is_parallel = pixel_count <= MAX_PARALLEL_PIXEL_COUNT
    concurrent_count = min(sky_count, get_thread_count()) if is_parallel else 1
    return 0.2 * GIB + concurrent_count * pixel_count * (200 + 4 * len(instrument.bands))


def check_simulation_resources(
    instrument: Instrument,
    grid: AnyGrid,
    sky_count: int,
    disk_bytes: int,
    output_directory: Path,
    *,
    records: bool,
) -> None:
    """Raise `InputError` unless there is enough memory and disk space to simulate the skies.

    `records` states that they are written as TFRecords, which loads TensorFlow.
    """
    library_bytes = PYTHON_BYTES + records * TENSORFLOW_BYTES
    check_resource_limits(
        memory_bytes=library_bytes + estimate_simulation_memory(instrument, grid, sky_count),
        disk_bytes=disk_bytes,
        output_path=output_directory,
        remedy="use fewer skies or fewer pixels",
    )
