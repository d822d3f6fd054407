"""Pixel weights for a power spectrum: mask apodization, and weights from an uncertainty map."""

import math

import healpy as hp
import numpy as np
import scipy

from deepsep.options.spectrum import Weighting
from deepsep.sky.beams import ARCMIN, Beam
from deepsep.sky.geometry import Geometry, require_sphere
from deepsep.sky.pixels import to_nested, to_ring
from deepsep.sky.plane import Plane
from deepsep.sky.sphere import Sphere

PETROFF_SIGMA_MAX_UK = 50.0

_PIXELS_PER_CHUNK = 2**21


def compute_default_apodization_arcmin(geometry: Geometry, fwhm_arcmin: float) -> float:
    """Compute the larger of three pixel sizes and twice the beam's FWHM.

    With a narrower apodization, leakage from large scales dominates those that the beam damps.
    """
    return max(3 * geometry.pixel_sr**0.5 / ARCMIN, 2 * fwhm_arcmin)


def _dilate_mask(nested_mask: np.ndarray, sphere: Sphere, radius_radians: float) -> np.ndarray:
    """Dilate a NESTED mask by at least `radius_radians`, in whole cells of a coarser grid."""
    nside = min(sphere.nside, Sphere(1).with_pixel_size(3 * radius_radians).nside)
    if nside < 2:
        return np.ones(sphere.size, bool)
    # The appended cell takes healpy's index -1 for a missing neighbor.
    cells = np.append(nested_mask.reshape(12 * nside**2, -1).any(axis=1), False)
    cells[hp.get_all_neighbours(nside, np.flatnonzero(cells), nest=True)] = True
    return np.repeat(cells[:-1], sphere.size // (len(cells) - 1))


def _compute_distance_transform(mask: np.ndarray, sphere: Sphere, max_radians: float) -> np.ndarray:
    """Compute each pixel's angle to the nearest masked pixel; inexact beyond `max_radians`."""
    nested_mask = to_nested(mask)
    distances = np.where(nested_mask, np.inf, 0)

    def compute_vectors(pixels: np.ndarray) -> np.ndarray:
        return np.column_stack(hp.pix2vec(sphere.nside, pixels, nest=True))

    pixel_radians = sphere.pixel_sr**0.5
    boundary = np.flatnonzero(~nested_mask & _dilate_mask(nested_mask, sphere, 3 * pixel_radians))
    neighbors = hp.get_all_neighbours(sphere.nside, boundary, nest=True)
    boundary = boundary[nested_mask[neighbors].any(axis=0)]
    tree = scipy.spatial.KDTree(compute_vectors(boundary), balanced_tree=False)
    candidates = np.flatnonzero(nested_mask & _dilate_mask(~nested_mask, sphere, max_radians))
    for chunk in np.array_split(candidates, 1 + len(candidates) // _PIXELS_PER_CHUNK):
        chords = tree.query(compute_vectors(chunk), distance_upper_bound=max_radians, workers=-1)[0]
        distances[chunk] = 2 * np.arcsin((chords / 2).clip(max=1))
    return to_ring(distances)


def _compute_raised_cosine(x: np.ndarray) -> np.ndarray:
    """Compute ``sin^2(pi x / 2)`` for x < 1, and 1 elsewhere."""
    weights, is_tapered = np.ones(x.shape), x < 1
    weights[is_tapered] = np.sin(math.pi / 2 * x[is_tapered]) ** 2
    return weights


def apodize_mask(mask: np.ndarray, geometry: Geometry, width_arcmin: float) -> np.ndarray:
    """Apodize a boolean mask, of shape ``(geometry.size,)``, with a raised cosine.

    At the distance d from the nearest masked pixel the weight is
    ``sin^2(pi / 2 min(1, d / width_arcmin))``, which is NaMaster's ``"C2"`` for small angles. An
    image is also apodized from its borders, over `width_arcmin` or an eighth of each side,
    whichever is larger. A width of 0 disables both.
    """
    weights = mask.astype(float)
    if width_arcmin == 0:
        return weights
    if mask.any() and not mask.all():
        if isinstance(geometry, Plane):
            image = geometry.to_image(mask)
            distances_arcmin = scipy.ndimage.distance_transform_edt(image, geometry.step_arcmin)
        else:
            sphere, max_radians = require_sphere(geometry), width_arcmin * ARCMIN
            distances_arcmin = _compute_distance_transform(mask, sphere, max_radians) / ARCMIN
        weights = _compute_raised_cosine(distances_arcmin.ravel() / width_arcmin)
    if isinstance(geometry, Plane):
        row_weights, column_weights = (
            _compute_raised_cosine(
                (n / 2 - np.abs(np.arange(n) + 0.5 - n / 2)) / max(n / 8, width_arcmin / step)
            )
            for n, step in zip(geometry.shape, geometry.step_arcmin, strict=True)
        )
        weights *= np.outer(row_weights, column_weights).ravel()
    return weights


def build_low_sigma_mask(sigma: np.ndarray, valid: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Build the boolean mask of ``--weights quiet``: extended regions of low `sigma`.

    A `valid` pixel is selected if, within a Gaussian of 8 pixels FWHM, most pixels are at or below
    the 75th percentile of `sigma`. Pixels above both the 90th percentile and twice the 75th are
    excluded. `sigma` may be any measure of contamination, such as the foreground brightness.
    """
    percentile_75, percentile_90 = np.quantile(sigma[valid], [0.75, 0.9])
    beam = Beam(fwhm_arcmin=8 * geometry.pixel_sr**0.5 / ARCMIN)
    lmax = min(geometry.lmax, round(0.8 / geometry.pixel_sr**0.5) + 1)
    indicator = geometry.inpaint_map((sigma <= percentile_75).astype(float), valid)
    modes = geometry.analyze_maps(indicator, lmax, exact=False)
    fraction = geometry.synthesize_maps(geometry.filter_modes(modes, beam.compute_window(lmax)))
    return valid & (fraction > 0.5) & (sigma <= max(percentile_90, 2 * percentile_75))


def compute_sigma_weights(
    weighting: Weighting, sigma: np.ndarray, valid: np.ndarray
) -> np.ndarray | float:
    """Compute the weights of the `valid` pixels from `sigma`, scaled to a maximum of 1.

    ``"inverse-variance"`` gives ``1 / sigma^2``. ``"log"`` gives ``ln(max(sigma)^2 / sigma^2)``,
    as in the notebook of Petroff et al. (2020). The other weightings give the scalar 1.
    """
    if weighting in ("uniform", "quiet"):
        return 1.0
    ratio = np.nanmax(sigma) / np.where(valid, sigma, np.nan)
    weights = np.nan_to_num(ratio**2 if weighting == "inverse-variance" else 2 * np.log(ratio))
    return weights / weights.max() if weights.any() else 1.0
