"""Input maps of Compton y, stored as y or as the thermal SZ temperature at one frequency."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from deepsep.io.maps import InputLayout, MapLike, open_raw_map
from deepsep.runtime.errors import InputError
from deepsep.sky import sed
from deepsep.sky.instrument import build_monochromatic_band
from deepsep.sky.maps import RawMap
from deepsep.sky.pixel_sampling import sample_pixels
from deepsep.sky.units import compute_uk_cmb_per_unit

# The name of Han et al.'s (2021) files, which are published in uK_CMB.
_HAN_FILE_NAME = re.compile(r"tsz_148ghz_\d+", re.IGNORECASE)
_Y_UNITS = {"", "y", "comptony", "compton", "ycompton", "dimensionless", "1", "ysz"}
_MAX_PLAUSIBLE_Y = 0.05
_SAMPLE_SIZE = 10**5


def is_y_unit(unit: str | None) -> bool:
    """Return whether `unit` is a spelling of dimensionless y. A missing unit counts as y."""
    return re.sub(r"[\W_]", "", unit or "").lower() in _Y_UNITS


def open_y_map(
    source: MapLike,
    layout: InputLayout | None = None,
    *,
    ghz: float | None = None,
    unit: str | None = None,
    error_hint: str = "",
) -> RawMap:
    """Open a map whose `read` returns Compton y.

    Parameters
    ----------
    ghz
        The frequency of a map that is stored as a temperature or an intensity. Its values are
        converted to uK_CMB and divided by the thermal SZ response at `ghz`.
    unit
        Overrides the unit in the header.
    error_hint
        A fix to append to the error message for a map that is not Compton y.

    Raises
    ------
    InputError
        If the unit is not y and `ghz` is None. `read` also raises it if the 99th percentile of
        ``|y|`` exceeds 0.05.
    """
    raw = open_raw_map(source, layout)
    if _HAN_FILE_NAME.match(Path(raw.source).name):
        ghz, unit = ghz or 148.0, unit or raw.unit or "uK_CMB"
    unit = unit or raw.unit
    y_per_unit = 1.0
    if ghz is None and not is_y_unit(unit):
        raise InputError(
            f"{raw.source} is not a Compton y map: its unit is {unit}; expected y or no unit. "
            f"{error_hint}".strip()
        )
    if ghz is not None:
        if unit is None:
            raise InputError(
                f"{raw.source} states no unit, which the conversion from {ghz:g} GHz requires. Set "
                "y_unit, for example to uK_CMB."
            )
        uk_cmb_per_y = 1e6 * sed.compute_thermal_sz_sed(ghz) / sed.compute_cmb_sed(ghz)
        y_per_unit = compute_uk_cmb_per_unit(unit, build_monochromatic_band(ghz)) / float(
            uk_cmb_per_y
        )

    def convert_to_y(values: np.ndarray) -> np.ndarray:
        values *= y_per_unit
        sample = values[sample_pixels(values, np.isfinite, _SAMPLE_SIZE)]
        if not len(sample):
            raise InputError(
                f"{raw.source} has no valid pixel: every value is NaN, UNSEEN or a fill value. "
                "Check the file and the selected column."
            )
        if (percentile_99 := np.percentile(np.abs(sample), 99)) > _MAX_PLAUSIBLE_Y:
            raise InputError(
                f"{raw.source} is rescaled or is not a Compton y map: the 99th percentile of |y| "
                f"is {percentile_99:.3g}; expected at most {_MAX_PLAUSIBLE_Y} (clusters peak near "
                f"1e-3). {error_hint}".strip()
            )
        return values

    return replace(raw.transform_values(convert_to_y), unit=None if ghz is None else unit)
