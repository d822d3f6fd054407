"""A thread pool for work that releases the GIL, as NumPy and the harmonic transforms do."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

MAX_PARALLEL_PIXEL_COUNT = 12 * 512**2  # larger skies are simulated one at a time

_MAX_THREAD_COUNT = 4  # each thread keeps its own maps in memory


def get_thread_count() -> int:
    """Get the number of threads that `run_thread_pool` uses."""
    return min(_MAX_THREAD_COUNT, os.cpu_count() or 1)


def run_thread_pool[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], *, parallel: bool = True
) -> Iterator[Result]:
    """Yield ``function(item)`` for each item in order, computed in a thread pool if `parallel`."""
    if not parallel:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(get_thread_count()) as pool:
        yield from pool.map(function, items)
