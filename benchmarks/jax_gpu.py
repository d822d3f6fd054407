"""The Petroff network on Keras's JAX backend: parity with the original, and training step time.

KERAS_BACKEND=jax python -m benchmarks.jax_gpu [NSIDE ...]
"""

import statistics
import sys
import time
from typing import Any

import jax
import keras
import numpy as np

from benchmarks.shared import SHARED
from deepsep.networks import sphere_unet
from deepsep.networks.petroff_weights import iterate_original_names, set_original_weights


def compute_loss(target: Any, output: Any) -> Any:
    mean, log_precision = output[..., 0], output[..., 1]
    return (0.5 * ((target - mean) ** 2 * keras.ops.exp(log_precision) - log_precision)).mean()


def report_parity() -> None:
    """Print the largest errors of the output and the gradients against the authors' code."""
    original = np.load(SHARED / "reference/petroff/random_nside16.npz")
    network = sphere_unet(16, 7)
    set_original_weights(
        network, {key.removeprefix("weights/"): array for key, array in original.items()}
    )
    state = [variable.value for variable in network.non_trainable_variables]

    def evaluate_loss(weights: list[Any]) -> tuple[Any, Any]:
        output = network.stateless_call(weights, state, original["input"].T[None])[0][0]
        return compute_loss(original["target"], output), output

    def compute_relative_error(actual: Any, expected: Any) -> float:
        return float(np.abs(np.ravel(actual) - np.ravel(expected)).max() / np.abs(expected).max())

    variables = network.trainable_variables
    gradients, output = jax.jit(jax.grad(evaluate_loss, has_aux=True))(
        [variable.value for variable in variables]
    )
    by_path = {
        variable.path: gradient for variable, gradient in zip(variables, gradients, strict=True)
    }
    gradient_error = max(
        compute_relative_error(
            by_path[variable.path], [original[f"gradients/{name}"] for name in names]
        )
        for variable, names in iterate_original_names(network)
        if variable.name != "p_logit"
    )
    output_error = compute_relative_error(output, original["output"])
    print(f"relative error: output {output_error:.1e}, gradients {gradient_error:.1e}")


def report_step_time(nside: int) -> None:
    """Print the median time of a training step, and the compilation time."""
    network = sphere_unet(nside, 7)
    network.compile(keras.optimizers.Adam(1e-3, amsgrad=True), compute_loss)
    x = np.random.default_rng(0).uniform(size=(1, 12 * nside**2, 7)).astype("float32")
    seconds = []
    for _ in range(9):
        start_time = time.perf_counter()
        network.train_on_batch(x, x[..., 0])
        seconds.append(time.perf_counter() - start_time)
    step_seconds = statistics.median(seconds[2:])
    print(
        f"nside {nside}: training step {step_seconds:.3f} s, after {seconds[0]:.0f} s to compile",
        flush=True,
    )


if __name__ == "__main__":
    print(jax.devices()[0].device_kind)
    report_parity()
    for argument in sys.argv[1:]:
        report_step_time(int(argument))
