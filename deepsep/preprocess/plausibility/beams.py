"""Checks of a map's beam against its power spectrum.

The beam is checked if a header states it or if it is assumed from the instrument, and never if the
user gave it. Each statistic is one-sided, so that noise and foregrounds cannot trigger it.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from deepsep.runtime.errors import InputError
from deepsep.sky.beams import ARCMIN, Beam
from deepsep.sky.fiducial import compute_fiducial_c_ell
from deepsep.sky.instrument import Band
from deepsep.sky.maps import RawMap, TargetComponent
from deepsep.sky.row_spectra import RowSegments, select_segments

_BIN_RATIO = 1.35
_MIN_MODE_COUNT = 40
_MAX_CMB_MULTIPOLE = 1000  # above it, sources and the CIB are comparable to the CMB
_MIN_BEAM_POWER = 0.04  # B_l^2 down to which the CMB is compared with the fiducial spectrum
_CMB_DOMINATED_GHZ = (55, 230)
_MIN_DUST_DOMINATED_GHZ = 500
_REGION_COUNT = 4  # an excess must appear in each of these parts of the map

# Limits on measured over expected power, at high relative to low multipoles.
_MIN_POWER_RATIO, _MAX_POWER_RATIO = 0.3, 2.0

# Interpolation from other pixels smooths a map by up to this fraction of its beam.
_RESAMPLING_BEAM_FRACTION = 0.65
_PIXEL_WINDOW_FRACTION = 0.8  # FWHM of the equivalent Gaussian, over the pixel spacing


class _SlopeLimit(NamedTuple):
    """The factor by which a regression slope may grow from large scales to `max_multipole`."""

    max_ratio: float
    max_multipole: int
    is_cmb: bool = True  # the slope tends to 1 wherever foregrounds fade


_CMB_SLOPE = _SlopeLimit(1.1, 800)
_LOW_FREQUENCY_SLOPE = _SlopeLimit(1.4, 300)  # radio sources in the partner raise the slope
_DUST_SLOPE = _SlopeLimit(2.2, _MAX_CMB_MULTIPOLE, is_cmb=False)


@dataclass(frozen=True)
class _SampledMap:
    """A map's beam and its 1-D Fourier modes `(segment, harmonic)` along pixel rows."""

    raw: RawMap
    beam: Beam
    segments: RowSegments
    modes: np.ndarray
    band: Band | None = None

    @property
    def label(self) -> str:
        return (
            f"band {self.band.name} ({self.raw.source})" if self.band else f"map {self.raw.source}"
        )

    @cached_property
    def power(self) -> np.ndarray:
        return np.abs(self.modes) ** 2

    @cached_property
    def window(self) -> np.ndarray:
        return self.beam.compute_window(len(compute_fiducial_c_ell()) - 1)

    def measure_power(self, multipole: float) -> float:
        """Measure the median row power near `multipole`; NaN if the segments do not resolve it."""
        in_bin = _select_bin(self.segments, multipole)
        return float(np.median(self.power[in_bin])) if in_bin.sum() > _MIN_MODE_COUNT else math.nan

    def build_error(self, evidence: str, partner: _SampledMap | None = None) -> InputError:
        origin = (
            "states no beam, and the instrument's is"
            if self.raw.fwhm_arcmin is None
            else f"has the header keyword {self.raw.beam_keyword}, which is read as a beam of"
        )
        bands = [sampled.band for sampled in (self, partner) if sampled and sampled.band]
        flags = " or ".join(f"--fwhm {band.name}=ARCMIN" for band in bands) or "--fwhm ARCMIN"
        return InputError(
            f"The {self.label} {origin} {self.beam.fwhm_arcmin:.4g} arcmin, but {evidence}. Give "
            f"the map's FWHM in arcmin with {flags}."
        )


