"""Storing, deduplicating and reading alerts. A condition has one row when it begins and one when it ends."""

from collections.abc import Iterable, Sequence

from paperdesk.ledger.database import Ledger
from paperdesk.logs import create_redactor, format_line, log
from paperdesk.market.alerts import (
    CLEARED_SUFFIX,
    CONDITION_KINDS,
    CYCLE_FAILED,
    CYCLE_STUCK,
    FAILURE_KINDS,
    Alert,
    has_same_reason,
    is_warning,
)

_MAX_ROUTINE_LOG_LINES = 100
_DATE_INDEPENDENT_KINDS = ("restated",)
"""The kinds that every cycle detects again, and that are therefore deduplicated across dates."""


def is_alert_active(ledger: Ledger, kind: str, book: str = "", instrument: str = "") -> bool:
    """Return whether the condition `kind` has begun and has not been cleared."""
    return _read_active_message(ledger, kind, book, instrument) is not None


def _read_active_message(ledger: Ledger, kind: str, book: str, instrument: str) -> str | None:
    last_id = "(SELECT coalesce(max(rowid), 0) FROM alerts WHERE book = ?1 AND instrument = ?2 AND kind = {})"
    query = (
        f"SELECT message FROM alerts WHERE rowid = {last_id.format('?3')} AND rowid > {last_id.format('?4')}"
    )
    message: str | None = ledger.fetch_value(query, book, instrument, kind, kind + CLEARED_SUFFIX)
    return message


def _changes_condition(alert: Alert, active_message: str | None) -> bool:
    if alert.kind.endswith(CLEARED_SUFFIX):
        return active_message is not None
    if active_message is None:
        return True
    return alert.kind in FAILURE_KINDS and not has_same_reason(alert.message, active_message)


def store_alerts(ledger: Ledger, alerts: Iterable[Alert]) -> list[Alert]:
    """Store and return the alerts that are new, each as one redacted line. Call it inside a transaction.

    Callers need not track what they have raised. An alert of a condition is new if it changes the condition's
    status, or the reason of a failure. Any other is new unless a stored alert has the same date, book,
    instrument, kind and key.
    """
    new_alerts, redact = [], create_redactor()
    active_messages: dict[tuple[str, str, str], str | None] = {}
    for alert in sorted(alerts, key=lambda alert: alert.date):
        alert = alert._replace(message=format_line(redact(alert.message)))
        kind = alert.kind.removesuffix(CLEARED_SUFFIX)
        key: str | None = alert.key
        if kind in CONDITION_KINDS:
            condition = (kind, alert.book, alert.instrument)
            if condition not in active_messages:
                active_messages[condition] = _read_active_message(ledger, *condition)
            if not _changes_condition(alert, active_messages[condition]):
                continue
            active_messages[condition] = alert.message if kind == alert.kind else None
            key = None
        elif kind in _DATE_INDEPENDENT_KINDS and _has_key_on_any_date(ledger, alert):
            continue
        if _insert_alert(ledger, alert, key):
            new_alerts.append(alert)
    return new_alerts


def append_alerts(ledger: Ledger, alerts: Iterable[Alert]) -> None:
    """Store alerts without deduplication, for a caller that tracks their conditions. Use a transaction."""
    for alert in alerts:
        _insert_alert(ledger, alert, None)


def _insert_alert(ledger: Ledger, alert: Alert, key: str | None) -> bool:
    """Return whether a row was inserted. A `key` of None conflicts with no row."""
    cursor = ledger.connection.execute(
        "INSERT OR IGNORE INTO alerts (date, book, instrument, kind, message, key) VALUES (?, ?, ?, ?, ?, ?)",
        [alert.date, alert.book, alert.instrument, alert.kind, alert.message, key],
    )
    return bool(cursor.rowcount)


def _has_key_on_any_date(ledger: Ledger, alert: Alert) -> bool:
    query = "SELECT 1 FROM alerts WHERE book = ? AND instrument = ? AND kind = ? AND key = ?"
    return bool(ledger.fetch_value(query, alert.book, alert.instrument, alert.kind, alert.key))


def emit_alerts(ledger: Ledger, alerts: Iterable[Alert]) -> None:
    """Store alerts in a transaction of their own, and log those that are new."""
    with ledger.begin_transaction():
        new_alerts = store_alerts(ledger, alerts)
    log_alerts(new_alerts)


def log_alerts(alerts: Sequence[Alert]) -> None:
    """Log each alert. Many routine alerts over several days are only counted, to keep warnings visible."""
    routine_count = sum(not is_warning(alert) for alert in alerts)
    is_summarized = routine_count > _MAX_ROUTINE_LOG_LINES and alerts[0].date != alerts[-1].date
    if is_summarized:
        log.info("routine alerts", count=routine_count, first=alerts[0].date, date=alerts[-1].date)
    for alert in alerts:
        if is_warning(alert):
            log.warning(alert.message, kind=alert.kind, date=alert.date)
        elif not is_summarized:
            log.info(alert.message, kind=alert.kind, date=alert.date)


def read_alerts(ledger: Ledger, clause: str, *parameters: object) -> list[Alert]:
    """Return the alerts that the SQL `clause` selects, without their keys."""
    query = f"SELECT date, book, instrument, kind, message FROM alerts {clause}"
    return [Alert(*row) for row in ledger.fetch_all(query, *parameters)]


def get_active_alerts(ledger: Ledger) -> list[Alert]:
    """Return the alerts whose conditions have not been cleared, oldest first."""
    kinds = [
        kind + suffix
        for kind in (*CONDITION_KINDS, CYCLE_FAILED, CYCLE_STUCK)
        for suffix in ("", CLEARED_SUFFIX)
    ]
    active_alerts: dict[tuple[str, str, str], Alert] = {}
    latest_ids = "SELECT max(rowid) FROM alerts GROUP BY book, instrument, kind"
    clause = f"WHERE rowid IN ({latest_ids}) AND kind IN ({', '.join('?' * len(kinds))}) ORDER BY rowid"
    for alert in read_alerts(ledger, clause, *kinds):
        condition = (alert.book, alert.instrument, alert.kind.removesuffix(CLEARED_SUFFIX))
        if alert.kind.endswith(CLEARED_SUFFIX):
            active_alerts.pop(condition, None)
        else:
            active_alerts[condition] = alert
    return list(active_alerts.values())
