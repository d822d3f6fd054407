"""Tests of the simulated variants and of the Gaussian noise floor."""

import numpy as np
import pytest

from deepsep.datasets.skies import build_simulator
from deepsep.io.training_config import load_cmb_config, load_sz_config
from deepsep.simulate.variants import build_variant_simulator
from deepsep.sky.default_grids import build_training_grid
from deepsep.validation.sky_factory import SkyFactory
from deepsep.validation.task import ValidationTask


def test_noise_floor_of_white_noise_is_the_inverse_variance_mean(tmp_path):
    bands = [
        f'[[bands]]\nname = "{ghz}"\nghz = {ghz}\nfwhm_arcmin = 1\nnoise_uk_arcmin = {depth}\n'
        for ghz, depth in ((30, 3e3), (40, 4e3))
    ]
    (path := tmp_path / "two.toml").write_text("".join(bands))
    config = load_cmb_config(
        instrument=path, nside=32, point_sources=False, smooth_noise=False, cosmologies=1
    )
    simulator = build_simulator(config, 32)
    grid = build_training_grid(config, simulator.instrument)
    factory = SkyFactory(ValidationTask("cmb", simulator.instrument, grid), simulator)
    sphere, noise_maps = grid.geometry, factory.simulate_sky(0, "floor").sky.uk_cmb
    band_limited = sphere.synthesize_maps(sphere.analyze_maps(noise_maps.astype(float), 95))
    expected = np.sum(band_limited.var(axis=1) ** -1) ** -0.5
    assert factory.compute_noise_floor(0, sphere).std() == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("variant", ["unseen", "gain", "beam", "band-pass", "cosmology", "empty"])
def test_variant_changes_the_bands_and_only_cosmology_and_empty_change_the_truth(variant):
    config = load_cmb_config(instrument="planck", nside=8, cosmologies=1)
    simulator = build_simulator(config, 8)
    grid = build_training_grid(config, simulator.instrument)
    nominal = simulator.simulate_sky(3, grid)
    varied = build_variant_simulator(simulator, variant).simulate_sky(3, grid)
    assert not np.array_equal(varied.sky.uk_cmb, nominal.sky.uk_cmb)
    assert np.array_equal(varied.truth, nominal.truth) == (variant not in ("cosmology", "empty"))
    assert varied.truth.any() == (variant != "empty")
    assert np.corrcoef(varied.sky.uk_cmb[-1], nominal.sky.uk_cmb[-1])[0, 1] > 0.99


def test_flat_sky_is_the_sum_of_its_background_and_y():
    config = load_sz_config(instrument="planck-hfi", patch=32, cosmologies=1)
    simulator = build_simulator(config, 8)
    grid = build_training_grid(config, simulator.instrument)
    null_sky = build_variant_simulator(simulator, "empty").simulate_sky(5, grid, "y").sky
    background = simulator.simulate_background(5, grid.geometry)
    np.testing.assert_array_equal(null_sky.uk_cmb, background.uk_cmb)
    labeled_sky = simulator.simulate_sky(5, grid, "y")
    difference = labeled_sky.sky.uk_cmb - null_sky.uk_cmb
    assert np.corrcoef(difference[0], labeled_sky.truth)[0, 1] < -0.9
