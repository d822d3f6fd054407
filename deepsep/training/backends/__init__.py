"""Selection of the training backend. Each backend imports its framework on first use."""

from contextlib import AbstractContextManager

import keras

from deepsep.runtime.errors import InputError
from deepsep.training.backends.base import TrainingBackend


def create_backend(replica_count: int = 1) -> TrainingBackend:
    """Create the backend, and connect to the other workers if there are any.

    Parameters
    ----------
    replica_count
        Number of devices to train on in this process.

    Raises
    ------
    InputError
        If Keras runs on a framework that has no training backend.
    """
    if (framework := keras.backend.backend()) != "tensorflow":
        raise InputError(
            f"Training requires the Keras backend 'tensorflow', got {framework!r}. Set "
            "KERAS_BACKEND=tensorflow."
        )
    from deepsep.training.backends.tensorflow import TensorFlowBackend
    from deepsep.training.backends.tensorflow_devices import create_strategy

    return TensorFlowBackend(create_strategy(replica_count))


def translate_backend_errors() -> AbstractContextManager[None]:
    """Return a context that reports exhausted resources and lost workers as `InputError`."""
    from deepsep.training.backends.tensorflow_devices import translate_runtime_errors

    return translate_runtime_errors()
