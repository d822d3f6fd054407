"""Injection of a simulated SZ patch into a background patch."""

from dataclasses import dataclass, replace

import numpy as np

from deepsep.sky.beams import Beam
from deepsep.sky.geometry import require_plane
from deepsep.sky.instrument import FlatGrid
from deepsep.sky.maps import LabeledSky, SkyMaps

# The signal is smoothed with this margin around the crop, as far as the patch extends.
_MARGIN_PIXELS = 24


@dataclass(frozen=True)
class SignalPatch:
    """An unsmoothed patch of Compton y, and of the emission that is correlated with it.

    Attributes
    ----------
    planes
        The maps, of shape ``(plane_count, pixel_count)``. The first is y.
    spectra
        The band responses in uK_CMB per unit of each plane, of shape ``(plane_count, band_count)``.
    """

    planes: np.ndarray
    spectra: np.ndarray


def inject_signal(
    background: SkyMaps,
    signal_patch: SignalPatch,
    *,
    fwhm_arcmin: float,
    corner: tuple[int, int],
    side: int,
) -> LabeledSky:
    """Add a signal to a square crop of a background, through each band's own beam.

    Parameters
    ----------
    background, signal_patch
        Flat patches of the same shape.
    fwhm_arcmin
        The beam of the true y map and of the result's grid.
    corner, side
        The first row and column of the crop, and its side, in pixels.

    Returns
    -------
    LabeledSky
        The cropped bands in uK_CMB with their valid pixels, and the true y.
    """
    patch = require_plane(background.geometry)
    crop = tuple(slice(start, start + side) for start in corner)
    padded_crop = [
        slice(max(0, axis.start - _MARGIN_PIXELS), axis.stop + _MARGIN_PIXELS) for axis in crop
    ]
    planes = patch.to_image(signal_patch.planes)[:, *padded_crop]
    padded = patch.resize_canvas(*planes.shape[1:])
    plane_modes = padded.analyze_maps(planes.reshape(len(planes), -1), padded.lmax)
    band_modes = np.einsum("kb,kij->bij", signal_patch.spectra, plane_modes)
    # The true y is smoothed together with the bands, as the last map.
    beams = (*background.beams, Beam(fwhm_arcmin=fwhm_arcmin))
    windows = np.array([beam.compute_window(padded.lmax) for beam in beams])
    modes = padded.filter_modes(np.concatenate([band_modes, plane_modes[:1]]), windows)
    interior = [
        slice(axis.start - padded_axis.start, axis.stop - padded_axis.start)
        for axis, padded_axis in zip(crop, padded_crop, strict=True)
    ]
    smoothed = padded.to_image(padded.synthesize_maps(modes))[:, *interior].reshape(len(beams), -1)
    injected_maps, true_map = smoothed[:-1], smoothed[-1]
    background_maps = patch.to_image(background.uk_cmb)[:, *crop].reshape(len(injected_maps), -1)
    sky = replace(
        background,
        uk_cmb=background_maps + injected_maps,
        valid=patch.to_image(background.valid)[crop].ravel(),
        grid=FlatGrid(geometry=patch.build_subpatch(*crop), fwhm_arcmin=fwhm_arcmin),
    )
    return LabeledSky(sky, true_map)
