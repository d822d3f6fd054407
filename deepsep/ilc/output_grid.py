"""The choice of the output pixels and beam for a set of input maps."""

from collections.abc import Mapping

from deepsep.io.files import wrap_input_errors
from deepsep.options.value_types import IlcName
from deepsep.preprocess.header_checks import get_map_beam
from deepsep.runtime.errors import InputError
from deepsep.sky.default_grids import compute_default_y_fwhm_arcmin
from deepsep.sky.instrument import AnyGrid, Grid, Instrument, build_grid
from deepsep.sky.maps import RawMap, TargetComponent
from deepsep.sky.sphere import Sphere


def resolve_bands_and_grid(
    raw_maps: Mapping[str, RawMap],
    instrument: Instrument,
    *,
    method: IlcName,
    target: TargetComponent,
    nside: int | None,
    fwhm_arcmin: float | None,
) -> tuple[Instrument, AnyGrid]:
    """Restrict `instrument` to the bands and beams of `raw_maps`, and choose an ILC's output grid.

    `nside` and `fwhm_arcmin` override the defaults. The pixel ILC of the CMB defaults to the
    coarsest pixels and the widest beam. The other ILCs default to the finest pixels, with the
    median beam for the CMB and `compute_default_y_fwhm_arcmin` for y.
    """
    instrument = instrument.select_bands(list(raw_maps))
    bands = tuple(
        band.model_copy(update={"beam": get_map_beam(raw_maps[band.name], band)})
        for band in instrument.bands
    )
    instrument = instrument.model_copy(update={"bands": bands})
    widths_arcmin = [band.beam.fwhm_arcmin for band in bands]
    use_coarsest = (target, method) == ("cmb", "ilc")
    if fwhm_arcmin is None:
        if target == "y":
            fwhm_arcmin = compute_default_y_fwhm_arcmin(instrument)
        else:
            fwhm_arcmin = max(widths_arcmin) if use_coarsest else instrument.median_fwhm_arcmin
    grid = build_output_grid(raw_maps, nside, fwhm_arcmin, use_coarsest=use_coarsest)
    if not any(band.beam.can_convert_to(grid.beam) for band in bands):
        raise InputError(
            f"--out-fwhm {fwhm_arcmin} is narrower than the beam of every band. Use "
            f"{min(widths_arcmin):.4g} or more."
        )
    return instrument, grid


def build_output_grid(
    raw_maps: Mapping[str, RawMap],
    nside: int | None,
    fwhm_arcmin: float,
    *,
    use_coarsest: bool = False,
) -> AnyGrid:
    """Build a grid at `nside`, or if that is None on the finest (or coarsest) input's pixels."""
    geometry = (min if use_coarsest else max)(
        (raw_map.geometry for raw_map in raw_maps.values()), key=lambda geometry: geometry.size
    )
    if nside is not None and not isinstance(geometry, Sphere):
        raise InputError(
            f"--out-nside {nside} needs HEALPix maps; images give a result on their own grid. "
            "Drop --out-nside."
        )
    with wrap_input_errors("The output grid"):
        if nside is None:
            return build_grid(geometry, fwhm_arcmin)
        return Grid(nside=nside, fwhm_arcmin=fwhm_arcmin)
