"""Reference power spectra: Planck's measurement, theory files and stored bandpowers."""

import logging
from pathlib import Path

import numpy as np
from astropy.table import Table

from deepsep.io.files import PathLike, read_toml, wrap_input_errors
from deepsep.io.text.tables import read_ecsv, read_numeric_columns
from deepsep.preprocess.plausibility.theory import Curve, convert_to_d_ell, identify_normalization
from deepsep.runtime.errors import InputError
from deepsep.sky.fiducial import PLANCK_REFERENCE_PATH, load_fiducial_d_ell
from deepsep.sky.maps import TargetComponent

log = logging.getLogger(__name__)

_BANDPOWER_COLUMNS = ("ell_min", "ell_max", "D_ell", "D_ell_error")


def load_planck_bandpowers() -> np.ndarray:
    """Load Planck's 2018 TT spectrum, averaged in bins of 33 multipoles.

    Returns
    -------
    np.ndarray
        Shape ``(3, bin_count)``: the multipole, D_l in uK^2 and its standard error.
    """
    reference = read_toml(PLANCK_REFERENCE_PATH)
    return np.array([reference[key] for key in ("measured_ell", "measured", "measured_error")])


def get_template_spectrum(target: TargetComponent) -> np.ndarray:
    """Return the fiducial D_l of `target` for l = 0 to 6000.

    For the CMB it is Planck's best fit, in uK^2. For y it is the approximation
    ``D_l = 0.53e-15 l / (1 + l / 3000)``, which is 0.4e-12 at l = 1000.
    """
    if target == "cmb":
        return load_fiducial_d_ell()
    ell = np.arange(6001)
    return 0.53e-15 * ell / (1 + ell / 3000)


def read_theory_columns(path: PathLike) -> Curve:
    """Read l and the spectrum, the first two columns of a text file such as CAMB's or CLASS's."""
    with wrap_input_errors(path):
        table = read_numeric_columns(path)
        if (
            min(table.shape) < 2
            or table[0, -1] < 2
            or np.any(np.diff(table[0]) <= 0)
            or not np.isfinite(table[:2]).all()
        ):
            raise InputError(
                "expected at least two rows of finite values, with strictly increasing multipoles "
                f"that reach l = 2 in the first column and D_l in the second; got {table.shape[1]} "
                f"rows of {len(table)} columns, the first from {table[0, 0]:g} to {table[0, -1]:g}."
            )
    return table[0], table[1]


def read_theory_spectrum(
    path: PathLike,
    target: TargetComponent = "cmb",
    *,
    measured: Curve | None = None,
    normalization: str | None = None,
) -> np.ndarray:
    """Read a theory spectrum as D_l = l (l + 1) C_l / 2 pi, in uK^2 or y^2.

    Parameters
    ----------
    measured
        The multipoles and D_l of the map. The file's normalization is identified by comparison
        with these and with `get_template_spectrum`.
    normalization
        The file's normalization, which disables that identification.

    Returns
    -------
    np.ndarray
        D_l indexed by l, interpolated linearly, with NaN below the file's first multipole.
    """
    theory, template = read_theory_columns(path), get_template_spectrum(target)
    with wrap_input_errors(path):
        if normalization is None:
            references = [(np.arange(len(template)), template), *filter(None, [measured])]
            normalization = identify_normalization(theory, target, references)
        d_ell = convert_to_d_ell(theory, target, normalization)
    log.info("%s: reading the theory spectrum with the normalization %s.", path, normalization)
    ell = theory[0]
    return np.interp(np.arange(int(min(ell[-1], 10**5)) + 1), ell, d_ell, left=np.nan)


def read_bandpowers(path: PathLike) -> Table:
    """Read a table from ``deepsep spectrum``, given as the ECSV file or its directory."""
    table_path = Path(path, "bandpowers.ecsv") if Path(path).is_dir() else path
    with wrap_input_errors(table_path):
        table = read_ecsv(table_path)
        if not set(_BANDPOWER_COLUMNS) <= set(table.colnames):
            raise InputError(
                f"expected the bandpower columns {', '.join(_BANDPOWER_COLUMNS)}, got "
                f"{', '.join(table.colnames)}. Use a bandpowers.ecsv from deepsep spectrum."
            )
    return table
