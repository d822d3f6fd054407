"""The inflation of sigma near image edges and invalid pixels."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.boundary_errors import simulate_pulls, split_by_ring
from deepsep.methods.boundaries import compute_mask_sigma_factor, inflate_edge_sigma
from deepsep.sky.beams import Beam
from deepsep.sky.image import WcsImage
from deepsep.sky.instrument import FlatGrid
from deepsep.sky.maps import Separation
from deepsep.sky.plane import Plane


def compute_edge_factor(image, input_fwhm, fwhm=10, **options):
    ones = np.ones(image.size)
    result = Separation(ones, FlatGrid(geometry=image, fwhm_arcmin=fwhm), "G", "test", ones)
    return inflate_edge_sigma(result, [Beam(fwhm_arcmin=input_fwhm)], **options).sigma


@pytest.mark.parametrize("step_arcmin", [1.5, 3.2])
def test_pulls_at_the_edge_have_the_interior_standard_deviation(step_arcmin):
    outermost, second, *_, interior = split_by_ring(simulate_pulls(6, 80, step_arcmin))
    assert outermost.std() == pytest.approx(interior.std(), rel=0.12)
    assert second.std() == pytest.approx(interior.std(), rel=0.12)


def test_edge_factor_follows_smoothed_white_noise_on_rectangular_pixels(rng):
    plane = Plane(shape=(40, 24), step_arcmin=(1, 2.5))
    modes = plane.analyze_maps(rng.normal(size=(3000, plane.size)), plane.lmax)
    noise = plane.synthesize_maps(
        plane.filter_modes(modes, Beam(fwhm_arcmin=10).compute_window(plane.lmax))
    )
    noise_std, factor = plane.to_image(noise.std(axis=0)), compute_edge_factor(plane, 0)
    # The calibrated excess variance is 1.65 times that of noise alone: 2.65 / 2 in a corner.
    ratio = factor / (noise_std / noise_std[20, 12])
    assert 0.95 < ratio.min() < ratio.max() < 1.4
    assert (factor[18:22, 8:16] == 1).all()


def test_bands_that_need_no_smoothing_keep_their_sigma():
    assert (compute_edge_factor(Plane.build_square(20, 2), 10) == 1).all()


def test_edge_factor_uses_the_local_pixel_size_and_ignores_a_seam(make_wcs):
    image = WcsImage.from_wcs(make_wcs((121, 360), 60, "CAR", (0, 0)), (121, 360))
    bounded, periodic = (
        compute_edge_factor(image, 0, 300, is_reprojected=r) for r in (False, True)
    )
    # Pixels at a latitude of 48 degrees are two thirds as wide as those on the equator.
    assert bounded[108, 1] == pytest.approx(np.sqrt(1 + 1.65 * np.exp(-(0.473**2))), rel=0.01)
    assert bounded[60, 1] == pytest.approx(np.sqrt(1 + 1.65 * np.exp(-(0.706**2))), rel=0.01)
    assert (periodic[12:-12] == 1).all()
    np.testing.assert_allclose(periodic[0], bounded[0, 180])


def test_mask_factor_grows_near_a_mask_and_is_one_beyond_three_beams(wmap_sky):
    latitude_deg = np.degrees(np.arcsin(wmap_sky.sky.geometry.compute_unit_vectors()[2]))
    factor = compute_mask_sigma_factor(replace(wmap_sky.sky, valid=latitude_deg > 0.1), "cmb")
    is_near_mask = (latitude_deg > 0.1) & (latitude_deg < 0.4)
    np.testing.assert_allclose(factor[is_near_mask], np.sqrt(1 + 0.9 * 0.44), rtol=0.01)
    assert (factor[latitude_deg > 3.2] == 1).all()
    assert compute_mask_sigma_factor(wmap_sky.sky, "cmb") == 1
