"""`separate_cmb` and ``deepsep separate cmb`` on HEALPix maps."""

import subprocess
import sys

import healpy as hp
import numpy as np
import pytest
from astropy.io import fits

import deepsep
from benchmarks import real_wmap
from benchmarks.shared import COMMON_MASK, WMAP_FILES
from deepsep.sky.signal_free import build_low_foreground_mask
from deepsep.validation.injected_signals import draw_gaussian_signal
from deepsep.validation.scores import score_map

LATITUDE_DEG = hp.pix2ang(128, np.arange(196608), lonlat=True)[1]
CLI_WITHOUT_TENSORFLOW = (
    "import sys; sys.modules['tensorflow'] = None; from deepsep.cli import main; main()"
)


@pytest.fixture(scope="module")
def model():
    return deepsep.load("wmap-1deg-cmb")


@pytest.fixture(scope="module")
def result(model, wmap_sky):
    return deepsep.separate_cmb(wmap_sky.sky, model=model, passes=4)


@pytest.fixture
def band_maps(wmap_sky):
    return dict(zip(wmap_sky.sky.bands, wmap_sky.sky.uk_cmb.astype(float), strict=True))


@pytest.fixture
def band_arguments(band_maps, write_map):
    return [
        f"{name}={write_map(f'{name}.fits', values / 1e3, 'mK')}"
        for name, values in band_maps.items()
    ]


def test_model_on_real_wmap_is_close_to_commander_with_unit_response(shared, model):
    masked_rms_uk, plane_rms_uk = real_wmap.compute_rms_from_commander(
        deepsep.separate_cmb(WMAP_FILES, model=model).cmb
    )
    assert masked_rms_uk < 5.6
    assert plane_rms_uk < 80  # the pixel ILC's RMS
    masked_result = deepsep.separate_cmb(WMAP_FILES, model=model, mask=COMMON_MASK)
    assert real_wmap.compute_rms_from_commander(masked_result.cmb)[0] < 5.6
    assert not model.log_ood_score(masked_result).is_ood
    assert real_wmap.measure_wmap_response("wmap-1deg-cmb") == pytest.approx(1, abs=0.005)


def test_shipped_model_outperforms_pixel_ilc_with_calibrated_sigma(result, wmap_sky):
    mask = build_low_foreground_mask(wmap_sky.sky)
    ilc_result = deepsep.separate_cmb(wmap_sky.sky, method="ilc", instrument="wmap-1deg", mask=mask)
    model_scores, ilc_scores = (
        score_map(separation, wmap_sky.truth, mask) for separation in (result, ilc_result)
    )
    assert model_scores["rms_uk"] < 0.8 * ilc_scores["rms_uk"]
    assert 58 < model_scores["within_1_sigma_percent"] < 78


def test_model_has_unit_response_and_ignores_zero_levels(model, result, band_maps, wmap_sky, rng):
    def separate_with_injection(injected_map):
        injected_bands = {
            name: values + injected_map + rng.normal(0, 1e4) for name, values in band_maps.items()
        }
        return deepsep.separate_cmb(injected_bands, model=model, unit="uK", passes=4)

    offset_result = separate_with_injection(0)
    np.testing.assert_allclose(
        [offset_result.cmb, offset_result.sigma], [result.cmb, result.sigma], atol=0.05
    )
    injected_map, mask = (
        draw_gaussian_signal(result.grid, rng),
        build_low_foreground_mask(wmap_sky.sky),
    )
    difference = separate_with_injection(injected_map).cmb - result.cmb
    assert np.polyfit(injected_map[mask], difference[mask], 1)[0] == pytest.approx(1, abs=0.001)
    assert np.std((difference - injected_map)[mask]) < 0.02 * injected_map.std()


def test_partial_sky_error_is_close_to_full_sky_error(model, result, band_maps, wmap_sky):
    is_observed = LATITUDE_DEG < -15
    partial_maps = {
        name: np.where(is_observed, values, hp.UNSEEN) for name, values in band_maps.items()
    }
    partial_result = deepsep.separate_cmb(partial_maps, model=model, unit="uK", passes=4)
    np.testing.assert_array_equal(np.isfinite(partial_result.cmb), is_observed)
    errors = [
        (separation.cmb - wmap_sky.truth)[is_observed].std()
        for separation in (partial_result, result)
    ]
    assert errors[0] < 1.2 * errors[1]  # the weights are adapted on fewer pixels


