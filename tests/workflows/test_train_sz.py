"""`train_sz`, and the backgrounds and signals that it trains on."""

import json
from functools import partial

import healpy as hp
import numpy as np
import pytest
from astropy.table import Table

import deepsep
from deepsep import InputError
from deepsep.datasets.batches import Encoder
from deepsep.datasets.patches import plan_patches
from deepsep.datasets.run_dataset import write_dataset
from deepsep.io.training_config import load_sz_config
from deepsep.methods.szu.features import SzuScaling
from deepsep.sky.maps import SCALED_Y_UNIT
from deepsep.sky.responses import compute_band_response

DATASET_KEYS = {
    "instrument": "planck-hfi",
    "fwhm_arcmin": 20,
    "patch": 32,
    "crop": 16,
    "backgrounds": 40,
    "signal_maps": 4,
    "patches_per_map": 3,
    "cosmologies": 1,
    "test_patches": 3,
}
RUN_KEYS = DATASET_KEYS | {"features": 16, "batch": 2, "epochs": 3}


def test_training_lowers_the_loss_and_saves_a_model_with_unit_response(tmp_path, cli, hfi_patch):
    result = deepsep.train_sz(tmp_path, progress=False, **RUN_KEYS)
    history = json.loads((tmp_path / "scores.json").read_text())["history"]
    assert history[-1]["training_loss"] < history[0]["training_loss"]
    assert result.scores["Network"]["response"]["mean"] == pytest.approx(1, abs=0.01)
    assert "figure 5" in result.report.read_text()
    loaded, in_memory = (
        deepsep.separate_y(hfi_patch.sky, model=model) for model in (tmp_path, result.model)
    )
    np.testing.assert_allclose(loaded.y, in_memory.y, atol=1e-11)
    with pytest.raises(InputError, match="epochs was 3"):
        deepsep.train_sz(tmp_path, **RUN_KEYS | {"epochs": 4})
    assert "other target component" in cli("train", "cmb", "--out", tmp_path)[1]


def test_paper_preset_reports_cross_validation_and_saves_the_selected_epoch(tmp_path):
    overrides = {
        "preset": "paper",
        "bands": ["143", "217", "353"],
        "pixel_arcmin": 4,
        "backgrounds": 4,
        "sizes": ["small"],
        "start_thresholds": [12],
        "folds": 2,
        "epochs": 2,
        "batch": 2,
    }
    result = deepsep.train_sz(tmp_path, progress=False, **DATASET_KEYS | overrides)
    (row,) = json.loads((tmp_path / "scores.json").read_text())["cross_validation"]
    assert np.shape(row["by_epoch"]) == (2, 2)
    page = result.report.read_text()
    assert all(name in page for name in ("table 2", "figure 1", "figure 3", "figure 5"))
    epoch_path = tmp_path / f"candidates/small-12-fold1/epochs/{row['chosen_epochs'][0]:03d}.npz"
    with np.load(epoch_path) as epoch_weights:
        saved_weights = deepsep.load(tmp_path).network.get_weights()
        np.testing.assert_array_equal(epoch_weights["arr_0"], saved_weights[0])


def test_folds_split_the_y_maps_67_to_33_and_exclude_the_test_maps():
    plan = plan_patches(load_sz_config(preset="paper"))
    assert [tuple(map(len, fold)) for fold in plan.folds] == [(66, 34), (67, 33), (67, 33)]
    validation_names = [name for _, names in plan.folds for name in names]
    assert sorted(validation_names) == sorted(set(plan.signals.counts) - set(plan.test_map_names))
    assert plan.backgrounds.counts == {"all": 700}


