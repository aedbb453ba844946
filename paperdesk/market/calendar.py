"""Days, spans, trading hours and the clock. A `Day` is the number of days since 1970-01-01."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from functools import cache, lru_cache, partial
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray

Clock = Callable[[], datetime]
"""Returns the current time. It is injected so that the demo and the tests can simulate time."""
wall_clock: Clock = partial(datetime.now, UTC)

Day = int
Days = NDArray[np.int64]
RebalancePeriod = Literal["week-end", "month-end", "quarter-end", "year-end"]

_EPOCH_ORDINAL = date(1970, 1, 1).toordinal()
_BLOCK_DAYS = 512


def to_day(value: date | str) -> Day:
    return (date.fromisoformat(value) if isinstance(value, str) else value).toordinal() - _EPOCH_ORDINAL


def to_date(day: Day) -> date:
    return date.fromordinal(day + _EPOCH_ORDINAL)


@lru_cache(maxsize=1024)
def format_day(day: Day) -> str:
    return to_date(day).isoformat()


def to_days(dates: Sequence[str] | NDArray[np.datetime64]) -> Days:
    return np.asarray(dates, dtype="datetime64[D]").astype(np.int64)


def format_days(days: Days) -> list[str]:
    texts: list[str] = format_day_array(days).tolist()
    return texts


def format_day_array(days: Days) -> NDArray[np.object_]:
    """Return ISO dates. All instruments share dates, so the strings are cached in blocks of days."""
    if not len(days):
        return np.empty(0, object)
    first, last = int(days.min()) // _BLOCK_DAYS, int(days.max()) // _BLOCK_DAYS
    texts = np.concatenate([_format_block(block) for block in range(first, last + 1)])
    return texts[days - first * _BLOCK_DAYS]


@cache
def _format_block(block: int) -> NDArray[np.object_]:
    days = np.arange(block * _BLOCK_DAYS, (block + 1) * _BLOCK_DAYS)
    return np.datetime_as_string(days.astype("datetime64[D]")).astype(object)


def get_year_start(day: Day, year_offset: int = 0) -> Day:
    """Return 1 January of the year of `day` plus `year_offset`."""
    return to_day(date(to_date(day).year + year_offset, 1, 1))


MIN_DAY = to_day(date(1800, 1, 1))
"""Earlier than any bar."""

DAYS_PER_YEAR = 365.25
"""Calendar days."""


class Span(NamedTuple):
    """Consecutive calendar days, both ends included."""

    first: Day
    last: Day

    def get_days(self) -> Days:
        return np.arange(self.first, self.last + 1, dtype=np.int64)


MAX_CLOSURE_DAYS = 15
"""The most calendar days from one session of a market to its next."""

# A closing auction ends up to 12 minutes after the close, and quotes are delayed by up to 20 minutes.
_CLOSING_PRICE_DELAY = timedelta(minutes=30)
_UNDELAYED_CALENDARS = ("XNYS", "XTSE")


def get_default_next_sessions(days: Days, weekends: bool) -> Days:
    """Return the weekday after each of `days`, or the next day for a market that trades on `weekends`."""
    if weekends:
        return days + 1
    return np.busday_offset(days.astype("datetime64[D]"), 1, roll="backward").astype(np.int64)


def round_to_decades(span: Span) -> Span:
    """Return the whole decades that contain `span`."""
    first_year, last_year = (to_date(day).year // 10 * 10 for day in span)
    return Span(to_day(date(first_year, 1, 1)), to_day(date(last_year + 9, 12, 31)))


def list_calendar_names() -> list[str]:
    """Return the names of `exchange_calendars`, including aliases."""
    import exchange_calendars

    return list(exchange_calendars.get_calendar_names())


class _ExchangeCalendar(NamedTuple):
    zone: ZoneInfo
    last_day: Day
    """The last day whose holidays are known. Some exchanges announce them one year at a time."""
    sessions: Days
    closing_price_times: dict[Day, float]
    """By session, the Unix time from which a source can have the closing price."""


@lru_cache(maxsize=256)
def _load_calendar(name: str, decades: Span) -> _ExchangeCalendar:
    import exchange_calendars

    # The default calendar ends one year after import, and a daemon may run for longer.
    calendar = exchange_calendars.get_calendar(name)
    first_day = max(decades.first, to_day(calendar.bound_min() or to_date(decades.first)))
    last_day = min(decades.last, to_day(calendar.bound_max() or to_date(decades.last)))
    if first_day >= last_day:
        return _ExchangeCalendar(calendar.tz, last_day, np.empty(0, np.int64), {})
    calendar = type(calendar)(start=format_day(first_day), end=format_day(last_day))
    sessions = to_days(calendar.sessions.to_numpy())
    delay = timedelta() if calendar.name in _UNDELAYED_CALENDARS else _CLOSING_PRICE_DELAY
    times = (calendar.closes_nanos / 1e9 + delay.total_seconds()).tolist()
    return _ExchangeCalendar(
        calendar.tz, last_day, sessions, dict(zip(sessions.tolist(), times, strict=True))
    )


@dataclass(frozen=True)
class TradingHours:
    """A market's sessions and closing times. Without a `calendar`, a day ends at midnight in `zone`."""

    zone: str = "UTC"
    weekends: bool = False
    calendar: str | None = None
    """A name in `exchange_calendars`."""
    until_midnight: bool = False
    """Whether a day ends at midnight in `zone` although there is a `calendar`."""
    starts_on_sunday: bool = False
    """Whether a market without a `calendar` trades from Sunday to Thursday."""

    def get_sessions(self, span: Span) -> Days:
        """Return the days in `span` on which a bar is expected."""
        days = span.get_days()
        if self.weekends or not len(days):
            return days
        weekmask = "Sun Mon Tue Wed Thu" if self.starts_on_sunday else "Mon Tue Wed Thu Fri"
        is_session = np.is_busday(days.astype("datetime64[D]"), weekmask)
        if self.calendar:
            calendar = _load_calendar(self.calendar, round_to_decades(span))
            is_session = np.where(days > calendar.last_day, is_session, np.isin(days, calendar.sessions))
        return days[is_session]

    def has_known_holidays(self, day: Day) -> bool:
        """Return whether `get_sessions` omits `day` if it is a holiday."""
        if self.calendar is None:
            return self.weekends
        return day <= _load_calendar(self.calendar, round_to_decades(Span(day, day))).last_day

    def get_close_time(self, day: Day) -> datetime:
        """Return the time at which the bar of `day` is final. A day that is no session ends at midnight."""
        zone = ZoneInfo(self.zone)
        if self.calendar and not self.until_midnight:
            calendar = _load_calendar(self.calendar, round_to_decades(Span(day, day)))
            zone = calendar.zone
            if day in calendar.closing_price_times:
                return datetime.fromtimestamp(calendar.closing_price_times[day], zone)
        return datetime.combine(to_date(day + 1), time(), zone)

    def get_last_closed_day(self, now: datetime) -> Day:
        """Return the latest day whose close time is at or before `now`."""
        day = to_day(now.astimezone(UTC).date()) + 1
        while self.get_close_time(day) > now:
            day -= 1
        return day


def format_timestamp(now: datetime) -> str:
    return now.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
