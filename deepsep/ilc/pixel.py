"""The pixel ILC: one set of weights for the whole map."""

import logging

import numpy as np

from deepsep.ilc.covariance import compute_signal_free_precision
from deepsep.ilc.solver import compute_ilc_weights
from deepsep.runtime.errors import InputError
from deepsep.sky.maps import Separation, SkyMaps, TargetComponent
from deepsep.sky.signal_free import compute_signal_free_maps

log = logging.getLogger(__name__)

_PIXELS_PER_CHUNK = 2**18
_SAMPLE_PIXEL_COUNT = 2**16
# Without it, the rounding errors of a bright target in noiseless maps would count as a foreground.
_RELATIVE_VARIANCE_FLOOR = 1e-5

# Chosen on simulated validation skies. Foregrounds dominate the covariance if the mean brightness
# of the valid pixels exceeds the first value; the fit mask's is then limited to the second.
_DOMINANT_MEAN_BRIGHTNESS = 15.0
_FIT_MEAN_BRIGHTNESS = 5.0
_FIT_MAX_BRIGHTNESS = 50.0  # of one pixel, so that a few outliers cannot dominate that mean

# The bright pixels count as cleaned up to this ratio of the ILC variance there to that elsewhere.
_CLEAN_VARIANCE_RATIO = 1.5


def _compute_covariance(channels: np.ndarray, fit_mask: np.ndarray) -> np.ndarray:
    """Compute the covariance within `fit_mask` in float64, in chunks to bound the memory."""
    means = channels.mean(axis=1, dtype=float, where=fit_mask, keepdims=True)
    product_sums = np.zeros((len(channels), len(channels)))
    for start in range(0, len(fit_mask), _PIXELS_PER_CHUNK):
        chunk = slice(start, start + _PIXELS_PER_CHUNK)
        centered = channels[:, chunk][:, fit_mask[chunk]] - means
        product_sums += centered @ centered.T
    return product_sums / fit_mask.sum()


