"""Assignment of input maps to instrument bands, and overrides of their units and beams."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from deepsep.io.files import PathLike, wrap_input_errors
from deepsep.io.maps import InputLayout, MapLike, open_raw_map
from deepsep.preprocess.reproject import align_images
from deepsep.runtime.errors import InputError
from deepsep.sky.instrument import Band, Instrument
from deepsep.sky.maps import RawMap, SkyMaps
from deepsep.sky.pixels import replace_invalid_with_nan

BandInputs = Mapping[str, MapLike] | Iterable[PathLike]

_FREQUENCY_TOLERANCE = 0.06  # relative
_MAX_FWHM_ARCMIN = 10800  # 180 degrees


def _parse_ghz(text: str) -> float | None:
    """Parse a frequency in GHz or Hz, or a band name such as `f090`."""
    match = re.fullmatch(r"f?(\d+\.?\d*(e\+?\d+)?)[\s_-]*(band|ghz)?", text.lower())
    return None if match is None else float(match[1]) / (1e9 if float(match[1]) > 1e6 else 1)


def get_header_frequency_ghz(raw: RawMap) -> float | None:
    """Return the frequency in GHz from the header keyword `BAND` or `FREQ`, or None."""
    return _parse_ghz(raw.band or "")


def _match_band(text: str, instrument: Instrument) -> Band | None:
    """Return the band with this name, or else the only one within 6 % of this frequency."""
    band = instrument.find_band(re.sub(r"(?i)[\s_-]*(band|ghz)$", "", text))
    if band or (ghz := _parse_ghz(text)) is None:
        return band
    matches = [band for band in instrument.bands if abs(ghz / band.ghz - 1) < _FREQUENCY_TOLERANCE]
    return instrument.find_band(f"{ghz:g}") or (matches[0] if len(matches) == 1 else None)


def _get_labeled_band(label: str, instrument: Instrument) -> Band:
    """Return the band that a `BAND=` label names: by its name, or as `f150` by its frequency."""
    is_frequency = re.fullmatch(r"(?i)f\d+", label.strip())
    band = _match_band(label.strip(), instrument) if is_frequency else None
    return band or instrument.get_band(label)


def split_band_label(argument: PathLike) -> tuple[str | None, PathLike]:
    """Split ``BAND=FILE`` into label and path. A plain ``FILE`` has the label None."""
    name, equals, path = str(argument).partition("=")
    if not equals or Path(argument).exists() or "/" in name:
        return None, argument
    # Shells do not expand a tilde after "=".
    return name, Path(path).expanduser()


def _key_by_band_name(
    option: Mapping[str, str] | Mapping[str, float], instrument: Instrument
) -> dict[str, str | float]:
    """Replace the labels of a per-band option by the instrument's band names."""
    return {_get_labeled_band(name, instrument).name: value for name, value in option.items()}


def _to_raw_maps(sky: SkyMaps, instrument: Instrument) -> dict[str, RawMap]:
    """Wrap each band of preprocessed maps as a `RawMap`, with NaN for invalid pixels."""
    return {
        instrument.get_band(name).name: RawMap(
            "array",
            sky.geometry,
            partial(replace_invalid_with_nan, np.ma.array(values, mask=~sky.valid)),
            unit="uK_CMB",
            fwhm_arcmin=beam.effective_fwhm_arcmin,
            beam=beam,
            frame=sky.frame,
        )
        for name, values, beam in zip(sky.bands, sky.uk_cmb, sky.beams, strict=True)
    }


def _open_labeled_maps(
    inputs: BandInputs, instrument: Instrument, layout: InputLayout | None
) -> dict[str, RawMap]:
    """Open each input under its band name, and reject a repeated band or file."""
    if isinstance(inputs, str | Path | np.ndarray):
        raise InputError(
            "The band maps must be a mapping {band: file or array} or a list of files, got a "
            f"single {type(inputs).__name__}."
        )
    labeled = inputs.items() if isinstance(inputs, Mapping) else map(split_band_label, inputs)
    maps: dict[str, RawMap] = {}
    for label, source in labeled:
        raw = open_raw_map(source, layout)
        name = identify_band(raw, label, instrument).name
        for previous_name, previous_raw in maps.items():
            if previous_name == name:
                raise InputError(
                    f"Band {name} is given twice ({previous_raw.source}, {raw.source}); expected "
                    "one map per band. Remove one."
                )
            if previous_raw.source == raw.source != "array":
                raise InputError(
                    f"{raw.source} is given for bands {previous_name} and {name}; expected a "
                    "different file for each band. Correct one of the paths."
                )
        maps[name] = raw
    return maps


