"""Catalog checks: wrongly scaled columns are rejected, and valid ones are accepted."""

import healpy as hp
import numpy as np
import pytest
from astropy.coordinates import FK4, SkyCoord
from astropy.table import Table

import deepsep
from benchmarks.catalog_checks import CATALOG_FILES, load_unitless_table
from deepsep import InputError
from deepsep.io.catalog.reader import read_catalog
from deepsep.sky import pressure
from deepsep.sky.beams import ARCMIN

REDSHIFT, M500 = np.array([0.31, 0.18, 0.33, 0.28]), np.array([6.6, 4.7, 4.9, 5.8])
R500_MPC = pressure.compute_r500_mpc(1e14 * M500, REDSHIFT)
THETA500_ARCMIN = R500_MPC / pressure.compute_angular_diameter_distance_mpc(REDSHIFT) / ARCMIN
RA_DEG, DEC_DEG = np.array([200.7, 196.5, 188.3, 197.9]), np.array([31.7, 30.9, 24.0, 22.0])


def build_table(**columns):
    return Table({"RA": RA_DEG, "DEC": DEC_DEG, "z": REDSHIFT} | columns)


def draw_positions(rng, row_count):
    """Draw isotropic positions beyond 15 degrees from the Galactic plane."""
    sin_latitude = rng.uniform(0.26, 1, row_count) * rng.choice([-1, 1], row_count)
    lon, lat = rng.uniform(0, 2 * np.pi, row_count), np.arcsin(sin_latitude)
    return SkyCoord(lon, lat, unit="rad", frame="galactic").icrs


@pytest.mark.parametrize(
    ("name", "values", "cause", "corrected_name"),
    [
        ("M500", 10 * M500, "1e13 solar masses", "M500 [1e13 Msun]"),
        ("M500", 1e4 * M500, "1e10 solar masses", "M500 [1e10 Msun]"),
        ("M500", M500 / 10, "probably in 1e15", "M500 [1e15 Msun]"),
        ("M500", 14 + np.log10(M500), "log10", "logM500"),
        ("R500", 1000 * R500_MPC, "in kpc", "R500 [kpc]"),
        ("R500", THETA500_ARCMIN, "in arcmin", "R500 [arcmin]"),
        ("R500", THETA500_ARCMIN / 60, "in deg", "R500 [deg]"),
        ("theta500", THETA500_ARCMIN / 60, "in deg", "theta500 [deg]"),
        ("theta500", 60 * THETA500_ARCMIN, "in arcsec", "theta500 [arcsec]"),
    ],
)
def test_rescaled_size_is_rejected_and_suggested_column_name_is_accepted(
    name, values, cause, corrected_name
):
    with pytest.raises(InputError, match=f"'{name}'.*{cause}") as error:
        read_catalog(build_table(**{name: values}))
    assert corrected_name in str(error.value)
    catalog = read_catalog(build_table(**{corrected_name: values}))
    np.testing.assert_allclose(catalog.theta500_arcmin, THETA500_ARCMIN)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"z": 3e5 * REDSHIFT}, "km/s"),
        ({"z": M500, "M500": REDSHIFT}, "swapped with the mass"),
        ({"M500": 1e15 * M500}, "'M500'.*up to 2.2e15"),
        ({"M500": M500 / 10, "R500 [Mpc]": R500_MPC, "z": REDSHIFT / 10}, "times the masses"),
        ({"Y5R500": [2e-3] * 4}, "probably in arcmin2"),
        ({"RA": DEC_DEG, "DEC": RA_DEG}, "swapped"),
    ],
)
def test_implausible_columns_are_rejected(columns, cause):
    with pytest.raises(InputError, match=cause):
        read_catalog(build_table(**columns))


@pytest.mark.parametrize(
    "columns",
    [
        {"M500 [1e14 Msun]": M500 / 10},
        {"M500": M500 / 10, "z": REDSHIFT / 10},
        {"M500": M500 / 10, "R500": R500_MPC / np.cbrt(10)},
    ],
    ids=["stated unit", "nearby groups", "confirmed by R500"],
)
def test_low_mass_groups_are_accepted(columns):
    np.testing.assert_allclose(read_catalog(build_table(**columns)).m500_msun, 1e13 * M500)


