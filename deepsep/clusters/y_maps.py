"""Conversion of a user's Compton-y maps to `YMap`: the beam, the mask and the input checks."""

from dataclasses import replace

import numpy as np

from deepsep.clusters.rings import YMap
from deepsep.io.maps import InputLayout, MapLike, open_raw_map
from deepsep.io.y_maps import open_y_map
from deepsep.preprocess.header_checks import get_common_frame
from deepsep.preprocess.masks import project_mask
from deepsep.preprocess.plausibility.beams import check_map_beam
from deepsep.preprocess.reproject import rotate_mask
from deepsep.runtime.errors import InputError
from deepsep.sky.beams import Beam
from deepsep.sky.maps import RawMap, Separation


def open_y_source(source: MapLike | Separation, layout: InputLayout) -> RawMap:
    """Open a file, an array or a result of `separate_y` as a y map, without reading its pixels."""
    if not isinstance(source, Separation):
        return open_y_map(source, layout, error_hint="Make one with deepsep separate y.")
    if source.signal != "y":
        raise InputError("Expected a Compton-y map, got a CMB map. Use a result of separate_y.")
    return open_raw_map(source)


def override_beams(raw_maps: list[RawMap], fwhm_arcmin: float | None) -> list[RawMap]:
    """Apply --fwhm to the maps without a beam or, if all have one, to those with the first's."""
    if fwhm_arcmin is None:
        return raw_maps
    header_fwhms = [raw_map.fwhm_arcmin or None for raw_map in raw_maps]
    overridden_fwhm = None if None in header_fwhms else header_fwhms[0]
    return [
        replace(raw_map, fwhm_arcmin=fwhm_arcmin, beam_keyword=None)
        if header_fwhm == overridden_fwhm
        else raw_map
        for raw_map, header_fwhm in zip(raw_maps, header_fwhms, strict=True)
    ]


def read_y_map(raw_map: RawMap, raw_mask: RawMap | None) -> YMap:
    """Read a y map with NaN in its masked pixels.

    Raises
    ------
    InputError
        If the beam is unknown, smaller than a pixel or inconsistent with the map's power, or if
        the mask excludes every valid pixel.
    """
    raw_mask = raw_mask and rotate_mask(raw_mask, raw_map.frame)
    frame = get_common_frame([raw_map, raw_mask] if raw_mask else [raw_map])
    if not (fwhm_arcmin := raw_map.fwhm_arcmin):
        raise InputError(
            f"{raw_map.source} states no beam, which the profile fit requires. Give the FWHM with "
            "--fwhm ARCMIN (fwhm_arcmin in Python); it is 10 for Planck's MILCA and NILC y maps."
        )
    if (pixel_arcmin := np.degrees(raw_map.geometry.pixel_sr**0.5) * 60) > fwhm_arcmin:
        raise InputError(
            f"{raw_map.source} has pixels of {pixel_arcmin:.3g} arcmin, expected at most the "
            f"beam's FWHM of {fwhm_arcmin:.3g} arcmin (from {raw_map.beam_keyword or '--fwhm'}). "
            "Use a map with smaller pixels, or correct the beam with --fwhm ARCMIN."
        )
    values = raw_map.read()
    if raw_mask is not None:
        values[~project_mask(raw_mask, raw_map.geometry)] = np.nan
        if np.isnan(values).all():
            raise InputError(
                f"--mask {raw_mask.source} excludes every valid pixel of {raw_map.source}. It must "
                "be 1 in the pixels to use."
            )
    check_map_beam(raw_map, values, np.isfinite(values), Beam(fwhm_arcmin=fwhm_arcmin), target="y")
    return YMap(values, raw_map.geometry, frame, fwhm_arcmin)
