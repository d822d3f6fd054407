"""`deepsep spectrum` end to end, on real and simulated maps."""

import shutil
import subprocess
import sys

import healpy as hp
import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table

import deepsep
from benchmarks.real_spectra import bin_planck_spectrum
from benchmarks.shared import COMMANDER, COMMON_MASK, WMAP_FILES
from deepsep.sky.beams import Beam
from deepsep.sky.geometry import compute_map_window
from deepsep.sky.plane import Plane
from deepsep.sky.sphere import Sphere
from deepsep.spectra.estimator import compute_d_ell_factor

SPHERE = Sphere(32)
BEAM_CARDS = [("FWHM", 200.0)]
MASK = np.abs(SPHERE.compute_unit_vectors()[2]) > 0.2


@pytest.fixture
def cmb(rng):
    """A map with D_l = 1000 uK^2, a beam of 200 arcmin and the pixel window."""
    window = compute_map_window(Beam(fwhm_arcmin=200), SPHERE, 95)
    return SPHERE.synthesize_maps(
        SPHERE.draw_gaussian_modes(1000 * window**2 / compute_d_ell_factor(95).clip(1), rng)
    )


def compute_d_ell(*arguments, **options):
    return np.array(deepsep.power_spectrum(*arguments, **options).table["D_ell"])


def test_commander_spectrum_matches_planck_release(shared, cli, tmp_path):
    flags = ["--mask", COMMON_MASK, "--fwhm", 60, "--unit", "uK", "--bin-width", 33]
    assert cli("spectrum", COMMANDER, *flags, "--out", tmp_path)[0] == 0
    table = Table.read(tmp_path / "bandpowers.ecsv")[1:7]
    assert (table["ell_min"][0], table["ell_max"][-1], table["D_ell"].unit) == (35, 232, "uK2")
    np.testing.assert_allclose(table["D_ell"], bin_planck_spectrum(table), rtol=0.025)


def test_corrected_wmap_spectrum_matches_planck_from_map_and_from_bands(shared, tmp_path):
    model, options = deepsep.load("wmap-1deg-cmb"), {"mask": COMMON_MASK, "passes": 4}
    deepsep.separate_cmb(WMAP_FILES, model=model, passes=4, out=tmp_path / "cmb.fits")
    table = deepsep.power_spectrum(tmp_path / "cmb.fits", model=model, mask=COMMON_MASK).table
    assert (
        np.abs((table["D_ell"] - bin_planck_spectrum(table)) / table["D_ell_error"])[1:7].max() < 2
    )
    assert (table["D_ell_noise"] > 0).all()
    other_model_path = shutil.copy(tmp_path / "cmb.fits", tmp_path / "b.fits")
    fits.setval(other_model_path, "MODELID", value="0", ext=1)
    with pytest.raises(deepsep.InputError, match="is not an output of"):
        deepsep.power_spectrum(other_model_path, model=model)
    np.testing.assert_allclose(
        compute_d_ell(WMAP_FILES, model=model, **options), table["D_ell"], rtol=1e-3
    )


def test_cli_writes_bandpowers_and_windows_without_tensorflow(cmb, write_map, tmp_path):
    files = [
        write_map("map.fits", cmb, cards=BEAM_CARDS),
        "--mask",
        write_map("mask.fits", 1.0 * MASK),
    ]
    script = "import sys; sys.modules['tensorflow'] = None; from deepsep.cli import main; main()"
    arguments = ["spectrum", *files, "--bin-width", "12", "--out", tmp_path / "out"]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)
    table = Table.read(tmp_path / "out/bandpowers.ecsv")
    arrays = np.load(tmp_path / "out/windows.npz")
    assert list(table["ell_min"][:2]) == [2, 14]
    assert list(table["ell_max"][:2]) == [13, 25]
    assert np.abs((table["D_ell"] - 1000) / table["D_ell_error"]).max() < 3.5
    np.testing.assert_allclose(arrays["windows"].sum(axis=1), 1)
    np.testing.assert_allclose(np.diag(arrays["covariance"]) ** 0.5, table["D_ell_error"])


