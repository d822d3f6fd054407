"""Projection of masks, weight maps and hit maps onto another geometry."""

import numpy as np

from deepsep.sky.geometry import MIRROR_PADDING_PIXELS, Geometry, interpolate_masked_map
from deepsep.sky.maps import RawMap
from deepsep.sky.masks import read_mask_values, select_weighted_pixels
from deepsep.sky.sphere import Sphere


def average_mask(values: np.ndarray, geometry: Geometry, output_geometry: Geometry) -> np.ndarray:
    """Resample mask values from `geometry` to `output_geometry`, in the same frame.

    HEALPix masks are averaged over child pixels. Where the pixels do not nest, the values are
    interpolated, and are 0 outside the mask's footprint.

    Returns
    -------
    ndarray
        Values from 0 to 1, of shape `(output_geometry.size,)`.
    """
    if isinstance(geometry, Sphere):
        has_nested_pixels = isinstance(output_geometry, Sphere)
    else:
        has_nested_pixels = geometry.has_same_pixels(output_geometry)
    if has_nested_pixels:
        return geometry.resample_mask(values, output_geometry)
    interpolated = interpolate_masked_map(
        values, geometry, output_geometry, mirror_padding=MIRROR_PADDING_PIXELS
    )
    return np.nan_to_num(interpolated, copy=False).clip(0, 1, out=interpolated)


def project_mask(mask: RawMap, output_geometry: Geometry) -> np.ndarray:
    """Read a mask, a weight map or a hit map, and return the pixels that it selects.

    A binary or apodized mask selects the output pixels in which it averages over 0.5. A weight map
    or a hit map is first converted to the binary mask of its observed pixels.

    Returns
    -------
    ndarray
        Boolean, of shape `(output_geometry.size,)`.
    """
    values, _ = read_mask_values(mask)
    selection = select_weighted_pixels(values, mask.source)
    return average_mask(selection, mask.geometry, output_geometry) > 0.5
