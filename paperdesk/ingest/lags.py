"""Storing a price that is published after its day was stored, such as a mutual fund's.

The desk does not wait for an instrument that has `lag_days`. Its newest price becomes the bar of the next
session that is stored, so stored days stay unchanged and no decision sees a price before its publication.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from paperdesk.adapters.base import Feed
from paperdesk.ledger.inputs import InputBatch, RecentInputs
from paperdesk.market.bars import Bars
from paperdesk.market.calendar import MIN_DAY, Day, Span


class LaggedBar(NamedTuple):
    day: Day
    """The day under which the bar is stored."""
    price_day: Day


def find_lagged_bar(feed: Feed, recent: RecentInputs, span: Span) -> LaggedBar | None:
    """Return the newest unstored bar before `span`, unless the first session in `span` has its own bar."""
    if not feed.lag_days or span.first == MIN_DAY:
        return None
    sessions = feed.hours.get_sessions(span)
    if not len(sessions):
        return None
    last_stored_day = int(recent.bars.days.max(initial=MIN_DAY))
    new_days = feed.bars.select_span(Span(last_stored_day + 1, int(sessions[0]))).days
    if not len(new_days) or new_days[-1] >= span.first:
        return None
    return LaggedBar(int(sessions[0]), int(new_days[-1]))


def ignore_skipped_bars(feed: Feed, recent: RecentInputs) -> RecentInputs:
    """Return `recent` such that a lagged price that is not stored, or not yet, is no revision."""
    if not feed.lag_days:
        return recent
    skipped_days = np.setdiff1d(feed.bars.days, recent.bars.days).tolist()
    return replace(recent, revised=recent.revised | {(day, "") for day in skipped_days})


def move_lagged_bar(batch: InputBatch, lagged_bar: LaggedBar, first_day: Day) -> bool:
    """Move `lagged_bar` and its corporate actions to the bar's `day`. Return False if it is withheld.

    `batch` starts at the bar's `price_day`, and the days before `first_day` are already stored.
    """
    day, price_day = lagged_bar
    batch.missing_bars = [missing_day for missing_day in batch.missing_bars if missing_day >= first_day]
    if price_day not in batch.bars.days:
        return False
    batch.bars = _replace_days(batch.bars, {price_day: day})
    batch.missing_bars = [missing_day for missing_day in batch.missing_bars if missing_day != day]
    # The ex-date moves too, because the shares that were bought at the previous price are entitled.
    batch.actions = [
        (action._replace(ex_day=day) if action.ex_day == price_day else action, max(booking_day, day))
        for action, booking_day in batch.actions
    ]
    return True


def restore_price_days(recent: RecentInputs, price_days: Mapping[Day, Day]) -> RecentInputs:
    """Return `recent` with the dates that the source has. `price_days` has those of the lagged bars."""
    if not price_days:
        return recent
    return replace(
        recent,
        bars=_replace_days(recent.bars, price_days),
        actions=[
            action._replace(ex_day=price_days.get(action.ex_day, action.ex_day)) for action in recent.actions
        ],
    )


def _replace_days(bars: Bars, new_days: Mapping[Day, Day]) -> Bars:
    return Bars(np.array([new_days.get(day, day) for day in bars.days.tolist()], np.int64), bars.columns)
