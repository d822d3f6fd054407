"""Options of `deepsep clusters`."""

from typing import Annotated, ClassVar

from pydantic import Field

from deepsep.options.base import REQUIRED
from deepsep.options.common import MapInputOptions, Progress
from deepsep.options.flags import Argument, Flag
from deepsep.options.value_types import CatalogSource, MapSource, PathLike


class ClusterOptions(MapInputOptions):
    """Options of `measure_clusters`."""

    positional_keyword: ClassVar = "y_map"

    y_map: Annotated[MapSource, Argument(metavar="YMAP")] = Field(
        default=REQUIRED, description="Compton-y map: HEALPix or an image."
    )
    catalog: Annotated[CatalogSource, Flag(metavar="FILE")] = Field(
        description="Cluster catalog: PSZ2, MCXC or any table with positions."
    )
    out: Annotated[PathLike | None, Flag(metavar="OUT.ecsv", required=True)] = Field(
        default=None, description="ECSV file for the measurements, with one row per catalog row."
    )
    report: Annotated[PathLike | None, Flag(metavar="FILE.html")] = Field(
        default=None,
        description="HTML file for the plots and stacks. Default: `out` with the suffix `.html`.",
    )
    compare: Annotated[MapSource | None, Flag(metavar="YMAP")] = Field(
        default=None,
        description="Second y map, such as the needlet ILC's, to measure in the same way and to "
        "plot against the first.",
    )
    sources: Annotated[CatalogSource | None, Flag(metavar="FILE")] = Field(
        default=None, description="Point-source catalog. Clusters near a source are flagged."
    )
    fwhm_arcmin: Annotated[float | None, Flag("--fwhm", "ARCMIN")] = Field(
        default=None,
        ge=0.01,
        le=600,
        description="Beam FWHM in arcmin of each map that states none. If all maps state one, it "
        "replaces that of `y_map`, and that of `compare` only if the two are equal.",
    )
    aperture_arcmin: Annotated[float | None, Flag("--aperture", "ARCMIN")] = Field(
        default=None,
        ge=0.5,
        le=640,
        description="Aperture radius in arcmin for all clusters. Default: twice each cluster's "
        "theta500 plus the beam FWHM.",
    )
    bias: Annotated[float, Flag()] = Field(
        default=0.0,
        ge=-0.9,
        le=0.9,
        description="Multiplicative bias of `y_map` as a fraction of the signal, for the "
        "signal-to-noise ratio of the stacks.",
    )
    seed: Annotated[int, Flag()] = Field(
        default=0, ge=0, le=2**31, description="Seed of the blank fields' random positions."
    )
    progress: Progress = False
