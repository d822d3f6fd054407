"""Maps stored as weight times signal, which spt3g_software marks with `WEIGHTED = T`."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
from astropy.io import fits

from deepsep.io.fits.columns import find_polarization, is_auxiliary
from deepsep.io.fits.headers import get_keyword_text
from deepsep.runtime.errors import InputError

log = logging.getLogger(__name__)

_SCALAR_WEIGHTS = ("TT", "WEIGHT", "WEIGHTS", "WGT", "WHT", "W", "IVAR")
_MATRIX_WEIGHTS = ("TT", "TQ", "TU", "QQ", "QU", "UU")
_MIN_RELATIVE_DETERMINANT = 1e-9


def build_unweighted_reader(
    source: str,
    header: fits.Header,
    names: Sequence[str],
    index: int,
    read_layer: Callable[[int], np.ndarray],
) -> Callable[[], np.ndarray]:
    """Return a reader of `names[index]` that removes the weights if the header declares them.

    A temperature map is `T = T_w / TT`. With polarization weights, T is the first element of the
    solution of `W (T, Q, U) = (T_w, Q_w, U_w)`. Pixels without a positive weight are NaN.

    Parameters
    ----------
    names
        The normalized names of the file's columns or extensions.
    read_layer
        Reads the column or extension with a given index in `names`.

    Raises
    ------
    InputError
        If the map is weighted and the file has no weight map.
    """
    name = names[index]
    if get_keyword_text(header, "WEIGHTED") not in ("T", "TRUE", "1", "YES") or is_auxiliary(name):
        return lambda: read_layer(index)
    weight_name = next((key for key in _SCALAR_WEIGHTS if key in names and key != name), None)
    polarization = sorted(find_polarization(names))
    if weight_name is None or name in polarization:
        raise InputError(
            f"WEIGHTED = T declares that {name} is multiplied by its weights, and the file has no "
            f"weight map for it (for the temperature: {', '.join(_SCALAR_WEIGHTS)}). Add the "
            "weight map, or divide by it and set WEIGHTED = F."
        )

    def read_named_layer(key: str) -> np.ndarray:
        return read_layer(names.index(key))

    def read_unweighted() -> np.ndarray:
        log.info("%s: WEIGHTED = T, so the weights %s are divided out.", source, weight_name)
        values, weight = read_layer(index), read_named_layer(weight_name)
        if len(polarization) == 2 and set(_MATRIX_WEIGHTS) <= set(names):
            # Eliminate Q and U (the Schur complement), where their 2 x 2 block is invertible.
            tq, tu, qq, qu, uu = (
                read_named_layer(key).astype(float) for key in _MATRIX_WEIGHTS[1:]
            )
            determinant = qq * uu - qu**2
            is_singular = ~(determinant > _MIN_RELATIVE_DETERMINANT * qq * uu)
            determinant[is_singular] = np.inf
            q_gain, u_gain = (tq * uu - tu * qu) / determinant, (tu * qq - tq * qu) / determinant
            values -= q_gain * read_named_layer(polarization[0]) + u_gain * read_named_layer(
                polarization[1]
            )
            reduced_weight = weight - q_gain * tq - u_gain * tu
            is_degenerate = is_singular & ((tq != 0) | (tu != 0))
            is_degenerate |= reduced_weight <= _MIN_RELATIVE_DETERMINANT * weight
            weight = np.where(is_degenerate, 0, reduced_weight)
        weight[~(weight > 0)] = np.nan
        values /= weight
        return values

    return read_unweighted
