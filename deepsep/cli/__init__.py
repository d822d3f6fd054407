"""The command line. It parses flags, calls a public function and maps errors to exit statuses."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import deepsep
from deepsep.cli.commands import COMMANDS, GROUP_SUMMARIES, Command
from deepsep.runtime.errors import InputError

_INVALID_INPUT_STATUS = 2


def _create_app(summary: str | None = None) -> typer.Typer:
    return typer.Typer(
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )


def _register_lazily(group: typer.Typer, name: str, command: Command) -> None:
    """Register a command whose parameters are built only when it is selected.

    They need pydantic, whose import would double the run time of `deepsep --help`.
    """

    class LazyCommand(TyperCommand):
        def make_context(self, *args: Any, **kwargs: Any) -> Any:
            from deepsep.cli.parameters import build_callback

            single_app = _create_app()
            single_app.command(name)(build_callback(command.run, command.load_options_class()))
            return typer.main.get_command(single_app).make_context(*args, **kwargs)

    group.command(name, cls=LazyCommand, help=command.run.__doc__)(lambda: None)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(deepsep.__version__)
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None: ...


def _build_app() -> typer.Typer:
    root = _create_app(
        "Estimate CMB and Compton-y maps, with uncertainties, from multi-frequency sky maps."
    )
    root.callback()(_declare_global_options)
    groups = {name: _create_app(summary) for name, summary in GROUP_SUMMARIES.items()}
    for name, group in groups.items():
        root.add_typer(group, name=name)
    for command in COMMANDS:
        group_name, _, name = command.name.rpartition(" ")
        _register_lazily(groups.get(group_name, root), name, command)
    return root


app = _build_app()


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. Invalid input exits with status 2 and a message, without a traceback."""
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    # Garbage collection during imports and at exit would take a tenth of a short command's time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    try:
        app(arguments, prog_name="deepsep")
    except (InputError, OSError) as error:
        print(f"deepsep: {error}", file=sys.stderr)
        sys.exit(_INVALID_INPUT_STATUS)
    except MemoryError as error:
        print(f"deepsep: Out of memory. {error} Raise the memory limit.", file=sys.stderr)
        sys.exit(_INVALID_INPUT_STATUS)
