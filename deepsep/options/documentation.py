"""Reference text generated from options: NumPy-style Parameters sections and Markdown tables."""

import inspect
import json
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, TypeAliasType, get_args, get_origin

from deepsep.options.base import Options, OptionSpec
from deepsep.options.flags import Argument
from deepsep.options.value_types import Accepts

_SECTION_HEADING = re.compile(r"^(?=\w[\w ]*\n-{3,}$)", re.MULTILINE)


def _describe_annotation(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, TypeAliasType):
        return _describe_annotation(annotation.__value__)
    if origin is Annotated:
        accepts = [item for item in arguments if isinstance(item, Accepts)]
        return accepts[0].description if accepts else _describe_annotation(arguments[0])
    if origin is Literal:
        return "{" + ", ".join(map(repr, arguments)) + "}"
    if origin is tuple:
        return f"sequence of {_describe_annotation(arguments[0])}"
    if origin is dict:
        return "mapping of " + " to ".join(map(_describe_annotation, arguments))
    return annotation.__name__


def describe_type(spec: OptionSpec) -> str:
    """Describe the types or the choices that an option accepts."""
    return " or ".join(map(_describe_annotation, spec.value_types))


def _format_value(value: Any, *, is_toml: bool) -> str:
    """Format a default as inline code, or as an empty string if it stands for no value."""
    if value is None or value == ():
        return ""
    return f"`{json.dumps(value) if is_toml else repr(value)}`"


def describe_option(spec: OptionSpec, *, with_default: bool = False) -> str:
    """Describe an option with its range and, if `with_default`, its default and preset values."""
    sentences = [spec.field.description]
    if spec.range_text:
        sentences.append(f"Must be {spec.range_text}.")
    if with_default and not spec.field.is_required():
        if default := _format_value(spec.field.default, is_toml=False):
            sentences.append(f"Default: {default}.")
        sentences += [
            f"Preset {preset}: {_format_value(value, is_toml=False)}."
            for preset, value in spec.presets.items()
            if value != spec.field.default and spec.keyword != "preset"
        ]
    return " ".join(filter(None, sentences))


def insert_parameters_section(docstring: str, specs: Iterable[OptionSpec]) -> str:
    """Insert a NumPy-style Parameters section before the first section of `docstring`."""
    lines = ["Parameters", "----------"]
    for spec in specs:
        suffix = "" if spec.field.is_required() else ", optional"
        lines.append(f"{spec.keyword} : {describe_type(spec)}{suffix}")
        text = describe_option(spec, with_default=True).replace("`", "``")
        wrapped = textwrap.fill(text, 92, break_long_words=False, break_on_hyphens=False)
        lines.append(textwrap.indent(wrapped, "    "))
    summary, *sections = _SECTION_HEADING.split(inspect.cleandoc(docstring), maxsplit=1)
    return "\n\n".join([summary.rstrip(), "\n".join(lines), *sections]) + "\n"


def _format_flag(spec: OptionSpec) -> str:
    if spec.flag is None:
        return ""
    text = str(spec.flag_name)
    if spec.is_negatable:
        text = text.replace("--", "--[no-]", 1)
    elif spec.flag.metavar and not isinstance(spec.flag, Argument):
        text += f" {spec.flag.metavar}"
    is_only_required_as_flag = spec.flag.required and not spec.field.is_required()
    return f"`{text}`" + (" (required)" if is_only_required_as_flag else "")


def _format_default(spec: OptionSpec) -> str:
    if spec.field.is_required():
        return "" if spec.flag and spec.flag.required is False else "required"
    return _format_value(spec.field.default, is_toml=False)


def _render_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |\n"
        for row in (headings, ["---"] * len(headings), *rows)
    )


def render_option_table(options_class: type[Options]) -> str:
    """Render the options of a command, other than configuration keys, as a Markdown table."""
    rows = (
        [
            f"`{spec.keyword}`",
            _format_flag(spec),
            describe_type(spec),
            _format_default(spec),
            describe_option(spec),
        ]
        for spec in options_class.list_specs()
        if not spec.presets
    )
    return _render_table(["Keyword", "Flag", "Type", "Default", "Description"], rows)


def render_config_table(specs: Sequence[OptionSpec]) -> str:
    """Render configuration keys as a Markdown table, with each preset's values in TOML syntax."""
    rows = (
        [
            f"`{spec.keyword}`",
            _format_flag(spec),
            describe_type(spec),
            *(_format_value(value, is_toml=True) for value in spec.presets.values()),
            describe_option(spec),
        ]
        for spec in specs
    )
    preset_headings = [f"`{preset}`" for preset in specs[0].presets]
    return _render_table(["Key", "Flag", "Type", *preset_headings, "Description"], rows)
