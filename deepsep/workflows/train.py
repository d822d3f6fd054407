"""`deepsep train`: write the dataset, train a method, test the model and write the report."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from threadpoolctl import threadpool_limits

from deepsep.datasets.migration import plan_for_directory
from deepsep.datasets.patches import PatchDatasetPlan, plan_patches
from deepsep.datasets.skies import DatasetPlan, plan_skies
from deepsep.io.atomic_writes import write_text_atomically
from deepsep.io.run_directory import RUN_FILE, RunRecord, check_same_run, claim_run_directory
from deepsep.io.training_config import load_cmb_config, load_sz_config
from deepsep.methods.base import Method, check_band_beams
from deepsep.methods.model import Model
from deepsep.methods.registry import find_configured_method
from deepsep.options.keywords import accept_options
from deepsep.options.runs import TrainCmbOptions, TrainSzOptions
from deepsep.options.training import CmbTrainingConfig, SzTrainingConfig
from deepsep.runtime.errors import InputError
from deepsep.runtime.sharding import get_worker_shard
from deepsep.validation.resources import check_training_resources

if TYPE_CHECKING:
    from deepsep.methods.training import TrainingRun
    from deepsep.training.backends.base import TrainingBackend
    from deepsep.validation.suite import SuiteResult

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingResult:
    """The result of `train_cmb` or `train_sz`.

    Attributes
    ----------
    model
        The trained model, as saved in `<out>/model`.
    scores
        The test scores, indexed as `scores[method][metric]["mean"]`.
    report
        The path of `report.html`.
    validation
        The full result of the validation suite.
    """

    model: Model
    scores: dict[str, dict[str, dict[str, float]]]
    report: Path
    validation: SuiteResult


@accept_options(TrainCmbOptions)
def train_cmb(options: TrainCmbOptions) -> TrainingResult:
    """Train a CMB model, and write `model`, `report.html` and `scores.json` in the directory `out`.

    Keywords override the keys in the file `config`, which override the preset. A second call with
    the same directory and configuration resumes the run. With several workers, all but the chief
    exit when training ends.
    """
    config = load_cmb_config(options.config, get_worker_shard().count, **options.overrides)
    method, output_directory = find_configured_method(config.design, "cmb"), Path(options.out)
    plan = plan_for_directory(plan_skies, config, output_directory)
    method.check_example_count(config, plan.counts["train"])
    return _run_training(method, config, plan, output_directory, progress=options.progress)


@accept_options(TrainSzOptions)
def train_sz(options: TrainSzOptions) -> TrainingResult:
    """Train a Compton-y model. Its outputs and its resumption are those of `train_cmb`."""
    config = load_sz_config(options.config, get_worker_shard().count, **options.overrides)
    method, output_directory = find_configured_method(config.design, "y"), Path(options.out)
    plan = plan_for_directory(plan_patches, config, output_directory)
    pair_count = min(plan.count_pairs("train", y_map_names) for y_map_names, _ in plan.folds)
    method.check_example_count(config, config.crops * pair_count)
    return _run_training(method, config, plan, output_directory, progress=options.progress)


def _run_training(
    method: Method,
    config: CmbTrainingConfig | SzTrainingConfig,
    plan: DatasetPlan | PatchDatasetPlan,
    output_directory: Path,
    *,
    progress: bool,
) -> TrainingResult:
    sky_plan = plan.backgrounds if isinstance(plan, PatchDatasetPlan) else plan
    instrument, grid = sky_plan.instrument, sky_plan.grid
    check_band_beams(method, instrument, grid)
    record_directory = output_directory / "records"
    record_bytes = plan.estimate_missing_bytes(record_directory)
    check_training_resources(method, config, sky_plan, record_bytes, output_directory)
    progress = progress and get_worker_shard().index == 0
    with _start_run(
        output_directory, RunRecord(settings=config, skies_digest=plan.digest)
    ) as backend:
        # These modules load Keras, so they are imported after all checks have passed.
        from deepsep.datasets.run_dataset import write_dataset
        from deepsep.methods.training import TrainingRun
        from deepsep.training.workers import wait_for_workers

        log.info(
            "Training for %s, bands %s, at %s and %.4g arcmin, in %s.",
            *(instrument.name, " ".join(instrument.band_names)),
            *(grid.geometry, grid.fwhm_arcmin, output_directory),
        )
        dataset = write_dataset(config, plan, record_directory, progress=progress)
        wait_for_workers(backend)
        run = TrainingRun(config, dataset, backend, output_directory, progress)
        return _train_and_report(method, run)


@contextmanager
def _start_run(output_directory: Path, record: RunRecord) -> Iterator[TrainingBackend]:
    """Lock the directory on the chief before Keras loads, then check each worker's `record`."""
    is_chief = get_worker_shard().index == 0
    with claim_run_directory(output_directory, record) if is_chief else nullcontext():
        from deepsep.training.backends import create_backend, translate_backend_errors
        from deepsep.training.workers import wait_for_workers

        # NumPy's idle BLAS threads spin, and would take half of the cores from TensorFlow.
        with threadpool_limits(1, "blas"), translate_backend_errors():
            backend = create_backend(record.settings.replicas)
            wait_for_workers(backend)
            if not (output_directory / RUN_FILE).exists():
                raise InputError(
                    f"The chief worker's {RUN_FILE} is not in {output_directory}. All workers must "
                    "share that directory."
                )
            check_same_run(output_directory, record)
            yield backend


def _train_and_report(method: Method, run: TrainingRun) -> TrainingResult:
    from deepsep.datasets.records import identify_damaged_shards
    from deepsep.report.card import CARD_FILE, render_model_card
    from deepsep.report.validation import write_validation_files
    from deepsep.validation.training_run import calibrate_model, evaluate_outcome

    dataset, model_directory = run.dataset, run.output_directory / "model"
    with identify_damaged_shards(*dataset.record_sets):
        outcome = method.train_model(run)
    model, configuration = outcome.model, outcome.model.metadata.configuration
    correction = calibrate_model(model, dataset, progress=run.progress)
    model.save(model_directory)
    validation = evaluate_outcome(outcome, dataset, correction, progress=run.progress)
    report_path = write_validation_files(run.output_directory, validation, configuration)
    card = render_model_card(validation.numbers, dataset.instrument, dataset.grid, configuration)
    write_text_atomically(model_directory / CARD_FILE, card)
    return TrainingResult(model, validation.numbers["scores"], report_path, validation)
