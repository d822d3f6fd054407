"""`deepsep simulate`: simulated skies in memory, as FITS files or as TFRecords."""

from pathlib import Path
from typing import Any

from pydantic import Field
from tqdm import tqdm

from deepsep.datasets.migration import find_stored_preset, plan_for_directory
from deepsep.datasets.patches import PatchDatasetPlan, plan_patches
from deepsep.datasets.record_index import INDEX_FILE
from deepsep.datasets.skies import (
    FIRST_SKY_INDEX,
    DatasetPlan,
    build_simulator,
    describe_origin,
    plan_skies,
)
from deepsep.io.fits.headers import HeaderCards
from deepsep.io.output_paths import check_unused_directory, is_unused_directory
from deepsep.io.results import write_sky
from deepsep.io.sky_manifest import write_manifest
from deepsep.io.training_config import load_cmb_config, load_sz_config
from deepsep.io.versions import VersionedRecord, read_record
from deepsep.options.keywords import accept_options
from deepsep.options.runs import SimulateFilesOptions, SimulateSkyOptions
from deepsep.options.training import SzTrainingConfig, TrainingConfig
from deepsep.options.value_types import TargetComponent
from deepsep.runtime.sharding import Shard, parse_shard
from deepsep.runtime.threads import MAX_PARALLEL_PIXEL_COUNT, run_thread_pool
from deepsep.simulate.resources import check_simulation_resources
from deepsep.sky.default_grids import build_training_grid
from deepsep.sky.instrument import Grid, Instrument
from deepsep.sky.maps import LabeledSky


class _SkySetIdentity(VersionedRecord):
    """The content of `skies.json`: everything that determines the FITS files in a directory."""

    target: TargetComponent = Field(alias="signal")
    count: int
    instrument: Instrument
    grid: Grid
    origin: dict[str, Any]


@accept_options(SimulateSkyOptions)
def simulate_sky(options: SimulateSkyOptions) -> LabeledSky:
    """Simulate one sky in memory: the one that `simulate_files` writes under the same number.

    No training run uses this sky, whatever its seed. The keywords after `config` are the keys of a
    CMB training configuration.

    Returns
    -------
    LabeledSky
        ``sky`` has the observed bands in uK_CMB, and ``truth`` the true map in uK_CMB or y.
    """
    config = _check_design(load_cmb_config(options.config, **options.overrides))
    simulator = build_simulator(config, config.nside)
    grid = build_training_grid(config, simulator.instrument)
    return simulator.simulate_sky(FIRST_SKY_INDEX["fresh"] + options.number, grid, options.target)


@accept_options(SimulateFilesOptions)
def simulate_files(options: SimulateFilesOptions) -> Path:
    """Write simulated skies to FITS files or TFRecords.

    It also accepts the keys of a CMB training configuration or, for TFRecords of y, those of an SZ
    configuration.

    Returns
    -------
    Path
        The manifest of the FITS files, or the index of the records. It exists once all shards have
        been written.
    """
    write_skies = _write_records if options.file_format == "tfrecord" else _write_fits_files
    return write_skies(options, Path(options.out), parse_shard(options.shard))


def _check_design[Config: TrainingConfig](config: Config) -> Config:
    """Return `config`, or raise `InputError` if it names an unknown method."""
    if config.design != TrainingConfig.model_fields["design"].default:
        from deepsep.methods.registry import find_configured_method  # slow to import

        find_configured_method(
            config.design, "y" if isinstance(config, SzTrainingConfig) else "cmb"
        )
    return config


def _write_fits_files(options: SimulateFilesOptions, directory: Path, shard: Shard) -> Path:
    config = _check_design(load_cmb_config(options.config, **options.overrides))
    simulator = build_simulator(config, config.nside, find_stored_preset(config, directory))
    instrument, target = simulator.instrument, options.target
    grid = build_training_grid(config, instrument)
    sky_names = [f"sky{index:04d}" for index in range(options.count or 1)]
    map_names = (target, *instrument.band_names)
    rows = [{name: f"{sky_name}/{name}.fits" for name in map_names} for sky_name in sky_names]

    def is_written(row: dict[str, str]) -> bool:
        return all((directory / file_name).exists() for file_name in row.values())

    pending_indices = [i for i in shard.select_items(range(len(rows))) if not is_written(rows[i])]
    missing_count = sum(not is_written(row) for row in rows)  # in all shards
    disk_bytes = missing_count * 4 * len(map_names) * grid.geometry.size
    check_simulation_resources(
        instrument, grid, len(pending_indices), disk_bytes, directory, records=False
    )
    origin = describe_origin(simulator)
    identity = _SkySetIdentity(
        target=target, count=len(rows), instrument=instrument, grid=grid, origin=origin
    )
    _claim_directory(directory, identity)

    def write_files(index: int) -> None:
        labeled_sky = simulator.simulate_sky(FIRST_SKY_INDEX["fresh"] + index, grid, target)
        cards: HeaderCards = {"INSTRUME": instrument.name, "SEED": config.seed, "SKY": index}
        write_sky(directory / sky_names[index], labeled_sky, target, cards)

    parallel = grid.geometry.size <= MAX_PARALLEL_PIXEL_COUNT
    results = run_thread_pool(write_files, pending_indices, parallel=parallel)
    list(tqdm(results, "Skies", len(pending_indices), unit="sky", disable=not options.progress))
    manifest_path = directory / "manifest.csv"
    if all(map(is_written, rows)):
        write_manifest(manifest_path, rows)
    return manifest_path


def _claim_directory(directory: Path, identity: _SkySetIdentity) -> None:
    """Accept an unused directory, or one in which the same set of skies is being written."""
    path = directory / "skies.json"
    if is_unused_directory(directory):
        identity.write_json(path)
    elif not path.exists() or read_record(_SkySetIdentity, path) != identity:
        check_unused_directory(directory)


def _write_records(options: SimulateFilesOptions, run_directory: Path, shard: Shard) -> Path:
    overrides, directory = options.overrides, run_directory / "records"
    if options.count:
        overrides["backgrounds" if options.target == "y" else "train_skies"] = options.count
    plan: DatasetPlan | PatchDatasetPlan
    if options.target == "y":
        sz_config = _check_design(load_sz_config(options.config, **overrides))
        plan = plan_for_directory(plan_patches, sz_config, run_directory)
        sky_plan, index_path = plan.backgrounds, directory / "backgrounds" / INDEX_FILE
    else:
        cmb_config = _check_design(load_cmb_config(options.config, **overrides))
        plan = sky_plan = plan_for_directory(plan_skies, cmb_config, run_directory)
        index_path = directory / INDEX_FILE
    sky_count, disk_bytes = sum(sky_plan.counts.values()), plan.estimate_missing_bytes(directory)
    check_simulation_resources(
        sky_plan.instrument, sky_plan.grid, sky_count, disk_bytes, directory, records=True
    )
    plan.write_records(directory, shard=shard, progress=options.progress)
    return index_path
