"""Commands that verify, back up and control a desk."""

from datetime import datetime
from pathlib import Path
from typing import Annotated
lazy import logging

import typer

from paperdesk.cli.options import (
    ConfigFile,
    State,
    find_ledger_directory,
    resolve_state_directory,
    show_progress_bar,
)
from paperdesk.errors import InputError
lazy from paperdesk.daemon import commands
lazy from paperdesk.engine.verify import verify_ledger
lazy from paperdesk.ledger.backup import create_backup
lazy from paperdesk.ledger.commands import Command, CommandKind
lazy from paperdesk.market.calendar import wall_clock

app = typer.Typer()

BookName = Annotated[str | None, typer.Option(metavar="NAME", help="Default: every book.")]
TransferBookName = Annotated[
    str | None, typer.Option(metavar="NAME", help="Required if the desk has several books.")
]
Amount = Annotated[float, typer.Argument(metavar="AMOUNT", help="Positive, in the book's currency.")]

# Otherwise a negative amount is reported as an unknown option.
_TRANSFER_CONTEXT = frozendict(ignore_unknown_options=True)


@app.command()
def verify(
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit 1 unless every day recomputes, whichever release wrote it.")
    ] = False,
    config: ConfigFile = None,
    state: State = None,
) -> None:
    """Verify and recompute the ledger. Reports the first difference, and then exits 1."""
    # Recomputing would log every past alert again.
    logging.getLogger("paperdesk").setLevel(logging.ERROR)
    with show_progress_bar() as progress:
        verdict = verify_ledger(find_ledger_directory(config, state), progress, strict=strict)
    print(verdict)


@app.command()
def halt(
    book: BookName = None,
    flatten: Annotated[bool, typer.Option("--flatten", help="Close every position too.")] = False,
    config: ConfigFile = None,
    state: State = None,
) -> None:
    """Place no orders from the next decision on. Futures still roll."""
    print(commands.submit_halt(resolve_state_directory(config, state), book, flatten, wall_clock()))


@app.command()
def resume(book: BookName = None, config: ConfigFile = None, state: State = None) -> None:
    """Trade again from the next decision on."""
    print(commands.submit_resume(resolve_state_directory(config, state), book, wall_clock()))


@app.command(context_settings={**_TRANSFER_CONTEXT})
def deposit(
    amount: Amount, book: TransferBookName = None, config: ConfigFile = None, state: State = None
) -> None:
    """Add cash to a book at the next decision."""
    state_directory = resolve_state_directory(config, state)
    print(commands.submit_transfer(state_directory, CommandKind.DEPOSIT, amount, book, wall_clock()))


@app.command(context_settings={**_TRANSFER_CONTEXT})
def withdraw(
    amount: Amount, book: TransferBookName = None, config: ConfigFile = None, state: State = None
) -> None:
    """Take cash from a book at the next decision. It sells positions if its cash is insufficient."""
    state_directory = resolve_state_directory(config, state)
    print(commands.submit_transfer(state_directory, CommandKind.WITHDRAW, amount, book, wall_clock()))


@app.command()
def correct(
    instrument: Annotated[str, typer.Argument(metavar="NAME", help="The instrument.")],
    date: Annotated[datetime, typer.Argument(formats=["%Y-%m-%d"], metavar="DATE", help="The bar's date.")],
    accept: Annotated[bool, typer.Option("--accept", help="Use the bar as it is.")] = False,
    reject: Annotated[bool, typer.Option("--reject", help="Continue without the bar.")] = False,
    close: Annotated[float | None, typer.Option(metavar="PRICE", help="Use this close instead.")] = None,
    open_price: Annotated[
        float | None, typer.Option("--open", metavar="PRICE", help="With --close: use this open instead.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="With --close: use prices that are suspect too.")
    ] = False,
    contract: Annotated[
        str, typer.Option(metavar="NAME", help="Required if several contracts are suspect.")
    ] = "",
    config: ConfigFile = None,
    state: State = None,
) -> None:
    """Accept, reject or replace a suspect bar."""
    if accept + reject + (close is not None) != 1 or (close is None and open_price is not None):
        raise InputError("pass exactly one of --accept, --reject and --close PRICE [--open PRICE]")
    kind = CommandKind("accept" if accept else "reject" if reject else "replace")
    command = Command(kind, "", instrument, contract, date.date().isoformat(), open_price, close)
    print(commands.submit_correction(resolve_state_directory(config, state), command, force, wall_clock()))


@app.command()
def backup(
    backup_directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="A directory that contains no ledger.")
    ],
    config: ConfigFile = None,
    state: State = None,
) -> None:
    """Copy the ledger to another state directory. This is safe while the daemon runs."""
    print(create_backup(resolve_state_directory(config, state), backup_directory))