def check_map_beam(
    raw: RawMap, values: np.ndarray, valid: np.ndarray, beam: Beam, *, target: TargetComponent
) -> None:
    """Reject a beam from a header or an instrument if the map's power spectrum contradicts it.

    Parameters
    ----------
    raw
        Its `fwhm_arcmin` is None if `beam` is assumed. If it is set and `beam_keyword` is not, the
        user gave the beam and nothing is checked.
    values, valid
        Shape `(raw.geometry.size,)`: the map in uK_CMB or in y, and the mask of pixels to use.
    beam
        The beam under test.
    target
        The map's component. Only a CMB map is compared with the fiducial spectrum.
    """
    if _is_beam_checked(raw) and (
        segments := select_segments(valid, raw.geometry, raw.frame or "G")
    ):
        sampled = _SampledMap(raw, beam, segments, segments.compute_modes(values))
        _check_beam_scale(sampled, target)
        if target == "cmb":
            _check_power_deficit(sampled)
            # A beam far too wide leaves no bin to test. An excess over a narrower one rejects it.
            for width_factor in np.geomspace(1, 1 / 16, 9):
                _check_power_excess(sampled, sampled, width_factor)


def check_band_beams(
    bands: Sequence[Band],
    raw_maps: Sequence[RawMap],
    beams: Sequence[Beam],
    maps: Sequence[np.ndarray],
    valid_masks: Sequence[np.ndarray],
) -> None:
    """Reject band beams that the CMB common to the bands contradicts.

    All sequences have one entry per band. `maps` are in uK_CMB on each band's own geometry, and
    bands of one geometry have the same `valid_masks` entry.
    """
    for geometry in dict.fromkeys(raw.geometry for raw in raw_maps if _is_beam_checked(raw)):
        indices = [index for index, raw in enumerate(raw_maps) if raw.geometry == geometry]
        segments = select_segments(
            valid_masks[indices[0]], geometry, raw_maps[indices[0]].frame or "G"
        )
        if segments is None:
            continue
        group = [
            _SampledMap(raw_maps[i], beams[i], segments, segments.compute_modes(maps[i]), bands[i])
            for i in indices
        ]
        for sampled in (sampled for sampled in group if _is_beam_checked(sampled.raw)):
            _check_beam_scale(sampled, "cmb")
            _check_power_deficit(sampled)
        for sampled, partner in itertools.permutations(group[::-1], 2):
            if _is_beam_checked(sampled.raw):
                _check_band_pair(sampled, partner)


def _check_band_pair(sampled: _SampledMap, partner: _SampledMap) -> None:
    """Run the two-band checks that apply to the dominant component at these frequencies."""
    assert sampled.band
    assert partner.band
    ghz, partner_ghz = sampled.band.ghz, partner.band.ghz
    low_ghz, high_ghz = _CMB_DOMINATED_GHZ
    if ghz < high_ghz and low_ghz < partner_ghz < high_ghz:
        if ghz > low_ghz:
            _check_power_excess(sampled, partner)
        _check_relative_amplitude(sampled, partner, _CMB_SLOPE)
    elif partner_ghz <= low_ghz < ghz < high_ghz:
        _check_relative_amplitude(sampled, partner, _LOW_FREQUENCY_SLOPE)
    elif min(ghz, partner_ghz) > _MIN_DUST_DOMINATED_GHZ:
        _check_relative_amplitude(sampled, partner, _DUST_SLOPE)


def _is_beam_checked(raw: RawMap) -> bool:
    """Test whether the beam is the instrument's or a header's, and not the user's."""
    return raw.fwhm_arcmin is None or bool(raw.beam_keyword and raw.fwhm_arcmin)


def _select_bin(segments: RowSegments, multipole: float) -> np.ndarray:
    """Return the `(segment, harmonic)` mask of the logarithmic bin centered on `multipole`."""
    return np.abs(np.log(segments.multipoles / multipole)) < math.log(_BIN_RATIO) / 2


