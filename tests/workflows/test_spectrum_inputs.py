"""Inputs of `deepsep spectrum` that are converted, masked by default or rejected."""

import logging
from dataclasses import replace

import healpy as hp
import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table

import deepsep
from benchmarks.shared import COMMANDER, COMMON_MASK, WMAP_FILES
from deepsep.io.maps import open_raw_map
from deepsep.io.reference_spectra import get_template_spectrum, read_theory_spectrum
from deepsep.io.response_curves import read_beam
from deepsep.io.results import write_separation
from deepsep.preprocess.dipole import compute_solar_dipole
from deepsep.sky.beams import Beam
from deepsep.sky.geometry import compute_map_window, rotate_vectors
from deepsep.sky.maps import Separation
from deepsep.sky.sphere import Sphere
from deepsep.spectra.estimator import compute_d_ell_factor
from deepsep.spectra.weights import apodize_mask

SPHERE = Sphere(32)
X, _, Z = SPHERE.compute_unit_vectors()
BINARY_MASK = 1.0 * (np.abs(Z) > 0.2)
APODIZED_MASK = np.sin(np.pi / 2 * (np.degrees(np.arcsin(np.abs(Z))) / 20 - 1).clip(0, 1)) ** 2
SMOOTH_WEIGHTS = BINARY_MASK * (0.2 + 0.8 * X**2)
OPTIONS = {"unit": "uK", "fwhm_arcmin": 200, "bin_width": 13}


@pytest.fixture
def cmb(rng):
    """A map with D_l = 1000 uK^2, a beam of 200 arcmin and the pixel window."""
    window = compute_map_window(Beam(fwhm_arcmin=200), SPHERE, 95)
    spectrum = 1000 * window**2 / compute_d_ell_factor(95).clip(1)
    return SPHERE.synthesize_maps(SPHERE.draw_gaussian_modes(spectrum, rng))


def compute_d_ell(source, **options):
    return np.array(deepsep.power_spectrum(source, **OPTIONS | options).table["D_ell"])


def draw_galaxy(rms, frame="G"):
    sin_latitude = rotate_vectors(SPHERE.compute_unit_vectors(), frame, "G")[2]
    return np.random.default_rng(1).normal(0, rms, SPHERE.size) * np.exp(
        -((sin_latitude / 0.07) ** 2)
    )


@pytest.mark.parametrize(
    ("frame", "options"),
    [
        ("G", {}),
        ("C", {"frame": "C"}),
        ("C", {}),
        ("G", {"mask": 1.0 * (X > -0.5)}),
        ("G", {"unit": "y"}),
    ],
)
def test_bright_galactic_plane_is_masked_by_default(cmb, frame, options):
    scale = 1e-8 if options.get("unit") == "y" else 1
    values, options = scale * (cmb + draw_galaxy(200, frame)), OPTIONS | options
    table = deepsep.power_spectrum(values, **options).table
    assert table.meta["galactic_cut_deg"] == 20
    assert np.abs((table["D_ell"] - 1000 * scale**2) / table["D_ell_error"]).max() < 3
    assert compute_d_ell(values, whole_sky=True, **options)[-1] > 2000 * scale**2
    assert deepsep.power_spectrum(scale * cmb, **options).table.meta["galactic_cut_deg"] is None


def test_galactic_excess_beyond_latitude_cut_is_rejected(cmb):
    with pytest.raises(deepsep.InputError, match=r"--mask.*--whole-sky"):
        compute_d_ell(cmb + draw_galaxy(10_000))
    np.testing.assert_allclose(
        compute_d_ell(cmb + draw_galaxy(10_000), mask=APODIZED_MASK),
        compute_d_ell(cmb, mask=APODIZED_MASK),
        rtol=1e-5,
    )


def test_default_cut_matches_common_mask_on_real_maps(shared):
    for path, unit in ((COMMANDER, "uK"), (WMAP_FILES["W"], "mK")):
        options = {"unit": unit, "fwhm_arcmin": 60, "bin_width": 33}
        expected = compute_d_ell(path, mask=COMMON_MASK, **options)
        np.testing.assert_allclose(compute_d_ell(path, **options), expected, rtol=0.06)


