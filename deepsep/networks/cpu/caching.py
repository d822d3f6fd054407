"""The on-disk cache of Numba's compiled kernels."""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import platformdirs

from deepsep.runtime.sharding import get_worker_shard


def jit_with_disk_cache(**jit_options: bool) -> Callable[[Callable[..., None]], Any]:
    """Return a ``numba.njit`` decorator that caches on disk if a directory is writable.

    Numba detects changes only in a function's own file, and does not lock its cache. The cache
    directory is therefore specific to the source of the `networks` package and to the worker.
    """
    source_paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, source_paths))).hexdigest()[:16]

    def decorate(function: Callable[..., None]) -> Any:
        compiled, configured_directory = numba.njit(**jit_options)(function), numba.config.CACHE_DIR
        root = configured_directory or platformdirs.user_cache_dir("deepsep")
        numba.config.CACHE_DIR = str(Path(root, f"{digest}-{get_worker_shard().index}"))
        with contextlib.suppress(RuntimeError):  # no writable directory
            compiled.enable_caching()
        numba.config.CACHE_DIR = configured_directory
        return compiled

    return decorate
