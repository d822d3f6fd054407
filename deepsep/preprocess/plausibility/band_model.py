"""A parametric model of the inter-band covariance, and the chi^2 of a measured one against it.

The model is ``C = sum_kl p_kl a_k a_l^T + diag(n)``, with ``p_kl >= 0`` and noise ``n >= 0``. The
a_k are SEDs in K_CMB that span the known emission. The CMB (a = 1) and y are uncorrelated with the
other components, and the foregrounds correlate positively. The CMB's power has a lower limit. All
other amplitudes are free, so the model assumes neither the brightness of the Galaxy nor the
instrument's noise level.
"""

from collections.abc import Sequence

import numpy as np
import scipy

from deepsep.preprocess.plausibility.band_covariance import BandCovariance
from deepsep.sky.instrument import Band
from deepsep.sky.sed import compute_cmb_sed, compute_modified_blackbody_sed, compute_thermal_sz_sed

# Indices of Rayleigh-Jeans power laws: synchrotron, free-free and flat-spectrum radio sources.
_RADIO_INDICES = (-3.5, -2.8, -2.13, -1.9)
# Spinning dust, as log-normal flux densities: the peak in GHz and the width in ln(frequency).
_SPINNING_DUST_PARAMETERS = ((19.0, 0.45), (25.0, 0.45), (23.0, 0.75))
_MIN_FREE_FREE_RATIO = 0.6  # relative to the spinning dust at 23 GHz
# Thermal dust and the CIB: the emissivity index and the temperature in K.
_DUST_PARAMETERS = (
    (1.2, 11),
    (1.8, 10),
    (1.2, 22),
    (1.5, 16),
    (1.55, 21),
    (2, 15),
    (1.9, 28),
    (2.5, 16),
)
# CO lines in GHz, and the largest factor by which each multiplies the dust in a band.
_CO_LINES = ((115.27, 5.0), (230.54, 1.8), (345.8, 1.2))

_GAIN_ERROR = 0.012
_BEAM_ERROR = 0.08  # relative to ln B_l
# Structure below this fraction of a band's rms is ignored. The fit is linear in the gains only
# within that fraction, so it descends through these values.
_TOLERANCES = (0.1, 0.04, 0.02)
# The mode count is capped, or chi^2 would be dominated by the model's approximation error.
_MAX_MODE_COUNT = 300


def _compute_seds(band: Band) -> np.ndarray:
    """Compute the band's response in K_CMB to each SED: the CMB, y, then the foregrounds."""
    ghz, weights = band.bandpass.compute_quadrature()
    seds = [
        compute_cmb_sed(ghz),
        compute_thermal_sz_sed(ghz),
        *(ghz**index for index in _RADIO_INDICES),
    ]
    for peak_ghz, width in _SPINNING_DUST_PARAMETERS:
        exponent = (np.log(23 / peak_ghz) ** 2 - np.log(ghz / peak_ghz) ** 2) / (2 * width**2)
        seds.append((np.exp(exponent) + _MIN_FREE_FREE_RATIO) / ghz**2)
    seds += [
        compute_modified_blackbody_sed(ghz, index, temperature_k, 353.0)
        for index, temperature_k in _DUST_PARAMETERS
    ]
    co_factors = [factor if abs(band.ghz / line - 1) < 0.15 else 1 for line, factor in _CO_LINES]
    dust = compute_modified_blackbody_sed(ghz, 1.55, 19.0, 353.0)
    return np.array([*seds, co_factors[0] * dust, np.prod(co_factors) * dust]) @ weights


