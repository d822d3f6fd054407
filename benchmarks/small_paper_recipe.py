"""The SZU training recipe, scaled down for two cores, with y amplified so that it converges early.

python -m benchmarks.small_paper_recipe DIRECTORY [Y_FACTOR]
"""

import sys
from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.wcs import WCS

import deepsep
from deepsep.simulate.sz import draw_sz_templates
from deepsep.sky.plane import Plane


def main(directory: Path, y_factor: float = 30) -> None:
    plane, wcs = Plane.build_square(600, 2), WCS(naxis=2)
    wcs.wcs.ctype, wcs.wcs.crval = ["GLON-TAN", "GLAT-TAN"], [0, 60]
    wcs.wcs.cdelt, wcs.wcs.crpix = [-2 / 60, 2 / 60], [300, 300]
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(6):
        ((modes, _),) = draw_sz_templates(plane, np.random.default_rng(index), correlated=False)
        y = y_factor * plane.to_image(plane.synthesize_maps(modes))
        fits.writeto(directory / f"y{index}.fits", y, wcs.to_header(), overwrite=True)
    result = deepsep.train_sz(
        directory / "run",
        preset="paper",
        y_maps=directory / "y*.fits",
        bands=["100", "143", "217"],
        patch=64,
        crop=32,
        backgrounds=100,
        min_latitude_deg=80,  # over more sky the dipole dwarfs y, and learning takes far longer
        patches_per_map=100,
        folds=1,
        sizes=["small"],
        start_thresholds=[20],
        epochs=6,
        crops=2,
        batch=8,
        test_patches=6,
    )
    for method, scores in result.scores.items():
        print(
            f"{method}: rms {scores['rms']['mean']:.3g}, response {scores['response']['mean']:.3f}"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(float, sys.argv[2:]))
