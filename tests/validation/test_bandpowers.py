"""Tests of fitting and checking the bandpower bias correction."""

from dataclasses import replace

import numpy as np
import pytest

from deepsep.datasets.skies import build_simulator
from deepsep.io.training_config import load_cmb_config
from deepsep.sky.default_grids import build_training_grid
from deepsep.sky.maps import LabeledSky, Separation
from deepsep.spectra.correction import BiasCorrection
from deepsep.validation.bandpowers import BandpowerCheck, fit_correction
from deepsep.validation.checks import list_checks
from deepsep.validation.task import MethodUnderTest, ValidationTask


def test_fit_correction_separates_the_transfer_function_from_the_noise_bias():
    config = load_cmb_config(instrument="wmap-1deg", nside=32, cosmologies=1)
    simulator = build_simulator(config, 32)
    grid = build_training_grid(config, simulator.instrument)
    task = ValidationTask("cmb", simulator.instrument, grid)
    template_sky, rng = simulator.simulate_sky(0, grid).sky, np.random.default_rng(0)
    sphere = template_sky.geometry
    sigma = 4 + 1e-3 * sphere.compute_unit_vectors()[2]
    window = grid.beam.compute_window(95) * sphere.compute_pixel_window(95)

    def simulate_skies(first_index, count):
        for sky_index in range(first_index, first_index + count):
            modes = sphere.filter_modes(simulator.draw_cmb_modes(sky_index, sphere), window)
            true_map = sphere.synthesize_maps(modes)
            bands = true_map + rng.normal(0, 4, (5, sphere.size))
            yield LabeledSky(replace(template_sky, uk_cmb=bands), true_map)

    def attenuate_band(sky):
        return Separation(0.97 * sky.uk_cmb[2], sky.grid, "G", "one band", sigma)

    def check_correction(correction, method):
        check = BandpowerCheck(task, method, correction)
        for labeled_sky in simulate_skies(100, 200):
            separation = attenuate_band(labeled_sky.sky)
            check.add_sky(labeled_sky, separation, simulator.compute_cmb_cl(0, 95))
        checks = {entry.key: entry for entry in list_checks("cmb", has_sigma=True)}
        statuses = {
            key: {checks[key].classify_estimate(estimate) for estimate in bins.values()}
            for key, bins in check.compute_estimates().items()
        }
        return check.summarize_bandpowers(), statuses

    method = MethodUnderTest("test", attenuate_band)
    correction = fit_correction(task, method, simulate_skies(0, 100), "default")
    np.testing.assert_allclose(correction.compute_factors(80), 0.97**-2, rtol=1e-3)
    white_noise = 0.97**2 * (2 * np.arange(96) + 1) * sphere.pixel_sr / (4 * np.pi)
    assert np.mean(np.divide(correction.noise, white_noise)[10:70]) == pytest.approx(1, abs=0.02)
    reloaded = BiasCorrection.model_validate_json(correction.model_dump_json())
    summary, statuses = check_correction(reloaded, method)
    assert summary["after_percent"] < 0.15 < 3 < summary["before_percent"]
    assert statuses == {"bandpower_bias": {"pass"}, "bandpower_errors": {"pass"}}
    _, statuses = check_correction(correction.model_copy(update={"factor": (1.3,)}), method)
    assert statuses == {"bandpower_bias": {"fail"}, "bandpower_errors": {"fail"}}

    def sample_maps(sky):
        return (attenuate_band(sky).values + rng.normal(0, 0.1, sphere.size) for _ in range(2))

    sigma[0] = 40  # makes the pixel weights of Petroff et al. nearly uniform
    method = MethodUnderTest("test", attenuate_band, sample_maps)
    petroff = fit_correction(task, method, simulate_skies(0, 20), "paper")
    assert (petroff.noise, petroff.lmax, petroff.estimator_config.estimator) == ((), 56, "polspice")
    summary, _ = check_correction(petroff, method)
    assert summary["after_percent"] < 0.5 < 3 < summary["before_percent"]
