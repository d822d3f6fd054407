"""The response of a method to injected signals: overall, by multipole and by cluster amplitude."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from deepsep.sky.beams import ARCMIN
from deepsep.sky.maps import Separation, SkyMaps
from deepsep.sky.pressure import UNIVERSAL_PROFILE, PressureProfile, compute_profile_transform
from deepsep.sky.sampling_error import Estimate, Estimates, estimate_ratio
from deepsep.validation.injected_signals import (
    ALTERNATIVE_PROFILE,
    draw_alternative_cmb,
    draw_gaussian_clusters,
    draw_gaussian_signal,
    draw_source_pixels,
    inject_signal,
    query_valid_disc,
    render_sources,
)
from deepsep.validation.labels import format_bin
from deepsep.validation.scores import fit_response, measure_response
from deepsep.validation.task import BinnedPower, Separator, ValidationTask

CLUSTER_PEAKS_Y = (2e-6, 1e-5, 5e-5, 2e-4)

_Y_PER_UK = 3e-8  # scales the Gaussian signal to about the rms of the y sky
_CLUSTERS_PER_INJECTION = 12
_THETA500_FWHMS = 0.6
_FIT_RADIUS_FWHMS = 3


class InjectionBackground(NamedTuple):
    """A sky that receives injected signals, and each method's result on it without injection."""

    sky: SkyMaps
    results: Mapping[str, Separation]


class ClusterInjection(NamedTuple):
    """Injected clusters, and a method's result on the sky that contains them.

    `pixels` and `y5r500` (the true Y in arcmin^2) have one entry per cluster.
    """

    pixels: np.ndarray
    theta500_arcmin: float
    y5r500: np.ndarray
    injected_map: np.ndarray
    separation: Separation


def measure_overall_responses(
    task: ValidationTask,
    separators: Mapping[str, Separator],
    background: InjectionBackground,
    rng: np.random.Generator,
    *,
    include_gain_errors: bool = True,
) -> dict[str, dict[str, float]]:
    """Measure each method's response to one injected signal, over the score mask.

    Returns
    -------
    dict
        By method name, ``response`` and, if `include_gain_errors`, ``response_with_gain_errors``,
        for which the signal's SED is multiplied by one draw of the instrument's gain errors.
    """
    sky, mask = background.sky, task.compute_score_mask(background.sky)
    draw_signal = draw_gaussian_signal if task.target == "cmb" else draw_gaussian_clusters
    injected_map = draw_signal(sky.grid, rng).astype(float)
    gains = rng.normal(1, task.instrument.gain_errors)
    seds = {"response": task.target_sed}
    if include_gain_errors:
        seds["response_with_gain_errors"] = gains * task.target_sed
    responses: dict[str, dict[str, float]] = {name: {} for name in separators}
    for key, sed in seds.items():
        perturbed_sky = inject_signal(sky, injected_map, sed)
        for name, separator in separators.items():
            change = separator(perturbed_sky).values - background.results[name].values
            responses[name][key] = fit_response(injected_map, change, mask)
    return responses


def _estimate_response_by_multipole(
    task: ValidationTask,
    separator: Separator,
    name: str,
    backgrounds: Sequence[InjectionBackground],
) -> dict[tuple[int, int], Estimate]:
    """Estimate the response to a Gaussian field by ``(low, high)``; a background is one sample."""
    rng, powers = np.random.default_rng(1), []
    for sky, results in backgrounds:
        injected_map = draw_gaussian_signal(sky.grid, rng) * (
            _Y_PER_UK if task.target == "y" else 1
        )
        power = BinnedPower(task, sky)
        perturbed = separator(inject_signal(sky, injected_map, task.target_sed))
        injected_modes = power.compute_modes(injected_map)
        change_modes = power.compute_modes(perturbed.values - results[name].values)
        cross_power = power.compute_cross_power(change_modes, injected_modes)
        powers.append([cross_power, power.compute_auto_power(injected_modes)])
    bins = zip(itertools.pairwise(task.multipole_edges), np.transpose(powers), strict=True)
    return {edges: estimate_ratio(cross, auto) for edges, (cross, auto) in bins if auto.any()}


def _estimate_shifted_cosmology_response(
    task: ValidationTask,
    separator: Separator,
    name: str,
    backgrounds: Sequence[InjectionBackground],
) -> Estimate:
    rng, responses = np.random.default_rng(2), []
    for sky, results in backgrounds:
        injected_map, mask = draw_alternative_cmb(sky.grid, rng), task.compute_score_mask(sky)
        responses.append(measure_response(separator, sky, results[name], injected_map, mask=mask))
    return estimate_ratio(responses, 1)


