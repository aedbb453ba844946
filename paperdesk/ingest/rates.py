"""Validation of cash rates, which are in percent per year and can be zero or negative."""

from typing import NamedTuple

import numpy as np

from paperdesk.errors import InputError
from paperdesk.ingest.suspects import CONFIRMING_BARS, compute_ratio, match_unit_ratio
from paperdesk.market.alerts import CLEARED_SUFFIX, Alert
from paperdesk.market.bars import Bars
from paperdesk.market.calendar import MIN_DAY, Day, Span, format_day

# The largest constant `cash_rate`. It limits the first rate, which has no predecessor.
_MAX_FIRST_RATE = 100
# Near zero, a rate changes by large factors, so a jump is also a change of more than this many points.
_MIN_JUMP_POINTS = 2
_MIN_JUMP_RATIO = 8
_MAX_CHANGE_POINTS = 25
# Over a longer interval, a real rate can change by any factor.
_MAX_COMPARED_DAYS = 35


class SuspectRate(NamedTuple):
    day: Day
    reason: str
    run_length: int
    """The number of consecutive withheld rates that end with this one."""


def validate_rates(rates: Bars, last_stored: tuple[Day, float] | None) -> tuple[Bars, list[SuspectRate]]:
    """Return the valid rates and the withheld ones. Rates older than `last_stored` are dropped.

    As with bars, a jump is valid from its third value, unless it is near a power of ten of at least 100.
    """
    if last_stored:
        rates = rates.take_rows(
            slice(max(int(rates.days.searchsorted(last_stored[0], "right")) - 1, 0), None)
        )
    values = rates["close"]
    valid_rate = last_stored[1] if last_stored else None
    if not rates or (
        abs(values[0]) <= _MAX_FIRST_RATE
        and np.abs(np.diff(values, prepend=values[0] if valid_rate is None else valid_rate)).max()
        <= _MIN_JUMP_POINTS
    ):
        return rates, []

    suspects = []
    run_length = 0
    is_unit_change = False
    previous_day = last_stored[0] if last_stored else int(rates.days[0])
    for day, rate in zip(rates.days.tolist(), values.tolist(), strict=True):
        is_recent = day - previous_day <= _MAX_COMPARED_DAYS
        previous_day = day
        if valid_rate is None:
            is_suspect = abs(rate) > _MAX_FIRST_RATE
            reason = f"{rate:g}% is above the limit of {_MAX_FIRST_RATE}%"
        else:
            change = abs(rate - valid_rate)
            ratio = compute_ratio(abs(rate), abs(valid_rate)) if rate and valid_rate else 1
            is_jump = change > _MAX_CHANGE_POINTS or (
                is_recent and change > _MIN_JUMP_POINTS and ratio > _MIN_JUMP_RATIO
            )
            if not run_length:
                is_unit_change = match_unit_ratio(ratio) is not None or abs(rate) > _MAX_FIRST_RATE
            is_suspect = is_jump and (is_unit_change or run_length + 1 < CONFIRMING_BARS)
            reason = f"{rate:g}% follows {valid_rate:g}%" + (
                ", as if in another unit" if is_unit_change else ""
            )
        run_length = run_length + 1 if is_suspect else 0
        if is_suspect:
            suspects.append(SuspectRate(day, reason, run_length))
        else:
            valid_rate = rate
    return rates.take_rows(~np.isin(rates.days, [suspect.day for suspect in suspects])), suspects


def check_rates_for_replay(suspects: list[SuspectRate], span: Span) -> None:
    """Raise `InputError` if a rate in `span` is withheld although it persists."""
    for index, suspect in enumerate(suspects):
        if suspect.run_length >= CONFIRMING_BARS and span.first <= suspect.day <= span.last:
            first_suspect = suspects[index + 1 - suspect.run_length]
            raise InputError(
                f"cash_rate: on {format_day(first_suspect.day)}, {first_suspect.reason}; "
                "convert the source's rates to percent per year, or set a constant `cash_rate`"
            )


def build_rate_alerts(valid_rates: Bars, suspects: list[SuspectRate], span: Span) -> list[Alert]:
    """Return an alert for each withheld rate in `span` and for each valid rate that ends a run of them.

    A rate that is published late, and that no valid rate has superseded, counts as part of `span`.
    """
    first_day = int(valid_rates.days[valid_rates.days <= span.first].max(initial=MIN_DAY))
    valid_days = valid_rates.select_span(Span(first_day, span.last)).days
    alerts = []
    # The source may have replaced a withheld rate, so the latest valid rate also ends a run.
    resumed_rows = {int(valid_days.searchsorted(suspect.day)) for suspect in suspects} or {
        len(valid_days) - 1
    }
    for day, reason, _ in suspects:
        if first_day <= day <= span.last:
            message = (
                f"cash_rate: the rate of {format_day(day)} is withheld: {reason}; the last valid rate applies"
            )
            alerts.append(Alert(format_day(day), "", "", "suspect-bar", message))
    for day in valid_days[[row for row in sorted(resumed_rows) if 0 <= row < len(valid_days)]].tolist():
        message = f"cash_rate: the rate of {format_day(day)} is valid"
        alerts.append(Alert(format_day(day), "", "", "suspect-bar" + CLEARED_SUFFIX, message))
    return alerts
