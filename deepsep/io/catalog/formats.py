"""Catalog files as astropy tables: FITS, VOTable, HDF5, ECSV, MRT, IPAC and delimited text."""

import io
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from astropy.io import votable
from astropy.io.ascii import Cds
from astropy.table import Table
from astropy.utils.exceptions import AstropyWarning

from deepsep.io.catalog.columns import find_position_names, group_by_role, is_angle_unit
from deepsep.io.catalog.positions import FRAME_KEYS
from deepsep.io.files import PathLike, wrap_input_errors
from deepsep.io.fits.headers import is_fits_path, iterate_tables, merge_headers, open_fits
from deepsep.io.text.delimited import TextTable, split_table
from deepsep.io.text.tables import (
    MAX_ROWS,
    MAX_TITLE_LINES,
    open_decompressed,
    read_ecsv,
    read_lines,
)
from deepsep.runtime.errors import InputError

REQUIRED_COLUMNS = "RA and DEC, or GLON and GLAT"

_UNSUPPORTED_SIGNATURES = {
    b"PK\x03\x04": "a spreadsheet or a zip archive",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"PAR1": "a Parquet file",
}
# The astropy readers of text formats, by a line that identifies each.
_TEXT_FORMATS = {
    "ascii.mrt": r"^Byte-by-byte Description of file",
    "ascii.ipac": r"^\|(\s*(char|int|long|float|double|real|date|[cildfr])\s*\|){2,}\s*$",
    "ascii.sextractor": r"^#\s+1 [A-Z_0-9]{3,}.*\n#\s+\d+ [A-Z_0-9]{3,}",
    "ascii.rdb": r"^\d*[SN](\t\d*[SN])+$",
}
_SENTENCE_WORDS = {"and", "the", "of", "in", "are", "with"}  # a title may name RA and DEC too
_POSITION_CELL = re.compile(r"[-+\u2212]?[.,]?\d[-+\d\s.,:eEhdms°'\"\u2032\u2033]*")


def check_row_count(row_count: int) -> None:
    """Raise `InputError` if a catalog is empty or has more than `MAX_ROWS` rows."""
    if not 0 < row_count <= MAX_ROWS:
        raise InputError(f"the catalog has {row_count} rows; expected 1 to {MAX_ROWS}.")


def _read_fits(path: PathLike) -> Table:
    """Read the first table with position columns, and copy its frame keywords to `meta`."""
    with open_fits(path, verify_checksum=True) as hdus:
        if not (tables := list(iterate_tables(hdus))):
            raise InputError(
                "the file contains no table; expected a FITS table. It is an image or is truncated."
            )
        hdu = next((hdu for hdu in tables if find_position_names(hdu.columns.names)), tables[0])
        check_row_count(hdu.header["NAXIS2"])
        header = merge_headers(hdus, hdu)
        table = Table.read(hdu, character_as_bytes=False).copy()
        table.meta |= {key: header[key] for key in FRAME_KEYS if key in header}
        for column_number, name in enumerate(hdu.columns.names, 1):
            if name in table.colnames:
                comment = (
                    header.get(f"TCOMM{column_number}") or header.comments[f"TTYPE{column_number}"]
                )
                table[name].info.description = table[name].info.description or comment
                column_keys = {"radesys": f"RADE{column_number}", "equinox": f"EQUI{column_number}"}
                if frame_metadata := {
                    key: header[card] for key, card in column_keys.items() if card in header
                }:
                    table[name].info.meta = frame_metadata
        return table


def _read_votable(content: bytes) -> Table:
    """Read the first table with position columns, and copy its COOSYS frames to `meta`."""
    if re.search(rb"<(\w+:)?STREAM[^>]*\shref\s*=", content):
        raise InputError(
            "the VOTable links to its rows (STREAM href), and links are not followed. Save it "
            "with the rows inline."
        )
    document = votable.parse(io.BytesIO(content), verify="ignore")
    if not (elements := list(document.iter_tables())):
        raise InputError("the VOTable has no TABLE element. Export the catalog again.")
    element = next(
        (table for table in elements if find_position_names(field.name for field in table.fields)),
        elements[0],
    )
    table = element.to_table(use_names_over_ids=True)
    table.meta |= {param.name: param.value for param in element.params}
    systems = {system.ID: system for system in document.iter_coosys()}
    equatorial = [
        system for system in systems.values() if re.search("FK|ICRS", system.system or "")
    ]
    if len(equatorial) == 1:
        table.meta |= {"frame": equatorial[0].system, "equinox": equatorial[0].equinox}
    for field, column in zip(element.fields, table.itercols(), strict=True):
        if system := systems.get(field.ref):
            column.meta |= {"frame": system.system, "equinox": system.equinox}
    return table


def _count_known_columns(names: list[str]) -> int:
    is_sentence = not _SENTENCE_WORDS.isdisjoint(map(str.lower, names))
    return len(group_by_role(names)) if find_position_names(names) and not is_sentence else 0


def _get_position_cells(row: Mapping[str, str]) -> list[str]:
    return [row[name] for name in find_position_names(row) or ()]


def _is_record(row: Mapping[str, str]) -> bool:
    """Return whether both position cells of a row look like numbers or sexagesimal angles."""
    cells = _get_position_cells(row)
    return bool(cells) and all(map(_POSITION_CELL.fullmatch, cells))


