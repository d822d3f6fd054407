"""Tests of the HTML reports in headless Chromium, and of the model card.

With DEEPSEP_REQUIRE_SHARED set, as in CI, a missing Chromium fails the tests instead of skipping.
"""

import copy
import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from markdown_it import MarkdownIt

import deepsep
from deepsep.report.card import render_model_card, update_card
from deepsep.validation.labels import SIGMA
from deepsep.workflows import demo

UNSAFE_NAME = "<img src=x onerror=alert(1)> $\\frac{$ & <b>"

HARNESS = """<pre id="page_state"></pre><iframe width="1100" src="{}" onload="
const page = this.contentDocument, root = page.documentElement;
page_state.textContent = JSON.stringify({{
  images: [...page.images].map(image => image.naturalWidth),
  requests: this.contentWindow.performance.getEntriesByType('resource').map(entry => entry.name),
  foreign: page.querySelectorAll('script, link, b, [onerror], [src]:not([src^=data])').length,
  links: [...page.links].map(link => link.getAttribute('href')),
  ids: [...page.querySelectorAll('[id]')].map(element => '#' + element.id),
  overflow: root.scrollWidth - root.clientWidth,
  text: page.body.innerText,
}})"></iframe>"""


@pytest.fixture
def read_page(tmp_path):
    """Open a page, check that it is self-contained and well formed, and return its text."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        (pytest.fail if os.environ.get("DEEPSEP_REQUIRE_SHARED") else pytest.skip)("no Chromium")

    def open_in_chromium(page):
        (harness := tmp_path / "harness.html").write_text(HARNESS.format(page.as_uri()))
        flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync"
        flags += " --disable-background-networking --disable-component-update"
        flags += " --allow-file-access-from-files --dump-dom" + " --no-sandbox" * (
            os.geteuid() == 0
        )
        command = [
            chromium,
            *flags.split(),
            f"--user-data-dir={tmp_path / 'profile'}",
            harness.as_uri(),
        ]
        dom = subprocess.run(
            command, capture_output=True, text=True, timeout=120, check=True
        ).stdout
        page_state = json.loads(
            html.unescape(re.search('id="page_state">(.*?)</pre>', dom, re.DOTALL)[1])
        )
        assert min(page_state["images"]) > 300
        assert (page_state["requests"], page_state["foreign"], page_state["overflow"]) == ([], 0, 0)
        assert all(
            link in page_state["ids"] or (page.parent / link).is_file()
            for link in page_state["links"]
        )
        assert not re.search(r"\b(nan|None)\b", page_state["text"])
        return page_state["text"]

    return open_in_chromium


def test_spectrum_report_escapes_file_names(read_page, write_map, rng, tmp_path):
    path = write_map(f"{UNSAFE_NAME}.fits", rng.normal(0, 50, 3072), cards=[("FWHM", 1)])
    deepsep.power_spectrum(path, out=tmp_path / UNSAFE_NAME)
    deepsep.power_spectrum(path, out=tmp_path / "out", compare=[tmp_path / UNSAFE_NAME])
    assert UNSAFE_NAME in read_page(tmp_path / "out/report.html")


def test_validation_report_starts_with_the_verdict_and_escapes_names(
    read_page, trained_run, tiny_config, tmp_path
):
    model_directory = shutil.copytree(trained_run.report.parent / "model", tmp_path / UNSAFE_NAME)
    deepsep.simulate_files(tmp_path / "skies", count=2, progress=False, **tiny_config)
    sky = deepsep.simulate_sky(9, **tiny_config).sky
    others = {UNSAFE_NAME: tmp_path / "skies/*/V.fits"}
    result = deepsep.validate(model_directory, out=tmp_path / "out", real_maps=sky, others=others)
    text, verdict = read_page(result.report), result.numbers["verdict"]
    assert text.split("\n\n")[1] == verdict["lines"][0]
    assert text.count(UNSAFE_NAME) >= 3
    assert all(
        check["finding"] in text and check["criterion"] in text for check in verdict["checks"]
    )
    assert np.isfinite(result.numbers["scores"][UNSAFE_NAME]["rms_uk"]["mean"])


def test_demo_trains_both_targets_and_links_their_reports(
    read_page, trained_run, tiny_config, tmp_path, monkeypatch
):
    """The demo runs at a reduced size, and its CMB run resumes from a finished one."""
    shutil.copytree(trained_run.report.parent, tmp_path / "demo/cmb")
    sz_config = {"instrument": "planck-hfi", "patch": 32, "backgrounds": 10, "cosmologies": 1}
    sz_config |= {"signal_maps": 3, "patches_per_map": 2, "epochs": 1}
    monkeypatch.setattr(demo, "DEMO_OVERRIDES", {"cmb": tiny_config, "sz": sz_config})
    page = deepsep.run_demo(tmp_path / "demo", progress=False)
    assert read_page(page).count("Full report") == 2
    assert "SZ training report" in read_page(page.parent / "sz/report.html")
    assert "CMB training report" in read_page(page.parent / "cmb/report.html")


def test_model_card_lists_scores_and_escapes_markdown(trained_run):
    card = (trained_run.report.parent / "model/README.md").read_text()
    rms = trained_run.scores["Network"]["rms_uk"]["mean"]
    assert f"| Residual rms (µK) | {rms:#.3g} ±" in card
    metadata, name = trained_run.model.metadata, UNSAFE_NAME + " [a](https://b.c) *d*"
    instrument = metadata.instrument.model_copy(update={"name": name})
    card = render_model_card(
        trained_run.validation.numbers, instrument, metadata.grid, metadata.configuration
    )
    heading = MarkdownIt().parse(card)[1].children
    assert [(part.type, part.content) for part in heading] == [
        ("text", f"Model card: the CMB from {name}")
    ]


def test_update_card_lists_failures_and_keeps_other_sections(trained_run):
    card = (trained_run.report.parent / "model/README.md").read_text(encoding="utf-8")
    metrics = copy.deepcopy(trained_run.validation.numbers)
    assert update_card(card, metrics) == card
    check = metrics["verdict"]["checks"][2]
    check |= {"status": "fail", "finding": "22 % (20 to 24)."}
    updated = update_card(card + "\n## Real sky\n\n4.58 uK from Commander.\n", metrics)
    assert f"| 1{SIGMA} coverage | fail | 22 % (20 to 24). | {check['criterion']} |" in updated
    assert updated.startswith(card.partition("## Checks")[0] + "## Real sky\n\n4.58 uK")
    assert updated.count("## Scores") == 1
