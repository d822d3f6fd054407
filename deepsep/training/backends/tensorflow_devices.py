"""Devices and workers of the TensorFlow backend: creation of its ``tf.distribute`` strategy."""

import functools
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf
from tensorflow.python.distribute.cluster_resolver import slurm_cluster_resolver

from deepsep.runtime.errors import InputError
from deepsep.runtime.sharding import get_slurm_task_counts, get_worker_shard, parse_tf_config

log = logging.getLogger(__name__)


def create_strategy(replica_count: int = 1) -> tf.distribute.Strategy:
    """Create a strategy with `replica_count` replicas in this process and in each other worker."""
    if get_worker_shard().count > 1:
        return _create_multi_worker_strategy(replica_count)
    return create_mirrored_strategy(replica_count)


def create_mirrored_strategy(replica_count: int = 1) -> tf.distribute.Strategy:
    """Create a single-process strategy on the first GPUs, or else on logical CPU devices."""
    device_type = "GPU" if tf.config.list_physical_devices("GPU") else "CPU"
    if device_type == "CPU" and replica_count > 1:
        _create_logical_cpus(replica_count)
    devices = tf.config.list_logical_devices(device_type)
    if len(devices) < replica_count:
        raise InputError(
            f"{replica_count} replicas exceed the {len(devices)} available {device_type} devices. "
            "Lower --replicas."
        )
    # The default reduction uses collective operations, whose keys collide when one process
    # creates a second strategy.
    return tf.distribute.MirroredStrategy(
        devices[:replica_count], tf.distribute.ReductionToOneDevice()
    )


def _create_logical_cpus(device_count: int) -> None:
    cpu = tf.config.list_physical_devices("CPU")[0]
    if tf.config.get_logical_device_configuration(cpu):
        return
    configurations = [tf.config.LogicalDeviceConfiguration()] * device_count
    try:
        tf.config.set_logical_device_configuration(cpu, configurations)
    except RuntimeError as error:
        raise InputError(
            f"TensorFlow is already initialized with one CPU device. Train with {device_count} "
            "replicas in a new process."
        ) from error


@functools.cache
def _create_multi_worker_strategy(replica_count: int) -> tf.distribute.Strategy:
    """Connect to the other workers. Cached, because a process can join a cluster only once."""
    gpus = tf.config.list_physical_devices("GPU")
    if replica_count > max(1, len(gpus)):
        raise InputError(
            f"{replica_count} replicas exceed the {len(gpus)} GPUs of this worker. "
            "Lower --replicas."
        )
    os.environ["TF_CONFIG"] = os.environ.get("TF_CONFIG") or build_tf_config_from_slurm()
    worker = get_worker_shard()
    log.info("Worker %d of %d is waiting for the other workers.", worker.index + 1, worker.count)
    try:
        tf.config.set_visible_devices(select_worker_gpus(gpus, replica_count), "GPU")
        return tf.distribute.MultiWorkerMirroredStrategy()
    except RuntimeError as error:
        raise InputError(
            "TensorFlow is already initialized. Start multi-worker training in a new process."
        ) from error


def build_tf_config_from_slurm() -> str:
    """Build the value of ``TF_CONFIG`` for the tasks of the current Slurm step.

    TensorFlow's own resolver is not used because it sorts host names as text, which puts
    ``node10`` before ``node9``.
    """
    hosts = slurm_cluster_resolver.expand_hostlist(os.environ["SLURM_STEP_NODELIST"])
    # The ports depend on the job ID because several jobs may share a node.
    first_port = 10_000 + int(os.environ["SLURM_JOB_ID"]) % 300 * 64
    addresses = [
        f"{host}:{first_port + local_index}"
        for host, task_count in zip(hosts, get_slurm_task_counts(), strict=True)
        for local_index in range(task_count)
    ]
    task = {"type": "worker", "index": get_worker_shard().index}
    return json.dumps({"cluster": {"worker": addresses}, "task": task})


def select_worker_gpus[Device](gpus: list[Device], replica_count: int) -> list[Device]:
    """Select `replica_count` of the visible `gpus` for this worker.

    If the list is long enough for all workers on this host, they take consecutive slices of it.
    Otherwise the scheduler is assumed to have given each worker its own GPUs.
    """
    addresses, worker_index = parse_tf_config()
    hosts = [address.rpartition(":")[0] for address in addresses]
    host = hosts[worker_index]
    sees_all_gpus = len(gpus) >= hosts.count(host) * replica_count
    start = hosts[:worker_index].count(host) * replica_count if sees_all_gpus else 0
    return gpus[start : start + replica_count]


@contextmanager
def translate_runtime_errors() -> Iterator[None]:
    """Raise `InputError` when TensorFlow runs out of memory or disk space, or loses a worker."""
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        raise InputError(
            "Out of memory or disk space. Free some and rerun the same command to resume from the "
            f"last checkpoint. TensorFlow reported: {' '.join(error.message.split())[-300:]}"
        ) from error
    except (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError) as error:
        if get_worker_shard().count == 1:
            raise
        raise InputError(
            "Another worker has stopped. Restart all workers to resume from the last checkpoint."
        ) from error
