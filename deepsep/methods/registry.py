"""The list of methods, and their lookup by package name, stored design or configuration."""

import importlib

from deepsep.methods.base import Method
from deepsep.runtime.errors import InputError
from deepsep.sky.maps import TargetComponent

# Each is a package in `deepsep.methods` whose module `method` defines `METHOD`.
METHOD_NAMES = (
    "residual",
    "petroff",
    "szu",
)


def get_method(name: str) -> Method:
    """Return the method in the package `deepsep.methods.<name>`."""
    # Imported by name, because the method packages import `model`, which imports this module.
    method: Method = importlib.import_module(f"deepsep.methods.{name}.method").METHOD
    return method


def find_stored_method(design: object) -> Method:
    """Find the method whose models have this `scaling.design` in `model.json`."""
    methods = {
        method.scaling_type.model_fields["design"].default: method
        for method in map(get_method, METHOD_NAMES)
    }
    if not isinstance(design, str) or design not in methods:
        raise InputError(f"design must be one of {', '.join(map(repr, methods))}, got {design!r}.")
    return methods[design]


def find_configured_method(design: str, target: TargetComponent) -> Method:
    """Find the method that the training key `design` selects for `target`."""
    methods = {
        method.traits.config_design: method
        for method in map(get_method, METHOD_NAMES)
        if target in method.traits.targets
    }
    if design not in methods:
        raise InputError(
            f"design must be one of {', '.join(map(repr, methods))} for target {target}, "
            f"got {design!r}."
        )
    return methods[design]
