"""Comparison of several methods on the same test skies, at the same beam and in the same mask."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from deepsep.sky.binned_statistics import BinnedResiduals, BinStatistics
from deepsep.sky.geometry import compute_abs_sin_latitude, regrade_map
from deepsep.sky.maps import LabeledSky, Separation, SkyMaps
from deepsep.sky.sampling_error import Estimates, estimate_rms_ratio
from deepsep.sky.unit_response import (
    compute_moments,
    compute_unit_response_mse,
    fit_slope,
    get_rescaling,
)
from deepsep.validation.labels import format_bin
from deepsep.validation.scores import compute_residual, score_map, summarize_over_skies
from deepsep.validation.task import (
    LATITUDE_EDGES_DEG,
    NILC,
    NOISE_FLOOR,
    BinnedPower,
    ValidationTask,
)


def compute_abs_latitudes_deg(sky: SkyMaps) -> np.ndarray:
    """Compute each pixel's absolute Galactic latitude in degrees, in the range [0, 90)."""
    sin_latitude = compute_abs_sin_latitude(sky.geometry, sky.frame)
    return np.degrees(np.arcsin(sin_latitude.clip(max=1 - 1e-9)))


def compute_dust_template(task: ValidationTask, sky: SkyMaps, target_map: np.ndarray) -> np.ndarray:
    """Subtract `target_map` from the highest-frequency band, and return the rest in uK_CMB."""
    sky = sky.smooth_to_fwhm(task.grid.fwhm_arcmin)
    band_index = int(np.argmax([band.ghz for band in task.instrument.bands]))
    inpainted = sky.geometry.inpaint_map(target_map, sky.valid & ~np.isnan(target_map))
    smoothed = regrade_map(
        inpainted, sky.grid.beam, sky.geometry, output_beam=sky.beams[band_index]
    )
    return sky.uk_cmb[band_index] - task.target_sed[band_index] * smoothed


