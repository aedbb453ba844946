"""Checking the system clock against the times that the sources report."""

from collections.abc import Collection
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from paperdesk.adapters.base import Feed
from paperdesk.logs import log
from paperdesk.market.calendar import format_timestamp, to_day

_CLOCK_TOLERANCE = timedelta(minutes=5)
_MAX_FETCH_DURATION = timedelta(hours=2)
# A closing trade is at most this long before the time at which a bar counts as final.
_CLOSING_TRADE_WINDOW = timedelta(minutes=35)
# An older quote means that trading was halted during its session.
_MAX_QUOTE_AGE = timedelta(days=4)


def limit_to_source_time(now: datetime, feeds: Collection[Feed]) -> datetime:
    """Return `now`, or the sources' time if that is earlier, so that no unfinished bar counts as closed.

    A server's clock decides. Without one, the newest quote does, if it is from the middle of a session.
    """
    response_time = max((feed.response_time for feed in feeds if feed.response_time), default=None)
    if response_time and response_time < now + _MAX_FETCH_DURATION:
        source_time = response_time
    else:
        source_time = _find_open_market_time(now, feeds) or now
    if source_time >= now - _CLOCK_TOLERANCE:
        return now
    log.warning(
        "the system clock is ahead of the sources, so their time is used",
        system_time=format_timestamp(now),
        source_time=format_timestamp(source_time),
    )
    return source_time


def _find_open_market_time(now: datetime, feeds: Collection[Feed]) -> datetime | None:
    """Return the time of the newest quote if its market was open then, but has closed by `now`."""
    quotes = [(feed.quote_time, feed) for feed in feeds if feed.quote_time and feed.hours.calendar]
    if not quotes:
        return None
    quote_time, feed = max(quotes, key=lambda quote: quote[0])
    close_time = feed.hours.get_close_time(to_day(quote_time.astimezone(ZoneInfo(feed.hours.zone)).date()))
    is_open = quote_time + _CLOSING_TRADE_WINDOW < close_time <= now < quote_time + _MAX_QUOTE_AGE
    return quote_time if is_open and not feed.hours.until_midnight else None
