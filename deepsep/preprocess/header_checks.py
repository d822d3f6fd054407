"""Checks of map metadata (bands, units, beams, resolutions and frames) that read no pixels."""

import logging
from collections.abc import Iterable, Mapping

from deepsep.runtime.errors import InputError
from deepsep.sky.beams import ARCMIN, MAX_SHARPENING, Beam, resolve_beam
from deepsep.sky.geometry import Geometry
from deepsep.sky.instrument import AnyGrid, Band, Instrument
from deepsep.sky.maps import RawMap
from deepsep.sky.pixels import FRAME_NAMES
from deepsep.sky.plane import Plane
from deepsep.sky.sphere import Sphere
from deepsep.sky.units import KNOWN_UNITS, compute_uk_cmb_per_unit

log = logging.getLogger(__name__)

_MAX_PIXEL_TO_FWHM_RATIO = 0.7
# A map may be upsampled only if the output beam's B_l is at most this at the map's band limit.
_MAX_WINDOW_AT_BAND_LIMIT = 0.05


def get_map_beam(raw: RawMap, band: Band) -> Beam:
    """Return the map's stated beam, or the band's if the map states none or the same FWHM."""
    if raw.fwhm_arcmin is None:
        return band.beam
    return resolve_beam(raw.fwhm_arcmin, raw.beam, band.beam)


def check_map_header(
    raw: RawMap, band: Band, *, output_geometry: Geometry, output_beam: Beam
) -> None:
    """Check that a map of `band` can be converted to uK_CMB, `output_geometry` and `output_beam`.

    Raises
    ------
    InputError
        If the unit is missing or unknown, if the beam is too wide, if only one of the map and the
        output is HEALPix, or if the map's pixels undersample `output_beam`.
    """
    label = f"Band {band.name} ({raw.source})"
    if raw.unit is None:
        raise InputError(f"{label} states no unit. Give it with --unit: one of {KNOWN_UNITS}.")
    try:
        compute_uk_cmb_per_unit(raw.unit, band)
    except InputError as error:
        raise InputError(f"{label}: {error} Give it with --unit {band.name}=UNIT.") from error
    beam, output_fwhm_arcmin = get_map_beam(raw, band), output_beam.fwhm_arcmin
    if not beam.can_convert_to(output_beam):
        origin = f" (header keyword {raw.beam_keyword})" if raw.beam_keyword else ""
        raise InputError(
            f"{label} has a beam{origin} of {beam.fwhm_arcmin:.4g} arcmin, too coarse for the "
            f"output beam of {output_fwhm_arcmin:.4g} arcmin. Use a map with a beam of at most "
            f"{MAX_SHARPENING * output_fwhm_arcmin:.4g} arcmin, or train a model for this beam "
            f"(deepsep train, with --fwhm {beam.fwhm_arcmin:.4g}). If the stated beam is wrong, "
            f"give --fwhm {band.name}=ARCMIN."
        )
    if isinstance(raw.geometry, Sphere) != isinstance(output_geometry, Sphere):
        raise InputError(
            f"{label} has {raw.geometry}, but the output has {output_geometry}. Give either "
            "HEALPix maps or images for all bands; a CMB model accepts HEALPix maps only."
        )
    if (
        raw.geometry.size < output_geometry.size
        and output_beam.compute_window(raw.geometry.lmax)[-1] > _MAX_WINDOW_AT_BAND_LIMIT
    ):
        raise InputError(
            f"{label} has {raw.geometry}, too coarse for a beam of {output_fwhm_arcmin:.4g} "
            f"arcmin at {output_geometry}. Use a map of at least {output_geometry}, or an output "
            f"or a model with {raw.geometry}."
        )


def check_band_headers(maps: Mapping[str, RawMap], instrument: Instrument, grid: AnyGrid) -> None:
    """Check that `maps` has every band of `instrument`, in one frame and convertible to `grid`."""
    if missing := [name for name in instrument.band_names if name not in maps]:
        raise InputError(
            f"Missing band {', '.join(missing)}; expected {', '.join(instrument.band_names)}. "
            f"Add {missing[0]}=FILE, or train a model for the available bands "
            f"(deepsep train, with --bands {','.join(maps)})."
        )
    for band in instrument.bands:
        check_map_header(
            maps[band.name],
            band,
            output_geometry=grid.geometry,
            output_beam=grid.get_working_beam(band.beam),
        )
    get_common_frame(maps.values())


def get_common_frame(maps: Iterable[RawMap]) -> str:
    """Return the coordinate frame (G, C or E) of `maps`. A map that states none is Galactic.

    Raises
    ------
    InputError
        If the frames differ.
    """
    source_by_frame = {raw.frame or "G": raw.source for raw in maps}
    if len(source_by_frame) > 1:
        clauses = (f"{source} is {FRAME_NAMES[frame]}" for frame, source in source_by_frame.items())
        raise InputError(
            f"The frames differ: {' and '.join(clauses)}. "
            "A file that states no frame is Galactic. Rotate the maps to one frame, or correct "
            "COORDSYS; a HEALPix mask that has COORDSYS is rotated automatically."
        )
    return next(iter(source_by_frame))


def log_conversions(maps: Mapping[str, RawMap], instrument: Instrument) -> None:
    """Log each band's geometry, unit factor, beam and frame. Call `check_band_headers` first."""
    for band in instrument.bands:
        raw = maps[band.name]
        frame_name = FRAME_NAMES[raw.frame] if raw.frame else "no frame stated, so Galactic"
        log.info(
            "Band %s: %s; %s times %.6g for uK_CMB; beam %.4g arcmin%s; %s.",
            band.name,
            raw.geometry,
            raw.unit,
            compute_uk_cmb_per_unit(str(raw.unit), band),
            get_map_beam(raw, band).fwhm_arcmin,
            " (not stated, so the instrument's)" if raw.fwhm_arcmin is None else "",
            frame_name if isinstance(raw.geometry, Sphere) else "flat",
        )


def check_pixel_size(geometry: Geometry, fwhm_arcmin: float) -> None:
    """Raise `InputError` if a pixel side exceeds 0.7 times a model's beam width `fwhm_arcmin`."""
    sides_arcmin = (
        geometry.step_arcmin if isinstance(geometry, Plane) else [geometry.pixel_sr**0.5 / ARCMIN]
    )
    if max(sides_arcmin) > (max_side_arcmin := _MAX_PIXEL_TO_FWHM_RATIO * fwhm_arcmin):
        raise InputError(
            f"The maps have {geometry}, too coarse for this model's beam of {fwhm_arcmin:.4g} "
            f"arcmin. Use pixels of at most {max_side_arcmin:.3g} arcmin, --method nilc, or a "
            "model trained for a wider beam (deepsep train sz --fwhm ARCMIN)."
        )
