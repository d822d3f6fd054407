"""Local band covariances, averaged in Gaussian kernels about each cell."""

import math

import numpy as np

from deepsep.ilc.cells import build_aggregation_matrix, build_kernel_matrix, compute_cell_moments
from deepsep.sky.geometry import Geometry

_FINE_CELL_COUNT = 12288
_MIN_PIXELS_PER_CELL = 256  # on a large map; this bounds the memory of the covariances

# The core of an adaptive kernel is this many times narrower, and has this relative weight.
_CORE_RATIO = 4.0
_CORE_WEIGHT = 1 / 16

# A cell with this many times the mean signal-free power has half weight in the wide kernel.
_HALF_WEIGHT_BRIGHTNESS = 2.0


def choose_cells(geometry: Geometry, radians: float) -> Geometry:
    """Choose cells of at most this size, or the pixels themselves if those are larger."""
    cells = geometry.with_pixel_size(radians)
    return cells if cells.size < geometry.size else geometry


def compute_max_cell_count(geometry: Geometry) -> float:
    """Compute the largest number of cells for which a covariance is held in memory."""
    return max(4 * _FINE_CELL_COUNT, geometry.size / _MIN_PIXELS_PER_CELL)


def compute_signal_free_precision(covariance: np.ndarray, response: np.ndarray) -> np.ndarray:
    """Compute ``B pinv(B^T C B) B^T``, where the columns of B span the zero-response weights.

    `covariance` is C, of shape ``(..., band_count, band_count)``. Adding any multiple of
    `response` to the maps leaves the result unchanged.
    """
    variances = np.einsum("...ii->...i", covariance).reshape(-1, len(response))
    scale = np.sqrt(variances.mean(axis=0)).clip(1e-30)
    basis = np.linalg.qr((response / scale)[:, None], "complete").Q[:, 1:] / scale[:, None]
    return basis @ np.linalg.pinv(basis.T @ covariance @ basis, hermitian=True) @ basis.T


def compute_brightness_weights(
    sums: np.ndarray, counts: np.ndarray, response: np.ndarray, half_weight_brightness: float
) -> np.ndarray:
    """Compute each cell's weight ``1 / (1 + brightness / half_weight_brightness)``.

    The brightness is the cell's signal-free power over that of the weighted mean of all cells.
    `sums` has shape ``(cell_count, band_count**2)``, and `counts` holds each cell's pixel count.
    """
    band_count, weights = len(response), np.ones(len(sums))
    for _ in range(6):
        mean = (weights @ sums).reshape(band_count, band_count) / (weights @ counts)
        power = (sums @ compute_signal_free_precision(mean, response).ravel()).clip(0)
        brightness = power / counts.clip(1) / max(1, band_count - 1)
        weights = 1 / (1 + brightness / half_weight_brightness)
    return weights


def _average_in_kernels(
    sums: np.ndarray, counts: np.ndarray, fine_cells: Geometry, sigma: float, output_cells: Geometry
) -> np.ndarray:
    """Average the products of bands in a Gaussian kernel about each of the `output_cells`."""
    cells = choose_cells(fine_cells, sigma)
    totals = build_aggregation_matrix(fine_cells, cells) @ np.column_stack([sums, counts])
    # The small multiple of the global mean applies where a kernel covers no valid pixel.
    smoothed = build_kernel_matrix(output_cells, cells, sigma) @ totals + 1e-6 * totals.mean(axis=0)
    return smoothed[:, :-1] / smoothed[:, -1:]


def compute_local_covariance(
    maps: np.ndarray,
    valid: np.ndarray,
    geometry: Geometry,
    response: np.ndarray,
    *,
    sigma_radians: float,
    adaptive: bool,
) -> tuple[np.ndarray, Geometry]:
    """Estimate the band covariance in a Gaussian kernel about each cell.

    Parameters
    ----------
    maps
        Zero-mean maps, of shape ``(band_count, geometry.size)``.
    valid
        The pixels to use, of shape ``(geometry.size,)``.
    response
        The target's SED, of shape ``(band_count,)``.
    sigma_radians
        The standard deviation of the kernel.
    adaptive
        Down-weight cells with bright foregrounds, and add a narrow core of low weight that does
        not. The core dominates near bright foregrounds, so the ILC cancels them locally without
        degrading the weights of the faint sky nearby.

    Returns
    -------
    covariance : ndarray
        Of shape ``(cells.size, band_count, band_count)``.
    cells : Geometry
        The grid on which it is sampled.
    """
    map_width = math.sqrt(geometry.size * geometry.pixel_sr)
    sigma_radians = min(sigma_radians, 10 * map_width)
    core_sigma = min(sigma_radians, map_width) / (_CORE_RATIO if adaptive else 1)
    core_sigma = max(core_sigma, 1.001 * map_width / math.sqrt(compute_max_cell_count(geometry)))
    sigma_radians = max(sigma_radians, core_sigma)
    cells = choose_cells(geometry, min(core_sigma, map_width / 8))
    fine_cells = choose_cells(
        geometry, min(core_sigma, map_width / math.sqrt(_FINE_CELL_COUNT) * 1.001)
    )
    sums, counts, _ = compute_cell_moments(maps, valid, geometry, fine_cells)
    sums = sums.reshape(fine_cells.size, -1)
    if adaptive:
        weights = compute_brightness_weights(sums, counts, response, _HALF_WEIGHT_BRIGHTNESS)
        covariance = _average_in_kernels(
            weights[:, None] * sums, weights * counts, fine_cells, sigma_radians, cells
        )
        covariance += _CORE_WEIGHT * _average_in_kernels(
            sums, counts, fine_cells, core_sigma, cells
        )
    else:
        covariance = _average_in_kernels(sums, counts, fine_cells, sigma_radians, cells)
    return covariance.reshape(cells.size, len(maps), len(maps)), cells
