"""Assigning a calendar to each feed, and inferring one from past bars where none is known."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import version

import numpy as np

from paperdesk.adapters.base import Feed
from paperdesk.cache import Cache
from paperdesk.config.base import format_unknown_name
from paperdesk.config.history import ConfigVersion
from paperdesk.config.instruments import InstrumentSettings
from paperdesk.errors import InputError
from paperdesk.ledger.bars import read_bars
from paperdesk.ledger.calendars import store_next_sessions, store_upcoming_session
from paperdesk.ledger.configs import read_config_versions
from paperdesk.ledger.database import Ledger
from paperdesk.market.calendar import (
    MAX_CLOSURE_DAYS,
    MIN_DAY,
    Day,
    Days,
    Span,
    TradingHours,
    get_default_next_sessions,
    list_calendar_names,
    round_to_decades,
)

# In order of preference. Each exchange takes time to load, so only the larger ones are listed.
_CANDIDATES = (
    TradingHours(calendar="XNYS"),
    TradingHours(),
    TradingHours(starts_on_sunday=True),
    TradingHours(weekends=True),
    *(TradingHours(calendar=name) for name in ("XLON", "XETR", "XPAR", "XSWX", "XMIL", "XSTO", "XTSE")),
    *(TradingHours(calendar=name) for name in ("XTKS", "XHKG", "XSHG", "XASX", "XBOM", "BVMF", "XSAU")),
)
_HISTORY_DAYS = 365
"""A calendar is compared with the bars of this many past days."""
_MAX_MISMATCH_COUNT = 1
"""With more mismatched days than this for every candidate, the market's holidays are unknown."""
_WEEK_SAMPLE_BARS = 10


def assign_calendar(setting: str, feed: Feed, instrument: InstrumentSettings) -> Feed:
    """Return `feed` with the settings `calendar` and `lag_days`. Raise `InputError` for an unknown name."""
    hours = feed.hours
    if instrument.lag_days is not None:
        feed = replace(feed, lag_days=instrument.lag_days)
    if instrument.calendar:
        if instrument.calendar not in (known_names := list_calendar_names()):
            reason = format_unknown_name("calendar", instrument.calendar, known_names)
            raise InputError(f"{setting}.calendar: {reason}")
        # The bars of crypto and futures change until midnight, whichever sessions they have.
        until_midnight = hours.until_midnight or instrument.kind != "equity"
        hours = TradingHours(hours.zone, calendar=instrument.calendar, until_midnight=until_midnight)
        return replace(feed, hours=hours, has_implicit_holidays=False)
    if hours.calendar or hours.weekends:
        return feed
    weekdays = set(((feed.bars.days[-_WEEK_SAMPLE_BARS:] + 3) % 7).tolist())  # Monday is 0
    starts_on_sunday = 6 in weekdays and weekdays.isdisjoint({4, 5})
    return replace(feed, hours=replace(hours, starts_on_sunday=starts_on_sunday), has_implicit_holidays=True)


def list_holiday_verdicts(bar_days: Days, day: Day) -> list[bool]:
    """Return whether `day` is a holiday, in each calendar that best matches the earlier `bar_days`.

    The list is empty if no calendar matches, so that any day may be a holiday.
    """
    days = np.array([day])
    scores = [
        (int(mismatch_counts[0]), day not in sessions, hours)
        for hours, sessions, mismatch_counts in _score_candidates(bar_days[bar_days < day], days)
    ]
    best_count = min(count for count, _, _ in scores)
    if best_count > _MAX_MISMATCH_COUNT:
        return []
    best_scores = [score for score in scores if score[0] == best_count]
    if not any(hours.calendar for _, _, hours in best_scores):
        # Past holidays may have been filled in with the previous close, and the next one may not be.
        best_scores.append(scores[0])
    return [is_holiday for _, is_holiday, _ in best_scores]


