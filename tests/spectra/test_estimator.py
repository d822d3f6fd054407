"""The bandpower estimators and the pixel weights against simulations and exact results."""

import healpy as hp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepsep.sky.beams import ARCMIN, Beam
from deepsep.sky.fiducial import load_fiducial_d_ell
from deepsep.sky.geometry import compute_map_window
from deepsep.sky.plane import Plane
from deepsep.sky.sphere import Sphere
from deepsep.spectra.config import EstimatorConfig
from deepsep.spectra.estimator import compute_d_ell_factor
from deepsep.spectra.weights import apodize_mask, compute_sigma_weights

SPHERE, PLANE = Sphere(64), Plane(shape=(96, 128), step_arcmin=(4, 3))
SKY_COUNT = 100


def mask_discs(geometry, mask, disc_count, radius_arcmin):
    pixels = np.random.default_rng(1).integers(geometry.size, size=disc_count)
    for center in geometry.compute_unit_vectors(pixels).T:
        mask[geometry.query_disc(center, radius_arcmin * ARCMIN)] = False
    return mask


MASKS = {
    "galaxy": lambda: mask_discs(SPHERE, np.abs(SPHERE.compute_unit_vectors()[2]) > 0.25, 60, 120),
    "cap": lambda: SPHERE.compute_unit_vectors()[0] > 0.7,
    "patch": lambda: mask_discs(PLANE, np.ones(PLANE.size, bool), 5, 12),
}


@pytest.mark.parametrize(
    ("mask_name", "settings", "is_cross"),
    [
        ("galaxy", {}, False),
        ("galaxy", {}, True),
        ("galaxy", {"weights": "inverse-variance"}, False),
        ("galaxy", {"estimator": "polspice"}, False),
        ("galaxy", {"estimator": "polspice", "theta_max_deg": 60}, False),
        ("cap", {}, False),
        ("cap", {"estimator": "polspice"}, False),
        ("patch", {}, False),
        ("patch", {}, True),
    ],
)
def test_bandpowers_are_unbiased_and_covariance_matches_scatter(mask_name, settings, is_cross, rng):
    """Each map of a cross-spectrum has independent noise with the spectrum of the signal."""
    geometry, fwhm_arcmin = (PLANE, 10) if mask_name == "patch" else (SPHERE, 105)
    canvas = PLANE.resize_canvas(288, 288) if mask_name == "patch" else SPHERE
    window = compute_map_window(Beam(fwhm_arcmin=fwhm_arcmin), geometry, geometry.lmax) ** 2
    theory = load_fiducial_d_ell()[: geometry.lmax + 1] + 100
    spectrum = theory / compute_d_ell_factor(geometry.lmax).clip(0.1) * window
    config = EstimatorConfig(**settings)
    weights = config.compute_pixel_weights(
        MASKS[mask_name](), 2 + geometry.compute_unit_vectors()[1], geometry, fwhm_arcmin
    )
    estimator = config.build_estimator(weights, geometry, window)

    def draw_map():
        values = canvas.synthesize_maps(canvas.draw_gaussian_modes(spectrum, rng))
        return values if canvas is SPHERE else canvas.to_image(values)[90:186, 80:208].ravel()

    bandpowers, predicted_variances = [], []
    for _ in range(SKY_COUNT):
        true_map = draw_map()
        modes = (
            [estimator.analyze_map(true_map + draw_map()) for _ in "ab"]
            if is_cross
            else [estimator.analyze_map(true_map)]
        )
        auto_powers = [estimator.basis.compute_cross_power(alm, alm) for alm in modes]
        power = estimator.basis.compute_cross_power(*modes) if is_cross else auto_powers[0]
        bandpowers.append(estimator.compute_bandpowers(power))
        if len(predicted_variances) < 20:
            predicted_variances.append(
                np.diag(
                    estimator.compute_gaussian_covariance(auto_powers[0], auto_powers[-1], power)
                )
            )
    scatter = np.std(bandpowers, axis=0, ddof=1)
    pulls = (
        np.mean(bandpowers, axis=0) - estimator.windows @ theory[: estimator.lmax + 1]
    ) / scatter
    assert np.abs(pulls).max() * SKY_COUNT**0.5 < 3.5
    ratios = np.sqrt(np.mean(predicted_variances, axis=0)) / scatter
    # With 100 skies, the scatter of one bin has a sampling error of 7 %.
    assert ratios.mean() == pytest.approx(1, abs=0.08)
    assert np.sqrt(np.mean((ratios - 1) ** 2)) < 0.15


