"""TFRecord shards of whole skies, and the batch iterators over them."""

import json

import numpy as np
import pytest
import tensorflow as tf

from deepsep.datasets.batches import Encoder, build_training_batches, build_validation_batches
from deepsep.datasets.record_index import RecordIndex
from deepsep.datasets.records import RecordSet, identify_damaged_shards
from deepsep.datasets.skies import plan_skies
from deepsep.io.training_config import load_cmb_config
from deepsep.io.versions import read_record
from deepsep.methods.petroff.features import PetroffScaling
from deepsep.methods.residual.examples import PixelExamples
from deepsep.options.training import TrainingConfig
from deepsep.runtime.errors import InputError
from deepsep.runtime.sharding import Shard


@pytest.fixture
def plan(tiny_config):
    return plan_skies(load_cmb_config(**tiny_config))


@pytest.fixture
def records(plan, tmp_path):
    return plan.write_records(tmp_path, progress=False)


@pytest.fixture
def encoder(records):
    scaling = PetroffScaling.from_skies(records.read_splits("train"))
    return Encoder(scaling.encode_example, scaling.channel_count)


def test_records_round_trip_and_splits_are_disjoint(plan, records):
    assert len(records.list_shard_paths("train")) == 3
    stored_skies = list(records.read_splits(*plan.factories))
    generated_skies = [factory() for factories in plan.factories.values() for factory in factories]
    for actual, expected in zip(stored_skies, generated_skies, strict=True):
        np.testing.assert_array_equal(actual.sky.uk_cmb, expected.sky.uk_cmb)
        np.testing.assert_array_equal(actual.truth, expected.truth)
    assert len({item.truth.tobytes() for item in stored_skies}) == 29


def test_write_records_rewrites_only_missing_shards(plan, records):
    kept_path, deleted_path, _ = records.list_shard_paths("train")
    content, mtime_ns = deleted_path.read_bytes(), kept_path.stat().st_mtime_ns
    deleted_path.unlink()
    plan.write_records(records.directory, progress=False)
    assert (deleted_path.read_bytes(), kept_path.stat().st_mtime_ns) == (content, mtime_ns)


def test_write_records_rejects_directory_of_other_configuration(records, tiny_config):
    other_plan = plan_skies(load_cmb_config(**tiny_config, dust="fds7"))
    with pytest.raises(InputError, match="does not match the configuration: dust is 'fds7', sto"):
        other_plan.write_records(records.directory, progress=False)


@pytest.mark.parametrize(
    "corrupt",
    [
        pytest.param(lambda data: data[:-50], id="truncated within a record"),
        pytest.param(lambda data: data[: len(data) // 3], id="truncated between records"),
        pytest.param(lambda data: b"", id="empty"),
        pytest.param(lambda data: data[:999] + b"\xff\0" + data[1001:], id="overwritten"),
    ],
)
def test_damaged_shard_raises_with_file_name(records, corrupt):
    path = records.list_shard_paths("test")[0]
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match=path.name):
        list(records.read_splits("test"))
    with pytest.raises(InputError, match=path.name), identify_damaged_shards(records):
        raise EOFError


def test_epoch_is_a_resumable_permutation_of_training_skies(records, encoder):
    def read_first_pixels(epoch, completed_steps=0):
        config = TrainingConfig(batch=2)
        batches = build_training_batches(records, encoder, config, epoch, completed_steps)
        return [float(value) for _, target in batches for value in target[:, 0]]

    assert len(set(read_first_pixels(0))) == 24
    assert sorted(read_first_pixels(1)) == sorted(read_first_pixels(0))
    assert read_first_pixels(1) != read_first_pixels(0)
    assert read_first_pixels(1, completed_steps=5) == read_first_pixels(1)[10:]


def test_workers_partition_each_micro_batch(records, encoder, monkeypatch):
    def read_first_pixels(**config_values):
        config = TrainingConfig(batch=8, **config_values)
        batches = build_training_batches(records, encoder, config, 0, 1)
        return np.array([target[:, 0] for _, target in batches])

    expected, worker_pixels = read_first_pixels(), []
    for shard in (Shard(0, 2), Shard(1, 2)):
        monkeypatch.setattr("deepsep.datasets.batches.get_worker_shard", lambda shard=shard: shard)
        worker_pixels.append(read_first_pixels(accumulate=2))
    assert np.shape(worker_pixels) == (2, 4, 2)
    np.testing.assert_array_equal(np.hstack(worker_pixels).reshape(2, 8), expected)


def test_pipelines_disable_autotuning(records, encoder):
    pixel_examples = PixelExamples(np.zeros((9, 2), "f"), *np.zeros((3, 9), "f"))
    for dataset in (
        build_training_batches(records, encoder, TrainingConfig(batch=2), 0, 0),
        build_validation_batches(records, encoder),
        pixel_examples.build_validation_batches(),
    ):
        assert dataset.options().autotune.enabled is False


def test_record_set_reads_format_1_layout(tmp_path, small_sky, wmap):
    index = {
        "format_version": 1,
        "instrument": wmap.model_dump(),
        "grid": {"nside": 16, "fwhm_arcmin": 600},
        "counts": {"test": 1},
        "origin": {},
    }
    (tmp_path / "records.json").write_text(json.dumps(index))
    example = tf.train.Example()
    for name, values in (
        ("maps", small_sky.sky.uk_cmb),
        ("cmb", small_sky.truth),
        ("valid", small_sky.sky.valid),
    ):
        example.features.feature[name].bytes_list.value.append(values.tobytes())
    with tf.io.TFRecordWriter(str(tmp_path / "test-00000-of-00001.tfrecord")) as writer:
        writer.write(example.SerializeToString())
    records = RecordSet(tmp_path, read_record(RecordIndex, tmp_path / "records.json"))
    (item,) = records.read_splits("test")
    np.testing.assert_array_equal(item.sky.uk_cmb, small_sky.sky.uk_cmb)
    np.testing.assert_array_equal(item.truth, small_sky.truth)