def test_commander_quadrupole_is_within_2_sigma_of_best_fit(shared):
    options = {"unit": "uK", "fwhm_arcmin": 60, "bin_width": 1, "lmax": 40, "mask": COMMON_MASK}
    row = deepsep.power_spectrum(COMMANDER, **options).table[0]
    assert 1 < (row["D_ell_theory"] - row["D_ell"]) / row["D_ell_error"] < 2


@pytest.mark.parametrize("estimator", ["master", "polspice"])
@pytest.mark.parametrize("unit", ["uK", "y"])
def test_bandpowers_extend_to_band_limit(rng, tmp_path, estimator, unit):
    rms = 50 if unit == "uK" else 1e-6
    options = {"unit": unit, "fwhm_arcmin": 0, "pixel_window": False, "estimator": estimator}
    noise = rng.normal(0, rms, SPHERE.size)
    result = deepsep.power_spectrum(noise, mask=BINARY_MASK, lmax=95, out=tmp_path, **options)
    expected = result.windows @ (rms**2 * SPHERE.pixel_sr * compute_d_ell_factor(95))
    assert np.abs((result.table["D_ell"] - expected) / result.table["D_ell_error"]).max() < 3.5


def test_pixel_window_deconvolution_is_logged(cmb, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("deepsep"), "propagate", True)
    with caplog.at_level(logging.INFO, "deepsep"):
        compute_d_ell(cmb)
    assert "pixel window of nside 32" in caplog.text
    assert "--no-pixel-window" in caplog.text


@pytest.mark.parametrize("kind", ["smooth", "hits", "two levels", "finer", "random", "clipped"])
def test_weight_map_is_used_as_weights(cmb, rng, kind):
    uniform = rng.uniform(size=SPHERE.size)
    mask = {
        "smooth": SMOOTH_WEIGHTS,
        "hits": np.rint(5000 * SMOOTH_WEIGHTS).astype(int),
        "two levels": BINARY_MASK * np.where(X > 0, 1, 0.4),
        "finer": hp.ud_grade(SMOOTH_WEIGHTS, 64),
        "random": BINARY_MASK * uniform,
        "clipped": BINARY_MASK * (2 * uniform).clip(max=1),
    }[kind]
    result = deepsep.power_spectrum(cmb, mask=mask, **OPTIONS)
    np.testing.assert_array_equal(result.weights > 0, BINARY_MASK > 0)
    if kind in ("random", "clipped"):
        expected = compute_d_ell(cmb, mask=BINARY_MASK)
        np.testing.assert_allclose(result.table["D_ell"], expected, rtol=0.05)
    else:
        expected = hp.ud_grade(mask / max(mask.max(), 1), 32) * apodize_mask(
            BINARY_MASK > 0, SPHERE, 400
        )
        np.testing.assert_allclose(result.weights, expected, atol=1e-3)


def test_positive_sky_map_is_rejected_as_mask(cmb):
    with pytest.raises(deepsep.InputError, match=r"no mask.*divide it by its maximum"):
        compute_d_ell(cmb, mask=cmb + 1000)


@pytest.mark.parametrize("mask", [APODIZED_MASK, SMOOTH_WEIGHTS, 0.2 + 0.8 * X**2])
@pytest.mark.parametrize("fill_value", [0, np.nan])
def test_premultiplied_map_is_rejected_or_divided_by_mask(cmb, mask, fill_value):
    weighted, expected = np.where(mask > 0, cmb * mask, fill_value), compute_d_ell(cmb, mask=mask)
    with pytest.raises(deepsep.InputError, match=r"already multiplied.*--premultiplied"):
        compute_d_ell(weighted, mask=mask)
    divided = compute_d_ell(weighted, mask=mask, premultiplied=True)
    np.testing.assert_allclose(divided, expected, rtol=1e-5)
    cut = compute_d_ell(np.where(mask > 0, cmb, fill_value), mask=mask)
    np.testing.assert_allclose(cut, expected, rtol=0.01)


