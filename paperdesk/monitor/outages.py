"""Selecting the alerts that only report a later stage of an outage, so that each outage is sent once."""

from collections.abc import Collection, Iterator

from paperdesk.ledger.alerts import read_alerts
from paperdesk.ledger.database import Ledger
from paperdesk.market.alerts import CLEARED_SUFFIX, CYCLE_FAILED, Alert, describe_late_bars, has_same_reason

_OUTAGE_KINDS = (CYCLE_FAILED, "missed-day", "missing-bar", "revised", "source-failed", "stale")


def read_redundant_alerts(ledger: Ledger, muted_kinds: Collection[str]) -> set[Alert]:
    """Return the stored alerts that follow from an outage whose first alert is not in `muted_kinds`.

    The ledger keeps every stage, because health reports the current one.
    """
    kinds = [kind + suffix for kind in _OUTAGE_KINDS for suffix in ("", CLEARED_SUFFIX)]
    alerts = read_alerts(ledger, f"WHERE kind IN ({', '.join('?' * len(kinds))}) ORDER BY rowid", *kinds)
    return set(_generate_redundant_alerts([alert for alert in alerts if alert.kind not in muted_kinds]))


def _generate_redundant_alerts(alerts: list[Alert]) -> Iterator[Alert]:
    # Conditions are keyed by kind and instrument.
    active_alerts: dict[tuple[str, str], Alert] = {}
    unsent_conditions: set[tuple[str, str]] = set()
    gap_dates: dict[str, str] = {}
    last_stale_date = ""
    for alert in alerts:
        kind = alert.kind.removesuffix(CLEARED_SUFFIX)
        condition = (kind, alert.instrument)
        if kind == "stale":
            last_stale_date = max(last_stale_date, alert.date)
        if kind != alert.kind:
            active_alerts.pop(condition, None)
            if condition in unsent_conditions:
                unsent_conditions.remove(condition)
                yield alert
            continue
        cycle_failure = active_alerts.get((CYCLE_FAILED, ""))
        source_failure = active_alerts.get(("source-failed", ""))
        active_alerts[condition] = alert
        if kind == "source-failed" and cycle_failure and _has_same_cause(alert, cycle_failure):
            # The outage continues, so the clearing of `source-failed` replaces that of `cycle-failed`.
            unsent_conditions.add((CYCLE_FAILED, ""))
            yield alert
        elif kind == "missed-day" and (cycle_failure or alert.date <= last_stale_date):
            unsent_conditions.add(condition)
            yield alert
        elif kind == "missing-bar" and source_failure and _lists_instrument(source_failure, alert.instrument):
            gap_dates[alert.instrument] = alert.date
            unsent_conditions.add(condition)
            yield alert
        elif kind == "revised" and alert.instrument in gap_dates:
            if describe_late_bars(gap_dates[alert.instrument]) in alert.message:
                yield alert
        elif kind == CYCLE_FAILED:
            unsent_conditions.discard(condition)


def _has_same_cause(source_failure: Alert, cycle_failure: Alert) -> bool:
    """Compare the reasons, which follow the first colon. That of `cycle_failure` is followed by its time."""
    cycle_reason = cycle_failure.message.partition(": ")[2].rpartition(" (")[0]
    return has_same_reason(source_failure.message.partition(": ")[2], cycle_reason)


def _lists_instrument(source_failure: Alert, name: str) -> bool:
    """Return whether `source_failure` reports that the desk continues without a source for `name`."""
    names = source_failure.message.partition("without a source for ")[2].partition(": ")[0]
    return name in names.split(", ") or names.endswith(" and others")
