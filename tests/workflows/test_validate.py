"""Tests of `deepsep validate`, and of the out-of-distribution flag of `deepsep separate`."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import healpy as hp
import numpy as np
import pytest
from astropy.io import fits

import deepsep
from benchmarks.shared import COMA_FILES, WMAP_FILES
from deepsep.methods.storage import CALIBRATION_FILE
from deepsep.workflows.validate import ValidationResult


@pytest.fixture
def small_options(tmp_path):
    """The keywords of a validation that takes seconds, by target."""
    (y_config := tmp_path / "y.toml").write_text("cosmologies = 1\npatch = 64\n")
    (cmb_config := tmp_path / "cmb.toml").write_text("cosmologies = 1\nnside = 16\n")
    return {
        "cmb": {"instrument": "wmap-1deg", "config": cmb_config, "skies": 2},
        "y": {"instrument": "planck-hfi", "config": y_config, "skies": 2, "signal": "y"},
    }


@pytest.mark.parametrize("target", ["cmb", "y"])
def test_external_maps_of_saved_skies_are_scored_like_built_in_methods(
    small_options, target, tmp_path
):
    options = small_options[target] | {"method": "ilc", "out": tmp_path / "out"}
    deepsep.validate(save_skies=True, **options)
    separate = deepsep.separate_cmb if target == "cmb" else deepsep.separate_y
    for directory in (tmp_path / "out/skies").iterdir():
        bands = [path for path in directory.iterdir() if path.stem != target]
        keywords = {"instrument": options["instrument"], "solar_dipole": False}
        separate(bands, method="ilc", out=tmp_path / f"{directory.name}.fits", **keywords)
    others = {"mine": tmp_path / "sky*.fits", "truth": tmp_path / f"out/skies/*/{target}.fits"}
    scores = deepsep.validate(others=others, **options).numbers["scores"]
    assert scores == json.loads((tmp_path / "out/scores.json").read_text())["scores"]
    rms = {
        name: row["rms_uk" if target == "cmb" else "rms"]["mean"] for name, row in scores.items()
    }
    assert rms["truth"] < 1e-4 * rms["mine"]
    if target == "y":  # the CMB baseline is fitted in a low-foreground mask, so it differs
        assert rms["mine"] == pytest.approx(rms["Pixel ILC"], rel=1e-3)
    with pytest.raises(deepsep.InputError, match="skies already exists"):
        deepsep.validate(others=others, save_skies=True, **options)
    with pytest.raises(deepsep.InputError, match="matches 1 files"):
        deepsep.validate(others={"one": tmp_path / "sky0000.fits"}, **options)


@pytest.mark.parametrize("target", ["cmb", "y"])
def test_mismatched_external_map_is_rejected_before_any_output(small_options, target, tmp_path):
    options = small_options[target] | {"method": "ilc"}
    deepsep.validate(save_skies=True, out=tmp_path / "saved", **options)
    truths = sorted(tmp_path.glob(f"saved/skies/*/{target}.fits"))

    def validate_scaled(paths, factor, **changes):
        for index, path in enumerate(paths):
            with fits.open(path) as hdus:
                hdu = next(hdu for hdu in hdus if hdu.size)
                (hdu.data if hdu.is_image else hdu.data.field(0))[:] *= factor
                hdus.writeto(tmp_path / f"map{index}.fits", overwrite=True)
        return deepsep.validate(others={"mine": tmp_path / "map*.fits"}, **options | changes)

    for paths, factor, changes, message in (
        (truths, 1, {"seed": 5}, "map0.fits does not (cover|match .* their correlation is)"),
        (truths[::-1], 1, {}, "map0.fits does not (cover|match)"),
        (truths[:1] * 2, 1, {}, "map1.fits does not (cover|match)"),
        (truths, -1, {}, "map0.fits has a slope of -.* sign"),
        (truths, 1e-3, {}, "slope of 0.001 .* --other-unit"),
        (truths, 1e3, {}, r"slope of 1e\+03"),
    ):
        with pytest.raises(deepsep.InputError, match=message):
            validate_scaled(paths, factor, out=tmp_path / "out", **changes)
    assert not (tmp_path / "out").exists()
    scores = validate_scaled(truths, 0.1).numbers["scores"]
    assert scores["mine"]["slope"]["mean"] == pytest.approx(0.1, rel=1e-3)


def test_mismatched_reference_map_is_rejected(small_options):
    labeled_sky, unrelated_sky = (
        deepsep.simulate_sky(index, instrument="wmap-1deg", nside=16, cosmologies=1)
        for index in (0, 1)
    )
    options = small_options["cmb"] | {"method": "ilc", "real_maps": labeled_sky.sky}
    options["other_fwhm_arcmin"] = labeled_sky.sky.grid.fwhm_arcmin
    for reference, unit, message in (
        (unrelated_sky.truth, "uK", "--reference .* does not match"),
        (-labeled_sky.truth, "uK", "sign"),
        (labeled_sky.truth, "mK", "--other-unit"),
    ):
        with pytest.raises(deepsep.InputError, match=message):
            deepsep.validate(reference=reference, other_unit=unit, **options)


def test_manifest_may_list_bands_that_the_configuration_deselects(
    trained_run, tiny_config, tmp_path
):
    preset = Path(deepsep.__file__).parent / "instruments/wmap-1deg.toml"
    extra_band = '\n[[bands]]\nname = "extra"\nghz = 150\nfwhm_arcmin = 60\nnoise_uk_arcmin = 300\n'
    (instrument := tmp_path / "six.toml").write_text(preset.read_text() + extra_band)
    deepsep.simulate_files(
        tmp_path / "skies", count=2, progress=False, **tiny_config | {"instrument": instrument}
    )
    manifest = tmp_path / "skies/manifest.csv"
    (config := tmp_path / "five.toml").write_text(
        'instrument = "six.toml"\nbands = ["K", "Ka", "Q", "V", "W"]\nnside = 8\ncosmologies = 1\n'
    )
    result = deepsep.validate(method="ilc", config=config, manifest=manifest)
    assert result.numbers["skies"]["test"] == 2

    directory = shutil.copytree(trained_run.report.parent / "model", tmp_path / "model")
    metadata = json.loads((directory / "model.json").read_bytes())
    metadata["configuration"]["instrument"] = str(instrument)
    (directory / "model.json").write_text(json.dumps(metadata))
    assert deepsep.validate(directory, manifest=manifest).numbers["skies"]["test"] == 2
    instrument.unlink()
    with pytest.raises(deepsep.InputError, match="'extra'"):
        deepsep.validate(directory, manifest=manifest)


def test_failed_verdict_writes_the_report_and_exits_with_1(small_options, cli, tmp_path):
    flags = ["--instrument", "wmap-1deg", "--config", small_options["cmb"]["config"], "--skies", 2]
    status, output = cli(
        "validate", "--method", "ilc", *flags, "--quiet", "--out", tmp_path / "out"
    )
    verdict = json.loads((tmp_path / "out/scores.json").read_bytes())["verdict"]
    assert (status, verdict["passed"]) == (1, False)
    assert verdict["lines"][0] in output
    assert (tmp_path / "out/report.html").is_file()


def test_passed_verdict_exits_with_0(cli, tmp_path, monkeypatch):
    result = ValidationResult(True, {}, tmp_path / "report.html")
    monkeypatch.setattr("deepsep.workflows.validate.validate", lambda **_: result)
    assert cli("validate", "planck-y", "--out", tmp_path) == (0, f"{result.report}\n")


def test_multipole_bins_sum_to_the_mse_and_excess_is_relative_to_the_noise_floor(small_options):
    metrics = deepsep.validate(method="ilc", **small_options["y"]).numbers
    scores, floor = metrics["scores"]["Pixel ILC"], metrics["floor"]
    mse, floor_mse = (
        row["rms"]["mean"] ** 2 + row["rms"]["scatter"] ** 2 for row in (scores, floor)
    )
    assert sum(row["mse"] for row in metrics["by_multipole"]["Pixel ILC"]) == pytest.approx(
        mse, rel=0.15
    )
    assert scores["excess_mse"]["mean"] == pytest.approx(mse - floor_mse, rel=1e-3)


@pytest.mark.parametrize("origin", ["faint", "noisy"])
def test_ranking_selects_the_simulation_that_made_the_sky(
    trained_run, tiny_config, tmp_path, origin
):
    text = (Path(deepsep.__file__).parent / "instruments/wmap-1deg.toml").read_text()
    files = {name: tmp_path / f"{name}.toml" for name in ("faint", "noisy")}
    (tmp_path / "high_noise.toml").write_text(
        text.replace("noise_uk_arcmin = ", "noise_uk_arcmin = 50")
    )
    files["faint"].write_text("point_sources = false\n")
    files["noisy"].write_text('instrument = "high_noise.toml"\n')
    sky = deepsep.simulate_sky(
        config=files[origin],
        **tiny_config | {"instrument": None if origin == "noisy" else "wmap-1deg"},
    )
    keywords = {"other_unit": "uK", "other_fwhm_arcmin": sky.sky.grid.fwhm_arcmin}
    metrics = deepsep.validate(
        trained_run.model,
        skies=2,
        real_maps=sky.sky,
        reference=sky.truth,
        simulations=list(files.values()),
        **keywords,
    ).numbers
    ranking = metrics["simulations"]
    assert (ranking["nearer"], ranking["measure"], ranking["decided"]) == (
        str(files[origin]),
        "residual",
        True,
    )
    statuses = {check["name"]: check["status"] for check in metrics["verdict"]["checks"]}
    assert statuses["Real maps like the training skies"] == (
        "pass" if origin == "faint" else "fail"
    )
    assert metrics["hosts"] == "real"


def test_store_adds_the_petroff_calibration_to_a_model_without_one(trained_run, tmp_path, cli):
    directory = shutil.copytree(trained_run.report.parent / "model", tmp_path / "model")
    (directory / CALIBRATION_FILE).unlink()
    sky = deepsep.simulate_sky(instrument="wmap-1deg", nside=8, cosmologies=1).sky
    separation = deepsep.separate_cmb(sky, model=directory)
    with pytest.raises(deepsep.InputError, match="--store"):
        deepsep.power_spectrum(separation, model=directory)
    flags = ["--skies", 3, "--correction", "paper", "--store", "--out", tmp_path / "out"]
    assert cli("validate", directory, *flags)[0] == 1  # 3 skies cannot pass, but --store applies
    model = deepsep.load(directory)
    assert (model.calibration.correction.procedure, len(model.calibration.input_statistics)) == (
        "paper",
        100,
    )
    with pytest.raises(deepsep.InputError, match="dropout samples"):
        deepsep.power_spectrum(separation, model=model)
    table = deepsep.power_spectrum(sky, model=model).table
    np.testing.assert_allclose(table["D_ell"], table["factor"] * table["D_ell_uncorrected"])
    samples = np.array(list(model.sample_maps(sky, passes=200)))
    assert np.median(samples.std(axis=0) / model.predict(sky, passes=200).sigma) == pytest.approx(
        1, abs=0.02
    )


def test_separate_flags_swapped_bands_but_not_real_maps_as_ood(shared, cli, tmp_path):
    out = tmp_path / "out.fits"

    def is_flagged_ood(target, bands, model):
        status, output = cli("separate", target, *bands, "--model", model, "--out", out)
        assert status == 0, output
        is_ood = fits.getval(out, "UNUSUAL", ext=int(target == "cmb"))
        assert ("The maps are out of distribution" in output) == is_ood
        return is_ood

    assert not is_flagged_ood("y", COMA_FILES, "planck-hfi-y")
    for band, source_band in {"Q": "Q", "V": "W", "W": "V", "K": "K", "Ka": "Ka"}.items():
        hp.write_map(
            tmp_path / f"{band}.fits", hp.read_map(WMAP_FILES[source_band]), column_units="mK"
        )
    passes, wmap_bands = ["--passes", 2], [f"{band}={path}" for band, path in WMAP_FILES.items()]
    assert not is_flagged_ood("cmb", [*wmap_bands, *passes], "wmap-1deg-cmb")
    hp.write_map(tmp_path / "cap.fits", 1.0 * (hp.pix2vec(128, np.arange(196608))[2] < -0.7))
    masked = [*wmap_bands, "--mask", tmp_path / "cap.fits"]
    assert not is_flagged_ood("cmb", [*masked, *passes], "wmap-1deg-cmb")
    swapped = [*(f"{band}={tmp_path / band}.fits" for band in WMAP_FILES), *passes]
    status, output = cli("separate", "cmb", *swapped, "--model", "wmap-1deg-cmb", "--out", out)
    assert (status, "look swapped" in output) == (2, True)
    for band in "VW":  # a BAND card disables the check for swapped bands
        fits.setval(tmp_path / f"{band}.fits", "BAND", value=band, ext=1)
    assert is_flagged_ood("cmb", swapped, "wmap-1deg-cmb")


def test_patch_with_a_miscalibrated_band_is_ood(hfi_patch):
    model = deepsep.load("planck-hfi-y")
    assert not model.log_ood_score(model.predict(hfi_patch.sky)).is_ood
    maps = hfi_patch.sky.uk_cmb * np.array([1, 1.3, 1, 1, 1, 1], "f")[:, None]
    assert model.log_ood_score(model.predict(replace(hfi_patch.sky, uk_cmb=maps))).is_ood


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "either a model"),
        ("nowhere", "No model"),
        ("planck-y --instrument planck", "Drop --instrument"),
        ("planck-y --correction paper", "Drop --correction"),
        ("planck-y --skies 1", "--skies must be from 2 to 100000, got 1"),
        ("planck-y --reference y.fits", "no --real-map"),
        ("planck-y --real-map lost.fits", "lost.fits"),
        ("planck-y --other maps.fits", "a name"),
        ("planck-y --other Network=a.fits", "is reserved"),
        ("--method nilc --store", "no model"),
    ],
)
def test_invalid_options_exit_with_2_before_any_output(cli, tmp_path, flags, message):
    status, output = cli("validate", *flags.split(), "--out", tmp_path / "out")
    assert (status, message in output, list(tmp_path.iterdir())) == (2, True, []), output


def test_training_report_is_not_overwritten(trained_run, cli):
    out, page = trained_run.report.parent, trained_run.report.read_bytes()
    for arguments in (["validate", out], ["demo"]):
        status, output = cli(*arguments, "--out", out)
        assert (status, "another command" in output) == (2, True)
    assert trained_run.report.read_bytes() == page
