"""Options of the commands that download data and import published weights."""

from typing import Annotated, ClassVar

from pydantic import Field

from deepsep.options.base import REQUIRED, Options
from deepsep.options.common import Progress
from deepsep.options.flags import Argument, Flag
from deepsep.options.value_types import PathLike

_ModelDirectory = Annotated[
    PathLike, Flag(metavar="DIR"), Field(description="New directory for the converted model.")
]


class FetchOptions(Options):
    """Options of `fetch`."""

    positional_keyword: ClassVar = "names"
    is_variadic: ClassVar = True

    names: Annotated[tuple[PathLike, ...], Argument(metavar="NAME...", value_type=list[str])] = (
        Field(default=(), description="Data sets, single files of them, or TOML data manifests.")
    )
    out: Annotated[PathLike | None, Flag(metavar="DIR")] = Field(
        default=None,
        description="Directory for the files. Default: `DEEPSEP_DATA`, or else the user's cache.",
    )
    mirror: Annotated[str | None, Flag(metavar="URL")] = Field(
        default=None,
        description="URL of one directory that contains all the files. Default: `DEEPSEP_MIRROR`, "
        "or else each file's archive.",
    )
    progress: Progress = True


class ImportPetroffOptions(Options):
    """Options of `import_petroff`."""

    positional_keyword: ClassVar = "prefix"

    prefix: Annotated[PathLike, Argument(metavar="CHECKPOINT_PREFIX")] = Field(
        default=REQUIRED, description="Path of the TensorFlow checkpoint, without `.index`."
    )
    normalization: Annotated[PathLike, Flag(metavar="FILE")] = Field(
        description="The authors' `normalization.npz`, with `x_max` in K_CMB and `y_max` in uK."
    )
    out: _ModelDirectory


class ImportSzuOptions(Options):
    """Options of `import_szu`."""

    positional_keyword: ClassVar = "path"

    path: Annotated[PathLike, Argument(metavar="FILE.pth")] = Field(
        default=REQUIRED, description="PyTorch state dict written by the authors' program."
    )
    out: _ModelDirectory
