"""Reading and writing of HEALPix tables, and their assignment to bands."""

import healpy as hp
import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table

from deepsep.io.bands import open_bands
from deepsep.io.fits.columns import VARIANCE_COLUMNS
from deepsep.io.fits.healpix import open_healpix_map, write_healpix_maps
from deepsep.io.instruments import load_instrument
from deepsep.runtime.errors import InputError

VALUES = np.arange(3072.0)


@pytest.mark.parametrize("name", ["map.fits", "map.fits.gz"])
@pytest.mark.parametrize("nest", [False, True])
@pytest.mark.parametrize(
    "layout", [{}, {"fits_IDL": False}, {"partial": True, "dtype": np.float32}]
)
def test_open_healpix_map_reads_every_healpy_layout(write_map, name, nest, layout):
    values = np.where(VALUES % 7, VALUES, hp.UNSEEN)
    path = write_map(
        name, hp.reorder(values, r2n=True) if nest else values, "mK", nest=nest, **layout
    )
    raw = open_healpix_map(path)
    assert (raw.geometry.nside, raw.unit, raw.frame, raw.fwhm_arcmin) == (16, "mK", None, None)
    np.testing.assert_array_equal(raw.read(), np.where(VALUES % 7, VALUES, np.nan))


def test_open_healpix_map_selects_column_by_name(write_map):
    names, units = ["HITS", "I_Stokes", "II_cov"], ["", "Kcmb", "Kcmb^2"]
    path = write_map("a.fits", [VALUES, 2 * VALUES, 3 * VALUES], units, column_names=names)
    np.testing.assert_array_equal(open_healpix_map(path).read(), 2 * VALUES)
    np.testing.assert_array_equal(open_healpix_map(path, VARIANCE_COLUMNS).read(), 3 * VALUES)


@pytest.mark.parametrize(
    "card", [("FWHM", 30), ("FWHM", 0.5, "[deg]"), ("BMAJ", 0.5), ("BEAMSIZE", "30")]
)
def test_open_healpix_map_converts_fwhm_to_arcmin(write_map, card):
    assert open_healpix_map(write_map("a.fits", VALUES, cards=[card])).fwhm_arcmin == 30


def test_write_healpix_maps_round_trips_and_escapes_header_text(tmp_path):
    path, text = tmp_path / "a.fits", "/données/it's\nEND" + "x" * 100
    values = np.where(VALUES % 7, VALUES, np.nan)
    write_healpix_maps(path, {"CMB": values}, frame="C", fwhm_arcmin=12.5, cards={"INPUT1": text})
    np.testing.assert_array_equal(hp.read_map(path) == hp.UNSEEN, np.isnan(values))
    assert fits.getval(path, "INPUT1", 1).encode().decode("unicode_escape") == text
    raw = open_healpix_map(path)
    assert (raw.unit, raw.frame, raw.fwhm_arcmin) == ("uK_CMB", "C", 12.5)
    assert [path.name for path in tmp_path.iterdir()] == ["a.fits"]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: path.unlink(), "No such file"),
        (lambda path: path.write_text("<html>not found</html>"), "not a FITS file"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "truncated"),
        (lambda path: fits.writeto(path, np.ones((4, 4)), overwrite=True), "image"),
        (lambda path: Table({"RA": [1.0]}).write(path, overwrite=True), "not a HEALPix map"),
        (lambda path: fits.delval(path, "ORDERING", 1), "ORDERING is missing"),
        (lambda path: fits.setval(path, "NSIDE", value=32, ext=1), "needs 12288 pixels"),
        (lambda path: fits.setval(path, "NSIDE", value=2**20, ext=1), "up to 8192"),
        (lambda path: fits.setval(path, "COORDSYS", value="X", ext=1), "COORDSYS"),
    ],
)
def test_open_healpix_map_rejects_invalid_file(write_map, corrupt, message):
    path = write_map("bad.fits", VALUES)
    corrupt(path)
    with pytest.raises(InputError, match=f"bad.fits.*{message}"):
        open_healpix_map(path).read()


