"""The training recipe of Petroff et al. (2020): network, optimizer and batches of full skies."""

from functools import partial

import keras

from deepsep.datasets.batches import Encoder, build_training_batches, build_validation_batches
from deepsep.datasets.run_dataset import CmbDataset
from deepsep.methods.petroff.features import PetroffScaling
from deepsep.methods.training import TrainingOutcome, TrainingRun, fit_ood_reference
from deepsep.networks import sphere_unet
from deepsep.options.training import CmbTrainingConfig
from deepsep.training.backends.base import TrainingBackend
from deepsep.training.loss import Loss, gaussian_loss
from deepsep.training.steps import TrainStep
from deepsep.training.trainer import TrainingSchedule


def build_train_step(
    config: CmbTrainingConfig, backend: TrainingBackend, *, channel_count: int, sky_count: int
) -> TrainStep:
    """Initialize the U-Net with AMSGrad and the Gaussian negative log likelihood.

    `sky_count` is the number of training skies, which scales the concrete dropout regularizers.
    """
    keras.utils.set_random_seed(config.seed)
    with backend.enter_variable_scope():
        network = sphere_unet(config.nside, channel_count, skies=sky_count)
        optimizer = keras.optimizers.Adam(config.learning_rate, amsgrad=True)
        return TrainStep(backend, network, optimizer, Loss(gaussian_loss))


def train_model(run: TrainingRun) -> TrainingOutcome:
    """Fit the scaling to the training skies, and train the network on them."""
    assert isinstance(run.dataset, CmbDataset)
    config, records = run.dataset.config, run.dataset.records
    scaling = PetroffScaling.from_skies(records.read_splits("train"))
    encoder = Encoder(scaling.encode_example, scaling.channel_count)
    sky_count = records.index.counts["train"]
    train_step = build_train_step(
        config, run.backend, channel_count=scaling.channel_count, sky_count=sky_count
    )
    schedule = TrainingSchedule(
        config.epochs,
        sky_count // config.batch,
        partial(build_training_batches, records, encoder, config),
        build_validation_batches(records, encoder),
        micro_batches_per_step=config.accumulate,
    )
    history = run.train_network(train_step, schedule)
    run.release_workers()
    model = run.build_model(scaling, train_step.network)
    fit_ood_reference(model, records.read_splits("train"))
    return TrainingOutcome(model, history)
