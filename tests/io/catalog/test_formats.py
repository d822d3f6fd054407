"""Catalog file formats, frames and equinoxes, against astropy's writers and transformations."""

import bz2
import gzip

import astropy.units as u
import numpy as np
import pytest
from astropy.coordinates import FK4, FK5, SkyCoord
from astropy.io import fits, votable
from astropy.table import QTable, Table
from hypothesis import given
from hypothesis import strategies as st

from deepsep import InputError
from deepsep.io.catalog.reader import read_catalog
from deepsep.io.text.cells import parse_number
from deepsep.io.text.tables import read_numeric_columns

POSITIONS = SkyCoord([207.2221, 14.0671], [26.5946, -0.4554], unit="deg")
B1950 = POSITIONS.transform_to(FK4())
THETA500_ARCMIN = [15.8, 9.5]

README = """\
Byte-by-byte Description of file: table1.dat
--------------------------------------------------------------------------------
   Bytes Format Units   Label     Explanations
--------------------------------------------------------------------------------
   1-  2  I2    h       RAh       Right ascension (B1950)
   4-  5  I2    min     RAm       Right ascension (B1950)
   7- 11  F5.2  s       RAs       Right ascension (B1950)
      13  A1    ---     DE-       Declination sign (B1950)
  14- 15  I2    deg     DEd       Declination (B1950)
  17- 18  I2    arcmin  DEm       Declination (B1950)
  20- 23  F4.1  arcsec  DEs       Declination (B1950)
  25- 28  F4.1  arcmin  theta500  Angular radius
--------------------------------------------------------------------------------
"""


def build_table(positions=POSITIONS, names=("RA", "DEC"), **meta):
    columns = [positions.ra.deg * u.deg, positions.dec.deg * u.deg, THETA500_ARCMIN * u.arcmin]
    return Table(columns, names=[*names, "theta500"], meta=meta)


def assert_catalog_matches(source):
    catalog = read_catalog(source)
    np.testing.assert_allclose(catalog.vectors, POSITIONS.galactic.cartesian.xyz.T, atol=2e-6)
    np.testing.assert_allclose(catalog.theta500_arcmin, THETA500_ARCMIN)


@pytest.mark.parametrize(
    "file_format",
    [
        "fits",
        "votable",
        "ascii.ecsv",
        "ascii.mrt",
        "ascii.ipac",
        "ascii.rdb",
        "ascii.tab",
        "ascii.commented_header",
        "ascii.fixed_width",
        "ascii.fixed_width_two_line",
    ],
)
@pytest.mark.parametrize(("suffix", "compress"), [("", bytes), (".gz", gzip.compress)])
def test_read_catalog_identifies_the_format_by_content(tmp_path, file_format, suffix, compress):
    build_table().write(path := tmp_path / "table.txt", format=file_format)
    path.with_suffix(f".txt{suffix}").write_bytes(compress(path.read_bytes()))
    assert_catalog_matches(path.with_suffix(f".txt{suffix}"))


def test_read_catalog_reads_hdf5_and_bzip2(tmp_path):
    build_table().write(tmp_path / "table.hdf5", path="clusters", serialize_meta=True)
    assert_catalog_matches(tmp_path / "table.hdf5")
    build_table().write(tmp_path / "table.csv")
    (tmp_path / "table.csv.bz2").write_bytes(bz2.compress((tmp_path / "table.csv").read_bytes()))
    assert_catalog_matches(tmp_path / "table.csv.bz2")


@pytest.mark.parametrize("file_format", ["ascii.ecsv", "fits", None])
def test_read_catalog_reads_a_skycoord_column(tmp_path, file_format):
    source = QTable({"coord": B1950, "theta500": THETA500_ARCMIN * u.arcmin})
    if file_format:
        Table(source).write(source := tmp_path / "table", format=file_format)
    assert_catalog_matches(source)


def test_read_catalog_reads_sexagesimal_columns_of_an_mrt(tmp_path):
    table = Table({"coord": POSITIONS, "theta500": THETA500_ARCMIN * u.arcmin})
    table.write(path := tmp_path / "table.txt", format="ascii.mrt")
    # astropy's writer drops the sign of a declination between -1 and 0 degrees.
    path.write_text(path.read_text().replace("+00 ", "-00 "))
    assert_catalog_matches(path)


def test_read_catalog_reads_a_cds_table_with_its_readme(tmp_path):
    rows = B1950.to_string("hmsdms", sep=" ", precision=2)
    lines = [f"{row[:-1]} {theta:4.1f}\n" for row, theta in zip(rows, THETA500_ARCMIN, strict=True)]
    (tmp_path / "ReadMe").write_text(README)
    (tmp_path / "table1.dat").write_text("".join(lines))
    assert_catalog_matches(tmp_path / "table1.dat")


