"""Seeded pixel samples of maps of any size, without full-size temporary arrays."""

from collections.abc import Callable, Iterator

import numpy as np

PIXELS_PER_CHUNK = 2**22

type Predicate = Callable[[np.ndarray], np.ndarray]


def iterate_chunks(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the start index and a view of each chunk of a 1-D array."""
    for start in range(0, len(values), PIXELS_PER_CHUNK):
        yield start, values[start : start + PIXELS_PER_CHUNK]


def count_pixels(values: np.ndarray, predicate: Predicate) -> int:
    """Count the elements of a 1-D array that satisfy an elementwise `predicate`."""
    return sum(int(np.count_nonzero(predicate(chunk))) for _, chunk in iterate_chunks(values))


def sample_pixels(values: np.ndarray, predicate: Predicate, sample_size: int) -> np.ndarray:
    """Draw a uniform sample of the indices at which an elementwise `predicate` holds.

    Returns
    -------
    ndarray
        Sorted distinct indices into the 1-D array `values`: between about `sample_size / 4` and
        `sample_size` of them, or all if there are fewer. The sample is deterministic.
    """
    rng = np.random.default_rng(0)
    if len(values) > 4 * sample_size:
        indices = np.sort(rng.choice(len(values), sample_size, replace=False, shuffle=False))
        indices = indices[predicate(values[indices])]
        if len(indices) >= sample_size // 4:
            return indices
    fraction = min(1.0, sample_size / max(1, count_pixels(values, predicate)))
    samples = []
    for start, chunk in iterate_chunks(values):
        indices = np.flatnonzero(predicate(chunk))
        samples.append(start + rng.choice(indices, round(fraction * len(indices)), replace=False))
    return np.sort(np.concatenate(samples))


def sample_nonzero_pixels(values: np.ndarray, sample_size: int) -> np.ndarray:
    """Draw a sample of the indices at which `values` is not 0 or false, as `sample_pixels` does."""
    return sample_pixels(values, lambda chunk: chunk != 0, sample_size)
