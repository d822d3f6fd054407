"""Harmonic transforms and mode-coupling operators, with one interface for sphere and plane.

Throughout the package, the *power* of two weighted maps is the sum over the modes of each
multipole, not their mean. On the sphere::

    P_l = sum_m a_lm conj(b_lm) = (2l + 1) pseudo-C_l

so ``sum_l P_l`` is the integral of the product of the maps. For fields with the spectrum C_l, its
expectation is::

    <P_l> = sum_l' K_ll' C_l',    K_ll' = (2l + 1) M_ll'

where M is the mode-coupling matrix in NaMaster's convention. Unlike M, the *coupling operator* K
is symmetric, and it has the same form on the plane, where the mode count of each l is irregular.
"""

from collections.abc import Callable

import healpy as hp
import numpy as np
import scipy

from deepsep.options.spectrum import CouplingEngine
from deepsep.sky import harmonics
from deepsep.sky.beams import ARCMIN
from deepsep.sky.geometry import Geometry, compute_direction_cosines, require_sphere
from deepsep.sky.plane import Plane
from deepsep.sky.sphere import Sphere
from deepsep.spectra.coupling import compute_coupling_matrix

# Applies K along the last axis of an array of shape (..., lmax + 1).
type CouplingOperator = Callable[[np.ndarray], np.ndarray]
type Basis = SphericalBasis | FourierBasis

# The monopole and dipole subtraction affects only large scales, which a coarse grid resolves.
_DEPROJECTION_LMAX = 63
_DEPROJECTION_NSIDE = 64
_MAX_FIT_PIXEL_COUNT = 400_000


