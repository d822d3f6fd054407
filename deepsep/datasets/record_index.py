"""The index of a set of TFRecords: its contents and its shard files. Loads no TensorFlow."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from deepsep.io.versions import VersionedRecord
from deepsep.runtime.sharding import SINGLE_SHARD, Shard
from deepsep.sky.instrument import AnyGrid, Instrument

RecordKind = Literal["skies", "backgrounds", "signals"]

type FactoriesBySplit = dict[str, list[Callable[[], Any]]]
"""For each split, one function per record that generates its contents."""

INDEX_FILE = "records.json"
MAX_RECORD_BYTES = 2**31 - 2**20  # a protocol buffer is limited to 2 GiB

_MAX_RECORDS_PER_SHARD = 8
_TARGET_SHARD_BYTES = 2**26


class ShardFile(NamedTuple):
    """One TFRecord file, and the indices within `split` of the records that it holds."""

    path: Path
    split: str
    record_indices: range


class RecordIndex(VersionedRecord):
    """The contents of ``records.json``. Two sets with equal indexes hold the same records.

    Attributes
    ----------
    counts
        Number of records in each split. For signals, each y map is a split.
    origin
        The configuration values and file digests that determine the records, in addition to
        `instrument` and `grid`.
    """

    instrument: Instrument
    grid: AnyGrid
    counts: dict[str, int]
    origin: dict[str, Any]
    kind: RecordKind = "skies"

    @property
    def bytes_per_record(self) -> int:
        """Size of the maps in one record: float32 values, and one byte per mask pixel."""
        band_bytes = 4 * len(self.instrument.bands)
        bytes_per_pixel = {
            "skies": band_bytes + 5,
            "backgrounds": band_bytes + 1,
            "signals": 12 if self.origin.get("correlated") else 4,
        }
        return self.grid.geometry.size * bytes_per_pixel[self.kind]

    @property
    def records_per_shard(self) -> int:
        """Number of records in each shard but the last of a split. Part of the stored format."""
        return max(1, min(_MAX_RECORDS_PER_SHARD, _TARGET_SHARD_BYTES // self.bytes_per_record))

    def count_records(self, splits: Iterable[str]) -> int:
        """Count the records in `splits`."""
        return sum(self.counts[split] for split in splits)

    def list_shards(self, directory: Path, split: str) -> list[ShardFile]:
        """List the shard files of `split`, in record order."""
        shard_size, record_indices = self.records_per_shard, range(self.counts[split])
        starts = record_indices[::shard_size]
        return [
            ShardFile(
                directory / f"{split}-{shard_index:05d}-of-{len(starts):05d}.tfrecord",
                split,
                record_indices[start : start + shard_size],
            )
            for shard_index, start in enumerate(starts)
        ]

    def list_missing_shards(self, directory: Path, shard: Shard = SINGLE_SHARD) -> list[ShardFile]:
        """List the files that the job `shard` is to write and that do not exist yet."""
        files = [file for split in self.counts for file in self.list_shards(directory, split)]
        return [file for file in shard.select_items(files) if not file.path.exists()]


def count_patch_pairs(
    backgrounds: RecordIndex, split: str, signals: RecordIndex, y_map_names: Iterable[str]
) -> int:
    """Count the background-signal pairs of one epoch, in which the smaller set repeats."""
    return max(backgrounds.counts[split], signals.count_records(y_map_names))
