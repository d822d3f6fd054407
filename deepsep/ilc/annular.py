"""Local covariances that exclude the pixels to which their ILC weights are applied.

An ILC cancels part of its target through the chance correlation between the target and the
contaminants in the pixels of its covariance. A cluster is confined to a few pixels, so a kernel
without them has no such bias at any amplitude.
"""

import math

import numpy as np
import scipy.spatial

from deepsep.ilc.cells import (
    build_aggregation_matrix,
    build_interpolation_matrix,
    build_kernel_matrix,
    compute_cell_moments,
)
from deepsep.ilc.covariance import (
    choose_cells,
    compute_brightness_weights,
    compute_max_cell_count,
    compute_signal_free_precision,
)
from deepsep.ilc.solver import compute_ilc_weights
from deepsep.sky.geometry import Geometry

# benchmarks/nilc_response.py measures these constants on simulated validation skies.
_ANNULUS_CELL_SIGMAS = 0.6  # the cell size, in units of the kernel's sigma
_MIN_CELLS_ACROSS = 10  # of the valid area, so that the excluded center is a small part of it
_INNER_RADIUS_CELLS = 1.6  # covers every cell whose weights are interpolated to a pixel
_CUTOFF_SIGMAS = 2.5
_GLOBAL_WEIGHT = 0.01  # of the whole map's covariance, relative to the median annulus
_HALF_WEIGHT_BRIGHTNESS = 1.0

_MAX_TARGET_POWER = 10.0  # in units of the median power of the ILC map

_CORE_RATIO = 3.2  # the annulus's sigma over the core's
_CORE_WEIGHT = 0.3
_CORE_THRESHOLD = 6.0  # the brightness at which a cell of one mode has half its weight in the core
_NOMINAL_BIAS = 0.01  # at which _CORE_WEIGHT and _CORE_THRESHOLD apply
_FINE_CELL_SIGMAS = 0.3  # in units of the core's sigma


def compute_annular_covariance(
    maps: np.ndarray,
    valid: np.ndarray,
    geometry: Geometry,
    response: np.ndarray,
    *,
    sigma_radians: float,
    modes_per_sr: float,
    bias: float,
) -> tuple[np.ndarray, Geometry]:
    """Estimate the band covariance in an annulus, plus that of bright contaminants inside it.

    The annulus is a Gaussian kernel without its center. Bright sources in the center must still be
    canceled, so a narrow core adds the cells whose signal-free power far exceeds the annulus's.
    Their selection does not depend on the target. Bright clusters are down-weighted in the annulus.

    The result and the other parameters are those of `compute_local_covariance`.

    Parameters
    ----------
    sigma_radians
        The standard deviation of the annulus's Gaussian.
    modes_per_sr
        The needlet's density of independent modes.
    bias
        The tolerated ILC bias. A larger one admits fainter cells to the core.
    """
    band_count = len(maps)
    valid_width = math.sqrt(valid.sum() * geometry.pixel_sr)
    min_step = 1.001 * math.sqrt(
        geometry.size * geometry.pixel_sr / compute_max_cell_count(geometry)
    )
    core_sigma = max(min(sigma_radians, valid_width) / _CORE_RATIO, min_step)
    annulus_step = min(_ANNULUS_CELL_SIGMAS * sigma_radians, valid_width / _MIN_CELLS_ACROSS)
    annulus_step = max(annulus_step, min(2 * min_step, valid_width / _MIN_CELLS_ACROSS), min_step)
    core_step = min(core_sigma, annulus_step)
    fine_step = max(min(_FINE_CELL_SIGMAS * core_sigma, core_step / 2), min_step)
    annulus_cells, core_cells, fine_cells = (
        choose_cells(geometry, step) for step in (annulus_step, core_step, fine_step)
    )
    sums, counts, _ = compute_cell_moments(maps, valid, geometry, fine_cells)
    sums = sums.reshape(fine_cells.size, -1)

    weights = compute_brightness_weights(sums, counts, response, _HALF_WEIGHT_BRIGHTNESS)
    weights *= _compute_target_weights(sums, counts, weights, response)
    weighted_aggregation = build_aggregation_matrix(fine_cells, annulus_cells).multiply(weights)
    totals = weighted_aggregation @ np.column_stack([sums, counts])
    annulus = _average_in_annuli(totals, annulus_cells, sigma_radians)

    precision = compute_signal_free_precision(annulus.reshape(-1, band_count, band_count), response)
    precision = precision.reshape(annulus.shape)[fine_cells.compute_parent_indices(annulus_cells)]
    brightness = np.vecdot(sums, precision).clip(0) / counts.clip(1) / max(1, band_count - 1)
    # The brightness of a Gaussian field has mean 1, and a scatter of order mode_count**-0.5.
    relative_bias = bias / _NOMINAL_BIAS
    mode_count = max(1, fine_cells.pixel_sr * modes_per_sr)
    threshold = (1 + (_CORE_THRESHOLD - 1) / math.sqrt(mode_count)) / math.sqrt(relative_bias)
    sums *= (brightness**2 / (brightness**2 + threshold**2))[:, None]
    totals = build_aggregation_matrix(fine_cells, core_cells) @ np.column_stack([sums, counts])
    core = build_kernel_matrix(core_cells, core_cells, min(core_sigma, 2 * core_step)) @ totals

    covariance = (
        build_interpolation_matrix(annulus_cells, core_cells, np.arange(core_cells.size)) @ annulus
    )
    covariance += _CORE_WEIGHT * core[:, :-1] / core[:, -1:].clip(1)
    return covariance.reshape(-1, band_count, band_count), core_cells


