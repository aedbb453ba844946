"""Fetching new bars from all of a desk's sources."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any

from paperdesk.adapters import registry
from paperdesk.adapters.base import ContractStrip, Feed, Request, Source
from paperdesk.adapters.futures import join_legs
from paperdesk.cache import Cache
from paperdesk.config.base import list_sources
from paperdesk.config.instruments import InstrumentSettings, LegSettings, ReadOptions
from paperdesk.config.settings import DaemonSettings, Settings
from paperdesk.errors import PaperdeskError
from paperdesk.ingest.calendars import assign_calendar
from paperdesk.ingest.client import RetainedResponses, SourceClient
from paperdesk.ingest.currencies import resolve_currency
from paperdesk.ingest.fallbacks import LostBarsError, SeriesQuery, check_series, fetch_series
from paperdesk.ingest.lags import restore_price_days
from paperdesk.ingest.outages import OutagePolicy, Requester
from paperdesk.ledger.calendars import read_price_days
from paperdesk.ledger.currencies import read_stored_currency
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.inputs import RecentInputs, read_recent_inputs
from paperdesk.ledger.sources import read_source_history
from paperdesk.logs import ProgressCallback, log
from paperdesk.market.bars import Bars, create_empty_bars
from paperdesk.market.calendar import MIN_DAY, Clock, Day, Span, TradingHours
from paperdesk.market.rolls import to_contract_chain

OVERLAP_DAYS = 30
"""The number of stored days that are fetched again, to detect revisions."""
# How long after `settle_minutes` a primary source may lack a bar before its fallbacks are tried.
_FALLBACK_DELAY = timedelta(hours=2)


@dataclass(frozen=True)
class FetchResult:
    feeds: dict[str, Feed]
    """By instrument or pair. The bars are contract chains; `contract` is empty except for futures."""
    recent: dict[str, RecentInputs]
    series: dict[str, Feed]
    """The feeds of the inputs that are not traded, by configuration key."""
    last_input_day: Day | None
    pairs: frozenset[str] = frozenset()
    """The keys of `feeds` that are exchange rates. The desk waits for them, but they make no trading day."""

    @property
    def traded_feeds(self) -> dict[str, Feed]:
        return {name: feed for name, feed in self.feeds.items() if name not in self.pairs}

    @property
    def rates(self) -> Bars:
        bars = self.series["cash_rate"].bars if "cash_rate" in self.series else create_empty_bars()
        return bars.select_columns(["close"])


@dataclass(frozen=True)
class LiveContext:
    """What a live desk adds to a fetch: grace periods, and responses retained after a rate limit."""

    desk_key: str
    clock: Clock
    daemon: DaemonSettings


class Fetcher:
    def __init__(
        self,
        settings: Settings,
        base_directory: Path,
        live: LiveContext | None = None,
        frames: Mapping[str, Any] | None = None,
    ) -> None:
        self._settings = settings
        self._live = live
        self._frames = frames or {}
        self._instruments = settings.get_fetched_instruments()
        self._products = settings.get_fetched_products()
        self._get_source: Callable[[str], Source] = cache(
            lambda scheme: registry.open_source(scheme, base_directory)
        )
        self._settle_delay = timedelta(minutes=live.daemon.settle_minutes if live else 0)
        self._retained_responses = (
            RetainedResponses(Cache.open_default(), live.desk_key, live.clock, self._settle_delay)
            if live
            else None
        )

    def fetch_bars(self, ledger: Ledger | None, progress: ProgressCallback) -> FetchResult:
        """Fetch all instruments and other series. A source's error is raised until its grace period ends."""
        client = self._create_client()
        try:
            if not (ledger and self._live):
                return self._fetch_inputs(ledger, partial(fetch_series, client), client, progress)
            now = self._live.clock()
            requester = partial(fetch_series, client, overdue_time=now - self._settle_delay - _FALLBACK_DELAY)
            outage_policy = OutagePolicy(requester, ledger, now, timedelta(days=self._live.daemon.grace_days))
            result = self._fetch_inputs(ledger, outage_policy.request_feed, client, progress)
            outage_policy.finish_cycle()
            return result
        finally:
            if self._retained_responses:
                self._retained_responses.finish_cycle(client.is_rate_limited)

    def create_checking_requester(self, on_error: Callable[[PaperdeskError], None]) -> Requester:
        """Return a request function that uses the primary source, and reports each unusable fallback."""
        return partial(check_series, self._create_client(), on_error=on_error)

    def fetch_instrument(
        self, name: str, recent: RecentInputs, requester: Requester, ledger: Ledger | None = None
    ) -> Feed:
        """Fetch the instrument's contract chain, from `OVERLAP_DAYS` before its last stored bar.

        An equity is fetched from the desk's first day, since an action can be reported after any delay.
        """
        instrument = self._instruments[name]
        setting = f"{'fx' if name in self._settings.fx else 'instruments'}.{name}"
        stored_bars = recent.bars
        since = int(stored_bars.days[-1]) - OVERLAP_DAYS if stored_bars else None
        if since is not None and recent.first_traded_day is not None and instrument.kind == "equity":
            since = min(since, recent.first_traded_day)

        def request_feed(
            source_settings: InstrumentSettings | LegSettings, strip: ContractStrip | None = None
        ) -> Feed:
            root = strip.spec.root if strip else ""
            request = Request(
                "",
                instrument.kind,
                since,
                instrument.prices,
                strip,
                stored_bars,
                name=root or name,
                read_options=source_settings.read or ReadOptions(),
                is_live=self._live is not None,
                currency=instrument.currency,
            )
            query = SeriesQuery(setting, list_sources(source_settings.source), request)
            if ledger:
                query = replace(
                    query,
                    source_history=read_source_history(ledger, name, root),
                    last_input_day=ledger.get_last_day("sealed") or MIN_DAY,
                )
            return assign_calendar(setting, requester(query), instrument)

        if product := self._products[name]:
            legs = _get_root_legs(instrument)
            feeds = [request_feed(leg, ContractStrip.from_product(product, leg.root)) for leg in legs]
            feed = replace(
                join_legs(product, feeds),
                sources={root: source for feed in feeds for root, source in feed.sources.items()},
                fallback_reason=max(feed.fallback_reason for feed in feeds),
                failure=max(feed.failure for feed in feeds),
            )
        else:
            feed = request_feed(instrument)
            feed = replace(
                feed,
                bars=to_contract_chain(feed.bars, ""),
                delist_after_days=0 if feed.failure else instrument.delist_after_days,
            )
        stored_currency = read_stored_currency(ledger, name) if ledger else None
        return replace(feed, currency=resolve_currency(self._settings, name, feed, stored_currency))

    def list_series_queries(self, last_input_day: Day | None) -> list[SeriesQuery]:
        """Return a query for each input that is not traded. `setting` is its key in `series`."""
        since = None if last_input_day is None else last_input_day - OVERLAP_DAYS
        rate = self._settings.cash_rate
        request = Request("", "rate", since, is_live=self._live is not None)
        return [SeriesQuery("cash_rate", [rate], request)] if isinstance(rate, str) else []

    def _fetch_inputs(
        self, ledger: Ledger | None, requester: Requester, client: SourceClient, progress: ProgressCallback
    ) -> FetchResult:
        names = self._instruments
        last_input_day = ledger.get_last_day("sealed") if ledger else None
        feeds = {}
        recent = {}
        for fetched_count, name in enumerate(names):
            progress(f"Fetching {name}", fetched_count / len(names))
            recent[name] = read_recent_inputs(ledger, name, OVERLAP_DAYS) if ledger else RecentInputs()
            is_optional = recent[name].is_delisted
            instrument_requester = partial(_fetch_delisted_series, client) if is_optional else requester
            if ledger:
                price_days = read_price_days(ledger, name, Span(MIN_DAY, last_input_day or MIN_DAY))
                recent[name] = restore_price_days(recent[name], price_days)
            feeds[name] = self.fetch_instrument(name, recent[name], instrument_requester, ledger)
        series = {query.setting: requester(query) for query in self.list_series_queries(last_input_day)}
        progress("Fetched", 1)
        return FetchResult(feeds, recent, series, last_input_day, frozenset(self._settings.fx))

    def _create_client(self) -> SourceClient:
        planned_sources = [
            source
            for instrument in self._instruments.values()
            for setting in [leg.source for leg in _get_root_legs(instrument)] or [instrument.source or []]
            for source in list_sources(setting)
        ]
        return SourceClient(self._get_source, planned_sources, self._frames, self._retained_responses)


def _fetch_delisted_series(client: SourceClient, query: SeriesQuery) -> Feed:
    """Return an empty feed on any failure: the source is asked only for a final payout or a new listing."""
    try:
        return fetch_series(client, query)
    except LostBarsError as error:
        return error.feed
    except PaperdeskError as error:
        log.info("skipping a delisted instrument", setting=query.setting, reason=str(error))
        return Feed(create_empty_bars(), TradingHours(weekends=query.request.kind == "crypto"))


def _get_root_legs(instrument: InstrumentSettings) -> list[LegSettings]:
    """Return one leg per root, since all contracts of a root are fetched together."""
    return list({leg.root: leg for leg in instrument.contract_legs}.values())
