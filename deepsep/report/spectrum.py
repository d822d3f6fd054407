"""The HTML report of `deepsep spectrum`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import healpy as hp
import numpy as np
from astropy.table import Table
from matplotlib.figure import Figure

from deepsep.io.reference_spectra import load_planck_bandpowers
from deepsep.report.figures import escape_label
from deepsep.report.render import render_page
from deepsep.sky.geometry import Geometry, require_sphere
from deepsep.sky.plane import Plane
from deepsep.spectra.bandpowers import Bandpowers

_MAX_PLOTTED_WINDOW_COUNT = 100
_MIN_LOG_SCALE_RANGE = 50
_MULTIPOLE_LABEL = r"Multipole $\ell$"

_COLUMN_LABELS = {
    "D_ell": "Bandpower",
    "D_ell_error": "Standard deviation",
    "D_ell_theory": "Binned theory",
    "D_ell_uncorrected": "Uncorrected",
    "D_ell_noise": "Noise bias",
    "factor": "Correction factor (dimensionless)",
}


def _plot_bandpowers(
    table: Table, theory: np.ndarray | None, comparisons: Mapping[str, Table]
) -> Figure:
    """Plot the bandpowers and, if there is a `theory`, their fractional residuals below them."""
    figure = Figure((11, 4.2 if theory is None else 6), layout="constrained")
    heights = [1] if theory is None else [2.2, 1]
    axes = figure.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    spectrum_axes, bottom_axes = axes[0], axes[-1]
    is_cmb, lmax = table.meta["signal"] == "cmb", table["ell_max"][-1]
    ell_offset = table["ell_max"][0] / 10  # between the series, so that error bars do not overlap
    for index, (label, series) in enumerate({"This run": table, **comparisons}.items()):
        rows = series[series["ell_min"] <= lmax]
        ell = np.array(rows["ell_min"] + rows["ell_max"]) / 2 + index * ell_offset
        d_ell, error = np.array(rows["D_ell"]), np.array(rows["D_ell_error"])
        style = {"fmt": "o", "markersize": 4, "color": f"C{index}", "zorder": 3}
        spectrum_axes.errorbar(ell, d_ell, error, label=escape_label(label), **style)
        if theory is not None and "D_ell_theory" in rows.colnames:
            expected = np.array(rows["D_ell_theory"]).clip(1e-300)
            bottom_axes.errorbar(ell, 100 * (d_ell / expected - 1), 100 * error / expected, **style)
    if is_cmb:
        planck = load_planck_bandpowers()
        ell, d_ell, error = planck[:, planck[0] <= lmax]
        style = {"fmt": "s", "markersize": 3, "color": "0.5"}
        spectrum_axes.errorbar(ell - ell_offset, d_ell, error, label="Planck 2018", **style)
    if theory is not None:
        d_ell = theory[2 : lmax + 1]
        spectrum_axes.plot(np.arange(len(d_ell)) + 2, d_ell, "k", linewidth=0.8, label="Theory")
        bottom_axes.axhline(0, color="k", linewidth=0.8)
        bottom_axes.set_ylabel(r"$D_\ell\,/\,D_\ell^\mathrm{theory} - 1$ (%)")
    if 0 < _MIN_LOG_SCALE_RANGE * table["D_ell"].min() < table["D_ell"].max():
        spectrum_axes.set_yscale("log")
    spectrum_axes.set_ylabel(
        r"$D_\ell = \ell(\ell+1)\,C_\ell^{TT}/2\pi$ (µK²)"
        if is_cmb
        else r"$D_\ell = \ell(\ell+1)\,C_\ell^{yy}/2\pi$ (dimensionless)"
    )
    bottom_axes.set_xlabel(_MULTIPOLE_LABEL)
    spectrum_axes.legend()
    return figure


def _plot_windows(windows: np.ndarray, lmax: int, *, ell_step: int) -> Figure:
    """Plot the window functions, averaged over `ell_step` multipoles."""
    figure = Figure((11, 2.4))
    figure.subplots_adjust(0.08, 0.2, 0.99, 0.97)
    axes = figure.subplots()
    plotted = windows[:: 1 + len(windows) // _MAX_PLOTTED_WINDOW_COUNT, : lmax + 40]
    starts = np.arange(0, plotted.shape[1], ell_step)
    means = np.add.reduceat(plotted, starts, 1).T / ell_step
    axes.plot(starts + (ell_step - 1) / 2, means, linewidth=0.8)
    axes.set(xlabel=_MULTIPOLE_LABEL, ylabel=r"$F_{b\ell}$ (dimensionless)")
    return figure


def _plot_weights(weights: np.ndarray, geometry: Geometry) -> Figure:
    """Plot the weights as an image, or in the Mollweide projection of the map's own frame."""
    figure = Figure((7, 4), layout="compressed")
    axes = figure.subplots()
    style: dict[str, Any] = {"origin": "lower", "vmin": 0, "vmax": 1}
    if isinstance(geometry, Plane):
        height, width = np.degrees(geometry.extent_radians) / 2
        image = axes.imshow(
            weights / weights.max(), extent=(-width, width, -height, height), **style
        )
        axes.set(xlabel="Offset along x (deg)", ylabel="Offset along y (deg)")
    else:
        projector = hp.projector.MollweideProj(xsize=800)
        to_pixel = partial(hp.vec2pix, require_sphere(geometry).nside)
        projected = projector.projmap(weights / weights.max(), to_pixel)
        image = axes.imshow(projected, extent=(180, -180, -1, 1), aspect=90, **style)
        latitudes = np.arange(-60, 61, 30)
        axes.set_yticks(projector.ang2xy(0 * latitudes, latitudes, lonlat=True)[1], latitudes)
        axes.set(xlabel="Longitude at the equator (deg)", ylabel="Latitude (deg)")
        axes.set_xticks(range(-180, 181, 60))
    figure.colorbar(image, label="Weight / maximum weight")
    return figure


def render_spectrum_report(
    result: Bandpowers,
    geometry: Geometry,
    theory: np.ndarray | None,
    comparisons: Mapping[str, Table],
) -> str:
    """Render the report as one self-contained HTML page.

    Parameters
    ----------
    geometry
        The pixelization of ``result.weights``.
    theory
        The unbinned theory D_l from l = 0 on.
    comparisons
        The bandpower tables of earlier runs, by legend label.
    """
    table = result.table
    # An image has Fourier modes only at some multipoles, so its windows are averaged in l.
    ell_step = max(1, int(table["ell_max"][0]) // 4) if isinstance(geometry, Plane) else 1
    figures = {
        "Bandpowers": _plot_bandpowers(table, theory, comparisons),
        "Bandpower window functions": _plot_windows(
            result.windows, table["ell_max"][-1], ell_step=ell_step
        ),
        "Pixel weights": _plot_weights(result.weights, geometry),
    }
    return render_page(
        "spectrum.html",
        figures,
        meta=table.meta,
        labels={name: label for name, label in _COLUMN_LABELS.items() if name in table.colnames},
        rows=[dict(row) for row in table],
    )
