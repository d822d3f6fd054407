"""Signal-free maps: linear combinations of the bands in which the target component cancels."""

import numpy as np

from deepsep.sky.geometry import regrade_map
from deepsep.sky.maps import SkyMaps

# uK_CMB per unit of a component: an array of shape (band_count,), or 1.0 for the CMB.
type BandResponse = np.ndarray | float


def apply_band_response(
    sky: SkyMaps, component_map: np.ndarray, response: BandResponse = 1.0
) -> np.ndarray:
    """Compute a component's contribution to each band of `sky`.

    `component_map` has the beam of ``sky.grid``. It is converted to each band's beam and multiplied
    by `response`, which gives uK_CMB of shape ``(band_count, pixel_count)``.
    """
    band_maps = np.array(
        [
            regrade_map(component_map, sky.grid.beam, sky.geometry, output_beam=beam)
            for beam in sky.beams
        ]
    )
    band_maps *= np.reshape(response, (-1, 1))
    return band_maps


def compute_signal_free_maps(
    sky: SkyMaps, estimate: np.ndarray, response: BandResponse = 1.0
) -> np.ndarray:
    """Subtract from each band the contribution of `estimate`, a unit-response map of the target."""
    return sky.uk_cmb - apply_band_response(sky, estimate, response)


def compute_foreground_brightness(sky: SkyMaps) -> np.ndarray:
    """Compute a dimensionless foreground amplitude for each pixel, independent of the CMB.

    It is the Euclidean norm of the differences between adjacent bands, each standardized by its
    median and its median absolute deviation at high Galactic latitudes.
    """
    differences = np.diff(
        compute_signal_free_maps(sky, sky.uk_cmb[np.argmax(sky.has_grid_beam)].astype(float)),
        axis=0,
    )
    high_latitudes = sky.build_high_latitude_mask()
    differences -= np.median(differences[:, high_latitudes], axis=1, keepdims=True)
    deviation = np.median(np.abs(differences[:, high_latitudes]), axis=1, keepdims=True)
    return np.linalg.norm(differences / deviation.clip(1e-3), axis=0)


def build_low_foreground_mask(
    sky: SkyMaps, sky_fraction: float = 0.75, *, brightness: np.ndarray | None = None
) -> np.ndarray:
    """Select the `sky_fraction` of the valid pixels with the lowest foreground brightness.

    `brightness` is ``compute_foreground_brightness(sky)``, if the caller already has it.
    """
    if brightness is None:
        brightness = compute_foreground_brightness(sky)
    threshold = np.quantile(brightness[sky.valid], sky_fraction)
    return sky.valid & (brightness <= threshold)
