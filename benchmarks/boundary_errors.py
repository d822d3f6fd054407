"""The normalized residuals of `planck-hfi-y` by distance from an image's edge.

python -m benchmarks.boundary_errors [PATCH_COUNT] [coma]

Each simulated patch is cropped from a larger one. Coma has no true map, so its y is the residual.
"""

import sys

import numpy as np

import deepsep
from benchmarks.shared import COMA_FILES
from deepsep.datasets.skies import FIRST_SKY_INDEX, build_simulator
from deepsep.io.training_config import load_sz_config
from deepsep.sky.instrument import FlatGrid
from deepsep.sky.pixels import compute_robust_std
from deepsep.sky.plane import Plane

_RING_COUNT = 5


def split_by_ring(pulls: np.ndarray) -> list[np.ndarray]:
    """Split images `(..., row, column)` into their outer rings of pixels, then the interior."""
    rows, columns = (
        np.minimum(np.arange(size), np.arange(size)[::-1]) for size in pulls.shape[-2:]
    )
    rings = np.minimum.outer(rows, columns).clip(max=_RING_COUNT)
    return [pulls[..., rings == ring] for ring in range(_RING_COUNT + 1)]


def simulate_pulls(count: int, side: int, step_arcmin: float) -> np.ndarray:
    """Compute (y - truth) / sigma on test patches, of shape `(count, side, side)`."""
    model = deepsep.load("planck-hfi-y")
    simulator = build_simulator(load_sz_config(instrument="planck-hfi", cosmologies=1), 16)
    pulls = []
    for index in range(count):
        plane = Plane.build_square(side, step_arcmin).with_center(50 * index, 30 + 23 * index % 55)
        grid = FlatGrid(geometry=plane, fwhm_arcmin=10)
        labeled_sky = simulator.simulate_sky(FIRST_SKY_INDEX["test"] + index, grid, "y")
        result = model.predict(labeled_sky.sky)
        error = plane.to_image(result.values - labeled_sky.truth)
        pulls.append((error - error.mean()) / result.sigma)
    return np.array(pulls)


def _print_rings(title: str, pulls: np.ndarray) -> None:
    cells = (
        f"{compute_robust_std(ring_pulls):7.2f} ({np.mean(np.abs(ring_pulls) < 1):.0%})"
        for ring_pulls in split_by_ring(pulls)
    )
    print(f"{title:14}{''.join(cells)}", flush=True)


def main(patch_count: str = "12", *fields: str) -> None:
    print("Robust std of the pulls (and 1-sigma coverage), from the outermost ring to the interior")
    for step_arcmin in (1.0, 1.7, 3.2):
        _print_rings(f"{step_arcmin} arcmin", simulate_pulls(int(patch_count), 128, step_arcmin))
    if "coma" in fields:
        result = deepsep.separate_y(COMA_FILES, model="planck-hfi-y")
        _print_rings("Coma", (result.y - np.median(result.y)) / result.sigma)


if __name__ == "__main__":
    main(*sys.argv[1:])