def test_premultiplied_map_is_rejected_without_mask(cmb, rng, make_wcs):
    with pytest.raises(deepsep.InputError, match="already multiplied"):
        compute_d_ell(np.where(APODIZED_MASK > 0, cmb * APODIZED_MASK, np.nan))
    image = rng.normal(0, 50, (64, 64)) * np.outer(*[np.hanning(66)[1:-1]] * 2)
    with pytest.raises(deepsep.InputError, match="already multiplied"):
        deepsep.power_spectrum(image, wcs=make_wcs((64, 64)), unit="uK", fwhm_arcmin=0)


@pytest.mark.parametrize(
    ("target", "scale"),
    [("cmb", 1), ("cmb", 1e-6), ("cmb", 1e-12), ("cmb", 2.7255e6**-2), ("y", 1), ("y", 1e12)],
)
@pytest.mark.parametrize("is_c_ell", [False, True])
@pytest.mark.parametrize("lmax", [30, 2500])
def test_read_theory_spectrum_converts_to_d_ell(tmp_path, target, scale, is_c_ell, lmax):
    ell = np.arange(2, lmax + 1)
    expected = 1.2 * get_template_spectrum(target)[ell] * (ell / 200) ** 0.05
    stored = scale * expected / (compute_d_ell_factor(lmax)[ell] if is_c_ell else 1)
    np.savetxt(tmp_path / "theory.txt", np.column_stack([ell, stored]))
    np.testing.assert_allclose(read_theory_spectrum(tmp_path / "theory.txt", target)[2:], expected)


def test_unknown_theory_normalization_is_rejected_unless_map_or_flag_resolves_it(cmb, tmp_path):
    np.savetxt(path := tmp_path / "theory.txt", [[2, 10], [95, 10]])
    with pytest.raises(deepsep.InputError, match=r"theory.txt.*--theory-normalization"):
        compute_d_ell(cmb, theory=path)
    for values, options in ((cmb / 10, {}), (cmb, {"theory_normalization": "Dl"})):
        table = deepsep.power_spectrum(values, theory=path, **OPTIONS | options).table
        np.testing.assert_allclose(table["D_ell_theory"], 10)


@pytest.mark.parametrize(
    ("step", "header", "message"),
    [(0.25, "", "non-integer value 0.25"), (1, "theta [arcmin]  B", "angle"), (1, "", "theta")],
)
def test_radial_beam_profile_is_rejected(cmb, write_map, tmp_path, step, header, message):
    theta = np.arange(0, 600, step)
    profile = np.column_stack([theta, 0.5 ** ((theta / 100) ** 2)])
    np.savetxt(tmp_path / "beam.txt", profile, header=header)
    path = write_map("map.fits", cmb, cards=[("FWHM", 200.0)])
    with pytest.raises(deepsep.InputError, match=rf"beam.txt.*{message}.*beam2bl"):
        deepsep.power_spectrum(path, beam=tmp_path / "beam.txt")


def test_squared_beam_is_converted_if_labeled_and_rejected_if_header_contradicts_it(
    cmb, write_map, tmp_path
):
    window = Beam(fwhm_arcmin=200).compute_window(95)
    columns = np.column_stack([np.arange(96), window**2])
    np.savetxt(tmp_path / "named.txt", columns, header="l B_l^2")
    Table({"TT_2_TT": window**2}).write(tmp_path / "named.fits")
    for name in ("named.txt", "named.fits"):
        np.testing.assert_allclose(read_beam(tmp_path / name).compute_window(95), window)
    np.savetxt(tmp_path / "bare.txt", columns)
    path = write_map("map.fits", cmb, cards=[("FWHM", 200.0)])
    with pytest.raises(deepsep.InputError, match=r"B_l\^2"):
        deepsep.power_spectrum(path, beam=tmp_path / "bare.txt")


