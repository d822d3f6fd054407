"""False rejection rates and miss rates of the check on `validate --other` and `--reference`.

python -m benchmarks.signal_match
"""

import collections
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.shared import COMA_FILES, COMMANDER, MILCA, WMAP_FILES
from deepsep.io.bands import open_bands
from deepsep.io.maps import InputLayout
from deepsep.options.validate import ValidateOptions
from deepsep.preprocess.plausibility.signal_match import check_signal_matches, measure_signal_match
from deepsep.runtime.errors import InputError
from deepsep.sky.maps import LabeledSky
from deepsep.validation import baselines
from deepsep.validation.external_data import read_real_skies
from deepsep.validation.external_maps import ExternalMap
from deepsep.validation.inputs import resolve_sky_factory
from deepsep.validation.sky_factory import SkyFactory
from deepsep.validation.task import ValidationTask

_SKY_COUNT = 8
_TASKS = [
    ("cmb", "wmap-1deg", "nside = 8"),
    ("cmb", "wmap-1deg", "nside = 32"),
    ("cmb", "planck", "nside = 16"),
    ("y", "planck-hfi", "patch = 64"),
    ("y", "planck-hfi", "patch = 192"),
]


def generate_estimates(
    task: ValidationTask, labeled_sky: LabeledSky
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield estimates of the sky's true map, from exact to very poor."""
    bands, ilc = labeled_sky.sky.uk_cmb, baselines.run_pixel_ilc(task, 1, labeled_sky.sky).values
    yield "truth", labeled_sky.truth
    yield "pixel ILC", ilc
    yield "0.05 times the pixel ILC", 0.05 * ilc
    if task.target == "cmb":
        yield "one band", bands[3]
        yield (
            "truth plus twice its rms in noise",
            np.random.default_rng(0).normal(labeled_sky.truth, 2 * labeled_sky.truth.std()),
        )
    else:
        yield "two bands", (bands[2] - bands[1]) / (task.target_sed[2] - task.target_sed[1])


def is_accepted(
    task: ValidationTask, maps: Sequence[np.ndarray], labeled_skies: Sequence[LabeledSky]
) -> bool:
    """Run the check on one method's maps of these skies."""
    matches = {
        str(index): measure_signal_match(
            values, labeled_sky.truth, labeled_sky.sky.grid, task.target
        )
        for index, (values, labeled_sky) in enumerate(zip(maps, labeled_skies, strict=True))
    }
    try:
        check_signal_matches(matches, expected_name="", mismatch_fix="")
    except InputError:
        return False
    return True


def generate_cases(maps: list[np.ndarray]) -> Iterator[tuple[str, list[np.ndarray]]]:
    """Yield a method's maps unchanged, and with each kind of input error."""
    yield "correct", maps
    for shift in range(1, len(maps)):
        yield "other skies", maps[shift:] + maps[:shift]
        yield "one wrong file", [maps[shift], *maps[1:]]
    for factor in (-1, 1e-6, 1e-3, 1e3):
        yield "wrong unit or sign", [factor * values for values in maps]


def build_sky_factory(**keywords: Any) -> SkyFactory:
    """Build the sky factory that `deepsep.validate` uses for an ILC with these keywords."""
    return resolve_sky_factory(None, ValidateOptions(method="ilc", **keywords))


def report_simulations(config_path: Path) -> None:
    """Print the acceptance counts of correct maps, and of the same maps with an input error."""
    for target, instrument, size in _TASKS:
        config_path.write_text(f"cosmologies = 1\n{size}\n", encoding="utf-8")
        sky_factory = build_sky_factory(signal=target, instrument=instrument, config=config_path)
        labeled_skies = [sky_factory.simulate_sky(index) for index in range(_SKY_COUNT)]
        by_sky = [
            dict(generate_estimates(sky_factory.task, labeled_sky)) for labeled_sky in labeled_skies
        ]
        for method in by_sky[0]:
            outcomes = collections.defaultdict(list)
            for label, maps in generate_cases([sky_maps[method] for sky_maps in by_sky]):
                outcomes[label].append(is_accepted(sky_factory.task, maps, labeled_skies))
            counts = (f"{label} {sum(row)}/{len(row)}" for label, row in outcomes.items())
            print(f"{target}, {instrument}, {size}, {method}; accepted: {', '.join(counts)}")


def report_real_maps() -> None:
    """Print whether Commander and MILCA are accepted as references of WMAP and Coma."""
    wmap = build_sky_factory(signal="cmb", instrument="wmap-1deg", nside=128)
    coma = build_sky_factory(signal="y", instrument="planck-hfi")
    for sky_factory, bands, path, unit, fwhm_arcmin in (
        (wmap, WMAP_FILES, COMMANDER, "uK", 60),
        (coma, COMA_FILES, MILCA, None, 10),
    ):
        raw_maps = open_bands(bands, sky_factory.task.instrument)
        skies = read_real_skies(sky_factory, raw_maps, patch_count=1)
        ExternalMap(sky_factory.task, path, InputLayout(), unit, fwhm_arcmin).read_reference(skies)
        print(f"{path.name}: accepted")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        report_simulations(Path(directory, "simulator.toml"))
    report_real_maps()
