"""Compton-y training examples, made by injecting stored signals into stored backgrounds."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from deepsep.datasets import tf_data
from deepsep.datasets.batches import (
    Batches,
    Encoder,
    read_records_by_index,
    select_worker_micro_batches,
)
from deepsep.datasets.record_index import count_patch_pairs
from deepsep.datasets.records import RecordSet
from deepsep.options.training import SzTrainingConfig
from deepsep.simulate.inject import inject_signal
from deepsep.sky.maps import LabeledSky


@dataclass(frozen=True)
class InjectionDataset:
    """Pairs of a background patch and a signal patch. The smaller of the two sets repeats.

    Attributes
    ----------
    backgrounds, split
        The background records, and the split of them to use.
    signals, y_map_names
        The signal records, and the y maps whose patches to use.
    fwhm_arcmin
        Beam of the true y map.
    """

    backgrounds: RecordSet
    split: str
    signals: RecordSet
    y_map_names: Sequence[str]
    fwhm_arcmin: float

    def __len__(self) -> int:
        return count_patch_pairs(
            self.backgrounds.index, self.split, self.signals.index, self.y_map_names
        )

    @property
    def side_pixels(self) -> int:
        """Side of a stored patch."""
        return self.backgrounds.index.grid.geometry.shape[0]

    @property
    def _record_counts(self) -> tuple[int, int]:
        """Number of backgrounds and number of signals."""
        signal_count = self.signals.index.count_records(self.y_map_names)
        return self.backgrounds.index.counts[self.split], signal_count

    def iterate_skies(self, side_pixels: int, stride: int = 1) -> Iterator[LabeledSky]:
        """Yield the central crop of every `stride`-th pair, with the native beam of each band."""
        pairs = zip(self._cycle_backgrounds(), self._cycle_signals(), strict=True)
        for background, signal in itertools.islice(pairs, 0, len(self), stride):
            yield self._inject_and_crop(background, signal, side_pixels, rng=None)

    def build_training_batches(
        self, encoder: Encoder, config: SzTrainingConfig, epoch: int, completed_steps: int
    ) -> Batches:
        """Build this worker's micro-batches for the rest of `epoch`.

        Each epoch pairs backgrounds and signals afresh and takes ``config.crops`` randomly placed
        and flipped crops of each pair. The draws depend only on ``config.seed`` and `epoch`.
        """
        seed = (config.seed, epoch)
        rng = np.random.default_rng(seed)
        crop_indices = rng.permutation(len(self) * config.crops)
        record_indices = [
            rng.permutation(count)[crop_indices % len(self) % count]
            for count in self._record_counts
        ]
        indices = select_worker_micro_batches(
            np.column_stack([crop_indices, *record_indices]), config, completed_steps
        )
        return self._build_batches(indices, encoder, config.crop, seed)

    def build_validation_batches(self, encoder: Encoder, *, side_pixels: int) -> Batches:
        """Build batches of one central crop each, one per pair."""
        indices = np.arange(len(self))[:, None, None] % [len(self), *self._record_counts]
        return self._build_batches(indices, encoder, side_pixels, seed=None)

    def _cycle_backgrounds(self) -> Iterator[bytes]:
        while True:
            yield from self.backgrounds.read_serialized(self.split)

    def _cycle_signals(self) -> Iterator[bytes]:
        """Interleave the y maps, so that the first few pairs do not all come from one."""
        while True:
            for records in zip(*map(self.signals.read_serialized, self.y_map_names), strict=True):
                yield from records

    def _inject_and_crop(
        self,
        background_record: bytes,
        signal_record: bytes,
        side_pixels: int,
        rng: np.random.Generator | None,
    ) -> LabeledSky:
        """Decode and combine one pair. The crop is random, or central if `rng` is None."""
        max_offset = self.side_pixels - side_pixels
        row, column = (
            (max_offset // 2,) * 2 if rng is None else rng.integers(max_offset + 1, size=2).tolist()
        )
        return inject_signal(
            self.backgrounds.decode_record(background_record),
            self.signals.decode_record(signal_record),
            fwhm_arcmin=self.fwhm_arcmin,
            corner=(row, column),
            side=side_pixels,
        )

    def _build_batches(
        self, indices: np.ndarray, encoder: Encoder, side_pixels: int, seed: Sequence[int] | None
    ) -> Batches:
        """Encode the crops at `indices`; they are central and not flipped if `seed` is None.

        `indices` has shape ``(batch, example, 3)``, and holds the index of the crop, of its
        background and of its signal.
        """

        def encode_crop(crop_index: int, background: bytes, signal: bytes) -> list[np.ndarray]:
            rng = None if seed is None else np.random.default_rng([*seed, crop_index])
            example = encoder.encode(self._inject_and_crop(background, signal, side_pixels, rng))
            flip_axes = () if rng is None else tuple(axis for axis in (-2, -1) if rng.integers(2))
            return [np.array(np.flip(array, flip_axes), np.float32) for array in example]

        crop_indices, background_indices, signal_indices = indices.reshape(-1, 3).T
        sources = [
            tf_data.slice_array(crop_indices),
            read_records_by_index(self.backgrounds, [self.split], background_indices),
            read_records_by_index(self.signals, self.y_map_names, signal_indices),
        ]
        image_shape = (side_pixels, side_pixels)
        return tf_data.map_to_batches(
            encode_crop,
            sources,
            ((encoder.channel_count, *image_shape), image_shape),
            batch_size=indices.shape[1],
            prefetch_count=2,
        )
