"""Simulated skies for a validation: nominal skies, their variants, and the Gaussian noise floor."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from deepsep.datasets.skies import FIRST_SKY_INDEX, NOISE_MAP_NSIDE, build_simulator
from deepsep.ilc.needlets import compute_sky_lmax
from deepsep.ilc.nilc import NilcConfig, compute_needlet_ilc
from deepsep.io.files import PathLike
from deepsep.io.instruments import load_instrument
from deepsep.io.training_config import read_explicit_keys
from deepsep.options.training import (
    SIMULATOR_KEYS,
    CmbTrainingConfig,
    SzTrainingConfig,
    TrainingConfig,
)
from deepsep.runtime.errors import InputError
from deepsep.simulate.simulator import Simulator
from deepsep.simulate.variants import Variant, build_variant_simulator
from deepsep.sky import patches
from deepsep.sky.geometry import Geometry
from deepsep.sky.instrument import AnyGrid, Grid, build_grid
from deepsep.sky.maps import LabeledSky, Separation, SkyMaps
from deepsep.sky.sphere import Sphere
from deepsep.validation.task import ValidationTask

# Far from the first fresh skies, which `validate` tests on and `simulate` writes.
FIRST_ROBUSTNESS_SKY_INDEX = FIRST_SKY_INDEX["fresh"] + 500_000

_MODES_PER_WEIGHT = 100  # so that chance correlation lowers the noise floor by only about 1 %


@dataclass(frozen=True)
class ValidationCase:
    """A test sky.

    Attributes
    ----------
    sky_index
        The index under which the simulator made the sky. None for any other sky, which then has
        no noise floor and no theory spectrum.
    external_results
        Other programs' maps of the sky, by name.
    """

    labeled_sky: LabeledSky
    sky_index: int | None = None
    external_results: Mapping[str, Separation] = field(default_factory=dict)


def build_task_simulator(
    task: ValidationTask, base_config: Mapping[str, Any], config_path: PathLike | None = None
) -> Simulator:
    """Build a simulator from the simulator keys of `base_config`, overridden by a TOML file.

    The file may name another instrument, which must have the task's bands in the same order.
    """
    config_type = CmbTrainingConfig if task.target == "cmb" else SzTrainingConfig
    instrument, overrides = task.instrument, read_explicit_keys(config_type, config_path)
    if "instrument" in overrides:
        instrument = load_instrument(overrides["instrument"]).select_bands(instrument.band_names)
        if instrument.band_names != task.instrument.band_names:
            raise InputError(
                f"The instrument of {config_path} must list the bands in the order "
                f"{', '.join(task.instrument.band_names)}, got {', '.join(instrument.band_names)}."
            )
    values, keys = {**base_config, **overrides}, {"seed", *SIMULATOR_KEYS}
    config = TrainingConfig(**{key: value for key, value in values.items() if key in keys})
    nside = task.grid.nside if isinstance(task.grid, Grid) else NOISE_MAP_NSIDE
    return build_simulator(config, nside, instrument, download="pysm" in overrides)


@dataclass(frozen=True)
class SkyFactory:
    """A simulator whose skies are ready for the methods of a task.

    If `native_beams`, the bands keep their observed beams; otherwise they are smoothed to the
    task's beam.
    """

    task: ValidationTask
    simulator: Simulator
    native_beams: bool = False

    def prepare_sky(self, sky: SkyMaps) -> SkyMaps:
        """Convert `sky` to the input beams, once for all methods."""
        if self.native_beams:
            return replace(sky, grid=self.build_grid(sky.geometry))
        return sky.smooth_to_fwhm(self.task.grid.fwhm_arcmin)

    def draw_grid(self, sky_index: int, *, in_plane: bool = False) -> AnyGrid:
        """Draw the grid of sky `sky_index`. For the CMB it is always the task's grid.

        For y it is a patch centered on an observed pixel at ``|b| > 20`` degrees or, if
        `in_plane`, below that latitude.
        """
        patch = self.task.grid.geometry
        if isinstance(patch, Sphere):
            return self.task.grid
        footprint = self.simulator.footprint
        sphere = Sphere(64) if len(footprint) == 1 else Sphere(1).with_shape(footprint.shape)
        observed_pixels = np.flatnonzero(np.broadcast_to(footprint, sphere.size))
        centers = sphere.compute_unit_vectors(observed_pixels).T
        is_eligible = (np.abs(centers[:, 2]) < patches.MIN_SCORED_SIN_LATITUDE) == in_plane
        rng = np.random.default_rng([self.simulator.config.seed, sky_index])
        center = rng.choice(centers[is_eligible] if is_eligible.any() else centers)
        return self.build_grid(patches.center_patch_on(patch, center))

    def build_grid(self, geometry: Geometry) -> AnyGrid:
        """Build the grid that has `geometry` and the task's beam."""
        return build_grid(geometry, self.task.grid.fwhm_arcmin)

    def simulate_sky(
        self, sky_index: int, variant: Variant = "usual", grid: AnyGrid | None = None
    ) -> LabeledSky:
        """Simulate and prepare a variant of sky `sky_index`, by default on its own drawn grid."""
        simulator = build_variant_simulator(self.simulator, variant)
        grid = grid or self.draw_grid(sky_index)
        labeled_sky = simulator.simulate_sky(sky_index, grid, self.task.target)
        return LabeledSky(self.prepare_sky(labeled_sky.sky), labeled_sky.truth)

    def compute_noise_floor(self, sky_index: int, geometry: Geometry) -> np.ndarray:
        """Compute the residual map of the Gaussian noise floor, with NaN at invalid pixels.

        The floor is the output of minimum-variance, unit-response weights on a sky with only the
        Gaussian contaminants. The weights depend on multipole but not on position.
        """
        grid = self.build_grid(geometry)
        sky = self.simulate_sky(sky_index, "floor", grid).sky.smooth_to_fwhm(grid.fwhm_arcmin)
        lmax, area_sr = compute_sky_lmax(sky), sky.valid.sum() * geometry.pixel_sr
        # The number of modes between two needlet peaks, scaled to the full sky.
        min_mode_count = 4 * math.pi * _MODES_PER_WEIGHT * len(sky.bands) / area_sr
        peaks = [0]
        while (peak := peaks[-1]) < 0.6 * lmax:
            peaks.append(math.ceil(max(peak + lmax / 16, math.sqrt(peak**2 + min_mode_count))))
        # With this ILC bias, each covariance is averaged over the whole map.
        config = NilcConfig(peaks=peaks, bias=1e-6)
        # The CMB's kernel is not annular, so it uses every pixel; the SED alone selects the target.
        ilc = compute_needlet_ilc(sky, self.task.target_sed, target="cmb", config=config)
        # The floor is band-limited, whereas the ILC passes pixel noise with the aliased modes.
        modes = geometry.analyze_maps(geometry.inpaint_map(ilc.separation.values, sky.valid), lmax)
        return np.where(sky.valid, geometry.synthesize_maps(modes), np.nan)
