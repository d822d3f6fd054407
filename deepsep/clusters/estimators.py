"""Estimators of a cluster's radial profile and integrated Y from `RingSums`.

Each is linear in the map and independent of its monopole. Each broadcasts over the leading axes of
the sums, and returns NaN if the pixels that it needs are invalid.
"""

import numpy as np

from deepsep.clusters.rings import THIN_RING_COUNT, RingSums

# Pratt et al. (2025) use twelve rings of 10 arcmin.
RING_COUNT = 12
OUTER_RADIUS_ARCMIN = 120.0

_BACKGROUND_RINGS = slice(8, None)
_APERTURE_ANNULUS_COUNT = 8
_OPTIONAL_ANNULUS_COUNT = 2


def compute_ring_radii_arcmin(outer_arcmin: float, count: int = THIN_RING_COUNT) -> np.ndarray:
    """Compute the central radii of `count` rings of equal width from 0 to `outer_arcmin`."""
    return (np.arange(count) + 0.5) * outer_arcmin / count


def _rebin_rings(thin_sums: np.ndarray) -> np.ndarray:
    """Sum the last axis from `THIN_RING_COUNT` to `RING_COUNT` rings."""
    return thin_sums.reshape(*thin_sums.shape[:-1], RING_COUNT, -1).sum(axis=-1)


def _divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator > 0, denominator, np.nan)


def compute_radial_profile(rings: RingSums) -> np.ndarray:
    """Compute the mean y in each of the 12 rings, minus the mean y of the outer four."""
    y_sum, pixel_count = _rebin_rings(rings.y_sum), _rebin_rings(rings.pixel_count)
    background = _divide_or_nan(
        y_sum[..., _BACKGROUND_RINGS].sum(-1), pixel_count[..., _BACKGROUND_RINGS].sum(-1)
    )
    return _divide_or_nan(y_sum, pixel_count) - background[..., None]


def fit_profile_amplitude(rings: RingSums, template: np.ndarray) -> np.ndarray:
    """Fit ``y_i = Y t_i + constant`` to the 12 rings by least squares, and return Y.

    With y_i and t_i the means of the map and of the template over the n_i valid pixels of ring i::

        Y = sum_i n_i (t_i - t) y_i / sum_i n_i (t_i - t)^2,    t = sum_i n_i t_i / sum_i n_i

    Parameters
    ----------
    template
        Shape ``(THIN_RING_COUNT,)``: the beam-convolved profile at the ring centers, which is
        interpolated linearly to the pixels. If its integral is 1, Y is the integrated Compton
        parameter.
    """
    y_sum, pixel_count = _rebin_rings(rings.y_sum), _rebin_rings(rings.pixel_count)
    template_sum = rings.pixel_count * template + rings.offset_sum * np.gradient(template)
    model = _rebin_rings(template_sum) / pixel_count.clip(1)
    model -= _divide_or_nan((pixel_count * model).sum(-1), pixel_count.sum(-1))[..., None]
    return _divide_or_nan((model * y_sum).sum(-1), (pixel_count * model**2).sum(-1))


def integrate_aperture(rings: RingSums, outer_arcmin: float, radius_arcmin: float) -> np.ndarray:
    """Integrate ``y - background`` within `radius_arcmin`, in arcmin^2.

    The background is the mean y between 2 and 3 times `radius_arcmin`. The aperture is divided
    into 8 annuli of equal width, and invalid pixels take the mean of their annulus. If one of the
    inner two annuli has no valid pixel, it takes the mean of the aperture. For any other annulus
    that mean is not representative, and the result is NaN.

    Parameters
    ----------
    outer_arcmin
        The outer radius of `rings`.
    """
    scaled_radii = compute_ring_radii_arcmin(outer_arcmin) / radius_arcmin
    is_background = (scaled_radii >= 2) & (scaled_radii < 3)
    background = _divide_or_nan(rings.y_sum @ is_background, rings.pixel_count @ is_background)
    annuli = np.arange(_APERTURE_ANNULUS_COUNT)
    membership = (np.floor(len(annuli) * scaled_radii)[:, None] == annuli).astype(float)
    y_sum, pixel_count, area = (
        sums @ membership for sums in (rings.y_sum, rings.pixel_count, rings.area_arcmin2)
    )
    aperture_mean = _divide_or_nan(y_sum.sum(-1), pixel_count.sum(-1))[..., None]
    fill_values = np.where((annuli < _OPTIONAL_ANNULUS_COUNT) | (area == 0), aperture_mean, np.nan)
    means = np.where(pixel_count > 0, y_sum / pixel_count.clip(1), fill_values)
    return (area * (means - background[..., None])).sum(-1)


def compute_signal_to_noise(true_y: np.ndarray, noise: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Compute ``(true_y + bias) / sqrt(noise^2 + bias^2)``, as in Pratt et al. (2025).

    `bias` is additive, in the unit of `true_y`.
    """
    return (true_y + bias) / np.hypot(noise, bias)
