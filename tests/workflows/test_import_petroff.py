"""The conversion of the checkpoint of Petroff et al. (2020)."""

import json

import healpy as hp
import numpy as np
import pytest
import tensorflow as tf

import deepsep
from benchmarks.plain_port import PlainNetwork
from deepsep.networks.graph import get_largest_eigenvalue
from deepsep.networks.petroff_weights import list_checkpoint_layers


def test_published_weights_reproduce_the_reference_output(shared, cli, tmp_path):
    reference = shared / "reference/petroff"
    normalization = reference / "checkpoint/normalization.npz"
    prefix = reference / "checkpoint/model_trained"
    assert (
        cli("import", "petroff", prefix, "--normalization", normalization, "--out", tmp_path)[0]
        == 0
    )
    assert list_checkpoint_layers(512, 7) == list(
        json.loads((reference / "checkpoint_layers.json").read_text()).values()
    )

    x, y, z = hp.pix2vec(512, np.arange(12 * 512**2), nest=True)
    cmb = 1e-4 * (np.sin(150 * x + 40 * y) + np.cos(90 * y - 200 * z))
    dust = np.exp(-np.abs(z) / 0.15) * (1.2 + np.sin(60 * x) * np.cos(70 * y))
    bands = cmb[:, None] + dust[:, None] * [4e-5, 6e-5, 1.3e-4, 5e-4, 4e-3, 7e-2, 5]
    inputs = np.float32(bands / np.load(normalization)["x_max"])
    output = tf.function(deepsep.load(tmp_path).network)(inputs[None])[0].numpy()
    expected = np.load(reference / "checkpoint_output.npz")
    np.testing.assert_allclose(output[expected["pixels"], 0], expected["output"][:, 0], atol=1e-4)


@pytest.fixture
def small_checkpoint(tmp_path):
    reference_network = PlainNetwork(4, 7, get_largest_eigenvalue)
    checkpoint = tf.train.Checkpoint()
    for index, name in enumerate(list_checkpoint_layers(4, 7)):
        kernel, bias, p_logit = (
            reference_network.weights[f"{name}/{p}"] for p in ("kernel", "bias", "p_logit")
        )
        layer = tf.train.Checkpoint(
            layer=tf.train.Checkpoint(kernel=kernel, bias=bias), p_logit=p_logit
        )
        setattr(checkpoint, f"layer_with_weights-{index}", layer)
    np.savez(tmp_path / "scales.npz", x_max=np.geomspace(1e-3, 100, 7), y_max=600.0)
    return reference_network, checkpoint.write(str(tmp_path / "weights")), tmp_path / "scales.npz"


def test_imported_model_scales_planck_maps_as_in_the_paper(small_checkpoint, tmp_path, rng):
    reference_network, prefix, normalization_path = small_checkpoint
    model = deepsep.import_petroff(prefix, normalization=normalization_path, out=tmp_path / "model")
    x = rng.normal(size=(192, 7)).astype("float32")
    np.testing.assert_allclose(model.network(x[None])[0], reference_network(x), atol=1e-4)

    sky = deepsep.simulate_sky(preset="paper", nside=4).sky
    offsets = np.array([0, -0.0002, -0.0021, 0.001, 0.03, 0.09, 0.09])
    offsets /= [1, 244.1, 371.7, 483.7, 287.5, 58.04, 2.268]
    expected = (1e-6 * hp.reorder(sky.uk_cmb, r2n=True).T - offsets) / np.load(normalization_path)[
        "x_max"
    ]
    np.testing.assert_allclose(model.metadata.scaling.encode_sky(sky).inputs, expected, atol=1e-4)
    assert np.isfinite(deepsep.separate_cmb(sky, model=model, passes=2).sigma).all()


def test_import_rejects_invalid_files_and_a_nonempty_directory(small_checkpoint, tmp_path):
    _, prefix, normalization_path = small_checkpoint
    unrelated_prefix = tf.train.Checkpoint(x=tf.Variable(1.0)).write(str(tmp_path / "other"))
    for checkpoint_prefix, normalization, output_name, message in [
        (tmp_path / "missing", normalization_path, "model", "not a complete TensorFlow checkpoint"),
        (unrelated_prefix, normalization_path, "model", "do not match the seven-band"),
        (prefix, f"{prefix}.index", "model", "x_max and y_max"),
        (prefix, normalization_path, ".", "not an empty directory"),
    ]:
        with pytest.raises(deepsep.InputError, match=message):
            deepsep.import_petroff(
                checkpoint_prefix, normalization=normalization, out=tmp_path / output_name
            )
    assert not (tmp_path / "model").exists()
