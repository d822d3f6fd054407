"""The pixel values and pixel weights from which bandpowers are estimated."""

import functools
import logging
import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from deepsep.io.spectrum_inputs import SpectrumInputs
from deepsep.options.spectrum import CouplingEngine
from deepsep.preprocess.header_checks import get_common_frame
from deepsep.preprocess.plausibility.weighted_maps import check_not_premultiplied
from deepsep.preprocess.reproject import remove_distortion, rotate_mask
from deepsep.runtime.errors import InputError
from deepsep.sky.geometry import Geometry, compute_abs_sin_latitude
from deepsep.sky.maps import RawMap
from deepsep.spectra.config import EstimatorConfig
from deepsep.spectra.estimator import BandpowerEstimator
from deepsep.spectra.mask_weights import MaskWeights, read_mask_weights, smooth_weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WeightedMaps:
    """One or two maps with their common weights. All arrays have shape ``(geometry.size,)``.

    Attributes
    ----------
    values
        The unweighted maps, in uK_CMB or y.
    sigma
        The uncertainty map of the first, if `config` needs it.
    valid
        The boolean mask that `config` apodizes.
    mask_weights
        The values of the user's mask, which are not apodized again.
    fwhm_arcmin
        The larger of the maps' beams.
    """

    values: list[np.ndarray]
    sigma: np.ndarray | None
    geometry: Geometry
    valid: np.ndarray
    mask_weights: np.ndarray
    config: EstimatorConfig
    fwhm_arcmin: float

    @functools.cached_property
    def weights(self) -> np.ndarray:
        """The product of `mask_weights`, the apodized `valid` and the weights from `sigma`."""
        return self.mask_weights * self.config.compute_pixel_weights(
            self.valid, self.sigma, self.geometry, self.fwhm_arcmin
        )

    def analyze_maps(
        self, instrument_window: np.ndarray, engine: CouplingEngine
    ) -> tuple[BandpowerEstimator, list[np.ndarray]]:
        """Build the estimator for `weights`, and compute the modes of each weighted map."""
        estimator = self.config.build_estimator(
            self.weights, self.geometry, instrument_window, engine
        )
        return estimator, [estimator.analyze_map(values) for values in self.values]

    def exclude_galactic_plane(self, frame: str, latitude_deg: float) -> Self:
        """Return these maps, which are in `frame`, with ``|b| <= latitude_deg`` masked."""
        limit = math.sin(math.radians(latitude_deg))
        is_high_latitude = compute_abs_sin_latitude(self.geometry, frame) > limit
        return replace(self, valid=self.valid & is_high_latitude)


def _read_pixels(
    inputs: SpectrumInputs, config: EstimatorConfig
) -> tuple[list[np.ndarray], np.ndarray | None, Geometry]:
    """Read the maps and, if `config` needs it, the uncertainty map of the first."""
    first_map, sigma_map = inputs.maps[0].raw, inputs.maps[0].sigma
    raw_maps = {str(index): raw_map for index, raw_map in enumerate(inputs.raw_maps)}
    if config.needs_sigma:
        if sigma_map is None:
            raise InputError(
                f"{first_map.source} has no SIGMA column, which --weights, --sigma-max and --model "
                "require. Give the uncertainty map with --sigma FILE."
            )
        raw_maps["sigma"] = sigma_map
    for raw_map in raw_maps.values():
        if not first_map.geometry.has_same_pixels(raw_map.geometry):
            raise InputError(
                f"{raw_map.source} ({raw_map.geometry}) must have the same pixels as "
                f"{first_map.source} ({first_map.geometry}). Resample one of them."
            )
    undistorted_maps = remove_distortion(raw_maps)
    arrays = {key: raw_map.read() for key, raw_map in undistorted_maps.items()}
    sigma = arrays.pop("sigma", None)
    return list(arrays.values()), sigma, undistorted_maps["0"].geometry


def _divide_by_mask(values: np.ndarray, mask: MaskWeights) -> np.ndarray:
    """Undo a multiplication by the values in the mask's file."""
    scales = mask.values * mask.count_scale
    return np.divide(values, scales, out=np.zeros(len(values)), where=scales > 0)


def read_weighted_maps(
    inputs: SpectrumInputs,
    raw_mask: RawMap | None,
    config: EstimatorConfig,
    *,
    premultiplied: bool | None,
) -> WeightedMaps:
    """Read the maps, and resample the mask to their pixels.

    Parameters
    ----------
    premultiplied
        If true, the maps are divided by the mask. If None, a map that appears to be multiplied by
        weights raises `InputError`.
    """
    raw_maps, first_map = inputs.raw_maps, inputs.maps[0].raw
    raw_mask = raw_mask and rotate_mask(raw_mask, first_map.frame)
    get_common_frame([*raw_maps, raw_mask] if raw_mask else raw_maps)  # raises if they differ
    if premultiplied and not (raw_mask and raw_mask.geometry.has_same_pixels(first_map.geometry)):
        raise InputError(
            f"--premultiplied requires the weights by which {first_map.source} was multiplied, on "
            f"its pixels ({first_map.geometry}). Give them with --mask."
        )
    maps, sigma, geometry = _read_pixels(inputs, config)
    if raw_mask is None:
        mask = MaskWeights(np.ones(geometry.size))
    else:
        mask = read_mask_weights(raw_mask, geometry)
    if premultiplied:
        maps = [_divide_by_mask(values, mask) for values in maps]
    elif premultiplied is None:
        for raw_map, values in zip(raw_maps, maps, strict=True):
            check_not_premultiplied(raw_map.source, values, mask.values, geometry)

    fwhm_arcmin = max(beam.fwhm_arcmin for beam in inputs.beams)
    width_arcmin = config.resolve_apodization_arcmin(geometry, fwhm_arcmin)
    valid, mask_weights = np.isfinite(maps[0] + maps[-1]), mask.values
    if mask.is_apodized and config.apodize_arcmin is None:
        log.info("The mask is apodized. Apodizing invalid pixels over %.4g arcmin.", width_arcmin)
    else:
        log.info("Apodizing the mask and invalid pixels over %.4g arcmin.", width_arcmin)
        valid &= mask_weights > 0
    if mask.noise_scale_arcmin and width_arcmin:
        smoothing_arcmin = max(width_arcmin, 3 * mask.noise_scale_arcmin)
        log.info("The mask's weights are noisy: smoothing them by %.4g arcmin.", smoothing_arcmin)
        mask_weights = smooth_weights(mask_weights, geometry, smoothing_arcmin)
    return WeightedMaps(maps, sigma, geometry, valid, mask_weights, config, fwhm_arcmin)
