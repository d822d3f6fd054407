"""Detection of swapped band labels and wrong units from the inter-band covariance.

Maps are rejected only if they fit `BandModel` poorly and a specific correction restores the fit.
Emission or systematics that the model lacks fit poorly under every labeling, and are accepted.
"""

import functools
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from deepsep.preprocess.header_checks import get_map_beam
from deepsep.preprocess.observed_map import ObservedMap
from deepsep.preprocess.plausibility.band_covariance import BandCovariance, BandModes
from deepsep.preprocess.plausibility.band_model import BandModel
from deepsep.runtime.errors import InputError
from deepsep.sky.instrument import Band
from deepsep.sky.maps import RawMap
from deepsep.sky.units import compute_uk_cmb_per_unit

log = logging.getLogger(__name__)

# A correction must lower chi^2 by this amount for each two bands that it changes, and to this
# fraction of its value.
_MIN_IMPROVEMENT = 18.0
_MAX_MISFIT_RATIO = 0.25
# Smaller factors are within the calibration errors that real maps can have.
_MIN_UNIT_FACTOR = 1.09
_MIN_GAIN_FACTOR = 1.2  # rises as frequency / 200 GHz, where the dust's SED is the only reference
_GROUP_SIZE = 9  # more bands are tested in overlapping groups, since the cost grows steeply
_FINALIST_COUNT = 4
# Between these frequencies the foregrounds are faintest, so band keywords override the fit.
_FOREGROUND_MINIMUM_GHZ = (50, 120)


class Correction(NamedTuple):
    """A relabeling: band `j` is `gains[j]` times the map that was given as band `order[j]`."""

    order: np.ndarray
    gains: np.ndarray

    @property
    def changed_indices(self) -> np.ndarray:
        """The indices of the bands that the correction moves or rescales."""
        return np.flatnonzero((self.order != np.arange(len(self.order))) | (self.gains != 1))


