"""Synchronization of the workers of a multi-process training run."""

from deepsep.runtime.sharding import get_worker_shard
from deepsep.training.backends.base import TrainingBackend


def is_chief() -> bool:
    """Return whether this process is worker 0, the only one that writes checkpoints and results."""
    return get_worker_shard().index == 0


def wait_for_workers(backend: TrainingBackend) -> None:
    """Block until every worker has reached this barrier."""
    backend.reduce_flag(False)


def exit_non_chief_workers(backend: TrainingBackend) -> None:
    """Wait for all workers, then exit with status 0 in each but the chief."""
    wait_for_workers(backend)
    if not is_chief():
        raise SystemExit(0)
