"""The needlet ILC's loss of injected clusters, and its MSE, on validation patches and on Coma.

python -m benchmarks.nilc_response [PATCH_COUNT] [coma]

The constants of deepsep/ilc/annular.py were chosen on the simulated patches alone.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

import deepsep
from benchmarks.shared import COMA_FILES
from deepsep.datasets.skies import FIRST_SKY_INDEX, build_simulator
from deepsep.ilc.nilc import compute_needlet_ilc
from deepsep.ilc.output_grid import build_output_grid
from deepsep.io.bands import open_bands
from deepsep.io.maps import InputLayout
from deepsep.io.training_config import load_sz_config
from deepsep.preprocess.pipeline import read_sky
from deepsep.sky import pressure
from deepsep.sky.beams import ARCMIN
from deepsep.sky.geometry import Geometry
from deepsep.sky.instrument import FlatGrid
from deepsep.sky.maps import LabeledSky, SkyMaps
from deepsep.sky.plane import Plane
from deepsep.sky.responses import compute_band_response
from deepsep.sky.signal_free import apply_band_response
from deepsep.validation.injected_signals import render_sources

# Theta500 in arcmin and peak y. The last cluster resembles Coma.
CLUSTERS = ((2.0, 2e-6), (2.0, 6e-5), (12.0, 1e-5), (48.0, 2e-6), (48.0, 6e-5))


def simulate_patches(count: int, side: int = 176) -> list[LabeledSky]:
    """Simulate validation patches of Planck's HFI at Galactic latitudes above 20 degrees."""
    simulator = build_simulator(load_sz_config(instrument="planck-hfi", cosmologies=1), 16)
    rng, patches = np.random.default_rng(0), []
    for index in range(count):
        latitude = np.degrees(np.arcsin(rng.uniform(0.35, 1)))
        plane = Plane.build_square(side, 3.2).with_center(rng.uniform(0, 360), latitude)
        grid = FlatGrid(geometry=plane, fwhm_arcmin=10)
        labeled_sky = simulator.simulate_sky(FIRST_SKY_INDEX["validation"] + index, grid, "y")
        patches.append(LabeledSky(labeled_sky.sky.smooth_to_fwhm(10), labeled_sky.truth))
    return patches


def measure_losses(
    sky: SkyMaps,
    response: np.ndarray,
    pixels: Sequence[int],
    clusters: Sequence[tuple[float, float]] = CLUSTERS,
) -> np.ndarray:
    """Measure the mean fractional loss of the peak and of the aperture Y, of shape `(cluster, 2)`.

    Each kind of cluster is injected at all `pixels` at once, and is measured above the mean of an
    annulus of two to three aperture radii.
    """
    geometry, losses = sky.geometry, []
    positions = geometry.compute_positions()
    radii = (
        np.min([np.linalg.norm(positions - positions[pixel], axis=1) for pixel in pixels], 0)
        / ARCMIN
    )
    baseline_map = compute_needlet_ilc(sky, response, target="y").separation.values
    for theta500, peak in clusters:
        profile_transform = pressure.compute_profile_transform(
            np.arange(geometry.lmax + 1) * theta500 * ARCMIN
        )
        injected = render_sources(
            sky.grid, np.array(pixels), np.ones(len(pixels)), profile_transform
        )
        injected *= peak / injected.max()
        with_clusters = replace(
            sky, uk_cmb=sky.uk_cmb + apply_band_response(sky, injected, response)
        )
        recovered = (
            compute_needlet_ilc(with_clusters, response, target="y").separation.values
            - baseline_map
        )
        scaled_radii = radii / max(1.5 * sky.grid.fwhm_arcmin, 1.25 * theta500)
        annulus = (scaled_radii > 2) & (scaled_radii < 3)
        recovered, injected = (values - values[annulus].mean() for values in (recovered, injected))
        regions = (list(pixels), scaled_radii < 1)
        losses.append([1 - recovered[region].sum() / injected[region].sum() for region in regions])
    return np.array(losses)


def get_pixels(geometry: Geometry, fractions: Sequence[tuple[float, float]]) -> list[int]:
    """Return the indices of an image's pixels at these fractions of its height and width."""
    rows, columns = geometry.shape
    return [int(row * rows) * columns + int(column * columns) for row, column in fractions]


def _print_losses(title: str, losses: Sequence[np.ndarray]) -> None:
    print(f"{title}\n{'theta500':>9}{'peak y':>9}{'peak lost, %':>16}{'Y lost, %':>16}")
    means, errors = 100 * np.mean(losses, 0), 100 * np.std(losses, 0, ddof=1) / len(losses) ** 0.5
    for (theta500, peak), mean, error in zip(CLUSTERS, means, errors, strict=True):
        cells = (
            f"{value:.2f} +- {sigma:.2f}".rjust(16)
            for value, sigma in zip(mean, error, strict=True)
        )
        print(f"{theta500:9g}{peak:9g}{''.join(cells)}", flush=True)


def main(patch_count: str = "20", *fields: str) -> None:
    instrument = deepsep.load_instrument("planck-hfi")
    response = compute_band_response("y", instrument)
    diagonals = ([(0.25, 0.25), (0.75, 0.75)], [(0.25, 0.75), (0.75, 0.25)])
    if patches := simulate_patches(int(patch_count)):
        pixels = get_pixels(patches[0].sky.geometry, diagonals[0])
        _print_losses(
            "Simulated", [measure_losses(patch.sky, response, pixels) for patch in patches]
        )
        maps = [
            compute_needlet_ilc(patch.sky, response, target="y").separation.values
            for patch in patches
        ]
        errors = [np.var(y - patch.truth) for y, patch in zip(maps, patches, strict=True)]
        print(f"MSE: {np.mean(errors):.4g}")
    if "coma" in fields:
        raw_maps = open_bands(COMA_FILES, instrument, InputLayout())
        sky = read_sky(raw_maps, instrument, build_output_grid(raw_maps, None, 10), target="y")
        sides = ([(0.2, 0.5), (0.8, 0.5)], [(0.5, 0.2), (0.5, 0.8)])
        pairs = [get_pixels(sky.geometry, pair) for pair in diagonals + sides]
        _print_losses("Coma", [measure_losses(sky, response, pixels) for pixels in pairs])


if __name__ == "__main__":
    main(*sys.argv[1:])
