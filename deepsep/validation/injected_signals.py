"""Signals for injection tests: Gaussian fields, clusters and point sources.

Every map has the shape ``(pixel_count,)`` and is convolved with the grid's beam, unless stated.
"""

from dataclasses import replace

import numpy as np

from deepsep.simulate.cmb import compute_lensed_cl
from deepsep.simulate.variants import SHIFTED_COSMOLOGY
from deepsep.sky.beams import ARCMIN, Beam
from deepsep.sky.geometry import Geometry, compute_map_window
from deepsep.sky.instrument import AnyGrid
from deepsep.sky.maps import SkyMaps
from deepsep.sky.pressure import PressureProfile
from deepsep.sky.signal_free import BandResponse, apply_band_response

# A much steeper core and a shallower outer slope than any simulated halo has.
ALTERNATIVE_PROFILE = PressureProfile(3.0, 1.1, 1.0, 3.5)

_MIN_SEPARATION_FWHMS = 9.0
_LENSED_LMAX = 3000


def _draw_gaussian_field(grid: AnyGrid, cl: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    geometry: Geometry = grid.geometry
    smoothed_cl = cl * grid.beam.compute_window(len(cl) - 1) ** 2
    return geometry.synthesize_maps(geometry.draw_gaussian_modes(smoothed_cl, rng))


def draw_gaussian_signal(grid: AnyGrid, rng: np.random.Generator) -> np.ndarray:
    """Draw a CMB-like Gaussian field in uK, with ``D_l = 1000 uK^2`` for ``l >= 2``."""
    ell = np.arange(grid.geometry.lmax + 1)
    return _draw_gaussian_field(grid, (ell >= 2) * 2000 * np.pi / (ell * (ell + 1)).clip(1), rng)


def draw_alternative_cmb(grid: AnyGrid, rng: np.random.Generator) -> np.ndarray:
    """Draw the CMB in uK for `SHIFTED_COSMOLOGY`, which is far from the training cosmologies."""
    lmax = min(grid.geometry.lmax, _LENSED_LMAX)
    return _draw_gaussian_field(grid, compute_lensed_cl(lmax, **SHIFTED_COSMOLOGY), rng)


def draw_gaussian_clusters(grid: AnyGrid, rng: np.random.Generator) -> np.ndarray:
    """Draw a y map of 6 Gaussian clusters with a peak of 1.5e-5 and 1.5 times the grid's FWHM."""
    geometry: Geometry = grid.geometry
    profile = Beam(fwhm_arcmin=1.5 * grid.fwhm_arcmin)
    # The solid angle of a Gaussian is 1.133 FWHM^2.
    fluxes = np.full(6, 1.5e-5 * 1.133 * (profile.fwhm_arcmin * ARCMIN) ** 2)
    pixels = rng.integers(geometry.size, size=len(fluxes))
    point_map = geometry.build_point_source_matrix(pixels, rng) @ fluxes
    modes = geometry.analyze_maps(point_map, geometry.lmax)
    window = profile.compute_window(geometry.lmax)
    return geometry.synthesize_maps(geometry.filter_modes(modes, window))


def render_sources(
    grid: AnyGrid,
    pixels: np.ndarray,
    fluxes: np.ndarray,
    profile_transform: np.ndarray | float = 1.0,
) -> np.ndarray:
    """Render sources at the centers of `pixels`.

    Parameters
    ----------
    pixels, fluxes
        Each source's pixel index, and its flux in map units times steradians.
    profile_transform
        The harmonic transform of the source profile, of shape ``(lmax + 1,)``. Default: a point.
    """
    geometry: Geometry = grid.geometry
    point_map = np.bincount(pixels, fluxes / geometry.pixel_sr, geometry.size)
    window = profile_transform * compute_map_window(grid.beam, geometry, geometry.lmax)
    modes = geometry.analyze_maps(point_map, geometry.lmax, exact=False)
    return geometry.synthesize_maps(geometry.filter_modes(modes, window))


def draw_source_pixels(
    sky: SkyMaps, weights: np.ndarray, max_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw up to `max_count` pixel indices, spaced so that each source can be measured alone.

    A pixel is eligible if it has at least 95 % of the maximum of `weights`.
    """
    is_eligible, pixels = weights >= 0.95 * weights.max(), list[int]()
    while len(pixels) < max_count and is_eligible.any():
        pixels.append(int(rng.choice(np.flatnonzero(is_eligible))))
        is_eligible[query_valid_disc(sky, pixels[-1], _MIN_SEPARATION_FWHMS)] = False
    return np.array(pixels)


def query_valid_disc(sky: SkyMaps, pixel: int, radius_fwhms: float) -> np.ndarray:
    """Find the valid pixels within `radius_fwhms` of `pixel`, for a FWHM of at least one pixel."""
    geometry = sky.geometry
    fwhm_rad = max(sky.grid.fwhm_arcmin * ARCMIN, geometry.pixel_sr**0.5)
    center = geometry.compute_unit_vectors(np.array([pixel]))[:, 0]
    disc = geometry.query_disc(center, radius_fwhms * fwhm_rad)
    return disc[sky.valid[disc]]


def inject_signal(
    sky: SkyMaps, injected_map: np.ndarray, band_gains: BandResponse = 1.0
) -> SkyMaps:
    """Return `sky` with ``band_gains * injected_map`` added to each band, at that band's beam."""
    return replace(sky, uk_cmb=sky.uk_cmb + apply_band_response(sky, injected_map, band_gains))
