"""Time, memory and error of both separations on full-size mock Planck PR3 and PR4 archives.

python -m benchmarks.archives DIRECTORY

One sky is simulated at nside 2048 and written in the format of both releases, which takes 22 GB.
"""

import itertools
import sys
from pathlib import Path

import healpy as hp
import numpy as np

import deepsep
from benchmarks.mock_archives import write_archives
from benchmarks.processes import build_call_arguments, measure_python
from deepsep.datasets.skies import FIRST_SKY_INDEX, build_simulator
from deepsep.io.training_config import load_cmb_config
from deepsep.sky.beams import Beam
from deepsep.sky.default_grids import build_training_grid
from deepsep.sky.geometry import compute_abs_sin_latitude, compute_map_window, regrade_map
from deepsep.sky.sphere import Sphere

_LATITUDE_EDGES_DEG = (0, 10, 20, 30, 50, 90)
_NILC_FLAGS = ["--method", "nilc", "--instrument", "planck"]
_RUNS = {
    "planck-cmb": ["cmb", "--model", "planck-cmb"],
    "nilc-cmb": ["cmb", *_NILC_FLAGS, "--out-nside", "512", "--out-fwhm", "13.1"],
    "planck-y": ["y", "--model", "planck-y"],
    "nilc-y": ["y", *_NILC_FLAGS],
}


def write_mock_sky(path: str) -> None:
    """Simulate the sky, and write both archives and the true maps under `path`."""
    directory, config = Path(path), load_cmb_config(nside=2048, fwhm_arcmin=0, cosmologies=1)
    simulator, sky_index = build_simulator(config, config.nside), FIRST_SKY_INDEX["fresh"]
    labeled_sky = simulator.simulate_sky(
        sky_index, build_training_grid(config, simulator.instrument), "y"
    )
    write_archives({3: directory / "PR3", 4: directory / "PR4"}, labeled_sky.sky, 1024)
    input_geometry, grid = labeled_sky.sky.geometry, deepsep.load("planck-cmb").metadata.grid
    window = compute_map_window(grid.beam, grid.geometry, grid.geometry.lmax)
    cmb = grid.geometry.synthesize_maps(
        input_geometry.filter_modes(simulator.draw_cmb_modes(sky_index, input_geometry), window)
    )
    y = regrade_map(
        labeled_sky.truth,
        labeled_sky.sky.grid.beam,
        input_geometry,
        output_beam=Beam(fwhm_arcmin=10),
    )
    np.savez(directory / "truth.npz", cmb=cmb.astype("f"), y=y.astype("f"))


def _print_residuals(path: Path, truth: np.ndarray) -> None:
    """Print the rms residual and the 1-sigma coverage in each range of Galactic latitude."""
    values, *sigmas = np.atleast_2d(hp.read_map(path, None, dtype=np.float32))
    sin_latitude = compute_abs_sin_latitude(Sphere(hp.npix2nside(len(truth))), "G")
    error = values - truth
    error -= error[sin_latitude > 0.5].mean(dtype=float)
    for low, high in itertools.pairwise(_LATITUDE_EDGES_DEG):
        in_range = (sin_latitude >= np.sin(np.radians(low))) & (
            sin_latitude < np.sin(np.radians(high))
        )
        coverage = [
            f", {np.mean(np.abs(error[in_range]) < sigma[in_range]):.1%} within 1 sigma"
            for sigma in sigmas[:1]
        ]
        print(f"  |b| {low} to {high}: rms {np.sqrt(np.mean(error[in_range] ** 2)):.3g}", *coverage)


def main(directory: Path) -> None:
    if not (directory / "truth.npz").exists():
        print(
            "simulation:",
            measure_python(*build_call_arguments("archives", "write_mock_sky", str(directory))),
            flush=True,
        )
    results = []
    for release, (name, arguments) in itertools.product(("PR3", "PR4"), _RUNS.items()):
        if release == "PR3" or "nilc" not in arguments:
            results.append((output_path := directory / f"{release}-{name}.fits", arguments[0]))
            files = sorted(directory.glob(f"{release}/*.fits"))
            usage = measure_python(
                "-m", "deepsep", "separate", *arguments, *files, "--out", output_path
            )
            print(f"{release}, {name}: {usage}", flush=True)
    with np.load(directory / "truth.npz") as truths:
        for path, target in results:
            print(path.stem)
            _print_residuals(path, truths[target])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
