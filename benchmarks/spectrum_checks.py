"""Outcomes of the input checks of `deepsep spectrum` on clean and on contaminated maps.

python -m benchmarks.spectrum_checks
"""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

import healpy as hp
import numpy as np

import deepsep
from benchmarks.shared import COMA_FILES, COMMANDER, COMMON_MASK, MILCA, SHARED, WMAP_FILES
from benchmarks.spectrum_errors import draw_cmb, draw_y, make_estimator
from deepsep.runtime.errors import InputError
from deepsep.sky.sphere import Sphere
from deepsep.spectra.config import EstimatorConfig

type Case = tuple[str, Any, dict[str, Any]]

_SKY_COUNT = 20


def generate_real_cases() -> Iterator[Case]:
    commander = {"unit": "uK", "fwhm_arcmin": 60}
    wmap = {"instrument": "wmap-1deg", "fwhm_arcmin": 60}
    yield "Commander", COMMANDER, commander
    yield "Commander, common mask", COMMANDER, commander | {"mask": COMMON_MASK}
    for name in ("so_sat_hits_128.fits", "so_sat_mask_apodized_128.fits"):
        weights = hp.read_map(SHARED / "data/polarization" / name)
        yield f"Commander, {name}", COMMANDER, commander | {"mask": weights}
    for band, path in WMAP_FILES.items():
        yield f"WMAP {band}, common mask", f"{band}={path}", wmap | {"mask": COMMON_MASK}
        yield f"WMAP {band}", f"{band}={path}", wmap
    for method in ("ilc", "nilc"):
        result = deepsep.separate_cmb(WMAP_FILES, method=method, instrument="wmap-1deg")
        yield f"WMAP {method}", result, {}
    yield "MILCA", MILCA, {"unit": "y", "fwhm_arcmin": 10, "bin_width": 300}
    for path in COMA_FILES:
        yield path.name, path, {"instrument": "planck-hfi", "bin_width": 500, "lmax": 2000}


def generate_simulated_cases() -> Iterator[Case]:
    """Yield skies without a Galaxy: whole, cut to a random cap, and with smooth weights."""
    sphere, rng = Sphere(32), np.random.default_rng(0)
    estimator = make_estimator(sphere, 180, EstimatorConfig())
    for _ in range(_SKY_COUNT):
        for unit, draw in (("uK", draw_cmb), ("y", draw_y)):
            values, options = draw(estimator, rng), {"unit": unit, "fwhm_arcmin": 180}
            axis = rng.standard_normal(3)
            cosines = axis @ sphere.compute_unit_vectors() / np.linalg.norm(axis)
            yield f"{unit}, whole sky", values, options
            yield (
                f"{unit}, cap",
                np.where(cosines > rng.uniform(-0.5, 0.7), values, np.nan),
                options,
            )
            yield f"{unit}, weights", values, options | {"mask": 0.2 + 0.8 * cosines**2}


def run_case(source: Any, options: dict[str, Any]) -> tuple[str, Any]:
    """Estimate a spectrum, and return the outcome with the bandpowers or the error."""
    try:
        table = deepsep.power_spectrum(source, **options).table
    except InputError as error:
        return "rejected", error
    return "plane masked" if table.meta["galactic_cut_deg"] else "accepted", table["D_ell"].data


def main() -> None:
    logging.disable(logging.WARNING)
    np.set_printoptions(precision=4, linewidth=140)
    for name, source, options in generate_real_cases():
        print(name, *run_case(source, options), sep=": ")
    counts = Counter((name, run_case(*case)[0]) for name, *case in generate_simulated_cases())
    for (name, outcome), count in counts.items():
        print(f"simulated, {name}: {count} {outcome}")


if __name__ == "__main__":
    main()
