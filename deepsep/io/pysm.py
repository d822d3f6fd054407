"""TOML files that define PySM components with local templates."""

from pathlib import Path
from typing import Any

from deepsep.io.files import PathLike, read_toml, wrap_input_errors
from deepsep.runtime.errors import InputError


def read_pysm_components(path: PathLike | None) -> tuple[dict[str, Any], list[str]]:
    """Read a PySM configuration, and resolve its template paths relative to the file.

    Returns
    -------
    components
        The table of each component, by name. Empty if `path` is None.
    input_paths
        `path` and every template that it refers to.
    """
    if path is None:
        return {}, []
    input_paths = [str(path)]

    def resolve_paths(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: resolve_paths(item) for key, item in value.items()}
        if not isinstance(value, str):
            return value
        if (template_path := Path(path).parent / value).is_file():
            input_paths.append(str(template_path.resolve()))
            return input_paths[-1]
        if value.lower().endswith((".fits", ".fit", ".gz", ".txt")):
            raise InputError(
                f"no template exists at {template_path}. Correct the path, which is relative to "
                "this file."
            )
        return value

    with wrap_input_errors(path):
        components = resolve_paths(read_toml(path))
        if not components or not all(
            isinstance(table, dict) and "class" in table for table in components.values()
        ):
            raise InputError(
                'expected a table for each component, with a key such as class = "PowerLaw".'
            )
    return components, input_paths
