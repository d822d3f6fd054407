"""`run.json`, which ensures that a run directory is resumed only with its own configuration."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from deepsep.io.output_paths import lock_directory
from deepsep.io.versions import VersionedRecord, read_record
from deepsep.options.training import CmbTrainingConfig, SzTrainingConfig
from deepsep.runtime.errors import InputError

RUN_FILE = "run.json"

_RESULT_NAMES = ("checkpoint.npz", "candidates", "model", "report.html")

# These keys may change on resume. A path has many spellings, and `skies_digest` covers the content
# of the file. The number of replicas does not affect a training step.
_UNCHECKED_KEYS = {
    "instrument",
    "manifest",
    "real_maps",
    "y_maps",
    "catalogs",
    "mask",
    "replicas",
    "pysm_file",
}


class RunRecord(VersionedRecord):
    """The content of `run.json`: the training configuration and the digest of the dataset."""

    settings: CmbTrainingConfig | SzTrainingConfig
    skies_digest: str


@contextmanager
def claim_run_directory(directory: Path, record: RunRecord) -> Iterator[None]:
    """Lock `directory` and write `record`, or check it against the run whose results are there."""
    with lock_directory(directory):
        if any((directory / name).exists() for name in _RESULT_NAMES):
            check_same_run(directory, record)
        else:
            record.write_json(directory / RUN_FILE)
        yield


def check_same_run(directory: Path, record: RunRecord) -> None:
    """Raise `InputError` unless `run.json` in `directory` describes the same run as `record`."""
    if not (directory / RUN_FILE).exists():
        raise InputError(
            f"{directory} contains results that this run would replace. Use a different --out."
        )
    stored = read_record(RunRecord, directory / RUN_FILE)
    if type(stored.settings) is not type(record.settings):
        raise InputError(
            f"{directory} contains a run for the other target component. Use a different --out."
        )
    differences = [
        f"{key} was {getattr(stored.settings, key)!r} and is now {value!r}"
        for key, value in record.settings
        if key not in _UNCHECKED_KEYS and value != getattr(stored.settings, key)
    ]
    if not differences and record.skies_digest != stored.skies_digest:
        differences = ["the instrument or an input file has changed"]
    if differences:
        raise InputError(
            f"{directory} contains a run with a different configuration: {'; '.join(differences)}. "
            "Resume it with the stored configuration, or use a different --out."
        )
