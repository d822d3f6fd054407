"""The training, validation and test splits of one run, with one interface for both targets."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple, Protocol

from deepsep.datasets.mixing import InjectionDataset
from deepsep.datasets.patches import PatchDatasetPlan
from deepsep.datasets.records import RecordSet
from deepsep.datasets.skies import FIRST_SKY_INDEX, DatasetPlan, build_simulator
from deepsep.options.training import CmbTrainingConfig, SzTrainingConfig
from deepsep.runtime.sharding import get_worker_shard
from deepsep.simulate.simulator import Simulator
from deepsep.sky.instrument import AnyGrid, Instrument
from deepsep.sky.maps import LabeledSky, TargetComponent

type FitSplit = Literal["train", "validation"]

_MIN_VALID_PIXEL_COUNT = 100  # patches with fewer are skipped


@dataclass(frozen=True)
class SkySource:
    """A single-use iterator over at most `sky_count` skies of `pixel_count` pixels each.

    The skies are smoothed to the output beam. `digest` identifies their content, as a cache key.
    """

    skies: Iterable[LabeledSky]
    sky_count: int
    pixel_count: int
    digest: str


class Fold(NamedTuple):
    """The two splits of one cross-validation fold."""

    training: InjectionDataset
    validation: InjectionDataset


class Dataset(Protocol):
    """The labeled skies of a run: full spheres for the CMB, and flat patches for y."""

    target: ClassVar[TargetComponent]

    @property
    def instrument(self) -> Instrument:
        """The instrument, restricted to the bands in use."""

    @property
    def grid(self) -> AnyGrid:
        """The geometry of one sky, and the output beam."""

    @property
    def simulator(self) -> Simulator:
        """The simulator that the configuration describes, for further test skies."""

    @property
    def record_sets(self) -> tuple[RecordSet, ...]:
        """The TFRecords from which the skies are read."""

    @property
    def has_correlated_emission(self) -> bool:
        """Whether the bands contain emission that is spatially correlated with the target."""

    @property
    def test_sky_count(self) -> int:
        """The maximum length of `iterate_test_skies`."""

    def open_split(self, split: FitSplit) -> SkySource:
        """Open a split; with cross-validation, that of the first fold."""

    def select_training_skies(self, count: int) -> Iterator[LabeledSky]:
        """Yield about `count` representative training skies, smoothed to the output beam."""

    def iterate_validation_skies(self) -> Iterator[LabeledSky]:
        """Yield the validation skies with their stored beams."""

    def iterate_test_skies(self) -> Iterator[tuple[LabeledSky, int | None]]:
        """Yield each test sky with its stored beams, and its simulator index if it has one."""


@dataclass(frozen=True)
class CmbDataset(Dataset):
    """Full skies, stored at the output beam."""

    target = "cmb"

    config: CmbTrainingConfig
    plan: DatasetPlan
    records: RecordSet

    @property
    def instrument(self) -> Instrument:
        return self.plan.instrument

    @property
    def grid(self) -> AnyGrid:
        return self.plan.grid

    @functools.cached_property
    def simulator(self) -> Simulator:
        return build_simulator(self.config, self.config.nside, self.instrument)

    @property
    def record_sets(self) -> tuple[RecordSet, ...]:
        return (self.records,)

    @property
    def has_correlated_emission(self) -> bool:
        return False

    @property
    def test_sky_count(self) -> int:
        return self.plan.counts["test"]

    def open_split(self, split: FitSplit) -> SkySource:
        skies, digest = self.records.read_splits(split), self.plan.digest + split
        return SkySource(skies, self.plan.counts[split], self.grid.geometry.size, digest)

    def select_training_skies(self, count: int) -> Iterator[LabeledSky]:
        return itertools.islice(self.records.read_splits("train"), count)

    def iterate_validation_skies(self) -> Iterator[LabeledSky]:
        return self.records.read_splits("validation")

    def iterate_test_skies(self) -> Iterator[tuple[LabeledSky, int | None]]:
        for index, labeled in enumerate(self.records.read_splits("test"), FIRST_SKY_INDEX["test"]):
            yield labeled, None if self.config.manifest else index


@dataclass(frozen=True)
class SzDataset(Dataset):
    """Background patches at the native beams, into which stored y patches are injected."""

    target = "y"

    config: SzTrainingConfig
    plan: PatchDatasetPlan
    backgrounds: RecordSet
    signals: RecordSet

    @property
    def instrument(self) -> Instrument:
        return self.plan.backgrounds.instrument

    @property
    def grid(self) -> AnyGrid:
        return self.plan.backgrounds.grid

    @property
    def simulator(self) -> Simulator:
        return self.plan.simulator

    @property
    def record_sets(self) -> tuple[RecordSet, ...]:
        return self.backgrounds, self.signals

    @property
    def has_correlated_emission(self) -> bool:
        return self.config.correlated and not self.config.y_maps

    @property
    def test_sky_count(self) -> int:
        pair_count = len(self._build_split("test", self.plan.test_map_names))
        return min(pair_count, self.config.test_patches)

    @property
    def folds(self) -> list[Fold]:
        """The cross-validation folds, which differ in their y maps."""
        return [
            Fold(self._build_split("train", training), self._build_split("validation", validation))
            for training, validation in self.plan.folds
        ]

    def open_split(self, split: FitSplit) -> SkySource:
        pairs = self.folds[0].training if split == "train" else self.folds[0].validation
        digest = f"{self.plan.digest} {pairs.split} {pairs.y_map_names}"
        return SkySource(_iterate_smoothed(pairs), len(pairs), pairs.side_pixels**2, digest)

    def select_training_skies(self, count: int) -> Iterator[LabeledSky]:
        # A stride is needed because the split is ordered by position on the sky.
        pairs = self.folds[0].training
        return _iterate_smoothed(pairs, stride=max(1, len(pairs) // count))

    def iterate_validation_skies(self) -> Iterator[LabeledSky]:
        pairs = self.folds[0].validation
        return filter(_has_enough_pixels, pairs.iterate_skies(pairs.side_pixels))

    def iterate_test_skies(self) -> Iterator[tuple[LabeledSky, int | None]]:
        pairs = self._build_split("test", self.plan.test_map_names)
        first_index = FIRST_SKY_INDEX.get(pairs.split, 0)
        background_count = self.plan.backgrounds.counts[pairs.split]
        indexed_skies = (
            (labeled, None if self.config.real_maps else first_index + index % background_count)
            for index, labeled in enumerate(pairs.iterate_skies(pairs.side_pixels))
            if _has_enough_pixels(labeled)
        )
        return itertools.islice(indexed_skies, self.test_sky_count)

    def _build_split(self, split: str, y_map_names: list[str]) -> InjectionDataset:
        background_split = self.plan.resolve_split(split)
        return InjectionDataset(
            self.backgrounds, background_split, self.signals, y_map_names, self.grid.fwhm_arcmin
        )


def write_dataset(
    config: CmbTrainingConfig | SzTrainingConfig,
    plan: DatasetPlan | PatchDatasetPlan,
    directory: Path,
    *,
    progress: bool,
) -> Dataset:
    """Write this worker's missing TFRecord shards. Wait for all workers before reading any."""
    shard = get_worker_shard()
    match config, plan:
        case CmbTrainingConfig(), DatasetPlan():
            records = plan.write_records(directory, shard=shard, progress=progress)
            return CmbDataset(config, plan, records)
        case SzTrainingConfig(), PatchDatasetPlan():
            record_sets = plan.write_records(directory, shard=shard, progress=progress)
            return SzDataset(config, plan, *record_sets)
    raise TypeError(f"A {type(plan).__name__} does not match a {type(config).__name__}.")


def _has_enough_pixels(labeled: LabeledSky) -> bool:
    return bool(labeled.sky.valid.sum() >= _MIN_VALID_PIXEL_COUNT)


def _iterate_smoothed(pairs: InjectionDataset, stride: int = 1) -> Iterator[LabeledSky]:
    for labeled in filter(_has_enough_pixels, pairs.iterate_skies(pairs.side_pixels, stride)):
        yield LabeledSky(labeled.sky.smooth_to_fwhm(pairs.fwhm_arcmin), labeled.truth)
