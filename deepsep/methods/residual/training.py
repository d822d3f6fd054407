"""The training recipe of the residual method, which is the same for the CMB and for y."""

from functools import partial

import keras
import numpy as np
from keras.optimizers.schedules import CosineDecay

from deepsep.datasets.run_dataset import SkySource
from deepsep.io.atomic_writes import write_text_atomically
from deepsep.methods.ood import OOD_REFERENCE_COUNT, round_statistics
from deepsep.methods.residual.calibration import fit_sigma_calibration
from deepsep.methods.residual.examples import PixelExamples, sample_examples
from deepsep.methods.residual.features import MAX_VALIDATION_PIXEL_COUNT, ResidualScaling
from deepsep.methods.sampling import DropoutSampler
from deepsep.methods.storage import Calibration
from deepsep.methods.training import TrainingOutcome, TrainingRun
from deepsep.networks import build_residual_network
from deepsep.options.training import TrainingConfig
from deepsep.training.backends.base import TrainingBackend
from deepsep.training.loss import Loss, gaussian_loss
from deepsep.training.steps import TrainStep
from deepsep.training.trainer import TrainingSchedule
from deepsep.training.workers import is_chief, wait_for_workers

# The prior's covariances converge with this many skies, or with fewer that have this many pixels.
_PRIOR_SKY_COUNT, _PRIOR_PIXEL_COUNT = 150, 5 * 10**7

# A least-squares fit leaves part of the halos' own emission in the map, which biases y low by 1 to
# 2 %. Adding this fraction of the true y to the label, saturating at this many residual rms, makes
# the network remove all of it. The response is unchanged, since the signal-free maps contain no y.
_HALO_LABEL_FRACTION, _HALO_SATURATION = 0.7, 5.0

_CALIBRATION_SAMPLE_COUNT = 4


def build_train_step(
    config: TrainingConfig,
    backend: TrainingBackend,
    *,
    channel_count: int,
    steps_per_epoch: int,
    dropout_sky_count: int | None,
) -> TrainStep:
    """Initialize the per-pixel network with Adam, a linear warm-up and a cosine decay.

    `dropout_sky_count` is the number of training skies, which scales the concrete dropout
    regularizers, or None for a network without dropout.
    """
    keras.utils.set_random_seed(config.seed)
    step_count = config.epochs * steps_per_epoch
    warmup_step_count = step_count // 30
    learning_rate = CosineDecay(
        config.learning_rate / 20,
        decay_steps=step_count - warmup_step_count,
        alpha=0.01,
        warmup_target=config.learning_rate,
        warmup_steps=warmup_step_count,
    )
    with backend.enter_variable_scope():
        network = build_residual_network(
            channel_count,
            feature_count=config.features,
            layer_count=config.layers,
            dropout_sky_count=dropout_sky_count,
        )
        optimizer = keras.optimizers.Adam(learning_rate, beta_2=0.99)
        return TrainStep(backend, network, optimizer, Loss(gaussian_loss), clip_norm=1.0)


def train_model(run: TrainingRun) -> TrainingOutcome:
    """Fit the prior, sample pixels, train the network and calibrate its sigma."""
    config, dataset = run.config, run.dataset
    source = dataset.open_split("train")
    scaling = _fit_scaling(run, source.pixel_count)
    training = _sample_split(run, scaling, source, config.pixels, "Training pixels")
    validation = _sample_split(
        run,
        scaling,
        dataset.open_split("validation"),
        min(config.pixels, MAX_VALIDATION_PIXEL_COUNT),
        "Validation pixels",
    )
    if dataset.has_correlated_emission:
        saturated = np.tanh(training.true_values / _HALO_SATURATION)
        training.labels[:] += _HALO_LABEL_FRACTION * _HALO_SATURATION * saturated
    steps_per_epoch = training.count_steps(config.batch)
    train_step = build_train_step(
        config,
        run.backend,
        channel_count=scaling.channel_count,
        steps_per_epoch=steps_per_epoch,
        dropout_sky_count=source.sky_count if dataset.target == "cmb" else None,
    )
    schedule = TrainingSchedule(
        config.epochs,
        steps_per_epoch,
        partial(training.build_training_batches, config),
        validation.build_validation_batches(),
        micro_batches_per_step=config.accumulate,
    )
    history = run.train_network(train_step, schedule)
    run.release_workers()
    scale, growth = fit_sigma_calibration(*_measure_errors(train_step.network, validation))
    model = run.build_model(scaling, train_step.network, sigma_scale=scale, sigma_growth=growth)
    stride = -(-len(training.input_statistics) // OOD_REFERENCE_COUNT[dataset.target]) or 1
    model.calibration = Calibration(
        input_statistics=round_statistics(training.input_statistics[::stride])
    )
    return TrainingOutcome(model, history)


def _fit_scaling(run: TrainingRun, sky_pixel_count: int) -> ResidualScaling:
    """Fit on the chief and share the result through a file, since hosts may round differently."""
    dataset, path = run.dataset, run.output_directory / "examples" / "design.json"
    if is_chief():
        sky_count = int(np.clip(_PRIOR_PIXEL_COUNT // sky_pixel_count, 4, _PRIOR_SKY_COUNT))
        scaling = ResidualScaling.from_skies(
            dataset.select_training_skies(sky_count),
            dataset.instrument,
            dataset.target,
            adaptive=run.config.adaptive,
        )
        write_text_atomically(path, scaling.model_dump_json())
    wait_for_workers(run.backend)
    return ResidualScaling.model_validate_json(path.read_bytes())


def _sample_split(
    run: TrainingRun, scaling: ResidualScaling, source: SkySource, pixel_count: int, label: str
) -> PixelExamples:
    return sample_examples(
        scaling,
        run.dataset.target,
        source,
        run.output_directory / "examples",
        pixels_per_sky=min(source.pixel_count, -(-pixel_count // source.sky_count)),
        seed=run.config.seed,
        barrier=partial(wait_for_workers, run.backend),
        progress_label=label,
        progress=run.progress,
    )


def _measure_errors(network: keras.Model, examples: PixelExamples) -> tuple[np.ndarray, np.ndarray]:
    """Return the network's error and its total predicted sigma for each pixel."""
    sampler, sample_count = DropoutSampler(network), _CALIBRATION_SAMPLE_COUNT
    errors, sigmas = [], []
    for batch_index, (inputs, labels) in enumerate(examples.build_validation_batches()):
        mean, *variances = sampler.compute_moments(
            np.asarray(inputs), sample_count=sample_count, seed=0, step=sample_count * batch_index
        )
        errors.append(mean - np.asarray(labels))
        sigmas.append(np.sqrt(sum(variances)))
    return np.ravel(errors), np.ravel(sigmas)
