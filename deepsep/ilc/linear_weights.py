"""A configured ILC: its constraints and grid, and the weights that it fits, stores and reuses."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from deepsep.ilc.nilc import NilcConfig, compute_needlet_ilc
from deepsep.ilc.output_grid import resolve_bands_and_grid
from deepsep.ilc.pixel import compute_default_pixel_ilc
from deepsep.io.files import PathLike, wrap_input_errors
from deepsep.io.npz import read_arrays, write_arrays
from deepsep.io.versions import VersionedRecord
from deepsep.options.separate import (
    CIB_INDEX_RANGE,
    CIB_KELVIN_RANGE,
    DEFAULT_CIB_INDEX,
    DEFAULT_CIB_KELVIN,
    SeparateOptions,
)
from deepsep.options.value_types import IlcName
from deepsep.runtime.errors import InputError
from deepsep.runtime.frozen_model import FrozenModel
from deepsep.sky.instrument import AnyGrid, FlatGrid, Instrument
from deepsep.sky.maps import RawMap, Separation, SkyMaps, TargetComponent
from deepsep.sky.plane import Plane
from deepsep.sky.responses import Component, compute_band_response

log = logging.getLogger(__name__)


class IlcConstraints(FrozenModel):
    """The components to which an ILC has zero response, and the CIB's modified blackbody."""

    deproject: tuple[Component, ...] = ()
    cib_index: Annotated[float, CIB_INDEX_RANGE] = DEFAULT_CIB_INDEX
    cib_kelvin: Annotated[float, CIB_KELVIN_RANGE] = DEFAULT_CIB_KELVIN

    def compute_responses(self, target: TargetComponent, instrument: Instrument) -> np.ndarray:
        """Compute SEDs ``(component_count, band_count)``: the target's, then those to deproject."""
        deprojected = list(dict.fromkeys(self.deproject))
        if target in deprojected or len(deprojected) >= len(instrument.bands):
            raise InputError(
                f"{len(instrument.bands)} bands cannot preserve {target} and deproject "
                f"{', '.join(deprojected)}. Deproject fewer components than there are bands, and "
                "not the target."
            )
        cib_parameters = {"cib_index": self.cib_index, "cib_kelvin": self.cib_kelvin}
        return np.array(
            [
                compute_band_response(component, instrument, **cib_parameters)
                for component in (target, *deprojected)
            ]
        )


class IlcConfig(VersionedRecord):
    """The full definition of an ILC, which a weights file stores as its ``description``."""

    method: IlcName
    target: TargetComponent = Field(alias="signal")
    instrument: Instrument
    grid: AnyGrid
    constraints: IlcConstraints
    needlets: NilcConfig


@dataclass
class Ilc:
    """A pixel or needlet ILC.

    Attributes
    ----------
    weights
        A needlet ILC's weights, as in `NilcResult`. If None, the first call of `separate_maps`
        fits them. A pixel ILC is fitted in every call.
    """

    config: IlcConfig
    weights: list[np.ndarray] | None = None

    def resolve_grid(self, raw_maps: Mapping[str, RawMap]) -> AnyGrid:
        """Return the output grid for `raw_maps`.

        A stored flat grid has no WCS, so it is checked against the image's and replaced with it.
        """
        raw_map = next(iter(raw_maps.values()))
        grid, geometry = self.config.grid, raw_map.geometry
        if not (isinstance(grid, FlatGrid) and isinstance(geometry, Plane)):
            return grid
        if not np.allclose(grid.geometry.compute_fingerprint(), geometry.compute_fingerprint()):
            raise InputError(
                f"The weights are for another image than {raw_map.source}: expected "
                f"{grid.geometry} with the same center, got {geometry}. Use maps on the grid on "
                "which the weights were fitted."
            )
        return FlatGrid(geometry=geometry, fwhm_arcmin=grid.fwhm_arcmin)

    def separate_maps(self, sky: SkyMaps, *, progress: bool) -> Separation:
        """Estimate the target from `sky`. A needlet ILC keeps its weights and resolved defaults."""
        config = self.config
        responses = config.constraints.compute_responses(config.target, config.instrument)
        if config.method == "ilc":
            result = compute_default_pixel_ilc(sky, responses, target=config.target)
            log.info(
                "Weights: %s",
                ", ".join(f"{band} {weight:.4g}" for band, weight in result.weights.items()),
            )
            return result
        result, self.weights, nilc_config = compute_needlet_ilc(
            sky,
            responses,
            target=config.target,
            config=config.needlets,
            weights=self.weights,
            gain_errors=config.instrument.gain_errors,
            progress=progress,
        )
        self.config = config.model_copy(update={"needlets": nilc_config})
        return result

    def build_header_cards(self) -> dict[str, str]:
        """Build the FITS cards ``DEPROJ`` and ``NEEDLETS``, where they apply."""
        cards = {}
        if self.config.constraints.deproject:
            cards["DEPROJ"] = self.config.constraints.model_dump_json()
        if self.config.method == "nilc":
            cards["NEEDLETS"] = self.config.needlets.model_dump_json()
        return cards

    def write_weights(self, path: PathLike) -> None:
        """Write `config` and `weights` to an ``.npz`` file."""
        write_arrays(path, self.config, self.weights or [])


def build_ilc(
    target: TargetComponent,
    raw_maps: Mapping[str, RawMap],
    instrument: Instrument,
    options: SeparateOptions,
) -> Ilc:
    """Configure the ILC of ``options.method`` for `raw_maps`, without reading their pixels."""
    if (method := options.method) is None:
        raise TypeError("build_ilc needs options.method, got None.")
    instrument, grid = resolve_bands_and_grid(
        raw_maps,
        instrument,
        method=method,
        target=target,
        nside=options.out_nside,
        fwhm_arcmin=options.out_fwhm_arcmin,
    )
    deproject = [options.deproject] if isinstance(options.deproject, str) else options.deproject
    with wrap_input_errors("The ILC's options"):
        config = IlcConfig(
            method=method,
            target=target,
            instrument=instrument,
            grid=grid,
            constraints=_drop_none(
                deproject=deproject, cib_index=options.cib_index, cib_kelvin=options.cib_kelvin
            ),
            needlets=NilcConfig(
                **_drop_none(preset=options.nilc_preset, peaks=options.peaks, bias=options.ilc_bias)
            ),
        )
    config.constraints.compute_responses(target, instrument)  # rejects infeasible constraints early
    return Ilc(config)


def _drop_none(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def read_ilc_weights(path: PathLike, target: TargetComponent) -> Ilc:
    """Read the needlet ILC that `Ilc.write_weights` stored, and check that it is for `target`."""
    ilc = Ilc(*read_arrays(path, IlcConfig))
    if (stored_target := ilc.config.target) != target:
        raise InputError(
            f"{path} holds weights for {stored_target}, not for {target}. Use deepsep separate "
            f"{stored_target}."
        )
    return ilc
