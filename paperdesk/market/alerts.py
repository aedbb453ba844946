"""Alerts and their kinds."""

import re
from typing import NamedTuple

CLEARED_SUFFIX = "-cleared"
"""Appended to a condition's kind in the alert that ends the condition."""


class Alert(NamedTuple):
    date: str
    book: str
    instrument: str
    kind: str
    message: str
    key: str = ""
    """Distinguishes alerts of one date, book, instrument and kind."""

    def to_dict(self) -> dict[str, str]:
        """Return the public fields, which exclude `key`."""
        return {name: value for name, value in self._asdict().items() if name != "key"}


CYCLE_FAILED = "cycle-failed"
CYCLE_STUCK = "cycle-stuck"

ROUTINE_KINDS = ("agent-switch", "illiquid", "limit", "regime", "roll")


def is_warning(alert: Alert) -> bool:
    return alert.kind not in ROUTINE_KINDS and not alert.kind.endswith(CLEARED_SUFFIX)


CONDITION_KINDS = frozenset(
    {
        "config-held",
        "config-refused",
        "dead-worker",
        "drawdown",
        "halt",
        "illiquid",
        "leverage",
        "limit",
        "missed-day",
        "missing-bar",
        "model-failed",
        "regime",
        "source-failed",
        "stale",
        "strategy-failed",
        "suspect-bar",
    }
)
"""The kinds that report a condition, which is active until an alert of that kind plus `CLEARED_SUFFIX`."""

FAILURE_KINDS = frozenset({"config-refused", "model-failed", "source-failed", "strategy-failed"})
"""The conditions that are raised again, while they are active, when their reason changes."""

# Dates, times, prices and addresses vary between occurrences of one failure. Status codes and lines do not.
_VARYING_NUMBER = re.compile(r"(HTTP \d{3}|line \d+)|0x[0-9a-f]+|[-+]?\d[\d.,]*")


def has_same_reason(message: str, other_message: str) -> bool:
    """Return whether two messages describe the same failure."""
    return _VARYING_NUMBER.sub(r"\1", message) == _VARYING_NUMBER.sub(r"\1", other_message)


def describe_late_bars(first_date: str) -> str:
    """Return the phrase that identifies a `revised` alert about bars that the ledger has as missing."""
    return f"from {first_date} arrived after their days were decided"
