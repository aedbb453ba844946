"""Storing external inputs before they are used, and reading them back."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any

import numpy as np

from paperdesk.ledger import tables
from paperdesk.ledger.bars import read_bars, store_bars
from paperdesk.ledger.currencies import read_currencies
from paperdesk.ledger.database import Ledger, rows_to_bars
from paperdesk.market.alerts import Alert
from paperdesk.market.bars import OHLCV, Bars, CorporateAction, add_total_return_index
from paperdesk.market.calendar import (
    MIN_DAY,
    Day,
    Span,
    format_day,
    format_days,
    format_timestamp,
    to_day,
    to_days,
)
from paperdesk.market.contracts import Product
from paperdesk.market.data import BookedAction, ExchangeLimits, MarketData
from paperdesk.market.results import FitRecord
from paperdesk.market.rolls import build_continuous_series, create_empty_chain

# Ingestion or the daemon raised these, so processing the copied inputs would not raise them again.
_INPUT_ALERTS = "book = '' AND kind NOT LIKE 'missing-bar%' AND kind NOT LIKE 'model-%'"


@dataclass
class InputBatch:
    """The new inputs of one instrument."""

    bars: Bars
    actions: list[tuple[CorporateAction, Day]] = field(default_factory=list)
    """Each action, with the day on which accounts apply it."""
    missing_bars: list[Day] = field(default_factory=list)
    revisions: list[tuple[Day, str, float | None, float]] = field(default_factory=list)
    """The day, contract, stored close and revised close of each revision."""
    suspects: list[tuple[Day, str, float, float, str]] = field(default_factory=list)
    """The day, contract, open, close and reason of each withheld bar."""
    alerts: list[Alert] = field(default_factory=list)


@dataclass(frozen=True)
class RecentInputs:
    """The latest stored inputs of one instrument."""

    bars: Bars = field(default_factory=create_empty_chain)
    """The `contract` column is empty except for futures."""
    actions: list[CorporateAction] = field(default_factory=list)
    """Every stored action, however old."""
    revised: frozenset[tuple[Day, str]] = frozenset()
    """The day and contract of each bar that is already known to differ from its source."""
    first_traded_day: Day | None = None
    """The first day that the desk has processed."""
    read_bars: Callable[[Span], Bars] = field(default=lambda _: create_empty_chain(), compare=False)
    """Returns the instrument's stored bars in any span."""

    @property
    def is_delisted(self) -> bool:
        last_day = self.bars.days.max(initial=MIN_DAY)
        return any(action.kind == "delisting" and action.ex_day > last_day for action in self.actions)


def store_inputs(
    ledger: Ledger, through: Day, batches: dict[str, InputBatch], rates: Bars, now: datetime
) -> None:
    """Store the inputs of the days through `through`. Call it inside a transaction."""
    last_stored_day = ledger.get_last_day("sealed")
    span = Span(MIN_DAY if last_stored_day is None else last_stored_day + 1, through)
    # SQLite inserts rows fastest in primary key order.
    for instrument, batch in sorted(batches.items()):
        store_bars(ledger, instrument, batch.bars, span)
        actions = [
            (instrument, format_day(action.ex_day), action.kind, action.value, format_day(day))
            for action, day in batch.actions
        ]
        ledger.insert_rows("actions", actions)
        ledger.insert_rows("absences", [(instrument, format_day(day)) for day in batch.missing_bars])
        revisions = [
            (instrument, format_day(day), *change, format_timestamp(now)) for day, *change in batch.revisions
        ]
        ledger.insert_rows("revisions", revisions)
        store_suspects(ledger, instrument, batch)
    ledger.insert_rows("rates", zip(format_days(rates.days), rates["close"].tolist(), strict=True))
    ledger.set_last_day("sealed", through)


def store_suspects(ledger: Ledger, instrument: str, batch: InputBatch) -> None:
    rows = [(instrument, format_day(day), *fields) for day, *fields in batch.suspects]
    ledger.insert_rows("suspects", rows, ignore_duplicates=True)


def store_fits(ledger: Ledger, fits: Iterable[FitRecord]) -> None:
    """Store the fits that the ledger lacks. Call it inside a transaction."""
    ledger.insert_rows("fits", fits, ignore_duplicates=True)


def delete_fits(ledger: Ledger, model: str) -> None:
    """Delete every fit of `model`. Only for a ledger that has processed no day."""
    ledger.connection.execute("DELETE FROM fits WHERE model = ?", [model])


