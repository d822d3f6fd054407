"""Detection of undeclared fill values: sentinels and constant regions of unobserved pixels."""

import logging
from collections.abc import Iterator

import numpy as np

from deepsep.sky.geometry import Geometry, compute_direction_cosines, get_neighbors_or_self
from deepsep.sky.pixel_sampling import Predicate, count_pixels, iterate_chunks, sample_pixels
from deepsep.sky.sphere import Sphere

log = logging.getLogger(__name__)

_SAMPLE_SIZE = 40_000
_EDGE_SAMPLE_SIZE = 1000
_PROFILE_PIXELS = 32
_COMPACT_PIXELS = 6

_CONVENTIONAL_SENTINELS = np.outer(
    (99, 99.9, 99.99, 999, 999.9, 999.99, 9999, 9999.9, 32767, 32768, 65535, 99999, 999999, 2**31),
    (-1, 1),
).ravel()

# Rows of (minimum pixel count, minimum distance from the median relative to any other value's).
_OUTLIER_THRESHOLDS = ((5, 1.5), (2, 100.0), (1, 1e6))
# A value is overrepresented if its count exceeds that of the nearby values by this factor.
_COUNT_RATIO = 5
_MIN_DISTINCT_VALUES = 16
_MIN_REGION_PIXELS = 4
_ROUNDING_TOLERANCE = 1e-4  # relative; it allows for a difference of two float32 maps
_FLOAT32_TOLERANCE = 3e-7
_MIN_DIPOLE_REGION_FRACTION, _MIN_DIPOLE_FIT_PIXELS = 0.01, 20

# Fraction of edge pixels at which the amplitude rises inwards: 0.5 where a footprint cuts a map.
_MIN_RISING_FRACTION = 0.8
_MAX_SIGN_CHANGE_FRACTION = 0.3
# Below this fraction of the 99th percentile, the tail of a computed profile may oscillate.
_NUMERICAL_FLOOR = 1e-4


def mask_fill_values(values: np.ndarray, geometry: Geometry, source: str) -> np.ndarray:
    """Set undeclared sentinels and constant unobserved regions to NaN, in place, and log them.

    Parameters
    ----------
    values
        Shape `(geometry.size,)`, in any unit, RING-ordered on the sphere. NaN marks invalid pixels.
    geometry
        The pixelization, which defines the neighbors of a pixel.
    source
        The name of the map in the log.

    Returns
    -------
    ndarray
        `values`.
    """
    sample = _sample_values(values)
    for sentinel in _find_sentinels(values, sample):
        pixel_count = _mask_value(values, sentinel)
        log.info(
            "%s: %d pixels equal the sentinel %g and are treated as unobserved.",
            source,
            pixel_count,
            sentinel,
        )
        sample = _sample_values(values)
    for fill_value in _find_region_values(values, sample):
        sky_pixels = sample_pixels(values, _build_inequality_test(fill_value), _SAMPLE_SIZE)
        if not len(sky_pixels) or _is_source_baseline(values, geometry, fill_value, sky_pixels):
            continue
        if _is_possible_sky_value(values, fill_value, sky_pixels):
            pixel_count = _mask_blocks(values, geometry, fill_value, sky_pixels)
        else:
            pixel_count = _mask_value(values, fill_value)
        if pixel_count:
            log.info(
                "%s: %d pixels (%.3g %%) in regions of %s are treated as unobserved.",
                source,
                pixel_count,
                100 * pixel_count / len(values),
                f"the constant {fill_value:g}" if fill_value else "exact zeros",
            )
    if isinstance(geometry, Sphere):
        _mask_dipole_regions(values, geometry, source)
    return values


