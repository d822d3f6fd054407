"""The training pixels of the residual network, sampled once from each sky and cached on disk."""

import hashlib
import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from deepsep.datasets.batches import Batches, gather_batches, select_worker_micro_batches
from deepsep.datasets.run_dataset import SkySource
from deepsep.io.npz import DAMAGED_CACHE_MESSAGE, read_arrays, write_arrays
from deepsep.io.versions import VersionedRecord
from deepsep.methods.residual.features import ResidualScaling, compute_needlet_statistics
from deepsep.networks.residual import PIXELS_PER_EXAMPLE
from deepsep.options.training import TrainingConfig
from deepsep.runtime.errors import InputError
from deepsep.runtime.sharding import get_worker_shard
from deepsep.runtime.threads import run_thread_pool
from deepsep.sky.geometry import resample_maps
from deepsep.sky.maps import LabeledSky, TargetComponent

_MONOPOLE_PIXEL_COUNT = 2000
_PIXELS_PER_GROUP = 2**22  # of the skies that are in memory together and share a cache file
_MAX_VALIDATION_BATCH_SIZE = 64

# The sampling probability grows with this power of the signal-free power, which oversamples the
# rare pixels with bright foregrounds.
_IMPORTANCE_EXPONENT = 0.3


class PixelExamples(NamedTuple):
    """Sampled pixels of a set of skies.

    Attributes
    ----------
    inputs
        The network inputs, of shape `(pixel_count, channel_count)`.
    labels
        The output that would recover the true target, of shape `(pixel_count,)`.
    true_values
        The true target minus its mean over the sky, in the units of the network's output.
    input_statistics
        The OOD statistics of the skies, of shape `(region_count, map_count)`.
    """

    inputs: np.ndarray
    labels: np.ndarray
    true_values: np.ndarray
    input_statistics: np.ndarray

    def count_steps(self, batch_size: int) -> int:
        """Count the batches that cover all pixels, with `PIXELS_PER_EXAMPLE` in each example."""
        return -(-len(self.labels) // (batch_size * PIXELS_PER_EXAMPLE))

    def build_training_batches(
        self, config: TrainingConfig, epoch: int, completed_steps: int
    ) -> Batches:
        """Build this worker's remaining micro-batches, in an order set by the seed and `epoch`."""
        order = np.random.default_rng([config.seed, epoch]).permutation(len(self.labels))
        example_count = self.count_steps(config.batch) * config.batch
        pixel_indices = np.resize(order, (example_count, PIXELS_PER_EXAMPLE))
        pixel_indices = select_worker_micro_batches(pixel_indices, config, completed_steps)
        return gather_batches(self.inputs, self.labels, pixel_indices)

    def build_validation_batches(self) -> Batches:
        """Build batches of all pixels in order. The first pixels are repeated to fill the last."""
        batch_size = min(_MAX_VALIDATION_BATCH_SIZE, self.count_steps(1))
        shape = (self.count_steps(batch_size), batch_size, PIXELS_PER_EXAMPLE)
        return gather_batches(
            self.inputs, self.labels, np.resize(np.arange(len(self.labels)), shape)
        )


def _sample_sky(
    scaling: ResidualScaling,
    target: TargetComponent,
    pixel_count: int,
    seed: int,
    indexed_sky: tuple[int, LabeledSky],
) -> PixelExamples:
    sky_index, labeled = indexed_sky
    features, rng = scaling.encode_sky(labeled.sky), np.random.default_rng([seed, sky_index])
    residual, true_map = resample_maps(
        np.array([features.fixed_estimate - labeled.truth, labeled.truth]),
        labeled.sky.geometry,
        features.working_geometry,
    )
    valid_indices, maps = np.flatnonzero(features.valid), features.signal_free_maps
    power = np.einsum("mp,mp->p", maps, maps)[valid_indices] / len(maps)
    importance = (1 + power.astype(float) / 3) ** _IMPORTANCE_EXPONENT
    pixel_indices = np.sort(rng.choice(valid_indices, pixel_count, p=importance / importance.sum()))
    uniform_indices = rng.choice(valid_indices, _MONOPOLE_PIXEL_COUNT)
    monopole = np.median(residual[uniform_indices] - features.gather_inputs(uniform_indices)[1])
    inputs, adaptive_correction = features.gather_inputs(pixel_indices)
    to_output_units = partial(np.divide, dtype=np.float32)
    gain = scaling.prior.gain
    return PixelExamples(
        inputs,
        to_output_units(adaptive_correction + monopole - residual[pixel_indices], gain),
        to_output_units(true_map[pixel_indices] - true_map[valid_indices].mean(), gain),
        compute_needlet_statistics(features, labeled.sky, target),
    )


def sample_examples(
    scaling: ResidualScaling,
    target: TargetComponent,
    source: SkySource,
    cache_directory: Path,
    *,
    pixels_per_sky: int,
    seed: int,
    barrier: Callable[[], None],
    progress_label: str,
    progress: bool,
) -> PixelExamples:
    """Sample `pixels_per_sky` pixels of each sky, reusing the files in `cache_directory`.

    Each worker writes its shard of the cache files, calls `barrier`, and then reads all of them.
    """
    format_version = VersionedRecord().format_version
    key = f"{format_version} {scaling.model_dump_json()} {source.digest} {pixels_per_sky} {seed}"
    digest = hashlib.sha256(key.encode()).hexdigest()[:16]
    group_size = int(np.clip(_PIXELS_PER_GROUP // source.pixel_count, 2, 32))
    indexed_skies = enumerate(itertools.islice(source.skies, source.sky_count))
    sample_sky = partial(_sample_sky, scaling, target, pixels_per_sky, seed)
    paths, shard = [], get_worker_shard()
    with tqdm(None, progress_label, source.sky_count, unit="sky", disable=not progress) as bar:
        for index, group in enumerate(itertools.batched(indexed_skies, group_size, strict=False)):
            bar.update(len(group))
            paths.append(path := cache_directory / f"{digest}-{index:05d}.npz")
            if index % shard.count == shard.index and not path.exists():
                fields = zip(*run_thread_pool(sample_sky, group), strict=True)
                write_arrays(path, VersionedRecord(), list(map(np.concatenate, fields)))
    barrier()
    return _read_examples(paths, source.sky_count * pixels_per_sky, scaling.channel_count)


def _read_examples(paths: list[Path], max_pixel_count: int, channel_count: int) -> PixelExamples:
    """Read cache files into preallocated arrays, which halves the peak memory of concatenation."""
    shapes = ((max_pixel_count, channel_count), max_pixel_count, max_pixel_count)
    buffers = [np.empty(shape, np.float32) for shape in shapes]
    statistics, pixel_count = [], 0
    for path in paths:
        *arrays, group_statistics = read_arrays(path, VersionedRecord, DAMAGED_CACHE_MESSAGE)[1]
        for buffer, array in zip(buffers, arrays, strict=True):
            buffer[pixel_count : pixel_count + len(array)] = array
        pixel_count += len(arrays[0])
        statistics.append(group_statistics)
    if not pixel_count:
        raise InputError("The training or validation split has no valid pixel. Use a smaller mask.")
    inputs, labels, true_values = (buffer[:pixel_count] for buffer in buffers)
    return PixelExamples(inputs, labels, true_values, np.concatenate(statistics))
