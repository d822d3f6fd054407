"""Identification of catalog columns: quantity, unit and equinox, from names and metadata.

A column's *role* is the quantity that it holds, such as ``"ra"``, ``"z"`` or ``"m500"``.
"""

import functools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import astropy.units as u
import numpy as np
from astropy.coordinates import Angle
from astropy.table import Column, Table

from deepsep.io.text.cells import detect_decimal_mark, parse_number
from deepsep.runtime.errors import InputError
from deepsep.sky.pressure import COSMOLOGY

# The accepted column names of each role, in descending priority. A unit may follow a name.
_ALIASES = {
    "name": "name mcxc cluster id objectname source clustername sptid object target",
    "ra": "ra rightascension alpha",
    "dec": "dec de decl declination delta ded decd",
    "glon": "glon l lii galacticlongitude",
    "glat": "glat b bii galacticlatitude",
    "z": "redshift z",
    "z_estimate": "zbest zcl zcluster zspec specz zsp zlambda zphot photoz zph cz",
    "m500": "m500 msz m500c m500crit m500cupp m500sz msz500 mass500",
    "r500": "r500 r500c r500crit radius500",
    "theta500": "theta500 theta500c",
    "y": "y5r500",
    "y_error": "y5r500err ey5r500 y5r500error",
    "equinox": "equinox epoch",
}
POSITION_ROLES = (("ra", "dec"), ("glon", "glat"))
_ANGLE_ROLES = ("ra", "dec", "glon", "glat")
_VELOCITY_UNIT = u.km / u.s
# PSZ2 gives Y in 1e-3 arcmin^2.
DEFAULT_Y_UNIT = u.Unit("1e-3 arcmin2")
_ROLE_UNITS = dict.fromkeys(_ANGLE_ROLES, (u.deg,)) | {
    "z": (_VELOCITY_UNIT,),
    "z_estimate": (_VELOCITY_UNIT,),
    "m500": (u.Msun,),
    "r500": (u.Mpc, u.arcmin),
    "theta500": (u.arcmin,),
    "y": (DEFAULT_Y_UNIT,),
    "y_error": (DEFAULT_Y_UNIT,),
}

_BRACKETS = re.compile(r"[(\[]+([^()\[\]]*)[)\]]+")
_FRAME = re.compile(r"[bj]?(?:1855|1875|1900|1950|1975|2000)(?:\.0)?|icrs|fk[45]")
_LOG_NAME = re.compile(r"^(?:log_?10|log|lg)[\s_]*(?:\((.*?)\))?")
_LOG_UNIT = re.compile(r"log_?10|log|dex|^\[(?=.*\]$)")
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_PER_H70 = re.compile(r"(/\s*)?h\s*70(\s*(\^|\*\*)?\s*-1)?")
_PER_H = re.compile(r"(/|\bper)\s*h\b|h\s*(\^|\*\*)?\s*-1|hinv|(?<=[a-z]) h$")
_UNIT_SPELLINGS = {
    r"^(none|-*|\W*(h+|d+)\W*m+\W*s+\W*|sexagesimal)$": "",
    r"^[x*\xd7]?\s*(?:10(?:\^|\*\*|\+)|1?e|10(?=1\d))([-+]?\d+)": r"1e\1 ",
    r"solmass|m\s*(sun|solar|sol|odot|[☉⊙o])|solar mass(es)?": " solMass",
    r"^(decimal )?(h|hrs?|hours?)$": "hourangle",
    r"(decimal )?deg(ree)?s?|°": "deg",
    r"radians?": "rad",
    r"arc ?min(ute)?s?|amin|^['\u2032]$": "arcmin",
    r"arc ?sec(ond)?s?|asec|^[\"\u2033]$": "arcsec",
    r"mpc": "Mpc",
    r"^km ?s$": "km/s",
}
_SIZE_NAME = re.compile(
    r"[a-z]*(m|r|mass|theta|th)(200|500|2500|180|vir)|.*(radius|msun|msol)"
    r"|(log10|log|lg)?((cluster|halo|total|ang|angular)?(mass|size)|m($|halo|sz|1e?\d))"
    r"|theta|r(mpc|kpc|arcmin|arcsec|deg)"
)
_REDSHIFT_NAME = re.compile(r"z|.*redshift|vel|v(hel|rad|cmb)")
_ERROR_NAME = re.compile(r"err|sigma|flag")


class ColumnName(NamedTuple):
    """The information in a column's name.

    Attributes
    ----------
    rank
        The sort key among columns of one role; the lowest is preferred.
    unit_text, frame_text
        The unit and the frame or equinox in the name, or empty.
    is_log
        Whether the name declares the values as log10.
    """

    role: str
    rank: tuple[bool, bool, int]
    unit_text: str
    frame_text: str
    is_log: bool


class ColumnValues(NamedTuple):
    """A column's values, with NaN where they are missing or infinite, and its unit, if stated."""

    name: str
    numbers: np.ndarray
    unit: Any

    def to_unit(self, unit: Any) -> np.ndarray:
        """Return the numbers in `unit`, which is assumed if none is stated."""
        return self.numbers if self.unit is None else self.numbers * self.unit.to(unit)


