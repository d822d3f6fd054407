"""Time and memory of each command on a small and a large input, and on ten times as many inputs.

python -m benchmarks.commands DIRECTORY [FILTER ...]

With filters, only the rows whose names contain one are run. Each row's process runs the command,
including start-up, and then calls it again to measure the time with all imports loaded.
"""

import json
import shlex
import shutil
import sys
import time
from pathlib import Path

from benchmarks.processes import build_call_arguments, measure_python
from benchmarks.shared import SHARED

_SEED = "--seed 77"
_PLANCK = "--instrument planck"
_WMAP = "--instrument wmap-1deg"
_VALIDATE = f"validate --method nilc {_WMAP} --nside 32 {_SEED}"
_SZU = "--model {in}/szu"

# `{in}` is the input directory, and `@NAME` expands to the band files of its sky NAME. A command
# that starts with ! is too slow to run twice.
ROWS = {
    "`--help`": "--help",
    "`simulate`, 1 sky, nside 64": f"simulate {_SEED}",
    "`simulate`, 100 skies, nside 64": f"simulate --count 100 {_SEED}",
    "`simulate --preset paper`, 1 sky, nside 512": f"simulate --preset paper {_SEED}",
    "`separate cmb`, pixel ILC, nside 128": f"separate cmb @wmap --method ilc {_WMAP}",
    "`separate cmb`, pixel ILC, nside 512": f"separate cmb @planck --method ilc {_PLANCK}",
    "`separate cmb`, needlet ILC, nside 128": f"separate cmb @wmap --method nilc {_WMAP}",
    "`separate cmb`, needlet ILC, nside 512": f"separate cmb @planck --method nilc {_PLANCK}",
    "`separate cmb`, `wmap-1deg-cmb`, nside 128": "separate cmb @wmap --model wmap-1deg-cmb",
    "`separate cmb`, `planck-cmb`, nside 512": "separate cmb @planck --model planck-cmb",
    "`separate y`, `planck-y`, 300 x 300": "separate y @image300 --model planck-y",
    "`separate y`, `planck-y`, 900 x 900": "separate y @image900 --model planck-y",
    "`separate y`, SZU, 1 tile": f"separate y @image300 {_SZU}",
    "`separate y`, SZU, 16 tiles": f"separate y @image900 {_SZU}",
    "`spectrum`, nside 128": "spectrum {in}/wmap/sky0000/cmb.fits",
    "`spectrum`, nside 512": "spectrum {in}/planck/sky0000/cmb.fits",
    "`clusters`, 1,650 rows": "clusters {in}/y.fits --catalog {in}/1650.csv",
    "`clusters`, 16,500 rows": "!clusters {in}/y.fits --catalog {in}/16500.csv",
    "`validate`, needlet ILC, 32 skies": _VALIDATE,
    "`validate`, needlet ILC, 320 skies": f"!{_VALIDATE} --skies 320",
    "`validate wmap-1deg-cmb --quick`": "!validate wmap-1deg-cmb --quick",
    "`train cmb`, 280 skies, nside 16": f"!train cmb --nside 16 {_SEED}",
    "`train cmb`, 2,800 skies, nside 16": f"!train cmb --nside 16 --train-skies 2800 {_SEED}",
    "`train sz`, 130 backgrounds": f"!train sz --backgrounds 130 {_SEED}",
    "`import szu`": f"import szu {SHARED}/reference/szu/random_small.pth",
}
_SUFFIXES = {"separate": ".fits", "clusters": ".ecsv"}


