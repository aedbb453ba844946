"""Comparing a source's dividends and splits with the stored ones: new, late, redated and revised actions."""

import math

import numpy as np

from paperdesk.ledger.inputs import RecentInputs
from paperdesk.market.bars import Bars, CorporateAction
from paperdesk.market.calendar import MIN_DAY, Day, Span

# An action whose ex-date moves by at most this many days is the same action.
_MAX_EX_DATE_SHIFT_DAYS = 7
# Converted and implied dividends vary slightly between downloads.
_VALUE_TOLERANCE = 0.05
_MAX_CLOSURE_DAYS = 15


def find_new_actions(
    actions: list[CorporateAction], source_bars: Bars, recent: RecentInputs
) -> list[CorporateAction]:
    """Return the source's `actions` that the ledger lacks, however late they are.

    An action is not new if it replaces a stored one, or if the stored prices were adjusted for it.
    """
    if not recent.bars:
        return actions
    first_day = _get_first_bookable_day(source_bars, recent)
    stored_keys = {(action.ex_day, action.kind) for action in recent.actions}
    source_keys = {(action.ex_day, action.kind) for action in actions}
    unstored_actions = [action for action in actions if (action.ex_day, action.kind) not in stored_keys]
    for ex_day, kind in sorted(stored_keys - source_keys):
        # A step in the adjusted close can have been stored as the other kind of action.
        replacements = [
            action
            for action in unstored_actions
            if kind != "delisting"
            and abs(action.ex_day - ex_day) <= (_MAX_EX_DATE_SHIFT_DAYS if action.kind == kind else 0)
        ]
        if replacements:
            unstored_actions.remove(min(replacements, key=lambda action: abs(action.ex_day - ex_day)))
    return [
        action
        for action in unstored_actions
        if action.ex_day >= first_day and not _is_in_stored_prices(action, source_bars, recent)
    ]


def find_revised_actions(
    actions: list[CorporateAction], recent: RecentInputs
) -> list[tuple[CorporateAction, float]]:
    """Return each of `actions` on a recent stored bar whose value has changed, with its stored value."""
    stored_values = {(action.ex_day, action.kind): action.value for action in recent.actions}
    recent_days = set(recent.bars.days.tolist())
    return [
        (action, stored_value)
        for action in actions
        if action.ex_day in recent_days
        and (stored_value := stored_values.get((action.ex_day, action.kind)))
        and not math.isclose(action.value, stored_value, rel_tol=_VALUE_TOLERANCE)
    ]


def _get_first_bookable_day(source_bars: Bars, recent: RecentInputs) -> Day:
    """Return the earliest ex-date on which a book can have held the current listing."""
    last_bar_day = max(recent.bars.days[-1], source_bars.days.max(initial=MIN_DAY))
    # After a relisting, the source's history can be that of another company.
    delisting_days = [
        action.ex_day
        for action in recent.actions
        if action.kind == "delisting" and action.ex_day < last_bar_day
    ]
    # A recent action also matters before the first traded day, because it corrects the total return index.
    first_recent_day = int(recent.bars.days[0])
    return max([min(recent.first_traded_day or first_recent_day, first_recent_day), *delisting_days])


def _is_in_stored_prices(action: CorporateAction, source_bars: Bars, recent: RecentInputs) -> bool:
    """Return whether the stored return over the ex-date exceeds the source's by about the action's size.

    That is so after a change from a source of adjusted prices to one that lists its actions.
    """
    if action.ex_day > recent.bars.days[-1]:
        return False
    stored_bars = recent.read_bars(Span(action.ex_day - _MAX_CLOSURE_DAYS, action.ex_day + _MAX_CLOSURE_DAYS))
    days, stored_rows, source_rows = np.intersect1d(stored_bars.days, source_bars.days, return_indices=True)
    row = int(days.searchsorted(action.ex_day))
    if not 0 < row < len(days):
        return False
    stored_closes = stored_bars["close"][stored_rows[row - 1 : row + 1]]
    source_closes = source_bars["close"][source_rows[row - 1 : row + 1]]
    excess_return = np.diff(np.log(stored_closes / source_closes))[0]
    size = math.log(action.value if action.kind == "split" else 1 + action.value / source_closes[1])
    # If the next bars return to the source's unadjusted level, the action must be booked to offset that.
    latest_closes = source_bars.select_span(Span(*recent.bars.days[[-1, -1]]))["close"]
    level_errors = np.abs(np.log(latest_closes / recent.bars["close"][-1]))
    return bool(max([abs(excess_return - size), *level_errors]) < abs(size) / 2)