def _normalize(text: str) -> str:
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda match: "^" + match[0].translate(_SUPERSCRIPTS), text)
    return re.sub(r"\\rm|[${}\\]", "", text.lower().replace("θ", "theta")).strip()


def _parse_unit(text: str, role: str) -> Any:
    """Parse a unit. Return None if `text` states none, or `UnrecognizedUnit` if it is invalid."""
    text, scale = re.sub(r"^\W*in\b", "", text.replace("_", " ")).strip(" /,.;"), 1.0
    if role in ("m500", "r500"):
        text, count = _PER_H.subn(" ", _PER_H70.sub(" ", text))
        scale = 1 / COSMOLOGY.h if count else 1.0
    for pattern, replacement in _UNIT_SPELLINGS.items():
        text = re.sub(pattern, replacement, text.strip())
    if role == "m500" and re.fullmatch(r"1e\S+", text):
        text += " solMass"
    if not text:
        return None if scale == 1 else u.UnrecognizedUnit("1/h")
    unit = u.Unit(" ".join(text.split()), parse_strict="silent")
    return unit if scale == 1 or isinstance(unit, u.UnrecognizedUnit) else u.Unit(scale * unit)


def _is_valid_unit(unit: Any, role: str) -> bool:
    return any(unit.is_equivalent(expected) for expected in _ROLE_UNITS.get(role, ()))


@functools.cache
def _compile_aliases() -> list[tuple[str, int, re.Pattern[str]]]:
    return [
        (role, index, re.compile(r"[\s_.,-]*".join(["", *alias, "(.*)"])))
        for role, aliases in _ALIASES.items()
        for index, alias in enumerate(aliases.split())
    ]


@functools.lru_cache(4096)
def parse_column_name(name: str) -> ColumnName | None:
    """Parse a name such as `RA (B1950)`, `R500_kpc` or `log10(M500/Msun)`; None if unknown."""
    # astropy writes a SkyCoord column `coord` to CSV as `coord.ra` and `coord.dec`.
    text = re.sub(r"^\w{2,}\.(?=(ra|dec|l|b)$)", "", _normalize(name))
    text, log_count = _LOG_NAME.subn(lambda match: match[1] or "", text)
    for role, index, pattern in _compile_aliases():
        if log_count and role != "m500":
            continue
        is_angle = role in _ANGLE_ROLES
        frameless = _FRAME.sub("", text) if is_angle else text
        if not (match := pattern.fullmatch(_BRACKETS.sub("", frameless).strip())):
            continue
        suffix = match[1]
        suffix_unit = _parse_unit(suffix, role)
        if suffix_unit is not None and not _is_valid_unit(suffix_unit, role):
            continue
        bracketed = [part for part in _BRACKETS.findall(frameless) if part.strip(" ,;")]
        return ColumnName(
            role,
            (bool(suffix or log_count), suffix_unit not in (None, u.deg), index),
            bracketed[-1] if bracketed else suffix,
            " ".join(_FRAME.findall(text)) if is_angle else "",
            bool(log_count),
        )
    return None


def group_by_role(names: Iterable[str]) -> dict[str, list[str]]:
    """Map each role to the names of its columns, in descending priority."""
    parsed = {name: column for name in names if (column := parse_column_name(name))}
    roles: dict[str, list[str]] = {}
    for name in sorted(parsed, key=lambda name: parsed[name].rank):
        roles.setdefault(parsed[name].role, []).append(name)
    return roles


def find_position_names(names: Iterable[str]) -> tuple[str, str] | None:
    """Return the names of a longitude and a latitude column, or None if there is no such pair."""
    roles = group_by_role(names)
    pairs = (
        (roles[lon][0], roles[lat][0]) for lon, lat in POSITION_ROLES if {lon, lat} <= {*roles}
    )
    return next(pairs, None)


def is_angle_unit(text: str) -> bool:
    """Return whether `text` spells a unit of angle."""
    unit = _parse_unit(_normalize(text).strip("()[]"), "ra")
    return unit is not None and _is_valid_unit(unit, "ra")


def _find_unknown_columns(names: Iterable[str], pattern: re.Pattern[str]) -> list[str]:
    keys = {name: re.sub(r"[\W_]", "", _normalize(name)) for name in names}
    return [
        name
        for name, key in keys.items()
        if pattern.match(key) and not _ERROR_NAME.search(key) and not parse_column_name(name)
    ]


def check_unknown_columns(names: list[str]) -> None:
    """Raise `InputError` if the only cluster size or redshift is in an unrecognized column."""
    roles = group_by_role(names).keys()
    if "theta500" in roles:
        return
    if not roles & {"m500", "r500"}:
        if unknown_names := _find_unknown_columns(names, _SIZE_NAME):
            raise InputError(
                f"column {unknown_names[0]!r} looks like a cluster size, but its definition or "
                "unit is unknown. Expected M500, R500 or theta500, with an optional unit as in "
                "M500_1e14Msun or 'R500 [kpc]'. Rename or convert it, or remove it to measure "
                "apertures only."
            )
    elif not roles & {"z", "z_estimate"} and (
        unknown_names := _find_unknown_columns(names, _REDSHIFT_NAME)
    ):
        raise InputError(
            f"M500 and R500 need a redshift, and column {unknown_names[0]!r} is not a known name "
            "for one. Rename it to z, or to cz for a velocity in km/s; otherwise remove it."
        )


