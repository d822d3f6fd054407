"""Recovery from killed processes, full disks and damaged files."""

import json
import os
import resource
import subprocess
import sys
import time
from contextlib import contextmanager

import filelock
import numpy as np
import pytest

import deepsep
from deepsep.io.atomic_writes import is_staging_directory, write_text_atomically
from deepsep.io.output_paths import check_unused_directory
from deepsep.methods.storage import find_model_directory
from deepsep.runtime.errors import InputError
from deepsep.training.checkpoints import TrainingState, restore_checkpoint, save_checkpoint


def read_committed_files(directory):
    """Return the contents of the files outside staging directories, by relative path."""
    return {
        path.relative_to(directory): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and not is_staging_directory(path.parent)
    }


def list_staging_directories(directory):
    return [
        name for _, names, _ in os.walk(directory) for name in names if name.startswith(".partial")
    ]


@pytest.fixture
def build_arguments(tmp_path, tiny_config, wmap_sky, write_map):
    """Return a function that gives the arguments of a named job for an output directory."""
    config_path = tmp_path / "tiny.toml"
    config_path.write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in tiny_config.items()))
    bands = [
        f"{name}={write_map(f'{name}.fits', values)}"
        for name, values in zip(wmap_sky.sky.bands, wmap_sky.sky.uk_cmb, strict=True)
    ]
    commands = {
        "skies": ["simulate", "--config", config_path, "--count", 12],
        "records": ["simulate", "--config", config_path, "--format", "tfrecord"],
        "map": ["separate", "cmb", *bands, "--method", "ilc", "--instrument", "wmap-1deg"],
        "spectrum": ["spectrum", tmp_path / "V.fits", "--fwhm", 60, "--whole-sky"],
    }

    def build_job_arguments(job, directory):
        output_path = directory / "cmb.fits" if job == "map" else directory
        return [str(argument) for argument in (*commands[job], "--out", output_path, "--quiet")]

    return build_job_arguments


@pytest.mark.parametrize("job", ["skies", "records", "map"])
def test_killed_job_leaves_only_complete_files_and_rerun_finishes(
    cli, build_arguments, tmp_path, rng, job
):
    assert cli(*build_arguments(job, tmp_path / "expected"))[0] == 0
    expected_files, directory = read_committed_files(tmp_path / "expected"), tmp_path / "killed"
    arguments = build_arguments(job, directory)
    for _ in range(2):
        stale_names = set(list_staging_directories(directory))
        writes_before_kill = rng.integers(3) * (job != "map")
        process = subprocess.Popen([sys.executable, "-m", "deepsep", *arguments])
        new_names = set()
        while len(new_names) <= writes_before_kill and process.poll() is None:
            new_names |= set(list_staging_directories(directory)) - stale_names
        time.sleep(rng.uniform(0, 0.003))
        process.kill()
        process.wait()
        assert read_committed_files(directory).items() <= expected_files.items()
    assert cli(*arguments)[0] == 0
    assert read_committed_files(directory) == expected_files
    assert list_staging_directories(directory) == []


@contextmanager
def limit_file_size(max_bytes):
    """Make writes beyond `max_bytes` of a file fail, as they would on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("job", ["skies", "records", "map", "spectrum"])
def test_full_disk_is_reported_and_rerun_finishes(cli, build_arguments, tmp_path, job):
    assert cli(*build_arguments(job, tmp_path / "expected"))[0] == 0
    expected_files, directory = read_committed_files(tmp_path / "expected"), tmp_path / "full"
    largest_file_bytes = max(map(len, expected_files.values()))
    for max_bytes in (largest_file_bytes // 2, largest_file_bytes - 1):
        with limit_file_size(max_bytes):
            exit_code, output = cli(*build_arguments(job, directory))
        assert exit_code == 2
        assert f"{directory}/" in output
        assert "could not be written" in output
        assert read_committed_files(directory).items() < expected_files.items()
        assert list_staging_directories(directory) == []
    assert cli(*build_arguments(job, directory))[0] == 0
    assert read_committed_files(directory) == expected_files


def test_full_disk_preserves_existing_results_checkpoint_and_model(cli, build_arguments, tmp_path):
    directory = tmp_path / "out"
    checkpoint_path = directory / "checkpoint.npz"
    for job in ("map", "spectrum"):
        cli(*build_arguments(job, directory))
    save_checkpoint(checkpoint_path, TrainingState(step=3), [])
    deepsep.load("planck-y").save(directory / "model")
    expected_files, other_model = read_committed_files(directory), deepsep.load("planck-cmb")
    with limit_file_size(30_000):
        assert cli(*build_arguments("map", directory), "--out-fwhm", 90)[0] == 2
        assert cli(*build_arguments("spectrum", directory), "--lmax", 99)[0] == 2
        with pytest.raises(InputError, match="checkpoint"):
            save_checkpoint(
                checkpoint_path, TrainingState(step=4, best_weights=[np.ones(9999)]), []
            )
        with pytest.raises(InputError, match="network"):
            other_model.save(directory / "model")
    assert read_committed_files(directory) == expected_files


def test_image_truncated_by_one_byte_is_discarded(hfi_images, make_wcs, tmp_path):
    # A 120 x 120 image fills whole FITS blocks, so the last bytes are data and not padding.
    maps = {name: values[:120, :120] for name, values in hfi_images.items()}
    options = {
        "method": "ilc",
        "instrument": "planck-hfi",
        "unit": "uK",
        "wcs": make_wcs((120, 120)),
    }
    deepsep.separate_y(maps, out=tmp_path / "complete.fits", **options)
    file_bytes = (tmp_path / "complete.fits").stat().st_size
    with limit_file_size(file_bytes - 1), pytest.raises(InputError):
        deepsep.separate_y(maps, out=tmp_path / "y.fits", **options)
    assert not (tmp_path / "y.fits").exists()


def test_stale_staging_directory_is_removed_and_active_one_is_kept(tmp_path):
    stale, active = (tmp_path / f".partial-deepsep-{host}-1-a" for host in ("stale", "active"))
    for directory in (stale, active):
        directory.mkdir()
    os.utime(stale, (0, 0))
    check_unused_directory(tmp_path)
    write_text_atomically(tmp_path / "a", "")
    assert not stale.exists()
    assert active.exists()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-99]), "damaged"),
        (lambda path: np.savez(path, format_version=np.array(print, object)), "damaged"),
        (lambda path: np.savez(path, format_version=2), "Upgrade"),
    ],
)
def test_restore_checkpoint_rejects_damaged_pickled_or_newer_file(tmp_path, corrupt, message):
    save_checkpoint(path := tmp_path / "checkpoint.npz", TrainingState(), [])
    corrupt(path)
    with pytest.raises(InputError, match=f"checkpoint.npz.*{message}"):
        restore_checkpoint(path, [])


def test_simulate_rejects_directory_of_newer_format(cli, build_arguments, tmp_path):
    for job, index_file in (("records", "records/records.json"), ("skies", "skies.json")):
        arguments = build_arguments(job, tmp_path / job)
        cli(*arguments)
        (tmp_path / job / index_file).write_text(json.dumps({"format_version": 2, "new": 1}))
        assert "Upgrade deepsep" in cli(*arguments)[1]


def test_validate_rejects_locked_output_directory(cli, tmp_path):
    with filelock.FileLock(tmp_path / ".lock"):
        exit_code, output = cli(
            "validate", find_model_directory("wmap-1deg-cmb"), "--out", tmp_path
        )
    assert exit_code == 2
    assert "Another run" in output
