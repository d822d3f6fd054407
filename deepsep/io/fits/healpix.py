"""HEALPix maps in FITS tables."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import healpy as hp
import numpy as np
from astropy.io import fits

from deepsep.io.atomic_writes import replace_file_atomically
from deepsep.io.files import PathLike
from deepsep.io.fits.columns import (
    INTENSITY_COLUMNS,
    find_candidates,
    is_auxiliary,
    log_unused_polarization,
    normalize_name,
    parse_column_names,
    select_name,
)
from deepsep.io.fits.frames import read_frame
from deepsep.io.fits.headers import (
    HeaderCards,
    build_output_cards,
    check_file_size,
    get_keyword_text,
    iterate_tables,
    merge_headers,
    open_fits,
    read_map_metadata,
)
from deepsep.io.fits.null_values import NullValues
from deepsep.io.fits.weighted import build_unweighted_reader
from deepsep.options.value_types import check_nside
from deepsep.preprocess.plausibility.ordering import check_ordering
from deepsep.runtime.errors import InputError
from deepsep.sky.maps import RawMap
from deepsep.sky.pixels import to_ring
from deepsep.sky.sphere import Sphere

_INDEX_COLUMNS = ("PIXEL", "PIX", "IPIX", "PIXELS", "INDEX", "HPX", "HPX_INDEX", "HEALPIX")
_BYTES_PER_CHUNK = 2**28


@dataclass(frozen=True)
class _TableReader:
    """Reads the columns of the table in HDU `hdu_index` as full-sky maps, in storage order."""

    path: PathLike
    hdu_index: int
    header: fits.Header
    nside: int
    index_column: int | None

    def _iterate_chunks(self, columns: Sequence[int]) -> Iterator[list[np.ndarray]]:
        """Yield one flattened array per column for each chunk of rows.

        The file is reopened for each chunk, which releases the memory-mapped pages. A compressed
        file has no random access, so it is read as one chunk.
        """
        start, row_count = 0, self.header["NAXIS2"]
        while start < row_count:
            with open_fits(self.path, verify_checksum=True) as hdus:
                table = hdus[self.hdu_index]
                is_compressed = table.fileinfo()["file"].compression
                rows_per_chunk = max(
                    1, row_count if is_compressed else _BYTES_PER_CHUNK // self.header["NAXIS1"]
                )
                rows = slice(start, start + rows_per_chunk)
                yield [table.data.field(column)[rows].flatten() for column in columns]
            start += rows_per_chunk

    def read_column(self, column: int) -> np.ndarray:
        """Return an array of shape `(12 * nside**2,)`, with NaN for invalid and unlisted pixels."""
        column_number = column + 1
        nulls = NullValues.from_header(
            self.header,
            (f"TNULL{column_number}", "BLANK"),
            self.header.get(f"TSCAL{column_number}", 1),
            self.header.get(f"TZERO{column_number}", 0),
        )
        if self.index_column is None:
            chunks = self._iterate_chunks([column])
            return np.concatenate([nulls.mask_pixels(chunk) for (chunk,) in chunks])
        chunks = self._iterate_chunks([column, self.index_column])
        masked_chunks = ((nulls.mask_pixels(chunk), indices) for chunk, indices in chunks)
        values, pixels = map(np.concatenate, zip(*masked_chunks, strict=True))
        full_sky = np.full(hp.nside2npix(self.nside), np.nan, values.dtype)
        is_listed = np.zeros(len(full_sky), bool)
        if np.all((pixels >= 0) & (pixels < len(full_sky)) & (pixels % 1 == 0)):
            pixels = pixels.astype(np.int64)
            is_listed[pixels] = True
        if not np.count_nonzero(is_listed) == len(pixels) == len(values):
            raise InputError(
                f"{self.path}: the pixel numbers in column {self.index_column + 1} do not fit "
                f"NSIDE = {self.nside}; expected distinct integers from 0 to {len(full_sky) - 1}. "
                "If the table has no pixel numbers, set INDXSCHM = 'IMPLICIT'."
            )
        full_sky[pixels] = values
        return full_sky


def _get_column_names(table: Any) -> list[str]:
    names = enumerate(table.columns.names, 1)
    return [normalize_name(name or f"COLUMN{column_number}") for column_number, name in names]


def _select_table(
    hdus: fits.HDUList, requested: Sequence[str], standard_names: Sequence[str]
) -> Any:
    """Select a HEALPix table by its extension name, or by a column that no other table has."""
    tables = list(iterate_tables(hdus))
    if not tables:
        raise InputError(
            "the file contains no table, so it is not a HEALPix map. It is an image or is "
            "truncated."
        )
    tables = [table for table in tables if "ORDERING" in table.header] or tables[:1]
    if len(tables) == 1:
        return tables[0]
    names = [normalize_name(table.name) for table in tables]
    if not all(names) or len(set(names)) < len(names):
        names = [str(hdus.index(table)) for table in tables]
    columns = dict(zip(names, map(_get_column_names, tables), strict=True))
    for expected in (*([name] for name in requested), standard_names, None):
        candidates = [
            name for name in names if expected is None or set(expected) & set(columns[name])
        ]
        if candidates:
            break
    return tables[select_name(names, requested, candidates, "HEALPix tables")]


def _find_index_column(table: Any, header: fits.Header, is_full_sky: bool) -> int | None:
    """Return the column of pixel numbers: by name, or the first if `INDXSCHM = 'EXPLICIT'`."""
    names = _get_column_names(table)
    if matches := [name for name in _INDEX_COLUMNS if name in names]:
        return names.index(matches[0])
    if get_keyword_text(header, "INDXSCHM") != "EXPLICIT":
        return None
    is_map = len(names) == 1 or names[0] in INTENSITY_COLUMNS or is_auxiliary(names[0])
    if is_full_sky and (is_map or table.columns.dtype[0].base.kind == "f"):
        return None
    if is_map:
        raise InputError(
            f"INDXSCHM = 'EXPLICIT' needs a column of pixel numbers; the table has "
            f"{', '.join(names)}. Add a column PIXEL, or store all 12 NSIDE^2 pixels."
        )
    return 0


def _count_elements(table: Any, column: int) -> int:
    return table.header["NAXIS2"] * getattr(table.columns[column].format, "repeat", 1)


def open_healpix_map(
    path: PathLike,
    standard_names: Sequence[str] = INTENSITY_COLUMNS,
    column: str | Sequence[str] | None = None,
) -> RawMap:
    """Read the header of a HEALPix table, and return a map that reads its pixels on demand.

    Parameters
    ----------
    standard_names
        The conventional column names of the quantity to read.
    column
        The names from ``--column``. The first that the file has overrides `standard_names`.

    Returns
    -------
    RawMap
        In RING order. Only the values that the header declares as missing are masked;
        `deepsep.io.maps.open_raw_map` also infers fill values.
    """
    requested = parse_column_names(column)
    with open_fits(path) as hdus:
        table = _select_table(hdus, requested, standard_names)
        header, hdu_index = merge_headers(hdus, table), hdus.index(table)
        ordering = get_keyword_text(header, "ORDERING")
        if not ordering and "NSIDE" not in header:
            raise InputError(
                "the table has neither NSIDE nor ORDERING, so it is not a HEALPix map. Check the "
                "path, or add both keywords."
            )
        element_count = _count_elements(table, 0)
        nside = check_nside(int(header.get("NSIDE") or hp.npix2nside(element_count)))
        pixel_count = hp.nside2npix(nside)
        index_column = _find_index_column(table, header, element_count >= pixel_count)
        if element_count > pixel_count or (element_count < pixel_count and index_column is None):
            raise InputError(
                f"NSIDE = {nside} needs {pixel_count} pixels; the table has {element_count}. "
                "Correct NSIDE or, for a partial sky, add a column PIXEL."
            )
        if ordering not in ("RING", "NEST", "NESTED"):
            raise InputError(f"ORDERING is {ordering or 'missing'}. Set it to RING or NESTED.")
        names = _get_column_names(table)
        value_names = [
            name
            for index, name in enumerate(names)
            if index != index_column and _count_elements(table, index) == element_count
        ]
        if not value_names:
            raise InputError(
                f"the table has pixel numbers and no values (columns: {', '.join(names)}). Add a "
                "column with one value per pixel."
            )
        candidates = find_candidates(value_names, standard_names)
        name = value_names[select_name(value_names, requested, candidates, "columns")]
        index = names.index(name)
        check_file_size(table)
        reader = _TableReader(path, hdu_index, header, nside, index_column)
        read_values = build_unweighted_reader(str(path), header, names, index, reader.read_column)
        metadata = read_map_metadata(header, table.columns[index].unit)
        frame = read_frame(header)
        table_names = (normalize_name(table.name), str(hdu_index))

    def read_pixels() -> np.ndarray:
        log_unused_polarization(str(path), names, name)
        values, nested = read_values(), ordering != "RING"
        declaration = f"ORDERING = '{ordering}'"
        check_ordering(values, nested=nested, source=str(path), declaration=declaration)
        return to_ring(values) if nested else values

    selected = next((key for key in requested if key in (name, *table_names)), name)
    return RawMap(str(path), Sphere(nside), read_pixels, frame=frame, column=selected, **metadata)


def write_healpix_maps(
    path: PathLike,
    columns: Mapping[str, np.ndarray],
    *,
    frame: str,
    fwhm_arcmin: float,
    cards: HeaderCards,
    unit: str = "uK_CMB",
) -> None:
    """Write RING maps as the float32 columns of one table, atomically.

    Parameters
    ----------
    columns
        Maps of shape ``(12 * nside**2,)`` by column name. NaN is written as UNSEEN.
    frame
        G (Galactic), C (equatorial) or E (ecliptic).
    cards
        Additional header keywords.
    """
    with replace_file_atomically(path) as staging_path:
        hp.write_map(
            staging_path,
            [np.nan_to_num(values, nan=hp.UNSEEN) for values in columns.values()],
            dtype=np.float32,
            coord=frame,
            column_names=list(columns),
            column_units=unit,
            extra_header=[
                ("BAD_DATA", hp.UNSEEN, "Value of invalid pixels"),
                *build_output_cards(fwhm_arcmin, cards),
            ],
        )
