"""Instrument files, with their beams, bandpasses and variance maps."""

import healpy as hp
import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table

import deepsep
from deepsep.io.instruments import load_instrument, read_depth_maps
from deepsep.io.response_curves import read_bandpass, read_beam
from deepsep.runtime.errors import InputError
from deepsep.sky.units import compute_uk_cmb_per_unit

FIRST_BAND = "[[bands]]\nname = 40\nghz = 40\nfwhm_arcmin = 30\nnoise_uk_arcmin = 10\n"


@pytest.fixture
def write_instrument(tmp_path):
    def write(second_band):
        path = tmp_path / "mine.toml"
        text = f"\ufeff{FIRST_BAND}[[bands]]\nname = 'b'\nghz = 90\n{second_band}"
        path.write_text(text.replace("\n", "\r\n"), encoding="utf-8")
        return path

    return write


def test_load_instrument_returns_preset_bands():
    assert load_instrument("planck").band_names[:4] == ("30", "44", "70", "100")
    assert load_instrument("planck-hfi").band_names == ("100", "143", "217", "353", "545", "857")
    assert load_instrument("wmap-1deg").band_names == ("K", "Ka", "Q", "V", "W")


def test_load_instrument_resolves_relative_beam_bandpass_and_variance_files(
    write_instrument, tmp_path, write_map
):
    beam = np.column_stack([np.arange(900), hp.gauss_beam(np.radians(1 / 3), 899)])
    np.savetxt(tmp_path / "beam.txt", beam, header="l B_l")
    (tmp_path / "band.csv").write_text("100,0\n90,1\n80,0\n")
    is_observed = np.arange(3072) < 1500
    write_map("variance.fits", np.where(is_observed, 4e-6, 0), "mK^2")
    path = write_instrument(
        "beam_file='beam.txt'\nbandpass_file='band.csv'\nvariance_map='variance.fits'"
    )
    instrument = load_instrument(path)
    assert instrument.get_band("b").beam.fwhm_arcmin == pytest.approx(20)
    assert np.dot(*instrument.get_band("b").bandpass.sample_transmission()) == pytest.approx(90)
    np.testing.assert_allclose(
        read_depth_maps(instrument, 8)["b"][:300], 2 * hp.nside2resol(16, True), 1e-6
    )
    np.testing.assert_array_equal(
        deepsep.simulate_sky(instrument=path, nside=16).sky.valid, is_observed
    )


def test_load_instrument_reads_planck_beam_file(shared, write_instrument):
    beam_path = shared / "data/instrument/Bl_T_R3.01_fullsky_100x100.fits"
    instrument = load_instrument(write_instrument(f"beam_file='{beam_path}'\nnoise_uk_arcmin=1"))
    beam = instrument.get_band("b").beam
    np.testing.assert_array_equal(beam.compute_window(4000), fits.getdata(beam_path).field(0))
    assert beam.fwhm_arcmin == pytest.approx(9.68, rel=0.05)


def test_rimo_bandpasses_reproduce_published_unit_conversions(shared, tmp_path):
    mjy_sr_per_k_cmb = {
        "30": 23.5099,
        "44": 55.7349,
        "70": 129.1869,
        "100": 244.1,
        "545": 58.04,
        "857": 2.268,
    }
    planck, lines = load_instrument("planck"), []
    for name in mjy_sr_per_k_cmb:
        rimo = next(shared.glob(f"data/instrument/{'L' if int(name) < 100 else 'H'}FI_RIMO*"))
        beam = rimo if int(name) < 100 else next(rimo.parent.glob(f"Bl_T*{name}.fits"))
        lines += [
            f"[[bands]]\nname = {name}\nghz = {planck.get_band(name).ghz}\nnoise_uk_arcmin = 1"
        ]
        lines += [f"bandpass_file = '{rimo}'\nbeam_file = '{beam}'"]
    (path := tmp_path / "planck.toml").write_text("\n".join(lines))
    for band in load_instrument(path).bands:
        assert 1e6 / compute_uk_cmb_per_unit("MJy/sr", band) == pytest.approx(
            mjy_sr_per_k_cmb[band.name], rel=5e-3
        )
        assert band.beam.fwhm_arcmin == pytest.approx(
            planck.get_band(band.name).beam.fwhm_arcmin, 0.1
        )


def test_read_bandpass_selects_and_converts_rimo_channel(tmp_path, write_instrument):
    def build_table(name, unit, *columns):
        return fits.table_to_hdu(Table(columns, units=[unit, None], meta={"EXTNAME": name}))

    ghz, transmission = np.linspace(80, 100, 21), np.ones(21)
    tables = [
        build_table("BANDPASS_030", "GHz", ghz / 3, transmission),
        build_table("BANDPASS_090", "GHz", ghz, ghz**2),
    ]
    fits.HDUList([fits.PrimaryHDU(), *tables]).writeto(tmp_path / "lfi.fits")
    build_table("BANDPASS_F090", "1/cm", ghz / 29.9792458, transmission).writeto(
        tmp_path / "hfi.fits"
    )
    for name in ("lfi", "hfi"):
        path = write_instrument(f"noise_uk_arcmin=1\nfwhm_arcmin=9\nbandpass_file='{name}.fits'")
        bandpass = load_instrument(path).get_band("b").bandpass
        np.testing.assert_allclose([bandpass.ghz, bandpass.transmission], [ghz, transmission])
    with pytest.raises(InputError, match=r"lfi\.fits.*30, 90 GHz, and none for 200"):
        read_bandpass(tmp_path / "lfi.fits", 200)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fwhm_arcmin = 9", "noise_uk_arcmin or variance_map"),
        ("noise_uk_arcmin = 1", "fwhm_arcmin or beam_file"),
        ("noise_uk_arcmin = 1\nfwhm = 9", "unknown key"),
        ("noise_uk_arcmin = -1\nfwhm_arcmin = 9", "noise_uk_arcmin = -1"),
        ("noise_uk_arcmin = 1\nbeam_file = 'missing.txt'", "missing.txt"),
        ("noise_uk_arcmin = 1\nfwhm_arcmin = 9\nedges_ghz = [8, 10]", "far from"),
        ("noise_uk_arcmin = one\n", "line 9"),
    ],
)
def test_load_instrument_rejects_invalid_file(write_instrument, text, message):
    with pytest.raises(InputError, match=f"mine.toml.*{message}"):
        load_instrument(write_instrument(text))


def test_read_beam_accepts_multipole_column(tmp_path):
    window = hp.gauss_beam(np.radians(0.5), 900)
    Table({"ELL": np.arange(901), "BL": window}).write(tmp_path / "beam.fits")
    np.testing.assert_allclose(read_beam(tmp_path / "beam.fits").compute_window(900), window)
    np.savetxt(tmp_path / "ell.txt", np.arange(901))
    with pytest.raises(InputError, match="B_l"):
        read_beam(tmp_path / "ell.txt")


def test_select_bands_accepts_act_style_names():
    assert load_instrument("planck").select_bands(["f070", "F100", "0143"]).band_names == (
        "70",
        "100",
        "143",
    )
