"""Identification of a theory spectrum's normalization."""

import math
from collections.abc import Sequence

import numpy as np

from deepsep.runtime.errors import InputError
from deepsep.sky.maps import TargetComponent

# Multipoles in increasing order, and a spectrum at each.
type Curve = tuple[np.ndarray, np.ndarray]

_T_CMB_UK = 2.7255e6
_SCALES = {
    "cmb": {"": 1.0, "_mK2": 1e6, "_K2": 1e12, "_Tcmb2": _T_CMB_UK**2},
    "y": {"": 1.0, "_1e12": 1e-12},
}
# Mean factors between a theory and a reference. The nearest two normalizations differ by 2 pi.
_MAX_MATCHING_FACTOR = 2.0
_MAX_UNCONVERTED_FACTOR = 10.0


def _list_factors(ell: np.ndarray, target: TargetComponent) -> dict[str, np.ndarray]:
    """List the factors to D_l, in uK^2 or y^2, from each normalization."""
    forms = {"Dl": np.ones(len(ell)), "Cl": ell * (ell + 1) / math.tau}
    return {
        form + suffix: scale * factor
        for suffix, scale in _SCALES[target].items()
        for form, factor in forms.items()
    } | {"llCl": forms["Dl"] / math.tau}


def _compute_mismatch(theory: Curve, reference: Curve) -> float:
    """Compute exp(mean |ln ratio|) over the common range, evenly in ln l; inf without one."""
    logs = [
        np.log(np.array(curve)[:, (curve[0] >= 2) & (curve[1] > 0)])
        for curve in (theory, reference)
    ]
    if not all(log_curve.size for log_curve in logs):
        return math.inf
    low, high = max(log_ell[0] for log_ell, _ in logs), min(log_ell[-1] for log_ell, _ in logs)
    if low > high:
        return math.inf
    nodes = np.linspace(low, high, 50)
    return math.exp(np.abs(np.interp(nodes, *logs[0]) - np.interp(nodes, *logs[1])).mean())


def identify_normalization(
    theory: Curve, target: TargetComponent, references: Sequence[Curve]
) -> str:
    """Identify the normalization in which `theory` matches one of the D_l in `references`.

    D_l in uK^2 or y^2 takes precedence, and then the order of `references`. If none matches within
    a factor of 2, D_l is still accepted within a factor of 10.

    Raises
    ------
    InputError
        If no normalization matches.
    """
    ell, values = theory
    mismatches = {
        name: [_compute_mismatch((ell, factor * values), reference) for reference in references]
        for name, factor in _list_factors(ell, target).items()
    }
    unconverted_mismatch = min(mismatches["Dl"])
    if unconverted_mismatch < _MAX_MATCHING_FACTOR:
        return "Dl"
    for index in range(len(references)):
        mismatch, name = min((row[index], name) for name, row in mismatches.items())
        if mismatch < _MAX_MATCHING_FACTOR:
            return name
    if unconverted_mismatch < _MAX_UNCONVERTED_FACTOR:
        return "Dl"
    raise InputError(
        f"its normalization is unknown: read as D_l in {'uK^2' if target == 'cmb' else 'y^2'}, "
        f"its second column differs from the expected and the measured spectrum by a factor of "
        f"{unconverted_mismatch:.3g}, and no other normalization matches. Convert it, or give "
        f"--theory-normalization with one of {', '.join(mismatches)}."
    )


def convert_to_d_ell(theory: Curve, target: TargetComponent, normalization: str) -> np.ndarray:
    """Convert the values of `theory` from `normalization` to D_l in uK^2 or y^2."""
    factors = _list_factors(theory[0], target)
    if normalization not in factors:
        raise InputError(
            f"--theory-normalization is {normalization}; for a map of {target} expected one of "
            f"{', '.join(factors)}."
        )
    return factors[normalization] * theory[1]
