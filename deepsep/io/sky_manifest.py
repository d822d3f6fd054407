"""Sky manifests: CSV files that list the band maps and true CMB of one simulated sky per row."""

import csv
import difflib
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from deepsep.io.atomic_writes import write_text_atomically
from deepsep.io.bands import open_bands
from deepsep.io.files import PathLike, wrap_input_errors
from deepsep.io.fits.columns import check_columns_used
from deepsep.io.maps import InputLayout, open_raw_map
from deepsep.io.text.cells import parse_number
from deepsep.io.text.delimited import split_table
from deepsep.io.text.tables import read_lines
from deepsep.preprocess.header_checks import check_band_headers, check_map_header, get_common_frame
from deepsep.preprocess.pipeline import preprocess_maps
from deepsep.runtime.errors import InputError
from deepsep.sky.beams import Beam
from deepsep.sky.geometry import regrade_map
from deepsep.sky.instrument import Grid, Instrument, build_monochromatic_band
from deepsep.sky.maps import LabeledSky, RawMap
from deepsep.sky.pixels import change_nside, inpaint_map
from deepsep.sky.units import compute_uk_cmb_per_unit

SPLITS = ("train", "validation", "test")

_OPTIONAL_COLUMNS = ("split", "unit", "cmb_fwhm_arcmin", "column")
# Columns with these names are skipped if the instrument lacks the band.
_BAND_NAME = re.compile(r"f?\d+(\.\d+)?(_?ghz)?|ka?|[qvw]")
_CMB_RMS_RANGE_UK = (0.5, 1000)

# The true CMB is validated as a band. The frequency is arbitrary, as its unit is thermodynamic.
_TRUE_CMB_BAND = build_monochromatic_band(100, "cmb")


@dataclass(frozen=True)
class ManifestSky:
    """One row of a manifest, with validated headers and unread pixels.

    `split` is empty if the manifest has no such column. `location` is the manifest's path and line
    number, for error messages.
    """

    maps: Mapping[str, RawMap]
    cmb: RawMap
    split: str
    location: str

    def read_sky(self, instrument: Instrument, grid: Grid) -> LabeledSky:
        """Read the band maps and the true CMB, in uK_CMB with the pixels and beam of `grid`."""
        with wrap_input_errors(self.location):
            return self._read_maps(instrument, grid)

    def _read_maps(self, instrument: Instrument, grid: Grid) -> LabeledSky:
        sky = preprocess_maps(self.maps, instrument, grid)
        true_map = self.cmb.read() * compute_uk_cmb_per_unit(str(self.cmb.unit), _TRUE_CMB_BAND)
        is_observed = ~np.isnan(true_map)
        valid = sky.valid & (change_nside(is_observed, grid.nside) == 1)
        if not valid.any():
            raise InputError(
                f"{self.cmb.source} has no valid pixel where the bands are observed; expected a "
                "true CMB map that overlaps them. Check the cmb column."
            )
        beam = Beam(fwhm_arcmin=self.cmb.fwhm_arcmin)
        cmb = regrade_map(
            inpaint_map(true_map, is_observed),
            beam,
            self.cmb.geometry,
            output_geometry=grid.geometry,
            output_beam=grid.beam,
        )
        min_rms_uk, max_rms_uk = _CMB_RMS_RANGE_UK
        if not min_rms_uk < (rms_uk := cmb[valid].std()) < max_rms_uk:
            raise InputError(
                f"{self.cmb.source} has an rms of {rms_uk:.3g} uK; expected {min_rms_uk} to "
                f"{max_rms_uk} uK for the CMB. Correct its unit, or subtract the solar dipole."
            )
        return LabeledSky(replace(sky, valid=valid), cmb)


def _normalize_columns(names: Sequence[str], instrument: Instrument) -> list[str]:
    """Return each column's band name, or else its name in lower case with underscores."""
    return [
        band.name if (band := instrument.find_band(name)) else re.sub(r"[\s-]+", "_", name.lower())
        for name in names
    ]


def _check_columns(
    columns: Sequence[str], instrument: Instrument, other_bands: Sequence[str]
) -> None:
    """Reject a missing, repeated or unknown column."""
    for name in ("cmb", *instrument.band_names, *_OPTIONAL_COLUMNS):
        if columns.count(name) > 1 or (name not in columns and name not in _OPTIONAL_COLUMNS):
            raise InputError(
                f"expected exactly one column {name!r}, got the columns {', '.join(columns)}. "
                "Correct the header row."
            )
    known_columns = ("cmb", *instrument.band_names, *_OPTIONAL_COLUMNS)
    ignored_columns = ("", *_normalize_columns(other_bands, instrument))
    for name in columns:
        if not (
            name in known_columns + ignored_columns
            or name.startswith("_")
            or _BAND_NAME.fullmatch(name)
        ):
            matches = difflib.get_close_matches(name, known_columns, 1)
            raise InputError(
                f"unknown column {name!r}; expected {', '.join(known_columns)}. "
                + (f"Did you mean {matches[0]!r}? " if matches else "")
                + f"To skip the column, rename it to '_{name}'."
            )


