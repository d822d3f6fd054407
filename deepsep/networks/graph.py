"""The HEALPix graph of Petroff et al. (2020) and its scaled Laplacian.

Each pixel is joined to its HEALPix neighbors by edges of weight ``2**(-(d / w)**2)``, where d is
the chord between the pixel centers and w the kernel width. The graph is invariant under rotations
by 90 degrees about the polar axis, so only one quadrant, base pixels 0, 4 and 8, is computed.
"""

import functools
from typing import Any, NamedTuple

import healpy as hp
import numpy as np
import pygsp
import scipy.sparse
from keras import ops

from deepsep.networks.backend import Tensor, enter_eager_scope

_KERNEL_WIDTHS = {32: 0.025, 64: 0.01228, 128: 0.00614, 256: 0.00307, 512: 0.00154, 1024: 0.00077}

# For nside 1, 2, 4, ..., 512. They are tabulated because the last takes most of a minute to
# compute, and fast estimates are not reproducible.
_LARGEST_EIGENVALUES = (
    *(1.428773, 1.470620, 1.502851, 1.548997, 1.621312),
    *(1.669968, 1.714026, 1.736659, 1.752622, 1.761980),
)

_PIXELS_PER_CHUNK = 2**18  # bounds the memory of building the graph


class Stencil(NamedTuple):
    """Twice the scaled Laplacian, as ``diagonal * x + sum_i weights[:, i] * x[neighbors[:, i]]``.

    `neighbors` and `weights` have shape ``(pixel, 8)``, and `diagonal` is a scalar.
    """

    neighbors: Tensor
    weights: Tensor
    diagonal: Tensor


def compute_kernel_width(nside: int) -> float:
    """Return the chord length, on the unit sphere, at which an edge has weight 1/2.

    Outside the table, the width follows a power law fitted to it.
    """
    slope, intercept = np.polyfit(np.log([*_KERNEL_WIDTHS]), np.log([*_KERNEL_WIDTHS.values()]), 1)
    return _KERNEL_WIDTHS.get(nside, float(np.exp(intercept) * nside**slope))


def get_largest_eigenvalue(nside: int) -> float:
    """Return the largest eigenvalue of the normalized Laplacian, extrapolated above nside 512.

    The scaling maps this eigenvalue to about 0.5 and the recurrence is stable up to 1, so an
    error in the last digits is harmless.
    """
    eigenvalues = list(_LARGEST_EIGENVALUES)
    while len(eigenvalues) < nside.bit_length():
        eigenvalues.append(eigenvalues[-1] + 0.6 * (eigenvalues[-1] - eigenvalues[-2]))
    return eigenvalues[nside.bit_length() - 1]


def rotate_pixels(pixels: Any, quarter_turns: Any, pixels_per_face: int) -> Any:
    """Rotate NESTED pixel indices by ``90 * quarter_turns`` degrees about the polar axis.

    `pixels_per_face` is ``nside**2``, the number of pixels in a base pixel.
    """
    longitude_bits = 3 * pixels_per_face  # the two bits that give the base pixel's quadrant
    return pixels & ~longitude_bits | (pixels + quarter_turns * pixels_per_face) & longitude_bits


def _find_neighbors(nside: int, pixels: np.ndarray) -> np.ndarray:
    """Return shape ``(pixel, 8)``. A pixel with fewer than 8 neighbors is padded with itself."""
    neighbors = hp.get_all_neighbours(nside, pixels, nest=True).T
    return np.where(neighbors < 0, pixels[:, None], neighbors)


def _compute_laplacian_rows(nside: int, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the neighbors of consecutive `pixels` and the normalized Laplacian's entries."""
    # The normalization needs the full degree of each neighbor, hence a halo of two rings.
    vertices, halo = pixels, np.arange(0)
    neighbors = [_find_neighbors(nside, pixels)]
    for _ in range(2):
        is_outside = (neighbors[-1] < pixels[0]) | (neighbors[-1] > pixels[-1])
        ring = np.setdiff1d(neighbors[-1][is_outside], halo)
        halo = np.union1d(halo, ring)
        neighbors.append(_find_neighbors(nside, ring))
        vertices = np.append(vertices, ring)
    vertex_indices = np.full(hp.nside2npix(nside), -1, np.int32)
    vertex_indices[vertices] = np.arange(len(vertices))
    rows, columns = np.arange(len(vertices))[:, None], vertex_indices[np.concatenate(neighbors)]
    is_edge = (columns >= 0) & (columns != rows)
    dx2, dy2, dz2 = ((c[:, None] - c[columns]) ** 2 for c in hp.pix2vec(nside, vertices, nest=True))
    weights = np.exp2(-(dx2 + dy2 + dz2)[is_edge] / compute_kernel_width(nside) ** 2)
    row_starts = np.append(0, np.cumsum(is_edge.sum(axis=1)))
    adjacency = scipy.sparse.csr_matrix((weights, columns[is_edge], row_starts))
    laplacian = scipy.sparse.csr_array(pygsp.graphs.Graph(adjacency, lap_type="normalized").L)
    interior = slice(len(pixels))
    return neighbors[0], laplacian[rows[interior], columns[interior]].toarray() * is_edge[interior]


def build_quadrant_stencil(nside: int, eigenvalue: float) -> Stencil:
    """Build ``2 * (1.5 L / (1.02 * eigenvalue) - I)`` for base pixels 0, 4 and 8, in NumPy.

    L is the normalized Laplacian. The neighbors are NESTED indices on the whole sphere.
    """
    pixels_per_face, scale = nside**2, 1.5 / (1.02 * eigenvalue)
    chunk_size = min(pixels_per_face, _PIXELS_PER_CHUNK)
    neighbors, weights = (
        np.empty((3 * pixels_per_face, 8), dtype) for dtype in (np.int32, np.float32)
    )
    for start in range(0, 3 * pixels_per_face, chunk_size):
        pixels = start // pixels_per_face * 3 * pixels_per_face + np.arange(
            start, start + chunk_size
        )
        neighbors[start : start + chunk_size], entries = _compute_laplacian_rows(nside, pixels)
        weights[start : start + chunk_size] = 2 * scale * entries
    return Stencil(neighbors, weights, np.float32(2 * scale - 2))


@functools.cache
def build_stencil(nside: int, eigenvalue: float) -> Stencil:
    """Build the stencil of the whole sphere, as cached tensors that all layers share."""
    pixels_per_face, quadrant = nside**2, build_quadrant_stencil(nside, eigenvalue)
    quarter_turns = np.arange(4, dtype=np.int32)[:, None, None]
    neighbors = rotate_pixels(
        quadrant.neighbors.reshape(3, 1, pixels_per_face, 8), quarter_turns, pixels_per_face
    )
    weights = np.broadcast_to(quadrant.weights.reshape(3, 1, pixels_per_face, 8), neighbors.shape)
    fields = neighbors.reshape(-1, 8), weights.reshape(-1, 8), quadrant.diagonal
    with enter_eager_scope():
        return Stencil(*map(ops.convert_to_tensor, fields))
