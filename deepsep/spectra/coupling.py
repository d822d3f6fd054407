"""The spin-0 mode-coupling matrix on the sphere, from NaMaster or from ducc0.

This matrix is the only step that depends on the engine, and the engines agree to rounding error.
"""

import importlib.util

import ducc0
import healpy as hp
import numpy as np

from deepsep.options.spectrum import CouplingEngine
from deepsep.runtime.errors import InputError
from deepsep.sky import harmonics


def select_engine(requested: CouplingEngine | None = None) -> CouplingEngine:
    """Select the `requested` engine; by default NaMaster if it is installed, and else ducc0."""
    has_namaster = importlib.util.find_spec("pymaster") is not None
    if requested == "namaster" and not has_namaster:
        raise InputError(
            "NaMaster is not installed. Drop --engine, or run `make namaster` in a clone of "
            "deepsep, as docs/install.md#namaster describes."
        )
    return requested or ("namaster" if has_namaster else "ducc0")


def compute_coupling_matrix(
    weights: np.ndarray, lmax: int, weights_lmax: int, engine: CouplingEngine
) -> np.ndarray:
    """Compute the mode-coupling matrix M, for which ``<pseudo-C_l> = sum_l' M_ll' C_l'``.

    With w_L the power spectrum of `weights`, and the Wigner 3j symbol in parentheses::

        M_ll' = (2l' + 1) / (4 pi) sum_L (2L + 1) w_L (l l' L; 0 0 0)^2

    Parameters
    ----------
    weights
        A HEALPix map in RING order. It is transformed without iterations, like the data, so it
        acts as point weights at the pixel centers.
    lmax
        The maximum of l and l'.
    weights_lmax
        The maximum of L. With ``2 * lmax`` the sum is complete, even for a binary mask.
    engine
        The library that evaluates the sum.

    Returns
    -------
    numpy.ndarray
        Shape ``(lmax + 1, lmax + 1)``, as from ``NmtWorkspace.get_coupling_matrix``.
    """
    if engine == "namaster":
        import pymaster

        field = pymaster.NmtField(
            weights, None, spin=0, lmax=lmax, lmax_mask=weights_lmax, n_iter_mask=0
        )
        bins = pymaster.NmtBin.from_edges([2], [lmax + 1])
        return pymaster.NmtWorkspace.from_fields(field, field, bins).get_coupling_matrix()
    weights_cl = hp.alm2cl(harmonics.analyze_map(weights, weights_lmax))
    matrix = np.empty((1, lmax + 1, lmax + 1))
    ducc0.misc.experimental.coupling_matrix_rect(weights_cl[None], (0,), matrix, nthreads=0)
    matrix *= 2 * np.arange(lmax + 1) + 1
    return matrix[0]
