"""TFRecord and ``tf.data`` primitives. No other module of `datasets` imports TensorFlow."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from deepsep.runtime.keras_import import import_keras_quietly

import_keras_quietly()

import tensorflow as tf  # noqa: E402

type Dataset = tf.data.Dataset
type Shape = tuple[int, ...]

CorruptRecordError: type[Exception] = tf.errors.DataLossError

# TensorFlow's default of 256 MB takes longer to allocate than a shard takes to read.
_READ_BUFFER_BYTES = 2**22


def serialize_example(fields: Mapping[str, bytes]) -> bytes:
    """Serialize named byte strings as a ``tf.train.Example``."""
    example = tf.train.Example()
    for name, data in fields.items():
        example.features.feature[name].bytes_list.value.append(data)
    return bytes(example.SerializeToString())


def parse_example(record: bytes) -> dict[str, bytes]:
    """Parse the output of `serialize_example`."""
    features = tf.train.Example.FromString(record).features.feature
    return {name: feature.bytes_list.value[0] for name, feature in features.items()}


def write_shard(path: Path, records: Iterable[bytes]) -> None:
    """Write a TFRecord file. A full disk or an exceeded quota raises `OSError`."""
    try:
        with tf.io.TFRecordWriter(str(path)) as writer:
            for record in records:
                writer.write(record)
    except tf.errors.OpError as error:
        raise OSError(error.message.rpartition("; ")[2]) from error


def read_shard(path: Path) -> Iterator[bytes]:
    """Yield the records of a TFRecord file, up to the first that is corrupt."""
    with suppress(CorruptRecordError):
        yield from disable_autotune(_open_shard(str(path))).as_numpy_iterator()


def _open_shard(path: str | tf.Tensor) -> Dataset:
    return tf.data.TFRecordDataset(path, buffer_size=_READ_BUFFER_BYTES)


def disable_autotune(dataset: Dataset) -> Dataset:
    """Disable autotuning; every pipeline needs this on one of its sources.

    TensorFlow 2.22 can deadlock on its autotuning thread when a short-lived iterator is destroyed.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


def select_records(
    paths: Sequence[Path], shard_indices: np.ndarray, offsets: np.ndarray
) -> Dataset:
    """Build the dataset whose element i is record ``offsets[i]`` of ``paths[shard_indices[i]]``."""
    path_tensor = tf.constant([str(path) for path in paths])
    locations = tf.data.Dataset.from_tensor_slices((shard_indices, offsets))
    return disable_autotune(locations).flat_map(
        lambda shard_index, offset: _open_shard(path_tensor[shard_index]).skip(offset).take(1)
    )


def slice_array(values: np.ndarray) -> Dataset:
    """Build the dataset of the entries of `values` along its first axis."""
    return disable_autotune(tf.data.Dataset.from_tensor_slices(values))


def map_to_batches(
    encode: Callable[..., Sequence[np.ndarray]],
    sources: Sequence[Dataset],
    shapes: tuple[Shape, Shape],
    *,
    batch_size: int | None,
    prefetch_count: int,
) -> Dataset:
    """Build a prefetched dataset of ``(inputs, target)`` from a NumPy function.

    Parameters
    ----------
    encode
        Takes one element of each source and returns float32 ``(inputs, target)``.
    sources
        Datasets that are read in lockstep.
    shapes
        The shapes of the two arrays that `encode` returns.
    batch_size
        Number of results to stack; an incomplete last batch is dropped. None if `encode` returns
        whole batches.
    prefetch_count
        Number of batches to prepare in the background.
    """

    def encode_tensors(*elements: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        inputs, target = tf.numpy_function(encode, elements, [tf.float32] * 2)
        return tf.ensure_shape(inputs, shapes[0]), tf.ensure_shape(target, shapes[1])

    dataset = tf.data.Dataset.zip(tuple(sources)).map(encode_tensors)
    if batch_size is not None:
        dataset = dataset.batch(batch_size, drop_remainder=True)
    return dataset.prefetch(prefetch_count)
