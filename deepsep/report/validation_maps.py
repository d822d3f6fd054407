"""The map figures of a validation report."""

from functools import partial

import numpy as np
from matplotlib.figure import Figure

from deepsep.report.figures import MapPanels
from deepsep.sky.maps import TargetComponent
from deepsep.sky.pixels import compute_robust_std
from deepsep.validation.labels import (
    DISPLAY_UNITS,
    SIGMA,
    TARGET_SYMBOLS,
    UNIT_LABELS,
    get_display_name,
)
from deepsep.validation.scores import compute_residual
from deepsep.validation.suite import SuiteResult
from deepsep.validation.task import NILC


def _format_colorbar_label(target: TargetComponent) -> str:
    return f"{TARGET_SYMBOLS[target]} ({UNIT_LABELS[target][0]})"


def plot_simulated_maps(result: SuiteResult) -> dict[str, Figure]:
    """Plot the maps, residuals and predicted uncertainty of the first test sky, keyed by title."""
    target, tested_name = result.task.target, result.numbers["subject"]
    sky, separations = result.simulated
    scale, mask = DISPLAY_UNITS[target][0], result.task.compute_score_mask(sky)
    build_panels = partial(MapPanels, sky.geometry, _format_colorbar_label(target))
    nan_where_invalid = np.where(sky.valid, 0, np.nan)
    true_map = scale * result.first_test_sky.truth + nan_where_invalid
    true_map -= np.nanmean(true_map)
    residuals = {
        get_display_name(name): compute_residual(scale * separation.values, true_map, mask)
        for name, separation in separations.items()
    }
    min_rms = min(np.std(residual[mask]) for residual in residuals.values())
    if target == "cmb":
        band_index = np.argmin(np.std(sky.uk_cmb, axis=1))
        band_map = sky.uk_cmb[band_index] - np.median(sky.uk_cmb[band_index]) + nan_where_invalid
        maps = {f"Cleanest band ({sky.bands[band_index]})": band_map}
        limit = 3.5 * np.nanstd(true_map)
        residual_figure = build_panels(residuals).plot_symlog(linear_threshold=min_rms)
    else:
        maps = {NILC: scale * separations[NILC].values}
        limit = 6 * min_rms
        residual_figure = build_panels(residuals).plot_linear(limit=4 * min_rms)
    tested = separations[tested_name]
    maps |= {"Truth": true_map, tested_name: scale * tested.values}
    figures = {
        "Maps of the first test sky": build_panels(maps).plot_linear(limit=limit),
        "Residual maps (estimate minus truth)": residual_figure,
    }
    if tested.sigma is not None:
        sigmas = {"Total": tested.sigma}
        if tested.sigma_noise is not None and tested.sigma_model is not None:
            sigmas |= {"Noise (aleatoric)": tested.sigma_noise}
            sigmas |= {"Model (epistemic)": tested.sigma_model}
        scaled_sigmas = {title: scale * sigma for title, sigma in sigmas.items()}
        panels = MapPanels(sky.geometry, f"{SIGMA} ({UNIT_LABELS[target][0]})", scaled_sigmas)
        figures[f"Predicted uncertainty {SIGMA}"] = panels.plot_log()
    return figures


def plot_real_maps(result: SuiteResult) -> dict[str, Figure]:
    """Plot each method's map of the first real sky, if there is one, keyed by title."""
    if result.real is None:
        return {}
    (sky, separations), target = result.real, result.task.target
    scale = DISPLAY_UNITS[target][0]
    maps = {name: scale * separation.values for name, separation in separations.items()}
    limit = (3.5 if target == "cmb" else 6) * compute_robust_std(maps[NILC][sky.valid])
    panels = MapPanels(sky.geometry, _format_colorbar_label(target), maps)
    return {"Maps of the real sky": panels.plot_linear(limit=limit)}
