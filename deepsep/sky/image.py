"""The flat-sky geometry of a FITS image, whose projection is defined by a WCS."""

import functools
import math
import warnings
from typing import NamedTuple, Self

import healpy as hp
import numpy as np
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.wcs import WCS, FITSFixedWarning
from astropy.wcs.utils import wcs_to_celestial_frame

from deepsep.runtime.errors import InputError
from deepsep.sky.beams import ARCMIN
from deepsep.sky.plane import Plane

_CONFORMAL_MARGIN_PIXELS = 16
_MAX_CACHED_PIXEL_COUNT = 2**20  # photometry requests the same unit vectors many times


@functools.lru_cache(16)
def _parse_wcs(header: str) -> tuple[WCS, np.ndarray]:
    """Return the WCS, and the rotation matrix from its frame to the Galactic frame."""
    with warnings.catch_warnings(action="ignore", category=FITSFixedWarning):
        wcs = WCS(fits.Header.fromstring(header))
    frame = "barycentricmeanecliptic" if wcs.wcs.lngtyp == "ELON" else wcs_to_celestial_frame(wcs)
    axes = SkyCoord([0, 90, 0], [0, 0, 90], unit="deg", frame=frame)
    # Take the nearest orthogonal matrix, because the FK4 transformation is not a pure rotation.
    left, _, right = np.linalg.svd(axes.galactic.cartesian.xyz.value)
    return wcs, left @ right


class _LongitudeAxis(NamedTuple):
    """The periodic axis of a cylindrical projection, in (row, column) pixel coordinates."""

    reference: np.ndarray  # the reference pixel
    period: np.ndarray  # the displacement of one turn
    gradient: np.ndarray  # turns per pixel

    def wrap_coordinates(self, coordinates: np.ndarray, center: np.ndarray) -> np.ndarray:
        """Move `coordinates` (2, ...) by whole turns, to within half a turn of `center` (2,)."""
        turns = np.rint(np.tensordot(self.gradient, coordinates, 1) - self.gradient @ center)
        return coordinates - np.multiply.outer(self.period, turns)


@functools.lru_cache(16)
def _get_longitude_axis(header: str) -> _LongitudeAxis | None:
    """Return None unless the projection is cylindrical."""
    wcs = _parse_wcs(header)[0]
    projection = wcs.wcs.ctype[0][5:8]
    if projection not in ("CAR", "CEA", "MER", "CYP"):
        return None
    parameters = {(axis - 1, number): value for axis, number, value in wcs.wcs.get_pv()}
    turn_deg = 360 * (parameters.get((wcs.wcs.lat, 2), 1) if projection == "CYP" else 1)
    matrix = wcs.pixel_scale_matrix[:, ::-1] / turn_deg
    period = np.linalg.inv(matrix)[:, wcs.wcs.lng]
    return _LongitudeAxis(wcs.wcs.crpix[::-1] - 1, period, matrix[wcs.wcs.lng])


@functools.lru_cache(2)
def _get_cached_unit_vectors(image: WcsImage) -> np.ndarray:
    return Plane.compute_unit_vectors(image)


