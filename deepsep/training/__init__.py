"""The training loop, its losses and checkpoints, and the backends that execute it."""

from deepsep.runtime.keras_import import import_keras_quietly

import_keras_quietly()
