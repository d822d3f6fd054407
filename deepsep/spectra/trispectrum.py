"""The non-Gaussian covariance of bandpowers, estimated from the kurtosis of the map.

For Poisson-distributed sources, a filter with the real-space profile h gives a map with the
fourth cumulant ``k4 = T int h^4``, where T is the trispectrum. The mean square of that map over an
area A then has the additional variance::

    T (int h^2)^2 / A = k4 A_h / A,    A_h = (int h^2)^2 / int h^4
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from deepsep.spectra.estimator import BandpowerEstimator

_BAND_SPACING = 1.6  # the ratio of the centers of adjacent bands
_BAND_HALF_WIDTH = 0.7  # in ln l
_ANGLE_COUNT = 400


class _FilteredMaps(NamedTuple):
    """Two band-pass filtered, weighted maps with unit variance per squared weight, and h^2."""

    first: np.ndarray
    second: np.ndarray
    squared_profile: np.ndarray


def _compute_cumulant(
    band_a: _FilteredMaps,
    band_b: _FilteredMaps,
    weight_squares: np.ndarray,
    annulus_areas: np.ndarray,
) -> float:
    """Compute the fractional non-Gaussian covariance of two bands' powers, times the area."""
    sum_w2, sum_w4 = weight_squares.sum(), weight_squares @ weight_squares

    def compute_moment(first: np.ndarray, second: np.ndarray) -> float:
        return float(first @ second / sum_w2)

    cumulant = (
        (band_a.first * band_a.second) @ (band_b.first * band_b.second) / sum_w4
        - compute_moment(band_a.first, band_a.second) * compute_moment(band_b.first, band_b.second)
        - compute_moment(band_a.first, band_b.first) * compute_moment(band_a.second, band_b.second)
        - compute_moment(band_a.first, band_b.second) * compute_moment(band_a.second, band_b.first)
    )
    return float(cumulant / (annulus_areas @ (band_a.squared_profile * band_b.squared_profile)))


def compute_trispectrum_covariance(
    estimator: BandpowerEstimator, modes: Sequence[np.ndarray], powers: Sequence[np.ndarray]
) -> np.ndarray:
    """Compute the term to add to the Gaussian covariance, of shape ``(bin_count, bin_count)``.

    The fractional variance is measured in bands that are evenly spaced in ln l, and interpolated
    to the bins. Its correlation is measured between adjacent bands, and is Markovian in ln l.

    Parameters
    ----------
    modes, powers
        `BandpowerEstimator.analyze_map` of one map or of two, and the auto-power of each.
    """
    weight_squares = estimator.weights**2
    log_bin_centers = np.log(estimator.bin_centers)
    band_count = 1 + math.ceil(np.ptp(log_bin_centers) / math.log(_BAND_SPACING))
    log_band_centers = np.linspace(log_bin_centers[0], log_bin_centers[-1], band_count)
    angles = np.geomspace(0.02 / estimator.lmax, math.pi, _ANGLE_COUNT)
    annulus_areas = math.tau * angles * np.gradient(angles)

    def filter_maps(log_center: float) -> _FilteredMaps:
        ell = np.arange(min(estimator.lmax, int(math.exp(log_center + _BAND_HALF_WIDTH))) + 1)
        distances = ((np.log(ell.clip(1)) - log_center) / _BAND_HALF_WIDTH).clip(-1, 1)
        band = np.cos(math.pi / 2 * distances) ** 2 * (ell > 1)
        profile = scipy.special.j0(np.outer(angles, ell + 0.5)) @ (band * (ell + 0.5))
        maps = []
        for map_modes, power in zip(modes, powers, strict=True):
            # Whitening by the map's spectrum gives each source the profile of `band`.
            spectrum = estimator.compute_pseudo_spectrum(power)[: len(ell)]
            window = np.divide(band, np.sqrt(spectrum), out=0 * band, where=spectrum > 0)
            values = estimator.basis.synthesize_map(map_modes, window)
            maps.append(values * math.sqrt(weight_squares.sum() / max(values @ values, 1e-300)))
        return _FilteredMaps(maps[0], maps[-1], profile**2 / (annulus_areas @ profile**2))

    variances, covariances, previous = [], [], None
    for log_center in log_band_centers:
        current = filter_maps(log_center)
        variances.append(
            max(0.0, _compute_cumulant(current, current, weight_squares, annulus_areas))
        )
        if previous is not None:
            covariances.append(_compute_cumulant(previous, current, weight_squares, annulus_areas))
        previous = current
    products = np.array([math.sqrt(low * high) for low, high in itertools.pairwise(variances)])
    correlations = (np.array(covariances) / products.clip(1e-300)).clip(1e-3, 1)
    distances = np.interp(
        log_bin_centers, log_band_centers, np.cumsum(np.append(0, -np.log(correlations)))
    )
    bandpowers = estimator.compute_bandpowers(np.array(powers)).clip(0)
    fractions = (
        np.interp(log_bin_centers, log_band_centers, variances) / estimator.effective_area_sr
    )
    # The fraction is 1 if one source has all the power, and less otherwise.
    amplitudes = np.sqrt(bandpowers[0] * bandpowers[-1] * fractions.clip(max=1))
    return np.outer(amplitudes, amplitudes) * np.exp(-np.abs(distances - distances[:, None]))
