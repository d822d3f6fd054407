"""The resident memory of the interpreter and its libraries, before any map is read.

These values, and the bytes per pixel in each package's `resources` module and in each method, are
fitted to the peaks that `benchmarks.memory_estimates` measures.
"""

from deepsep.runtime.resources import GIB

PYTHON_BYTES = 0.2 * GIB
TENSORFLOW_BYTES = 0.8 * GIB
TRAINING_GRAPH_BYTES = 0.4 * GIB
