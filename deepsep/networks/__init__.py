"""Keras networks and layers: tensors in, tensors out, with no knowledge of files or units.

Importing this package registers every custom layer with Keras, which loading a model requires.
"""

from deepsep.runtime.keras_import import import_keras_quietly

import_keras_quietly()

from deepsep.networks.dropout import has_dropout, set_dropout_seed
from deepsep.networks.nested import szu
from deepsep.networks.residual import build_residual_network
from deepsep.networks.sphere import sphere_unet

__all__ = ["build_residual_network", "has_dropout", "set_dropout_seed", "sphere_unet", "szu"]
