"""The ILC baselines, each tuned on validation skies for its lowest residual."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from deepsep.ilc.nilc import DEFAULT_ILC_BIAS, NilcConfig, compute_needlet_ilc
from deepsep.ilc.pixel import compute_pixel_ilc
from deepsep.sky.maps import LabeledSky, Separation, SkyMaps
from deepsep.sky.signal_free import build_low_foreground_mask
from deepsep.sky.unit_response import compute_moments, compute_unit_response_mse, fit_slope
from deepsep.spectra.bases import analyze_weighted_map, build_basis
from deepsep.validation.task import (
    NILC,
    PIXEL_ILC,
    WIENER_NILC,
    Separator,
    ValidationTask,
    cache_last_sky,
)

# The candidates for tuning: the pixel ILC's sky fraction, and multiples of the default ILC bias.
_SKY_FRACTIONS = {"cmb": (0.75, 0.9, 0.97, 1.0), "y": (1.0,)}
_ILC_BIAS_FACTORS = {"cmb": (1 / 10, 1 / 3, 1, 3), "y": (1 / 3, 1, 3)}

_WIENER_BIN_COUNT = 32


def run_pixel_ilc(task: ValidationTask, sky_fraction: float, sky: SkyMaps) -> Separation:
    """Run the pixel ILC, fitted on the `sky_fraction` of pixels with the faintest foregrounds."""
    sky = sky.smooth_to_fwhm(task.grid.fwhm_arcmin)
    mask = sky.valid if sky_fraction == 1 else build_low_foreground_mask(sky, sky_fraction)
    return compute_pixel_ilc(sky, mask, task.target_sed, target=task.target)


def run_needlet_ilc(task: ValidationTask, config: NilcConfig, sky: SkyMaps) -> Separation:
    """Run the needlet ILC at the task's beam, allowing for the instrument's gain errors."""
    sky = sky.smooth_to_fwhm(task.grid.fwhm_arcmin)
    gain_errors = task.instrument.gain_errors
    return compute_needlet_ilc(
        sky, task.target_sed, target=task.target, config=config, gain_errors=gain_errors
    ).separation


def select_best_separator(
    task: ValidationTask, candidates: Sequence[Separator], skies: Iterable[LabeledSky]
) -> Separator:
    """Select the candidate with the lowest mean residual rms at unit response on `skies`."""
    if len(candidates) == 1:
        return candidates[0]
    moments_by_candidate: list[list[np.ndarray]] = [[] for _ in candidates]
    for labeled_sky in skies:
        mask, true_map = task.compute_score_mask(labeled_sky.sky), labeled_sky.truth
        for separator, moments_by_sky in zip(candidates, moments_by_candidate, strict=True):
            residual = separator(labeled_sky.sky).values - true_map
            moments_by_sky.append(compute_moments(residual[mask], true_map[mask]))
    rms_sums = [
        np.sqrt(compute_unit_response_mse(moments, fit_slope(moments))).sum()
        for moments in (np.reshape(rows, (-1, 3)).T for rows in moments_by_candidate)
    ]
    return candidates[int(np.argmin(np.nan_to_num(rms_sums, nan=np.inf)))]


def fit_wiener_filter(
    task: ValidationTask, separator: Separator, skies: Iterable[LabeledSky]
) -> Separator:
    """Fit a Wiener filter on `skies`, and return `separator` followed by that filter.

    The filter is ``C_l(estimate, truth) / C_l(estimate, estimate)``, measured in 32 bins, clipped
    to [0, 1] and interpolated linearly.
    """
    lmax = task.grid.geometry.lmax
    edges = np.unique(np.linspace(0, lmax + 1, _WIENER_BIN_COUNT + 1).astype(int))
    power_sums = np.zeros((2, len(edges) - 1))
    for labeled_sky in skies:
        sky = labeled_sky.sky
        basis, weights = build_basis(sky.geometry, lmax), task.compute_apodized_mask(sky)
        maps = np.nan_to_num([separator(sky).values, labeled_sky.truth])
        modes, true_modes = (analyze_weighted_map(basis, values, weights) for values in maps)
        powers = [basis.compute_cross_power(modes, other) for other in (true_modes, modes)]
        power_sums += np.add.reduceat(powers, edges[:-1], 1)
    cross_power, auto_power = power_sums
    centers, gains = (
        (edges[1:] + edges[:-1]) / 2,
        (cross_power / auto_power.clip(1e-300)).clip(0, 1),
    )

    def separate_and_filter(sky: SkyMaps) -> Separation:
        separation, geometry = separator(sky), sky.geometry
        inpainted = geometry.inpaint_map(separation.values, sky.valid)
        modes = geometry.analyze_maps(inpainted, geometry.lmax)
        stop_window = 1 - np.interp(np.arange(geometry.lmax + 1), centers, gains)
        removed = geometry.synthesize_maps(geometry.filter_modes(modes, stop_window))
        return replace(separation, values=separation.values - removed)

    return separate_and_filter


def tune_baselines(
    task: ValidationTask, validation_skies: Iterable[LabeledSky], *, include_wiener: bool
) -> dict[str, Separator]:
    """Tune the needlet ILC and the pixel ILC, and return them by name.

    Parameters
    ----------
    include_wiener
        Whether to add a Wiener-filtered needlet ILC. A network without unit response can lower its
        residual by attenuating the signal, so it needs a baseline that does the same.
    """
    skies = list(validation_skies)
    biases = [DEFAULT_ILC_BIAS[task.target] * factor for factor in _ILC_BIAS_FACTORS[task.target]]
    candidates = {
        NILC: [partial(run_needlet_ilc, task, NilcConfig(bias=bias)) for bias in biases],
        PIXEL_ILC: [partial(run_pixel_ilc, task, value) for value in _SKY_FRACTIONS[task.target]],
    }
    baselines = {name: select_best_separator(task, candidates[name], skies) for name in candidates}
    if include_wiener:
        # Both baselines run on each sky in turn, so they can share one needlet ILC.
        baselines[NILC] = cache_last_sky(baselines[NILC])
        baselines[WIENER_NILC] = fit_wiener_filter(task, baselines[NILC], skies)
    return baselines
