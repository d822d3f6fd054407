"""SZU's curriculum loss, optimizer schedule and model selection."""

from unittest.mock import Mock

import numpy as np
import pytest

from deepsep.io.training_config import load_sz_config
from deepsep.methods.szu import curriculum
from deepsep.methods.szu.training import build_train_step
from deepsep.runtime.errors import InputError
from deepsep.sky.binned_statistics import measure_superposition_bias, summarize_amplitude_classes
from deepsep.training.backends import create_backend


def test_loss_is_the_mean_absolute_error_of_valid_pixels_above_the_threshold(rng):
    output, labels = rng.normal(0, 30, (2, 3, 16, 16)).astype(np.float32)
    labels[0, :8], labels[1] = np.nan, 0
    masked_labels = curriculum.mask_targets_below_threshold(labels, 25)
    errors = np.abs(output - np.median(output, axis=(1, 2), keepdims=True) - labels)
    compute_terms, compute_weight = curriculum.MASKED_MAE_LOSS
    loss = np.sum(compute_terms(masked_labels, output)) / float(compute_weight(masked_labels))
    assert loss == pytest.approx(errors[labels > 25].mean(), rel=1e-5)
    assert [curriculum.compute_threshold(60, epoch) for epoch in (0, 1, 25, 59)] == [60, 58, 10, 10]


def test_train_step_accepts_a_fully_masked_batch_and_halves_the_rate_at_epoch_30(rng):
    config, backend = load_sz_config(preset="paper"), Mock(wraps=create_backend())
    train_step = build_train_step(config, backend, channel_count=3, steps_per_epoch=10)
    inputs = rng.normal(size=(2, 3, 16, 16)).astype(np.float32)
    labels = curriculum.mask_targets_below_threshold(np.zeros((2, 16, 16)), 60)
    assert train_step.train_on_batch([(inputs, labels)]) == 0
    assert all(np.isfinite(weights).all() for weights in train_step.network.get_weights())
    clip_norm = backend.build_train_step.call_args.kwargs["clip_norm"]
    assert (train_step.optimizer.beta_1, clip_norm) == (0.99, 1)
    for step, expected_rate in ((299, 1e-3), (300, 5e-4)):
        train_step.optimizer.iterations.assign(step)
        assert float(train_step.optimizer.learning_rate) == pytest.approx(expected_rate)


@pytest.mark.parametrize(
    ("overrides", "micro_batch_count"),
    [
        ({}, 16),
        ({"replicas": 4}, 16),
        ({"batch": 30}, 5),
        ({"crop": 32}, 1),
        ({"accumulate": 1}, 1),
    ],
)
def test_paper_batch_is_split_into_micro_batches_that_fit(overrides, micro_batch_count):
    assert load_sz_config(preset="paper", **overrides).accumulate == micro_batch_count


def test_micro_batch_count_must_divide_the_batch():
    with pytest.raises(InputError, match="--accumulate 3"):
        load_sz_config(preset="paper", accumulate=3)


def test_select_by_rank_sum_returns_the_lowest_sum():
    epochs = [
        {"weak": {"bias": bias, "error": error}, "strong": {"bias": None, "error": None}}
        for bias, error in [(-9, 1), (1, 2), (0, 9), (3, 3)]
    ]
    assert curriculum.select_by_rank_sum(epochs) == 1


def test_amplitude_classes_report_bias_and_absolute_error():
    true_map = np.array([5, 20, 20, 40, 100, np.nan])
    classes = summarize_amplitude_classes([(true_map + np.array([9, 1, -3, 2, -5, 0]), true_map)])
    assert [(row["bias"], row["error"]) for row in classes.values()] == [(-1, 2), (2, 2), (-5, 5)]


def test_superposition_of_disjoint_clusters_adds_only_noise(rng):
    patches = rng.normal(0, 1, (12, 4000))
    for index, patch in enumerate(patches):
        patch[10 * index : 10 * index + 10] = 12
    rows = measure_superposition_bias(list(patches))
    bright_row = next(row for row in rows if row["truth"] and row["truth"] > 10)
    assert (bright_row["bias"], bright_row["noise"]) == pytest.approx((0, 1), abs=0.1)
