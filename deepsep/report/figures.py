"""Plotting helpers that several reports share: map panels, tick labels and the learning curve."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import healpy as hp
import numpy as np
from matplotlib import colormaps, colors, ticker
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from deepsep.sky.geometry import Geometry, require_sphere
from deepsep.sky.plane import Plane


def escape_label(text: str) -> str:
    """Escape user text: Matplotlib parses ``$`` as mathtext and hides labels that start ``_``."""
    return text.replace("$", r"\$").lstrip("_")


def format_log_ticks(axis: Axis, low: float, high: float) -> None:
    """Label a logarithmic axis in decimal notation, including minor ticks if its range is small."""
    leading_digits = "23456789" if high < 8 * low else "25" if high < 100 * low else ""
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in leading_digits else "")


def format_integer_ticks(axis: Axis) -> None:
    """Restrict the ticks of `axis` to integers."""
    axis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))


@dataclass(frozen=True)
class MapPanels:
    """Maps side by side with one color bar. HEALPix maps use the Mollweide projection.

    Attributes
    ----------
    geometry
        The pixelization of every map.
    unit
        The label of the color bar.
    maps
        Arrays of shape ``(pixel_count,)`` by panel title. NaN is drawn gray.
    """

    geometry: Geometry
    unit: str
    maps: Mapping[str, np.ndarray]

    def _project_map(self, values: np.ndarray) -> np.ndarray:
        if isinstance(self.geometry, Plane):
            return self.geometry.to_image(values.ravel())
        to_pixel = partial(hp.vec2pix, require_sphere(self.geometry).nside)
        return hp.projector.MollweideProj(xsize=800).projmap(values.astype(float), to_pixel)

    def _set_up_axes(self, panels: np.ndarray) -> tuple[float, float, float, float] | None:
        """Label flat maps by the offset from their center in degrees, and return their extent."""
        if not isinstance(self.geometry, Plane):
            for panel in panels.flat:
                panel.set_axis_off()
            return None
        for panel in panels.flat:
            panel.set(xlabel="horizontal offset (deg)", ylabel="vertical offset (deg)")
            panel.label_outer()
        half_height, half_width = np.multiply(self.geometry.shape, self.geometry.step_arcmin) / 120
        return -half_width, half_width, -half_height, half_height

    def _plot_panels(self, norm: colors.Normalize, colormap: str) -> Figure:
        panel_count = len(self.maps)
        if isinstance(self.geometry, Plane):
            side = 10 / max(3, panel_count)
            figure = Figure((1 + panel_count * side, 0.5 + side), layout="constrained")
            panels = figure.subplots(1, panel_count, squeeze=False)
        else:
            column_count = 2 if panel_count == 4 else min(3, panel_count)
            row_count, width = -(-panel_count // column_count), 11 if panel_count > 1 else 6
            height = row_count * (0.4 + 5.2 / max(2, column_count))
            figure = Figure((width, height), layout="constrained")
            panels = figure.subplots(row_count, column_count, squeeze=False)
        extent = self._set_up_axes(panels)
        for panel, (title, values) in zip(panels.flat, self.maps.items(), strict=False):
            image = self._project_map(values)
            # A gray backdrop for invalid pixels. healpy sets those outside the ellipse to -inf.
            backdrop = np.where(np.isinf(image), np.nan, 0.0)
            panel.imshow(
                backdrop, cmap=colors.ListedColormap(["0.8"]), origin="lower", extent=extent
            )
            mappable = panel.imshow(
                image, norm=norm, cmap=colormaps[colormap], origin="lower", extent=extent
            )
            panel.set_title(escape_label(title))
        colorbar = figure.colorbar(
            mappable, ax=panels, label=self.unit, shrink=0.85, pad=0.02, format="%g"
        )
        if isinstance(norm, colors.LogNorm):
            format_log_ticks(colorbar.ax.yaxis, norm.inverse(0), norm.inverse(1))
        return figure

    def plot_linear(self, *, limit: float) -> Figure:
        """Plot on a linear scale from ``-limit`` to ``limit``."""
        return self._plot_panels(colors.Normalize(-limit, limit), "RdBu_r")

    def plot_symlog(self, *, linear_threshold: float) -> Figure:
        """Plot on a scale that is linear up to about `linear_threshold`, then spans two decades."""
        decade = 10.0 ** round(np.log10(max(linear_threshold, 1e-6)))
        return self._plot_panels(
            colors.SymLogNorm(decade, vmin=-100 * decade, vmax=100 * decade), "RdBu_r"
        )

    def plot_fractions(self) -> Figure:
        """Plot on a linear scale from 0 to 1."""
        return self._plot_panels(colors.Normalize(0, 1), "viridis")

    def plot_log(self) -> Figure:
        """Plot positive maps on a logarithmic scale that spans the central 99 % of the values."""
        low, high = np.nanpercentile(list(self.maps.values()), [0.5, 99.5]).clip(1e-6)
        return self._plot_panels(colors.LogNorm(low, max(high, 3 * low)), "viridis")


def plot_learning_curve(history: Sequence[tuple[float, ...]]) -> Figure:
    """Plot `history`, which holds ``(training loss, validation loss)`` for each epoch."""
    figure = Figure((7, 3.2), layout="constrained")
    panel = figure.subplots()
    panel.plot(range(1, len(history) + 1), history, marker=".", label=["training", "validation"])
    panel.set(xlabel="epoch", ylabel="loss (dimensionless)")
    format_integer_ticks(panel.xaxis)
    panel.legend()
    return figure
