"""The line plots of a validation report. Each needs only the content of ``scores.json``."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from deepsep.report.figures import escape_label, format_integer_ticks, format_log_ticks
from deepsep.validation.checks import COVERAGE_LIMITS, GAUSSIAN_COVERAGE, RESPONSE_TOLERANCE
from deepsep.validation.labels import (
    AXIS_LABELS,
    DISPLAY_UNITS,
    ELL,
    SIGMA,
    TARGET_SYMBOLS,
    UNIT_LABELS,
    get_display_name,
)
from deepsep.validation.task import NOISE_FLOOR
from deepsep.validation.verdict import Metrics

type Rows = Sequence[Mapping[str, Any]]

_BIN_CENTER_LABELS = {
    "by_multipole": f"multipole {ELL}",
    "by_latitude": "Galactic latitude |b| (deg)",
}


def get_column(rows: Rows, key: str) -> np.ndarray:
    """Return the value of `key` in each row, with NaN where it is absent or None."""
    return np.array([row.get(key) for row in rows], float)


def _create_panels(row_count: int, column_count: int, **options: Any) -> tuple[Figure, Any]:
    figure = Figure((11, 0.4 + 2.8 * row_count), layout="constrained")
    return figure, figure.subplots(row_count, column_count, squeeze=False, **options)


def _set_up_x_axis(metrics: Metrics, panel: Axes, axis: str, rows: Rows) -> np.ndarray:
    """Label the x axis of `panel` for the binning `axis`, and return the x value of each row."""
    target = metrics["signal"]
    if axis in _BIN_CENTER_LABELS:
        panel.set_xlabel(_BIN_CENTER_LABELS[axis])
        return (get_column(rows, "low") + get_column(rows, "high")) / 2
    panel.set_xlabel(f"true {TARGET_SYMBOLS[target]} ({UNIT_LABELS[target][0]})")
    if target == "y":
        panel.set_xscale("symlog", linthresh=1, linscale=0.4)
        panel.xaxis.set_major_formatter("{x:g}")
    return DISPLAY_UNITS[target][0] * get_column(rows, "truth")


def _get_line_style(metrics: Metrics, method_name: str) -> dict[str, Any]:
    label = escape_label(get_display_name(method_name))
    if method_name == NOISE_FLOOR:
        return {"color": "k", "linestyle": "--", "label": label}
    color_index = list(metrics["scores"]).index(method_name)
    return {"color": f"C{color_index}", "marker": ".", "label": label}


def plot_residuals(metrics: Metrics) -> Figure:
    """Plot the residual rms at unit response with its scatter, and below it the excess MSE."""
    scale, _ = DISPLAY_UNITS[metrics["signal"]]
    unit, squared_unit = UNIT_LABELS[metrics["signal"]]
    figure, panels = _create_panels(2 if metrics["floor"] else 1, 3)
    for axis, column in zip(AXIS_LABELS, panels.T, strict=True):
        rms_panel, excess_panel = column[0], column[1] if metrics["floor"] else None
        for name, rows in metrics[axis].items():
            x, style = (
                _set_up_x_axis(metrics, rms_panel, axis, rows),
                _get_line_style(metrics, name),
            )
            mse = scale**2 * get_column(rows, "unit_response_mse")
            rms = np.sqrt(mse)
            rms_panel.plot(x, rms, **style)
            factor = 1 + get_column(rows, "mse_scatter") / get_column(rows, "mse").clip(1e-42) / 2
            rms_panel.fill_between(
                x, rms / factor, rms * factor, color=style["color"], alpha=0.12, lw=0
            )
            if excess_panel and name != NOISE_FLOOR:
                excess = mse - scale**2 * get_column(metrics[axis][NOISE_FLOOR], "mse")
                _set_up_x_axis(metrics, excess_panel, axis, rows)
                excess_panel.plot(x, np.where(excess > 0, excess, np.nan), **style)
        rms_panel.set(yscale="log", ylabel=f"residual rms ({unit})")
        if excess_panel:
            excess_panel.set_ylabel(f"excess MSE ({squared_unit})")
            if any(np.isfinite(line.get_ydata()).any() for line in excess_panel.lines):
                excess_panel.set_yscale("log")
    for panel in panels.flat:
        format_log_ticks(panel.yaxis, *panel.get_ylim())
    panels[0, 1].legend(fontsize="small")
    return figure


def plot_coverage(metrics: Metrics) -> Figure:
    """Plot the coverage of the method under test, with the accepted ranges shaded."""
    figure, (panels,) = _create_panels(1, 2, sharey=True)
    for axis, panel in zip(("by_latitude", "by_strength"), panels, strict=True):
        rows = metrics[axis][metrics["subject"]]
        x = _set_up_x_axis(metrics, panel, axis, rows)
        for multiple, expected in GAUSSIAN_COVERAGE.items():
            key = f"within_{multiple}_sigma_percent"
            coverage, error = get_column(rows, key), get_column(rows, key + "_error")
            panel.errorbar(x, coverage, error, fmt=".-", label=f"within {multiple}{SIGMA}")
            panel.axhline(expected, color="k", linewidth=0.6)
            panel.axhspan(*COVERAGE_LIMITS[multiple], color="0.92", zorder=0)
    panels[0].set_ylabel("coverage (%)")
    panels[0].legend(fontsize="small")
    return figure


def plot_bandpower_bias(metrics: Metrics) -> Figure:
    """Plot the bandpower bias before and after correction, and the terms of the correction."""
    figure, ((bias_panel, terms_panel),) = _create_panels(1, 2)
    rows = metrics["bandpowers"]["rows"]
    dominated_rows = [row for row in rows if row["dominated"]] or rows
    before, after, error = (get_column(dominated_rows, key) for key in ("before", "after", "error"))
    ell = _set_up_x_axis(metrics, bias_panel, "by_multipole", dominated_rows)
    bias_panel.plot(ell, before, ".-", color="0.6", label="before correction")
    bias_panel.errorbar(ell, after, error, fmt="o", label="after correction")
    bias_panel.axhline(0, color="k", linewidth=0.6)
    bias_panel.set_ylabel("mean bandpower bias (%)")
    ell = _set_up_x_axis(metrics, terms_panel, "by_multipole", rows)
    transfer_percent = 100 * (get_column(rows, "transfer") - 1)
    terms_panel.plot(ell, transfer_percent, ".-", label="transfer function \N{MINUS SIGN} 1")
    terms_panel.plot(ell, get_column(rows, "noise"), ".-", label="noise bias")
    terms_panel.set_ylabel("correction (% of true bandpower)")
    for panel in (bias_panel, terms_panel):
        panel.legend(fontsize="small")
    return figure


def plot_response(metrics: Metrics) -> Figure:
    """Plot the response by multipole and, for y, by cluster amplitude."""
    figure, (panels,) = _create_panels(1, 1 if metrics["signal"] == "cmb" else 2)
    for name, responses in metrics["response"].items():
        rows, style = responses["by_multipole"], _get_line_style(metrics, name)
        ell = _set_up_x_axis(metrics, panels[0], "by_multipole", rows)
        panels[0].plot(ell, get_column(rows, "response"), **style)
        if rows := responses.get("by_peak"):
            panels[1].semilogx(get_column(rows, "peak"), get_column(rows, "response"), **style)
            panels[1].set_xlabel("peak y of the injected cluster")
    tolerance = RESPONSE_TOLERANCE[metrics["signal"]]
    for panel in panels:
        panel.axhspan(1 - tolerance, 1 + tolerance, color="0.92", zorder=0)
        panel.set_ylabel("response (recovered / injected)")
    panels[0].legend(fontsize="small")
    return figure


def plot_dust_residuals(metrics: Metrics) -> Figure:
    """Plot the dust template fit on the test skies, and the dust correlation of the real maps."""
    scale, unit = DISPLAY_UNITS[metrics["signal"]][0], UNIT_LABELS[metrics["signal"]][0]
    figure, (panels,) = _create_panels(1, 2 if metrics["real"] else 1)
    for name, rows in metrics["by_multipole"].items():
        ell = _set_up_x_axis(metrics, panels[0], "by_multipole", rows)
        rms = scale * np.sqrt(get_column(rows, "dust"))
        panels[0].semilogy(ell, rms, **_get_line_style(metrics, name))
    panels[0].set(ylabel=f"rms of the fitted template ({unit})", title="Test skies")
    panels[0].legend(fontsize="small")
    for name, summary in (metrics["real"] or {}).items():
        panels[1].plot(ell, summary["dust_correlation"], **_get_line_style(metrics, name))
        panels[1].axhline(0, color="k", linewidth=0.6)
        panels[1].set_xlabel(_BIN_CENTER_LABELS["by_multipole"])
        panels[1].set(ylabel="correlation with the template", title="Real maps")
    return figure


def plot_input_statistics(metrics: Metrics) -> Figure:
    """Plot each input channel's robust standard deviation, relative to the training median."""
    figure, ((panel,),) = _create_panels(1, 1)
    statistics = metrics["likeness"]
    channels = np.arange(len(statistics["real"])) + 1
    bounds = (statistics["low"], statistics["high"])
    panel.vlines(channels, *bounds, color="0.8", linewidth=6, label="95 % of the training skies")
    panel.semilogy(channels, statistics["real"], "o", label="real maps")
    format_log_ticks(panel.yaxis, *panel.get_ylim())
    format_integer_ticks(panel.xaxis)
    panel.set(xlabel="input channel", ylabel="robust std / training median")
    panel.legend(fontsize="small")
    return figure
