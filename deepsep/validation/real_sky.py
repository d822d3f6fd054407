"""Statistics of a method on real maps, and the ranking of simulations against them.

The ranking follows section 5.1 of Petroff et al. (2020).
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from deepsep.methods.ood import compute_ood_score
from deepsep.sky.maps import LabeledSky, Separation, SkyMaps
from deepsep.spectra.bases import build_basis
from deepsep.validation.comparison import compute_abs_latitudes_deg, compute_dust_template
from deepsep.validation.injection import InjectionBackground
from deepsep.validation.task import LATITUDE_EDGES_DEG, BinnedPower, MethodUnderTest, ValidationTask

# Maps a realization index and a real sky to a simulated sky at the same position.
type SkySimulation = Callable[[int, SkyMaps], LabeledSky]

# In order of precedence: the two metrics of Petroff et al., then one that needs no network output.
DISTANCE_METRICS = ("residual", "sigma", "inputs")

_MIN_PIXELS_PER_LATITUDE_BIN = 21


def _subtract_reference(
    separation: Separation, reference_map: np.ndarray, mask: np.ndarray
) -> np.ndarray:
    """Subtract `reference_map`, then the monopole and (on the sphere) dipole fitted in `mask`."""
    difference = separation.values - reference_map
    weights = (mask & ~np.isnan(difference)).astype(float)
    basis = build_basis(separation.grid.geometry, 1)
    return difference - basis.fit_offset(np.nan_to_num(difference), weights)


def summarize_real_sky(
    task: ValidationTask,
    backgrounds: Sequence[InjectionBackground],
    reference_maps: Sequence[np.ndarray] | None,
) -> dict[str, dict[str, Any]]:
    """Build the ``real`` entry of ``scores.json`` from the real skies and their results.

    Returns
    -------
    dict
        By method name: the correlation coefficient with the dust template in each multipole bin,
        the median predicted sigma, and the rms difference from `reference_maps`. The last two are
        in the score mask, and None if unavailable.
    """
    summaries: dict[str, dict[str, Any]] = {}
    masks_and_powers = [
        (task.compute_score_mask(sky), BinnedPower(task, sky)) for sky, _ in backgrounds
    ]
    for name in backgrounds[0].results:
        power_sums, squares, sigmas = np.zeros((3, len(task.multipole_edges) - 1)), [], []
        for index, (sky, results) in enumerate(backgrounds):
            (mask, power), separation = masks_and_powers[index], results[name]
            modes = power.compute_modes(separation.values)
            dust_modes = power.compute_modes(compute_dust_template(task, sky, separation.values))
            mode_pairs = [(modes, dust_modes), (modes, modes), (dust_modes, dust_modes)]
            power_sums += [power.compute_cross_power(*pair) for pair in mode_pairs]
            if reference_maps is not None:
                difference = _subtract_reference(separation, reference_maps[index], mask)
                squares.append(difference[mask] ** 2)
            if separation.sigma is not None:
                sigmas.append(separation.sigma.ravel()[mask])
        cross_power, map_power, dust_power = power_sums
        correlation = cross_power / np.sqrt(map_power * dust_power).clip(1e-300)
        summaries[name] = {
            "dust_correlation": correlation.tolist(),
            "median_sigma": np.median(np.concatenate(sigmas)) if sigmas else None,
            "rms_from_reference": np.nanmean(np.concatenate(squares)) ** 0.5 if squares else None,
        }
    return summaries


def summarize_ood_score(
    separations: Sequence[Separation], training_statistics: Sequence[Sequence[float]]
) -> dict[str, Any] | None:
    """Build the ``likeness`` entry of ``scores.json``, or return None if there is no OOD score.

    Returns
    -------
    dict or None
        The OOD score ``factor`` and its threshold ``limit``. For each input channel, relative to
        the training median: the statistic of the ``real`` maps, and the 2.5th and 97.5th
        percentiles ``low`` and ``high`` of the training skies.
    """
    score = compute_ood_score(separations, training_statistics)
    if score is None:
        return None
    statistics = [s.input_statistics for s in separations if s.input_statistics is not None]
    training_median = np.median(training_statistics, axis=0)
    low, high = np.percentile(training_statistics, [2.5, 97.5], axis=0) / training_median
    real = np.median(np.concatenate(statistics), axis=0) / training_median
    channels = {"real": real.tolist(), "low": low.tolist(), "high": high.tolist()}
    return {"factor": score.ratio, "limit": score.threshold} | channels


def _compute_summary_statistics(
    task: ValidationTask, sky: SkyMaps, separation: Separation, reference_map: np.ndarray | None
) -> dict[str, np.ndarray]:
    """Compute a positive vector for each available distance metric, and the residual ``map``."""
    latitudes = compute_abs_latitudes_deg(sky)

    def compute_latitude_medians(values: np.ndarray) -> list[float]:
        valid = sky.valid & ~np.isnan(values)
        masks = (
            valid & (low <= latitudes) & (latitudes < high)
            for low, high in itertools.pairwise(LATITUDE_EDGES_DEG)
        )
        return [
            np.median(np.abs(values[mask]))
            if mask.sum() >= _MIN_PIXELS_PER_LATITUDE_BIN
            else np.nan
            for mask in masks
        ]

    statistics = {}
    if reference_map is not None:
        power = BinnedPower(task, sky)
        residual = _subtract_reference(separation, reference_map, task.compute_score_mask(sky))
        multipole_rms = np.sqrt(power.compute_auto_power(power.compute_modes(residual)))
        statistics["residual"] = np.append(compute_latitude_medians(residual), multipole_rms)
        statistics["map"] = residual * (power.weights > 0)
    if separation.sigma is not None:
        statistics["sigma"] = np.array(compute_latitude_medians(separation.sigma.ravel()))
    if separation.input_statistics is not None and len(separation.input_statistics):
        statistics["inputs"] = np.median(separation.input_statistics, axis=0)
    return statistics


def _compute_distances(
    real: Mapping[str, np.ndarray], simulated: Mapping[str, np.ndarray]
) -> dict[str, float]:
    """Compute each metric's rms of ``ln(simulated / real)``, and the residuals' correlation."""
    distances = {}
    for metric in DISTANCE_METRICS:
        if metric in real and metric in simulated:
            is_positive = (real[metric] > 0) & (simulated[metric] > 0)
            if is_positive.any():
                log_ratios = np.log(simulated[metric][is_positive] / real[metric][is_positive])
                distances[metric] = float(np.sqrt(np.mean(log_ratios**2)))
    if "map" in real and real["map"].shape == simulated["map"].shape:
        maps = np.nan_to_num([real["map"], simulated["map"]])
        distances["correlation"] = float(maps[0] @ maps[1] / np.linalg.norm(maps, axis=1).prod())
    return distances


def rank_simulations(
    task: ValidationTask,
    method: MethodUnderTest,
    backgrounds: Sequence[InjectionBackground],
    reference_maps: Sequence[np.ndarray] | None,
    simulations: Mapping[str, SkySimulation],
    sky_count: int,
) -> dict[str, Any] | None:
    """Find the simulation on which `method` behaves most like it does on the real skies.

    Parameters
    ----------
    backgrounds, reference_maps
        The real skies with their results, and an external map of the target on each.
    simulations
        At least two simulations, by name.
    sky_count
        The number of realizations of each simulation.

    Returns
    -------
    dict or None
        The ``simulations`` entry of ``scores.json``, or None if no distance metric is available.
        The ranking is ``decided`` if the closest simulation leads by two standard errors.
    """
    real_statistics = [
        _compute_summary_statistics(
            task,
            sky,
            results[method.name],
            None if reference_maps is None else reference_maps[index],
        )
        for index, (sky, results) in enumerate(backgrounds)
    ]
    distances: dict[str, dict[str, dict[str, Any]]] = {}
    for name, simulate in simulations.items():
        rows = []
        for realization in range(sky_count):
            index = realization % len(backgrounds)
            simulated = simulate(realization, backgrounds[index].sky)
            separation = method.separator(simulated.sky)
            statistics = _compute_summary_statistics(
                task, simulated.sky, separation, simulated.truth
            )
            rows.append(_compute_distances(real_statistics[index], statistics))
        columns = {key: [row[key] for row in rows if key in row] for key in rows[0]}
        distances[name] = {
            key: {"mean": np.mean(values), "error": np.std(values) / max(1, len(values) - 1) ** 0.5}
            for key, values in columns.items()
        }
    available = (key for key in DISTANCE_METRICS if all(key in row for row in distances.values()))
    if (metric := next(available, None)) is None:
        return None
    ranking = sorted(distances, key=lambda name: distances[name][metric]["mean"])
    first, second = (distances[name][metric] for name in ranking[:2])
    is_decided = second["mean"] - first["mean"] > 2 * np.hypot(first["error"], second["error"])
    return {
        "distances": distances,
        "measure": metric,
        "nearer": ranking[0],
        "decided": bool(is_decided),
        "skies": sky_count,
    }
