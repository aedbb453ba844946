"""Delivery cursors, the heartbeat and the stored log. No trading decision depends on these tables."""

from collections.abc import Iterable
from typing import NamedTuple

from paperdesk.ledger.database import Ledger
from paperdesk.logs import MAX_LOG_LINES, LogLine

_CURSOR_COLUMNS = "channel, service, alert, day, sent_at, failing_since"


class DeliveryCursor(NamedTuple):
    """A channel has received alerts through the row id `alert`, and digests through the date `day`."""

    channel: str
    service: str
    alert: int
    day: str | None
    sent_at: str | None = None
    failing_since: str | None = None


class Heartbeat(NamedTuple):
    """The last successful cycle. `channels` has the keys of the channels in use, separated by spaces."""

    cycled_at: str
    next_day: str
    due: str
    settle_minutes: float
    channels: str


def read_delivery_cursors(ledger: Ledger) -> dict[str, DeliveryCursor]:
    rows = ledger.fetch_all(f"SELECT {_CURSOR_COLUMNS} FROM channels")
    return {row[0]: DeliveryCursor(*row) for row in rows}


def write_delivery_cursor(ledger: Ledger, cursor: DeliveryCursor) -> None:
    ledger.connection.execute(f"REPLACE INTO channels ({_CURSOR_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?)", cursor)


def delete_delivery_cursor(ledger: Ledger, channel: str) -> None:
    ledger.connection.execute("DELETE FROM channels WHERE channel = ?", [channel])


def read_heartbeat(ledger: Ledger) -> Heartbeat | None:
    rows = ledger.fetch_all("SELECT cycled_at, next_day, due, settle_minutes, channels FROM pulse")
    return Heartbeat(*rows[0]) if rows else None


def write_heartbeat(ledger: Ledger, heartbeat: Heartbeat) -> None:
    ledger.connection.execute("DELETE FROM pulse")
    ledger.insert_rows("pulse", [heartbeat])


def read_logs(ledger: Ledger) -> list[LogLine]:
    return [
        LogLine(*row) for row in ledger.fetch_all("SELECT time, level, message FROM logs ORDER BY number")
    ]


def write_logs(ledger: Ledger, lines: Iterable[LogLine]) -> None:
    """Append `lines`, and delete all but the last `MAX_LOG_LINES`."""
    ledger.insert_rows("logs", [(None, *line) for line in lines])
    ledger.connection.execute(
        "DELETE FROM logs WHERE number <= (SELECT max(number) FROM logs) - ?", [MAX_LOG_LINES]
    )