def commit_next_sessions(ledger: Ledger, feeds: dict[str, Feed], span: Span) -> None:
    """Store the next session after each stored bar in `span`, where it differs from the default.

    A calendar is inferred only for the instruments of books that set `rebalance`. Call inside a transaction.
    """
    versions = read_config_versions(ledger)
    scheduled_names = _list_scheduled_instruments(versions)
    kinds = {name: table.kind for version in versions for name, table in version.settings.instruments.items()}
    for name, feed in sorted(feeds.items()):
        is_calendar_known = feed.hours.calendar or feed.hours.weekends
        if not (is_calendar_known or name in scheduled_names):
            continue
        bar_days = np.unique(
            read_bars(ledger, name, span if is_calendar_known else Span(MIN_DAY, span.last)).days
        )
        days = bar_days[bar_days >= span.first]
        if not len(days):
            continue
        if is_calendar_known:
            sessions = feed.hours.get_sessions(Span(span.first, span.last + MAX_CLOSURE_DAYS))
            next_sessions = _find_next_sessions(sessions, days)
        else:
            next_sessions = _infer_next_sessions(bar_days, days)
        rows = next_sessions != get_default_next_sessions(days, kinds[name] == "crypto")
        store_next_sessions(ledger, name, days[rows], next_sessions[rows])


def commit_upcoming_sessions(ledger: Ledger, feeds: dict[str, Feed], day: Day) -> None:
    """Store each instrument's first session after `day`, where it is known. Call inside a transaction."""
    days = np.array([day])
    for name, feed in feeds.items():
        if feed.hours.calendar or feed.hours.weekends:
            sessions = _find_next_sessions(feed.hours.get_sessions(Span(day, day + MAX_CLOSURE_DAYS)), days)
        elif ledger.kind == "replay":
            # Inferring a calendar would slow down every replay, and its source may have later bars.
            sessions = feed.bars.days[feed.bars.days > day]
        else:
            bar_days = np.unique(read_bars(ledger, name, Span(day - _HISTORY_DAYS, day)).days)
            sessions = _infer_next_sessions(bar_days, days) if len(bar_days) else bar_days
        if len(sessions):
            store_upcoming_session(ledger, name, day, int(sessions[0]))


def _list_scheduled_instruments(versions: list[ConfigVersion]) -> set[str]:
    return {
        name
        for version in versions
        for book_name, book in version.settings.books.items()
        if book.rebalance
        for name in version.settings.get_instruments(book_name)
    }


def _infer_next_sessions(bar_days: Days, days: Days) -> Days:
    """Return the session after each of `days`, in the calendar that best matches the bars up to that day."""
    next_sessions = np.zeros_like(days)
    best_counts = np.full(len(days), np.inf)
    for _, sessions, mismatch_counts in _score_candidates(bar_days, days):
        next_sessions = np.where(
            mismatch_counts < best_counts, _find_next_sessions(sessions, days), next_sessions
        )
        best_counts = np.minimum(best_counts, mismatch_counts)
        if not best_counts.any():
            break
    return next_sessions


def _find_next_sessions(sessions: Days, days: Days) -> Days:
    """Return the first session after each of `days`, or the next day if none is within a closure's length."""
    padded_sessions = np.append(sessions, days[-1] + MAX_CLOSURE_DAYS + 1)
    next_sessions = padded_sessions[sessions.searchsorted(days, side="right")]
    return np.where(next_sessions - days <= MAX_CLOSURE_DAYS, next_sessions, days + 1)


def _score_candidates(bar_days: Days, days: Days) -> Iterator[tuple[TradingHours, Days, Days]]:
    """Yield each candidate, its sessions, and its number of mismatches in the year up to each of `days`.

    A mismatch is a session without a bar or a bar without a session, between the first and the last bar.
    """
    first_day = max(int(bar_days[0]), int(days[0]) - _HISTORY_DAYS)
    decades = round_to_decades(Span(first_day, int(days[-1]) + MAX_CLOSURE_DAYS))
    for hours in _CANDIDATES:
        sessions = _read_sessions(hours, decades)
        compared_sessions = sessions[(sessions >= first_day) & (sessions <= bar_days[-1])]
        mismatches = np.setxor1d(compared_sessions, bar_days[bar_days >= first_day])
        counts = mismatches.searchsorted(days, side="right") - mismatches.searchsorted(days - _HISTORY_DAYS)
        yield hours, sessions, counts


@cache
def _read_sessions(hours: TradingHours, span: Span) -> Days:
    """Return the sessions in `span`. The disk cache saves importing pandas and building the calendar."""
    disk_cache = Cache.open_default(partial(version, "exchange_calendars"))
    key = f"sessions {hours} {span}"
    if stored := disk_cache.read_entry(key):
        return np.frombuffer(stored, np.int64)
    sessions = hours.get_sessions(span)
    disk_cache.write_entry(key, sessions.tobytes())
    return sessions