def _compute_target_weights(
    sums: np.ndarray, counts: np.ndarray, weights: np.ndarray, response: np.ndarray
) -> np.ndarray:
    """Compute the factor, at most 1, that limits each cell's weighted power in an ILC map.

    A bright cluster would otherwise add its chance correlations to the weights all around it.
    """
    factors, band_count = np.ones(len(sums)), len(response)
    for _ in range(3):
        ilc_weights = compute_ilc_weights(
            ((factors * weights) @ sums).reshape(band_count, band_count), response
        )
        power = weights * (sums @ np.outer(ilc_weights, ilc_weights).ravel()) / counts.clip(1)
        limit = _MAX_TARGET_POWER * np.median(power[counts > 0])
        factors = np.divide(
            limit, power, out=np.ones(len(sums)), where=(power > limit) & (limit > 0)
        )
    return factors


def _average_in_annuli(totals: np.ndarray, cells: Geometry, sigma: float) -> np.ndarray:
    """Average ``totals[:, :-1]`` about each cell; ``totals[:, -1]`` is each cell's pixel count.

    Cells far from any valid pixel take the mean of the whole map.
    """
    step = math.sqrt(cells.pixel_sr)
    sigma = max(sigma, step / _ANNULUS_CELL_SIGMAS)
    positions, is_occupied = cells.compute_positions(), totals[:, -1] > 0
    occupied_tree = scipy.spatial.KDTree(positions[is_occupied])
    is_covered = np.isfinite(occupied_tree.query(positions, distance_upper_bound=3 * step)[0])
    pairs = scipy.spatial.KDTree(positions[is_covered]).sparse_distance_matrix(
        occupied_tree, _CUTOFF_SIGMAS * sigma, output_type="coo_matrix"
    )
    gaussian = np.exp(-((pairs.data / sigma) ** 2) / 2) - math.exp(-(_CUTOFF_SIGMAS**2) / 2)
    pairs.data = gaussian * (pairs.data >= _INNER_RADIUS_CELLS * step)
    averages = np.zeros_like(totals)
    averages[is_covered] = pairs @ totals[is_occupied]
    global_count = max(_GLOBAL_WEIGHT * np.median(averages[is_occupied, -1]), 1e-9)
    averages += global_count * totals.sum(axis=0) / totals[:, -1].sum()
    return averages[:, :-1] / averages[:, -1:]
