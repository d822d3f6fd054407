"""Inflation of the predicted uncertainty near invalid pixels and near the edges of an image.

A per-pixel network has no input that locates either boundary. The constants were fitted to cutouts
of larger simulated skies; benchmarks/boundary_errors.py checks them.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from deepsep.sky.beams import ARCMIN, Beam
from deepsep.sky.geometry import compute_beam_lmax
from deepsep.sky.maps import Separation, SkyMaps, TargetComponent
from deepsep.sky.plane import Plane

_FWHM_PER_SIGMA = math.sqrt(8 * math.log(2))

# By target: the relative excess variance per invalid fraction, and the sigma, in FWHM, of the
# Gaussian that averages the fraction. The CMB's error lies on larger scales than that of y.
_MASK_EXCESS: dict[TargetComponent, tuple[float, float]] = {"cmb": (0.9, 1.1), "y": (0.3, 0.25)}
_MIN_INVALID_FRACTION = 0.005  # above the ringing of the smoothed mask

# Mirrored white noise alone gives 1. The rest is the kink that a mirror leaves in the CMB and the
# foregrounds, which does not cancel between bands that are smoothed by different kernels.
_EDGE_EXCESS = 1.65


def compute_mask_sigma_factor(sky: SkyMaps, target: TargetComponent) -> np.ndarray | float:
    """Compute the factor `sqrt(1 + a f)` on sigma, where f is the local invalid fraction.

    Returns an array of shape `(geometry.size,)`, or 1 if every pixel is valid.
    """
    if sky.valid.all():
        return 1.0
    geometry, (excess, sigma_fwhm) = sky.geometry, _MASK_EXCESS[target]
    sigma_arcmin = max(sigma_fwhm * sky.grid.fwhm_arcmin, math.sqrt(geometry.pixel_sr) / ARCMIN)
    kernel = Beam(fwhm_arcmin=_FWHM_PER_SIGMA * sigma_arcmin)
    lmax = compute_beam_lmax(kernel, geometry)
    modes = geometry.analyze_maps((~sky.valid).astype(np.float32), lmax, exact=False)
    fraction = geometry.synthesize_maps(
        geometry.filter_modes(modes, kernel.compute_window(lmax)), np.float32
    )
    return np.sqrt(1 + excess * (fraction - _MIN_INVALID_FRACTION).clip(0, 1))


def inflate_edge_sigma(
    separation: Separation, input_beams: Sequence[Beam], *, is_reprojected: bool = False
) -> Separation:
    """Inflate an image's sigma where the smoothing kernel overlapped the mirror padding.

    A Gaussian kernel of standard deviation s counts each noise sample twice near a mirror. At a
    distance d from it the variance grows by the factor `1 + a exp(-d² / s²)`, and the factors of
    the edges multiply. Here s smooths the median band to the output beam, and a is proportional to
    s. HEALPix maps, and results without sigma, are returned unchanged.

    Parameters
    ----------
    input_beams
        The beams of the bands before they were smoothed.
    is_reprojected
        Whether the bands were smoothed on other pixels, which continue across the seam of an image
        that spans all longitudes.
    """
    image, fwhm = separation.grid.geometry, separation.grid.fwhm_arcmin
    if separation.sigma_noise is None or not isinstance(image, Plane):
        return separation
    input_fwhms = [
        beam.fwhm_arcmin for beam in input_beams if beam.can_convert_to(separation.grid.beam)
    ]
    kernel_fwhm = math.sqrt(max(0, fwhm**2 - np.median(input_fwhms) ** 2))
    if kernel_fwhm == 0:
        return separation
    excess, kernel_sigma = _EDGE_EXCESS * kernel_fwhm / fwhm, kernel_fwhm / _FWHM_PER_SIGMA * ARCMIN
    sigma = image.to_image(separation.sigma_noise).copy()
    for axis, length in enumerate(image.shape):
        for index, outward_step in ((0, -1), (length - 1, 1)):
            # The (row, column) of each pixel on this edge, and of its neighbor beyond the edge.
            positions = np.arange(image.shape[1 - axis])
            edge, outside = (
                np.insert([positions], axis, i, 0) for i in (index, index + outward_step)
            )
            sides = image.compute_pixel_sides(np.ravel_multi_index(tuple(edge), image.shape))
            pixel_sizes = np.linalg.norm(sides[axis], axis=0)
            is_edge = pixel_sizes > 0
            if is_reprojected:
                directions = image.coordinates_to_vectors(*outside)
                is_on_sky = np.isfinite(directions[0])
                is_edge[is_on_sky] &= ~image.contains_coordinates(
                    image.vectors_to_coordinates(directions[:, is_on_sky])
                )
            if is_edge.any():
                depth = min(length, math.ceil(4 * kernel_sigma / pixel_sizes[is_edge].min()))
                distances = np.outer(np.arange(depth) + 0.5, pixel_sizes[is_edge])
                factors = np.sqrt(1 + excess * np.exp(-((distances / kernel_sigma) ** 2)))
                np.moveaxis(sigma, axis, 0)[::-outward_step][:depth, is_edge] *= factors
    return replace(separation, sigma_noise=sigma.ravel())
