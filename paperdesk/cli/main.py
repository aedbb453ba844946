"""The entry point. Commands import lazily, so that `--help` and `status` start quickly."""

import atexit
import gc
import sys
from typing import Annotated
lazy import sqlite3
lazy from importlib import metadata

import typer

from paperdesk.cli import control, inspect, research, run, setup
from paperdesk.errors import PaperdeskError
from paperdesk.processes import StopRequested, stop_on_signals
lazy from paperdesk.logs import configure_logging

_LONG_RUNNING_COMMANDS = ("run", "dashboard", "worker", "sweep", "reproduce")

app = typer.Typer(
    help="An always-on paper-trading daemon for daily bars.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

for group in (setup, run, inspect, control, research):
    app.add_typer(group.app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"paperdesk {metadata.version('paperdesk')}")
        raise typer.Exit


@app.callback()
def _configure_process(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    configure_logging()
    # Skip the garbage collection at exit, which would take a tenth of a short command's time.
    atexit.register(gc.freeze)
    if context.invoked_subcommand not in _LONG_RUNNING_COMMANDS:
        # A replay allocates millions of rows without reference cycles, so collect less often.
        gc.set_threshold(100_000)


def main(arguments: list[str] | None = None) -> None:
    try:
        with stop_on_signals():
            app(arguments, prog_name="paperdesk")
    except PaperdeskError as error:
        _exit_with_error(str(error), error.exit_code)
    except sqlite3.Error as error:
        _exit_with_error(f"the ledger could not be used: {error}", 1)
    except OSError as error:
        _exit_with_error(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
    except StopRequested:
        _exit_with_error("interrupted by a signal before the command finished", 1)


def _exit_with_error(message: str, exit_code: int) -> None:
    print(f"paperdesk: {message}", file=sys.stderr)
    sys.exit(exit_code)
