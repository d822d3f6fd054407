"""The covariance term for large-scale power that sharp mask edges couple into higher bins.

The narrow-kernel approximation treats leaked power as if all modes of a bin contributed to it. It
comes from the few large-scale modes along the edges, so its variance is larger, and it is
correlated between bins. Where leakage is significant, the exact Gaussian variance is estimated.
"""

import numpy as np

from deepsep.spectra.estimator import BandpowerEstimator

_MIN_LEAKED_FRACTION = 0.1  # of the power in a bin
# Every edge couples at least this many modes, which bounds the variance of the leaked power.
_MIN_LEAKING_MODE_COUNT = 10
_MAX_EXACT_BIN_COUNT = 4
_PROBED_PIXEL_COUNT = 2**20  # summed over all random probe maps
_MAX_PROBE_COUNT = 8


def _compute_leaked_fractions(estimator: BandpowerEstimator, cl: np.ndarray) -> np.ndarray:
    """Compute each bin's fraction of power from below half its lowest l, rounded down to 2^n."""
    edges, ell = estimator.bin_edges, np.arange(estimator.lmax + 1)
    cutoffs = 2 ** np.arange(int(np.log2(edges[-1])) + 1)
    truncated_cls = cl * (ell < np.append(cutoffs, len(ell))[:, None])
    powers = estimator.compute_expected_power(truncated_cls)[:, : edges[-1]]
    binned = np.add.reduceat(powers, edges[:-1], axis=1)
    cutoff_indices = np.searchsorted(cutoffs, edges[:-1] / 2, side="right") - 1
    return binned[cutoff_indices, np.arange(estimator.bin_count)] / binned[-1].clip(1e-300)


def _estimate_exact_variances(
    estimator: BandpowerEstimator, cl: np.ndarray, bin_indices: np.ndarray
) -> np.ndarray:
    """Estimate ``Var = 2 Tr(A S A S) = 2 E[(A z)^T S (A z)]`` from random maps z of covariance S.

    A is the quadratic form of a bandpower, and S is the pixel covariance for the spectrum `cl`.
    """
    basis = estimator.basis
    rng, variances = np.random.default_rng(0), np.zeros(len(bin_indices))
    probe_count = int(np.clip(_PROBED_PIXEL_COUNT // estimator.geometry.size, 1, _MAX_PROBE_COUNT))
    for _ in range(probe_count):
        modes = estimator.analyze_map(basis.draw_map(cl, rng))
        for index, bin_index in enumerate(bin_indices):
            filtered = basis.synthesize_map(modes, estimator.get_decoupling_row(bin_index))
            response = basis.analyze_map(filtered * estimator.weights)
            variances[index] += 2 * basis.compute_cross_power(response, response) @ cl / probe_count
    return variances


def compute_leakage_covariance(
    estimator: BandpowerEstimator, power_aa: np.ndarray, power_bb: np.ndarray, power_ab: np.ndarray
) -> np.ndarray:
    """Compute the term to add to the Gaussian covariance, of shape ``(bin_count, bin_count)``.

    It is the excess of the exact variance over the approximate one, evaluated in up to 4 bins,
    interpolated between them and fully correlated. It is 0, and needs no transform, if no bin
    has over 10 % of leaked power.

    Parameters
    ----------
    power_aa, power_bb, power_ab
        As for `BandpowerEstimator.compute_gaussian_covariance`.
    """
    cl = estimator.fit_spectrum(np.sqrt(power_aa * power_bb))
    fractions = _compute_leaked_fractions(estimator, cl)
    has_many_modes = (
        fractions**2 * estimator.mode_counts[: len(fractions)] > _MIN_LEAKING_MODE_COUNT
    )
    affected_bins = np.flatnonzero((fractions > _MIN_LEAKED_FRACTION) & has_many_modes)
    amplitudes = np.zeros(len(fractions))
    if len(affected_bins):
        power = estimator.compute_expected_power(cl)
        approximate_variances = np.diag(
            estimator.compute_unsmoothed_covariance(power, power, power)
        )
        node_indices = (
            np.linspace(0, len(affected_bins) - 1, _MAX_EXACT_BIN_COUNT).round().astype(int)
        )
        node_bins = np.unique(affected_bins[node_indices])
        exact_variances = _estimate_exact_variances(estimator, cl, node_bins)
        relative_excess = (exact_variances / approximate_variances[node_bins] - 1).clip(0)
        # The excess relative to the approximate variance scales as the squared leaked fraction.
        scales = np.interp(
            affected_bins, node_bins, np.sqrt(relative_excess) / fractions[node_bins]
        )
        amplitudes[affected_bins] = (
            scales * fractions[affected_bins] * np.sqrt(approximate_variances[affected_bins])
        )
    correlation_squared = power_ab.sum() ** 2 / max(power_aa.sum() * power_bb.sum(), 1e-300)
    return np.outer(amplitudes, amplitudes) * (1 + correlation_squared) / 2
