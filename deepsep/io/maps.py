"""The entry point for opening a map: a HEALPix table, a WCS image, an array or a result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import healpy as hp
import numpy as np
from astropy.io import fits

from deepsep.io.files import PathLike, wrap_input_errors
from deepsep.io.fits.columns import (
    INTENSITY_COLUMNS,
    find_candidates,
    log_unused_polarization,
    select_name,
)
from deepsep.io.fits.headers import open_fits
from deepsep.io.fits.healpix import open_healpix_map
from deepsep.options.common import MapInputOptions
from deepsep.options.value_types import check_nside
from deepsep.preprocess.plausibility.fill_values import mask_fill_values
from deepsep.preprocess.plausibility.ordering import check_ordering
from deepsep.runtime.errors import InputError
from deepsep.sky.maps import TARGET_UNITS, RawMap, Separation
from deepsep.sky.pixels import replace_invalid_with_nan, to_ring
from deepsep.sky.sphere import Sphere

MapLike = PathLike | np.ndarray


@dataclass(frozen=True)
class InputLayout:
    """The options that describe how input maps are stored.

    Attributes
    ----------
    nest
        Whether HEALPix arrays are in NESTED order. Files state their order in the header.
    frame
        The frame of HEALPix arrays: G (Galactic), C (equatorial) or E (ecliptic).
    wcs
        The `astropy.wcs.WCS` of image arrays.
    column
        The FITS columns or extensions to read. Each name applies to the files that have it.
    """

    nest: bool = False
    frame: str | None = None
    wcs: Any = None
    column: str | Sequence[str] | None = None

    @classmethod
    def from_options(cls, options: MapInputOptions) -> Self:
        """Extract the layout from a command's options."""
        return cls(options.nest, options.frame, options.wcs, options.column)


def _open_file(path: PathLike, column: str | Sequence[str] | None) -> RawMap:
    """Open a FITS file as an image or a HEALPix table, according to its first HDU with data."""
    with open_fits(path) as hdus:
        index = next((i for i, hdu in enumerate(hdus) if hdu.size), 0)
        is_image = hdus[index].is_image and len(hdus[index].shape) > 1
    if not is_image:
        return open_healpix_map(path, column=column)
    from deepsep.io.fits.images import open_image  # astropy.wcs is slow to import

    return open_image(path, column)


def _open_image_array(array: np.ndarray, wcs: Any) -> RawMap:
    """Open a 2-D image, or the intensity plane of a Stokes cube."""
    from deepsep.io.fits.images import get_stokes_names  # astropy.wcs is slow to import
    from deepsep.sky.image import WcsImage

    with wrap_input_errors("array"):
        header = wcs.to_header() if array.ndim > 2 else fits.Header()
        names = get_stokes_names(header, array.shape) or ["I_STOKES"]
        index = select_name(names, (), find_candidates(names, INTENSITY_COLUMNS), "planes")
    geometry = WcsImage.from_wcs(wcs, array.shape[-2:])

    def read_pixels() -> np.ndarray:
        log_unused_polarization("array", names, names[index])
        return replace_invalid_with_nan(array.reshape(-1, *geometry.shape)[index]).ravel()

    item_size = np.result_type(array, np.float32).itemsize
    return RawMap("array", geometry, read_pixels, frame="G", bytes_per_pixel=item_size)


def _open_array(array: np.ndarray, layout: InputLayout) -> RawMap:
    if array.ndim >= 2 and layout.wcs is not None:
        return _open_image_array(array, layout.wcs)
    if array.ndim != 1 or not hp.isnpixok(array.size) or layout.frame not in (None, *"GCE"):
        raise InputError(
            f"An array of shape {array.shape} with frame={layout.frame!r} is not a HEALPix map; "
            "expected shape (12 * nside**2,) and frame G, C or E. For an image, pass wcs=."
        )

    def read_pixels() -> np.ndarray:
        values, declaration = replace_invalid_with_nan(array), f"nest={layout.nest}"
        check_ordering(values, nested=layout.nest, source="array", declaration=declaration)
        return to_ring(values) if layout.nest else values

    sphere = Sphere(check_nside(hp.npix2nside(array.size)))
    return RawMap("array", sphere, read_pixels, frame=layout.frame)


def open_raw_map(source: MapLike | Separation, layout: InputLayout | None = None) -> RawMap:
    """Open a FITS file, an array that `layout` describes, or a result, without reading its pixels.

    Returns
    -------
    RawMap
        For files and arrays, `read` also masks undeclared fill values. Read masks, weights and
        uncertainties through `RawMap.keep_fill_values`, since their zeros are data.
    """
    if isinstance(source, Separation):
        metadata = (TARGET_UNITS[source.signal], source.grid.fwhm_arcmin, source.frame)
        return RawMap(source.method, source.grid.geometry, source.values.copy, *metadata)
    layout = layout or InputLayout()
    if isinstance(source, np.ndarray):
        raw = _open_array(source, layout)
    else:
        raw = _open_file(source, layout.column)
    return replace(
        raw,
        read=lambda: mask_fill_values(raw.read(), raw.geometry, raw.source),
        read_stored=raw.read,
    )
