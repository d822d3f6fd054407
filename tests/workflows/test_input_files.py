"""Valid and invalid FITS files, through every command that reads a map."""

import re
from functools import partial
from pathlib import Path

import healpy as hp
import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table

import deepsep
from benchmarks.mock_archives import write_band
from deepsep.methods.storage import Calibration, ModelMetadata
from deepsep.preprocess.dipole import compute_solar_dipole
from deepsep.preprocess.pipeline import preprocess_maps
from deepsep.sky.sphere import Sphere
from deepsep.sky.units import compute_uk_cmb_per_unit

NSIDE, FWHM = 16, 560
LON, LAT = hp.pix2ang(NSIDE, np.arange(12 * NSIDE**2), lonlat=True)
INVALID = (LON < 40) & (LAT > 30)


@pytest.fixture(scope="module")
def config_directory(tmp_path_factory):
    """Write Planck's HFI bands with a wide beam, a training config and a model that never runs."""
    directory = tmp_path_factory.mktemp("config")
    text = (Path(deepsep.__file__).parent / "instruments/planck.toml").read_text()
    text = re.sub(r"beam_shape\.\w+ = (\[[^]]*]|.*)\n", "", text)
    bands = re.sub(r"fwhm_arcmin = .*", f"fwhm_arcmin = {FWHM}", text).split("[[bands]]")[4:]
    (directory / "coarse.toml").write_text("[[bands]]".join(["", *bands]))
    run_config = f"instrument = 'coarse.toml'\nnside = {NSIDE}\nfwhm_arcmin = {FWHM}\n"
    (directory / "run.toml").write_text(run_config)
    (directory / "model").mkdir()
    (directory / "model/network.keras").touch()
    ModelMetadata(
        instrument=deepsep.load_instrument(directory / "coarse.toml"),
        grid={"nside": NSIDE, "fwhm_arcmin": FWHM},
        scaling={"design": "paper", "x_max_uk": [1] * 6, "y_max_uk": 1, "offsets_uk": [0] * 6},
        configuration={},
    ).write_json(directory / "model/model.json")
    correction = deepsep.load("wmap-1deg-cmb").calibration.correction
    Calibration(correction=correction).write_json(directory / "model/calibration.json")
    return directory


@pytest.fixture(scope="module")
def instrument_path(config_directory):
    return config_directory / "coarse.toml"


@pytest.fixture(scope="module")
def simulation(instrument_path):
    sizes = {"nside": NSIDE, "fwhm_arcmin": FWHM, "cosmologies": 1}
    return deepsep.simulate_sky(instrument=instrument_path, **sizes)


def write_fits(path, values, unit="uK_CMB", cards=(), *, nest=False, dtype="f8", **options):
    values = hp.reorder(values, r2n=True) if nest else values
    options |= {"column_units": unit, "extra_header": cards, "overwrite": True}
    hp.write_map(path, values, nest=nest, dtype=np.dtype(dtype), **options)
    return path


def write_edited_header(path, values, *, nest=False, **cards):
    """Write a map, then overwrite header keywords that healpy sets."""
    write_fits(path, values, nest=nest)
    for keyword, value in cards.items():
        fits.setval(path, keyword, value=value, ext=1)
    return path


def write_archive_band(path, uk_cmb, band, release):
    dipole = compute_solar_dipole(Sphere(NSIDE), "G") * (release == 4)
    write_band(path, 1e-6 * (uk_cmb + dipole), int(band.name), release)
    return path


def write_second_column(path, values):
    return write_fits(path, [0 * values, values], ["", "uK_CMB"], column_names=["HITS", "I_Stokes"])


def write_truncated(path, values):
    write_fits(path, values).write_bytes(path.read_bytes()[:9000])
    return path


def write_manifest(path, rows):
    path.write_text("\n".join(map(",".join, rows)))
    return path


def double_nside(values):
    """Resample a map to twice the nside, with that nside's pixel window."""
    coarse, fine = Sphere(NSIDE), Sphere(2 * NSIDE)
    window = fine.compute_pixel_window(coarse.lmax) / coarse.compute_pixel_window(coarse.lmax)
    return hp.alm2map(hp.almxfl(hp.map2alm(values, iter=10), window), fine.nside)


def build_unit_writer(unit, uk_cmb_per_unit=None):
    def write(path, uk_cmb, band):
        factor = uk_cmb_per_unit or compute_uk_cmb_per_unit(unit, band)
        return write_fits(path, uk_cmb / factor, unit)

    return write


