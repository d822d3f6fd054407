"""The needlet ILC's error and response for several configurations, on validation skies.

python -m benchmarks.tune_nilc
"""

import itertools
from functools import partial

import numpy as np

from deepsep.datasets.patches import plan_patches
from deepsep.datasets.skies import plan_skies
from deepsep.ilc.nilc import DEFAULT_ILC_BIAS, NilcConfig
from deepsep.io.training_config import load_cmb_config, load_sz_config
from deepsep.simulate.inject import inject_signal
from deepsep.sky.maps import LabeledSky
from deepsep.validation.baselines import run_needlet_ilc
from deepsep.validation.comparison import MethodComparison
from deepsep.validation.injection import InjectionBackground, measure_overall_responses
from deepsep.validation.task import ValidationTask


def _print_table(
    skies: list[LabeledSky], task: ValidationTask, peak_choices: list[tuple[int, ...]]
) -> None:
    configs = {
        "default": NilcConfig(),
        "paper": NilcConfig(preset="paper"),
        **{
            f"bias x {factor:g}": NilcConfig(bias=factor * DEFAULT_ILC_BIAS[task.target])
            for factor in (0.3, 3)
        },
        **{
            f"peaks {peak_multipoles}": NilcConfig(peaks=peak_multipoles)
            for peak_multipoles in peak_choices
        },
    }
    separators = {name: partial(run_needlet_ilc, task, config) for name, config in configs.items()}
    comparison, rng = MethodComparison(task), np.random.default_rng(0)
    for labeled_sky in skies:
        background = InjectionBackground(
            labeled_sky.sky,
            {name: separator(labeled_sky.sky) for name, separator in separators.items()},
        )
        comparison.add_sky(labeled_sky, background.results, None)
        comparison.update_last_scores(measure_overall_responses(task, separators, background, rng))
    scores = comparison.summarize_scores()["scores"]
    title = f"{task.target}, {task.instrument.name}"
    print(f"{title:48}{'rms':>10}{'whole sky':>11}{'response':>10}")
    for name, method_scores in scores.items():
        keys = ("rms" + task.unit_suffix, "whole_sky_rms" + task.unit_suffix, "response")
        print(
            "{:48}{:10.4g}{:11.4g}{:10.4f}".format(
                name, *(method_scores[key]["mean"] for key in keys)
            )
        )


def main() -> None:
    wmap = plan_skies(load_cmb_config(instrument="wmap-1deg", nside=128, validation_skies=8))
    skies = [simulate() for simulate in wmap.factories["validation"]]
    _print_table(
        skies,
        ValidationTask("cmb", wmap.instrument, wmap.grid),
        [(0, 200), (0, 40, 100, 180, 280), (30, 120, 240)],
    )

    plan = plan_patches(load_sz_config(patch=288, backgrounds=120))
    signals = itertools.chain(*(plan.signals.factories[name] for name in plan.folds[0][1]))
    skies = [
        inject_signal(background(), signal(), fwhm_arcmin=10, corner=(0, 0), side=288)
        for background, signal in zip(
            plan.backgrounds.factories["validation"], signals, strict=False
        )
    ]
    peak_choices = [
        (0, 500, 1500),
        (0, 300, 700, 1200, 2000),
        tuple(np.arange(0, 2500, 150).tolist()),
    ]
    _print_table(
        skies, ValidationTask("y", plan.signals.instrument, plan.signals.grid), peak_choices
    )


if __name__ == "__main__":
    main()
