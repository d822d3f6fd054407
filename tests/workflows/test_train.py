"""`train_cmb` and `deepsep train cmb`, from the configuration to the report."""

import json
import subprocess
import sys
import time
from pathlib import Path

import filelock
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import deepsep
from deepsep.runtime.errors import InputError
from deepsep.training.checkpoints import restore_checkpoint

SCRIPT_PATH = Path(__file__).parents[2] / "scripts/train_cmb.py"


def read_scores(result):
    return json.loads((result.report.parent / "scores.json").read_bytes())


def test_training_lowers_the_loss_preserves_the_signal_and_writes_outputs(trained_run):
    history = read_scores(trained_run)["history"]
    assert history[-1]["training_loss"] < history[0]["training_loss"]
    scores = trained_run.scores["Network"]
    assert scores["rms_uk"]["mean"] < trained_run.scores["Pixel ILC"]["rms_uk"]["mean"]
    assert scores["response"]["mean"] == pytest.approx(1, abs=0.005)
    page = trained_run.report.read_text()
    assert all(title in page for title in ("Learning curve", "Uncertainty calibration"))
    assert f"{scores['rms_uk']['mean']:.3g} µK" in page
    calibration = deepsep.load(trained_run.report.parent).calibration
    assert calibration == trained_run.model.calibration
    assert (calibration.correction.skies, len(calibration.input_statistics)) == (2, 24)
    events = EventAccumulator(str(trained_run.report.parent / "logs")).Reload()
    assert len(events.Tensors("loss/validation")) == len(history) == 4


def test_killed_script_resumes_to_the_weights_of_an_uninterrupted_run(
    trained_run, tiny_config, tmp_path
):
    config_path, run_directory = tmp_path / "run.toml", tmp_path / "run"
    config_path.write_text(
        "".join(f"{key} = {json.dumps(value)}\n" for key, value in tiny_config.items())
    )
    process = subprocess.Popen(
        [sys.executable, SCRIPT_PATH, "--config", config_path, "--out", run_directory, "--quiet"]
    )
    checkpoint_path = run_directory / "checkpoint.npz"
    while process.poll() is None and not checkpoint_path.exists():
        time.sleep(0.01)
    process.kill()
    process.wait()
    assert 0 < restore_checkpoint(checkpoint_path, []).step < 144
    resumed = deepsep.train_cmb(run_directory, config=config_path, progress=False)
    weights, expected = (result.model.network.get_weights() for result in (resumed, trained_run))
    assert all(map(np.array_equal, weights, expected, strict=True))
    assert read_scores(resumed) == read_scores(trained_run)


def test_paper_preset_lowers_the_loss_at_a_reduced_size(tmp_path):
    sizes = {"train_skies": 40, "validation_skies": 2, "test_skies": 2, "cosmologies": 1}
    result = deepsep.train_cmb(
        tmp_path, preset="paper", nside=4, epochs=6, passes=4, progress=False, **sizes
    )
    history = read_scores(result)["history"]
    assert history[-1]["validation_loss"] < history[0]["validation_loss"] - 0.3
    assert result.model.network.input_shape == (None, 192, 7)
    assert result.model.network.name == "sphere_unet"


def test_manifest_trains_on_two_replicas_and_report_escapes_paths(tiny_config, tmp_path):
    manifest = deepsep.simulate_files(tmp_path / "<b>skies", count=6, progress=False, **tiny_config)
    result = deepsep.train_cmb(
        tmp_path / "run",
        manifest=manifest,
        replicas=2,
        adaptive=False,
        progress=False,
        **tiny_config,
    )
    assert result.scores["Network"]["response"]["mean"] == pytest.approx(1, abs=1e-5)
    assert read_scores(result)["skies"] == {"train": 4, "validation": 1, "test": 1}
    assert "&lt;b&gt;skies" in result.report.read_text()


def test_training_names_a_truncated_shard(tiny_config, tmp_path):
    deepsep.simulate_files(tmp_path, file_format="tfrecord", progress=False, **tiny_config)
    shard_path = next(tmp_path.glob("records/validation*"))
    shard_path.write_bytes(shard_path.read_bytes()[:-50])
    with pytest.raises(InputError, match=shard_path.name):
        deepsep.train_cmb(tmp_path, progress=False, **tiny_config)


def test_locked_or_mismatched_run_directory_is_rejected_unchanged(
    trained_run, tiny_config, tmp_path
):
    run_directory, page = trained_run.report.parent, trained_run.report.read_bytes()
    with pytest.raises(InputError, match="epochs was 4 and is now 5"):
        deepsep.train_cmb(run_directory, **tiny_config | {"epochs": 5})
    with pytest.raises(InputError, match="the instrument"):
        deepsep.train_cmb(run_directory, **tiny_config | {"instrument": "planck"})
    with filelock.FileLock(run_directory / ".lock"), pytest.raises(InputError, match="Another run"):
        deepsep.train_cmb(run_directory, **tiny_config)
    assert trained_run.report.read_bytes() == page
    (tmp_path / "model").mkdir()
    with pytest.raises(InputError, match="would replace"):
        deepsep.train_cmb(tmp_path, **tiny_config)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--nside", "48"], "power of two"),
        (["--preset", "fast"], "'quick', 'full' or 'paper'"),
        (["--instrument", "cobe"], "No instrument 'cobe'"),
        (["--bands", "30,31"], "no band '31'"),
        (["--batch", "3", "--replicas", "2"], "multiple of 2"),
        (["--preset", "paper", "--batch", "4", "--train-skies", "2"], "Lower --batch"),
        (["--preset", "paper", "--fwhm", "8"], "Band 70, 100 cannot reach"),
    ],
)
def test_invalid_flags_exit_with_status_2_before_writing(cli, tmp_path, flags, message):
    status, output = cli("train", "cmb", "--out", tmp_path / "run", *flags)
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert message in output
