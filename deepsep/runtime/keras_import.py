"""Import of Keras and its backend without TensorFlow's native start-up log."""

import importlib
import os
import sys
from pathlib import Path

_STDERR_DESCRIPTOR = 2
_FATAL_ONLY = "3"


def import_keras_quietly() -> None:
    """Import Keras and its backend. Call this before the first import of TensorFlow.

    TensorFlow writes its oneDNN notice to file descriptor 2 before it reads TF_CPP_MIN_LOG_LEVEL,
    and the only switch for that notice also disables oneDNN. The descriptor is therefore
    redirected during the import, unless the user has set a more verbose level.
    """
    if "keras" in sys.modules:
        return
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", _FATAL_ONLY) != _FATAL_ONLY:
        importlib.import_module("keras")
        return
    saved_descriptor = os.dup(_STDERR_DESCRIPTOR)
    try:
        with Path(os.devnull).open("wb") as null_device:
            os.dup2(null_device.fileno(), _STDERR_DESCRIPTOR)
        importlib.import_module("keras")
    finally:
        os.dup2(saved_descriptor, _STDERR_DESCRIPTOR)
        os.close(saved_descriptor)
