"""The whole-sky dataset of a CMB run: its source, the simulator or a manifest, and its splits."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from deepsep.datasets.record_index import (
    MAX_RECORD_BYTES,
    FactoriesBySplit,
    RecordIndex,
    RecordKind,
)
from deepsep.io.files import wrap_input_errors
from deepsep.io.instruments import load_instrument, read_depth_maps
from deepsep.io.pysm import read_pysm_components
from deepsep.io.sky_manifest import SPLITS, ManifestSky, read_manifest
from deepsep.io.training_config import load_configured_instrument
from deepsep.options.training import MAX_SKY_COUNT, ORIGIN_KEYS, CmbTrainingConfig, TrainingConfig
from deepsep.preprocess.header_checks import log_conversions
from deepsep.runtime.errors import InputError
from deepsep.runtime.sharding import SINGLE_SHARD, Shard
from deepsep.simulate.pysm import serialize_pysm_components
from deepsep.simulate.simulator import Simulator
from deepsep.sky.default_grids import build_training_grid
from deepsep.sky.instrument import AnyGrid, Instrument

if TYPE_CHECKING:
    from deepsep.datasets.records import RecordSet

# The splits have disjoint ranges of sky indices, so no sky count can make them overlap.
FIRST_SKY_INDEX: dict[str, int] = {
    split: i * MAX_SKY_COUNT for i, split in enumerate((*SPLITS, "fresh"))
}

NOISE_MAP_NSIDE = 256  # resolution of the depth maps from which flat patches take their noise


@dataclass(frozen=True)
class DatasetPlan:
    """A validated description of a set of records that have not been generated yet.

    Attributes
    ----------
    instrument, grid
        The bands, and the pixelization and beam of the records.
    factories
        For each split, one function per record that generates its contents.
    origin
        The configuration values and file digests that determine the contents.
    kind
        The type of the records.
    """

    instrument: Instrument
    grid: AnyGrid
    factories: FactoriesBySplit
    origin: dict[str, Any]
    kind: RecordKind = "skies"

    @property
    def counts(self) -> dict[str, int]:
        """Number of records in each split."""
        return {split: len(factories) for split, factories in self.factories.items()}

    @property
    def digest(self) -> str:
        """SHA-256 of everything that determines the records; ``run.json`` stores it."""
        fields = [self.instrument.model_dump(), self.grid.model_dump(), self.counts, self.origin]
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()

    @property
    def index(self) -> RecordIndex:
        """The contents of ``records.json`` for this plan."""
        return RecordIndex(
            instrument=self.instrument,
            grid=self.grid,
            counts=self.counts,
            origin=self.origin,
            kind=self.kind,
        )

    def estimate_missing_bytes(self, directory: Path) -> int:
        """Estimate the size of the records that `directory` still lacks, over all shards.

        Raises `InputError` if one record would exceed the size limit of a TFRecord.
        """
        index = self.index
        if index.bytes_per_record > MAX_RECORD_BYTES:
            raise InputError(
                f"One sky at {self.grid.geometry} takes {index.bytes_per_record / 1e9:.1f} GB, "
                "which exceeds the TFRecord limit of 2 GB. Use fewer pixels or fewer bands."
            )
        missing_files = index.list_missing_shards(directory)
        return index.bytes_per_record * sum(len(file.record_indices) for file in missing_files)

    def write_records(
        self, directory: Path, *, shard: Shard = SINGLE_SHARD, progress: bool
    ) -> RecordSet:
        """Generate and write those records of the job `shard` that `directory` lacks."""
        from deepsep.datasets.records import write_records  # imports TensorFlow

        return write_records(directory, self.index, self.factories, shard=shard, progress=progress)


def build_simulator(
    config: TrainingConfig,
    nside: int,
    instrument: Instrument | None = None,
    *,
    download: bool = True,
) -> Simulator:
    """Read the files that `config` names, and build its simulator.

    Parameters
    ----------
    config
        The simulation parameters.
    nside
        Resolution at which to read the instrument's depth maps.
    instrument
        Overrides the instrument that `config` names.
    download
        Whether PySM may download the templates of its presets.
    """
    instrument = instrument or load_configured_instrument(config)
    components, input_files = read_pysm_components(config.pysm_file)
    pysm_components = None
    if components or config.pysm:
        pysm_components = serialize_pysm_components(components, config.pysm, download=download)
    input_files += [band.variance_map for band in instrument.bands if band.variance_map]
    depth_maps = read_depth_maps(instrument, nside)
    return Simulator(config, instrument, depth_maps, pysm_components, input_files)


def plan_skies(config: CmbTrainingConfig, instrument: Instrument | None = None) -> DatasetPlan:
    """Plan the skies of a CMB run, with every check that is possible before generating one.

    `instrument` overrides the instrument that `config` names.
    """
    instrument = instrument or load_configured_instrument(config)
    if config.manifest is not None:
        return _plan_manifest_skies(config, instrument, config.manifest)
    simulator = build_simulator(config, config.nside, instrument)
    grid = build_training_grid(config, simulator.instrument)
    counts = (config.train_skies, config.validation_skies, config.test_skies)
    factories: FactoriesBySplit = {
        split: [
            partial(simulator.simulate_sky, FIRST_SKY_INDEX[split] + i, grid) for i in range(count)
        ]
        for split, count in zip(SPLITS, counts, strict=True)
    }
    return DatasetPlan(simulator.instrument, grid, factories, describe_origin(simulator))


def describe_origin(simulator: Simulator) -> dict[str, Any]:
    """Return the configuration values and the file digest that determine a simulator's skies."""
    values = simulator.config.model_dump(mode="json", include=ORIGIN_KEYS)
    return values | {"files": compute_file_digest(simulator.input_files)}


