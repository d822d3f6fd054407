"""`deepsep fetch`: download external data once, and verify it."""

import logging
import os
from functools import partial
from pathlib import Path

import platformdirs

from deepsep.io.data_manifest import RemoteFile, find_remote_files
from deepsep.io.download import download_file
from deepsep.io.download_checks import find_file_defect
from deepsep.options.external import FetchOptions
from deepsep.options.keywords import accept_options
from deepsep.runtime.errors import InputError
from deepsep.runtime.resources import check_resource_limits

log = logging.getLogger(__name__)


@accept_options(FetchOptions)
def fetch(options: FetchOptions) -> list[Path]:
    """Download the named files that are missing, and verify all of them.

    Returns
    -------
    list of Path
        The local path of each file.

    Raises
    ------
    InputError
        If a download fails, or if a file outside the cache is not the expected one.
    """
    cache_directory = platformdirs.user_cache_path("deepsep") / "data"
    directory = Path(options.out or os.environ.get("DEEPSEP_DATA") or cache_directory)
    mirror = options.mirror or os.environ.get("DEEPSEP_MIRROR")
    files = {directory / f.name: f for name in options.names for f in find_remote_files(name)}
    missing_files = {
        path: file
        for path, file in files.items()
        if _needs_download(path, file, may_replace=directory == cache_directory)
    }
    disk_bytes = sum(file.entry.bytes or file.entry.about_bytes for file in missing_files.values())
    check_resource_limits(disk_bytes=disk_bytes, output_path=directory, remedy="fetch fewer files")
    for number, (path, file) in enumerate(missing_files.items(), 1):
        url, find_defect = file.build_url(mirror), partial(find_file_defect, remote_file=file)
        log.info("File %d of %d: %s", number, len(missing_files), url)
        download_file(url, path, find_defect, progress=options.progress)
    if unverified_count := sum(file.entry.sha256 is None for file in files.values()):
        log.info(
            "No checksum is known for %d of the files; only their size and format are checked.",
            unverified_count,
        )
    for credit in filter(None, dict.fromkeys(file.credit for file in files.values())):
        log.info("Credit: %s.", credit)
    return list(files)


def _needs_download(path: Path, file: RemoteFile, *, may_replace: bool) -> bool:
    if not path.exists():
        return True
    defect = find_file_defect(path, file)
    if defect and not may_replace:  # outside the cache, it may be the user's own file
        raise InputError(f"{path} already exists, and {defect}. Move or delete it, and run again.")
    if defect:
        log.warning("Downloading %s again, because %s.", path, defect)
    return bool(defect)
