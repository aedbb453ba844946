"""Determining which days have closed, which bars are overdue, and when the next cycle is due."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, time, timedelta
from functools import cached_property

import numpy as np

from paperdesk.adapters.base import Feed
from paperdesk.config.settings import DaemonSettings
from paperdesk.ingest.calendars import list_holiday_verdicts
from paperdesk.ingest.clock import limit_to_source_time
from paperdesk.ingest.fetch import FetchResult
from paperdesk.logs import log
from paperdesk.market.alerts import CLEARED_SUFFIX, Alert
from paperdesk.market.calendar import (
    MAX_CLOSURE_DAYS,
    MIN_DAY,
    Day,
    Span,
    TradingHours,
    format_day,
    to_date,
    to_day,
)

_LIVE_WINDOW = timedelta(hours=12)
_LIVE_CUTOFF_TIME = time(13, tzinfo=UTC)  # before the New York open in every season
_OVERDUE_TIME = time(12, tzinfo=UTC)  # `status` shows the desk as behind soon afterwards
_BLANK_CLOSE_TIMEOUT = timedelta(hours=3)


@dataclass(frozen=True)
class Schedule:
    """Compares one fetch result with its markets' calendars at the time `now`."""

    fetch_result: FetchResult
    now: datetime
    daemon: DaemonSettings
    stale_names: Collection[str] = field(default=(), kw_only=True)
    """The instruments whose `stale` alert an earlier cycle raised and did not clear."""

    @cached_property
    def verified_time(self) -> datetime:
        """`now`, or the sources' time if the system clock is ahead of it."""
        return limit_to_source_time(self.now, self._feeds.values())

    @cached_property
    def last_closed_day(self) -> Day:
        """The latest day on which every market has closed and settled."""
        return self._get_last_closed_day(self.verified_time)

    @cached_property
    def last_bar_day(self) -> Day:
        """The day of the latest finished bar. The desk never passes it, so it stops if all sources do."""
        last_days = [MIN_DAY]
        for name, feed in self.fetch_result.traded_feeds.items():
            for day in feed.bars.select_span(Span(MIN_DAY, self.last_closed_day)).days[-1:].tolist():
                # A lagged price that is on schedule counts as the bar of the day on which it is due.
                is_lagged = feed.lag_days and not self._is_grace_expired(name, day)
                last_days.append(min(_get_due_day(feed, day), self.last_closed_day) if is_lagged else day)
        return max(last_days)

    def get_first_decision_day(self, timestamp: datetime) -> Day:
        """Return the first unstored day whose decision is due after `timestamp`."""
        if self.verified_time < self.now:
            timestamp = min(timestamp, self.verified_time)
        return max(self._get_last_closed_day(timestamp) + 1, self._first_unstored_day)

    def get_first_live_day(self) -> Day:
        """Return the first day whose decision counts as live: its next open cannot have passed."""
        day = self.last_closed_day
        return day if self.verified_time <= self._get_deadline(day, _LIVE_CUTOFF_TIME) else day + 1

    def get_next_trading_day(self, after: Day) -> Day:
        """Return the first session after `after`, skipping closed days whose bars may never be due."""
        day = self._get_next_session(after)
        while day <= self.last_closed_day:
            names = [name for name in self._feeds if self._list_missing_days(name, Span(day, day))]
            if not names or any(self._is_bar_required(name, day) for name in names):
                break
            day = self._get_next_session(day)
        return day

    def get_next_ready_time(self, after: Day) -> datetime:
        """Return the time at which the first session after the day `after` has closed and settled."""
        settle_delay = timedelta(minutes=self.daemon.settle_minutes)
        return self._get_close_time(self._get_next_session(after)) + settle_delay

    def find_last_storable_day(
        self, spans: Mapping[str, Span], suspect_days: Mapping[str, Day | None], until: Day | None
    ) -> Day:
        """Return the last day before any missing or suspect bar for which the desk still waits."""
        last_day = self.last_bar_day if until is None else min(self.last_bar_day, until)
        for name, days in spans.items():
            if awaited_day := suspect_days[name]:
                awaited_day = None if self._is_grace_expired(name, awaited_day) else awaited_day
            else:
                awaited_day = self._find_awaited_day(name, Span(days.first, min(days.last, last_day)))
            if awaited_day and awaited_day <= last_day:
                log.info("waiting for a bar", instrument=name, date=format_day(awaited_day))
                last_day = awaited_day - 1
        return last_day

    def list_excused_days(self, name: str, span: Span) -> list[Day]:
        """Return the sessions after the latest bar that are no gap yet: possible holidays, or lagged bars."""
        days = self._list_missing_days(name, span)
        return days if days and not self._is_grace_expired(name, days[0]) else []

    def build_stale_alerts(self, spans: Mapping[str, Span], through: Day, last_day: Day) -> list[Alert]:
        """Return the changes of each instrument's `stale` condition, once `through` is stored.

        It begins when an overdue bar delays the desk, and ends when a bar arrives.
        """
        overdue_days = {name: self._find_overdue_day(name, days) for name, days in spans.items()}
        alerts = []
        for name, day in overdue_days.items():
            if day and day <= last_day and (day > through or self._feeds[name].lag_days):
                message = f"{name}: the bar of {format_day(day)} is overdue; {self._get_cause(name, day)}"
                alerts.append(Alert(format_day(day), "", name, "stale", message))
        for name in self.stale_names:
            if not overdue_days.get(name):
                message = f"{name or 'the desk'}: no bar is overdue any more"
                alerts.append(Alert(format_day(through), "", name, "stale" + CLEARED_SUFFIX, message))
        return alerts

    @cached_property
    def _feeds(self) -> dict[str, Feed]:
        """The feeds without those that are delisted and have no later bar, unless that would leave none."""
        feeds, recent = self.fetch_result.feeds, self.fetch_result.recent
        return {
            name: feed
            for name, feed in feeds.items()
            if not recent[name].is_delisted
            or feed.bars.days.max(initial=MIN_DAY) > recent[name].bars.days[-1]
        } or feeds

    @cached_property
    def _latest_bar_days(self) -> dict[TradingHours, set[Day]]:
        """The days of the last two bars of each instrument, by market."""
        days: dict[TradingHours, set[Day]] = {}
        for feed in self._feeds.values():
            days.setdefault(feed.hours, set()).update(feed.bars.days[-2:].tolist())
        return days

    @property
    def _first_unstored_day(self) -> Day:
        return MIN_DAY if self.fetch_result.last_input_day is None else self.fetch_result.last_input_day + 1

    def _get_close_time(self, day: Day) -> datetime:
        """Return the last close among the markets that trade on `day`. A bar overrides a listed holiday."""
        open_markets = [
            hours
            for hours, bar_days in self._latest_bar_days.items()
            if day in bar_days or len(hours.get_sessions(Span(day, day)))
        ]
        return max(hours.get_close_time(day) for hours in open_markets or self._latest_bar_days)

    def _get_last_closed_day(self, timestamp: datetime) -> Day:
        settled_time = timestamp - timedelta(minutes=self.daemon.settle_minutes)
        day = to_day(settled_time.astimezone(UTC).date()) - 2  # It has ended in every time zone.
        while self._get_close_time(day + 1) <= settled_time:
            day += 1
        return day

    def _get_next_session(self, after: Day) -> Day:
        span = Span(after + 1, after + MAX_CLOSURE_DAYS)
        markets = {feed.hours for name, feed in self._feeds.items() if name not in self.fetch_result.pairs}
        sessions = (day for hours in markets for day in hours.get_sessions(span).tolist())
        return min(sessions, default=after + 1)

    def _get_deadline(self, day: Day, cutoff_time: time) -> datetime:
        """Return the end of the live window of `day`, or `cutoff_time` on the next day if that is earlier."""
        return min(self._get_close_time(day) + _LIVE_WINDOW, datetime.combine(to_date(day + 1), cutoff_time))

    def _list_missing_days(self, name: str, span: Span) -> list[Day]:
        """Return the sessions in `span` after the instrument's latest bar."""
        if (feed := self._feeds.get(name)) is None:
            return []
        source_days = feed.bars.days if feed.complete_days is None else feed.complete_days
        latest_days = [
            *source_days[source_days <= self.last_closed_day][-1:].tolist(),
            *self.fetch_result.recent[name].bars.days[-1:].tolist(),
        ]
        if not latest_days:
            return []
        days: list[Day] = feed.hours.get_sessions(
            Span(max(max(latest_days) + 1, span.first), span.last)
        ).tolist()
        return days

    def _find_awaited_day(self, name: str, span: Span) -> Day | None:
        """Return the first day in `span` that cannot be stored yet without the instrument's bar."""
        days = self._list_missing_days(name, span)
        if not days or self._feeds[name].lag_days:
            return None
        # The grace period starts at the first missing bar, so a delisting delays the desk only once.
        if self._is_grace_expired(name, days[0]):
            # One reading of a fast clock must not lose a bar, so a later bar or an earlier cycle confirms it.
            is_confirmed = (
                self.last_bar_day > days[0]
                or name in self.stale_names
                or self.fetch_result.last_input_day is None
                or not self.daemon.grace_days
            )
            return None if is_confirmed else days[0]
        for day in days:
            verdicts = self._list_holiday_verdicts(name, day)
            if not any(verdicts):
                return day
            # On a possible holiday, the last retry within the live window continues without the bar.
            retry_time = self.verified_time + timedelta(minutes=2 * self.daemon.retry_minutes)
            if not all(verdicts) and retry_time < self._get_deadline(day, _OVERDUE_TIME):
                return day
        return None

    def _find_overdue_day(self, name: str, span: Span) -> Day | None:
        for day in self._list_missing_days(name, span):
            feed = self._feeds[name]
            deadline = self._get_deadline(_get_due_day(feed, day), _OVERDUE_TIME)
            if day in feed.blank_days and not feed.lag_days:
                deadline = min(deadline, feed.hours.get_close_time(day) + _BLANK_CLOSE_TIMEOUT)
            if self.verified_time > deadline and self._is_bar_required(name, day):
                return day
        return None

    def _is_grace_expired(self, name: str, day: Day) -> bool:
        feed = self.fetch_result.feeds[name]
        due_time = feed.hours.get_close_time(_get_due_day(feed, day))
        return self.verified_time >= due_time + timedelta(days=self.daemon.grace_days)

    def _is_bar_required(self, name: str, day: Day) -> bool:
        """Return whether the bar is due by now, and `day` is no possible holiday."""
        if self._is_grace_expired(name, day):
            return True
        verdicts = self._list_holiday_verdicts(name, day)
        is_due = _get_due_day(self._feeds[name], day) <= self.last_closed_day
        return is_due and bool(verdicts) and not any(verdicts)

    def _list_holiday_verdicts(self, name: str, day: Day) -> list[bool]:
        """Return whether `day` is a holiday in each plausible calendar. If none is known, any day may be."""
        feed = self._feeds[name]
        if feed.hours.has_known_holidays(day):
            return [False]
        # A source that states a market's time zone has already been matched with every calendar.
        if feed.hours.zone != "UTC" or not feed.bars.select_span(Span(MIN_DAY, day - 1)):
            return []
        return list_holiday_verdicts(np.unique(feed.bars.days), day)

    def _get_cause(self, name: str, day: Day) -> str:
        feed = self._feeds[name]
        if day in feed.blank_days:
            return "its source lists that day with a blank close"
        if not feed.bars:
            return "its source returns no bars"
        if feed.bars.days[-1] >= day:
            return "its source lacks a contract's price for that day"
        return f"its source ends on {format_day(int(feed.bars.days[-1]))}"


def _get_due_day(feed: Feed, day: Day) -> Day:
    """Return the session by whose close the source normally has the bar of `day`."""
    if not feed.lag_days:
        return day
    sessions = feed.hours.get_sessions(Span(day + 1, day + feed.lag_days * MAX_CLOSURE_DAYS))
    return int(sessions[: feed.lag_days].max(initial=day))
