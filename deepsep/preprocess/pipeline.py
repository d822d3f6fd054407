"""The preprocessing pipeline from `RawMap`s to `SkyMaps`, shared by training and prediction."""

import os
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from deepsep.preprocess.dipole import subtract_dipole
from deepsep.preprocess.header_checks import (
    check_band_headers,
    get_common_frame,
    get_map_beam,
    log_conversions,
)
from deepsep.preprocess.masks import average_mask, project_mask
from deepsep.preprocess.observed_map import ObservedMap
from deepsep.preprocess.plausibility.band_labels import check_band_labels
from deepsep.preprocess.plausibility.bands import (
    check_band_amplitudes,
    check_band_not_premultiplied,
    check_duplicate_bands,
    check_galactic_sed,
    check_input_amplitudes,
)
from deepsep.preprocess.plausibility.beams import check_band_beams
from deepsep.preprocess.reproject import rotate_mask
from deepsep.preprocess.resources import check_preprocessing_resources
from deepsep.runtime.errors import InputError
from deepsep.sky.beams import Beam
from deepsep.sky.geometry import Geometry, regrade_map
from deepsep.sky.instrument import AnyGrid, Band, Instrument
from deepsep.sky.maps import RawMap, SkyMaps, TargetComponent
from deepsep.sky.masks import read_mask_values
from deepsep.sky.units import compute_uk_cmb_per_unit

# A smoothed pixel is valid if this fraction of its kernel's weight is on observed pixels.
_MIN_OBSERVED_FRACTION = 0.9
_MIN_VALID_PIXEL_COUNT = 100


def read_sky(
    raw_maps: Mapping[str, RawMap],
    instrument: Instrument,
    grid: AnyGrid,
    *,
    mask: RawMap | None = None,
    has_dipole: bool | None = None,
    target: TargetComponent = "cmb",
    check_plausibility: bool = True,
    separation_memory_bytes: float = 0,
    output_path: str | os.PathLike[str] | None = None,
) -> SkyMaps:
    """Log how each map is interpreted, check the resource limits, and run `preprocess_maps`.

    Parameters
    ----------
    raw_maps, instrument, grid, mask, has_dipole, target, check_plausibility
        As for `preprocess_maps`.
    separation_memory_bytes
        The estimated peak memory of the stage that follows, so that a run which would exceed the
        memory limit fails before any pixel is read.
    output_path
        The path of the result, whose file system is checked for free space.
    """
    check_band_headers(raw_maps, instrument, grid)
    log_conversions(raw_maps, instrument)
    check_preprocessing_resources(
        list(raw_maps.values()), grid, separation_memory_bytes, output_path
    )
    return preprocess_maps(
        raw_maps,
        instrument,
        grid,
        mask=mask,
        has_dipole=has_dipole,
        target=target,
        check_plausibility=check_plausibility,
    )


def preprocess_maps(
    maps: Mapping[str, RawMap],
    instrument: Instrument,
    grid: AnyGrid,
    *,
    mask: RawMap | None = None,
    has_dipole: bool | None = None,
    target: TargetComponent = "cmb",
    check_plausibility: bool = True,
) -> SkyMaps:
    """Convert band maps to uK_CMB on `grid`, and subtract the solar dipole.

    A pixel that is masked or invalid in any band is inpainted in all bands by the same linear
    operator, before any harmonic transform, so that the target still cancels in band differences.
    Each band is then filtered by the ratio of its output window to its input window, where a window
    is the product of the beam and the pixel window.

    Parameters
    ----------
    maps
        The input maps by band name, in any supported unit. Their resolutions may differ.
    instrument
        The bands to read, in output order. It supplies the beam of a map that states none.
    grid
        The output geometry and beam. A band whose beam is too wide for it keeps its own beam.
    mask
        A mask, a weight map or a hit map, on any geometry.
    has_dipole
        Whether the maps contain the solar dipole. None detects it.
    target
        The component to be separated. For y, an undetermined dipole is fitted and is no error.
    check_plausibility
        False skips the checks on pixel values, for maps that are not a sky, such as pure noise.

    Returns
    -------
    SkyMaps
        The bands in uK_CMB, of shape `(band_count, grid.geometry.size)`, in the maps' frame.

    Raises
    ------
    InputError
        If a header is incompatible with `instrument` or `grid`, if too few pixels are valid, or if
        the pixel values contradict the stated bands, units or beams.
    """
    check_band_headers(maps, instrument, grid)
    bands, names, output_geometry = instrument.bands, instrument.band_names, grid.geometry
    raw_maps = [maps[name] for name in names]
    mask = None if mask is None else rotate_mask(mask, raw_maps[0].frame)
    frame = get_common_frame([*raw_maps, mask] if mask else raw_maps)
    uk_cmb = {band.name: _read_uk_cmb(maps[band.name], band) for band in bands}
    geometries = [raw.geometry for raw in raw_maps]
    observed = {
        geometry: _build_observed_mask(
            zip(uk_cmb.values(), geometries, strict=True), mask, geometry
        )
        for geometry in {output_geometry, *geometries}
    }
    _check_coverage(min(observed.values(), key=np.mean), mask)

    band_maps = {
        name: (uk_cmb[name], observed[geometry], geometry)
        for name, geometry in zip(names, geometries, strict=True)
    }
    input_beams = tuple(map(get_map_beam, raw_maps, bands, strict=True))
    if check_plausibility:
        _check_input_maps(raw_maps, bands, input_beams, list(band_maps.values()), mask, frame)
    subtract_dipole(
        band_maps, frame, has_dipole=has_dipole, y_instrument=instrument if target == "y" else None
    )
    del band_maps  # with `uk_cmb.pop` below, this frees each input once it is regraded

    output_beams = grid.get_working_beams(instrument)
    conversions = list(zip(geometries, input_beams, output_beams, strict=True))
    # If one band is band-limited all must be, or the target would not cancel above that limit.
    is_regraded = set(geometries) != {output_geometry} or input_beams != output_beams
    output_maps = np.empty((len(bands), output_geometry.size), np.result_type(*uk_cmb.values()))
    for index, (geometry, input_beam, output_beam) in enumerate(conversions):
        output_maps[index] = regrade_map(
            geometry.inpaint_map(uk_cmb.pop(names[index]), observed[geometry]),
            input_beam,
            geometry,
            output_geometry=output_geometry,
            output_beam=output_beam,
            force_band_limit=is_regraded,
        )
    valid = _build_output_mask(observed, set(conversions), output_geometry)
    _check_coverage(valid, mask)

    sky = SkyMaps(output_maps, names, output_beams, grid, valid, frame)
    if check_plausibility:
        check_band_amplitudes(sky, bands)
        check_galactic_sed(sky, bands)
    return sky


