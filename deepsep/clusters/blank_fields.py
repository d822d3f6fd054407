"""Blank fields: random positions without a catalogued cluster, whose scatter gives the errors."""

import numpy as np
import scipy.spatial

from deepsep.clusters.rings import ClusterField, RingSums

BLANK_FIELDS_PER_CLUSTER = 100
MIN_BLANK_FIELD_COUNT = 20

_MAX_BLANK_FIELD_COUNT = 3000
# One per square degree: the rings of closer fields would share most of their pixels.
_BLANK_FIELDS_PER_SR = 3283
_PIXELS_PER_CHUNK = 2**22


def _draw_valid_pixels(values: np.ndarray, pixel_sr: float, seed: int) -> np.ndarray:
    """Draw indices of pixels that are not NaN, without an index array of the map's size."""
    starts = range(0, len(values), _PIXELS_PER_CHUNK)
    chunks = [values[start : start + _PIXELS_PER_CHUNK] for start in starts]
    offsets = np.cumsum([0, *(np.count_nonzero(~np.isnan(chunk)) for chunk in chunks)])
    nominal_count = offsets[-1] * pixel_sr * _BLANK_FIELDS_PER_SR
    count = int(np.clip(nominal_count, 2 * BLANK_FIELDS_PER_CLUSTER, _MAX_BLANK_FIELD_COUNT))
    ranks = np.random.default_rng(seed).choice(offsets[-1], count)
    chunk_indices, pixels = np.searchsorted(offsets, ranks, "right") - 1, np.empty_like(ranks)
    for index in np.unique(chunk_indices):
        is_in_chunk, valid = chunk_indices == index, np.flatnonzero(~np.isnan(chunks[index]))
        pixels[is_in_chunk] = starts[index] + valid[ranks[is_in_chunk] - offsets[index]]
    return pixels


class BlankFields:
    """Random valid pixels at least one beam FWHM outside the extent of every cluster.

    The ring sums of each field are computed on first use, and cached for each outer radius.

    Attributes
    ----------
    centers : numpy.ndarray
        Unit vectors in the frame of the map, of shape ``(field_count, 3)``.
    """

    def __init__(self, field: ClusterField, seed: int) -> None:
        self.field, y_map = field, field.y_map
        pixels = _draw_valid_pixels(y_map.values, y_map.geometry.pixel_sr, seed)
        centers = y_map.geometry.compute_unit_vectors(pixels).T
        centers = centers[np.isfinite(centers[:, 0])]  # an all-sky image has corners off the sky
        is_blank = [not len(field.find_neighbors(center, y_map.fwhm_arcmin)) for center in centers]
        self.centers = centers[is_blank]
        self._tree = scipy.spatial.KDTree(self.centers)
        self._cache: dict[tuple[int, float], RingSums] = {}

    def _sum_rings_cached(self, index: int, outer_arcmin: float) -> RingSums:
        key = index, outer_arcmin
        if key not in self._cache:
            self._cache[key] = self.field.sum_rings(self.centers[index], outer_arcmin)
        return self._cache[key]

    def sum_nearest_rings(self, center: np.ndarray, outer_arcmin: float) -> RingSums | None:
        """Compute the ring sums of the 100 fields nearest to `center`, which share its noise level.

        Each array has shape ``(field_count, THIN_RING_COUNT)``. The result is None if the map has
        fewer than `MIN_BLANK_FIELD_COUNT` blank fields.
        """
        if len(self.centers) < MIN_BLANK_FIELD_COUNT:
            return None
        _, indices = self._tree.query(center, min(BLANK_FIELDS_PER_CLUSTER, len(self.centers)))
        sums = [self._sum_rings_cached(index, outer_arcmin) for index in indices.tolist()]
        return RingSums(*np.swapaxes(sums, 0, 1))


def compute_scatter(estimates: np.ndarray) -> np.ndarray:
    """Compute the standard deviation over blank fields (axis 0); NaN if under 20 are finite."""
    finite = np.ma.masked_invalid(estimates)
    scatter = np.ma.filled(finite.std(axis=0, ddof=1), np.nan)
    return np.where(finite.count(axis=0) >= MIN_BLANK_FIELD_COUNT, scatter, np.nan)
