"""Time and peak memory of the Petroff network against the plain port, measured in one run.

python -m benchmarks.cmb_network

Each workload has its own process. After two untimed calls, which trace and compile, the processes
run in round-robin order, so that all see the same machine load. The time of the plain port at nside
256 is extrapolated as four times that at 128.
"""

import multiprocessing
import resource
from collections.abc import Callable
from multiprocessing.connection import Connection

import numpy as np

from benchmarks.processes import measure_seconds

BAND_COUNT = 7
_ROUND_COUNT = 11
_WORKLOADS_BY_BASELINE = {
    "plain step": {"training step": "trainer step", "the same by Keras's `fit`": "fit step"},
    "plain pass": {"dropout pass": "sampler pass"},
}


def build_workload(workload: str, nside: int) -> Callable[[], object]:
    """Build a function that runs `workload` once on one sky, with dropout, synchronously."""
    import keras
    import tensorflow as tf

    from benchmarks.plain_port import PlainNetwork, compute_paper_loss
    from deepsep.methods.petroff.training import build_train_step
    from deepsep.methods.sampling import DropoutSampler
    from deepsep.networks import sphere_unet
    from deepsep.networks.graph import get_largest_eigenvalue
    from deepsep.options.training import CmbTrainingConfig
    from deepsep.training.backends import create_backend
    from deepsep.training.loss import gaussian_loss

    sky = np.random.default_rng(0).uniform(size=(12 * nside**2, BAND_COUNT)).astype("float32")
    x, y = tf.constant(sky[None]), tf.constant(sky[None, :, 0])
    optimizer = keras.optimizers.Adam(1e-3, amsgrad=True)
    if workload == "trainer step":
        config = CmbTrainingConfig(design="paper", nside=nside, learning_rate=1e-3)
        train_step = build_train_step(
            config, create_backend(), channel_count=BAND_COUNT, sky_count=800
        )
        return lambda: train_step.train_on_batch([(x, y)])
    if workload == "fit step":
        network = sphere_unet(nside, BAND_COUNT)
        network.compile(optimizer, gaussian_loss)
        batches = tf.data.Dataset.from_tensors((x, y))
        return lambda: network.fit(batches, shuffle=False, verbose=0)
    if workload == "sampler pass":
        return (
            DropoutSampler(sphere_unet(nside, BAND_COUNT))
            .sample_outputs(sky[None], sample_count=10**6, seed=0)
            .__next__
        )

    plain = PlainNetwork(nside, BAND_COUNT, get_largest_eigenvalue)
    if workload == "plain pass":
        forward = tf.function(lambda x: plain(x[0], training=True))
        return lambda: forward(x).numpy()
    variables = list(plain.weights.values())
    optimizer.build(variables)

    @tf.function
    def run_plain_step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = compute_paper_loss(y[0], plain(x[0], training=True)) + plain.compute_penalty(800)
        optimizer.apply(tape.gradient(loss, variables), variables)
        return loss

    return lambda: float(run_plain_step(x, y))


def get_peak_gib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _serve_workload(workload: str, nside: int, pipe: Connection) -> None:
    """Run the workload on each true message, and reply with its time and the peak memory."""
    run = build_workload(workload, nside)
    while pipe.recv():
        pipe.send((measure_seconds(run), get_peak_gib()))


def measure_round_robin(*workloads: tuple[str, int]) -> list[tuple[float, float]]:
    """Measure the median seconds and the peak GiB of each pair of workload and nside."""
    context, pipes = multiprocessing.get_context("spawn"), []
    for workload in workloads:
        parent_pipe, child_pipe = context.Pipe()
        context.Process(target=_serve_workload, args=(*workload, child_pipe), daemon=True).start()
        pipes.append(parent_pipe)

    def measure_once(pipe: Connection) -> tuple[float, float]:
        pipe.send(True)
        return pipe.recv()

    measurements = np.array(
        [[measure_once(pipe) for pipe in pipes] for _ in range(2 + _ROUND_COUNT)]
    )
    for pipe in pipes:
        pipe.send(False)
    return list(zip(np.median(measurements[2:, :, 0], axis=0), measurements[-1, :, 1], strict=True))


def main() -> None:
    print("| work | nside | plain port | deepsep | ratio |\n|---|---|---|---|---|")
    for baseline, workloads in _WORKLOADS_BY_BASELINE.items():
        rows = [
            (label, workload, nside)
            for label, workload in workloads.items()
            for nside in (128, 256)
        ]
        plain_measurement, *measurements = measure_round_robin(
            (baseline, 128), *(row[1:] for row in rows)
        )
        for (label, _, nside), (seconds, used_gib) in zip(rows, measurements, strict=True):
            plain_seconds = plain_measurement[0] * (nside / 128) ** 2
            memory = f", {plain_measurement[1]:.1f} GiB" * (nside == 128)
            cells = (
                f"{plain_seconds:.2f} s{memory} | {seconds:.3f} s, {used_gib:.1f} GiB | "
                f"{plain_seconds / seconds:.1f}"
            )
            print(f"| {label} | {nside} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
