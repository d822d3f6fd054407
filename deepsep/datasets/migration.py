"""Resumption of output directories that were started with the first release's Planck presets.

Those presets had Gaussian beams and top-hat bandpasses. A directory keeps the instrument that it
was started with, so that all of its skies come from one instrument.
"""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from deepsep.datasets.patches import PatchDatasetPlan
from deepsep.datasets.record_index import INDEX_FILE
from deepsep.datasets.skies import DatasetPlan
from deepsep.io.files import wrap_input_errors
from deepsep.io.instruments import load_instrument
from deepsep.io.training_config import load_configured_instrument
from deepsep.options.training import TrainingConfig
from deepsep.sky.instrument import Instrument

log = logging.getLogger(__name__)

_FORMAT_1_PRESET = Path(__file__).parents[1] / "instruments" / "planck-format-1.toml"
_FILES_WITH_INSTRUMENT = ("skies.json", f"records/{INDEX_FILE}", f"records/signals/{INDEX_FILE}")
_RESUME_MESSAGE = (
    "%s was started with Gaussian beams and top-hat bandpasses for Planck; resuming with those."
)


def _load_format_1_preset(config: TrainingConfig) -> Instrument | None:
    """Load the run's instrument as the first release defined it; None if that has not changed."""
    if config.instrument not in ("planck", "planck-hfi"):
        return None
    instrument = load_instrument(_FORMAT_1_PRESET).select_bands(
        load_configured_instrument(config).band_names
    )
    return instrument.model_copy(update={"name": config.instrument})


def _read_key(path: Path, key: str) -> Any:
    """Read one key of a JSON file; None if the file or the key does not exist."""
    if not path.is_file():
        return None
    with wrap_input_errors(path):
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    return content.get(key) if isinstance(content, dict) else None


def find_stored_preset(config: TrainingConfig, output_directory: Path) -> Instrument | None:
    """Return the format-1 Planck preset if the directory's skies were made with it, else None."""
    if (preset := _load_format_1_preset(config)) is None:
        return None
    stored = (_read_key(output_directory / name, "instrument") for name in _FILES_WITH_INSTRUMENT)
    if preset.model_dump(mode="json") not in stored:
        return None
    log.info(_RESUME_MESSAGE, output_directory)
    return preset


def plan_for_directory[Config: TrainingConfig, Plan: (DatasetPlan, PatchDatasetPlan)](
    build_plan: Callable[[Config, Instrument | None], Plan], config: Config, output_directory: Path
) -> Plan:
    """Plan a run's skies, with the instrument that `output_directory` was started with.

    A run whose records were deleted is recognized by the digest in its `run.json`. Any other
    difference from what is stored is left for the caller to reject.
    """
    plan = build_plan(config, find_stored_preset(config, output_directory))
    stored_digest = _read_key(output_directory / "run.json", "skies_digest")
    if stored_digest in (None, plan.digest) or (preset := _load_format_1_preset(config)) is None:
        return plan
    format_1_plan = build_plan(config, preset)
    if format_1_plan.digest != stored_digest:
        return plan
    log.info(_RESUME_MESSAGE, output_directory)
    return format_1_plan
