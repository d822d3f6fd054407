"""Resolution of the options of ``deepsep validate`` into skies, external maps and real data."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from tqdm import tqdm

from deepsep.datasets.skies import FIRST_SKY_INDEX
from deepsep.io.bands import open_bands
from deepsep.io.fits.columns import check_columns_used
from deepsep.io.instruments import load_instrument
from deepsep.io.maps import InputLayout, MapLike, open_raw_map
from deepsep.io.results import write_sky
from deepsep.io.training_config import (
    expand_file_patterns,
    load_cmb_config,
    load_configured_instrument,
    load_sz_config,
    read_explicit_keys,
)
from deepsep.methods.model import Model
from deepsep.methods.registry import find_configured_method
from deepsep.options.training import CmbTrainingConfig
from deepsep.options.validate import ValidateOptions
from deepsep.preprocess.plausibility.signal_match import SignalMatch, check_signal_matches
from deepsep.runtime.errors import InputError
from deepsep.sky.default_grids import build_training_grid
from deepsep.sky.maps import LabeledSky
from deepsep.validation.external_data import (
    build_simulations,
    read_manifest_splits,
    read_real_skies,
)
from deepsep.validation.external_maps import ExternalMap
from deepsep.validation.sky_factory import SkyFactory, ValidationCase, build_task_simulator
from deepsep.validation.suite import QUICK_SKY_COUNT, RealSkyData, SampleCounts
from deepsep.validation.task import (
    NETWORK,
    NILC,
    NOISE_FLOOR,
    PIXEL_ILC,
    USER_METHOD,
    WIENER_NILC,
    ValidationTask,
)
from deepsep.validation.trained_model import build_sky_factory, build_task, get_training_config

_DEFAULT_SKY_COUNTS = {"cmb": 32, "y": 60}
_RESERVED_NAMES = {NETWORK, WIENER_NILC, NILC, PIXEL_ILC, NOISE_FLOOR, USER_METHOD, "Fixed weights"}


def resolve_sky_factory(model: Model | None, options: ValidateOptions) -> SkyFactory:
    """Build the sky factory of `model` or, without one, of the instrument in `options`."""
    if model is not None:
        simulator = build_task_simulator(
            build_task(model), get_training_config(model), options.config
        )
        factory = build_sky_factory(model, simulator)
    else:
        target = options.target or "cmb"
        config = (
            load_cmb_config(options.config, nside=options.nside, instrument=options.instrument)
            if target == "cmb"
            else load_sz_config(options.config, instrument=options.instrument)
        )
        find_configured_method(config.design, target)  # rejects an unknown design
        instrument = load_configured_instrument(config)
        task = ValidationTask(target, instrument, build_training_grid(config, instrument))
        factory = SkyFactory(task, build_task_simulator(task, config.model_dump()))
    if options.seed is not None:
        factory.simulator.config = factory.simulator.config.model_copy(
            update={"seed": options.seed}
        )
    return factory


def _list_instrument_bands(model: Model | None, options: ValidateOptions) -> tuple[str, ...]:
    """List every band of the configured instrument, including those that ``bands`` deselects."""
    with suppress(InputError):  # a model outlives the instrument file that it was trained with
        config = (
            model.metadata.configuration
            if model
            else read_explicit_keys(CmbTrainingConfig, options.config)
        )
        if source := options.instrument or config.get("instrument"):
            return load_instrument(source).band_names
    return ()


class ValidationInputs:
    """The inputs that the options select. Construction checks headers but reads no map data.

    Attributes
    ----------
    manifest_splits
        A reader for each sky of ``options.manifest``, by split. Empty without a manifest.
    external_maps
        By name, another program's map of each test sky.
    test_sky_count, sample_counts
        The number of test skies, and of the skies for the other tests.
    """

    def __init__(self, model: Model | None, options: ValidateOptions) -> None:
        patterns = options.others or {}
        if reserved := _RESERVED_NAMES & set(patterns):
            raise InputError(f"The --other name {reserved.pop()!r} is reserved. Use another name.")
        self._options, self._layout = options, InputLayout.from_options(options)
        self.sky_factory = resolve_sky_factory(model, options)
        self.task = self.sky_factory.task
        self.external_maps = {
            name: [
                self._open_external_map(path)
                for path in expand_file_patterns([pattern], Path(), labeled=False)
            ]
            for name, pattern in patterns.items()
        }
        may_read_manifest = options.manifest is not None or options.simulations
        self._all_bands = _list_instrument_bands(model, options) if may_read_manifest else ()
        self.manifest_splits = (
            {}
            if options.manifest is None
            else read_manifest_splits(self.task, options.manifest, self._all_bands)
        )
        self._case_loaders = self._list_case_loaders()
        self.test_sky_count = len(self._case_loaders)
        self.sample_counts = SampleCounts.from_test_sky_count(self.task, self.test_sky_count)
        for name, maps in self.external_maps.items():
            if len(maps) != self.test_sky_count:
                raise InputError(
                    f"--other {name} matches {len(maps)} files, expected {self.test_sky_count}: "
                    "one per test sky, with names that sort in the order of the skies."
                )

    def _open_external_map(self, source: MapLike) -> ExternalMap:
        unit, fwhm_arcmin = self._options.other_unit, self._options.other_fwhm_arcmin
        return ExternalMap(self.task, source, self._layout, unit, fwhm_arcmin)

    def _simulate_case(self, sky_index: int) -> ValidationCase:
        # The bands keep their native beams here, as --save-skies writes them.
        grid, simulator = self.sky_factory.draw_grid(sky_index), self.sky_factory.simulator
        return ValidationCase(simulator.simulate_sky(sky_index, grid, self.task.target), sky_index)

    def _list_case_loaders(self) -> list[Callable[[], ValidationCase]]:
        file_counts = (max(2, len(maps)) for maps in self.external_maps.values())
        count = self._options.skies or max(file_counts, default=None)
        count = count or (QUICK_SKY_COUNT if self._options.quick else None)
        if self.manifest_splits:
            readers = self.manifest_splits["test"][:count]
            return [partial(lambda read: ValidationCase(read()), reader) for reader in readers]
        return [
            partial(self._simulate_case, FIRST_SKY_INDEX["fresh"] + offset)
            for offset in range(count or _DEFAULT_SKY_COUNTS[self.task.target])
        ]

    def iterate_held_out_skies(self, max_count: int, progress_label: str) -> Iterator[LabeledSky]:
        """Yield the manifest's validation skies if it has any, or else simulated ones."""
        readers = self.manifest_splits.get("validation") or [
            partial(self.sky_factory.simulate_sky, FIRST_SKY_INDEX["validation"] + offset)
            for offset in range(max_count)
        ]
        disable = not self._options.progress
        for read in tqdm(readers[:max_count], progress_label, unit="sky", disable=disable):
            yield read()

    def iterate_cases(self, sky_directory: Path | None) -> Iterator[ValidationCase]:
        """Yield the test skies with their external maps, saving each under `sky_directory`."""
        for index, load_case in enumerate(self._case_loaders):
            case = load_case()
            if sky_directory:
                cards = {"INSTRUME": self.task.instrument.name}
                write_sky(
                    sky_directory / f"sky{index:04d}", case.labeled_sky, self.task.target, cards
                )
            results = {
                name: maps[index].to_separation(case.labeled_sky)
                for name, maps in self.external_maps.items()
            }
            yield replace(case, external_results=results)

    def check_external_maps(self) -> None:
        """Raise `InputError` unless each ``--other`` file matches the true map of its test sky."""
        if not self.external_maps:
            return
        matches: dict[str, dict[str, SignalMatch]] = {name: {} for name in self.external_maps}
        disable = not self._options.progress
        loaders = tqdm(self._case_loaders, "Checking --other", unit="sky", disable=disable)
        for index, load_case in enumerate(loaders):
            labeled_sky = load_case().labeled_sky
            for name, maps in self.external_maps.items():
                source = f"--other {maps[index].raw_map.source}"
                matches[name][source] = maps[index].measure_match(labeled_sky)
        for matches_by_file in matches.values():
            check_signal_matches(
                matches_by_file,
                expected_name="the true signal of its test sky",
                mismatch_fix="Use the --seed, --config and --manifest of the run with "
                "--save-skies, and file names that sort in the order of the skies.",
            )

    def read_real_data(self) -> RealSkyData | None:
        """Read the real maps, if any, and check that each ``--column`` applies to some input."""
        options, layout, sources = self._options, self._layout, self._options.real_maps
        other_maps = [entry.raw_map for maps in self.external_maps.values() for entry in maps]
        if sources is None:
            check_columns_used(options.column, other_maps)
            return None
        reference = (
            None if options.reference is None else self._open_external_map(options.reference)
        )
        simulations = build_simulations(
            self.sky_factory, options.simulations or (), self._all_bands
        )
        if isinstance(sources, list | tuple):
            sources = expand_file_patterns(sources, Path(), labeled=True)
        bands = open_bands(
            sources,
            self.task.instrument,
            layout,
            unit=options.unit,
            fwhm_arcmin=options.fwhm_arcmin,
        )
        mask = None if options.mask is None else open_raw_map(options.mask, layout)
        reference_map = reference.raw_map if reference else None
        check_columns_used(options.column, [*bands.values(), mask, reference_map, *other_maps])
        skies = read_real_skies(
            self.sky_factory,
            bands,
            patch_count=self.sample_counts.backgrounds,
            mask=mask,
            has_dipole=options.solar_dipole,
        )
        return RealSkyData(
            skies, reference.read_reference(skies) if reference else None, simulations
        )
