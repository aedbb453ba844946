"""The health of a desk, which the dashboard, `status`, `/healthz` and `/metrics` all take from here."""

from datetime import UTC, datetime, time, timedelta
from typing import Any, Literal, NamedTuple

import numpy as np

from paperdesk.config.settings import DaemonSettings
from paperdesk.ledger.configs import read_settings
from paperdesk.ledger.hashing import get_day_hash
from paperdesk.ledger.monitoring import read_delivery_cursors, read_heartbeat
from paperdesk.ledger.queries import read_stage_dates
from paperdesk.market.alerts import CYCLE_FAILED, CYCLE_STUCK
from paperdesk.market.calendar import MIN_DAY, format_day, to_date, to_day
from paperdesk.monitor.liveness import DaemonState, read_daemon_state
from paperdesk.monitor.snapshot import LedgerSnapshot
from paperdesk.monitor.tables import format_count

_NOON = time(12, tzinfo=UTC)

_ALERT_KINDS_BY_STAGE = frozendict(
    {
        "Scheduler": (CYCLE_FAILED, CYCLE_STUCK, "config-held", "config-refused"),
        "Data": ("missing-bar", "source-failed", "stale", "suspect-bar"),
        "Models": ("dead-worker", "model-failed"),
        "Strategies": ("strategy-failed",),
        "Risk and fills": ("drawdown", "halt"),
    }
)


class StageHealth(NamedTuple):
    name: str
    """Also the `stage` label of the Prometheus metric `paperdesk_stage_ok`."""
    is_ok: bool
    detail: str


HealthStatus = Literal["ok", "degraded", "failing", "behind", "stopped"]


class Health(NamedTuple):
    status: HealthStatus
    """The most severe that applies. A `degraded` desk trades, although one of its stages is failing."""
    description: str
    """The status as a short sentence, or empty if it is `ok`."""
    overdue_date: str | None
    stages: list[StageHealth]

    @property
    def is_trading(self) -> bool:
        return is_trading_status(self.status)


def is_trading_status(status: HealthStatus) -> bool:
    """Return whether `status` exits 0 and `/healthz` answers 200."""
    return status in ("ok", "degraded")


def get_health(snapshot: LedgerSnapshot) -> Health:
    """A replay is always `ok`, and has no stages for the scheduler and the notification channels."""
    ledger = snapshot.ledger
    if ledger.kind == "replay":
        return Health("ok", "", None, _check_pipeline(snapshot, None))
    path = ledger.path
    daemon_state = read_daemon_state(path.parent) if path and snapshot.has_schedule else "none"
    overdue_date = _get_overdue_date(snapshot) if snapshot.has_schedule else None
    stages = [
        _check_scheduler(snapshot, daemon_state, overdue_date),
        *_check_pipeline(snapshot, overdue_date),
        *_check_channels(snapshot),
    ]
    overdue_note = f": {overdue_date} is overdue" if overdue_date else ""
    if daemon_state == "stopped":
        return Health("stopped", f"Not running{overdue_note}", overdue_date, stages)
    if overdue_date:
        return Health("behind", f"Behind{overdue_note}", overdue_date, stages)
    if any(alert.kind in (CYCLE_FAILED, CYCLE_STUCK) for alert in snapshot.active_alerts):
        return Health("failing", "Failing: the last cycle did not complete", None, stages)
    if failing_names := [stage.name for stage in stages if not stage.is_ok]:
        return Health("degraded", f"Degraded: {', '.join(failing_names)}", None, stages)
    return Health("ok", "", None, stages)


def _get_overdue_date(snapshot: LedgerSnapshot) -> str | None:
    """Return the next trading date if it is overdue, and otherwise None.

    A date is overdue once a `stale` alert waits for it, or from noon UTC on the following day plus
    `daemon.settle_minutes`.
    """
    ledger = snapshot.ledger
    if stale_dates := [alert.date for alert in snapshot.active_alerts if alert.kind == "stale"]:
        return min(stale_dates)
    heartbeat = read_heartbeat(ledger)
    # The heartbeat skips the days that may be holidays. A day with a withheld bar is not one.
    has_suspect_bar = any(alert.kind == "suspect-bar" for alert in snapshot.active_alerts)
    settings = read_settings(ledger, snapshot.last_processed_day + 1)
    first_unprocessed_day = max(snapshot.last_processed_day + 1, to_day(str(settings.start)))
    if heartbeat and not has_suspect_bar and to_day(heartbeat.next_day) >= first_unprocessed_day:
        day = to_day(heartbeat.next_day)
    elif any(instrument.kind == "crypto" for instrument in settings.instruments.values()):
        day = first_unprocessed_day
    else:
        # Only the daemon loads market calendars, so assume that the next weekday may be a holiday.
        day = int(np.busday_offset(format_day(first_unprocessed_day), 1, "forward").astype(np.int64))
    delay = timedelta(minutes=(heartbeat or DaemonSettings()).settle_minutes)
    deadline = datetime.combine(to_date(day + 1), _NOON) + delay
    return format_day(day) if snapshot.now > deadline else None


