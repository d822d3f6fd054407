"""The HTML report of `deepsep clusters`."""

from typing import Any

import numpy as np
from astropy.table import Table
from matplotlib.figure import Figure

from deepsep.report.render import render_page

_MAX_LISTED_ROW_COUNT = 100
_MAP_LABELS = {"": "primary map", "compare_": "comparison map"}  # by column prefix
_COLUMN_LABELS = {
    "y5r500": "Y, profile fit",
    "y_aperture": "Y, aperture",
    "compare_y5r500": "Y, comparison map",
    "catalog_y5r500": "Y, catalogue",
}
_REFERENCE_LABELS = {"compare_y5r500": "comparison map", "catalog_y5r500": "catalogue"}


def _format_y_label(origin: str) -> str:
    return f"$Y_{{5R500}}$, {origin} (10⁻³ arcmin²)"


def _plot_y_comparison(table: Table, reference_columns: list[str]) -> Figure:
    """Plot the fitted Y against each of `reference_columns`, with the identity line."""
    figure = Figure((5.5 * len(reference_columns), 5), layout="constrained")
    panels = figure.subplots(1, len(reference_columns), squeeze=False)[0]
    is_unflagged = table["flags"] == "ok"
    y, y_error = (1e3 * np.array(table[name]) for name in ("y5r500", "y5r500_error"))
    for axes, column in zip(panels, reference_columns, strict=True):
        x, x_error = (1e3 * np.array(table[name]) for name in (column, f"{column}_error"))
        for label, rows, zorder in (("Unflagged", is_unflagged, 3), ("Flagged", ~is_unflagged, 2)):
            style = {"fmt": ".", "elinewidth": 0.4, "label": label, "zorder": zorder}
            axes.errorbar(x[rows], y[rows], y_error[rows], np.abs(x_error[rows]), **style)
        plotted = np.array([x, y])[:, np.isfinite(x + y)]
        limits = [min(0, 1.5 * plotted.min()), 1.5 * np.abs(plotted).max() + 0.1]
        axes.set_xscale("asinh", linear_width=2)
        axes.set_yscale("asinh", linear_width=2)
        axes.plot(limits, limits, "k", linewidth=0.6)
        axes.set(xlim=limits, xlabel=_format_y_label(_REFERENCE_LABELS[column]))
        axes.set(ylim=limits, ylabel=_format_y_label(_MAP_LABELS[""]))
        axes.legend()
    return figure


def _plot_stacks(meta: dict[str, Any], map_labels: dict[str, str]) -> Figure:
    """Plot the radial profile of each stack, and its signal-to-noise ratio."""
    figure = Figure((11, 3.8), layout="constrained")
    profile_axes, snr_axes = figure.subplots(1, 2)
    for (prefix, map_label), linestyle in zip(map_labels.items(), ("-", "--"), strict=False):
        radii = meta[prefix + "ring_arcmin"]
        for index, stack in enumerate(meta[prefix + "stacks"]):
            profile, style = stack["profile"], {"color": f"C{index}", "linestyle": linestyle}
            label = f"{stack['name']}, {map_label}" if len(map_labels) > 1 else stack["name"]
            mean, noise = 1e6 * np.array([profile["mean"], profile["noise"]])
            profile_axes.errorbar(radii, mean, noise, label=label, **style)
            snr_axes.plot(radii, profile["signal_to_noise"], **style)
    radius_label = "Angular radius (arcmin)"
    profile_axes.set(xlabel=radius_label, ylabel="Mean Compton $y$ (10⁻⁶)")
    snr_axes.set(xlabel=radius_label, ylabel="Signal-to-noise ratio per ring")
    profile_axes.legend(fontsize="small")
    return figure


def render_clusters_report(table: Table) -> str:
    """Render the table of `deepsep.measure_clusters` as one self-contained HTML page."""
    map_labels = {
        prefix: label for prefix, label in _MAP_LABELS.items() if prefix + "map" in table.meta
    }
    reference_columns = [
        name
        for name in _REFERENCE_LABELS
        if name in table.colnames and np.isfinite(table[name] + table["y5r500"]).any()
    ]
    figures = {}
    if reference_columns:
        figures["Comparison of integrated Y"] = _plot_y_comparison(table, reference_columns)
    if table.meta["stacks"]:
        figures["Stacked radial profiles"] = _plot_stacks(table.meta, map_labels)
    measured = table[np.isfinite(table["y_aperture"])]
    errors = np.array(measured["y_aperture_error"]).clip(1e-12)
    order = np.argsort(-np.array(measured["y_aperture"]) / errors)
    return render_page(
        "clusters.html",
        figures,
        meta=table.meta,
        map_labels=map_labels,
        columns={name: label for name, label in _COLUMN_LABELS.items() if name in table.colnames},
        rows=[dict(row) for row in measured[order[:_MAX_LISTED_ROW_COUNT]]],
        measured_count=len(measured),
        row_count=len(table),
    )
