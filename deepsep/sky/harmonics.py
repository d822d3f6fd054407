"""Spherical harmonic transforms of RING maps, with coefficients in healpy's order."""

import functools
from typing import Any

import ducc0
import healpy as hp
import numpy as np
import scipy.special


def compute_band_limit(nside: int) -> int:
    """Compute the highest multipole that is kept at `nside`: ``3 nside - 1``."""
    return 3 * nside - 1


@functools.cache
def _get_transform_arguments(nside: int, lmax: int) -> dict[str, Any]:
    rings = ducc0.healpix.Healpix_Base(nside, "RING").sht_info()
    return {**rings, "lmax": lmax, "spin": 0, "nthreads": 0 if nside > 64 else 1}


def synthesize_map(alm: np.ndarray, nside: int) -> np.ndarray:
    """Evaluate `alm` at the pixel centers, as ``healpy.alm2map`` does without a pixel window."""
    arguments = _get_transform_arguments(nside, hp.Alm.getlmax(len(alm)))
    return ducc0.sht.synthesis(alm=alm[None], **arguments)[0]


def evaluate_alm(alm: np.ndarray, theta_phi: np.ndarray) -> np.ndarray:
    """Evaluate `alm` at (colatitude, longitude) pairs in radians, of shape ``(point_count, 2)``."""
    arguments = {"lmax": hp.Alm.getlmax(len(alm)), "spin": 0, "epsilon": 1e-7, "nthreads": 0}
    return ducc0.sht.synthesis_general(alm=alm[None], loc=theta_phi, **arguments)[0]


def analyze_map(values: np.ndarray, lmax: int, *, iteration_count: int = 0) -> np.ndarray:
    """Compute ``a_lm = (4 pi / npix) sum_p values[p] conj(Y_lm(p))``, as ``healpy.map2alm`` does.

    Each of the `iteration_count` Jacobi iterations adds the transform of the residual map. With
    none, the result is exact for a point source at the center of each pixel.
    """
    nside = hp.npix2nside(len(values))
    arguments = _get_transform_arguments(nside, lmax)

    def apply_quadrature(residual: np.ndarray) -> np.ndarray:
        alm = ducc0.sht.adjoint_synthesis(map=np.asarray(residual, float)[None], **arguments)[0]
        return alm * (4 * np.pi / len(values))

    alm = apply_quadrature(values)
    for _ in range(iteration_count):
        alm += apply_quadrature(values - synthesize_map(alm, nside))
    return alm


@functools.lru_cache(4)
def _compute_alm_multipoles(lmax: int) -> np.ndarray:
    return np.concatenate([np.arange(m, lmax + 1, dtype=np.int32) for m in range(lmax + 1)])


def filter_alm(alm: np.ndarray, window: np.ndarray) -> np.ndarray:
    """Multiply `alm` by `window`, of shape ``(..., lmax + 1)`` for the same lmax."""
    return alm * window[..., _compute_alm_multipoles(window.shape[-1] - 1)]


def draw_gaussian_alm(spectrum: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw the coefficients of a real Gaussian field whose C_l, from l = 0, is `spectrum`."""
    ell_count = len(spectrum)
    alm = rng.standard_normal(ell_count * (ell_count + 1)).view(complex)
    alm[:ell_count] = np.sqrt(2) * alm[:ell_count].real  # m = 0
    return filter_alm(alm, np.sqrt(spectrum / 2))


@functools.cache
def compute_pixel_window(nside: int, lmax: int) -> np.ndarray:
    """Compute the HEALPix pixel window W_l for l = 0 to `lmax`, without downloading a table.

    ``W_l**2`` is the mean of ``P_l(cos(angle))`` over pairs of points in one pixel, averaged over
    a sample of pixels. The result is cached and must not be modified.
    """
    npix = hp.nside2npix(nside)
    # A Fibonacci lattice samples the pixels evenly in both latitude and longitude.
    index = np.arange(min(npix, 987))
    sampled_pixels = hp.ang2pix(
        nside, np.arccos(1 - (2 * index + 1) / len(index)), 2.39996323 * index, nest=True
    )
    ell = np.arange(lmax + 1)[:, None]

    def compute_mean_legendre(oversampling: int) -> np.ndarray:
        children = sampled_pixels[:, None] * oversampling**2 + np.arange(oversampling**2)
        points = np.stack(hp.pix2vec(nside * oversampling, children, nest=True), axis=-1)
        squared_chords = (2 - 2 * points @ points.transpose(0, 2, 1)).ravel().clip(0)
        counts, edges = np.histogram(squared_chords, 300)
        bin_means = np.histogram(squared_chords, edges, weights=squared_chords)[0] / counts.clip(1)
        angle = 2 * np.arcsin(np.sqrt(bin_means) / 2)
        # Hilb's approximation of P_l(cos(angle)).
        legendre = scipy.special.j0((ell + 0.5) * angle) / np.sqrt(np.sinc(angle / np.pi))
        return legendre @ counts / counts.sum()

    # Richardson extrapolation: the discretization error falls as oversampling**-2.
    squared_window = (4 * compute_mean_legendre(8) - compute_mean_legendre(4)) / 3
    return np.sqrt(squared_window.clip(1e-4) / squared_window[0])


def compute_transfer_function(source_window: np.ndarray, target_window: np.ndarray) -> np.ndarray:
    """Compute the filter ``target_window / source_window``; 0 where the divisor is at most 1e-6.

    The windows have shape ``(..., lmax + 1)`` and are broadcast against each other.
    """
    return np.divide(
        target_window,
        source_window,
        out=np.zeros(np.broadcast(source_window, target_window).shape),
        where=source_window > 1e-6,
    )
