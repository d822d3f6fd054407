"""Keras loads without a start-up log, and only with a supported backend."""

import os
import runpy
import subprocess
import sys

import keras
import pytest

from deepsep import InputError
from deepsep.networks import backend

SIMULATE = ["simulate", "--instrument", "wmap-1deg", "--quiet", "--out", "skies"]
PREDICT = """
import deepsep
sky = deepsep.simulate_sky(instrument="wmap-1deg", nside=128).sky
deepsep.separate_cmb(sky, model="wmap-1deg-cmb")
from tensorflow.python.util import _pywrap_util_port
print(_pywrap_util_port.IsMklEnabled())
"""


def run_python(arguments, directory, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    command = [sys.executable, *arguments]
    options = {"cwd": directory, "env": environment | variables, "capture_output": True}
    return subprocess.run(command, text=True, check=True, **options)


def test_prediction_writes_nothing_to_stderr_and_keeps_onednn(tmp_path):
    process = run_python(["-c", PREDICT], tmp_path)
    verbose = run_python(["-c", "import deepsep.networks"], tmp_path, TF_CPP_MIN_LOG_LEVEL="0")
    assert process.stderr == ""
    assert verbose.stderr
    assert process.stdout.strip() == str("oneDNN custom operations are on" in verbose.stderr)


def test_writing_tfrecords_writes_nothing_to_stderr(tmp_path):
    sizes = "nside = 4\nvalidation_skies = 1\ntest_skies = 1\ncosmologies = 1\n"
    (tmp_path / "sizes.toml").write_text(sizes)
    flags = ["--format", "tfrecord", "--count", "1", "--config", "sizes.toml"]
    assert run_python(["-m", "deepsep", *SIMULATE, *flags], tmp_path).stderr == ""


def test_unsupported_keras_backend_raises_input_error(monkeypatch):
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    with pytest.raises(InputError, match="must be tensorflow or jax, got torch"):
        runpy.run_path(backend.__file__)
