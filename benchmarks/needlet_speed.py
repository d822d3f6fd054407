"""The needlet ILC on nine Planck bands, against the `cmbroom` package on the same maps.

python -m venv ../broom && ../broom/bin/pip install cmbroom
python -m benchmarks.needlet_speed ../broom/bin/python [NSIDE]

Both use the same cosine needlets, beams, band limit and ILC bias, and all cores. The times exclude
file input and output.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import deepsep
from benchmarks.processes import measure_python
from deepsep.ilc.needlets import compute_sky_lmax
from deepsep.ilc.nilc import NilcConfig


def main(python: str, nside: int = 512) -> None:
    labeled_sky = deepsep.simulate_sky(nside=nside, cosmologies=1)
    sky, config = labeled_sky.sky, NilcConfig().resolve_defaults(labeled_sky.sky, "cmb", 8)
    start_time = time.perf_counter()
    deepsep_map = deepsep.separate_cmb(sky, method="nilc", instrument="planck").cmb
    seconds = {"deepsep": time.perf_counter() - start_time}
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "maps.npz"), Path(directory, "result.npy")
        np.savez(
            input_path,
            maps=sky.uk_cmb,
            ghz=[band.ghz for band in deepsep.load_instrument("planck").bands],
            beams=[beam.fwhm_arcmin for beam in sky.beams],
            fwhm=sky.grid.fwhm_arcmin,
            peaks=[*(config.peaks or ()), compute_sky_lmax(sky)],
            bias=config.bias or 0,
        )
        usage = measure_python(
            Path(__file__).with_name("broom_peer.py"), input_path, output_path, python=python
        )
        seconds["cmbroom"], broom_map = float(usage.last_line), np.load(output_path)
    high_latitude = sky.build_high_latitude_mask()
    for (name, elapsed), cmb_map in zip(seconds.items(), (deepsep_map, broom_map), strict=True):
        error = np.std((cmb_map - labeled_sky.truth)[high_latitude])
        print(f"{name}: {elapsed:.1f} s; residual {error:.1f} uK rms at high latitudes")
    print(f"ratio {seconds['cmbroom'] / seconds['deepsep']:.1f}")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
