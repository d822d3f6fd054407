"""The method under test, and the masks and bins that differ between the CMB and Compton y."""

import functools
import math
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from deepsep.sky.binned_statistics import SCALED_Y_EDGES
from deepsep.sky.geometry import compute_map_window
from deepsep.sky.instrument import AnyGrid, Instrument
from deepsep.sky.maps import SCALED_Y_UNIT, Separation, SkyMaps, TargetComponent
from deepsep.sky.responses import compute_band_response
from deepsep.sky.signal_free import build_low_foreground_mask, compute_foreground_brightness
from deepsep.spectra.bases import Basis, analyze_weighted_map, build_basis
from deepsep.spectra.config import compute_default_lmax
from deepsep.spectra.weights import (
    apodize_mask,
    build_low_sigma_mask,
    compute_default_apodization_arcmin,
)

type Separator = Callable[[SkyMaps], Separation]

# The keys of the methods in scores.json.
NETWORK, NILC, PIXEL_ILC, NOISE_FLOOR = "Network", "Needlet ILC", "Pixel ILC", "Floor"
WIENER_NILC, USER_METHOD = "Wiener-filtered NILC", "Your method"

LATITUDE_EDGES_DEG = (0, 10, 20, 30, 50, 90)
_CMB_AMPLITUDE_EDGES_UK = (-1000, -150, -75, -25, 25, 75, 150, 1000)
_MAX_MULTIPOLE_BIN_COUNT = 8


def cache_last_sky[Result](function: Callable[[SkyMaps], Result]) -> Callable[[SkyMaps], Result]:
    """Cache the result of `function` for the most recent sky, compared by identity.

    The result is released with the sky, so the cache holds at most one map of a live sky.
    """
    cache: dict[int, Result] = {}

    def call_cached(sky: SkyMaps) -> Result:
        if id(sky) not in cache:
            cache.clear()
            cache[id(sky)] = function(sky)
            weakref.finalize(sky, cache.pop, id(sky), None)
        return cache[id(sky)]

    return call_cached


# Both masks and the bandpower weights of a sky derive from this map.
get_foreground_brightness = cache_last_sky(compute_foreground_brightness)


@dataclass(frozen=True)
class ValidationTask:
    """The target component, the instrument and the output grid of a validation.

    `grid` covers the full sky for the CMB, and one flat patch for y.
    """

    target: TargetComponent
    instrument: Instrument
    grid: AnyGrid

    @functools.cached_property
    def target_sed(self) -> np.ndarray:
        """Each band's response to one unit of the target in uK_CMB, of shape ``(band_count,)``."""
        return compute_band_response(self.target, self.instrument)

    @property
    def unit_suffix(self) -> str:
        """The suffix of the ``scores.json`` keys whose values are in map units."""
        return "_uk" if self.target == "cmb" else ""

    @property
    def amplitude_edges(self) -> tuple[float, ...]:
        """The edges of the bins of true signal amplitude, in uK_CMB or y."""
        if self.target == "cmb":
            return _CMB_AMPLITUDE_EDGES_UK
        return tuple(SCALED_Y_UNIT * edge for edge in SCALED_Y_EDGES)

    @functools.cached_property
    def multipole_edges(self) -> tuple[int, ...]:
        """The edges of up to 8 multipole bins, from 2 to nearly the default lmax of a spectrum."""
        geometry = self.grid.geometry
        window = compute_map_window(self.grid.beam, geometry, geometry.lmax)
        lmax = compute_default_lmax(geometry, window**2.5)
        # Twice the fundamental multipole of the map, so that the first bin contains modes.
        min_width = 2 * math.tau / math.sqrt(geometry.size * geometry.pixel_sr)
        fractions = np.linspace(0, 1, _MAX_MULTIPOLE_BIN_COUNT + 1)[1:] ** 1.7
        edges = (lmax * fractions).astype(int).tolist()
        return (2, *sorted({edge for edge in edges[:-1] if edge > 2 + min_width}), lmax + 1)

    def compute_score_mask(self, sky: SkyMaps) -> np.ndarray:
        """Compute the Boolean mask of the pixels that are scored.

        For the CMB it is the low-foreground mask. For y it keeps every valid pixel, because a
        false cluster is an error wherever it lies.
        """
        if self.target == "y":
            return sky.valid
        return build_low_foreground_mask(sky, brightness=get_foreground_brightness(sky))

    def compute_apodized_mask(self, sky: SkyMaps) -> np.ndarray:
        """Compute pixel weights for spectra: a smoothed version of the score mask, apodized."""
        mask, geometry = sky.valid, sky.geometry
        if self.target == "cmb":
            smooth_mask = build_low_sigma_mask(get_foreground_brightness(sky), mask, geometry)
            mask = smooth_mask if smooth_mask.any() else mask
        apodization_arcmin = compute_default_apodization_arcmin(geometry, self.grid.fwhm_arcmin)
        return apodize_mask(mask, geometry, apodization_arcmin)


@dataclass(frozen=True)
class MethodUnderTest:
    """A separator and its key in ``scores.json``.

    `dropout_sampler` yields Monte Carlo dropout samples of the map, if the method has them.
    """

    name: str
    separator: Separator
    dropout_sampler: Callable[[SkyMaps], Iterable[np.ndarray]] | None = None


class BinnedPower:
    """Cross-power of maps of one sky in the task's multipole bins, within its apodized mask.

    The power is normalized so that the bins sum to the weighted mean product of the two maps, apart
    from multipoles outside the bins.
    """

    def __init__(self, task: ValidationTask, sky: SkyMaps) -> None:
        self.weights, self.edges = task.compute_apodized_mask(sky), task.multipole_edges
        self._basis: Basis = build_basis(sky.geometry, self.edges[-1] - 1)
        self._effective_area_sr = np.sum(self.weights**2) * sky.geometry.pixel_sr

    def compute_modes(self, values: np.ndarray) -> np.ndarray:
        """Compute the harmonic modes of the weighted map, treating NaN as 0."""
        return analyze_weighted_map(self._basis, np.nan_to_num(values), self.weights)

    def compute_cross_power(self, first_modes: np.ndarray, second_modes: np.ndarray) -> np.ndarray:
        """Compute the cross-power in squared map units, of shape ``(bin_count,)``."""
        power = self._basis.compute_cross_power(first_modes, second_modes)
        return np.add.reduceat(power, self.edges[:-1]) / self._effective_area_sr

    def compute_auto_power(self, modes: np.ndarray) -> np.ndarray:
        """Compute the cross-power of `modes` with themselves."""
        return self.compute_cross_power(modes, modes)
