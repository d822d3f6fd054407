"""Each command's estimate of its peak memory, against the measured peak.

python -m benchmarks.memory_estimates DIRECTORY ARCHIVES [FILTER ...]

DIRECTORY is that of `benchmarks.commands`, and ARCHIVES that of `benchmarks.archives`. With
filters, only the rows that contain one are run.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.commands import expand_arguments, write_inputs
from benchmarks.processes import measure_python
from deepsep.runtime.resources import MEMORY_VARIABLE

_SHORT_CMB_FLAGS = "--validation-skies 1 --test-skies 1 --epochs 1"
_SHORT_SZ_FLAGS = "--signal-maps 3 --epochs 1"

# `{in}` and `{archives}` are the two directories.
ROWS = (
    "simulate --nside 512 --count 2",
    "simulate --nside 1024 --instrument planck-hfi --format fits",
    "separate cmb @planck --method ilc --instrument planck",
    "separate cmb @planck --method nilc --instrument planck",
    "separate cmb @planck --model planck-cmb",
    "separate y @image900 --model planck-y",
    "separate y @image900 --model {in}/szu",
    "separate y @PR3 --method ilc --instrument planck",
    "separate y @PR3 --method nilc --instrument planck",
    "separate y @PR3 --model planck-y",
    "separate cmb @PR3 --model planck-cmb",
    "spectrum {in}/planck/sky0000/cmb.fits",
    "spectrum {archives}/PR3-planck-y.fits",
    "clusters {archives}/PR3-planck-y.fits --catalog {in}/1650.csv",
    "validate --method nilc --instrument planck --nside 256 --skies 2",
    "validate planck-y --skies 4",
    f"train cmb --nside 256 --train-skies 4 {_SHORT_CMB_FLAGS}",
    f"train cmb --preset paper --nside 128 --train-skies 4 --batch 4 {_SHORT_CMB_FLAGS}",
    f"train sz --backgrounds 60 {_SHORT_SZ_FLAGS}",
)


def read_estimated_gib(command: list[str]) -> float:
    """Parse the estimate from the error that the command gives under a tiny memory limit."""
    environment = os.environ | {MEMORY_VARIABLE: "0.001"}
    process = subprocess.run(
        [sys.executable, *command], env=environment, capture_output=True, text=True
    )
    return float(re.findall(r"(\S+) GiB", process.stderr)[0])


def build_command(
    row: str, input_directory: Path, archives: Path, output_directory: str
) -> list[str]:
    bands = " ".join(map(str, sorted(archives.glob("PR3/*.fits"))))
    arguments = expand_arguments(
        row.replace("@PR3", bands).replace("{archives}", str(archives)), input_directory
    )
    return ["-m", "deepsep", *arguments, "--out", f"{output_directory}/result"]


def main(directory: Path, archives: Path, *filters: str) -> None:
    if not (directory / "inputs/16500.csv").exists():
        write_inputs(directory / "inputs")
    for row in (row for row in ROWS if not filters or any(text in row for text in filters)):
        with tempfile.TemporaryDirectory(dir=directory) as output_directory:
            command = build_command(row, directory / "inputs", archives, output_directory)
            estimated_gib, usage = read_estimated_gib(command), measure_python(*command)
        print(
            f"{row}: {estimated_gib:.2f} GiB estimated, {usage.peak_gib:.2f} used, "
            f"{usage.seconds:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
