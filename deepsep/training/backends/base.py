"""The interface between the training loop and the framework that executes it."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

import keras

from deepsep.networks.backend import Tensor
from deepsep.training.loss import Loss

type Batch = tuple[Tensor, Tensor]
"""``(inputs, target)``, as NumPy arrays or as tensors that ``np.asarray`` accepts."""

type ScalarWriter = Callable[[str, float, int], object]
"""Records a scalar, given ``(name, value, step)``."""


class TrainingBackend(Protocol):
    """Differentiation, compilation and distribution for one Keras backend.

    A *worker* is a process and a *replica* is a copy of the network on one of its devices. Up to
    rounding, a step must not depend on the number of workers or replicas.
    """

    def enter_variable_scope(self) -> AbstractContextManager[None]:
        """Return the context in which to create the network and the optimizer."""

    def build_train_step(
        self,
        network: keras.Model,
        optimizer: keras.Optimizer,
        loss: Loss,
        *,
        clip_norm: float | None,
    ) -> Callable[[Iterable[Batch]], float]:
        """Create the optimizer's variables and build the function that applies one update.

        Parameters
        ----------
        network, optimizer
            Created inside `enter_variable_scope`.
        loss
            The data term. The gradient also includes the regularizers in ``network.losses``.
        clip_norm
            Upper bound on the L2 norm of the gradient of the global batch, or None.

        Returns
        -------
        callable
            Takes this worker's micro-batches of one global batch, updates the weights, and
            returns the data term of the global batch. Every worker must call it.
        """

    def build_eval_step(self, network: keras.Model, loss: Loss) -> Callable[[Batch], float]:
        """Build the function that computes the data term of one batch on this worker.

        The network runs as in prediction: it samples dropout if it has any, and batch
        normalization uses the running statistics.
        """

    def sync_variables(self) -> None:
        """Write any state that the backend holds separately back to the Keras variables."""

    def reduce_flag(self, flag: bool) -> bool:
        """Return the logical OR of `flag` over all workers. Blocks until each has called it."""

    def open_scalar_log(self, directory: Path) -> AbstractContextManager[ScalarWriter]:
        """Open a new TensorBoard event file in `directory`."""