class BandModel:
    """The family of covariances that the microwave sky can produce in a set of bands.

    Parameters
    ----------
    bands
        The bands, with their bandpasses and gain errors.
    covariance_count
        The number of covariances whose chi^2 the caller sums. Each fits its own gains, so the
        variance of the gain prior is multiplied by this count.
    """

    def __init__(self, bands: Sequence[Band], covariance_count: int) -> None:
        self.seds = np.array([_compute_seds(band) for band in bands])
        first, second = np.triu_indices(self.seds.shape[1])
        is_allowed = (first > 1) | (first == second)
        self.pairs = first[is_allowed], second[is_allowed]
        self.gain_errors = np.hypot(_GAIN_ERROR, [band.gain_error for band in bands])
        self.gain_errors *= np.sqrt(covariance_count)

    def compute_misfit(self, covariance: BandCovariance, *, is_coarse: bool = False) -> float:
        """Fit the model and the band gains to `covariance`, and return the minimum chi^2.

        With C the measured covariance and N its mode count::

            chi^2 = N/2 |C^-1/2 (model - C) C^-1/2|^2 + |ln(gains) / gain_errors|^2

        With `is_coarse`, only the first of three iterations is run.
        """
        log_gains = np.zeros(len(covariance.indices))
        for tolerance in _TOLERANCES[: 1 if is_coarse else None]:
            misfit, log_gains = self._run_fit_step(covariance, log_gains, tolerance)
        return misfit

    def _run_fit_step(
        self, covariance: BandCovariance, log_gains: np.ndarray, tolerance: float
    ) -> tuple[float, np.ndarray]:
        """Do one Gauss-Newton step in the gains, with non-negative least squares for the rest."""
        band_count = len(covariance.indices)
        rows, columns = np.triu_indices(band_count)
        mode_count = min(covariance.mode_count, _MAX_MODE_COUNT)
        weights = np.sqrt(mode_count * np.where(rows == columns, 0.5, 1))

        def symmetrize(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            """Return the weighted upper triangle of l r^T + r l^T, for each column l and r."""
            products = left[rows] * right[columns] + left[columns] * right[rows]
            return weights[:, None] * products

        rms = np.sqrt(covariance.matrix.diagonal().clip(1e-30))
        correlation = covariance.matrix / np.outer(rms, rms)
        cholesky = np.linalg.cholesky(correlation + tolerance**2 * np.eye(band_count))
        whitening = np.linalg.inv(cholesky)
        seds = whitening @ (self.seds[covariance.indices] * (np.exp(log_gains) / rms)[:, None])
        min_cmb = covariance.min_cmb_variance * np.outer(seds[:, 0], seds[:, 0])
        seds /= np.abs(seds).max(axis=0).clip(1e-300)
        sky_terms = symmetrize(seds[:, self.pairs[0]], seds[:, self.pairs[1]])
        design_matrix = np.hstack([sky_terms, symmetrize(whitening, whitening)])
        design_matrix = np.pad(design_matrix, ((0, band_count), (0, 0)))

        gain_errors = np.hypot(
            self.gain_errors[covariance.indices], _BEAM_ERROR * covariance.log_windows
        )
        gain_design_matrix = np.vstack(
            [symmetrize(whitening, whitening @ correlation), np.diag(1 / gain_errors)]
        )
        measured_terms = weights * (whitening @ correlation @ whitening.T - min_cmb)[rows, columns]
        right_hand_side = np.concatenate([measured_terms, -log_gains / gain_errors])
        # The gains have either sign, so they are projected out.
        projection = np.linalg.qr(gain_design_matrix, "complete").Q[:, band_count:].T
        # A small penalty on the sum of the amplitudes keeps NNLS from cycling among exact fits.
        design_matrix /= np.linalg.norm(design_matrix, axis=0).clip(1e-300)
        amplitudes, residual_norm = scipy.optimize.nnls(
            np.vstack([projection @ design_matrix, np.full(design_matrix.shape[1], 1e-6)]),
            np.append(projection @ right_hand_side, 0),
            maxiter=100 * design_matrix.shape[1],
        )
        step = np.linalg.lstsq(gain_design_matrix, right_hand_side - design_matrix @ amplitudes)[0]
        return float(residual_norm**2), log_gains + step.clip(-0.2, 0.2)
