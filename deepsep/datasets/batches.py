"""Batch iterators over whole-sky records and over arrays in memory.

The order of the training examples depends only on the seed and the epoch, so a resumed run and
any number of workers see the same global batches.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from deepsep.datasets import tf_data
from deepsep.datasets.records import RecordSet
from deepsep.options.training import TrainingConfig
from deepsep.runtime.sharding import get_worker_shard
from deepsep.sky.maps import LabeledSky

type Batches = Iterable[tuple[Any, Any]]
"""``(inputs, target)`` pairs that can be iterated repeatedly. ``np.asarray`` converts each."""


class Encoder(NamedTuple):
    """A method's conversion of a labeled sky to a training example.

    Attributes
    ----------
    encode
        Returns float32 ``(inputs, target)``; NaN in the target marks a masked pixel. The shapes
        are ``(npix, channel_count)`` and ``(npix,)`` on the sphere, and
        ``(channel_count, side, side)`` and ``(side, side)`` for a flat patch.
    channel_count
        Number of input channels.
    """

    encode: Callable[[LabeledSky], tuple[np.ndarray, np.ndarray]]
    channel_count: int


def select_worker_micro_batches(
    order: np.ndarray, config: TrainingConfig, completed_steps: int
) -> np.ndarray:
    """Select this worker's examples for the remaining steps of an epoch.

    Parameters
    ----------
    order
        Shape ``(example, ...)``: the examples of the epoch. An incomplete last batch is dropped.
    config
        Gives the global batch size, ``batch``, and the micro-batches per step, ``accumulate``.
    completed_steps
        Number of steps of this epoch to skip.

    Returns
    -------
    ndarray
        Shape ``(micro_batch, batch / accumulate / worker_count, ...)``.
    """
    remaining = order[completed_steps * config.batch : len(order) // config.batch * config.batch]
    micro_batch_size = config.batch // config.accumulate
    return get_worker_shard().select_batch_rows(
        remaining.reshape(-1, micro_batch_size, *order.shape[1:])
    )


def read_records_by_index(
    records: RecordSet, splits: Sequence[str], indices: np.ndarray
) -> tf_data.Dataset:
    """Build the dataset of serialized records at `indices` of the concatenated `splits`."""
    shard_size, counts = records.index.records_per_shard, records.index.counts
    paths = [path for split in splits for path in records.list_shard_paths(split)]
    offsets = np.concatenate([np.arange(counts[split]) % shard_size for split in splits])
    shard_indices = np.cumsum(offsets == 0) - 1
    return tf_data.select_records(paths, shard_indices[indices], offsets[indices])


def _build_sky_batches(
    records: RecordSet, split: str, indices: np.ndarray, encoder: Encoder
) -> Batches:
    """Encode the skies at `indices`, which has shape ``(batch, example)``."""
    npix = records.index.grid.geometry.size
    return tf_data.map_to_batches(
        lambda record: encoder.encode(records.decode_record(record)),
        [read_records_by_index(records, [split], indices.ravel())],
        ((npix, encoder.channel_count), (npix,)),
        batch_size=indices.shape[1],
        prefetch_count=2,
    )


def build_training_batches(
    records: RecordSet, encoder: Encoder, config: TrainingConfig, epoch: int, completed_steps: int
) -> Batches:
    """Build this worker's micro-batches of shuffled training skies for the rest of `epoch`."""
    order = np.random.default_rng([config.seed, epoch]).permutation(records.index.counts["train"])
    indices = select_worker_micro_batches(order, config, completed_steps)
    return _build_sky_batches(records, "train", indices, encoder)


def build_validation_batches(records: RecordSet, encoder: Encoder) -> Batches:
    """Build batches of one validation sky each, in stored order."""
    indices = np.arange(records.index.counts["validation"])[:, None]
    return _build_sky_batches(records, "validation", indices, encoder)


def gather_batches(inputs: np.ndarray, target: np.ndarray, indices: np.ndarray) -> Batches:
    """Build batches from float32 arrays: batch i is ``(inputs[indices[i]], target[indices[i]])``.

    The arrays are not copied to TensorFlow; rows are gathered in a background thread.
    """
    batch_shape = indices.shape[1:]
    return tf_data.map_to_batches(
        lambda step: (inputs[indices[step]], target[indices[step]]),
        [tf_data.slice_array(np.arange(len(indices)))],
        (batch_shape + inputs.shape[1:], batch_shape + target.shape[1:]),
        batch_size=None,
        prefetch_count=4,
    )
