"""Reading of text files as lines or numeric columns, and reading and writing of ECSV."""

import bz2
import gzip
import itertools
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from deepsep.io.files import TRUNCATED_FILE_MESSAGE, PathLike
from deepsep.io.text.cells import detect_decimal_mark, is_missing, is_number, parse_number
from deepsep.runtime.errors import InputError

MAX_ROWS = 10**6
MAX_TITLE_LINES = 1000

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


@contextmanager
def open_decompressed(path: PathLike) -> Iterator[IO[bytes]]:
    """Open a file for reading bytes, decompressing it if its name ends in .gz, .bz2 or .xz."""
    try:
        with _OPENERS.get(Path(path).suffix.lower(), open)(path, "rb") as file:
            yield file
    except (EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(TRUNCATED_FILE_MESSAGE) from error


def read_lines(path: PathLike) -> list[str]:
    """Read the lines of a UTF-8 file. The row limit is checked before the file is loaded."""
    with open_decompressed(path) as file:
        excess = itertools.islice(filter(bytes.strip, file), MAX_ROWS + MAX_TITLE_LINES, None)
        if next(excess, None):
            raise InputError(
                f"the file has over {MAX_ROWS} rows, which is the limit. Select fewer rows, or "
                "split the file."
            )
        file.seek(0)
        return re.split(r"\r\n|\r|\n", file.read().decode("utf-8-sig"))


def _split_numbers(lines: dict[int, str]) -> dict[int, list[str]]:
    """Split lines into cells. A comma is a decimal mark only beside another delimiter."""
    text = "\n".join(line for line in lines.values() if not re.search("[A-Za-z]{2}", line))
    has_other_delimiter = re.search(r"[;|]|\d[ \t]+[-+\d]", text)
    pattern = r'"([^"]*)"|([^\s;|",](?:[^\s;|",]|,(?=\d))*)'
    if not has_other_delimiter:
        pattern = r'"([^"]*)"|([^\s",]+)'
    rows = {
        line_number: filter(None, map("".join, re.findall(pattern, line)))
        for line_number, line in lines.items()
    }
    return {line_number: cells for line_number, row in rows.items() if (cells := list(row))}


def _is_numeric_row(cells: list[str]) -> bool:
    present_cells = [cell for cell in cells if not is_missing(cell)]
    return bool(present_cells) and all(map(is_number, present_cells))


def read_numeric_columns(path: PathLike) -> np.ndarray:
    """Read numeric columns, delimited by whitespace, commas, semicolons or vertical bars.

    Comments, and text above or below the numbers, are skipped.

    Returns
    -------
    np.ndarray
        Shape `(column_count, row_count)`.
    """
    rows = _split_numbers(
        {
            line_number: line.partition("#")[0]
            for line_number, line in enumerate(read_lines(path), 1)
        }
    )
    first_line = next(
        (line_number for line_number, cells in rows.items() if _is_numeric_row(cells)), None
    )
    if first_line is None:
        raise InputError(
            "the file has no rows of numbers; expected numeric columns, delimited by whitespace, "
            "commas, semicolons or vertical bars."
        )
    last_line = next(
        line_number for line_number in reversed(rows) if is_number(rows[line_number][0])
    )
    rows = {
        line_number: cells
        for line_number, cells in rows.items()
        if first_line <= line_number <= last_line
    }
    decimal_mark = detect_decimal_mark(itertools.chain.from_iterable(rows.values()))
    for line_number, cells in rows.items():
        if len(cells) != len(rows[first_line]) or not all(map(is_number, cells)):
            raise InputError(
                f"line {line_number} has the cells {cells}; expected {len(rows[first_line])} "
                f"numbers, as in line {first_line}. Correct the line, or comment it out with #."
            )
    return np.array([[parse_number(cell, decimal_mark) for cell in row] for row in rows.values()]).T


def read_ecsv(path: PathLike) -> Any:
    """Read an ECSV file, which may be compressed, as an astropy table."""
    from astropy.table import Table  # slow to import

    try:
        return Table.read(read_lines(path), format="ascii.ecsv")
    except (TypeError, KeyError) as error:
        raise InputError(
            "the ECSV header is truncated or lacks the column data types. Copy or write the file "
            "again."
        ) from error


def write_ecsv(table: Any, path: Path) -> None:
    """Write `table` as ECSV, with an apostrophe before text that starts with one of `=+-@#`.

    A spreadsheet evaluates a cell that starts with one of the first four, and an ECSV reader skips
    a row that starts with `#`.
    """
    table = table.copy(copy_data=False)
    for column in list(table.itercols()):
        if column.dtype.kind == "U":
            is_unsafe = np.isin(np.strings.lstrip(np.asarray(column)).astype("U1"), list("=+-@#"))
            escaped = np.where(is_unsafe, np.strings.add("'", np.asarray(column)), column)
            table.replace_column(column.name, column.copy(data=escaped))
    with path.open("w", encoding="utf-8", newline="") as file:  # independent of the locale
        table.write(file, format="ascii.ecsv")