def write_inputs(directory: Path) -> None:
    """Write the simulated skies, images, catalogs and SZU model that the commands read."""
    import numpy as np

    import deepsep
    from deepsep.datasets.skies import build_simulator
    from deepsep.io.fits.healpix import write_healpix_maps
    from deepsep.io.results import write_sky
    from deepsep.io.training_config import load_sz_config
    from deepsep.simulate.sz import draw_sz_templates
    from deepsep.sky.instrument import FlatGrid
    from deepsep.sky.plane import Plane
    from deepsep.sky.sphere import Sphere

    deepsep.simulate_files(directory / "wmap", instrument="wmap-1deg", nside=128, seed=77)
    deepsep.simulate_files(directory / "planck", nside=512, seed=77)
    deepsep.import_szu(SHARED / "reference/szu/random_small.pth", out=directory / "szu")
    simulator, rng = build_simulator(load_sz_config(seed=77), 8), np.random.default_rng(77)
    for side in (300, 900):
        grid = FlatGrid(geometry=Plane.build_square(side, 2.0).with_center(70, 50), fwhm_arcmin=10)
        write_sky(directory / f"image{side}/sky0000", simulator.simulate_sky(0, grid, "y"), "y", {})
    sphere = Sphere(1024)
    y = sphere.synthesize_maps(draw_sz_templates(sphere, rng, correlated=False)[0][0], np.float32)
    write_healpix_maps(
        directory / "y.fits", {"Y": y}, unit="y", frame="G", fwhm_arcmin=10, cards={}
    )
    for row_count in (1650, 16500):
        lon = rng.uniform(0, 360, row_count)
        lat = np.degrees(np.arcsin(rng.uniform(-1, 1, row_count)))
        table = np.transpose(
            [lon, lat, rng.uniform(0.05, 0.5, row_count), rng.uniform(0.7, 1.4, row_count)]
        )
        np.savetxt(
            directory / f"{row_count}.csv",
            table,
            "%.4f",
            ",",
            header="GLON,GLAT,z,R500",
            comments="",
        )


def run_command(arguments: list[str], output_directory: str, run_twice: bool) -> str:
    """Run a command once or twice in this process, and return each end time as JSON."""
    from deepsep.cli import main

    end_times = []
    for call_index in range(1 + run_twice):
        output_path = f"{output_directory}/{call_index}{_SUFFIXES.get(arguments[0], '')}"
        try:
            main([*arguments, "--out", output_path])
        except SystemExit as system_exit:
            if system_exit.code not in (0, 1):  # 1 is a failed validation verdict
                raise
        end_times.append(time.time())
    return json.dumps(end_times)


def expand_arguments(row: str, input_directory: Path) -> list[str]:
    """Expand a value of `ROWS` to command-line arguments."""
    arguments = []
    for argument in shlex.split(row.lstrip("!")):
        band_paths = map(str, (input_directory / argument[1:]).glob("sky0000/[0-9A-Z]*.fits"))
        arguments += (
            sorted(band_paths)
            if argument[0] == "@"
            else [argument.replace("{in}", str(input_directory))]
        )
    return arguments if arguments[0] in ("--help", "import") else [*arguments, "--quiet"]


def main(directory: Path, *filters: str) -> None:
    input_directory, output_directory = directory / "inputs", directory / "outputs"
    if not (input_directory / "16500.csv").exists():
        measure_python(
            "-c", f"from benchmarks.commands import *; write_inputs(Path({str(input_directory)!r}))"
        )
    print("| work | command | second call in Python | memory |\n|---|---|---|---|")
    for name, row in ROWS.items():
        if filters and not any(text in name for text in filters):
            continue
        shutil.rmtree(output_directory, ignore_errors=True)
        start_time, run_twice = time.time(), row[0] not in "!-"
        if row == "--help":
            usage, end_times = measure_python("-m", "deepsep", row), [time.time()]
        else:
            call = expand_arguments(row, input_directory), str(output_directory), run_twice
            usage = measure_python(*build_call_arguments("commands", "run_command", *call))
            end_times = json.loads(usage.last_line)
        second_call = f"{end_times[1] - end_times[0]:.2g} s" if run_twice else ""
        first_call = f"{end_times[0] - start_time:.3g} s"
        print(f"| {name} | {first_call} | {second_call} | {usage.peak_gib:.1f} GiB |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
