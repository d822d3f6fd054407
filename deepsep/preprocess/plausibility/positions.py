"""Checks of catalog positions: their range, distribution, consistency and match with a y map.

Small values alone are inconclusive: 0 < RA < 24 may be hours, or one field in degrees. Each check
therefore compares the stated interpretation of the columns with an alternative one, and rejects it
only on evidence for the alternative.
"""

from collections.abc import Callable
from dataclasses import replace

import healpy as hp
import numpy as np
import scipy.stats
from astropy.coordinates import FK4, ICRS, Galactic

from deepsep.runtime.errors import InputError
from deepsep.sky.beams import ARCMIN
from deepsep.sky.catalog import Coordinates

_MAX_ROWS = 3000
_MAX_PEAK_ROWS = 100
_COMPARISON_POINT_COUNT = 200
_FALSE_ALARM_PROBABILITY = 1e-4
_MIN_RADIAN_ROWS = 20
# Cluster catalogues have under a quarter of their mean density within 15 degrees of the plane.
_PLANE_SIN_LATITUDE = np.sin(np.radians(15))
_PLANE_DENSITY = 0.25
_AGREEMENT_DEG = 0.15
_MISMATCH_DEG = 1.0


def _subsample_rows(coordinates: Coordinates) -> Coordinates:
    step = 1 + len(coordinates.lon_deg) // _MAX_ROWS
    return replace(
        coordinates, lon_deg=coordinates.lon_deg[::step], lat_deg=coordinates.lat_deg[::step]
    )


def _get_known_positions(coordinates: Coordinates) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows' longitude and latitude, without NaN and sentinels such as -999."""
    is_known = (np.abs(coordinates.lon_deg) <= 360) & (np.abs(coordinates.lat_deg) <= 360)
    return coordinates.lon_deg[is_known], coordinates.lat_deg[is_known]


def _list_alternatives(coordinates: Coordinates) -> dict[str, Coordinates]:
    """Return the other interpretations that the range of the values allows, by name."""
    lon, lat = _get_known_positions(coordinates)
    all_lon, all_lat = coordinates.lon_deg, coordinates.lat_deg
    is_galactic, alternatives = isinstance(coordinates.frame, Galactic), {}
    if not is_galactic and np.all((lon >= 0) & (lon <= 24)):
        alternatives["hours"] = replace(coordinates, lon_deg=15 * all_lon)
    if np.all((np.abs(lon) <= 6.284) & (np.abs(lat) <= 1.571)):
        alternatives["radians"] = replace(
            coordinates, lon_deg=np.degrees(all_lon), lat_deg=np.degrees(all_lat)
        )
    if np.all(np.abs(lon) <= 90):
        alternatives["swapped"] = replace(coordinates, lon_deg=all_lat, lat_deg=all_lon)
    if is_galactic:
        alternatives["equatorial"] = replace(coordinates, frame=ICRS())
    else:
        alternatives["galactic"] = replace(coordinates, frame=Galactic())
    if isinstance(coordinates.frame, ICRS):
        alternatives["B1950"] = replace(coordinates, frame=FK4())
    return alternatives


def _build_error(coordinates: Coordinates, cause: str, evidence: str) -> InputError:
    lon, lat = coordinates.names
    subject = f"columns {lon!r} and {lat!r} are probably"
    diagnosis, fix = {
        "hours": (f"column {lon!r} is probably in hours", "Name it 'RA [hours]'"),
        "radians": (f"{subject} in radians", f"Name them '{lon} [rad]' and '{lat} [rad]'"),
        "swapped": (f"{subject} swapped", "Exchange their names"),
        "equatorial": (f"{subject} equatorial", "Name them RA and DEC, or correct the map's frame"),
        "galactic": (f"{subject} Galactic", "Name them GLON and GLAT, or correct the map's frame"),
        "B1950": (f"{subject} at equinox B1950", "Name them RA_B1950 and DEC_B1950"),
    }[cause]
    return InputError(
        f"{diagnosis}: {evidence}. {fix}. If the values are right, name the first '{lon} [deg]'."
    )


