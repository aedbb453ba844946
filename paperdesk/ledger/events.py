"""Reading the ledger as the messages of the public `events` stream, which docs/events.md specifies."""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec

from paperdesk.config.history import get_start_day
from paperdesk.ledger import packed
from paperdesk.ledger.configs import read_config_versions
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.hashing import get_day_hash
from paperdesk.market.calendar import Day, format_day
from paperdesk.market.orders import Fill, Order
from paperdesk.versions import compute_digest

EVENT_VERSION = 1
"""Increases when a key is removed or changes its meaning. A new key or type does not change it."""

Event = dict[str, Any]

_BAR_COLUMNS = (
    "instrument",
    "contract",
    "open",
    "high",
    "low",
    "close",
    "volume",
    "open_interest",
    "estimated",
)
# The primary key starts with the instrument, so a condition on the date alone would scan the whole table.
_BARS_QUERY = f"""
WITH RECURSIVE instruments(name) AS (
    SELECT min(instrument) FROM bars
    UNION ALL
    SELECT (SELECT min(instrument) FROM bars WHERE instrument > name) FROM instruments WHERE name IS NOT NULL
)
SELECT {", ".join(_BAR_COLUMNS)} FROM bars WHERE instrument IN instruments AND date = ? ORDER BY 1, 2
"""
_ALERT_COLUMNS = ("date", "book", "instrument", "kind", "message")


class EventCursor(NamedTuple):
    """The last day and the last alert that have been published."""

    day: Day
    alert_rowid: int
    checksum: str
    """Identifies that day and alert, so that the cursor of a replaced or restored ledger is detected."""


def read_events(
    ledger: Ledger, cursor: EventCursor | None, batch_size: int, backfill_size: int
) -> tuple[list[Event], EventCursor]:
    """Return about `batch_size` events after `cursor`, in whole days, and the cursor after them.

    Alerts follow the last processed day. If `cursor` is None or belongs to another ledger, reading starts
    with the newest days that have at most `backfill_size` events.
    """
    day_before_start = get_start_day(read_config_versions(ledger)) - 1
    last_day = max(ledger.get_last_day("settled") or day_before_start, day_before_start)
    if cursor and cursor == _create_cursor(ledger, cursor.day, cursor.alert_rowid):
        day, alert_rowid, _ = cursor
    else:
        day, alert_rowid = _find_backfill_start(ledger, day_before_start, last_day, backfill_size)

    events: list[Event] = []
    while day < last_day and len(events) < batch_size:
        day += 1
        events += _read_day_events(ledger, format_day(day))
    if day >= last_day and (alerts := _read_alert_events(ledger, alert_rowid, batch_size)):
        events += alerts.values()
        alert_rowid = max(alerts)
    return events, _create_cursor(ledger, day, alert_rowid)


def _create_cursor(ledger: Ledger, day: Day, alert_rowid: int) -> EventCursor:
    last_alert = _read_alert_events(ledger, alert_rowid - 1, 1).get(alert_rowid)
    checksum = compute_digest(msgspec.json.encode([get_day_hash(ledger, day), last_alert]))
    return EventCursor(day, alert_rowid, checksum[:16])


def _find_backfill_start(
    ledger: Ledger, day_before_start: Day, last_day: Day, max_events: int
) -> tuple[Day, int]:
    """Return the day and the alert rowid after which there are at most `max_events` events, or one day's."""
    event_count = 0
    for day in range(last_day, day_before_start, -1):
        date = format_day(day)
        day_event_count = sum(1 for _ in _read_day_events(ledger, date))
        day_event_count += ledger.fetch_value("SELECT count(*) FROM alerts WHERE date = ?", date)
        if event_count and event_count + day_event_count > max_events:
            rowid_before = "SELECT min(rowid) - 1 FROM alerts WHERE date > ?"
            query = f"SELECT coalesce(({rowid_before}), max(rowid), 0) FROM alerts"
            return day, ledger.fetch_value(query, date)
        event_count += day_event_count
    return day_before_start, 0


def _create_event(event_type: str, date: str, key: tuple[object, ...], values: dict[str, Any]) -> Event:
    """`key` distinguishes the events of one type and date."""
    event_id = ":".join(map(str, (event_type, date, *key)))
    return {"version": EVENT_VERSION, "id": event_id, "type": event_type, "date": date, **values}


def _read_day_events(ledger: Ledger, date: str) -> Iterator[Event]:
    """Yield a day's events in the order of the day loop: fills are executed before new targets are set."""
    for row in ledger.fetch_all(_BARS_QUERY, date):
        bar = dict(zip(_BAR_COLUMNS, row, strict=True))
        key = (bar["instrument"], bar["contract"]) if bar["contract"] else (bar["instrument"],)
        yield _create_event("bar", date, key, bar | {"estimated": bool(bar["estimated"])})

    signal_rows = ledger.fetch_all(
        "SELECT instrument, name, value FROM signals WHERE date = ? ORDER BY 1, 2", date
    )
    for instrument, rows in groupby(signal_rows, itemgetter(0)):
        values = {name: value for _, name, value in rows}
        yield _create_event("signals", date, (instrument,), {"instrument": instrument, "values": values})

    fill_events = list(_read_book_events(ledger, "fill", Fill, date))
    yield from (event for event in fill_events if event["decided"] != date)
    for _, book, weights in packed.read_days(ledger, "targets", "date = ?", date):
        yield _create_event("targets", date, (book,), {"book": book, "weights": dict(weights)})
    yield from _read_book_events(ledger, "order", Order, date)
    # With the fill rule `close`, an order fills on the day on which it is decided.
    yield from (event for event in fill_events if event["decided"] == date)


def _read_book_events(
    ledger: Ledger, event_type: str, row_type: type[Order | Fill], date: str
) -> Iterator[Event]:
    for _, book, rows in packed.read_days(ledger, f"{event_type}s", "date = ?", date):
        for index, row in enumerate(rows):
            yield _create_event(
                event_type, date, (book, index), {"book": book, **row_type(date, *row)._asdict()}
            )


def _read_alert_events(ledger: Ledger, after_rowid: int, limit: int) -> dict[int, Event]:
    """Return up to `limit` events by rowid. An id hashes the content, because VACUUM can change rowids."""
    query = f"SELECT rowid, {', '.join(_ALERT_COLUMNS)} FROM alerts WHERE rowid > ? ORDER BY rowid LIMIT ?"
    events = {}
    for rowid, *row in ledger.fetch_all(query, after_rowid, limit):
        alert = dict(zip(_ALERT_COLUMNS, row, strict=True))
        digest = compute_digest(msgspec.json.encode(row))[:16]
        events[rowid] = _create_event("alert", alert["date"], (digest,), alert)
    return events
