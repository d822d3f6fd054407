"""Image tiles on which a HEALPix map is constant, so that a mask is interpolated only at edges."""

from collections.abc import Iterator

import healpy as hp
import numpy as np

from deepsep.sky.pixels import to_nested
from deepsep.sky.plane import Plane

_TILE_SIDE_PIXELS = 16
# A HEALPix pixel's neighbors surround it by at least this fraction of the nominal pixel size.
_NEIGHBOR_MARGIN = 0.6


def _find_constant_cells(values: np.ndarray, nside: int) -> np.ndarray:
    """Return a NESTED map at `nside`: the value that a cell and its neighbors share, or NaN."""
    children = to_nested(values).reshape(hp.nside2npix(nside), -1)
    cells = np.where(np.ptp(children, axis=1) == 0, children[:, 0], np.nan)
    neighbors = hp.get_all_neighbours(nside, np.arange(len(cells)), nest=True)
    return np.where(((cells[neighbors] == cells) | (neighbors < 0)).all(axis=0), cells, np.nan)


def fill_constant_tiles(
    values: np.ndarray, image: Plane, result: np.ndarray
) -> Iterator[np.ndarray]:
    """Write the tiles of `image` on which a HEALPix map is constant, and yield the other pixels.

    Parameters
    ----------
    values
        A RING map in the image's frame.
    result
        Shape ``(image.size,)``. It is modified in place, and is NaN at the yielded pixels.

    Yields
    ------
    ndarray
        The flat indices that remain to be interpolated, for each row of tiles.
    """
    map_nside = hp.npix2nside(len(values))
    # Bilinear interpolation reads pixels up to two pixel sizes away.
    stencil_radius = 2 * hp.nside2resol(map_nside)
    radius = 1.1 * _TILE_SIDE_PIXELS * image.pixel_sr**0.5 / 2**0.5 + stencil_radius
    nside = 2 ** int(np.clip(np.log2(_NEIGHBOR_MARGIN * hp.nside2resol(1) / radius), 0, 8))
    cells = _find_constant_cells(values, nside)
    max_radius = _NEIGHBOR_MARGIN * hp.nside2resol(nside) - stencil_radius
    row_count, column_count = image.shape
    edges = (
        np.arange(0, column_count + _TILE_SIDE_PIXELS, _TILE_SIDE_PIXELS).clip(max=column_count)
        - 0.5
    )
    for start in range(0, row_count, _TILE_SIDE_PIXELS):
        stop = min(start + _TILE_SIDE_PIXELS, row_count)
        corners = image.coordinates_to_vectors(
            *np.meshgrid([start - 0.5, stop - 0.5], edges, indexing="ij")
        )
        corners = np.concatenate([corners[..., :-1], corners[..., 1:]], axis=1)  # (3, 4, tile)
        centers = corners.mean(axis=1)
        is_small = np.linalg.norm(corners - centers[:, None], axis=0).max(axis=0) <= max_radius
        tiles = np.full(len(is_small), np.nan)
        tiles[is_small] = cells[hp.vec2pix(nside, *centers[:, is_small], nest=True)]
        row = tiles.repeat(_TILE_SIDE_PIXELS)[:column_count]
        image.to_image(result)[start:stop] = row
        rows = np.arange(start, stop)[:, None]
        yield (rows * column_count + np.flatnonzero(np.isnan(row))).ravel()