def check_range(coordinates: Coordinates) -> None:
    """Reject columns in which many values are out of range. Isolated ones are unknown positions."""
    lon, lat = coordinates.lon_deg, coordinates.lat_deg
    lon_name, lat_name = coordinates.names
    is_finite = np.isfinite(lon + lat)
    is_invalid = is_finite & ((np.abs(lon) > 360) | (np.abs(lat) > 90))
    # A sentinel such as -999 or 99 repeats one value.
    distinct_count = len(np.unique(lat[is_invalid] + 1j * lon[is_invalid]))
    if is_invalid.sum() > 0.2 * is_finite.sum() and (
        distinct_count > 1 or is_invalid.sum() == is_finite.sum()
    ):
        is_swapped = np.all((np.abs(lon[is_finite]) <= 90) & (np.abs(lat[is_finite]) <= 360))
        row = np.argmax(is_invalid)
        raise InputError(
            f"row {row + 1} has {lon_name} = {lon[row]:.6g} and {lat_name} = {lat[row]:.6g}; "
            f"expected 0 to 360 and -90 to 90 degrees, and {is_invalid.sum()} of {len(lon)} rows "
            "are outside. "
            + (
                "The two columns are probably swapped; exchange their names."
                if is_swapped
                else "Give degrees, or sexagesimal text such as 12:59:48."
            )
        )


def _compute_median_separation_deg(first: Coordinates, second: Coordinates) -> float:
    cosines = np.sum(first.compute_vectors() * second.compute_vectors(), axis=1)
    cosines = cosines[np.isfinite(cosines)]
    return np.degrees(np.arccos(min(1, np.median(cosines)))) if len(cosines) else np.nan


def check_agreement(primary: Coordinates, other: Coordinates) -> bool:
    """Return whether two sets of positions of the same rows agree, and reject a contradiction."""
    primary, other = _subsample_rows(primary), _subsample_rows(other)
    separation_deg = _compute_median_separation_deg(primary, other)
    if not separation_deg > _AGREEMENT_DEG or primary.has_unit:
        return bool(separation_deg <= _AGREEMENT_DEG)
    other_names = " and ".join(dict.fromkeys(other.names))
    for cause, alternative in _list_alternatives(primary).items():
        if _compute_median_separation_deg(alternative, other) < _AGREEMENT_DEG:
            raise _build_error(primary, cause, f"only then do the positions match {other_names}")
    # Columns named L and B may be a luminosity and a magnitude.
    if separation_deg > _MISMATCH_DEG and len(other.names[0]) > 1:
        raise InputError(
            f"the positions in {' and '.join(primary.names)} are {separation_deg:.3g} degrees from "
            f"those in {other_names}; expected 0. Remove the wrong pair, or state the units, as in "
            f"'{primary.names[0]} [deg]'."
        )
    return False


def _compute_plane_log_likelihood_ratio(in_hours: Coordinates) -> float:
    """Compute ln of p(RA | clusters avoid the plane) / p(RA | RA is uniform), over all rows."""
    lon, lat = _get_known_positions(in_hours)
    lon, lat = lon[np.abs(lat) <= 90], lat[np.abs(lat) <= 90]
    if not len(lon):
        return 0.0
    pole = hp.Rotator(coord=["C", "G"]).mat[2]
    # Row 0 is the catalog's RA; the other rows span its range at the same declinations.
    grid = np.linspace(lon.min(), lon.max(), 72)[:, None]
    trial_lon = np.vstack([lon, np.broadcast_to(grid, (len(grid), len(lon)))])
    vectors = hp.ang2vec(trial_lon.ravel(), np.tile(lat, len(trial_lon)), lonlat=True)
    is_in_plane = np.abs(vectors @ pole).reshape(trial_lon.shape) < _PLANE_SIN_LATITUDE
    density = np.where(is_in_plane, _PLANE_DENSITY, 1)
    return float(np.log(density[0] / density[1:].mean(axis=0)).sum())


