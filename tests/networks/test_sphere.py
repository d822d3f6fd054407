"""The spherical U-Net, compared with the authors' program and a plain port; and its layers."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from benchmarks.plain_port import PlainNetwork, compute_paper_loss
from deepsep.networks import build_residual_network, set_dropout_seed, sphere_unet
from deepsep.networks.chebyshev import apply_chebyshev_filter
from deepsep.networks.elementwise import apply_biased_elu, max_pool_children
from deepsep.networks.graph import get_largest_eigenvalue
from deepsep.networks.petroff_weights import iterate_original_names, set_original_weights
from deepsep.training.loss import gaussian_loss


def assert_close(actual, expected, tolerance=1e-4):
    expected = np.ravel(expected)
    assert np.abs(np.ravel(actual) - expected).max() <= tolerance * np.abs(expected).max()


def test_sphere_unet_outputs_and_gradients_match_original_program(shared):
    reference = np.load(shared / "reference/petroff/random_nside16.npz")
    network = sphere_unet(16, 7)
    set_original_weights(network, {k.removeprefix("weights/"): v for k, v in reference.items()})
    variables, original_names = zip(
        *(pair for pair in iterate_original_names(network) if pair[0].name != "p_logit"),
        strict=True,
    )
    with tf.GradientTape() as tape:
        output = network(reference["input"].T[None])
        loss = gaussian_loss(reference["target"][None], output)
    assert_close(output, reference["output"])
    assert_close(loss, reference["loss"])
    for gradient, names in zip(tape.gradient(loss, variables), original_names, strict=True):
        assert_close(gradient, [reference[f"gradients/{name}"] for name in names])
    assert sum(map(len, original_names)) == sum(key.startswith("gradients/") for key in reference)


@pytest.mark.parametrize("max_grouped_nside", [2, 1])
def test_sphere_unet_regularized_loss_and_gradients_match_plain_port(
    rng, max_grouped_nside, monkeypatch
):
    monkeypatch.setattr("deepsep.networks.sphere._MAX_GROUPED_NSIDE", max_grouped_nside)
    plain = PlainNetwork(2, 2, get_largest_eigenvalue)
    for variable in plain.weights.values():
        variable.assign_add(rng.normal(0, 0.1, variable.shape).astype("float32"))
    network = sphere_unet(2, 2, skies=10)
    set_original_weights(network, {name: v.numpy() for name, v in plain.weights.items()})
    x, y = rng.normal(size=(2, 48, 2)).astype("float32"), rng.normal(size=(2, 48)).astype("float32")
    with tf.GradientTape(persistent=True) as tape:
        loss = tf.reduce_mean(gaussian_loss(y, network(x))) + sum(network.losses)
        plain_output = tf.stack([plain(sky) for sky in x])
        expected_loss = compute_paper_loss(y, plain_output) + plain.compute_penalty(10)
    assert_close(loss, expected_loss, 1e-5)
    expected_gradients = tape.gradient(expected_loss, plain.weights)
    variables, original_names = zip(*iterate_original_names(network), strict=True)
    for gradient, names in zip(tape.gradient(loss, variables), original_names, strict=True):
        assert_close(gradient, [expected_gradients[name] for name in names])


@pytest.mark.parametrize(
    ("nside", "parameter_count"), [(16, 24144), (64, 34778), (128, 40095), (512, 50729)]
)
def test_sphere_unet_parameter_count_matches_paper(nside, parameter_count):
    network = sphere_unet(nside=nside, bands=7)
    assert network.count_params() == parameter_count
    assert network.output_shape == (None, 12 * nside**2, 2)


def test_dropout_is_sampled_only_in_training_and_per_example(rng):
    network = sphere_unet(2, 2)
    x = np.repeat(rng.normal(size=(1, 48, 2)), 2, axis=0)
    np.testing.assert_array_equal(network(x, training=False), network(x))
    set_dropout_seed(network, 3)
    first, second = network(x, training=True), network(x, training=True)
    assert np.abs(first[0] - first[1]).mean() > 1e-3
    assert np.abs(first - second).mean() > 1e-3
    set_dropout_seed(network, 3, step=1)
    np.testing.assert_array_equal(network(x, training=True), second)


def compute_keras_fit_update(strategy, x, y, **compile_options):
    """Return the change of the flattened weights over two epochs of `Model.fit`."""
    with strategy.scope():
        keras.utils.set_random_seed(0)
        network = sphere_unet(1, 2)
        network.compile(keras.optimizers.SGD(0.05), gaussian_loss, **compile_options)
    initial_weights = np.concatenate([w.ravel() for w in network.get_weights()])
    network.fit(x, y, batch_size=4, epochs=2, shuffle=False, verbose=0)
    return np.concatenate([w.ravel() for w in network.get_weights()]) - initial_weights


def test_keras_fit_gives_same_update_with_xla_and_with_two_replicas(rng):
    x, y = rng.normal(size=(8, 12, 2)).astype("float32"), rng.normal(size=(8, 12)).astype("float32")
    default_strategy = tf.distribute.get_strategy()
    expected = compute_keras_fit_update(default_strategy, x, y)
    assert np.abs(expected).max() > 1e-3
    assert_close(compute_keras_fit_update(default_strategy, x, y, jit_compile=True), expected)
    mirrored_strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    assert_close(compute_keras_fit_update(mirrored_strategy, x, y), expected)


def test_saved_network_keeps_weights_and_eigenvalues(tmp_path, rng, monkeypatch):
    network = sphere_unet(2, 2)
    network.save(tmp_path / "network.keras")
    monkeypatch.setattr("deepsep.networks.layers.get_largest_eigenvalue", lambda _: 2.0)
    x = rng.normal(size=(2, 48, 2))
    loaded_network = keras.saving.load_model(tmp_path / "network.keras")
    np.testing.assert_array_equal(loaded_network(x), network(x))


def test_untrained_residual_network_predicts_zero_for_extreme_inputs(rng):
    network = build_residual_network(3, dropout_sky_count=9)
    output = network(1e9 * rng.normal(size=(1, 256, 3)), training=True)
    assert np.all(output[..., 0] == 0)
    assert np.isfinite(output).all()


def test_sphere_unet_rejects_nside_that_is_not_a_power_of_two():
    with pytest.raises(ValueError, match="power of two"):
        sphere_unet(12)


def test_elu_keeps_relative_precision_near_zero():
    x = -np.geomspace(1e-9, 30, 400).astype("float32").reshape(1, -1, 1)
    np.testing.assert_allclose(apply_biased_elu(x, np.zeros(1, "f")), np.expm1(x), rtol=1e-6)


def test_max_pool_routes_gradient_to_first_of_tied_children():
    x = tf.constant([1.0, 3, 3, 3, 0, 0, 0, 0])[None, :, None]
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = max_pool_children(x)
    assert np.ravel(tape.gradient(y, x)).tolist() == [0, 1, 0, 0, 1, 0, 0, 0]


def test_portable_mode_traces_no_python_callback(monkeypatch):
    def trace_operation_types():
        function = tf.function(lambda x: apply_chebyshev_filter(x, tf.ones((1, 1, 2, 1)), 1.5))
        graph = function.get_concrete_function(tf.ones((1, 12, 1))).graph
        return {operation.type for operation in graph.get_operations()}

    assert "PyFuncStateless" in trace_operation_types()
    monkeypatch.setenv("DEEPSEP_PORTABLE", "1")
    assert "PyFuncStateless" not in trace_operation_types()
