"""The figures of Pratt et al. (2025), which show residuals as a function of the amplitude of y.

The axes are in scaled y, which is ``y / SCALED_Y_UNIT``.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from deepsep.report.figures import escape_label, format_integer_ticks
from deepsep.report.validation_plots import Rows, get_column
from deepsep.sky.maps import SCALED_Y_UNIT
from deepsep.validation.labels import get_display_name

_UNIT = "2.895 \N{MULTIPLICATION SIGN} 10⁻⁷"


def _create_symlog_panels(panel_count: int) -> tuple[Figure, Any]:
    figure = Figure((11, 3.4), layout="constrained")
    panels = figure.subplots(1, panel_count)
    for panel in panels:
        panel.set_xscale("symlog", linthresh=10)
        panel.xaxis.set_major_formatter("{x:g}")
    panels[0].set_yscale("symlog", linthresh=10)
    panels[0].yaxis.set_major_formatter("{x:g}")
    return figure, panels


def plot_recovery(bins_by_method: Mapping[str, Rows]) -> Figure:
    """Plot figure 5: recovered against true y, with bias, scatter and MSE. The bins are in y."""
    figure, panels = _create_symlog_panels(4)
    for name, rows in bins_by_method.items():
        truth, bias, scatter, mse = (
            get_column(rows, key) / SCALED_Y_UNIT for key in ("truth", "bias", "noise", "mse")
        )
        curves = (truth + bias, bias, scatter, mse / SCALED_Y_UNIT)
        for panel, values in zip(panels, curves, strict=True):
            panel.plot(truth, values, ".-", label=escape_label(get_display_name(name)))
    panels[0].plot(truth, truth, "k", linewidth=0.6)
    panels[1].axhline(0, color="k", linewidth=0.6)
    labels = [f"{quantity} ({_UNIT})" for quantity in ("recovered y", "bias", "scatter")]
    for panel, label in zip(panels, [*labels, f"MSE / ({_UNIT})²"], strict=True):
        panel.set(xlabel=f"true y ({_UNIT})", ylabel=label)
    panels[0].legend(fontsize="small")
    return figure


def plot_superposition_bias(rows: Rows) -> Figure:
    """Plot figure 1: superposed against injected y, with the fractional bias and scatter."""
    figure, panels = _create_symlog_panels(3)
    truth, bias, scatter = (get_column(rows[1:], key) for key in ("truth", "bias", "noise"))
    panels[0].errorbar(truth, truth + bias, scatter, fmt=".")
    panels[0].plot(truth, truth, "k", linewidth=0.6)
    panels[1].plot(truth, 100 * bias / truth, ".-")
    panels[2].plot(truth, 100 * scatter / truth, ".-")
    labels = (f"superposed y ({_UNIT})", "bias (%)", "scatter (%)")
    for panel, label in zip(panels, labels, strict=True):
        panel.axvline(10, color="0.6", linestyle=":")
        panel.set(xlabel=f"injected y ({_UNIT})", ylabel=label)
    return figure


def plot_metrics_by_epoch(candidates: Rows) -> Figure:
    """Plot figure 3: each candidate's metrics by epoch, as the mean and range over folds."""
    figure = Figure((11, 5.5), layout="constrained")
    panels = figure.subplots(2, 3, sharex=True)
    labels = {"error": "mean |residual|", "bias": "bias", "noise": "scatter"}
    for amplitude_class, panel_row in zip(("weak", "strong"), panels, strict=True):
        for (key, label), panel in zip(labels.items(), panel_row, strict=True):
            for candidate in candidates:
                folds = np.ma.masked_invalid(
                    [
                        get_column([epoch[amplitude_class] for epoch in fold], key)
                        for fold in candidate["by_epoch"]
                    ]
                )
                epochs = np.arange(1, folds.shape[1] + 1)
                name = f"{candidate['size']}, y₀ = {candidate['start_threshold']:g}"
                panel.plot(epochs, folds.mean(0), ".-", label=name)
                panel.fill_between(epochs, folds.min(0), folds.max(0), alpha=0.2)
            panel.set(xlabel="epoch", ylabel=f"{label} ({_UNIT})")
            panel.set_title(f"{amplitude_class} pixels", fontsize="medium")
            format_integer_ticks(panel.xaxis)
    panels[0, 0].legend(fontsize="small")
    return figure