def _read_uk_cmb(raw: RawMap, band: Band) -> np.ndarray:
    values = raw.read()
    if np.isnan(values).all():
        raise InputError(f"Band {band.name} ({raw.source}) has no valid pixel. Check the file.")
    return values * compute_uk_cmb_per_unit(str(raw.unit), band)


def _build_observed_mask(
    maps: Iterable[tuple[np.ndarray, Geometry]], mask: RawMap | None, output_geometry: Geometry
) -> np.ndarray:
    """Select the output pixels that `mask` keeps and that overlap no NaN in `maps`."""
    observed = (
        np.ones(output_geometry.size, bool) if mask is None else project_mask(mask, output_geometry)
    )
    for values, geometry in maps:
        if (is_invalid := np.isnan(values)).any():
            observed &= geometry.resample_mask(is_invalid, output_geometry) == 0
    return observed


def _build_output_mask(
    observed: Mapping[Geometry, np.ndarray],
    conversions: Iterable[tuple[Geometry, Beam, Beam]],
    output_geometry: Geometry,
) -> np.ndarray:
    """Select the observed output pixels into which smoothing mixes little of the inpainting.

    Each of `conversions` is an input geometry, an input beam and an output beam.
    """
    valid = observed[output_geometry].copy()
    for geometry, input_beam, output_beam in conversions:
        if not observed[geometry].all():
            observed_fraction = regrade_map(
                observed[geometry].astype(np.float32),
                input_beam,
                geometry,
                output_geometry=output_geometry,
                output_beam=output_beam,
            )
            valid &= observed_fraction > _MIN_OBSERVED_FRACTION
    return valid


def _check_coverage(valid: np.ndarray, mask: RawMap | None) -> None:
    if valid.sum() < (min_count := min(_MIN_VALID_PIXEL_COUNT, len(valid) // 2)):
        mask_clause = f" and selected by the mask {mask.source}" if mask else ""
        raise InputError(
            f"The valid region is empty or too small: {valid.sum()} pixels are observed in every "
            f"band{mask_clause}; expected at least {min_count}. A mask must be 1 in the pixels to "
            "use, and the bands must overlap."
        )


def _check_input_maps(
    raw_maps: Sequence[RawMap],
    bands: Sequence[Band],
    beams: Sequence[Beam],
    maps: Sequence[ObservedMap],
    mask: RawMap | None,
    frame: str,
) -> None:
    """Run the plausibility checks that need the maps at their input beams and geometries."""
    check_input_amplitudes(bands, (values[valid] for values, valid, _ in maps))
    check_duplicate_bands(raw_maps, bands, maps)
    check_band_labels(raw_maps, bands, maps, frame)
    # The band nearest to 100 GHz has the least foreground emission that could mimic a weighting.
    index = int(np.argmin([abs(np.log(band.ghz / 100)) for band in bands]))
    band_values, valid_masks, geometries = zip(*maps, strict=True)
    weights = None
    if mask is not None:
        weights = average_mask(read_mask_values(mask)[0], mask.geometry, geometries[index])
    check_band_not_premultiplied(raw_maps[index], band_values[index], weights)
    check_band_beams(bands, raw_maps, beams, band_values, valid_masks)
