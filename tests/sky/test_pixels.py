"""Pixel-space operations on HEALPix maps."""

import healpy as hp
import numpy as np
from astropy.coordinates import SkyCoord
from hypothesis import given
from hypothesis import strategies as st

from deepsep.sky.geometry import compute_abs_sin_latitude
from deepsep.sky.pixels import (
    change_nside,
    inpaint_map,
    replace_invalid_with_nan,
    to_nested,
    to_ring,
)
from deepsep.sky.sphere import Sphere

nsides = st.sampled_from([1, 2, 8, 16])
generators = st.integers(0, 2**32).map(np.random.default_rng)


@given(nsides, generators)
def test_reordering_matches_healpy_and_round_trips(nside, rng):
    maps = rng.normal(size=(2, 12 * nside**2))
    np.testing.assert_array_equal(to_nested(maps), hp.reorder(maps, r2n=True))
    np.testing.assert_array_equal(to_ring(to_nested(maps)), maps)


@given(nsides, nsides, generators)
def test_change_nside_matches_ud_grade_for_uint8(input_nside, output_nside, rng):
    mask = rng.integers(0, 2, 12 * input_nside**2).astype(np.uint8)
    np.testing.assert_allclose(
        change_nside(mask, output_nside), hp.ud_grade(mask.astype(float), output_nside)
    )


@given(nsides, st.floats(0, 1), generators)
def test_inpaint_map_is_linear_bounded_and_ignores_invalid_values(nside, valid_fraction, rng):
    first_map, second_map = rng.normal(size=(2, 12 * nside**2))
    valid = rng.uniform(size=len(first_map)) < valid_fraction
    valid[0] = True
    filled = inpaint_map(np.where(valid, first_map, np.nan), valid)
    np.testing.assert_array_equal(filled[valid], first_map[valid])
    assert (
        first_map[valid].min() - 1e-9
        <= filled.min()
        <= filled.max()
        <= first_map[valid].max() + 1e-9
    )
    np.testing.assert_allclose(
        inpaint_map(first_map + 2 * second_map + 3, valid),
        filled + 2 * inpaint_map(second_map, valid) + 3,
        atol=1e-9,
    )


def test_replace_invalid_with_nan_covers_masked_infinite_and_unseen():
    values = np.array([1, np.nan, np.inf, hp.UNSEEN, np.float32(hp.UNSEEN), 5])
    actual = replace_invalid_with_nan(np.ma.array(values, mask=values == 5))
    np.testing.assert_array_equal(actual, [1, *[np.nan] * 5])


def test_galactic_latitude_of_equatorial_pixels_matches_astropy():
    positions = SkyCoord(*hp.pix2ang(4, np.arange(192), lonlat=True), unit="deg")
    np.testing.assert_allclose(
        compute_abs_sin_latitude(Sphere(4), "C"),
        np.abs(np.sin(positions.galactic.b.rad)),
        atol=1e-4,
    )
