"""False rejection rates and detection rates of the catalog checks, on subsets of real catalogs.

python -m benchmarks.catalog_checks

Every subset is stripped of its units, so that only its values are tested. Positions are also
checked against Planck's MILCA map of the Coma field and an all-sky map of PSZ2 clusters plus noise.
"""

from collections import Counter
from collections.abc import Callable, Iterator

import healpy as hp
import numpy as np
from astropy.coordinates import SkyCoord
from astropy.table import Table

from benchmarks.shared import MILCA, PSZ2
from deepsep.clusters.rings import YMap
from deepsep.io.catalog.reader import read_catalog
from deepsep.io.y_maps import open_y_map
from deepsep.preprocess.plausibility.positions import check_positions_against_map
from deepsep.runtime.errors import InputError
from deepsep.sky import pressure
from deepsep.sky.beams import ARCMIN
from deepsep.sky.sphere import Sphere

CATALOG_FILES = (
    PSZ2.name,
    "mcxc.fits",
    "ACT.csv",
    "SPT2500d.fits",
    "E-D56Clusters.fits",
    "COM_PCCS_030_R2.04.fits",
)
# For each injected error: the size column to test, and a function that returns corrupted columns.
FAULTS: dict[str, tuple[str, Callable[[Table], dict[str, np.ndarray]]]] = {
    "M500 in 1e13": ("M500", lambda table: {"M500": 10 * table["M500"]}),
    "M500 in 1e15": ("M500", lambda table: {"M500": table["M500"] / 10}),
    "log M500": ("M500", lambda table: {"M500": 14 + np.log10(table["M500"])}),
    "R500 in kpc": ("R500", lambda table: {"R500": 1000 * table["R500"]}),
    "R500 in arcmin": ("R500", lambda table: {"R500": table["theta500"]}),
    "R500 in degrees": ("R500", lambda table: {"R500": table["theta500"] / 60}),
    "theta500 in degrees": ("theta500", lambda table: {"theta500": table["theta500"] / 60}),
    "theta500 in arcsec": ("theta500", lambda table: {"theta500": 60 * table["theta500"]}),
    "z in km/s": ("M500", lambda table: {"z": 299792 * table["z"]}),
    "RA in hours": ("M500", lambda table: {"RA": table["RA"] / 15}),
    "radians": (
        "M500",
        lambda table: {"RA": np.radians(table["RA"]), "DEC": np.radians(table["DEC"])},
    ),
    "RA and DEC swapped": ("M500", lambda table: {"RA": table["DEC"], "DEC": table["RA"]}),
}


def load_unitless_table(name: str) -> Table:
    """Load a real catalog in the default units, with no unit attached to any column."""
    catalog = read_catalog(PSZ2.with_name(name))
    positions = SkyCoord(*hp.vec2ang(catalog.vectors, lonlat=True), unit="deg", frame="galactic")
    scale = pressure.compute_angular_diameter_distance_mpc(np.nan_to_num(catalog.redshift)) * ARCMIN
    return Table(
        {
            "RA": positions.icrs.ra.deg,
            "DEC": positions.icrs.dec.deg,
            "z": catalog.redshift,
            "M500": catalog.m500_msun / 1e14,
            "R500": catalog.theta500_arcmin * scale,
            "theta500": catalog.theta500_arcmin,
        }
    )


def generate_subsets(table: Table, rng: np.random.Generator) -> Iterator[tuple[str, Table]]:
    """Yield typical selections of rows, each with the name of its kind."""
    yield "whole", table
    for row_count in (1, 2, 4, 10, 30, 100):
        for _ in range(10):
            yield "random rows", table[rng.choice(len(table), row_count, replace=False)]
        yield "lowest RA", table[np.argsort(table["RA"])[:row_count]]
        yield "most massive", table[np.argsort(-table["M500"])[:row_count]]
        yield "least massive", table[np.argsort(table["M500"])[:row_count]]
        yield "largest", table[np.argsort(-table["theta500"])[:row_count]]
        yield "most distant", table[np.argsort(-table["z"])[:row_count]]
    for limit in (0.3, 0.5, 1, 2):
        yield "mass cut", table[table["M500"] < limit]
    for low, high in ((0, 0.05), (0.05, 0.15), (0.15, 0.4), (0.4, 2)):
        yield "redshift cut", table[(table["z"] > low) & (table["z"] < high)]
    for ra_limit in (2, 6.28, 12, 24, 90):
        for low, high in ((-90, 90), (-60, -30), (-10, 10), (-1.5, 1.5), (0, 90)):
            is_inside = (table["RA"] < ra_limit) & (table["DEC"] > low) & (table["DEC"] < high)
            yield "field near RA = 0", table[is_inside]


def build_y_maps(rng: np.random.Generator) -> list[YMap]:
    """Return an all-sky map with 14 arcmin pixels and MILCA's noise level, and MILCA itself."""
    psz2, sphere, milca = read_catalog(PSZ2), Sphere(256), open_y_map(MILCA)
    y = rng.normal(0, 1.5e-6, sphere.size)
    pixels = hp.vec2pix(sphere.nside, *psz2.vectors.T)
    y[pixels] += 0.5 * psz2.listed_y_arcmin2 * ARCMIN**2 / sphere.pixel_sr
    return [YMap(y, sphere, "G", 14), YMap(milca.read(), milca.geometry, "G", 10)]


def find_error_message(table: Table, maps: list[YMap]) -> str | None:
    """Return the message with which `deepsep clusters` rejects a table, or None."""
    try:
        coordinates = read_catalog(table).unconfirmed_coordinates
        assert coordinates is not None
        for y_map in maps:
            check_positions_against_map(coordinates, y_map.get_values_at, y_map.fwhm_arcmin)
    except InputError as error:
        return str(error)
    return None


def main() -> None:
    rng = np.random.default_rng(0)
    maps, tables = build_y_maps(rng), {name: load_unitless_table(name) for name in CATALOG_FILES}
    case_counts: Counter[str] = Counter()
    rejection_counts: Counter[str] = Counter()
    for name, table in tables.items():
        for kind, subset in generate_subsets(table, rng):
            if not len(subset):
                continue
            messages = [
                find_error_message(subset["RA", "DEC", "z", "M500"], maps),
                find_error_message(subset["RA", "DEC", "z", "R500"], []),
                find_error_message(subset["RA", "DEC", "z", "theta500"], []),
            ]
            case_counts[kind] += 1
            if message := next(filter(None, messages), None):
                rejection_counts[kind] += 1
                print(f"{name}, {kind}, {len(subset)} rows: {message}")
    print(f"\nClean subsets rejected: {rejection_counts.total()} of {case_counts.total()}")
    for kind, total in case_counts.items():
        print(f"{kind:22}{rejection_counts[kind]:4} of {total}")

    psz2 = tables[PSZ2.name][np.isfinite(tables[PSZ2.name]["M500"])]
    row_counts = (1, 4, 30, len(psz2))
    print(f"\nFaulty PSZ2 subsets rejected, of 20, on the all-sky map; {row_counts} rows")
    for fault, (size_column, corrupt_columns) in FAULTS.items():
        counts = []
        for row_count in row_counts:
            subsets = [psz2[rng.choice(len(psz2), row_count, replace=False)] for _ in range(20)]
            for subset in subsets:
                subset.update(corrupt_columns(subset))
            faulty = (subset["RA", "DEC", "z", size_column] for subset in subsets)
            counts.append(sum(find_error_message(table, maps[:1]) is not None for table in faulty))
        print(f"{fault:22}" + "".join(f"{count:6}" for count in counts))


if __name__ == "__main__":
    main()
