"""Cluster photometry on simulated maps with known Y, and on Planck's map of Coma."""

import healpy as hp
import numpy as np
import pytest
import scipy.ndimage
from astropy.coordinates import SkyCoord
from astropy.table import Table

import deepsep
from benchmarks.real_coma import COMA
from benchmarks.shared import MILCA
from deepsep.clusters.estimators import compute_signal_to_noise
from deepsep.clusters.photometry import measure_photometry
from deepsep.clusters.rings import YMap
from deepsep.sky.beams import ARCMIN
from deepsep.sky.catalog import Catalog
from deepsep.sky.plane import Plane
from deepsep.sky.pressure import compute_y_profile

SHAPE = (500, 560)


@pytest.fixture(scope="module")
def wcs(make_wcs):
    return make_wcs(SHAPE)


def paint_clusters(wcs, table):
    pixels = wcs.pixel_to_world(*np.indices(SHAPE)[::-1])
    y_map = np.zeros(SHAPE)
    for row in table:
        radii_arcmin = pixels.separation(SkyCoord(row["ra"], row["dec"], unit="deg")).arcmin
        y_map += row["Y"] * compute_y_profile(radii_arcmin, row["theta500"], 10)
    return y_map


def build_catalog(wcs, columns, rows, **extra_columns):
    positions = wcs.pixel_to_world(columns, rows)
    return Table({"ra": positions.ra.deg, "dec": positions.dec.deg, **extra_columns})


def draw_noise(rng):
    return scipy.ndimage.gaussian_filter(rng.normal(0, 8e-6, SHAPE), 1.7)


def test_measure_clusters_recovers_signed_y_despite_monopole_and_neighbors(wcs):
    table = build_catalog(
        wcs,
        [100.3, 130, 400, 280],
        [100, 110.7, 120, 300],
        theta500=[2, 8, 5, 25],
        Y=[2e-3, 0.02, -4e-3, 0.1],
    )
    y = paint_clusters(wcs, table) + 3e-5
    result = deepsep.measure_clusters(y, catalog=table, wcs=wcs, fwhm_arcmin=10)
    np.testing.assert_allclose(result["y5r500"], table["Y"], rtol=0.01)
    assert result["flags"].tolist() == ["ok", "ok", "ok", "too_large"]
    wide_aperture_result = deepsep.measure_clusters(
        y, catalog=table, wcs=wcs, fwhm_arcmin=10, aperture_arcmin=40
    )
    assert wide_aperture_result["y_aperture"][2] == pytest.approx(-4e-3, rel=0.01)


@pytest.mark.parametrize("frame", ["G", "C"])
def test_profile_fit_includes_healpix_pixel_window(frame, write_map):
    position = SkyCoord(40, 50, unit="deg", frame="galactic")
    center = (position if frame == "G" else position.icrs).cartesian.xyz.value
    fine_map = np.zeros(12 * 512**2)
    pixels = hp.query_disc(512, center, 0.2)
    fine_map[pixels] = compute_y_profile(
        np.degrees(np.arccos(center @ hp.pix2vec(512, pixels))) * 60, 40, 60
    )
    path = write_map("y.fits", hp.ud_grade(fine_map, 128), None, [("FWHM", 60)], coord=frame)
    result = deepsep.measure_clusters(
        path, catalog=Table({"glon": [40], "glat": [50], "theta500": [40]})
    )
    assert result["y5r500"][0] == pytest.approx(1, abs=0.01)


def test_errors_match_scatter_and_stacks_recover_mean_y(wcs, rng):
    columns, rows = np.reshape(np.meshgrid(np.arange(55, 520, 45), np.arange(55, 460, 45)), (2, -1))
    table = build_catalog(
        wcs,
        columns,
        rows,
        theta500=np.full(len(rows), 4.0),
        Y=np.full(len(rows), 2e-3),
        m500=rng.uniform(2, 9, len(rows)),
    )
    result = deepsep.measure_clusters(
        paint_clusters(wcs, table) + draw_noise(rng),
        catalog=table,
        wcs=wcs,
        fwhm_arcmin=10,
        bias=0.1,
    )
    for name in ("y5r500", "y_aperture"):
        assert np.std(result[name]) == pytest.approx(np.mean(result[name + "_error"]), rel=0.25)
    stack = result.meta["stacks"][0]["y5r500"]
    assert len(result.meta["stacks"]) == 4
    assert stack["mean"] == pytest.approx(2e-3, abs=3 * stack["noise"])
    assert stack["signal_to_noise"] == pytest.approx(
        stack["mean"] / np.hypot(stack["noise"], stack["mean"] / 11)
    )
    assert compute_signal_to_noise(10.0, 4.0, -3.0) == pytest.approx(7 / 5)


