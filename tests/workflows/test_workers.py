"""Multi-worker training, with two processes on the loopback interface, and sharded jobs."""

import json
import os
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

import deepsep
from deepsep.runtime.errors import InputError
from deepsep.runtime.sharding import Shard, get_worker_shard, parse_shard
from deepsep.training.backends.tensorflow_devices import (
    build_tf_config_from_slurm,
    select_worker_gpus,
)

CONFIG = {"instrument": "wmap-1deg", "nside": 4, "design": "paper", "batch": 2, "epochs": 12}
CONFIG |= {"train_skies": 8, "validation_skies": 1, "test_skies": 2, "cosmologies": 1}


def build_tf_config_environments():
    with socket.create_server(("localhost", 0)) as a, socket.create_server(("localhost", 0)) as b:
        cluster = {"worker": [f"localhost:{server.getsockname()[1]}" for server in (a, b)]}
    tasks = [{"type": "worker", "index": i} for i in range(2)]
    return [{"TF_CONFIG": json.dumps({"cluster": cluster, "task": task})} for task in tasks]


def build_slurm_environments():
    step = {"NUM_TASKS": "2", "NODELIST": "localhost", "TASKS_PER_NODE": "2"}
    common = {f"SLURM_STEP_{key}": value for key, value in step.items()}
    return [
        common | {"SLURM_JOB_ID": str(os.getpid()), "SLURM_NODEID": "0", "SLURM_LOCALID": i}
        for i in "01"
    ]


@pytest.fixture
def start_workers(tmp_path):
    """Return a function that starts one training process per environment."""
    config_path = tmp_path / "run.toml"
    config_path.write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in CONFIG.items()))
    command = [sys.executable, "-m", "deepsep", "train", "cmb", "--config", config_path, "--quiet"]
    command += ["--out", tmp_path / "distributed"]
    processes = []

    def start_processes(environments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes.extend(
            subprocess.Popen(command, env=os.environ | variables, **pipes)
            for variables in environments
        )
        return processes[-len(environments) :]

    yield start_processes
    for process in processes:
        process.kill()
        process.communicate()


def test_two_workers_resume_after_sigkill_and_sigterm_to_single_process_weights(
    tmp_path, start_workers
):
    chief, non_chief = start_workers(build_tf_config_environments())
    checkpoint_path = tmp_path / "distributed/checkpoint.npz"

    def read_checkpoint_step():
        return np.load(checkpoint_path)["step"]

    while not checkpoint_path.exists():
        assert chief.poll() is None, chief.stdout.read()
        assert non_chief.poll() is None, non_chief.stdout.read()
        time.sleep(0.01)
    non_chief.kill()
    assert "Another worker has stopped" in chief.communicate(timeout=200)[0]
    assert chief.returncode == 2
    assert 0 < read_checkpoint_step() < 48

    initial_step, workers = read_checkpoint_step(), start_workers(build_tf_config_environments())
    while read_checkpoint_step() == initial_step:
        assert [process.poll() for process in workers] == [None, None]
        time.sleep(0.01)
    workers[1].terminate()
    outputs = [process.communicate(timeout=200)[0] for process in workers]
    assert [process.returncode for process in workers] == [143, 143], outputs
    assert f"Stopped at step {read_checkpoint_step()}." in outputs[0]

    workers = start_workers(build_slurm_environments())
    single_process_result = deepsep.train_cmb(tmp_path / "single", progress=False, **CONFIG)
    outputs = [process.communicate(timeout=400)[0] for process in workers]
    assert [process.returncode for process in workers] == [0, 0], outputs
    assert ["report.html" in output for output in outputs] == [True, False]
    assert len(list((tmp_path / "distributed/logs").iterdir())) == 3  # one event file per start
    for actual, expected in zip(
        deepsep.load(tmp_path / "distributed").network.get_weights(),
        single_process_result.model.network.get_weights(),
        strict=True,
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_slurm_task_resolves_its_address_and_gpus(monkeypatch):
    step = {"STEP_NUM_TASKS": "5", "STEP_NODELIST": "n[9-11]", "STEP_TASKS_PER_NODE": "2(x2),1"}
    for key, value in (step | {"JOB_ID": "300", "NODEID": "1", "LOCALID": "1"}).items():
        monkeypatch.setenv(f"SLURM_{key}", value)
    assert get_worker_shard() == Shard(3, 5)
    monkeypatch.setenv("TF_CONFIG", build_tf_config_from_slurm())
    addresses = json.loads(os.environ["TF_CONFIG"])["cluster"]["worker"]
    assert addresses[get_worker_shard().index] == "n10:10001"
    assert select_worker_gpus(list("abcd"), 2) == ["c", "d"]
    assert select_worker_gpus(list("ab"), 2) == ["a", "b"]


def test_interactive_slurm_shell_is_one_process_and_nested_srun_is_not(monkeypatch):
    step = {"STEP_NUM_TASKS": "4", "STEP_TASKS_PER_NODE": "4", "NODEID": "0", "LOCALID": "0"}
    for key, value in (step | {"PTY_PORT": "40123", "TASK_PID": str(os.getppid())}).items():
        monkeypatch.setenv(f"SLURM_{key}", value)
    assert get_worker_shard() == Shard(0, 1)
    monkeypatch.setenv("SLURM_TASK_PID", str(os.getpid()))
    assert get_worker_shard() == Shard(0, 4)


def test_tf_config_counts_chief_first_and_rejects_invalid_values(monkeypatch):
    cluster = {"worker": ["b:1", "c:1"], "chief": ["a:1"]}
    task = {"type": "worker", "index": 1}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": task}))
    assert get_worker_shard() == Shard(2, 3)
    for invalid_value in ("{", "[]", json.dumps({"cluster": cluster, "task": task | {"index": 2}})):
        monkeypatch.setenv("TF_CONFIG", invalid_value)
        with pytest.raises(InputError, match="TF_CONFIG"):
            get_worker_shard()


@pytest.mark.parametrize("invalid_specification", ["0/4", "5/4", "3", "/4", "a/b", "-1/4"])
def test_parse_shard_is_one_based_and_rejects_invalid_values(invalid_specification):
    assert [parse_shard(f"{i} / 3").select_items("abcd") for i in (1, 2, 3)] == ["a", "b", "cd"]
    with pytest.raises(InputError, match="I from 1 to N"):
        parse_shard(invalid_specification)


@pytest.mark.parametrize("file_format", ["fits", "tfrecord"])
def test_sharded_simulation_writes_same_files_as_single_job(tmp_path, tiny_config, file_format):
    def simulate_and_read(name, **overrides):
        directory = tmp_path / name
        options = {"count": 9, "file_format": file_format, "progress": False}
        deepsep.simulate_files(directory, **tiny_config | options | overrides)
        return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.*")}

    expected_files = simulate_and_read("single")
    assert len(simulate_and_read("sharded", shard="2/2")) < len(expected_files)
    assert simulate_and_read("sharded", shard="1/2") == expected_files
    with pytest.raises(InputError, match=r"(another|a different) --out"):
        simulate_and_read("sharded", shard="1/2", seed=1)
