"""Limits on memory and disk space, which a command checks before it starts."""

import logging
import os
import resource
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from deepsep.runtime.errors import InputError

log = logging.getLogger(__name__)

GIB = 2**30
MEMORY_VARIABLE = "DEEPSEP_MEMORY_GIB"

_PROCESS_CGROUPS_PATH = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_LIMIT_FILE_BY_CONTROLLER = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # cgroup v2, v1


def _read_cgroup_limits() -> Iterator[int]:
    """Read the memory limits of this process's control groups, which Slurm and containers set."""
    if not _PROCESS_CGROUPS_PATH.exists():
        return
    for line in _PROCESS_CGROUPS_PATH.read_text().splitlines():
        _, controller, group_name = line.split(":", 2)
        if file_name := _LIMIT_FILE_BY_CONTROLLER.get(controller):
            group = PurePosixPath(group_name.lstrip("/"))
            for ancestor in (group, *group.parents):
                path = _CGROUP_ROOT / controller / ancestor / file_name
                if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdigit():
                    yield int(text)


def get_memory_limit_bytes() -> float:
    """Get the memory that this process may use, including what it has already allocated.

    This is DEEPSEP_MEMORY_GIB if that is set, and otherwise the least of the available memory, the
    limit on the address space and the limits of the control groups.
    """
    if override_gib := os.environ.get(MEMORY_VARIABLE):
        try:
            return float(override_gib) * GIB
        except ValueError:
            raise InputError(f"{MEMORY_VARIABLE} must be a number, got {override_gib!r}.") from None
    available_bytes = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    address_space_bytes = resource.getrlimit(resource.RLIMIT_AS)[0]
    limits = (available_bytes, address_space_bytes, *_read_cgroup_limits())
    return min(limit for limit in limits if limit > 0)


def find_existing_ancestor(path: str | os.PathLike[str]) -> Path:
    """Find `path` itself if it exists, or else its nearest existing parent."""
    path = Path(path).absolute()
    return next(ancestor for ancestor in (path, *path.parents) if ancestor.exists())


def count_npz_bytes(directory: Path) -> int:
    """Sum the sizes of the .npz files below `directory`, in which other processes may write."""
    paths = (parent / name for parent, _, names in directory.walk() for name in names)
    return sum(path.stat().st_size for path in paths if path.suffix == ".npz")


def check_resource_limits(
    *,
    memory_bytes: float = 0,
    disk_bytes: float = 0,
    output_path: str | os.PathLike[str] | None = None,
    remedy: str,
) -> None:
    """Log a run's estimated resource use, or raise `InputError` if it exceeds a limit.

    Parameters
    ----------
    memory_bytes
        The estimated peak memory.
    disk_bytes, output_path
        The estimated size of the output, and where it is written.
    remedy
        How to reduce the estimate, as a clause for the error message: "use fewer skies".
    """
    estimates, limit_bytes = [], get_memory_limit_bytes()
    if memory_bytes > limit_bytes:
        raise InputError(
            f"The estimated peak of {memory_bytes / GIB:.3g} GiB of memory exceeds the limit of "
            f"{limit_bytes / GIB:.3g} GiB. Request more memory, or {remedy}. Set {MEMORY_VARIABLE} "
            "to override the detected limit."
        )
    if memory_bytes:
        estimates.append(
            f"{memory_bytes / GIB:.1f} GiB of memory ({limit_bytes / GIB:.1f} available)"
        )
    if output_path is not None and disk_bytes > 0:
        free_bytes = shutil.disk_usage(find_existing_ancestor(output_path)).free
        if disk_bytes > free_bytes:
            raise InputError(
                f"The estimated {disk_bytes / 1e9:.3g} GB of disk space for {output_path} exceeds "
                f"the {free_bytes / 1e9:.3g} GB that is free. Free some space, use a different "
                f"--out, or {remedy}."
            )
        estimates.append(
            f"{max(disk_bytes / 1e9, 0.1):.1f} GB of disk space ({free_bytes / 1e9:.1f} free)"
        )
    if estimates:
        log.info("Estimated resource use: %s.", " and ".join(estimates))