def test_unmeasurable_rows_are_flagged_and_retained(wcs, rng, write_image, tmp_path, cli):
    y = draw_noise(rng)
    y[190:210, 190:210] = np.nan
    names = ["<b>fine</b>", "outside", "no z", "masked", "source", "edge", "no position", "no mass"]
    table = build_catalog(
        wcs,
        [100, -50, 300, 200, 400, 4, 0, 100],
        [100, 100, 300, 200, 100, 300, 0, 400],
        name=names,
        z=[0.2, 0.2, -1, *[0.2] * 5],
        m500=[5.0] * 7 + [0],
    )
    table["dec"][6] = np.nan
    table.write(tmp_path / "clusters.csv")
    table[4:5].write(tmp_path / "sources.ecsv")
    maps = [
        write_image(name, y * factor, wcs, FWHM=10)
        for name, factor in (("y.fits", 1), ("other.fits", 2))
    ]
    status, _ = cli(
        "clusters",
        maps[0],
        "--catalog",
        tmp_path / "clusters.csv",
        "--out",
        tmp_path / "out.ecsv",
        "--sources",
        tmp_path / "sources.ecsv",
        "--compare",
        maps[1],
    )
    result = Table.read(tmp_path / "out.ecsv")
    assert status == 0
    assert result["name"].tolist() == names
    assert result["flags"].tolist() == [
        "ok",
        "outside",
        "no_redshift",
        "masked",
        "near_source",
        "edge",
        "no_position",
        "no_mass",
    ]
    assert np.flatnonzero(np.isfinite(result["y5r500"])).tolist() == [0, 4, 5]
    assert np.flatnonzero(np.isfinite(result["y_aperture"])).tolist() == [0, 2, 4, 5, 7]
    np.testing.assert_allclose(result["compare_y5r500"], 2 * result["y5r500"])
    page = (tmp_path / "out.html").read_text()
    assert "&lt;b&gt;fine" in page
    assert page.count("<img") == 2


@pytest.mark.parametrize("cards", [{}, {"BMAJ": 10}])
def test_fwhm_does_not_override_beam_of_comparison_map(wcs, write_image, cards):
    table = build_catalog(wcs, [200], [200], theta500=[5.0], Y=[0.01])
    y = paint_clusters(wcs, table)
    smoothed = scipy.ndimage.gaussian_filter(y, np.sqrt((20**2 - 10**2) / (8 * np.log(2))) / 2.5)
    result = deepsep.measure_clusters(
        write_image("y.fits", y, wcs, **cards),
        catalog=table,
        compare=write_image("smoothed.fits", smoothed, wcs, FWHM=20),
        fwhm_arcmin=10,
    )
    assert (result.meta["fwhm_arcmin"], result.meta["compare_fwhm_arcmin"]) == (10, 20)
    np.testing.assert_allclose([result["y5r500"], result["compare_y5r500"]], 0.01, rtol=0.01)


@pytest.mark.parametrize("sized_count", [0, 2])
def test_stacked_profile_includes_rows_without_size(wcs, rng, tmp_path, sized_count):
    table = build_catalog(wcs, [100, 400, 100, 400], [100, 100, 400, 400], theta500=[6.0] * 4)
    table["Y"] = [0.01, 0.02, 0.03, 0.04]
    y = paint_clusters(wcs, table) + draw_noise(rng)
    options = {"catalog": table, "wcs": wcs, "fwhm_arcmin": 10}
    (expected,) = deepsep.measure_clusters(y, **options).meta["stacks"]
    table["theta500"][sized_count:] = np.nan
    result = deepsep.measure_clusters(y, out=tmp_path / "out.ecsv", **options)
    (stack,) = result.meta["stacks"]
    assert (stack["clusters"], stack["y5r500"]["clusters"]) == (4, sized_count)
    assert stack["profile"] == expected["profile"]
    expected_y = 0.015 if sized_count else np.nan
    assert stack["y5r500"]["mean"] == pytest.approx(expected_y, rel=0.1, nan_ok=True)
    assert ">nan" not in (tmp_path / "out.html").read_text()


