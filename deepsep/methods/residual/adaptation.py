"""Bayesian adaptation of the fixed ILC weights to the observed sky.

In each needlet the ILC estimate is regressed on the signal-free maps, in successively narrower
windows. Each fit is the posterior mean under a Gaussian prior centered on the previous fit, so the
weights change only in directions where foregrounds exceed the chance correlation with the signal.

Stored weights assume the constants here, which no model file records.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse
from pydantic import Field

from deepsep.ilc import cells
from deepsep.ilc.cells import CellMoments
from deepsep.methods.residual.prior import IlcPrior
from deepsep.runtime.frozen_model import FrozenModel
from deepsep.sky.geometry import Geometry

_KERNEL_CUTOFF_SIGMAS = 2.5
_INNER_RADIUS_CELLS = 1.6  # just beyond the cells from which a pixel's weights are interpolated
_HALF_WEIGHT_INNER_MODES = 10.0  # modes inside the inner radius at which a needlet has weight 1/2
_FIRST_NEEDLET_WEIGHT = 0.3  # its effective mode fraction, since a few modes dominate its power
_MAX_EXCESS_POWER = 3.0  # of the estimate, relative to the power that foregrounds would explain
_HALF_WIDTH_POWER = 10.0  # signal-free power at which a filled window has half its prior width


class RegressionWindow(FrozenModel):
    """The spatial kernel and the prior of one local regression.

    Attributes
    ----------
    mode_count
        The approximate number of independent modes under the kernel.
    is_annular
        Whether the kernel is annular. An annular kernel excludes the pixels to which its weights
        are applied, so it cannot cancel the signal there (ILC bias).
    prior_std
        The prior standard deviation of each weight. For an annular kernel its unit is the fiducial
        residual rms. A filled kernel acts only where foregrounds are bright, and the unit is the
        total rms of the estimate, which bounds the fraction of the signal that it can cancel.
    half_weight_power
        The signal-free power, relative to its fiducial value, at which a cell has weight 1/2.
    finer_needlet_weight
        The weight of each finer needlet's moments relative to those of the preceding needlet.
    """

    mode_count: float = Field(alias="modes")
    is_annular: bool = Field(alias="hollow")
    prior_std: float = Field(alias="freedom")
    half_weight_power: float = Field(alias="bright")
    finer_needlet_weight: float = Field(alias="borrowed")

    def compute_sigma_rad(self, modes_per_sr: float) -> float:
        """Compute the Gaussian width ``sqrt(mode_count / (2 pi modes_per_sr))``."""
        return math.sqrt(self.mode_count / math.tau / modes_per_sr)

    def select_cells(self, geometry: Geometry, modes_per_sr: float) -> Geometry:
        """Select the coarsening of `geometry` on which the regression is solved."""
        cell_size_sigmas = 0.7 if self.is_annular else 1.4
        return geometry.build_nested_cells(self.compute_sigma_rad(modes_per_sr) * cell_size_sigmas)


class NeedletMoments(NamedTuple):
    """The second moments of one needlet in its `WhiteningBasis`.

    `modes_per_sr` sets the kernel widths, and `modes_per_pixel` converts pixel sums to mode counts.
    """

    moments: CellMoments
    modes_per_sr: float
    modes_per_pixel: float


class WeightUpdate(NamedTuple):
    """The adaptation of one needlet, on the pixels of `cells`.

    `increments`, of shape `(cell, window, map)`, is what each window adds to the regression
    coefficients. `local_power` is the mean square of the signal-free maps.
    """

    increments: np.ndarray
    local_power: np.ndarray
    cells: Geometry


@functools.lru_cache(64)
def _build_kernel(geometry: Geometry, sigma_rad: float, is_annular: bool) -> scipy.sparse.csr_array:
    cell_size_rad = math.sqrt(geometry.pixel_sr)
    return cells.build_kernel_matrix(
        geometry,
        geometry,
        max(sigma_rad, cell_size_rad * (1.3 if is_annular else 0.6)),
        cutoff_sigmas=_KERNEL_CUTOFF_SIGMAS,
        inner_radius_radians=_INNER_RADIUS_CELLS * cell_size_rad * is_annular,
    )


@functools.lru_cache(64)
def _build_upsampler(coarse: Geometry, fine: Geometry) -> scipy.sparse.csr_array:
    return cells.build_interpolation_matrix(coarse, fine, np.arange(fine.size))


def _compute_power(moments: CellMoments, *aggregations: scipy.sparse.csr_array) -> np.ndarray:
    """Compute the mean square of the signal-free maps per cell, after each of `aggregations`."""
    signal_free_sums = moments.sums[:, 1:, 1:]
    square_sums = np.einsum("cii->c", signal_free_sums) / max(1, signal_free_sums.shape[1])
    sums_and_counts = np.column_stack([square_sums, moments.counts])
    for matrix in aggregations:
        sums_and_counts = matrix @ sums_and_counts
    return sums_and_counts[:, 0] / sums_and_counts[:, 1].clip(1e-9)


def _compute_cell_weights(
    prior: IlcPrior, needlet_index: int, moments: CellMoments, half_weight_power: float
) -> np.ndarray:
    """Compute robust weights, which are small in cells with bright foregrounds or bright signal."""
    power, residual_rms = _compute_power(moments), prior.bases[needlet_index].residual_rms
    fiducial_power = 1 + prior.needlets[needlet_index].signal_variance / residual_rms**2
    estimate_power = moments.sums[:, 0, 0] / moments.counts.clip(1) / fiducial_power
    excess = (estimate_power / (1 + power) / _MAX_EXCESS_POWER).clip(1)
    return 1 / (1 + power / half_weight_power) / excess


def _pool_moments(
    prior: IlcPrior,
    needlet_moments: Sequence[NeedletMoments],
    needlet_index: int,
    window: RegressionWindow,
    cell_geometry: Geometry,
) -> tuple[np.ndarray, np.ndarray]:
    """Sum the moments of a needlet and of the finer needlets with the same bands.

    A foreground's SED is independent of scale, so the finer needlets constrain the same weights
    once their fiducial correlation is subtracted.

    Returns
    -------
    pooled_moments
        Shape `(cell, map, map)`, weighted by the mode count over the variance of the estimate.
    signal_power
        The signal's expected contribution to `pooled_moments[:, 0, 0]`.
    """
    bases, pooled_moments, signal_power = prior.bases, np.zeros(()), np.zeros(())
    matrix, residual_rms = bases[needlet_index]
    for index, (moments, modes_per_sr, modes_per_pixel) in enumerate(
        needlet_moments[needlet_index:], needlet_index
    ):
        needlet = prior.needlets[index]
        if needlet.bands != prior.needlets[needlet_index].bands:
            break
        cell_weights = _compute_cell_weights(prior, index, moments, window.half_weight_power)
        aggregation = cells.build_aggregation_matrix(moments.cells, cell_geometry)
        aggregation = aggregation @ scipy.sparse.diags_array(cell_weights)
        sums = aggregation @ moments.sums.reshape(moments.cells.size, -1)
        counts = aggregation @ moments.counts
        basis_change = matrix @ np.linalg.inv(bases[index].matrix)
        sums = basis_change @ sums.reshape(-1, *basis_change.shape) @ basis_change.T
        fiducial_moments = basis_change @ basis_change[0]
        signal_variance = needlet.signal_variance / residual_rms**2
        sums[:, 0] -= counts[:, None] * fiducial_moments
        weight = modes_per_pixel * window.finer_needlet_weight ** (index - needlet_index)
        weight /= signal_variance + fiducial_moments[0]
        weight *= _FIRST_NEEDLET_WEIGHT if index == 0 else 1
        if (
            window.is_annular
        ):  # on a small map, the longest wavelengths correlate across the annulus
            inner_modes = math.pi * _INNER_RADIUS_CELLS**2 * cell_geometry.pixel_sr * modes_per_sr
            weight /= 1 + (_HALF_WEIGHT_INNER_MODES / inner_modes) ** 2
        pooled_moments = pooled_moments + weight * sums
        signal_power = signal_power + weight * signal_variance * counts
    return pooled_moments, signal_power


def adapt_weights(
    prior: IlcPrior,
    needlet_moments: Sequence[NeedletMoments],
    needlet_index: int,
    windows: Sequence[RegressionWindow],
) -> WeightUpdate:
    """Fit the regression coefficients of one needlet in each of `windows`, widest first.

    In each cell the update is ``beta = beta_0 + (N + P)^-1 (b - N beta_0)``. Here beta_0 is the
    previous window's fit (initially 0), N holds the kernel-weighted moments of the signal-free
    maps, b their cross moments with the estimate, and P is the prior precision.

    Parameters
    ----------
    needlet_moments
        The moments of every needlet, each on the cells of its narrowest window.
    """
    needlet, (matrix, residual_rms) = prior.needlets[needlet_index], prior.bases[needlet_index]
    moments, modes_per_sr, _ = needlet_moments[needlet_index]
    leakage = residual_rms * matrix[1:] * needlet.errors * np.take(prior.response, needlet.bands)
    identity, fits = np.eye(len(leakage)), list[tuple[np.ndarray, Geometry]]()
    for window in windows:
        geometry = window.select_cells(moments.cells, modes_per_sr)
        kernel = _build_kernel(geometry, window.compute_sigma_rad(modes_per_sr), window.is_annular)
        pooled, signal_power = _pool_moments(
            prior, needlet_moments, needlet_index, window, geometry
        )
        pooled = (kernel @ pooled.reshape(geometry.size, -1)).reshape(pooled.shape)
        normal_matrix, cross_moments = pooled[:, 1:, 1:], pooled[:, 0, 1:, None]
        prior_mean = 0 * cross_moments
        if fits:
            previous_fit, previous_geometry = fits[-1]
            prior_mean = (_build_upsampler(previous_geometry, geometry) @ previous_fit)[..., None]
        prior_variance = np.full(geometry.size, window.prior_std**2)
        if not window.is_annular:
            aggregation = cells.build_aggregation_matrix(moments.cells, geometry)
            power = _compute_power(moments, aggregation, kernel).clip(1e-3)
            total_variance = 1 + needlet.signal_variance / residual_rms**2
            prior_variance *= total_variance * (power / (power + _HALF_WIDTH_POWER)) ** 2
        # Gain and beam errors leak signal into the signal-free maps. That adds an error to the
        # cross moments which does not average down with the number of modes.
        ridge = identity * (1e-9 + 1e-13 * np.einsum("cii->c", normal_matrix))[:, None, None]
        leakage_penalty = np.linalg.solve(normal_matrix + ridge, leakage @ leakage.T).mT
        leakage_penalty *= (kernel @ signal_power)[:, None, None] ** 2
        precision = normal_matrix + (identity + leakage_penalty) / prior_variance[:, None, None]
        update = np.linalg.solve(precision, cross_moments - normal_matrix @ prior_mean)
        fits.append(((prior_mean + update)[..., 0], geometry))
    coefficients = np.zeros((moments.cells.size, 1 + len(fits), len(leakage)), np.float32)
    for number, (fit, geometry) in enumerate(fits, 1):
        coefficients[:, number] = _build_upsampler(geometry, moments.cells) @ fit
    power = _compute_power(moments, _build_kernel(moments.cells, 0.0, False))
    return WeightUpdate(np.diff(coefficients, axis=1), power.astype(np.float32), moments.cells)