def inject_clusters(
    task: ValidationTask,
    separator: Separator,
    sky: SkyMaps,
    peak_y: float,
    rng: np.random.Generator,
    profile: PressureProfile = UNIVERSAL_PROFILE,
) -> ClusterInjection:
    """Inject well-separated clusters with the beam-convolved peak `peak_y`, and run `separator`."""
    geometry, theta500_arcmin = sky.geometry, _THETA500_FWHMS * task.grid.fwhm_arcmin
    pixels = draw_source_pixels(sky, task.compute_apodized_mask(sky), _CLUSTERS_PER_INJECTION, rng)
    ell = np.arange(geometry.lmax + 1)
    transform = compute_profile_transform(ell * theta500_arcmin * ARCMIN, profile)
    peak_per_flux = render_sources(sky.grid, pixels[:1], np.ones(1), transform).max()
    fluxes = np.full(len(pixels), peak_y / peak_per_flux)
    injected_map = render_sources(sky.grid, pixels, fluxes, transform)
    y5r500 = fluxes * geometry.compute_pixel_areas(pixels) / geometry.pixel_sr / ARCMIN**2
    separation = separator(inject_signal(sky, injected_map, task.target_sed))
    return ClusterInjection(pixels, theta500_arcmin, y5r500, injected_map, separation)


def _measure_cluster_responses(
    task: ValidationTask,
    separator: Separator,
    name: str,
    backgrounds: Sequence[InjectionBackground],
    peaks_y: Sequence[float],
    profile: PressureProfile,
) -> dict[float, list[float]]:
    """Measure each cluster's response by peak y, with one injection per entry of `peaks_y`."""
    rng, responses = np.random.default_rng(3), defaultdict[float, list[float]](list)
    for peak_y, (sky, results) in zip(peaks_y, itertools.cycle(backgrounds)):
        injection = inject_clusters(task, separator, sky, peak_y, rng, profile)
        change = injection.separation.values - results[name].values
        discs = (query_valid_disc(sky, pixel, _FIT_RADIUS_FWHMS) for pixel in injection.pixels)
        responses[peak_y] += [fit_response(injection.injected_map, change, disc) for disc in discs]
    return responses


def _measure_method_responses(
    task: ValidationTask,
    separator: Separator,
    name: str,
    backgrounds: Sequence[InjectionBackground],
) -> tuple[dict[str, Any], dict[str, Estimate]]:
    """Return one method's entry of ``response`` in ``scores.json``, and its labeled estimates."""
    by_multipole = _estimate_response_by_multipole(task, separator, name, backgrounds)
    estimates = {
        format_bin(task.target, "by_multipole", *edges): estimate
        for edges, estimate in by_multipole.items()
    }
    summary: dict[str, Any] = {
        "by_multipole": [
            {"low": low, "high": high, "response": estimate.value, "error": estimate.error}
            for (low, high), estimate in by_multipole.items()
        ]
    }
    if task.target == "cmb":
        estimate = _estimate_shifted_cosmology_response(task, separator, name, backgrounds)
        summary["other_cosmology"], estimates["the shifted cosmology"] = estimate.value, estimate
        return summary, estimates

    measure_clusters = partial(_measure_cluster_responses, task, separator, name, backgrounds)
    peaks_y = CLUSTER_PEAKS_Y * math.ceil(len(backgrounds) / len(CLUSTER_PEAKS_Y))
    summary["by_peak"] = []
    for peak_y, responses in measure_clusters(peaks_y, UNIVERSAL_PROFILE).items():
        estimates[f"clusters of peak y = {peak_y:g}"] = estimate = estimate_ratio(responses, 1)
        summary["by_peak"].append({"peak": peak_y, "response": estimate.value})
    responses_by_peak = measure_clusters(CLUSTER_PEAKS_Y[1:3], ALTERNATIVE_PROFILE)
    estimate = estimate_ratio(np.concatenate(list(responses_by_peak.values())), 1)
    summary["other_profile"] = estimate.value
    return summary, estimates | {"the alternative pressure profile": estimate}


def measure_responses(
    task: ValidationTask,
    separators: Mapping[str, Separator],
    backgrounds: Sequence[InjectionBackground],
) -> tuple[dict[str, Any], Estimates]:
    """Measure each method's response by multipole, and to signals unlike those of training.

    Parameters
    ----------
    separators
        The method under test, then the baselines.
    backgrounds
        Each entry gets an independent injected signal, so a sky may be repeated.

    Returns
    -------
    summary : dict
        The ``response`` entry of ``scores.json``.
    estimates : Estimates
        The responses of the method under test.
    """
    measurements = {
        name: _measure_method_responses(task, separator, name, backgrounds)
        for name, separator in separators.items()
    }
    _, estimates = next(iter(measurements.values()))
    return {name: summary for name, (summary, _) in measurements.items()}, {"response": estimates}