# Writers of equivalent files. Each takes a path, a RING map in uK_CMB and its band.
LAYOUT_WRITERS = {
    "nested": lambda path, values, _: write_edited_header(path, values, nest=True, ORDERING="nest"),
    "pixel rows": lambda path, values, _: write_fits(path, values, dtype="f4", fits_IDL=False),
    "gzipped": lambda path, values, _: write_fits(path.with_suffix(".fits.gz"), values),
    "stale limits": lambda path, values, _: write_edited_header(
        path, values, FIRSTPIX=1, LASTPIX=50331647
    ),
    "second column": lambda path, values, _: write_second_column(path, values),
    "explicit indexing": lambda path, values, _: write_fits(path, values, partial=True),
    "galactic": lambda path, values, _: write_edited_header(path, values, COORDSYS="GALACTIC"),
}
BAND_WRITERS = LAYOUT_WRITERS | {
    "Kcmb": build_unit_writer("Kcmb", 1e6),
    "mK": build_unit_writer("mK, thermodynamic", 1e3),
    "uK_RJ": build_unit_writer("uK_RJ"),
    "hertz": lambda path, values, band: write_fits(path, values, cards=[("FREQ", 1e9 * band.ghz)]),
    "PR3": lambda *arguments: write_archive_band(*arguments, 3),
    "PR4": lambda *arguments: write_archive_band(*arguments, 4),
    "zero level": lambda path, values, band: write_fits(path, values + 10 * band.ghz),
}


def build_invalid_pixel_writer(marker, **options):
    return lambda path, values: write_fits(path, np.where(INVALID, marker, values), **options)


INVALID_PIXEL_WRITERS = {
    "NaN": build_invalid_pixel_writer(np.nan),
    "infinity": build_invalid_pixel_writer(np.inf),
    "float32 UNSEEN in float64": build_invalid_pixel_writer(float(np.float32(hp.UNSEEN))),
    "partial": build_invalid_pixel_writer(hp.UNSEEN, partial=True),
}
MASK_WRITERS = {
    "uint8": lambda path: write_fits(path, ~INVALID, None, dtype="u1"),
    "uint8 at nside 64": lambda path: write_fits(
        path, hp.ud_grade(1.0 - INVALID, 64), None, dtype="u1", nest=True
    ),
    "apodized": lambda path: write_fits(
        path, np.where(INVALID, 0.4 * (LAT < 35), 0.8 + 0.2 * (LAT < 0)), None
    ),
}

# Writers of invalid files, each with the pattern of the expected error message.
INVALID_FILES = {
    "truncated": (write_truncated, "truncated"),
    "image without WCS": (
        lambda path, _: fits.writeto(path, np.ones((9, 9)), overwrite=True),
        "image|picture",
    ),
    "png": (lambda path, _: path.write_bytes(b"\x89PNG\r\n" * 999), "not a FITS file"),
    "catalog": (lambda path, _: Table({"RA": [1.0]}).write(path, overwrite=True), "not a HEALPix"),
    "nside too high": (
        lambda path, values: write_edited_header(path, values, NSIDE=2**14),
        "up to 8192",
    ),
}
INVALID_BAND_FILES = INVALID_FILES | {
    "no unit": (partial(write_fits, unit=None), "--unit|column 'unit'"),
    "uK labeled mK": (partial(write_fits, unit="mK"), "143.*unit looks wrong"),
    "K labeled uK": (lambda path, values: write_fits(path, values / 1e6), "143.*unit looks wrong"),
    "other band": (partial(write_fits, cards=[("FREQ", "217")]), "143.*says 217"),
    "equatorial": (partial(write_fits, coord="C"), "frames differ"),
    "COORDSYS Q": (partial(write_edited_header, COORDSYS="Q"), "is equatorial"),
    "ecliptic": (partial(write_fits, coord="E"), "is ecliptic"),
}

COMMANDS = {
    "separate cmb": "separate cmb {bands} --model {directory}/model",
    "separate y": "separate y {bands} --method nilc --instrument {directory}/coarse.toml",
    "spectrum": "spectrum {bands} --model {directory}/model",
    "validate": "validate {directory}/model {real_maps}",
    "train sz": "train sz {real_maps} --instrument {directory}/coarse.toml",
    "train cmb": "train cmb --manifest {manifest} --config {directory}/run.toml",
    "validate manifest": "validate {directory}/model --manifest {manifest}",
}
parametrize_commands = pytest.mark.parametrize("command", COMMANDS)


