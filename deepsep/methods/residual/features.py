"""The linear estimate and the network inputs of the residual method, on any geometry.

The target is ``fixed_estimate - adaptive_correction + prior.gain * output``. The network takes one
pixel at a time; spatial context reaches it through the needlet coefficients of the signal-free maps
and through the adaptive corrections. Training and prediction share this code.

Stored weights assume the channel order and the constants here, which no model file records.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import scipy.sparse

from deepsep.ilc import cells, needlets
from deepsep.methods.base import Scaling
from deepsep.methods.ood import MAX_SAMPLE_COUNT, MIN_TILE_PIXEL_COUNT, compute_channel_statistics
from deepsep.methods.residual.adaptation import (
    NeedletMoments,
    RegressionWindow,
    WeightUpdate,
    adapt_weights,
)
from deepsep.methods.residual.prior import IlcPrior, analyze_bands
from deepsep.sky.beams import ARCMIN
from deepsep.sky.geometry import Geometry, compute_abs_sin_latitude
from deepsep.sky.instrument import AnyGrid, Instrument
from deepsep.sky.maps import LabeledSky, SkyMaps, TargetComponent
from deepsep.sky.responses import compute_band_response

MAX_VALIDATION_PIXEL_COUNT = 300_000

# In units of the FWHM: maps with pixels below the first size are processed at the second.
_MIN_PIXEL_SIZE_FWHM, _WORKING_PIXEL_SIZE_FWHM = 0.25, 0.35

_STATISTICS_TILE_SIZE_FWHM = 80

# Tuned on validation skies. The CMB far exceeds its residual, so its fits need many more modes to
# suppress chance correlations.
_WINDOWS = {
    "cmb": (
        RegressionWindow(
            mode_count=20000,
            is_annular=True,
            prior_std=0.2,
            half_weight_power=3,
            finer_needlet_weight=0.7,
        ),
        RegressionWindow(
            mode_count=800,
            is_annular=True,
            prior_std=0.1,
            half_weight_power=30,
            finer_needlet_weight=0.7,
        ),
        RegressionWindow(
            mode_count=200,
            is_annular=False,
            prior_std=0.03,
            half_weight_power=1e5,
            finer_needlet_weight=1,
        ),
        RegressionWindow(
            mode_count=12,
            is_annular=False,
            prior_std=0.015,
            half_weight_power=1e12,
            finer_needlet_weight=1,
        ),
    ),
    "y": (
        RegressionWindow(
            mode_count=20000,
            is_annular=True,
            prior_std=0.8,
            half_weight_power=3,
            finer_needlet_weight=0.3,
        ),
        RegressionWindow(
            mode_count=600,
            is_annular=True,
            prior_std=0.3,
            half_weight_power=30,
            finer_needlet_weight=0.2,
        ),
        RegressionWindow(
            mode_count=100,
            is_annular=False,
            prior_std=0.035,
            half_weight_power=1e5,
            finer_needlet_weight=0.6,
        ),
        RegressionWindow(
            mode_count=15,
            is_annular=False,
            prior_std=0.035,
            half_weight_power=1e12,
            finer_needlet_weight=0.6,
        ),
    ),
}


class ResidualScaling(Scaling):
    """Fixed ILC weights, and the windows in which they are refitted to each sky if `adaptive`."""

    design: Literal["signal-preserving"] = "signal-preserving"
    prior: IlcPrior
    windows: tuple[RegressionWindow, ...]
    adaptive: bool = True

    @classmethod
    def from_skies(
        cls,
        training_skies: Iterable[LabeledSky],
        instrument: Instrument,
        target: TargetComponent,
        *,
        adaptive: bool,
    ) -> Self:
        """Fit the prior to training skies that are smoothed to the output beam."""
        response = compute_band_response(target, instrument)
        prior = IlcPrior.from_skies(training_skies, instrument, response)
        return cls(prior=prior, windows=_WINDOWS[target], adaptive=adaptive)

    @property
    def channel_count(self) -> int:
        channels_per_needlet = len(self.windows) * self.adaptive + 1
        map_channel_count = sum(_build_broadband_matrix(self.prior).shape)
        return map_channel_count + len(self.prior.needlets) * channels_per_needlet

    def encode_sky(self, sky: SkyMaps) -> ResidualFeatures:
        """Compute the fixed estimate, the signal-free maps and the adaptive weight updates.

        Every band of `sky` that can be converted to the output beam must already have it.
        """
        prior, geometry, band_modes = self.prior, sky.geometry, analyze_bands(sky)
        fixed_estimate = prior.apply_weights(sky, band_modes)
        working = select_working_geometry(sky.grid)
        filters = prior.build_filters(sky, min(needlets.compute_sky_lmax(sky), working.lmax))
        signal_free_maps = np.empty((len(_build_broadband_matrix(prior)), working.size), np.float32)
        needlet_moments, modes_per_sr = [], 0.0
        for (needlet, band_indices, windows), basis, output_maps in zip(
            filters, prior.bases, _split_by_needlet(prior, signal_free_maps), strict=True
        ):
            filtered_modes = [
                geometry.filter_modes(band_modes[band_index], window)
                for band_index, window in zip(band_indices, windows, strict=True)
            ]
            whitened_modes = np.tensordot(basis.matrix, filtered_modes, 1)
            coarse = working.coarsen_to_lmax(needlet.lmax)
            maps = coarse.synthesize_maps(whitened_modes, np.float32)
            output_maps[:] = (
                maps[1:]
                if coarse.shape == working.shape
                else working.synthesize_maps(whitened_modes[1:], np.float32)
            )
            modes_per_sr = max(modes_per_sr, needlet.modes_per_sr)
            finest_cells = self.windows[-1].select_cells(coarse, modes_per_sr)
            valid = needlets.downgrade_valid_mask(sky, coarse)
            moments = cells.compute_cell_moments(maps, valid, coarse, finest_cells)
            modes_per_pixel = coarse.pixel_sr * needlet.modes_per_sr
            needlet_moments.append(NeedletMoments(moments, modes_per_sr, modes_per_pixel))
        active_windows = self.windows if self.adaptive else ()
        weight_updates = [
            adapt_weights(prior, needlet_moments, needlet_index, active_windows)
            for needlet_index in range(len(filters))
        ]
        valid = needlets.downgrade_valid_mask(sky, working)
        return ResidualFeatures(
            prior, fixed_estimate, working, valid, signal_free_maps, weight_updates
        )


@dataclass(frozen=True)
class ResidualFeatures:
    """The maps from which the network inputs of one sky are gathered.

    Attributes
    ----------
    fixed_estimate
        The target from the prior's weights, on the sky's own pixels.
    working_geometry
        The pixels of `valid` and `signal_free_maps`; see `select_working_geometry`.
    signal_free_maps
        The whitened maps of all needlets, of shape `(map_count, pixel_count)`.
    weight_updates
        The adaptive change of the weights, for each needlet.
    """

    prior: IlcPrior
    fixed_estimate: np.ndarray
    working_geometry: Geometry
    valid: np.ndarray
    signal_free_maps: np.ndarray
    weight_updates: list[WeightUpdate]

    def gather_inputs(self, pixel_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Gather the network inputs at pixels of the working geometry.

        Returns
        -------
        inputs
            Shape `(len(pixel_indices), channel_count)`: the signal-free maps; their broadband
            combinations; and for each needlet the correction of each window and the local rms.
        adaptive_correction
            The amount to subtract from `fixed_estimate`, in the target's unit.
        """

        @functools.cache
        def build_interpolation(cell_geometry: Geometry) -> scipy.sparse.csr_array:
            return cells.build_interpolation_matrix(
                cell_geometry, self.working_geometry, pixel_indices, "f"
            )

        values = self.signal_free_maps.take(pixel_indices, 1)
        adaptive_correction = np.zeros(len(pixel_indices))
        columns = [values.T, values.T @ _build_broadband_matrix(self.prior)]
        for (increments, local_power, cell_geometry), basis, needlet_values in zip(
            self.weight_updates,
            self.prior.bases,
            _split_by_needlet(self.prior, values),
            strict=True,
        ):
            interpolation = build_interpolation(cell_geometry)
            weights = interpolation @ increments.reshape(cell_geometry.size, -1)
            weights = weights.reshape(len(pixel_indices), *increments.shape[1:])
            corrections = np.einsum("pwk,pk->pw", weights, np.ascontiguousarray(needlet_values.T))
            adaptive_correction += basis.residual_rms * corrections.sum(axis=1)
            power = (interpolation @ local_power).clip(0)  # rounding can make a weight negative
            columns += [corrections, np.sqrt(power)[:, None]]
        return np.concatenate(columns, axis=1), adaptive_correction

    @property
    def middle_needlet_maps(self) -> np.ndarray:
        """The signal-free maps without the first needlet (few modes) and the last (mostly noise).

        With fewer than three needlets, all maps.
        """
        maps = self.signal_free_maps
        first, *_, last = _split_by_needlet(self.prior, maps) * 2
        middle = maps[len(first) : len(maps) - len(last)]
        return middle if len(middle) else maps