def _plan_manifest_skies(
    config: CmbTrainingConfig, instrument: Instrument, manifest_path: str
) -> DatasetPlan:
    grid = build_training_grid(config, instrument)
    manifest_rows = read_manifest(
        manifest_path, instrument, grid, load_instrument(config.instrument).band_names
    )
    splits = split_by_sky(manifest_rows, config.seed)
    if empty_splits := [split for split, rows in splits.items() if not rows]:
        raise InputError(
            f"{manifest_path} has no sky for {', '.join(empty_splits)}. List at least three skies."
        )
    log_conversions(splits["train"][0].maps, instrument)
    raw_maps = [
        raw for rows in splits.values() for row in rows for raw in (row.cmb, *row.maps.values())
    ]
    units_and_beams = sorted({f"{raw.unit} at {raw.fwhm_arcmin}" for raw in raw_maps})
    factories: FactoriesBySplit = {
        split: [partial(row.read_sky, instrument, grid) for row in rows]
        for split, rows in splits.items()
    }
    file_digest = compute_file_digest(raw.source for raw in raw_maps)
    return DatasetPlan(
        instrument, grid, factories, {"files": file_digest, "stated": units_and_beams}
    )


def count_holdout(total: int) -> int:
    """Return the default size of a validation or test split: 10 % of `total`, and at least 1."""
    return max(1, total // 10)


def split_by_sky(rows: Sequence[ManifestSky], seed: int) -> dict[str, list[ManifestSky]]:
    """Assign manifest rows to splits, keeping rows with the same true CMB together.

    A row without an explicit split gets a random one: 10 % of the CMB maps each go to validation
    and test.
    """
    cmb_paths = list(dict.fromkeys(row.cmb.source for row in rows))
    holdout_count = count_holdout(len(cmb_paths))
    labels = ["test"] * holdout_count + ["validation"] * holdout_count + ["train"] * len(cmb_paths)
    shuffled_paths = np.random.default_rng(seed).permutation(cmb_paths).tolist()
    random_splits = dict(zip(shuffled_paths, labels, strict=False))
    assigned_splits: dict[str, str] = {}
    for row in rows:
        split = row.split or random_splits[row.cmb.source]
        if assigned_splits.setdefault(row.cmb.source, split) != split:
            raise InputError(
                f"{row.cmb.source} is in both {assigned_splits[row.cmb.source]} and {split}. "
                "Give all rows of one sky the same split."
            )
    return {
        split: [row for row in rows if assigned_splits[row.cmb.source] == split] for split in SPLITS
    }


def compute_file_digest(paths: Iterable[str]) -> str:
    """Compute a SHA-256 of the files' contents in order; their names do not enter."""
    digest = hashlib.sha256()
    for path in paths:
        with wrap_input_errors(path), Path(path).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
