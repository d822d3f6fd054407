"""Data manifests: TOML lists of the external files that ``deepsep fetch`` downloads."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from pydantic import Field

from deepsep.io.files import PathLike, read_toml, wrap_input_errors
from deepsep.runtime.errors import InputError
from deepsep.runtime.frozen_model import FrozenModel

MANIFEST_DIRECTORY = Path(__file__).parents[1] / "data_manifest"


class FileEntry(FrozenModel):
    """One ``[[files]]`` table: the file `name` in the remote directory `source`.

    The entry expands to `count` files, with ``{n}`` replaced by 00000, 00001, ...
    """

    name: str = Field(pattern=r"^\w[\w.=+{}-]*$")
    description: str = ""
    source: str | None = Field(None, pattern=r"^https?://")
    unit: str | None = None
    bytes: int | None = Field(None, ge=0)
    # An estimate for the disk space check, where `bytes` is unknown.
    about_bytes: int = Field(0, ge=0)
    sha256: str | None = Field(None, pattern=r"^[0-9a-fA-F]{64}$")
    count: int = Field(1, ge=1, le=10**4)


class RemoteFile(NamedTuple):
    """One file to download, with ``{n}`` substituted in its `name` and `source`."""

    name: str
    source: str
    entry: FileEntry
    credit: str

    def build_url(self, mirror: str | None = None) -> str:
        """Build the URL of the file at `source`, or at `mirror` if one is given."""
        return f"{(mirror or self.source).rstrip('/')}/{quote(self.name, '=')}"


class DataManifest(FrozenModel):
    """The contents of one TOML file. `source` is the default for entries that have none."""

    description: str = ""
    credit: str = ""
    source: str = Field(pattern=r"^https?://")
    files: tuple[FileEntry, ...]

    def iterate_files(self) -> Iterator[RemoteFile]:
        """Yield every file, expanding the entries with a `count`."""
        for entry in self.files:
            for index in range(entry.count):
                templates = (entry.name, entry.source or self.source)
                name, source = (template.replace("{n}", f"{index:05d}") for template in templates)
                yield RemoteFile(name, source, entry, self.credit)


def _read_data_manifest(path: Path) -> DataManifest:
    with wrap_input_errors(path):
        return DataManifest(**read_toml(path))


@functools.cache
def load_data_manifests() -> Mapping[str, DataManifest]:
    """Load the packaged manifests, keyed by data set name in alphabetical order."""
    paths = sorted(MANIFEST_DIRECTORY.glob("*.toml"), key=lambda path: path.stem)
    return {path.stem: _read_data_manifest(path) for path in paths}


def find_remote_files(name: PathLike) -> list[RemoteFile]:
    """Resolve an argument of ``deepsep fetch`` to the files to download.

    `name` is a packaged data set, the path of a TOML manifest, or the name of a file in a packaged
    data set. Names are case-insensitive.
    """
    key, manifests = str(name).lower(), load_data_manifests()
    if key.endswith(".toml") or key in manifests:
        return list((manifests.get(key) or _read_data_manifest(Path(name))).iterate_files())
    files = (file for manifest in manifests.values() for file in manifest.iterate_files())
    if matches := [file for file in files if file.name.lower() == key]:
        return matches
    raise InputError(
        f"Unknown data set or file {str(name)!r}; expected one of {', '.join(manifests)}, a file "
        "name from deepsep fetch --list NAME, or the path of a TOML manifest."
    )
