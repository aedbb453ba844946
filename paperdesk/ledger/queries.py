"""Read-only queries for `status`, the dashboard and notifications. Dates are YYYY-MM-DD strings."""

from collections import defaultdict
from itertools import starmap
from typing import NamedTuple

from paperdesk.ledger import packed
from paperdesk.ledger.alerts import read_alerts
from paperdesk.ledger.database import Ledger, rows_to_bars
from paperdesk.market.alerts import Alert
from paperdesk.market.bars import Bars
from paperdesk.market.orders import Fill, Position

PNL_COLUMNS = ("price_moves", "dividends", "interest", "borrow", "fees", "slippage")
"""The columns of `equity` that account for a day's change in equity: three gains, then three costs."""

# A roll notice is relevant only on its own date. Older ones would displace every other alert.
_RELEVANT_ALERTS = "WHERE kind != 'roll' OR date = (SELECT max(date) FROM days)"
_NEWEST_ALERTS_FIRST = "ORDER BY date DESC, rowid DESC LIMIT ?"


class TradingDay(NamedTuple):
    """A processed day on which at least one book traded."""

    date: str
    label: str
    """`live` if the day was decided on schedule."""
    decided_at: str


class StageDates(NamedTuple):
    """The date of each pipeline stage's latest output, or None if it has none."""

    signal: str | None
    fit: str | None
    target: str | None
    fill: str | None
    hash: str | None


class EquityChange(NamedTuple):
    book: str
    equity: float
    """At the book's last close."""
    change: float


class SuspectBar(NamedTuple):
    date: str
    instrument: str
    contract: str
    close: float
    reason: str


class ControlEvent(NamedTuple):
    """A user command or a configuration change."""

    effective_date: str | None
    """None until the daemon has read the command."""
    recorded_at: str
    kind: str
    book: str
    instrument: str
    contract: str
    bar_date: str | None
    close: float | None
    amount: float | None


def read_last_date(ledger: Ledger) -> str | None:
    """Return the last trading date, or None if there is none."""
    date: str | None = ledger.fetch_value("SELECT max(date) FROM days")
    return date


def read_trading_day(ledger: Ledger, date: str) -> TradingDay | None:
    """Return None if `date` is not a processed trading date."""
    rows = ledger.fetch_all("SELECT date, label, decided_at FROM days WHERE date = ?", date)
    return TradingDay(*rows[0]) if rows else None


def read_trading_days(ledger: Ledger) -> list[TradingDay]:
    rows = ledger.fetch_all("SELECT date, label, decided_at FROM days ORDER BY date")
    return list(starmap(TradingDay, rows))


def read_dates_after(ledger: Ledger, date: str | None) -> list[str]:
    """Return the trading dates after `date` in order, or all of them if `date` is None."""
    rows = ledger.fetch_all("SELECT date FROM days WHERE date > ? ORDER BY date", date or "")
    return [later_date for (later_date,) in rows]


def read_adjacent_dates(ledger: Ledger, date: str) -> tuple[str | None, str | None]:
    """Return the last trading date before `date` and the first one after it."""
    return (
        ledger.fetch_value("SELECT max(date) FROM days WHERE date < ?", date),
        ledger.fetch_value("SELECT min(date) FROM days WHERE date > ?", date),
    )


def read_first_hash(ledger: Ledger) -> str | None:
    first_hash: str | None = ledger.fetch_value("SELECT hash FROM chain ORDER BY date LIMIT 1")
    return first_hash


def read_stage_dates(ledger: Ledger) -> StageDates:
    tables = ("signals", "fits", "packed_targets", "packed_fills", "chain")
    return StageDates(*(ledger.fetch_value(f"SELECT max(date) FROM {table}") for table in tables))


def read_last_alert_id(ledger: Ledger) -> int:
    """Return the row id of the most recently stored alert, or 0 if there is none."""
    return ledger.fetch_value("SELECT max(rowid) FROM alerts") or 0


def read_alerts_after(ledger: Ledger, alert_id: int) -> list[Alert]:
    """Return the alerts stored after row `alert_id`, in insertion order."""
    return read_alerts(ledger, "WHERE rowid > ? ORDER BY rowid", alert_id)


def read_latest_alerts(ledger: Ledger, limit: int) -> list[Alert]:
    """Return up to `limit` alerts, newest first."""
    return read_alerts(ledger, _NEWEST_ALERTS_FIRST, limit)


def read_relevant_alerts(ledger: Ledger, limit: int) -> list[Alert]:
    """Return up to `limit` alerts, newest first, excluding roll notices before the last trading date."""
    return read_alerts(ledger, f"{_RELEVANT_ALERTS} {_NEWEST_ALERTS_FIRST}", limit)


def count_relevant_alerts(ledger: Ledger) -> int:
    """Count the alerts, excluding roll notices before the last trading date."""
    return int(ledger.fetch_value(f"SELECT count(*) FROM alerts {_RELEVANT_ALERTS}"))


def count_alerts_by_kind(ledger: Ledger) -> dict[str, int]:
    return dict(ledger.fetch_all("SELECT kind, count(*) FROM alerts GROUP BY kind"))


def read_config_change_alerts(ledger: Ledger, date: str) -> list[Alert]:
    """Return the alerts that describe the configuration changes effective on `date`."""
    return read_alerts(ledger, "WHERE kind = 'config-changed' AND date = ? ORDER BY rowid", date)


