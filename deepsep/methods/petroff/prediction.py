"""Prediction with the Petroff network, which takes the full sphere as one example."""

from collections.abc import Iterator

import numpy as np

from deepsep.methods.base import PredictionRequest
from deepsep.methods.model import Model
from deepsep.methods.ood import compute_channel_statistics
from deepsep.methods.petroff.features import PetroffScaling
from deepsep.sky.maps import Separation, SkyMaps
from deepsep.sky.pixels import to_nested, to_ring


def predict_map(model: Model, sky: SkyMaps, request: PredictionRequest) -> Separation:
    """Estimate the CMB in uK as the mean of the dropout samples, minus its monopole."""
    scaling = model.get_scaling(PetroffScaling)
    inputs, baseline_uk = scaling.encode_sky(sky)
    moments = model.sampler.compute_moments(
        inputs[None],
        sample_count=request.sample_count,
        seed=request.seed,
        progress=request.progress,
    )
    mean, *variances = to_ring(np.concatenate(moments))
    cmb_uk = baseline_uk + scaling.gain_uk * mean
    cmb_uk -= scaling.estimate_monopole(cmb_uk, sky)
    sigmas_uk = scaling.gain_uk * np.sqrt(variances)
    return model.build_separation(sky, cmb_uk, sigmas_uk, _summarize_inputs(inputs, sky))


def sample_maps(
    model: Model, sky: SkyMaps, request: PredictionRequest
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the CMB and its predicted sigma, both in uK, for each dropout sample."""
    scaling = model.get_scaling(PetroffScaling)
    inputs, baseline_uk = scaling.encode_sky(sky)
    for output in model.sampler.sample_outputs(
        inputs[None], sample_count=request.sample_count, seed=request.seed
    ):
        mean, log_precision = to_ring(output[0].T).astype(float)
        yield baseline_uk + scaling.gain_uk * mean, scaling.gain_uk * np.exp(-log_precision / 2)


def compute_input_statistics(model: Model, sky: SkyMaps) -> np.ndarray:
    """Compute the statistics of the scaled bands at high latitude: shape `(1, band_count)`."""
    return _summarize_inputs(model.get_scaling(PetroffScaling).encode_sky(sky).inputs, sky)


def _summarize_inputs(nested_inputs: np.ndarray, sky: SkyMaps) -> np.ndarray:
    return compute_channel_statistics(nested_inputs[to_nested(sky.build_high_latitude_mask())])