def test_open_healpix_map_matches_healpy_on_archive_maps(shared):
    paths = [*shared.glob("data/planck/*128*.fits"), *shared.glob("data/wmap/*_K_*")]
    assert len(paths) == 5
    for path in paths:
        np.testing.assert_array_equal(open_healpix_map(path).read(), hp.read_map(path))


@pytest.mark.parametrize("value", ["100", 1.0e11, "100 GHz", 100.89])
def test_open_bands_identifies_band_from_freq_keyword(write_map, value):
    path = write_map("a.fits", VALUES, cards=[("FREQ", value)])
    assert list(open_bands([path], load_instrument("planck"))) == ["100"]


def test_open_bands_rejects_unlabeled_conflicting_and_duplicate_bands(write_map, wmap):
    unlabeled, k_band = (
        write_map("a.fits", VALUES),
        write_map("k.fits", VALUES, cards=[("FREQ", "K-band")]),
    )
    for inputs, message in [
        ([unlabeled], "BAND="),
        ([f"Q={k_band}"], "header says K"),
        ([k_band, f"K={unlabeled}"], "given twice"),
        ([f"K={unlabeled}", f"Q={unlabeled}"], "for bands K and Q"),
        ([f"X={unlabeled}"], "no band 'X'"),
    ]:
        with pytest.raises(InputError, match=message):
            open_bands(inputs, wmap)


def test_open_bands_merges_unit_flag_with_headers(write_map, wmap):
    files = {"K": write_map("k.fits", VALUES, "K"), "Q": write_map("q.fits", VALUES, None)}

    def get_units(unit):
        return [raw.unit for raw in open_bands(files, wmap, unit=unit).values()]

    assert get_units("mK") == ["K", "mK"]
    assert get_units({"k": "uK"}) == ["uK", None]
    write_map("q.fits", VALUES, "K")
    assert get_units("mK") == ["mK", "mK"]
    write_map("q.fits", VALUES, "MJy/sr")
    with pytest.raises(InputError, match="different values"):
        get_units("mK")


def test_open_bands_rejects_implausibly_small_header_fwhm(write_map, wmap):
    files = {"K": write_map("k.fits", VALUES, cards=[("FWHM", 1.0)])}
    with pytest.raises(InputError, match="degrees"):
        open_bands(files, wmap)
    assert open_bands(files, wmap, fwhm_arcmin=60)["K"].fwhm_arcmin == 60


@pytest.mark.parametrize("partial", [False, True])
def test_open_healpix_map_concatenates_chunks(write_map, monkeypatch, partial):
    monkeypatch.setattr("deepsep.io.fits.healpix._BYTES_PER_CHUNK", 5000)
    path = write_map("a.fits", [VALUES, -VALUES, VALUES], partial=partial, fits_IDL=False)
    np.testing.assert_array_equal(open_healpix_map(path).read(), VALUES)


@pytest.mark.parametrize("hdu_class", [fits.BinTableHDU, fits.TableHDU])
def test_open_healpix_map_finds_index_column_in_binary_and_ascii_tables(tmp_path, hdu_class):
    columns = [fits.Column("T", "E", array=[5.0, 7.0]), fits.Column("PIXEL", "J", array=[9, 2])]
    hdu_class.from_columns(columns, fits.Header({"NSIDE": 1, "ORDERING": "RING"})).writeto(
        tmp_path / "a"
    )
    values = open_healpix_map(tmp_path / "a").read()
    assert (values[[9, 2]].tolist(), np.isnan(values).sum()) == ([5, 7], 10)


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz"])
def test_compressed_map_with_flipped_bit_is_rejected(tmp_path, rng, suffix):
    path = tmp_path / f"a.fits.{suffix}"
    write_healpix_maps(path, {"CMB": rng.normal(size=3072)}, frame="G", fwhm_arcmin=0, cards={})
    content = bytearray(path.read_bytes())
    assert len(content) < 4 * 3072 + 2880
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        open_healpix_map(path).read()


@pytest.mark.parametrize("partial", [False, True])
def test_gzip_map_with_wrong_checksum_is_rejected(write_map, partial):
    path = write_map("a.fits.gz", VALUES, partial=partial)
    content = bytearray(path.read_bytes())
    content[-8] ^= 1  # the trailer is the CRC-32 and the length, of four bytes each
    path.write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        open_healpix_map(path).read()
