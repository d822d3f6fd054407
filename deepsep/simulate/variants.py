"""Variants of the simulator for robustness tests, null tests and the noise floor.

A variant changes one property of a sky. All other random draws are those of the nominal sky.
"""

from dataclasses import replace
from typing import Literal, override

import numpy as np

from deepsep.options.value_types import TargetComponent
from deepsep.simulate.cib import draw_cib
from deepsep.simulate.foreground import combine_foregrounds
from deepsep.simulate.observe import SkyComponents
from deepsep.simulate.point_sources import draw_point_sources
from deepsep.simulate.simulator import Simulator
from deepsep.simulate.unseen import draw_unseen_foregrounds
from deepsep.sky.geometry import Geometry
from deepsep.sky.instrument import Band

Variant = Literal["usual", "unseen", "gain", "beam", "band-pass", "cosmology", "empty", "floor"]

MIN_SYSTEMATIC_ERROR = 0.01

# Each parameter except tau is about ten or more WMAP9 standard deviations from the training mean.
SHIFTED_COSMOLOGY = {"ombh2": 0.03, "omch2": 0.06, "H0": 48.0, "ns": 1.1, "tau": 0.05, "As": 1.4e-9}

_ERROR_FIELDS = {"gain": "gain_error", "beam": "beam_error", "band-pass": "frequency_error"}


class _UnseenForegroundSimulator(Simulator):
    @override
    def draw_background_components(self, sky_index: int, geometry: Geometry) -> SkyComponents:
        components = super().draw_background_components(sky_index, geometry)
        galaxy = self.draw_galaxy(sky_index, geometry)
        emission = draw_unseen_foregrounds(galaxy, self._create_rng(sky_index, "unseen"))
        return replace(components, continua=[*components.continua, emission])


class _ShiftedCosmologySimulator(Simulator):
    @override
    def draw_cosmology(self, sky_index: int) -> dict[str, float]:
        return SHIFTED_COSMOLOGY


class _NullSimulator(Simulator):
    """Skies without the target; for y, also without the emission of its halos."""

    @override
    def draw_all_components(
        self, sky_index: int, geometry: Geometry, target: TargetComponent
    ) -> tuple[SkyComponents, np.ndarray]:
        if target == "y":
            components = self.draw_background_components(sky_index, geometry)
            return components, 0 * components.cmb_modes
        components, cmb_modes = super().draw_all_components(sky_index, geometry, target)
        return replace(components, cmb_modes=0 * cmb_modes), 0 * cmb_modes


class _NoiseFloorSimulator(Simulator):
    """Only the nearly Gaussian contaminants: noise, CIB, unresolved sources and, for y, the CMB."""

    @override
    def draw_all_components(
        self, sky_index: int, geometry: Geometry, target: TargetComponent
    ) -> tuple[SkyComponents, np.ndarray]:
        cmb_modes = self.draw_cmb_modes(sky_index, geometry) * (target == "y")
        source_rng = self._create_rng(sky_index, "sources")
        sources = draw_point_sources(geometry, self.config, source_rng, resolved=False)
        cib = draw_cib(geometry, self.config, self._create_rng(sky_index, "cib"))
        foreground = combine_foregrounds([sources, cib])
        return SkyComponents.from_foreground(cmb_modes, foreground), 0 * cmb_modes


_SIMULATOR_CLASSES = {
    "unseen": _UnseenForegroundSimulator,
    "cosmology": _ShiftedCosmologySimulator,
    "empty": _NullSimulator,
    "floor": _NoiseFloorSimulator,
}


def _raise_band_error(band: Band, field_name: str, *, keep_other_errors: bool) -> Band:
    names = (*_ERROR_FIELDS.values(), "zero_error_uk")
    errors = {name: getattr(band, name) * keep_other_errors for name in names}
    errors[field_name] = max(MIN_SYSTEMATIC_ERROR, errors[field_name])
    return band.model_copy(update=errors)


def build_variant_simulator(simulator: Simulator, variant: Variant) -> Simulator:
    """Build a variant of `simulator`.

    Parameters
    ----------
    variant
        ``usual`` is the nominal sky, and ``unseen`` adds foregrounds that are absent in training.
        ``gain``, ``beam`` and ``band-pass`` raise that standard error of each band to at least 1 %.
        ``cosmology`` uses `SHIFTED_COSMOLOGY`, ``empty`` omits the target, and ``floor`` keeps only
        the nearly Gaussian contaminants.
    """
    config, instrument = simulator.config, simulator.instrument
    if variant == "floor":
        config = config.model_copy(update={"systematics": False})
    if field_name := _ERROR_FIELDS.get(variant):
        bands = tuple(
            _raise_band_error(band, field_name, keep_other_errors=config.systematics)
            for band in instrument.bands
        )
        instrument = instrument.model_copy(update={"bands": bands})
        config = config.model_copy(update={"systematics": True})
    simulator_class = _SIMULATOR_CLASSES.get(variant, Simulator)
    return simulator_class(config, instrument, simulator.depth_maps, simulator.pysm_components)
