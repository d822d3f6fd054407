"""Prediction with SZU on a map of any size, by flat tiles with the training pixel size."""

import numpy as np

from deepsep.methods.base import PredictionRequest
from deepsep.methods.model import Model
from deepsep.methods.ood import MIN_TILE_PIXEL_COUNT, compute_channel_statistics
from deepsep.methods.szu.features import SzuScaling, add_solar_dipole, subtract_median
from deepsep.methods.tile_cache import TilePredictor
from deepsep.runtime.sharding import SINGLE_SHARD
from deepsep.sky.beams import ARCMIN
from deepsep.sky.geometry import require_plane, resample_maps
from deepsep.sky.instrument import FlatGrid, build_grid
from deepsep.sky.maps import Separation, SkyMaps
from deepsep.sky.plane import Plane
from deepsep.sky.tiles import process_in_tiles

_SIDE_MULTIPLE = 16  # the network halves the resolution four times
_DIFFERENCE_LAG_PIXELS = 10


def predict_map(model: Model, sky: SkyMaps, request: PredictionRequest) -> Separation:
    """Estimate y on the pixels of `sky`, at the beam of the training labels."""
    scaling, patch_grid = model.get_scaling(SzuScaling), model.metadata.grid
    assert isinstance(patch_grid, FlatGrid)
    cache = request.tile_cache
    predict: TilePredictor = model.sampler.predict_example
    if cache:
        predict = cache.wrap_predictor(predict, model.network.get_weights())
    geometry, step_arcmin = sky.geometry, patch_grid.geometry.step_arcmin[0]
    # Tiles are interpolated from the sphere, which therefore needs smaller pixels than theirs.
    pixel_ratio = 1 if isinstance(geometry, Plane) else 0.9
    working = geometry.with_pixel_size(step_arcmin * ARCMIN * pixel_ratio)
    statistics = [np.zeros((0, scaling.channel_count))]

    def predict_tile(maps_uk: np.ndarray, valid: np.ndarray, tile: Plane) -> np.ndarray:
        row_count, column_count = tile.shape
        padding = [(0, 0), (0, -row_count % _SIDE_MULTIPLE), (0, -column_count % _SIDE_MULTIPLE)]
        inputs = scaling.standardize_tile(maps_uk, tile)
        statistics.append(_summarize_tile(inputs, tile.to_image(valid)))
        output = predict(np.pad(inputs, padding, "symmetric"))[:row_count, :column_count]
        return subtract_median(output).reshape(1, -1)

    scaled_y = process_in_tiles(
        predict_tile,
        resample_maps(add_solar_dipole(sky), geometry, working),
        working,
        layer_count=1,
        step_arcmin=step_arcmin,
        valid=sky.valid if working == geometry else geometry.resample_mask(sky.valid, working) > 0,
        shard=cache.shard if cache else SINGLE_SHARD,
        progress=request.progress,
    )
    return Separation(
        np.where(sky.valid, scaling.gain * resample_maps(scaled_y, working, geometry)[0], np.nan),
        build_grid(geometry, patch_grid.fwhm_arcmin),
        sky.frame,
        model.method_label,
        signal="y",
        input_statistics=np.concatenate(statistics),
    )


def compute_input_statistics(model: Model, sky: SkyMaps) -> np.ndarray:
    """Compute the input statistics of one training patch: shape `(0 or 1, band_count)`."""
    tile = require_plane(sky.geometry)
    inputs = model.get_scaling(SzuScaling).standardize_tile(add_solar_dipole(sky), tile)
    return _summarize_tile(inputs, tile.to_image(sky.valid))


def _summarize_tile(inputs: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Compute the statistics of row differences, which do not depend on the size of the tile.

    The result has no row if too few pixel pairs are valid.
    """
    lag = _DIFFERENCE_LAG_PIXELS
    valid_pairs = valid[lag:] & valid[:-lag]
    if valid_pairs.sum() < max(MIN_TILE_PIXEL_COUNT, valid_pairs.size / 10):
        return np.zeros((0, len(inputs)))
    return compute_channel_statistics((inputs[:, lag:] - inputs[:, :-lag])[:, valid_pairs].T)
