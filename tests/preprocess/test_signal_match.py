"""The matched-filter check that an external map shows the expected sky."""

import numpy as np
import pytest

from deepsep.preprocess.plausibility.signal_match import check_signal_matches, measure_signal_match
from deepsep.runtime.errors import InputError
from deepsep.sky.instrument import build_grid
from deepsep.sky.plane import Plane
from deepsep.sky.sphere import Sphere

GRIDS = {"cmb": build_grid(Sphere(8), 60), "y": build_grid(Plane.build_square(32, 3), 6)}


def draw_maps(target, rng, map_count):
    geometry = GRIDS[target].geometry
    spectrum = 1 / (1 + np.arange(geometry.lmax + 1) / geometry.lmax * 20) ** 2
    maps = [
        geometry.synthesize_maps(geometry.draw_gaussian_modes(spectrum, rng))
        for _ in range(map_count)
    ]
    return np.array(maps) / np.std(maps)


def check_maps(target, candidates, true_maps):
    matches = {
        f"file{index}": measure_signal_match(*pair, GRIDS[target], target)
        for index, pair in enumerate(zip(candidates, true_maps, strict=True))
    }
    check_signal_matches(matches, expected_name="the truth", mismatch_fix="")
    return [match.significance for match in matches.values()]


@pytest.mark.parametrize("target", GRIDS)
def test_significance_of_independent_maps_is_standard_normal(target, rng):
    pairs = zip(draw_maps(target, rng, 400), draw_maps(target, rng, 400), strict=True)
    significances = [
        measure_signal_match(*pair, GRIDS[target], target).significance for pair in pairs
    ]
    assert (np.mean(significances), np.std(significances)) == pytest.approx((0, 1), abs=0.12)


@pytest.mark.parametrize("target", GRIDS)
def test_check_pools_noisy_maps_and_rejects_swapped_maps(target, rng):
    true_maps = draw_maps(target, rng, 12)
    assert min(check_maps(target, rng.normal(true_maps, 9), true_maps)) < 4
    with pytest.raises(InputError, match=r"file10 does not match the truth: their correlation"):
        check_maps(target, true_maps[[*range(10), 11, 10]], true_maps)
    with pytest.raises(InputError, match="file0 does not match"):
        check_maps(target, 0 * true_maps, true_maps)
