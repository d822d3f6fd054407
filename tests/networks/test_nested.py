"""SZU, compared with the authors' PyTorch program and with TensorFlow's own operations."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.plain_szu import build_plain_szu
from deepsep.networks import szu
from deepsep.networks.convolution import convolve_upsampled
from deepsep.networks.scales import Halve, pad_edges
from deepsep.networks.szu_weights import get_variables_by_key, load_state_dict, to_channels_last


def count_trainable_parameters(network):
    return sum(np.prod(variable.shape) for variable in network.trainable_variables)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def test_szu_parameter_counts_match_paper():
    assert count_trainable_parameters(szu()) == 1_777_817
    assert count_trainable_parameters(build_plain_szu(9, 16)) == 1_777_817
    assert count_trainable_parameters(szu(size="large")) == 7_099_457


def test_szu_outputs_and_gradients_match_original_program(shared):
    network = szu()
    load_state_dict(network, np.load(shared / "reference/szu/random_small_state.npz"))
    reference = np.load(shared / "reference/szu/random_small_output.npz")
    assert_close(network.predict_on_batch(reference["input"]), reference["output_inference"])
    names = [name for name in reference if name.startswith("gradients/")]
    variables_by_key = get_variables_by_key(network)
    variables = [
        variables_by_key[name.removeprefix("gradients/").replace(".", "_")] for name in names
    ]

    @tf.function
    def compute_output_and_gradients(x):
        with tf.GradientTape() as tape:
            output = network(x, training=True)
            loss = tf.reduce_mean(output**2)
        return output, tape.gradient(loss, variables)

    output, gradients = compute_output_and_gradients(reference["input"])
    assert_close(output, reference["output_training"])
    assert len(gradients) == 5
    for name, gradient in zip(names, gradients, strict=True):
        assert_close(gradient, to_channels_last(reference[name]))


def test_szu_trains_with_keras_fit_for_any_band_count_and_image_shape(rng):
    keras.utils.set_random_seed(0)
    network = szu(bands=3)
    network.compile("adam", "mae")
    maps = rng.normal(size=(4, 3, 16, 32)).astype("f")
    losses = network.fit(maps, maps[:, 0], batch_size=2, epochs=12, verbose=0).history["loss"]
    assert losses[-1] < 0.8 * losses[0]
    assert network.predict_on_batch(np.zeros((1, 3, 48, 16))).shape == (1, 48, 16)


@given(st.integers(1, 3), st.integers(1, 3), st.sampled_from([1, 3]))
@settings(max_examples=8)
def test_resampling_matches_tensorflow_resize_convolution_and_pooling(
    row_count, column_count, kernel_size
):
    rng = np.random.default_rng(row_count)
    x, kernel, upstream = (
        tf.constant(rng.normal(size=shape), "float32")
        for shape in (
            (1, 4, row_count, column_count, 9),
            (kernel_size, kernel_size, kernel_size, 9, 12),
            (1, 4, 2 * row_count, 2 * column_count, 12),
        )
    )
    with tf.GradientTape(persistent=True) as tape:
        tape.watch([x, kernel])
        actual = convolve_upsampled(pad_edges(x), kernel)
        upsampled = tf.image.resize(x[0], (2 * row_count, 2 * column_count))[None]
        expected = tf.nn.conv3d(upsampled, kernel, [1] * 5, "SAME")
    assert_close(actual, expected)
    for source in (x, kernel):
        assert_close(*(tape.gradient(output, source, upstream) for output in (actual, expected)))
    assert_close(Halve()(upsampled)[0], tf.nn.avg_pool2d(upsampled[0], 2, 2, "VALID"))


def test_szu_rejects_unknown_size():
    with pytest.raises(ValueError, match="small"):
        szu(size="tiny")
