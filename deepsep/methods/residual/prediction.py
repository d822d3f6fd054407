"""Prediction with the residual network on a map of any size, in chunks of pixels."""

from collections.abc import Iterator

import numpy as np
from tqdm import tqdm

from deepsep.methods.base import PredictionRequest
from deepsep.methods.boundaries import compute_mask_sigma_factor
from deepsep.methods.model import Model
from deepsep.methods.residual.features import (
    ResidualFeatures,
    ResidualScaling,
    compute_needlet_statistics,
)
from deepsep.methods.residual.prior import analyze_bands
from deepsep.sky.geometry import Geometry, resample_maps
from deepsep.sky.maps import Separation, SkyMaps

_PIXELS_PER_CHUNK = 2**14


def predict_map(model: Model, sky: SkyMaps, request: PredictionRequest) -> Separation:
    """Estimate the target and its uncertainty, with an inverse-variance weighted mean of zero."""
    scaling, target = model.get_scaling(ResidualScaling), model.metadata.target
    features = scaling.encode_sky(sky)
    values, sigmas = _run_network(model, features, sky.geometry, request)
    # A pixel is down-weighted in the monopole once its error exceeds the large-scale signal.
    variance = scaling.prior.needlets[0].signal_variance + sigmas[0].astype(float) ** 2
    values -= np.average(values, weights=sky.valid / variance)
    sigmas *= compute_mask_sigma_factor(sky, target)
    statistics = compute_needlet_statistics(features, sky, target)
    return model.build_separation(sky, values, sigmas, statistics)


def sample_maps(
    model: Model, sky: SkyMaps, request: PredictionRequest
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the estimate and its predicted sigma for each dropout sample."""
    features = model.get_scaling(ResidualScaling).encode_sky(sky)
    mask_factor = compute_mask_sigma_factor(sky, model.metadata.target)
    for seed in np.random.default_rng(request.seed).integers(2**31, size=request.sample_count):
        mean, sigmas = _run_network(model, features, sky.geometry, PredictionRequest(1, seed))
        yield mean, mask_factor * sigmas[0]


def compute_input_statistics(model: Model, sky: SkyMaps) -> np.ndarray:
    """Compute the statistics of the signal-free maps; see `compute_needlet_statistics`."""
    features = model.get_scaling(ResidualScaling).encode_sky(sky)
    return compute_needlet_statistics(features, sky, model.metadata.target)


def apply_fixed_weights(model: Model, sky: SkyMaps) -> Separation:
    """Estimate the target with the prior's ILC weights, without adaptation or the network."""
    estimate = model.get_scaling(ResidualScaling).prior.apply_weights(sky, analyze_bands(sky))
    values = np.where(sky.valid, estimate, np.nan)
    return Separation(values, sky.grid, sky.frame, "fixed weights", signal=model.metadata.target)


def _run_network(
    model: Model, features: ResidualFeatures, geometry: Geometry, request: PredictionRequest
) -> tuple[np.ndarray, np.ndarray]:
    """Return the estimate on `geometry`, and its noise sigma and (with dropout) model sigma.

    Only the correction and the log variances are resampled from the working geometry, so the
    signal in the fixed estimate is never interpolated.
    """
    sampler, gain = model.sampler, features.prior.gain
    pixel_count = features.working_geometry.size
    outputs = np.empty((3 if sampler.has_dropout else 2, pixel_count), np.float32)
    chunk_starts = range(0, pixel_count, _PIXELS_PER_CHUNK)
    for chunk_index, start in enumerate(
        tqdm(chunk_starts, "Predicting", unit="chunk", disable=not request.progress)
    ):
        # The last chunk is padded to the same length, so that the network is traced once.
        pixel_indices = np.arange(start, start + _PIXELS_PER_CHUNK).clip(max=pixel_count - 1)
        inputs, adaptive_correction = features.gather_inputs(pixel_indices)
        moments = sampler.compute_moments(
            inputs.reshape(-1, *sampler.network.input_shape[1:]),
            sample_count=request.sample_count,
            seed=request.seed,
            step=chunk_index * request.sample_count,
        )
        flat_moments = np.reshape(moments[: len(outputs)], (-1, len(inputs)))
        mean, variances = flat_moments[0], flat_moments[1:]
        variances = variances * variances.sum(axis=0) ** model.metadata.sigma_growth
        correction = gain * mean - adaptive_correction
        outputs[:, pixel_indices] = [correction, *np.log(variances.clip(1e-12))]
    outputs = resample_maps(outputs, features.working_geometry, geometry)
    return features.fixed_estimate + outputs[0], abs(gain) * np.exp(outputs[1:] / 2)
