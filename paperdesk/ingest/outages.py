"""A live desk's handling of source outages: the grace period, and the alert once it continues anyway."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import datetime, timedelta

from paperdesk.adapters.base import Feed
from paperdesk.errors import PaperdeskError, SourceUnavailableError
from paperdesk.ingest.fallbacks import LostBarsError, SeriesQuery
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.sources import Outage, read_outages, replace_outages
from paperdesk.logs import log
from paperdesk.market.alerts import CLEARED_SUFFIX, Alert
from paperdesk.market.bars import create_empty_bars
from paperdesk.market.calendar import TradingHours, to_day
from paperdesk.market.rolls import create_empty_chain

Requester = Callable[[SeriesQuery], Feed]

_MAX_LISTED_NAMES = 5


class OutagePolicy:
    """Defers one cycle's source errors, so that the desk can skip a source whose grace period has ended.

    The grace period starts at the first failure, not at the last bar; otherwise one failed request after a
    week offline would lose that week's bars.
    """

    def __init__(self, requester: Requester, ledger: Ledger, now: datetime, grace_period: timedelta) -> None:
        self._requester = requester
        self._ledger = ledger
        self._now = now
        self._grace_period = grace_period
        self._stored_outages = read_outages(ledger)
        self._outages: dict[str, Outage] = {}
        self._errors: list[tuple[PaperdeskError, bool]] = []
        """Each error, and whether its grace period has ended."""
        self._empty_response_errors: list[PaperdeskError] = []
        self._has_bars = False

    def request_feed(self, query: SeriesQuery) -> Feed:
        """Return the feed for `query`. If it has no usable source, the feed's `failure` gives the reason."""
        request = query.request
        try:
            feed = self._requester(query)
        except PaperdeskError as error:
            self._errors.append((error, self._record_failure(query.setting)))
            if isinstance(error, LostBarsError):
                self._has_bars |= bool(error.feed.bars.days[-1] > query.last_input_day)
                return replace(error.feed, failure=str(error))
            bars = create_empty_chain() if request.strip else create_empty_bars()
            return Feed(bars, TradingHours(weekends=request.kind == "crypto"), failure=str(error))
        if feed.bars or feed.fallback_reason:
            self._has_bars |= request.kind != "rate"
        elif request.stored_bars and not request.strip:
            self._record_empty_response(query)
        return feed

    def finish_cycle(self) -> None:
        """Store the outages, and raise the first error that is within its grace period.

        If no instrument has bars, the desk cannot continue: any error is raised and nothing is stored.
        """
        if not self._has_bars:
            if self._errors:
                raise self._errors[0][0]
            return
        if self._outages != self._stored_outages:
            replace_outages(self._ledger, self._outages)
        for error, is_grace_expired in self._errors:
            if not is_grace_expired:
                raise error
            log.warning("continuing without a source", reason=str(error))
        if self._empty_response_errors:
            raise self._empty_response_errors[0]

    def _record_failure(self, setting: str) -> bool:
        """Record a failure, and return whether to continue without the source.

        That requires two failures after the grace period, since the first can come from a machine that
        resumed from sleep without a network.
        """
        outage = self._stored_outages.get(setting)
        # A first failure in the future was recorded while the clock was wrong.
        if outage is None or outage.first_failed_at > self._now:
            self._outages[setting] = Outage(self._now, self._now)
            return False
        self._outages[setting] = outage._replace(last_failed_at=self._now)
        return outage.last_failed_at >= outage.first_failed_at + self._grace_period

    def _record_empty_response(self, query: SeriesQuery) -> None:
        """An empty response usually means a delisting, and the desk waits for the bar as for any other.

        In a catch-up that wait has already ended, so a second cycle must confirm the response.
        """
        self._record_failure(query.setting)
        backlog = timedelta(days=to_day(self._now.date()) - query.last_input_day)
        if query.setting not in self._stored_outages and backlog > self._grace_period:
            error = SourceUnavailableError(f"{query.setting}: {query.sources[0]} has no recent bars")
            self._empty_response_errors.append(error)


def build_source_alert(feeds: Mapping[str, Feed], now: datetime) -> Alert:
    """Return the alert for the source failures that the desk works around, or the alert that clears it.

    One alert covers all of `feeds`, because a provider's outage affects all of its instruments at once.
    """
    fallback_reasons = {name: feed.fallback_reason for name, feed in feeds.items() if feed.fallback_reason}
    failures = {name: feed.failure for name, feed in feeds.items() if feed.failure}
    clauses = [
        f"{description} {_list_names([*reasons])}: {next(iter(reasons.values()))}"
        for description, reasons in [
            ("the desk uses a fallback source for", fallback_reasons),
            ("the desk continues without a source for", failures),
        ]
        if reasons
    ]
    date = now.date().isoformat()
    if clauses:
        return Alert(date, "", "", "source-failed", "; ".join(clauses))
    return Alert(date, "", "", "source-failed" + CLEARED_SUFFIX, "every primary source answers again")


def _list_names(names: list[str]) -> str:
    return ", ".join(names[:_MAX_LISTED_NAMES]) + " and others" * (len(names) > _MAX_LISTED_NAMES)
