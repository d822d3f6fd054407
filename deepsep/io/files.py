"""Conversion of read and validation errors to `InputError`, and TOML parsing."""

import csv
import os
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from deepsep.runtime.errors import InputError

PathLike = str | os.PathLike[str]

TRUNCATED_FILE_MESSAGE = "the file is truncated or damaged. Copy or download it again."


@contextmanager
def wrap_input_errors(source: PathLike) -> Iterator[None]:
    """Re-raise I/O, decoding and validation errors as `InputError`, prefixed with `source`.

    An `InputError` is a `ValueError`, so nested contexts each add their prefix. Messages that are
    raised inside this context therefore start in lower case and omit the file name.
    """
    try:
        yield
    except ValidationError as error:
        details = "; ".join(map(_format_validation_error, error.errors()))
        raise InputError(f"{source}: {details}") from error
    except OSError as error:
        raise InputError(f"{source}: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        line_number = 1 + error.object.count(b"\n", 0, error.start)
        raise InputError(
            f"{source}: the file is not UTF-8 text (invalid byte in line {line_number}). Save it "
            "as UTF-8; in a spreadsheet program, choose 'CSV UTF-8'."
        ) from error
    except (ValueError, csv.Error) as error:
        raise InputError(f"{source}: {error}") from error


def _format_validation_error(detail: Any) -> str:
    """Format one pydantic error with its key and value. List positions count from 1."""
    key = " ".join(str(part + 1) if isinstance(part, int) else part for part in detail["loc"])
    if detail["type"] == "extra_forbidden":
        return f"unknown key {key!r}; correct or remove it"
    if detail["type"] == "missing":
        return f"the required key {key!r} is missing"
    message = detail["msg"].removeprefix("Value error, ")
    if not key or isinstance(detail["input"], dict | list | tuple):
        return f"{key}: {message}".lstrip(": ")
    return f"{key} = {detail['input']!r}: {message}"


def read_toml(path: PathLike) -> dict[str, Any]:
    """Parse a TOML file, which may start with a UTF-8 byte order mark."""
    return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
