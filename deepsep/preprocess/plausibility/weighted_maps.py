"""Detection of a map that has been multiplied by an apodized mask or by a weight map."""

import math

import numpy as np

from deepsep.runtime.errors import InputError
from deepsep.sky.geometry import Geometry, get_neighbors_or_self
from deepsep.sky.pixel_sampling import sample_nonzero_pixels
from deepsep.sky.sphere import Sphere

_SAMPLE_COUNT = 50_000
_MIN_PIXEL_COUNT = 200
_SIGNIFICANCE = 5.0  # in standard errors

# The amplitude at the footprint's edge over that one pixel inside: under 0.5 if apodized, else 1.
_MAX_TAPERED_EDGE_RATIO = 0.65
# The logarithmic slope of amplitude against weight: 0 in a sky map, 1 in a weighted one.
_WEIGHTED_SLOPES = (0.7, 1.3)
_MIN_WEIGHT_CONTRAST = 1.5


def _measure_edge_ratio(
    values: np.ndarray, is_invalid: np.ndarray, pixels: np.ndarray, geometry: Geometry
) -> float:
    """Measure ``|map|`` at the footprint's edge over that inside; 1 unless significantly less."""

    def find_edges(indices: np.ndarray) -> np.ndarray:
        neighbors = get_neighbors_or_self(geometry, indices)
        is_border = (neighbors == indices) & (not isinstance(geometry, Sphere))
        return (is_invalid[neighbors] | is_border).any(axis=0)

    edges = pixels[find_edges(pixels)]
    neighbors = get_neighbors_or_self(geometry, edges)
    is_inner = ~is_invalid[neighbors] & ~find_edges(neighbors.ravel()).reshape(neighbors.shape)
    outer, inner = np.broadcast_arrays(np.abs(values[edges]), np.abs(values[neighbors]))
    ratios = outer[is_inner & (inner > 0)] / inner[is_inner & (inner > 0)]
    if not len(ratios):
        return 1.0
    is_significant = np.mean(ratios < 1) > (1 + _SIGNIFICANCE / math.sqrt(len(edges))) / 2
    return float(np.median(ratios)) if is_significant else 1.0


def _scales_with_weights(
    values: np.ndarray, weights: np.ndarray, pixels: np.ndarray, geometry: Geometry
) -> bool:
    """Test whether the map and its differences between neighbors scale as the weights do."""
    sampled_weights = weights[pixels]
    is_low = sampled_weights < math.sqrt(np.prod(np.quantile(sampled_weights, [0.05, 0.95])))
    if min(is_low.sum(), (~is_low).sum()) < _MIN_PIXEL_COUNT:
        return False
    differences = values[pixels] - values[get_neighbors_or_self(geometry, pixels)[0]]
    contrast, *contrasts = (
        np.nanmedian(np.abs(samples[~is_low])) / max(np.nanmedian(np.abs(samples[is_low])), 1e-30)
        for samples in (sampled_weights, values[pixels], differences)
    )
    low, high = _WEIGHTED_SLOPES
    return bool(
        contrast > _MIN_WEIGHT_CONTRAST
        and contrast**low < contrasts[0] < contrast**high
        and contrast ** (low / 2) < contrasts[1]
    )


def check_not_premultiplied(
    source: str, values: np.ndarray, weights: np.ndarray, geometry: Geometry
) -> None:
    """Raise `InputError` if the map tapers to 0 at its footprint's edge, or scales with `weights`.

    Parameters
    ----------
    source
        The map's name, for the message.
    values, weights
        Shape ``(geometry.size,)``: the map, with NaN for invalid pixels, and the mask's values.
    """
    is_invalid = np.isnan(values) | ((values == 0) & (weights == 0))
    pixels = sample_nonzero_pixels(~is_invalid & (weights > 0), _SAMPLE_COUNT)
    if not len(pixels):
        return
    has_edges = is_invalid.any() or not isinstance(geometry, Sphere)
    ratio = _measure_edge_ratio(values, is_invalid, pixels, geometry) if has_edges else 1.0
    if ratio < _MAX_TAPERED_EDGE_RATIO:
        evidence = (
            f"at the edge of its footprint its amplitude is {ratio:.2g} of that one pixel inside"
        )
    elif not np.any(~is_invalid & (weights == 0)) and _scales_with_weights(
        values, weights, pixels, geometry
    ):
        evidence = "its amplitude is proportional to the values of --mask"
    else:
        return
    raise InputError(
        f"{source} appears to be already multiplied by an apodized mask or by weights: {evidence}. "
        "Expected the unweighted map, since those weights would bias D_l low. Give them as --mask "
        "with --premultiplied to divide them out, or give --no-premultiplied if it is unweighted."
    )
