"""Checks of each map's solar dipole, unit and beam, on the pixels that enter its spectrum."""

import logging
from dataclasses import replace

import numpy as np

from deepsep.io.spectrum_inputs import SpectrumInputs
from deepsep.options.spectrum import SpectrumOptions
from deepsep.preprocess.dipole import compute_solar_dipole, detect_dipole, subtract_dipole
from deepsep.preprocess.plausibility.bands import check_band_amplitudes
from deepsep.preprocess.plausibility.beam_tables import check_beam_table
from deepsep.preprocess.plausibility.beams import check_map_beam
from deepsep.runtime.errors import InputError
from deepsep.sky.instrument import build_grid
from deepsep.sky.maps import SkyMaps
from deepsep.sky.pixel_sampling import sample_nonzero_pixels
from deepsep.sky.plane import Plane
from deepsep.spectra.weighted_maps import WeightedMaps

log = logging.getLogger(__name__)

_MIN_CMB_RMS_UK, _MAX_CMB_RMS_UK = 0.3, 3e4
_NEGLIGIBLE_DIPOLE_RMS = 0.1  # relative to the rms of the map
_DIPOLE_SAMPLE_COUNT = 10_000


def prepare_maps(inputs: SpectrumInputs, maps: WeightedMaps, options: SpectrumOptions) -> None:
    """Subtract the solar dipole from temperature images in place, and check units and beams.

    Raises
    ------
    InputError
        If the amplitude of a map contradicts its unit, or its power contradicts its beam.
    """
    if (valid := maps.weights > 0).any():
        if inputs.target == "cmb":
            _prepare_temperature_maps(inputs, maps, valid, options)
        _check_beams(inputs, maps, valid, options)


def _is_dipole_negligible(values: np.ndarray, valid: np.ndarray, plane: Plane) -> bool:
    pixels = sample_nonzero_pixels(valid, _DIPOLE_SAMPLE_COUNT)
    dipole_rms = compute_solar_dipole(plane, "G", pixels).std()
    return bool(dipole_rms < _NEGLIGIBLE_DIPOLE_RMS * values[pixels].std())


def _prepare_temperature_maps(
    inputs: SpectrumInputs, maps: WeightedMaps, valid: np.ndarray, options: SpectrumOptions
) -> None:
    geometry = maps.geometry
    for raw_map, band, values in zip(inputs.raw_maps, inputs.bands, maps.values, strict=True):
        if isinstance(geometry, Plane):  # on the sphere the estimator fits any dipole
            images, has_dipole = {raw_map.source: (values, valid, geometry)}, options.solar_dipole
            # An inconclusive detection counts as no dipole in a CMB product, which is published
            # without it, and in a band whose foregrounds make it negligible.
            if has_dipole is None and (
                band is None or _is_dipole_negligible(values, valid, geometry)
            ):
                has_dipole = bool(detect_dipole(images, "G"))
            subtract_dipole(images, "G", has_dipole=has_dipole)
        if band is None:
            _check_cmb_rms(raw_map.source, values[valid].std(), has_unit=options.unit is not None)
        elif options.instrument is not None:
            grid, frame = build_grid(geometry, 0), raw_map.frame or "G"
            sky = SkyMaps(values[None], (band.name,), (band.beam,), grid, valid, frame)
            check_band_amplitudes(sky, [band])


def _check_cmb_rms(source: str, rms_uk: float, *, has_unit: bool) -> None:
    """Check the rms of a CMB map. A low rms may be a residual map's, if --unit is given."""
    message = (
        f"{source} has an rms of {rms_uk:.3g} uK, expected {_MIN_CMB_RMS_UK:g} to "
        f"{_MAX_CMB_RMS_UK:g} uK for a CMB map. Check its unit"
    )
    if rms_uk > _MAX_CMB_RMS_UK:
        raise InputError(f"{message}, and correct it with --unit. For a band, give --instrument.")
    if rms_uk < _MIN_CMB_RMS_UK:
        if not has_unit:
            raise InputError(f"{message}, and correct or confirm it with --unit.")
        log.warning("%s.", message)


def _check_beams(
    inputs: SpectrumInputs, maps: WeightedMaps, valid: np.ndarray, options: SpectrumOptions
) -> None:
    """Check the power of each map against its beam, unless that beam is from --fwhm."""
    is_fwhm_override = all(raw_map.fwhm_arcmin is not None for raw_map in inputs.raw_maps)
    for raw_map, beam, values in zip(inputs.raw_maps, inputs.beams, maps.values, strict=True):
        raw_map = replace(raw_map, geometry=maps.geometry)
        uses_header_beam = raw_map.fwhm_arcmin is not None and not is_fwhm_override
        if options.beam is not None:
            check_beam_table(str(options.beam), beam, raw_map, values, valid, target=inputs.target)
        elif options.fwhm_arcmin is None or uses_header_beam:
            check_map_beam(raw_map, values, valid, beam, target=inputs.target)
