"""Statistics of residuals in bins of the true signal's amplitude, or of another map.

Scaled y is ``y / SCALED_Y_UNIT``, the unit of Pratt et al. (2025).
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from deepsep.sky.sampling_error import Estimate, estimate_percentage
from deepsep.sky.unit_response import compute_unit_response_mse

# The pixel classes of Pratt et al. (2025), as ranges of scaled y.
AMPLITUDE_CLASSES = {"weak": (10, 30), "intermediate": (30, 60), "strong": (60, np.inf)}

SCALED_Y_EDGES = (-5, 2, 5, 10, 15, 20, 30, 45, 60, 90, 150, 400)

# One bin's statistics, as stored in scores.json. An empty bin has None for each statistic.
type BinStatistics = dict[str, float | None]

# For the checks, adjacent bins are merged until each holds this fraction of the pixels.
_MIN_BIN_FRACTION = 0.005


class BinSums(NamedTuple):
    """Sums over the pixels of one bin, each of shape ``(sky_count,)``.

    The last two count the residuals within 1 and 2 sigma, and are None without a predicted sigma.
    """

    pixel_count: np.ndarray
    truth: np.ndarray
    residual: np.ndarray
    absolute_residual: np.ndarray
    squared_residual: np.ndarray
    residual_times_truth: np.ndarray
    squared_truth: np.ndarray
    within_1_sigma: np.ndarray | None = None
    within_2_sigma: np.ndarray | None = None

    def compute_squared_residuals(self, slope: float) -> np.ndarray:
        """Compute each sky's sum of squared residuals at unit response."""
        moments = np.array([self.squared_residual, self.residual_times_truth, self.squared_truth])
        return np.where(self.pixel_count > 0, compute_unit_response_mse(moments, slope), 0)

    def estimate_coverage(self, multiple: int) -> Estimate:
        """Estimate the percentage of residuals within `multiple` (1 or 2) times sigma."""
        return estimate_percentage(getattr(self, f"within_{multiple}_sigma"), self.pixel_count)

    def summarize_residuals(self, slope: float) -> dict[str, float]:
        """Compute the statistics that `BinnedResiduals.summarize_bins` documents."""
        total_count = max(self.pixel_count.sum(), 1)
        truth, bias, mean_absolute, mse = (float(np.sum(sums) / total_count) for sums in self[1:5])
        mse_deviations = self.squared_residual / self.pixel_count.clip(1) - mse
        row = {"truth": truth, "bias": bias, "error": mean_absolute, "mse": mse}
        row["noise"] = max(mse - bias**2, 0) ** 0.5
        row["mse_scatter"] = float(np.sqrt(mse_deviations**2 @ self.pixel_count / total_count))
        for multiple in () if self.within_1_sigma is None else (1, 2):
            coverage = self.estimate_coverage(multiple)
            row[f"within_{multiple}_sigma_percent"] = coverage.value
            row[f"within_{multiple}_sigma_percent_error"] = coverage.error
        row["unit_response_mse"] = float(self.compute_squared_residuals(slope).sum() / total_count)
        return row


