"""The MASTER and PolSpice bandpower estimators, and their Gaussian covariance.

`deepsep.spectra.bases` defines the power P_l and the coupling operator K.
"""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import scipy

from deepsep.options.spectrum import CouplingEngine, EstimatorName
from deepsep.runtime.errors import InputError, InsufficientSkyError
from deepsep.sky.fiducial import load_fiducial_d_ell
from deepsep.sky.geometry import Geometry, require_sphere
from deepsep.sky.plane import Plane
from deepsep.sky.sphere import Sphere
from deepsep.spectra.bases import CouplingOperator, analyze_weighted_map, build_basis
from deepsep.spectra.smoothing import smooth_amplitudes

# In units of nside. Above it, HEALPix pixels alias a band-limited sky, but not white pixel noise.
ALIASING_ONSET = 2.1
NOISE_BIN_LMAX = 3.5  # in units of nside

_MAX_CONDITION_NUMBER = 1e3
_MIN_QUADRATURE_NODE_COUNT = 4
# PolSpice stops where the weights' correlation function falls to this times its peak.
_MIN_PAIR_FRACTION = 0.01


class BandpowerDefinition(NamedTuple):
    """The hashable settings that, with the pixel weights, determine a `BandpowerEstimator`.

    Attributes
    ----------
    bin_edges
        Bin b has the multipoles ``bin_edges[b] <= l < bin_edges[b + 1]``.
    instrument_window
        W_l for l from 0 to ``geometry.lmax``: the product of the beams and the pixel windows of
        both maps, so that the observed spectrum is ``W_l C_l``.
    estimator_name
        ``"master"`` or ``"polspice"``.
    theta_max_deg
        The angle at which PolSpice's apodization of the correlation function reaches 0.
    engine
        The library that computes the mode-coupling matrix.
    """

    bin_edges: tuple[int, ...]
    instrument_window: tuple[float, ...]
    estimator_name: EstimatorName = "master"
    theta_max_deg: float | None = None
    engine: CouplingEngine = "ducc0"


def compute_d_ell_factor(lmax: int) -> np.ndarray:
    """Compute ``D_l / C_l = l (l + 1) / (2 pi)`` for l from 0 to `lmax`."""
    ell = np.arange(lmax + 1)
    return ell * (ell + 1) / math.tau


def build_bin_membership(bin_edges: np.ndarray | tuple[int, ...], lmax: int) -> np.ndarray:
    """Build the boolean matrix of shape ``(bin_count, lmax + 1)`` that is true for l in bin b."""
    return np.diff(np.arange(lmax + 1) < np.array(bin_edges)[:, None], axis=0)


