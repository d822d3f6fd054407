"""`deepsep demo`: train and validate a CMB model and a Compton-y model on simulated skies."""

import logging
from pathlib import Path
from typing import Any

from deepsep.io.atomic_writes import write_text_atomically
from deepsep.options.keywords import accept_options
from deepsep.options.runs import DemoOptions
from deepsep.report.demo import render_demo_report
from deepsep.runtime.errors import InputError
from deepsep.runtime.sharding import get_worker_shard
from deepsep.workflows.train import train_cmb, train_sz

log = logging.getLogger(__name__)

# Smaller than the preset `quick`, so that both runs take about ten minutes on two slow cores.
DEMO_OVERRIDES: dict[str, dict[str, Any]] = {
    "cmb": {"train_skies": 240, "validation_skies": 24},
    "sz": {"backgrounds": 600, "test_patches": 32},
}


@accept_options(DemoOptions)
def run_demo(options: DemoOptions) -> Path:
    """Train and validate a CMB model in ``out/cmb`` and a Compton-y model in ``out/sz``, offline.

    Returns
    -------
    Path
        The HTML page that links both reports.
    """
    if (worker_count := get_worker_shard().count) > 1:
        raise InputError(
            f"The demo runs in one process, got {worker_count} workers. Unset TF_CONFIG, and run "
            "it as a single Slurm task."
        )
    directory = Path(options.out)
    page_path = directory / "report.html"
    has_other_report = page_path.exists() and not (directory / "sz").is_dir()
    if has_other_report or (directory / "run.json").exists():
        raise InputError(f"{directory} contains another command's results. Use a different --out.")
    results = {
        name: train(directory / name, progress=options.progress, **DEMO_OVERRIDES[name]).validation
        for name, train in (("cmb", train_cmb), ("sz", train_sz))
    }
    write_text_atomically(page_path, render_demo_report(results))
    for name, result in results.items():
        log.info("%s: %s", name, result.numbers["verdict"]["lines"][0])
    return page_path
