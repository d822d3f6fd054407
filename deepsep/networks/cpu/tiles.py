"""Partition of the graph into tiles that fit in a core's cache for all terms of a filter."""

import functools
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from deepsep.networks.cpu.caching import jit_with_disk_cache
from deepsep.networks.graph import build_quadrant_stencil, rotate_pixels

rotate_pixel = register_jitable(rotate_pixels)


class Tiles(NamedTuple):
    """The tiles of one quadrant of the sphere; the other quadrants are its rotations.

    Attributes
    ----------
    pixels
        Shape ``(tile, index)``: NESTED pixels of the tile's interior, then of each halo ring.
    ring_ends
        Shape ``(tile, ring_count + 1)``: number of pixels up to each ring; ring 0 is the interior.
    neighbors, weights
        Shape ``(tile, index, 8)``: the stencil, with indices into the tile's `pixels`.
    diagonal
        The diagonal of the stencil.
    """

    pixels: np.ndarray
    ring_ends: np.ndarray
    neighbors: np.ndarray
    weights: np.ndarray
    diagonal: float


@jit_with_disk_cache(boundscheck=True)
def _fill_tiles(
    tiles: Tiles, neighbors: np.ndarray, weights: np.ndarray, interior_size: int
) -> None:
    """Fill `tiles` by a breadth-first search of the quadrant's stencil from each interior."""
    pixels_per_face = len(neighbors) // 3
    local_indices = np.full(12 * pixels_per_face, -1, np.int16)
    for tile in range(len(tiles.pixels)):
        pixels, ring_start, count = tiles.pixels[tile], 0, interior_size
        for index in range(interior_size):
            pixels[index] = (
                tile * interior_size // pixels_per_face * 3 * pixels_per_face
                + tile * interior_size
                + index
            )
            local_indices[pixels[index]] = index
        for ring in range(tiles.ring_ends.shape[1] - 1):
            tiles.ring_ends[tile, ring] = count
            for index in range(ring_start, count):
                face = pixels[index] // pixels_per_face
                row = face // 4 * pixels_per_face + pixels[index] % pixels_per_face
                for i in range(8):
                    neighbor = rotate_pixel(neighbors[row, i], face % 4, pixels_per_face)
                    if local_indices[neighbor] < 0:
                        local_indices[neighbor], pixels[count] = count, neighbor
                        count += 1
                    tiles.neighbors[tile, index, i] = local_indices[neighbor]
                    tiles.weights[tile, index, i] = weights[row, i]
            ring_start = tiles.ring_ends[tile, ring]
        tiles.ring_ends[tile, -1] = count
        for index in range(count):
            local_indices[pixels[index]] = -1


@functools.cache
def build_tiles(nside: int, eigenvalue: float, ring_count: int) -> Tiles:
    """Build square tiles with a halo of `ring_count` rings, one per step of the recurrence."""
    side = min(nside, 64 if nside > 64 else 32)
    quadrant = build_quadrant_stencil(nside, eigenvalue)
    # A halo on the sphere has at most as many pixels as one on a plane.
    tile_count, max_size = (
        3 * (nside // side) ** 2,
        min((side + 2 * ring_count) ** 2, 12 * nside**2),
    )
    tiles = Tiles(
        np.zeros((tile_count, max_size), np.int32),
        np.zeros((tile_count, ring_count + 1), np.int64),
        np.zeros((tile_count, max_size, 8), np.uint16),
        np.zeros((tile_count, max_size, 8), np.float32),
        float(quadrant.diagonal),
    )
    _fill_tiles(tiles, quadrant.neighbors, quadrant.weights, side**2)
    return tiles