def select_working_geometry(grid: AnyGrid) -> Geometry:
    """Return the geometry of `grid`, with larger pixels if it oversamples the beam."""
    geometry: Geometry = grid.geometry
    fwhm_rad = grid.fwhm_arcmin * ARCMIN
    if math.sqrt(geometry.pixel_sr) >= _MIN_PIXEL_SIZE_FWHM * fwhm_rad:
        return geometry
    coarse = geometry.with_pixel_size(_WORKING_PIXEL_SIZE_FWHM * fwhm_rad)
    # The minimum is taken per axis, since pixels may be rectangular.
    return geometry.with_shape(tuple(map(min, geometry.shape, coarse.shape, strict=True)))


def compute_needlet_statistics(
    features: ResidualFeatures, sky: SkyMaps, target: TargetComponent
) -> np.ndarray:
    """Compute the input statistics of `middle_needlet_maps`: shape `(region_count, map_count)`.

    The CMB has one region, at high Galactic latitude. For y the regions are tiles of 80 FWHM.
    """
    maps, geometry, valid = features.middle_needlet_maps, features.working_geometry, features.valid
    if target == "cmb":
        pixel_indices = np.flatnonzero(valid)
        sin_latitude = compute_abs_sin_latitude(geometry, sky.frame)[pixel_indices]
        # The cut is at most 30 degrees, as on the full sky, however much of the plane is masked.
        regions = [pixel_indices[sin_latitude >= min(0.5, np.median(sin_latitude))]]
    else:
        tiles = geometry.with_pixel_size(_STATISTICS_TILE_SIZE_FWHM * sky.grid.fwhm_arcmin * ARCMIN)
        min_pixel_count = max(MIN_TILE_PIXEL_COUNT, geometry.size / tiles.size / 10)
        regions = [row[valid[row] & (row >= 0)] for row in cells.get_cell_pixels(geometry, tiles)]
        regions = [region for region in regions if len(region) >= min_pixel_count]
    statistics = [
        compute_channel_statistics(maps.take(region[:: 1 + len(region) // MAX_SAMPLE_COUNT], 1).T)
        for region in regions
    ]
    return np.concatenate([np.zeros((0, len(maps))), *statistics])


def _split_by_needlet(prior: IlcPrior, signal_free_maps: np.ndarray) -> list[np.ndarray]:
    map_counts = [len(needlet.bands) - 1 for needlet in prior.needlets[:-1]]
    return np.split(signal_free_maps, np.cumsum(map_counts))


@functools.lru_cache(8)
def _build_broadband_matrix(prior: IlcPrior) -> np.ndarray:
    """Build the matrix that sums the signal-free maps over needlets, which restores their SEDs.

    Its unit-norm columns give each band minus the pixel-space estimate; that estimate minus the
    needlet estimate; and the principal components of the first needlet, applied to all scales.
    """
    response, pixel_weights, blocks = (
        np.array(prior.response),
        np.array(prior.broadband_weights),
        [],
    )
    first_bands = list(prior.needlets[0].bands)
    for needlet, basis in zip(prior.needlets, prior.bases, strict=True):
        bands, mixing = list(needlet.bands), np.linalg.inv(basis.matrix)[:, 1:]
        estimate_difference = pixel_weights[bands] @ mixing
        band_residuals = np.zeros((len(response), len(estimate_difference)))
        band_residuals[bands] = mixing - np.outer(response[bands], estimate_difference)
        components = (
            prior.bases[0].matrix[1:] @ band_residuals[first_bands] * (bands == first_bands)
        )
        blocks.append(np.vstack([band_residuals, estimate_difference, components]))
    matrix = np.hstack(blocks)
    return (matrix.T / np.linalg.norm(matrix, axis=1).clip(1e-30)).astype(np.float32)
