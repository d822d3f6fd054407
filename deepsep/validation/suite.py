"""The validation suite: runs every test of one method, and assembles ``scores.json``."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from tqdm import tqdm

from deepsep.runtime.errors import InsufficientSkyError
from deepsep.sky.maps import LabeledSky, SkyMaps
from deepsep.sky.sampling_error import Estimate
from deepsep.spectra.correction import BiasCorrection
from deepsep.validation.bandpowers import BandpowerCheck
from deepsep.validation.cluster_errors import measure_cluster_errors
from deepsep.validation.comparison import MethodComparison
from deepsep.validation.injection import (
    InjectionBackground,
    measure_overall_responses,
    measure_responses,
)
from deepsep.validation.real_sky import (
    SkySimulation,
    rank_simulations,
    summarize_ood_score,
    summarize_real_sky,
)
from deepsep.validation.robustness import list_variants, run_robustness_tests
from deepsep.validation.sky_factory import SkyFactory, ValidationCase
from deepsep.validation.source_leakage import measure_source_leakage
from deepsep.validation.task import NETWORK, NILC, MethodUnderTest, Separator, ValidationTask
from deepsep.validation.verdict import compute_verdict

QUICK_SKY_COUNT = 16

# The keys of the `effort` entry of scores.json, in the order of the fields of SampleCounts.
_STORED_COUNT_KEYS = ("stress", "hosts", "plane", "tuning")


class SampleCounts(NamedTuple):
    """The number of skies that each part of the suite uses, apart from the test skies.

    Attributes
    ----------
    robustness
        Skies per robustness test.
    backgrounds
        Backgrounds for signal injection.
    galactic_plane
        Extra y patches near the Galactic plane, which enter only the latitude bins.
    tuning
        Validation skies on which the ILC baselines are tuned.
    """

    robustness: int
    backgrounds: int
    galactic_plane: int
    tuning: int

    @classmethod
    def from_test_sky_count(cls, task: ValidationTask, sky_count: int) -> Self:
        """Scale the counts with `sky_count`. y gets more, as patches cost less than full skies."""
        # An interval needs 2 samples, and is 2.7 times narrower per standard error with 4.
        count = max(2, min(4, sky_count // 2), sky_count // 4)
        if task.target == "y":
            return cls(count, min(15, count), max(2, sky_count // 2), min(8, sky_count))
        return cls(count, min(4, count), 0, min(8, 2 * max(1, sky_count // 8)))


@dataclass(frozen=True)
class RealSkyData:
    """Observed skies, a reference map of the target on each, and simulations to compare with."""

    skies: Sequence[SkyMaps]
    reference_maps: Sequence[np.ndarray] | None
    simulations: Mapping[str, SkySimulation]


@dataclass(frozen=True)
class ValidationSuite:
    """Everything that `run_suite` needs apart from the test skies.

    Attributes
    ----------
    baselines
        Separators by name. They must include the needlet ILC.
    first_sky_index
        The index of the first robustness sky. The patches in the Galactic plane follow them.
    correction
        The bandpower bias correction to test, or the reason why none could be fitted.
    training_statistics
        The model's OOD reference: input statistics of training skies, as ``(sky, channel)``.
    """

    sky_factory: SkyFactory
    method_under_test: MethodUnderTest
    baselines: Mapping[str, Separator]
    sample_counts: SampleCounts
    first_sky_index: int
    correction: BiasCorrection | str | None = None
    training_statistics: Sequence[Sequence[float]] = ()
    real_data: RealSkyData | None = None


@dataclass(frozen=True)
class SuiteResult:
    """The metrics of a validation, and the maps that its report shows.

    Attributes
    ----------
    numbers
        The content of ``scores.json``.
    first_test_sky, simulated
        The first test sky with its true map, and the same sky with each method's result.
    real
        The first real sky with each method's result, if real maps were given.
    """

    task: ValidationTask
    numbers: dict[str, Any]
    first_test_sky: LabeledSky
    simulated: InjectionBackground
    real: InjectionBackground | None


class _SuiteRun:
    """The stages of one run. Each adds to `metrics`, and to `estimates` for the checks."""

    def __init__(self, suite: ValidationSuite) -> None:
        self.suite, self.task = suite, suite.sky_factory.task
        self.tested_name = suite.method_under_test.name
        self.separators = {self.tested_name: suite.method_under_test.separator} | {
            name: baseline for name, baseline in suite.baselines.items() if name != self.tested_name
        }
        # The tests that need further skies or injections run only these two.
        self.tested_and_nilc = {name: self.separators[name] for name in (self.tested_name, NILC)}
        self.comparison = MethodComparison(self.task)
        self.metrics: dict[str, Any] = {"signal": self.task.target, "subject": self.tested_name}
        self.estimates: dict[str, Mapping[str, Estimate]] = {}
        # The first few test skies, and the same skies with their results.
        self.labeled_skies: list[LabeledSky] = []
        self.backgrounds: list[InjectionBackground] = []

    def compare_methods(self, cases: Iterable[ValidationCase]) -> None:
        """Score every method on the test skies, and check the bandpowers."""
        suite, factory, comparison = self.suite, self.suite.sky_factory, self.comparison
        rng, bandpower_check = np.random.default_rng(0), None
        problem = suite.correction if isinstance(suite.correction, str) else None
        if isinstance(suite.correction, BiasCorrection):
            bandpower_check = BandpowerCheck(self.task, suite.method_under_test, suite.correction)
        for case in cases:
            sky, index = factory.prepare_sky(case.labeled_sky.sky), case.sky_index
            labeled_sky = LabeledSky(sky, case.labeled_sky.truth)
            results = _separate_sky(sky, self.separators).results
            results = {**results, **case.external_results}
            floor = None if index is None else factory.compute_noise_floor(index, sky.geometry)
            comparison.add_sky(labeled_sky, results, floor)
            if bandpower_check is not None and problem is None:
                lmax = sky.geometry.lmax
                theory_cl = None if index is None else factory.simulator.compute_cmb_cl(index, lmax)
                try:
                    bandpower_check.add_sky(labeled_sky, results[self.tested_name], theory_cl)
                except InsufficientSkyError as error:
                    problem = str(error)
            if len(self.backgrounds) < suite.sample_counts.backgrounds:
                self.labeled_skies.append(labeled_sky)
                self.backgrounds.append(background := InjectionBackground(sky, results))
                comparison.update_last_scores(
                    measure_overall_responses(self.task, self.separators, background, rng)
                )
        self._add_galactic_plane_patches()

        self.metrics |= comparison.summarize_scores() | {
            "others": list(case.external_results),
            "skies": {"test": len(comparison.scores_by_sky[self.tested_name])},
            "coverage": comparison.compute_coverage(self.tested_name),
        }
        self.estimates |= comparison.compute_estimates(self.tested_name)
        if bandpower_check and not problem:
            self.metrics["bandpowers"] = bandpower_check.summarize_bandpowers()
            self.estimates |= bandpower_check.compute_estimates()
        elif self.task.target == "cmb":
            self.metrics["bandpowers"] = {"problem": problem}
            self.estimates |= {"bandpower_bias": {}, "bandpower_errors": {}}

    def _add_galactic_plane_patches(self) -> None:
        factory, counts = self.suite.sky_factory, self.suite.sample_counts
        first_index = self.suite.first_sky_index + counts.robustness
        for index in range(first_index, first_index + counts.galactic_plane):
            labeled_sky = factory.simulate_sky(index, grid=factory.draw_grid(index, in_plane=True))
            sky, results = _separate_sky(labeled_sky.sky, self.separators)
            floor = factory.compute_noise_floor(index, sky.geometry)
            self.comparison.add_sky(labeled_sky, results, floor, latitudes_only=True)

    def test_cluster_photometry(self) -> None:
        """Measure the pulls of injected clusters' Y, if the target is y."""
        self.metrics["cluster_y"] = None
        if self.task.target == "y":
            true_maps = [labeled_sky.truth for labeled_sky in self.labeled_skies]
            self.metrics["cluster_y"], estimates = measure_cluster_errors(
                self.task, self.separators[self.tested_name], self.backgrounds, true_maps
            )
            self.estimates |= estimates

    def test_robustness(self, *, progress: bool) -> None:
        """Run the robustness tests and the null test."""
        first_index = self.suite.first_sky_index
        indices = range(first_index, first_index + self.suite.sample_counts.robustness)
        cases = list(itertools.product(list_variants(self.task), indices))
        self.metrics["stress"], estimates = run_robustness_tests(
            self.suite.sky_factory,
            self.tested_and_nilc,
            {name: self.comparison.get_slope(name) for name in self.tested_and_nilc},
            tqdm(cases, "Robustness tests", unit="sky", disable=not progress),
        )
        self.estimates |= estimates

    def test_real_skies(self, real_data: RealSkyData) -> list[InjectionBackground]:
        """Run the tests on real maps, and return the real skies with their results."""
        suite, task, references = self.suite, self.task, real_data.reference_maps
        backgrounds = [_separate_sky(sky, self.tested_and_nilc) for sky in real_data.skies]
        separations = [results[self.tested_name] for _, results in backgrounds]
        sky_count = suite.sample_counts.robustness * (2 if task.target == "y" else 1)
        ood = summarize_ood_score(separations, suite.training_statistics)
        self.metrics["hosts"], self.metrics["likeness"] = "real", ood
        self.metrics["real"] = summarize_real_sky(task, backgrounds, references)
        self.metrics["simulations"] = rank_simulations(
            task, suite.method_under_test, backgrounds, references, real_data.simulations, sky_count
        )
        if self.tested_name == NETWORK:
            self.estimates["ood"] = _build_ood_estimate(ood)
        return backgrounds

    def test_response(self, backgrounds: Sequence[InjectionBackground]) -> None:
        """Measure the response to injected signals."""
        self.metrics["response"], estimates = measure_responses(
            self.task, self.tested_and_nilc, backgrounds
        )
        self.estimates |= estimates

    def test_source_leakage(self, backgrounds: Sequence[InjectionBackground]) -> None:
        """Measure the leakage of injected point sources."""
        scores, key = self.metrics["scores"], "rms" + self.task.unit_suffix
        residual_rms = {name: scores[name][key]["mean"] for name in self.tested_and_nilc}
        self.metrics["sources"], estimates = measure_source_leakage(
            self.task, self.tested_and_nilc, backgrounds, residual_rms
        )
        self.estimates |= estimates


