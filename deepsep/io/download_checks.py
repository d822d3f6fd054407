"""Verification of a downloaded file against its entry in a data manifest."""

import hashlib
import zipfile
from pathlib import Path

from deepsep.io.data_manifest import RemoteFile
from deepsep.io.fits.headers import check_file_size, is_fits_path, iterate_tables, open_fits
from deepsep.runtime.errors import InputError

_PLACEHOLDER_PREFIXES = (b"<!doctype html", b"<html", b"version https://git-lfs")
_ZIP_PREFIX = b"pk\3\4"  # in lower case, like the others


def find_file_defect(path: Path, remote_file: RemoteFile) -> str | None:
    """Describe why `path` is not a complete copy of `remote_file`, or return None.

    A file without a listed checksum is checked only for its size and the structure of its format.
    """
    entry, byte_count = remote_file.entry, path.stat().st_size
    if entry.bytes not in (None, byte_count):
        return f"it has {byte_count} bytes, expected {entry.bytes}"
    if entry.sha256:
        with path.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        return (
            None if sha256 == entry.sha256.lower() else "its checksum differs from the manifest's"
        )
    if is_fits_path(remote_file.name) and not _is_complete_fits_file(path):
        return "it is not a complete FITS file"
    with path.open("rb") as file:
        prefix = file.read(64).lstrip().lower()
    if not prefix or prefix.startswith(_PLACEHOLDER_PREFIXES):
        return "it is empty, an HTML page or a Git LFS pointer"
    if prefix.startswith(_ZIP_PREFIX) and not zipfile.is_zipfile(path):
        return "it is not a complete zip archive"
    return None


def _is_complete_fits_file(path: Path) -> bool:
    try:
        with open_fits(path, verify_checksum=True) as hdus:
            check_file_size(next(iterate_tables(hdus), hdus[-1]))
            return any(hdu.size for hdu in hdus)
    except InputError:
        return False
