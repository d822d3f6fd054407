"""The graph filter on one tile, with the features of a pixel in the lanes of a SIMD vector."""

from typing import Any, NamedTuple

import numba
import numpy as np
from numba import literal_unroll
from numba.extending import register_jitable

from deepsep.networks.cpu.caching import jit_with_disk_cache
from deepsep.networks.cpu.tiles import Tiles, rotate_pixel
from deepsep.networks.cpu.vectors import (
    LANES_PER_CHUNK,
    StaticSize,
    broadcast_group_inputs,
    broadcast_scalar,
    load_vector,
    multiply_add,
    multiply_add_each,
    store_vector,
)
from deepsep.networks.recurrence import run_chebyshev_recurrence


class KernelSizes(NamedTuple):
    """The compile-time sizes of the kernel, each encoded as the length of a tuple.

    With few features, one vector holds the four `rotations` of a tile about the polar axis. They
    have the same stencil, and count as additional `groups`. `inputs` and `outputs` are per group;
    `x_features` and `y_features` are per pixel; `x_lanes` and `y_lanes` include all rotations and
    the padding to whole chunks.
    """

    rotations: StaticSize
    groups: StaticSize
    inputs: StaticSize
    outputs: StaticSize
    x_features: StaticSize
    y_features: StaticSize
    x_lanes: StaticSize
    y_lanes: StaticSize
    y_chunk_starts: tuple[StaticSize, ...]


class _TileState(NamedTuple):
    """The operands of one job. `forward_input` and `gradient` are empty in the forward pass."""

    sizes: Any
    ring_ends: Any
    neighbors: Any
    weights: Any
    diagonal: Any
    terms: Any
    kernel: Any
    y: Any
    forward_input: Any
    gradient: Any


# A block of pixels is processed one chunk of y at a time, which keeps the rest in registers.
_PIXELS_PER_BLOCK = 256
_CHUNK_SIZE = (0,) * LANES_PER_CHUNK
_run_recurrence = numba.njit(inline="always")(run_chebyshev_recurrence)


@register_jitable
def _compute_term(
    state: _TileState, k: int, a: float, current: np.ndarray, b: float, previous: np.ndarray
) -> np.ndarray:
    """Compute term k, which is valid on one halo ring fewer than term k - 1, over term k - 2."""
    lanes, neighbors, weights = state.sizes.x_lanes, state.neighbors, state.weights
    width, term, zero = len(lanes), state.terms[k % 2], broadcast_scalar(0, lanes)
    diagonal, a_vector, minus_b_vector = (
        broadcast_scalar(state.diagonal, lanes),
        broadcast_scalar(a, lanes),
        broadcast_scalar(-b, lanes),
    )
    for index in range(np.uint64(state.ring_ends[-1 - k])):
        product = multiply_add(diagonal, load_vector(current, index * width, lanes), zero)
        for i in range(8):
            neighbor = load_vector(current, neighbors[index, i] * width, lanes)
            product = multiply_add(broadcast_scalar(weights[index, i], lanes), neighbor, product)
        addend = multiply_add(minus_b_vector, load_vector(previous, index * width, lanes), zero)
        store_vector(term, index * width, multiply_add(a_vector, product, addend))
    return term


@register_jitable
def _accumulate_chunk(
    state: _TileState, k: int, term: np.ndarray, block_start: int, chunk_start: StaticSize
) -> None:
    """Run `_accumulate_term` for one block of pixels and one chunk of the output lanes."""
    sizes, kernel, y, forward_input = state.sizes, state.kernel[k], state.y, state.forward_input
    groups, inputs, outputs, width = sizes.groups, sizes.inputs, sizes.outputs, len(sizes.y_lanes)
    gradients = broadcast_group_inputs(
        broadcast_scalar(0, sizes.x_lanes), groups, inputs, outputs, chunk_start
    )
    for index in range(block_start, min(block_start + _PIXELS_PER_BLOCK, len(y))):
        values = load_vector(term, index * len(sizes.x_lanes), sizes.x_lanes)
        input_vectors, offset = (
            broadcast_group_inputs(values, groups, inputs, outputs, chunk_start),
            index * width + len(chunk_start),
        )
        total = load_vector(y, offset, _CHUNK_SIZE)
        for i in range(len(input_vectors)):
            total = multiply_add(
                input_vectors[i],
                load_vector(kernel, i * width + len(chunk_start), _CHUNK_SIZE),
                total,
            )
        store_vector(y, offset, total)
        if len(forward_input):
            gradients = multiply_add_each(
                input_vectors, load_vector(forward_input, offset, _CHUNK_SIZE), gradients
            )
    for i in range(len(gradients) * len(state.gradient)):
        offset, row = i * width + len(chunk_start), state.gradient[0, k]
        store_vector(
            row,
            offset,
            multiply_add(
                broadcast_scalar(1, _CHUNK_SIZE),
                gradients[i],
                load_vector(row, offset, _CHUNK_SIZE),
            ),
        )


