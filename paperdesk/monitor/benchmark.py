"""A book's benchmark on each of its days: another book, or an account that the broker simulates."""

from typing import NamedTuple

import numpy as np

from paperdesk.analytics.equity import EquityCurve
from paperdesk.market.bars import Bars
from paperdesk.market.calendar import format_day
from paperdesk.monitor.snapshot import LedgerSnapshot
lazy from paperdesk.engine.benchmark import REBALANCE_DAYS, simulate_benchmark


class Benchmark(NamedTuple):
    label: str
    """Of the benchmark on the book's last day."""
    curve: EquityCurve
    """On the book's days, from the book's opening equity."""
    description: str
    """A sentence that names every benchmark that the book has had."""


def format_benchmark_label(benchmark: str | None) -> str:
    return benchmark or "equal weight"


def get_benchmark(snapshot: LedgerSnapshot, book: str) -> Benchmark:
    """Return the benchmark of a book that has traded.

    Each day's return is that of the benchmark configured on that day.
    """
    book_curve = snapshot.get_equity_curve(book)
    days = book_curve.days
    periods = snapshot.split_days(
        days, lambda settings: (name := settings.books[book].benchmark, name in settings.books), book
    )
    values = np.full(len(days) + 1, book_curve.opening_equity)
    # The opening value belongs to the day before the first.
    value_days = np.append(days[0] - 1, days)
    has_risk = False
    clauses: list[str] = []
    for (name, is_book), rows in periods:
        source = snapshot.get_equity_curve(name) if name and is_book else _get_simulated_curve(snapshot, book)
        value_rows = slice(rows.start, rows.stop + 1)
        source_values = source.return_index[source.days.searchsorted(value_days[value_rows], side="right")]
        growth = source_values / source_values[0] if source_values[0] > 0 else 1
        values[value_rows] = values[rows.start] * growth
        has_risk |= source.has_risk
        clause = _describe_benchmark(name, is_book)
        clauses.append(f"from {format_day(int(days[rows.start]))}, {clause}" if clauses else clause)
    (last_name, _), _ = periods[-1]
    return Benchmark(
        format_benchmark_label(last_name),
        EquityCurve(days, values[1:], book_curve.opening_equity, has_risk),
        f"The benchmark is {'; '.join(clauses)}.",
    )


def _describe_benchmark(name: str | None, is_book: bool) -> str:
    if is_book:
        return f"the book {name}"
    holding = f"{name}, bought and held" if name else f"equal weight, rebalanced every {REBALANCE_DAYS} days"
    return f"{holding} at this book's costs"


def _get_simulated_curve(snapshot: LedgerSnapshot, book: str) -> EquityCurve:
    opening_equity = snapshot.get_equity_curve(book).opening_equity

    def simulate_account() -> Bars:
        return simulate_benchmark(snapshot.ledger, book, opening_equity, snapshot.last_processed_day)

    daily = snapshot.compute_cached(f"benchmark {book}", Bars, simulate_account)
    return EquityCurve.from_daily_equity(daily, opening_equity)
