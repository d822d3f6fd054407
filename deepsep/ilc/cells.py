"""Second moments of maps over cells, and sparse operators between grids of cells.

A cell is a pixel of a coarser geometry of the same region. Local covariances and ILC weights are
computed for each cell, and then interpolated to the pixels.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import scipy.sparse
import scipy.spatial

from deepsep.sky.geometry import Geometry
from deepsep.sky.plane import Plane

_PIXELS_PER_CHUNK = 2**16


class CellMoments(NamedTuple):
    """Sums over the valid pixels of each of the `cells`.

    `sums` holds the products of maps, with shape ``(cell_count, map_count, map_count)``. `counts`
    holds the numbers of valid pixels, with shape ``(cell_count,)``.
    """

    sums: np.ndarray
    counts: np.ndarray
    cells: Geometry


def get_cell_pixels(geometry: Geometry, cells: Geometry) -> np.ndarray:
    """Get each cell's pixel indices, padded with -1 to shape ``(cell_count, max_pixel_count)``."""
    if isinstance(geometry, Plane):  # all patches of one shape share a cache entry
        geometry, cells = (
            Plane.build_square(1, 1).resize_canvas(*plane.shape) for plane in (geometry, cells)
        )
    return _compute_cell_pixels(geometry, cells)


@functools.lru_cache(16)
def _compute_cell_pixels(geometry: Geometry, cells: Geometry) -> np.ndarray:
    parents = geometry.compute_parent_indices(cells)
    counts = np.bincount(parents, minlength=cells.size)
    cell_pixels = np.full((cells.size, counts.max()), -1, np.int32)
    cell_pixels[np.arange(counts.max()) < counts[:, None]] = np.argsort(parents, kind="stable")
    return cell_pixels


def compute_cell_moments(
    maps: np.ndarray, valid: np.ndarray, geometry: Geometry, cells: Geometry
) -> CellMoments:
    """Sum the products of maps ``(map_count, geometry.size)`` in each cell, in float64."""
    cell_pixels = get_cell_pixels(geometry, cells)
    is_used = valid[cell_pixels] & (cell_pixels >= 0)
    sums = np.empty((cells.size, len(maps), len(maps)))
    cells_per_chunk = max(1, _PIXELS_PER_CHUNK // cell_pixels.shape[1])
    for start in range(0, cells.size, cells_per_chunk):
        chunk = slice(start, start + cells_per_chunk)
        values = np.multiply(
            maps.take(cell_pixels[chunk], 1), is_used[chunk], dtype=float
        ).swapaxes(0, 1)
        sums[chunk] = values @ values.mT
    return CellMoments(sums, is_used.sum(axis=1), cells)


@functools.lru_cache(64)
def build_aggregation_matrix(fine_cells: Geometry, cells: Geometry) -> scipy.sparse.csr_array:
    """Build the matrix ``(cells.size, fine_cells.size)`` that sums children into their parents."""
    indices = (fine_cells.compute_parent_indices(cells), np.arange(fine_cells.size))
    return scipy.sparse.csr_array(
        (np.ones(fine_cells.size), indices), (cells.size, fine_cells.size)
    )


def build_kernel_matrix(
    output_cells: Geometry,
    cells: Geometry,
    sigma_radians: float,
    *,
    cutoff_sigmas: float = 3,
    inner_radius_radians: float = 0,
) -> scipy.sparse.csr_array:
    """Build a truncated Gaussian kernel, of shape ``(output_cells.size, cells.size)``.

    The weight at distance d is ``exp(-(d / sigma)^2 / 2) - exp(-cutoff_sigmas^2 / 2)`` between
    `inner_radius_radians` and the cutoff, and 0 elsewhere. The rows are not normalized.
    """
    output_tree, input_tree = (
        scipy.spatial.KDTree(grid.compute_positions()) for grid in (output_cells, cells)
    )
    pairs = output_tree.sparse_distance_matrix(
        input_tree, cutoff_sigmas * sigma_radians, output_type="ndarray"
    )
    pairs = pairs[pairs["v"] >= inner_radius_radians]
    kernel = np.exp(-((pairs["v"] / sigma_radians) ** 2) / 2) - math.exp(-(cutoff_sigmas**2) / 2)
    return scipy.sparse.csr_array(
        (kernel, (pairs["i"], pairs["j"])), (output_cells.size, cells.size)
    )


def build_interpolation_matrix(
    cells: Geometry, output_geometry: Geometry, pixel_indices: np.ndarray, dtype: str = "d"
) -> scipy.sparse.csr_array:
    """Build the bilinear interpolation from `cells` to `pixel_indices` of a finer geometry.

    The matrix has shape ``(len(pixel_indices), cells.size)``.
    """
    indices, weights = output_geometry.compute_interpolation_weights(cells, pixel_indices)
    csr_arrays = (
        weights.T.astype(dtype).ravel(),
        indices.T.ravel(),
        4 * np.arange(len(pixel_indices) + 1),
    )
    return scipy.sparse.csr_array(csr_arrays, (len(pixel_indices), cells.size))
