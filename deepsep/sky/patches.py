"""The selection of training patches, and their extraction from larger maps.

Patches are in the Galactic frame. Their centers are unit vectors of shape ``(patch_count, 3)``.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import healpy as hp
import numpy as np
import scipy

from deepsep.runtime.errors import InputError
from deepsep.sky.geometry import Geometry, rotate_vectors
from deepsep.sky.instrument import FlatGrid
from deepsep.sky.maps import SkyMaps
from deepsep.sky.plane import Plane

CENTER_SPACING_DEG = 5.0
MIN_SCORED_SIN_LATITUDE = math.sin(math.radians(20))  # patches at lower |sin b| are not scored


def draw_candidate_centers(
    geometry: Geometry, valid: np.ndarray, frame: str, patch: Plane, rng: np.random.Generator
) -> np.ndarray:
    """Draw up to 200,000 valid pixels, in random order, on which `patch` fits within the map."""
    if isinstance(geometry, Plane):
        fits_along_axes = [
            np.abs(np.linspace(-length / 2, length / 2, count))
            <= (length - patch_length) / 2 + length / count
            for count, length, patch_length in zip(
                geometry.shape, geometry.extent_radians, patch.extent_radians, strict=True
            )
        ]
        valid = valid & np.outer(*fits_along_axes).ravel()
    pixels = np.flatnonzero(valid)
    if not len(pixels):
        raise InputError(
            f"A patch of {patch} does not fit in the valid region of a map of {geometry}. "
            "Reduce the patch setting."
        )
    selected = rng.choice(pixels, min(len(pixels), 200_000), replace=False)
    return rotate_vectors(geometry.compute_unit_vectors(selected), frame, "G").T


def select_spaced_centers(
    vectors: np.ndarray, count: int, *, min_latitude_deg: float = 0
) -> np.ndarray:
    """Greedily select `count` of the `vectors` with ``|b| >= min_latitude_deg``, 5 degrees apart.

    The spacing is reduced until `count` centers fit. If there are at most ``4 * count`` candidates,
    they are taken in order without spacing, and repeated if necessary.
    """
    vectors = vectors[np.abs(vectors[:, 2]) > math.sin(math.radians(min_latitude_deg)) - 1e-12]
    if not len(vectors):
        raise InputError(
            f"No valid pixel has |b| >= {min_latitude_deg:g} degrees. Lower min_latitude_deg."
        )
    if count >= len(vectors) / 4:
        return np.resize(vectors, (count, 3))
    tree, spacing = scipy.spatial.KDTree(vectors), math.radians(CENTER_SPACING_DEG)
    while True:
        is_available, selected = np.ones(len(vectors), bool), []
        for index in range(len(vectors)):
            if is_available[index]:
                selected.append(index)
                if len(selected) == count:
                    return vectors[selected]
                too_close = tree.query_ball_point(vectors[index], 2 * math.sin(spacing / 2))
                is_available[too_close] = False
        spacing *= 0.95 * math.sqrt(len(selected) / count)


def split_centers_by_position(
    centers: np.ndarray, patch: Plane, holdout_count: int
) -> dict[str, np.ndarray]:
    """Partition `centers` into "test", "validation" and "train" splits that share no sky.

    The test and validation splits take `holdout_count` centers each from opposite ends of the
    principal axis. Centers within one patch diagonal of an earlier split are dropped.
    """
    # If the latitudes span a wide range, the axis lies in the Galactic plane, so that each split
    # samples all latitudes.
    projected = centers * [1, 1, np.ptp(centers[:, 2]) < 1]
    axis = np.linalg.eigh(np.cov(projected.T))[1][:, -1]
    ordered = centers[np.argsort(centers @ axis)]
    splits = {"test": ordered[:holdout_count]}
    for name, candidates in (
        ("validation", ordered[-holdout_count:]),
        ("train", ordered[holdout_count:-holdout_count]),
    ):
        distances = scipy.spatial.KDTree(np.concatenate(list(splits.values()))).query(candidates)[0]
        splits[name] = candidates[distances > math.hypot(*patch.extent_radians)]
        if not len(splits[name]):
            raise InputError(
                "The real maps are too small for disjoint training, validation and test patches "
                f'of {patch}. Reduce the patch setting, or set split = "signal" to share the '
                "backgrounds between the splits."
            )
    return splits


def center_patch_on(patch: Plane, center: np.ndarray) -> Plane:
    """Return a copy of `patch` that is centered on a unit vector."""
    return patch.with_center(*np.ravel(hp.vec2ang(center, lonlat=True)))


def apply_band_limit(
    values: np.ndarray, geometry: Geometry, lmax: int, output_geometry: Geometry | None = None
) -> np.ndarray:
    """Remove the multipoles above `lmax` from a map, so that coarser sampling does not alias."""
    output_geometry = output_geometry or geometry
    if lmax >= geometry.lmax and output_geometry == geometry:
        return values
    lmax = min(lmax, geometry.lmax)
    modes = output_geometry.filter_modes(geometry.analyze_maps(values, lmax), np.ones(lmax + 1))
    return output_geometry.synthesize_maps(modes, np.float32)


def compute_nyquist_multipole(patch: Plane) -> int:
    """Compute pi over the row spacing in radians."""
    return int(10800 / patch.step_arcmin[0])


def extract_patch(maps: np.ndarray, geometry: Geometry, frame: str, patch: Plane) -> np.ndarray:
    """Interpolate maps ``(map_count, geometry.size)`` to `patch`, inpainting beyond their edges."""
    patch_maps = geometry.interpolate_maps(
        maps, rotate_vectors(patch.compute_unit_vectors(), "G", frame)
    )
    return np.array([patch.inpaint_map(values, ~np.isnan(values)) for values in patch_maps])


def build_patch_extractor(sky: SkyMaps, patch: Plane) -> Callable[[np.ndarray], SkyMaps]:
    """Band-limit `sky` once, and return a function that extracts the patch at a given center."""
    lmax = compute_nyquist_multipole(patch)
    maps = np.array([apply_band_limit(values, sky.geometry, lmax) for values in sky.uk_cmb])

    def extract_sky_patch(center: np.ndarray) -> SkyMaps:
        plane = center_patch_on(patch, center)
        vectors = rotate_vectors(plane.compute_unit_vectors(), "G", sky.frame)
        return replace(
            sky,
            uk_cmb=extract_patch(maps, sky.geometry, sky.frame, plane),
            valid=sky.geometry.interpolate_maps(sky.valid, vectors) > 0.9,
            grid=FlatGrid(geometry=plane, fwhm_arcmin=0),
            frame="G",
        )

    return extract_sky_patch