def run_suite(
    suite: ValidationSuite, cases: Iterable[ValidationCase], case_count: int, *, progress: bool
) -> SuiteResult:
    """Run every test of the suite, and compute the verdict.

    Parameters
    ----------
    cases
        The test skies, which are iterated once. There must be at least one.
    case_count
        Their number, for the progress bar.
    """
    run, counts, real_data = _SuiteRun(suite), suite.sample_counts, suite.real_data
    run.compare_methods(tqdm(cases, "Test skies", case_count, unit="sky", disable=not progress))
    run.metrics["effort"] = dict(zip(_STORED_COUNT_KEYS, counts, strict=True))
    run.test_cluster_photometry()
    run.test_robustness(progress=progress)

    run.metrics |= {"hosts": "simulated", "real": None, "likeness": None, "simulations": None}
    backgrounds, step_count = run.backgrounds, 2 + (real_data is not None)
    with tqdm(desc="Signal injection", total=step_count, unit="step", disable=not progress) as bar:
        if real_data is not None:
            backgrounds = run.test_real_skies(real_data)
            bar.update()
        repeated = list(itertools.islice(itertools.cycle(backgrounds), counts.backgrounds))
        run.test_response(repeated)
        bar.update()
        run.test_source_leakage(repeated)
        bar.update()
    verdict = compute_verdict(run.metrics, run.estimates)
    metrics = _convert_to_json({"verdict": verdict, **run.metrics})
    real = None if real_data is None else backgrounds[0]
    return SuiteResult(run.task, metrics, run.labeled_skies[0], run.backgrounds[0], real)


def _separate_sky(sky: SkyMaps, separators: Mapping[str, Separator]) -> InjectionBackground:
    return InjectionBackground(sky, {name: separate(sky) for name, separate in separators.items()})


def _build_ood_estimate(ood_summary: Mapping[str, Any] | None) -> dict[str, Estimate]:
    """Build the OOD estimate. It describes the given maps, so it has no sampling error."""
    if ood_summary is None:
        return {}
    ratio = ood_summary["factor"] / ood_summary["limit"]
    return {"": Estimate(ratio, 0, ratio, ratio, 1)}


def _convert_to_json(value: Any) -> Any:
    """Convert to built-in types, with None for NaN and infinity, which JSON lacks."""
    if isinstance(value, Mapping):
        return {key: _convert_to_json(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_json(entry) for entry in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