class BinnedResiduals:
    """An accumulator of `BinSums` in the bins between `edges`, kept separately for each sky."""

    def __init__(self, edges: Sequence[float] = SCALED_Y_EDGES) -> None:
        self.edges = edges
        self._sums_by_sky: list[np.ndarray] = []

    def add_sky(
        self,
        residual: np.ndarray,
        true_map: np.ndarray,
        *,
        bin_by: np.ndarray | None = None,
        sigma: np.ndarray | None = None,
    ) -> None:
        """Accumulate one sky. All arrays have the same shape.

        Parameters
        ----------
        residual, true_map
            Pixels where either is not finite are skipped.
        bin_by
            The map whose value selects each pixel's bin. Default: `true_map`.
        sigma
            The predicted uncertainty, for the coverage.
        """
        is_finite = np.isfinite(residual) & np.isfinite(true_map)
        residual, truth = residual[is_finite].astype(float), true_map[is_finite].astype(float)
        bin_indices = np.digitize(truth if bin_by is None else bin_by[is_finite], self.edges)
        terms = [None, truth, residual, np.abs(residual), residual**2, residual * truth, truth**2]
        if sigma is not None:
            terms += [np.abs(residual) < multiple * sigma[is_finite] for multiple in (1, 2)]
        self._sums_by_sky.append(
            np.array([np.bincount(bin_indices, term, len(self.edges) + 1)[1:-1] for term in terms])
        )

    def _get_sums(self) -> np.ndarray:
        """Return the sums with the axes ``(bin, field of BinSums, sky)``."""
        return np.transpose(self._sums_by_sky or np.zeros((1, 7, len(self.edges) - 1)))

    def summarize_bins(self, slope: float = 1) -> list[BinStatistics]:
        """Compute the statistics of each bin over all skies.

        Parameters
        ----------
        slope
            The method's slope against the true map, for the MSE at unit response.

        Returns
        -------
        list of dict
            For each bin: its edges ``low`` and ``high``, the count ``pixels``, and the mean
            ``truth``; the residual's mean ``bias``, mean absolute value ``error``, standard
            deviation ``noise``, ``mse`` and ``unit_response_mse``; and ``mse_scatter`` over skies.
            With a sigma, also the coverage ``within_K_sigma_percent`` for K = 1 and 2, and its
            standard error over skies.
        """
        rows: list[BinStatistics] = []
        bins = zip(itertools.pairwise(self.edges), self._get_sums(), strict=True)
        for (low, high), terms in bins:
            sums = BinSums(*terms)
            pixel_count, row = int(sums.pixel_count.sum()), sums.summarize_residuals(slope)
            statistics = row if pixel_count else dict.fromkeys(row)
            rows.append({"low": low, "high": high, "pixels": pixel_count, **statistics})
        return rows

    def merge_sparse_bins(self) -> dict[tuple[float, float], BinSums]:
        """Return the sums by ``(low, high)``, with each sparse bin merged into a neighbor."""
        sums = self._get_sums()
        counts = sums[:, 0].sum(axis=1)
        min_count = _MIN_BIN_FRACTION * counts.sum()
        groups: list[list[int]] = []
        for index in np.flatnonzero(counts)[::-1]:
            if not groups or min(counts[groups[-1]].sum(), counts[: index + 1].sum()) >= min_count:
                groups.append([])
            groups[-1].append(index)
        return {
            (self.edges[group[-1]], self.edges[group[0] + 1]): BinSums(*sums[group].sum(axis=0))
            for group in reversed(groups)
        }


def summarize_amplitude_classes(
    map_pairs: Iterable[tuple[np.ndarray, np.ndarray]],
) -> dict[str, BinStatistics]:
    """Summarize each of `AMPLITUDE_CLASSES` over pairs ``(estimate, true_map)`` in scaled y."""
    residuals = BinnedResiduals([*(low for low, _ in AMPLITUDE_CLASSES.values()), 1e30])
    for estimate, true_map in map_pairs:
        residuals.add_sky(estimate - true_map, true_map)
    return dict(zip(AMPLITUDE_CLASSES, residuals.summarize_bins(), strict=True))


def measure_superposition_bias(
    patches: Sequence[np.ndarray], *, pairs: int = 10_000
) -> list[BinStatistics]:
    """Measure the label error that a background's own y causes (Pratt et al. 2025, figure 1).

    The label is one patch, and the estimate is its sum with another. Both have their median
    subtracted.

    Parameters
    ----------
    patches
        Maps of scaled y, all of the same shape.
    pairs
        The maximum number of ordered pairs of patches to use.
    """
    residuals, patch_count = BinnedResiduals(), len(patches)
    index_pairs = (
        (index, (index + offset) % patch_count)
        for offset in range(1, patch_count)
        for index in range(patch_count)
    )
    for label_index, background_index in itertools.islice(index_pairs, pairs):
        superposed = patches[label_index] + patches[background_index]
        label = patches[label_index] - np.median(patches[label_index])
        residuals.add_sky(superposed - np.median(superposed) - label, label)
    return residuals.summarize_bins()


def summarize_folds(
    folds: Sequence[dict[str, BinStatistics]],
) -> dict[str, dict[str, BinStatistics]]:
    """Compute the median, minimum and maximum over folds of each class's ``bias`` and ``error``.

    `folds` holds results of `summarize_amplitude_classes`. Folds in which a class is empty are
    skipped. The result is indexed as ``["median" | "lowest" | "highest"][class][statistic]``.
    """

    def reduce_folds(reduction: Callable[..., float], name: str, key: str) -> float | None:
        values = [value for fold in folds if (value := fold[name][key]) is not None]
        return float(reduction(values)) if values else None

    return {
        label: {
            name: {key: reduce_folds(reduction, name, key) for key in ("bias", "error")}
            for name in AMPLITUDE_CLASSES
        }
        for label, reduction in (("median", np.median), ("lowest", np.min), ("highest", np.max))
    }