def _is_unit_row(row: Mapping[str, str]) -> bool:
    """Return whether a row holds units, column numbers or an underline, and not a cluster."""
    roles = group_by_role(row)
    cells = [row[roles[role][0]] for role in ("ra", "dec", "glon", "glat", "z") if role in roles]
    if any(map(is_angle_unit, cells)) or all(
        re.fullmatch(r"\(\d+\)", cell) for cell in row.values()
    ):
        return True
    has_name = "name" in roles and row[roles["name"][0]].strip("-=:")
    text = re.sub(r"[BJ]?(1950|2000)(\.0)?", "J", "".join(cells)).lower()
    return not has_name and bool(re.fullmatch(r"\D+", text)) and "nan" not in text


def _check_short_rows(text_table: TextTable) -> None:
    """Reject a space-delimited row in which it is ambiguous which cell is missing."""
    names, rows = text_table.names, text_table.rows
    indices = [names.index(name) for group in group_by_role(names).values() for name in group]
    position_end = 1 + max(map(names.index, find_position_names(names) or ()))
    has_full_row = any(len(cells) > max(indices) for cells in rows.values())
    for line_number, cells in rows.items():
        if len(cells) <= max(indices) and not (has_full_row and len(cells) == position_end):
            raise InputError(
                f"line {line_number} has {len(cells)} cells; expected {len(names)}, for the "
                f"columns {' '.join(names)}. In a space-delimited table, write -- for a missing "
                "value."
            )


def _read_delimited(lines: Sequence[str]) -> Table:
    """Read a delimited table as text columns, appending any row of units to the column names."""
    text_table = split_table(
        lines, _count_known_columns, _is_record, required_columns=REQUIRED_COLUMNS
    )
    names, rows = text_table.names, text_table.rows
    unit_rows = []
    if len(text_table.subheader) == len(names):
        subheader_row = dict(zip(names, text_table.subheader, strict=True))
        unit_rows += (
            [subheader_row] if any(map(is_angle_unit, _get_position_cells(subheader_row))) else []
        )
    for line_number in list(rows)[:3]:
        if not _is_unit_row(row := dict(zip(names, rows[line_number], strict=False))):
            break
        unit_rows.append(row)
        del rows[line_number]
    if text_table.delimiter == " ":
        _check_short_rows(text_table)

    columns: dict[str, np.ndarray] = {}
    for index, name in enumerate(names):
        units = (re.sub(r"^\(\d+\)$", "", row.get(name, "")).strip("-=:()[]") for row in unit_rows)
        label = name + "".join(f" [{unit}]" for unit in units if unit)
        cells = np.array([row[index] if index < len(row) else "" for row in rows.values()], str)
        if label in columns and group_by_role([label]) and (columns[label] != cells).any():
            raise InputError(f"the table has two different columns named {name!r}. Rename one.")
        if name:
            columns[label] = cells
    title_keywords = re.findall(r"(\w+)\s*[=:]\s*['\"]?([\w.-]+)", "\n".join(text_table.title))
    frame_metadata = {key: value for key, value in title_keywords if key.upper() in FRAME_KEYS}
    return Table(columns, meta={"comments": text_table.title, **frame_metadata})


def _read_text(path: Path) -> Table:
    lines = read_lines(path)
    head = "\n".join(lines[:MAX_TITLE_LINES])
    if head.startswith("# %ECSV"):
        return read_ecsv(path)
    nonblank_lines = [line for line in lines if line.strip()]
    for format_name, pattern in _TEXT_FORMATS.items():
        if re.search(pattern, head, re.MULTILINE):
            return Table.read(nonblank_lines, format=format_name, guess=False)
    # CDS describes the columns of its fixed-width tables in a file named ReadMe.
    readme, name = path.with_name("ReadMe"), path.name.removesuffix(".gz")
    if name.endswith(".dat") and readme.is_file() and name in "\n".join(read_lines(readme)):
        reader = Cds(readme=str(readme))
        reader.data.table_name = name
        return reader.read(nonblank_lines)
    return _read_delimited(lines)


def read_catalog_table(path: PathLike) -> Table:
    """Read a catalog file in the format that its content identifies.

    The frame and equinox that the file states are in the `meta` of the table or of its columns.
    """
    with wrap_input_errors(path), open_decompressed(path) as file:
        signature = file.read(1024)
    if is_fits_path(path) or signature.startswith(b"SIMPLE  ="):
        return _read_fits(path)
    with wrap_input_errors(path), warnings.catch_warnings(action="ignore", category=AstropyWarning):
        for prefix, description in _UNSUPPORTED_SIGNATURES.items():
            if signature.startswith(prefix):
                raise InputError(
                    f"the file is {description}, which is not supported. Save the table as CSV, "
                    "ECSV or FITS."
                )
        try:
            if signature.startswith(b"\x89HDF"):
                return Table.read(path, format="hdf5")
            if re.search(rb"<\?xml|<VOTABLE", signature):
                with open_decompressed(path) as file:
                    return _read_votable(file.read())
            return _read_text(Path(path))
        except (IndexError, KeyError, TypeError) as error:  # from astropy's readers
            raise InputError(
                f"the table is truncated or malformed ({error}). Export or download it again."
            ) from error