@pytest.mark.parametrize(
    ("positions", "meta"),
    [
        (B1950, {"RADESYS": "FK4", "EQUINOX": 1950.0}),
        (B1950, {"RADECSYS": "FK4"}),
        (B1950, {"equinox": "B1950"}),
        (B1950, {"EPOCH": 1950}),
        (POSITIONS.transform_to(FK5(equinox="J1975")), {"RADESYS": "FK5", "EQUINOX": 1975}),
        (POSITIONS.transform_to(FK4(equinox="B1900")), {"EQUINOX": 1900}),
        (POSITIONS, {"EPOCH": 2016.0}),
        (POSITIONS, {"RADESYS": "ICRS", "EPOCH": 1991.25}),
    ],
)
@pytest.mark.parametrize("suffix", ["fits", "ecsv"])
def test_read_catalog_applies_the_frame_in_metadata(tmp_path, positions, meta, suffix):
    build_table(positions, **meta).write(path := tmp_path / f"table.{suffix}")
    assert_catalog_matches(path)


@pytest.mark.parametrize(
    "names", [("RA1950", "DE1950"), ("RAB1950", "DEB1950"), ("RA (B1950)", "Dec (B1950)")]
)
def test_read_catalog_applies_the_equinox_in_column_names(names):
    table = build_table(B1950, names, EQUINOX=2000)
    assert_catalog_matches(table)
    table.meta["EQUINOX"] = 1950
    table["_RAJ2000"], table["_DEJ2000"] = POSITIONS.ra.deg, POSITIONS.dec.deg
    assert_catalog_matches(table)


def test_read_catalog_applies_the_frame_of_other_containers(tmp_path):
    header = fits.Header({"EQUINOX": 1950})
    hdus = [fits.PrimaryHDU(header=header), fits.table_to_hdu(build_table(B1950))]
    fits.HDUList(hdus).writeto(tmp_path / "primary.fits")
    document = votable.from_table(build_table(B1950))
    system = votable.tree.CooSys(ID="old", system="eq_FK4", equinox="B1950")
    document.resources[0].coordinate_systems.append(system)
    document.to_xml(str(tmp_path / "table.vot"))
    build_table(B1950, keywords={"EQUINOX": {"value": "B1950"}}).write(
        tmp_path / "table.tbl", format="ascii.ipac"
    )
    build_table(B1950, comments=["EQUINOX = 1950"]).write(tmp_path / "table.csv", comment="# ")
    for name in ("primary.fits", "table.vot", "table.tbl", "table.csv"):
        assert_catalog_matches(tmp_path / name)


def test_read_catalog_applies_an_equinox_per_row():
    table = build_table()
    table[0], table["Equinox"] = build_table(B1950)[0], [1950, 2000]
    assert_catalog_matches(table)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("table.xlsx", b"PK\x03\x04", "spreadsheet"),
        ("table.csv.gz", gzip.compress(b"ra,dec\n1,2\n")[:-9], "truncated"),
        ("table.vot", b"<VOTABLE><STREAM href='rows.bin'/></VOTABLE>", "link"),
        ("table.vot", b"<VOTABLE><RESOURCE>", ""),
        ("table.txt", b"Byte-by-byte Description of file: a\n", ""),
    ],
)
def test_read_catalog_names_an_unreadable_file(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_catalog(tmp_path / name)


def test_read_catalog_rejects_an_unknown_reference_system():
    with pytest.raises(InputError, match="RADESYS is 'GAPPT'"):
        read_catalog(build_table(RADESYS="GAPPT"))


@given(st.integers(-(10**9), 10**9), st.integers(0, 3), st.sampled_from([".,", ",.", ". ", ".'"]))
def test_parse_number_inverts_formatting(integer, decimal_count, marks):
    value = integer / 10**decimal_count
    cell = f"{value:,.{decimal_count}f}".translate(str.maketrans(".,", marks))
    assert parse_number(cell, marks[0]) == value


@pytest.mark.parametrize(
    "text",
    [
        "100 GHz beam\nl B_l\n0 1\n1000 0.125  # last\nEnd of table\n",
        "l;B_l\n0;1\n1000;0,125\n",
        "0\t1,0\n1000\t0,125\n",
        'l,B_l\n0,1.0\n"1,000",0.125\n',
        "0, 1.0D+00\n1000, 1.25D-01\n",
    ],
)
def test_read_numeric_columns_accepts_text_dialects(tmp_path, text):
    (path := tmp_path / "beam.txt").write_text(text)
    assert read_numeric_columns(path).tolist() == [[0, 1000], [1, 0.125]]


def test_read_numeric_columns_rejects_a_missing_value(tmp_path):
    (path := tmp_path / "beam.txt").write_text("l,B_l\n0,n/a\n1000,0.125\n")
    with pytest.raises(InputError, match="line 2"):
        read_numeric_columns(path)
