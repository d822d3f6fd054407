"""Versioned JSON records, which describe the models, datasets and runs that deepsep stores."""

import json
from pathlib import Path

from deepsep.io.atomic_writes import write_text_atomically
from deepsep.io.files import wrap_input_errors
from deepsep.runtime.errors import InputError
from deepsep.runtime.frozen_model import FrozenModel

FORMAT_VERSION = 1


class VersionedRecord(FrozenModel):
    """Base class of the stored JSON records, which carry their format version."""

    format_version: int = FORMAT_VERSION

    def to_json(self) -> str:
        """Serialize the record as indented JSON with a final newline."""
        return self.model_dump_json(indent=1) + "\n"

    def write_json(self, path: Path) -> None:
        """Write the record to `path` atomically."""
        write_text_atomically(path, self.to_json())


def check_format_version(format_version: int) -> None:
    """Raise `InputError` if `format_version` is newer than this release supports."""
    if format_version > FORMAT_VERSION:
        raise InputError(
            f"format_version is {format_version}; this release reads versions up to "
            f"{FORMAT_VERSION}. Upgrade deepsep."
        )


def parse_record[RecordT: VersionedRecord](schema: type[RecordT], content: object) -> RecordT:
    """Validate decoded JSON as an instance of `schema`.

    The version is checked first, so that a newer record is not reported as having unknown keys.
    """
    check_format_version(VersionedRecord.model_validate(content, extra="ignore").format_version)
    return schema.model_validate(content)


def read_record[RecordT: VersionedRecord](schema: type[RecordT], path: Path) -> RecordT:
    """Read a JSON file as an instance of `schema`."""
    with wrap_input_errors(path):
        return parse_record(schema, json.loads(path.read_text(encoding="utf-8-sig")))
