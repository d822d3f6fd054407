"""Catalog positions, with the frame and equinox from column names, metadata or comments."""

import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import astropy.units as u
import numpy as np
from astropy.coordinates import FK4, FK5, ICRS, FK4NoETerms, Galactic, SkyCoord
from astropy.table import Column, Table

from deepsep.io.catalog.columns import (
    get_cells,
    group_by_role,
    parse_column_name,
    read_numbers,
    read_values,
)
from deepsep.runtime.errors import InputError
from deepsep.sky.catalog import Coordinates

log = logging.getLogger(__name__)

_SYSTEM_KEYS = ("RADESYS", "RADECSYS", "FRAME", "COORDSYS", "COOSYS")
FRAME_KEYS = (*_SYSTEM_KEYS, "EQUINOX", "EPOCH")

_SYSTEM = re.compile(r"icrs|fk4\W?no\W?e|fk[45]")
_EQUINOX = re.compile(r"(?<![\d.])([bj]?)((?:18|19|20)\d\d(?:\.\d*)?)(?!\d)")
_FIRST_FK5_YEAR = 1984  # the FITS standard's default system changes here


def _parse_frame(text: str) -> Any:
    """Return the equatorial frame that text such as `FK4`, `B1950` or `FK5 1975` names, or None."""
    system_match, equinox_match = _SYSTEM.search(text.lower()), _EQUINOX.search(text.lower())
    if not system_match and not equinox_match:
        return None
    system = system_match[0] if system_match else ""
    prefix, year = equinox_match.groups() if equinox_match else ("", "")
    if not system:
        is_besselian = prefix == "b" or (not prefix and float(year) < _FIRST_FK5_YEAR)
        system = "fk4" if is_besselian else "fk5"
    if system.startswith("fk4"):
        return (FK4 if system == "fk4" else FK4NoETerms)(equinox=f"B{year or 1950}")
    # FK5 at J2000 is within 0.03 arcsec of the ICRS.
    return ICRS() if system == "icrs" or float(year or 2000) == 2000 else FK5(equinox=f"J{year}")


def _parse_metadata_frame(meta: Mapping[str, Any]) -> Any:
    """Return the frame that FITS-style keys state, in any letter case, or None."""
    values = {str(key).upper(): value for key, value in meta.items()}
    if isinstance(ipac_keywords := values.get("KEYWORDS"), Mapping):
        values |= {key.upper(): entry["value"] for key, entry in ipac_keywords.items()}
    texts = {key: str(values[key]) for key in FRAME_KEYS if values.get(key) is not None}
    for key in ("RADESYS", "RADECSYS"):
        if texts.get(key, "").strip() and _parse_frame(texts[key]) is None:
            raise InputError(f"{key} is {texts[key]!r}; expected ICRS, FK5, FK4 or FK4-NO-E.")
    epoch = _EQUINOX.search(texts.pop("EPOCH", "").lower())
    text = " ".join(texts.values())
    # EPOCH is the former name of EQUINOX, but recent tables use it for the date of observation.
    if epoch and float(epoch[2]) <= 2000 and not _EQUINOX.search(text.lower()):
        text += f" {epoch[0]}"
    return _parse_frame(text)


def _parse_description_frame(text: str) -> Any:
    """Return the frame of a description. One that names both frames was converted to J2000."""
    if re.search(r"J2000|\(2000|ICRS", text):
        return ICRS()
    match = re.search(r"\b(B1[89]\d\d|FK4)|\(1950|(?i:equinox)\W+[BJ]?\d{4}", text)
    return _parse_frame(match[0]) if match else None


def _get_name_frame(name: str) -> Any:
    parsed = parse_column_name(name)
    return _parse_frame(parsed.frame_text) if parsed else None


def _find_frames(table: Table, names: tuple[str, str]) -> Iterator[tuple[Any, Any]]:
    """Yield pairs of a row mask, or True for all rows, and the frame of those rows.

    The precedence is: column name, column metadata, column description, an equinox column, table
    metadata, and ICRS by default.
    """
    for name in names:
        column = table[name]
        for frame in (
            _get_name_frame(name),
            _parse_metadata_frame(column.meta or {}),
            _parse_description_frame(column.description or ""),
        ):
            if frame is not None:
                yield True, frame
                return
    frame = _parse_metadata_frame(table.meta)
    for name in group_by_role(table.colnames).get("equinox", []):
        cells = np.array(get_cells(table[name]) if isinstance(table[name], Column) else [])
        frames = {cell: _parse_frame(cell) for cell in np.unique(cells).tolist()}
        is_standard = all(re.fullmatch(r"([BJ]?(1950|2000)(\.0*)?)?", cell) for cell in frames)
        if frames and (is_standard or "equinox" in name.lower()):
            for cell, row_frame in frames.items():
                candidates = (row_frame, frame, ICRS())
                yield cells == cell, next(item for item in candidates if item is not None)
            return
    if frame is None:
        comments = " ".join(np.ravel(table.meta.get("comments", [])).astype(str))
        if not isinstance(_parse_description_frame(comments), ICRS | None):
            raise InputError(
                "the title or comments mention an equinox other than J2000, but the columns "
                f"{names[0]} and {names[1]} state none. Rename them to RA_B1950 and DEC_B1950, or "
                "to RA_J2000 and DEC_J2000."
            )
    yield True, ICRS() if frame is None else frame


