"""The manual's examples run, and its links and commands are valid."""

import json
import re
import shlex
import shutil
from pathlib import Path

import healpy as hp
import matplotlib.pyplot as plt
import numpy as np
import pytest
import typer
from astropy.io import fits
from astropy.table import Table

import deepsep
from benchmarks.mock_archives import write_archives
from deepsep.cli import app
from deepsep.io.data_manifest import FileEntry, load_data_manifests
from deepsep.io.training_config import load_cmb_config, load_sz_config
from deepsep.options.training import CmbTrainingConfig, SzTrainingConfig
from deepsep.sky.geometry import compute_abs_sin_latitude, regrade_map
from deepsep.sky.instrument import BandParameters

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *DOCS.rglob("*.md")]


def read_examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def run_python_example(page, index=0):
    namespace = {}
    exec(read_examples(page, "python")[index], namespace)
    plt.close("all")
    return namespace


def read_commands(page):
    """Return the arguments of each `deepsep` command in the page's shell blocks."""
    script = "".join(read_examples(page, "sh")).replace("\\\n", "")
    lines = re.findall(r"^(?:srun .*?)?deepsep (.*)", script, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def test_separation_example_runs():
    assert run_python_example("tutorials/wmap.md", 1)["result"].sigma.shape == (196608,)


def test_spectrum_and_validation_examples_run():
    assert run_python_example("methods/spectra.md")["spectrum"].table["ell_max"][0] == 21
    assert not run_python_example("guides/validation.md")["result"].passed


def test_toml_examples_load(tmp_path):
    path = tmp_path / "example.toml"
    path.write_text(read_examples("tutorials/own-instrument.md", "toml")[0])
    assert deepsep.simulate_sky(instrument=path, nside=8).sky.bands[:3] == ("27", "39", "93")
    path.write_text(read_examples("guides/training.md", "toml")[0])
    assert load_cmb_config(path).dust == "fds7"
    path.write_text(read_examples("guides/published-networks.md", "toml")[0])
    assert load_sz_config(path).folds == 3


@pytest.mark.parametrize(
    ("page", "model_class"),
    [
        ("reference/options.md", CmbTrainingConfig),
        ("reference/options.md", SzTrainingConfig),
        ("reference/instruments.md", BandParameters),
        ("guides/data.md", FileEntry),
    ],
)
def test_manual_documents_every_key(page, model_class):
    text = (DOCS / page).read_text()
    assert [key for key in model_class.model_fields if f"`{key}`" not in text] == []


def test_api_reference_lists_every_public_name():
    text = (DOCS / "reference/api.rst").read_text()
    documented_names = re.findall(r"^\.\. auto\w+:: deepsep\.(\w+)", text, re.MULTILINE)
    assert set(deepsep.__all__) - set(documented_names) == {"__version__"}


def test_links_resolve_to_files_and_headings():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / (target or page.name)
            assert path.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in anchors, (page.name, target)


@pytest.mark.parametrize("name", ["planck-cmb", "wmap-1deg-cmb", "planck-y", "planck-hfi-y"])
def test_packaged_model_is_small_loads_and_has_card(name):
    directory, model = ROOT / "deepsep/models" / name, deepsep.load(name)
    assert sum(path.stat().st_size for path in directory.iterdir()) < 5e6
    assert model.network.input_shape[-1] == model.metadata.scaling.channel_count
    card = (directory / "README.md").read_text()
    assert f"the seed {model.metadata.configuration['seed']}." in card


def test_own_instrument_tutorial_beats_needlet_ilc(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = "tutorials/own-instrument.md"
    Path("mine.toml").write_text(read_examples(page, "toml")[0])
    sizes = {"nside": 16, "cosmologies": 1, "train_skies": 80, "validation_skies": 6}
    sizes |= {"test_skies": 1, "batch": 2}
    Path("small.toml").write_text("".join(f"{key} = {value}\n" for key, value in sizes.items()))
    config = ["--config", "small.toml"]
    runs = ((config, 0), (config, 0), (["--skies", 6], 1))  # 6 skies cannot pass every check
    for arguments, (flags, expected_status) in zip(read_commands(page)[:3], runs, strict=True):
        status, output = cli(*arguments, *flags)
        assert status == expected_status, output
    assert np.mean(hp.read_map("skies/sky0000/93.fits") > -1e29) == pytest.approx(0.4, abs=0.01)
    scores = json.loads(Path("check/scores.json").read_bytes())["scores"]
    assert scores["Network"]["rms_uk"]["mean"] < scores["Needlet ILC"]["rms_uk"]["mean"]
    assert Path("check/report.html").exists()


def test_every_documented_command_parses():
    commands = [arguments for page in PAGES for arguments in read_commands(page)]
    assert len(commands) > 50
    for arguments in commands:
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        command.make_context("deepsep", arguments)


def test_manual_lists_every_data_set():
    text = (DOCS / "guides/data.md").read_text()
    assert all(f"`{name}`" in text for name in load_data_manifests())


@pytest.fixture(scope="module")
def mock_archive(tmp_path_factory):
    """A directory with mock PR3 maps and a mask at nside 512, their true CMB, and the mask."""
    directory = tmp_path_factory.mktemp("PR3")
    labeled_sky = deepsep.simulate_sky(nside=512, fwhm_arcmin=0)
    sky, output_beam = labeled_sky.sky, deepsep.load("planck-cmb").metadata.grid.beam
    write_archives({3: directory}, sky, 512)
    mask = compute_abs_sin_latitude(sky.geometry, "G") > 0.4
    mask_name = load_data_manifests()["planck-mask"].files[0].name
    hp.write_map(directory / mask_name, mask, dtype=np.float32)
    true_map = regrade_map(labeled_sky.truth, sky.grid.beam, sky.geometry, output_beam=output_beam)
    yield directory, true_map, mask
    shutil.rmtree(directory)


@pytest.fixture
def run_page(cli, shared, server, mock_archive, tmp_path, monkeypatch):
    """Return a function that runs a page's commands against a local download mirror.

    Its second argument maps a substring of a command to extra flags, or to None to skip it.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DEEPSEP_MIRROR", server.url)
    paths = (*shared.glob("*/**/*.*"), *mock_archive[0].iterdir())
    for name, path in {path.name: path for path in paths}.items():
        (server.directory / name).symlink_to(path)

    def run_commands(page, flags_by_substring):
        for arguments in read_commands(page):
            command = " ".join(arguments)
            flags = next((value for key, value in flags_by_substring.items() if key in command), "")
            if flags is not None:
                expanded_arguments = [
                    match
                    for argument in arguments
                    for match in (sorted(Path().glob(argument)) if "*" in argument else [argument])
                ]
                status, output = cli(*expanded_arguments, *flags.split())
                assert status == 0, output

    yield run_commands
    shutil.rmtree("data")


def test_wmap_tutorial_recovers_first_peak(run_page):
    run_page("tutorials/wmap.md", {})
    assert 5400 < Table.read("spectrum/bandpowers.ecsv")["D_ell"].max() < 6000
    run_python_example("tutorials/wmap.md")
    assert Path("wmap.png").exists()


def test_planck_cmb_tutorial_recovers_cmb(run_page, mock_archive):
    run_page("tutorials/planck-cmb.md", {"nilc": "--out-nside 64 --out-fwhm 120"})
    (cmb, sigma), (_, true_map, mask) = hp.read_map("cmb.fits", (0, 1)), mock_archive
    assert np.std((cmb - true_map)[mask]) < min(4, 1.3 * np.sqrt(np.mean(sigma[mask] ** 2)))
    run_python_example("tutorials/planck-cmb.md")
    assert Path("planck-cmb.png").exists()


def test_planck_y_tutorial_recovers_coma(run_page):
    run_page("tutorials/planck-y.md", {})
    assert len(Table.read("clusters.ecsv")) == 1653
    assert np.nanmax(Table.read("coma.ecsv")["y5r500"]) == pytest.approx(0.166, rel=0.05)
    run_python_example("tutorials/planck-y.md")
    assert Path("coma.png").exists()


def test_petroff_guide_trains_and_imports(run_page):
    Path("few.toml").write_text("cosmologies = 1\npasses = 2")
    training_flags = (
        "--nside 4 --train-skies 2 --validation-skies 2 --test-skies 2 --epochs 1 --config few.toml"
    )
    run_page(
        "guides/published-networks.md",
        {"train cmb": training_flags, "--model petroff": "--passes 2", "pr4": None, "szu": None},
    )
    assert fits.getval("cmb.fits", "MODEL", ext=1) == "petroff"
