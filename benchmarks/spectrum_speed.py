"""Time of one spectrum at nside 512: the command, the Python function and NaMaster's pipeline.

python -m benchmarks.spectrum_speed
"""

import importlib.util
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import healpy as hp
import numpy as np

from benchmarks.processes import measure_seconds
from benchmarks.shared import SHARED
from deepsep.sky.fiducial import load_fiducial_d_ell
from deepsep.sky.sphere import Sphere
from deepsep.spectra.estimator import compute_d_ell_factor
from deepsep.workflows.spectrum import power_spectrum


def _print_time(label: str, function: Callable[[], object]) -> None:
    print(f"{label:60}{measure_seconds(function):6.2f} s")


def _run_namaster(values: np.ndarray, mask: np.ndarray) -> None:
    """Compute the same products with NaMaster: apodization, bandpowers, windows, covariance."""
    import pymaster

    field = pymaster.NmtField(pymaster.mask_apodization(mask, 0.44, "C2"), [values], n_iter=0)
    bins = pymaster.NmtBin.from_nside_linear(512, 33, is_Dell=True)
    workspace = pymaster.NmtWorkspace.from_fields(field, field, bins)
    coupled = pymaster.compute_coupled_cell(field, field)
    workspace.decouple_cell(coupled)
    workspace.get_bandpower_windows()
    kernel = pymaster.NmtCovarianceWorkspace.from_fields(field, field)
    kernel.gaussian_covariance(*[coupled / mask.mean()] * 4, workspace)


def main() -> None:
    sphere, rng = Sphere(512), np.random.default_rng(0)
    spectrum = load_fiducial_d_ell()[:1536] / compute_d_ell_factor(1535).clip(1)
    first, second = (
        sphere.synthesize_maps(sphere.draw_gaussian_modes(spectrum, rng)) for _ in range(2)
    )
    fine_mask = hp.read_map(SHARED / "data/planck/lensing_mask_2048.fits.gz", dtype=np.float32)
    mask = (hp.ud_grade(fine_mask, 512) > 0.5).astype(float)
    engines = ["ducc0", *["namaster"] * bool(importlib.util.find_spec("pymaster"))]
    with tempfile.TemporaryDirectory() as directory:
        for name, values in (("map", first), ("mask", mask)):
            hp.write_map(Path(directory, f"{name}.fits"), values, dtype=np.float32)
        for engine in engines:
            flags = f"map.fits --mask mask.fits --fwhm 13.1 --unit uK --out out --engine {engine}"
            command = [sys.executable, "-m", "deepsep", "spectrum", *flags.split()]
            _print_time(
                f"{engine}: the command, with start-up and the report",
                partial(subprocess.run, command, cwd=directory, check=True, capture_output=True),
            )
            for label, values in (("first map", first), ("second map", second)):
                options = {"mask": mask, "unit": "uK", "fwhm_arcmin": 13.1, "engine": engine}
                _print_time(
                    f"{engine}: in Python, {label}", partial(power_spectrum, values, **options)
                )
    if "namaster" in engines:
        _print_time("NaMaster's own pipeline, in Python", partial(_run_namaster, first, mask))


if __name__ == "__main__":
    main()