def test_r500_is_read_in_kpc_if_the_mass_confirms_it():
    catalog = read_catalog(build_table(M500=M500, R500=1020 * R500_MPC))
    np.testing.assert_allclose(catalog.theta500_arcmin, 1.02 * THETA500_ARCMIN)


def test_point_sources_are_read_without_their_other_columns():
    catalog = read_catalog(build_table(z=3e5 * REDSHIFT, size=M500), positions_only=True)
    assert len(catalog.rows_with_position) == 4


def test_hours_and_radians_are_rejected_but_narrow_ra_range_is_accepted(rng):
    positions = draw_positions(rng, 3000)
    ra, dec = positions.ra, positions.dec
    with pytest.raises(InputError, match="'RA' is probably in hours"):
        read_catalog(Table({"RA": ra.hour[:200], "DEC": dec.deg[:200]}))
    with pytest.raises(InputError, match="radians"):
        read_catalog(Table({"RA": ra.rad[:20], "DEC": dec.rad[:20]}))
    strip = Table({"RA": ra.deg, "DEC": dec.deg})[ra.deg < 24]
    assert len(read_catalog(strip).rows_with_position) == len(strip) > 150


def test_unstated_equinox_is_detected_from_galactic_columns():
    positions = SkyCoord(RA_DEG, DEC_DEG, unit="deg", frame=FK4()).galactic
    with pytest.raises(InputError, match=r"B1950.*GLON and GLAT"):
        read_catalog(build_table(GLON=positions.l.deg, GLAT=positions.b.deg))


@pytest.mark.parametrize("cause", ["hours", "radians", "Galactic"])
def test_wrong_position_unit_or_frame_is_detected_from_map_peaks(rng, cause):
    positions, y = SkyCoord(RA_DEG, DEC_DEG, unit="deg"), rng.normal(0, 1e-6, 12 * 128**2)
    y[hp.vec2pix(128, *positions.galactic.cartesian.xyz.value)] += 1e-5
    columns = {
        "hours": [positions.ra.hour, DEC_DEG],
        "radians": [positions.ra.rad, positions.dec.rad],
        "Galactic": [positions.galactic.l.deg, positions.galactic.b.deg],
    }[cause]
    with pytest.raises(InputError, match=f"probably.* {cause}.*peaks"):
        deepsep.measure_clusters(y, catalog=Table(columns, names=["RA", "DEC"]), fwhm_arcmin=30)


def test_hours_are_detected_from_footprint_unless_degrees_are_stated(rng, make_wcs):
    y, table = rng.normal(0, 1e-6, (64, 64)), Table({"RA": [10.0], "DEC": [40.0]})
    options = {"catalog": table, "wcs": make_wcs(y.shape, center=(150, 40)), "fwhm_arcmin": 10}
    with pytest.raises(InputError, match="hours: no row lies on the map"):
        deepsep.measure_clusters(y, **options)
    table["RA"].unit = "deg"
    assert deepsep.measure_clusters(y, **options)["flags"].tolist() == ["no_redshift,outside"]


@pytest.mark.parametrize("name", CATALOG_FILES)
def test_real_catalogs_and_their_subsets_are_accepted_without_units(shared, name):
    table = load_unitless_table(name)["RA", "DEC", "z", "M500"]
    order = np.argsort(table["M500"])[: np.isfinite(table["M500"]).sum() or None]
    for subset in (table, table[table["RA"] < 24], table[order[:10]], table[order[-3:]]):
        np.testing.assert_allclose(read_catalog(subset).m500_msun, 1e14 * subset["M500"])


def test_spt_ecs_radii_are_recognized_as_degrees(shared):
    with pytest.raises(InputError, match=r"'r500'.*probably in deg"):
        read_catalog(shared / "data/catalogues/sptecs.csv.gz")
