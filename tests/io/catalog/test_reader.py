"""Catalog dialects, column units and rejected tables."""

import astropy.units as u
import healpy as hp
import numpy as np
import pytest
from astropy.table import Table

from benchmarks.shared import MCXC, PSZ2
from deepsep import InputError
from deepsep.io.catalog.reader import read_catalog
from deepsep.sky.catalog import build_cluster_mask
from deepsep.sky.sphere import Sphere

REFERENCE_CSV = "name,RA,DEC,z,M500\nComa,194.95,27.98,0.0231,7.2\nfar,15,-5.5,,\n"


def read_csv_text(tmp_path, text):
    (path := tmp_path / "clusters.csv").write_bytes(text.encode())
    return read_catalog(path)


def assert_catalogs_equal(actual, expected):
    assert actual.names.tolist() == ["Coma", "far"]
    np.testing.assert_allclose(actual.vectors, expected.vectors, atol=2e-6)
    np.testing.assert_allclose(actual.theta500_arcmin, expected.theta500_arcmin, rtol=1e-3)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + REFERENCE_CSV.replace("\n", "\r\n"),
        REFERENCE_CSV.replace(",", ";").replace(".", ","),
        REFERENCE_CSV.replace(",", "\t"),
        "name,RA (hours),DEC (degrees),z,M500 (10^15 Msun)\n"
        "Coma,12.996667,27.98,0.0231,0.72\nfar,1,-5.5",
        "name,ra,dec,R500 [arcmin]\nComa,194.95,27.98,48.34\nfar,15,-5.5",
        "Cluster list: RA DEC z M500\n" + REFERENCE_CSV,
        "# RA, Dec J2000\n" + REFERENCE_CSV,
        "# RA, Dec J2000,,,\n" + REFERENCE_CSV.replace("M500\n", "M500\n# RA, Dec in degrees\n"),
        "Clusters: RA DEC z M500\n" + REFERENCE_CSV.replace(",", " "),
        "# Columns: " + REFERENCE_CSV.replace(",", " "),
        REFERENCE_CSV + "Total,209.95,22.48,0.0231,7.2\n\nSource: my notes\n",
        REFERENCE_CSV.replace("far", "name,RA,DEC,z,M500\nfar"),
        "name,RA,DEC,z,M500\n#,h,deg,,1e15Msun\nComa,12.996667,27.98,0.0231,0.72\nfar,1,-5.5",
        "name RA        DEC    z      R500 [kpc]\n"
        "Coma 12:59:48  27.98  0.0231 1352\nfar  01:00:00  -5.5          1000\n",
        "name,RAh,RAm,RAs,DEd,DEm,DEs,z,M500\nComa,12,59,48,27,58,48,0.0231,7.2\nfar,1,0,0,-5,30,0",
        REFERENCE_CSV.replace("M500", "R500 [kpc]").replace("7.2", '"1,352"'),
        "name;RA;DEC;z;R500 [kpc]\nComa;194,95;27,98;0,0231;1.352\nfar;15;-5,5",
        "name,RA,DEC,z_phot,z_spec,M500\nComa,194.95,27.98,0.03,0.0231,7.2\nfar,15,-5.5",
        REFERENCE_CSV.replace(",z,", ",cz,").replace("0.0231", "6925.2"),
        'Name\tRAJ2000\tDEJ2000\tz\tM500\n\t"h:m:s"\tdeg\t\t10+14Msun\n--\t--\t--\t-\t--\n'
        "Coma\t12 59 48\t27.98\t0.0231\t7.2\nfar\t01 00 00\t-5.5",
        REFERENCE_CSV.replace(",", " , "),
        "name,RA,DEC,z,M500\n,hours,[deg],-,1e15 Msun\n"
        "Coma,12.996667,27.98,0.0231,0.72\nfar,1,-5.5",
        REFERENCE_CSV.replace("M500", "M500,note").replace("7.2", '7.2,"two\nlines"'),
        "Clusters with RA and DEC in degrees\n\n"
        + REFERENCE_CSV.replace("\nfar", "\n,,,,\n\n# note\nfar"),
        "# name  ra   dec z m500\n Coma 194.95  27.98 0.0231 7.2e14\n far 15 -5.5 -1 0\n",
        'NAME,RAdeg,DEdeg,Redshift,MSZ,\n"Coma",194.95,27.98,0.0231,7.2,\nfar,15,-5.5,NaN,--,\n',
        "name,RA (J2000),Dec (J2000),z,R500 [kpc]\n"
        "Coma,12:59:48,+27:58:48,0.0231,1352\nfar,01h00m,-5d30m\n",
    ],
)
def test_read_catalog_accepts_csv_dialects(tmp_path, text):
    assert_catalogs_equal(read_csv_text(tmp_path, text), read_csv_text(tmp_path, REFERENCE_CSV))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("M500_1e14Msun", 7.2),
        ("M_500c_1e15_Msun", 0.72),
        ("M500/1e13", 72),
        ("M500_Msun", 7.2e14),
        ("M500 (10¹⁴ M☉)", 7.2),
        (r"$M_{500}$ [$10^{14} M_\odot$]", 7.2),
        ("M500 [1e14 Msun/h]", 5.04),
        ("M500 [10^14 h^-1 Msun]", 5.04),
        ("M500 [1e14 h_70^-1 Msun]", 7.2),
        ("M500cUPP", 7.2),
        ("logM500", 14.85733),
        ("log10(M500/Msun)", 14.85733),
        ("M500 (log10 Msun)", 14.85733),
        ("log_M500_1e14Msun", 0.85733),
        ("R500_kpc", 1352),
        ("r500c_Mpc_h", 0.9464),
        ("R500_deg", 0.8057),
        ("theta_500_arcsec", 2900.4),
        ("θ500 (deg)", 0.8057),
    ],
)
def test_read_catalog_applies_the_unit_in_a_column_name(tmp_path, name, value):
    text = REFERENCE_CSV.replace("M500", name).replace("7.2", str(value))
    assert_catalogs_equal(read_csv_text(tmp_path, text), read_csv_text(tmp_path, REFERENCE_CSV))


