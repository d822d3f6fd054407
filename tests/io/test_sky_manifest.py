"""Sky manifests: CSV dialects, splits and rejected rows."""

import numpy as np
import pytest

import deepsep
from deepsep.datasets.skies import plan_skies
from deepsep.io.training_config import load_cmb_config
from deepsep.runtime.errors import InputError

OPTIONS = {"instrument": "wmap-1deg", "nside": 16, "fwhm_arcmin": 600, "cosmologies": 1}


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return deepsep.simulate_files(
        tmp_path_factory.mktemp("skies"), count=4, progress=False, **OPTIONS
    )


def plan_edited_manifest(manifest, edit=lambda lines: lines, **options):
    edited_path = manifest.with_name("edited.csv")
    edited_path.write_text("\n".join(edit(manifest.read_text().splitlines())), encoding="utf-8")
    return plan_skies(load_cmb_config(manifest=edited_path, **OPTIONS | options))


def build_split_edit(*splits):
    return lambda lines: [
        f"{line},{split}" for line, split in zip(lines, ("split", *splits), strict=True)
    ]


def test_manifest_sky_matches_simulator_and_can_be_regraded(manifest):
    edit = build_split_edit("test", "validation", "train", "train")
    manifest_sky, simulated_sky = (
        plan_edited_manifest(manifest, edit).factories["test"][0](),
        deepsep.simulate_sky(0, **OPTIONS),
    )
    np.testing.assert_array_equal(manifest_sky.sky.uk_cmb, simulated_sky.sky.uk_cmb)
    np.testing.assert_array_equal(manifest_sky.truth, simulated_sky.truth)
    coarse_sky = plan_edited_manifest(manifest, edit, nside=8, fwhm_arcmin=1200).factories["test"][
        0
    ]()
    assert np.corrcoef(coarse_sky.truth[:200], coarse_sky.sky.uk_cmb[3, :200])[0, 1] > 0.9


@pytest.mark.parametrize(
    "edit",
    [
        lambda lines: ["\ufeff" + lines[0].upper(), *lines[1:]],
        lambda lines: [line.replace(",", ";") for line in lines],
        lambda lines: [line.replace(",", "\t") for line in lines],
        lambda lines: ["Skies: cmb K Ka Q V W", "# cmb, K, W at nside 16", *lines, "Total,4"],
        lambda lines: [f"{lines[0]},_notes,353", *(f"{row},new,353.fits" for row in lines[1:])],
        lambda lines: [
            "My skies,,,",
            "",
            *(line.replace(",", " , ") for line in lines),
            ",,,,,",
            "",
        ],
    ],
)
def test_read_manifest_accepts_csv_dialects(manifest, edit):
    assert plan_edited_manifest(manifest, edit).origin == plan_edited_manifest(manifest).origin


def test_read_sky_rejects_true_map_in_wrong_unit(manifest, write_map):
    wrong_unit_path = write_map("wrong.fits", np.arange(3072.0), "K_CMB", cards=[("FWHM", 600)])
    add_splits = build_split_edit("train", "validation", "test", "train")
    plan = plan_edited_manifest(
        manifest,
        lambda rows: add_splits(
            [row.replace("sky0002/cmb.fits", str(wrong_unit_path)) for row in rows]
        ),
    )
    with pytest.raises(InputError, match=r"line 4.*wrong\.fits.*unit"):
        plan.factories["test"][0]()


def test_rows_with_same_true_map_share_a_split(manifest):
    plan = plan_edited_manifest(manifest, lambda lines: lines + 2 * lines[1:])
    assert plan.counts == {"train": 6, "validation": 3, "test": 3}
    assert len({factory().truth.tobytes() for factory in plan.factories["test"]}) == 1
    add_splits = build_split_edit("train", "validation", "test", "train", "test")
    with pytest.raises(InputError, match="both train and test"):
        plan_edited_manifest(manifest, lambda lines: add_splits(lines + lines[1:2]))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda lines: [*lines[:4], lines[4].replace("W.fits", "missing.fits")],
            "line 5.*missing.fits",
        ),
        (lambda lines: [line.rpartition(",")[0] for line in lines], "one column 'W'"),
        (lambda lines: lines[1:], "no header row"),
        (lambda lines: lines[:3], "three skies"),
        (lambda lines: lines[:1], "three skies"),
        (lambda lines: [f"{lines[0]},splits", *lines[1:]], "unknown column 'splits'.*'split'"),
        (lambda lines: [f"{lines[0]},split,Split", *lines[1:]], "one column 'split'"),
        (build_split_edit("train", "train", "test", "dev"), "split is 'dev'"),
    ],
)
def test_plan_skies_rejects_invalid_manifest(manifest, edit, message):
    with pytest.raises(InputError, match=message):
        plan_edited_manifest(manifest, edit)
