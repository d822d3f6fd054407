"""Beams and bandpasses from text files, FITS tables and Planck's instrument models (RIMO)."""

import itertools
import logging
import re
from pathlib import Path
from typing import Any

import astropy.units as u
import numpy as np

from deepsep.io.files import wrap_input_errors
from deepsep.io.fits.headers import is_fits_path, iterate_tables, open_fits
from deepsep.io.text.tables import read_lines, read_numeric_columns
from deepsep.preprocess.plausibility.beam_tables import PROFILE_FIX, check_multipoles
from deepsep.runtime.errors import InputError
from deepsep.sky.bandpass import Bandpass
from deepsep.sky.beams import Beam

log = logging.getLogger(__name__)

# The names of a RIMO's per-channel tables. Only HFI's bandpass names contain the F.
_RIMO_BEAM = re.compile(r"BEAMWF_(?P<ghz>\d+)X(?P=ghz)")
_RIMO_BANDPASS = re.compile(r"BANDPASS_(?P<hfi>F?)(?P<ghz>\d+)")

# Column names, in lower case. TT_2_TT is that of B_l^2 in Planck's files Wl_R3.01_*.fits.
_ANGLE_NAME = re.compile(r"(theta|θ|angle|radius|offset|arcmin|arcsec|deg(rees?)?|r)([\W_].*)?")
_SQUARED_NAME = re.compile(
    r"(b|beam)_?\(?(l|ell)?\)?(\^2|\*\*2|²|_?sq(uared)?)|b_?(l|ell)2|tt_2_tt"
)


def _select_table(hdus: Any, name_pattern: re.Pattern[str], ghz: float | None) -> Any:
    """Select a RIMO's table for the channel within 10 % of `ghz`, or any other file's first."""
    tables = list(iterate_tables(hdus))
    if not tables:
        raise InputError("the file contains no table; expected a FITS table or a text file.")
    if not any(_RIMO_BANDPASS.fullmatch(table.name) for table in tables):
        return tables[0]
    channel_tables = {
        int(match["ghz"]): table
        for table in tables
        if (match := name_pattern.fullmatch(table.name))
    }
    if not channel_tables:
        raise InputError(
            "this RIMO contains no beams. For HFI, use the files Bl_T_R3.01_fullsky_*.fits."
        )
    for channel_ghz, table in channel_tables.items():
        if ghz and abs(ghz / channel_ghz - 1) < 0.1:
            return table
    cause = (
        f"and none for {ghz:g} GHz. Use the RIMO that covers this band"
        if ghz
        else "and the map's band is unknown. Label the map as BAND=FILE and set --instrument"
    )
    raise InputError(f"the file has tables for {', '.join(map(str, channel_tables))} GHz, {cause}.")


def _read_first_columns(table: Any) -> np.ndarray:
    """Read up to two columns, flattened, since a table may store a whole curve in one row."""
    return np.array([np.ravel(table.data[name]) for name in table.columns.names[:2]], float)


def _read_fits_beam(path: Path, ghz: float | None) -> tuple[np.ndarray, list[str]]:
    """Read the columns B_l, or l and B_l, and their names.

    If the first column has an angular unit, that unit replaces its name.
    """
    with open_fits(path, verify_checksum=True) as hdus:
        table = _select_table(hdus, _RIMO_BEAM, ghz)
        columns, names = _read_first_columns(table), table.columns.names[:2]
        if _ANGLE_NAME.fullmatch(unit := (table.columns[0].unit or "").lower()):
            names[0] = unit
        column_count = 2 if columns[0, -1] > 2 else 1  # a value above 2 is l, not B_l
        return columns[:column_count], names[:column_count]


def _read_text_beam(path: Path) -> tuple[np.ndarray, list[str]]:
    """Read the columns, and their names from the last line above them."""
    columns = read_numeric_columns(path)
    header = itertools.takewhile(lambda line: not re.match(r"\s*[-+.\d]", line), read_lines(path))
    last_line = ["", *filter(str.strip, header)][-1]
    without_units = re.sub(r"\s[\[(].*?[\])]", "", last_line)
    names = re.findall(r"[^\s#,;\"]+", without_units)
    return columns[:2], names[:2] if len(names) == len(columns) else []


def read_beam(path: Path, ghz: float | None = None) -> Beam:
    """Read a beam from text or a FITS table whose first columns are B_l, or l and B_l.

    A column named as B_l^2 is converted. `ghz` selects the table of a Planck RIMO.

    Raises
    ------
    InputError
        If the first column is an angle, by its name or by its non-integer values.
    """
    fits_columns = _read_fits_beam(path, ghz) if is_fits_path(path) else None
    with wrap_input_errors(path):
        columns, names = fits_columns or _read_text_beam(path)
        if names and _ANGLE_NAME.fullmatch(names[0].lower()):
            raise InputError(
                f"the first column is {names[0]}, an angle; expected the multipole l. {PROFILE_FIX}"
            )
        window = columns[-1]
        if names and _SQUARED_NAME.fullmatch(names[-1].lower()):
            log.info("%s: taking the square root of the column %s for B_l.", path, names[-1])
            window = np.sqrt(window.clip(0))
        if len(columns) == 2:
            check_multipoles(ell := columns[0])
            window = np.interp(np.arange(min(ell[-1], 30000) + 1), ell, window)
        return Beam.from_window(window)


def _read_fits_bandpass(path: Path, ghz: float) -> np.ndarray:
    """Read frequency in GHz and transmission, as shape ``(2, sample_count)``."""
    with open_fits(path, verify_checksum=True) as hdus:
        table = _select_table(hdus, _RIMO_BANDPASS, ghz)
        columns = _read_first_columns(table)
        columns[0] = u.Unit(table.columns[0].unit or "GHz").to(u.GHz, columns[0], u.spectral())
        if (match := _RIMO_BANDPASS.fullmatch(table.name)) and not match["hfi"]:
            # LFI tabulates the response to Rayleigh-Jeans temperature, not to intensity.
            columns[1] /= columns[0] ** 2
        # In single precision some of HFI's frequencies coincide.
        return columns[:, np.unique(columns[0], return_index=True)[1]]


def read_bandpass(path: Path, ghz: float) -> Bandpass:
    """Read a bandpass from text or a FITS table with the columns frequency and transmission.

    Frequencies are in GHz unless a FITS column states another spectral unit. `ghz` is the nominal
    frequency: it selects the table of a Planck RIMO, and only samples within a factor of 3 of it
    are kept.
    """
    table = _read_fits_bandpass(path, ghz) if is_fits_path(path) else None
    with wrap_input_errors(path):
        table = read_numeric_columns(path) if table is None else table
        if len(table) < 2:
            raise InputError(
                f"expected two columns, frequency in GHz and transmission, got {len(table)}."
            )
        # Measured curves have out-of-band noise over decades, which a steep SED would amplify.
        table = table[:, (table[0] > ghz / 3) & (table[0] < 3 * ghz)]
        if not table.size:
            raise InputError(
                f"no frequency is within a factor of 3 of {ghz:g} GHz. Convert the first column to "
                "GHz."
            )
        table = table[:, np.argsort(table[0])]
        return Bandpass(ghz=table[0].tolist(), transmission=table[1].tolist())
