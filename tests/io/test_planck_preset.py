"""The packaged Planck instrument against the archive's beam windows and bandpasses."""

import runpy
from pathlib import Path

import healpy as hp
import numpy as np
import pytest

import deepsep
from benchmarks.planck_beams import integrate_spectrum, read_rimo_bandpass, read_window
from deepsep.io.bands import open_bands
from deepsep.io.maps import open_raw_map
from deepsep.preprocess.header_checks import get_map_beam
from deepsep.preprocess.pipeline import preprocess_maps
from deepsep.simulate.observe import SkyComponents, observe_band
from deepsep.sky import sed
from deepsep.sky.beams import Beam, BeamShape, resolve_beam
from deepsep.sky.instrument import Grid
from deepsep.sky.responses import compute_band_response, integrate_sed_over_bands
from deepsep.sky.units import compute_uk_cmb_per_unit

PLANCK = deepsep.load_instrument("planck")
for_each_band = pytest.mark.parametrize("band", PLANCK.bands, ids=PLANCK.band_names)

# By band: two multipoles and the archive's B_l there.
WINDOW_SAMPLES = {
    "30": {50: 0.9701, 200: 0.7204},
    "44": {50: 0.9819, 200: 0.7806},
    "70": {100: 0.9777, 700: 0.5232},
    "100": {500: 0.8437, 1500: 0.2157},
    "143": {500: 0.9026, 1500: 0.4192},
    "217": {500: 0.9529, 1500: 0.6668},
    "353": {500: 0.951, 1500: 0.6671},
    "545": {500: 0.946, 1500: 0.672},
    "857": {500: 0.948, 1500: 0.7127},
}


def drop_published_conversion(band):
    bandpass = band.bandpass.model_copy(update={"published_conversion": None})
    return band.model_copy(update={"bandpass": bandpass})


@for_each_band
def test_beam_matches_sampled_archive_values(band):
    samples = WINDOW_SAMPLES[band.name]
    window = band.beam.compute_window(max(samples))[list(samples)]
    np.testing.assert_allclose(window, list(samples.values()), rtol=1e-3)


@for_each_band
def test_beam_matches_the_archive_window(shared, band):
    expected = read_window(band)[: band.beam.shape.lmax + 1]
    error = np.abs(band.beam.compute_window(len(expected) - 1) / expected - 1)
    # LFI's windows are Monte Carlo estimates, which scatter by 0.1 % or more from l to l.
    assert error[expected > 0.2].max() < (5e-3 if band.ghz < 90 else 1e-3)
    assert error[:1000][expected[:1000] > 0.5].mean() < 3e-4
    assert error.max() < 0.01


@for_each_band
def test_bandpass_matches_direct_integration_of_the_rimo(shared, band):
    rimo, index = read_rimo_bandpass(band), PLANCK.band_names.index(band.name)
    for compute_sed in (
        lambda ghz: sed.compute_modified_blackbody_sed(ghz, 1.4, 25, 353),
        lambda ghz: sed.compute_modified_blackbody_sed(ghz, 1.7, 10.7, 353),
        lambda ghz: ghz**-3.1,
        lambda ghz: ghz**-2.14,
    ):
        expected = integrate_spectrum(compute_sed, rimo)
        assert integrate_sed_over_bands(compute_sed, PLANCK)[index] == pytest.approx(
            expected, rel=1e-4
        )
    y_response = 1e6 * integrate_spectrum(sed.compute_thermal_sz_sed, rimo)
    assert compute_band_response("y", PLANCK)[index] == pytest.approx(y_response, rel=2e-3)
    unpublished = drop_published_conversion(band)
    for unit, compute_sed in [
        ("K_RJ", np.ones_like),
        ("MJy/sr", lambda ghz: band.ghz / ghz / sed.compute_mjy_sr_per_k_rj(ghz)),
    ]:
        expected = 1e6 * integrate_spectrum(compute_sed, rimo)
        assert compute_uk_cmb_per_unit(unit, unpublished) == pytest.approx(expected, rel=1e-4)
    co_lines_ghz = 115.271 * np.arange(1, 10)
    expected = np.array([rimo.compute_line_response(ghz) for ghz in co_lines_ghz])
    responses = np.array([band.bandpass.compute_line_response(ghz) for ghz in co_lines_ghz])
    is_in_band = np.interp(co_lines_ghz, rimo.ghz, rimo.transmission) > 0.02 * max(
        rimo.transmission
    )
    is_in_band &= co_lines_ghz < rimo.ghz[-1]
    np.testing.assert_allclose(responses[is_in_band], expected[is_in_band], rtol=2e-3)
    assert np.all(responses[~is_in_band] <= 1.01 * expected[~is_in_band] + 1e-9)


@pytest.mark.parametrize("band", PLANCK.bands[3:], ids=PLANCK.band_names[3:])
def test_published_conversion_is_used_and_near_the_bandpass_integral(band):
    unpublished = drop_published_conversion(band)
    assert compute_uk_cmb_per_unit("MJy/sr", band) == pytest.approx(1e6 / band.mjy_sr_per_k_cmb)
    assert compute_uk_cmb_per_unit("MJy/sr", unpublished) == pytest.approx(
        compute_uk_cmb_per_unit("MJy/sr", band), rel=5e-3
    )


@for_each_band
def test_fitting_script_reproduces_the_preset(shared, band):
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts/fit_planck.py"))
    window, measured = script["read_measured"](shared / "data/instrument", band)
    shape, bandpass = script["fit_beam_shape"](window, band), script["fit_bandpass"](measured, band)
    np.testing.assert_allclose(shape.coefficients, band.beam.shape.coefficients, atol=2e-6)
    np.testing.assert_allclose(bandpass.ghz, band.bandpass.ghz)
    np.testing.assert_allclose(bandpass.transmission, band.bandpass.transmission, atol=1e-5)


