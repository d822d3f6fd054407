"""The training loop: epochs, validation, checkpoints and preemption, for any network and loss."""

import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from deepsep.networks import set_dropout_seed
from deepsep.runtime.errors import InputError
from deepsep.training.backends.base import Batch, ScalarWriter, TrainingBackend
from deepsep.training.checkpoints import EpochLosses, restore_checkpoint, save_checkpoint
from deepsep.training.preemption import SIGTERM_EXIT_CODE, defer_sigterm
from deepsep.training.steps import TrainStep
from deepsep.training.workers import is_chief, wait_for_workers

log = logging.getLogger(__name__)

CHECKPOINT_INTERVAL_SECONDS = 60.0


@dataclass(frozen=True)
class TrainingSchedule:
    """The length of a training run and its data.

    Attributes
    ----------
    epoch_count, steps_per_epoch
        A step is one optimizer update.
    build_training_batches
        Called as ``(epoch, completed_steps)``; returns this worker's micro-batches for the rest
        of that epoch. Exact resumption requires that they depend on the arguments alone.
    validation_batches
        Iterated after each epoch. The validation loss is the unweighted mean over batches.
    on_epoch_end
        Called on the chief with the zero-based epoch, before the checkpoint that completes it.
    micro_batches_per_step
        Number of micro-batches whose gradients are accumulated in one step.
    """

    epoch_count: int
    steps_per_epoch: int
    build_training_batches: Callable[[int, int], Iterable[Batch]]
    validation_batches: Iterable[Batch]
    on_epoch_end: Callable[[int], None] = lambda epoch: None
    micro_batches_per_step: int = 1


def train_network(
    train_step: TrainStep,
    schedule: TrainingSchedule,
    run_directory: Path,
    *,
    seed: int,
    progress: bool = True,
) -> list[EpochLosses]:
    """Train a network, and leave it with the weights of the lowest validation loss.

    Every worker must call this function; only the chief writes files.

    Parameters
    ----------
    train_step, schedule
        The network with its optimizer, and the data.
    run_directory
        Receives ``checkpoint.npz`` and the TensorBoard ``logs``. Training resumes from an
        existing checkpoint, with the same result as an uninterrupted run.
    seed
        Seed of the dropout noise.
    progress
        Whether to show a progress bar.

    Returns
    -------
    list of EpochLosses
        One entry per epoch, including those before a resumption.

    Raises
    ------
    InputError
        If the loss or a weight is not finite.
    EOFError
        If an epoch has fewer micro-batches than the schedule requires.
    SystemExit
        With status 143, after saving a checkpoint, if any worker receives SIGTERM.
    """
    with (
        _open_chief_log(train_step.backend, run_directory / "logs") as write_scalar,
        defer_sigterm() as sigterm_received,
    ):
        checkpoint_path = run_directory / "checkpoint.npz"
        loop = _TrainingLoop(
            train_step, schedule, checkpoint_path, seed, sigterm_received, write_scalar
        )
        state = loop.state
        with tqdm(
            desc="Training",
            total=schedule.epoch_count * schedule.steps_per_epoch,
            initial=state.step,
            unit="step",
            disable=not progress,
        ) as progress_bar:
            while len(state.history) < schedule.epoch_count:
                loop.run_epoch(progress_bar.update)
                progress_bar.set_postfix(
                    epoch=len(state.history), validation=state.history[-1].validation_loss
                )
    train_step.network.set_weights(state.best_weights)
    return state.history


def _open_chief_log(
    backend: TrainingBackend, directory: Path
) -> AbstractContextManager[ScalarWriter]:
    return backend.open_scalar_log(directory) if is_chief() else nullcontext(lambda *_: None)