def test_beam_inconsistent_with_map_power_is_rejected(wmap_sky, write_map, tmp_path):
    theta = np.arange(300)
    options = {"unit": "uK", "mask": np.abs(Sphere(128).compute_unit_vectors()[2]) > 0.3}
    np.savetxt(tmp_path / "theta.txt", np.column_stack([theta, 0.5 ** ((theta / 30) ** 2)]))
    np.savetxt(tmp_path / "squared.txt", Beam(fwhm_arcmin=60).compute_window(383) ** 2)
    for name, message in (("theta.txt", "angle theta"), ("squared.txt", r"B_l\^2")):
        with pytest.raises(deepsep.InputError, match=f"power spectrum.*{message}"):
            deepsep.power_spectrum(wmap_sky.truth, beam=tmp_path / name, **options)
    path = write_map("map.fits", wmap_sky.truth, cards=[("FWHM", 1.0)])
    with pytest.raises(deepsep.InputError, match=r"FWHM.*--fwhm"):
        deepsep.power_spectrum(path, **options)
    np.savetxt(tmp_path / "beam.txt", Beam(fwhm_arcmin=60).compute_window(383))
    actual = deepsep.power_spectrum(wmap_sky.truth, beam=tmp_path / "beam.txt", **options)
    expected = deepsep.power_spectrum(path, fwhm_arcmin=60, **options)
    np.testing.assert_allclose(actual.table["D_ell"], expected.table["D_ell"])


def test_solar_dipole_is_subtracted_from_band_image_only_if_detected(make_wcs, write_image, rng):
    def write_pair(pixel_arcmin):
        wcs, noise = make_wcs((64, 64), pixel_arcmin), rng.normal(0, 100, (64, 64))
        clean = write_image(f"clean{pixel_arcmin}.fits", noise, wcs, BUNIT="uK", FREQ=143, FWHM=0)
        dipole = compute_solar_dipole(open_raw_map(clean).geometry, "G").reshape(64, 64)
        name = f"dipole{pixel_arcmin}.fits"
        return clean, write_image(name, noise + dipole, wcs, BUNIT="uK", FREQ=143, FWHM=0)

    def compute_band_d_ell(path, **options):
        return deepsep.power_spectrum(path, instrument="planck", **options).table["D_ell"]

    clean, with_dipole = write_pair(15)
    expected = compute_band_d_ell(clean, solar_dipole=False)
    for path in (clean, with_dipole):
        np.testing.assert_allclose(compute_band_d_ell(path), expected, rtol=1e-4)
    clean, with_dipole = write_pair(2)
    with pytest.raises(deepsep.InputError, match="--no-solar-dipole"):
        compute_band_d_ell(with_dipole)
    np.testing.assert_allclose(
        compute_band_d_ell(with_dipole, solar_dipole=True),
        compute_band_d_ell(clean, solar_dipole=False),
        rtol=1e-4,
    )


def test_bias_correction_is_rejected_for_ood_inputs(wmap_sky, tmp_path):
    model = deepsep.load("wmap-1deg-cmb")
    truth, statistics = wmap_sky.truth, np.array(model.calibration.input_statistics[:1])
    in_distribution = Separation(
        truth, wmap_sky.sky.grid, "G", model.method_label, np.ones(len(truth))
    )
    in_distribution, out_of_distribution = (
        replace(in_distribution, input_statistics=statistics),
        replace(in_distribution, input_statistics=9 * statistics),
    )
    write_separation(path := tmp_path / "cmb.fits", in_distribution, {"UNUSUAL": True})
    for source in (out_of_distribution, path):
        with pytest.raises(deepsep.InputError, match=r"out of distribution.*--force-correction"):
            deepsep.power_spectrum(source, model=model)
    expected = deepsep.power_spectrum(in_distribution, model=model).table["D_ell"]
    forced = deepsep.power_spectrum(path, model=model, force_correction=True).table["D_ell"]
    np.testing.assert_allclose(forced, expected, rtol=1e-5)
    fits.setval(path, "UNUSUAL", value=False, ext=1)
    np.testing.assert_allclose(deepsep.power_spectrum(path, model=model).table["D_ell"], forced)
