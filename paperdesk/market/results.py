"""The results that the engine computes for a span and the ledger stores."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.json import encode
from numpy.typing import NDArray

from paperdesk.market.alerts import Alert
from paperdesk.market.bars import Bars
from paperdesk.market.calendar import Days, format_days
from paperdesk.market.targets import OpenOrder

PackedRows = list[tuple[str, str, str]]
"""For each day that has rows: the date, the book, and the rows as one JSON array.

Inserting one row for each instrument and day would take SQLite several times as long as the rest of a replay.
"""


class FitRecord(NamedTuple):
    """One walk-forward fit. It has either `weights` or a `failure`."""

    model: str
    subject: str
    """The instrument of a signal model, or the book of an agent."""
    date: str
    weights: bytes | None
    failure: str | None
    first_used: str
    """The first date that required this fit."""


class FailureRecord(NamedTuple):
    """A day without output from a fitted model or, if `model` is empty, from the strategy of `subject`."""

    date: str
    subject: str
    model: str
    reason: str


class ModelRun(Struct):
    """What running models over a span adds to the ledger, apart from their outputs."""

    fits: list[FitRecord] = []
    failures: list[FailureRecord] = []
    alerts: list[Alert] = []


class SignalResults(Struct, frozen=True):
    """The signals of a span."""

    signals: dict[str, Bars]
    """By instrument, with one column for each signal."""
    run: ModelRun


class Decisions(Struct, frozen=True):
    """A strategy's targets over a span. The book holds on every day that is not in `days`."""

    instruments: tuple[str, ...]
    days: np.ndarray
    weights: np.ndarray
    """Shaped `days` by `instruments`."""
    notes: list[tuple[str, str]]
    """The date and the JSON of `view.notes`, for each decision that has notes."""
    state: str
    """The JSON of `view.state` after the last decision."""
    outcomes: list[tuple[str, str | None]]
    """The date of each decision, and the reason if it failed."""


class Statement(Struct):
    """A book's account over a span, as rows of the ledger's tables of the same names."""

    equity: list[tuple[Any, ...]] = []
    flows: list[tuple[str, str, float, float]] = []
    conversions: list[tuple[str, str, str, float]] = []
    replacements: list[tuple[str, str, str, str]] = []
    positions: PackedRows = []
    orders: PackedRows = []
    fills: PackedRows = []
    fill_count: int = 0
    cuts: PackedRows = []
    """The adjustments that risk rules and the broker made to target weights."""
    dividends: PackedRows = []
    """The instrument and the amount of each dividend that the account received or paid."""
    alerts: list[Alert] = []


class BookResults(Struct, frozen=True):
    """The output of one book's day loop over a span."""

    decisions: Decisions | None
    """None for a book that has been removed from the configuration."""
    statement: Statement
    account_state: str
    """The JSON from which the broker and the risk manager continue in the next span."""
    is_halted: bool
    exposures: dict[str, float]
    """By instrument, the signed notional at the book's last close, in the book's currency."""
    open_orders: list[OpenOrder] | None
    """Those after the span's last close. None if the span has no trading day of the book."""


def pack_rows(book: str, days: Days, columns: Sequence[NDArray[Any]]) -> PackedRows:
    """Group rows by day. `days` is sorted, and each of `columns` has a float or a string for each row."""
    for column in columns:
        if column.dtype != object and not np.isfinite(column).all():
            raise ValueError(f"book {book} has a result that is NaN or infinite")
    # Adding zero turns -0.0 into 0.0.
    values = ((column if column.dtype == object else column + 0.0).tolist() for column in columns)
    rows = zip(*values, strict=True)
    day_starts = np.flatnonzero(np.diff(days, prepend=days[:1] - 1))
    row_counts = np.diff(day_starts, append=len(days)).tolist()
    return [
        (date, book, encode(list(islice(rows, row_count))).decode())
        for date, row_count in zip(format_days(days[day_starts]), row_counts, strict=True)
    ]
