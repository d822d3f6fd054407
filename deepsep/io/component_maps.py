"""Component-separated maps of the CMB or Compton y, from deepsep or from another pipeline."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from deepsep.io.files import wrap_input_errors
from deepsep.io.maps import InputLayout, MapLike, open_raw_map
from deepsep.io.results import open_sigma_map
from deepsep.io.y_maps import is_y_unit, open_y_map
from deepsep.runtime.errors import InputError
from deepsep.sky.instrument import Band
from deepsep.sky.maps import RawMap, Separation, TargetComponent
from deepsep.sky.units import compute_uk_cmb_per_unit, parse_temperature_unit

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ComponentMap:
    """A map and its per-pixel standard deviation, if known. Both read in uK_CMB or in y."""

    target: TargetComponent
    raw: RawMap
    sigma: RawMap | None


def _scale_map(raw: RawMap, factor: float) -> RawMap:
    return raw.transform_values(lambda values: values * factor)


def _compute_unit_factor(raw: RawMap, unit: str, band: Band | None) -> float:
    """Compute uK_CMB per `unit`. Without a `band`, only thermodynamic units are accepted."""
    with wrap_input_errors(raw.source):
        return parse_temperature_unit(unit) if band is None else compute_uk_cmb_per_unit(unit, band)


def _open_stored_sigma(source: MapLike) -> RawMap | None:
    return None if isinstance(source, np.ndarray) else open_sigma_map(source)


def open_component_map(
    source: MapLike | Separation,
    layout: InputLayout | None = None,
    *,
    unit: str | None = None,
    sigma: MapLike | None = None,
    band: Band | None = None,
    flag: str = "--unit",
) -> ComponentMap:
    """Open a map of the CMB or of Compton y. Its unit determines which of the two it is.

    Parameters
    ----------
    unit
        Overrides the unit in the header.
    sigma
        The per-pixel standard deviation, which replaces the `SIGMA` layer of `source`. If it states
        no unit, it has the unit of the map.
    band
        The band of a single-frequency map. Such a map may have any unit that the band's bandpass
        converts to uK_CMB, and its target is the CMB.
    flag
        The flag that sets `unit`, for the error message.
    """
    raw, unit_factor = open_raw_map(source, layout), 1.0
    if isinstance(source, Separation):
        stored_sigma = None if source.sigma is None else replace(raw, read=source.sigma.flatten)
        component_map = ComponentMap(source.signal, raw, stored_sigma)
    else:
        if (unit := unit or raw.unit) is None:
            raise InputError(f"{raw.source} states no unit. Set {flag} to K, mK, uK or y.")
        stored_sigma = _open_stored_sigma(source)
        if is_y_unit(unit):
            component_map = ComponentMap("y", open_y_map(source, layout, unit=unit), stored_sigma)
        else:
            unit_factor = _compute_unit_factor(raw, unit, band)
            log.info("%s: converting %s to uK_CMB, factor %.6g.", raw.source, unit, unit_factor)
            scaled_sigma = stored_sigma and _scale_map(stored_sigma, unit_factor)
            component_map = ComponentMap("cmb", _scale_map(raw, unit_factor), scaled_sigma)
    if sigma is None:
        return component_map
    raw_sigma = _open_stored_sigma(sigma) or open_raw_map(sigma, layout)
    if component_map.target == "cmb" and raw_sigma.unit is not None:
        unit_factor = _compute_unit_factor(raw_sigma, raw_sigma.unit, band)
    return replace(component_map, sigma=_scale_map(raw_sigma.keep_fill_values(), unit_factor))