def test_masks_follow_crops_and_flips_and_an_epoch_resumes_exactly(tmp_path):
    config = load_sz_config(**DATASET_KEYS, design="paper", crops=3, batch=4)
    plan = plan_patches(config)

    def build_masked_background(build_background):
        """Mask half of the pixels, and encode the mask in the sign of the first band."""
        sky = build_background()
        sky.valid[:] = sky.uk_cmb[1] > np.median(sky.uk_cmb[1])
        sky.uk_cmb[0] = np.where(sky.valid, 1e6, -1e6)
        return sky

    factories = plan.backgrounds.factories
    factories["train"] = [partial(build_masked_background, build) for build in factories["train"]]
    pairs = write_dataset(config, plan, tmp_path, progress=False).folds[0].training
    encoder = Encoder(SzuScaling(mean_uk=[0] * 6, scale_uk=[1] * 6).encode_example, 6)
    batches = list(pairs.build_training_batches(encoder, config, 1, 0))
    assert len(batches) == config.count_steps_per_epoch(len(pairs)) == 24
    for inputs, labels in batches:
        np.testing.assert_array_equal(inputs[:, 0] < 0, np.isnan(labels))
    resumed_inputs = [inputs for inputs, _ in pairs.build_training_batches(encoder, config, 1, 5)]
    np.testing.assert_array_equal(resumed_inputs, [inputs for inputs, _ in batches[5:]])


def test_han_maps_are_converted_to_y_and_paired_with_real_images(
    tmp_path, write_map, write_image, make_wcs, hfi, hfi_images
):
    wcs = make_wcs((150, 150))
    real_maps = [
        f"{band}={write_image(f'{band}.fits', image, wcs, BUNIT='uK_CMB')}"
        for band, image in hfi_images.items()
    ]
    for index, y in enumerate((-1e-6, 2e-6, 3e-6)):
        write_map(f"tsz_148ghz_{index:05d}.fits", np.full(hp.nside2npix(16), -2.667e6 * y), None)
    Table({"ra": [150.0], "dec": [40.0], "theta500": [40.0]}).write(tmp_path / "catalog.csv")
    y_pattern = tmp_path / "tsz_*.fits"
    keys = DATASET_KEYS | {"real_maps": real_maps, "y_maps": y_pattern, "split": "signal"}
    config = load_sz_config(**keys, catalogs=[tmp_path / "catalog.csv"])
    dataset = write_dataset(config, plan_patches(config), tmp_path / "records", progress=False)
    patches = [next(dataset.signals.read_splits(name)) for name in dataset.signals.index.counts]
    np.testing.assert_allclose(
        [patch.planes.mean() for patch in patches], [0, 2e-6, 3e-6], atol=0.1 * SCALED_Y_UNIT
    )
    np.testing.assert_allclose(patches[0].spectra, [compute_band_response("y", hfi)], rtol=1e-6)
    for sky in dataset.backgrounds.read_splits("all"):
        assert 0.2 < sky.valid.mean() < 0.87
        assert 0.5 < sky.uk_cmb[1].std() / hfi_images["143"].std() < 2
    with pytest.raises(InputError, match="--catalog"):
        plan_patches(load_sz_config(**keys, design="paper"))
    with pytest.raises(InputError, match="same map"):
        plan_patches(load_sz_config(**keys | {"y_maps": [y_pattern] * 2}))


def test_patches_of_healpix_maps_match_their_coordinates(tmp_path, write_map):
    def compute_pattern_uk(geometry):
        x, _, z = geometry.compute_unit_vectors()
        return 1e6 * (2 + np.sin(5 * x) + 270 / (1 + 400 * z**2) ** 0.5)

    sky = deepsep.simulate_sky(instrument="planck-hfi", nside=32, fwhm_arcmin=0).sky
    maps = sky.uk_cmb.copy()
    maps[5] = compute_pattern_uk(sky.geometry)
    real_maps = {
        band: write_map(f"{band}.fits", values)
        for band, values in zip(sky.bands, maps, strict=True)
    }
    config = load_sz_config(**DATASET_KEYS, min_latitude_deg=40, real_maps=real_maps)
    dataset = write_dataset(config, plan_patches(config), tmp_path / "records", progress=False)
    for patch in dataset.backgrounds.read_splits("train", "test"):
        np.testing.assert_allclose(patch.uk_cmb[5], compute_pattern_uk(patch.geometry), rtol=3e-3)
