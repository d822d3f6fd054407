"""The stored settings of a bandpower estimate, their defaults, and the cache of the estimator."""

import functools
import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from deepsep.options.spectrum import CouplingEngine, EstimatorOptions
from deepsep.runtime.errors import InputError, InsufficientSkyError
from deepsep.sky.geometry import Geometry, require_sphere
from deepsep.sky.plane import Plane
from deepsep.spectra.estimator import (
    ALIASING_ONSET,
    BandpowerDefinition,
    BandpowerEstimator,
)
from deepsep.spectra.weights import (
    apodize_mask,
    build_low_sigma_mask,
    compute_default_apodization_arcmin,
    compute_sigma_weights,
)

MAX_SPHERE_LMAX = 8192  # the coupling matrices then take 3 GB
MAX_DEFAULT_SPHERE_LMAX = 6000

_PETROFF_BIN_WIDTH = 33
_MIN_PIXEL_COUNT = 12
# Limits on the instrument window W_l. Below the first, leakage and rounding errors dominate.
_MIN_WINDOW_AT_DEFAULT_LMAX = 1e-4
_MIN_WINDOW_AT_REQUESTED_LMAX = 1e-12


@dataclass(frozen=True)
class _HashedArray:
    """An array that compares by content, as a cache key."""

    array: np.ndarray = field(compare=False)
    digest: bytes

    @classmethod
    def from_array(cls, array: np.ndarray) -> Self:
        return cls(array, hashlib.sha256(np.ascontiguousarray(array).data).digest())


@functools.lru_cache(1)
def _apodize_mask_cached(mask: _HashedArray, geometry: Geometry, width_arcmin: float) -> np.ndarray:
    return apodize_mask(mask.array, geometry, width_arcmin)


# The correction of Petroff et al. alternates between a weighted and a full-sky estimator.
@functools.lru_cache(2)
def _build_estimator_cached(
    weights: _HashedArray, geometry: Geometry, definition: BandpowerDefinition
) -> BandpowerEstimator:
    return BandpowerEstimator(geometry, weights.array, definition)


def _find_last_ell_above(window: np.ndarray, threshold: float, lmax: int) -> int:
    return int(np.flatnonzero(window[: lmax + 1] > threshold)[-1])


def compute_default_lmax(geometry: Geometry, instrument_window: np.ndarray) -> int:
    """Compute the highest l at which W_l exceeds 1e-4 and aliasing is negligible.

    The aliasing limit is 2.1 nside (at most 6000) on the sphere, and 0.8 times the Nyquist
    multipole in an image.
    """
    if isinstance(geometry, Plane):
        lmax = int(0.8 * 10800 / max(geometry.step_arcmin))
    else:
        lmax = min(int(ALIASING_ONSET * require_sphere(geometry).nside), MAX_DEFAULT_SPHERE_LMAX)
    return _find_last_ell_above(instrument_window, _MIN_WINDOW_AT_DEFAULT_LMAX, lmax)


