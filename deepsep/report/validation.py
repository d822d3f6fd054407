"""The output files of a validation: ``scores.json`` and the HTML report.

A training run ends with the same report, extended by the training history.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from deepsep.io.atomic_writes import write_files_atomically
from deepsep.report import amplitude_plots, tables, validation_plots
from deepsep.report.figures import plot_learning_curve
from deepsep.report.render import render_page
from deepsep.report.validation_maps import plot_real_maps, plot_simulated_maps
from deepsep.validation.labels import get_display_name
from deepsep.validation.suite import SuiteResult
from deepsep.validation.task import NOISE_FLOOR
from deepsep.validation.verdict import Metrics

log = logging.getLogger(__name__)

VALIDATION_FILES = ("scores.json", "report.html")


def _plot_validation_sections(result: SuiteResult) -> dict[str, dict[str, Figure]]:
    """Plot the validation figures, keyed by the section's HTML anchor and then by title."""
    metrics = result.numbers
    sections: dict[str, dict[str, Figure]] = defaultdict(dict)
    sections["errors"]["Residuals at unit response"] = validation_plots.plot_residuals(metrics)
    if metrics["signal"] == "y":
        bins = {name: rows for name, rows in metrics["by_strength"].items() if name != NOISE_FLOOR}
        title = "Recovered against true y (Pratt et al. 2025, figure 5)"
        sections["errors"][title] = amplitude_plots.plot_recovery(bins)
    sections["errors"] |= plot_simulated_maps(result)
    if metrics["coverage"]:
        title = "Coverage by latitude and by signal amplitude"
        sections["coverage"][title] = validation_plots.plot_coverage(metrics)
    if "rows" in metrics.get("bandpowers", {}):
        title = "Bandpower bias on the test skies, and the terms of the correction"
        sections["bandpowers"][title] = validation_plots.plot_bandpower_bias(metrics)
    sections["response"]["Response to injected signals"] = validation_plots.plot_response(metrics)
    title = "Dust template fit (highest-frequency band minus the target)"
    sections["leftovers"][title] = validation_plots.plot_dust_residuals(metrics)
    sections["real"] = plot_real_maps(result)
    if metrics["likeness"]:
        title = "Input statistics of the real maps and the training skies"
        sections["real"][title] = validation_plots.plot_input_statistics(metrics)
    return sections


def _plot_training_section(metrics: Metrics) -> dict[str, Figure]:
    """Plot the figures of a training run, keyed by title."""
    losses = [tuple(epoch.values()) for epoch in metrics["history"]]
    figures = {"Learning curve": plot_learning_curve(losses)}
    if "superposition" in metrics:
        title = "Label error caused by the background's own y (Pratt et al. 2025, figure 1)"
        figures[title] = amplitude_plots.plot_superposition_bias(metrics["superposition"])
        title = "Validation metrics by epoch (Pratt et al. 2025, figure 3)"
        figures[title] = amplitude_plots.plot_metrics_by_epoch(metrics["cross_validation"])
    return figures


def render_validation_report(result: SuiteResult, configuration: Mapping[str, Any]) -> str:
    """Render the self-contained HTML report of a validation.

    Parameters
    ----------
    result
        If ``result.numbers`` has the key ``history``, the page is a training report.
    configuration
        The settings to list at the end of the page.
    """
    metrics, sections = result.numbers, _plot_validation_sections(result)
    if is_training := "history" in metrics:
        sections["training"] = _plot_training_section(metrics)
    return render_page(
        "training.html" if is_training else "validation.html",
        {title: figure for section in sections.values() for title, figure in section.items()},
        titles={anchor: list(section) for anchor, section in sections.items()},
        metrics=metrics,
        tables=tables,
        get_display_name=get_display_name,
        sky=result.simulated.sky,
        configuration=configuration,
    )


def write_validation_files(
    output_directory: Path, result: SuiteResult, configuration: Mapping[str, Any]
) -> Path:
    """Write `VALIDATION_FILES` atomically, log the verdict, and return the report's path."""
    scores_path, report_path = (output_directory / name for name in VALIDATION_FILES)
    write_files_atomically(
        {
            scores_path: json.dumps(result.numbers, indent=1) + "\n",
            report_path: render_validation_report(result, configuration),
        }
    )
    for line in result.numbers["verdict"]["lines"]:
        log.info("%s", line)
    return report_path
