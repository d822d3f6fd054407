"""Profile-fit and aperture photometry of each catalogue row, with errors and quality flags."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.spatial
from tqdm import tqdm

from deepsep.clusters.blank_fields import BlankFields, compute_scatter
from deepsep.clusters.estimators import (
    OUTER_RADIUS_ARCMIN,
    RING_COUNT,
    compute_radial_profile,
    compute_ring_radii_arcmin,
    fit_profile_amplitude,
    integrate_aperture,
)
from deepsep.clusters.rings import ClusterField, RingSums, YMap
from deepsep.sky.beams import ARCMIN
from deepsep.sky.catalog import Catalog
from deepsep.sky.plane import Plane
from deepsep.sky.pressure import TRUNCATION_RADIUS_R500, compute_y_profile

# The sample of Pratt et al. (2025): larger clusters fill the rings, and dust dominates at low |b|.
_MAX_THETA500_ARCMIN = 20.0
_MIN_SIN_LATITUDE = math.sin(math.radians(20))

_MAX_OUTER_RADIUS_ARCMIN = 1920.0
_SOURCE_RADIUS_FWHM = 2.0

# Fractions of invalid pixels within theta500 plus one FWHM.
_MAX_UNFLAGGED_INVALID_FRACTION = 0.05
_MAX_MEASURABLE_INVALID_FRACTION = 0.5
_MIN_COVERED_FRACTION = 0.9  # of the disc that holds the aperture and its background annulus


@dataclass(frozen=True)
class ClusterPhotometry:
    """The measurements on one map, with one element per catalogue row; NaN if not measurable.

    Attributes
    ----------
    y5r500, y5r500_error
        Y within 5 R500 from the profile fit, and its standard deviation, in arcmin^2.
    aperture_arcmin
        The aperture radius.
    y_aperture, y_aperture_error
        Y within the aperture, and its standard deviation, in arcmin^2.
    profiles, profile_errors
        Shape ``(row_count, RING_COUNT)``: the background-subtracted mean y at the radii of
        `compute_stack_radii_arcmin`, and its standard deviation.
    flags
        The names of each row's quality flags.
    """

    y5r500: np.ndarray
    y5r500_error: np.ndarray
    aperture_arcmin: np.ndarray
    y_aperture: np.ndarray
    y_aperture_error: np.ndarray
    profiles: np.ndarray
    profile_errors: np.ndarray
    flags: list[list[str]]


def _round_up_outer_radius(radius_arcmin: float) -> float:
    """Round up to 120 arcmin times a power of 2, so that clusters share cached blank fields."""
    exponent = max(0, math.ceil(math.log2(radius_arcmin / OUTER_RADIUS_ARCMIN)))
    return min(_MAX_OUTER_RADIUS_ARCMIN, OUTER_RADIUS_ARCMIN * 2**exponent)


def _compute_fit_radius(theta500_arcmin: float, fwhm_arcmin: float) -> float:
    """Compute the outer radius, in arcmin, of rings that enclose the beam-convolved profile."""
    return _round_up_outer_radius(TRUNCATION_RADIUS_R500 * theta500_arcmin + 1.9 * fwhm_arcmin)


def _compute_stack_radius(fwhm_arcmin: float) -> float:
    """Compute the outer radius, in arcmin, of the profiles, which is the same for all clusters."""
    return _compute_fit_radius(1, fwhm_arcmin)


def compute_stack_radii_arcmin(fwhm_arcmin: float) -> np.ndarray:
    """Compute the central radii of the rings of `ClusterPhotometry.profiles`."""
    return compute_ring_radii_arcmin(_compute_stack_radius(fwhm_arcmin), RING_COUNT)


def _compute_effective_fwhm_arcmin(y_map: YMap) -> float:
    """Add the HEALPix pixel window to the beam, as a Gaussian with a square pixel's variance."""
    pixel_arcmin2 = 0 if isinstance(y_map.geometry, Plane) else y_map.geometry.pixel_sr / ARCMIN**2
    return math.sqrt(y_map.fwhm_arcmin**2 + 8 * math.log(2) / 12 * pixel_arcmin2)


def _estimate_with_error(
    estimator: Callable[[RingSums], np.ndarray], rings: RingSums, blank_rings: RingSums | None
) -> tuple[np.ndarray, np.ndarray]:
    """Apply `estimator` to a cluster, and compute its scatter over the blank fields."""
    value = estimator(rings)
    error = np.nan if blank_rings is None else compute_scatter(estimator(blank_rings))
    return value, np.where(np.isnan(value), np.nan, error)


def _is_inside_map(y_map: YMap, vector: np.ndarray) -> bool:
    geometry = y_map.geometry
    return not isinstance(geometry, Plane) or bool(
        geometry.contains_coordinates(geometry.vectors_to_coordinates(vector[:, None]))[0]
    )