def open_bands(
    inputs: BandInputs | SkyMaps,
    instrument: Instrument,
    layout: InputLayout | None = None,
    *,
    unit: str | Mapping[str, str] | None = None,
    fwhm_arcmin: float | Mapping[str, float] | None = None,
) -> dict[str, RawMap]:
    """Open one map per band, without reading pixels.

    Parameters
    ----------
    inputs
        A mapping from band names to files or arrays, a list of ``FILE`` or ``BAND=FILE``, or
        `SkyMaps`, which carry their own unit and beams. An unlabeled file is identified by its
        header, never by its position in the list.
    unit
        A mapping overrides the headers of the bands that it names. A single value is applied by
        `merge_flag_with_headers`.
    fwhm_arcmin
        Overrides the beam FWHM in the headers of all bands, or of those that a mapping names.

    Returns
    -------
    dict
        The maps by band name, in the instrument's order. Images are aligned to one pixel grid.
    """
    if isinstance(inputs, SkyMaps):
        return _to_raw_maps(inputs, instrument)
    maps = _open_labeled_maps(inputs, instrument, layout)
    if isinstance(unit, Mapping):
        units = _key_by_band_name(unit, instrument)
    else:
        merged = merge_flag_with_headers([raw.unit for raw in maps.values()], unit, "--unit")
        units = {name: text for name, text in zip(maps, merged, strict=True) if text is not None}
    if isinstance(fwhm_arcmin, Mapping):
        fwhms = _key_by_band_name(fwhm_arcmin, instrument)
    else:
        fwhms = {} if fwhm_arcmin is None else dict.fromkeys(maps, fwhm_arcmin)
    for name, raw in maps.items():
        if name in units:
            maps[name] = replace(raw, unit=str(units[name]))
        if name in fwhms:
            if not 0 <= float(fwhms[name]) <= _MAX_FWHM_ARCMIN:
                raise InputError(
                    f"--fwhm must be between 0 and {_MAX_FWHM_ARCMIN} arcmin, got {fwhms[name]}."
                )
            maps[name] = replace(maps[name], fwhm_arcmin=float(fwhms[name]), beam_keyword=None)
        else:
            _check_header_beam(raw, instrument.get_band(name))
    if not maps:
        raise InputError(
            f"No map is given; expected one for each band of {instrument.name}: "
            f"{', '.join(instrument.band_names)}."
        )
    return align_images({name: maps[name] for name in instrument.band_names if name in maps})


def identify_band(raw: RawMap, label: str | None, instrument: Instrument) -> Band:
    """Return the band that `label` names or, without a label, the band in the map's header.

    Raises
    ------
    InputError
        If neither identifies a band of `instrument`, or they identify different bands.
    """
    header_band = _match_band(raw.band or "", instrument)
    if label is None:
        if header_band is None:
            received = f"names the band {raw.band!r}" if raw.band else "has no FREQ or BAND keyword"
            raise InputError(
                f"The header of {raw.source} {received}; expected one of the bands "
                f"{', '.join(instrument.band_names)}. Label the file as BAND={raw.source}, or "
                "omit it."
            )
        return header_band
    with wrap_input_errors(raw.source):
        band = _get_labeled_band(str(label), instrument)
        if header_band not in (None, band):
            raise InputError(
                f"the file is labeled as band {band.name}, but its header says {raw.band}. Correct "
                "the label, or the BAND or FREQ keyword."
            )
    return band


def merge_flag_with_headers[Value](
    header_values: Sequence[Value | None], flag_value: Value | None, flag: str
) -> list[Value | None]:
    """Combine a command-line value that applies to all maps with the values in their headers.

    If some of `header_values` are None, `flag_value` replaces only those. If all are equal, it
    replaces all. `flag` is the name of the flag, for the error message.

    Raises
    ------
    InputError
        If `flag_value` is given and every header has a value, but the values differ.
    """
    if flag_value is None or None in header_values:
        return [flag_value if value is None else value for value in header_values]
    if len(distinct_values := sorted(set(map(str, header_values)))) > 1:
        raise InputError(
            f"{flag} {flag_value} is ambiguous, because the map headers state different values "
            f"({', '.join(distinct_values)}). Omit it or, for band maps, use {flag} "
            f"BAND={flag_value}."
        )
    return [flag_value] * len(header_values)


def _check_header_beam(raw: RawMap, band: Band) -> None:
    """Reject a header FWHM below half of the band's native FWHM, which suggests a wrong unit."""
    if raw.fwhm_arcmin and raw.fwhm_arcmin < 0.5 * band.native_beam.fwhm_arcmin:
        raise InputError(
            f"The header of {raw.source} gives a beam FWHM of {raw.fwhm_arcmin:.4g} arcmin; "
            f"expected at least half of the native {band.native_beam.fwhm_arcmin:.4g} arcmin of "
            f"band {band.name}. The value may be in degrees. Override it with --fwhm "
            f"{band.name}=ARCMIN."
        )
