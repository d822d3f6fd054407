"""The backgrounds of a Compton-y run: patches of simulated or real band maps, and their splits."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from deepsep.datasets.record_index import FactoriesBySplit
from deepsep.datasets.skies import (
    FIRST_SKY_INDEX,
    NOISE_MAP_NSIDE,
    DatasetPlan,
    compute_file_digest,
    count_holdout,
)
from deepsep.ilc.output_grid import build_output_grid
from deepsep.io.catalog.reader import read_catalog
from deepsep.options.training import ORIGIN_KEYS, SzTrainingConfig
from deepsep.preprocess.masks import project_mask
from deepsep.preprocess.pipeline import read_sky
from deepsep.runtime.errors import InputError
from deepsep.simulate.simulator import Simulator
from deepsep.sky import patches
from deepsep.sky.catalog import build_cluster_mask
from deepsep.sky.geometry import Geometry
from deepsep.sky.instrument import FlatGrid, Instrument
from deepsep.sky.maps import RawMap, SkyMaps
from deepsep.sky.plane import Plane
from deepsep.sky.sphere import Sphere

_ORIGIN_KEYS = {"backgrounds", "min_latitude_deg", "split", "unit", "column", *ORIGIN_KEYS}


def plan_backgrounds(
    config: SzTrainingConfig,
    simulator: Simulator,
    grid: FlatGrid,
    band_maps: Mapping[str, RawMap],
    mask: RawMap | None,
) -> DatasetPlan:
    """Plan the background patches, with the clusters of ``config.catalogs`` masked.

    Parameters
    ----------
    config, simulator
        The run's configuration and its simulator.
    grid
        The geometry of a patch.
    band_maps
        The opened ``config.real_maps``; without any, the backgrounds are simulated.
    mask
        The opened ``config.mask``, in the frame of the backgrounds.
    """
    catalogs = [read_catalog(path) for path in config.catalogs]
    if config.is_paper_recipe and config.real_maps and not catalogs:
        raise InputError(
            "The paper's recipe must mask the clusters in the real maps, because the labels do "
            "not include them. Give PSZ2 and MCXC with --catalog FILE."
        )
    if config.split == "position" and config.backgrounds < 3:
        raise InputError(
            f"A split by position needs at least 3 backgrounds, got {config.backgrounds}."
        )
    if config.real_maps:
        factories = _plan_real_patches(config, simulator.instrument, grid.geometry, band_maps, mask)
        input_files = [raw.source for raw in band_maps.values()]
    else:
        factories = _plan_simulated_patches(config, simulator, grid.geometry, mask)
        input_files = list(simulator.input_files)
    input_files += [*config.catalogs, *filter(None, [config.mask])]

    def mask_clusters(create_patch: Callable[[], SkyMaps]) -> SkyMaps:
        sky = create_patch()
        return replace(sky, valid=sky.valid & build_cluster_mask(catalogs, sky.geometry))

    masked_factories: FactoriesBySplit = {
        split: [partial(mask_clusters, factory) for factory in split_factories]
        for split, split_factories in factories.items()
    }
    origin = config.model_dump(mode="json", include=_ORIGIN_KEYS)
    origin["files"] = compute_file_digest(input_files)
    return DatasetPlan(simulator.instrument, grid, masked_factories, origin, "backgrounds")


def _select_centers(
    config: SzTrainingConfig, geometry: Geometry, valid: np.ndarray, frame: str, patch: Plane
) -> np.ndarray:
    """Select the Galactic unit vectors of the patch centers, of shape ``(background, 3)``."""
    rng = np.random.default_rng(config.seed)
    candidates = patches.draw_candidate_centers(geometry, valid, frame, patch, rng)
    return patches.select_spaced_centers(
        candidates, config.backgrounds, min_latitude_deg=config.min_latitude_deg
    )


def _plan_simulated_patches(
    config: SzTrainingConfig, simulator: Simulator, patch: Plane, mask: RawMap | None
) -> FactoriesBySplit:
    """Give every patch its own sky index, so that even overlapping patches are independent."""
    sphere = Sphere(NOISE_MAP_NSIDE)
    valid = np.broadcast_to(simulator.footprint, sphere.size)
    mask_values = None
    if mask is not None:
        if mask.frame not in (None, "G"):
            raise InputError(f"Simulated skies are Galactic. Rotate {mask.source} to that frame.")
        mask_values = project_mask(mask, mask.geometry).astype(np.float32)
        valid = valid & project_mask(mask, sphere)

    def simulate_patch(sky_index: int, center: np.ndarray) -> SkyMaps:
        sky = simulator.simulate_background(sky_index, patches.center_patch_on(patch, center))
        if mask is None or mask_values is None:
            return sky
        coverage = mask.geometry.interpolate_maps(mask_values, sky.geometry.compute_unit_vectors())
        return replace(sky, valid=sky.valid & (coverage > 0.5))

    centers = _select_centers(config, sphere, valid, "G", patch)
    splits = {"all": centers}
    if config.split == "position":
        # The held-out patches are far from the Galactic plane, where the paper takes its scores.
        order = np.argsort(np.abs(centers[:, 2]) < patches.MIN_SCORED_SIN_LATITUDE, kind="stable")
        holdout_count = count_holdout(len(centers))
        test, validation, train = np.split(order, [holdout_count, 2 * holdout_count])
        splits = {
            "train": centers[np.sort(train)],
            "validation": centers[validation],
            "test": centers[test],
        }
    return {
        split: [
            partial(simulate_patch, sky_index, center)
            for sky_index, center in enumerate(split_centers, FIRST_SKY_INDEX.get(split, 0))
        ]
        for split, split_centers in splits.items()
    }


def _plan_real_patches(
    config: SzTrainingConfig,
    instrument: Instrument,
    patch: Plane,
    band_maps: Mapping[str, RawMap],
    mask: RawMap | None,
) -> FactoriesBySplit:
    """Read the band maps at their native beams, and plan the patches to cut from them."""
    grid = build_output_grid(band_maps, None, 0)
    sky = read_sky(band_maps, instrument, grid, mask=mask, target="y")
    centers = _select_centers(config, sky.geometry, sky.valid, sky.frame, patch)
    splits = {"all": centers}
    if config.split == "position":
        splits = patches.split_centers_by_position(centers, patch, count_holdout(len(centers)))
    extract_patch = patches.build_patch_extractor(sky, patch)
    return {
        split: [partial(extract_patch, center) for center in split_centers]
        for split, split_centers in splits.items()
    }