def _get_unit(column: Column, parsed: ColumnName) -> tuple[Any, bool]:
    """Return the unit of the column, or else of its name, and whether the values are log10."""
    if isinstance(column.unit, u.UnitBase) and _is_valid_unit(column.unit, parsed.role):
        return column.unit, parsed.is_log
    for unit_text in (_normalize(str(column.unit or "")), parsed.unit_text):
        text, log_count = _LOG_UNIT.subn("", unit_text) if parsed.role == "m500" else (unit_text, 0)
        text = _FRAME.sub("", text) if parsed.role in _ANGLE_ROLES else text
        unit = _parse_unit(text.strip(" ()[]"), parsed.role)
        if unit is None and not log_count:
            continue
        if unit is None or _is_valid_unit(unit, parsed.role):
            return unit, parsed.is_log or bool(log_count)
        if parsed.role not in ("z", "z_estimate", "equinox"):  # as in "z (spec)"
            raise InputError(
                f"the unit {unit_text!r} of column {column.name!r} is not understood; expected a "
                f"unit convertible to {_ROLE_UNITS[parsed.role][0]}. Correct or remove the unit."
            )
    return None, parsed.is_log


def get_cells(column: Column) -> list[str]:
    """Return a column as text, which is empty where it is masked."""
    return np.strings.strip(np.ma.filled(column.astype(str), "")).tolist()


def _is_text(column: Any) -> bool:
    return isinstance(column, Column) and column.ndim == 1 and column.dtype.kind in "SUO"


def read_numbers(table: Table, name: str, angle_unit: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """Read a column as floats, with NaN for missing values.

    Parameters
    ----------
    angle_unit
        The default unit of sexagesimal cells, which are rejected if it is None.

    Returns
    -------
    numbers
        Shape `(row_count,)`; sexagesimal cells are in degrees.
    is_sexagesimal
        Shape `(row_count,)`.
    """
    column, is_sexagesimal = table[name], np.zeros(len(table), bool)
    if not _is_text(column):
        return np.array(np.ma.filled(column.astype(float), np.nan)), is_sexagesimal
    cells, numbers = get_cells(column), np.empty(len(table))
    other_cells = (
        cell
        for role, names in group_by_role(table.colnames).items()
        if role != "name" and _is_text(table[names[0]])
        for cell in get_cells(table[names[0]])
    )
    decimal_mark = detect_decimal_mark(cells) or detect_decimal_mark(other_cells)
    for index, cell in enumerate(cells):
        try:
            numbers[index] = parse_number(cell, decimal_mark)
        except ValueError:
            numbers[index], is_sexagesimal[index] = _parse_angle(cell, angle_unit), True
            if np.isnan(numbers[index]):
                raise InputError(
                    f"row {index + 1} has {cell!r} in column {name}; expected a number. Leave the "
                    "cell empty if the value is unknown."
                ) from None
    return numbers, is_sexagesimal


def _parse_angle(cell: str, default_unit: Any) -> float:
    """Return degrees, or NaN if `cell` is not an angle."""
    if default_unit is None:
        return np.nan
    text = cell.replace(",", ".").replace("\N{MINUS SIGN}", "-")
    try:
        return Angle(text, u.deg if re.search("[d°]", text) else default_unit).deg
    except ValueError, u.UnitsError:
        return np.nan


def read_values(table: Table, name: str) -> ColumnValues:
    """Read a column whose name `parse_column_name` knows, undoing any logarithm."""
    column, parsed = table[name], parse_column_name(name)
    assert parsed is not None
    unit, is_log = _get_unit(column, parsed)
    is_angle = parsed.role in (*_ANGLE_ROLES, "theta500") or (
        unit is not None and unit.is_equivalent(u.deg)
    )
    angle_unit = (u.hourangle if parsed.role == "ra" else u.deg) if is_angle else None
    numbers, is_sexagesimal = read_numbers(table, name, angle_unit)
    if is_sexagesimal.any():
        unit = unit or _ROLE_UNITS[parsed.role][0]
        numbers[is_sexagesimal] *= u.deg.to(unit)
    if is_log:
        if np.nanmax(numbers, initial=0) > 20:
            raise InputError(
                f"column {name!r} has values up to {np.nanmax(numbers):.4g}; expected 12 to 15.5 "
                "for the log10 of a mass in solar masses. Correct its name or its values."
            )
        is_absolute = np.nanmax(numbers, initial=0) > 5  # in solar masses; <= 0 is missing
        numbers = np.where(numbers > (0 if is_absolute else -5), 10**numbers, np.nan)
        unit = u.Msun if unit is None and is_absolute else unit
    return ColumnValues(name, np.where(np.isfinite(numbers), numbers, np.nan), unit)