@dataclass
class _TrainingLoop:
    """The mutable state of one call to `train_network`."""

    train_step: TrainStep
    schedule: TrainingSchedule
    checkpoint_path: Path
    seed: int
    sigterm_received: threading.Event
    write_scalar: ScalarWriter

    def __post_init__(self) -> None:
        self.backend, self.network = self.train_step.backend, self.train_step.network
        self.variables = [*self.network.weights, *self.train_step.optimizer.variables]
        self.state = restore_checkpoint(self.checkpoint_path, self.variables)
        self.checkpoint_step, self.checkpoint_time = self.state.step, time.monotonic()

    def run_epoch(self, on_step_end: Callable[[], object]) -> None:
        """Run the remaining steps of the current epoch, validate, and save a checkpoint."""
        state, epoch = self.state, len(self.state.history)
        self._run_remaining_steps(epoch, on_step_end)
        training_loss = state.loss_sum / self.schedule.steps_per_epoch
        validation_loss = self._compute_validation_loss()
        if all(validation_loss < losses.validation_loss for losses in state.history):
            state.best_weights = self.network.get_weights()
        state.history.append(EpochLosses(training_loss, validation_loss))
        state.loss_sum = 0.0
        self.write_scalar("loss/training", training_loss, state.step)
        self.write_scalar("loss/validation", validation_loss, state.step)
        if is_chief():
            self.schedule.on_epoch_end(epoch)
        self._save_checkpoint()
        self._exit_if_preempted()

    def _run_remaining_steps(self, epoch: int, on_step_end: Callable[[], object]) -> None:
        schedule, step = self.schedule, self.state.step
        set_dropout_seed(self.network, self.seed, step * schedule.micro_batches_per_step)
        completed_steps = step - epoch * schedule.steps_per_epoch
        micro_batches = _raise_when_exhausted(
            schedule.build_training_batches(epoch, completed_steps)
        )
        for _ in range(schedule.steps_per_epoch - completed_steps):
            self._run_step(itertools.islice(micro_batches, schedule.micro_batches_per_step))
            on_step_end()
            self._exit_if_preempted()
            if time.monotonic() - self.checkpoint_time > CHECKPOINT_INTERVAL_SECONDS:
                self._save_checkpoint()

    def _run_step(self, micro_batches: Iterable[Batch]) -> None:
        micro_batches, retained_batches = itertools.tee(micro_batches)
        loss = self.train_step.train_on_batch(micro_batches)
        self._check_finite(loss, retained_batches)
        self.state.loss_sum += loss
        self.state.step += 1
        self.write_scalar("loss/step", loss, self.state.step)

    def _compute_validation_loss(self) -> float:
        self.backend.sync_variables()
        # Every epoch uses the same dropout noise, so that their losses are comparable.
        set_dropout_seed(self.network, self.seed + 1)
        losses = []
        for batch in self.schedule.validation_batches:
            losses.append(self.train_step.evaluate_batch(*batch))
            self._check_finite(losses[-1], [batch])
            self._exit_if_preempted()
        return float(np.mean(losses))

    def _exit_if_preempted(self) -> None:
        if not self.backend.reduce_flag(self.sigterm_received.is_set()):
            return
        self._save_checkpoint()
        wait_for_workers(self.backend)  # no worker may exit before the chief has saved
        log.warning("Stopped at step %d. Run the same command again to resume.", self.state.step)
        raise SystemExit(SIGTERM_EXIT_CODE)

    def _save_checkpoint(self) -> None:
        self.backend.sync_variables()
        if is_chief():
            self._check_finite(sum(float(np.sum(variable.numpy())) for variable in self.variables))
            save_checkpoint(self.checkpoint_path, self.state, self.variables)
        self.checkpoint_step, self.checkpoint_time = self.state.step, time.monotonic()

    def _check_finite(self, value: float, source_batches: Iterable[Batch] = ()) -> None:
        """Raise `InputError` unless `value` is finite, and say whether its data are the cause."""
        if math.isfinite(value):
            return
        # A NaN target is valid: it marks a masked pixel.
        if any(
            not np.isfinite(inputs).all() or np.isinf(target).any()
            for inputs, target in source_batches
        ):
            cause = "An example contains NaN or infinity: check the maps and the instrument file."
        else:
            cause = "Training diverged: restart with a lower --learning-rate and a different --out."
        message = f"The loss is not finite after step {self.state.step}. {cause}"
        if self.checkpoint_path.exists():
            message += (
                f" {self.checkpoint_path} holds the last finite weights, from step "
                f"{self.checkpoint_step}."
            )
        raise InputError(message)


def _raise_when_exhausted(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Yield `batches`, then raise, so that truncated data cannot shorten a step silently."""
    yield from batches
    raise EOFError("The training data ended before the last step of the epoch.")
