"""The input maps of a power spectrum, with the unit, band and beam of each resolved."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from deepsep.io.bands import (
    get_header_frequency_ghz,
    identify_band,
    merge_flag_with_headers,
    split_band_label,
)
from deepsep.io.component_maps import ComponentMap, open_component_map
from deepsep.io.instruments import load_instrument
from deepsep.io.maps import InputLayout, MapLike, open_raw_map
from deepsep.io.response_curves import read_beam
from deepsep.options.spectrum import SpectrumOptions
from deepsep.runtime.errors import InputError
from deepsep.sky.beams import Beam, resolve_beam
from deepsep.sky.instrument import Band, build_monochromatic_band
from deepsep.sky.maps import RawMap, Separation, TargetComponent
from deepsep.sky.units import is_rayleigh_jeans

log = logging.getLogger(__name__)

_MAX_FWHM_ARCMIN = 10800


@dataclass(frozen=True)
class SpectrumInputs:
    """One map, or the two maps of a cross-spectrum, before their pixels are read.

    Attributes
    ----------
    maps, beams
        Each map and its beam.
    source_names
        The names of the input files, for messages and for the result's metadata.
    bands
        The band of each map that is a frequency map, and None for a separated map.
    band_maps
        The frequency maps from which a model predicted the map, if it did.
    sample_maps
        If set, yields Monte Carlo dropout samples, whose mean power replaces that of the map.
    """

    maps: Sequence[ComponentMap]
    beams: Sequence[Beam]
    source_names: Sequence[str]
    bands: Sequence[Band | None] = (None,)
    band_maps: Sequence[RawMap] = ()
    sample_maps: Callable[[], Iterable[np.ndarray]] | None = None

    @property
    def target(self) -> TargetComponent:
        """The component of the maps; ``"cmb"`` also for frequency maps, which are in uK_CMB."""
        return self.maps[0].target

    @property
    def raw_maps(self) -> list[RawMap]:
        """The maps, without their uncertainty maps."""
        return [component_map.raw for component_map in self.maps]

    @property
    def is_non_gaussian(self) -> bool:
        """Whether sources or foregrounds may dominate, as in a y map or a frequency map."""
        return self.target == "y" or any(self.bands)


def _resolve_band(
    raw_map: RawMap, label: str | None, unit: str | None, options: SpectrumOptions
) -> Band | None:
    """Find the band that defines the unit conversion of a frequency map."""
    if options.instrument is not None:
        return identify_band(raw_map, label, load_instrument(options.instrument))
    if label is not None:
        raise InputError(f"The band label {label} requires --instrument NAME|FILE.")
    frequency_ghz = get_header_frequency_ghz(raw_map)
    if frequency_ghz and is_rayleigh_jeans(unit or ""):
        return build_monochromatic_band(frequency_ghz)
    return None


def _resolve_map_beam(
    raw_map: RawMap, fwhm_arcmin: float | None, band: Band | None, options: SpectrumOptions
) -> Beam:
    """Take the beam from ``--beam``, else from `fwhm_arcmin`, else from the instrument."""
    if options.beam is not None:
        if options.fwhm_arcmin is not None:
            raise InputError("--fwhm and --beam are mutually exclusive. Drop one of them.")
        return read_beam(Path(options.beam), band.ghz if band else None)
    instrument_band = None if options.instrument is None else band
    if fwhm_arcmin is None:
        if instrument_band is None:
            raise InputError(
                f"{raw_map.source} states no beam. Give its FWHM with --fwhm ARCMIN; 0 means none."
            )
        log.info("%s states no beam: using that of band %s.", raw_map.source, instrument_band.name)
        return instrument_band.beam
    if not 0 <= fwhm_arcmin <= _MAX_FWHM_ARCMIN:
        raise InputError(
            f"--fwhm must be between 0 and {_MAX_FWHM_ARCMIN} arcmin, got {fwhm_arcmin}."
        )
    band_beam = instrument_band.beam if instrument_band else None
    return resolve_beam(fwhm_arcmin, raw_map.beam, band_beam)


def open_spectrum_inputs(source: MapLike | Separation, options: SpectrumOptions) -> SpectrumInputs:
    """Open the map `source` and ``options.cross``. A path may have the form ``BAND=FILE``."""
    if isinstance(options.unit, Mapping):
        raise InputError("--unit BAND=UNIT applies only to the bands for --model. Use --unit UNIT.")
    layout = InputLayout.from_options(options)
    labeled_sources = [
        split_band_label(item) if isinstance(item, str | os.PathLike) else (None, item)
        for item in ([source] if options.cross is None else [source, options.cross])
    ]
    labels, sources = zip(*labeled_sources, strict=True)
    raw_maps = [open_raw_map(item, layout) for item in sources]
    units = merge_flag_with_headers([raw_map.unit for raw_map in raw_maps], options.unit, "--unit")
    bands = [_resolve_band(*args, options) for args in zip(raw_maps, labels, units, strict=True)]
    sigmas = (options.sigma, None)
    maps = [
        open_component_map(item, layout, unit=unit, sigma=sigma, band=band)
        for item, unit, band, sigma in zip(sources, units, bands, sigmas, strict=False)
    ]
    header_fwhms = [raw_map.fwhm_arcmin for raw_map in raw_maps]
    fwhms = merge_flag_with_headers(header_fwhms, options.fwhm_arcmin, "--fwhm")
    beams = [_resolve_map_beam(*args, options) for args in zip(raw_maps, fwhms, bands, strict=True)]
    source_names = [component_map.raw.source for component_map in maps]
    if maps[0].target != maps[-1].target:
        raise InputError(
            f"{source_names[0]} is a {maps[0].target} map and --cross {source_names[1]} is a "
            f"{maps[1].target} map. Expected two maps of the same component."
        )
    return SpectrumInputs(maps, beams, source_names, bands)
