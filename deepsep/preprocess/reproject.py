"""Reprojection of images to a common or an undistorted geometry, and rotation of masks."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, cast

import healpy as hp
import numpy as np

from deepsep.runtime.errors import InputError
from deepsep.sky.geometry import (
    MIRROR_PADDING_PIXELS,
    Geometry,
    compute_beam_lmax,
    interpolate_masked_map,
    rotate_vectors,
)
from deepsep.sky.instrument import FlatGrid
from deepsep.sky.maps import RawMap, Separation
from deepsep.sky.pixels import FRAME_NAMES
from deepsep.sky.plane import Plane
from deepsep.sky.sphere import Sphere

if TYPE_CHECKING:  # astropy.wcs is slow to import
    from deepsep.sky.image import WcsImage

log = logging.getLogger(__name__)

# Beam filters assume a uniform pixel scale. Above this distortion a peak changes by over 2 %.
_MAX_DISTORTION = 1.04
# The angle from its center at which a stereographic image reaches `_MAX_DISTORTION`.
_MAX_CONFORMAL_RADIUS_RADIANS = 0.45
_MAX_WORKING_NSIDE = 4096


def reproject_map(raw: RawMap, output_geometry: Geometry, *, mirrored_pixels: int = 0) -> RawMap:
    """Return a map on `output_geometry` that interpolates `raw` lazily, when it is read.

    An image is extended by reflection for `mirrored_pixels` beyond its edges. Other output pixels
    outside its footprint are NaN.
    """
    if isinstance(raw.geometry, Plane) and raw.geometry.has_same_pixels(output_geometry):
        return replace(raw, geometry=output_geometry)
    interpolate = partial(
        interpolate_masked_map,
        geometry=raw.geometry,
        output_geometry=output_geometry,
        mirror_padding=mirrored_pixels,
    )
    return replace(raw.transform_values(interpolate), geometry=output_geometry)


def rotate_mask(mask: RawMap, frame: str | None) -> RawMap:
    """Rotate a HEALPix mask that states its frame to `frame` (G, C or E; None is Galactic).

    Any other mask is returned unchanged, and `get_common_frame` rejects it if its frame differs.
    A binary mask stays binary; other values are interpolated bilinearly.
    """
    sphere, source_frame, frame = mask.geometry, mask.frame, frame or "G"
    if source_frame is None or source_frame == frame or not isinstance(sphere, Sphere):
        return mask
    log.info("Rotating the mask %s to the %s frame.", mask.source, FRAME_NAMES[frame])

    def rotate_values(values: np.ndarray) -> np.ndarray:
        values = np.nan_to_num(values, copy=False)
        is_binary = np.all((values == 0) | (values == 1))
        rotated = np.empty_like(values)
        for pixels in np.array_split(np.arange(sphere.size), 1 + sphere.size // 2**20):
            vectors = rotate_vectors(sphere.compute_unit_vectors(pixels), frame, source_frame)
            rotated[pixels] = (
                values[hp.vec2pix(sphere.nside, *vectors)]
                if is_binary
                else sphere.interpolate_maps(values, vectors)
            )
        return rotated

    return replace(mask.keep_fill_values().transform_values(rotate_values), frame=frame)


def align_images(maps: Mapping[str, RawMap]) -> dict[str, RawMap]:
    """Reproject images to the geometry of the one with the smallest pixels.

    HEALPix maps are returned unchanged.

    Raises
    ------
    InputError
        If `maps` mixes images and HEALPix maps.
    """
    images = [raw for raw in maps.values() if isinstance(raw.geometry, Plane)]
    if not images:
        return dict(maps)
    if healpix_maps := [raw for raw in maps.values() if isinstance(raw.geometry, Sphere)]:
        raise InputError(
            f"{images[0].source} is an image and {healpix_maps[0].source} is a HEALPix map. Give "
            "one kind of map for all bands."
        )
    # Rounding makes the first image the reference among those of nearly equal pixel area.
    reference = min(images, key=lambda raw: round(np.log(raw.geometry.pixel_sr), 3))
    for raw in images:
        if not raw.geometry.has_same_pixels(reference.geometry):
            log.info("Interpolating %s to the pixels of %s.", raw.source, reference.source)
    return {name: reproject_map(raw, reference.geometry) for name, raw in maps.items()}


def select_working_geometry(image: Plane) -> Geometry:
    """Select a geometry on which a circular beam has the same shape in pixels everywhere.

    This is `image` if its distortion is at most 4 %, or else a stereographic image if the field is
    small enough, or else a HEALPix sphere of similar pixel size.
    """
    if image.compute_max_distortion() <= _MAX_DISTORTION:
        return image
    if image.compute_bounding_cap()[1] < _MAX_CONFORMAL_RADIUS_RADIANS:
        return cast("WcsImage", image).build_conformal_image()
    nside = Sphere(1).with_pixel_size(1.05 * image.pixel_sr**0.5).nside
    return Sphere(min(_MAX_WORKING_NSIDE, nside))


def remove_distortion(raw_maps: Mapping[str, RawMap]) -> Mapping[str, RawMap]:
    """Reproject aligned images to their working geometry; `reproject_separation` is the inverse.

    HEALPix maps and undistorted images are returned unchanged.
    """
    geometry = next(iter(raw_maps.values())).geometry
    working_geometry = (
        select_working_geometry(geometry) if isinstance(geometry, Plane) else geometry
    )
    if working_geometry is geometry:
        return raw_maps
    log.info("The pixel scale varies across the images; reprojecting them to %s.", working_geometry)
    return {
        name: reproject_map(raw, working_geometry, mirrored_pixels=MIRROR_PADDING_PIXELS)
        for name, raw in raw_maps.items()
    }


def reproject_separation(separation: Separation, image: Plane) -> Separation:
    """Reproject a separation from its working geometry to the pixels of `image`.

    A HEALPix map is evaluated from its harmonic coefficients, since interpolation would smooth it.
    `sigma_noise` is interpolated in its logarithm, which keeps it positive.
    """
    geometry = separation.grid.geometry
    values = interpolate_masked_map(separation.values, geometry, image)
    if isinstance(geometry, Sphere):
        valid_pixels = np.flatnonzero(~np.isnan(values))
        inpainted = geometry.inpaint_map(separation.values, ~np.isnan(separation.values))
        modes = geometry.analyze_maps(inpainted, compute_beam_lmax(separation.grid.beam, geometry))
        values[valid_pixels] = geometry.evaluate_modes(
            modes, image.compute_unit_vectors(valid_pixels)
        )
    sigma_noise = separation.sigma_noise
    if sigma_noise is not None:
        sigma_noise = np.exp(interpolate_masked_map(np.log(sigma_noise), geometry, image))
    grid = FlatGrid(geometry=image, fwhm_arcmin=separation.grid.fwhm_arcmin)
    return replace(separation, values=values, sigma_noise=sigma_noise, grid=grid)
