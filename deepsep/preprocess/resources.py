"""Memory and disk estimates for preprocessing.

The coefficients are in bytes per pixel, fitted to the peaks that `benchmarks.memory_estimates`
measures.
"""

import os
from collections.abc import Sequence

from deepsep.runtime.footprint import PYTHON_BYTES
from deepsep.runtime.resources import check_resource_limits
from deepsep.sky.instrument import AnyGrid
from deepsep.sky.maps import RawMap


def check_preprocessing_resources(
    raw_maps: Sequence[RawMap],
    grid: AnyGrid,
    separation_memory_bytes: float,
    output_path: str | os.PathLike[str] | None,
) -> None:
    """Check that there is enough memory to read `raw_maps` onto `grid` and to separate them.

    The two stages run in sequence, so the estimated peak is the larger of the two. If
    `output_path` is given, its file system must also hold a result on `grid`.
    """
    input_sizes, pixel_count = [raw.geometry.size for raw in raw_maps], grid.geometry.size
    reading_bytes = 4 * sum(input_sizes) + 30 * max(input_sizes) + 4 * len(raw_maps) * pixel_count
    check_resource_limits(
        memory_bytes=PYTHON_BYTES + max(reading_bytes, separation_memory_bytes),
        disk_bytes=16 * pixel_count,
        output_path=output_path,
        remedy="use fewer pixels or fewer bands",
    )
