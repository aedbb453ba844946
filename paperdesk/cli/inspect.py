"""Commands that display and export a ledger."""

import sys
import time
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal
lazy import json
lazy from dataclasses import asdict
lazy from shutil import get_terminal_size

import typer

from paperdesk.cli.options import ConfigFile, State, find_ledger_directory
from paperdesk.errors import InputError
from paperdesk.processes import StopRequested
lazy from paperdesk.config.loading import DEFAULT_CONFIG_FILE, load_config
lazy from paperdesk.ledger.database import Ledger
lazy from paperdesk.ledger.export import write_csv, write_rows
lazy from paperdesk.logs import ALERT_URLS_VARIABLE
lazy from paperdesk.monitor import continuous
lazy from paperdesk.monitor.channels import DeliveryError, Message, open_channels
lazy from paperdesk.monitor.explain import explain_day
lazy from paperdesk.monitor.health import is_trading_status
lazy from paperdesk.monitor.orders import list_due_orders
lazy from paperdesk.monitor.snapshot import SnapshotReader, create_cached_reader
lazy from paperdesk.monitor.status import get_status
lazy from paperdesk.monitor.terminal import format_explanation, format_orders, format_status
lazy from paperdesk.monitor.web.pages import render_report
lazy from paperdesk.monitor.web.server import DashboardServer
lazy from paperdesk.serialization import write_atomically

app = typer.Typer()

Host = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="The dashboard's address. Default: `dashboard.host`.")
]
Port = Annotated[
    int | None, typer.Option(metavar="N", help="The dashboard's port. Default: `dashboard.port`.")
]


def _create_reader(config: Path | None, state: Path | None, punctual: bool = True) -> SnapshotReader:
    # With only --state, ./paperdesk.toml may belong to another desk.
    config_file = config or (None if state else DEFAULT_CONFIG_FILE)
    return create_cached_reader(
        find_ledger_directory(config, state), has_schedule=punctual, config_file=config_file
    )


def print_replay_status(state: Path) -> None:
    """Print the results of every book, without checking whether the ledger is up to date."""
    with _create_reader(None, state, punctual=False).open_snapshot() as snapshot:
        desk_status = get_status(snapshot)
    print(*format_status(desk_status, get_terminal_size((200, 0)).columns), sep="\n")


def wait_for_stop() -> None:
    with suppress(StopRequested):
        while True:
            time.sleep(3600)


@app.command()
def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    config: ConfigFile = None,
    state: State = None,
) -> None:
    """Show results, positions and alerts on one screen. Exits 1 unless the desk is trading."""
    with _create_reader(config, state).open_snapshot() as snapshot:
        desk_status = get_status(snapshot)
    if as_json:
        print(json.dumps(asdict(desk_status), indent=2))
    else:
        width, height = get_terminal_size()
        print(*format_status(desk_status, width, height - 1), sep="\n")
    raise typer.Exit(int(not is_trading_status(desk_status.health)))


@app.command()
def orders(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    config: ConfigFile = None,
    state: State = None,
) -> None:
    """List the open orders, and when each is due."""
    with _create_reader(config, state).open_snapshot() as snapshot:
        due_orders, last_date = list_due_orders(snapshot.ledger), snapshot.last_date
    if as_json:
        print(json.dumps([asdict(order) for order in due_orders], indent=2))
    else:
        print(*format_orders(due_orders, last_date), sep="\n")


@app.command()
def explain(
    date: Annotated[datetime, typer.Argument(formats=["%Y-%m-%d"], metavar="DATE", help="A processed day.")],
    instrument: Annotated[str | None, typer.Argument(help="Only this instrument.")] = None,
    book: Annotated[str | None, typer.Option(metavar="NAME", help="Only this book.")] = None,
    config: ConfigFile = None,
    state: State = None,
) -> None:
    """Show why a day traded. It lists bars, signals, models, scores, targets, cuts, orders and fills."""
    with _create_reader(config, state).open_snapshot() as snapshot:
        print(*format_explanation(explain_day(snapshot, date.date().isoformat(), instrument, book)), sep="\n")


@app.command()
def dashboard(
    host: Host = None,
    port: Port = None,
    config: ConfigFile = None,
    state: State = None,
) -> None:
    """Serve the read-only dashboard of a ledger, without trading."""
    settings = load_config(config).settings.dashboard.override_address(host, port)
    reader = _create_reader(config, state)
    with closing(DashboardServer(reader, settings)) as server:
        with reader.open_snapshot():
            server.start_server()
        print(server.url, flush=True)
        wait_for_stop()


@app.command()
def report(
    output_file: Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="The output file.")] = Path(
        "paperdesk-report.html"
    ),
    config: ConfigFile = None,
    state: State = None,
) -> None:
    """Write the dashboard's views as one HTML file. It needs no network."""
    if output_file.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{output_file}: the report's file name should end in .html")
    with _create_reader(config, state).open_snapshot() as snapshot:
        write_atomically(output_file, render_report(snapshot))
    print(f"wrote {output_file}")


@app.command()
def test_alerts(
    config: Annotated[Path | None, typer.Option("--config", "-c", hidden=True)] = None,
    state: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Send a test message to each channel in PAPERDESK_ALERT_URLS."""
    channels, has_failed = open_channels(), False
    if not channels:
        raise InputError(f"there is no channel: set {ALERT_URLS_VARIABLE} to one or more Apprise URLs")
    for channel in channels:
        try:
            channel.send_message(Message("paperdesk: test", "Alerts and digests will arrive here."))
            print(f"{channel.name} took the message")
        except DeliveryError as error:
            print(error)
            has_failed = True
    raise typer.Exit(int(has_failed))


@app.command()
def export(
    table: Annotated[
        str,
        typer.Argument(
            help="equity, positions, fills, targets, signals, bars, alerts, cuts, orders, trades, "
            "actions, revisions, notes, days, commands, suspects, configs or continuous."
        ),
    ],
    adjust: Annotated[
        Literal["difference", "ratio"], typer.Option(help="How `continuous` removes the roll gaps.")
    ] = "difference",
    config: ConfigFile = None,
    state: State = None,
) -> None:
    """Write a table of the ledger to stdout as CSV."""
    with Ledger.open_readonly(find_ledger_directory(config, state)) as ledger:
        if table == "continuous":
            write_rows(continuous.COLUMNS, continuous.read_continuous_rows(ledger, adjust), sys.stdout)
        else:
            write_csv(ledger, table, sys.stdout)