class WcsImage(Plane):
    """A `Plane` whose pixel positions are defined by the WCS in the FITS header string `header`.

    Unit vectors and `centre_deg` are Galactic, whatever the frame of the WCS. `step_arcmin` is the
    pixel size at the center of the image.
    """

    header: str

    @classmethod
    def from_wcs(cls, wcs: WCS, shape: tuple[int, int]) -> Self:
        """Build the geometry of an image of `shape` (rows, columns) with a celestial `wcs`."""
        if not wcs.has_celestial:
            raise InputError(
                "the image has no celestial WCS. Set CTYPE1 and CTYPE2, as in RA---TAN and "
                "DEC--TAN."
            )
        if min(shape) < 8:
            raise InputError(
                f"an image must have at least 8 pixels a side, got {shape[1]} x {shape[0]}."
            )
        header = wcs.celestial.to_header(relax=True).tostring()
        image = cls(shape=shape, step_arcmin=(1, 1), header=header)
        center_index = np.array([shape[0] // 2 * shape[1] + shape[1] // 2])
        steps = np.linalg.norm(image.compute_pixel_sides(center_index), axis=1).ravel() / ARCMIN
        if not (steps > 0).all():
            raise InputError(
                "the WCS puts the center of the image off the sky. Check CRPIX, CRVAL and CDELT."
            )
        center = np.ravel(hp.vec2ang(image.compute_unit_vectors(center_index).T, lonlat=True))
        return cls(
            shape=shape, step_arcmin=steps.tolist(), centre_deg=center.tolist(), header=header
        )

    def build_conformal_image(self) -> WcsImage:
        """Build a stereographic image that covers this one, with its smaller pixel step."""
        wcs = WCS(naxis=2)
        wcs.wcs.ctype, wcs.wcs.crval = ["GLON-STG", "GLAT-STG"], self.centre_deg
        wcs.wcs.cdelt, wcs.wcs.crpix = [min(self.step_arcmin) / 60] * 2, [1, 1]
        coordinates = WcsImage.from_wcs(wcs, (8, 8)).vectors_to_coordinates(
            self.compute_unit_vectors(self._select_control_pixels())
        )
        half_shape = np.ceil(np.abs(coordinates).max(axis=1)).astype(int) + _CONFORMAL_MARGIN_PIXELS
        wcs.wcs.crpix = 1 + half_shape[::-1]
        return WcsImage.from_wcs(wcs, tuple((2 * half_shape + 1).tolist()))

    def compute_unit_vectors(self, pixel_indices: np.ndarray | None = None) -> np.ndarray:
        if self.size > _MAX_CACHED_PIXEL_COUNT:
            return super().compute_unit_vectors(pixel_indices)
        return _get_cached_unit_vectors(self).take(
            np.arange(self.size) if pixel_indices is None else pixel_indices, axis=1
        )

    def coordinates_to_vectors(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        wcs, rotation = _parse_wcs(self.header)
        # wcslib rejects longitudes more than 180 degrees from CRVAL.
        if longitude := _get_longitude_axis(self.header):
            rows, columns = longitude.wrap_coordinates(
                np.array([rows, columns]), longitude.reference
            )
        world = np.radians(wcs.pixel_to_world_values(columns, rows))
        lon, lat = world[wcs.wcs.lng], world[wcs.wcs.lat]
        vectors = np.array([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])
        return np.einsum("ia,a...->i...", rotation, vectors)

    def vectors_to_coordinates(self, vectors: np.ndarray) -> np.ndarray:
        wcs, rotation = _parse_wcs(self.header)
        lon_lat = hp.vec2ang(np.einsum("ia,ip->pa", rotation, vectors), lonlat=True)
        world = lon_lat if wcs.wcs.lng == 0 else lon_lat[::-1]
        coordinates = np.array(wcs.world_to_pixel_values(*world))[::-1]
        if longitude := _get_longitude_axis(self.header):
            return longitude.wrap_coordinates(coordinates, (np.array(self.shape) - 1) / 2)
        return coordinates

    def _get_bounding_boxes(self, vector: np.ndarray, radians: float) -> list[np.ndarray]:
        longitude = _get_longitude_axis(self.header)
        if longitude is None or radians > 1:
            return super()._get_bounding_boxes(vector, radians)
        tangent = Plane.build_square(1, 1.01 * math.tan(radians) / ARCMIN)
        tangent = tangent.with_center(*np.ravel(hp.vec2ang(vector, lonlat=True)))
        angles = np.linspace(0, math.tau, 64, endpoint=False)
        center = self.vectors_to_coordinates(vector[:, None])[:, 0]
        circle = tangent.coordinates_to_vectors(np.sin(angles), np.cos(angles))
        boundary = longitude.wrap_coordinates(self.vectors_to_coordinates(circle), center)
        if np.ptp(longitude.gradient @ boundary) < 0.45:
            return [boundary + turns * longitude.period[:, None] for turns in (-1, 0, 1)]
        # The disc contains a pole: it spans all longitudes, up to the image's edge on that side.
        latitude_axis = np.argmin(np.abs(longitude.period))
        box = np.array([(0, 0), self.shape], float).T
        if np.abs(longitude.period[latitude_axis]) < 0.5 and np.isfinite(boundary).all():
            latitudes = boundary[latitude_axis]
            if center[latitude_axis] > longitude.reference[latitude_axis]:
                box[latitude_axis, 0] = latitudes.min()
            else:
                box[latitude_axis, 1] = latitudes.max()
        return [box]

    def _crop_images(
        self, images: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Wrap the columns periodically if the image spans all longitudes."""
        longitude = _get_longitude_axis(self.header)
        period = 0 if longitude is None else abs(longitude.period[1])
        if not 0 < round(period) <= self.shape[1] or abs(period - round(period)) > 0.01:
            return super()._crop_images(images, low, high)
        origin = np.array([max(0, int(low[0])), math.floor(low[1])])
        columns = np.arange(origin[1], int(high[1])) % round(period)
        return images[..., origin[0] : int(high[0]), columns], origin
