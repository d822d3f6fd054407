"""Images in cylindrical projections: periodic longitude, and survey-sized grids."""

import tracemalloc

import healpy as hp
import numpy as np
import pytest
from astropy.wcs import WCS
from hypothesis import given
from hypothesis import strategies as st

from deepsep.io.maps import open_raw_map
from deepsep.sky.geometry import interpolate_masked_map
from deepsep.sky.image import WcsImage
from deepsep.sky.sphere import Sphere


def build_image(shape, step_deg, center_deg, reference_deg=None, projection="CAR"):
    """Return a Galactic image about longitude `center_deg`, with CRVAL1 = `reference_deg`."""
    reference_deg = center_deg if reference_deg is None else reference_deg
    wcs = WCS(naxis=2)
    wcs.wcs.ctype = [f"GLON-{projection}", f"GLAT-{projection}"]
    wcs.wcs.crval, wcs.wcs.cdelt = [reference_deg, 0], [-step_deg, step_deg]
    offset = (center_deg - reference_deg) / step_deg
    wcs.wcs.crpix = [(shape[1] + 1) / 2 + offset, (shape[0] + 1) / 2]
    return WcsImage.from_wcs(wcs, shape)


@given(
    st.sampled_from(["CAR", "CEA", "MER"]),
    st.sampled_from([20, 150, 180]),
    st.floats(0, 359),
    st.floats(0, 359),
)
def test_crval_choice_does_not_change_unit_vectors(projection, width, center_deg, reference_deg):
    shape = (10, width)
    image = build_image(shape, 2, center_deg, reference_deg, projection)
    expected = build_image(shape, 2, center_deg, projection=projection).compute_unit_vectors()
    np.testing.assert_allclose(image.compute_unit_vectors(), expected, atol=1e-9)
    np.testing.assert_allclose(
        image.vectors_to_coordinates(expected), np.indices(shape).reshape(2, -1), atol=1e-6
    )


@given(st.floats(-20, 20), st.floats(-90, 90), st.floats(0.03, 1.2), st.sampled_from([110, 120]))
def test_query_disc_crosses_seam_and_pole(longitude, latitude, radius, width):
    image, vector = (
        build_image((60, width), 3, 180, 0),
        hp.ang2vec(longitude, latitude, lonlat=True),
    )
    expected = np.flatnonzero(vector @ image.compute_unit_vectors() >= np.cos(radius))
    np.testing.assert_array_equal(np.sort(image.query_disc(vector, radius)), expected)


def test_interpolate_maps_is_continuous_across_seam():
    image = build_image((40, 180), 2, 180, 0)
    vectors = hp.ang2vec(np.linspace(-4, 4, 33), np.full(33, 3.0), lonlat=True).T
    np.testing.assert_allclose(
        image.interpolate_maps(image.compute_unit_vectors()[1], vectors), vectors[1], atol=1e-6
    )


def test_constant_tiles_do_not_change_interpolated_mask(monkeypatch, rng):
    sphere, image = Sphere(256), build_image((300, 410), 0.06, 10, 180)
    mask = np.ones(sphere.size)
    for pixel in rng.choice(image.size, 12):
        center = image.compute_unit_vectors(np.array([pixel]))[:, 0]
        mask[sphere.query_disc(center, rng.uniform(0.003, 0.03))] = 0
    expected = sphere.interpolate_maps(mask, image.compute_unit_vectors())
    monkeypatch.setattr("deepsep.sky.geometry.PIXELS_PER_CHUNK", 1000)
    interpolate_maps, pixel_counts = Sphere.interpolate_maps, []

    def count_interpolated_pixels(self, values, vectors):
        pixel_counts.append(vectors.shape[1])
        return interpolate_maps(self, values, vectors)

    monkeypatch.setattr(Sphere, "interpolate_maps", count_interpolated_pixels)
    np.testing.assert_allclose(interpolate_masked_map(mask, sphere, image), expected, atol=1e-12)
    assert sum(pixel_counts) < image.size


def test_query_disc_on_act_sized_image_allocates_no_full_size_array():
    tracemalloc.start()
    image = build_image((10320, 43200), 0.5 / 60, 180, 0)
    pixels = image.query_disc(np.array([1.0, 0, 0]), np.radians(1))  # on the seam
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(pixels) == pytest.approx(np.pi * 120**2, rel=1e-3)
    assert peak_bytes < 5e7


def test_image_reader_allocates_one_full_size_array(write_image, make_wcs, rng, monkeypatch):
    for module in ("io.fits.images", "sky.pixel_sampling"):
        monkeypatch.setattr(f"deepsep.{module}.PIXELS_PER_CHUNK", 2**16)
    values = np.zeros((2000, 4000), np.float32)
    values[500:900, 100:700] = rng.normal(size=(400, 600))
    raw_map = open_raw_map(
        write_image("a.fits", values, make_wcs(values.shape, 0.5, "CAR", (0, 0)))
    )
    tracemalloc.start()
    result = raw_map.read()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(result, np.where(values == 0, np.nan, values).ravel())
    assert peak_bytes < 1.6 * values.nbytes
