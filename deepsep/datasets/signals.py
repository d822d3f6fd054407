"""The signals of a Compton-y run: patches that are simulated, or cut from the user's y maps."""

import functools
import threading
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from deepsep.datasets.record_index import FactoriesBySplit
from deepsep.datasets.skies import DatasetPlan, compute_file_digest
from deepsep.options.training import SzTrainingConfig
from deepsep.runtime.errors import InputError
from deepsep.simulate.inject import SignalPatch
from deepsep.simulate.simulator import Simulator
from deepsep.sky import patches
from deepsep.sky.geometry import Geometry
from deepsep.sky.instrument import FlatGrid
from deepsep.sky.maps import RawMap
from deepsep.sky.plane import Plane
from deepsep.sky.responses import compute_band_response
from deepsep.sky.sphere import Sphere

# Pratt et al. (2025) prepare their y maps with this band limit and resolution.
_Y_MAP_LMAX, _Y_MAP_NSIDE = 6000, 2048

_SKY_INDICES_PER_MAP = 1000  # simulated patch i of map m has the sky index 1000 m + i


def plan_signals(
    config: SzTrainingConfig, simulator: Simulator, grid: FlatGrid, y_maps: Sequence[RawMap]
) -> DatasetPlan:
    """Plan ``config.patches_per_map`` patches of each y map, in the splits ``map000``, ...

    `y_maps` are the opened ``config.y_maps``. Without any, ``config.signal_maps`` maps are
    simulated.
    """
    origin = config.model_dump(
        include={"seed", "systematics", "y_ghz", "y_unit", "column"}, mode="json"
    )

    def simulate_patch(map_index: int, patch_index: int) -> SignalPatch:
        sky_index = _SKY_INDICES_PER_MAP * map_index + patch_index
        return simulator.simulate_signal_patch(
            sky_index, patch=grid.geometry, correlated=config.correlated
        )

    create_patch: Callable[[int, int], SignalPatch]
    if config.y_maps:
        origin["files"] = _compute_distinct_digests(config.y_maps)
        response = compute_band_response("y", simulator.instrument)
        create_patch = _build_y_patch_extractor(config, y_maps, grid.geometry, response)
    else:
        origin["correlated"] = config.correlated
        create_patch = simulate_patch
    factories: FactoriesBySplit = {
        f"map{map_index:03d}": [
            partial(create_patch, map_index, i) for i in range(config.patches_per_map)
        ]
        for map_index in range(len(y_maps) or config.signal_maps)
    }
    return DatasetPlan(simulator.instrument, grid, factories, origin, "signals")


def _compute_distinct_digests(paths: Sequence[str]) -> list[str]:
    """Compute each file's digest. A duplicate is rejected, since it could leak across splits."""
    paths_by_digest: dict[str, str] = {}
    for path in paths:
        digest = compute_file_digest([path])
        if digest in paths_by_digest:
            raise InputError(
                f"{paths_by_digest[digest]} and {path} are the same map. Remove one of them."
            )
        paths_by_digest[digest] = path
    return list(paths_by_digest)


def _build_y_patch_extractor(
    config: SzTrainingConfig, y_maps: Sequence[RawMap], patch: Plane, response: np.ndarray
) -> Callable[[int, int], SignalPatch]:
    """Return a thread-safe function of ``(map_index, patch_index)`` that reads each map once."""
    lock = threading.Lock()

    @functools.lru_cache(4)  # one entry per thread that writes records
    def read_band_limited_map(map_index: int) -> tuple[np.ndarray, Geometry, np.ndarray]:
        raw = y_maps[map_index]
        y, geometry = raw.read(), raw.geometry
        valid = ~np.isnan(y)
        rng = np.random.default_rng(config.seed)
        candidates = patches.draw_candidate_centers(geometry, valid, "G", patch, rng)
        centers = patches.select_spaced_centers(candidates, config.patches_per_map)
        output_geometry = (
            Sphere(min(geometry.nside, _Y_MAP_NSIDE)) if isinstance(geometry, Sphere) else geometry
        )
        lmax = min(_Y_MAP_LMAX, patches.compute_nyquist_multipole(patch))
        y = patches.apply_band_limit(
            geometry.inpaint_map(y, valid), geometry, lmax, output_geometry
        )
        return y.clip(0) if raw.unit else y, output_geometry, centers

    def extract_patch(map_index: int, patch_index: int) -> SignalPatch:
        with lock:
            y, geometry, centers = read_band_limited_map(map_index)
        centered_patch = patches.center_patch_on(patch, centers[patch_index])
        planes = patches.extract_patch(y[None], geometry, "G", centered_patch)
        return SignalPatch(planes, response[None])

    return extract_patch
