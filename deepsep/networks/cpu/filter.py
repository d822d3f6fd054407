"""The graph filter on a CPU: data layout, distribution of tiles over threads, and the graph op."""

import functools
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import healpy as hp
import numba
import numpy as np
import tensorflow as tf

from deepsep.networks.backend import Tensor
from deepsep.networks.cpu.kernel import KernelSizes, filter_tiles
from deepsep.networks.cpu.tiles import build_tiles
from deepsep.networks.cpu.vectors import LANES_PER_CHUNK

_THREAD_COUNT = numba.config.NUMBA_NUM_THREADS
_THREAD_POOL = ThreadPoolExecutor(_THREAD_COUNT)
_MIN_VALUES_PER_TASK = 2**16  # a smaller task does not repay its dispatch


@functools.cache
def _get_workspace(
    thread_id: int, sizes: KernelSizes, *shapes: tuple[int, ...]
) -> tuple[np.ndarray, ...]:
    """Return a thread's scratch arrays, aligned to cache lines and zeroed on first use."""
    arrays = []
    for shape in shapes:
        buffer = np.zeros(math.prod(shape) + LANES_PER_CHUNK, np.float32)
        aligned = buffer[-(buffer.ctypes.data // 4) % LANES_PER_CHUNK :]
        arrays.append(aligned[: math.prod(shape)].reshape(shape))
    return tuple(arrays)


@functools.cache
def _compute_lane_layout(
    kernel_shape: tuple[int, ...], *, backward: bool
) -> tuple[KernelSizes, np.ndarray]:
    """Return the compile-time sizes, and the flat kernel index for each (order, input, lane).

    Unused lanes hold ``kernel.size``, one past the last index.
    """
    indices = np.arange(math.prod(kernel_shape)).reshape(kernel_shape)
    indices = indices.transpose((2, 3, 0, 1) if backward else (2, 1, 0, 3))
    order, input_count, group_count, output_count = indices.shape
    rotation_count = 4 if group_count * max(input_count, output_count) <= 12 else 1
    x_lane_count, y_lane_count = (
        -(-rotation_count * group_count * count // LANES_PER_CHUNK) * LANES_PER_CHUNK
        for count in (input_count, output_count)
    )
    lane_indices = np.full((order, input_count, y_lane_count), indices.size)
    lane_indices[..., : rotation_count * group_count * output_count] = np.tile(
        indices.reshape(order, input_count, -1), rotation_count
    )
    counts = (
        rotation_count,
        rotation_count * group_count,
        input_count,
        output_count,
        group_count * input_count,
        group_count * output_count,
    )
    sizes: list[Any] = [(0,) * count for count in (*counts, x_lane_count, y_lane_count)]
    sizes.append(tuple((0,) * start for start in range(0, y_lane_count, LANES_PER_CHUNK)))
    return KernelSizes(*sizes), lane_indices


def _allocate_output(shape: tuple[int, ...]) -> np.ndarray:
    """Allocate a float32 array; a large one from TensorFlow's pool, which avoids page faults.

    NumPy marks TensorFlow's memory as read-only. Small arrays get the same flag, so that Numba
    compiles one kernel for both.
    """
    if math.prod(shape) < 2**19:
        array = np.empty(shape, np.float32)
        array.flags.writeable = False
        return array
    return np.asarray(tf.raw_ops.Empty(shape=np.array(shape, np.int32), dtype=tf.float32))


def filter_arrays(
    x: np.ndarray,
    kernel: np.ndarray,
    forward_input: np.ndarray | None = None,
    *,
    eigenvalue: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Compute `apply_portable_filter` on NumPy arrays, independently of the number of threads.

    In the forward pass, the second result is an array of zeros.
    """
    sizes, lane_indices = _compute_lane_layout(kernel.shape, backward=forward_input is not None)
    nside = hp.npix2nside(x.shape[1])
    # The compiled kernel has no bounds or type checks.
    if x.dtype != np.float32 or x.shape[2] != len(sizes.x_features):
        raise ValueError(
            f"x must have {len(sizes.x_features)} features in float32, got {x.shape[2]} in "
            f"{x.dtype}."
        )
    tiles = build_tiles(nside, eigenvalue, len(lane_indices) - 1)
    lane_kernel = np.append(kernel, 0)[lane_indices]
    y = _allocate_output((*x.shape[:2], len(sizes.y_features)))
    job_count = len(x) * len(tiles.pixels) * 4 // len(sizes.rotations)
    # Each job has its own accumulator, so that the total does not depend on the thread count.
    job_gradients = np.zeros(
        (0 if forward_input is None else job_count, *lane_indices.shape), np.float32
    )
    output_shape = int(tiles.ring_ends[0, 0]), len(sizes.y_lanes)
    terms_shape = 2, tiles.pixels.shape[1], len(sizes.x_lanes)
    workspace_shapes = terms_shape, output_shape, output_shape, lane_indices.shape
    jobs_per_task = -(-_MIN_VALUES_PER_TASK * job_count // max(1, x.size)) or 1
    task_starts = range(0, job_count, jobs_per_task)
    pending_starts = iter(task_starts)  # shared by the threads
    saved_input = x if forward_input is None else forward_input

    def run_tasks(_: int) -> None:
        workspace = _get_workspace(threading.get_ident(), sizes, *workspace_shapes)
        workspace[-1][:] = lane_kernel
        for start in pending_starts:
            job_range = start, min(start + jobs_per_task, job_count)
            filter_tiles(sizes, tiles, job_range, x, saved_input, y, job_gradients, workspace)

    pool_results = _THREAD_POOL.map(run_tasks, range(1, min(_THREAD_COUNT, len(task_starts))))
    run_tasks(0)
    list(pool_results)
    lane_gradient = job_gradients.sum(axis=0, dtype=float)
    kernel_gradient = np.bincount(lane_indices.ravel(), lane_gradient.ravel())[: kernel.size]
    return y, kernel_gradient.reshape(kernel.shape).astype(np.float32)


def apply_cpu_filter(
    x: Tensor, kernel: Tensor, *forward_input: Tensor, eigenvalue: float
) -> tuple[Tensor, Tensor]:
    """Run `filter_arrays` as a TensorFlow operation."""
    function = functools.partial(filter_arrays, eigenvalue=eigenvalue)
    y, kernel_gradient = tf.numpy_function(
        function, [x, kernel, *forward_input], [tf.float32] * 2, stateful=False
    )
    y.set_shape((*x.shape[:2], kernel.shape[0] * kernel.shape[1 if forward_input else 3]))
    kernel_gradient.set_shape(kernel.shape)
    return y, kernel_gradient
