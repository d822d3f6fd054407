"""Checks that an external map shows the same signal as the sky against which it is scored."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from deepsep.runtime.errors import InputError
from deepsep.sky.instrument import AnyGrid
from deepsep.sky.maps import TargetComponent
from deepsep.sky.pixels import compute_robust_std

# In standard deviations, both for a detection of the signal and for its absence from one file.
_MIN_SIGNIFICANCE = 4.0

# A wrong unit is a factor of 1000 or more. A poor method may lose most of the signal, but none
# amplifies it.
_SLOPE_LIMITS = (0.003, 3.0)

_CLIP_SIGMAS = 10.0
_MAX_MULTIPOLE = 3000
_MIN_BEAM_WINDOW = 0.05
_BIN_COUNT = 16


class SignalMatch(NamedTuple):
    """Sums over multipole bins, from the powers C (candidate), E (expected) and X (cross).

    With N real modes in a bin, `cross` is ``sum(N X / C)``, `variance` is ``sum(N E / C)``, and
    `unit_cross` is the mean of `cross` for a slope of 1. The weight 1 / C suppresses the scales on
    which noise or foregrounds dominate a poor map.
    """

    cross: float
    variance: float
    unit_cross: float
    mode_count: float

    @property
    def significance(self) -> float:
        """The detection significance in sigma: standard normal if the maps are independent."""
        return self.cross / self.variance**0.5 if self.variance else 0

    @property
    def slope(self) -> float:
        """The regression slope of the candidate on the expected map."""
        return self.cross / self.unit_cross


def _prepare_map(values: np.ndarray, target: TargetComponent) -> np.ndarray:
    """Subtract the median and set NaN to 0. In a CMB map, clip outliers, which are foregrounds."""
    valid_values = values[~np.isnan(values)].astype(float)
    limit = _CLIP_SIGMAS * compute_robust_std(valid_values) if target == "cmb" else np.inf
    return np.nan_to_num(values - np.median(valid_values)).clip(-limit, limit)


def measure_signal_match(
    candidate: np.ndarray, expected: np.ndarray, grid: AnyGrid, target: TargetComponent
) -> SignalMatch:
    """Cross-correlate two maps of `target` with a matched filter.

    Parameters
    ----------
    candidate, expected
        Maps of shape `(pixel_count,)` on `grid`, in the same unit. `candidate` may contain NaN.
    """
    geometry, valid_fraction = grid.geometry, np.mean(~np.isnan(candidate))
    window = grid.beam.compute_window(min(geometry.lmax, _MAX_MULTIPOLE))
    lmax = int(np.flatnonzero(window > _MIN_BEAM_WINDOW)[-1])
    candidate_modes, expected_modes = (
        geometry.analyze_maps(_prepare_map(values, target), lmax, exact=False)
        for values in (candidate, expected)
    )
    # Bin 0 contains the monopole, the dipole and the modes beyond lmax, and is dropped. The other
    # bins are narrowest at low l, where spectra are steep.
    edges = np.linspace(2**0.5, (lmax + 1) ** 0.5, _BIN_COUNT + 1)
    bin_of_multipole = np.digitize(np.arange(lmax + 1) ** 0.5, edges).astype(float)
    bins = (
        geometry.filter_modes(np.ones_like(candidate_modes), bin_of_multipole)
        .real.astype(int)
        .ravel()
    )
    # On the sphere a complex mode is two real ones, and stands for m and -m.
    real_mode_counts = 1.0 + (candidate_modes.imag != 0)
    candidate_power, cross_power, expected_power, mode_count = (
        np.bincount(bins, (real_mode_counts * terms).real.ravel())[1:]
        for terms in (
            candidate_modes * candidate_modes.conj(),
            candidate_modes * expected_modes.conj(),
            expected_modes * expected_modes.conj(),
            1,
        )
    )
    weights = mode_count / np.where(candidate_power > 0, candidate_power, np.inf)
    cross, variance = float(weights @ cross_power), float(weights @ expected_power)
    return SignalMatch(cross, variance, valid_fraction * variance, mode_count.sum())


def pool_signal_matches(matches: Iterable[SignalMatch]) -> SignalMatch:
    """Combine the matches of independent skies or patches."""
    return SignalMatch(*np.sum(list(matches), axis=0))


def check_signal_matches(
    matches: Mapping[str, SignalMatch], *, expected_name: str, mismatch_fix: str
) -> None:
    """Raise `InputError` if a map is of another sky, or has a wrong sign or unit.

    A noisy map may not show the signal on its own. It is accepted if all maps together do, and if
    it is consistent with their slope.

    Parameters
    ----------
    matches
        The match of each output map of one method, by file name.
    expected_name, mismatch_fix
        For the message: what the maps are compared with, and the fix for a map of another sky.
    """
    lower, upper = _SLOPE_LIMITS
    pooled = pool_signal_matches(matches.values())
    # Mismatched maps lower the pooled slope, so the most significant map also bounds it from below.
    best_match = max(matches.values(), key=lambda match: abs(match.significance))
    excess_significance = max(0, abs(best_match.significance) - _MIN_SIGNIFICANCE)
    min_slope = (
        excess_significance * best_match.variance**0.5 / best_match.unit_cross
        if excess_significance
        else 0
    )
    for source, match in matches.items():
        is_detected = abs(match.significance) >= _MIN_SIGNIFICANCE
        if not is_detected and (
            abs(pooled.significance) < _MIN_SIGNIFICANCE
            or max(min_slope, abs(pooled.slope)) * match.unit_cross
            >= np.sign(pooled.cross) * match.cross + _MIN_SIGNIFICANCE * match.variance**0.5
        ):
            raise InputError(
                f"{source} does not match {expected_name}: their correlation is "
                f"{match.significance / match.mode_count**0.5:z.3f}, or {match.significance:z.1f} "
                f"sigma; expected at least {_MIN_SIGNIFICANCE:g} sigma. {mismatch_fix}"
            )
        slope = (match if is_detected else pooled).slope
        if not lower <= slope <= upper:
            fix = "Correct its sign." if slope < 0 else "Correct its header, or --other-unit."
            raise InputError(
                f"{source} has a slope of {slope:.3g} on {expected_name}; expected about 1 "
                f"({lower:g} to {upper:g}). {fix}"
            )
