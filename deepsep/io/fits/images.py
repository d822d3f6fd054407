"""Flat-sky maps in FITS images with a world coordinate system (WCS)."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from astropy.io import fits
from astropy.wcs import WCS

from deepsep.io.atomic_writes import replace_file_atomically
from deepsep.io.files import PathLike
from deepsep.io.fits.columns import (
    INTENSITY_COLUMNS,
    find_candidates,
    find_polarization,
    is_auxiliary,
    log_unused_polarization,
    normalize_name,
    parse_column_names,
    select_name,
)
from deepsep.io.fits.headers import (
    HeaderCards,
    build_output_cards,
    check_file_size,
    get_keyword_text,
    merge_headers,
    open_fits,
    read_map_metadata,
)
from deepsep.io.fits.null_values import NullValues
from deepsep.io.fits.weighted import build_unweighted_reader
from deepsep.runtime.errors import InputError
from deepsep.sky.image import WcsImage
from deepsep.sky.maps import RawMap
from deepsep.sky.pixel_sampling import PIXELS_PER_CHUNK
from deepsep.sky.plane import Plane

_STOKES_NAMES = {1: "I_STOKES", 2: "Q_STOKES", 3: "U_STOKES", 4: "V_STOKES"}  # FITS axis values


class _Layer(NamedTuple):
    """A 2-D image: an HDU, and the index of a plane along its leading axes."""

    name: str
    hdu_index: int
    plane_index: tuple[int, ...]


def get_stokes_names(header: fits.Header, shape: tuple[int, ...]) -> list[str] | None:
    """Return the name of each plane of a Stokes cube, or None for a plain 2-D image.

    The planes of a cube are Stokes parameters if `CTYPEn = 'STOKES'`. Three planes along an axis
    that has no type and no unit are I, Q and U, as pixell writes them.

    Raises
    ------
    InputError
        For any other cube, such as one of frequencies.
    """
    plane_count = math.prod(shape[:-2])
    for axis, length in enumerate(reversed(shape[:-2]), 3):
        if length != plane_count:
            continue
        if get_keyword_text(header, f"CTYPE{axis}") == "STOKES":
            offsets = np.arange(length) + 1 - header.get(f"CRPIX{axis}", 1)
            codes = header.get(f"CRVAL{axis}", 1) + offsets * header.get(f"CDELT{axis}", 1)
            codes += codes[0] == 0  # some writers count from 0
            return [_STOKES_NAMES.get(round(code), f"STOKES_{code:g}") for code in codes]
        spectral_keywords = (f"CTYPE{axis}", f"CUNIT{axis}", "FREQ1", "BAND1", "FREQS", "BANDS")
        if length == 3 and not any(
            get_keyword_text(header, keyword) for keyword in spectral_keywords
        ):
            return [_STOKES_NAMES[code] for code in (1, 2, 3)]
    if plane_count != 1:
        raise InputError(
            f"the image is a cube of shape {shape} with CTYPE3 = "
            f"{get_keyword_text(header, 'CTYPE3')!r}; expected one plane, or Stokes I, Q and U. "
            "Write each band's intensity to a separate file."
        )
    return None


def _get_extension_name(hdu: Any, hdu_index: int) -> str:
    """Return the name of an HDU. spt3g_software uses `POLTYPE` and `WTYPE`, not `EXTNAME`."""
    names = (get_keyword_text(hdu.header, keyword) for keyword in ("WTYPE", "EXTNAME", "POLTYPE"))
    return normalize_name(next(filter(None, names), str(hdu_index or "PRIMARY")))


def _list_layers(hdus: fits.HDUList) -> list[_Layer]:
    """List the first image, and the others that have its shape or their own WCS."""
    images = [(index, hdu) for index, hdu in enumerate(hdus) if hdu.is_image and len(hdu.shape) > 1]
    first_index, first_hdu = images[0]
    layers: list[_Layer] = []
    for hdu_index, hdu in images:
        if hdu.shape[-2:] != first_hdu.shape[-2:] and "CTYPE1" not in hdu.header:
            continue
        name = _get_extension_name(hdu, hdu_index)
        plane_indices = list(np.ndindex(hdu.shape[:-2])) if math.prod(hdu.shape[:-2]) < 5 else []
        is_map = hdu_index == first_index or (len(plane_indices) == 1 and not is_auxiliary(name))
        stokes_names = get_stokes_names(hdu.header, hdu.shape) if is_map else None
        if stokes_names not in (None, ["I_STOKES"]):
            planes = zip(stokes_names or (), plane_indices, strict=False)
            layers += [_Layer(stokes, hdu_index, plane_index) for stokes, plane_index in planes]
        else:
            name = str(hdu_index) if name in [layer.name for layer in layers] else name
            layers.append(_Layer(name, hdu_index, (0,) * (len(hdu.shape) - 2)))
    return layers


def _find_image_candidates(names: Sequence[str]) -> list[str]:
    """Return the layers that may be the map. An unnamed primary image is always among them."""
    if names[0] != "PRIMARY":
        return find_candidates(names, INTENSITY_COLUMNS)
    excluded = ("NOISE", "W", *find_polarization(names))
    return [name for name in names if name not in excluded and not is_auxiliary(name)]


def _get_float_type(header: fits.Header) -> np.dtype:
    """Return the smallest float type that holds every stored value."""
    return np.dtype(np.float32 if header["BITPIX"] in (8, 16, -32) else np.float64)


def _read_layer(path: PathLike, layer: _Layer) -> np.ndarray:
    """Read a layer as a flat array, with NaN for the declared missing values.

    Rows are read in chunks, so that the result is the only full-size array. A compressed file has
    no random access, so it is loaded whole.
    """
    with open_fits(path, verify_checksum=True, memmap=False, do_not_scale_image_data=True) as hdus:
        hdu = hdus[layer.hdu_index]
        scale, zero = hdu.header.get("BSCALE", 1), hdu.header.get("BZERO", 0)
        header = merge_headers(hdus, hdu)
        header["BLANK"] = hdu.header.get("BLANK", "" if hdus[0].size else header.get("BLANK"))
        nulls = NullValues.from_header(header, ("BLANK",), scale, zero)
        stored = hdu.data if hdus[0].fileinfo()["file"].compression else hdu.section
        image = np.empty(hdu.shape[-2:], _get_float_type(hdu.header))
        rows_per_chunk = max(1, PIXELS_PER_CHUNK // image.shape[1])
        for start in range(0, len(image), rows_per_chunk):
            rows = slice(start, min(start + rows_per_chunk, len(image)))
            chunk = stored[*layer.plane_index, rows, :]
            is_scaled = (scale, zero) != (1, 0)
            image[rows] = nulls.mask_pixels(
                zero + scale * chunk.astype(float) if is_scaled else chunk
            )
        return image.ravel()


def open_image(path: PathLike, column: str | Sequence[str] | None = None) -> RawMap:
    """Read the header of a FITS image, and return a map that reads its pixels on demand.

    Parameters
    ----------
    column
        The extension names from ``--column``. The first that the file has is read.

    Returns
    -------
    RawMap
        Flattened in row-major order. Only the values that the header declares as missing are
        masked; `deepsep.io.maps.open_raw_map` also infers fill values.
    """
    with open_fits(path) as hdus:
        layers = _list_layers(hdus)
        names = [layer.name for layer in layers]
        candidates = _find_image_candidates(names)
        index = select_name(names, parse_column_names(column), candidates, "images")
        hdu = hdus[layers[index].hdu_index]
        get_stokes_names(hdu.header, hdu.shape)
        header = merge_headers(hdus, hdu)
        geometry = WcsImage.from_wcs(WCS(header, naxis=2), hdu.shape[-2:])
        check_file_size(hdu)
        read_values = build_unweighted_reader(
            str(path),
            header,
            names,
            index,
            lambda layer_index: _read_layer(path, layers[layer_index]),
        )
        metadata = read_map_metadata(header)
        metadata["bytes_per_pixel"] = _get_float_type(hdu.header).itemsize

    def read_pixels() -> np.ndarray:
        log_unused_polarization(str(path), names, names[index])
        return read_values()

    return RawMap(str(path), geometry, read_pixels, frame="G", column=names[index], **metadata)


def _build_tangent_header(plane: Plane) -> fits.Header:
    """Build the Galactic gnomonic (TAN) WCS header of a simulated patch."""
    wcs = WCS(naxis=2)
    wcs.wcs.ctype, wcs.wcs.crval = ["GLON-TAN", "GLAT-TAN"], plane.centre_deg
    wcs.wcs.cdelt = [-plane.step_arcmin[1] / 60, plane.step_arcmin[0] / 60]
    wcs.wcs.crpix, wcs.wcs.lonpole = [(length + 1) / 2 for length in plane.shape[::-1]], 180
    return wcs.to_header()


def write_images(
    path: PathLike,
    images: Mapping[str, np.ndarray],
    plane: Plane,
    *,
    unit: str,
    fwhm_arcmin: float,
    cards: HeaderCards,
) -> None:
    """Write maps on `plane` as the float32 images of one file, atomically.

    The first of `images` is the primary HDU and the others are extensions, each named by its key.
    `cards` are additional header keywords.
    """
    header = (
        fits.Header.fromstring(plane.header)
        if isinstance(plane, WcsImage)
        else _build_tangent_header(plane)
    )
    header.extend([("BUNIT", unit), *build_output_cards(fwhm_arcmin, cards)])
    hdus: list[Any] = []
    for name, values in images.items():
        hdu_class = fits.ImageHDU if hdus else fits.PrimaryHDU
        hdus.append(hdu_class(plane.to_image(values.ravel()).astype(np.float32), header))
        hdus[-1].name = name
    with replace_file_atomically(path) as staging_path:
        fits.HDUList(hdus).writeto(staging_path)
        # NumPy reports no error if the disk fills during the last bytes of an uncompressed array.
        if not staging_path.suffix and staging_path.stat().st_size < sum(
            hdu.filebytes() for hdu in hdus
        ):
            raise OSError("the written file is truncated")
