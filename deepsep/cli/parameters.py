"""Typer parameters generated from an options class, and the logging that `--quiet` controls."""

import inspect
import logging
import re
from collections.abc import Callable, Mapping
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, Literal, get_origin

import typer

from deepsep.options.base import Options, OptionSpec
from deepsep.options.documentation import describe_option
from deepsep.options.flags import Argument, Flag
from deepsep.runtime.errors import InputError


def configure_logging(*, quiet: bool) -> None:
    """Send the package's log to stderr: warnings only if `quiet`, and otherwise from INFO up."""
    logger = logging.getLogger("deepsep")
    logger.handlers = [logging.StreamHandler()]
    logger.propagate = False
    logger.setLevel(logging.WARNING if quiet else logging.INFO)


def build_callback(run: Callable[..., None], options_class: type[Options]) -> Callable[..., None]:
    """Build a typer callback that passes the flags of `options_class` to `run` as keywords.

    An omitted flag is not passed, so that the options class alone defines defaults. The parameters
    of `run` that are not keyword-only are additional typer parameters.
    """
    specs = {spec.keyword: spec for spec in options_class.list_specs() if spec.flag}
    additional_parameters = [
        parameter.replace(kind=Parameter.KEYWORD_ONLY)
        for parameter in inspect.signature(run).parameters.values()
        if parameter.kind is Parameter.POSITIONAL_OR_KEYWORD
    ]

    def run_command(**values: Any) -> None:
        keywords = {
            name: _parse_value(specs[name], value) if name in specs else value
            for name, value in values.items()
            if value is not None
        }
        if "progress" in keywords:
            configure_logging(quiet=not keywords["progress"])
        run(**keywords)

    parameters = [*(_build_parameter(s, specs) for s in specs.values()), *additional_parameters]
    run_command.__doc__ = run.__doc__
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def _parse_value(spec: OptionSpec, value: Any) -> Any:
    if spec.flag is None or spec.flag.parse is None:
        return value
    try:
        return spec.flag.parse(value)
    except ValueError as error:
        text = " ".join(value) if isinstance(value, list) else value
        raise InputError(f"{spec.flag_name} {text} is not understood: {error}.") from error


def _get_value_type(spec: OptionSpec, flag: Flag) -> Any:
    if flag.value_type is not None:
        return flag.value_type
    [value_type] = spec.value_types
    is_scalar = value_type in (bool, int, float, str) or get_origin(value_type) is Literal
    return value_type if is_scalar else Path


def _format_help(spec: OptionSpec, specs: Mapping[str, OptionSpec], *, is_switch: bool) -> str:
    """Format a description as plain text, with the flags of the keywords that it mentions."""

    def format_code(match: re.Match[str]) -> str:
        return str(specs[match[1]].flag_name) if match[1] in specs else match[1].strip("'")

    return re.sub(r"`([^`]*)`", format_code, describe_option(spec, with_default=not is_switch))


def _build_parameter(spec: OptionSpec, specs: Mapping[str, OptionSpec]) -> Parameter:
    flag, name = spec.flag, str(spec.flag_name)
    assert flag is not None
    value_type = _get_value_type(spec, flag)
    is_switch = value_type is bool and not spec.is_negatable
    help_text = flag.help or _format_help(spec, specs, is_switch=is_switch)
    if get_origin(value_type) is list and not isinstance(flag, Argument):
        help_text += " Repeatable."

    if isinstance(flag, Argument):
        declaration = typer.Argument(metavar=flag.metavar, help=help_text)
    else:
        names = f"{name}/--no-{name.removeprefix('--')}" if spec.is_negatable else name
        declaration = typer.Option(names, metavar=flag.metavar, help=help_text)

    default: Any = False if is_switch else None
    if spec.field.is_required() if flag.required is None else flag.required:
        default = Parameter.empty
    elif default is None:
        value_type |= None
    annotation: Any = Annotated[value_type, declaration]
    return Parameter(spec.keyword, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
