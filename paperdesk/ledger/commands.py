"""Commands that a user gives a live desk: halts, resumptions, transfers and corrections of suspect bars."""

from collections.abc import Mapping
from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

from paperdesk.errors import PaperdeskError
from paperdesk.ledger.database import Ledger
from paperdesk.market.calendar import Day, format_day, format_timestamp, to_day


class CommandKind(StrEnum):
    """The values are stored in `commands.command`."""

    HALT = "halt"
    FLATTEN = "flatten"
    RESUME = "resume"
    ACCEPT = "accept"
    REJECT = "reject"
    REPLACE = "replace"
    DEPOSIT = "deposit"
    WITHDRAW = "withdraw"


_HALT_EFFECTS = frozendict(
    {
        CommandKind.HALT: "halts",
        CommandKind.FLATTEN: "closes every position and halts",
        CommandKind.RESUME: "resumes",
    }
)
_CORRECTION_KINDS = (CommandKind.ACCEPT, CommandKind.REJECT, CommandKind.REPLACE)


class Command(NamedTuple):
    kind: CommandKind
    book: str = ""
    """The book of a halt command or a transfer. Empty means every book."""
    instrument: str = ""
    contract: str = ""
    bar: str | None = None
    """The date of the suspect bar that a correction applies to."""
    open: float | None = None
    close: float | None = None
    amount: float | None = None
    """The positive amount of a deposit or a withdrawal, in the book's currency."""

    @property
    def is_halt_command(self) -> bool:
        """True for halt, flatten and resume."""
        return self.kind in _HALT_EFFECTS

    @property
    def is_correction(self) -> bool:
        """True for accept, reject and replace."""
        return self.kind in _CORRECTION_KINDS

    @property
    def cash_flow(self) -> float:
        """The amount of a deposit, the negated amount of a withdrawal, and 0 for any other command."""
        return (self.amount or 0.0) * (-1 if self.kind == CommandKind.WITHDRAW else 1)

    @property
    def effect(self) -> str:
        """A halt command or a transfer as a phrase, such as "book main halts"."""
        subject = f"book {self.book}" if self.book else "every book"
        if self.amount is not None:
            action = "receives a deposit" if self.kind == CommandKind.DEPOSIT else "pays a withdrawal"
            return f"{subject} {action} of {self.amount:,.15g}"
        return f"{subject} {_HALT_EFFECTS[self.kind]}"


class CommandRecord(NamedTuple):
    number: int
    effective_date: str | None
    """The first date to which the command applies; None until the daemon has read it."""
    recorded_at: datetime
    command: Command


def add_command(ledger: Ledger, command: Command, now: datetime) -> None:
    """Store `command` without an effective date. Raise PaperdeskError if its kind is unknown."""
    kind = _parse_kind(command.kind)
    ledger.insert_rows("commands", [(None, None, format_timestamp(now), kind.value, *command[1:])])


def read_commands(ledger: Ledger) -> list[CommandRecord]:
    """Return the commands in the order given. Raise PaperdeskError if one has an unknown kind."""
    rows = ledger.fetch_all(
        "SELECT number, date, recorded_at, command, book, instrument, contract, bar, open, close, amount"
        " FROM commands ORDER BY number"
    )
    return [
        CommandRecord(number, date, datetime.fromisoformat(recorded_at), Command(_parse_kind(kind), *fields))
        for number, date, recorded_at, kind, *fields in rows
    ]


def _parse_kind(text: str) -> CommandKind:
    if text not in CommandKind:
        raise PaperdeskError(
            f"unknown command {text!r}; this release supports {', '.join(CommandKind)}. "
            "If a later release stored it, upgrade paperdesk"
        )
    return CommandKind(text)


def set_command_dates(ledger: Ledger, days: Mapping[int, Day]) -> None:
    """Set effective dates. `days` is keyed by `CommandRecord.number`."""
    parameters = [(format_day(day), number) for number, day in days.items()]
    ledger.connection.executemany("UPDATE commands SET date = ? WHERE number = ?", parameters)


def get_halt_commands(entries: list[CommandRecord], book: str) -> list[tuple[Day, str]]:
    """Return the effective day and kind of each dated halt command for `book`, in the order given."""
    return [
        (to_day(entry.effective_date), entry.command.kind.value)
        for entry in entries
        if entry.effective_date and _is_halt_command_for(entry.command, book)
    ]


def get_transfers(entries: list[CommandRecord], book: str) -> list[tuple[Day, float]]:
    """Return the effective day and cash flow of each dated transfer for `book`, in the order given."""
    return [
        (to_day(entry.effective_date), entry.command.cash_flow)
        for entry in entries
        if entry.effective_date and entry.command.cash_flow and entry.command.book == book
    ]


def is_halt_commanded(entries: list[CommandRecord], book: str) -> bool:
    """Return whether the last command for `book` is a halt or a flatten, even one not yet in effect."""
    kinds = [entry.command.kind for entry in entries if _is_halt_command_for(entry.command, book)]
    return bool(kinds) and kinds[-1] != CommandKind.RESUME


def _is_halt_command_for(command: Command, book: str) -> bool:
    return command.is_halt_command and command.book in ("", book)