def _compute_catalog_flags(
    catalog: Catalog, sources: Catalog | None, fwhm_arcmin: float
) -> list[list[str]]:
    """Compute each row's flags that do not depend on the pixel values."""
    theta500, rows = catalog.theta500_arcmin, catalog.rows_with_position
    is_near_source = np.zeros(len(theta500), bool)
    if sources is not None and len(sources.rows_with_position):
        tree = scipy.spatial.KDTree(sources.vectors[sources.rows_with_position])
        distances_arcmin = tree.query(catalog.vectors[rows])[0] / ARCMIN
        limits_arcmin = catalog.theta500_or_default_arcmin[rows] + _SOURCE_RADIUS_FWHM * fwhm_arcmin
        is_near_source[rows] = distances_arcmin < limits_arcmin
    conditions = {
        "no_position": np.isnan(catalog.vectors[:, 0]),
        "no_redshift": np.isnan(theta500) & np.isnan(catalog.redshift),
        "no_mass": np.isnan(theta500) & ~np.isnan(catalog.redshift),
        "too_large": theta500 >= _MAX_THETA500_ARCMIN,
        "low_latitude": np.abs(catalog.vectors[:, 2]) < _MIN_SIN_LATITUDE,
        "near_source": is_near_source,
    }
    return [
        [flag for flag, is_set in conditions.items() if is_set[row]] for row in range(len(theta500))
    ]


def measure_photometry(
    y_map: YMap,
    catalog: Catalog,
    *,
    sources: Catalog | None = None,
    aperture_arcmin: float | None = None,
    seed: int = 0,
    progress: bool = False,
) -> ClusterPhotometry:
    """Measure the fitted Y, the aperture Y and the radial profile of each row of `catalog`.

    Each error is the standard deviation of the same estimator over the nearest blank fields.

    Parameters
    ----------
    sources
        Point sources, for the flag ``near_source``.
    aperture_arcmin
        One aperture radius for all clusters. Default: 2 theta500 plus the beam's FWHM.
    seed
        The seed of the blank fields' positions.
    progress
        Whether to show a progress bar.
    """
    field, row_count = ClusterField(y_map, catalog), len(catalog.names)
    blank_fields = BlankFields(field, seed)
    effective_fwhm = _compute_effective_fwhm_arcmin(y_map)
    stack_radius = _compute_stack_radius(y_map.fwhm_arcmin)
    radii = field.extents_arcmin if aperture_arcmin is None else np.full(row_count, aperture_arcmin)
    flags = _compute_catalog_flags(catalog, sources, y_map.fwhm_arcmin)
    # Axis 0 holds the value and its error. All angles in this function are in arcmin.
    fitted_y, aperture_y = np.full((2, 2, row_count), np.nan)
    profiles = np.full((2, row_count, RING_COUNT), np.nan)

    def sum_rings(
        row: int, outer_radius: float, unmasked_radius: float = 0
    ) -> tuple[RingSums, RingSums | None]:
        rings = field.sum_rings(field.vectors[row], outer_radius, row, unmasked_radius)
        return rings, blank_fields.sum_nearest_rings(field.vectors[row], outer_radius)

    rows = catalog.rows_with_position.tolist()
    for row in tqdm(rows, "Measuring clusters", unit="cluster", disable=not progress):
        center, theta500, radius = field.vectors[row], catalog.theta500_arcmin[row], radii[row]
        if not _is_inside_map(y_map, center):
            flags[row].append("outside")
            continue
        core_radius = catalog.theta500_or_default_arcmin[row] + effective_fwhm
        core_pixels = y_map.geometry.query_disc(center, core_radius * ARCMIN)
        invalid_fraction = np.isnan(y_map.values[core_pixels]).mean()
        if invalid_fraction > _MAX_MEASURABLE_INVALID_FRACTION:
            flags[row].append("masked")
            continue

        outer_radius = _round_up_outer_radius(3 * radius)
        rings, blank_rings = sum_rings(row, outer_radius, radius)
        integrate = partial(integrate_aperture, outer_arcmin=outer_radius, radius_arcmin=radius)
        aperture_y[:, row] = _estimate_with_error(integrate, rings, blank_rings)
        estimates = [aperture_y[:, row]]
        area = rings.area_arcmin2[compute_ring_radii_arcmin(outer_radius) < 3 * radius].sum()

        rings, blank_rings = sum_rings(row, stack_radius)
        profiles[:, row] = _estimate_with_error(compute_radial_profile, rings, blank_rings)

        if not np.isnan(theta500):
            outer_radius = _compute_fit_radius(theta500, y_map.fwhm_arcmin)
            if outer_radius != stack_radius:
                rings, blank_rings = sum_rings(row, outer_radius)
            ring_radii = compute_ring_radii_arcmin(outer_radius)
            template = compute_y_profile(ring_radii, theta500, effective_fwhm)
            fit = partial(fit_profile_amplitude, template=template)
            fitted_y[:, row] = _estimate_with_error(fit, rings, blank_rings)
            estimates.append(fitted_y[:, row])

        conditions = {
            "masked": invalid_fraction > _MAX_UNFLAGGED_INVALID_FRACTION,
            "edge": area < _MIN_COVERED_FRACTION * math.pi * (3 * radius) ** 2,
            "blended": len(field.find_neighbors(center, core_radius, row)) > 0,
            "too_few_pixels": any(np.isnan(y) for y, _ in estimates),
            "no_blank_fields": any(np.isnan(error) and not np.isnan(y) for y, error in estimates),
        }
        flags[row] += [flag for flag, is_set in conditions.items() if is_set]
    return ClusterPhotometry(
        y5r500=fitted_y[0],
        y5r500_error=fitted_y[1],
        aperture_arcmin=radii,
        y_aperture=aperture_y[0],
        y_aperture_error=aperture_y[1],
        profiles=profiles[0],
        profile_errors=profiles[1],
        flags=flags,
    )
