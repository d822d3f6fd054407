"""The training recipe of Pratt et al. (2025): one network per size, curriculum and fold."""

import itertools
import logging
from pathlib import Path
from typing import Any, Literal, NamedTuple

import keras
import numpy as np
from keras.optimizers.schedules import PiecewiseConstantDecay

from deepsep.datasets.batches import Batches, Encoder
from deepsep.datasets.run_dataset import Fold, SzDataset
from deepsep.io.npz import read_arrays, write_arrays
from deepsep.io.versions import VersionedRecord
from deepsep.methods.model import load
from deepsep.methods.sampling import DropoutSampler
from deepsep.methods.szu import curriculum
from deepsep.methods.szu.features import SzuScaling, subtract_median
from deepsep.methods.training import TrainingOutcome, TrainingRun, fit_ood_reference
from deepsep.networks import szu
from deepsep.options.training import SzTrainingConfig
from deepsep.sky.binned_statistics import (
    BinStatistics,
    measure_superposition_bias,
    summarize_amplitude_classes,
    summarize_folds,
)
from deepsep.sky.maps import SCALED_Y_UNIT, LabeledSky
from deepsep.training.backends.base import TrainingBackend
from deepsep.training.checkpoints import EpochLosses
from deepsep.training.steps import TrainStep
from deepsep.training.trainer import TrainingSchedule
from deepsep.training.workers import is_chief, wait_for_workers

log = logging.getLogger(__name__)

type NetworkSize = Literal["small", "large"]

_SUPERPOSITION_PATCH_COUNT = 101  # which gives 10,100 ordered pairs


class _EpochScores(VersionedRecord):
    """An epoch's errors on the validation crops by amplitude class, stored with its weights."""

    classes: dict[str, BinStatistics]


class _Candidate(NamedTuple):
    """The training of one size, curriculum and fold."""

    directory: Path
    history: list[EpochLosses]
    scores_by_epoch: list[dict[str, BinStatistics]]
    epoch_index: int


