"""Loading of a training configuration: keywords override a TOML file, which overrides a preset."""

import glob
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from deepsep.io import instruments
from deepsep.io.bands import split_band_label
from deepsep.io.files import PathLike, read_toml, wrap_input_errors
from deepsep.options.training import (
    PETROFF_BANDS,
    CmbTrainingConfig,
    SzTrainingConfig,
    TrainingConfig,
)
from deepsep.runtime.errors import InputError
from deepsep.sky.instrument import Instrument

_BASE_BATCH_SIZE = TrainingConfig.model_fields["batch"].default
_SZU_PIXELS_PER_MICRO_BATCH = 8 * 128**2

_PATH_KEYS = {"instrument", "manifest", "mask", "pysm_file"}
_PATTERN_KEYS = {"real_maps", "y_maps", "catalogs"}


def expand_file_patterns(
    entries: Iterable[PathLike], directory: Path, *, labeled: bool
) -> list[str]:
    """Expand glob patterns relative to `directory`, with each one's matches sorted by name.

    A pattern without a match is kept, so that its reader reports it. If `labeled`, an entry may
    have a ``BAND=`` prefix, which each of its matches keeps.
    """
    paths = []
    for entry in entries:
        label, pattern = split_band_label(str(entry)) if labeled else (None, str(entry))
        names = sorted(glob.glob(str(pattern), root_dir=directory)) or [str(pattern)]  # noqa: PTH207
        prefix = f"{label}=" if label else ""
        paths += [f"{prefix}{directory / name}" for name in names]
    return paths


def _resolve_paths(values: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Convert the values that name files to strings, relative to `directory`."""
    resolved = dict(values)
    for key in _PATH_KEYS & values.keys():
        if isinstance(values[key], str | Path) and values[key] not in instruments.PRESETS:
            path = directory / values[key]
            # `validate` reads the PySM file again, from any working directory.
            resolved[key] = str(path.absolute() if key == "pysm_file" else path)
    for key in _PATTERN_KEYS & values.keys():
        entries = values[key]
        if isinstance(entries, dict):
            entries = [f"{band_name}={path}" for band_name, path in entries.items()]
        elif not isinstance(entries, list | tuple):
            entries = [entries]
        resolved[key] = expand_file_patterns(entries, directory, labeled=key == "real_maps")
    return resolved


def _load_explicit_config[Config: TrainingConfig](
    config_class: type[Config], path: PathLike | None, overrides: dict[str, Any]
) -> Config:
    """Validate the keys of the file and of `overrides`, without a preset. None means omitted."""
    values: dict[str, Any] = {}
    if path is not None:
        with wrap_input_errors(path):
            values = _resolve_paths(read_toml(path), Path(path).parent)
            config_class(**values)  # so that an error names the file
    given_overrides = {key: value for key, value in overrides.items() if value is not None}
    values |= _resolve_paths(given_overrides, Path())
    with wrap_input_errors("Invalid configuration"):
        return config_class(**values)


def read_explicit_keys(config_class: type[TrainingConfig], path: PathLike | None) -> dict[str, Any]:
    """Read the keys that a file sets, directly or through the preset that it names."""
    explicit = _load_explicit_config(config_class, path, {})
    return config_class.presets[explicit.preset] | explicit.model_dump(exclude_unset=True)


def _apply_defaults[Config: TrainingConfig](explicit: Config, defaults: dict[str, Any]) -> Config:
    return type(explicit)(**defaults | explicit.model_dump(exclude_unset=True))


def _complete_config[Config: TrainingConfig](
    explicit: Config, defaults: dict[str, Any], worker_count: int
) -> Config:
    """Apply `defaults`, and ensure that the batch divides among replicas and micro-batches."""
    replica_count = explicit.replicas * worker_count
    default_batch = math.lcm(_BASE_BATCH_SIZE, replica_count * explicit.accumulate)
    config = _apply_defaults(explicit, {"batch": default_batch} | defaults)
    if config.batch % (divisor := replica_count * config.accumulate):
        alternative = ", or lower --accumulate" if config.accumulate > 1 else ""
        raise InputError(
            f"--batch must be a multiple of {divisor} (replica count {replica_count} times "
            f"--accumulate {config.accumulate}), got {config.batch}. Change --batch{alternative}."
        )
    return config


def load_cmb_config(
    path: PathLike | None = None, worker_count: int = 1, /, **overrides: Any
) -> CmbTrainingConfig:
    """Load the configuration of a CMB run from its preset, the TOML file `path` and `overrides`.

    The default nside is capped at the instrument's, and the default batch size follows the number
    of replicas in all `worker_count` workers.
    """
    explicit = _load_explicit_config(CmbTrainingConfig, path, overrides)
    defaults = dict(explicit.presets[explicit.preset])
    if explicit.preset == "paper" and explicit.instrument == "planck":
        defaults["bands"] = PETROFF_BANDS
    if _apply_defaults(explicit, defaults).is_paper_recipe:  # one sky per replica and micro-batch
        defaults["batch"] = explicit.replicas * worker_count * explicit.accumulate
    instrument_nside = instruments.load_instrument(explicit.instrument).nside
    preset_nside = defaults.get("nside", explicit.nside)
    defaults["nside"] = min(preset_nside, instrument_nside or preset_nside)
    return _complete_config(explicit, defaults, worker_count)


def _count_szu_micro_batches(config: SzTrainingConfig) -> int:
    """Count the fewest equal micro-batches in which SZU's batch fits a small machine.

    Batch normalization uses the statistics of one micro-batch, so the count must not depend on the
    number of devices.
    """
    max_size = max(1, _SZU_PIXELS_PER_MICRO_BATCH // config.crop**2)
    return config.batch // max(size for size in range(1, max_size + 1) if config.batch % size == 0)


def load_sz_config(
    path: PathLike | None = None, worker_count: int = 1, /, **overrides: Any
) -> SzTrainingConfig:
    """Load the configuration of a y run from its preset, the TOML file `path` and `overrides`.

    The default crop is capped at the patch, and the default batch size follows the number of
    replicas in all `worker_count` workers.
    """
    explicit = _load_explicit_config(SzTrainingConfig, path, overrides)
    defaults = dict(explicit.presets[explicit.preset])
    defaults["crop"] = min(defaults.get("crop", explicit.crop), explicit.patch // 16 * 16)
    if (preliminary := _apply_defaults(explicit, defaults)).is_paper_recipe:
        defaults["accumulate"] = _count_szu_micro_batches(preliminary)
    config = _complete_config(explicit, defaults, worker_count)
    if config.crop > config.patch:
        raise InputError(f"--crop must be at most --patch {config.patch}, got {config.crop}.")
    if config.folds > 1 and not config.is_paper_recipe:
        raise InputError(
            f"--folds {config.folds} needs the paper's recipe, which alone cross-validates. Drop "
            "--folds, or add --preset paper."
        )
    return config


def load_configured_instrument(config: TrainingConfig) -> Instrument:
    """Load the instrument of a configuration, with only the selected bands."""
    instrument = instruments.load_instrument(config.instrument)
    return instrument.select_bands(config.bands or instrument.band_names)
