"""Dropout sampling, and the loading of model directories."""

import json
import shutil
import subprocess
import sys
import zipfile

import keras
import numpy as np
import pytest

import deepsep
from deepsep.methods.sampling import DropoutSampler
from deepsep.methods.storage import find_model_directory
from deepsep.runtime.errors import InputError


@pytest.fixture
def model_directory(trained_run, tmp_path):
    return shutil.copytree(trained_run.report.parent / "model", tmp_path / "copy")


def test_running_moments_equal_the_moments_of_all_samples(trained_run, rng):
    network = trained_run.model.network
    sampler = DropoutSampler(network)
    inputs = rng.normal(size=(3, *network.input_shape[1:])).astype(np.float32)
    samples = np.array(list(sampler.sample_outputs(inputs, sample_count=6, seed=1)), float)
    moments = sampler.compute_moments(inputs, sample_count=6, seed=1, progress=False)
    np.testing.assert_allclose(moments.mean, samples[..., 0].mean(axis=0))
    np.testing.assert_allclose(moments.model_variance, samples[..., 0].var(axis=0, ddof=1))
    np.testing.assert_allclose(moments.noise_variance, np.exp(-samples[..., 1]).mean(axis=0))
    assert moments.model_variance.min() > 0
    grouped_sampler = DropoutSampler(network, samples_per_call=4)
    grouped_samples = grouped_sampler.sample_outputs(inputs, sample_count=6, seed=1)
    np.testing.assert_allclose(list(grouped_samples), samples, atol=1e-5)


def test_saved_model_predicts_the_same_map_in_a_new_process(
    trained_run, model_directory, tiny_config
):
    script = (
        f"import deepsep, numpy; sky = deepsep.simulate_sky(**{tiny_config}).sky;"
        "result = deepsep.separate_cmb(sky, model='copy');"
        "numpy.save('out', [result.cmb, result.sigma])"
    )
    subprocess.run([sys.executable, "-c", script], cwd=model_directory.parent, check=True)
    expected = trained_run.model.predict(deepsep.simulate_sky(**tiny_config).sky)
    actual = np.load(model_directory.parent / "out.npy")
    np.testing.assert_allclose(actual, [expected.cmb, expected.sigma], atol=1e-4)


def test_load_rejects_damaged_network_newer_format_and_unknown_name(model_directory):
    (model_directory / "network.keras").write_bytes(b"PK")
    with pytest.raises(InputError, match=r"network\.keras"):
        _ = deepsep.load(model_directory).network
    (model_directory / "model.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(InputError, match="Upgrade"):
        deepsep.load(model_directory)
    with pytest.raises(InputError, match="wmap-1deg-cmb"):
        deepsep.load("wmap")


def test_load_rejects_a_lambda_layer(model_directory):
    network = keras.Sequential([keras.Input((1,)), keras.layers.Lambda(lambda x: x)])
    network.save(model_directory / "network.keras")
    with pytest.raises(InputError, match="Lambda"):
        _ = deepsep.load(model_directory).network


@pytest.mark.parametrize(
    "serialized_object",
    [
        {"module": "keras.layers", "class_name": "TFSMLayer", "config": {"filepath": "."}},
        {"module": "builtins", "class_name": "function", "config": "get_file"},
        {"module": "os", "class_name": "Dense", "config": {}},
    ],
)
def test_load_rejects_classes_outside_the_allowlist(model_directory, serialized_object):
    with zipfile.ZipFile(model_directory / "network.keras") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    config = json.loads(members["config.json"])
    config["config"]["layers"][2]["config"]["activation"] = serialized_object
    with zipfile.ZipFile(model_directory / "network.keras", "w") as archive:
        for name, content in (members | {"config.json": json.dumps(config)}).items():
            archive.writestr(name, content)
    class_name = serialized_object["class_name"]
    with pytest.raises(InputError, match=f"{class_name}.*not allowed in a deepsep network"):
        _ = deepsep.load(model_directory).network


def test_load_detects_a_flipped_bit_and_the_network_of_another_model(model_directory):
    content = bytearray((path := model_directory / "network.keras").read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"network\.keras: the file is damaged"):
        _ = deepsep.load(model_directory).network
    shutil.copy(find_model_directory("planck-y") / path.name, path)
    with pytest.raises(InputError, match=r"not the network that model\.json"):
        _ = deepsep.load(model_directory).network