def copy_inputs(source: Ledger, target: Ledger, through: Day) -> None:
    """Copy the inputs of the days through `through`, except configurations. Call it inside a transaction."""
    span, last_date = Span(MIN_DAY, through), format_day(through)
    for (instrument,) in source.fetch_all("SELECT DISTINCT instrument FROM bars ORDER BY 1"):
        store_bars(target, instrument, read_bars(source, instrument, span), span)
    for table in tables.TABLES:
        if table.role == "input":
            target.copy_rows(source, table.name, f"{table.date_column} <= ?", last_date)
    target.copy_rows(source, "alerts", f"{_INPUT_ALERTS} AND date <= ? ORDER BY rowid", last_date)
    target.set_last_day("sealed", through)


def read_market_data(
    ledger: Ledger, products: Mapping[str, Product | None], span: Span, earlier: MarketData | None = None
) -> MarketData:
    """Return the inputs of `products` in `span`. Total return indexes continue from `earlier`."""
    histories, missing_bars = {}, {}
    absences = _read_rows_by_instrument(ledger, "absences", "date", [*products], span)
    action_rows = _read_rows_by_instrument(ledger, "actions", "date, ex_date, kind, value", [*products], span)
    actions = {
        name: [
            BookedAction(to_day(date), to_day(ex_date), kind, value) for date, ex_date, kind, value in rows
        ]
        for name, rows in action_rows.items()
    }
    # A delisting before `span` starts a new listing at the first bar in it.
    delistings = ledger.fetch_all(
        "SELECT instrument, date FROM actions WHERE instrument IN (SELECT value FROM json_each(?))"
        " AND kind = 'delisting'",
        json.dumps([*products]),
    )
    delisting_days = defaultdict(list)
    for name, date in delistings:
        delisting_days[name].append(to_day(date))
    for name, product in products.items():
        earlier_bars = earlier.bars[name] if earlier else None
        bars = read_bars(ledger, name, span)
        missing_bars[name] = to_days([date for (date,) in absences.get(name, [])])
        if product:
            histories[name], incomplete_days = build_continuous_series(product, bars, span, earlier_bars)
            missing_bars[name] = np.union1d(missing_bars[name], incomplete_days)
        else:
            bars = _add_action_columns(bars.select_columns(OHLCV), actions.get(name, []))
            histories[name] = add_total_return_index(bars, earlier_bars, delisting_days[name])
    rates = ledger.fetch_all(
        "SELECT date, rate FROM rates WHERE date BETWEEN ? AND ? ORDER BY date", *map(format_day, span)
    )
    limit_columns = [*ExchangeLimits._fields]
    limit_rows = _read_rows_by_instrument(
        ledger, "exchange_limits", ", ".join(["date", *limit_columns]), [*products], span
    )
    limits = {name: rows_to_bars(rows, limit_columns) for name, rows in limit_rows.items()}
    return MarketData(
        histories,
        missing_bars,
        rows_to_bars(rates, ["close"]),
        actions,
        limits,
        next_sessions=_read_day_maps(ledger, "next_sessions", "next_session", [*products], span),
        price_days=_read_day_maps(ledger, "lagged_bars", "price_date", [*products], span),
        currencies={
            name: code for name, code in read_currencies(ledger, span.last).items() if name in products
        },
    )


def _read_day_maps(
    ledger: Ledger, table: str, column: str, instruments: list[str], span: Span
) -> dict[str, dict[Day, Day]]:
    """Return the day in `column` by instrument and by the row's `date`."""
    rows_by_instrument = _read_rows_by_instrument(ledger, table, f"date, {column}", instruments, span)
    return {
        name: {to_day(date): to_day(value) for date, value in rows}
        for name, rows in rows_by_instrument.items()
    }


def _read_rows_by_instrument(
    ledger: Ledger, table: str, columns: str, instruments: list[str], span: Span
) -> dict[str, list[Any]]:
    query = (
        f"SELECT instrument, {columns} FROM {table} WHERE instrument IN (SELECT value FROM json_each(?))"
        f" AND date BETWEEN ? AND ? ORDER BY 1, {columns}"
    )
    rows: dict[str, list[Any]] = {}
    for instrument, *row in ledger.fetch_all(query, json.dumps(instruments), *map(format_day, span)):
        rows.setdefault(instrument, []).append(row)
    return rows


def _add_action_columns(bars: Bars, actions: list[BookedAction]) -> Bars:
    """Add each bar's total dividend and split ratio. A delisting's actions have no bar, and are left out."""
    dividends, splits = np.zeros(len(bars)), np.ones(len(bars))
    for action in actions:
        rows = bars.get_row_slice(Span(action.day, action.day))
        if action.kind == "dividend":
            dividends[rows] += action.value
        elif action.kind == "split":
            splits[rows] *= action.value
    return bars.assign_columns({"dividend": dividends, "split": splits})


