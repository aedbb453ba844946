"""Choosing the source that supplies a series: the primary source, or a fallback that matches the ledger."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime

import numpy as np

from paperdesk.adapters.base import Feed, Request
from paperdesk.errors import PaperdeskError, SourceUnavailableError
from paperdesk.ingest.client import SourceClient
from paperdesk.ledger.sources import SourceHistory
from paperdesk.logs import log
from paperdesk.market.bars import Bars, select_root
from paperdesk.market.calendar import MIN_DAY, Day, Span, format_day
from paperdesk.market.data import ExchangeLimits

# A fallback's closes are compared on the latest stored days that it has.
_MIN_COMPARED_DAYS = 3
_MAX_COMPARED_DAYS = 5
_CLOSE_TOLERANCE = 0.005
# Each exchange has its own price for a coin.
_CRYPTO_CLOSE_TOLERANCE = 0.02
_MAX_HOLIDAY_SESSIONS = 3
# A fallback that lacks more of the latest sessions would make them permanently missing in a catch-up.
_MAX_OVERDUE_SESSIONS = 1


@dataclass(frozen=True)
class SeriesQuery:
    """What to fetch for one series: an instrument, one root of it, or an input that is not traded."""

    setting: str
    """The configuration key to name in errors."""
    sources: list[str]
    """The primary source, then its fallbacks."""
    request: Request
    source_history: SourceHistory = field(default_factory=list)
    last_input_day: Day = MIN_DAY
    """The last day whose inputs the desk has stored."""

    @property
    def root(self) -> str:
        return self.request.strip.spec.root if self.request.strip else ""

    def select_stored_bars(self) -> Bars:
        """Return the recent stored bars that a source supplied, which excludes estimated contracts."""
        bars = select_root(self.request.stored_bars, self.root)
        return bars.take_rows(bars["estimated"] != 1)


class LostBarsError(SourceUnavailableError):
    """The response does not join the stored bars, as when a file is only partly written."""

    def __init__(self, message: str, feed: Feed) -> None:
        super().__init__(message)
        self.feed = feed


def fetch_series(client: SourceClient, query: SeriesQuery, overdue_time: datetime | None = None) -> Feed:
    """Return the feed of the first usable source. If there is none, raise the primary source's error.

    Fallbacks are also tried if the primary source lacks a session that had closed at `overdue_time`.
    """
    primary_source, *fallback_sources = query.sources
    try:
        feed = _request_feed(client, query, primary_source)
    except PaperdeskError as error:
        fallback_feed, reasons = _find_fallback(client, query, str(error), overdue_time)
        if fallback_feed:
            return fallback_feed
        error.args = (f"{query.setting}: {'; '.join([str(error), *reasons])}",)
        raise
    if fallback_sources and query.request.stored_bars and _count_overdue_sessions(feed, overdue_time):
        last_day = _get_last_finished_day(feed, overdue_time)
        reason = _describe_end(primary_source, last_day)
        if fallback_feed := _find_fallback(client, query, reason, overdue_time, last_day)[0]:
            return fallback_feed
    feed = replace(feed, exchange_limits=feed.exchange_limits or ExchangeLimits())
    return _drop_foreign_days(feed, query, primary_source)


def check_series(
    client: SourceClient, query: SeriesQuery, on_error: Callable[[PaperdeskError], None]
) -> Feed:
    """Return the primary source's feed. Call `on_error` for each fallback that fails or disagrees with it."""
    feed = fetch_series(client, replace(query, sources=query.sources[:1]))
    # The last bar may be unfinished.
    bars = feed.bars.select_span(Span(MIN_DAY, _get_last_day(feed.bars) - 1))
    for source in query.sources[1:]:
        try:
            fallback_bars = _request_feed(client, query, source).bars
            _check_agreement(fallback_bars, bars, query)
        except PaperdeskError as error:
            on_error(type(error)(f"{query.setting}: fallback {source}: {error}"))
    return feed


def _find_fallback(
    client: SourceClient, query: SeriesQuery, reason: str, overdue_time: datetime | None, after: Day = MIN_DAY
) -> tuple[Feed | None, list[str]]:
    """Return the first usable fallback with a finished bar later than `after`, and why others failed."""
    rejections = []
    for source in query.sources[1:]:
        try:
            feed = _request_feed(client, query, source)
            _check_agreement(feed.bars, query.select_stored_bars(), query)
        except PaperdeskError as error:
            rejections.append(f"fallback {source}: {error}")
            continue
        last_day = _get_last_finished_day(feed, overdue_time)
        if last_day > after and _count_overdue_sessions(feed, overdue_time) <= _MAX_OVERDUE_SESSIONS:
            log.warning("using a fallback source", setting=query.setting, source=source, reason=reason)
            # Orders are still placed at the primary source's exchange, so its limits stay in effect.
            feed = replace(feed, exchange_limits=None, fallback_reason=reason)
            return _drop_foreign_days(feed, query, source), rejections
        rejections.append(f"fallback {_describe_end(source, last_day)}")
    return None, rejections