@pytest.mark.parametrize("estimator_name", ["master", "polspice"])
@pytest.mark.parametrize("ell", [2, 3, 25])
def test_windows_equal_expected_response_to_one_multipole(estimator_name, ell):
    sphere, config = (
        Sphere(16),
        EstimatorConfig(estimator=estimator_name, bin_width=8, apodize_arcmin=0),
    )
    weights = 1.0 * (sphere.compute_unit_vectors()[0] + sphere.compute_unit_vectors()[2] ** 2 > 0.2)
    estimator, power = config.build_estimator(weights, sphere, np.ones(48)), 0
    for m in range(ell + 1):
        for value in [1] if m == 0 else [0.5**0.5, 0.5**0.5 * 1j]:
            alm = np.zeros(hp.Alm.getsize(47), complex)
            alm[hp.Alm.getidx(47, ell, m)] = value
            power += estimator.compute_auto_power(hp.alm2map(alm, 16))
    response = estimator.compute_bandpowers(power) / compute_d_ell_factor(ell)[-1]
    np.testing.assert_allclose(response, estimator.windows[:, ell], atol=2e-4)


@pytest.mark.parametrize("estimator_name", ["master", "polspice"])
def test_full_sky_bandpowers_equal_binned_anafast(estimator_name, rng):
    values = hp.alm2map(SPHERE.draw_gaussian_modes(np.r_[0, 0, np.ones(100)], rng), 64)
    config = EstimatorConfig(estimator=estimator_name, bin_width=10, lmax=101)
    estimator = config.build_estimator(np.ones(SPHERE.size), SPHERE, np.ones(192))
    expected = (
        (hp.anafast(values, lmax=101) * compute_d_ell_factor(101))[2:].reshape(-1, 10).mean(axis=1)
    )
    np.testing.assert_allclose(
        estimator.compute_bandpowers(estimator.compute_auto_power(values)), expected, rtol=2e-3
    )


@given(st.floats(-1e6, 1e6), st.floats(-4000, 4000), st.floats(0.1, 10))
def test_bandpowers_are_invariant_to_monopole_dipole_and_weight_scale(monopole, dipole, scale):
    sphere = Sphere(16)
    values = np.random.default_rng(0).normal(0, 50, sphere.size)
    weights = apodize_mask(sphere.compute_unit_vectors()[1] > -0.3, sphere, 600)
    estimator, scaled_estimator = (
        EstimatorConfig().build_estimator(pixel_weights, sphere, np.ones(48))
        for pixel_weights in (weights, scale * weights)
    )
    offset_values = values + monopole + dipole * sphere.compute_unit_vectors()[0]
    np.testing.assert_allclose(
        scaled_estimator.compute_bandpowers(scaled_estimator.compute_auto_power(offset_values)),
        estimator.compute_bandpowers(estimator.compute_auto_power(values)),
        rtol=1e-6,
    )


@given(st.integers(0, 1000), st.floats(100, 3000))
def test_apodize_mask_is_raised_cosine_of_distance_to_nearest_masked_pixel(seed, width_arcmin):
    sphere = Sphere(16)
    mask = np.random.default_rng(seed).uniform(size=sphere.size) > 0.003
    mask[sphere.query_disc(np.array([0.6, 0, 0.8]), 0.3)] = False
    vectors = sphere.compute_unit_vectors()
    angles = np.arccos((vectors.T @ vectors[:, ~mask]).max(axis=1).clip(max=1)) / ARCMIN
    expected = (1 - np.cos(np.pi * (angles / width_arcmin).clip(max=1))) / 2
    np.testing.assert_allclose(apodize_mask(mask, sphere, width_arcmin), expected, atol=1e-6)


def test_compute_sigma_weights_gives_normalized_inverse_variance_or_its_log():
    sigma, mask = np.array([1.0, 2, 4, 64]), np.array([True, True, True, False])
    np.testing.assert_allclose(
        compute_sigma_weights("inverse-variance", sigma, mask), [1, 1 / 4, 1 / 16, 0]
    )
    np.testing.assert_allclose(compute_sigma_weights("log", sigma, mask), [1, 5 / 6, 4 / 6, 0])
