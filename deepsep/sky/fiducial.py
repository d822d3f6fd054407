"""The fiducial CMB temperature spectrum: the Planck 2018 best fit."""

import functools
import math
import tomllib
from pathlib import Path

import numpy as np

PLANCK_REFERENCE_PATH = Path(__file__).parents[1] / "references/planck2018.toml"


@functools.cache
def load_fiducial_d_ell() -> np.ndarray:
    """Load D_l in uK^2 for l = 0 to 6000, as a read-only array."""
    reference = tomllib.loads(PLANCK_REFERENCE_PATH.read_text(encoding="utf-8"))
    nodes = reference["theory_ell"]
    d_ell = np.interp(np.arange(nodes[-1] + 1), nodes, reference["theory"], left=0)
    d_ell.flags.writeable = False
    return d_ell


def compute_fiducial_c_ell() -> np.ndarray:
    """Compute C_l = 2 pi D_l / (l (l + 1)) in uK^2 for l = 0 to 6000."""
    d_ell = load_fiducial_d_ell()
    ell = np.arange(len(d_ell))
    return math.tau * d_ell / (ell * (ell + 1)).clip(1)