def _mask_dipole_regions(values: np.ndarray, sphere: Sphere, source: str) -> None:
    """Mask a constant region from which a dipole was subtracted, as by `healpy.remove_dipole`."""
    pixels = sample_pixels(values, np.isfinite, _SAMPLE_SIZE // 4)
    if len(pixels) < _MIN_DIPOLE_FIT_PIXELS / _MIN_DIPOLE_REGION_FRACTION:
        return
    sample = values[pixels].astype(float)
    design_matrix = np.vstack([np.ones(len(pixels)), sphere.compute_unit_vectors(pixels)]).T
    roughness = np.abs(sample - values[get_neighbors_or_self(sphere, pixels)].mean(axis=0))
    # Some observed pixels are locally smooth by chance, so the fit is trimmed repeatedly.
    smoothest = np.argsort(roughness)[: round(2 * _MIN_DIPOLE_REGION_FRACTION * len(pixels))]
    inliers = smoothest
    for _ in range(8):
        coefficients = np.linalg.lstsq(design_matrix[inliers], sample[inliers])[0]
        residuals = np.abs(sample - design_matrix @ coefficients)
        inliers = smoothest[residuals[smoothest] <= np.median(residuals[smoothest])]
    tolerance = _FLOAT32_TOLERANCE * np.linalg.norm(coefficients)
    is_dipole = np.linalg.norm(coefficients[1:]) > 1000 * tolerance
    if not is_dipole or np.mean(residuals < tolerance) < _MIN_DIPOLE_REGION_FRACTION:
        return
    difference = values - coefficients[0] - compute_direction_cosines(sphere, coefficients[1:])
    difference[np.abs(difference) < tolerance] = 0
    sky_pixels = sample_pixels(difference, _build_inequality_test(0), _SAMPLE_SIZE)
    if len(sky_pixels) and not _is_source_baseline(difference, sphere, 0, sky_pixels):
        values[difference == 0] = np.nan
        percent = 100 * np.mean(difference == 0)
        log.info(
            "%s: %.3g %% of the pixels equal a pure dipole and are treated as unobserved.",
            source,
            percent,
        )


def _build_inequality_test(value: float) -> Predicate:
    """Build the elementwise predicate "is neither `value` nor NaN"."""
    return lambda chunk: (chunk < value) | (chunk > value)  # false for NaN


def _sample_values(values: np.ndarray) -> np.ndarray:
    return values[sample_pixels(values, np.isfinite, _SAMPLE_SIZE)]


def _count_value(values: np.ndarray, value: float) -> int:
    return count_pixels(values, lambda chunk: chunk == value)


def _mask_value(values: np.ndarray, value: float) -> int:
    """Set the pixels equal to `value` to NaN, and return their count."""
    pixel_count = _count_value(values, value)
    for _, chunk in iterate_chunks(values):
        chunk[chunk == value] = np.nan
    return pixel_count


def _find_sentinels(values: np.ndarray, sample: np.ndarray) -> Iterator[float]:
    """Yield sentinels. The caller masks each one before the search continues."""
    if not len(sample):
        return
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    candidates = np.concatenate([_CONVENTIONAL_SENTINELS, np.float32(_CONVENTIONAL_SENTINELS)])
    candidates = np.unique(candidates.astype(values.dtype))
    candidates = candidates[(candidates >= low) & (candidates <= high)]
    for candidate, pixel_count in _count_candidates(values, candidates).items():
        if pixel_count > _COUNT_RATIO * _compute_nearby_multiplicity(values, candidate):
            yield candidate
    for sign in (-1, 1):
        while (outlier := _find_outlier(values, sign, candidates)) is not None:
            yield outlier


def _count_candidates(values: np.ndarray, candidates: np.ndarray) -> dict[float, int]:
    """Return the pixel counts of the `candidates` that occur over `_COUNT_RATIO` times."""
    counts = {candidate: _count_value(values, candidate) for candidate in candidates}
    return {candidate: count for candidate, count in counts.items() if count > _COUNT_RATIO}


def _compute_nearby_multiplicity(values: np.ndarray, value: float) -> int:
    """Return the largest pixel count of another value within 5 % of `value`, or else 1."""
    low, high = sorted((0.95 * value, 1.05 * value))
    nearby = [
        chunk[(chunk >= low) & (chunk <= high) & (chunk != value)]
        for _, chunk in iterate_chunks(values)
    ]
    return int(np.unique_counts(np.concatenate(nearby)).counts.max(initial=1))


def _find_outlier(values: np.ndarray, sign: int, conventional: np.ndarray) -> float | None:
    """Return the minimum (`sign = -1`) or maximum if it is a sentinel far from all other values."""
    extremum = np.fmax if sign > 0 else np.fmin
    extreme = extremum.reduce(values)
    next_extreme = extremum.reduce([
        extremum.reduce(chunk[chunk != extreme], initial=np.nan)
        for _, chunk in iterate_chunks(values)
    ])  # fmt: skip
    if np.isnan(next_extreme) or extreme == 0:
        return None
    sample = values[sample_pixels(values, _build_inequality_test(extreme), _SAMPLE_SIZE // 10)]
    if len(np.unique(sample)) < _MIN_DISTINCT_VALUES:  # a few sources on a constant baseline
        sample = values[
            sample_pixels(values, _build_inequality_test(np.median(sample)), _SAMPLE_SIZE)
        ]
        sample = sample[sample != extreme]
    levels = np.unique(sample).astype(float)
    if len(levels) < _MIN_DISTINCT_VALUES:
        return None
    low, median, high = np.percentile(levels, [16, 50, 84])
    ratio = abs(float(extreme) - median) / max(abs(float(next_extreme) - median), high - low)
    if ratio <= _OUTLIER_THRESHOLDS[0][1]:
        return None
    pixel_count = _count_value(values, extreme)
    if pixel_count <= _count_value(values, next_extreme) and ratio <= _OUTLIER_THRESHOLDS[1][1]:
        pixel_count = 1  # every value repeats, as in a map upgraded to a higher nside
    is_sentinel = extreme in conventional or any(
        pixel_count >= min_count and ratio > min_ratio
        for min_count, min_ratio in _OUTLIER_THRESHOLDS
    )
    return extreme if is_sentinel else None


def _find_region_values(values: np.ndarray, sample: np.ndarray) -> list[float]:
    """Return 0 if it repeats or is an outlier, and an overrepresented mode: 0 plus an offset."""
    levels, counts = np.unique_counts(sample[sample != 0])
    is_zero_outlier = len(levels) > 1 and np.abs(levels).min() > levels.std(dtype=float)
    min_zero_count = 1 if is_zero_outlier else _MIN_REGION_PIXELS
    region_values = [0.0] if _count_value(values, 0) >= min_zero_count else []
    if len(levels) >= _MIN_DISTINCT_VALUES:
        runner_up_index, mode_index = np.argsort(counts)[-2:]
        is_interior = 0 < mode_index < len(levels) - 1  # an extreme mode is a clipping level
        if is_interior and counts[mode_index] > max(20, _COUNT_RATIO * counts[runner_up_index]):
            region_values.append(levels[mode_index])
    return region_values


def _trace_edge_profiles(
    values: np.ndarray, geometry: Geometry, fill_value: float, sky_pixels: np.ndarray
) -> np.ndarray:
    """Return `values - fill_value` along lines that leave the filled region at sampled points.

    The shape is `(_PROFILE_PIXELS, line_count)`. Row 0 is the first pixel outside the region. A
    line is 0 from where it reenters the region, and NaN where it leaves the valid pixels.
    """
    fill_pixels = sample_pixels(values, lambda chunk: chunk == fill_value, _SAMPLE_SIZE)
    neighbors = geometry.get_neighbors(fill_pixels)
    is_edge = (neighbors >= 0) & _build_inequality_test(fill_value)(values[neighbors])
    directions, pixels = np.nonzero(is_edge)[0], neighbors[is_edge]
    if len(pixels) < _EDGE_SAMPLE_SIZE:  # the region is large, so search from the other side too
        neighbors = geometry.get_neighbors(sky_pixels)
        outward, index = np.nonzero((neighbors >= 0) & (values[neighbors] == fill_value))
        directions = np.append(directions, (outward + 4) % 8)
        pixels = np.append(pixels, sky_pixels[index])
    selected = np.random.default_rng(0).permutation(len(pixels))[:_EDGE_SAMPLE_SIZE]
    directions, pixels = directions[selected], pixels[selected]
    profiles = np.empty((_PROFILE_PIXELS, len(pixels)))
    for row in profiles:
        row[:] = np.where(pixels >= 0, values[pixels] - fill_value, np.nan)
        next_pixels = geometry.get_neighbors(pixels.clip(0))[directions, np.arange(len(pixels))]
        pixels = np.where(pixels >= 0, next_pixels, -1)
    return np.where(np.logical_or.accumulate(profiles == 0), 0, profiles)


def _is_source_baseline(
    values: np.ndarray, geometry: Geometry, fill_value: float, sky_pixels: np.ndarray
) -> bool:
    """Return whether `fill_value` is the true level between the sources of a noiseless map.

    A source fades towards its edge, or has a flat top, and has one sign. At the edge of a
    footprint the amplitude rises inwards as often as it falls, or, if apodized, changes sign.
    """
    sample = values[sky_pixels].astype(float) - fill_value
    has_one_sign = sample.min() > 0 or sample.max() < 0
    amplitudes = np.abs(sample)
    profiles = _trace_edge_profiles(values, geometry, fill_value, sky_pixels)
    # The first different value, since a map upgraded to smaller pixels repeats each value.
    inner = profiles[np.argmax(profiles != profiles[0], axis=0), np.arange(profiles.shape[1])]
    profiles, inner = profiles[:, ~np.isnan(inner)], inner[~np.isnan(inner)]
    if not len(inner):
        return False
    edge = np.abs(profiles[0])
    is_flat = (inner == 0) | (inner == profiles[0])
    is_rising = (np.abs(inner) > edge) & (edge < 0.5 * amplitudes.max())
    is_compact = profiles[_COMPACT_PIXELS] == 0
    floor = _NUMERICAL_FLOOR * np.percentile(amplitudes, 99)
    # Clipping at fill_value leaves faint edges or, in noise, small islands.
    median = np.median(amplitudes)
    is_clipped = (has_one_sign and amplitudes.min() < 0.01 * median) & (
        is_compact | (edge < 0.3 * median)
    )
    if np.mean(is_flat | is_rising | is_clipped | (edge < floor)) < _MIN_RISING_FRACTION:
        return False
    # A point source may change sign, since an interpolation kernel has negative lobes.
    changes_sign = (profiles > floor).any(axis=0) & (profiles < -floor).any(axis=0) & ~is_compact
    return has_one_sign or np.mean(changes_sign) < _MAX_SIGN_CHANGE_FRACTION


def _is_possible_sky_value(values: np.ndarray, value: float, sky_pixels: np.ndarray) -> bool:
    """Return whether observed pixels can equal `value`, by rounding or in a scaled integer map."""
    levels = np.unique(values[sky_pixels]).astype(float) - value
    tolerance = _ROUNDING_TOLERANCE * np.median(np.abs(levels))
    pixel_count = _count_value(values, value)
    if pixel_count < 100 * _ROUNDING_TOLERANCE * len(values):
        close_count = count_pixels(values, lambda chunk: np.abs(chunk - value) <= tolerance)
        if close_count >= 2 * pixel_count:
            return True
    nearest = np.sort(np.append(levels[np.argsort(np.abs(levels))[:_MIN_DISTINCT_VALUES]], 0))
    steps = np.diff(nearest)
    multiples = steps / steps.min()
    return bool(multiples.max() < 100 and np.allclose(multiples, multiples.round(), 0, 0.02))


def _mask_blocks(
    values: np.ndarray, geometry: Geometry, fill_value: float, sky_pixels: np.ndarray
) -> int:
    """Mask the 3 x 3 blocks of `fill_value` and their border, and return the pixel count.

    Nothing is masked if other levels form such blocks too, as they do under coarse quantization.
    """

    def is_block_center(pixels: np.ndarray) -> np.ndarray:
        neighbors = geometry.get_neighbors(pixels)
        neighbor_values = values[neighbors]
        return (
            (neighbor_values == values[pixels]) | np.isnan(neighbor_values) | (neighbors < 0)
        ).all(axis=0)

    block_counts = np.unique_counts(values[sky_pixels[is_block_center(sky_pixels)]]).counts
    sky_count = count_pixels(values, _build_inequality_test(fill_value))
    expected_count = block_counts.max(initial=0) * sky_count / len(sky_pixels)
    is_masked = np.zeros(len(values), bool)
    for pixels in _iterate_pixels_equal_to(values, fill_value):
        is_masked[pixels] = is_block_center(pixels)
    if np.count_nonzero(is_masked) <= _COUNT_RATIO * expected_count:
        return 0
    for _ in range(2):  # the border of the blocks, then the corners of an irregular region
        border_pixels = []
        for pixels in _iterate_pixels_equal_to(values, fill_value):
            unmasked_pixels = pixels[~is_masked[pixels]]
            neighbors = geometry.get_neighbors(unmasked_pixels)
            border_pixels.append(
                unmasked_pixels[(is_masked[neighbors] & (neighbors >= 0)).any(axis=0)]
            )
        is_masked[np.concatenate(border_pixels)] = True
    values[is_masked] = np.nan
    return int(np.count_nonzero(is_masked))


def _iterate_pixels_equal_to(values: np.ndarray, value: float) -> Iterator[np.ndarray]:
    for start, chunk in iterate_chunks(values):
        yield from np.array_split(start + np.flatnonzero(chunk == value), 8)
