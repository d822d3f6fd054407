"""Conversion of a binary mask, an apodized mask, a weight map or hit counts to pixel weights."""

import math
from dataclasses import dataclass

import numpy as np

from deepsep.preprocess.masks import average_mask
from deepsep.sky.beams import ARCMIN, Beam
from deepsep.sky.geometry import Geometry, get_neighbors_or_self, require_plane
from deepsep.sky.maps import RawMap
from deepsep.sky.masks import read_mask_values
from deepsep.sky.pixel_sampling import sample_nonzero_pixels
from deepsep.sky.pixels import to_nested
from deepsep.sky.sphere import Sphere

_SAMPLE_COUNT = 50_000

# The typical step within 2 x 2 pixels at a mask's edge is 0.45 for an apodization of 3 pixels.
_MAX_APODIZED_STEP = 0.5
# A weight next to a zero over its largest neighbor: 1 at a hard edge, under 0.5 in a taper.
_MIN_HARD_EDGE_RATIO = 0.7
_MIN_HARD_EDGE_WEIGHT = 0.05  # of the median weight
_MAX_ISOLATED_FRACTION = 0.05
# The fraction of pixels that exceed all their neighbors by 1 %: up to 1/9 for white noise.
_MIN_NOISY_PEAK_FRACTION = 0.03


@dataclass(frozen=True)
class MaskWeights:
    """A mask, resampled to the pixels of a map.

    Attributes
    ----------
    values
        Shape ``(geometry.size,)``, from 0 to 1.
    is_apodized
        Whether the values go to 0 smoothly.
    noise_scale_arcmin
        The mask's pixel size if its values scatter from pixel to pixel, and otherwise 0.
    count_scale
        The factor by which values above 1 were divided.
    """

    values: np.ndarray
    is_apodized: bool = False
    noise_scale_arcmin: float = 0.0
    count_scale: float = 1.0


def _has_small_steps(values: np.ndarray, geometry: Geometry) -> bool:
    """Test whether the edges are wider than those that averaging a binary mask leaves."""
    if isinstance(geometry, Sphere):
        blocks = to_nested(values).reshape(-1, 4).T
    else:
        rows, columns = (n // 2 * 2 for n in geometry.shape)
        image = require_plane(geometry).to_image(values)
        blocks = np.array([image[i:rows:2, j:columns:2] for i in (0, 1) for j in (0, 1)])
    steps = np.ptp(blocks, axis=0)
    return bool(np.sum(steps**2) < _MAX_APODIZED_STEP * np.sum(steps))


def _is_averaged_binary(center_values: np.ndarray, neighbor_values: np.ndarray) -> bool:
    """Test whether fractional values occur only at the edges between 0 and 1."""
    touches_zero, touches_one = (
        (neighbor_values == 0).any(axis=0),
        (neighbor_values == 1).any(axis=0),
    )
    is_fractional = center_values < 1
    return bool(
        2 * np.sum(is_fractional & (touches_zero | touches_one)) >= is_fractional.sum()
        and np.mean((center_values <= 0.5) & ~touches_zero) < _MAX_ISOLATED_FRACTION
    )


def _has_hard_edges(center_values: np.ndarray, neighbor_values: np.ndarray) -> bool:
    """Test whether the weights drop to 0 within one pixel along most of their boundary."""
    is_edge = (neighbor_values == 0).any(axis=0)
    edge_values, inner_values = center_values[is_edge], neighbor_values[:, is_edge].max(axis=0)
    is_hard = edge_values > np.maximum(
        _MIN_HARD_EDGE_RATIO * inner_values, _MIN_HARD_EDGE_WEIGHT * np.median(center_values)
    )
    return bool(2 * is_hard.sum() > len(edge_values))


def read_mask_weights(mask: RawMap, geometry: Geometry) -> MaskWeights:
    """Read a mask of any resolution as weights on `geometry`.

    A binary mask, also one that was averaged to fewer pixels, selects the pixels in which its
    mean exceeds 1/2. Any other values are averaged and used as weights.
    """
    values, count_scale = read_mask_values(mask)

    def resample_mask(mask_values: np.ndarray) -> np.ndarray:
        return average_mask(mask_values, mask.geometry, geometry).astype(float)

    def threshold_mask() -> MaskWeights:
        return MaskWeights(1.0 * (resample_mask(values) > 0.5), count_scale=count_scale)

    if not np.any((values > 0) & (values < 1)):
        return threshold_mask()
    pixels = sample_nonzero_pixels(values, _SAMPLE_COUNT)
    center_values, neighbor_values = (
        values[pixels],
        values[get_neighbors_or_self(mask.geometry, pixels)],
    )
    if _is_averaged_binary(center_values, neighbor_values) and not _has_small_steps(
        values, mask.geometry
    ):
        return threshold_mask()
    is_noisy = (
        np.mean(center_values > 1.01 * neighbor_values.max(axis=0)) > _MIN_NOISY_PEAK_FRACTION
    )
    if not is_noisy and not _has_hard_edges(center_values, neighbor_values):
        return MaskWeights(resample_mask(values), is_apodized=True, count_scale=count_scale)
    coverage = resample_mask((values > 0).astype(np.float32))
    weights = np.where(coverage > 0.5, resample_mask(values) / coverage.clip(0.5), 0)
    noise_scale_arcmin = math.sqrt(mask.geometry.pixel_sr) / ARCMIN if is_noisy else 0.0
    return MaskWeights(weights, noise_scale_arcmin=noise_scale_arcmin, count_scale=count_scale)


def smooth_weights(weights: np.ndarray, geometry: Geometry, fwhm_arcmin: float) -> np.ndarray:
    """Smooth the positive weights by a normalized Gaussian convolution. Zeros stay 0."""
    is_positive = weights > 0
    window = Beam(fwhm_arcmin=fwhm_arcmin).compute_window(geometry.lmax)
    window = window[window > 1e-6]
    smoothed, coverage = (
        geometry.synthesize_maps(
            geometry.filter_modes(geometry.analyze_maps(values, len(window) - 1), window)
        )
        for values in (weights, 1.0 * is_positive)
    )
    return np.where(is_positive, smoothed / coverage.clip(1e-3), 0).clip(0, 1)
