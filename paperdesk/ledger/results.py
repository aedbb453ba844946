"""Committing a span's results, and reading the state from which the next span continues."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np

from paperdesk.errors import PaperdeskError
from paperdesk.ledger import hashing, packed
from paperdesk.ledger.alerts import store_alerts
from paperdesk.ledger.database import Ledger, rows_to_bars
from paperdesk.ledger.inputs import store_fits
from paperdesk.market.alerts import Alert
from paperdesk.market.bars import Bars, merge_by_day
from paperdesk.market.calendar import MIN_DAY, Day, Span, format_day, format_day_array, to_day
from paperdesk.market.currencies import COIN_DECIMALS
from paperdesk.market.results import BookResults, Decisions, ModelRun, PackedRows, pack_rows

STATE_VERSION = 2
"""The layout of a book's strategy and account JSON. Increase it when older code would misread new state, and
convert older versions in `read_state`: `verify` also reads them, from `writers`."""


class BookState(NamedTuple):
    """JSON documents. Both are None for a book that has not run."""

    strategy: str | None = None
    account: str | None = None


class BookSummary(NamedTuple):
    """A book at the end of the last processed span."""

    is_halted: bool
    exposures: dict[str, float]
    """By instrument, the signed notional in the book's currency."""


@dataclass(frozen=True)
class SpanResults:
    """Everything that a span adds to the ledger, apart from alerts."""

    span: Span
    warm_up_signals: dict[str, Bars]
    """By instrument, the earlier values of the signals that this span is the first to require."""
    signals: dict[str, Bars]
    model_runs: Sequence[ModelRun]
    books: dict[str, BookResults]
    days: Sequence[tuple[str, str, str]]
    """The date, label and decision time of each trading day."""


def commit_results(
    ledger: Ledger, results: SpanResults, alerts: Sequence[Alert], release_id: str
) -> list[Alert]:
    """Store a span in one transaction, and return the alerts that were new."""
    first_date = format_day(results.span.first)
    with ledger.begin_transaction():
        if release_id != ledger.fetch_value("SELECT code FROM writers ORDER BY date DESC LIMIT 1"):
            ledger.insert_rows("writers", [(first_date, release_id, json.dumps(read_states(ledger)))])
        for run in results.model_runs:
            store_fits(ledger, run.fits)
            ledger.insert_rows("failures", run.failures, ignore_duplicates=True)
        for name, bars in results.warm_up_signals.items():
            ledger.insert_rows("warm_ups", [(first_date, name, signal) for signal in bars.columns])
        _store_signals(ledger, results.warm_up_signals)
        _store_signals(ledger, results.signals)
        for book, book_results in results.books.items():
            _store_book_results(ledger, book, book_results)
        ledger.insert_rows("days", results.days)
        ledger.set_last_day("settled", results.span.last)
        # A temporary ledger is never verified, and a sweep creates thousands of them.
        if not ledger.is_temporary:
            hashing.extend_hash_chain(ledger)
        return store_alerts(ledger, alerts)


def _store_book_results(ledger: Ledger, book: str, results: BookResults) -> None:
    if decisions := results.decisions:
        ledger.insert_rows("packed_targets", _pack_targets(book, decisions))
        ledger.insert_rows("notes", [(date, book, body) for date, body in decisions.notes])
        failures = [(date, book, "", reason) for date, reason in decisions.outcomes if reason]
        ledger.insert_rows("failures", failures, ignore_duplicates=True)
    for table in ("cuts", "orders", "fills", "positions"):
        ledger.insert_rows(f"packed_{table}", getattr(results.statement, table))
    for table in ("equity", "flows", "conversions"):
        ledger.insert_rows(table, getattr(results.statement, table))
    ledger.insert_rows("replacements", results.statement.replacements, ignore_duplicates=True)
    if results.open_orders is not None:
        body = msgspec.json.encode(results.open_orders).decode()
        ledger.connection.execute("REPLACE INTO open_orders (book, body) VALUES (?, ?)", [book, body])
    ledger.insert_rows("dividends", _sum_dividends(results.statement.dividends))
    ledger.connection.execute(
        "REPLACE INTO states (book, strategy, account, version) VALUES (?, ?, ?, ?)",
        [book, decisions.state if decisions else "{}", results.account_state, STATE_VERSION],
    )
    ledger.connection.execute(
        "REPLACE INTO book_summaries (book, is_halted, exposures) VALUES (?, ?, ?)",
        [book, results.is_halted, msgspec.json.encode(results.exposures).decode()],
    )