@pytest.mark.parametrize("name", ["planck-cmb", "planck-y", "planck-hfi-y"])
def test_packaged_model_instrument_equals_preset(name):
    instrument = deepsep.load(name).metadata.instrument
    assert instrument == deepsep.load_instrument(instrument.name)


@for_each_band
def test_resolve_beam_returns_gaussian_unless_fwhm_is_effective_fwhm(band):
    effective_fwhm_arcmin = band.beam.effective_fwhm_arcmin
    assert resolve_beam(float(np.float32(effective_fwhm_arcmin)), None, band.beam) == band.beam
    for fwhm_arcmin in (
        band.beam.fwhm_arcmin,
        *(round(effective_fwhm_arcmin, digits) for digits in range(4)),
    ):
        assert resolve_beam(fwhm_arcmin, band.beam) == Beam(fwhm_arcmin=fwhm_arcmin)


def test_beam_shape_is_omitted_from_dumps_and_validated():
    assert Beam(fwhm_arcmin=5).model_dump() == {"fwhm_arcmin": 5, "table": None}
    with pytest.raises(ValueError, match="Refit"):
        Beam(fwhm_arcmin=5, shape=BeamShape(lmax=100, coefficients=(1,)))
    with pytest.raises(ValueError, match="fwhm_arcmin > 0"):
        Beam(fwhm_arcmin=0, shape=BeamShape(lmax=100, coefficients=(0,)))


def test_observe_band_applies_beam_shape_and_fwhm_error(rng):
    band, grid = PLANCK.get_band("30"), Grid(nside=128, fwhm_arcmin=0)
    alm = grid.geometry.draw_gaussian_modes((np.arange(384) < 200) * 1.0, rng)

    def measure_window(fractional_fwhm_error):
        errors = np.array([0, fractional_fwhm_error / band.beam_error, 0, 0])
        observed = hp.map2alm(observe_band(SkyComponents(alm, [], {}, []), band, grid, errors), 383)
        return hp.alm2cl(observed, alm)[150] / hp.alm2cl(alm)[150]

    window = band.beam.compute_window(150)[150]
    assert measure_window(0) == pytest.approx(
        window * grid.geometry.compute_pixel_window(150)[150], 1e-4
    )
    assert measure_window(0.1) / measure_window(0) == pytest.approx(window**0.2, 1e-4)


def test_simulated_files_and_arrays_keep_their_beams(tmp_path):
    options = {"nside": 16, "fwhm_arcmin": 0, "cosmologies": 1}
    deepsep.simulate_files(tmp_path, progress=False, **options)
    files = sorted(tmp_path.glob("sky0000/[0-9]*.fits"))
    gaussian = deepsep.load_instrument(
        Path(deepsep.__file__).parent / "instruments/planck-format-1.toml"
    )
    for source in (files, deepsep.simulate_sky(**options).sky):
        for instrument in (PLANCK, gaussian):
            raw_maps = open_bands(source, instrument)
            beams = [get_map_beam(raw_maps[band.name], band) for band in instrument.bands]
            assert beams == [band.beam for band in PLANCK.bands]
    overridden = open_bands(files, PLANCK, fwhm_arcmin={"100": 9.68})["100"]
    assert get_map_beam(overridden, PLANCK.get_band("100")) == Beam(fwhm_arcmin=9.68)
    assert (
        get_map_beam(open_raw_map(np.zeros(3072)), PLANCK.get_band("100"))
        == PLANCK.get_band("100").beam
    )


@pytest.mark.parametrize("instrument", [None, "planck"])
def test_power_spectrum_deconvolves_beam_shape(tmp_path, instrument):
    deepsep.simulate_files(tmp_path, nside=16, fwhm_arcmin=0, cosmologies=1, progress=False)
    path, mask = tmp_path / "sky0000/70.fits", np.abs(hp.pix2vec(16, np.arange(3072))[2]) > 0.5
    shaped, gaussian = (
        deepsep.power_spectrum(path, mask=mask, instrument=instrument, **beam).table["D_ell"]
        for beam in ({}, {"fwhm_arcmin": 13.22})
    )
    np.testing.assert_allclose(gaussian / shaped, 0.9917**2, rtol=1e-3)  # LFI's B_l at low l


def test_preprocess_maps_converts_archive_beams_to_common_gaussian(shared, rng):
    nside, lmax, fwhm_arcmin = 128, 250, 60
    alm = Grid(nside=nside, fwhm_arcmin=0).geometry.draw_gaussian_modes(np.ones(lmax + 1), rng)
    maps = {
        band.name: hp.alm2map(hp.almxfl(alm, read_window(band)[: lmax + 1]), nside)
        for band in PLANCK.bands
    }
    grid = Grid(nside=nside, fwhm_arcmin=fwhm_arcmin)
    sky = preprocess_maps(
        open_bands(maps, PLANCK, unit="uK_CMB"), PLANCK, grid, check_plausibility=False
    )
    expected = hp.alm2map(alm, nside, fwhm=np.radians(fwhm_arcmin / 60))
    np.testing.assert_allclose(sky.uk_cmb @ expected / (expected @ expected), 1, atol=3e-4)


def test_packaged_model_accepts_format_1_model_id():
    assert deepsep.load("planck-cmb").matches_digest("f58f8b3e430aa5ca")
