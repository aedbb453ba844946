"""The queries behind `verify`: comparing a ledger with a recomputed copy, and reconciling its accounts."""

import json
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

from paperdesk.ledger import packed, tables
from paperdesk.ledger.configs import read_settings
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.orders import read_open_orders
from paperdesk.ledger.results import read_book_summary, read_states
from paperdesk.market.calendar import MIN_DAY, Day, Span, format_day, to_day
from paperdesk.market.currencies import get_decimals

# Each query selects the dates that fail. The tolerances allow for rounding each position to `unit`.
_ACCOUNT_CHECKS = frozendict(
    {
        "the change in equity is not the sum of its components": """
            SELECT date FROM (
                SELECT
                    date, equity, equity - lag(equity, 1, :cash) OVER (ORDER BY date) AS change,
                    price_moves + dividends + interest - borrow - fees - slippage
                        + coalesce(currency_moves + cash_flow, 0) AS components
                FROM equity LEFT JOIN flows USING (date, book) WHERE book = :book
            )
            WHERE abs(change - components) > 0.51 * :unit + abs(equity) * 1e-15""",
        "equity is not cash plus positions": """
            SELECT date FROM equity WHERE book = :book AND (
                SELECT abs(equity - cash - total(quantity * price * coalesce(rate, 1)))
                    > 0.51 * :unit * (1 + count(*)) + abs(equity) * 1e-14
                FROM positions LEFT JOIN conversions USING (date, book, instrument)
                WHERE (positions.date, positions.book, contract) = (equity.date, equity.book, '')
            )""",
        "dividends are not the sum of the instruments' dividends": """
            SELECT date FROM equity WHERE book = :book AND 0.5 * :unit < abs(dividends - (
                SELECT total(amount) FROM dividends WHERE date = equity.date AND book = equity.book
            ))""",
        "fees are not the sum of the fills' fees": """
            SELECT date FROM equity WHERE book = :book AND 0.5 * :unit < abs(fees - (
                SELECT total(fee) FROM fills WHERE (fills.date, fills.book) = (equity.date, equity.book)
            ))""",
    }
)


class Difference(NamedTuple):
    date: str
    description: str


class ReleaseSpan(NamedTuple):
    """Consecutive days that one release wrote."""

    days: Span
    release_id: str
    initial_states: list[list[Any]]
    """The rows of `states` before the first day."""


def read_release_spans(ledger: Ledger, last_day: Day, default_release_id: str) -> list[ReleaseSpan]:
    """Split the days through `last_day` by writer. `default_release_id` applies if none is stored."""
    rows = ledger.fetch_all("SELECT date, code, states FROM writers ORDER BY date")
    rows = rows or [(None, default_release_id, "[]")]
    first_days = [MIN_DAY, *(to_day(date) for date, _, _ in rows[1:])]
    stop_days = [*first_days[1:], last_day + 1]
    return [
        ReleaseSpan(Span(first_day, stop_day - 1), release_id, json.loads(states))
        for first_day, stop_day, (_, release_id, states) in zip(first_days, stop_days, rows, strict=True)
    ]


def count_trading_days(ledger: Ledger, span: Span | None = None) -> int:
    """Count the processed trading days in `span`, or all of them."""
    if span is None:
        return int(ledger.fetch_value("SELECT count(*) FROM days"))
    query = "SELECT count(*) FROM days WHERE date BETWEEN ? AND ?"
    return int(ledger.fetch_value(query, *map(format_day, span)))


def restore_initial_state(source: Ledger, target: Ledger, release_span: ReleaseSpan) -> None:
    """Give `target` the signals, positions and book states that `source` had before `release_span`."""
    first_day = release_span.days.first
    with target.begin_transaction():
        # Earlier positions determine the entitlement to a late dividend or split.
        for name in ("signals", "warm_ups", "equity", "packed_positions"):
            day_sql = tables.SIGNAL_DAY_SQL if name == "signals" else "date"
            target.connection.execute(f"DELETE FROM {name}")
            target.copy_rows(source, name, f"{day_sql} < ?", format_day(first_day))
        target.connection.execute("DELETE FROM states")
        target.insert_rows("states", release_span.initial_states)
        target.set_last_day("settled", first_day - 1)


