"""Checks of a catalog's redshifts, masses and sizes against those of known galaxy clusters.

A column with a stated unit is checked against physical limits only. A column without one is also
checked against the distribution of known clusters and against the other size columns.
`benchmarks/catalog_checks.py` measures the rejection rates of valid and of rescaled catalogs.
"""

from typing import NamedTuple

import numpy as np

from deepsep.runtime.errors import InputError

_MAX_REDSHIFT = 20
_MAX_MEDIAN_REDSHIFT = 3  # no cluster with a measured M500 is that distant
_TYPICAL_MPC_PER_ARCMIN = 0.2  # at z = 0.2
_OUTLIER_FRACTION = 0.01
_MIN_SAMPLE_ROWS = 3
# A factor of 10 in mass is 2.15 in radius; h and the hydrostatic bias are under 1.5.
_MAX_RADIUS_RATIO = 1.8
# A fitted theta500 scatters widely about that from the mass; a wrong unit is a factor of 60.
_MAX_ANGLE_RATIO = 10


class SizeColumn(NamedTuple):
    """M500 in solar masses, R500 in Mpc or theta500 in arcmin; NaN where it is unknown.

    Unless `has_unit`, the values assume the default unit: 1e14 solar masses, Mpc or arcmin.
    """

    name: str
    values: np.ndarray
    has_unit: bool


def compute_median(values: np.ndarray) -> float:
    """Return the median of the finite values; NaN, which fails every comparison, if none is."""
    finite = values[np.isfinite(values)]
    return float(np.median(finite)) if len(finite) else np.nan


def _compute_lower_mass_limit(redshift: np.ndarray) -> np.ndarray:
    """Return M500 / 1e14 Msun below which about 4 % of MCXC lies, the deepest all-sky sample."""
    return np.minimum(2.3 * redshift**0.9, 1.2)


def _compute_upper_mass_limit(redshift: np.ndarray) -> np.ndarray:
    """Return an upper limit on M500 / 1e14 Msun. The known maximum is 22, and 11 at z = 0.87."""
    return np.interp(np.nan_to_num(redshift), [0.6, 1, 2], [30, 18, 10])


def _has_outliers(values: np.ndarray, limit: np.ndarray | float) -> bool:
    return bool(np.sum(values > limit) > _OUTLIER_FRACTION * np.sum(values > 0))


def _format_range(name: str, values: np.ndarray) -> str:
    low, high = np.nanmin(values), np.nanmax(values)
    span = f"is {low:.4g}" if low == high else f"ranges from {low:.4g} to {high:.4g}"
    return f"column {name!r} {span}"


def _suggest_unit(unit: str, example: str) -> str:
    return f"It is probably in {unit}. State its unit in its name, as in '{example}'."


def check_redshift(name: str, redshift: np.ndarray, has_sizes: bool) -> None:
    """Reject values too large for redshifts or, if `has_sizes`, for cluster redshifts."""
    median = compute_median(redshift)
    if np.any(redshift > _MAX_REDSHIFT) or (has_sizes and median > _MAX_MEDIAN_REDSHIFT):
        fix = (
            "Check that it is not scaled or swapped with the mass, and leave unknown values empty."
        )
        if median > 300:
            fix = _suggest_unit("km/s", "cz [km/s]")
        raise InputError(f"{_format_range(name, redshift)}; cluster redshifts are 0 to 2. {fix}")


def check_integrated_y(name: str, values: np.ndarray) -> None:
    """Reject values of Y that are too small for the default unit, 1e-3 arcmin^2."""
    if compute_median(values[values > 0]) < 0.03:
        raise InputError(
            f"{_format_range(name, values)}; in 1e-3 arcmin2, clusters have 0.1 to 300. "
            + _suggest_unit("arcmin2", "Y5R500 [arcmin2]")
        )


def check_solar_masses(name: str, values: np.ndarray) -> None:
    """Reject masses without a unit that are too large to be in solar masses."""
    if _has_outliers(values, 1e14 * _compute_upper_mass_limit(np.zeros(1))):
        raise InputError(
            f"{_format_range(name, values)}; clusters have up to 2.2e15 solar masses. Correct the "
            "values, or state their unit in the name, as in 'M500 [Msun]'."
        )


def _check_limits(column: SizeColumn, low: float, high: float, unit: str) -> None:
    if np.any((column.values < low) | (column.values > high)):
        raise InputError(
            f"{_format_range(column.name, column.values)} {unit}; expected {low:g} to {high:g}. "
            "Correct its unit or its thousands separators, and leave unknown values empty."
        )


