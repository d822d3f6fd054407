"""Options of `deepsep spectrum`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from deepsep.options.base import REQUIRED, Options
from deepsep.options.common import (
    INSTRUMENT_CHOICES,
    INSTRUMENT_FLAG,
    UNIT_FLAG,
    MapInputOptions,
    Progress,
    SamplingOptions,
)
from deepsep.options.flags import Argument, Flag
from deepsep.options.value_types import (
    InstrumentSource,
    MapOrBandSources,
    MapSource,
    ModelSource,
    PathLike,
    PathList,
    StrPerBand,
)
from deepsep.runtime.errors import InputError

Weighting = Literal["uniform", "quiet", "inverse-variance", "log"]
EstimatorName = Literal["master", "polspice"]
CouplingEngine = Literal["namaster", "ducc0"]


class EstimatorOptions(Options):
    """Pixel weights and binning of a spectrum. A bias correction stores them, in this order."""

    weights: Annotated[Weighting, Flag()] = Field(
        default="uniform",
        description="Pixel weights. `inverse-variance` is 1 / sigma^2, `log` is its logarithm "
        "minus the minimum, and `quiet` keeps the large regions among the 75 % of pixels with the "
        "lowest sigma.",
    )
    sigma_max: Annotated[float | None, Flag()] = Field(
        default=None, gt=0, description="Mask the pixels whose sigma exceeds this, in uK or y."
    )
    apodize_arcmin: Annotated[float | None, Flag("--apodize", "ARCMIN")] = Field(
        default=None,
        ge=0,
        le=3600,
        description="Width of the mask's raised-cosine apodization in arcmin; 0 for none. Default: "
        "two beam FWHM or three pixels, whichever is larger.",
    )
    estimator: Annotated[EstimatorName, Flag()] = Field(
        default="master", description="Pseudo-C_l estimator. `polspice` needs a HEALPix map."
    )
    theta_max_deg: Annotated[float | None, Flag("--theta-max", "DEG")] = Field(
        default=None,
        gt=0,
        le=180,
        description="Angle in degrees at which PolSpice's apodization of the correlation function "
        "reaches zero. Default: the largest separation that the mask samples.",
    )
    bin_width: Annotated[int | None, Flag(metavar="N")] = Field(
        default=None,
        ge=1,
        description="Multipoles per bin. Bins start at l = 2, and a partial last bin is dropped. "
        "Default: 33; less at low nside, and more on a small sky area.",
    )
    lmax: Annotated[int | None, Flag()] = Field(
        default=None,
        ge=2,
        description="Highest multipole, on the sphere up to 3 nside - 1 and 8192. Default: the "
        "least of 2.1 nside, 6000 and the multipole at which the beam falls to 0.01.",
    )


class SpectrumOptions(EstimatorOptions, MapInputOptions, SamplingOptions):
    """Options of `power_spectrum`."""

    positional_keyword: ClassVar = "source"

    source: Annotated[MapOrBandSources, Argument(metavar="MAP", value_type=list[str])] = Field(
        default=REQUIRED,
        description="Map of the CMB or of y. With `model` it may be the band maps instead, as "
        "`[BAND=]FILE...`.",
    )
    out: Annotated[PathLike | None, Flag(metavar="DIR", required=True)] = Field(
        default=None,
        description="Directory for `bandpowers.ecsv`, `windows.npz` and `report.html`.",
    )
    cross: Annotated[MapSource | None, Flag(metavar="MAP")] = Field(
        default=None,
        description="Second map on the same pixels with independent noise, for a cross-spectrum.",
    )
    mask: Annotated[MapSource | None, Flag(metavar="FILE")] = Field(
        default=None,
        description="Binary mask, weights from 0 to 1, or hit counts, at any resolution.",
    )
    whole_sky: Annotated[bool, Flag()] = Field(
        default=False,
        description="Keep the Galactic plane even if it raises the power. Otherwise latitudes "
        "below 20 degrees are then masked.",
    )
    premultiplied: Annotated[bool | None, Flag()] = Field(
        default=None,
        description="Whether the map is already multiplied by `mask`. Default: a map that appears "
        "to be is rejected.",
    )
    solar_dipole: Annotated[bool | None, Flag()] = Field(
        default=None,
        description="Whether an image, or the band maps for `model`, contain the solar dipole. "
        "Default: detected from the maps.",
    )
    unit: Annotated[StrPerBand | None, replace(UNIT_FLAG, metavar="UNIT")] = Field(
        default=None,
        description="Unit of the map: `K`, `mK`, `uK` or `y`. Default: the header's value.",
    )
    fwhm_arcmin: Annotated[float | None, Flag("--fwhm", "ARCMIN")] = Field(
        default=None,
        description="Gaussian beam FWHM of the map in arcmin; 0 for none. Default: the header's "
        "value.",
    )
    beam: Annotated[PathLike | None, Flag(metavar="FILE")] = Field(
        default=None, description="Table of the beam window B_l, instead of `fwhm_arcmin`."
    )
    pixel_window: Annotated[bool, Flag()] = Field(
        default=True,
        description="Whether a HEALPix map includes the pixel window, which is then deconvolved.",
    )
    instrument: Annotated[InstrumentSource | None, INSTRUMENT_FLAG] = Field(
        default=None,
        description="For the spectrum of one band, the instrument that defines its unit conversion "
        f"and beam: {INSTRUMENT_CHOICES}.",
    )
    sigma: Annotated[MapSource | None, Flag(metavar="FILE")] = Field(
        default=None,
        description="Per-pixel uncertainty of the map, for `weights` and `sigma_max`. Default: the "
        "map's `SIGMA` column.",
    )
    engine: Annotated[CouplingEngine | None, Flag()] = Field(
        default=None,
        description="Library that computes the mode-coupling matrix. Default: NaMaster if it is "
        "installed.",
    )
    model: Annotated[ModelSource | None, Flag(metavar="NAME|DIR", value_type=str)] = Field(
        default=None,
        description="CMB model that made the map, or is to make it from band maps. Its bias "
        "correction is applied, with the weights and the estimator for which it was fitted.",
    )
    force_correction: Annotated[bool, Flag()] = Field(
        default=False,
        description="Apply the bias correction even if the model's inputs are out of distribution.",
    )
    theory: Annotated[PathLike | None, Flag(metavar="FILE")] = Field(
        default=None,
        description="Text file with l and a theory spectrum. Default for the CMB: Planck's 2018 "
        "best fit.",
    )
    theory_normalization: Annotated[str | None, Flag(metavar="NAME")] = Field(
        default=None,
        description="Normalization of `theory`: `Dl`, `Cl` or `llCl` in uK^2 or y^2, or `Dl` or "
        "`Cl` with the suffix `_mK2`, `_K2`, `_Tcmb2` or `_1e12`. Default: detected.",
    )
    compare: Annotated[PathList | None, Flag(metavar="DIR", value_type=list[Path])] = Field(
        default=None, description="Output directories of earlier runs, to plot in the report."
    )
    progress: Progress = False

    @property
    def estimator_overrides(self) -> dict[str, Any]:
        """The fields of `EstimatorOptions` that the caller gave."""
        names = EstimatorOptions.model_fields
        return {name: getattr(self, name) for name in names if self._is_given(name)}

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.theory is None and self.theory_normalization is not None:
            raise InputError("--theory-normalization needs --theory FILE.")
        if self.model is not None:
            reason = "The bias correction of --model is valid for one map with the model's weights"
            self.reject_options(reason, "cross", "weights", "sigma_max", "apodize_arcmin")
        return self
