"""Measurement of wall time and peak memory, in this process or in a Python subprocess."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple


class ResourceUsage(NamedTuple):
    """A subprocess's wall time, peak resident memory and last line of standard output."""

    seconds: float
    peak_gib: float
    last_line: str

    def __str__(self) -> str:
        return f"{self.seconds:.0f} s, {self.peak_gib:.1f} GiB"


def start_python(
    *arguments: object, python: str = sys.executable, env: Mapping[str, str] | None = None
) -> subprocess.Popen[str]:
    """Start Python with `arguments` and the extra environment variables `env`."""
    environment = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3", **(env or {})}
    command = [python, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)


def measure_python(
    *arguments: object, python: str = sys.executable, env: Mapping[str, str] | None = None
) -> ResourceUsage:
    """Run Python with `arguments` to completion, and measure its resource usage."""
    start_time, process = time.perf_counter(), start_python(*arguments, python=python, env=env)
    assert process.stdout
    lines = process.stdout.read().splitlines()
    _, status, usage = os.wait4(process.pid, 0)
    has_failed_verdict = "validate" in arguments and os.waitstatus_to_exitcode(status) == 1
    if status and not has_failed_verdict:
        raise RuntimeError(f"Python failed with the arguments {arguments}.")
    seconds = time.perf_counter() - start_time
    return ResourceUsage(seconds, usage.ru_maxrss / 2**20, "".join(lines[-1:]))


def build_call_arguments(module: str, function: str, *args: object) -> tuple[str, str]:
    """Build Python's arguments that call `benchmarks.<module>.<function>` and print the result."""
    return "-c", f"from benchmarks.{module} import {function}; print({function}(*{args!r}))"


def measure_seconds(function: Callable[[], object]) -> float:
    """Measure the wall time of one call."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time
