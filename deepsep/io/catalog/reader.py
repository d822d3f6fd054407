"""Reading of cluster and point-source catalogs, from a file or an astropy table."""

import logging
import re

import astropy.units as u
import numpy as np
from astropy.constants import c as speed_of_light
from astropy.table import Table

from deepsep.io.catalog.columns import (
    DEFAULT_Y_UNIT,
    ColumnValues,
    check_unknown_columns,
    get_cells,
    group_by_role,
    read_values,
)
from deepsep.io.catalog.formats import REQUIRED_COLUMNS, check_row_count, read_catalog_table
from deepsep.io.catalog.positions import merge_sexagesimal_columns, read_coordinates
from deepsep.io.files import PathLike, wrap_input_errors
from deepsep.preprocess.plausibility import catalogs as plausibility
from deepsep.preprocess.plausibility import positions as position_plausibility
from deepsep.runtime.errors import InputError
from deepsep.sky import pressure
from deepsep.sky.beams import ARCMIN
from deepsep.sky.catalog import Catalog, Coordinates

log = logging.getLogger(__name__)

_MIN_MASS_IN_MSUN = 1e11  # smaller numbers are in units of 1e14 solar masses
_KPC_TOLERANCE = 0.2


def _read_positions(table: Table) -> tuple[np.ndarray, Coordinates | None]:
    """Return Galactic unit vectors, and the coordinates if nothing confirms their unit."""
    if not (coordinate_sets := read_coordinates(table)):
        raise InputError(
            f"expected the position columns {REQUIRED_COLUMNS}, got "
            f"{', '.join(table.colnames[:12])}. Rename or add them."
        )
    primary, *others = coordinate_sets
    is_confirmed = primary.has_unit
    for other in others:
        is_confirmed |= position_plausibility.check_agreement(primary, other)
    position_plausibility.check_range(primary)
    if not is_confirmed:
        position_plausibility.check_distribution(primary)
    vectors = primary.compute_vectors()
    for other in others:
        if (is_missing := np.isnan(vectors[:, 0])).any():
            vectors[is_missing] = other.compute_vectors()[is_missing]
    if np.isnan(vectors).all():
        raise InputError(
            f"no row has a position in {' and '.join(primary.names)}; expected at least one row "
            "with both values."
        )
    return vectors, None if is_confirmed else primary


def _read_role(table: Table, role: str, *, positive: bool = True) -> ColumnValues:
    """Read the preferred column of a role, or all NaN. With `positive`, values <= 0 become NaN."""
    if not (names := group_by_role(table.colnames).get(role)):
        return ColumnValues(role, np.full(len(table), np.nan), None)
    values = read_values(table, names[0])
    if positive:
        values.numbers[values.numbers <= 0] = np.nan
    return values


def _read_redshift(table: Table) -> np.ndarray:
    """Read `z`, or else each row's first known value among estimates such as `z_spec`."""
    roles, redshift = group_by_role(table.colnames), np.full(len(table), np.nan)
    for name in roles.get("z", [])[:1] or roles.get("z_estimate", []):
        values = read_values(table, name)
        if values.unit is None and re.match(r"(?i)\W*cz", name):
            values = values._replace(unit=u.km / u.s)
        numbers = values.to_unit(u.Unit(speed_of_light))
        is_used = np.isnan(redshift) & (numbers > 0)
        plausibility.check_redshift(name, numbers[is_used], bool(roles.keys() & {"m500", "r500"}))
        redshift[is_used] = numbers[is_used]
    return redshift


def _read_mass(table: Table) -> plausibility.SizeColumn:
    """Read M500 in solar masses, scaling values that are given in 1e14 solar masses."""
    values = _read_role(table, "m500")
    numbers = values.to_unit(u.Msun)
    if values.unit in (None, u.Msun) and np.any(is_scaled := numbers < _MIN_MASS_IN_MSUN):
        numbers = np.where(is_scaled, 1e14 * numbers, numbers)
        return plausibility.SizeColumn(values.name, numbers, has_unit=False)
    if values.unit is None:
        plausibility.check_solar_masses(values.name, numbers)
    return plausibility.SizeColumn(values.name, numbers, has_unit=True)


