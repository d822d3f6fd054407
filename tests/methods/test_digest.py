"""The `MODELID` digests of a model."""

import hashlib
import shutil
import subprocess
import sys

import numpy as np
import pytest

import deepsep
from deepsep.methods.model import Model
from deepsep.methods.storage import find_model_directory
from deepsep.networks import set_dropout_seed
from deepsep.runtime.errors import InputError

MODEL_NAME = "wmap-1deg-cmb"


def test_digest_is_equal_in_memory_on_disk_and_after_saving_again(tmp_path):
    model = deepsep.load(MODEL_NAME)
    stored_digest = model.digest
    set_dropout_seed(model.network, 5, 7)
    model.save(tmp_path)
    in_memory = Model("in memory", model.metadata, lambda: model.network)
    assert {model.digest, in_memory.digest, deepsep.load(tmp_path).digest} == {stored_digest}


def test_digest_changes_with_one_bit_of_a_weight_and_with_swapped_layers(tmp_path):
    model = deepsep.load(MODEL_NAME)
    digests = [model.digest]
    second, third = (model.network.get_layer(name) for name in ("layer2", "layer3"))
    kernel, bias = second.get_weights()
    kernel[3, 4] = np.nextafter(kernel[3, 4], np.float32(np.inf))
    second.set_weights([kernel, bias])
    digests.append(model.digest)
    second.set_weights(third.get_weights())
    third.set_weights([kernel, bias])
    model.save(tmp_path)
    copy = deepsep.load(tmp_path)
    assert len({*digests, copy.digest}) == 3
    assert copy.matches_digest(model.digest)
    assert not copy.matches_digest(digests[0])


def test_digest_covers_the_fields_that_affect_results_and_no_others():
    model = deepsep.load(MODEL_NAME)
    metadata = model.metadata

    def compute_digest(**update):
        model.metadata = metadata.model_copy(update=update)
        return model.digest

    updates = [
        {},
        {"sigma_scale": 1.234},
        {"sigma_growth": 0.123},
        {"passes": 3},
        {"grid": metadata.grid.model_copy(update={"fwhm_arcmin": 61.0})},
        {"instrument": metadata.instrument.select_bands(["K", "Ka", "Q", "V"])},
        {"scaling": deepsep.load("planck-cmb").metadata.scaling},
    ]
    assert len({compute_digest(**update) for update in updates}) == len(updates)
    assert compute_digest(configuration={}, versions={}) == compute_digest()


def test_digest_does_not_import_tensorflow():
    script = (
        f"import deepsep, sys; print(deepsep.load({MODEL_NAME!r}).digest);"
        "print({'tensorflow', 'keras'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == [deepsep.load(MODEL_NAME).digest, "set()"]


def test_digest_of_a_truncated_network_raises(tmp_path):
    path = shutil.copytree(find_model_directory(MODEL_NAME), tmp_path / "copy") / "network.keras"
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(InputError, match=r"network\.keras: the file is damaged"):
        _ = deepsep.load(path.parent).digest


def test_format_1_digest_is_accepted_for_its_own_model_only():
    model = deepsep.load(MODEL_NAME)
    hashed_text = f"{model.metadata.scaling.model_dump_json()} {model.metadata.sigma_scale}"
    format_1_digest = hashlib.sha256(hashed_text.encode()).hexdigest()[:16]
    assert model.matches_digest(format_1_digest)
    assert not deepsep.load("planck-cmb").matches_digest(format_1_digest)