def merge_sexagesimal_columns(table: Table) -> None:
    """Replace the columns `RAh RAm RAs` by `RAhms` and `DE- DEd DEm DEs` by `DEdms`, in place."""
    names = {re.sub(r"[\s_]|[(\[].*", "", name.lower()): name for name in table.colnames}
    for merged_name, prefixes, leading_suffix, unit in (
        ("RAhms", ("ra",), "h", u.hourangle),
        ("DEdms", ("de", "dec"), "d", u.deg),
    ):
        for prefix in prefixes:
            parts = [
                names[prefix + part]
                for part in (leading_suffix, "m", "s")
                if prefix + part in names
            ]
            if prefix + leading_suffix not in names or prefix + "m" not in names:
                continue
            whole, *fractions = (read_numbers(table, name)[0] for name in parts)
            is_negative = np.signbit(whole)
            for sign_name in {prefix + "-", prefix + "sign"} & names.keys():
                is_negative |= np.isin(get_cells(table[names[sign_name]]), ["-", "\N{MINUS SIGN}"])
                parts.append(names[sign_name])
            value = np.abs(whole) + sum(
                np.nan_to_num(fraction) / 60**power for power, fraction in enumerate(fractions, 1)
            )
            leading_column = table[parts[0]]
            table.remove_columns(parts)
            table[merged_name] = Column(
                np.where(is_negative, -value, value),
                unit=unit,
                description=f"{leading_column.name} {leading_column.description or ''}",
                meta=leading_column.meta,
            )


def _select_equatorial_names(roles: Mapping[str, list[str]]) -> tuple[str, str]:
    """Prefer columns whose names state J2000, and pair columns that name the same frame."""
    ra_name = max(roles["ra"], key=lambda name: isinstance(_get_name_frame(name), ICRS))
    ra_frame = repr(_get_name_frame(ra_name))
    dec_name = max(roles["dec"], key=lambda name: repr(_get_name_frame(name)) == ra_frame)
    return ra_name, dec_name


def _read_pair(table: Table, names: tuple[str, str], frame: Any) -> Coordinates:
    """Read a longitude and a latitude in degrees. If only one states radians, both are radians."""
    lon, lat = (read_values(table, name) for name in names)
    if lon.unit is None and lat.unit == u.rad:
        lon = lon._replace(unit=u.rad)
    if lat.unit is None and lon.unit == u.rad:
        lat = lat._replace(unit=u.rad)
    return Coordinates(names, lon.to_unit(u.deg), lat.to_unit(u.deg), frame, lon.unit is not None)


def read_coordinates(table: Table) -> list[Coordinates]:
    """Read every set of positions in a table: equatorial, Galactic, then `SkyCoord` columns."""
    roles, coordinate_sets = group_by_role(table.colnames), []
    if {"ra", "dec"} <= roles.keys():
        names = _select_equatorial_names(roles)
        pair = _read_pair(table, names, ICRS())
        for is_selected, frame in _find_frames(table, names):
            if not isinstance(frame, ICRS):
                log.info(
                    "Converting %s and %s from %s at equinox %s.",
                    *names,
                    frame.name.upper(),
                    frame.equinox,
                )
            lon_deg = np.where(is_selected, pair.lon_deg, np.nan)
            coordinate_sets.append(replace(pair, lon_deg=lon_deg, frame=frame))
    if {"glon", "glat"} <= roles.keys():
        coordinate_sets.append(_read_pair(table, (roles["glon"][0], roles["glat"][0]), Galactic()))
    for name, column in table.columns.items():
        if isinstance(column, SkyCoord):
            galactic = column.galactic.represent_as("unitspherical")
            lon_deg, lat_deg = (
                np.where(column.mask, np.nan, np.asarray(angle.deg))
                for angle in (galactic.lon, galactic.lat)
            )
            coordinate_sets.append(Coordinates((name, name), lon_deg, lat_deg, Galactic(), True))
    return coordinate_sets
