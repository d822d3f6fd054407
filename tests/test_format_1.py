"""Files stored by release 33661da load, resume and reproduce its results.

`fixtures/write_format_1.py` wrote the archive. Never regenerate it with a later release.
"""

import json
import tarfile
from pathlib import Path

import healpy as hp
import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table

import deepsep

ARCHIVE = Path(__file__).parent / "fixtures/format_1.tar.xz"
BAND_FILES = {
    "cmb": [f"inputs/sphere/sky0000/{band}.fits" for band in (70, 100, 143, 353)],
    "y": [f"inputs/image/{band}.fits" for band in (100, 143, 217, 353)],
}
TARGETS = {"residual-cmb": "cmb", "petroff": "cmb", "residual-y": "y", "szu": "y"}
SEPARATORS = {"cmb": deepsep.separate_cmb, "y": deepsep.separate_y}
TRAINERS = {"cmb": deepsep.train_cmb, "y": deepsep.train_sz}

# Three beams of 20 arcmin from each edge of the image, beyond which sigma has no edge term.
INTERIOR = np.s_[15:-15, 15:-15]


@pytest.fixture(autouse=True)
def extract_archive(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


def read_result_map(path, target, name):
    if target == "y":
        return fits.getdata(path, name)
    return hp.read_map(path, field=[name])


def assert_close(actual, expected, tolerance=1e-4):
    """The tolerance is relative to the rms, and allows for float32 rounding on other processors."""
    rms = np.sqrt(np.mean(np.square(expected, dtype=float)))
    assert rms > 0
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * rms)


def get_weight_vector(model):
    return np.concatenate([weight.numpy().ravel() for weight in model.network.trainable_weights])


@pytest.mark.parametrize(("name", "target"), TARGETS.items())
def test_model_directory_reproduces_stored_map(name, target):
    result = SEPARATORS[target](BAND_FILES[target], model=f"finished/{name}/model")
    path = f"results/{name}.fits"
    assert_close(getattr(result, target), read_result_map(path, target, target.upper()))
    if name != "szu":
        region = INTERIOR if target == "y" else slice(None)
        assert_close(result.sigma[region], read_result_map(path, target, "SIGMA")[region])


@pytest.mark.parametrize("target", SEPARATORS)
def test_ilc_weights_reproduce_stored_map(target):
    result = SEPARATORS[target](BAND_FILES[target], weights=f"results/nilc-{target}.npz")
    expected = read_result_map(f"results/nilc-{target}.fits", target, target.upper())
    assert_close(getattr(result, target), expected)


@pytest.mark.parametrize(
    ("state", "name"),
    [
        ("interrupted", "residual-cmb"),
        ("interrupted", "petroff"),
        ("interrupted", "residual-y"),
        ("finished", "residual-cmb"),
    ],
)
def test_run_directory_resumes_to_stored_weights(state, name):
    expected_weights = get_weight_vector(deepsep.load(f"finished/{name}"))
    expected_scores = json.loads(Path(f"finished/{name}/scores.json").read_bytes())
    run_directory = Path(state, name)
    record_times = {path: path.stat().st_mtime for path in run_directory.rglob("*.tfrecord")}

    result = TRAINERS[TARGETS[name]](run_directory, config=f"configs/{name}.toml", progress=False)

    assert_close(get_weight_vector(result.model), expected_weights, 1e-3)
    history = json.loads((run_directory / "scores.json").read_bytes())["history"]
    assert history == [pytest.approx(epoch, rel=1e-3) for epoch in expected_scores["history"]]
    assert record_times
    assert record_times == {path: path.stat().st_mtime for path in record_times}


def test_simulation_directory_resumes_to_stored_sky():
    path = Path("inputs/planck/sky0000/30.fits")
    expected = hp.read_map(path)
    path.unlink()
    deepsep.simulate_files("inputs/planck", nside=8, cosmologies=1, progress=False)
    assert_close(hp.read_map(path), expected, 1e-3)


def test_cmb_result_reproduces_stored_bandpowers():
    table = deepsep.power_spectrum(
        "results/residual-cmb.fits",
        model="finished/residual-cmb",
        compare=["results/spectrum"],
        force_correction=True,  # six training skies make this map out of distribution
    ).table
    expected = Table.read("results/spectrum/bandpowers.ecsv")
    assert set(expected.colnames) <= set(table.colnames)
    assert_close(np.array(table["D_ell"]), np.array(expected["D_ell"]))


def test_y_result_reproduces_stored_cluster_table():
    table = deepsep.measure_clusters("results/residual-y.fits", catalog="inputs/catalog.csv")
    expected = Table.read("results/clusters.ecsv")
    assert set(expected.colnames) <= set(table.colnames)
    assert_close(np.array(table["y5r500"]), np.array(expected["y5r500"]))
