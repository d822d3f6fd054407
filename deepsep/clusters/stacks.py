"""Stacks: the mean radial profile and the mean Y of the clusters without a quality flag."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from deepsep.clusters.estimators import compute_signal_to_noise
from deepsep.clusters.photometry import ClusterPhotometry

_MIN_ROWS_PER_BIN = 5
_SIZE_FLAGS = {"no_redshift", "no_mass"}  # a stacked profile needs positions only


def _average_rows(values: np.ndarray, errors: np.ndarray, bias: float) -> dict[str, Any]:
    """Average over axis 0 with equal weights, and propagate `errors` as independent."""
    with np.errstate(invalid="ignore"):  # no rows, or a map without noise
        mean = values.sum(axis=0) / len(values)
        noise = np.sqrt((errors**2).sum(axis=0)) / len(values)
        true_mean = mean / (1 + bias)
        signal_to_noise = compute_signal_to_noise(true_mean, noise, bias * true_mean)
    return {
        "clusters": len(values),
        "mean": mean.tolist(),
        "noise": noise.tolist(),
        "signal_to_noise": signal_to_noise.tolist(),
    }


def select_stack_rows(measurements: Sequence[ClusterPhotometry]) -> tuple[np.ndarray, np.ndarray]:
    """Select the catalogue rows that can be stacked on every map.

    Returns
    -------
    profile_rows
        Indices of the rows with a complete profile and no flag other than an unknown size.
    fitted_rows
        Those of `profile_rows` that also have a fitted Y with an error.
    """
    has_profile = np.all(
        [
            np.isfinite(photometry.profiles + photometry.profile_errors).all(axis=1)
            & [_SIZE_FLAGS.issuperset(flags) for flags in photometry.flags]
            for photometry in measurements
        ],
        axis=0,
    )
    has_fit = np.isfinite([photometry.y5r500_error for photometry in measurements]).all(axis=0)
    return np.flatnonzero(has_profile), np.flatnonzero(has_profile & has_fit)


def compute_stacks(
    photometry: ClusterPhotometry,
    m500_msun: np.ndarray,
    profile_rows: np.ndarray,
    fitted_rows: np.ndarray,
    *,
    bias: float,
) -> list[dict[str, Any]]:
    """Average the profile and Y over all of `profile_rows`, then over their terciles in mass.

    The row indices are those of `select_stack_rows`. `bias` is the map's multiplicative bias. The
    mean Y of a group without any of `fitted_rows` is NaN. `deepsep.measure_clusters` documents the
    keys of each stack.
    """
    groups = {"all": profile_rows} if len(profile_rows) else {}
    rows_with_mass = profile_rows[~np.isnan(m500_msun[profile_rows])]
    if len(rows_with_mass) >= 3 * _MIN_ROWS_PER_BIN:
        for rows in np.array_split(rows_with_mass[np.argsort(m500_msun[rows_with_mass])], 3):
            min_mass, max_mass = m500_msun[rows[[0, -1]]] / 1e14
            groups[f"M500 {min_mass:.3g} to {max_mass:.3g} e14"] = rows
    stacks = []
    for name, rows in groups.items():
        y_rows = rows[np.isin(rows, fitted_rows)]
        mean_y = _average_rows(photometry.y5r500[y_rows], photometry.y5r500_error[y_rows], bias)
        profile = _average_rows(photometry.profiles[rows], photometry.profile_errors[rows], bias)
        stacks.append({"name": name, "clusters": len(rows), "y5r500": mean_y, "profile": profile})
    return stacks