class MethodComparison:
    """An accumulator of each method's residuals: overall and by multipole, latitude and amplitude.

    Attributes
    ----------
    scores_by_sky
        By method name, the scores of each sky added so far.
    """

    def __init__(self, task: ValidationTask) -> None:
        self.task = task
        self.scores_by_sky: dict[str, list[dict[str, float]]] = defaultdict(list)
        # By key of scores.json, and then by method name.
        self._binned: dict[str, dict[str, BinnedResiduals]] = {
            "by_latitude": defaultdict(partial(BinnedResiduals, LATITUDE_EDGES_DEG)),
            "by_strength": defaultdict(partial(BinnedResiduals, task.amplitude_edges)),
        }
        self._unbinned: dict[str, BinnedResiduals] = defaultdict(
            partial(BinnedResiduals, (-1e30, 1e30))
        )
        # By method and sky: the moments in the mask (3,); the moments by multipole (3, bin); and
        # the projections of the residual and of the true map on the dust template (2, bin).
        self._moments: dict[str, list[np.ndarray]] = defaultdict(list)
        self._multipole_moments: dict[str, list[np.ndarray]] = defaultdict(list)
        self._dust_projections: dict[str, list[np.ndarray]] = defaultdict(list)

    def add_sky(
        self,
        labeled_sky: LabeledSky,
        separations: Mapping[str, Separation],
        floor_residual: np.ndarray | None,
        *,
        latitudes_only: bool = False,
    ) -> None:
        """Accumulate the residuals of one sky.

        Parameters
        ----------
        separations
            Each method's result on the sky, by name.
        floor_residual
            The residual map of the noise floor, if it is known. It is scored as another method.
        latitudes_only
            Whether the sky enters only the latitude bins, as a patch in the Galactic plane does.
        """
        task, sky, true_map = self.task, labeled_sky.sky, labeled_sky.truth
        mask, latitudes = task.compute_score_mask(sky), compute_abs_latitudes_deg(sky)
        if floor_residual is not None:
            values = np.where(sky.valid, true_map + floor_residual, np.nan)
            floor = Separation(values, sky.grid, sky.frame, NOISE_FLOOR)
            separations = {**separations, NOISE_FLOOR: floor}
        residuals, sigmas = {}, {}
        zero_mean_truth = true_map - true_map[mask].mean()
        for name, separation in separations.items():
            residuals[name] = compute_residual(separation.values, true_map, mask)
            sigmas[name] = None if (sigma := separation.sigma) is None else sigma.ravel()
            self._binned["by_latitude"][name].add_sky(
                residuals[name], zero_mean_truth, bin_by=latitudes, sigma=sigmas[name]
            )
        if latitudes_only:
            return

        power, zero_median_truth = BinnedPower(task, sky), true_map - np.median(true_map[mask])
        true_modes = power.compute_modes(true_map)
        dust_modes = power.compute_modes(compute_dust_template(task, sky, true_map))
        true_power = power.compute_auto_power(true_modes)
        dust_rms = np.sqrt(power.compute_auto_power(dust_modes).clip(1e-300))
        true_projection = power.compute_cross_power(true_modes, dust_modes) / dust_rms
        for name, residual in residuals.items():
            masked_residual = np.where(mask, residual, np.nan)
            for accumulator in (self._binned["by_strength"][name], self._unbinned[name]):
                accumulator.add_sky(masked_residual, zero_median_truth, sigma=sigmas[name])
            modes = power.compute_modes(residual)
            powers = [power.compute_cross_power(modes, other) for other in (modes, true_modes)]
            projection = power.compute_cross_power(modes, dust_modes) / dust_rms
            self._moments[name].append(compute_moments(residual[mask], true_map[mask]))
            self._multipole_moments[name].append(np.array([*powers, true_power]))
            self._dust_projections[name].append(np.array([projection, true_projection]))
            scores = score_map(separations[name], true_map, mask, task.unit_suffix)
            scores["dust_rms" + task.unit_suffix] = float(np.linalg.norm(projection))
            if NOISE_FLOOR in residuals:
                mse, floor_mse = (
                    np.mean(residuals[key][mask] ** 2, dtype=float) for key in (name, NOISE_FLOOR)
                )
                scores["excess_mse" + task.unit_suffix] = float(mse - floor_mse)
            self.scores_by_sky[name].append(scores)

    def update_last_scores(self, scores_by_method: Mapping[str, Mapping[str, float]]) -> None:
        """Add further scores to those of the most recent sky."""
        for name, scores in scores_by_method.items():
            self.scores_by_sky[name][-1] |= scores

    def get_slope(self, name: str) -> float:
        """Return the slope of a method's maps against the true maps, over all skies in the mask."""
        return 1.0 if name == NOISE_FLOOR else fit_slope(np.transpose(self._moments[name]))

    def compute_mse(self, name: str) -> np.ndarray:
        """Compute a method's MSE at unit response in the mask, of shape ``(sky_count,)``."""
        return compute_unit_response_mse(np.transpose(self._moments[name]), self.get_slope(name))

    def _compute_dust_power(self, name: str) -> np.ndarray:
        """Compute the power of the fitted dust template at unit response, as ``(sky, bin)``."""
        projection, true_projection = np.swapaxes(self._dust_projections[name], 0, 1)
        slope = self.get_slope(name)
        return ((projection - (slope - 1) * true_projection) * get_rescaling(slope)) ** 2

    def _summarize_multipole_bins(self, name: str) -> list[BinStatistics]:
        moments = np.swapaxes(self._multipole_moments[name], 0, 1)
        columns = {
            "mse": moments[0].mean(axis=0),
            "mse_scatter": moments[0].std(axis=0),
            "unit_response_mse": compute_unit_response_mse(moments, self.get_slope(name)).mean(0),
            "dust": self._compute_dust_power(name).mean(axis=0),
        }
        return [
            {"low": low, "high": high} | {key: values[index] for key, values in columns.items()}
            for index, (low, high) in enumerate(itertools.pairwise(self.task.multipole_edges))
        ]

    def compute_coverage(self, name: str) -> BinStatistics | None:
        """Compute a method's coverage in the mask, or return None if it predicts no sigma."""
        (row,) = self._unbinned[name].summarize_bins()
        return {key: value for key, value in row.items() if key.startswith("within")} or None

    def _summarize_method(self, name: str) -> dict[str, dict[str, float]]:
        rms, slope = np.sqrt(self.compute_mse(name)), self.get_slope(name)
        return summarize_over_skies(self.scores_by_sky[name]) | {
            "slope": {"mean": slope, "scatter": 0.0},
            "unit_response_rms" + self.task.unit_suffix: {"mean": rms.mean(), "scatter": rms.std()},
        }

    def summarize_scores(self) -> dict[str, Any]:
        """Build the entries ``floor``, ``scores`` and ``by_*`` of ``scores.json``."""
        names = list(self.scores_by_sky)
        scores = {name: self._summarize_method(name) for name in names}
        axes = {"by_multipole": {name: self._summarize_multipole_bins(name) for name in names}}
        for axis, binned in self._binned.items():
            axes[axis] = {name: binned[name].summarize_bins(self.get_slope(name)) for name in names}
        for rows_by_method in axes.values() if NOISE_FLOOR in names else ():
            for rows in rows_by_method.values():
                for row, floor_row in zip(rows, rows_by_method[NOISE_FLOOR], strict=True):
                    mse, floor_mse = row["mse"], floor_row["mse"]
                    row["excess"] = None if mse is None or floor_mse is None else mse - floor_mse
        return {"floor": scores.pop(NOISE_FLOOR, None), "scores": scores, **axes}

    def compute_estimates(self, name: str) -> Estimates:
        """Estimate the residual rms ratios, the coverage and the dust residual of method `name`."""
        target, baseline_mse = self.task.target, self.compute_mse(NILC)
        dust_power = self._compute_dust_power(name).sum(axis=1)
        estimates = {"dust": {"": estimate_rms_ratio(dust_power, baseline_mse)}}
        if name != NILC:
            estimates["error"] = {"": estimate_rms_ratio(self.compute_mse(name), baseline_mse)}
            method_bins, baseline_bins = (
                self._binned["by_latitude"][key].merge_sparse_bins() for key in (name, NILC)
            )
            estimates["error_by_latitude"] = {
                format_bin(target, "by_latitude", *edges): estimate_rms_ratio(
                    sums.compute_squared_residuals(self.get_slope(name)),
                    baseline_bins[edges].compute_squared_residuals(self.get_slope(NILC)),
                )
                for edges, sums in method_bins.items()
            }
        for multiple in (1, 2) if self.compute_coverage(name) else ():
            (total_sums,) = self._unbinned[name].merge_sparse_bins().values()
            estimates[f"coverage_{multiple}"] = {"": total_sums.estimate_coverage(multiple)}
            for axis, binned in self._binned.items():
                estimates[f"coverage_{multiple}{axis}"] = {
                    format_bin(target, axis, *edges): sums.estimate_coverage(multiple)
                    for edges, sums in binned[name].merge_sparse_bins().items()
                }
        return estimates