def _check_mass_distribution(mass: SizeColumn, redshift: np.ndarray) -> None:
    is_known = ~np.isnan(mass.values)
    values, redshift = mass.values[is_known] / 1e14, redshift[is_known]
    if not len(values):
        return
    median, is_sample = np.median(values), len(values) >= _MIN_SAMPLE_ROWS
    # Read as masses, logarithms would all be among the ten most massive clusters known.
    if values.min() >= 11 and values.max() <= 15.7 and median >= (12.5 if is_sample else 13.5):
        raise InputError(
            f"{_format_range(mass.name, values)}, so it is probably log10 of solar masses. Name it "
            "logM500 if so, or else 'M500 [1e14 Msun]'."
        )
    if _has_outliers(values, _compute_upper_mass_limit(redshift)) or (is_sample and median > 19):
        exponent = min(13, 14 - round(np.log10(median / 4)))
        raise InputError(
            f"{_format_range(mass.name, values)}; clusters have up to 2.2e15 solar masses, or "
            "22 in the default unit of 1e14. "
            + _suggest_unit(f"1e{exponent} solar masses", f"M500 [1e{exponent} Msun]")
        )
    ratios = (values / _compute_lower_mass_limit(redshift))[~np.isnan(redshift)]
    low_count = np.count_nonzero(ratios < 1)
    is_low_sample = low_count >= _MIN_SAMPLE_ROWS and low_count > len(ratios) / 2
    is_distant = compute_median(redshift) > 0.08  # nearby, groups of any mass are cataloged
    if is_distant and values.max() < 3 and (is_low_sample or compute_median(ratios) < 0.35):
        raise InputError(
            f"{_format_range(mass.name, values)}. In the default unit of 1e14 solar masses, that "
            f"is below almost all known clusters at z = {compute_median(redshift):.2g}, so it is "
            "probably in 1e15. Name it 'M500 [1e15 Msun]' if so, or else 'M500 [1e14 Msun]'."
        )


def _find_likely_unit(values: np.ndarray, mpc_per_arcmin: np.ndarray, excluded: str) -> str:
    """Return the unit, other than `excluded`, in which the median R500 is nearest to 1 Mpc."""
    scale = np.nan_to_num(mpc_per_arcmin, nan=_TYPICAL_MPC_PER_ARCMIN)
    mpc_per_unit = {"arcsec": scale / 60, "arcmin": scale, "deg": 60 * scale, "rad": 3438 * scale}
    if excluded == "Mpc":
        mpc_per_unit["kpc"] = np.array(1e-3)
    return min(
        (unit for unit in mpc_per_unit if unit != excluded),
        key=lambda unit: abs(np.log(compute_median(values * mpc_per_unit[unit]))),
    )


def _check_radius_distribution(
    radius: SizeColumn, redshift: np.ndarray, mpc_per_arcmin: np.ndarray
) -> None:
    values = radius.values
    # M500 / 1e14 Msun = (4 pi / 3) 500 rho_crit(z) R500^3
    implied_mass = 2.85 * (0.3 * (1 + redshift) ** 3 + 0.7) * values**3
    if (
        _has_outliers(values, 3)
        or compute_median(values) < 0.1
        or compute_median(implied_mass / _compute_upper_mass_limit(redshift)) > 1
        or compute_median(implied_mass / _compute_lower_mass_limit(redshift)) < 0.1
    ):
        unit = _find_likely_unit(values, mpc_per_arcmin, "Mpc")
        raise InputError(
            f"{_format_range(radius.name, values)}; expected 0.3 to 2 in Mpc, the default unit.  "
            + _suggest_unit(unit, f"R500 [{unit}]")
        )


def _check_angle_distribution(
    angle: SizeColumn, mpc_per_arcmin: np.ndarray, expected_mpc: np.ndarray
) -> None:
    values = angle.values
    median, radius_mpc = compute_median(values), values * mpc_per_arcmin
    # Virgo has 168 arcmin, and the next largest clusters 91 and 71.
    max_median = 100 if np.count_nonzero(values > 0) >= _MIN_SAMPLE_ROWS else 200
    if (
        median < 0.5
        or median > max_median
        or abs(np.log(compute_median(radius_mpc))) > np.log(15)
        or abs(np.log(compute_median(radius_mpc / expected_mpc))) > np.log(_MAX_ANGLE_RATIO)
    ):
        unit = _find_likely_unit(values, mpc_per_arcmin, "arcmin")
        raise InputError(
            f"{_format_range(angle.name, values)}; in arcmin, the default unit, expected about 5 "
            "at z = 0.2 and 50 at z = 0.02. " + _suggest_unit(unit, f"theta500 [{unit}]")
        )


def check_sizes(
    mass: SizeColumn,
    radius: SizeColumn,
    angle: SizeColumn,
    redshift: np.ndarray,
    mpc_per_arcmin: np.ndarray,
    mass_radius_mpc: np.ndarray,
) -> None:
    """Reject a column of M500, R500 or theta500 whose values imply a wrong unit.

    Parameters
    ----------
    mass, radius, angle
        The columns of M500, R500 and theta500.
    redshift, mpc_per_arcmin, mass_radius_mpc
        Per row, NaN where unknown: z, the angular scale at z, and the R500 that `mass` implies.
    """
    radius_ratio = compute_median(radius.values / mass_radius_mpc)
    log_mismatch = abs(np.log(radius_ratio)) - np.log(_MAX_RADIUS_RATIO)
    if not log_mismatch < 0:  # agreement confirms both units
        if not mass.has_unit:
            _check_mass_distribution(mass, redshift)
        if not radius.has_unit:
            _check_radius_distribution(radius, redshift, mpc_per_arcmin)
    _check_limits(mass, 1e10, 1e16, "solar masses")
    _check_limits(radius, 0.01, 10, "Mpc")
    if log_mismatch > 0 and not (mass.has_unit and radius.has_unit):
        raise InputError(
            f"column {radius.name!r} implies {radius_ratio**3:.2g} times the masses of column "
            f"{mass.name!r}; expected about 1. State both units in the names, as in "
            "'M500 [1e15 Msun]' and 'R500 [Mpc]'."
        )
    if not angle.has_unit:
        expected_mpc = np.where(np.isnan(radius.values), mass_radius_mpc, radius.values)
        _check_angle_distribution(angle, mpc_per_arcmin, expected_mpc)
    _check_limits(angle, 0.01, 600, "arcmin")
