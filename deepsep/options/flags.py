"""Field metadata that exposes an option on the command line, and parsers of flag values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Flag:
    """Expose a field as a command-line flag. A field without this metadata has no flag.

    Parameters
    ----------
    name
        The flag, by default the keyword with dashes. A boolean whose default is False is a
        switch; any other boolean also has a ``--no-`` form.
    metavar
        The placeholder of the value in ``--help``.
    value_type
        The type that typer parses; ``list[...]`` makes the flag repeatable. By default it is the
        field's type if that is a scalar, and otherwise ``Path``.
    parse
        Converts typer's value to the keyword's. It raises ``ValueError`` with the expected syntax.
    required
        Whether the command line requires a value, if that differs from the Python function.
    help
        Replaces the field's description in ``--help``.
    """

    name: str | None = None
    metavar: str | None = None
    value_type: Any = None
    parse: Callable[[Any], Any] | None = None
    required: bool | None = None
    help: str | None = None


class Argument(Flag):
    """Expose a field as a positional command-line argument, which `metavar` names."""


def parse_list(text: str) -> list[str]:
    """Split `text` at commas and whitespace."""
    return text.replace(",", " ").split()


def parse_integer_list(text: str) -> list[int]:
    """Parse integers that are separated by commas or whitespace."""
    try:
        return [int(entry) for entry in parse_list(text)]
    except ValueError as error:
        raise ValueError("expected integers separated by commas") from error


def parse_per_band[Value](
    value_type: Callable[[str], Value], entries: list[str]
) -> Value | dict[str, Value]:
    """Parse one value for all bands, or ``BAND=VALUE`` entries into a mapping by band name."""
    try:
        if len(entries) == 1 and "=" not in entries[0]:
            return value_type(entries[0])
        pairs = (entry.split("=") for entry in entries)
        return {band_name: value_type(value) for band_name, value in pairs}
    except ValueError as error:
        raise ValueError("expected one VALUE, or BAND=VALUE for each band that needs it") from error


def parse_named_patterns(entries: list[str]) -> dict[str, str]:
    """Parse ``NAME=PATTERN`` entries with distinct names into a mapping."""
    patterns = dict(entry.split("=", 1) for entry in entries if "=" in entry)
    if len(patterns) < len(entries):
        raise ValueError("expected a name that is unique and a pattern, as in 'pyilc=maps/*.fits'")
    return patterns
