"""The summary page of ``deepsep demo``."""

from collections.abc import Mapping

from deepsep.report.render import render_page
from deepsep.report.validation_maps import plot_simulated_maps
from deepsep.validation.suite import SuiteResult

_TITLES = {"cmb": "CMB", "y": "Compton y"}


def render_demo_report(runs: Mapping[str, SuiteResult]) -> str:
    """Render the page from each run's validation, keyed by the run's relative directory."""
    return render_page(
        "demo.html",
        {
            directory: next(iter(plot_simulated_maps(result).values()))
            for directory, result in runs.items()
        },
        runs={
            directory: {"title": _TITLES[result.task.target], "verdict": result.numbers["verdict"]}
            for directory, result in runs.items()
        },
    )
