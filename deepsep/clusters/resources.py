"""The memory check for cluster photometry."""

from collections.abc import Sequence

from deepsep.runtime.footprint import PYTHON_BYTES
from deepsep.runtime.resources import check_resource_limits
from deepsep.sky.maps import RawMap
from deepsep.sky.plane import Plane


def check_photometry_resources(raw_maps: Sequence[RawMap], mask: RawMap | None = None) -> None:
    """Raise `InputError` unless the maps and the mask fit in memory."""
    memory_bytes = 2 * PYTHON_BYTES + sum(map(_estimate_reading_memory, raw_maps))
    if mask is not None:
        largest_pixel_count = max(raw_map.geometry.size for raw_map in raw_maps)
        memory_bytes += _estimate_reading_memory(mask) + 10 * largest_pixel_count
    check_resource_limits(memory_bytes=memory_bytes, remedy="use a map with fewer pixels")


def _estimate_reading_memory(raw_map: RawMap) -> int:
    """An image is read in chunks; a HEALPix map is also concatenated and reordered."""
    is_image = isinstance(raw_map.geometry, Plane)
    return raw_map.geometry.size * (raw_map.bytes_per_pixel + 1 if is_image else 20)