def _request_feed(client: SourceClient, query: SeriesQuery, source: str) -> Feed:
    """Raise `LostBarsError` if storing the response could make days permanently missing."""
    feed = replace(client.request_feed(source, query.request), sources={query.root: source})
    stored_bars = query.select_stored_bars()
    if not (feed.bars and stored_bars):
        return feed
    if feed.bars.days[-1] < stored_bars.days[-1]:
        raise LostBarsError(_describe_end(source, _get_last_day(feed.bars)), feed)
    first_day = int(feed.bars.days[0])
    skipped_span = Span(max(_get_last_day(stored_bars), query.last_input_day) + 1, first_day - 1)
    if skipped_span.first < first_day and len(feed.hours.get_sessions(skipped_span)) > _MAX_HOLIDAY_SESSIONS:
        raise LostBarsError(f"{source} has no bars before {format_day(first_day)}", feed)
    return feed


def _check_agreement(bars: Bars, stored_bars: Bars, query: SeriesQuery) -> None:
    """Raise `SourceUnavailableError` unless `bars` have the latest closes of `stored_bars`."""
    stored_closes = _index_closes(stored_bars)
    if query.request.stored_bars and not stored_closes:
        raise SourceUnavailableError("the stored bars are estimates, so it cannot be compared with them")
    closes = _index_closes(bars)
    common_keys = sorted(stored_closes.keys() & closes.keys())
    common_days = sorted({day for day, _ in common_keys})[-_MAX_COMPARED_DAYS:]
    required_count = min(_MIN_COMPARED_DAYS, len({day for day, _ in stored_closes}))
    if len(common_days) < required_count:
        raise SourceUnavailableError(f"it has fewer than {required_count} recent days to compare")
    tolerance = _CRYPTO_CLOSE_TOLERANCE if query.request.kind == "crypto" else _CLOSE_TOLERANCE
    for key in reversed(common_keys):
        close, stored_close = closes[key], stored_closes[key]
        if key[0] in common_days and abs(close - stored_close) > tolerance * abs(stored_close):
            raise SourceUnavailableError(
                f"its close of {format_day(key[0])} is {close:g} instead of {stored_close:g}"
            )


def _drop_foreign_days(feed: Feed, query: SeriesQuery, source: str) -> Feed:
    """Drop the stored days that another of `query.sources` supplied.

    Two vendors differ slightly, and comparing their bars would report revisions or rescale the new prices.
    """
    if len(query.sources) == 1:
        return feed
    # A source that is no longer configured, or was not recorded, counts as the primary source.
    stored_sources = [name if name in query.sources else query.sources[0] for _, name in query.source_history]
    rows = np.searchsorted([day for day, _ in query.source_history], feed.bars.days, side="right")
    is_foreign = np.array([query.sources[0], *stored_sources])[rows] != source
    is_stored = feed.bars.days <= _get_last_day(select_root(query.request.stored_bars, query.root))
    return replace(feed, bars=feed.bars.take_rows(~(is_foreign & is_stored)))


def _index_closes(bars: Bars) -> dict[tuple[Day, str], float]:
    contracts = bars["contract"].tolist() if "contract" in bars.columns else [""] * len(bars)
    return dict(zip(zip(bars.days.tolist(), contracts, strict=True), bars["close"].tolist(), strict=True))


def _get_last_day(bars: Bars) -> Day:
    return int(bars.days.max(initial=MIN_DAY))


def _get_last_finished_day(feed: Feed, overdue_time: datetime | None) -> Day:
    if overdue_time is None:
        return _get_last_day(feed.bars)
    return _get_last_day(feed.bars.select_span(Span(MIN_DAY, feed.hours.get_last_closed_day(overdue_time))))


def _count_overdue_sessions(feed: Feed, overdue_time: datetime | None) -> int:
    """Count the sessions of the last 30 days that follow the last bar and had closed at `overdue_time`."""
    if overdue_time is None:
        return 0
    closed_day = feed.hours.get_last_closed_day(overdue_time)
    first_day = max(_get_last_finished_day(feed, overdue_time) + 1, closed_day - 30)
    return len(feed.hours.get_sessions(Span(first_day, closed_day))) if first_day <= closed_day else 0


def _describe_end(source: str, last_day: Day) -> str:
    return f"{source} has no " + (
        f"bars after {format_day(last_day)}" if last_day > MIN_DAY else "recent bars"
    )
