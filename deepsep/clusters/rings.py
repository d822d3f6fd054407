"""Sums of a y map in thin concentric rings, which are the input of every cluster estimator."""

from dataclasses import dataclass
from typing import NamedTuple

import healpy as hp
import numpy as np
import scipy.spatial

from deepsep.sky.beams import ARCMIN
from deepsep.sky.catalog import Catalog
from deepsep.sky.geometry import Geometry, require_sphere, rotate_vectors
from deepsep.sky.plane import Plane

THIN_RING_COUNT = 480


class RingSums(NamedTuple):
    """Sums over the pixels of rings of equal width, each of shape ``(..., THIN_RING_COUNT)``.

    Attributes
    ----------
    y_sum, pixel_count
        The sum of y over the usable pixels, and their number. A pixel is usable if it is valid
        and is not assigned to another cluster.
    area_arcmin2
        The area of all the ring's pixels that are inside the map.
    offset_sum
        The sum of the usable pixels' radial offsets from the ring's center, in ring widths.
    """

    y_sum: np.ndarray
    pixel_count: np.ndarray
    area_arcmin2: np.ndarray
    offset_sum: np.ndarray


def _compute_separations_arcmin(center: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Compute the angles between a unit vector and unit `vectors` of shape ``(3, count)``."""
    return np.arccos(np.einsum("i,ip->p", center, vectors).clip(-1, 1)) / ARCMIN


@dataclass(frozen=True)
class YMap:
    """A Compton-y map with a Gaussian beam.

    `values` has shape ``(geometry.size,)`` and is NaN in invalid pixels. `frame` is G, C or E.
    """

    values: np.ndarray
    geometry: Geometry
    frame: str
    fwhm_arcmin: float

    def get_values_at(self, galactic_vectors: np.ndarray) -> np.ndarray:
        """Get y in the pixels of unit vectors of shape ``(count, 3)``; NaN outside the map."""
        geometry, vectors = self.geometry, rotate_vectors(galactic_vectors.T, "G", self.frame)
        if not isinstance(geometry, Plane):
            return self.values[hp.vec2pix(require_sphere(geometry).nside, *vectors)]
        coordinates = geometry.vectors_to_coordinates(vectors)
        is_inside = geometry.contains_coordinates(coordinates)
        indices = np.round(np.where(is_inside, coordinates, 0)).astype(int)
        pixels = np.ravel_multi_index(tuple(indices), geometry.shape, mode="clip")
        return np.where(is_inside, self.values[pixels], np.nan)


class ClusterField:
    """A y map with its catalogued clusters, each of which is masked in the rings of the others.

    Attributes
    ----------
    vectors : numpy.ndarray
        The clusters' unit vectors in the frame of the map, of shape ``(row_count, 3)``.
    extents_arcmin : numpy.ndarray
        The radius within which each cluster is masked: 2 theta500 plus the beam's FWHM.
    """

    def __init__(self, y_map: YMap, catalog: Catalog) -> None:
        self.y_map = y_map
        self.vectors = rotate_vectors(catalog.vectors.T, "G", y_map.frame).T
        self.extents_arcmin = 2 * catalog.theta500_or_default_arcmin + y_map.fwhm_arcmin
        self._indexed_rows = catalog.rows_with_position
        self._tree = scipy.spatial.KDTree(self.vectors[self._indexed_rows])

    def find_neighbors(
        self, center: np.ndarray, radius_arcmin: float, central_row: int | None = None
    ) -> np.ndarray:
        """Find the rows, other than `central_row`, whose extent overlaps a disc about `center`."""
        search_radians = (radius_arcmin + self.extents_arcmin.max()) * ARCMIN
        indices = np.array(self._tree.query_ball_point(center, search_radians), int)
        rows = self._indexed_rows[indices]
        separations = _compute_separations_arcmin(center, self.vectors[rows].T)
        overlaps_disc = separations < radius_arcmin + self.extents_arcmin[rows]
        return rows[(rows != central_row) & overlaps_disc]

    def sum_rings(
        self,
        center: np.ndarray,
        outer_arcmin: float,
        central_row: int | None = None,
        unmasked_arcmin: float = 0,
    ) -> RingSums:
        """Sum the map in `THIN_RING_COUNT` rings, with the neighboring clusters masked.

        Parameters
        ----------
        center
            A unit vector in the frame of the map.
        outer_arcmin
            The outer radius of the last ring.
        central_row
            The catalogue row of the cluster at `center`, or None for a blank field.
        unmasked_arcmin
            The radius within which neighbors are not masked.
        """
        geometry = self.y_map.geometry
        pixels = geometry.query_disc(center, outer_arcmin * ARCMIN)
        if not len(pixels):
            return RingSums(*np.zeros((4, THIN_RING_COUNT)))
        vectors, y = geometry.compute_unit_vectors(pixels), self.y_map.values[pixels]
        radii, is_usable = _compute_separations_arcmin(center, vectors), ~np.isnan(y)
        # A pixel within two extents is assigned to the cluster with the smaller radius / extent.
        extent_fraction: np.ndarray | float = 1.0
        if central_row is not None:
            extent_fraction = np.minimum(1, 0.99 * radii / self.extents_arcmin[central_row])
        for row in self.find_neighbors(center, outer_arcmin, central_row):
            separations = _compute_separations_arcmin(self.vectors[row], vectors)
            is_outside_neighbor = separations >= extent_fraction * self.extents_arcmin[row]
            is_usable &= is_outside_neighbor | (radii < unmasked_arcmin)
        scaled_radii = radii * THIN_RING_COUNT / outer_arcmin
        ring_indices = scaled_radii.astype(int).clip(max=THIN_RING_COUNT - 1)
        offsets, usable_indices = scaled_radii - ring_indices - 0.5, ring_indices[is_usable]
        pixel_arcmin2 = geometry.compute_pixel_areas(pixels[[np.argmin(radii)]])[0] / ARCMIN**2
        return RingSums(
            y_sum=np.bincount(usable_indices, y[is_usable], THIN_RING_COUNT),
            pixel_count=np.bincount(usable_indices, minlength=THIN_RING_COUNT),
            area_arcmin2=pixel_arcmin2 * np.bincount(ring_indices, minlength=THIN_RING_COUNT),
            offset_sum=np.bincount(usable_indices, offsets[is_usable], THIN_RING_COUNT),
        )
