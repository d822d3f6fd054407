"""Precedence of presets, configuration files and flags."""

import pytest

from deepsep.io.instruments import load_instrument
from deepsep.io.training_config import load_cmb_config
from deepsep.runtime.errors import InputError
from deepsep.sky.default_grids import build_training_grid


def test_load_cmb_config_prefers_flag_to_file_to_preset(tmp_path):
    (path := tmp_path / "run.toml").write_text("preset = 'paper'\nnside = 32\nepochs = 7\n")
    config = load_cmb_config(path, epochs=2, nside=None)
    assert (config.epochs, config.nside, config.design) == (2, 32, "paper")
    assert config.bands == ("70", "100", "143", "217", "353", "545", "857")
    path.write_text("epoch = 7\n")
    with pytest.raises(InputError, match=r"run.toml: unknown key 'epoch'"):
        load_cmb_config(path)


def test_preset_grid_depends_on_instrument():
    paper_config = load_cmb_config(preset="paper")
    planck = load_instrument("planck").select_bands(paper_config.bands)
    assert build_training_grid(paper_config, planck).fwhm_arcmin == 13.1
    full_config = load_cmb_config(preset="full", instrument="wmap-1deg")
    grid = build_training_grid(full_config, load_instrument("wmap-1deg"))
    assert grid.model_dump() == {"nside": 128, "fwhm_arcmin": 60}
