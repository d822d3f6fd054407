"""The conversion of flags to keywords."""

import os
from pathlib import Path
from unittest.mock import MagicMock

import pytest

import deepsep


@pytest.mark.parametrize(
    ("command_line", "function_name", "expected_keywords"),
    [
        (
            "separate y a.fits 143=b.fits --out y.fits --method nilc --unit K --fwhm 143=7.3 "
            "--deproject CIB,cmb --deproject cib-index --peaks 0,100 --no-solar-dipole",
            "separate_y",
            {
                "maps": ["a.fits", "143=b.fits"],
                "out": Path("y.fits"),
                "method": "nilc",
                "unit": "K",
                "fwhm_arcmin": {"143": 7.3},
                "deproject": ["cib", "cmb", "cib-index"],
                "peaks": [0, 100],
                "solar_dipole": False,
                "progress": True,
            },
        ),
        (
            "separate y a.fits --out y.fits --shard 1/2 --quiet",
            "predict_tiles",
            {"maps": ["a.fits"], "out": Path("y.fits"), "shard": "1/2", "progress": False},
        ),
        (
            "train cmb --bands 70,100 --no-point-sources --fwhm 30",
            "train_cmb",
            {"bands": ["70", "100"], "point_sources": False, "fwhm_arcmin": 30, "progress": True},
        ),
        (
            "simulate --out skies --format tfrecord --signal y",
            "simulate_files",
            {"out": Path("skies"), "file_format": "tfrecord", "signal": "y", "progress": True},
        ),
        (
            "import szu a.pth --out model",
            "import_szu",
            {"path": Path("a.pth"), "out": Path("model")},
        ),
    ],
)
def test_command_passes_only_given_flags_as_keywords(
    cli, monkeypatch, command_line, function_name, expected_keywords
):
    monkeypatch.setitem(vars(deepsep), function_name, function := MagicMock())
    assert cli(*command_line.split())[0] == 0
    function.assert_called_once_with(**expected_keywords)


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("separate cmb a.fits --model planck-cmb", "Missing option '--out'"),
        ("separate cmb a.fits --out b.fits --shard 1/2", "Drop --shard"),
        ("separate cmb a.fits --out b.fits --peaks 1,x", "--peaks 1,x is not understood"),
        ("validate planck-y --out b --other a=x --other a=y", "a name that is unique"),
    ],
)
def test_invalid_flags_exit_with_status_2(cli, command_line, message):
    status, output = cli(*command_line.split())
    assert (status, message in output) == (2, True), output


@pytest.mark.parametrize(("backend", "expected_backend"), [(None, "tensorflow"), ("jax", "jax")])
def test_keras_backend_is_respected_and_defaults_to_tensorflow(
    cli, monkeypatch, backend, expected_backend
):
    monkeypatch.setenv("KERAS_BACKEND", backend or "")
    if backend is None:
        monkeypatch.delenv("KERAS_BACKEND")
    cli("--version")
    assert os.environ["KERAS_BACKEND"] == expected_backend
