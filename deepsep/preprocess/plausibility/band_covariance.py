"""The covariance between bands in octaves of multipole, from low-resolution copies of the maps."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from deepsep.preprocess.dipole import approximate_cmb_d_ell
from deepsep.preprocess.observed_map import ObservedMap, get_coarsest_footprint, get_valid_masks
from deepsep.sky.beams import Beam
from deepsep.sky.geometry import Geometry, require_plane, require_sphere, rotate_vectors
from deepsep.sky.sphere import Sphere

_TARGET_MODE_COUNT = 4000  # on the footprint, which sets the highest multipole
_MAX_LAST_WINDOW_MODE_COUNT = 400  # at most, in the window of the lowest multipoles
_MIN_BEAM_WINDOW = 0.4  # a band is excluded from the octaves in which its B_l is lower
_SAMPLE_COUNT = 5000
_MIN_PIXEL_COUNT = 20
_MIN_CMB_FRACTION = 0.6  # of the fiducial power, before sampling error
# Samples whose squared Mahalanobis distance per band exceeds this value are scaled down to it.
_OUTLIER_DISTANCE = 30.0


class BandCovariance(NamedTuple):
    """The covariance of beam-deconvolved bands in one octave and one region of the sky.

    Attributes
    ----------
    indices
        The bands that resolve this octave, of shape `(n,)`.
    matrix
        Their covariance in uK_CMB^2, of shape `(n, n)`.
    mode_count
        The effective number of independent modes.
    log_windows
        ln B_l of each band averaged over the octave, of shape `(n,)`.
    min_cmb_variance
        A lower limit on the CMB's variance in uK^2; 0 for maps that are too faint to contain it.
    """

    indices: np.ndarray
    matrix: np.ndarray
    mode_count: float
    log_windows: np.ndarray
    min_cmb_variance: float

    def select_rows(self, rows: np.ndarray) -> BandCovariance:
        """Return the covariance of the bands at `rows` of `matrix`, in that order."""
        return self._replace(
            indices=self.indices[rows],
            matrix=self.matrix[np.ix_(rows, rows)],
            log_windows=self.log_windows[rows],
        )


def _average_pixels(values: np.ndarray, geometry: Geometry, coarse: Geometry) -> np.ndarray:
    if isinstance(geometry, Sphere):
        return geometry.resample_mask(values, require_sphere(coarse)).astype(float)
    cells = geometry.compute_parent_indices(coarse)
    return np.bincount(cells, values, coarse.size) / np.bincount(cells, None, coarse.size).clip(1)


def _downsample(bands: Sequence[ObservedMap], coarse: Geometry) -> tuple[np.ndarray, np.ndarray]:
    """Average the valid pixels on `coarse`. Returns the maps (band, pixel) and the valid pixels."""
    coverage = {
        geometry: _average_pixels(valid, geometry, coarse)
        for geometry, valid in get_valid_masks(bands).items()
    }
    maps = []
    for values, valid, geometry in bands:
        centered = np.where(valid, values - values[valid.argmax()], 0)
        maps.append(_average_pixels(centered, geometry, coarse) / coverage[geometry].clip(1e-9))
    return np.array(maps), np.min(list(coverage.values()), axis=0) > 0.5


def _select_lmax(geometry: Geometry, sky_fraction: float, beams: Sequence[Beam]) -> int:
    lmax = int(math.sqrt(_TARGET_MODE_COUNT / sky_fraction))
    if isinstance(geometry, Sphere):
        # The second limit keeps the transforms far cheaper than those of the input maps.
        lmax = min(lmax, 3 * geometry.nside // 2, max(128, geometry.nside // 4))
    else:
        lmax = min(lmax, int(5400 / max(require_plane(geometry).step_arcmin)))
    median_beam = sorted(beams, key=lambda beam: beam.fwhm_arcmin)[len(beams) // 2]
    return int(np.flatnonzero(median_beam.compute_window(lmax) >= _MIN_BEAM_WINDOW)[-1])


def _build_windows(
    lmax: int, common_lmax: int, sky_fraction: float
) -> list[tuple[int, np.ndarray]]:
    """Build the harmonic windows, each with its highest multipole.

    Octaves descend from `lmax`. The last window takes all the lower multipoles, is resolved by
    every band (`common_lmax`) and weights by l, which whitens a scale-invariant field.
    """
    ell, windows, window_lmax = np.arange(lmax + 1), [], lmax
    while window_lmax > common_lmax or sky_fraction * window_lmax**2 > _MAX_LAST_WINDOW_MODE_COUNT:
        phase = np.log2(window_lmax / ell.clip(1)) / 1.5
        windows.append((window_lmax, np.sin(np.pi * phase.clip(0, 1))))
        window_lmax = (
            window_lmax // 2 if window_lmax <= common_lmax else max(window_lmax // 2, common_lmax)
        )
    return [*windows, (window_lmax, ell * (1 - (ell / max(window_lmax, 1)) ** 8).clip(0))]


def _estimate_covariance(samples: np.ndarray) -> np.ndarray:
    """Estimate the covariance of `samples` (band, pixel) with Huber weights.

    The weights do not depend on the bands' order or gains, so one estimate serves all labelings.
    """
    samples = samples / (scales := samples.std(axis=1, keepdims=True).clip(1e-30))
    weights = np.ones(samples.shape[1])
    for _ in range(4):
        covariance = (samples * weights) @ samples.T / len(weights)
        precision = np.linalg.inv(covariance + 1e-9 * np.eye(len(samples)))
        distances = np.sum(samples * (precision @ samples), axis=0) / len(samples)
        weights = _OUTLIER_DISTANCE / distances.clip(_OUTLIER_DISTANCE)
    return covariance * scales * scales.T


def _split_by_latitude(valid: np.ndarray, geometry: Geometry, frame: str) -> list[np.ndarray]:
    """Split at |b| = 30 deg, above which the CMB dominates, if both parts exceed 20 %."""
    is_high_latitude = np.abs(rotate_vectors(geometry.compute_unit_vectors(), frame, "G")[2]) > 0.5
    if 0.2 * valid.sum() < is_high_latitude[valid].sum() < 0.8 * valid.sum():
        return [valid & is_high_latitude, valid & ~is_high_latitude]
    return [valid]


def _analyze_region(
    maps: np.ndarray, valid: np.ndarray, geometry: Geometry, lmax: int
) -> np.ndarray:
    """Compute the modes (band, ...) of the valid pixels, with monopole and dipole removed."""
    basis = np.vstack([np.ones(geometry.size), geometry.compute_unit_vectors()])[:, valid].T
    residuals = np.zeros_like(maps)
    residuals[:, valid] = maps[:, valid] - (basis @ np.linalg.lstsq(basis, maps[:, valid].T)[0]).T
    filled = np.array([geometry.inpaint_map(values, valid) for values in residuals])
    return geometry.analyze_maps(filled, lmax, exact=False)


class BandModes:
    """The low multipoles of band maps, from which their covariance is measured for any beams.

    Each band's monopole and dipole are fitted and removed, so zero levels and the solar dipole
    have no effect.

    Parameters
    ----------
    maps
        The maps in uK_CMB, with their valid pixels and geometries.
    beams
        Their beams, which limit the multipoles.
    frame
        The frame of the geometries' vectors.
    """

    def __init__(self, maps: Sequence[ObservedMap], beams: Sequence[Beam], frame: str) -> None:
        coarsest, valid = get_coarsest_footprint(maps)
        self.sky_fraction = np.count_nonzero(valid) * coarsest.pixel_sr / (4 * math.pi)
        self.lmax = max(2, _select_lmax(coarsest, self.sky_fraction, beams))
        self.geometry = coarse = coarsest.coarsen_to_lmax(2 * self.lmax)
        values, valid = _downsample(maps, coarse)
        # Each region is transformed on its own, or the Galactic plane would ring into the rest.
        self.regions = [
            (
                _analyze_region(values, region, coarse, self.lmax),
                np.random.default_rng(0).permutation(np.flatnonzero(region))[:_SAMPLE_COUNT],
                region.sum() / valid.sum(),
            )
            for region in _split_by_latitude(valid, coarse, frame)
            if region.sum() >= _MIN_PIXEL_COUNT
        ]

    def measure_covariances(self, beams: Sequence[Beam]) -> list[BandCovariance]:
        """Measure the covariance in each octave and region with three or more modes per band."""
        ell = np.arange(self.lmax + 1)
        beam_windows = np.array([beam.compute_window(self.lmax) for beam in beams])
        band_limits = np.sum(beam_windows >= _MIN_BEAM_WINDOW, axis=1) - 1
        beam_windows = beam_windows.clip(_MIN_BEAM_WINDOW)
        covariances = []
        for window_lmax, window in _build_windows(
            self.lmax, int(band_limits.min()), self.sky_fraction
        ):
            indices = np.flatnonzero(band_limits >= window_lmax)
            power = (window / ell.clip(1)) ** 2  # of a scale-invariant field
            weights = (2 * ell + 1) * power
            mode_count = self.sky_fraction * weights.sum() ** 2 / max(weights @ power, 1e-300)
            filters = window / beam_windows[indices]
            cmb_variance = weights[2:] @ approximate_cmb_d_ell(ell[2:]) / 2
            for modes, pixels, area_fraction in self.regions:
                region_mode_count = min(mode_count * area_fraction, len(pixels))
                if len(indices) < 2 or region_mode_count < 3 * len(indices):
                    continue
                filtered = list(
                    map(self.geometry.filter_modes, modes[indices], filters, strict=True)
                )
                matrix = _estimate_covariance(
                    self.geometry.synthesize_maps(np.array(filtered))[:, pixels]
                )
                min_cmb_variance = cmb_variance * max(
                    0, _MIN_CMB_FRACTION - 2 * math.sqrt(2 / region_mode_count)
                )
                # Drop the limit for maps without a CMB. One faint band may have a wrong unit.
                min_cmb_variance *= (
                    np.sort(matrix.diagonal())[int(len(indices) > 2)] > min_cmb_variance
                )
                log_windows = np.average(np.log(beam_windows[indices]), axis=1, weights=weights)
                covariances.append(
                    BandCovariance(
                        indices, matrix, region_mode_count, log_windows, min_cmb_variance
                    )
                )
        return covariances