def read_recent_inputs(ledger: Ledger, instrument: str, day_count: int) -> RecentInputs:
    """Return the inputs of the instrument's last stored bar and of the `day_count` days before it."""
    last_date = ledger.fetch_value("SELECT max(date) FROM bars WHERE instrument = ?", instrument)
    if last_date is None:
        return RecentInputs(revised=_read_revised_bars(ledger, instrument, MIN_DAY))
    span = Span(to_day(last_date) - day_count, to_day(last_date))
    actions = ledger.fetch_all("SELECT ex_date, kind, value FROM actions WHERE instrument = ?", instrument)
    first_traded_date = ledger.fetch_value("SELECT min(date) FROM days")
    return RecentInputs(
        read_bars(ledger, instrument, span),
        [CorporateAction(to_day(date), kind, value) for date, kind, value in actions],
        _read_revised_bars(ledger, instrument, span.first),
        to_day(first_traded_date) if first_traded_date else None,
        partial(read_bars, ledger, instrument),
    )


def _read_revised_bars(ledger: Ledger, instrument: str, first_day: Day) -> frozenset[tuple[Day, str]]:
    """Withheld bars are included, so that their absence from `bars` is not reported as a revision."""
    select = "SELECT date, contract FROM {} WHERE instrument = ?1 AND date >= ?2"
    query = f"{select.format('suspects')} EXCEPT {select.format('bars')} UNION {select.format('revisions')}"
    rows = ledger.fetch_all(query, instrument, format_day(first_day))
    return frozenset((to_day(date), contract) for date, contract in rows)


def read_fits(ledger: Ledger, model: str, subject: str, days: Span) -> tuple[FitRecord | None, bytes | None]:
    """Return the fit dated `days.last`, and the latest weights of any fit in `days`. Each may be None."""
    key = (model, subject, format_day(days.last))
    rows = ledger.fetch_all(
        "SELECT model, subject, date, weights, failure, needed FROM fits"
        " WHERE model = ? AND subject = ? AND date = ?",
        *key,
    )
    weights = ledger.fetch_value(
        "SELECT weights FROM fits WHERE model = ? AND subject = ? AND date <= ? AND date >= ?"
        " AND weights IS NOT NULL ORDER BY date DESC LIMIT 1",
        *key,
        format_day(days.first),
    )
    return (FitRecord(*rows[0]) if rows else None), weights


def read_failures(ledger: Ledger, model: str, subject: str, span: Span) -> dict[Day, str]:
    """Return the reason for each failure in `span`, by day. For a book's strategy, `model` is empty."""
    query = "SELECT date, reason FROM failures WHERE date BETWEEN ? AND ? AND subject = ? AND model = ?"
    rows = ledger.fetch_all(query, *map(format_day, span), subject, model)
    return {to_day(date): reason for date, reason in rows}


def read_model_failure_boundaries(ledger: Ledger) -> set[Day]:
    """Return the days on which any model began to fail or recovered."""
    rows = ledger.fetch_all("SELECT date, subject, model FROM failures WHERE model != ''")
    failures = {(to_day(date), subject, model) for date, subject, model in rows}
    shifted_failures = {(day + 1, subject, model) for day, subject, model in failures}
    return {day for day, *_ in failures ^ shifted_failures}


def has_suspect_bar(ledger: Ledger, instrument: str, day: Day) -> bool:
    query = "SELECT 1 FROM suspects WHERE instrument = ? AND date = ?"
    return bool(ledger.fetch_value(query, instrument, format_day(day)))


def read_withheld_closes(ledger: Ledger, instrument: str, date: str) -> dict[str, float]:
    """Return the close of each bar of `date` that is suspect and not stored, by contract."""
    query = (
        "SELECT contract, close FROM suspects WHERE instrument = ?1 AND date = ?2"
        " AND contract NOT IN (SELECT contract FROM bars WHERE instrument = ?1 AND date = ?2)"
    )
    return dict(ledger.fetch_all(query, instrument, date))


def read_contradicted_closes(ledger: Ledger, last_day: Day) -> set[tuple[str, str]]:
    """Return each instrument and contract whose latest bar through `last_day` is withheld."""
    query = (
        "SELECT instrument, contract FROM (SELECT instrument, contract, max(date) AS date"
        " FROM suspects WHERE date <= ?1 GROUP BY 1, 2) AS latest"
        " WHERE NOT EXISTS (SELECT 1 FROM bars WHERE instrument = latest.instrument"
        " AND date BETWEEN latest.date AND ?1 AND contract = latest.contract)"
    )
    return set(ledger.fetch_all(query, format_day(last_day)))


def read_last_rate(ledger: Ledger) -> tuple[Day, float] | None:
    """Return the day and the value, in percent per year, of the latest stored cash rate."""
    rows = ledger.fetch_all("SELECT date, rate FROM rates ORDER BY date DESC LIMIT 1")
    return (to_day(rows[0][0]), rows[0][1]) if rows else None