class PreprocessingFinished(BaseException):
    """Carries the first `SkyMaps` out of a command, past its `except Exception` handlers."""


@pytest.fixture
def write_bands(simulation, instrument_path, tmp_path):
    """Return a function that writes the simulated bands and returns their paths by band name."""
    bands = deepsep.load_instrument(instrument_path).bands

    def write(writer=lambda path, values, _: write_fits(path, values)):
        return {
            band.name: writer(tmp_path / f"{band.name}.fits", values, band)
            for band, values in zip(bands, simulation.sky.uk_cmb.astype(float), strict=True)
        }

    return write


@pytest.fixture
def run_preprocessing(cli, config_directory, simulation, tmp_path, monkeypatch):
    """Return a function that runs a command up to its first `SkyMaps`.

    The function returns that sky, or the output of a command that exits with status 2.
    """

    def preprocess_and_stop(*arguments, **options):
        raise PreprocessingFinished(preprocess_maps(*arguments, **options))

    for module in ("preprocess.pipeline", "io.sky_manifest"):
        monkeypatch.setattr(f"deepsep.{module}.preprocess_maps", preprocess_and_stop)
    splits = ("train", "validation", "test")
    for split in splits:
        write_fits(tmp_path / f"{split}.fits", simulation.truth, cards=[("FWHM", FWHM)])

    def run_command(command, paths, *flags):
        rows = [[split, f"{split}.fits", *map(str, paths.values())] for split in splits]
        labeled_paths = [f"{name}={path}" for name, path in paths.items()]
        command_line = COMMANDS[command].format(
            bands=" ".join(labeled_paths),
            real_maps=" ".join(f"--real-map {entry}" for entry in labeled_paths),
            directory=config_directory,
            manifest=write_manifest(tmp_path / "skies.csv", [["split", "cmb", *paths], *rows]),
        )
        try:
            status, output = cli(
                *command_line.split(), *flags, "--out", tmp_path / "out", "--quiet"
            )
        except PreprocessingFinished as finished:
            return finished.args[0]
        assert status == 2
        return output

    return run_command


def assert_same_sky(actual, expected, tolerance=1e-3):
    assert not isinstance(actual, str), actual
    for actual_band, expected_band in zip(actual.uk_cmb, expected.uk_cmb, strict=True):
        assert np.std(actual_band - expected_band) < tolerance * np.std(expected_band)


@parametrize_commands
def test_equivalent_band_files_give_the_same_sky(
    run_preprocessing, write_bands, simulation, command
):
    for writer in BAND_WRITERS.values():
        assert_same_sky(run_preprocessing(command, write_bands(writer)), simulation.sky)


@parametrize_commands
def test_bands_may_differ_in_ordering_nside_and_beam(
    run_preprocessing, write_bands, simulation, command
):
    paths, (map_100, map_143, *_) = write_bands(), simulation.sky.uk_cmb.astype(float)
    write_fits(paths["100"], double_nside(map_100), nest=True)
    beam_ratio = hp.gauss_beam(np.radians(9), 47) / hp.gauss_beam(np.radians(FWHM / 60), 47)
    sharpened = hp.smoothing(map_143, beam_window=beam_ratio, iter=10)
    write_fits(paths["143"], sharpened, cards=[("FWHM", 540)])
    sky = run_preprocessing(command, paths)
    for actual, values in zip(sky.uk_cmb, simulation.sky.uk_cmb[:2], strict=False):
        expected = double_nside(values) if sky.geometry.nside > NSIDE else values
        assert np.std(actual - expected) < 0.01 * np.std(expected)


@parametrize_commands
def test_invalid_pixels_are_masked_and_inpainted(
    run_preprocessing, write_bands, simulation, command
):
    expected = simulation.sky.uk_cmb
    for writer in INVALID_PIXEL_WRITERS.values():
        paths = write_bands()
        writer(paths["217"], expected[2].astype(float))
        sky = run_preprocessing(command, paths)
        np.testing.assert_array_equal(sky.valid, ~INVALID)
        np.testing.assert_allclose(sky.uk_cmb[:, ~INVALID], expected[:, ~INVALID], 1e-6)
        assert np.abs(sky.uk_cmb).max() <= np.abs(expected).max() * 1.001