@pytest.mark.parametrize("suffix", ["fits", "ecsv", "fits.gz"])
def test_read_catalog_applies_column_units_to_galactic_positions(tmp_path, suffix):
    expected = read_csv_text(tmp_path, REFERENCE_CSV)
    lon, lat = np.radians(hp.vec2ang(expected.vectors, lonlat=True)) * u.rad
    theta = np.ma.masked_invalid(expected.theta500_arcmin / 60)
    table = Table(
        {"Name": ["Coma", "far"], "GLON": lon, "GLAT": lat, "theta500": theta},
        units={"theta500": "deg"},
    )
    table.write(path := tmp_path / f"clusters.{suffix}")
    assert_catalogs_equal(read_catalog(path), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y\n1,2\n", "no header row"),
        ("ra,dec\n", "0 rows"),
        ("ra,dec,z,m500 (keV)\n1,2,0.1,4.2\n", "not understood"),
        ("ra,dec,z,r500 (comoving Mpc)\n1,2,0.1,1\n", "not understood"),
        ("ra,dec,z,M200\n1,2,0.1,4\n", "'M200' looks like a cluster size"),
        ("ra,dec,z,M500_wl\n1,2,0.1,4\n", "'M500_wl' looks like a cluster size"),
        ("ra,dec,z,SZ_M500\n1,2,0.1,4\n", "'SZ_M500' looks like a cluster size"),
        ("ra,dec,z,logM\n1,2,0.1,14\n", "'logM' looks like a cluster size"),
        ("name ra dec\nComa 194.9 27.9\nAbell Ten 207.2 26.5\n", "line 3 has 4 cells"),
        ("RA DEC of my clusters\n1 2 0.1 4\n", "no header row"),
        ("ra,dec,radius\n1,2,4\n", "'radius' looks like a cluster size"),
        ("ra,dec,z_xray,M500\n1,2,0.1,4\n", "'z_xray' is not a known name"),
        ("ra,dec,z,z\n1,2,0.1,0.2\n", "two different columns named 'z'"),
        ("ra dec z m500\n1 2 0.1 4\n10.5 20.5 4\n", "line 3 has 3 cells"),
        ("Positions in B1950\nra,dec\n1,2\n", "RA_B1950"),
        ("ra,dec\n#DIV/0!,2\n3,4\n", "row 1"),
        ("ra,dec\n125948,275848\n", "sexagesimal"),
        ("ra,dec,z,R500 [kpc]\n1,2,0.1,1.190\n", "thousands separators"),
        ("ra,dec,z\n1,2,about 0.1\n", "row 1"),
        ("ra,dec\n1,5,2,5\n", "line 2 has 4 cells"),
        ("ra,dec,z,r500\n1,2,0.1,900\n", "probably in kpc"),
        ("ra,dec,z,m500\n1,2,0.1,5000\n", "solar masses"),
    ],
)
def test_read_catalog_rejects_ambiguous_tables(tmp_path, text, message):
    with pytest.raises(InputError, match=f"clusters.csv.*{message}"):
        read_csv_text(tmp_path, text)


def test_read_catalog_reproduces_mcxc_angular_sizes(shared):
    table = Table.read(MCXC, unit_parse_strict="silent")
    expected = table["R500"] * 1e3 / table["Scale"] / 60
    for path in MCXC, MCXC.with_name("MCXC.csv"):
        np.testing.assert_allclose(read_catalog(path).theta500_arcmin, expected, rtol=0.02)


def test_build_cluster_mask_matches_published_szu_mask(shared):
    is_unmasked = build_cluster_mask([read_catalog(PSZ2), read_catalog(MCXC)], Sphere(2048))
    published_mask = hp.read_map(shared / "reference/szu/mask.fits.gz", dtype=np.float32) > 0.5
    assert 0.975 < is_unmasked.mean() < 0.983
    assert np.mean(~is_unmasked[~published_mask]) > 0.7


def test_read_catalog_rejects_truncated_ecsv_header_and_vector_column(tmp_path):
    (tmp_path / "a.ecsv").write_text("# %ECSV 1.0\n# ---\n")
    Table({"RA": [[1.0, 2.0]], "DEC": [3.0]}).write(tmp_path / "a.fits")
    for name, message in (("a.ecsv", "header"), ("a.fits", "several values")):
        with pytest.raises(InputError, match=f"{name}.*{message}"):
            read_catalog(tmp_path / name)