def test_bandpowers_are_independent_of_ordering_unit_and_mask_format(cmb, write_map, tmp_path):
    expected = compute_d_ell(cmb, mask=MASK, unit="uK", fwhm_arcmin=200)
    nested_path = write_map(
        "a.fits",
        hp.reorder(1e-3 * cmb + 2725, r2n=True),
        "mK, thermodynamic",
        BEAM_CARDS,
        nest=True,
    )
    fine_mask = write_map(
        "m.fits", hp.ud_grade(1.0 * MASK, 64), None, dtype=np.uint8, fits_IDL=False
    )
    unseen_path = write_map(
        "b.fits", np.where(MASK, cmb, hp.UNSEEN), cards=BEAM_CARDS, dtype=np.float32
    )
    np.savetxt(tmp_path / "beam.txt", Beam(fwhm_arcmin=200).compute_window(95))
    for actual in (
        compute_d_ell(nested_path, mask=fine_mask),
        compute_d_ell(unseen_path),
        compute_d_ell(unseen_path, beam=tmp_path / "beam.txt"),
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_apodized_mask_is_unchanged_and_cache_tracks_mask_content(cmb):
    options = {"unit": "uK", "fwhm_arcmin": 200}
    first = deepsep.power_spectrum(cmb, mask=(mask := 1.0 * MASK), **options)
    second = deepsep.power_spectrum(cmb, mask=first.weights, **options)
    np.testing.assert_allclose(second.weights, first.weights, atol=1e-7)
    first.weights[:] *= 0.5
    np.testing.assert_array_equal(compute_d_ell(cmb, mask=mask, **options), first.table["D_ell"])
    mask[: SPHERE.size // 2] = 0
    assert not deepsep.power_spectrum(cmb, mask=mask, **options).weights[: SPHERE.size // 2].any()


def test_downgraded_binary_mask_is_apodized(cmb):
    x, y, z = Sphere(128).compute_unit_vectors()
    fine_mask = (
        1.0 * (np.abs(z + 0.1 * np.sin(9 * x)) > 0.2) * (np.sin(20 * x) * np.sin(17 * y) < 0.97)
    )
    options = {"unit": "uK", "fwhm_arcmin": 200}
    np.testing.assert_allclose(
        compute_d_ell(cmb, mask=hp.ud_grade(fine_mask, 32), **options),
        compute_d_ell(cmb, mask=fine_mask, **options),
    )


def test_unit_and_fwhm_apply_to_cross_map_without_header_values(cmb, write_map):
    bare_path, annotated_path = (
        write_map("a.fits", cmb, None),
        write_map("b.fits", 1e-6 * cmb, "K_CMB", BEAM_CARDS),
    )
    np.testing.assert_allclose(
        compute_d_ell(bare_path, cross=annotated_path, unit="uK", fwhm_arcmin=200),
        compute_d_ell(annotated_path),
    )


def test_theory_is_nan_in_bins_outside_its_range(cmb, tmp_path):
    (path := tmp_path / "theory.csv").write_text("l, D_l\n12, 1000\n45, 1000\n")
    table = deepsep.power_spectrum(cmb, unit="uK", fwhm_arcmin=200, bin_width=10, theory=path).table
    np.testing.assert_allclose(table["D_ell_theory"][:5], [np.nan, 1000, 1000, 1000, np.nan])


def test_cross_spectrum_has_no_noise_bias(cmb, rng):
    split_maps, options = (
        cmb + rng.normal(0, 40, (2, SPHERE.size)),
        {"unit": "uK", "fwhm_arcmin": 200},
    )
    cross = deepsep.power_spectrum(split_maps[0], cross=split_maps[1], **options).table
    assert np.abs((cross["D_ell"] - 1000) / cross["D_ell_error"]).max() < 3
    assert compute_d_ell(split_maps[0], **options)[-1] > 3000


def test_sigma_column_determines_cut_and_weights(cmb, write_map):
    sigma = np.where(MASK, 2 + SPHERE.compute_unit_vectors()[0], 80)
    path = write_map(
        "m.fits", [1e-3 * cmb, 1e-3 * sigma], "mK", BEAM_CARDS, column_names=["CMB", "SIGMA"]
    )
    result = deepsep.power_spectrum(
        path, weights="inverse-variance", sigma_max=50, apodize_arcmin=0
    )
    np.testing.assert_allclose(result.weights, MASK * (sigma.min() / sigma) ** 2, rtol=1e-6)


def test_flat_sky_spectrum_recovers_white_y_spectrum(write_image, make_wcs, rng, tmp_path):
    plane = Plane.build_square(200, 2.5)
    y = plane.synthesize_maps(
        plane.draw_gaussian_modes(1e-18 * Beam(fwhm_arcmin=10).compute_window(7000) ** 2, rng)
    )
    path = write_image(
        "y.fits", plane.to_image(y), make_wcs((200, 200)), BUNIT="Compton-y", FWHM=10
    )
    result = deepsep.power_spectrum(path, out=tmp_path / "out")
    expected = result.windows @ (1e-18 * compute_d_ell_factor(result.windows.shape[1] - 1))
    pulls = (result.table["D_ell"] - expected) / result.table["D_ell_error"]
    assert np.abs(pulls).max() < 4
    assert abs(pulls.mean()) < 0.7
    assert len(pulls) > 10


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("bare.fits --fwhm 200", "--unit"),
        ("bare.fits --unit uK", "--fwhm"),
        ("bare.fits --unit MJy/sr --fwhm 1", "K_CMB"),
        ("map.fits --mask empty.fits", "leave 0 pixels"),
        ("map.fits --mask map.fits", "no mask"),
        ("map.fits --bin-width 0", "bin_width"),
        ("map.fits --bin-width 500", "--bin-width must be at most"),
        ("map.fits --mask cap.fits --bin-width 1", "larger --bin-width"),
        ("map.fits --mask cap.fits --estimator polspice --theta-max 170", "--theta-max"),
        ("map.fits --estimator polspice --theta-max 1", "larger --theta-max"),
        ("map.fits --lmax 500", "--lmax must be at most"),
        ("map.fits --weights log", "no SIGMA"),
        ("map.fits --cross coarse.fits", "pixels"),
        ("map.fits bare.fits", "--cross"),
        ("map.fits --model wmap-1deg-cmb", "is not an output of"),
        ("map.fits --model planck-y", "model of y"),
        ("map.fits --theory map.fits", "map.fits"),
    ],
)
def test_invalid_input_exits_with_status_2_and_writes_nothing(
    cmb, write_map, cli, tmp_path, monkeypatch, flags, message
):
    monkeypatch.chdir(tmp_path)
    write_map("map.fits", cmb, cards=BEAM_CARDS)
    write_map("coarse.fits", hp.ud_grade(cmb, 16), cards=BEAM_CARDS)
    for name, values in {
        "bare": cmb,
        "empty": 0 * cmb,
        "cap": SPHERE.compute_unit_vectors()[2] > 0.9,
    }.items():
        write_map(f"{name}.fits", 1.0 * values, None)
    status, output = cli("spectrum", *flags.split(), "--out", "out")
    assert (status, message in output, (tmp_path / "out").exists()) == (2, True, False), output


def test_report_of_another_command_is_not_overwritten(cmb, tmp_path):
    (tmp_path / "report.html").write_text("existing report")
    with pytest.raises(deepsep.InputError, match="another command"):
        deepsep.power_spectrum(cmb, unit="uK", fwhm_arcmin=200, out=tmp_path)
    assert (tmp_path / "report.html").read_text() == "existing report"
