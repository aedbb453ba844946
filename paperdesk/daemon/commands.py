"""Submitting commands to a live desk, whether or not its daemon is running."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path

from paperdesk.config.base import format_unknown_name
from paperdesk.config.history import merge_settings
from paperdesk.config.settings import BookSettings
from paperdesk.errors import InputError
from paperdesk.ledger.commands import (
    Command,
    CommandKind,
    add_command,
    is_halt_commanded,
    read_commands,
)
from paperdesk.ledger.configs import read_config_versions
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.queries import read_daily_equity
from paperdesk.ledger.results import read_state
from paperdesk.market.calendar import MIN_DAY, format_day, format_timestamp
from paperdesk.market.currencies import get_decimals
from paperdesk.monitor.notifications import open_write_transaction
from paperdesk.monitor.tables import format_money
from paperdesk.processes import lock_directory
lazy from paperdesk.daemon.corrections import prepare_correction

_MAX_AMOUNT = 1e12


def submit_halt(state_directory: Path, book: str | None, flatten: bool, now: datetime) -> str:
    """Halt `book`, or every book if it is None. Return a confirmation for the user."""
    command = Command(CommandKind.FLATTEN if flatten else CommandKind.HALT, book or "")
    with _open_live_ledger(state_directory) as ledger:
        _select_books(ledger, book)
        _store_command(state_directory, command, now)
    return _format_confirmation(command, now)


def submit_resume(state_directory: Path, book: str | None, now: datetime) -> str:
    """Resume `book`, or every book if it is None. Return a confirmation for the user."""
    command = Command(CommandKind.RESUME, book or "")
    with _open_live_ledger(state_directory) as ledger:
        records = read_commands(ledger)
        if not any(is_halt_commanded(records, name) for name in _select_books(ledger, book)):
            raise InputError(f"book {book} is not halted" if book else "no book is halted")
        _store_command(state_directory, command, now)
    return _format_confirmation(command, now)


def submit_correction(state_directory: Path, correction: Command, is_forced: bool, now: datetime) -> str:
    """Return a confirmation. `correction.contract` may be empty if one contract is suspect on that day."""
    with _open_live_ledger(state_directory) as ledger:
        correction, confirmation = prepare_correction(ledger, correction, is_forced)
        _store_command(state_directory, correction, now)
    return confirmation


def submit_transfer(
    state_directory: Path, kind: CommandKind, amount: float, book: str | None, now: datetime
) -> str:
    """Store a deposit or a withdrawal, and return a confirmation. None selects the desk's only book."""
    with _open_live_ledger(state_directory) as ledger:
        books = read_config_versions(ledger)[-1].settings.books
        if book is None and len(books) > 1:
            raise InputError(f"the desk has several books; pass --book with one of {', '.join(books)}")
        book = next(iter(books)) if book is None else book
        if book not in books:
            raise InputError(format_unknown_name("book", book, books))
        command = Command(kind, book, amount=amount)
        _validate_amount(amount, books[book].currency)
        note = _validate_transfer(ledger, command, books[book])
        _store_command(state_directory, command, now)
    return _format_confirmation(command, now) + note


def _validate_amount(amount: float, currency: str) -> None:
    if not 0 < amount <= _MAX_AMOUNT:
        raise InputError(f"AMOUNT should be above 0 and at most {_MAX_AMOUNT:,.0f}, not {amount:.15g}")
    if round(amount, decimals := get_decimals(currency)) != amount:
        raise InputError(f"AMOUNT should have at most {decimals} decimals in {currency}, not {amount:.15g}")


def _validate_transfer(ledger: Ledger, command: Command, settings: BookSettings) -> str:
    """Raise InputError if the book cannot take the transfer. Return a note if it requires a sale.

    The balances are those of the last close, with the pending transfers. The broker checks equity again.
    """
    book, currency = command.book, settings.currency
    account_state = read_state(ledger, book).account
    if account_state and json.loads(account_state).get("bankrupt"):
        raise InputError(f"book {book} is bankrupt and never trades again; add a book with a new name")
    daily = read_daily_equity(ledger, book)
    # Opening positions have no value before the book's first day.
    if command.cash_flow > 0 or (settings.positions and not daily):
        return ""
    last_date = format_day(int(daily.days[-1])) if daily else ""
    pending_flow = sum(
        record.command.cash_flow
        for record in read_commands(ledger)
        if record.command.book == book and (not record.effective_date or record.effective_date > last_date)
    )
    equity, cash = (
        round(float(daily[column][-1] if daily else settings.cash) + pending_flow, get_decimals(currency))
        for column in ("equity", "cash")
    )
    amount = -command.cash_flow
    if amount >= equity:
        raise InputError(
            f"cannot withdraw {format_money(amount, currency)} {currency}: the equity of book {book} is "
            f"{format_money(equity, currency)}{' after pending transfers' if pending_flow else ''}. "
            "Withdraw less, or remove the book from the configuration to close it"
        )
    if amount <= cash:
        return ""
    return f"; its cash is {format_money(cash, currency)}, so it will sell positions, even if it is halted"


def _format_confirmation(command: Command, now: datetime) -> str:
    return f"{command.effect} at the first decision after {format_timestamp(now)}"


def _select_books(ledger: Ledger, book: str | None) -> list[str]:
    """Return the books of the current and pending configurations, or only `book`. Raise if it is unknown."""
    current_index = len(read_config_versions(ledger, ledger.get_last_day("settled") or MIN_DAY)) - 1
    names = list(merge_settings(read_config_versions(ledger)[current_index:]).books)
    if book is not None and book not in names:
        raise InputError(format_unknown_name("book", book, names))
    return [book] if book else names


@contextmanager
def _open_live_ledger(state_directory: Path) -> Iterator[Ledger]:
    with Ledger.open_readonly(state_directory) as ledger:
        if ledger.kind != "live":
            raise InputError(f"{state_directory} holds a replay; commands apply only to a live desk")
        with ExitStack() as stack:
            if ledger.is_temporary:
                # The file has an older format, and must not be migrated while an older daemon runs on it.
                stack.enter_context(lock_directory(state_directory))
            yield ledger


def _store_command(state_directory: Path, command: Command, now: datetime) -> None:
    with open_write_transaction(state_directory) as ledger:
        add_command(ledger, command, now)
