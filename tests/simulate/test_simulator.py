"""The simulator's random streams, CMB, foregrounds and noise."""

from dataclasses import replace
from functools import partial

import healpy as hp
import numpy as np
import pytest

import deepsep
from benchmarks import simulator_realism as realism
from deepsep.datasets.skies import build_simulator
from deepsep.io.training_config import load_cmb_config
from deepsep.simulate.cmb import WMAP9_PARAMETERS, compute_lensed_cl, draw_cosmology
from deepsep.simulate.components import EXTRAGALACTIC_COMPONENTS, GALACTIC_COMPONENTS
from deepsep.simulate.foreground import Foreground, combine_foregrounds
from deepsep.simulate.observe import (
    draw_scan_pattern,
    draw_white_noise,
    observe_band,
    smooth_noise_to_grid,
)
from deepsep.simulate.thermal_dust import TWO_COMPONENT_MODELS
from deepsep.sky.default_grids import build_training_grid
from deepsep.sky.geometry import compute_abs_sin_latitude
from deepsep.sky.harmonics import compute_pixel_window
from deepsep.sky.instrument import Grid
from deepsep.sky.sed import compute_cmb_sed
from deepsep.sky.sphere import Sphere


def simulate_bands(sky_index=0, **keywords):
    return deepsep.simulate_sky(sky_index, nside=8, cosmologies=1, **keywords).sky.uk_cmb


def test_sky_depends_only_on_seed_and_index():
    first = simulate_bands()
    for other in (simulate_bands(1), simulate_bands(seed=1)):
        assert np.abs(other[-1] / first[-1] - 1).mean() > 0.05
    np.testing.assert_array_equal(simulate_bands(), first)
    np.testing.assert_array_equal(simulate_bands(bands=["44", "857"]), first[[1, 8]])


@pytest.mark.parametrize("registry", [GALACTIC_COMPONENTS, EXTRAGALACTIC_COMPONENTS])
def test_registered_component_is_added_without_changing_other_draws(registry, monkeypatch):
    def draw_monopole(galaxy_or_geometry, config, rng, *, uk_cmb):
        rng.standard_normal(100)
        return Foreground(continua=[lambda ghz: np.full(768, uk_cmb * compute_cmb_sed(ghz))])

    keywords = {"instrument": "wmap-1deg", "systematics": False}
    nominal = simulate_bands(**keywords)
    monkeypatch.setitem(registry, "monopole", partial(draw_monopole, uk_cmb=0))
    np.testing.assert_array_equal(simulate_bands(**keywords), nominal)
    monkeypatch.setitem(registry, "monopole", partial(draw_monopole, uk_cmb=100))
    np.testing.assert_allclose((simulate_bands(**keywords) - nominal).mean(axis=1), 100, rtol=0.01)


def test_combine_foregrounds_sums_lines_of_equal_frequency():
    first, second = Foreground(lines={1: np.ones(2)}), Foreground(lines={1: np.ones(2), 2: [3, 3]})
    lines = combine_foregrounds([first, second]).lines
    assert {ghz: list(values) for ghz, values in lines.items()} == {1: [2, 2], 2: [3, 3]}


def test_mean_cosmology_has_measured_first_peak_and_draws_differ(rng):
    ell = np.arange(384)
    mean_cosmology = {name: mean for name, (mean, _) in WMAP9_PARAMETERS.items()}
    d_ell = ell * (ell + 1) * compute_lensed_cl(383, **mean_cosmology) / (2 * np.pi)
    assert np.argmax(d_ell) == pytest.approx(220, abs=2)
    assert d_ell.max() == pytest.approx(5750, rel=0.03)
    assert draw_cosmology(rng) != draw_cosmology(rng)