@parametrize_commands
def test_error_for_invalid_band_file_names_the_band(
    run_preprocessing, write_bands, simulation, command
):
    for case_name, (writer, message) in INVALID_BAND_FILES.items():
        paths = write_bands()
        writer(paths["143"], simulation.sky.uk_cmb[1].astype(float))
        output = run_preprocessing(command, paths)
        assert re.search(message, str(output)), case_name
        assert "143" in output
    paths = write_bands()
    swapped = paths | {"217": paths["353"], "353": paths["217"]}
    assert re.search("353.*swapped", run_preprocessing(command, swapped))
    assert "bands 100 and 143" in run_preprocessing(command, paths | {"143": paths["100"]})
    if command != "separate y":  # an ILC accepts any subset of the bands
        del paths["545"]
        assert re.search("Missing band 545|one column '545'", run_preprocessing(command, paths))


@pytest.mark.parametrize("command", ["separate cmb", "separate y", "validate", "train sz"])
def test_mask_of_any_dtype_and_nside_is_applied_unless_empty(
    run_preprocessing, write_bands, tmp_path, command
):
    paths, mask_path = write_bands(), tmp_path / "mask.fits"
    for writer in MASK_WRITERS.values():
        sky = run_preprocessing(command, paths, "--mask", writer(mask_path))
        np.testing.assert_array_equal(sky.valid, ~INVALID)
    write_fits(mask_path, 0 * LAT, None)
    assert "mask.fits" in run_preprocessing(command, paths, "--mask", mask_path)


def compute_bandpowers(source, **options):
    return np.array(deepsep.power_spectrum(source, lmax=20, **options).table["D_ell"])


def test_equivalent_band_files_give_the_same_spectrum(write_bands, instrument_path):
    def compute_545_bandpowers(paths):
        return compute_bandpowers(f"545={paths['545']}", instrument=instrument_path)

    expected = compute_545_bandpowers(write_bands())
    for writer in BAND_WRITERS.values():
        np.testing.assert_allclose(compute_545_bandpowers(write_bands(writer)), expected, rtol=1e-3)


def test_header_frequency_converts_k_rj_but_not_mjy_sr_without_instrument(simulation, tmp_path):
    cards, uk_cmb = [("FREQ", 100.0), ("FWHM", FWHM)], simulation.truth.astype(float)
    actual = compute_bandpowers(write_fits(tmp_path / "rj.fits", 0.7773 * uk_cmb, "uK_RJ", cards))
    expected = compute_bandpowers(uk_cmb, unit="uK", fwhm_arcmin=FWHM)
    np.testing.assert_allclose(actual, expected, rtol=1e-3)
    with pytest.raises(deepsep.InputError, match="--instrument"):
        compute_bandpowers(write_fits(tmp_path / "jy.fits", uk_cmb, "MJy/sr", cards))


def test_image_spectrum_is_independent_of_solar_dipole(make_wcs, write_image, rng):
    wcs, noise = make_wcs((64, 64), 14), rng.normal(0, 30, (64, 64))
    vectors = wcs.pixel_to_world(*np.indices((64, 64))[::-1]).galactic.cartesian.xyz.value
    dipole = 3366.6 * np.tensordot(hp.ang2vec(263.986, 48.247, lonlat=True), vectors, 1)
    paths = [
        write_image(f"{amplitude}.fits", noise + amplitude * dipole, wcs, BUNIT="uK")
        for amplitude in (0, 1)
    ]
    np.testing.assert_allclose(
        *(deepsep.power_spectrum(path, fwhm_arcmin=0).table["D_ell"] for path in paths), 1e-4
    )


@pytest.fixture
def run_on_component_map(cli, instrument_path, tmp_path, write_bands):
    """Return a function that runs a command on a separated map.

    The function returns the measured bandpowers or cluster fluxes, or a failed command's output.
    """
    (catalog_path := tmp_path / "one.csv").write_text("glon,glat\n200,-50\n")
    band_paths = write_bands()
    real_map_flags = [
        argument
        for name, path in band_paths.items()
        for argument in ("--real-map", f"{name}={path}")
    ]
    ilc_flags = ["--method", "ilc", "--instrument", instrument_path, "--nside", NSIDE, "--skies", 2]
    y_map_flags = ["--y-map", band_paths["100"], "--y-map", band_paths["143"]]

    def run_command(command, path, *flags):
        output_path = tmp_path / ("out.ecsv" if command == "clusters" else "out")
        arguments = {
            "spectrum": [path, "--fwhm", FWHM, "--lmax", 20, "--unit", "y"],
            "clusters": [path, "--fwhm", FWHM, "--catalog", catalog_path],
            "validate": [*ilc_flags, *real_map_flags, "--reference", path, "--other-fwhm", FWHM],
            "train": ["sz", "--y-map", path, *y_map_flags],
        }[command]
        status, output = cli(command, *arguments, *flags, "--out", output_path, "--quiet")
        if status:
            return output
        if command == "clusters":
            return np.array(Table.read(output_path)["y_aperture"])
        return np.array(Table.read(output_path / "bandpowers.ecsv")["D_ell"])

    return run_command


