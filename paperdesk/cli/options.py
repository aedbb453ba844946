"""The options that commands share, and the lookup of the state directory."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated
lazy import json
lazy import shlex

import typer
lazy from rich import progress as rich_progress
lazy from rich.console import Console

from paperdesk.errors import InputError
lazy from paperdesk.config.history import get_start_day
lazy from paperdesk.config.loading import Config
lazy from paperdesk.daemon.config_changes import list_config_changes
lazy from paperdesk.engine.resolved_config import ResolvedConfig
lazy from paperdesk.ledger.configs import read_config_versions
lazy from paperdesk.ledger.database import LEDGER_FILE_NAME, Ledger
lazy from paperdesk.logs import ProgressCallback, ignore_progress
lazy from paperdesk.market.calendar import to_day
lazy from paperdesk.serialization import write_atomically

ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "--config", "-c", metavar="FILE", help="Default: ./paperdesk.toml, else the default preset."
    ),
]
State = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Default: paperdesk-state, beside the configuration.")
]
NewState = Annotated[
    Path | None, typer.Option(metavar="DIR", help="A new directory in which to save the ledger.")
]


def create_date_option(help_text: str) -> object:
    return typer.Option(formats=["%Y-%m-%d"], metavar="DATE", help=help_text)


def to_optional_day(moment: datetime | None) -> int | None:
    return to_day(moment.date()) if moment else None


_DEFAULT_STATE_NAME = "paperdesk-state"
_EARLIER_PRESET_INSTRUMENTS = frozenset({"SPY", "GLD", "SLV", "WTI", "WHEAT", "BTC"})
_BINDING_FILE_NAME = "configuration-name"


def get_sibling_path(config: Path | None, name: str) -> Path:
    """Return the path `name` in the configuration's directory. The configuration need not be valid."""
    if config and not config.is_file():
        raise InputError(f"{config}: No such file")
    return (config.parent if config else Path()) / name


def resolve_state_directory(config: Path | None, state: Path | None) -> Path:
    """Return `state`, or by default `paperdesk-state` beside the configuration.

    Raise `InputError` if the default is bound to another configuration file in the same directory.
    """
    default_directory = get_sibling_path(config, _DEFAULT_STATE_NAME)
    if state is None and (default_directory / _BINDING_FILE_NAME).is_file():
        bound_file = get_sibling_path(
            config, (default_directory / _BINDING_FILE_NAME).read_text(encoding="utf-8")
        )
        config_file = config or Path("paperdesk.toml")
        if bound_file.is_file() and config_file.is_file() and not bound_file.samefile(config_file):
            raise InputError(
                f"{default_directory} is bound to {bound_file}, not to {config_file}; "
                "pass another directory with --state"
            )
    return state or default_directory


def find_ledger_directory(config: Path | None, state: Path | None) -> Path:
    """Return the state directory to read. If only replays exist, raise `InputError` naming the latest."""
    state_directory = resolve_state_directory(config, state)
    if state or state_directory.exists():
        return state_directory
    if latest_replay := max(get_sibling_path(config, "replays").glob("*/"), default=None):
        raise InputError(
            f"there is no ledger in {state_directory}; "
            f"for the newest replay, add --state {shlex.quote(str(latest_replay))}"
        )
    return state_directory


@contextmanager
def bind_state_directory(config_file: Path | None, state: Path) -> Iterator[None]:
    """Bind a default state directory to `config_file`. The caller holds the directory's lock."""
    if not (config_file and state.resolve() == config_file.with_name(_DEFAULT_STATE_NAME).resolve()):
        yield
        return
    # The daemon must start on a full disk, so that it can send an alert about it.
    with suppress(OSError):
        write_atomically(state / _BINDING_FILE_NAME, config_file.name)
    try:
        yield
    finally:
        if not (state / LEDGER_FILE_NAME).exists():
            (state / _BINDING_FILE_NAME).unlink(missing_ok=True)


def resolve_desk_preset(preset: Config, state: Path) -> Config:
    """Return the version of the default `preset` that the desk in `state` runs, or raise `InputError`.

    Without a file, `run` uses the default preset. Starting it in the wrong directory must not reconfigure an
    existing desk, and neither must a new release of the preset.
    """
    if not (ledger := Ledger.open_if_exists(state)):
        return preset
    with ledger:
        history = read_config_versions(ledger)
    stored_settings = history[-1].settings
    if (
        stored_settings.instruments.keys() == _EARLIER_PRESET_INSTRUMENTS
        and stored_settings.books.keys() == preset.settings.books.keys()
        and not (state / _BINDING_FILE_NAME).exists()
    ):
        return preset.replace_table(json.loads(history[-1].body)["settings"])
    if list_config_changes(
        ResolvedConfig.from_config(preset).replace_start(get_start_day(history)), history[-1]
    ):
        raise InputError(
            f"there is no paperdesk.toml here, and the desk in {state} does not run the default preset; "
            "pass its configuration with -c, or run `paperdesk init` to switch it to the preset"
        )
    return preset


@contextmanager
def show_progress_bar() -> Iterator[ProgressCallback]:
    """Yield a callback that shows a progress bar during a task, if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield ignore_progress
        return

    bar = rich_progress.Progress(
        rich_progress.SpinnerColumn(),
        rich_progress.BarColumn(),
        rich_progress.TaskProgressColumn(),
        rich_progress.TimeElapsedColumn(),
        rich_progress.TextColumn("{task.description}", markup=False),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task("", total=1)

    def update_bar(description: str, fraction_done: float) -> None:
        if fraction_done >= 1:
            bar.stop()
            return
        if not bar.live.is_started:
            bar.reset(task)
            bar.start()
        bar.update(task, description=description, completed=fraction_done)

    try:
        yield update_bar
    finally:
        bar.stop()
