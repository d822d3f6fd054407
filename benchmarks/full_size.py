"""The papers' networks at full size, under each distribution strategy, and their input wait time.

python -m benchmarks.full_size [large] [strategies] [training]
"""

import json
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch
from weakref import WeakSet

import numpy as np

from benchmarks.cmb_network import BAND_COUNT, build_workload
from benchmarks.processes import build_call_arguments, measure_python, measure_seconds, start_python


def measure_training_at_512(start_time: float) -> str:
    """Time the Petroff training step at nside 512, and the end of the first since `start_time`."""
    run_step = build_workload("trainer step", 512)
    run_step()
    first_step_seconds = time.time() - start_time
    step_seconds = np.median([measure_seconds(run_step) for _ in range(5)])
    return f"{step_seconds:.2f} s per step; the first ends at {first_step_seconds:.0f} s"


def run_prediction(nside: int) -> str:
    from deepsep.methods.sampling import DropoutSampler
    from deepsep.networks import sphere_unet

    sampler = DropoutSampler(sphere_unet(nside, BAND_COUNT))
    sky = np.random.default_rng(0).random((1, 12 * nside**2, BAND_COUNT), "float32")
    sampler.compute_moments(sky, sample_count=3, seed=0)
    return "three dropout samples"


def measure_szu_step() -> str:
    from deepsep.io.training_config import load_sz_config
    from deepsep.methods.szu.training import build_train_step
    from deepsep.training.backends import create_backend

    config = load_sz_config(preset="paper")
    train_step = build_train_step(config, create_backend(), channel_count=9, steps_per_epoch=10)
    shape = (config.batch // config.accumulate, 9, 128, 128)
    inputs = np.random.default_rng(0).normal(size=shape).astype("float32")
    train_step.train_on_batch([(inputs, inputs[:, 0])])
    step_seconds = measure_seconds(
        lambda: train_step.train_on_batch([(inputs, inputs[:, 0])] * config.accumulate)
    )
    return f"{step_seconds:.0f} s per step"


def report_large_networks() -> None:
    """Print the time and memory of training and prediction at the papers' sizes."""
    # Loading a model of this size selects the same allocator.
    allocator_environment = {"TF_ONEDNN_USE_SYSTEM_ALLOCATOR": "1"}

    def print_usage(name: str, *call: Any, env: dict[str, str] | None = None) -> None:
        usage = measure_python(*build_call_arguments("full_size", *call), env=env)
        print(f"{name}: {usage.last_line}; total {usage}", flush=True)

    # Fill the on-disk cache of the compiled kernel, as an earlier run would have.
    measure_python(
        "-c", "from benchmarks.cmb_network import *; build_workload('trainer step', 4)()"
    )
    print_usage("CMB training, nside 512", "measure_training_at_512", time.time())
    print_usage("CMB prediction, nside 1024", "run_prediction", 1024)
    print_usage("CMB prediction, nside 2048", "run_prediction", 2048, env=allocator_environment)
    print_usage("SZU small, a batch of 128", "measure_szu_step")


def measure_seconds_per_sky(replica_count: int) -> float:
    """Measure the training seconds per sky, in steps of two skies at nside 128."""
    from deepsep.methods.petroff.training import build_train_step
    from deepsep.options.training import CmbTrainingConfig
    from deepsep.runtime.sharding import get_worker_shard
    from deepsep.training.backends import create_backend

    config = CmbTrainingConfig(design="paper", nside=128, learning_rate=1e-3)
    train_step = build_train_step(
        config, create_backend(replica_count), channel_count=BAND_COUNT, sky_count=800
    )
    x = np.random.default_rng(0).random(
        (2 // get_worker_shard().count, 12 * 128**2, BAND_COUNT), "float32"
    )
    times = [
        measure_seconds(lambda: train_step.train_on_batch([(x, x[..., 0])])) for _ in range(13)
    ]
    return round(float(np.median(times[2:])) / 2, 3)


def report_strategies() -> None:
    """Print the training time per sky with one and two replicas, and with two workers."""
    for replica_count in (1, 2):
        seconds_per_sky = measure_python(
            *build_call_arguments("full_size", "measure_seconds_per_sky", replica_count)
        ).last_line
        print(
            f"MirroredStrategy, {replica_count} replicas: {seconds_per_sky} s per sky", flush=True
        )
    with (
        socket.create_server(("localhost", 0)) as first_server,
        socket.create_server(("localhost", 0)) as second_server,
    ):
        cluster = {
            "worker": [
                f"localhost:{server.getsockname()[1]}" for server in (first_server, second_server)
            ]
        }
    configs = [
        {"cluster": cluster, "task": {"type": "worker", "index": index}} for index in range(2)
    ]
    arguments = build_call_arguments("full_size", "measure_seconds_per_sky", 1)
    workers = [
        start_python(*arguments, env={"TF_CONFIG": json.dumps(config)}) for config in configs
    ]
    seconds_per_sky = max(process.communicate()[0].strip() for process in workers)
    print(f"MultiWorkerMirroredStrategy, 2 workers: {seconds_per_sky} s per sky", flush=True)


def profile_training_run(command: str, keywords: dict[str, Any]) -> str:
    """Run a whole training, and time its stages and its wait for input batches."""
    import deepsep
    from deepsep.methods.residual import training as residual_training
    from deepsep.training import trainer
    from deepsep.training.steps import TrainStep

    elapsed = dict.fromkeys(("waiting", "steps", "training"), 0.0)
    iterate_batches, train_on_batch = trainer._raise_when_exhausted, TrainStep.train_on_batch
    traced_steps: WeakSet[TrainStep] = WeakSet()

    def wrap_with_timer(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **options: Any) -> Any:
            start_time = time.perf_counter()
            result = function(*args, **options)
            elapsed[name] += time.perf_counter() - start_time
            return result

        return call

    def iterate_timed_batches(dataset: Any) -> Iterator[Any]:
        return iter(wrap_with_timer("waiting", iterate_batches(dataset).__next__), None)

    def run_timed_step(self: TrainStep, micro_batches: Any) -> float:
        if self in traced_steps:
            return wrap_with_timer("steps", train_on_batch)(self, micro_batches)
        traced_steps.add(self)  # the first step traces the graph, and is not timed
        return train_on_batch(self, micro_batches)

    train_timed_model = wrap_with_timer("training", residual_training.train_model)

    with (
        patch.object(trainer, "_raise_when_exhausted", iterate_timed_batches),
        patch.object(TrainStep, "train_on_batch", run_timed_step),
        patch.object(residual_training, "train_model", train_timed_model),
        tempfile.TemporaryDirectory() as run_directory,
    ):
        scores = getattr(deepsep, f"train_{command}")(
            run_directory, progress=False, **keywords
        ).scores
    rms_key = next(key for key in ("rms_uk", "rms_y", "rms") if key in scores["Network"])
    errors = {name: f"{row[rms_key]['mean'] ** 2:.3g}" for name, row in scores.items()}
    return (
        f"waits {elapsed['waiting'] / elapsed['steps']:.1%} of {elapsed['steps']:.0f} s of steps; "
        f"the residual method trains in {elapsed['training']:.0f} s; squared rms error {errors}"
    )


def report_training_runs() -> None:
    """Print the input wait and the duration of whole training runs."""
    small_cmb_run = {
        "validation_skies": 1,
        "test_skies": 1,
        "cosmologies": 1,
        "epochs": 4,
        "passes": 2,
    }
    few_patches = {"backgrounds": 12, "signal_maps": 3, "patches_per_map": 8, "test_patches": 1}
    one_candidate = {
        "sizes": ["small"],
        "start_thresholds": [10],
        "folds": 1,
        "epochs": 3,
        "batch": 4,
    }
    runs: dict[str, tuple[str, dict[str, Any]]] = {
        "CMB, quick": ("cmb", {}),
        "y, quick": ("sz", {}),
        "CMB, paper, nside 64": (
            "cmb",
            {"preset": "paper", "nside": 64, "train_skies": 40, **small_cmb_run},
        ),
        "y, paper": ("sz", {"preset": "paper", "cosmologies": 1, **few_patches, **one_candidate}),
    }
    for name, run in runs.items():
        usage = measure_python(*build_call_arguments("full_size", "profile_training_run", *run))
        print(f"{name}: {usage.last_line}; total {usage}", flush=True)


if __name__ == "__main__":
    reports = {
        "large": report_large_networks,
        "strategies": report_strategies,
        "training": report_training_runs,
    }
    for part, report in reports.items():
        if part in sys.argv[1:] or not sys.argv[1:]:
            report()
