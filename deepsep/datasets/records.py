"""Reading and writing of sharded TFRecords, with one sky, background or signal per record.

Records hold maps rather than network features, so one set serves every method and the ILCs.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from deepsep.datasets.record_index import INDEX_FILE, FactoriesBySplit, RecordIndex, ShardFile
from deepsep.datasets.schema import decode_record, encode_record
from deepsep.datasets.tf_data import CorruptRecordError, read_shard, write_shard
from deepsep.io.atomic_writes import replace_file_atomically
from deepsep.io.npz import DAMAGED_CACHE_MESSAGE
from deepsep.io.versions import read_record
from deepsep.runtime.errors import InputError
from deepsep.runtime.sharding import SINGLE_SHARD, Shard
from deepsep.runtime.threads import MAX_PARALLEL_PIXEL_COUNT, run_thread_pool

# Index entries whose values are too long to quote in an error message.
_UNPRINTABLE_DIFFERENCES = {
    "instrument": "the instrument has changed",
    "grid": "the pixelization or the output beam has changed",
    "files": "an input file has changed",
}


@dataclass(frozen=True)
class RecordSet:
    """A directory of TFRecord shards and the index that describes them."""

    directory: Path
    index: RecordIndex

    def list_shard_paths(self, split: str) -> list[Path]:
        """List the files of `split`, in record order."""
        return [file.path for file in self.index.list_shards(self.directory, split)]

    def decode_record(self, record: bytes) -> Any:
        """Parse a serialized record as a `LabeledSky`, `SkyMaps` or `SignalPatch`."""
        return decode_record(record, self.index.kind, self.index.instrument, self.index.grid)

    def read_splits(self, *splits: str) -> Iterator[Any]:
        """Yield the decoded records of `splits`, in order."""
        return map(self.decode_record, self.read_serialized(*splits))

    def read_serialized(self, *splits: str) -> Iterator[bytes]:
        """Yield the serialized records of `splits`. A damaged shard raises `InputError`."""
        for split in splits:
            for file in self.index.list_shards(self.directory, split):
                # Checksums cannot detect truncation between two records, so count them as well.
                record_count = 0
                for record in read_shard(file.path):
                    yield record
                    record_count += 1
                if record_count != len(file.record_indices):
                    raise InputError(f"{file.path}: {DAMAGED_CACHE_MESSAGE}")


@contextmanager
def identify_damaged_shards(*record_sets: RecordSet) -> Iterator[None]:
    """Replace a pipeline's report of corrupt or missing records by one that names the file."""
    try:
        yield
    except CorruptRecordError, EOFError:
        for records in record_sets:
            for _ in records.read_serialized(*records.index.counts):
                pass
        raise


def write_records(
    directory: Path,
    index: RecordIndex,
    factories: FactoriesBySplit,
    *,
    shard: Shard = SINGLE_SHARD,
    progress: bool,
) -> RecordSet:
    """Write the shard files that do not exist yet, each atomically.

    Parameters
    ----------
    directory
        Receives the shard files and ``records.json``.
    index
        Describes the records.
    factories
        For each split, one function per record that creates its contents.
    shard
        The portion of the files that this process writes.
    progress
        Whether to show a progress bar.

    Raises
    ------
    InputError
        If `directory` holds records with a different index.
    """
    index_path = directory / INDEX_FILE
    if any(directory.glob("*.tfrecord")):
        _check_same_index(index_path, index)
    missing_files = index.list_missing_shards(directory, shard)
    if missing_files:
        index.write_json(index_path)

    def write_file(file: ShardFile) -> int:
        records = (encode_record(factories[file.split][i]()) for i in file.record_indices)
        with replace_file_atomically(file.path) as temporary_path:
            write_shard(temporary_path, records)
        return len(file.record_indices)

    total = sum(len(file.record_indices) for file in missing_files)
    parallel = index.grid.geometry.size <= MAX_PARALLEL_PIXEL_COUNT
    with tqdm(
        desc=index.kind.title(), total=total, unit="sky", disable=not (progress and total)
    ) as progress_bar:
        for record_count in run_thread_pool(write_file, missing_files, parallel=parallel):
            progress_bar.update(record_count)
    return RecordSet(directory, index)


def _check_same_index(path: Path, index: RecordIndex) -> None:
    stored_index = read_record(RecordIndex, path)
    if stored_index == index:
        return
    current, stored = (
        {**dict(compared), "origin": None, **compared.origin} for compared in (index, stored_index)
    )
    differences = [
        _UNPRINTABLE_DIFFERENCES.get(key)
        or f"{key} is {current.get(key)!r}, stored value is {stored.get(key)!r}"
        for key in current | stored
        if current.get(key) != stored.get(key)
    ]
    raise InputError(
        f"{path} does not match the configuration: {'; '.join(differences)}. Use a different "
        f"--out or delete {path.parent}."
    )
