"""Missing pixels: declared by a header, or inferred from zeros and sentinels."""

import logging

import healpy as hp
import numpy as np
import pytest
import scipy
from astropy.io import fits
from hypothesis import given, settings
from hypothesis import strategies as st

from deepsep.io.maps import InputLayout, open_raw_map

NSIDE = 32
X, Y, Z = hp.pix2vec(NSIDE, np.arange(12 * NSIDE**2))
ROWS, COLUMNS = np.indices((96, 128))  # as many pixels as the sphere
SHAPES = {"sphere": X.shape, "image": ROWS.shape}
DISTANCES = {  # in pixels, from one point
    "sphere": np.arccos(X) / hp.nside2resol(NSIDE),
    "image": np.hypot(ROWS - 40.3, COLUMNS - 50.6),
}
VERTICAL_COORDINATES = {"sphere": Z, "image": ROWS / 48 - 1}
for_each_geometry = pytest.mark.parametrize("geometry", SHAPES)


def simulate_field(geometry, seed=0):
    """Return a smooth Gaussian field with a standard deviation of 70."""
    white_noise = np.random.default_rng(seed).normal(size=SHAPES[geometry])
    if geometry == "sphere":
        field = hp.smoothing(white_noise, np.radians(4), iter=0)
    else:
        field = scipy.ndimage.gaussian_filter(white_noise, 1)
    return 70 * field / field.std()


@pytest.fixture(scope="module")
def read_array(make_wcs):
    def read(values):
        return (
            open_raw_map(values, InputLayout(wcs=make_wcs(ROWS.shape))).read().reshape(values.shape)
        )

    return read


@for_each_geometry
@pytest.mark.parametrize("offset", [0, 5000])
@pytest.mark.parametrize("footprint", ["edge", "disc", "outside disc", "scattered"])
def test_zero_regions_are_unobserved_and_logged(
    read_array, caplog, rng, geometry, offset, footprint
):
    is_unobserved = {
        "edge": VERTICAL_COORDINATES[geometry] < -0.5,
        "disc": DISTANCES[geometry] < 2,
        "outside disc": DISTANCES[geometry] > 15,
        "scattered": rng.uniform(size=SHAPES[geometry]) < 0.01,
    }[footprint]
    sky = 1e-6 * (simulate_field(geometry) + offset)
    with caplog.at_level(logging.INFO, "deepsep"):
        result = read_array(np.where(is_unobserved, 0, sky))
    np.testing.assert_array_equal(result, np.where(is_unobserved, np.nan, sky))
    assert f"{is_unobserved.sum()} pixels" in caplog.text


@for_each_geometry
def test_zero_region_is_detected_after_apodization_or_offset(read_array, geometry):
    apodization = np.sin(np.pi / 2 * ((30 - DISTANCES[geometry]) / 10).clip(0, 1)) ** 2
    for values in (
        simulate_field(geometry) * apodization,
        simulate_field(geometry) * (apodization > 0) - 3.7,
    ):
        np.testing.assert_array_equal(np.isnan(read_array(values)), apodization == 0)


@for_each_geometry
@pytest.mark.parametrize("scale", [1, 0.02])
def test_isolated_zeros_of_integer_map_are_kept(read_array, geometry, scale):
    sky = scale * np.rint(simulate_field(geometry))
    assert (sky == 0).sum() > 40
    np.testing.assert_array_equal(read_array(sky), sky)
    is_missing = np.isnan(read_array(np.where(DISTANCES[geometry] < 4, 0, sky)))
    assert is_missing[DISTANCES[geometry] < 4].all()
    assert not is_missing[DISTANCES[geometry] > 7].any()


@for_each_geometry
@pytest.mark.parametrize(
    "map_type", ["cluster", "decrement", "ringing", "flat", "pixel", "clipped", "zeros"]
)
def test_zeros_of_noiseless_maps_are_kept(read_array, geometry, map_type):
    distance = DISTANCES[geometry]
    cluster = np.where(distance < 20, 1e-4 / (1 + distance**2 / 9) ** 1.5, 0)
    values = {
        "cluster": cluster,
        "decrement": -3e6 * cluster,
        "ringing": 3e-5 + cluster + 1e-12 * np.cos(2 * distance) * (distance < 30),
        "flat": 1e-5 * (distance < 9),
        "pixel": 999.0 * (distance == distance.min()),
        "clipped": simulate_field(geometry).clip(0),
        "zeros": 0 * cluster,
    }[map_type]
    np.testing.assert_array_equal(read_array(values), values)