def _iterate_bins(
    segments: RowSegments, beam_power: np.ndarray, max_multipole: float
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the center and the `(segment, harmonic)` mask of each well-sampled logarithmic bin."""
    multipoles = segments.multipoles
    beam_limit = np.count_nonzero(beam_power > _MIN_BEAM_POWER)
    upper = min(max_multipole, float(beam_limit), _MAX_CMB_MULTIPOLE)
    while (lower := upper / _BIN_RATIO) >= multipoles[:, 0].max():
        if segments.area_sr * (upper**2 - lower**2) / (4 * math.pi) < _MIN_MODE_COUNT:
            return
        yield round(math.sqrt(lower * upper)), (multipoles > lower) & (multipoles <= upper)
        upper = lower


def _compute_segment_means(values: np.ndarray, in_bin: np.ndarray) -> np.ndarray:
    return np.sum(values, axis=1, where=in_bin) / in_bin.sum(axis=1).clip(1)


def _compute_region_medians(segment_values: np.ndarray) -> np.ndarray:
    """Compute the median, which ignores bright sources, in each region of adjacent segments."""
    return np.array([np.median(part) for part in np.array_split(segment_values, _REGION_COUNT)])


def _check_beam_scale(sampled: _SampledMap, target: TargetComponent) -> None:
    """Reject a stated beam in the wrong unit, without a model of the sky.

    Far beyond the beam's band limit a map contains only noise, which is nearly white. In a y map
    the beam smooths the noise too, so its power must fall at the band limit and not far below it.
    """
    fwhm_arcmin, nyquist = sampled.beam.fwhm_arcmin, sampled.segments.nyquist_multipole
    if sampled.raw.fwhm_arcmin is None:
        return
    measure_power = sampled.measure_power
    band_limit = math.sqrt(8 * math.log(2) * math.log(1e4)) / (fwhm_arcmin * ARCMIN)  # B^2 = 1e-4
    multipole = max(10 * band_limit, sampled.segments.multipoles[:, 1].max())
    if target == "y" and measure_power(band_limit) > 0.03 * measure_power(band_limit / 3):
        multipole = band_limit
    if measure_power(multipole) > 100 * measure_power(0.85 * nyquist):
        raise sampled.build_error(
            f"the map has structure at l = {multipole:.0f}, which that beam removes"
        )
    multipole = min(band_limit / 60, 0.85 * nyquist)  # the band limit if the value is in degrees
    is_subpixel = band_limit > 10 * nyquist
    if (
        target == "y"
        and is_subpixel
        and measure_power(multipole) < 0.01 * measure_power(multipole / 3)
    ):
        raise sampled.build_error(f"the map is smoothed to no power at l = {multipole:.0f}")


def _is_steepening(sampled: _SampledMap, multipoles: list[int]) -> bool:
    """Test whether the deconvolved spectrum steepens, as under a beam and unlike a power law."""
    if len(multipoles) < 3:
        return True
    segments, ell = sampled.segments, np.arange(len(sampled.window)).clip(1)
    ratio = sampled.power / segments.project_spectrum(ell**-2.5 * sampled.window**2)
    nodes = np.geomspace(min(multipoles), max(multipoles), 3)
    log_ratios = [np.log(np.mean(ratio, where=_select_bin(segments, node))) for node in nodes]
    slopes = np.diff(log_ratios) / np.diff(np.log(nodes))
    return bool(slopes[1] < slopes[0] - 1)


def _check_power_deficit(sampled: _SampledMap) -> None:
    """Reject too narrow a beam: a map that contains the CMB has at least its power."""
    segments, c_ell = sampled.segments, compute_fiducial_c_ell()
    nyquist = segments.nyquist_multipole
    pixel_arcmin = math.pi / nyquist / ARCMIN
    resampling_arcmin = math.hypot(
        _RESAMPLING_BEAM_FRACTION * sampled.beam.fwhm_arcmin,
        _PIXEL_WINDOW_FRACTION * pixel_arcmin,
    )
    window = sampled.window * Beam(fwhm_arcmin=resampling_arcmin).compute_window(len(c_ell) - 1)
    lower_bound = segments.project_spectrum((c_ell * window**2)[: round(nyquist)])
    ratios = {
        multipole: np.mean(sampled.power / lower_bound, where=in_bin)
        for multipole, in_bin in _iterate_bins(segments, sampled.window**2, 0.8 * nyquist)
    }
    if len(ratios) < 2 or (large_scale_ratio := ratios[min(ratios)]) < 0.3:  # no CMB
        return
    min_ratio = _MIN_POWER_RATIO * min(1, large_scale_ratio)
    if multipole := min((ell for ell, ratio in ratios.items() if ratio < min_ratio), default=0):
        if not _is_steepening(sampled, [ell for ell in ratios if ell <= multipole]):
            return
        # A sharp cut in l, unlike a beam, leaves no power just above it.
        power_above = sampled.measure_power(min(1.5 * multipole, 0.9 * nyquist))
        if power_above > 1e-3 * sampled.measure_power(multipole / _BIN_RATIO):
            raise sampled.build_error(
                f"its power at l = {multipole} is only {ratios[multipole]:.2g} of the CMB's with "
                "that beam, so the map is smoother"
            )


def _check_power_excess(
    sampled: _SampledMap, partner: _SampledMap, width_factor: float = 1
) -> None:
    """Reject too wide a beam: noise-free power that matches the CMB at low l cannot rise.

    The cross-power of two bands has no noise bias. A map that is its own partner has its white
    noise level subtracted. `width_factor` scales the FWHM of the beams under test.
    """
    segments = sampled.segments
    beam_power = np.abs(sampled.window * partner.window) ** width_factor**2
    nyquist = segments.nyquist_multipole
    if beam_power[min(round(nyquist), len(beam_power) - 1)] > 0.2:  # the map may be aliased
        return
    power = (sampled.modes * partner.modes.conj()).real
    if partner is sampled:
        power = power - np.mean(power, where=segments.multipoles >= 0.9 * nyquist)
    ratio = power / segments.project_spectrum(compute_fiducial_c_ell() * beam_power)
    ratios = {
        multipole: _compute_region_medians(_compute_segment_means(ratio, in_bin))
        for multipole, in_bin in _iterate_bins(segments, beam_power, min(0.8 * nyquist, 600))
    }
    if len(ratios) < 2 or not 0.3 < (large_scale_ratio := ratios[min(ratios)].mean()) < 2:
        return
    multipole = max(ratios)
    if ratios[multipole].min() > _MAX_POWER_RATIO * max(1, large_scale_ratio):
        raise sampled.build_error(
            f"its power at l = {multipole} is over {ratios[multipole].min():.2g} times the "
            "CMB's with that beam, so the map is sharper"
        )


def _check_relative_amplitude(
    sampled: _SampledMap, partner: _SampledMap, limit: _SlopeLimit
) -> None:
    """Reject a band that is smoother, relative to another, than their beams imply.

    Where one component dominates, the regression slope of the partner on the band follows the
    ratio of their beams, free of cosmic variance. Noise in the band only lowers the slope.
    """
    segments, c_ell = sampled.segments, compute_fiducial_c_ell()
    cross_power = (sampled.modes * partner.modes.conj()).real
    cross_ratio = cross_power / segments.project_spectrum(c_ell * sampled.window * partner.window)
    auto_ratio = sampled.power / segments.project_spectrum(c_ell * sampled.window**2)
    max_multipole = min(0.8 * segments.nyquist_multipole, limit.max_multipole)
    slopes = {
        multipole: _compute_region_medians(
            _compute_segment_means(cross_ratio, in_bin)
            / _compute_segment_means(auto_ratio, in_bin).clip(1e-30)
        )
        for multipole, in_bin in _iterate_bins(segments, sampled.window**2, max_multipole)
    }
    if len(slopes) < 2:
        return
    multipole, large_scale_slope = max(slopes), slopes[min(slopes)].mean()
    if not limit.is_cmb and large_scale_slope > 0:
        expected_slope = slopes[min(slopes)].max()
    elif 0.5 < large_scale_slope < 1.2:
        expected_slope = max(1, large_scale_slope)
    else:
        return
    # The scatter between regions bounds the sampling error that a noisy partner adds.
    ratios = slopes[multipole] / expected_slope
    if ratios.min() > limit.max_ratio and ratios.mean() - 4 * ratios.std(ddof=1) > 1:
        raise sampled.build_error(
            f"at l = {multipole} the amplitude in the {partner.label} is {ratios.mean():.3g} "
            "times the value that the two beams imply, so one of them is wrong",
            partner,
        )
