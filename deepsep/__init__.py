"""Component separation for microwave sky maps.

The public names are imported on first use, so importing the package loads no numerical library.
`__init__.pyi` lists the same names for type checkers.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_MODULE_BY_NAME = {
    "InputError": "deepsep.runtime.errors",
    "Instrument": "deepsep.sky.instrument",
    "Separation": "deepsep.sky.maps",
    "SkyMaps": "deepsep.sky.maps",
    "fetch": "deepsep.workflows.fetch",
    "import_petroff": "deepsep.workflows.import_petroff",
    "import_szu": "deepsep.workflows.import_szu",
    "load": "deepsep.methods.model",
    "load_instrument": "deepsep.io.instruments",
    "measure_clusters": "deepsep.workflows.clusters",
    "power_spectrum": "deepsep.workflows.spectrum",
    "predict_tiles": "deepsep.workflows.separate",
    "run_demo": "deepsep.workflows.demo",
    "separate_cmb": "deepsep.workflows.separate",
    "separate_y": "deepsep.workflows.separate",
    "simulate_files": "deepsep.workflows.simulate",
    "simulate_sky": "deepsep.workflows.simulate",
    "train_cmb": "deepsep.workflows.train",
    "train_sz": "deepsep.workflows.train",
    "validate": "deepsep.workflows.validate",
}

__all__ = ["__version__", "networks", *_MODULE_BY_NAME]  # noqa: PLE0604


def __getattr__(name: str) -> Any:
    if name == "networks":
        return importlib.import_module("deepsep.networks")
    if name in _MODULE_BY_NAME:
        return getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)
    raise AttributeError(f"module 'deepsep' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
