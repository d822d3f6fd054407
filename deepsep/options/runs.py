"""Options of the commands that take a training configuration: `train`, `simulate` and `demo`."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from deepsep.options.base import REQUIRED, ConfigOverrides, Options
from deepsep.options.common import Progress
from deepsep.options.flags import Flag
from deepsep.options.training import MAX_SKY_COUNT, CmbTrainingConfig, SzTrainingConfig
from deepsep.options.value_types import PathLike, TargetComponent

_ConfigPath = Annotated[
    PathLike | None,
    Flag(metavar="FILE.toml"),
    Field(
        description="TOML file of configuration keys. Keywords and flags override it, and it "
        "overrides the preset. Paths in it are relative to the file."
    ),
]
_RunDirectory = Annotated[
    PathLike,
    Flag(metavar="DIR"),
    Field(description="Run directory. An interrupted run with the same configuration resumes."),
]
_Target = Annotated[
    TargetComponent, Flag(), Field(alias="signal", description="Component that is the true map.")
]

_SIMULATE_FLAG_KEYS = {
    "preset",
    "seed",
    "instrument",
    "bands",
    "dust",
    "point_sources",
    "pysm",
    "nside",
    "fwhm_arcmin",
}


class TrainCmbOptions(ConfigOverrides):
    """Options of `train_cmb`."""

    positional_keyword: ClassVar = "out"
    config_classes: ClassVar = (CmbTrainingConfig,)

    out: _RunDirectory = "runs/cmb"
    config: _ConfigPath = None
    progress: Progress = True


class TrainSzOptions(ConfigOverrides):
    """Options of `train_sz`."""

    positional_keyword: ClassVar = "out"
    config_classes: ClassVar = (SzTrainingConfig,)

    out: _RunDirectory = "runs/sz"
    config: _ConfigPath = None
    progress: Progress = True

    @classmethod
    def has_flag(cls, key: str) -> bool:
        return key not in ("dust", "point_sources")


class SimulateSkyOptions(ConfigOverrides):
    """Options of `simulate_sky`."""

    positional_keyword: ClassVar = "number"
    config_classes: ClassVar = (CmbTrainingConfig,)

    number: int = Field(
        default=0, description="Index of the sky, which determines its random draws with the seed."
    )
    target: _Target = "cmb"
    config: _ConfigPath = None


class SimulateFilesOptions(ConfigOverrides):
    """Options of `simulate_files`."""

    positional_keyword: ClassVar = "out"
    config_classes: ClassVar = (CmbTrainingConfig, SzTrainingConfig)

    out: Annotated[PathLike, Flag(metavar="DIR")] = Field(
        default=REQUIRED,
        description="Output directory. A repeated run writes only the missing files.",
    )
    count: Annotated[int | None, Flag()] = Field(
        default=None,
        ge=1,
        le=MAX_SKY_COUNT,
        description="Number of FITS skies, by default 1. For TFRecords it sets `train_skies`, or "
        "`backgrounds` for y.",
    )
    file_format: Annotated[Literal["fits", "tfrecord"], Flag("--format")] = Field(
        default="fits",
        description="`fits` writes a file for each band and for the true map, and a manifest. "
        "`tfrecord` writes the records that a training run in `out` will use.",
    )
    target: _Target = "cmb"
    config: _ConfigPath = None
    shard: Annotated[str | None, Flag(metavar="I/N")] = Field(
        default=None,
        description="Write only shard I of N (I from 1 to N) of the skies, as one job of an array.",
    )
    progress: Progress = True

    @classmethod
    def has_flag(cls, key: str) -> bool:
        return key in _SIMULATE_FLAG_KEYS


class DemoOptions(Options):
    """Options of `run_demo`."""

    positional_keyword: ClassVar = "out"

    out: _RunDirectory = "runs/demo"
    progress: Progress = True
