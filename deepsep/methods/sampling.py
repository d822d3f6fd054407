"""Monte Carlo dropout sampling, with memory use independent of the number of samples."""

from collections.abc import Iterator
from typing import NamedTuple

import keras
import numpy as np
from tqdm import tqdm

from deepsep.networks import has_dropout, set_dropout_seed
from deepsep.networks.backend import Tensor, trace_function


class PredictiveMoments(NamedTuple):
    """The mean over samples, their mean predicted variance, and the variance of their means."""

    mean: np.ndarray
    noise_variance: np.ndarray
    model_variance: np.ndarray


class DropoutSampler:
    """The traced forward pass of a network, with dropout enabled if the network has any.

    One call evaluates `samples_per_call` samples, which share the layers before the first dropout.
    """

    def __init__(self, network: keras.Model, samples_per_call: int = 1) -> None:
        self.network = network
        self.has_dropout = has_dropout(network)
        call_count = samples_per_call if self.has_dropout else 1
        self._run_network = trace_function(
            lambda batch: [network(batch, training=self.has_dropout) for _ in range(call_count)]
        )

    def predict_example(self, inputs: np.ndarray) -> np.ndarray:
        """Evaluate the network once on an example without a batch axis."""
        return np.array(self._run_network(inputs[None])[0])[0]

    def sample_outputs(
        self, inputs: np.ndarray, *, sample_count: int, seed: int, step: int = 0
    ) -> Iterator[np.ndarray]:
        """Yield the outputs for a batch, from dropout mask number `step` of `seed` onwards."""
        set_dropout_seed(self.network, seed, step)
        batch, pending = keras.ops.convert_to_tensor(inputs), list[Tensor]()
        for _ in range(sample_count):
            pending = pending or self._run_network(batch)
            yield np.asarray(pending.pop(0))

    def compute_moments(
        self,
        inputs: np.ndarray,
        *,
        sample_count: int,
        seed: int,
        step: int = 0,
        progress: bool = False,
    ) -> PredictiveMoments:
        """Accumulate the moments of `sample_outputs` with Welford's algorithm.

        The last axis of the network's output must hold a mean and a log precision. Each moment has
        shape `inputs.shape[:-1]`. A network without dropout is evaluated once.
        """
        sample_count = sample_count if self.has_dropout else 1
        mean, variance_sum, squared_deviations = np.zeros((3, *inputs.shape[:-1]))
        outputs = self.sample_outputs(inputs, sample_count=sample_count, seed=seed, step=step)
        outputs_with_progress = tqdm(
            outputs, "Dropout samples", sample_count, unit="sample", disable=not progress
        )
        for count, output in enumerate(outputs_with_progress, 1):
            deviation = output[..., 0] - mean
            mean += deviation / count
            squared_deviations += deviation * (output[..., 0] - mean)
            variance_sum += np.exp(-output[..., 1], dtype=float)
        return PredictiveMoments(
            mean, variance_sum / sample_count, squared_deviations / max(1, sample_count - 1)
        )