def check_distribution(coordinates: Coordinates) -> None:
    """Reject positions without a unit whose distribution shows them to be radians or hours."""
    alternatives = _list_alternatives(coordinates)
    lon, _ = _get_known_positions(coordinates)
    if "radians" in alternatives and len(np.unique(lon)) >= _MIN_RADIAN_ROWS:
        evidence = f"all {len(lon)} rows have a longitude within 2 pi and a latitude within pi / 2"
        raise _build_error(coordinates, "radians", evidence)
    if "hours" in alternatives:
        log_ratio = _compute_plane_log_likelihood_ratio(_subsample_rows(alternatives["hours"]))
        if log_ratio > -np.log(_FALSE_ALARM_PROBABILITY):
            evidence = (
                f"its {len(lon)} values range from {lon.min():.4g} to {lon.max():.4g}, and in "
                "hours they avoid the Galactic plane, as clusters do"
            )
            raise _build_error(coordinates, "hours", evidence)


def _measure_peak_significance(
    vectors: np.ndarray, get_y: Callable[[np.ndarray], np.ndarray], fwhm_arcmin: float
) -> tuple[float, float]:
    """Return the fraction of positions on the map, and the p-value of their being peaks of y.

    Each position is ranked among points at 3 to 12 beam widths from it, and Fisher's method
    combines the ranks. Ranks make the test independent of the map's noise and foregrounds.
    """
    vectors = vectors[np.isfinite(vectors[:, 0])]
    if not len(vectors):
        return 0.0, 1.0
    is_covered = ~np.isnan(get_y(vectors))
    # The Galactic plane is a ridge in real maps, on which any position has a high rank.
    vectors = vectors[is_covered & (np.abs(vectors[:, 2]) > _PLANE_SIN_LATITUDE)]
    step_radians = max(fwhm_arcmin, 5) * ARCMIN
    # Positions within a few beams of each other are not independent.
    vectors = vectors[
        np.unique(np.round(vectors / (6 * step_radians)), axis=0, return_index=True)[1]
    ]
    vectors = vectors[:: 1 + len(vectors) // _MAX_PEAK_ROWS]
    if not len(vectors):
        return is_covered.mean(), 1.0
    east = np.cross([1e-9, 0, 1], vectors)
    east /= np.linalg.norm(east, axis=1, keepdims=True)
    # A spiral with the golden angle covers the annulus evenly.
    radii = step_radians * np.sqrt(np.linspace(3**2, 12**2, _COMPARISON_POINT_COUNT))[:, None, None]
    angles = np.pi * (3 - np.sqrt(5)) * np.arange(_COMPARISON_POINT_COUNT)[:, None, None]
    directions = np.cos(angles) * east + np.sin(angles) * np.cross(vectors, east)
    points = np.cos(radii) * vectors + np.sin(radii) * directions
    annulus_y = get_y(points.reshape(-1, 3)).reshape(_COMPARISON_POINT_COUNT, -1)
    p_values = (1 + (annulus_y >= get_y(vectors)).sum(axis=0)) / (
        1 + np.isfinite(annulus_y).sum(axis=0)
    )
    return is_covered.mean(), scipy.stats.chi2.sf(-2 * np.log(p_values).sum(), 2 * len(p_values))


def check_positions_against_map(
    coordinates: Coordinates, get_y: Callable[[np.ndarray], np.ndarray], fwhm_arcmin: float
) -> None:
    """Reject positions that fall on the map, or on its peaks, only in another unit or frame.

    Parameters
    ----------
    coordinates
        Positions whose unit is neither stated nor confirmed.
    get_y
        Maps Galactic unit vectors `(count, 3)` to y `(count,)`, NaN where the map has no value.
    fwhm_arcmin
        The FWHM of the map's beam.
    """
    sample = _subsample_rows(coordinates)
    coverage, p_value = _measure_peak_significance(sample.compute_vectors(), get_y, fwhm_arcmin)
    if p_value < 0.01:
        return
    for cause, alternative in _list_alternatives(sample).items():
        other_coverage, other_p_value = _measure_peak_significance(
            alternative.compute_vectors(), get_y, fwhm_arcmin
        )
        if other_p_value < _FALSE_ALARM_PROBABILITY:
            evidence = f"only then do the rows lie on peaks of the map (p = {other_p_value:.0e})"
            raise _build_error(coordinates, cause, evidence)
        if coverage == 0 and other_coverage > 0.5 and cause != "B1950":
            evidence = f"no row lies on the map as it is read, and {other_coverage:.0%} would then"
            raise _build_error(coordinates, cause, evidence)