class LabelSearch:
    """A greedy search for the correction that minimizes the chi^2 of `BandModel`.

    `raw_maps`, `bands` and `modes` list the bands as labeled, in order of frequency.
    """

    def __init__(self, raw_maps: Sequence[RawMap], bands: Sequence[Band], modes: BandModes) -> None:
        self.raw_maps, self.bands, self.modes = raw_maps, bands, modes
        self.identity = Correction(np.arange(len(bands)), np.ones(len(bands)))
        self.covariances = modes.measure_covariances(
            list(map(get_map_beam, raw_maps, bands, strict=True))
        )
        self.model = BandModel(bands, len(self.covariances))
        self.misfits = [self.model.compute_misfit(covariance) for covariance in self.covariances]

    @functools.cached_property
    def unit_conversions(self) -> np.ndarray:
        """The factors (map, band) that rescale a map in uK_CMB if it belongs to another band."""
        units = [str(raw.unit) for raw in self.raw_maps]
        factors = {
            unit: [compute_uk_cmb_per_unit(unit, band) for band in self.bands]
            for unit in set(units)
        }
        matrix = np.array([factors[unit] for unit in units])
        return matrix / matrix.diagonal()[:, None]

    def find_correction(self) -> tuple[Correction, float, float] | None:
        """Return the best correction and chi^2 before and after it, if it is significant."""
        initial_misfit = sum(self.misfits)
        if not initial_misfit > _MIN_IMPROVEMENT:
            return None
        best, misfit = self.identity, initial_misfit
        candidates = [*self._propose_orders(), *self._propose_gains()]
        for _ in self.bands:
            finalists = sorted(candidates, key=self._estimate_misfit)[:_FINALIST_COUNT]
            scores = [(self._compute_misfit(candidate), candidate) for candidate in finalists]
            candidate_misfit, candidate = min(
                scores, key=lambda score: score[0] + len(score[1].changed_indices)
            )
            if not candidate_misfit < misfit - _MIN_IMPROVEMENT * max(
                1, len(candidate.changed_indices) / 2
            ):
                break
            best, misfit = candidate, candidate_misfit
            if misfit < _MIN_IMPROVEMENT or np.any(best.gains != 1):
                break
            candidates = list(self._propose_swaps(best))
        if not misfit < _MAX_MISFIT_RATIO * initial_misfit:
            return None
        if np.any(best.gains != 1):  # a simulation without a CMB may fit as well as given
            without_cmb = (
                covariance._replace(min_cmb_variance=0) for covariance in self.covariances
            )
            if sum(map(self.model.compute_misfit, without_cmb)) < misfit + _MIN_IMPROVEMENT / 2:
                return None
        return best, initial_misfit, misfit

    def _propose_swaps(self, start: Correction) -> Iterator[Correction]:
        for first, second in itertools.combinations(range(len(self.bands)), 2):
            order = start.order.copy()
            order[[first, second]] = order[[second, first]]
            yield start._replace(order=order)

    def _propose_orders(self) -> Iterator[Correction]:
        """Yield swaps, shifts of a run of bands, the reverse and the alphabetical order."""
        yield from self._propose_swaps(self.identity)
        indices = self.identity.order
        orders = [indices[::-1], np.argsort(np.argsort([band.name for band in self.bands]))]
        orders += [np.roll(indices, shift) for shift in range(2, len(indices) - 1)]
        for start, stop in itertools.combinations(range(len(indices) + 1), 2):
            for shift in (1, -1) if stop - start > 2 else ():
                shifted = np.roll(indices[start:stop], shift)
                orders.append(np.concatenate([indices[:start], shifted, indices[stop:]]))
        yield from (self.identity._replace(order=order) for order in orders)

    def _propose_gains(self) -> Iterator[Correction]:
        """Yield K_RJ for K_CMB and the reverse, and each band's regression on the others."""
        rayleigh_jeans = np.array([compute_uk_cmb_per_unit("uK_RJ", band) for band in self.bands])
        if rayleigh_jeans.max() > _MIN_UNIT_FACTOR:
            yield from (self.identity._replace(gains=rayleigh_jeans**sign) for sign in (1, -1))
        for index, band in enumerate(self.bands):
            gains = [rayleigh_jeans[index] ** sign for sign in (1, -1)]
            gains = gains if gains[0] > _MIN_UNIT_FACTOR else []
            min_log_gain = np.log(max(_MIN_GAIN_FACTOR, 1 + 5 * band.gain_error, band.ghz / 200))
            gains += [
                gain for gain in self._regress_gain(index) if abs(np.log(abs(gain))) > min_log_gain
            ]
            for gain in gains:
                yield self.identity._replace(gains=np.where(self.identity.order == index, gain, 1))

    def _regress_gain(self, index: int) -> list[float]:
        """Estimate the gain that gives a band the CMB amplitude of the others' ILC."""
        gains = []
        for indices, matrix, *_ in self.covariances:
            others = indices != index
            if 2 <= others.sum() < len(indices):
                covariance = matrix[np.ix_(others, others)]
                covariance = covariance + 1e-3 * np.diag(covariance.diagonal())
                weights = np.linalg.lstsq(covariance, np.ones(others.sum()))[0]
                if cross := matrix[~others][0, others] @ weights:
                    gains.append(1 / cross)
        return gains[:2]

    def _apply_correction(
        self, correction: Correction, covariance: BandCovariance
    ) -> BandCovariance:
        """Apply the order, the gains and the unit conversions of `correction` to a covariance."""
        new_indices = np.flatnonzero(np.isin(correction.order, covariance.indices))
        old_indices = correction.order[new_indices]
        rows = np.searchsorted(covariance.indices, old_indices)
        gains = correction.gains[new_indices] * self.unit_conversions[old_indices, new_indices]
        permuted = covariance.select_rows(rows)
        return permuted._replace(
            indices=new_indices, matrix=permuted.matrix * np.outer(gains, gains)
        )

    def _compute_misfit(self, correction: Correction) -> float:
        """Compute chi^2 after `correction`. A map that states no beam takes its new band's."""
        new_bands = [self.bands[index] for index in np.argsort(correction.order)]
        beams = list(map(get_map_beam, self.raw_maps, new_bands, strict=True))
        covariances = self.modes.measure_covariances(beams)
        return sum(
            self.model.compute_misfit(self._apply_correction(correction, covariance))
            for covariance in covariances
        )

    def _estimate_misfit(self, correction: Correction) -> float:
        """Estimate chi^2 after `correction` from the worst covariance and the last one.

        The change of beams is approximated by a gain.
        """
        total = 0.0
        is_beam_assumed = np.array([raw.fwhm_arcmin is None for raw in self.raw_maps])
        for index in {int(np.argmax(self.misfits)), len(self.misfits) - 1}:
            original = self.covariances[index]
            corrected = self._apply_correction(correction, original)
            if np.array_equal(corrected.indices, original.indices):
                log_gains = corrected.log_windows - original.log_windows
                gains = np.exp(is_beam_assumed[correction.order[original.indices]] * log_gains)
                corrected = corrected._replace(matrix=corrected.matrix * np.outer(gains, gains))
            else:  # a band of another resolution enters, so only the others can be tested
                rows = np.flatnonzero(np.isin(corrected.indices, original.indices))
                corrected = corrected.select_rows(rows)
            if len(corrected.indices) > 1:
                total += self.model.compute_misfit(corrected, is_coarse=True)
        return total


