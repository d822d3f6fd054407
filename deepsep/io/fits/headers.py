"""FITS file access and header keywords that HEALPix tables and images share."""

import gzip
import lzma
import os
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from astropy.io import fits
from astropy.utils.exceptions import AstropyWarning

from deepsep import __version__
from deepsep.io.files import TRUNCATED_FILE_MESSAGE, PathLike, wrap_input_errors
from deepsep.runtime.errors import InputError
from deepsep.sky.beams import Beam

HeaderCards = Mapping[str, str | float]

_BEAM_KEYWORD_UNITS = {"FWHM": "arcmin", "BEAMFWHM": "arcmin", "BEAMSIZE": "arcmin", "BMAJ": "deg"}
_ARCMIN_PER_UNIT = {"arcmin": 1.0, "arcsec": 1 / 60, "deg": 60.0, "rad": 10800 / np.pi}
_DECOMPRESSION_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError, zipfile.BadZipFile)
_FITS_BLOCK_BYTES = 2880  # some writers do not pad the last block


def is_fits_path(path: PathLike) -> bool:
    """Return whether `path` has a FITS suffix, optionally followed by a compression suffix."""
    return re.search(r"\.(fits?|fts)(\.(gz|bz2|xz|fz))?$", os.fspath(path).lower()) is not None


@contextmanager
def open_fits(
    path: PathLike, *, verify_checksum: bool = False, **options: Any
) -> Iterator[fits.HDUList]:
    """Open a FITS file, and re-raise any read error in the block as an `InputError` that names it.

    Parameters
    ----------
    verify_checksum
        Verify the CRC-32 of a gzip file after the block. Set it when data are read.
    options
        Keywords for `astropy.io.fits.open`.
    """
    with wrap_input_errors(path), warnings.catch_warnings(action="ignore", category=AstropyWarning):
        try:
            with fits.open(path, **options) as hdus:
                yield hdus
                if verify_checksum and (file := hdus[0].fileinfo()["file"]).compression == "gzip":
                    # astropy stops before the gzip trailer. This decompresses only the remainder.
                    file.seek(0, os.SEEK_END)
        except (TypeError, KeyError, fits.VerifyError, *_DECOMPRESSION_ERRORS) as error:
            raise InputError(TRUNCATED_FILE_MESSAGE) from error
        except OSError as error:
            if error.errno:
                raise
            raise InputError(
                "this is not a FITS file, or its header is damaged. Check the path, or download "
                "the file again."
            ) from error


def iterate_tables(hdus: fits.HDUList) -> Iterator[Any]:
    """Yield the binary and ASCII table extensions."""
    return (hdu for hdu in hdus if isinstance(hdu, fits.BinTableHDU | fits.TableHDU))


def check_file_size(hdu: Any) -> None:
    """Raise `InputError` if the file is shorter than the header of `hdu` declares.

    No data are read. Compressed files are skipped, since astropy reports their size as 0.
    """
    file_info = hdu.fileinfo()
    if 0 < file_info["file"].size <= file_info["datLoc"] + file_info["datSpan"] - _FITS_BLOCK_BYTES:
        raise InputError(TRUNCATED_FILE_MESSAGE)


def merge_headers(hdus: fits.HDUList, hdu: Any) -> fits.Header:
    """Return the primary header, updated with the keywords of `hdu`."""
    header = hdus[0].header.copy()
    header.update(hdu.header)
    return header


def get_keyword_text(header: fits.Header, keyword: str) -> str:
    """Return a keyword's value as stripped upper-case text; empty if it is absent, 0 or false."""
    return str(header.get(keyword) or "").strip().upper()


def _read_fwhm_arcmin(header: fits.Header, keyword: str) -> float:
    """Convert from the unit in the keyword's comment, or else from the keyword's default unit."""
    match = re.search(rf"\b({'|'.join(_ARCMIN_PER_UNIT)})", header.comments[keyword].lower())
    return (
        abs(float(header[keyword]))
        * _ARCMIN_PER_UNIT[match[1] if match else _BEAM_KEYWORD_UNITS[keyword]]
    )


def read_map_metadata(header: fits.Header, unit: str | None = None) -> dict[str, Any]:
    """Read the unit, beam and band from a header, as keyword arguments for `RawMap`.

    `unit` is the unit of a table column, which takes precedence over `BUNIT`.
    """
    unit = str(unit or header.get("BUNIT") or "").strip()
    beam_keyword = next(
        (keyword for keyword in _BEAM_KEYWORD_UNITS if get_keyword_text(header, keyword)), None
    )
    return {
        "unit": None if unit.lower() in ("", "unknown", "none", "n/a") else unit,
        "fwhm_arcmin": _read_fwhm_arcmin(header, beam_keyword) if beam_keyword else None,
        "beam": Beam.model_validate_json(str(header["BEAMFIT"])) if "BEAMFIT" in header else None,
        "beam_keyword": beam_keyword,
        "band": str(header.get("BAND") or header.get("FREQ") or "").strip() or None,
    }


def build_output_cards(fwhm_arcmin: float, cards: HeaderCards) -> list[tuple[Any, ...]]:
    """Build the header cards of an output map: `FWHM`, `CREATOR`, `VERSION`, then `cards`.

    Text is backslash-escaped, since FITS headers allow only printable ASCII.
    """
    return [
        ("FWHM", fwhm_arcmin, "[arcmin] Beam; the pixel window applies too"),
        ("CREATOR", "deepsep"),
        ("VERSION", __version__),
        *(
            (keyword, ascii(value)[1:-1] if isinstance(value, str) else value)
            for keyword, value in cards.items()
        ),
    ]
