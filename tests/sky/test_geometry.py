"""Flat geometries, WCS images, tiling and patch selection."""

import healpy as hp
import numpy as np
import pytest
import scipy.ndimage
from astropy.coordinates import SkyCoord
from hypothesis import given
from hypothesis import strategies as st

from deepsep import InputError
from deepsep.sky import patches
from deepsep.sky.beams import ARCMIN, Beam
from deepsep.sky.geometry import regrade_map, require_plane, require_sphere
from deepsep.sky.image import WcsImage
from deepsep.sky.plane import Plane
from deepsep.sky.sphere import Sphere
from deepsep.sky.tiles import process_in_tiles

side_lengths = st.integers(8, 70)
centers = st.tuples(st.floats(0, 360), st.floats(-90, 90))


def test_require_geometry_rejects_the_other_class():
    sphere, plane = Sphere(4), Plane.build_square(8, 1)
    assert require_sphere(sphere) is sphere
    assert require_plane(plane) is plane
    with pytest.raises(TypeError, match="got 8 x 8 pixels"):
        require_sphere(plane)
    with pytest.raises(TypeError, match="got nside 4"):
        require_plane(sphere)


def test_regrade_map_on_plane_matches_scipy_gaussian_filter(rng):
    plane = Plane(shape=(60, 45), step_arcmin=(1.0, 2.0))
    values = rng.normal(size=plane.size)
    actual = regrade_map(values, Beam(fwhm_arcmin=0), plane, output_beam=Beam(fwhm_arcmin=12))
    sigma = 12 / np.sqrt(8 * np.log(2))
    expected = scipy.ndimage.gaussian_filter(plane.to_image(values), (sigma, sigma / 2), truncate=8)
    np.testing.assert_allclose(actual, expected.ravel(), atol=3e-3 * expected.std())


@given(side_lengths, side_lengths, centers)
def test_plane_coordinates_round_trip_and_query_disc_is_exact(row_count, column_count, center):
    plane = Plane(shape=(row_count, column_count), step_arcmin=(3, 5)).with_center(*center)
    np.testing.assert_allclose(
        plane.vectors_to_coordinates(plane.compute_unit_vectors()),
        np.indices(plane.shape).reshape(2, -1),
        atol=1e-6,
    )
    vectors, radius = plane.compute_unit_vectors(), 31 * ARCMIN
    expected = np.flatnonzero(vectors.T @ vectors[:, 11] >= np.cos(radius))
    assert plane.query_disc(vectors[:, 11], radius).tolist() == expected.tolist()


@given(side_lengths, side_lengths, st.floats(0.3, 1))
def test_plane_upsampling_round_trip_is_lossless(row_count, column_count, factor):
    plane = Plane(shape=(row_count, column_count), step_arcmin=(3, 3))
    finer = plane.with_pixel_size(3 * ARCMIN * factor)
    values = np.random.default_rng(row_count).normal(size=plane.size)
    upsampled = finer.synthesize_maps(plane.analyze_maps(values, plane.lmax))
    np.testing.assert_allclose(
        plane.synthesize_maps(finer.analyze_maps(upsampled, finer.lmax)), values, atol=1e-9
    )


@given(side_lengths, side_lengths, st.floats(0.02, 0.9))
def test_plane_inpainting_preserves_constants(row_count, column_count, valid_fraction):
    plane = Plane(shape=(row_count, column_count), step_arcmin=(1, 1))
    valid = np.random.default_rng(row_count).uniform(size=plane.size) < valid_fraction
    valid[5] = True
    np.testing.assert_allclose(plane.inpaint_map(np.where(valid, 7.0, np.nan), valid), 7)


@pytest.mark.parametrize("geometry", [Sphere(64), Plane.build_square(300, 20)])
def test_gaussian_fields_and_point_sources_have_expected_power_and_flux(geometry, rng):
    ell = np.arange(geometry.lmax + 1)
    spectrum = 1.0 * ((ell > 30) & (ell < 150))
    field = geometry.synthesize_maps(geometry.draw_gaussian_modes(spectrum, rng))
    assert field.var() == pytest.approx((2 * ell + 1) @ spectrum / (4 * np.pi), rel=0.06)
    source_matrix = geometry.build_point_source_matrix(rng.integers(geometry.size, size=9), rng)
    assert (source_matrix @ np.arange(9)).sum() * geometry.pixel_sr == pytest.approx(36)


