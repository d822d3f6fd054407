"""Checks of output paths, which run before a command starts computing, and directory locks."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import filelock

from deepsep.io.atomic_writes import is_staging_directory
from deepsep.io.files import PathLike, wrap_input_errors
from deepsep.runtime.errors import InputError
from deepsep.runtime.resources import find_existing_ancestor


def _is_same_file(path: Path, other: Path) -> bool:
    """Return whether two paths, which need not exist, are the same file or links to it."""
    return path.resolve() == other.resolve() or (
        path.exists() and other.exists() and path.samefile(other)
    )


def check_output_files(outputs: dict[str, PathLike | None], inputs: Iterable[object]) -> None:
    """Raise `InputError` if an output is not writable, or is an input or another output.

    Parameters
    ----------
    outputs
        The path for each command-line flag, such as ``--out``. None values are skipped.
    inputs
        The command's inputs. Values other than paths, such as arrays, are skipped.
    """
    used_paths = [Path(source) for source in inputs if isinstance(source, str | os.PathLike)]
    for flag, value in outputs.items():
        if value is None:
            continue
        path = Path(value)
        if path.is_dir():
            raise InputError(f"{flag} {path} is a directory; expected a file. Append a file name.")
        if any(_is_same_file(path, used_path) for used_path in used_paths):
            raise InputError(
                f"{flag} {path} is one of the inputs or another output, which would be "
                "overwritten. Use a different file name."
            )
        ancestor = find_existing_ancestor(path.parent)
        if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
            raise InputError(
                f"{flag} {path} cannot be written: {ancestor} is not a writable directory. Use a "
                "different path, or change the permissions."
            )
        used_paths.append(path)


def check_output_directory(
    directory: PathLike, file_names: Sequence[str], inputs: Iterable[object] = ()
) -> None:
    """Raise `InputError` if writing `file_names` would overwrite another command's output.

    A command writes `file_names[0]` first, so its presence shows that the other files come from an
    earlier run of the same command, unless the directory is that of a training run. Each file must
    also pass `check_output_files`.
    """
    directory = Path(directory)
    existing_names = [name for name in file_names if (directory / name).exists()]
    if existing_names and (existing_names[0] != file_names[0] or (directory / "run.json").exists()):
        raise InputError(
            f"{directory} contains {existing_names[0]} from another command, which would be "
            "overwritten. Choose another --out."
        )
    sources = list(inputs)
    for name in file_names:
        check_output_files({"--out": directory / name}, sources)


def is_unused_directory(path: Path) -> bool:
    """Return whether `path` is absent, or a directory with nothing but staging directories."""
    return not path.exists() or (path.is_dir() and all(map(is_staging_directory, path.iterdir())))


def check_unused_directory(path: PathLike) -> None:
    """Raise `InputError` unless `is_unused_directory(path)`."""
    if not is_unused_directory(Path(path)):
        raise InputError(
            f"{path} exists and is not an empty directory. Choose another --out, or delete it."
        )


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and hold an exclusive lock on it for the duration of the block.

    The operating system releases the lock if the process is killed.

    Raises
    ------
    InputError
        If another process holds the lock.
    """
    lock = filelock.FileLock(directory / ".lock", blocking=False)
    with wrap_input_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout as error:
            raise InputError(
                "Another run has locked this directory. Wait until it exits, or choose another "
                "--out."
            ) from error
    try:
        yield
    finally:
        lock.release()
