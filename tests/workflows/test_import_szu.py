"""The conversion of SZU's state dicts, and prediction by shards of tiles."""

import numpy as np
import pytest
import torch

import deepsep


class TouchOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def simulate_lfi_images(image):
    """Simulate three bands that differ from `image` by independent noise, as real bands do."""
    rng = np.random.default_rng(0)
    return {name: image + rng.normal(0, 60, image.shape) for name in ("30", "44", "70")}


def test_imported_network_reproduces_the_reference_output_and_separates(
    shared, tmp_path, cli, make_wcs, hfi_images
):
    state_dict = torch.load(shared / "reference/szu/random_small.pth", weights_only=True)
    torch.save(
        {f"module.{k.removeprefix('module.')}": v for k, v in state_dict.items()},
        tmp_path / "w.pth",
    )
    assert cli("import", "szu", tmp_path / "w.pth", "--out", tmp_path / "model")[0] == 0
    model, reference = (
        deepsep.load(tmp_path / "model"),
        np.load(shared / "reference/szu/random_small_output.npz"),
    )
    expected = reference["output_inference"]
    np.testing.assert_allclose(
        model.network(reference["input"]), expected, atol=1e-4 * np.abs(expected).max()
    )
    assert "7.07" in model.metadata.configuration["note"]

    maps = {name: values[:40, :50] for name, values in hfi_images.items()}
    maps |= simulate_lfi_images(maps["100"])
    result = deepsep.separate_y(maps, model=model, unit="uK", wcs=make_wcs((40, 50)))
    assert (result.y.shape, result.sigma) == ((40, 50), None)
    assert result.grid.fwhm_arcmin == pytest.approx(7.07, abs=0.01)
    assert np.median(result.y) == pytest.approx(0, abs=0.2 * float(result.y.std()))


def test_import_rejects_invalid_files_without_executing_code(tmp_path, cli):
    torch.save({"w": TouchOnUnpickle(tmp_path / "executed")}, tmp_path / "pickle.pth")
    torch.save({"w": torch.zeros(3)}, tmp_path / "other.pth")
    (tmp_path / "truncated.pth").write_bytes((tmp_path / "other.pth").read_bytes()[:300])
    for name in ("pickle.pth", "other.pth", "truncated.pth", "absent.pth"):
        status, output = cli("import", "szu", tmp_path / name, "--out", tmp_path / "model")
        assert (status, name in output) == (2, True)
    assert not (tmp_path / "executed").exists()
    assert not (tmp_path / "model").exists()


def test_sharded_tiles_reproduce_the_single_process_map(
    tmp_path, shared, make_wcs, hfi_images, monkeypatch
):
    monkeypatch.setattr("deepsep.sky.tiles.TILE_SIDE_PIXELS", 64)
    monkeypatch.setattr("deepsep.sky.tiles._STRIDE", 30)
    deepsep.import_szu(shared / "reference/szu/random_small.pth", out=tmp_path / "model")
    model = deepsep.load(tmp_path / "model")
    maps = {name: values[:60, :90] for name, values in hfi_images.items()}
    maps |= simulate_lfi_images(maps["100"])
    options = {"model": model, "unit": "uK", "wcs": make_wcs((60, 90)), "out": tmp_path / "y.fits"}
    cached_tile_counts = [
        len(list(deepsep.predict_tiles(maps, shard=f"{i}/2", **options).iterdir())) for i in (1, 2)
    ]
    assert cached_tile_counts == [3, 6]
    assert not options["out"].exists()

    expected = deepsep.separate_y(maps, **options | {"out": None})
    with monkeypatch.context() as patch:
        patch.setattr(model.sampler, "predict_example", lambda _: pytest.fail("tile cache miss"))
        np.testing.assert_array_equal(deepsep.separate_y(maps, **options).y, expected.y)
    assert {path.name for path in tmp_path.iterdir()} == {"model", "y.fits"}
    with pytest.raises(deepsep.InputError, match="--model"):
        deepsep.predict_tiles(maps, shard="1/2", **options | {"model": None})
    with pytest.raises(deepsep.InputError, match="SZU"):
        deepsep.predict_tiles(maps, shard="1/2", **options | {"model": "planck-y"})
