"""The patch dataset of a Compton-y run: its backgrounds, its signals and its folds."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from deepsep.datasets.backgrounds import plan_backgrounds
from deepsep.datasets.record_index import count_patch_pairs
from deepsep.datasets.signals import plan_signals
from deepsep.datasets.skies import NOISE_MAP_NSIDE, DatasetPlan, build_simulator, count_holdout
from deepsep.io.bands import open_bands
from deepsep.io.fits.columns import check_columns_used
from deepsep.io.maps import InputLayout, open_raw_map
from deepsep.io.y_maps import open_y_map
from deepsep.options.training import SzTrainingConfig
from deepsep.preprocess.header_checks import get_common_frame
from deepsep.preprocess.reproject import rotate_mask
from deepsep.runtime.errors import InputError
from deepsep.runtime.sharding import SINGLE_SHARD, Shard
from deepsep.simulate.simulator import Simulator
from deepsep.sky.default_grids import build_training_grid
from deepsep.sky.instrument import Instrument
from deepsep.sky.maps import RawMap

if TYPE_CHECKING:
    from deepsep.datasets.records import RecordSet


@dataclass(frozen=True)
class PatchDatasetPlan:
    """A validated description of the records of a Compton-y run.

    Attributes
    ----------
    backgrounds
        Band maps without the signal, in the splits train, validation and test, or in ``"all"``.
    signals
        Compton-y patches, with one split per y map.
    folds
        For each fold, the names of its training y maps and of its validation y maps.
    test_map_names
        The y maps that no fold uses.
    simulator
        The simulator of the run's instrument.
    """

    backgrounds: DatasetPlan
    signals: DatasetPlan
    folds: list[tuple[list[str], list[str]]]
    test_map_names: list[str]
    simulator: Simulator

    @property
    def digest(self) -> str:
        """The concatenated digests of the backgrounds and the signals."""
        return self.backgrounds.digest + self.signals.digest

    def estimate_missing_bytes(self, directory: Path) -> int:
        """Estimate the size of the records that `directory` still lacks."""
        plans = (self.signals, self.backgrounds)
        return sum(plan.estimate_missing_bytes(directory / plan.kind) for plan in plans)

    def write_records(
        self, directory: Path, *, shard: Shard = SINGLE_SHARD, progress: bool
    ) -> tuple[RecordSet, RecordSet]:
        """Write the missing records of the job `shard`, and return ``(backgrounds, signals)``."""
        # The signals come first, because reading a user's y map may still fail.
        signals, backgrounds = (
            plan.write_records(directory / plan.kind, shard=shard, progress=progress)
            for plan in (self.signals, self.backgrounds)
        )
        return backgrounds, signals

    def resolve_split(self, split: str) -> str:
        """Return the background split that serves as `split`: itself, or the shared ``"all"``."""
        return split if split in self.backgrounds.factories else "all"

    def count_pairs(self, split: str, y_map_names: list[str]) -> int:
        """Count the background-signal pairs of one epoch over `split` and these y maps."""
        return count_patch_pairs(
            self.backgrounds.index, self.resolve_split(split), self.signals.index, y_map_names
        )


class _InputMaps(NamedTuple):
    """The maps that the configuration names, opened but not read."""

    bands: dict[str, RawMap]
    mask: RawMap | None
    y_maps: list[RawMap]


def plan_patches(
    config: SzTrainingConfig, instrument: Instrument | None = None
) -> PatchDatasetPlan:
    """Plan the patches of a Compton-y run, with every check that is possible before cutting one.

    Real band maps are read here. `instrument` overrides the instrument that `config` names.
    """
    simulator = build_simulator(config, NOISE_MAP_NSIDE, instrument)
    grid = build_training_grid(config, simulator.instrument)
    inputs = _open_input_maps(config, simulator.instrument)
    signals = plan_signals(config, simulator, grid, inputs.y_maps)
    folds, test_map_names = _split_y_maps(list(signals.factories), config.folds)
    backgrounds = plan_backgrounds(config, simulator, grid, inputs.bands, inputs.mask)
    return PatchDatasetPlan(backgrounds, signals, folds, test_map_names, simulator)


def _open_input_maps(config: SzTrainingConfig, instrument: Instrument) -> _InputMaps:
    layout, bands = InputLayout(column=config.column), {}
    if config.real_maps:
        bands = open_bands(config.real_maps, instrument, layout, unit=config.unit)
    mask = open_raw_map(config.mask, layout) if config.mask else None
    if mask is not None:  # without real maps, the frame is that of the simulator: Galactic
        mask = rotate_mask(mask, get_common_frame(bands.values()) if bands else "G")
    hint = "If it is a temperature, give its frequency with --y-ghz."
    y_maps = [
        open_y_map(path, layout, ghz=config.y_ghz, unit=config.y_unit, error_hint=hint)
        for path in config.y_maps
    ]
    check_columns_used(config.column, [*bands.values(), mask, *y_maps])
    return _InputMaps(bands, mask, y_maps)


def _split_y_maps(
    names: list[str], fold_count: int
) -> tuple[list[tuple[list[str], list[str]]], list[str]]:
    """Return the (training, validation) names of each fold, and the test names."""
    holdout_count = count_holdout(len(names))
    required_count = holdout_count + max(2, fold_count)
    if len(names) < required_count:
        raise InputError(
            f"{fold_count} fold(s) and a test split need at least {required_count} y maps, got "
            f"{len(names)}. Add y maps, or lower --folds."
        )
    fold_names, test_names = names[:-holdout_count], names[-holdout_count:]
    if fold_count == 1:
        validation_sets = [fold_names[-holdout_count:]]
    else:
        validation_sets = [fold_names[i::fold_count] for i in range(fold_count)]
    folds = [
        ([name for name in fold_names if name not in validation_names], validation_names)
        for validation_names in validation_sets
    ]
    return folds, test_names
