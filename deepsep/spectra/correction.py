"""The correction of CMB bandpowers for a separation method's noise bias and transfer function."""

from typing import NamedTuple

import numpy as np
from pydantic import Field

from deepsep.options.validate import CorrectionProcedure
from deepsep.runtime.frozen_model import FrozenModel
from deepsep.spectra.config import EstimatorConfig
from deepsep.spectra.estimator import BandpowerEstimator
from deepsep.spectra.weights import PETROFF_SIGMA_MAX_UK

ESTIMATOR_CONFIGS = {
    "default": EstimatorConfig(weights="quiet"),
    "paper": EstimatorConfig(
        weights="log", sigma_max=PETROFF_SIGMA_MAX_UK, apodize_arcmin=0, estimator="polspice"
    ),
}

PETROFF_LMAX = 899  # for a beam of 13.1 arcmin


class CorrectedBandpowers(NamedTuple):
    """Arrays of shape ``(bin_count,)``, with ``d_ell = factor * (uncorrected - noise)``."""

    d_ell: np.ndarray
    uncorrected: np.ndarray
    noise: np.ndarray
    factor: np.ndarray


def integrate_weighted_variance(estimator: BandpowerEstimator, sigma: np.ndarray | None) -> float:
    """Compute ``V = int w^2 sigma^2 dOmega``, which scales the noise bias; None means sigma = 1."""
    variance = 1 if sigma is None else np.nan_to_num(sigma.astype(float)) ** 2
    return float(np.sum(estimator.weights**2 * variance) * estimator.geometry.pixel_sr)


class BiasCorrection(FrozenModel):
    """A bias correction that was fitted on simulations, as stored in ``calibration.json``.

    With R and F the decoupling matrix and the windows of a `BandpowerEstimator`, and V from
    `integrate_weighted_variance`, the corrected bandpowers are::

        D_b = (sum_l F_bl f_l) sum_l R_bl (P_l - V N_l)

    Attributes
    ----------
    procedure
        ``"default"`` corrects the spectrum of the mean map. ``"paper"`` (Petroff et al. 2020)
        corrects the mean spectrum of Monte Carlo dropout samples; its f_l absorbs the noise bias.
    estimator_config
        The weights, bins and estimator with which the correction was fitted.
    factor
        The coefficients of the polynomial f_l, the inverse transfer function; highest power first.
    noise
        N_l from l = 0 on: the power of the weighted residual map for V = 1. Empty for ``"paper"``.
    lmax
        The highest multipole of the fit.
    skies
        The number of simulations in the fit.
    """

    procedure: CorrectionProcedure
    estimator_config: EstimatorConfig = Field(alias="recipe")
    factor: tuple[float, ...]
    noise: tuple[float, ...] = ()
    lmax: int
    skies: int

    @property
    def needs_dropout_samples(self) -> bool:
        """Whether the correction applies to dropout samples, and not to their mean map."""
        return self.procedure == "paper"

    def compute_factors(self, lmax: int) -> np.ndarray:
        """Evaluate f_l for l from 0 to `lmax`. It is constant beyond the fitted range."""
        return np.polyval(self.factor, np.arange(lmax + 1).clip(max=self.lmax))

    def correct_bandpowers(
        self, estimator: BandpowerEstimator, power: np.ndarray, sigma: np.ndarray | None
    ) -> CorrectedBandpowers:
        """Compute corrected bandpowers from a map's `power` P_l and its uncertainty map."""
        noise_power = np.zeros(estimator.lmax + 1)
        noise_power[: len(self.noise)] = self.noise[: len(noise_power)]
        noise_power *= integrate_weighted_variance(estimator, sigma)
        uncorrected, noise = estimator.compute_bandpowers(np.array([power, noise_power]))
        factor = estimator.windows @ self.compute_factors(estimator.windows.shape[1] - 1)
        return CorrectedBandpowers(factor * (uncorrected - noise), uncorrected, noise, factor)


def fit_quadratic(ell: np.ndarray, ratio: np.ndarray) -> tuple[float, ...]:
    """Fit `ratio` by least squares, with a lower degree than 2 for fewer than 3 points."""
    return tuple(np.polyfit(ell, ratio, min(2, len(ell) - 1)).tolist())


def fit_petroff_factor(
    true_spectra: np.ndarray, recovered_spectra: np.ndarray, lmax: int = PETROFF_LMAX
) -> tuple[float, ...]:
    """Fit the f_l of Petroff et al. (2020) to ``mean(true) / mean(recovered)``, from l = 2 on.

    Both arrays have one row per sky, and one column per l from 0 to at least `lmax`.
    """
    ell = np.arange(2, lmax + 1)
    return fit_quadratic(ell, true_spectra.mean(axis=0)[ell] / recovered_spectra.mean(axis=0)[ell])


def compute_mean_absolute_bias(true_spectra: np.ndarray, recovered_spectra: np.ndarray) -> float:
    """Average ``|mean(true) / mean(recovered) - 1|`` over l, as in Petroff et al. (2020).

    Both arrays have one row per sky, and one column per multipole or bin.
    """
    return float(np.abs(true_spectra.mean(axis=0) / recovered_spectra.mean(axis=0) - 1).mean())