class BandpowerEstimator:
    """A linear map from the power of weighted maps to bandpowers, like an ``NmtWorkspace``.

    It depends only on the weights, the bins and the beams, so one instance serves any number of
    maps. Both estimators have the form::

        D_b = sum_l R_bl P_l,    <D_b> = sum_l F_bl D_l,    F_bl = (R K)_bl S_l

    where R is the decoupling matrix, F is `windows`, and ``S_l = 2 pi W_l / (l (l + 1))`` is the
    observed C_l of a sky with D_l = 1. The rows of R are scaled so that those of F sum to 1.

    MASTER takes D_l to be constant in each bin, like an ``NmtBin`` with ``is_Dell=True``::

        Q_bl = 1 / ((2l + 1) S_l) for l in bin b, and 0 elsewhere
        A_bb' = sum_l sum_(l' in b') Q_bl K_ll' S_l'
        R = inverse(A) Q

    PolSpice divides the correlation function of the weighted map by that of the weights, apodizes
    it, and transforms it back. With L_l the Legendre polynomials, up to normalization::

        xi(theta) = sum_l P_l L_l(cos theta) / sum_l P_l[weights] L_l(cos theta)
        D_b = sum_(l in b) 1 / S_l int xi(theta) f(theta) L_l(cos theta) d(cos theta)
        f(theta) = cos^2(pi theta / (2 theta_max)) for theta < theta_max, and 0 beyond

    Parameters
    ----------
    geometry
        The pixelization of the maps.
    weights
        Shape ``(geometry.size,)``: the apodized mask, times any other pixel weights.
    definition
        The bins, the instrument window W_l and the choice of estimator.

    Attributes
    ----------
    bin_edges : numpy.ndarray
        Shape ``(bin_count + 1,)``: ``definition.bin_edges`` as an array.
    lmax : int
        The band limit of the transforms. It exceeds the last bin if the geometry allows.
    windows : numpy.ndarray
        The bandpower window functions F, with one row per bin and one column per l from 0 on.
        Unlike NaMaster's, they apply to D_l and not to C_l.

    Raises
    ------
    InsufficientSkyError
        If the weights cover too little sky to resolve the bins.

    Notes
    -----
    The differences from NaMaster's default pipeline are:

    - K includes the subtraction of the fitted monopole and dipole (of the mean, for an image).
    - Guard bins above the last bin are decoupled too, and then discarded, because their power
      leaks into the last bins.
    - If the bins extend beyond 2.1 nside, one more bin from 3 to 3.5 nside measures the white
      pixel noise, which does not alias as a band-limited sky does.
    """

    def __init__(
        self, geometry: Geometry, weights: np.ndarray, definition: BandpowerDefinition
    ) -> None:
        self.geometry, self.weights, self.definition = geometry, weights, definition
        self.bin_edges = np.array(definition.bin_edges)
        last_ell = definition.bin_edges[-1] - 1
        self.lmax = min(geometry.lmax, last_ell + max(256, last_ell // 4))
        self._signal_lmax = self.lmax
        if isinstance(geometry, Sphere) and last_ell > ALIASING_ONSET * geometry.nside:
            self._signal_lmax = geometry.lmax
            self.lmax = math.ceil(NOISE_BIN_LMAX * geometry.nside)
        self._has_noise_bin = self.lmax > self._signal_lmax
        self.basis = build_basis(geometry, self.lmax)

        window = np.array(definition.instrument_window[: self._signal_lmax + 1])
        window = np.pad(window, (0, self.lmax - self._signal_lmax), "edge")
        d_ell_factor = compute_d_ell_factor(self.lmax).clip(0.1)
        self._unit_cl = window.clip(1e-3 * window[last_ell]) / d_ell_factor  # S_l
        self._couple = self.basis.build_coupling_operator(weights, definition.engine, exact=True)
        is_master = definition.estimator_name == "master"
        decoupling, response = self._solve_master() if is_master else self._solve_polspice()
        if self._has_noise_bin:
            decoupling = self._correct_for_pixel_noise(decoupling)
            response = self._couple(decoupling)
        windows = (response * window / d_ell_factor)[:, : self._signal_lmax + 1]
        windows[:, :2] = 0
        norms = windows.sum(axis=1, keepdims=True)
        self._decoupling, self.windows = decoupling / norms, windows / norms

    @property
    def bin_count(self) -> int:
        """The number of bandpowers."""
        return len(self.bin_edges) - 1

    @property
    def bin_centers(self) -> np.ndarray:
        """The mean multipole of each bin."""
        return (self.bin_edges[1:] + self.bin_edges[:-1] - 1) / 2

    @functools.cached_property
    def _extended_bins(self) -> np.ndarray:
        """The membership matrix of the bins, guard bins of doubling width, and any noise bin."""
        edges, lmax = list(self.definition.bin_edges), self._signal_lmax
        while edges[-1] <= lmax:
            width = edges[-1] - edges[-2]
            step = 2 * width if len(edges) > len(self.bin_edges) + 1 else width
            edges.append(edges[-1] + step if edges[-1] + 2 * step <= lmax else lmax + 1)
        if self._has_noise_bin:
            edges.append(self.lmax + 1)
        return build_bin_membership(tuple(edges), self.lmax)

    def _build_binning_matrix(self) -> np.ndarray:
        """Build Q for `_extended_bins`."""
        return self._extended_bins * (1 / self._unit_cl / (2 * np.arange(self.lmax + 1) + 1))

    @functools.cached_property
    def _binned_coupling(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The matrices Q, Q K and A for `_extended_bins`."""
        binning = self._build_binning_matrix()
        response = self._couple(binning)
        return binning, response, response @ (self._extended_bins * self._unit_cl).T

    @functools.cached_property
    def _pixel_noise_power(self) -> np.ndarray:
        """The expected power of white pixel noise with C_l = 1."""
        weight_area_sr = np.sum(self.weights**2) * self.geometry.pixel_sr
        return (2 * np.arange(self.lmax + 1) + 1) * weight_area_sr / (4 * np.pi)

    def _correct_for_pixel_noise(self, decoupling: np.ndarray) -> np.ndarray:
        """Make R respond to white pixel noise as to a band-limited field of the same C_l.

        The noise level is solved for together with all bins of the band-limited signal.
        """
        binning, _, coupling = self._binned_coupling
        coupling = np.column_stack([coupling[:, :-1], binning @ self._pixel_noise_power])
        noise_level_row = _invert_coupling(coupling)[-1] @ binning
        ell = np.arange(self.lmax + 1)
        aliased_power = self._couple(1.0 * (ell <= self._signal_lmax)) - self._pixel_noise_power
        # At low l the difference is the monopole and dipole, which are subtracted from both fields.
        aliased_power[ell < require_sphere(self.geometry).nside] = 0
        return decoupling + np.outer(decoupling @ aliased_power, noise_level_row)

    def _solve_master(self) -> tuple[np.ndarray, np.ndarray]:
        """Compute the unnormalized R and R K of the MASTER estimator."""
        binning, response, coupling = self._binned_coupling
        if self._has_noise_bin:
            binning, response, coupling = binning[:-1], response[:-1], coupling[:-1, :-1]
        if _is_ill_conditioned(coupling[: self.bin_count, : self.bin_count]):
            raise InsufficientSkyError(
                "The binned mode-coupling matrix is ill-conditioned (condition number over "
                f"{_MAX_CONDITION_NUMBER:g}) for bins of width {np.diff(self.bin_edges)[0]}. Use a "
                "larger --bin-width, a wider --apodize or a lower --lmax."
            )
        inverse = _invert_coupling(coupling)[: self.bin_count]
        return inverse @ binning, inverse @ response

    def _solve_polspice(self) -> tuple[np.ndarray, np.ndarray]:
        """Compute the unnormalized R and R K of PolSpice, by Gauss-Legendre quadrature."""
        if isinstance(self.geometry, Plane):
            raise InputError(
                "--estimator polspice requires a HEALPix map, got an image. Drop --estimator."
            )
        cosines, quadrature_weights = scipy.special.roots_legendre(self.lmax + 1)
        angles_deg = np.degrees(np.arccos(cosines))
        legendre = np.polynomial.legendre.legvander(cosines, self.lmax)
        weight_modes = self.basis.analyze_map(self.weights)
        pair_density = legendre @ self.basis.compute_cross_power(weight_modes, weight_modes)
        has_few_pairs = pair_density < _MIN_PAIR_FRACTION * pair_density.max()
        max_separation_deg = angles_deg[has_few_pairs].min(initial=np.inf)
        theta_max_deg = self.definition.theta_max_deg or max_separation_deg
        if theta_max_deg > max_separation_deg:
            raise InputError(
                f"--theta-max must be at most {max_separation_deg:.3g} deg, got {theta_max_deg:g}: "
                "the mask has almost no pixel pairs at larger separations."
            )
        is_included = angles_deg < theta_max_deg
        if is_included.sum() < _MIN_QUADRATURE_NODE_COUNT:
            raise InsufficientSkyError(
                f"The correlation function has {is_included.sum()} samples below "
                f"{theta_max_deg:.3g} deg, expected at least {_MIN_QUADRATURE_NODE_COUNT}. Use a "
                "larger --theta-max, or --estimator master."
            )
        apodization = np.cos(np.pi / 2 * angles_deg / theta_max_deg) ** 2
        kernel = apodization / np.where(is_included, pair_density, np.inf)
        binned_legendre = (self._extended_bins[: self.bin_count] / self._unit_cl) @ legendre.T
        decoupling = (binned_legendre * quadrature_weights * kernel) @ legendre
        return decoupling, self._couple(decoupling)

    def analyze_map(self, values: np.ndarray) -> np.ndarray:
        """Compute the modes of a map after offset subtraction and multiplication by `weights`."""
        return analyze_weighted_map(self.basis, values, self.weights)

    def compute_auto_power(self, values: np.ndarray) -> np.ndarray:
        """Compute P_l, of shape ``(lmax + 1,)``, from an unweighted map."""
        modes = self.analyze_map(values)
        return self.basis.compute_cross_power(modes, modes)

    def average_auto_power(self, maps: Iterable[np.ndarray]) -> np.ndarray:
        """Average `compute_auto_power` over `maps`."""
        return np.mean([self.compute_auto_power(values) for values in maps], axis=0)

    def compute_bandpowers(self, power: np.ndarray) -> np.ndarray:
        """Decouple `power`, of shape ``(..., lmax + 1)``, into D_b of shape ``(..., bin_count)``.

        This corresponds to ``NmtWorkspace.decouple_cell``.
        """
        return power @ self._decoupling.T

    def compute_expected_power(self, cl: np.ndarray) -> np.ndarray:
        """Compute ``<P_l> = K C_l`` for observed spectra `cl` of shape ``(..., lmax + 1)``.

        This is ``(2l + 1)`` times ``NmtWorkspace.couple_cell``.
        """
        return self._couple(cl)

    def get_decoupling_row(self, bin_index: int) -> np.ndarray:
        """Get one bin's row of R, of shape ``(lmax + 1,)``."""
        return self._decoupling[bin_index]

    def fit_spectrum(self, power: np.ndarray) -> np.ndarray:
        """Fit a non-negative observed spectrum ``W_l C_l`` whose expected power is `power`."""
        binning, _, coupling = self._binned_coupling
        binned_power = binning @ power
        is_positive = binned_power > 0
        design = coupling[is_positive] / binned_power[is_positive, None]
        scales = np.linalg.norm(design, axis=0).clip(1e-300)
        amplitudes = scipy.optimize.nnls(design / scales, np.ones(len(design)))[0] / scales
        return amplitudes @ self._extended_bins * self._unit_cl

    @functools.cached_property
    def effective_area_sr(self) -> float:
        """The area with uniform weights that has as many modes: ``(int w^2)^2 / int w^4``."""
        squares = self.weights**2
        return float(squares.sum() ** 2 / (squares @ squares) * self.geometry.pixel_sr)

    @functools.cached_property
    def mode_counts(self) -> np.ndarray:
        """The effective number of modes in each bin, followed by those of the guard bins."""
        sky_fraction = self.effective_area_sr / (4 * np.pi)
        return self._extended_bins @ (2 * np.arange(self.lmax + 1) + 1) * sky_fraction

    @functools.cached_property
    def _couple_squared_weights(self) -> CouplingOperator:
        return self.basis.build_coupling_operator(self.weights**2, "ducc0", exact=False)

    @functools.cached_property
    def _reference_powers(self) -> np.ndarray:
        """The expected powers of a sky with D_l = 1 and of a field with C_l = 1, as two rows."""
        powers = self._couple(np.array([self._unit_cl, np.ones(self.lmax + 1)]))
        if self._has_noise_bin:  # without aliasing, as in `_couple_squared_weights`
            nside = require_sphere(self.geometry).nside
            powers[1, nside:] = self._pixel_noise_power[nside:]
        return powers

    def _compute_coupled_amplitudes(self, power: np.ndarray) -> np.ndarray:
        """Compute the D_l of `power` in each of `_extended_bins`, without decoupling."""
        binning = self._build_binning_matrix()
        return binning @ power / (binning @ self._reference_powers[0]).clip(1e-300)

    def compute_pseudo_spectrum(self, power: np.ndarray) -> np.ndarray:
        """Compute ``pseudo-C_l / mean(w^2)`` from `power`, with one free amplitude per bin."""
        unit_power, white_power = self._reference_powers
        amplitudes = self._compute_coupled_amplitudes(power)
        return amplitudes @ self._extended_bins * unit_power / white_power.clip(1e-300)

    def _compute_smoothing_factors(self, power: np.ndarray, template: np.ndarray) -> np.ndarray:
        """Compute the smoothed auto-spectrum over the measured one in each of `_extended_bins`."""
        amplitudes = self._compute_coupled_amplitudes(power)
        centers = self._extended_bins @ np.arange(self.lmax + 1) / self._extended_bins.sum(axis=1)
        smoothed = smooth_amplitudes(centers, amplitudes, self.mode_counts, template)
        return np.divide(smoothed, amplitudes, out=np.ones(len(centers)), where=amplitudes > 0)

    def compute_gaussian_covariance(
        self,
        power_aa: np.ndarray,
        power_bb: np.ndarray,
        power_ab: np.ndarray,
        template: np.ndarray | None = None,
    ) -> np.ndarray:
        """Compute `compute_unsmoothed_covariance` from measured powers.

        The amplitudes of bins with few modes are first smoothed by `smooth_amplitudes`.

        Parameters
        ----------
        power_aa, power_bb, power_ab
            Shape ``(lmax + 1,)``: the auto-powers of the maps a and b, and their cross-power. For
            an auto-spectrum, pass the same array three times.
        template
            The expected shape of D_l from l = 0 on. Default: the Planck 2018 best fit.
        """
        template = load_fiducial_d_ell() if template is None else template
        d_ell = template.take(np.arange(self.lmax + 1), mode="clip")
        binned_template = self._compute_coupled_amplitudes(self._couple(d_ell * self._unit_cl))
        factors_a = factors_b = self._compute_smoothing_factors(power_aa, binned_template)
        if power_bb is not power_aa:
            factors_b = self._compute_smoothing_factors(power_bb, binned_template)
        return self.compute_unsmoothed_covariance(
            power_aa * (factors_a @ self._extended_bins),
            power_bb * (factors_b @ self._extended_bins),
            power_ab * (np.sqrt(factors_a * factors_b) @ self._extended_bins),
        )

    def compute_unsmoothed_covariance(
        self, power_aa: np.ndarray, power_bb: np.ndarray, power_ab: np.ndarray
    ) -> np.ndarray:
        """Compute the Gaussian covariance in the improved narrow-kernel approximation.

        With C the `compute_pseudo_spectrum` of each power, and K2 the coupling operator of the
        squared weights::

            Cov(P_l, P_l') = K2_ll' [(Caa_l Cbb_l' + Cbb_l Caa_l') / 2 + Cab_l Cab_l']
            Cov(D) = R Cov(P) R^T

        This corresponds to NaMaster's ``gaussian_covariance`` with coupled spectra divided by
        ``mean(w^2)``. The powers should have little sampling error, as expected powers do. The
        result has shape ``(bin_count, bin_count)``.
        """
        rows_aa, rows_bb, rows_ab = (
            self._decoupling * self.compute_pseudo_spectrum(power)
            for power in (power_aa, power_bb, power_ab)
        )
        auto_term = cross_term = self._couple_squared_weights(rows_aa) @ rows_bb.T
        if not np.array_equal(power_aa, power_ab):
            cross_term = self._couple_squared_weights(rows_ab) @ rows_ab.T
        return (auto_term + auto_term.T) / 2 + cross_term


def _invert_coupling(coupling: np.ndarray) -> np.ndarray:
    """Compute the pseudo-inverse: an image may have no Fourier mode in the last guard bin."""
    scale = np.sqrt(np.diag(coupling).clip(1e-300))
    return np.linalg.pinv(coupling / scale / scale[:, None], 1e-9) / scale / scale[:, None]


def _is_ill_conditioned(coupling: np.ndarray) -> bool:
    """Test the condition number of `coupling` after scaling it to a unit diagonal."""
    if np.diag(coupling).min() <= 0:
        return True
    scale = np.sqrt(np.diag(coupling))
    return bool(np.linalg.cond(coupling / scale / scale[:, None]) > _MAX_CONDITION_NUMBER)
