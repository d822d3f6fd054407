"""The evaluation that ends a training run: the bias correction, and the test of the new model."""

import itertools
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from tqdm import tqdm

from deepsep.ilc.nilc import NilcConfig
from deepsep.methods.model import Model
from deepsep.sky.maps import LabeledSky
from deepsep.spectra.correction import BiasCorrection
from deepsep.validation.bandpowers import try_fit_correction
from deepsep.validation.baselines import run_needlet_ilc, tune_baselines
from deepsep.validation.sky_factory import FIRST_ROBUSTNESS_SKY_INDEX, ValidationCase
from deepsep.validation.suite import (
    QUICK_SKY_COUNT,
    SampleCounts,
    SuiteResult,
    ValidationSuite,
    run_suite,
)
from deepsep.validation.trained_model import build_sky_factory, build_task, wrap_model

if TYPE_CHECKING:
    from deepsep.datasets.run_dataset import Dataset
    from deepsep.methods.training import TrainingOutcome


def calibrate_model(
    model: Model, dataset: Dataset, *, progress: bool
) -> BiasCorrection | str | None:
    """Fit the bandpower bias correction to the validation skies, and add it to `model.calibration`.

    Returns the correction, the reason why it could not be fitted, or None for a y model.
    """
    if dataset.target != "cmb":
        return None
    source = dataset.open_split("validation")
    skies = tqdm(
        source.skies, "Bias correction", source.sky_count, unit="sky", disable=not progress
    )
    procedure = model.traits.bias_correction
    correction = try_fit_correction(build_task(model), wrap_model(model), skies, procedure)
    if isinstance(correction, BiasCorrection):
        model.calibration = model.calibration.model_copy(update={"correction": correction})
    return correction


def evaluate_outcome(
    outcome: TrainingOutcome,
    dataset: Dataset,
    correction: BiasCorrection | str | None,
    *,
    progress: bool,
) -> SuiteResult:
    """Run the validation suite on the test split, and add the training history to its numbers."""
    model, history = outcome.model, outcome.history
    cases = itertools.starmap(ValidationCase, dataset.iterate_test_skies())
    suite = _build_suite(model, dataset, correction)
    result = run_suite(suite, cases, dataset.test_sky_count, progress=progress)
    epoch_index = outcome.epoch_index
    if epoch_index is None:
        epoch_index = int(np.argmin([epoch.validation_loss for epoch in history]))
    result.numbers.update(
        label=f"The {model.traits.config_design} network",
        skies={
            "train": dataset.open_split("train").sky_count,
            "validation": dataset.open_split("validation").sky_count,
            **result.numbers["skies"],
        },
        history=[epoch._asdict() for epoch in history],
        epoch=1 + epoch_index,
        **outcome.studies,
    )
    return result


def _build_suite(
    model: Model, dataset: Dataset, correction: BiasCorrection | str | None
) -> ValidationSuite:
    task, sky_factory = build_task(model), build_sky_factory(model, dataset.simulator)
    counts = SampleCounts.from_test_sky_count(task, min(dataset.test_sky_count, QUICK_SKY_COUNT))
    tuning_skies = (
        LabeledSky(sky_factory.prepare_sky(labeled.sky), labeled.truth)
        for labeled in itertools.islice(dataset.iterate_validation_skies(), counts.tuning)
    )
    can_shrink_signal = not model.traits.preserves_signal
    baselines = tune_baselines(task, tuning_skies, include_wiener=can_shrink_signal)
    baselines |= model.build_baselines()
    if task.target == "y" and can_shrink_signal:  # the baseline of Pratt et al. (2025)
        baselines["Paper's NILC"] = partial(run_needlet_ilc, task, NilcConfig(preset="paper"))
    return ValidationSuite(
        sky_factory, wrap_model(model), baselines, counts, FIRST_ROBUSTNESS_SKY_INDEX, correction
    )