def test_ecsv_output_escapes_formula_and_comment_prefixes(wcs, rng, tmp_path):
    names = ["=1+1", "+A1", "-2", "@SUM(A1)", "#5", "A-1"]
    table = build_catalog(wcs, np.arange(6) * 80 + 60, np.full(6, 200), name=names)
    result = deepsep.measure_clusters(
        draw_noise(rng), catalog=table, wcs=wcs, fwhm_arcmin=10, out=tmp_path / "out.ecsv"
    )
    assert result["name"].tolist() == names
    written_names = Table.read(tmp_path / "out.ecsv")["name"].tolist()
    assert written_names == [*(f"'{name}" for name in names[:5]), "A-1"]


def test_aperture_y_is_unbiased_for_duplicate_rows(wcs):
    table = build_catalog(wcs, [200, 200.6], [200, 200], theta500=[15, 14], Y=[0.05, 0])
    options = {"wcs": wcs, "fwhm_arcmin": 10, "aperture_arcmin": 80}
    result = deepsep.measure_clusters(paint_clusters(wcs, table), catalog=table, **options)
    np.testing.assert_allclose(result["y_aperture"], 0.05, rtol=0.01)
    assert result["flags"].tolist() == ["blended"] * 2


def test_measure_clusters_accepts_all_sky_image(make_wcs, rng):
    wcs = make_wcs((180, 360), 60, "AIT", (0, 0), ("GLON", "GLAT"))
    table = Table({"glon": [30], "glat": [40], "theta500": [60]})
    result = deepsep.measure_clusters(
        rng.normal(0, 1e-6, (180, 360)), catalog=table, wcs=wcs, fwhm_arcmin=120
    )
    assert abs(result["y5r500"][0]) < 4 * result["y5r500_error"][0]


def test_invalid_input_exits_with_status_2_and_names_cause(wcs, rng, write_image, tmp_path, cli):
    build_catalog(wcs, [100], [100]).write(catalog_path := tmp_path / "c.csv")
    band = write_image("band.fits", draw_noise(rng), wcs, BUNIT="MJy/sr")
    scaled = write_image("scaled.fits", 1e6 * draw_noise(rng), wcs, FWHM=10)
    wrong_beam = write_image("wrong_beam.fits", draw_noise(rng), wcs, BMAJ=10)
    valid_map = write_image("y.fits", draw_noise(rng), wcs)
    for arguments, expected_message in (
        ((band, "--catalog", catalog_path), "not a Compton y map"),
        ((scaled, "--catalog", catalog_path), "scaled"),
        ((valid_map, "--catalog", valid_map), "y.fits"),
        ((valid_map, "--catalog", catalog_path), "--fwhm"),
        ((wrong_beam, "--catalog", catalog_path), "BMAJ"),
        ((valid_map, "--catalog", catalog_path, "--aperture", -3), "--aperture"),
        ((valid_map, "--catalog", catalog_path, "--report", catalog_path), "one of the inputs"),
    ):
        status, output = cli("clusters", *arguments, "--out", tmp_path / "out.ecsv")
        assert (status, expected_message in output) == (2, True), output
    assert not (tmp_path / "out.ecsv").exists()


def test_coma_aperture_y_on_milca_matches_reference_value(shared):
    table = Table({"ra": [COMA.ra.deg], "dec": [COMA.dec.deg]})
    result = deepsep.measure_clusters(MILCA, catalog=table, aperture_arcmin=60, fwhm_arcmin=10)
    assert result["y_aperture"][0] == pytest.approx(0.133, rel=0.01)


@pytest.mark.parametrize("shift", [0, 0.3])
def test_profile_fit_is_independent_of_subpixel_offset(shift):
    plane = Plane.build_square(101, 3).with_center(10, 50)
    vectors = plane.coordinates_to_vectors(np.array([50 + shift]), np.array([50.0])).T
    unknown = np.full(1, np.nan)
    y = compute_y_profile(
        np.arccos((vectors[0] @ plane.compute_unit_vectors()).clip(max=1)) / ARCMIN, 6, 10
    )
    catalog = Catalog(np.array(["a"]), vectors, unknown, unknown, np.full(1, 6.0), unknown, unknown)
    assert measure_photometry(YMap(y, plane, "G", 10), catalog).y5r500 == pytest.approx(1, abs=1e-3)
