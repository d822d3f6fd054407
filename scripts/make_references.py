"""Regenerate deepsep/references/planck2018.toml from CAMB and Planck's table of measured TT.

python scripts/make_references.py COM_PowerSpect_CMB-TT-full_R3.01.txt
"""

import sys
import textwrap
from pathlib import Path

import numpy as np

from deepsep.simulate.cmb import compute_lensed_cl
from deepsep.sky.fiducial import PLANCK_REFERENCE_PATH
from deepsep.spectra.estimator import build_bin_membership, compute_d_ell_factor

# Planck's 2018 best fit, with the amplitude moved from k = 0.05 / Mpc to 0.002.
BEST_FIT = {"ombh2": 0.022383, "omch2": 0.12011, "H0": 67.32, "tau": 0.0543, "ns": 0.96605}
BEST_FIT["As"] = 2.1005e-9 * 0.04 ** (BEST_FIT["ns"] - 1)

HEADER = """\
# D_l in uK^2, for plots. scripts/make_references.py writes this file.
# theory: CAMB's lensed spectrum for Planck's 2018 best fit, to be interpolated linearly.
# measured: means of Planck's 2018 TT in bins of 33 (ESA and the Planck Collaboration).
"""


def write_references(measured_path: Path) -> None:
    """Write the best-fit spectrum, and the measured spectrum averaged in bins of 33."""
    theory_ell = np.r_[2:20, 20:1500:5, 1500:3000:10, 3000:6001:50]
    ell, d_ell, *errors = np.loadtxt(measured_path, unpack=True)
    edges = np.arange(2, int(ell[-1]) + 2, 33)
    binning = build_bin_membership(edges, int(ell[-1]))[:, 2:] / 33
    columns = {
        "theory_ell": theory_ell,
        "theory": (compute_lensed_cl(6000, **BEST_FIT) * compute_d_ell_factor(6000))[theory_ell],
        "measured_ell": binning @ ell,
        "measured": binning @ d_ell,
        "measured_error": np.sqrt(binning**2 @ np.mean(errors, axis=0) ** 2),
    }
    arrays = (
        f"{key} = [{', '.join(f'{v:.5g}' for v in values)}]" for key, values in columns.items()
    )
    text = "\n".join(textwrap.fill(line, 100, subsequent_indent="  ") for line in arrays)
    PLANCK_REFERENCE_PATH.write_text(HEADER + text + "\n")


if __name__ == "__main__":
    write_references(Path(sys.argv[1]))
