"""The training loop and its backend: data parallelism, resumption and error reports."""

import signal

import keras
import numpy as np
import pytest
import tensorflow as tf

from deepsep.methods.szu.curriculum import MASKED_MAE_LOSS
from deepsep.networks import set_dropout_seed, sphere_unet
from deepsep.networks.blocks import Block
from deepsep.runtime.errors import InputError
from deepsep.training import trainer
from deepsep.training.backends import create_backend
from deepsep.training.checkpoints import restore_checkpoint
from deepsep.training.loss import Loss, gaussian_loss
from deepsep.training.steps import TrainStep
from deepsep.training.trainer import TrainingSchedule, train_network

INPUTS = np.random.default_rng(0).normal(size=(4, 12, 2)).astype("float32")
BATCHES = tf.data.Dataset.from_tensors((INPUTS, 3 * INPUTS[..., 0]))


def build_train_step(
    build_network=lambda: sphere_unet(1, 2, skies=10),
    loss=None,
    *,
    replica_count=1,
    clip_norm=None,
    use_adam=False,
):
    backend = create_backend(replica_count)
    keras.utils.set_random_seed(0)
    with backend.enter_variable_scope():
        network = build_network()
        optimizer = keras.optimizers.Adam(0.01) if use_adam else keras.optimizers.SGD(0.1)
    return TrainStep(backend, network, optimizer, loss or Loss(gaussian_loss), clip_norm)


def run_training(train_step, schedule, run_directory):
    return train_network(train_step, schedule, run_directory, seed=0, progress=False)


def build_remaining_batches(epoch, completed_steps):
    return BATCHES.repeat(3 - completed_steps)


def flatten_weights(train_step):
    return np.concatenate([weights.ravel() for weights in train_step.network.get_weights()])


def compute_update(train_step, micro_batches):
    """Return the change of the flattened weights in one step, followed by the step's loss."""
    set_dropout_seed(train_step.network, 0)
    initial_weights = flatten_weights(train_step)
    loss = train_step.train_on_batch(micro_batches)
    return np.append(flatten_weights(train_step) - initial_weights, loss)


def split_batch(batch, micro_batch_count=1):
    return zip(*(np.split(array.astype("f"), micro_batch_count) for array in batch), strict=True)


