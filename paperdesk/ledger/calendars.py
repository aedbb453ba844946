"""The stored facts about bars' dates: each market's next session, and the price dates of lagged bars."""

import numpy as np

from paperdesk.ledger.database import Ledger
from paperdesk.market.calendar import (
    MIN_DAY,
    Day,
    Days,
    Span,
    format_day,
    format_days,
    get_default_next_sessions,
    to_day,
)


def store_next_sessions(ledger: Ledger, instrument: str, days: Days, next_sessions: Days) -> None:
    pairs = zip(format_days(days), format_days(next_sessions), strict=True)
    ledger.insert_rows("next_sessions", [(instrument, *pair) for pair in pairs])


def store_price_day(ledger: Ledger, instrument: str, day: Day, price_day: Day) -> None:
    ledger.insert_rows("lagged_bars", [(instrument, format_day(day), format_day(price_day))])


def read_price_days(ledger: Ledger, instrument: str, span: Span) -> dict[Day, Day]:
    """Return the day of the prices by bar day, for the lagged bars in `span`."""
    query = "SELECT date, price_date FROM lagged_bars WHERE instrument = ? AND date BETWEEN ? AND ?"
    rows = ledger.fetch_all(query, instrument, *map(format_day, span))
    return {to_day(date): to_day(price_date) for date, price_date in rows}


def store_upcoming_session(ledger: Ledger, instrument: str, day: Day, session: Day) -> None:
    """Store the instrument's first session after `day`, the last day of stored inputs."""
    ledger.connection.execute(
        "REPLACE INTO upcoming_sessions (instrument, date, session) VALUES (?, ?, ?)",
        [instrument, format_day(day), format_day(session)],
    )


def read_upcoming_session(ledger: Ledger, instrument: str, trades_on_weekends: bool) -> Day:
    """Return the instrument's first session after the last processed day, without loading a calendar."""
    last_day = ledger.get_last_day("settled") or MIN_DAY
    # Bars can be stored before they are processed, and a copy of earlier days has no upcoming sessions.
    query = """SELECT coalesce(
        (SELECT min(date) FROM bars WHERE instrument = ?1 AND date > ?2),
        (SELECT session FROM upcoming_sessions WHERE instrument = ?1 AND session > ?2),
        (SELECT min(next_session) FROM next_sessions WHERE instrument = ?1 AND next_session > ?2)
    )"""
    if date := ledger.fetch_value(query, instrument, format_day(last_day)):
        return to_day(date)
    return int(get_default_next_sessions(np.array([last_day]), trades_on_weekends)[0])
