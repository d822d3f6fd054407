"""`deepsep clusters`: measure the integrated Compton parameter of catalogued clusters."""

import logging
from functools import partial
from pathlib import Path

import numpy as np
from astropy.table import Table

from deepsep.clusters.photometry import measure_photometry
from deepsep.clusters.resources import check_photometry_resources
from deepsep.clusters.table import MeasuredMap, build_cluster_table
from deepsep.clusters.y_maps import open_y_source, override_beams, read_y_map
from deepsep.io.atomic_writes import FileWriter, write_files_atomically
from deepsep.io.catalog.reader import describe_catalog, read_catalog
from deepsep.io.files import PathLike, wrap_input_errors
from deepsep.io.fits.columns import check_columns_used
from deepsep.io.maps import InputLayout, open_raw_map
from deepsep.io.output_paths import check_output_files
from deepsep.io.text.tables import write_ecsv
from deepsep.options.clusters import ClusterOptions
from deepsep.options.keywords import accept_options
from deepsep.preprocess.plausibility.positions import check_positions_against_map
from deepsep.report.clusters import render_clusters_report

log = logging.getLogger(__name__)


@accept_options(ClusterOptions)
def measure_clusters(options: ClusterOptions) -> Table:
    """Measure the integrated Compton parameter ``Y = int y dOmega`` of catalogued clusters.

    Returns
    -------
    astropy.table.Table
        One row per catalogue row, in the same order. Y is in arcmin^2. It may be negative, and is
        NaN where it cannot be measured. The columns are:

        - ``name``, ``ra``, ``dec``, ``glon``, ``glat`` (deg), ``redshift``, ``m500`` (solar
          masses) and ``theta500`` (arcmin), from the catalogue.
        - ``y5r500``, ``y5r500_error``: Y within 5 R500, from the profile fit.
        - ``aperture`` (the radius in arcmin), ``y_aperture``, ``y_aperture_error``.
        - ``flags``: ``ok``, or the quality flags, separated by commas.
        - ``compare_*``: the Y columns and the flags for the map `compare`.
        - ``catalog_y5r500``, ``catalog_y5r500_error``: the catalogue's values, if it has any.

        ``meta["flags"]`` has the row count of each flag. ``meta["stacks"]`` lists the averages of
        the unflagged rows: all of them, then the terciles in M500 if at least 15 have a mass. Each
        stack has the keys ``name``, ``clusters`` (the row count), ``y5r500`` and ``profile`` (y at
        the radii ``meta["ring_arcmin"]``). The last two have the keys ``clusters``, ``mean``,
        ``noise`` and ``signal_to_noise``.

    Raises
    ------
    InputError
        If an option, the catalogue or a map is invalid, or if a map's beam is unknown.

    Notes
    -----
    The profile fit follows Pratt et al. (2025). The pressure profile of Arnaud et al. (2010),
    truncated at 5 R500, projected and convolved with the beam, is fitted together with a constant
    to the mean y in twelve rings. The position and theta500 are fixed at the catalogue's values.

    The aperture radius defaults to 2 theta500 plus the beam's FWHM. The background is the mean y
    between 2 and 3 radii, and no aperture correction is applied. Other catalogued clusters are
    masked in the fit and in the background, but not in the aperture.

    Each error is the standard deviation of the same estimator at the 100 nearest blank fields, so
    it includes noise, foreground residuals and confusion with uncatalogued clusters.
    """
    report_path = options.report
    if report_path is None and options.out is not None and Path(options.out).name:
        report_path = Path(options.out).with_suffix(".html")
    map_sources = [source for source in (options.y_map, options.compare) if source is not None]
    check_output_files(
        {"--out": options.out, "--report": report_path},
        [*map_sources, options.catalog, options.sources, options.mask],
    )
    layout, catalog = InputLayout.from_options(options), read_catalog(options.catalog)
    raw_maps = [open_y_source(source, layout) for source in map_sources]
    raw_mask = None if options.mask is None else open_raw_map(options.mask, layout)
    check_photometry_resources(raw_maps, raw_mask)
    point_sources = None
    if options.sources is not None:
        point_sources = read_catalog(options.sources, positions_only=True)
    raw_maps = override_beams(raw_maps, options.fwhm_arcmin)
    check_columns_used(options.column, [*raw_maps, raw_mask])
    y_maps = [read_y_map(raw_map, raw_mask) for raw_map in raw_maps]
    if (coordinates := catalog.unconfirmed_coordinates) is not None:
        with wrap_input_errors(describe_catalog(options.catalog)):
            check_positions_against_map(coordinates, y_maps[0].get_values_at, y_maps[0].fwhm_arcmin)

    measure_map = partial(
        measure_photometry,
        catalog=catalog,
        sources=point_sources,
        aperture_arcmin=options.aperture_arcmin,
        seed=options.seed,
        progress=options.progress,
    )
    measured_maps = [
        MeasuredMap(raw_map.source, y_map.fwhm_arcmin, measure_map(y_map))
        for raw_map, y_map in zip(raw_maps, y_maps, strict=True)
    ]
    table = build_cluster_table(catalog, measured_maps, seed=options.seed, bias=options.bias)
    log.info(
        "Measured %d of %d rows. Flags: %s.",
        np.isfinite(table["y_aperture"]).sum(),
        len(table),
        ", ".join(f"{count} {flag}" for flag, count in table.meta["flags"].items()) or "none",
    )
    outputs: dict[PathLike, FileWriter | str] = {}
    if options.out is not None:
        outputs[options.out] = partial(write_ecsv, table)
    if report_path is not None:
        outputs[report_path] = render_clusters_report(table)
    write_files_atomically(outputs)
    return table
