"""The bandpower covariance: the sum of the Gaussian, leakage and trispectrum terms."""

from collections.abc import Sequence

import numpy as np

from deepsep.spectra.estimator import BandpowerEstimator
from deepsep.spectra.leakage import compute_leakage_covariance
from deepsep.spectra.trispectrum import compute_trispectrum_covariance


def compute_covariance(
    estimator: BandpowerEstimator,
    modes: Sequence[np.ndarray],
    template: np.ndarray,
    *,
    non_gaussian: bool,
) -> np.ndarray:
    """Estimate the bandpower covariance, of shape ``(bin_count, bin_count)``, from the maps.

    It includes cosmic variance and noise, and no uncertainty of the beam or the calibration.

    Parameters
    ----------
    modes
        `BandpowerEstimator.analyze_map` of one map, or of the two maps of a cross-spectrum.
    template
        The expected shape of D_l from l = 0 on, for the bins with few modes.
    non_gaussian
        Whether to add the trispectrum of the maps' sources, such as the clusters in a y map.
    """
    auto_powers = [estimator.basis.compute_cross_power(alm, alm) for alm in modes]
    cross_power = estimator.basis.compute_cross_power(*modes) if len(modes) == 2 else auto_powers[0]
    powers = auto_powers[0], auto_powers[-1], cross_power
    covariance = estimator.compute_gaussian_covariance(*powers, template)
    covariance += compute_leakage_covariance(estimator, *powers)
    if non_gaussian:
        covariance += compute_trispectrum_covariance(estimator, modes, auto_powers)
    return covariance