def test_true_cmb_has_input_spectrum_times_beam_and_pixel_window(wmap_sky):
    simulator = build_simulator(load_cmb_config(instrument="wmap-1deg", nside=128), 128)
    window = hp.gauss_beam(np.radians(1), 383) * compute_pixel_window(128, 383)
    expected_cl = simulator.compute_cmb_cl(0, 383) * window**2
    ratio = hp.anafast(wmap_sky.truth)[50:290] / expected_cl[50:290]
    np.testing.assert_allclose(ratio.reshape(3, -1).mean(axis=1), 1, atol=0.04)


def test_observe_band_changes_cmb_only_by_gain_and_zero_level(wmap):
    config = load_cmb_config(instrument="wmap-1deg", nside=8, cosmologies=1)
    simulator = build_simulator(config, 8)
    grid = build_training_grid(config, simulator.instrument)
    components = simulator.draw_background_components(0, grid.geometry)
    cmb_only = replace(components, continua=[], lines={}, templates=[])
    true_map = simulator.simulate_sky(0, grid).truth
    for band in wmap.bands:
        band_map = observe_band(cmb_only, band, grid, np.array([10, 0, 3, 2]))
        np.testing.assert_allclose(band_map, 1.01 * true_map + 8, atol=1e-3)


def test_noise_has_nominal_depth_and_is_lowest_at_ecliptic_poles(rng):
    band, grid = deepsep.load_instrument("planck").get_band("143"), Grid(nside=32, fwhm_arcmin=300)
    sphere = Sphere(32)
    noise_maps = np.array(
        [draw_white_noise(33 * draw_scan_pattern(sphere, rng), sphere, rng) for _ in range(30)]
    )
    sin_latitude = compute_abs_sin_latitude(sphere, "G", latitude_frame="E")
    polar_rms = np.std(noise_maps[:, sin_latitude > 0.95])
    assert polar_rms < 0.65 * np.std(noise_maps[:, sin_latitude < 0.3])
    smoothed_maps = [smooth_noise_to_grid(noise, band, grid, Sphere(2048)) for noise in noise_maps]
    window = hp.gauss_beam(np.radians(5), 95) * compute_pixel_window(32, 95)
    mean_cl = np.mean([hp.anafast(noise)[10:60] / window[10:60] ** 2 for noise in smoothed_maps])
    assert np.degrees(np.sqrt(mean_cl)) * 60 == pytest.approx(33, rel=0.04)


@pytest.mark.parametrize(
    ("model_name", "cold_index", "warm_index"), [("fds7", 1.5, 2.6), ("fds8", 1.67, 2.7)]
)
def test_two_component_dust_has_cold_index_at_low_frequency(model_name, cold_index, warm_index):
    def compute_spectral_index(ghz):
        compute_sed = TWO_COMPONENT_MODELS[model_name].compute_sed
        return np.log(compute_sed(1.01 * ghz, 1e4) / compute_sed(ghz, 1e4)) / np.log(1.01)

    assert compute_spectral_index(0.1) == pytest.approx(cold_index, abs=0.01)
    assert cold_index + 0.5 < compute_spectral_index(3000) < warm_index


def test_point_sources_are_optional_and_add_positive_flux():
    keywords = {"instrument": "wmap-1deg", "nside": 32, "cosmologies": 1}
    with_sources, without_sources = (
        deepsep.simulate_sky(point_sources=is_enabled, **keywords).sky.uk_cmb[0]
        for is_enabled in (True, False)
    )
    source_map = with_sources - without_sources
    assert source_map.max() > 30 > -source_map.min()


def test_foreground_levels_and_spectra_are_within_factor_two_of_real_sky(shared):
    real_maps = realism.compute_diagnostic_maps(realism.read_real_maps())
    simulated_skies = [
        realism.compute_diagnostic_maps(realism.simulate_maps(index)) for index in range(8)
    ]
    for name, real_map in real_maps.items():
        for statistic in (realism.compute_latitude_profile, realism.compute_amplitude_spectrum):
            simulated_median = np.median([statistic(sky[name]) for sky in simulated_skies], axis=0)
            ratio = statistic(real_map) / simulated_median
            assert np.abs(np.log2(ratio)).max() < 1, (name, ratio)
