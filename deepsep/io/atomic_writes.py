"""Atomic file writes.

A file is written in a hidden staging directory beside its destination, flushed to disk and then
renamed. After a kill, a crash or a full disk, the destination holds the complete old or new file.
"""

import functools
import os
import re
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from deepsep.io.files import PathLike
from deepsep.runtime.errors import InputError

FileWriter = Callable[[Path], object]

_STAGING_NAME = re.compile(r"\.partial-deepsep-(?P<host>.*)-(?P<pid>\d+)-\w+")
_STALE_AGE_SECONDS = 86400

# Libraries select a format by these suffixes, so the staged file keeps its name. Any other staged
# file is named "unfinished", so that no glob such as *.fits matches it.
_FORMAT_SUFFIXES = (".gz", ".bz2", ".xz", ".keras")


def is_staging_directory(path: Path) -> bool:
    """Return whether `path` is named like the staging directory of an atomic write."""
    return _STAGING_NAME.fullmatch(path.name) is not None


def _get_pid_namespace_id() -> str:
    """Identify the scope in which process IDs are unique. Containers may share a host name."""
    namespace_file = Path("/proc/self/ns/pid")
    inode = namespace_file.stat().st_ino if namespace_file.exists() else 0
    return f"{socket.gethostname()}.{inode}"


def _is_stale(staging_directory: Path, namespace_id: str, pid: int) -> bool:
    """Return whether the writer has exited, or for another PID namespace, is idle for a day."""
    if namespace_id == _get_pid_namespace_id():
        return not psutil.pid_exists(pid)
    last_modified = max(
        path.stat().st_mtime for path in (staging_directory, *staging_directory.iterdir())
    )
    return time.time() - last_modified > _STALE_AGE_SECONDS


@functools.cache
def _remove_stale_staging_directories(directory: Path) -> None:
    """Delete the staging directories of killed processes, once per directory and process."""
    for entry in directory.iterdir():
        if match := _STAGING_NAME.fullmatch(entry.name):
            with suppress(OSError):  # another process may be removing it concurrently
                if _is_stale(entry, match["host"], int(match["pid"])):
                    shutil.rmtree(entry)


@contextmanager
def _create_staging_path(path: Path) -> Iterator[Path]:
    """Yield a path in a new temporary directory on the same file system as `path`."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_stale_staging_directories(path.parent.absolute())
        prefix = f".partial-deepsep-{_get_pid_namespace_id()}-{os.getpid()}-"
        with tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent) as directory:
            yield Path(directory, path.name if path.suffix in _FORMAT_SUFFIXES else "unfinished")
    except OSError as error:
        raise InputError(
            f"{path} could not be written: {error.strerror or error}. Check the free disk space "
            "and the permissions, and run the command again."
        ) from error


def _fsync_file(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replace_file_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a staging path, and rename it to `path` if the block exits without an exception.

    Missing parent directories are created. An `OSError` is re-raised as `InputError`.
    """
    with _create_staging_path(Path(path)) as staging_path:
        yield staging_path
        _fsync_file(staging_path)
        staging_path.replace(path)


def write_files_atomically(writers: Mapping[PathLike, FileWriter | str]) -> None:
    """Stage all files, then rename them in order, so that a failed write replaces none.

    Parameters
    ----------
    writers
        For each destination, its text or a function that writes to a given path.
    """
    with ExitStack() as stack:
        staging_paths = {}
        for path, writer in writers.items():
            staging_path = stack.enter_context(_create_staging_path(Path(path)))
            staging_paths[path] = staging_path
            if isinstance(writer, str):
                staging_path.write_text(writer, encoding="utf-8")
            else:
                writer(staging_path)
            _fsync_file(staging_path)
        for path, staging_path in staging_paths.items():
            staging_path.replace(path)


def write_text_atomically(path: PathLike, text: str) -> None:
    """Write `text` to `path` as UTF-8, atomically."""
    write_files_atomically({path: text})
