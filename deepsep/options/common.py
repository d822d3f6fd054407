"""Options that several commands share."""

import operator
from functools import partial
from typing import Annotated

from pydantic import Field

from deepsep.options.base import Options
from deepsep.options.flags import Flag, parse_per_band
from deepsep.options.value_types import FloatPerBand, MapSource, Names, StrPerBand, Wcs

COLUMN_FLAG = Flag(metavar="NAME", value_type=list[str])
INSTRUMENT_FLAG = Flag(metavar="NAME|FILE", value_type=str)
UNIT_FLAG = Flag(metavar="[BAND=]UNIT", value_type=list[str], parse=partial(parse_per_band, str))

INSTRUMENT_CHOICES = "`planck`, `planck-hfi`, `wmap-1deg` or a TOML file"

Progress = Annotated[
    bool,
    Flag("--quiet", parse=operator.not_, help="Show no progress bars, and log only warnings."),
    Field(description="Show progress bars. The command line shows them unless `--quiet` is given."),
]


class MapInputOptions(Options):
    """How to read input maps."""

    mask: Annotated[MapSource | None, Flag(metavar="FILE")] = Field(
        default=None,
        description="Map that is 1 where the sky is to be used, at any resolution. Other pixels "
        "are treated as unobserved.",
    )
    column: Annotated[Names | None, COLUMN_FLAG] = Field(
        default=None,
        description="FITS column or extension to read. Each name applies to the files that have "
        "it, masks included. Default: the intensity, identified by its name.",
    )
    nest: bool = Field(
        default=False,
        description="Whether HEALPix arrays are in NESTED order. Files state their own ordering.",
    )
    frame: str | None = Field(
        default=None,
        description="Coordinate frame of HEALPix arrays: `G` (Galactic), `C` (equatorial) or `E` "
        "(ecliptic). Default: Galactic.",
    )
    wcs: Wcs | None = Field(
        default=None, description="World coordinate system of arrays that are images."
    )


class BandInputOptions(MapInputOptions):
    """How to read the maps of an instrument's bands."""

    unit: Annotated[StrPerBand | None, UNIT_FLAG] = Field(
        default=None,
        description="Unit of the band maps, such as `mK_CMB` or `MJy/sr`. One value applies to the "
        "maps that state none, or to all if all state the same. A value for a band replaces its "
        "header's.",
    )
    fwhm_arcmin: Annotated[
        FloatPerBand | None,
        Flag("--fwhm", "[BAND=]ARCMIN", list[str], partial(parse_per_band, float)),
    ] = Field(
        default=None,
        description="Gaussian beam FWHM of the band maps in arcmin, for all bands or by band. "
        "Default: the header's value, or else the instrument's beam.",
    )
    solar_dipole: Annotated[bool | None, Flag()] = Field(
        default=None,
        description="Whether the band maps contain the solar dipole, which is then subtracted. "
        "Default: detected from the maps.",
    )


class SamplingOptions(Options):
    """Monte Carlo dropout sampling of a CMB model."""

    passes: Annotated[int | None, Flag(metavar="N")] = Field(
        default=None,
        ge=2,
        description="Number of Monte Carlo dropout samples of a CMB model. Default: the model's "
        "value.",
    )
    seed: Annotated[int, Flag()] = Field(
        default=0, ge=0, le=2**31 - 1, description="Seed of the dropout samples."
    )