def test_sentinel_among_sparse_sources_is_unobserved(rng):
    expected = np.zeros(12 * 128**2)
    expected[rng.choice(len(expected), 40)] = rng.uniform(1e-5, 1e-4, 40)
    values = expected.copy()
    values[:3], expected[:3] = 1e20, np.nan
    np.testing.assert_array_equal(open_raw_map(values).read(), expected)


def test_keep_fill_values_returns_zeros_of_weight_map(rng):
    weights = rng.uniform(0.5, 1, len(Z)) * (Z > 0)
    raw = open_raw_map(weights).transform_values(lambda values: 2 * values)
    np.testing.assert_array_equal(np.isnan(raw.read()), Z <= 0)
    np.testing.assert_array_equal(raw.keep_fill_values().read(), 2 * weights)


@settings(max_examples=40)
@given(
    st.sampled_from(list(SHAPES)),
    st.sampled_from([-999, -999.9, -9999, 9999, -32768, -1234.5, 1e20, -1.6375e24]),
    st.sampled_from([9, 100, 9000]),
    st.sampled_from([1, 1e-6]),
    st.integers(0, 99),
)
def test_undeclared_sentinel_is_unobserved(
    read_array, geometry, sentinel, missing_count, scale, seed
):
    sky = (scale * simulate_field(geometry, seed)).astype(np.float32)
    values, missing_indices = (
        sky.copy(),
        np.random.default_rng(seed).choice(sky.size, missing_count, replace=False),
    )
    values.flat[missing_indices], sky.flat[missing_indices] = scale * sentinel, np.nan
    np.testing.assert_array_equal(read_array(values), sky)


def test_sentinel_inside_range_is_unobserved_and_bright_source_is_kept(read_array):
    sky = simulate_field("sphere") + 3400 * X
    sky[100] = 2e5
    sky = hp.ud_grade(sky, 2 * NSIDE)  # the source's value repeats
    values = sky.copy()
    values[::1000], sky[::1000] = -999, np.nan
    np.testing.assert_array_equal(read_array(values), sky)


@pytest.mark.parametrize(
    ("dtype", "stored", "cards"),
    [
        ("f4", 12.3, {"BAD_DATA": 12.3}),
        ("f8", np.float32(12.3), {"BAD_DATA": "1.23D+01"}),
        ("f4", 12.5, {"BLANK": 12.5}),
        ("f4", 12.5, {"BADVAL": "12.5"}),
        ("i2", 0, {"BLANK": 0}),
        ("i2", 77, {"BLANK": 77, "BSCALE": 0.25, "BZERO": 100}),
        ("i2", 77, {"BLANK": 77, "BZERO": 32768}),
        ("i4", 77, {"BAD_DATA": 77, "BSCALE": 0.25, "BZERO": 1e7}),
    ],
)
def test_declared_null_value_is_masked(tmp_path, make_wcs, dtype, stored, cards):
    values = np.random.default_rng(0).permutation(np.arange(1, 193)).astype(dtype)
    values[values == 77] = stored
    expected = cards.get("BZERO", 0) + cards.get("BSCALE", 1) * values.astype(float)
    expected[values == np.array(stored, dtype)] = np.nan

    image = fits.PrimaryHDU(values.reshape(12, 16), make_wcs((12, 16)).to_header())
    image.header.update(cards)
    image.writeto(tmp_path / "image.fits", output_verify="ignore")
    hp.write_map(tmp_path / "table.fits", values, dtype=values.dtype)
    table_keywords = {"BSCALE": "TSCAL1", "BZERO": "TZERO1"}
    table_keywords |= {"BLANK": "TNULL1"} if dtype[0] == "i" else {}
    for keyword, value in cards.items():
        fits.setval(
            tmp_path / "table.fits", table_keywords.get(keyword, keyword), value=value, ext=1
        )
    for name in ("image.fits", "table.fits"):
        np.testing.assert_array_equal(open_raw_map(tmp_path / name).read(), expected)
