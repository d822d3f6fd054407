"""Delimited text tables: any common delimiter, title lines, comments and blank rows."""

import csv
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from deepsep.io.text.cells import is_missing, is_number
from deepsep.io.text.tables import MAX_TITLE_LINES
from deepsep.runtime.errors import InputError

_DELIMITERS = ",;\t| "
_HEADER_PREFIX = re.compile(r"^[^,;|\t(\[]*:\s+")  # as in "Columns: RA DEC"
_FOOTNOTE = re.compile(r"\w:|\S \S+ \S|^\W+$")  # a label, three words or a separator line
_SUMMARY_LABEL = re.compile(r"((grand|sub)\W?)?(total|sum|mean|average|median)s?:?", re.IGNORECASE)


@dataclass(frozen=True)
class TextTable:
    """The cells of a delimited file, without surrounding whitespace.

    `rows` maps line numbers to cells. `title` holds the lines above the header, and `subheader`
    the cells of a comment directly below it.
    """

    names: list[str]
    rows: dict[int, list[str]]
    delimiter: str
    title: list[str]
    subheader: list[str]


class _Header(NamedTuple):
    line_index: int
    delimiter: str
    names: list[str]
    known_count: int


def _is_comment(line: str) -> bool:
    """Return whether a line starts with #, other than in a spreadsheet error such as #N/A."""
    return re.match(r'[ "]*#(?!N/A|[A-Z/0]+[!?])', line) is not None


def _split_lines(lines: Sequence[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the count of lines read and the cells, for each row. A cell may span lines."""
    if delimiter == " ":
        lines = [line.replace("\t", " ") for line in lines]
    texts = (line.strip(" ") + "\n" for line in lines)
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        yield reader.line_num, [cell.replace("\n", " ").strip() for cell in cells]


def _split_line(line: str, delimiter: str) -> list[str]:
    return next(_split_lines([line], delimiter))[1]


def count_cells(cells: Sequence[str]) -> int:
    """Count the cells up to the last one that is not empty."""
    return next((index + 1 for index in reversed(range(len(cells))) if cells[index]), 0)


def _parse_headers(
    line: str, line_index: int, count_known_columns: Callable[[list[str]], int]
) -> Iterator[_Header]:
    """Yield each way of splitting `line` that gives known column names."""
    line = line.lstrip("# ")
    for text in dict.fromkeys([line, _HEADER_PREFIX.sub("", line)]):
        for delimiter in _DELIMITERS:
            # In a space-delimited header, a bracketed unit belongs to the preceding name.
            pattern = r'(?<!\S)([^\s"]+ [(\[][^"]*?[)\]])(?!\S)'
            quoted = re.sub(pattern, r'"\1"', text) if delimiter == " " else text
            names = _split_line(quoted, delimiter)
            if known_count := count_known_columns(names):
                yield _Header(line_index, delimiter, names, known_count)


def _find_header(
    lines: Sequence[str],
    count_known_columns: Callable[[list[str]], int],
    is_record: Callable[[Mapping[str, str]], bool],
) -> _Header | None:
    """Return the candidate header that best matches the first record below it."""
    candidates: list[_Header] = []
    for line_index, line in enumerate(lines[:MAX_TITLE_LINES]):
        if headers := list(_parse_headers(line, line_index, count_known_columns)):
            # An uncommented header discards the earlier candidates, which were title lines.
            candidates = candidates + headers if _is_comment(line) else headers
        elif not _is_comment(line):
            scores = []
            for index, header in enumerate(candidates):
                cells = _split_line(line, header.delimiter)
                if is_record(dict(zip(header.names, cells, strict=False))):
                    mismatch = abs(count_cells(cells) - count_cells(header.names))
                    if len(cells) == len(header.names):
                        mismatch = 0
                    scores.append((mismatch, -header.known_count, index))
            if scores:
                return candidates[min(scores)[-1]]
    return max(candidates, key=lambda header: header.known_count, default=None)


def _find_fixed_width_columns(
    header_line: str, lines: Sequence[str], column_count: int
) -> list[slice] | None:
    """Return the character ranges between the blank positions that all lines share, or None."""
    lines = [header_line.replace("#", " ", 1), *lines]
    is_used = np.zeros(max(map(len, lines)), bool)
    for line in lines:
        for word in re.finditer(r"\S+( [(\[].*?[)\]])?", line):
            is_used[word.start() : word.end()] = True
    layout = "".join(np.where(is_used, "x", " "))
    for pattern in (r"x+", r"x+( x+)*"):
        spans = [slice(*match.span()) for match in re.finditer(pattern, layout)]
        if len(spans) == column_count and all(lines[0][span].strip() for span in spans):
            return spans
    return None


def _is_footnote(cells: Sequence[str], delimiter: str) -> bool:
    """Return whether a row below the data is prose, and not a record with missing values."""
    if delimiter == " ":
        if sum(is_number(cell) or is_missing(cell) for cell in cells) > 1:
            return False
        cells = [" ".join(cells)]
    return count_cells(cells) == 1 and _FOOTNOTE.search(cells[0]) is not None


def split_table(
    lines: Sequence[str],
    count_known_columns: Callable[[list[str]], int],
    is_record: Callable[[Mapping[str, str]], bool],
    *,
    required_columns: str,
) -> TextTable:
    """Find the header of a delimited table, and split the rows below it.

    Comments, blank rows, repetitions of the header, a final row of totals or means, and notes
    below the table are dropped.

    Parameters
    ----------
    count_known_columns
        Counts the known columns among a line's cells; 0 if the line cannot be the header.
    is_record
        Returns whether a mapping from column names to cells is a row of data.
    required_columns
        Describes the header in the error message.
    """
    if (header := _find_header(lines, count_known_columns, is_record)) is None:
        raise InputError(
            f"the file has no header row; expected a row with the column names {required_columns}. "
            "Add one above the data."
        )
    names, delimiter, start = header.names, header.delimiter, header.line_index + 1
    rows = {
        start + line_count: cells
        for line_count, cells in _split_lines(lines[start:], delimiter)
        if any(cells) and not _is_comment(cells[0]) and cells != names
    }
    for line_number in reversed(list(rows)):
        cells = rows[line_number]
        is_summary = _SUMMARY_LABEL.fullmatch(next(filter(None, cells)))
        has_data = is_record(dict(zip(names, cells, strict=False)))
        if len(rows) == 1 or not (is_summary or (not has_data and _is_footnote(cells, delimiter))):
            break
        del rows[line_number]
    if delimiter == " " and any(len(cells) != len(names) for cells in rows.values()):
        row_lines = {line_number: lines[line_number - 1] for line_number in rows}
        if spans := _find_fixed_width_columns(
            lines[start - 1], list(row_lines.values()), len(names)
        ):
            rows = {
                line_number: [line[span].strip(' "') for span in spans]
                for line_number, line in row_lines.items()
            }
    for line_number, cells in rows.items():
        if count_cells(cells) > len(names):
            raise InputError(
                f"line {line_number} has {count_cells(cells)} cells; expected at most "
                f"{len(names)}, one per column. Name every column, and quote any cell that "
                f"contains {delimiter!r}."
            )
    next_line = lines[start] if start < len(lines) else ""
    subheader = _split_line(next_line.lstrip("# "), delimiter) if _is_comment(next_line) else []
    return TextTable(names, rows, delimiter, list(lines[: start - 1]), subheader)
