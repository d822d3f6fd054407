"""The checkpoint of a training run: one ``.npz`` file of plain arrays, replaced atomically."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np

from deepsep.io.atomic_writes import replace_file_atomically
from deepsep.io.files import wrap_input_errors
from deepsep.io.npz import load_npz, save_npz
from deepsep.io.versions import FORMAT_VERSION, check_format_version
from deepsep.runtime.errors import InputError

_DAMAGED_MESSAGE = "the checkpoint is damaged. Delete it to restart training from step 0."


class EpochLosses(NamedTuple):
    """The losses of one epoch. The field names are keys of ``history`` in ``scores.json``."""

    training_loss: float
    validation_loss: float


@dataclass
class TrainingState:
    """The state of a run, apart from the variables of the network and the optimizer.

    Attributes
    ----------
    step
        Number of optimizer updates since the start of the run.
    loss_sum
        Sum of the step losses of the current epoch.
    history
        One entry per completed epoch.
    best_weights
        The network's weights at the epoch of lowest validation loss.
    """

    step: int = 0
    loss_sum: float = 0.0
    history: list[EpochLosses] = field(default_factory=list)
    best_weights: list[np.ndarray] = field(default_factory=list)


def save_checkpoint(path: Path, state: TrainingState, variables: Sequence[keras.Variable]) -> None:
    """Write `state` and the values of `variables`, which are stored by position."""
    arrays = {f"variable{i}": variable.numpy() for i, variable in enumerate(variables)}
    arrays |= {f"best{i}": weights for i, weights in enumerate(state.best_weights)}
    arrays |= {"step": state.step, "loss_sum": state.loss_sum, "history": state.history}
    with replace_file_atomically(path) as temporary_path:
        save_npz(temporary_path, arrays | {"format_version": FORMAT_VERSION})


def restore_checkpoint(path: Path, variables: Sequence[keras.Variable]) -> TrainingState:
    """Assign the stored values to `variables` and return the stored state.

    If `path` does not exist, the variables are unchanged and the state is that of step 0.
    """
    if not path.exists():
        return TrainingState()
    arrays = load_npz(path, ["format_version"], _DAMAGED_MESSAGE)
    with wrap_input_errors(path):
        check_format_version(int(arrays["format_version"]))
        try:
            for i, variable in enumerate(variables):
                variable.assign(arrays[f"variable{i}"])
            history = [EpochLosses(*row) for row in arrays["history"].tolist()]
            best_weights = [weights for key, weights in arrays.items() if key.startswith("best")]
            return TrainingState(
                int(arrays["step"]), float(arrays["loss_sum"]), history, best_weights
            )
        except (KeyError, ValueError) as error:
            raise InputError(_DAMAGED_MESSAGE) from error
