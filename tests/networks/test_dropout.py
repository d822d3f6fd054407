"""Concrete dropout and its counter-based noise."""

import numpy as np
import pytest
import scipy.special
import scipy.stats
import tensorflow as tf
import tensorflow_probability as tfp

from deepsep.networks.dropout import NoiseKeys, apply_concrete_dropout, generate_uniform_noise
from deepsep.training.backends.tensorflow_devices import create_mirrored_strategy

KEYS = tf.constant([0, 1, 2, 3], "uint32")
STREAM = tf.constant(5, "uint32")


@pytest.mark.parametrize("p", [0.002, 0.1, 0.5])
def test_dropout_mask_follows_relaxed_bernoulli(p):
    logits = tf.fill([6], np.float32(scipy.special.logit(p)))
    output = apply_concrete_dropout(tf.ones((4, 12288, 6)), logits, KEYS, STREAM).numpy()
    actual = 1 - (1 - p) * output
    expected = tfp.distributions.RelaxedBernoulli(2 / 3, probs=p).sample(actual.size, seed=(1, 2))
    # Below 1e-4, the subtraction from 1 leaves too few significant digits in float32.
    samples = (np.maximum(np.ravel(x), 1e-4) for x in (actual, expected))
    assert scipy.stats.ks_2samp(*samples).pvalue > 0.01


def test_noise_is_uniform_and_independent_across_axes_and_layers():
    u, other_layer = (
        generate_uniform_noise(KEYS, STREAM + i, 12288, 42).numpy().astype(float) for i in (0, 1)
    )
    assert 0 < u.min() < u.max() < 1
    assert scipy.stats.kstest(u.ravel(), "uniform").pvalue > 0.01
    for v in (other_layer, *(np.roll(u, lag, axis) for axis in range(3) for lag in (1, 3))):
        counts = np.histogram2d(u.ravel(), v.ravel(), 16, [(0, 1)] * 2)[0]
        assert scipy.stats.chi2_contingency(counts).pvalue > 1e-3


def test_dropout_output_and_gradients_match_published_formula(rng):
    x, upstream = tf.constant(rng.normal(size=(2, 4, 48, 3)), "float32")
    logit = tf.constant([-3.0, -1.0, 0.5])
    u = generate_uniform_noise(KEYS, STREAM, 48, 3)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch([x, logit])
        actual = apply_concrete_dropout(x, logit, KEYS, STREAM)
        drop_mask = tf.sigmoid((logit + tf.math.log(u / (1 - u))) / (2 / 3))
        expected = x * (1 - drop_mask) / (1 - tf.sigmoid(logit))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    for source in (x, logit):
        gradients = (tape.gradient(output, source, upstream) for output in (actual, expected))
        np.testing.assert_allclose(*gradients, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("batch_sizes", [(2, 2), (3, 1), (1, 3)])
def test_noise_keys_do_not_depend_on_replica_split(batch_sizes):
    strategy = create_mirrored_strategy(2)
    with strategy.scope():
        layer = NoiseKeys(seed=1)
    batches = strategy.experimental_distribute_values_from_function(
        lambda context: tf.zeros(batch_sizes[context.replica_id_in_sync_group])
    )
    keys = tf.function(lambda: strategy.run(lambda x: layer(x, training=True), (batches,)))()
    actual = np.concatenate(strategy.experimental_local_results(keys))
    np.testing.assert_array_equal(actual, NoiseKeys(seed=1)(tf.zeros(4), training=True))
    assert len(set(actual)) == 4