@pytest.fixture
def disable_reports(monkeypatch):
    """Skip the HTML reports, which dominate the run time and have their own tests."""
    for name in ("spectrum", "clusters"):
        monkeypatch.setattr(f"deepsep.workflows.{name}.render_{name}_report", lambda *_, **__: "")


@pytest.mark.usefixtures("disable_reports")
@pytest.mark.parametrize("command", ["spectrum", "clusters"])
def test_component_map_measurement_follows_values_and_mask_but_not_layout(
    run_on_component_map, simulation, tmp_path, command
):
    def measure_map(writer, y_map, *flags):
        path = writer(tmp_path / "y.fits", y_map)
        with fits.open(path, "update") as hdus:
            hdus[1].columns[-1].unit = "y"
        return run_on_component_map(command, path, *flags)

    y_map, mask_path = 1e-8 * simulation.truth.astype(float), tmp_path / "mask.fits"
    expected = measure_map(write_fits, y_map)
    for writer in LAYOUT_WRITERS.values():
        np.testing.assert_allclose(measure_map(partial(writer, _=None), y_map), expected, 1e-4)
    np.testing.assert_allclose(
        measure_map(write_fits, 2 * y_map) / expected, 4 if command == "spectrum" else 2
    )
    masked = measure_map(write_fits, y_map, "--mask", MASK_WRITERS["uint8"](mask_path))
    MASK_WRITERS["uint8 at nside 64"](mask_path)
    np.testing.assert_allclose(measure_map(write_fits, y_map, "--mask", mask_path), masked)
    for writer in INVALID_PIXEL_WRITERS.values():
        np.testing.assert_allclose(measure_map(writer, y_map), masked, 1e-6)
    assert "mask" in measure_map(write_fits, y_map, "--mask", write_fits(mask_path, 0 * LAT, None))


@pytest.mark.parametrize("command", ["spectrum", "clusters", "validate", "train"])
def test_error_for_invalid_component_map_names_the_file(
    run_on_component_map, simulation, tmp_path, command
):
    for case_name, (writer, message) in INVALID_FILES.items():
        writer(path := tmp_path / "bad.fits", simulation.truth)
        assert re.search(f"bad.fits.*({message})", run_on_component_map(command, path)), case_name


def test_invalid_last_manifest_row_fails_before_any_output(
    cli, write_bands, config_directory, simulation, tmp_path
):
    paths = write_bands()
    rows = [[f"{index}.cmb", *map(str, paths.values())] for index in range(40)]
    for index in range(40):
        write_fits(last_path := tmp_path / f"{index}.cmb", simulation.truth, cards=[("FWHM", FWHM)])
    last_path.write_bytes(last_path.read_bytes()[:9000])
    manifest = write_manifest(tmp_path / "skies.csv", [["cmb", *paths], *rows])
    arguments = COMMANDS["train cmb"].format(manifest=manifest, directory=config_directory).split()
    status, output = cli(*arguments, "--out", tmp_path / "out")
    assert (status, (tmp_path / "out").exists()) == (2, False)
    assert re.search(r"line 41.*39\.cmb.*truncated", output)


@pytest.mark.parametrize("unit", ["mK", "K"])
def test_spectrum_rejects_wrong_unit(simulation, instrument_path, tmp_path, unit):
    cards = [("FWHM", FWHM), ("FREQ", 143)]
    path = write_fits(tmp_path / "a.fits", 2 * simulation.sky.uk_cmb[1], unit, cards)
    for instrument in (None, instrument_path):
        with pytest.raises(deepsep.InputError, match="unit"):
            compute_bandpowers(path, instrument=instrument)
    with pytest.raises(deepsep.InputError, match="confirm"):
        compute_bandpowers(write_fits(path, 1e-6 * simulation.truth, cards=[("FWHM", FWHM)]))