class EstimatorConfig(EstimatorOptions):
    """The pixel weighting, the bins and the estimator, as stored with a model's bias correction.

    The fields are the keywords of `deepsep.power_spectrum` with the same names. None selects a
    default that depends on the geometry, the mask and the beam.
    """

    @property
    def needs_sigma(self) -> bool:
        """Whether the pixel weights depend on the uncertainty map."""
        return self.weights != "uniform" or self.sigma_max is not None

    def resolve_apodization_arcmin(self, geometry: Geometry, fwhm_arcmin: float) -> float:
        """Return `apodize_arcmin`, or its default for this geometry and beam."""
        if self.apodize_arcmin is None:
            return compute_default_apodization_arcmin(geometry, fwhm_arcmin)
        return self.apodize_arcmin

    def compute_pixel_weights(
        self, valid: np.ndarray, sigma: np.ndarray | None, geometry: Geometry, fwhm_arcmin: float
    ) -> np.ndarray:
        """Apply the cuts on `sigma` to a mask, apodize it, and multiply it by the sigma weights.

        Parameters
        ----------
        valid
            The boolean mask, of shape ``(geometry.size,)`` like the result.
        sigma
            The uncertainty map. It is required if `needs_sigma`.
        geometry, fwhm_arcmin
            The pixelization and the beam, which set the default apodization width.
        """
        sigma_weights: np.ndarray | float = 1.0
        if self.needs_sigma:
            assert sigma is not None
            valid = valid & (sigma > 0) & (sigma <= (self.sigma_max or np.inf))
            if self.weights == "quiet" and valid.any():
                valid = build_low_sigma_mask(sigma, valid, geometry)
            if valid.any():
                sigma_weights = compute_sigma_weights(self.weights, sigma, valid)
        width_arcmin = self.resolve_apodization_arcmin(geometry, fwhm_arcmin)
        apodized = _apodize_mask_cached(_HashedArray.from_array(valid), geometry, width_arcmin)
        return sigma_weights * apodized

    def _resolve_lmax(self, geometry: Geometry, window: np.ndarray) -> int:
        lmax = self.lmax or compute_default_lmax(geometry, window)
        limit = geometry.lmax
        if not isinstance(geometry, Plane):
            limit = min(limit, MAX_SPHERE_LMAX)
        limit = _find_last_ell_above(window, _MIN_WINDOW_AT_REQUESTED_LMAX, limit)
        if lmax > limit:
            raise InputError(
                f"--lmax must be at most {limit} for this pixelization and beam, got {lmax}."
            )
        return lmax

    def _resolve_bin_width(self, geometry: Geometry, weights: np.ndarray, lmax: int) -> int:
        extent_radians = math.sqrt(np.count_nonzero(weights) * geometry.pixel_sr)
        nominal_width = min(_PETROFF_BIN_WIDTH, lmax // 8)
        if isinstance(geometry, Plane):
            extent_radians = min(extent_radians, *geometry.extent_radians)
            nominal_width = lmax // 40
        # Twice the fundamental multipole of the footprint, over which the mask couples modes.
        resolved_width = math.ceil(2 * math.tau / extent_radians)
        width = self.bin_width or max(1, min(max(nominal_width, resolved_width), lmax - 1))
        if width > lmax - 1:
            raise InputError(
                f"--bin-width must be at most {lmax - 1} for l from 2 to {lmax}, got {width}."
            )
        if isinstance(geometry, Plane) and width < resolved_width // 4:
            raise InputError(
                f"The image is too small to resolve bins of width {width}, expected at least "
                f"{resolved_width // 4}. Use --bin-width {resolved_width}."
            )
        return width

    def build_estimator(
        self,
        weights: np.ndarray,
        geometry: Geometry,
        instrument_window: np.ndarray,
        engine: CouplingEngine = "ducc0",
    ) -> BandpowerEstimator:
        """Build the estimator, or return one of the last two if its inputs were equal.

        The bins have equal widths and start at l = 2. A partial last bin is dropped.

        Parameters
        ----------
        weights
            The pixel weights, of shape ``(geometry.size,)``.
        instrument_window
            W_l, of shape ``(geometry.lmax + 1,)``: see `BandpowerDefinition`.
        """
        if (pixel_count := np.count_nonzero(weights)) < _MIN_PIXEL_COUNT:
            raise InsufficientSkyError(
                f"The mask and the cuts on sigma leave {pixel_count} pixels, expected at least "
                f"{_MIN_PIXEL_COUNT}. --mask must be 1 in the pixels to use, and 0 elsewhere."
            )
        lmax = self._resolve_lmax(geometry, instrument_window)
        definition = BandpowerDefinition(
            tuple(range(2, lmax + 2, self._resolve_bin_width(geometry, weights, lmax))),
            tuple(instrument_window.tolist()),
            self.estimator,
            self.theta_max_deg,
            engine,
        )
        return _build_estimator_cached(_HashedArray.from_array(weights), geometry, definition)


def resolve_config(overrides: Mapping[str, Any], base: EstimatorConfig | None) -> EstimatorConfig:
    """Apply validated `overrides` to the configuration of a bias correction, or the default."""
    config = (base or EstimatorConfig()).model_copy(update=overrides)
    if config.theta_max_deg and config.estimator != "polspice":
        raise InputError(f"--theta-max requires --estimator polspice, got {config.estimator}.")
    return config