def _read_sizes(table: Table, redshift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return M500 in solar masses, and theta500 in arcmin from theta500, R500 or M500."""
    mass, r500, theta500 = (
        _read_mass(table),
        *(_read_role(table, role) for role in ("r500", "theta500")),
    )
    if r500.unit is not None and r500.unit.is_equivalent(u.arcmin):
        r500, theta500 = ColumnValues("r500", np.full(len(table), np.nan), None), r500
    has_redshift = ~np.isnan(redshift)
    mpc_per_arcmin, mass_radius_mpc = np.full((2, len(table)), np.nan)
    if has_redshift.any():
        known_redshift = redshift[has_redshift]
        mpc_per_arcmin[has_redshift] = (
            pressure.compute_angular_diameter_distance_mpc(known_redshift) * ARCMIN
        )
        mass_radius_mpc[has_redshift] = pressure.compute_r500_mpc(
            mass.values[has_redshift], known_redshift
        )
    radius_ratio = plausibility.compute_median(r500.numbers / mass_radius_mpc)
    if r500.unit is None and abs(radius_ratio / 1000 - 1) < _KPC_TOLERANCE:
        log.info("Reading column %s in kpc, which matches column %s.", r500.name, mass.name)
        r500 = r500._replace(unit=u.kpc)
    radius, angle = (
        plausibility.SizeColumn(values.name, values.to_unit(unit), values.unit is not None)
        for values, unit in ((r500, u.Mpc), (theta500, u.arcmin))
    )
    plausibility.check_sizes(mass, radius, angle, redshift, mpc_per_arcmin, mass_radius_mpc)
    radius_mpc = np.where(np.isnan(radius.values), mass_radius_mpc, radius.values)
    return mass.values, np.where(np.isnan(angle.values), radius_mpc / mpc_per_arcmin, angle.values)


def _read_integrated_y(table: Table) -> tuple[np.ndarray, np.ndarray]:
    """Read the catalog's Y5R500 and its error, in arcmin^2."""
    y, error = (_read_role(table, role, positive=False) for role in ("y", "y_error"))
    if y.unit is None:
        plausibility.check_integrated_y(y.name, y.numbers)
    error = error._replace(unit=error.unit or y.unit)
    return 1e-3 * y.to_unit(DEFAULT_Y_UNIT), 1e-3 * error.to_unit(DEFAULT_Y_UNIT)


def describe_catalog(source: PathLike | Table) -> PathLike:
    """Return the name of a catalog for error messages."""
    return "The catalog" if isinstance(source, Table) else source


def read_catalog(source: PathLike | Table, *, positions_only: bool = False) -> Catalog:
    """Read a catalog, and check that its values are plausible for galaxy clusters.

    Parameters
    ----------
    source
        A file or a table with positions, and optionally names, redshifts, M500, R500, theta500
        and Y5R500. A table is not modified.
    positions_only
        Ignore redshifts and sizes, as for a list of point sources.

    Returns
    -------
    Catalog
        One entry per row. A missing theta500 is computed as ``R500 / D_A(z)``, and a missing R500
        as ``(3 M500 / (4 pi 500 rho_crit(z)))^(1/3)``.

    Raises
    ------
    InputError
        If a column is not understood, or its values imply a unit that it does not state.
    """
    table = Table(source, copy=False) if isinstance(source, Table) else read_catalog_table(source)
    with wrap_input_errors(describe_catalog(source)):
        check_row_count(len(table))
        merge_sexagesimal_columns(table)
        roles = group_by_role(table.colnames)
        for name, *_ in roles.values():
            if table[name].ndim > 1:
                raise InputError(
                    f"column {name} has several values per row (shape {table[name].shape}); "
                    "expected one. Keep a single value."
                )
        vectors, unconfirmed = _read_positions(table)
        row_numbers = np.arange(1, len(table) + 1)
        names = np.array(
            get_cells(table[roles["name"][0]]) if "name" in roles else row_numbers, str
        )
        if positions_only:
            table = Table({"row": row_numbers})
        check_unknown_columns(table.colnames)
        redshift = _read_redshift(table)
        sizes, integrated_y = _read_sizes(table, redshift), _read_integrated_y(table)
        return Catalog(names, vectors, redshift, *sizes, *integrated_y, unconfirmed)
