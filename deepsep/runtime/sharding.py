"""The division of work among the jobs of an array, or among the workers of a training run."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from deepsep.runtime.errors import InputError


@dataclass(frozen=True)
class Shard:
    """One of `count` parts of a task. `index` starts at 0."""

    index: int = 0
    count: int = 1

    def _get_slice(self, length: int) -> slice:
        return slice(length * self.index // self.count, length * (self.index + 1) // self.count)

    def select_items[Item](self, items: Sequence[Item]) -> Sequence[Item]:
        """Select this shard's items. They are contiguous, since neighbors often share an input."""
        return items[self._get_slice(len(items))]

    def select_batch_rows(self, batches: Any) -> Any:
        """Select this shard's examples from an array of shape ``(batch, example, ...)``."""
        if batches.shape[1] % self.count:
            raise ValueError(f"{batches.shape[1]} examples are not divisible by {self.count}.")
        return batches[:, self._get_slice(batches.shape[1])]


SINGLE_SHARD = Shard()


def parse_shard(specification: str | None) -> Shard:
    """Parse the ``I/N`` of ``--shard``, in which I starts at 1. None selects the whole task."""
    if specification is None:
        return SINGLE_SHARD
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", str(specification))
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(
            f"--shard must be I/N with I from 1 to N, such as 3/8, got {specification!r}."
        )
    return Shard(int(match[1]) - 1, int(match[2]))


def get_slurm_task_counts() -> list[int]:
    """Get the number of tasks on each node, from a Slurm list such as ``2(x3),1``."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    return [int(count) for count, node_count in groups for _ in range(int(node_count or 1))]


def _is_in_interactive_slurm_shell() -> bool:
    """Return whether this process was started from the shell of ``srun --pty``.

    Tasks of a nested ``srun`` inherit SLURM_PTY_PORT, but their SLURM_TASK_PID is their own PID.
    """
    return "SLURM_PTY_PORT" in os.environ and os.environ.get("SLURM_TASK_PID") != str(os.getpid())


def get_worker_shard() -> Shard:
    """Get this worker's index and the worker count, from TF_CONFIG or else from Slurm's srun."""
    if os.environ.get("TF_CONFIG"):
        addresses, worker_index = parse_tf_config()
        return Shard(worker_index, max(1, len(addresses)))
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) == 1 or _is_in_interactive_slurm_shell():
        return SINGLE_SHARD
    # Workers are numbered node by node, whatever the distribution of Slurm's own ranks.
    task_counts = get_slurm_task_counts()
    node_offset = sum(task_counts[: int(os.environ["SLURM_NODEID"])])
    return Shard(node_offset + int(os.environ["SLURM_LOCALID"]), sum(task_counts))


def parse_tf_config() -> tuple[list[str], int]:
    """Parse TF_CONFIG into the workers' addresses, the chief's first, and this worker's index."""
    text = os.environ["TF_CONFIG"]
    try:
        config = json.loads(text)
        if not (cluster := config.get("cluster")):
            return [], 0
        addresses = {
            (task_type, index): address
            for task_type in ("chief", "worker")
            for index, address in enumerate(cluster.get(task_type, ()))
        }
        task = config["task"]
        return list(addresses.values()), list(addresses).index((task["type"], task["index"]))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"TF_CONFIG must list this process among the workers, got {text!r}. An example is "
            '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}.'
        ) from error
