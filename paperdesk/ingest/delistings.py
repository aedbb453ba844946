"""Detecting delistings from the gaps between an instrument's bars, and valuing their final payouts."""

from typing import NamedTuple

import numpy as np

from paperdesk.adapters.base import Feed
from paperdesk.market.bars import Bars, CorporateAction
from paperdesk.market.calendar import MAX_CLOSURE_DAYS, MIN_DAY, Day, Span, TradingHours

# A series with one price a month must not be delisted between two prices.
_MONTHLY_INTERVAL_DAYS = 25
_MONTHLY_TIMEOUT_DAYS = 45
# Payouts after the last bar that total this fraction of its close are the proceeds of a liquidation.
_MIN_LIQUIDATION_FRACTION = 0.5


class ListingGap(NamedTuple):
    """A run of days without a bar that is long enough to end a listing."""

    last_bar_day: Day
    delisting_day: Day
    """The first session on which the timeout has expired."""
    next_bar_day: Day
    """The first day of the next listing, or the day after the examined days if there is none."""


def find_listing_gaps(feed: Feed, stored_bars: Bars, last_day: Day) -> list[ListingGap]:
    """Return the gaps in `stored_bars` and the feed's later bars whose delisting is due by `last_day`.

    A suspect bar counts as a bar. No bar after its `delisting_day` affects whether a gap is found.
    """
    new_bars = feed.bars.select_span(Span(int(stored_bars.days.max(initial=MIN_DAY)) + 1, last_day))
    days = np.concatenate([stored_bars.days, new_bars.days])
    if not feed.delist_after_days or not len(days):
        return []
    next_days = np.append(days[1:], last_day + 1)
    is_monthly = np.append(True, np.diff(days) >= _MONTHLY_INTERVAL_DAYS)
    due_days = days + np.maximum(feed.delist_after_days, is_monthly * _MONTHLY_TIMEOUT_DAYS)
    gaps = [
        ListingGap(int(days[row]), find_next_session(feed.hours, int(due_days[row])), int(next_days[row]))
        for row in np.flatnonzero(due_days < next_days)
    ]
    return [gap for gap in gaps if gap.delisting_day < gap.next_bar_day]


def find_next_session(hours: TradingHours, day: Day) -> Day:
    """Return the first session on or after `day`."""
    return int(min(hours.get_sessions(Span(day, day + MAX_CLOSURE_DAYS)), default=day))


def settle_listing(
    gap: ListingGap,
    last_close: float,
    source_actions: list[CorporateAction],
    stored_actions: list[CorporateAction],
    hours: TradingHours,
    span: Span,
) -> list[tuple[CorporateAction, Day]]:
    """Return the delisting and the final payouts of `gap` that are due in `span`, each with its booking day.

    A payout after the last bar is paid in addition to `last_close`, unless it is the proceeds of a
    liquidation, which replace that close. If those are reported after the delisting, the difference is booked
    as a dividend, which can be negative.
    """
    payouts = [action for action in _select_gap_actions(source_actions, gap) if action.kind == "dividend"]
    booked_actions = _select_gap_actions(stored_actions, gap)
    last_day = min(span.last, gap.next_bar_day - 1)
    delisting_day = find_next_session(hours, max(gap.delisting_day, span.first))
    bookings = []
    if not any(action.kind == "delisting" for action in booked_actions):
        if delisting_day > last_day:
            return []
        due_payouts = [payout for payout in payouts if payout.ex_day <= delisting_day]
        if _is_liquidation(last_close, due_payouts):
            final_value = _compute_final_value(last_close, due_payouts)
            booked_actions = [CorporateAction(delisting_day, "delisting", final_value)]
        else:
            booked_actions = [*due_payouts, CorporateAction(delisting_day, "delisting", last_close)]
        bookings = [(action, delisting_day) for action in booked_actions]

    booked_value = sum(action.value for action in booked_actions)
    booked_ex_days = {action.ex_day for action in booked_actions if action.kind == "dividend"}
    ex_days_by_booking_day = {
        find_next_session(hours, max(payout.ex_day, delisting_day)): payout.ex_day
        for payout in payouts
        if payout.ex_day not in booked_ex_days
    }
    for day, ex_day in ex_days_by_booking_day.items():
        final_value = _compute_final_value(last_close, [payout for payout in payouts if payout.ex_day <= day])
        if day <= last_day and (difference := round(final_value - booked_value, 8)):
            bookings.append((CorporateAction(ex_day, "dividend", difference), day))
            booked_value = final_value
    return bookings


def _select_gap_actions(actions: list[CorporateAction], gap: ListingGap) -> list[CorporateAction]:
    return sorted(action for action in actions if gap.last_bar_day < action.ex_day < gap.next_bar_day)


def _is_liquidation(last_close: float, payouts: list[CorporateAction]) -> bool:
    return sum(payout.value for payout in payouts) >= _MIN_LIQUIDATION_FRACTION * last_close


def _compute_final_value(last_close: float, payouts: list[CorporateAction]) -> float:
    """Return the total that the holder of one share receives after the last bar."""
    return sum(payout.value for payout in payouts) + (
        0 if _is_liquidation(last_close, payouts) else last_close
    )
