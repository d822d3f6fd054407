"""Skies that the user supplies: real maps, manifests and other simulator configurations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from deepsep.ilc.output_grid import build_output_grid
from deepsep.io.files import PathLike
from deepsep.io.sky_manifest import SPLITS, read_manifest
from deepsep.preprocess.pipeline import read_sky
from deepsep.preprocess.reproject import remove_distortion
from deepsep.runtime.errors import InputError
from deepsep.simulate.variants import Variant
from deepsep.sky import patches
from deepsep.sky.geometry import require_plane
from deepsep.sky.instrument import Grid
from deepsep.sky.maps import LabeledSky, RawMap, SkyMaps
from deepsep.sky.plane import Plane
from deepsep.validation.labels import NOMINAL_SIMULATION, UNSEEN_SIMULATION
from deepsep.validation.real_sky import SkySimulation
from deepsep.validation.sky_factory import (
    FIRST_ROBUSTNESS_SKY_INDEX,
    SkyFactory,
    build_task_simulator,
)
from deepsep.validation.task import ValidationTask

type SkyReader = Callable[[], LabeledSky]


def read_manifest_splits(
    task: ValidationTask, manifest: PathLike, other_bands: Sequence[str] = ()
) -> dict[str, list[SkyReader]]:
    """Return a reader for each sky of a manifest, by split. The default split is ``test``.

    The manifest may have columns for `other_bands`, which are skipped unless the task uses them.
    """
    if not isinstance(task.grid, Grid):
        raise InputError(
            f"{manifest}: manifests are supported for the CMB only, and the target is y."
        )
    readers: dict[str, list[SkyReader]] = {split: [] for split in SPLITS}
    for row in read_manifest(manifest, task.instrument, task.grid, other_bands):
        readers[row.split or "test"].append(partial(row.read_sky, task.instrument, task.grid))
    if not readers["test"]:
        raise InputError(f"{manifest} lists no test sky. Set split to 'test' in at least one row.")
    return readers


def _simulate_at_real_sky(
    factory: SkyFactory, variant: Variant, realization: int, real_sky: SkyMaps
) -> LabeledSky:
    """Simulate a sky on the task's grid, which for y is centered on `real_sky`."""
    grid = factory.task.grid
    if isinstance(real_sky.geometry, Plane):
        patch = require_plane(grid.geometry).with_center(*real_sky.geometry.centre_deg)
        grid = factory.build_grid(patch)
    return factory.simulate_sky(FIRST_ROBUSTNESS_SKY_INDEX + realization, variant, grid)


def _open_simulation(
    factory: SkyFactory, path: PathLike, other_bands: Sequence[str]
) -> SkySimulation:
    if Path(path).suffix.lower() != ".toml":
        readers = read_manifest_splits(factory.task, path, other_bands)["test"]
        return lambda realization, _: readers[realization % len(readers)]()
    simulator = build_task_simulator(factory.task, factory.simulator.config.model_dump(), path)
    return partial(_simulate_at_real_sky, replace(factory, simulator=simulator), "usual")


def build_simulations(
    factory: SkyFactory, paths: Sequence[PathLike], other_bands: Sequence[str] = ()
) -> dict[str, SkySimulation]:
    """Build the simulations to compare with the real sky, by name.

    Each of `paths` is a TOML configuration or a manifest. If there are fewer than two, the nominal
    simulation is added, and then the one with unseen foregrounds. `other_bands` is passed to
    `read_manifest_splits`.
    """
    simulations = {str(path): _open_simulation(factory, path, other_bands) for path in paths}
    if len(simulations) < 2:
        nominal = partial(_simulate_at_real_sky, factory, "usual")
        simulations = {NOMINAL_SIMULATION: nominal, **simulations}
    if len(simulations) < 2:
        simulations[UNSEEN_SIMULATION] = partial(_simulate_at_real_sky, factory, "unseen")
    return simulations


def read_real_skies(
    factory: SkyFactory,
    bands: Mapping[str, RawMap],
    *,
    patch_count: int,
    mask: RawMap | None = None,
    has_dipole: bool | None = None,
) -> list[SkyMaps]:
    """Read and preprocess observed bands for the methods under test.

    The result is one sky, except for HEALPix maps with the target y. Those give up to `patch_count`
    patches, at ``|b| > 20`` degrees if the footprint allows. `mask` and `has_dipole` are passed to
    `read_sky`.
    """
    task, raw_maps = factory.task, remove_distortion(bands)
    grid = task.grid if task.target == "cmb" else build_output_grid(raw_maps, None, 0)
    sky = read_sky(
        raw_maps, task.instrument, grid, target=task.target, mask=mask, has_dipole=has_dipole
    )
    patch = task.grid.geometry
    if not isinstance(patch, Plane) or isinstance(sky.geometry, Plane):
        return [factory.prepare_sky(sky)]
    rng = np.random.default_rng(0)
    candidates = patches.draw_candidate_centers(sky.geometry, sky.valid, sky.frame, patch, rng)
    min_latitude_deg = 20 if np.abs(candidates[:, 2]).max() > 0.4 else 0
    centers = patches.select_spaced_centers(
        candidates, patch_count, min_latitude_deg=min_latitude_deg
    )
    extract_patch = patches.build_patch_extractor(sky, patch)
    return [factory.prepare_sky(extract_patch(center)) for center in centers]