@pytest.mark.parametrize("projection", ["TAN", "SIN", "CAR"])
@pytest.mark.parametrize("axes", [("RA--", "DEC-"), ("GLON", "GLAT"), ("DEC-", "RA--")])
def test_wcs_image_unit_vectors_match_astropy(make_wcs, projection, axes):
    wcs = make_wcs((20, 30), projection=projection, axes=axes, center=(30, 40))
    image = WcsImage.from_wcs(wcs, (20, 30))
    expected = wcs.pixel_to_world(*np.indices((20, 30))[::-1]).galactic.cartesian.xyz
    np.testing.assert_allclose(image.compute_unit_vectors(), expected.reshape(3, -1), atol=1e-9)
    np.testing.assert_allclose(
        image.vectors_to_coordinates(image.compute_unit_vectors([65])), [[2], [5]], atol=1e-5
    )
    assert image.step_arcmin == pytest.approx((2.5, 2.5), rel=1e-4)


def test_car_pixel_width_scales_with_cosine_of_latitude(make_wcs):
    wcs = make_wcs((21, 21), projection="CAR", center=(0, 0))
    wcs.wcs.crpix[1] -= 60 * 60 / 2.5
    assert WcsImage.from_wcs(wcs, (21, 21)).step_arcmin == pytest.approx((2.5, 1.25), rel=1e-4)


@pytest.mark.parametrize("geometry", [Sphere(128), Plane(shape=(700, 333), step_arcmin=(3, 3))])
def test_process_in_tiles_with_identity_reproduces_map(geometry):
    values = np.sin(7 * geometry.compute_unit_vectors()[0]) + geometry.compute_unit_vectors()[2] + 3
    options = {"layer_count": 1, "step_arcmin": 12, "valid": values > 0, "progress": False}
    actual = process_in_tiles(lambda maps, *_: maps, values[None], geometry, **options)[0]
    np.testing.assert_allclose(actual, values, atol=3e-3)


def test_process_in_tiles_blends_offsets_smoothly():
    plane, offsets = Plane(shape=(40, 900), step_arcmin=(3, 3)), iter([0, 1, 0, 1])
    options = {
        "layer_count": 1,
        "step_arcmin": 3,
        "valid": np.ones(plane.size, bool),
        "progress": False,
    }
    actual = process_in_tiles(
        lambda maps, *_: maps + next(offsets), np.zeros((1, plane.size)), plane, **options
    )
    assert np.ptp(actual) == pytest.approx(1, abs=1e-3)
    assert np.abs(np.diff(plane.to_image(actual[0]))).max() < 0.06


@pytest.fixture(scope="module")
def patch_centers():
    sphere, patch = Sphere(256), Plane.build_square(512, 2)
    candidates = patches.draw_candidate_centers(
        sphere, np.ones(sphere.size, bool), "G", patch, np.random.default_rng(0)
    )
    return patches.select_spaced_centers(candidates, 700, min_latitude_deg=20)


def test_select_spaced_centers_meets_latitude_and_spacing_limits(patch_centers):
    positions = SkyCoord(*hp.vec2ang(patch_centers, lonlat=True), unit="deg", frame="galactic")
    assert len(positions) == 700
    assert np.abs(positions.b.deg).min() >= 20
    assert positions.match_to_catalog_sky(positions, nthneighbor=2)[1].deg.min() >= 5


def test_split_centers_by_position_gives_disjoint_splits(patch_centers):
    patch, sphere = Plane.build_square(64, 16), Sphere(64)
    splits = patches.split_centers_by_position(patch_centers, patch, 70)
    pixels_by_split = {
        name: {
            pixel
            for center in split_centers
            for pixel in hp.vec2pix(
                sphere.nside, *patches.center_patch_on(patch, center).compute_unit_vectors()
            )
        }
        for name, split_centers in splits.items()
    }
    assert len(splits["train"]) > 300
    assert sum(map(len, pixels_by_split.values())) == len(set.union(*pixels_by_split.values()))
    with pytest.raises(InputError, match="too small"):
        patches.split_centers_by_position(patch_centers, Plane.build_square(64, 100), 70)