def get_health_summary(snapshot: LedgerSnapshot) -> dict[str, Any]:
    """Return the body of `/healthz`. An open page polls it and reloads when it changes."""
    health = get_health(snapshot)
    return {
        "status": health.status,
        "description": health.description,
        "last_day": snapshot.last_date,
        "overdue_day": health.overdue_date,
        "open_alerts": len(snapshot.active_alerts),
    }


def _check_stage(snapshot: LedgerSnapshot, name: str, detail: str, is_ok: bool = True) -> StageHealth:
    """Mark a stage as failing if it has active alerts. The detail lists problems first."""
    alert_kinds = _ALERT_KINDS_BY_STAGE.get(name, ())
    messages = [alert.message for alert in snapshot.active_alerts if alert.kind in alert_kinds]
    details = [*messages, detail] if is_ok else [detail, *messages]
    return StageHealth(name, is_ok and not messages, "; ".join(details))


def _check_pipeline(snapshot: LedgerSnapshot, overdue_date: str | None) -> list[StageHealth]:
    ledger = snapshot.ledger
    dates = read_stage_dates(ledger)
    last_stored_day = ledger.get_last_day("sealed") or MIN_DAY
    details = {
        "Data": f"stored through {format_day(last_stored_day)}",
        "Models": f"signals through {dates.signal}" if dates.signal else "no signals",
        "Strategies": f"last target on {dates.target}" if dates.target else "no target yet",
        "Risk and fills": f"last fill on {dates.fill}" if dates.fill else "no fill yet",
        "Ledger": f"processed through {dates.hash}" if dates.hash else "no day processed yet",
    }
    if dates.fit:
        details["Models"] += f", last fit {dates.fit}"
    if day_hash := get_day_hash(ledger, snapshot.last_processed_day):
        details["Ledger"] += f", hash {day_hash}"
    if MIN_DAY < snapshot.last_processed_day < last_stored_day:
        backlog = format_count(last_stored_day - snapshot.last_processed_day, "stored day")
        details["Ledger"] += f"; {backlog} to process"
    if overdue_date:
        details["Data"] = f"{overdue_date} is overdue; {details['Data']}"
    return [
        _check_stage(snapshot, name, detail, is_ok=not (overdue_date and name == "Data"))
        for name, detail in details.items()
    ]


def _check_scheduler(
    snapshot: LedgerSnapshot, daemon_state: DaemonState, overdue_date: str | None
) -> StageHealth:
    """The scheduler is at fault for an overdue day only if its next cycle is also past due."""
    detail = "no cycle has finished"
    if heartbeat := read_heartbeat(snapshot.ledger):
        detail = f"last cycle {heartbeat.cycled_at}, next due {heartbeat.due}"
    if daemon_state == "stopped":
        return _check_stage(snapshot, "Scheduler", f"Not running; {detail}", is_ok=False)
    if daemon_state == "none" and snapshot.has_schedule:
        detail = f"no daemon, so `run --once` has to be scheduled; {detail}"
    is_late = bool(overdue_date) and not (heartbeat and snapshot.now < datetime.fromisoformat(heartbeat.due))
    return _check_stage(snapshot, "Scheduler", detail, is_ok=not is_late)


def _check_channels(snapshot: LedgerSnapshot) -> list[StageHealth]:
    heartbeat = read_heartbeat(snapshot.ledger)
    cursors = read_delivery_cursors(snapshot.ledger)
    stages = []
    for channel in heartbeat.channels.split() if heartbeat else []:
        if cursor := cursors.get(channel):
            detail = f"last sent {cursor.sent_at}" if cursor.sent_at else "nothing sent yet"
            if cursor.failing_since:
                detail = f"failing since {cursor.failing_since}"
            stages.append(StageHealth(f"Alerts to {cursor.service}", not cursor.failing_since, detail))
    return stages or [StageHealth("Alerts", True, "no channel is set")]
