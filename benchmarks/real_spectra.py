"""Bandpowers of Commander and of the packaged model's WMAP map, against Planck's published TT.

python -m benchmarks.real_spectra DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np
from astropy.table import Table

import deepsep
from benchmarks.shared import COMMANDER, COMMON_MASK, PLANCK_TT, WMAP_FILES


def bin_planck_spectrum(table: Table) -> np.ndarray:
    """Compute the unweighted mean of Planck's published D_l in each bin of `table`."""
    ell, d_ell = np.loadtxt(PLANCK_TT, usecols=(0, 1), unpack=True)
    bins = table.iterrows("ell_min", "ell_max")
    return np.array([d_ell[(low <= ell) & (ell <= high)].mean() for low, high in bins])


def main(directory: Path) -> None:
    options = {"unit": "uK", "fwhm_arcmin": 60, "bin_width": 33}
    commander = deepsep.power_spectrum(
        COMMANDER, mask=COMMON_MASK, out=directory / "commander", **options
    )
    wmap = deepsep.power_spectrum(
        WMAP_FILES,
        model="wmap-1deg-cmb",
        mask=COMMON_MASK,
        bin_width=33,
        out=directory / "wmap",
        compare=[directory / "commander"],
    )
    commander_reweighted = deepsep.power_spectrum(COMMANDER, mask=wmap.weights, **options)
    table = commander.table["ell_min", "ell_max"]
    columns = {
        "Planck": bin_planck_spectrum(table),
        "Commander": commander.table["D_ell"],
        "error": commander.table["D_ell_error"],
        "WMAP": wmap.table["D_ell"],
        "uncorrected": wmap.table["D_ell_uncorrected"],
        "Commander, WMAP's weights": commander_reweighted.table["D_ell"],
    }
    table.add_columns(
        [np.rint(column).astype(int) for column in columns.values()], names=list(columns)
    )
    table.pprint_all()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