def build_train_step(
    config: SzTrainingConfig,
    backend: TrainingBackend,
    *,
    channel_count: int,
    steps_per_epoch: int,
    size: NetworkSize = "small",
) -> TrainStep:
    """Initialize SZU with Adam, gradient clipping at norm 1 and the curriculum loss.

    The learning rate is halved after half of the epochs: at epoch 30 of the paper's 60.
    """
    keras.utils.set_random_seed(config.seed)
    last_full_rate_step = -(-config.epochs // 2) * steps_per_epoch - 1
    with backend.enter_variable_scope():
        rates = [config.learning_rate, config.learning_rate / 2]
        learning_rate = PiecewiseConstantDecay([last_full_rate_step], rates)
        optimizer = keras.optimizers.Adam(learning_rate, beta_1=0.99, beta_2=0.999, epsilon=1e-8)
        network = szu(channel_count, size)
        return TrainStep(backend, network, optimizer, curriculum.MASKED_MAE_LOSS, clip_norm=1.0)


def train_model(run: TrainingRun) -> TrainingOutcome:
    """Cross-validate every size and start threshold, and return the best one's first fold.

    The outcome's studies are the paper's cross-validation table and its superposition test.
    """
    assert isinstance(run.dataset, SzDataset)
    config, folds = run.dataset.config, run.dataset.folds
    training = folds[0].training
    scaling = SzuScaling.from_backgrounds(training.backgrounds.read_splits(training.split))
    if config.accumulate > 1:
        log.info(
            "Each batch is split into %d micro-batches, so batch normalization sees %d crops.",
            *(config.accumulate, config.batch // config.accumulate),
        )
    table: list[dict[str, Any]] = []
    first_fold_candidates = []
    for size, start_threshold in itertools.product(config.sizes, config.start_thresholds):
        candidates = []
        for number, fold in enumerate(folds, 1):
            name = f"{size}-{start_threshold:g}-fold{number}"
            log.info(
                "SZU %s, start threshold %g, fold %d of %d.",
                *(size, start_threshold, number, len(folds)),
            )
            candidates.append(_train_candidate(run, scaling, name, fold, size, start_threshold))
        first_fold_candidates.append(candidates[0])
        table.append({
            "size": size,
            "start_threshold": start_threshold,
            "chosen_epochs": [candidate.epoch_index + 1 for candidate in candidates],
            "by_epoch": [candidate.scores_by_epoch for candidate in candidates],
            **summarize_folds([c.scores_by_epoch[c.epoch_index] for c in candidates]),
        })  # fmt: skip
    run.release_workers()
    best = first_fold_candidates[curriculum.select_by_rank_sum([row["median"] for row in table])]
    crops = itertools.islice(training.iterate_skies(config.crop), _SUPERPOSITION_PATCH_COUNT)
    studies = {
        "cross_validation": table,
        "superposition": measure_superposition_bias([crop.truth / SCALED_Y_UNIT for crop in crops]),
        "candidate": best.directory.name,
    }
    model = load(best.directory)
    fit_ood_reference(model, training.iterate_skies(training.side_pixels))
    return TrainingOutcome(model, best.history, best.epoch_index, studies)


def _build_masking_encoder(scaling: SzuScaling, threshold: float) -> Encoder:
    def encode_example(labeled: LabeledSky) -> tuple[np.ndarray, np.ndarray]:
        inputs, labels = scaling.encode_example(labeled)
        return inputs, curriculum.mask_targets_below_threshold(labels, threshold)

    return Encoder(encode_example, scaling.channel_count)


def _train_candidate(
    run: TrainingRun,
    scaling: SzuScaling,
    name: str,
    fold: Fold,
    size: NetworkSize,
    start_threshold: float,
) -> _Candidate:
    """Train in `candidates/<name>`, and save the epoch with the lowest rank sum as its model."""
    config, directory = run.config, run.output_directory / "candidates" / name
    assert isinstance(config, SzTrainingConfig)
    steps_per_epoch = config.count_steps_per_epoch(len(fold.training))
    train_step = build_train_step(
        config,
        run.backend,
        channel_count=scaling.channel_count,
        steps_per_epoch=steps_per_epoch,
        size=size,
    )
    network, sampler = train_step.network, DropoutSampler(train_step.network)
    unmasked_crops, masked_crops = (
        fold.validation.build_validation_batches(encoder, side_pixels=config.crop)
        for encoder in (
            Encoder(scaling.encode_example, scaling.channel_count),
            _build_masking_encoder(scaling, curriculum.MIN_THRESHOLD),
        )
    )
    epoch_paths = [directory / "epochs" / f"{epoch + 1:03d}.npz" for epoch in range(config.epochs)]

    def build_batches(epoch: int, completed_steps: int) -> Batches:
        threshold = curriculum.compute_threshold(start_threshold, epoch)
        encoder = _build_masking_encoder(scaling, threshold)
        return fold.training.build_training_batches(encoder, config, epoch, completed_steps)

    def save_epoch(epoch: int) -> None:
        pairs = (
            (subtract_median(sampler.predict_example(np.asarray(inputs)[0])), np.asarray(labels)[0])
            for inputs, labels in unmasked_crops
        )
        scores = _EpochScores(classes=summarize_amplitude_classes(pairs))
        write_arrays(epoch_paths[epoch], scores, network.get_weights())

    schedule = TrainingSchedule(
        config.epochs, steps_per_epoch, build_batches, masked_crops, save_epoch, config.accumulate
    )
    history = run.train_network(train_step, schedule, directory)
    wait_for_workers(run.backend)
    scores_by_epoch = [read_arrays(path, _EpochScores)[0].classes for path in epoch_paths]
    epoch_index = curriculum.select_by_rank_sum(scores_by_epoch)
    network.set_weights(read_arrays(epoch_paths[epoch_index], _EpochScores)[1])
    if is_chief():
        configuration = config.dump_effective_keys() | {"candidate": name}
        run.build_model(scaling, network, configuration=configuration).save(directory / "model")
    keras.backend.clear_session()
    return _Candidate(directory, history, scores_by_epoch, epoch_index)
