"""The result table of the cluster photometry. `deepsep.measure_clusters` documents its format."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import healpy as hp
import numpy as np
from astropy.coordinates import SkyCoord
from astropy.table import Column, Table

from deepsep import __version__
from deepsep.clusters.photometry import ClusterPhotometry, compute_stack_radii_arcmin
from deepsep.clusters.stacks import compute_stacks, select_stack_rows
from deepsep.sky.catalog import Catalog

# The prefixes of the columns and metadata keys of the primary map and of the comparison map.
_PREFIXES = ("", "compare_")
_Y_COLUMNS = ("y5r500", "y5r500_error", "y_aperture", "y_aperture_error")


class MeasuredMap(NamedTuple):
    """The photometry on one map, with that map's name and beam."""

    source_name: str
    fwhm_arcmin: float
    photometry: ClusterPhotometry


def _build_catalog_columns(catalog: Catalog) -> list[Column]:
    rows = catalog.rows_with_position
    longitude, latitude = np.full((2, len(catalog.names)), np.nan)
    longitude[rows], latitude[rows] = hp.vec2ang(catalog.vectors[rows], lonlat=True)
    icrs = SkyCoord(longitude, latitude, unit="deg", frame="galactic").icrs
    return [
        Column(catalog.names, "name"),
        Column(icrs.ra.deg, "ra", unit="deg"),
        Column(icrs.dec.deg, "dec", unit="deg"),
        Column(longitude, "glon", unit="deg"),
        Column(latitude, "glat", unit="deg"),
        Column(catalog.redshift, "redshift"),
        Column(catalog.m500_msun, "m500", unit="solMass"),
        Column(catalog.theta500_arcmin, "theta500", unit="arcmin"),
    ]


def _count_flags(photometry: ClusterPhotometry) -> dict[str, int]:
    """Count the rows with each flag. A row outside the map counts only as ``outside``."""
    row_flags = (["outside"] if "outside" in flags else flags for flags in photometry.flags)
    return dict(Counter(flag for flags in row_flags for flag in flags).most_common())


def build_cluster_table(
    catalog: Catalog, measured_maps: Sequence[MeasuredMap], *, seed: int, bias: float
) -> Table:
    """Build the table, with the stacks in its metadata.

    Parameters
    ----------
    measured_maps
        The primary map, and optionally a comparison map. Their stacks have the same rows.
    seed
        The seed of the blank fields, for the metadata.
    bias
        The multiplicative bias of the primary map. That of the comparison map is taken as 0.
    """
    primary = measured_maps[0].photometry
    columns = _build_catalog_columns(catalog)
    columns.append(Column(primary.aperture_arcmin, "aperture", unit="arcmin"))
    metadata = {"creator": f"deepsep {__version__}", "seed": seed, "bias": bias}
    stack_rows = select_stack_rows([measured.photometry for measured in measured_maps])
    for prefix, measured in zip(_PREFIXES, measured_maps, strict=False):
        photometry = measured.photometry
        for name in _Y_COLUMNS:
            columns.append(Column(getattr(photometry, name), prefix + name, unit="arcmin2"))
        flag_lists = [",".join(flags) or "ok" for flags in photometry.flags]
        columns.append(Column(flag_lists, prefix + "flags"))
        metadata |= {
            f"{prefix}map": measured.source_name,
            f"{prefix}fwhm_arcmin": float(measured.fwhm_arcmin),
            f"{prefix}ring_arcmin": compute_stack_radii_arcmin(measured.fwhm_arcmin).tolist(),
            f"{prefix}stacks": compute_stacks(
                photometry, catalog.m500_msun, *stack_rows, bias=0 if prefix else bias
            ),
        }
    if np.isfinite(catalog.listed_y_arcmin2).any():
        columns += [
            Column(catalog.listed_y_arcmin2, "catalog_y5r500", unit="arcmin2"),
            Column(catalog.listed_y_error_arcmin2, "catalog_y5r500_error", unit="arcmin2"),
        ]
    return Table(columns, meta=metadata | {"flags": _count_flags(primary)})