def test_cli_writes_map_sigma_columns_and_header(
    cli, band_arguments, write_map, tmp_path, model, band_maps
):
    output_path, valid = tmp_path / "new/cmb.fits", np.abs(LATITUDE_DEG) > 10
    mask = write_map("mask.fits", valid.astype(np.uint8), None, dtype=np.uint8)
    flags = ["--model", "wmap-1deg-cmb", "--mask", mask, "--passes", 4, "--out", output_path]
    exit_code, output = cli("separate", "cmb", *reversed(band_arguments), *flags)
    assert exit_code == 0
    assert "not stated, so the instrument's" in output
    assert "so Galactic" in output
    columns = hp.read_map(output_path, None)
    assert np.all(columns[:, ~valid] == np.float32(hp.UNSEEN))
    cmb, sigma, sigma_noise, sigma_model = columns[:, valid]
    expected = deepsep.separate_cmb(band_maps, model=model, unit="uK", mask=valid, passes=4)
    np.testing.assert_allclose(cmb, expected.cmb[valid], atol=0.01)
    np.testing.assert_allclose(sigma, np.hypot(sigma_noise, sigma_model), rtol=1e-5)
    header = fits.getheader(output_path, 1)
    header_values = [
        header[key] for key in ("TUNIT1", "FWHM", "COORDSYS", "MODEL", "VERSION", "INPUT1")
    ]
    assert header_values == [
        "uK_CMB",
        60,
        "G",
        "wmap-1deg-cmb",
        deepsep.__version__,
        band_arguments[0],
    ]


def test_incompatible_maps_are_rejected_without_tensorflow_or_overwriting(
    band_arguments, write_map, band_maps, tmp_path
):
    (output_path := tmp_path / "cmb.fits").write_text("an earlier result")
    cases = {
        "Missing band W": [],
        "too coarse": [f"W={write_map('wide.fits', band_maps['W'], cards=[('FWHM', 120)])}"],
        "--unit": [f"W={write_map('no_unit.fits', band_maps['W'], None)}"],
        "frames differ": [f"W={write_map('equatorial.fits', band_maps['W'], coord='C')}"],
    }
    for message, w_band_arguments in cases.items():
        flags = [
            "separate",
            "cmb",
            *band_arguments[:4],
            *w_band_arguments,
            "--model",
            "wmap-1deg-cmb",
            "--out",
            output_path,
        ]
        process = subprocess.run(
            [sys.executable, "-c", CLI_WITHOUT_TENSORFLOW, *flags], capture_output=True, text=True
        )
        assert (process.returncode, len(process.stderr.splitlines())) == (2, 1)
        assert message in process.stderr
    assert output_path.read_text() == "an earlier result"


def test_ilc_runs_on_band_subset_without_tensorflow(band_arguments, tmp_path):
    flags = ["--method", "ilc", "--instrument", "wmap-1deg"]
    flags += ["--out-nside", "32", "--out-fwhm", "240"]
    command = [
        sys.executable,
        "-c",
        CLI_WITHOUT_TENSORFLOW,
        "separate",
        "cmb",
        *band_arguments[1:],
        *flags,
    ]
    subprocess.run([*command, "--out", tmp_path / "ilc.fits"], check=True)
    header = fits.getheader(tmp_path / "ilc.fits", 1)
    assert (header["NSIDE"], header["FWHM"], header["TFIELDS"]) == (32, 240, 1)
    assert sum(header["WEIGHT*"].values()) == pytest.approx(1)


def test_cli_rejects_invalid_output_paths_and_option_combinations(cli, band_arguments, tmp_path):
    for flags, message in [
        (["--model", "wmap-1deg-cmb", "--out", tmp_path / "K.fits"], "one of the inputs"),
        (["--model", "wmap-1deg-cmb", "--out", tmp_path], "is a directory"),
        (["--out", tmp_path / "a.fits"], "either --model"),
        (["--method", "ilc", "--out", tmp_path / "a.fits"], "needs --instrument"),
        (["--method", "ilc", "--fwhm", "wide", "--out", tmp_path / "a.fits"], "not understood"),
    ]:
        exit_code, output = cli("separate", "cmb", *band_arguments, *flags)
        assert exit_code == 2
        assert message in output


@pytest.mark.parametrize("pair", [("K", "Ka"), ("Q", "W"), ("V", "W")])
def test_swapped_bands_are_rejected_near_foreground_minimum(model, band_maps, pair):
    swapped = band_maps | dict(zip(pair, [band_maps[name] for name in pair[::-1]], strict=True))
    with pytest.raises(deepsep.InputError, match=rf"(?=.*\b{pair[0]} )(?=.*\b{pair[1]} ).*swapped"):
        deepsep.separate_cmb(swapped, model=model, unit="uK")
