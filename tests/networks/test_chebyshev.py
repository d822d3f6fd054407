"""The HEALPix graph, and both implementations of the Chebyshev filter."""

import numpy as np
import pytest
import scipy.sparse.linalg
import tensorflow as tf

from benchmarks.plain_port import build_scaled_laplacian
from deepsep.networks import chebyshev, graph
from deepsep.networks.chebyshev import apply_chebyshev_filter, apply_portable_filter
from deepsep.networks.cpu import filter as cpu_filter
from deepsep.networks.graph import build_stencil, get_largest_eigenvalue


def build_normalized_laplacian(nside):
    """Recover the Laplacian from the stencil, whose scale factor is 1 for this eigenvalue."""
    neighbors, weights, _ = map(np.array, build_stencil(nside, 1.5 / 1.02))
    row_starts = np.arange(0, neighbors.size + 1, 8)
    off_diagonal = scipy.sparse.csr_array((weights.ravel() / 2.0, neighbors.ravel(), row_starts))
    return off_diagonal + scipy.sparse.eye_array(len(neighbors))


def test_stencil_from_chunks_and_rotations_matches_plain_port(monkeypatch, rng):
    monkeypatch.setattr(graph, "_PIXELS_PER_CHUNK", 16)
    neighbors, weights, diagonal = map(np.array, build_stencil(16, 1.55))
    x = rng.normal(size=(3072, 1)).astype("float32")
    expected = 2 * tf.sparse.sparse_dense_matmul(build_scaled_laplacian(16, 1.55), x)[:, 0]
    actual = diagonal * x[:, 0] + (weights * x[neighbors, 0]).sum(axis=1)
    np.testing.assert_allclose(actual, expected, atol=3e-6)


@pytest.mark.parametrize("nside", [1, 2, 4, 8, 16, 32])
def test_tabulated_eigenvalue_matches_laplacian(nside):
    laplacian = build_normalized_laplacian(nside)
    expected = scipy.sparse.linalg.eigsh(laplacian, 1, return_eigenvectors=False)[0]
    assert get_largest_eigenvalue(nside) == pytest.approx(expected, abs=2e-6)


def test_extrapolated_eigenvalues_increase_and_converge():
    at_512, at_1024, at_8192 = map(get_largest_eigenvalue, (512, 1024, 8192))
    assert at_512 < at_1024 < at_8192 < 1.78


@pytest.mark.parametrize("use_cpu_kernel", [True, False])
@pytest.mark.parametrize("kernel_shape", [(2, 1, 9, 6), (1, 6, 2, 2), (3, 5, 3, 2)])
def test_filter_and_gradients_match_spectral_definition(
    kernel_shape, use_cpu_kernel, rng, monkeypatch
):
    monkeypatch.setattr(chebyshev, "is_cpu_kernel_enabled", lambda: use_cpu_kernel)
    group_count, input_count, order, output_count = kernel_shape
    largest_eigenvalue = get_largest_eigenvalue(2)
    eigenvalues, eigenvectors = np.linalg.eigh(build_normalized_laplacian(2).toarray())
    angles = np.arccos(1.5 * eigenvalues.clip(0) / (1.02 * largest_eigenvalue) - 1)
    polynomials = np.float32(
        [(eigenvectors * np.cos(k * angles)) @ eigenvectors.T for k in range(order)]
    )
    shapes = (3, 48, group_count * input_count), kernel_shape, (3, 48, group_count * output_count)
    x, kernel, upstream = (tf.constant(rng.normal(size=shape), "float32") for shape in shapes)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch([x, kernel])
        actual = apply_chebyshev_filter(x, kernel, largest_eigenvalue)
        grouped = tf.reshape(x, (3, 48, group_count, input_count))
        expected = tf.einsum("kpq,bqgi,giko->bpgo", polynomials, grouped, kernel)
        expected = tf.reshape(expected, actual.shape)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    for source in (x, kernel):
        gradients = (tape.gradient(output, source, upstream) for output in (actual, expected))
        np.testing.assert_allclose(*gradients, atol=2e-4)


@pytest.mark.parametrize(("nside", "group_count"), [(64, 7), (128, 1)])
def test_cpu_kernel_matches_portable_filter_for_any_thread_count(
    nside, group_count, rng, monkeypatch
):
    x, forward_input = rng.normal(size=(2, 2, 12 * nside**2, 6 * group_count)).astype("float32")
    arguments = x, rng.normal(size=(group_count, 6, 9, 6)).astype("float32"), forward_input
    threaded_results = cpu_filter.filter_arrays(*arguments, eigenvalue=1.7)
    portable_results = apply_portable_filter(*map(tf.constant, arguments), eigenvalue=1.7)
    monkeypatch.setattr(cpu_filter, "_THREAD_COUNT", 1)
    serial_results = cpu_filter.filter_arrays(*arguments, eigenvalue=1.7)
    for threaded, portable, serial in zip(
        threaded_results, portable_results, serial_results, strict=True
    ):
        np.testing.assert_allclose(threaded, portable, atol=2e-5 * np.abs(portable).max())
        np.testing.assert_array_equal(threaded, serial)


def test_cpu_kernel_rejects_wrong_shape_or_dtype():
    kernel = np.zeros((1, 6, 9, 6), "float32")
    for x in (np.zeros((1, 48, 5), "f"), np.zeros((1, 48, 6), "f2"), np.zeros((1, 50, 6), "f")):
        with pytest.raises(ValueError, match=r"features in float32|pixel number"):
            cpu_filter.filter_arrays(x, kernel, eigenvalue=1.7)
