"""Options of `deepsep validate`."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from deepsep.options.common import INSTRUMENT_CHOICES, INSTRUMENT_FLAG, BandInputOptions, Progress
from deepsep.options.flags import Argument, Flag, parse_named_patterns
from deepsep.options.training import MAX_SKY_COUNT
from deepsep.options.value_types import (
    BandSources,
    IlcName,
    IlcOrCallable,
    MapSource,
    ModelSource,
    NamedPatterns,
    PathLike,
    PathList,
    TargetComponent,
)
from deepsep.runtime.errors import InputError

CorrectionProcedure = Literal["default", "paper"]


class ValidateOptions(BandInputOptions):
    """Options of `validate`."""

    positional_keyword: ClassVar = "model"

    model: Annotated[ModelSource | None, Argument(metavar="MODEL", value_type=str)] = Field(
        default=None,
        description="Name of a packaged model, or a model directory. Give either this or `method`.",
    )
    out: Annotated[PathLike | None, Flag(metavar="DIR", required=True)] = Field(
        default=None, description="Directory for `report.html` and `scores.json`."
    )
    method: Annotated[IlcOrCallable | None, Flag(value_type=IlcName)] = Field(
        default=None,
        description="The pixel ILC or the needlet ILC. In Python it may also be a function from "
        "`SkyMaps` to a map or a `Separation`.",
    )
    target: Annotated[TargetComponent | None, Flag()] = Field(
        default=None, alias="signal", description="Target component of `method`. Default: `cmb`."
    )
    instrument: Annotated[PathLike | None, INSTRUMENT_FLAG] = Field(
        default=None,
        description=f"Instrument to simulate for `method`: {INSTRUMENT_CHOICES}. Default: that of "
        "`config`, or else `planck`.",
    )
    nside: Annotated[int | None, Flag()] = Field(
        default=None,
        description="HEALPix nside of the CMB test skies for `method`. Default: as in training.",
    )
    skies: Annotated[int | None, Flag()] = Field(
        default=None,
        ge=2,
        le=MAX_SKY_COUNT // 10,
        description="Number of test skies. Default: 32 for the CMB, 60 patches for y.",
    )
    quick: Annotated[bool, Flag()] = Field(
        default=False,
        description="Use 16 test skies, and correspondingly fewer in the other tests.",
    )
    config: Annotated[PathLike | None, Flag(metavar="FILE.toml")] = Field(
        default=None,
        description="Training configuration whose simulator keys replace those of the model.",
    )
    seed: Annotated[int | None, Flag()] = Field(
        default=None,
        ge=0,
        le=2**31 - 2,
        description="Seed of the simulated skies. Default: that of `config` or of the model.",
    )
    manifest: Annotated[PathLike | None, Flag(metavar="FILE.csv")] = Field(
        default=None,
        description="Manifest of external CMB simulations to test on. Its validation split tunes "
        "the ILCs and fits a new bias correction.",
    )
    passes: Annotated[int | None, Flag(metavar="N")] = Field(
        default=None,
        ge=2,
        le=10**4,
        description="Number of Monte Carlo dropout samples of a CMB model. Default: the model's "
        "value.",
    )
    correction: Annotated[CorrectionProcedure | None, Flag()] = Field(
        default=None,
        description="Refit the power spectrum's bias correction with this procedure. Default: use "
        "the model's correction, or fit `default` if it has none.",
    )
    store: Annotated[bool, Flag()] = Field(
        default=False,
        description="Write the bias correction and the input statistics of the training skies to "
        "the model directory.",
    )
    real_maps: Annotated[BandSources | None, Flag("--real-map", "[BAND=]FILE", list[str])] = Field(
        default=None,
        description="Observed band maps or file patterns, for the tests on the real sky. `mask`, "
        "`unit`, `fwhm_arcmin` and `solar_dipole` apply to them.",
    )
    reference: Annotated[MapSource | None, Flag(metavar="MAP")] = Field(
        default=None,
        description="External estimate of the target on the real sky, such as Commander's or "
        "MILCA's.",
    )
    simulations: Annotated[PathList | None, Flag("--simulation", "FILE", list[Path])] = Field(
        default=None,
        description="One or two training configurations or manifests, whose skies are compared "
        "with `real_maps`.",
    )
    save_skies: Annotated[bool, Flag()] = Field(
        default=False, description="Write the test skies to the subdirectory `skies/` of `out`."
    )
    others: Annotated[
        NamedPatterns | None, Flag("--other", "NAME=PATTERN", list[str], parse_named_patterns)
    ] = Field(
        default=None,
        description="Other programs' estimates of the saved test skies: for each name, a file "
        "pattern whose matches sort in the order of the skies.",
    )
    other_unit: Annotated[str | None, Flag(metavar="UNIT")] = Field(
        default=None, description="Unit of `reference` and `others`. Default: the header's value."
    )
    other_fwhm_arcmin: Annotated[float | None, Flag("--other-fwhm", "ARCMIN")] = Field(
        default=None,
        description="Beam FWHM of `reference` and `others` in arcmin. Default: the header's value.",
    )
    progress: Progress = False

    def check_target(self, target: TargetComponent) -> None:
        """Reject the options that do not apply to `target`, which a loaded model may define."""
        if target == "y":
            reason = "Compton y is validated on patches, without dropout or bias correction"
            self.reject_options(reason, "correction", "passes", "nside")

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if (self.model is None) == (self.method is None):
            raise InputError(
                "Give either a model, or --method ilc|nilc with --instrument NAME|FILE."
            )
        if self.model is None:
            names = ["store"] * self.store + ["passes"]
            names += ["correction"] * (self.correction == "paper")
            self.reject_options("--method has no model directory and no dropout", *names)
            self.check_target(self.target or "cmb")
        else:
            reason = "A model defines its own target, bands and grid"
            self.reject_options(reason, "target", "instrument", "nside")
        if self.real_maps is None:
            names = ["mask", "unit", "fwhm_arcmin", "solar_dipole", "reference"]
            names += ["simulations"] * bool(self.simulations)
            self.reject_options("There is no --real-map to which these options apply", *names)
        if self.save_skies and self.out is None:
            raise InputError("save_skies writes to the directory out. Give out as well.")
        return self