def read_manifest(
    path: PathLike, instrument: Instrument, grid: Grid, other_bands: Sequence[str] = ()
) -> list[ManifestSky]:
    """Read a manifest, and validate the header of every listed file against `grid`.

    The columns are `cmb`, one per band of `instrument`, and optionally `split`, `unit`,
    `cmb_fwhm_arcmin` and `column`. Paths are relative to the manifest. A column is skipped if its
    name is a frequency, a WMAP band or one of `other_bands`, or starts with an underscore.

    Raises
    ------
    InputError
        If any other column is present, or a row or a file's header is invalid.
    """

    def count_known_columns(names: list[str]) -> int:
        columns = set(_normalize_columns(names, instrument))
        band_count = len(columns & set(instrument.band_names))
        return band_count if "cmb" in columns and len(names) > 2 else 0

    def is_record(row: Mapping[str, str]) -> bool:
        return sum(bool(re.search(r"\.[A-Za-z]|/", cell)) for cell in row.values()) > 1

    with wrap_input_errors(path):
        table = split_table(
            read_lines(path),
            count_known_columns,
            is_record,
            required_columns="cmb and one column per band",
        )
        columns = _normalize_columns(table.names, instrument)
        _check_columns(columns, instrument, other_bands)
    skies = []
    for line_number, cells in table.rows.items():
        with wrap_input_errors(location := f"{path}, line {line_number}"):
            row = dict.fromkeys(columns, "") | dict(zip(columns, cells, strict=False))
            skies.append(_open_row(row, location, Path(path).parent, instrument, grid))
    return skies


def _open_row(
    row: Mapping[str, str], location: str, directory: Path, instrument: Instrument, grid: Grid
) -> ManifestSky:
    """Open and validate the files of one row."""
    if empty_columns := [name for name in ("cmb", *instrument.band_names) if not row.get(name)]:
        raise InputError(
            f"no file is given for {', '.join(empty_columns)}; expected a path in each of these "
            "columns."
        )
    split = row.get("split", "").lower()
    if "split" in row and split not in SPLITS:
        raise InputError(f"split is {split!r}; expected one of {', '.join(SPLITS)}.")
    files = {name: (directory / row[name]).resolve() for name in ("cmb", *instrument.band_names)}
    layout = InputLayout(column=row.get("column", "").split())
    cmb = open_raw_map(files.pop("cmb"), layout)
    maps = open_bands(files, instrument, layout)
    check_columns_used(layout.column, [cmb, *maps.values()])
    maps = {
        name: replace(raw, unit=raw.unit or row.get("unit") or None) for name, raw in maps.items()
    }
    cmb = replace(cmb, unit=cmb.unit or row.get("unit") or None)
    if unitless_sources := [raw.source for raw in (cmb, *maps.values()) if raw.unit is None]:
        raise InputError(
            f"{unitless_sources[0]} states no unit. Add a column 'unit' to the manifest."
        )
    if row.get("cmb_fwhm_arcmin"):
        with wrap_input_errors("cmb_fwhm_arcmin"):
            beam = Beam(fwhm_arcmin=parse_number(row["cmb_fwhm_arcmin"], None))
        cmb = replace(cmb, fwhm_arcmin=beam.fwhm_arcmin)
    if cmb.fwhm_arcmin is None:
        raise InputError(
            f"{cmb.source} states no beam. Add a column 'cmb_fwhm_arcmin' to the manifest, with 0 "
            "for an unsmoothed map."
        )
    check_band_headers(maps, instrument, grid)
    check_map_header(cmb, _TRUE_CMB_BAND, output_geometry=grid.geometry, output_beam=grid.beam)
    if (frame := get_common_frame([cmb, *maps.values()])) != "G":
        raise InputError(
            f"the maps are in frame {frame}, but training skies must be Galactic (G). Rotate them "
            "to Galactic coordinates."
        )
    return ManifestSky(maps, cmb, split, location)


def write_manifest(path: PathLike, rows: Sequence[Mapping[str, str]]) -> None:
    """Write a manifest. Each row maps column names to paths relative to the manifest."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    write_text_atomically(path, text.getvalue())
