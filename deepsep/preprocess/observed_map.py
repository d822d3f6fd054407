"""A band map before regrading, as the dipole detection and the plausibility checks receive it."""

from collections.abc import Iterable

import numpy as np

from deepsep.sky.geometry import Geometry

# The values in uK_CMB and the boolean mask of valid pixels, both of shape `(geometry.size,)`, and
# the geometry. Maps that share a geometry share the mask.
type ObservedMap = tuple[np.ndarray, np.ndarray, Geometry]


def get_valid_masks(maps: Iterable[ObservedMap]) -> dict[Geometry, np.ndarray]:
    """Return the mask of valid pixels of each distinct geometry."""
    return {geometry: valid for _, valid, geometry in maps}


def get_coarsest_footprint(maps: Iterable[ObservedMap]) -> tuple[Geometry, np.ndarray]:
    """Return the geometry with the largest pixels, and its mask of valid pixels."""
    _, valid, geometry = max(maps, key=lambda observed: observed[2].pixel_sr)
    return geometry, valid
