"""Output directories that were started with the first release's Planck presets."""

import json
from pathlib import Path

import pytest

import deepsep
from deepsep.datasets.migration import find_stored_preset, plan_for_directory
from deepsep.datasets.patches import plan_patches
from deepsep.datasets.skies import plan_skies
from deepsep.io.training_config import load_cmb_config, load_sz_config

FORMAT_1_PRESET = Path(deepsep.__file__).parent / "instruments/planck-format-1.toml"
SZ_SIZES = {"backgrounds": 4, "signal_maps": 3, "patches_per_map": 1, "patch": 32}


def write_digest(directory, digest):
    (directory / "run.json").write_text(json.dumps({"skies_digest": digest}))


def test_run_without_records_is_recognized_by_its_digest(tmp_path):
    # Release 33661da gives this digest for the default config with instrument="planck-hfi".
    digest = "87dde5732a34fc4f87ce02b3657ec16e9c3480fbc154dcc42e38d22f9282cc72"
    config = load_cmb_config(instrument="planck-hfi")
    write_digest(tmp_path, digest)
    plan = plan_for_directory(plan_skies, config, tmp_path)
    assert plan.digest == digest
    assert [band.beam.shape for band in plan.instrument.bands] == [None] * 6


@pytest.mark.parametrize("digest", [None, "another run's"])
def test_other_directories_use_current_preset(tmp_path, digest):
    if digest:
        write_digest(tmp_path, digest)
    plan = plan_for_directory(plan_skies, load_cmb_config(), tmp_path)
    assert plan.instrument == deepsep.load_instrument("planck")


def test_sz_records_keep_stored_instrument(tmp_path):
    config = load_sz_config(bands=("100", "143", "353"), **SZ_SIZES)
    stored_instrument = deepsep.load_instrument(FORMAT_1_PRESET).select_bands(config.bands)
    (directory := tmp_path / "records/signals").mkdir(parents=True)
    plan_patches(config, stored_instrument).signals.index.write_json(directory / "records.json")
    plan = plan_for_directory(plan_patches, config, tmp_path)
    assert plan.backgrounds.instrument == plan.simulator.instrument == stored_instrument


def test_edited_copy_of_preset_is_not_migrated(tmp_path):
    text = FORMAT_1_PRESET.read_text().replace("24.22", "24.5")
    (path := tmp_path / "planck.toml").write_text(text)
    config = {"nside": 4, "cosmologies": 1, "progress": False}
    deepsep.simulate_files(tmp_path / "skies", instrument=path, **config)
    assert find_stored_preset(load_cmb_config(), tmp_path / "skies") is None
    with pytest.raises(deepsep.InputError, match="not an empty"):
        deepsep.simulate_files(tmp_path / "skies", **config)
