"""The predicted covariance against the scatter over simulations, and the white-noise response."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.spectrum_errors import draw_cmb, make_estimator, measure_skies
from deepsep.io.reference_spectra import get_template_spectrum
from deepsep.sky.plane import Plane
from deepsep.sky.sphere import Sphere
from deepsep.spectra.config import EstimatorConfig
from deepsep.spectra.covariance import compute_covariance
from deepsep.spectra.estimator import compute_d_ell_factor
from deepsep.spectra.leakage import compute_leakage_covariance
from deepsep.spectra.smoothing import smooth_amplitudes

ELL = np.arange(2.0, 40)
TEMPLATE = get_template_spectrum("cmb")[2:40]


def compute_error_ratios(errors, bandpowers):
    return np.sqrt(np.mean(np.square(errors), axis=0)) / np.std(bandpowers, axis=0, ddof=1)


def test_covariance_gives_under_3_percent_of_3_sigma_outliers_at_low_ell():
    estimator = make_estimator(Sphere(16), 300, EstimatorConfig(bin_width=1))
    bandpowers, predicted_errors, unsmoothed_errors = measure_skies(
        estimator, lambda rng: draw_cmb(estimator, rng), 150, 150, "cmb"
    )
    residuals = np.abs(bandpowers - estimator.windows @ get_template_spectrum("cmb")[:48])
    assert np.mean((residuals > 3 * predicted_errors)[:, :4]) < 0.03
    assert np.mean((residuals > 3 * unsmoothed_errors)[:, :4]) > 0.05
    assert compute_error_ratios(predicted_errors, bandpowers)[:4].mean() == pytest.approx(
        1, abs=0.12
    )


@given(st.sampled_from([-3.0, -1.0, 0.0, 1.0, 2.0]), st.floats(1e-20, 1e6))
def test_smooth_amplitudes_preserves_power_law(slope, scale):
    amplitudes = scale * ELL**slope
    np.testing.assert_allclose(
        smooth_amplitudes(ELL, amplitudes, 2 * ELL + 1, TEMPLATE), amplitudes, rtol=0.1
    )


def test_smooth_amplitudes_raises_low_quadrupole_and_preserves_significant_excess():
    low, high = (np.append(quadrupole, np.ones(len(ELL) - 1)) for quadrupole in (0.1, 1000))
    assert smooth_amplitudes(ELL, low, 2 * ELL + 1, TEMPLATE)[0] == pytest.approx(
        (5 * 0.1 + 30) / 35, abs=0.03
    )
    assert smooth_amplitudes(ELL, high, 2 * ELL + 1, TEMPLATE)[0] > 500


@pytest.mark.parametrize(
    ("geometry", "fwhm_arcmin", "bin_width"),
    [(Sphere(32), 300, 16), (Plane.build_square(64, 4), 10, None)],
)
def test_covariance_matches_scatter_without_apodization(geometry, fwhm_arcmin, bin_width):
    estimator = make_estimator(
        geometry, fwhm_arcmin, EstimatorConfig(apodize_arcmin=0, bin_width=bin_width)
    )
    bandpowers, predicted_errors, narrow_kernel_errors = measure_skies(
        estimator, lambda rng: draw_cmb(estimator, rng), 300, 8, "cmb"
    )
    assert compute_error_ratios(predicted_errors, bandpowers)[-2:].mean() == pytest.approx(
        1, abs=0.2
    )
    assert compute_error_ratios(narrow_kernel_errors, bandpowers)[-2:].mean() < 0.8


def test_leakage_covariance_is_negligible_for_white_spectrum(rng):
    estimator = make_estimator(
        Sphere(32), 300, EstimatorConfig(apodize_arcmin=0, lmax=30, bin_width=14)
    )
    power = estimator.compute_auto_power(rng.standard_normal(estimator.geometry.size))
    assert compute_leakage_covariance(estimator, power, power, power).max() < 0.1 * (
        np.diag(estimator.compute_gaussian_covariance(power, power, power)).min()
    )


@pytest.mark.parametrize("geometry", [Sphere(16), Plane.build_square(64, 4)])
@pytest.mark.parametrize("kind", ["sources", "gaussian", "cross"])
def test_covariance_with_trispectrum_matches_scatter(geometry, kind, rng):
    """The sources are a Poisson sample with a mean count of 30."""
    fwhm_arcmin = 600 if isinstance(geometry, Sphere) else 12
    config = EstimatorConfig() if isinstance(geometry, Sphere) else EstimatorConfig(bin_width=500)
    estimator = make_estimator(geometry, fwhm_arcmin, config)
    window = np.sqrt(estimator.definition.instrument_window)

    def draw_modes(sources, noise_rms):
        values = sources + rng.normal(0, noise_rms, geometry.size)
        filtered = geometry.filter_modes(
            geometry.analyze_maps(values, geometry.lmax, exact=False), window
        )
        return estimator.analyze_map(geometry.synthesize_maps(filtered))

    bandpowers, errors = [], []
    for index in range(200):
        sources = rng.poisson(30 / geometry.size, geometry.size) * (kind != "gaussian")
        modes = [draw_modes(sources, 0.04) for _ in range(1 + (kind == "cross"))]
        bandpowers.append(
            estimator.compute_bandpowers(estimator.basis.compute_cross_power(modes[0], modes[-1]))
        )
        if index < 20:
            covariance = compute_covariance(
                estimator, modes, get_template_spectrum("y"), non_gaussian=True
            )
            assert np.linalg.eigvalsh(covariance / covariance.max()).min() > 0
            errors.append(np.sqrt(np.diag(covariance)))
    assert compute_error_ratios(errors, bandpowers)[1:].mean() == pytest.approx(1, abs=0.17)


@pytest.mark.parametrize("estimator_name", ["master", "polspice"])
def test_bandpowers_are_unbiased_up_to_3_nside_for_pixel_noise_and_band_limited_sky(
    estimator_name, rng
):
    sphere = Sphere(32)
    estimator = make_estimator(
        sphere, 120, EstimatorConfig(lmax=95, bin_width=15, estimator=estimator_name)
    )
    expected = estimator.windows @ (
        sphere.pixel_sr * compute_d_ell_factor(95) / estimator.definition.instrument_window
    )
    for draw_map in (
        lambda: rng.standard_normal(sphere.size),
        lambda: estimator.basis.draw_map(np.full(96, sphere.pixel_sr), rng),
    ):
        bandpowers = estimator.compute_bandpowers(
            estimator.average_auto_power(draw_map() for _ in range(120))
        )
        np.testing.assert_allclose(bandpowers[-2:], expected[-2:], rtol=0.01)
