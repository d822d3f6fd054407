"""The fixed and the adapted ILC weights, on Gaussian skies whose optimal weights are known."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import deepsep
from deepsep.datasets.skies import build_simulator
from deepsep.ilc import cells, needlets
from deepsep.ilc.solver import compute_ilc_weights
from deepsep.io.training_config import load_sz_config
from deepsep.methods.residual.features import ResidualScaling
from deepsep.sky.instrument import FlatGrid
from deepsep.sky.maps import LabeledSky, SkyMaps
from deepsep.sky.plane import Plane
from deepsep.sky.responses import compute_band_response
from deepsep.sky.sphere import Sphere

GRID = FlatGrid(geometry=Plane.build_square(128, 3), fwhm_arcmin=10)
DUST_SED = np.array([1.0, 2, 6, 30, 200, 3000])
NOISE_RMS_UK = np.array([1.0, 1, 1.5, 5, 20, 300])


def draw_unit_fields(rng, count):
    plane = GRID.geometry
    cl = GRID.beam.compute_window(plane.lmax) ** 2
    maps = plane.synthesize_maps(
        np.array([plane.draw_gaussian_modes(cl, rng) for _ in range(count)])
    )
    return maps / maps.std(axis=1, keepdims=True)


def draw_sky(hfi, rng, dust_sed=DUST_SED):
    unit_y, dust, *noise = draw_unit_fields(rng, 8)
    maps = np.outer(compute_band_response("y", hfi), 1e-7 * unit_y) + 5 * np.outer(dust_sed, dust)
    maps += NOISE_RMS_UK[:, None] * noise
    valid = np.ones(len(unit_y), bool)
    return LabeledSky(SkyMaps(maps, hfi.band_names, (GRID.beam,) * 6, GRID, valid), 1e-7 * unit_y)


def inject_y(sky, hfi, injected_map):
    return replace(sky, uk_cmb=sky.uk_cmb + np.outer(compute_band_response("y", hfi), injected_map))


def compute_optimal_rms(hfi, dust_sed):
    covariance = np.diag(NOISE_RMS_UK**2) + 25 * np.outer(dust_sed, dust_sed)
    weights = compute_ilc_weights(covariance, compute_band_response("y", hfi))
    return np.sqrt(weights @ covariance @ weights)


def compute_estimates(scaling, sky):
    """Return the fixed and the adapted estimate."""
    features = scaling.encode_sky(sky)
    _, correction = features.gather_inputs(np.arange(len(sky.valid)))
    return features.fixed_estimate, features.fixed_estimate - correction


def measure_residual_rms(scaling, labeled):
    return [
        np.std(estimate - labeled.truth) for estimate in compute_estimates(scaling, labeled.sky)
    ]


@pytest.fixture(scope="module")
def scaling(hfi):
    rng = np.random.default_rng(0)
    skies = (draw_sky(hfi, rng) for _ in range(30))
    return ResidualScaling.from_skies(skies, hfi, "y", adaptive=True)


def test_both_estimates_are_optimal_on_the_training_distribution(scaling, hfi, rng):
    fixed_rms, adapted_rms = measure_residual_rms(scaling, draw_sky(hfi, rng))
    assert fixed_rms == pytest.approx(compute_optimal_rms(hfi, DUST_SED), rel=0.03)
    assert adapted_rms < 1.03 * fixed_rms


def test_adaptation_is_optimal_for_an_unseen_dust_sed(scaling, hfi, rng):
    dust_sed = DUST_SED * [1, 1, 1, 1.2, 1, 0.6]
    fixed_rms, adapted_rms = measure_residual_rms(scaling, draw_sky(hfi, rng, dust_sed))
    assert fixed_rms > 1.5 * compute_optimal_rms(hfi, dust_sed)
    assert adapted_rms < 1.05 * compute_optimal_rms(hfi, dust_sed)


def test_annular_windows_avoid_the_ilc_bias_of_a_filled_window(scaling, hfi, rng):
    sky, (injected_map,) = draw_sky(hfi, rng).sky, 2e-7 * draw_unit_fields(rng, 1)
    injected_sky = inject_y(sky, hfi, injected_map)

    def measure_response(candidate):
        before, after = (compute_estimates(candidate, maps)[1] for maps in (sky, injected_sky))
        return np.polyfit(injected_map, after - before, 1)[0]

    filled = scaling.windows[-1].model_copy(
        update={"mode_count": 200, "prior_std": 10.0, "finer_needlet_weight": 0}
    )
    assert measure_response(scaling) == pytest.approx(1, abs=0.003)
    assert measure_response(scaling.model_copy(update={"windows": (filled,)})) < 0.99


def test_adaptation_is_robust_to_one_bright_cluster(scaling, hfi, rng):
    labeled = draw_sky(hfi, rng)
    radius_pixels = np.hypot(*(np.indices((128, 128)).reshape(2, -1) - 40.0))
    cluster = 2e-4 * np.exp(-((radius_pixels / 4) ** 2))
    _, estimate = compute_estimates(scaling, inject_y(labeled.sky, hfi, cluster))
    assert np.std(estimate - cluster - labeled.truth) < 1.1 * compute_optimal_rms(hfi, DUST_SED)


def test_non_adaptive_inputs_are_independent_of_signal_and_monopoles(scaling, hfi, rng):
    fixed_scaling, sky = scaling.model_copy(update={"adaptive": False}), draw_sky(hfi, rng).sky
    injected_map = rng.normal(0, 1e-4, len(sky.valid))
    maps = inject_y(sky, hfi, injected_map).uk_cmb + rng.normal(0, 1e4, (6, 1))
    before, after = map(fixed_scaling.encode_sky, (sky, replace(sky, uk_cmb=maps)))
    pixel_indices = np.arange(len(injected_map))
    expected_inputs, _ = before.gather_inputs(pixel_indices)
    inputs, correction = after.gather_inputs(pixel_indices)
    assert expected_inputs.shape == (len(injected_map), fixed_scaling.channel_count)
    np.testing.assert_allclose(inputs, expected_inputs, atol=1e-4)
    assert np.ptp(after.fixed_estimate - before.fixed_estimate - injected_map) < 1e-10
    assert not correction.any()


@given(st.sets(st.integers(3, 500), max_size=6), st.integers(1, 600))
def test_compact_needlets_sum_to_one_for_any_lmax(edges, lmax):
    total = np.zeros(lmax + 1)
    for needlet in needlets.build_compact_needlets(sorted(edges), lmax):
        total[: needlet.lmax + 1] += needlet.analysis
    np.testing.assert_allclose(total, 1, atol=1e-6)


@given(st.integers(8, 40), st.integers(8, 40), st.floats(0.002, 0.02), st.booleans())
def test_cells_conserve_sums_and_interpolation_preserves_constants(
    row_count, column_count, cell_size_rad, is_flat
):
    geometry = Plane(shape=(row_count, column_count), step_arcmin=(3, 4)) if is_flat else Sphere(8)
    coarse = geometry.build_nested_cells(cell_size_rad * (1 if is_flat else 30))
    rng = np.random.default_rng(row_count)
    maps, valid = rng.normal(size=(3, geometry.size)), rng.uniform(size=geometry.size) < 0.8
    sums, counts, _ = cells.compute_cell_moments(maps, valid, geometry, coarse)
    cell_maps = maps[:, valid & (geometry.compute_parent_indices(coarse) == coarse.size // 2)]
    np.testing.assert_allclose(sums[coarse.size // 2], cell_maps @ cell_maps.T, atol=1e-12)
    assert counts.sum() == valid.sum()
    interpolation = cells.build_interpolation_matrix(coarse, geometry, np.arange(geometry.size))
    np.testing.assert_allclose(interpolation @ np.ones(coarse.size), 1)
    offsets = interpolation @ coarse.compute_positions() - geometry.compute_positions()
    assert np.median(np.linalg.norm(offsets, axis=1)) < 0.2 * coarse.pixel_sr**0.5


def test_needlet_resolved_by_one_band_uses_that_band():
    instrument = deepsep.load_instrument("planck").select_bands(("30", "143"))
    simulator = build_simulator(load_sz_config(cosmologies=1), 16, instrument)
    grid = FlatGrid(geometry=Plane.build_square(32, 3), fwhm_arcmin=10)
    labeled = simulator.simulate_sky(0, grid, "y")
    labeled = LabeledSky(labeled.sky.smooth_to_fwhm(10), labeled.truth)
    scaling = ResidualScaling.from_skies([labeled], instrument, "y", adaptive=True)
    assert scaling.prior.needlets[-1].bands == (1,)
    inputs, correction = scaling.encode_sky(labeled.sky).gather_inputs(np.arange(9))
    assert inputs.shape == (9, scaling.channel_count)
    assert np.isfinite([*inputs.T, correction]).all()


def test_cells_of_a_large_sphere_have_a_minimum_pixel_count():
    cell_nsides = [Sphere(nside).build_nested_cells(1e-5).nside for nside in (64, 1024, 4096)]
    assert cell_nsides == [64, 256, 1024]
