"""The commands. Each calls a public function by keyword, and prints the path of its result.

A command's docstring is its ``--help`` text, and its flags come from its options class.
"""

import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

import deepsep
from deepsep.runtime.errors import InputError

if TYPE_CHECKING:
    from deepsep.options.base import Options


class Command(NamedTuple):
    """A command, such as ``train cmb``, and its options class as ``module:class`` in `options`."""

    name: str
    run: Callable[..., None]
    options_path: str

    def load_options_class(self) -> type[Options]:
        """Import the class that declares the command's flags."""
        return pkgutil.resolve_name(f"deepsep.options.{self.options_path}")


def run_demo(**keywords: Any) -> None:
    """Train and validate both models offline.

    Trains a CMB model and a Compton-y model on simulated skies, and writes a page that links their
    reports.
    """
    print(deepsep.run_demo(**keywords))


def fetch(
    only_list: Annotated[
        bool, typer.Option("--list", help="Print the URLs of the named files, and download none.")
    ] = False,
    *,
    names: list[str] | None = None,
    **keywords: Any,
) -> None:
    """Download and verify maps, catalogs and weights.

    Prints the paths of the files, or with --list their URLs. Without a name it lists the data sets.
    """
    from deepsep.io.data_manifest import find_remote_files, load_data_manifests

    if not names:
        for name, data_set in load_data_manifests().items():
            print(f"{name:16} {data_set.description}")
    elif only_list:
        print(*(file.build_url() for name in names for file in find_remote_files(name)), sep="\n")
    else:
        print(*deepsep.fetch(*names, **keywords), sep="\n")


def simulate_files(**keywords: Any) -> None:
    """Write simulated skies to FITS files or TFRecords."""
    print(deepsep.simulate_files(**keywords))


def train_cmb(**keywords: Any) -> None:
    """Train a CMB model, and write DIR/model and DIR/report.html."""
    print(deepsep.train_cmb(**keywords).report)


def train_sz(**keywords: Any) -> None:
    """Train a Compton-y model, and write DIR/model and DIR/report.html."""
    print(deepsep.train_sz(**keywords).report)


def separate_cmb(**keywords: Any) -> None:
    """Estimate the CMB in uK_CMB, and its uncertainty, from band maps."""
    if "shard" in keywords:
        raise InputError("--shard applies to the tiles of an SZU model of y only. Drop --shard.")
    deepsep.separate_cmb(**keywords)
    print(keywords["out"])


def separate_y(**keywords: Any) -> None:
    """Estimate Compton y, and its uncertainty, from band maps."""
    if "shard" in keywords:
        print(deepsep.predict_tiles(**keywords))
    else:
        deepsep.separate_y(**keywords)
        print(keywords["out"])


def estimate_spectrum(**keywords: Any) -> None:
    """Estimate the power spectrum of a map.

    Writes bandpowers with their windows and covariance, corrected for mask, beam and pixel window.
    """
    deepsep.power_spectrum(**keywords)
    print(Path(keywords["out"], "report.html"))


def measure_clusters(**keywords: Any) -> None:
    """Measure the integrated Y of a catalog's clusters.

    Writes a table with errors and flags, and a report with plots and stacked profiles.
    """
    deepsep.measure_clusters(**keywords)
    print(keywords["out"])


def validate(**keywords: Any) -> None:
    """Validate a model or an ILC on simulated skies.

    Compares it with the needlet ILC and the true maps, and writes a report with a verdict. The exit
    status is 1 if a check fails or is inconclusive.
    """
    result = deepsep.validate(**keywords)
    print(result.report)
    if not result.passed:
        if not keywords["progress"]:  # --quiet has suppressed the verdict in the log
            print(f"deepsep: {result.numbers['verdict']['lines'][0]}", file=sys.stderr)
        raise typer.Exit(1)


def import_petroff(**keywords: Any) -> None:
    """Import the weights of Petroff et al. (2020)."""
    deepsep.import_petroff(**keywords)
    print(keywords["out"])


def import_szu(**keywords: Any) -> None:
    """Import the weights of Pratt et al. (2025). This needs PyTorch."""
    deepsep.import_szu(**keywords)
    print(keywords["out"])


GROUP_SUMMARIES = {
    "train": "Simulate skies, train a model and validate it.",
    "separate": "Estimate the CMB or Compton y from band maps.",
    "import": "Convert published weights to a model directory.",
}

COMMANDS = (
    Command("demo", run_demo, "runs:DemoOptions"),
    Command("fetch", fetch, "external:FetchOptions"),
    Command("simulate", simulate_files, "runs:SimulateFilesOptions"),
    Command("train cmb", train_cmb, "runs:TrainCmbOptions"),
    Command("train sz", train_sz, "runs:TrainSzOptions"),
    Command("separate cmb", separate_cmb, "separate:PredictTilesOptions"),
    Command("separate y", separate_y, "separate:PredictTilesOptions"),
    Command("spectrum", estimate_spectrum, "spectrum:SpectrumOptions"),
    Command("clusters", measure_clusters, "clusters:ClusterOptions"),
    Command("validate", validate, "validate:ValidateOptions"),
    Command("import petroff", import_petroff, "external:ImportPetroffOptions"),
    Command("import szu", import_szu, "external:ImportSzuOptions"),
)
