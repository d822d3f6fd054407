"""Selection of one map among the columns, image extensions or cube planes of a FITS file."""

import logging
import re
from collections.abc import Iterable, Sequence

from deepsep.runtime.errors import InputError
from deepsep.sky.maps import RawMap

log = logging.getLogger(__name__)

INTENSITY_COLUMNS = ("I_STOKES", "TEMPERATURE", "T", "I", "SIGNAL", "CMB", "Y")
VARIANCE_COLUMNS = ("II_COV", "II", "VARIANCE", "VAR")

# Used, in this order, where no name is in INTENSITY_COLUMNS. FULL is that of Planck's y maps.
_PRODUCT_COLUMNS = ("STOKES_I", "INTENSITY", "FULL", "I_ML", "I_MEAN", "SCI")
_AUXILIARY_NAME = re.compile(
    r"(.*_)?(N?HITS?|N_?OBS|COV|I?VAR|VARIANCE|SIGMA|RMS|STD|STDDEV|ERR|ERROR|WEIGHTS?|WGT|WHT"
    r"|[TP]?MASK|FLAGS?|COVERAGE|EXPOSURE)(_.*)?|[IT][ITQU]|Q[QU]|UU"
)
_POLARIZATION_NAME = re.compile(r"[QU]_(STOKES|POLARI[SZ]ATION|ML|MEAN).*|STOKES_[QU]")


def normalize_name(name: str) -> str:
    """Return a column or extension name in upper case, with underscores between its words."""
    return re.sub(r"[\s-]+", "_", name.strip().upper())


def parse_column_names(column: str | Sequence[str] | None) -> list[str]:
    """Return the normalized names given by `--column`."""
    names = [column] if isinstance(column, str) else column or ()
    return [normalize_name(name) for name in names if name.strip()]


def is_auxiliary(name: str) -> bool:
    """Return whether a normalized name denotes hit counts, weights, uncertainties or a mask."""
    return _AUXILIARY_NAME.fullmatch(name) is not None


def find_polarization(names: Sequence[str]) -> list[str]:
    """Return the names of Stokes Q and U. A `Q` without a `U` is excluded: it may be a band."""
    bare_names = ("Q", "U") if {"Q", "U"} <= set(names) else ()
    return [name for name in names if name in bare_names or _POLARIZATION_NAME.fullmatch(name)]


def find_candidates(names: Sequence[str], standard_names: Sequence[str]) -> list[str]:
    """Return the names that may denote the map.

    These are the `standard_names` that are present. Failing that, an intensity map is a known
    product column or any layer that is neither polarization nor auxiliary.
    """
    if matches := [name for name in names if name in standard_names]:
        return matches
    if standard_names != INTENSITY_COLUMNS:
        return list(names)
    if matches := [name for name in _PRODUCT_COLUMNS if name in names]:
        return matches[:1]
    polarization = find_polarization(names)
    scalars = [name for name in names if name not in polarization]
    return [name for name in scalars if not is_auxiliary(name)] or ([] if polarization else scalars)


def select_name(
    names: Sequence[str], requested: Sequence[str], candidates: Sequence[str], layer_noun: str
) -> int:
    """Return the index of the first `requested` name in `names`, or else of the only candidate.

    Raises
    ------
    InputError
        If there are several candidates or none. `layer_noun` is the plural noun for `names`.
    """
    for name in requested:
        if name in names:
            return names.index(name)
    if len(candidates) == 1:
        return names.index(candidates[0])
    cause = (
        f"the file has several {layer_noun} that may be the map"
        if candidates
        else f"the file's {layer_noun} hold polarization (Stokes Q or U) and no temperature"
    )
    requested_note = f", none of which is {' or '.join(requested)}" if requested else ""
    raise InputError(
        f"{cause}: {', '.join(names)}{requested_note}. Select one with --column NAME (`column` in "
        "a manifest or configuration, `variance_column` for a variance map)."
    )


def log_unused_polarization(source: str, names: Sequence[str], selected: str) -> None:
    """Log that Q and U are not read, if `names` includes them."""
    polarization = find_polarization(names)
    if polarization and selected not in polarization and not is_auxiliary(selected):
        log.info("%s: reading the intensity %s; Q and U are unused.", source, selected)


def check_columns_used(column: str | Sequence[str] | None, maps: Iterable[RawMap | None]) -> None:
    """Raise `InputError` if a name in `column` selects none of a command's input `maps`."""
    inputs = [raw for raw in maps if raw is not None]
    for name in parse_column_names(column):
        if all(raw.column != name for raw in inputs):
            selected = ", ".join(f"{raw.source} ({raw.column or 'unnamed'})" for raw in inputs)
            raise InputError(
                f"--column {name} selects no column or extension of the inputs, which are read "
                f"from: {selected}. Correct the name or remove it."
            )