class SphericalBasis:
    """Spherical harmonics up to `lmax` on a HEALPix grid. The modes are healpy's a_lm."""

    def __init__(self, sphere: Sphere, lmax: int) -> None:
        self.sphere, self.lmax = sphere, lmax

    def fit_offset(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Fit a monopole and a dipole by weighted least squares, and return their map."""
        pixels = np.flatnonzero(weights)
        pixels = pixels[:: 1 + 2 * (len(pixels) // _MAX_FIT_PIXEL_COUNT)]
        templates = np.vstack([np.ones(len(pixels)), self.sphere.compute_unit_vectors(pixels)])
        weighted = templates * weights[pixels]
        coefficients = np.linalg.lstsq(weighted @ templates.T, weighted @ values[pixels])[0]
        return coefficients[0] + compute_direction_cosines(self.sphere, coefficients[1:])

    def _compute_deprojection_term(self, weights: np.ndarray) -> np.ndarray:
        """Compute the decrease of K at low l that the subtraction of `fit_offset` causes."""
        lmax, grid = min(_DEPROJECTION_LMAX, self.lmax), Sphere(_DEPROJECTION_NSIDE)
        measure = grid.synthesize_maps(harmonics.analyze_map(weights, 2 * lmax)) * grid.pixel_sr
        templates = np.vstack([np.ones(grid.size), grid.compute_unit_vectors()])
        eigenvalues, eigenvectors = np.linalg.eigh(templates * measure @ templates.T)
        orthonormal = (eigenvectors / np.sqrt(np.abs(eigenvalues))).T @ templates
        alms = [harmonics.analyze_map(row * measure / grid.pixel_sr, lmax) for row in orthonormal]
        powers = np.array([self.compute_cross_power(a, b) for a in alms for b in alms])
        term = -powers.T @ powers
        for alm in alms:
            multipole_maps = grid.synthesize_maps(harmonics.filter_alm(alm, np.eye(lmax + 1)))
            term += 2 * multipole_maps * measure @ multipole_maps.T
        return term

    def analyze_map(self, values: np.ndarray) -> np.ndarray:
        """Compute the a_lm of a map, without iterations (NaMaster's ``n_iter=0``)."""
        return harmonics.analyze_map(values, self.lmax)

    def synthesize_map(
        self, modes: np.ndarray, window: np.ndarray, pixels: np.ndarray | None = None
    ) -> np.ndarray:
        """Synthesize `modes` times `window` (0 past its last l), at `pixels` or at all pixels."""
        filtered = self.sphere.filter_modes(modes, window)
        if pixels is None:
            return self.sphere.synthesize_maps(filtered)
        return self.sphere.evaluate_modes(filtered, self.sphere.compute_unit_vectors(pixels))

    def draw_map(self, cl: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw a Gaussian map with the spectrum `cl`."""
        return self.sphere.synthesize_maps(self.sphere.draw_gaussian_modes(cl, rng))

    def compute_cross_power(self, modes_a: np.ndarray, modes_b: np.ndarray) -> np.ndarray:
        """Compute ``P_l = sum_m a_lm conj(b_lm)``, of shape ``(lmax + 1,)``."""
        return hp.alm2cl(modes_a, modes_b) * (2 * np.arange(hp.Alm.getlmax(len(modes_a)) + 1) + 1)

    def build_coupling_operator(
        self, weights: np.ndarray, engine: CouplingEngine, *, exact: bool
    ) -> CouplingOperator:
        """Build K for `weights` as a dense matrix.

        If `exact`, K includes the subtraction of `fit_offset` and the multipoles of `weights` up
        to ``2 * lmax``. Otherwise it includes only those up to `lmax`.
        """
        weights_lmax = 2 * self.lmax if exact else self.lmax
        matrix = compute_coupling_matrix(weights, self.lmax, weights_lmax, engine)
        matrix *= 2 * np.arange(self.lmax + 1)[:, None] + 1
        if exact:
            term = self._compute_deprojection_term(weights)
            matrix[: len(term), : len(term)] -= term
        return lambda spectra: spectra @ matrix


class FourierBasis:
    """The Fourier modes of a flat-sky image, each assigned to the nearest integer l.

    The image is zero-padded to 1.5 times its size, so that the periodic boundary of the FFT does
    not correlate its opposite edges.
    """

    def __init__(self, plane: Plane, lmax: int) -> None:
        self.plane, self.lmax = plane, lmax
        self.shape = tuple(scipy.fft.next_fast_len(3 * n // 2, real=True) for n in plane.shape)
        (row_count, column_count), (row_step, column_step) = self.shape, plane.step_arcmin
        cycles_per_arcmin = np.hypot(
            np.fft.fftfreq(row_count, row_step)[:, None], np.fft.rfftfreq(column_count, column_step)
        )
        self._ell = np.rint(2 * np.pi / ARCMIN * cycles_per_arcmin).astype(int).clip(max=lmax + 1)
        # A real FFT stores one mode of each conjugate pair.
        is_self_conjugate = 2 * np.arange(column_count // 2 + 1) % column_count == 0
        self._multiplicity = np.where(is_self_conjugate, 1, 2)

    def fit_offset(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Compute the weighted mean of a map."""
        return np.average(values[weights > 0], weights=weights[weights > 0])

    def _sum_by_multipole(self, terms: np.ndarray) -> np.ndarray:
        terms = (terms * self._multiplicity).ravel()
        return np.bincount(self._ell.ravel(), terms, self.lmax + 2)[:-1]

    def analyze_map(self, values: np.ndarray) -> np.ndarray:
        """Compute the orthonormal real FFT of the padded image."""
        image = self.plane.to_image(np.asarray(values, float))
        return scipy.fft.rfft2(image, self.shape, norm="ortho", workers=-1)

    def synthesize_map(
        self, modes: np.ndarray, window: np.ndarray, pixels: np.ndarray | None = None
    ) -> np.ndarray:
        """Synthesize `modes` times `window` (0 past its last l), at `pixels` or at all pixels."""
        filtered = modes * np.append(window, 0).take(self._ell, mode="clip")
        padded = scipy.fft.irfft2(filtered, self.shape, norm="ortho", workers=-1)
        values = padded[: self.plane.shape[0], : self.plane.shape[1]].ravel()
        return values if pixels is None else values[pixels]

    def draw_map(self, cl: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw a Gaussian map with the spectrum `cl`."""
        white_modes = scipy.fft.rfft2(rng.standard_normal(self.shape), norm="ortho", workers=-1)
        return self.synthesize_map(white_modes, np.sqrt(cl / self.plane.pixel_sr))

    def compute_cross_power(self, modes_a: np.ndarray, modes_b: np.ndarray) -> np.ndarray:
        """Compute P_l, the sum of ``Re(a conj(b))`` over each l's modes, times the pixel area."""
        return self.plane.pixel_sr * self._sum_by_multipole((modes_a * modes_b.conj()).real)

    def build_coupling_operator(
        self, weights: np.ndarray, engine: CouplingEngine, *, exact: bool
    ) -> CouplingOperator:
        """Build K for `weights` as a convolution by FFT, which needs no `engine`.

        K multiplies the correlation function of a field by the autocorrelation of `weights`. If
        `exact`, it also includes the subtraction of `fit_offset`.
        """
        weight_modes = self.analyze_map(weights)
        autocorrelation = scipy.fft.irfft2(np.abs(weight_modes) ** 2, self.shape)
        mean_modes = weight_modes / np.sqrt(weights.sum())
        mean_power = self._sum_by_multipole(np.abs(mean_modes) ** 2)
        row_count, column_count = self.plane.shape

        def couple_spectrum(cl: np.ndarray) -> np.ndarray:
            cl_by_mode = np.append(cl, 0)[self._ell]
            correlation = scipy.fft.irfft2(cl_by_mode, self.shape, workers=-1)
            coupled = scipy.fft.rfft2(autocorrelation * correlation).real
            if not exact:
                return self._sum_by_multipole(coupled)
            # The covariance of each pixel with the weighted mean.
            covariance = scipy.fft.irfft2(
                cl_by_mode * mean_modes, self.shape, norm="ortho", workers=-1
            )[:row_count, :column_count]
            cross_term = self.analyze_map(weights * covariance.ravel()) * mean_modes.conj()
            mean_term = mean_power * (mean_power @ cl)
            return self._sum_by_multipole(coupled - 2 * cross_term.real) + mean_term

        return lambda spectra: np.apply_along_axis(couple_spectrum, -1, spectra)


def build_basis(geometry: Geometry, lmax: int) -> Basis:
    """Build the harmonic basis of `geometry` up to `lmax`."""
    if isinstance(geometry, Plane):
        return FourierBasis(geometry, lmax)
    return SphericalBasis(require_sphere(geometry), lmax)


def analyze_weighted_map(basis: Basis, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Compute the modes of ``weights * (values - offset)``, with the offset of `basis.fit_offset`.

    Both arrays have shape ``(pixel_count,)``. `values` may be NaN where `weights` is 0.
    """
    return basis.analyze_map(
        np.where(weights > 0, values - basis.fit_offset(values, weights), 0) * weights
    )
