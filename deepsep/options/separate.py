"""Options of `deepsep separate`."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from deepsep.options.base import REQUIRED
from deepsep.options.common import (
    INSTRUMENT_CHOICES,
    INSTRUMENT_FLAG,
    BandInputOptions,
    Progress,
    SamplingOptions,
)
from deepsep.options.flags import Argument, Flag, parse_integer_list, parse_list
from deepsep.options.value_types import (
    BandSources,
    IlcName,
    InstrumentSource,
    ModelSource,
    Multipoles,
    Names,
    PathLike,
)
from deepsep.runtime.errors import InputError

DEFAULT_CIB_INDEX = 1.7
DEFAULT_CIB_KELVIN = 10.7

# The stored description of an ILC's weights has the same ranges.
CIB_INDEX_RANGE = Field(ge=0, le=4)
CIB_KELVIN_RANGE = Field(ge=2, le=100)
ILC_BIAS_RANGE = Field(ge=1e-6, le=0.5)

NilcPreset = Literal["default", "paper"]

_ILC_OPTIONS = (
    "instrument",
    "out_nside",
    "out_fwhm_arcmin",
    "deproject",
    "cib_index",
    "cib_kelvin",
)
_NILC_OPTIONS = ("save_weights", "nilc_preset", "peaks", "ilc_bias")


def _parse_components(entries: list[str]) -> list[str]:
    return parse_list(",".join(entries).lower())


class SeparateOptions(BandInputOptions, SamplingOptions):
    """Options of `separate_cmb` and `separate_y`."""

    positional_keyword: ClassVar = "maps"

    maps: Annotated[BandSources, Argument(metavar="[BAND=]FILE...", value_type=list[str])] = Field(
        default=REQUIRED,
        description="One HEALPix map or image per band. A file is identified by its `BAND=` "
        "prefix, or else by its header.",
    )
    out: Annotated[PathLike | None, Flag(metavar="OUT.fits", required=True)] = Field(
        default=None, description="FITS file for the estimated map and its uncertainty."
    )
    model: Annotated[ModelSource | None, Flag(metavar="NAME|DIR", value_type=str)] = Field(
        default=None,
        description="Trained model: `planck-cmb`, `wmap-1deg-cmb`, `planck-y`, `planck-hfi-y` or "
        "a model directory. Give exactly one of `model`, `method` and `weights`.",
    )
    method: Annotated[IlcName | None, Flag()] = Field(
        default=None, description="The pixel ILC or the needlet ILC, which needs `instrument`."
    )
    weights: Annotated[PathLike | None, Flag(metavar="FILE.npz")] = Field(
        default=None,
        description="Needlet ILC weights from `save_weights`, to apply to maps with the same bands "
        "and grid.",
    )
    instrument: Annotated[InstrumentSource | None, INSTRUMENT_FLAG] = Field(
        default=None, description=f"Instrument of an ILC's bands: {INSTRUMENT_CHOICES}."
    )
    out_nside: Annotated[int | None, Flag()] = Field(
        default=None,
        description="HEALPix nside of an ILC's output. Default: that of the finest input; for the "
        "pixel ILC of the CMB, that of the coarsest.",
    )
    out_fwhm_arcmin: Annotated[float | None, Flag("--out-fwhm", "ARCMIN")] = Field(
        default=None,
        description="Beam FWHM of an ILC's output in arcmin. Default: the median of the bands; for "
        "y, no less than the narrowest beam up to 120 GHz (10 for Planck); for the pixel ILC of "
        "the CMB, the widest beam.",
    )
    deproject: Annotated[
        Names | None, Flag(metavar="A,B,...", value_type=list[str], parse=_parse_components)
    ] = Field(
        default=None,
        description="Components to which an ILC has zero response: `cib`, `cib-index` (the "
        "derivative of the CIB's SED with respect to its spectral index), `cmb` or `y`.",
    )
    cib_index: Annotated[float | None, Flag(), CIB_INDEX_RANGE] = Field(
        default=None,
        description="Spectral index of the deprojected CIB's modified blackbody. Default: "
        f"{DEFAULT_CIB_INDEX}.",
    )
    cib_kelvin: Annotated[float | None, Flag(), CIB_KELVIN_RANGE] = Field(
        default=None,
        description="Temperature of the deprojected CIB's modified blackbody in K. Default: "
        f"{DEFAULT_CIB_KELVIN}.",
    )
    nilc_preset: Annotated[NilcPreset | None, Flag()] = Field(
        default=None,
        description="Needlet family: cosine needlets (`default`), or the differences of Gaussians "
        "of Pratt et al. 2025 (`paper`).",
    )
    peaks: Annotated[
        Multipoles | None, Flag(metavar="L,L,...", value_type=str, parse=parse_integer_list)
    ] = Field(
        default=None,
        description="Multipoles at which the cosine needlets peak, in increasing order. Default: "
        "derived from the output grid.",
    )
    ilc_bias: Annotated[float | None, Flag(), ILC_BIAS_RANGE] = Field(
        default=None,
        description="Fraction of the target's amplitude that the needlet ILC may lose to chance "
        "correlations. It sets the size of the covariance kernels. Default: 0.004 for the CMB, "
        "0.01 for y.",
    )
    save_weights: Annotated[PathLike | None, Flag(metavar="FILE.npz")] = Field(
        default=None, description="File to which the needlet ILC's weights are written."
    )
    progress: Progress = False

    @model_validator(mode="after")
    def _check_method_options(self) -> Self:
        if sum(value is not None for value in (self.model, self.method, self.weights)) != 1:
            raise InputError(
                "Give either --model NAME|DIR, or --method ilc|nilc with --instrument NAME|FILE, "
                "or --weights FILE."
            )
        if self.method is None:
            reason = "A model or a weights file defines its own bands, grid and constraints"
            self.reject_options(reason, *_ILC_OPTIONS, *_NILC_OPTIONS)
        elif self.instrument is None:
            raise InputError(
                f"--method {self.method} needs --instrument: {INSTRUMENT_CHOICES.replace('`', '')}."
            )
        elif self.method == "ilc":
            self.reject_options("The pixel ILC has no needlets", *_NILC_OPTIONS)
        return self


class PredictTilesOptions(SeparateOptions):
    """Options of `predict_tiles`."""

    shard: Annotated[str, Flag(metavar="I/N", required=False)] = Field(
        description="Predict only shard I of N (I from 1 to N) of an SZU model's tiles, as one job "
        "of an array, and cache them beside `out`. A later run without `shard` assembles them."
    )
