"""Numbers in the cells of text tables, with either decimal mark and with thousands separators."""

import re
from collections.abc import Iterable
from contextlib import suppress

_MISSING = {"", "-", "--", "---", "–", "—", "?", "...", "…", "na", "n/a", "#n/a", "none", "null"}  # noqa: RUF001
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[\d.,]*(?:[eE][-+]?\d+)?")
# 1,190 and 1.190 are each 1190 in one convention and 1.19 in the other.
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,' \u2019\xa0\u202f])\d{3}(?:\1\d{3})*(?:[.,]\d*)?")
_EXPONENT = re.compile(r"(?<=\d)(?:[dD](?=[-+]\d+$)|\s*[x*\xd7]\s*10\^(?=[-+]?\d+$))")


def is_missing(cell: str) -> bool:
    """Return whether a cell is empty or holds a placeholder such as `--` or `N/A`."""
    return cell.strip().lower() in _MISSING


def _normalize(cell: str) -> str:
    return _EXPONENT.sub("e", cell.strip().replace("\N{MINUS SIGN}", "-"))


def detect_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return "." or "," according to the first unambiguous number, or None if there is none."""
    for cell in map(_normalize, cells):
        marks = re.findall("[.,]", cell)
        if marks and _NUMBER.fullmatch(cell) and not _AMBIGUOUS.fullmatch(cell):
            if marks.count(marks[-1]) == 1:
                return marks[-1]
            if _GROUPED.fullmatch(cell):
                return "," if marks[-1] == "." else "."
    return None


def parse_number(cell: str, decimal_mark: str | None) -> float:
    """Parse a cell as a float, with NaN for a missing value.

    Parameters
    ----------
    decimal_mark
        From `detect_decimal_mark`. It resolves ambiguous cells such as ``1,190``. If it is None,
        their separator is read as a decimal mark.

    Raises
    ------
    ValueError
        If the cell is not a number.
    """
    if decimal_mark != ",":
        with suppress(ValueError):
            return float(cell)
    if is_missing(cell):
        return float("nan")
    text = _normalize(cell)
    if grouped := _GROUPED.fullmatch(text):
        separator = grouped[1]
        if not (_AMBIGUOUS.fullmatch(text) and decimal_mark in (None, separator)):
            text = text.replace(separator, "")
    return float(text.replace(",", "."))


def is_number(cell: str) -> bool:
    """Return whether a cell is a number, and not text or a placeholder for a missing value."""
    try:
        parse_number(cell, None)
    except ValueError:
        return False
    return not is_missing(cell)
