"""The configuration versions that a ledger stores, each with the day on which it takes effect."""

from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise

from paperdesk.config.history import ConfigVersion, merge_settings
from paperdesk.config.settings import Settings
from paperdesk.ledger.database import Ledger
from paperdesk.market.calendar import MIN_DAY, Day, format_day, format_timestamp, to_day


def read_config_versions(ledger: Ledger, through: Day | None = None) -> list[ConfigVersion]:
    """Return the versions that take effect by `through`, in order. If it is None, include pending ones."""
    rows = ledger.fetch_all("SELECT effective, body FROM configs ORDER BY effective")
    versions = [
        ConfigVersion(to_day(date) if index else MIN_DAY, body) for index, (date, body) in enumerate(rows)
    ]
    return [version for version in versions if through is None or version.first_day <= through]


def _read_processed_versions(ledger: Ledger) -> list[ConfigVersion]:
    return read_config_versions(ledger, ledger.get_last_day("settled") or MIN_DAY)


def read_removed_books(ledger: Ledger) -> dict[str, Day]:
    """Return the removal day of each book that the last processed day no longer has."""
    versions = _read_processed_versions(ledger)
    end_days = {
        book: next_version.first_day
        for version, next_version in pairwise(versions)
        for book in version.settings.books
    }
    return {book: day for book, day in end_days.items() if book not in versions[-1].settings.books}


def read_settings(ledger: Ledger, day: Day | None = None) -> Settings:
    """Return the settings that apply on `day`, without executing users' strategy files.

    If `day` is None, return those of the last processed day, plus every removed book and instrument.
    """
    if day is not None:
        return read_config_versions(ledger, day)[-1].settings
    return merge_settings(_read_processed_versions(ledger))


def read_creation_date(ledger: Ledger) -> str:
    """Return the UTC date on which the first configuration was stored."""
    return str(ledger.fetch_value("SELECT min(recorded_at) FROM configs"))[:10]


def store_config(ledger: Ledger, effective: Day, body: str, now: datetime) -> None:
    """Store a version, replacing any with the same `effective` day. Call it inside a transaction."""
    ledger.connection.execute(
        "REPLACE INTO configs (effective, recorded_at, body) VALUES (?, ?, ?)",
        [format_day(effective), format_timestamp(now), body],
    )


def delete_config(ledger: Ledger, effective: Day) -> None:
    """Delete the version that would take effect on `effective`. Call it inside a transaction."""
    ledger.connection.execute("DELETE FROM configs WHERE effective = ?", [format_day(effective)])


def move_configs(ledger: Ledger, after: Day, target_day: Day) -> bool:
    """Replace the versions that take effect later than `after` by the last of them, from `target_day` on.

    It never precedes an earlier version. Return whether there were any. Call it inside a transaction.
    """
    versions = read_config_versions(ledger)
    if versions[-1].first_day <= after:
        return False
    first_day = max(target_day, *(version.first_day for version in versions if version.first_day <= after))
    ledger.connection.execute(
        "UPDATE OR REPLACE configs SET effective = ? WHERE effective = ?",
        [format_day(first_day), format_day(versions[-1].first_day)],
    )
    ledger.connection.execute("DELETE FROM configs WHERE effective > ?", [format_day(after)])
    return True


def copy_configs(source: Ledger, target: Ledger, bodies: Sequence[str] | None = None) -> None:
    """Copy every version, or only the first `len(bodies)` with those bodies. Call it inside a transaction."""
    rows = source.fetch_all("SELECT effective, recorded_at, body FROM configs ORDER BY effective")
    if bodies is not None:
        rows = [(*row[:2], body) for row, body in zip(rows, bodies, strict=False)]
    target.insert_rows("configs", rows)
