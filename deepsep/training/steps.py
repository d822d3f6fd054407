"""A network with its optimizer and loss, bound to the backend that executes its steps."""

from collections.abc import Iterable

import keras

from deepsep.networks.backend import Tensor
from deepsep.training.backends.base import Batch, TrainingBackend
from deepsep.training.loss import Loss


class TrainStep:
    """The training and evaluation steps of one network.

    Parameters
    ----------
    backend
        Executes the steps.
    network, optimizer
        Created inside ``backend.enter_variable_scope()``.
    loss
        The data term of the objective.
    clip_norm
        Upper bound on the L2 norm of the gradient of the global batch. The optimizer's own
        clipping is no substitute, because it would bound each replica's contribution.
    """

    def __init__(
        self,
        backend: TrainingBackend,
        network: keras.Model,
        optimizer: keras.Optimizer,
        loss: Loss,
        clip_norm: float | None = None,
    ) -> None:
        self.backend = backend
        self.network = network
        self.optimizer = optimizer
        self._train = backend.build_train_step(network, optimizer, loss, clip_norm=clip_norm)
        self._evaluate = backend.build_eval_step(network, loss)

    def train_on_batch(self, micro_batches: Iterable[Batch]) -> float:
        """Apply one update from this worker's micro-batches, and return the global batch's loss."""
        return self._train(micro_batches)

    def evaluate_batch(self, inputs: Tensor, target: Tensor) -> float:
        """Compute the loss as in prediction: with any dropout, and with running statistics."""
        return self._evaluate((inputs, target))
