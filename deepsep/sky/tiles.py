"""Processing of a map in overlapping flat tiles, whose outputs are blended with tapered weights."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import healpy as hp
import numpy as np
from tqdm import tqdm

from deepsep.runtime.sharding import SINGLE_SHARD, Shard
from deepsep.sky.beams import ARCMIN
from deepsep.sky.geometry import Geometry, require_sphere
from deepsep.sky.plane import Plane

TILE_SIDE_PIXELS = 320

# A tile's weight is 0 within the margin, and then rises to 1 over the width of the taper.
_MARGIN_PIXELS = 8
_TAPER_PIXELS = 40
_STRIDE = TILE_SIDE_PIXELS - 2 * _MARGIN_PIXELS - _TAPER_PIXELS

# (maps of shape (map, pixel), valid mask, tile geometry) -> outputs of shape (layer, pixel)
type TileFunction = Callable[[np.ndarray, np.ndarray, Plane], np.ndarray]


def _compute_blending_weights(coordinates: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    edge_distance = np.minimum(coordinates.T + 0.5, np.array(shape) - 0.5 - coordinates.T)
    ramp = ((edge_distance - _MARGIN_PIXELS) / _TAPER_PIXELS).clip(0, 1)
    # The floor keeps the edges of an image, which lie in the margin of their only tile.
    return (1e-9 + np.sin(np.pi / 2 * ramp) ** 2).prod(axis=1)


def _compute_tile_offsets(length: int) -> list[int]:
    count = 1 + max(0, math.ceil((length - TILE_SIDE_PIXELS) / _STRIDE))
    return np.linspace(0, max(0, length - TILE_SIDE_PIXELS), count).astype(int).tolist()


def _iterate_tangent_tiles(step_arcmin: float) -> Iterator[Plane]:
    """Yield tiles that cover the sphere, in rings of constant latitude from pole to pole."""
    half_stride = _STRIDE * step_arcmin * ARCMIN / 2
    # The angle that one edge of a square of side _STRIDE subtends.
    spacing = 2 * math.atan(half_stride / math.hypot(1, half_stride))
    tile = Plane.build_square(TILE_SIDE_PIXELS, step_arcmin)
    for lat in np.linspace(-np.pi / 2, np.pi / 2, 1 + math.ceil(np.pi / spacing / 0.95)):
        max_ring_radius = math.cos(max(0, abs(lat) - spacing / 2))
        count = 1 if abs(lat) > 1.57 else math.ceil(math.tau * max_ring_radius / spacing)
        yield from (tile.with_center(360 * i / count, math.degrees(lat)) for i in range(count))


def process_in_tiles(
    process_tile: TileFunction,
    maps: np.ndarray,
    geometry: Geometry,
    *,
    layer_count: int,
    step_arcmin: float,
    valid: np.ndarray,
    shard: Shard = SINGLE_SHARD,
    progress: bool,
) -> np.ndarray:
    """Apply `process_tile` to overlapping tiles of `maps`, and blend the outputs.

    An image is sliced without interpolation. A sphere is interpolated to gnomonic tiles, of which
    those without `valid` pixels are skipped.

    Parameters
    ----------
    maps
        Shape ``(map_count, geometry.size)``.
    layer_count
        The number of maps that `process_tile` returns.
    step_arcmin
        The pixel size of the tiles of a sphere.
    shard
        The subset of the tiles to process.

    Returns
    -------
    ndarray
        Float32, of shape ``(layer_count, geometry.size)``; 0 where no tile was processed.
    """
    sums = np.zeros((layer_count + 1, geometry.size), np.float32)  # the last row sums the weights

    def accumulate_outputs(
        pixels: np.ndarray, outputs: np.ndarray, coordinates: np.ndarray, tile: Plane
    ) -> None:
        weights = _compute_blending_weights(coordinates, tile.shape)
        sums[:layer_count, pixels] += weights * outputs
        sums[layer_count, pixels] += weights

    track_progress = partial(tqdm, desc="Tiles", unit="tile", disable=not progress)
    if isinstance(geometry, Plane):
        tile = geometry.resize_canvas(*(min(TILE_SIDE_PIXELS, count) for count in geometry.shape))
        coordinates = np.indices(tile.shape).reshape(2, -1)
        row_offsets, column_offsets = map(_compute_tile_offsets, geometry.shape)
        offsets = [(row, column) for row in row_offsets for column in column_offsets]
        for row, column in track_progress(shard.select_items(offsets)):
            pixels = (coordinates[0] + row) * geometry.shape[1] + coordinates[1] + column
            outputs = process_tile(maps[:, pixels], valid[pixels], tile)
            accumulate_outputs(pixels, outputs, coordinates, tile)
    else:
        nside = require_sphere(geometry).nside
        tiles = [
            tile
            for tile in _iterate_tangent_tiles(step_arcmin)
            if valid[geometry.query_disc(*tile.compute_bounding_cap())].any()
        ]
        for tile in track_progress(shard.select_items(tiles)):
            tile_vectors = tile.compute_unit_vectors()
            outputs = process_tile(
                geometry.interpolate_maps(maps, tile_vectors),
                valid[hp.vec2pix(nside, *tile_vectors)],
                tile,
            )
            pixels = geometry.query_disc(*tile.compute_bounding_cap())
            vectors = geometry.compute_unit_vectors(pixels)
            coordinates = tile.vectors_to_coordinates(vectors)
            is_interior = tile.contains_coordinates(coordinates, _MARGIN_PIXELS)
            outputs = tile.interpolate_maps(outputs, vectors[:, is_interior])
            accumulate_outputs(pixels[is_interior], outputs, coordinates[:, is_interior], tile)
    return sums[:layer_count] / sums[layer_count].clip(1e-30)