def _sum_dividends(dividends: PackedRows) -> Iterator[tuple[str, str, str, float]]:
    """Yield one row for each day and instrument. A late dividend can share its day with another."""
    for date, book, body in dividends:
        totals = defaultdict[str, float](float)
        for instrument, amount in msgspec.json.decode(body):
            totals[instrument] += amount
        for instrument, total in totals.items():
            yield date, book, instrument, round(total, COIN_DECIMALS)


def _store_signals(ledger: Ledger, signals: dict[str, Bars]) -> None:
    keys = sorted((name, signal) for name, bars in signals.items() for signal in bars.columns)
    if not keys:
        return
    series = []
    for index, (name, signal) in enumerate(keys):
        bars = signals[name]
        series.append(Bars(bars.days, {"key_index": np.full(len(bars), index), "value": bars[signal]}))
    # SQLite inserts rows fastest in primary key order.
    rows = merge_by_day(series)
    key_columns = np.array(keys, dtype=object)[rows["key_index"]].T
    ledger.insert_arrays("signals", len(rows), [format_day_array(rows.days), *key_columns, rows["value"]])


def _pack_targets(book: str, decisions: Decisions) -> PackedRows:
    instruments = np.array(decisions.instruments, dtype=object)
    order = instruments.argsort()
    columns = [np.tile(instruments[order], len(decisions.days)), decisions.weights[:, order].ravel()]
    return pack_rows(book, decisions.days.repeat(len(instruments)), columns)


def read_states(ledger: Ledger) -> list[tuple[Any, ...]]:
    """Return the rows of `states`, in order of book."""
    return ledger.fetch_all("SELECT book, strategy, account, version FROM states ORDER BY book")


def read_state(ledger: Ledger, book: str) -> BookState:
    """Return the state after the last processed span. Raise PaperdeskError if its version is unknown."""
    rows = ledger.fetch_all("SELECT strategy, account, version FROM states WHERE book = ?", book)
    if not rows:
        return BookState()
    strategy_state, account_state, version = rows[0]
    if version == 1:
        account_state = _upgrade_account_state(account_state)
    elif version != STATE_VERSION:
        raise PaperdeskError(
            f"the stored state of book {book} has version {version}, and this release reads version "
            f"{STATE_VERSION}; upgrade paperdesk"
        )
    return BookState(strategy_state, account_state)


def _upgrade_account_state(encoded: str) -> str:
    """Version 1 counted hundredths of every currency, and kept the quantities of its last closes."""
    state = json.loads(encoded)
    last_day = max(map(to_day, state.pop("closes")), default=MIN_DAY)
    return json.dumps(state | {"last_day": last_day, "money_scale": 100})


def read_closing_quantity(ledger: Ledger, book: str, instrument: str, before_day: Day) -> float:
    """Return the book's position in a cash instrument at its last stored close before `before_day`."""
    condition = "book = ?1 AND date = (SELECT max(date) FROM equity WHERE book = ?1 AND date < ?2)"
    rows = packed.read_rows(ledger, "positions", condition, book, format_day(before_day))
    return next((quantity for _, _, name, _, quantity, _ in rows if name == instrument), 0.0)


def read_book_summary(ledger: Ledger, book: str) -> BookSummary:
    """Return the book's summary. A book that has not run is not halted and has no exposures."""
    rows = ledger.fetch_all("SELECT is_halted, exposures FROM book_summaries WHERE book = ?", book)
    is_halted, exposures = rows[0] if rows else (False, "{}")
    return BookSummary(bool(is_halted), json.loads(exposures))


def read_last_notes(ledger: Ledger, book: str) -> str | None:
    notes: str | None = ledger.fetch_value(
        "SELECT body FROM notes WHERE book = ? ORDER BY date DESC LIMIT 1", book
    )
    return notes


def read_last_target(ledger: Ledger, book: str, span: Span) -> dict[Day, dict[str, float]]:
    """Return the book's last target weights in `span`, keyed by their day, or an empty dict."""
    last_date = "SELECT max(date) FROM packed_targets WHERE book = ?1 AND date BETWEEN ?2 AND ?3"
    condition = f"book = ?1 AND date = ({last_date})"
    targets = packed.read_days(ledger, "targets", condition, book, *map(format_day, span))
    return {to_day(date): dict(weights) for date, _, weights in targets}


def read_signal(ledger: Ledger, signal: str) -> dict[str, Bars]:
    """Return every stored value of `signal`, by instrument."""
    query = "SELECT instrument, date, value FROM signals WHERE name = ? ORDER BY date"
    rows_by_instrument: dict[str, list[tuple[object, ...]]] = {}
    for instrument, date, value in ledger.fetch_all(query, signal):
        rows_by_instrument.setdefault(instrument, []).append((date, value))
    return {instrument: rows_to_bars(rows, [signal]) for instrument, rows in rows_by_instrument.items()}