@pytest.mark.parametrize("clip_norm", [None, 0.5])
def test_two_replicas_give_same_update_as_one(clip_norm):
    expected, actual = (
        compute_update(build_train_step(replica_count=count, clip_norm=clip_norm), BATCHES)[:-1]
        for count in (1, 2)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    if clip_norm:
        assert np.linalg.norm(expected) == pytest.approx(0.05, 1e-3)
    else:
        assert np.any(expected > 0.05)


def test_gradient_accumulation_matches_full_batch_with_uneven_masks(rng):
    def build_network():
        return keras.Sequential(
            [keras.Input((4, 4)), keras.layers.Dense(4, kernel_regularizer="l2")]
        )

    batch = _, target = rng.normal(size=(2, 8, 4, 4))
    target[:2], target[2:5, 1:] = np.nan, np.nan
    expected = compute_update(build_train_step(build_network, MASKED_MAE_LOSS), split_batch(batch))
    assert np.abs(expected[:-1]).max() > 0.01
    train_step = build_train_step(build_network, MASKED_MAE_LOSS, replica_count=2)
    np.testing.assert_allclose(
        compute_update(train_step, split_batch(batch, 4)), expected, atol=1e-6
    )


def test_batch_norm_statistics_span_replicas(rng):
    def build_network():
        x = keras.Input((2, 4, 4, 3))
        return keras.Model(x, Block(8)(x))

    batch = rng.normal(size=(4, 2, 4, 4, 3)) + np.arange(4).reshape(4, 1, 1, 1, 1), np.ones(4)
    loss = Loss(lambda target, output: tf.reduce_mean(output**3, (1, 2, 3, 4)))
    actual, expected = (
        compute_update(build_train_step(build_network, loss, replica_count=n), split_batch(batch))
        for n in (2, 1)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=1e-4)


def test_run_interrupted_within_epoch_resumes_to_identical_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_SECONDS", 0)
    schedule = TrainingSchedule(2, 3, build_remaining_batches, BATCHES)
    uninterrupted, interrupted, resumed = (build_train_step(use_adam=True) for _ in range(3))
    history = run_training(uninterrupted, schedule, tmp_path / "uninterrupted")

    allowed_steps, train_on_batch = iter(range(4)), interrupted.train_on_batch

    def train_until_interrupted(micro_batches):
        next(allowed_steps)
        return train_on_batch(micro_batches)

    interrupted.train_on_batch = train_until_interrupted
    with pytest.raises(StopIteration):
        run_training(interrupted, schedule, tmp_path / "resumed")
    assert restore_checkpoint(tmp_path / "resumed/checkpoint.npz", []).step == 4
    assert run_training(resumed, schedule, tmp_path / "resumed") == history
    np.testing.assert_array_equal(flatten_weights(resumed), flatten_weights(uninterrupted))


@pytest.mark.parametrize(("factor", "cause"), [(np.nan, "contains NaN"), (1e30, "diverged")])
def test_nonfinite_loss_reports_cause_and_keeps_last_checkpoint(tmp_path, factor, cause):
    invalid_batches = BATCHES.map(lambda x, y: (x * factor, y))
    schedule = TrainingSchedule(
        2, 1, lambda epoch, _: invalid_batches if epoch else BATCHES, BATCHES
    )
    with pytest.raises(InputError, match=f"{cause}.*last finite weights, from step 1"):
        run_training(build_train_step(), schedule, tmp_path)
    state = restore_checkpoint(tmp_path / "checkpoint.npz", [])
    assert state.step == 1
    assert all(np.isfinite(weights).all() for weights in state.best_weights)


@pytest.mark.parametrize(
    ("method_name", "expected_step"), [("train_on_batch", 1), ("evaluate_batch", 3)]
)
def test_sigterm_saves_current_step_and_run_resumes(tmp_path, method_name, expected_step):
    schedule = TrainingSchedule(2, 3, build_remaining_batches, BATCHES.repeat(2))
    uninterrupted, preempted = (build_train_step(use_adam=True) for _ in range(2))
    history = run_training(uninterrupted, schedule, tmp_path / "uninterrupted")
    method, handler = getattr(preempted, method_name), signal.getsignal(signal.SIGTERM)

    def raise_sigterm_and_call(*args):
        signal.raise_signal(signal.SIGTERM)
        return method(*args)

    setattr(preempted, method_name, raise_sigterm_and_call)
    with pytest.raises(SystemExit, match="143"):
        run_training(preempted, schedule, tmp_path)
    assert signal.getsignal(signal.SIGTERM) == handler
    assert restore_checkpoint(tmp_path / "checkpoint.npz", []).step == expected_step
    setattr(preempted, method_name, method)
    preempted.network.set_weights(uninterrupted.network.get_weights())
    assert run_training(preempted, schedule, tmp_path) == history
    np.testing.assert_array_equal(flatten_weights(preempted), flatten_weights(uninterrupted))


def test_epoch_with_too_few_batches_raises(tmp_path):
    schedule = TrainingSchedule(1, 1, lambda *_: [], BATCHES)
    with pytest.raises(EOFError, match="ended before the last step"):
        run_training(build_train_step(), schedule, tmp_path)


def test_gaussian_loss_and_gradient_ignore_nan_targets():
    output = tf.Variable([[[1.0, np.log(4)], [7.0, 0.0]]], dtype="float32")
    with tf.GradientTape() as tape:
        loss = gaussian_loss(tf.constant([[3.0, np.nan]]), output)
    assert float(loss[0]) == pytest.approx(0.5 * (4 * 4 - np.log(4)))
    np.testing.assert_allclose(tape.gradient(loss, output), [[[-8, 7.5], [0, 0]]], rtol=1e-5)


def test_create_backend_rejects_more_replicas_than_devices():
    with pytest.raises(InputError, match="3 replicas"):
        create_backend(3)


def test_create_backend_rejects_unsupported_keras_backend(monkeypatch):
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    with pytest.raises(InputError, match="KERAS_BACKEND=tensorflow"):
        create_backend()
