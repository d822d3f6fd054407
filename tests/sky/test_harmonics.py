"""Spherical harmonic transforms, pixel windows and beams, compared with healpy."""

import healpy as hp
import numpy as np
import pytest
from astropy.io import fits

from deepsep.sky.beams import Beam
from deepsep.sky.geometry import regrade_map
from deepsep.sky.harmonics import (
    analyze_map,
    compute_pixel_window,
    draw_gaussian_alm,
    synthesize_map,
)
from deepsep.sky.sphere import Sphere


@pytest.mark.parametrize("nside", [16, 64, 128, 512, 2048])
def test_pixel_window_matches_healpix_table(shared, nside):
    table = fits.getdata(shared / f"data/pixel-windows/pixel_window_n{nside:04d}.fits").field(0)
    np.testing.assert_allclose(
        compute_pixel_window(nside, 3 * nside - 1), table[: 3 * nside], atol=2e-3
    )


def test_pixel_window_matches_variance_of_pixel_averages(rng):
    alm = draw_gaussian_alm((np.arange(33) >= 24) * 1.0, rng)
    variance_ratio = (
        hp.ud_grade(synthesize_map(alm, 256), 16).var() / synthesize_map(alm, 256).var()
    )
    assert variance_ratio == pytest.approx(
        np.mean(compute_pixel_window(16, 32)[24:] ** 2), rel=0.03
    )


def test_transforms_match_healpy(rng):
    alm = draw_gaussian_alm(np.ones(48), rng)
    values = hp.alm2map(alm, 16)
    np.testing.assert_allclose(synthesize_map(alm, 16), values, atol=1e-9)
    np.testing.assert_allclose(
        analyze_map(values, 47, iteration_count=3), hp.map2alm(values), atol=1e-9
    )


def test_gaussian_alm_have_requested_spectrum(rng):
    spectrum = 1 / np.arange(1.0, 9)
    mean_cl = np.mean([hp.alm2cl(draw_gaussian_alm(spectrum, rng)) for _ in range(4000)], axis=0)
    np.testing.assert_allclose(mean_cl, spectrum, rtol=0.07)


@pytest.mark.parametrize("input_nside", [32, 64, 128])
def test_regrade_map_matches_direct_synthesis(input_nside, rng):
    alm = draw_gaussian_alm(np.ones(96), rng)

    def synthesize_observed_map(nside, fwhm_arcmin):
        window = hp.gauss_beam(np.radians(fwhm_arcmin / 60), 95) * compute_pixel_window(nside, 95)
        return hp.alm2map(hp.almxfl(alm, window), nside) + 1e6

    actual = regrade_map(
        synthesize_observed_map(input_nside, 240),
        Beam(fwhm_arcmin=240),
        Sphere(input_nside),
        output_geometry=Sphere(32),
        output_beam=Beam(fwhm_arcmin=400),
    )
    expected = synthesize_observed_map(32, 400)
    # At nside 32 the input has power up to its band limit, where the quadrature error is largest.
    assert np.abs(actual - expected).max() < (1e-2 if input_nside == 32 else 1e-3) * expected.std()


def test_tabulated_gaussian_beam_extrapolates_as_gaussian():
    beam = Beam.from_window(hp.gauss_beam(np.radians(1), 200))
    assert beam.fwhm_arcmin == pytest.approx(60)
    np.testing.assert_allclose(beam.compute_window(500), hp.gauss_beam(np.radians(1), 500))
