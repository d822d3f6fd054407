"""Instrument definitions in TOML files, packaged or user-defined, and their noise depth maps."""

from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from deepsep.io.files import PathLike, read_toml, wrap_input_errors
from deepsep.io.fits.columns import VARIANCE_COLUMNS, check_columns_used
from deepsep.io.fits.healpix import open_healpix_map
from deepsep.io.response_curves import read_bandpass, read_beam
from deepsep.runtime.errors import InputError
from deepsep.runtime.frozen_model import FrozenModel
from deepsep.sky.bandpass import Bandpass
from deepsep.sky.beams import ARCMIN, Beam, BeamShape
from deepsep.sky.geometry import compute_direction_cosines, rotate_vectors
from deepsep.sky.instrument import MAX_BANDS, Band, BandParameters, Instrument
from deepsep.sky.pixels import change_nside
from deepsep.sky.sphere import Sphere
from deepsep.sky.units import compute_uk2_per_variance_unit

_PRESET_DIRECTORY = Path(__file__).parents[1] / "instruments"
PRESETS = ("planck", "planck-hfi", "wmap-1deg")


class _BandEntry(BandParameters):
    """One ``[[bands]]`` table, with the alternative keys for its beam and bandpass."""

    fwhm_arcmin: float | None = Field(None, gt=0)
    beam_shape: BeamShape | None = None
    beam_file: str | None = None
    edges_ghz: tuple[float, float] | None = None
    bandpass: Bandpass | None = None
    bandpass_file: str | None = None


class _InstrumentFile(FrozenModel):
    """The top-level keys of an instrument file."""

    name: str | None = None
    nside: int | None = None
    declination_deg: tuple[float, float] | None = None
    bands: list[_BandEntry] = Field(max_length=MAX_BANDS)


def load_instrument(source: PathLike | Instrument) -> Instrument:
    """Load a packaged instrument, or one that a TOML file defines.

    Parameters
    ----------
    source
        ``"planck"``, ``"planck-hfi"``, ``"wmap-1deg"`` or the path of a TOML file. Paths in the
        file are relative to its directory. An `Instrument` is returned unchanged.

    Returns
    -------
    Instrument
        The bands, with their beams, bandpasses and noise levels.

    Raises
    ------
    InputError
        If the file is missing, or has an unknown key or an invalid value.
    """
    if isinstance(source, Instrument):
        return source
    if source == "planck-hfi":
        planck = load_instrument("planck")
        return planck.select_bands(planck.band_names[3:]).model_copy(update={"name": source})
    path = _PRESET_DIRECTORY / f"{source}.toml" if source in PRESETS else Path(source)
    if not path.is_file():
        raise InputError(
            f"No instrument {str(source)!r} was found; expected {', '.join(PRESETS)} or the path "
            "of a TOML file."
        )
    with wrap_input_errors(path):
        definition = _InstrumentFile(**read_toml(path))
        bands = tuple(_build_band(entry, path.parent) for entry in definition.bands)
        return Instrument(
            name=definition.name or path.stem,
            bands=bands,
            nside=definition.nside,
            declination_deg=definition.declination_deg,
        )


def _build_band(entry: _BandEntry, directory: Path) -> Band:
    parameters: dict[str, Any] = entry.model_dump(include=set(BandParameters.model_fields))
    if entry.variance_map:
        parameters["variance_map"] = str((directory / entry.variance_map).resolve())
    with wrap_input_errors(f"band {entry.name}"):
        return Band(
            **parameters,
            beam=_build_beam(entry, directory),
            bandpass=_build_bandpass(entry, directory),
        )


def _build_beam(entry: _BandEntry, directory: Path) -> Beam:
    if entry.fwhm_arcmin is not None and entry.beam_file is None:
        return Beam(fwhm_arcmin=entry.fwhm_arcmin, shape=entry.beam_shape)
    if entry.fwhm_arcmin is not None or entry.beam_file is None:
        received = "neither" if entry.beam_file is None else "both"
        raise InputError(f"set exactly one of fwhm_arcmin or beam_file, got {received}.")
    if entry.beam_shape is not None:
        raise InputError(
            "beam_shape modifies the Gaussian of fwhm_arcmin and cannot be combined with "
            "beam_file. Remove beam_shape."
        )
    return read_beam(directory / entry.beam_file, entry.ghz)


def _build_bandpass(entry: _BandEntry, directory: Path) -> Bandpass:
    """Build a tabulated bandpass, a top hat between `edges_ghz`, or by default a delta function."""
    keys = [key for key in ("edges_ghz", "bandpass", "bandpass_file") if getattr(entry, key)]
    if len(keys) > 1:
        raise InputError(
            f"set at most one of edges_ghz, bandpass or bandpass_file, got {' and '.join(keys)}."
        )
    if entry.bandpass_file is None:
        ghz = entry.edges_ghz or (entry.ghz,)
        bandpass = entry.bandpass or Bandpass(ghz=ghz, transmission=(1.0,) * len(ghz))
    else:
        bandpass = read_bandpass(directory / entry.bandpass_file, entry.ghz)
    center_ghz = np.dot(*bandpass.sample_transmission())
    if abs(center_ghz / entry.ghz - 1) > 0.25:
        raise InputError(
            f"the bandpass is centered on {center_ghz:.4g} GHz, far from ghz = {entry.ghz:g}; "
            "expected agreement within 25 %. Correct ghz or the bandpass."
        )
    return bandpass


def read_depth_maps(instrument: Instrument, nside: int) -> dict[str, np.ndarray]:
    """Read the bands' variance maps as noise depths, ``sqrt(pixel variance * pixel area)``.

    Returns
    -------
    dict
        For each band with a `variance_map`, a Galactic RING map of shape ``(12 * nside**2,)`` in
        uK_CMB arcmin, with NaN in unobserved pixels. If the instrument has `declination_deg`, the
        key ``"all bands"``, which is not a valid band name, holds its footprint: 1 inside and NaN
        outside.
    """
    depth_maps = {}
    if instrument.declination_deg:
        min_sine, max_sine = np.sin(np.radians(instrument.declination_deg))
        celestial_pole = rotate_vectors(np.array([0.0, 0, 1]), "C", "G")
        sin_declination = compute_direction_cosines(Sphere(nside), celestial_pole)
        is_observed = (sin_declination >= min_sine) & (sin_declination <= max_sine)
        depth_maps["all bands"] = np.where(is_observed, 1.0, np.nan)
    for band in instrument.bands:
        if band.variance_map is None:
            continue
        raw = open_healpix_map(band.variance_map, VARIANCE_COLUMNS, band.variance_column)
        check_columns_used(band.variance_column, [raw])
        variance = raw.read()
        with wrap_input_errors(raw.source):
            if not (unit := band.variance_unit or raw.unit):
                raise InputError(
                    f"the variance map states no unit. Set variance_unit for band {band.name}, for "
                    "example to K_CMB^2."
                )
            if raw.frame not in (None, "G"):
                raise InputError(
                    f"the variance map is in frame {raw.frame}; expected G. Rotate it to Galactic "
                    "coordinates, which the simulator uses."
                )
            if not np.any(variance > 0):
                raise InputError(
                    "the map has no positive variance. Check variance_map and variance_column of "
                    f"band {band.name}."
                )
            pixel_arcmin2 = 4 * np.pi / len(variance) / ARCMIN**2
            uk2_per_unit = compute_uk2_per_variance_unit(unit, band)
            variance = np.where(variance > 0, variance, np.nan) * uk2_per_unit
        depth_maps[band.name] = np.sqrt(change_nside(variance, nside) * pixel_arcmin2)
    return depth_maps