@register_jitable
def _accumulate_term(state: _TileState, k: int, term: np.ndarray) -> None:
    """Add ``term @ kernel[k]`` to y and, in the backward pass, accumulate the kernel's gradient."""
    chunk_starts = state.sizes.y_chunk_starts
    for block_start in range(0, len(state.y), _PIXELS_PER_BLOCK):
        for chunk_start in literal_unroll(chunk_starts):
            _accumulate_chunk(state, k, term, block_start, chunk_start)


@register_jitable
def _gather_tile(
    tile: np.ndarray,
    x: np.ndarray,
    pixels: np.ndarray,
    first_rotation: int,
    rotations: StaticSize,
    features: StaticSize,
) -> None:
    """Copy the features of each rotation of `pixels` from `x` to adjacent lanes of `tile`."""
    pixels_per_face = len(x) // 12
    for index in range(len(pixels)):
        for rotation in range(len(rotations)):
            values = load_vector(
                x,
                rotate_pixel(pixels[index], first_rotation + rotation, pixels_per_face)
                * len(features),
                features,
            )
            store_vector(tile, index * tile.shape[1] + rotation * len(features), values)


@jit_with_disk_cache(nogil=True)
def filter_tiles(
    sizes: KernelSizes,
    tiles: Tiles,
    job_range: tuple[int, int],
    x: np.ndarray,
    forward_input: np.ndarray,
    y: np.ndarray,
    job_gradients: np.ndarray,
    workspace: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
) -> None:
    """Run the jobs in `job_range`; a job is one example, one tile, and one or four rotations.

    Each job writes its pixels of `y`. In the backward pass, which a non-empty `job_gradients`
    selects, it also adds its contribution to the kernel's gradient to its entry of that array.
    """
    terms, tile_output, tile_input, kernel = workspace
    tile_input = tile_input[: len(tile_input) if len(job_gradients) else 0]
    pixels_per_face, features, rotation_count = (
        x.shape[1] // 12,
        sizes.y_features,
        len(sizes.rotations),
    )
    for job in range(job_range[0], job_range[1]):
        first_rotation = job * rotation_count % 4
        example, tile = divmod(job * rotation_count // 4, len(tiles.pixels))
        pixels, ring_ends = tiles.pixels[tile], tiles.ring_ends[tile]
        _gather_tile(
            terms[0],
            x[example],
            pixels[: ring_ends[-1]],
            first_rotation,
            sizes.rotations,
            sizes.x_features,
        )
        _gather_tile(
            tile_input,
            forward_input[example],
            pixels[: len(tile_input)],
            first_rotation,
            sizes.rotations,
            features,
        )
        tile_output.fill(0)
        state = _TileState(
            sizes,
            ring_ends,
            tiles.neighbors[tile],
            tiles.weights[tile],
            tiles.diagonal,
            terms,
            kernel,
            tile_output,
            tile_input,
            job_gradients[job : job + 1],
        )
        _run_recurrence(_compute_term, _accumulate_term, state, terms[0], len(kernel))
        for rotation in range(rotation_count):
            start = example * x.shape[1] + rotate_pixel(
                pixels[0], first_rotation + rotation, pixels_per_face
            )
            for index in range(len(tile_output)):
                values = load_vector(
                    tile_output, index * tile_output.shape[1] + rotation * len(features), features
                )
                store_vector(y, (start + index) * len(features), values)
