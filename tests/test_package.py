"""The package's public names, import footprint and wheel."""

import ast
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import deepsep
from deepsep.cli.commands import COMMANDS

ROOT = Path(__file__).parents[1]


def run_help_without(module_name, *words):
    script = (
        f"import sys; sys.modules[{module_name!r}] = None; from deepsep.cli import main; main()"
    )
    return subprocess.check_output([sys.executable, "-c", script, *words, "--help"], text=True)


@pytest.mark.parametrize("command_name", ["", *(command.name for command in COMMANDS)])
def test_help_imports_no_numerical_library(command_name):
    assert run_help_without("numpy", *command_name.split()).startswith("Usage: deepsep")


def test_top_level_help_does_not_import_pydantic():
    assert "spectrum" in run_help_without("pydantic")


def test_every_public_name_exists_and_is_documented():
    assert all(getattr(deepsep, name).__doc__ for name in deepsep.__all__)


def test_type_stub_imports_every_public_name_from_its_module():
    stub = ast.parse((ROOT / "deepsep/__init__.pyi").read_text())
    imports = [node for node in stub.body if isinstance(node, ast.ImportFrom)]
    modules = {alias.asname: node.module for node in imports for alias in node.names}
    assert modules == deepsep._MODULE_BY_NAME | {"networks": "deepsep"}


def test_wheel_from_sdist_contains_whole_package_and_runs_outside_checkout(tmp_path):
    source, unpacked = tmp_path / "source", tmp_path / "unpacked"
    ignore_caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "deepsep", source / "deepsep", ignore=ignore_caches)
    for name in ("setup.cfg", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(command, check=True, capture_output=True)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), unpacked, "zip")

    def list_files(root):
        return {path.relative_to(root) for path in root.glob("deepsep/**/*.*")}

    assert list_files(unpacked) == list_files(source)
    script = "import deepsep; print(deepsep.__file__, deepsep.load('planck-y').metadata.target)"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=unpacked, text=True)
    assert output.split() == [str(unpacked / "deepsep/__init__.py"), "y"]
