"""Property-based tests of the readers, of unit parsing and of tiling."""

import csv
import io

import healpy as hp
import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import fits
from hypothesis import given, settings
from hypothesis import strategies as st

from deepsep.io.catalog.reader import read_catalog
from deepsep.io.maps import open_raw_map
from deepsep.io.npz import read_arrays, write_arrays
from deepsep.io.versions import VersionedRecord
from deepsep.runtime.errors import InputError
from deepsep.sky.instrument import build_monochromatic_band
from deepsep.sky.plane import Plane
from deepsep.sky.sphere import Sphere
from deepsep.sky.tiles import process_in_tiles
from deepsep.sky.units import compute_uk2_per_variance_unit, compute_uk_cmb_per_unit

seeds = st.integers(0, 2**32 - 1)
case_functions = st.sampled_from([str, str.upper, str.lower, str.title])


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@given(
    st.sampled_from([("", 1e6), ("m", 1e3), ("u", 1), ("µ", 1), ("micro", 1)]),
    st.sampled_from(["", "cmb", "_CMB", " CMB", ", thermodynamic", "_{CMB}"]),
    case_functions,
)
def test_unit_conversion_accepts_temperature_spellings_and_squares(prefix, suffix, change_case):
    unit, band = prefix[0] + change_case("K" + suffix), build_monochromatic_band(100)
    assert compute_uk_cmb_per_unit(unit, band) == prefix[1]
    assert compute_uk2_per_variance_unit(f"({unit})^2", band) == prefix[1] ** 2


@given(seeds, st.integers(2, 6), *[st.booleans()] * 3, st.sampled_from(["f4", "f8", "i4"]))
def test_open_raw_map_matches_healpy(directory, seed, order, nest, partial, fits_idl, dtype):
    rng, path = np.random.default_rng(seed), directory / "map.fits"
    values = rng.integers(-99, 99, 12 * 4**order).astype(dtype)
    if dtype != "i4":
        values[1:][rng.uniform(size=len(values) - 1) < 0.3] = hp.UNSEEN
    layout = {"nest": nest, "partial": partial and dtype != "i4", "fits_IDL": fits_idl}
    hp.write_map(path, values, dtype=values.dtype, overwrite=True, **layout)
    expected = hp.ma(hp.read_map(path, dtype=float))
    np.testing.assert_array_equal(open_raw_map(path).read(), expected.filled(np.nan))


@given(
    st.tuples(st.integers(8, 40), st.integers(8, 40)),
    st.sampled_from(["TAN", "SIN", "CAR"]),
    st.sampled_from([-1, 1]),
    st.booleans(),
    st.floats(0.3, 20),
)
def test_image_pixel_positions_match_astropy(
    directory, make_wcs, shape, projection, sign, extension, step_arcmin
):
    wcs, values = (
        make_wcs(shape, step_arcmin, projection, sign=sign),
        np.random.default_rng(0).normal(size=shape),
    )
    hdus = [fits.PrimaryHDU(), fits.ImageHDU(values, wcs.to_header())]
    hdus = hdus if extension else [fits.PrimaryHDU(values, wcs.to_header())]
    fits.HDUList(hdus).writeto(directory / "image.fits", overwrite=True)
    raw = open_raw_map(directory / "image.fits")
    positions = wcs.pixel_to_world(*np.indices(shape).reshape(2, -1)[::-1]).galactic
    np.testing.assert_allclose(
        raw.geometry.compute_unit_vectors(), positions.cartesian.xyz.value, atol=1e-9
    )
    np.testing.assert_array_equal(raw.read(), values.ravel())


@given(
    st.lists(
        st.tuples(st.floats(0, 359), st.floats(-90, 90), st.text("aé ,;\"'=", max_size=6)),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from(",;\t|"),
    case_functions,
    st.sampled_from(["", "\ufeff", "My clusters\n\n", "# a note\n"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
)
def test_read_catalog_round_trips_csv_writer_output(
    directory, rows, delimiter, change_case, title, line_terminator
):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=line_terminator)
    writer.writerows([map(change_case, ("glon", "glat", "name")), *rows])
    (directory / "table.csv").write_bytes((title + text.getvalue()).encode())
    catalog, (lon, lat, names) = read_catalog(directory / "table.csv"), zip(*rows, strict=True)
    assert catalog.names.tolist() == [name.strip() for name in names]
    expected = SkyCoord(list(lon), list(lat), unit="deg").cartesian.xyz.value.T
    np.testing.assert_allclose(catalog.vectors, expected, atol=1e-12)


def corrupt_file(path, offset, byte):
    """Replace the byte at `offset`, or truncate the file there if `byte` is None."""
    content = bytearray(path.read_bytes())
    offset %= len(content)
    path.write_bytes(
        content[:offset] + (b"" if byte is None else bytes([byte]) + content[offset + 1 :])
    )


@settings(max_examples=300)
@given(seeds, st.none() | st.integers(0, 255))
def test_read_arrays_rejects_corruption_or_returns_original(directory, offset, byte):
    arrays = [np.arange(5.0), np.ones((2, 3), "f")]
    write_arrays(path := directory / "arrays.npz", VersionedRecord(), arrays)
    corrupt_file(path, offset, byte)
    try:
        actual = read_arrays(path, VersionedRecord)[1]
    except InputError as error:
        assert str(error).startswith(str(path))  # noqa: PT017
    else:
        assert [array.tolist() for array in actual] == [array.tolist() for array in arrays]


@settings(max_examples=300)
@given(st.integers(2880, 4400), st.none() | st.integers(0, 255))
def test_open_raw_map_rejects_or_reads_corrupt_header(directory, offset, byte):
    hp.write_map(path := directory / "map.fits", np.arange(48.0), dtype=float, overwrite=True)
    corrupt_file(path, offset, byte)
    try:
        actual = open_raw_map(path).read()
    except InputError as error:
        assert str(error).startswith(str(path))  # noqa: PT017
    else:
        assert actual.shape == (48,)


def apply_identity(maps, valid, tile):
    return maps


@settings(max_examples=8)
@given(st.integers(8, 700), st.integers(8, 700), seeds)
def test_process_in_tiles_reconstructs_image(rows, columns, seed):
    plane, values = (
        Plane(shape=(rows, columns), step_arcmin=(2, 2)),
        np.random.default_rng(seed).normal(size=(1, rows * columns)),
    )
    valid = np.ones(plane.size, bool)
    actual = process_in_tiles(
        apply_identity, values, plane, layer_count=1, step_arcmin=2, valid=valid, progress=False
    )
    np.testing.assert_allclose(actual, values, atol=1e-5)


@settings(max_examples=3)
@given(st.floats(15, 25), seeds)
def test_process_in_tiles_reconstructs_smooth_sphere(step_arcmin, seed):
    sphere = Sphere(64)
    values = np.random.default_rng(seed).normal(size=(1, 3)) @ sphere.compute_unit_vectors()
    valid = np.ones(sphere.size, bool)
    actual = process_in_tiles(
        apply_identity,
        values,
        sphere,
        layer_count=1,
        step_arcmin=step_arcmin,
        valid=valid,
        progress=False,
    )
    np.testing.assert_allclose(actual, values, atol=0.01 * np.abs(values).max())
