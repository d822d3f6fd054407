"""The lookup of methods, and the conditions that every registered method must meet."""

import json
import pkgutil
import shutil
import subprocess
import sys

import pytest

import deepsep
from deepsep import methods
from deepsep.methods.registry import (
    METHOD_NAMES,
    find_configured_method,
    find_stored_method,
    get_method,
)
from deepsep.methods.storage import find_model_directory
from deepsep.runtime.errors import InputError


def test_every_method_package_is_registered():
    packages = {module.name for module in pkgutil.iter_modules(methods.__path__) if module.ispkg}
    assert packages == set(METHOD_NAMES)


@pytest.mark.parametrize("name", METHOD_NAMES)
def test_method_has_unique_stored_and_configured_designs(name):
    method = get_method(name)
    assert find_stored_method(method.scaling_type.model_fields["design"].default) is method
    for target in method.traits.targets:
        assert find_configured_method(method.traits.config_design, target) is method


def test_paper_design_selects_the_method_by_target():
    assert find_configured_method("paper", "cmb") is get_method("petroff")
    assert find_configured_method("paper", "y") is get_method("szu")


def test_importing_the_methods_does_not_import_keras():
    script = (
        "import sys; from deepsep.methods.registry import METHOD_NAMES, get_method;"
        "list(map(get_method, METHOD_NAMES)); print({'tensorflow', 'keras'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_training_rejects_an_unknown_design_before_writing(tmp_path):
    with pytest.raises(InputError, match=r"'signal-preserving', 'paper'.*got 'unet'"):
        deepsep.train_cmb(tmp_path / "run", design="unet")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("scaling", "message"),
    [
        ({"design": "unet"}, r"scaling.*'szu'.*got 'unet'"),
        ([], r"scaling.*got None"),
        ({"design": "szu", "mean_uk": [0]}, r"scaling.*scale_uk"),
    ],
)
def test_load_names_the_invalid_scaling_field(tmp_path, scaling, message):
    path = shutil.copytree(find_model_directory("wmap-1deg-cmb"), tmp_path / "copy") / "model.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"scaling": scaling}))
    with pytest.raises(InputError, match=rf"model\.json.*{message}"):
        deepsep.load(path.parent)