def _describe_correction(
    correction: Correction, raw_maps: Sequence[RawMap], bands: Sequence[Band], evidence: str
) -> str:
    changed_indices = correction.changed_indices
    names = [f"{bands[index].name} ({raw_maps[index].source})" for index in changed_indices]
    if np.all(correction.gains == 1):
        moves = (
            f"{bands[correction.order[j]].name} is band {bands[j].name}" for j in changed_indices
        )
        return (
            f"Bands {', '.join(names[:-1])} and {names[-1]} look swapped: the maps fit the spectra "
            f"of the CMB and the foregrounds only if the one given as {', '.join(moves)} "
            f"({evidence}). Correct each BAND=FILE."
        )
    band, gain = bands[changed_indices[-1]], correction.gains[changed_indices[-1]]
    rayleigh_jeans = compute_uk_cmb_per_unit("uK_RJ", band)
    cause = "."
    if np.isclose(abs(np.log(abs(gain))), np.log(rayleigh_jeans), rtol=0.15) and gain > 0:
        actual_unit, stated_unit = ("K_RJ", "K_CMB")[:: 1 if gain > 1 else -1]
        cause = f", as for a map in {actual_unit} that is labeled {stated_unit}."
    factors = ", ".join(f"{gain:.3g}" for gain in correction.gains[changed_indices])
    return (
        f"Band {', '.join(names)} has the amplitude of the CMB and the foregrounds in the other "
        f"bands only if it is multiplied by {factors} ({evidence}){cause} Its unit looks wrong: "
        f"it was read as {raw_maps[changed_indices[-1]].unit}. Correct the header, or give "
        f"--unit {band.name}=UNIT."
    )


def _is_confirmed_by_headers(
    correction: Correction, raw_maps: Sequence[RawMap], bands: Sequence[Band]
) -> bool:
    low, high = _FOREGROUND_MINIMUM_GHZ
    return bool(np.all(correction.gains == 1)) and all(
        raw_maps[index].band and low < bands[index].ghz < high
        for index in correction.changed_indices
    )


def check_band_labels(
    raw_maps: Sequence[RawMap], bands: Sequence[Band], maps: Sequence[ObservedMap], frame: str
) -> None:
    """Reject maps that fit `BandModel` significantly better with other band labels or units.

    Parameters
    ----------
    raw_maps, bands, maps
        One entry per band: the input map, the band, and the map in uK_CMB at its input beam.
    frame
        The frame of the geometries' vectors.

    Raises
    ------
    InputError
        If such a correction exists. The message names the bands and the correction.
    """
    by_frequency = np.argsort([band.ghz for band in bands], kind="stable")
    for start in range(0, max(1, len(bands) - _GROUP_SIZE // 2), _GROUP_SIZE // 2 + 1):
        group = by_frequency[max(0, min(start, len(bands) - _GROUP_SIZE)) :][:_GROUP_SIZE]
        group_raw_maps, group_bands = [raw_maps[i] for i in group], [bands[i] for i in group]
        beams = list(map(get_map_beam, group_raw_maps, group_bands, strict=True))
        modes = BandModes([maps[i] for i in group], beams, frame)
        if result := LabelSearch(group_raw_maps, group_bands, modes).find_correction():
            correction, initial_misfit, corrected_misfit = result
            evidence = f"chi-squared {corrected_misfit:.0f}, against {initial_misfit:.0f} as given"
            if not _is_confirmed_by_headers(correction, group_raw_maps, group_bands):
                raise InputError(
                    _describe_correction(correction, group_raw_maps, group_bands, evidence)
                )
            names = " and ".join(group_bands[index].name for index in correction.changed_indices)
            log.warning("Keeping the header labels of bands %s, which fit better swapped.", names)