def read_control_events(ledger: Ledger) -> list[ControlEvent]:
    """Return all commands and configuration changes, newest first."""
    query = """
        SELECT date, recorded_at, command, book, instrument, contract, bar, close, amount FROM commands
        UNION ALL
        SELECT effective, recorded_at, 'new configuration', '', '', '', NULL, NULL, NULL FROM configs
        WHERE effective > (SELECT min(effective) FROM configs) ORDER BY recorded_at DESC
    """
    return list(starmap(ControlEvent, ledger.fetch_all(query)))


def read_daily_equity(ledger: Ledger, book: str) -> Bars:
    """Return the columns of the tables `equity` and `flows` for each of the book's trading days."""
    columns = ["equity", "cash", *PNL_COLUMNS]
    query = f"""
        SELECT date, {", ".join(columns)}, coalesce(currency_moves, 0.0), coalesce(cash_flow, 0.0)
        FROM equity LEFT JOIN flows USING (date, book) WHERE book = ? ORDER BY date
    """
    return rows_to_bars(ledger.fetch_all(query, book), [*columns, "currency_moves", "cash_flow"])


def read_equity_changes(ledger: Ledger, first_date: str) -> list[EquityChange]:
    """Return each book's latest equity and its profit from `first_date` on, ordered by book."""
    # With `max` in the select list, SQLite takes the bare `equity` from the row that has the maximum.
    query = """
        SELECT book, max(date), equity, total(price_moves + dividends + interest - borrow - fees - slippage)
            + total(currency_moves)
        FROM equity LEFT JOIN flows USING (date, book) WHERE date >= ? GROUP BY book ORDER BY book
    """
    rows = ledger.fetch_all(query, first_date)
    return [EquityChange(book, equity, change) for book, _, equity, change in rows]


def count_fills_since(ledger: Ledger, first_date: str) -> int:
    """Count the fills of all books from `first_date` on."""
    return packed.count_rows(ledger, "fills", first_date)


def read_fills_by_book(ledger: Ledger, date: str) -> dict[str, list[Fill]]:
    """Return the fills of `date`, ordered by book and then by execution."""
    return {
        book: [Fill(date, *row) for row in rows]
        for _, book, rows in packed.read_days(ledger, "fills", "date = ?", date)
    }


def read_latest_fills(ledger: Ledger, book: str, limit: int) -> list[Fill]:
    """Return up to `limit` fills, newest date first."""
    query = f"SELECT {', '.join(Fill._fields)} FROM fills WHERE book = ? ORDER BY date DESC, number LIMIT ?"
    return list(starmap(Fill, ledger.fetch_all(query, book, limit)))


def read_positions(ledger: Ledger, book: str, date: str) -> list[Position]:
    """Return the book's positions at the close of `date`, ordered by instrument and contract."""
    days = packed.read_days(ledger, "positions", "date = ? AND book = ?", date, book)
    return [Position(date, *row) for _, _, rows in days for row in rows]


def read_dividend_totals(ledger: Ledger, book: str) -> dict[str, float]:
    """Return the dividends that the book has received, less those that it has paid, by instrument."""
    query = "SELECT instrument, total(amount) FROM dividends WHERE book = ? GROUP BY instrument"
    return dict(ledger.fetch_all(query, book))


def read_leaders(ledger: Ledger, book: str) -> dict[str, object]:
    """Return the `leader` entry of the book's notes by date, in date order. A missing entry is None."""
    query = "SELECT date, json_extract(body, '$.leader') FROM notes WHERE book = ? ORDER BY date"
    return dict(ledger.fetch_all(query, book))


def read_signal_values(ledger: Ledger, signal: str, first_date: str, excluded: float) -> dict[str, Bars]:
    """Return a signal's `value` column from `first_date` on, by instrument, without the value `excluded`.

    Values that a later configuration change computed for earlier days were no predictions, and are omitted.
    """
    warm_up_dates = dict(ledger.fetch_all("SELECT instrument, date FROM warm_ups WHERE name = ?", signal))
    query = "SELECT instrument, date, value FROM signals WHERE name = ? AND date >= ? AND value != ?"
    rows_by_instrument: dict[str, list[tuple[object, ...]]] = defaultdict(list)
    for row in ledger.fetch_all(f"{query} ORDER BY date", signal, first_date, excluded):
        if row[1] >= warm_up_dates.get(row[0], first_date):
            rows_by_instrument[row[0]].append(row[1:])
    return {name: rows_to_bars(rows, ["value"]) for name, rows in sorted(rows_by_instrument.items())}


def read_last_bar_date(ledger: Ledger, instrument: str) -> str | None:
    date: str | None = ledger.fetch_value("SELECT max(date) FROM bars WHERE instrument = ?", instrument)
    return date


def read_estimated_ranges(ledger: Ledger, instrument: str) -> list[tuple[str, str]]:
    """Return the first and last date of each run of bars in which some contract's price is estimated."""
    ranges: list[tuple[str, str]] = []
    if not ledger.fetch_value("SELECT 1 FROM bars WHERE instrument = ? AND estimated LIMIT 1", instrument):
        return ranges
    query = "SELECT date, max(estimated) FROM bars WHERE instrument = ? GROUP BY date ORDER BY date"
    was_estimated = False
    for date, is_estimated in ledger.fetch_all(query, instrument):
        if is_estimated:
            ranges.append((ranges.pop()[0] if was_estimated else date, date))
        was_estimated = is_estimated
    return ranges


def read_latest_suspect_bars(ledger: Ledger, limit: int) -> list[SuspectBar]:
    """Return up to `limit` suspect bars, newest first."""
    query = "SELECT date, instrument, contract, close, reason FROM suspects ORDER BY date DESC LIMIT ?"
    return list(starmap(SuspectBar, ledger.fetch_all(query, limit)))