def compute_brightness(sky: SkyMaps, response: np.ndarray) -> np.ndarray:
    """Compute each pixel's signal-free power ``d^T P d``, over its median at high latitudes.

    Here d is the vector of bands minus their mean, and P is the inverse of their robust covariance
    at those latitudes, restricted to combinations that cancel `response`, the target's SED of
    shape ``(band_count,)``. The result does not depend on the target.
    """
    channels, is_used = sky.uk_cmb, sky.has_grid_beam
    if is_used.sum() == 1:  # only the low-resolution bands can reveal the foregrounds
        signal_free = compute_signal_free_maps(
            sky, channels[is_used][0] / response[is_used][0], response
        )
        channels, response, is_used = (
            np.where(is_used[:, None], channels, signal_free),
            is_used * response,
            is_used | True,
        )
    pixels = np.flatnonzero(sky.build_high_latitude_mask())
    sample = channels[:, pixels[:: 1 + len(pixels) // _SAMPLE_PIXEL_COUNT]][is_used].astype(float)
    weights = np.ones(sample.shape[1])
    for _ in range(8):
        mean = np.average(sample, 1, weights, keepdims=True)
        centered = sample - mean
        covariance = weights * centered @ centered.T
        covariance += _RELATIVE_VARIANCE_FLOOR * np.diag(covariance.diagonal())
        precision = compute_signal_free_precision(covariance, response[is_used])
        power = np.einsum("bp,bp->p", centered, precision @ centered).clip(0)
        median_power = np.median(power)
        if median_power == 0:
            return np.zeros(len(sky.valid), np.float32)
        weights = 1 / (1 + power / median_power)

    brightness = np.empty(len(sky.valid), np.float32)
    for start in range(0, len(brightness), _PIXELS_PER_CHUNK):
        chunk = slice(start, start + _PIXELS_PER_CHUNK)
        centered = channels[is_used, chunk] - mean
        brightness[chunk] = np.einsum("bp,bp->p", centered, precision @ centered) / median_power
    return brightness


def select_faintest_pixels(
    brightness: np.ndarray, valid: np.ndarray, max_mean: float
) -> np.ndarray:
    """Select the most valid pixels, faintest first, whose mean brightness is at most `max_mean`."""
    ascending = np.sort(brightness[valid])
    excess = np.cumsum(ascending - max_mean, dtype=float)
    return valid & (brightness <= ascending[np.flatnonzero(excess <= 0)[-1]])


def compute_pixel_ilc(
    sky: SkyMaps,
    fit_mask: np.ndarray,
    responses: np.ndarray | None = None,
    *,
    target: TargetComponent = "cmb",
) -> Separation:
    """Estimate the target as ``s(p) = w^T d(p)``, with one set of minimum-variance weights w.

    Here d is the vector of bands, and w is `compute_ilc_weights` of their covariance. Unless a
    component is deprojected, a band with a wider beam than the grid's enters as a signal-free map:
    the band minus a preliminary ILC of the bands that have the grid's beam.

    Parameters
    ----------
    fit_mask
        The pixels over which the covariance is computed. The result has zero mean over them.
    responses
        SEDs of shape ``(component_count, band_count)``. Row 0 is the target's, and the other rows
        are deprojected. The default is the CMB's SED alone.
    """
    responses = np.atleast_2d(np.ones(len(sky.bands)) if responses is None else responses)
    has_grid_beam, channels = sky.has_grid_beam, sky.uk_cmb
    if has_grid_beam.sum() < len(responses):
        raise InputError(
            f"Only {has_grid_beam.sum()} bands resolve a beam of {sky.grid.fwhm_arcmin:g} arcmin; "
            f"{len(responses)} components need at least {len(responses)}. Deproject fewer "
            "components, or increase --out-fwhm."
        )
    weights = np.zeros(len(has_grid_beam))
    weights[has_grid_beam] = compute_ilc_weights(
        _compute_covariance(channels, fit_mask)[np.ix_(has_grid_beam, has_grid_beam)],
        responses[:, has_grid_beam],
    )
    if not has_grid_beam.all() and len(responses) == 1:
        signal_free = compute_signal_free_maps(
            sky, np.einsum("b,bp->p", weights, channels), responses[0]
        )
        channels = np.where(has_grid_beam[:, None], channels, signal_free)
        weights = compute_ilc_weights(
            _compute_covariance(channels, fit_mask), has_grid_beam * responses
        )
    values = np.einsum("b,bp->p", weights, channels)
    return Separation(
        np.where(sky.valid, values - values[fit_mask].mean(), np.nan),
        sky.grid,
        sky.frame,
        "pixel ILC",
        weights=dict(zip(sky.bands, weights.tolist(), strict=True)),
        signal=target,
    )


def compute_default_pixel_ilc(
    sky: SkyMaps, responses: np.ndarray, *, target: TargetComponent
) -> Separation:
    """Run `compute_pixel_ilc`, fitted on the low-foreground sky if bright foregrounds dominate.

    Weights fitted on all valid pixels are kept if they also clean the bright ones. Bright
    foregrounds then constrain the weights far better than faint ones, whose chance correlation
    with the CMB would dominate the error.
    """
    result = compute_pixel_ilc(sky, sky.valid, responses, target=target)
    brightness = compute_brightness(sky, responses[0])
    faint = select_faintest_pixels(brightness, sky.valid, _DOMINANT_MEAN_BRIGHTNESS)
    bright_values = result.values[sky.valid & ~faint]
    max_variance = _CLEAN_VARIANCE_RATIO * result.values.var(where=faint)
    if not bright_values.size or np.mean(bright_values**2) <= max_variance:
        return result
    del result
    candidates = sky.valid & (brightness <= _FIT_MAX_BRIGHTNESS)
    fit_mask = select_faintest_pixels(brightness, candidates, _FIT_MEAN_BRIGHTNESS)
    log.info(
        "Fitting the weights on the %.3g %% of the valid pixels with the faintest foregrounds.",
        100 * fit_mask.sum() / sky.valid.sum(),
    )
    return compute_pixel_ilc(sky, fit_mask, responses, target=target)
