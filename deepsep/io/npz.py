"""NumPy `.npz` archives, read without pickle and with each array's CRC-32 verified."""

import json
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from deepsep.io.atomic_writes import replace_file_atomically
from deepsep.io.files import PathLike, wrap_input_errors
from deepsep.io.versions import VersionedRecord, parse_record
from deepsep.runtime.errors import InputError

# The exceptions that a damaged zip archive can raise, depending on which bytes are corrupt.
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ValueError)
# NumPy parses an array's header as a Python literal, before the CRC-32 is known.
_NPY_HEADER_ERRORS = (SyntaxError, TokenError, TypeError)

DAMAGED_FILE_MESSAGE = (
    "the file is damaged or was not written by deepsep. Copy it again, or rerun the command that "
    "wrote it."
)
DAMAGED_CACHE_MESSAGE = "the file is damaged. Delete it and run the command again to regenerate it."


def save_npz(path: Path, arrays: Mapping[str, Any]) -> None:
    """Write an uncompressed archive to exactly `path`. The write is not atomic."""
    with path.open("wb") as file:  # given a path, NumPy would append ".npz"
        np.savez(file, **arrays)


def _read_archive(file: IO[bytes]) -> dict[str, np.ndarray]:
    """Read the arrays and verify the checksums in one pass, which `np.load` does not guarantee."""
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                if name.endswith(".npy"):
                    array = np.lib.format.read_array(member, allow_pickle=False)
                    arrays[name.removesuffix(".npy")] = array
                member.read()  # zipfile verifies the CRC-32 only at the end of the member
    return arrays


def load_npz(
    path: PathLike, required_keys: Sequence[str], error_message: str
) -> dict[str, np.ndarray]:
    """Read all arrays of an archive, in stored order.

    Raises
    ------
    InputError
        With `path` and `error_message`, if the archive is damaged or lacks one of `required_keys`.
    """
    with wrap_input_errors(path), Path(path).open("rb") as file:
        try:
            arrays = _read_archive(file)
        except (*ZIP_ERRORS, *_NPY_HEADER_ERRORS, OSError) as error:
            raise InputError(error_message) from error
        if not arrays.keys() >= set(required_keys):
            raise InputError(error_message)
    return arrays


def write_arrays(
    path: PathLike, description: VersionedRecord, arrays: Sequence[np.ndarray]
) -> None:
    """Write `arrays` as `arr_0`, `arr_1`, ... and `description` as JSON, atomically."""
    named_arrays = {f"arr_{index}": array for index, array in enumerate(arrays)}
    with replace_file_atomically(path) as staging_path:
        save_npz(staging_path, {"description": description.model_dump_json(), **named_arrays})


def read_arrays[RecordT: VersionedRecord](
    path: PathLike, schema: type[RecordT], error_message: str = DAMAGED_FILE_MESSAGE
) -> tuple[RecordT, list[np.ndarray]]:
    """Read a file from `write_arrays`: its description as a `schema` instance, and its arrays."""
    arrays = load_npz(path, ["description"], error_message)
    with wrap_input_errors(path):
        description = parse_record(schema, json.loads(str(arrays.pop("description"))))
    return description, list(arrays.values())
