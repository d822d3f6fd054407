"""A check of the declared HEALPix ordering against the spatial continuity of the map."""

import healpy as hp
import numpy as np

from deepsep.runtime.errors import InputError
from deepsep.sky.pixel_sampling import sample_pixels

_SAMPLE_SIZE = 8000
_MIN_NSIDE = 8
_MIN_RATIO = 1.05
_MIN_STANDARD_ERRORS = 6


def check_ordering(values: np.ndarray, *, nested: bool, source: str, declaration: str) -> None:
    """Reject a map that is continuous only in the ordering that it does not declare.

    The statistic is the mean absolute difference between pixels that are neighbors in one
    ordering and far apart in the other. White noise has no preferred ordering, and passes.

    Parameters
    ----------
    values
        Shape `(12 * nside**2,)`, in storage order, with NaN for invalid pixels.
    nested
        The declared ordering.
    source, declaration
        For the message: the map's name, and the keyword or argument with its value.

    Raises
    ------
    InputError
        If the other ordering has significantly smaller differences than both the declared
        ordering and random pairs of pixels.
    """
    nside = hp.npix2nside(len(values))
    if nside < _MIN_NSIDE:
        return
    sample_size = max(_SAMPLE_SIZE, 32 * nside)  # the fraction of distant pairs falls with nside
    # Zeros are excluded as centers, so that the sample resolves a small footprint.
    pixels = sample_pixels(values, lambda chunk: (chunk < 0) | (chunk > 0), sample_size)
    if len(pixels) < 2:
        return
    sample = values[pixels].astype(float)
    low, median, high = np.percentile(sample, [16, 50, 84])
    scale = high - low or np.abs(sample).max()

    def compress_range(pixel_values: np.ndarray) -> np.ndarray:
        """Limit the weight of bright sources and sentinels."""
        return np.arcsinh((pixel_values - median) / scale)

    def compute_differences(nest: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the differences across all pixel sides, and across those between distant rings."""
        neighbors = hp.get_all_neighbours(nside, pixels, nest=nest)[::2]
        differences = np.abs(compress_range(values[neighbors]) - compress_range(sample))
        is_valid = ~np.isnan(differences)
        # In RING order every side is shared with another ring.
        is_distant = np.abs(neighbors - pixels) > (8 * nside if nest else 0)
        return differences[is_valid], differences[is_valid & is_distant]

    (declared_all, declared_distant), (other_all, other_distant) = map(
        compute_differences, (nested, not nested)
    )
    random_pixels = np.random.default_rng(0).permutation(
        sample_pixels(values, np.isfinite, sample_size)
    )
    random_differences = np.abs(
        compress_range(np.resize(values[random_pixels], len(sample))) - compress_range(sample)
    )
    if (
        _has_smaller_mean(other_distant, declared_distant)
        and _has_smaller_mean(other_distant, random_differences)
        and other_all.mean() < declared_all.mean()
    ):
        declared_name, other_name = ("NESTED", "RING") if nested else ("RING", "NESTED")
        raise InputError(
            f"{source}: {declaration} declares {declared_name} order, but the pixels are in "
            f"{other_name} order: the mean difference between neighbors is "
            f"{other_distant.mean():.2g} as {other_name} and {declared_distant.mean():.2g} as "
            f"{declared_name}, relative to the map's 16-84 percentile range. Set ORDERING = "
            f"'{other_name}' in a file, or nest={not nested} for an array."
        )


def _has_smaller_mean(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether the mean of `first` is significantly below that of `second`."""
    if min(len(first), len(second)) < 20:
        return False
    standard_error = np.sqrt(first.var() / len(first) + second.var() / len(second))
    return bool(
        second.mean() > _MIN_RATIO * first.mean()
        and second.mean() - first.mean() > _MIN_STANDARD_ERRORS * standard_error
    )
