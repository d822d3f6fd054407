"""Catalogs of clusters or point sources, and the mask that excludes them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from astropy.coordinates import SkyCoord

from deepsep.sky.beams import ARCMIN
from deepsep.sky.geometry import Geometry
from deepsep.sky.plane import Plane

# The size assumed for a cluster without a redshift: about the median of the clusters with one.
DEFAULT_THETA500_ARCMIN = 6.0


@dataclass(frozen=True)
class Coordinates:
    """A catalog's longitude and latitude columns, in degrees in an astropy `frame`.

    `has_unit` is false if the longitude states no unit, so that degrees are an assumption.
    """

    names: tuple[str, str]
    lon_deg: np.ndarray
    lat_deg: np.ndarray
    frame: Any
    has_unit: bool

    def compute_vectors(self) -> np.ndarray:
        """Compute Galactic unit vectors ``(row_count, 3)``; NaN for rows that are out of range."""
        vectors = np.full((len(self.lon_deg), 3), np.nan)
        is_valid = (np.abs(self.lon_deg) <= 360) & (np.abs(self.lat_deg) <= 90)
        lon_deg, lat_deg = self.lon_deg[is_valid], self.lat_deg[is_valid]
        positions = SkyCoord(lon_deg, lat_deg, unit="deg", frame=self.frame)
        vectors[is_valid] = positions.galactic.cartesian.xyz.value.T
        return vectors


@dataclass(frozen=True)
class Catalog:
    """The columns of a catalog, each of shape ``(row_count,)``, with NaN for missing values.

    Attributes
    ----------
    vectors
        Galactic unit vectors, of shape ``(row_count, 3)``.
    listed_y_arcmin2, listed_y_error_arcmin2
        The catalog's integrated Compton parameter Y within 5 R500, and its uncertainty.
    unconfirmed_coordinates
        The columns from which `vectors` was computed, if their unit had to be assumed.
    """

    names: np.ndarray
    vectors: np.ndarray
    redshift: np.ndarray
    m500_msun: np.ndarray
    theta500_arcmin: np.ndarray
    listed_y_arcmin2: np.ndarray
    listed_y_error_arcmin2: np.ndarray
    unconfirmed_coordinates: Coordinates | None = None

    @property
    def rows_with_position(self) -> np.ndarray:
        """The indices of the rows that have a position."""
        return np.flatnonzero(np.isfinite(self.vectors[:, 0]))

    @property
    def theta500_or_default_arcmin(self) -> np.ndarray:
        """`theta500_arcmin`, with `DEFAULT_THETA500_ARCMIN` for missing values."""
        return np.nan_to_num(self.theta500_arcmin, nan=DEFAULT_THETA500_ARCMIN)


def build_cluster_mask(catalogs: list[Catalog], geometry: Geometry) -> np.ndarray:
    """Build a Galactic mask that is true at the pixels beyond 2 theta500 of every cluster."""
    mask = np.ones(geometry.size, bool)
    for catalog in catalogs:
        vectors, radii = catalog.vectors, 2 * ARCMIN * catalog.theta500_or_default_arcmin
        rows = catalog.rows_with_position
        if isinstance(geometry, Plane):
            center, cap_radius = geometry.compute_bounding_cap()
            rows = rows[np.arccos((vectors[rows] @ center).clip(-1, 1)) < cap_radius + radii[rows]]
        for row in rows:
            mask[geometry.query_disc(vectors[row], radii[row])] = False
    return mask