def has_equal_states(stored: Ledger, recomputed: Ledger) -> bool:
    """Return whether every book has the same state and summary in both ledgers."""
    states = read_states(stored)
    return states == read_states(recomputed) and all(
        read_book_summary(stored, book) == read_book_summary(recomputed, book) for book, *_ in states
    )


def has_equal_orders(stored: Ledger, recomputed: Ledger, first_day: Day) -> bool:
    """Return whether both ledgers have the same open orders, and the same replacements from `first_day` on.

    These are not in `TABLES`, because the days of earlier formats have no such rows.
    """
    query = "SELECT * FROM replacements WHERE date >= ? ORDER BY 1, 2, 3, 4"
    first_date = format_day(first_day)
    return stored.fetch_all(query, first_date) == recomputed.fetch_all(query, first_date) and all(
        read_open_orders(stored, book) == read_open_orders(recomputed, book)
        for (book,) in stored.fetch_all("SELECT book FROM open_orders")
    )


def find_result_differences(stored: Ledger, recomputed: Ledger, span: Span) -> Iterator[Difference]:
    """Yield the first difference within `span` of each result table, causes before their effects."""
    # A row dated after the last processed day is a difference too.
    last_date = "9999" if span.last == stored.get_last_day("settled") else format_day(span.last)
    for table in sorted(tables.TABLES, key=lambda table: table.report_rank):
        if table.role != "result":
            continue
        where = f"{table.day_sql or table.date_column} BETWEEN '{format_day(span.first)}' AND '{last_date}'"
        if table.packed_fields:
            row_iterators = packed.read_differing_rows(stored, recomputed, table.name, where)
        else:
            query = table.build_query(where)
            row_iterators = stored.connection.execute(query), recomputed.connection.execute(query)
        for stored_row, recomputed_row in zip_longest(*row_iterators):
            if stored_row != recomputed_row:
                yield _describe_difference(table, stored_row, recomputed_row)
                break


def _describe_difference(table: tables.Table, stored_row: Any, recomputed_row: Any) -> Difference:
    """A row is None if its ledger has no more rows."""
    key_length = len(table.order_by)
    if stored_row and recomputed_row and stored_row[:key_length] == recomputed_row[:key_length]:
        cells = zip(table.columns, stored_row, recomputed_row, strict=True)
        column, stored_value, recomputed_value = next(cell for cell in cells if cell[1] != cell[2])
        row, problem = stored_row, f"{column} is {stored_value!r}, recomputed {recomputed_value!r}"
    elif recomputed_row is None or (
        stored_row and [*map(str, stored_row[:key_length])] < [*map(str, recomputed_row[:key_length])]
    ):
        row, problem = stored_row, "a row is stored that should not be"
    else:
        row, problem = recomputed_row, "a row is missing"
    subject = ", ".join(
        f"{column} {value}"
        for column, value in zip(table.columns, row, strict=True)
        if column in ("book", "instrument")
    )
    return Difference(str(row[0]), f"{table.name} ({subject}): {problem}")


def find_imbalances(ledger: Ledger) -> Iterator[Difference]:
    """Yield the first failure of each accounting check for each book, using only stored values."""
    for book, settings in read_settings(ledger).books.items():
        # Format 2 rounded every currency to hundredths.
        unit = max(10.0 ** -get_decimals(settings.currency), 0.01)
        for description, query in _ACCOUNT_CHECKS.items():
            parameters = {"book": book, "cash": settings.cash, "unit": unit}
            for (date,) in ledger.connection.execute(f"{query} ORDER BY date LIMIT 1", parameters).fetchall():
                yield Difference(date, f"book {book}: {description}")
