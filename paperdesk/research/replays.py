"""Replaying many configurations over prices that were fetched once, without a shared disk."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from paperdesk.bus.jobs import Blobs, Job, JobResult, execute_job
from paperdesk.cache import Cache
from paperdesk.config.loading import Config
from paperdesk.engine.pipeline import Pipeline
from paperdesk.engine.replay import ReplayOptions, resolve_start
from paperdesk.engine.resolved_config import ResolvedConfig
from paperdesk.errors import InputError
from paperdesk.ingest.commit import Ingestor
from paperdesk.ingest.estimates import check_estimated_history
from paperdesk.ingest.fetch import Fetcher
from paperdesk.ledger.alerts import log_alerts
from paperdesk.ledger.configs import read_settings, store_config
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.inputs import read_market_data
from paperdesk.logs import ProgressCallback
from paperdesk.market.calendar import MIN_DAY, Day, Span, format_day, wall_clock
from paperdesk.serialization import encode_message
from paperdesk.versions import compute_digest

JobResults = dict[str, JobResult]
"""Fits and predictions, by job id."""

_min_log_level = ContextVar("min_log_level", default=logging.NOTSET)
logging.getLogger("paperdesk").addFilter(lambda record: record.levelno >= _min_log_level.get())


@contextmanager
def filter_logs_below(level: int) -> Iterator[None]:
    """Drop this thread's log records below `level`, which each of many replays would repeat."""
    token = _min_log_level.set(level)
    try:
        yield
    finally:
        _min_log_level.reset(token)


@dataclass(frozen=True)
class PriceData:
    """A serialized ledger that holds only market inputs, and the days to trade on them."""

    start: Day
    end: Day
    database: bytes

    def compute_hash(self, instruments: Sequence[str]) -> str:
        """Return a hash of all the market data that a book of `instruments` can read."""
        with Ledger.deserialize(self.database) as ledger:
            settings = read_settings(ledger)
            products = settings.get_fetched_products()
            selected_products = {name: products[name] for name in (*instruments, *settings.fx)}
            market = read_market_data(ledger, selected_products, Span(MIN_DAY, self.end))
        return compute_digest(encode_message([self.start, self.end, market]))


def fetch_prices(
    config: Config,
    resolved_configs: Sequence[ResolvedConfig],
    start: Day | None,
    end: Day | None,
    progress: ProgressCallback,
) -> PriceData:
    """Fetch and ingest the instruments of `resolved_configs`, which must agree on their sources."""
    merged_config = _merge_instruments(resolved_configs)
    settings = merged_config.settings
    now = wall_clock()
    with filter_logs_below(logging.WARNING), Ledger.create_empty(None) as ledger:
        fetch_result = Fetcher(settings, config.directory, frames=config.frames).fetch_bars(None, progress)
        ingestor = Ingestor(fetch_result, now, config.settings.daemon, settings.get_fetched_instruments())
        if ingestor.last_bar_day == MIN_DAY:
            raise InputError("no source has a finished bar yet")
        merged_config = resolve_start(merged_config, ReplayOptions(start, end), ingestor.last_bar_day)
        span = Span(merged_config.start, ingestor.get_last_complete_day(merged_config.start, end))
        if not any(feed.bars.select_span(span) for feed in fetch_result.traded_feeds.values()):
            raise InputError(f"there are no bars from {format_day(span.first)} to {format_day(span.last)}")
        check_estimated_history(settings, fetch_result.feeds, span)
        with ledger.begin_transaction():
            ledger.initialize_schema("replay")
            store_config(ledger, MIN_DAY + 1, merged_config.to_json(), now)
            log_alerts(ingestor.store_days(ledger, span.first, span.last))
        return PriceData(span.first, span.last, ledger.serialize())


def _merge_instruments(resolved_configs: Sequence[ResolvedConfig]) -> ResolvedConfig:
    """Return a configuration with every instrument. Its books only state the currencies to validate."""
    table = resolved_configs[0].settings.model_dump(mode="json", include={"start", "cash_rate", "fx"})
    table |= {"instruments": {}, "roots": {}, "books": {}}
    for resolved_config in resolved_configs:
        settings = resolved_config.settings
        for key, entries in settings.model_dump(mode="json", include={"instruments", "roots"}).items():
            table[key] |= entries
        for name, book in settings.books.items():
            merged_book = table["books"].setdefault(name, {"currency": book.currency, "instruments": []})
            merged_book["strategy"] = "equal-weight"
            # Ingestion infers calendars only for the books that have a calendar schedule.
            if isinstance(rule := resolved_config.get_rebalance_rule(name), str):
                merged_book["rebalance"] = rule
            merged_book["instruments"] = sorted(
                {*merged_book["instruments"], *settings.get_instruments(name)}
            )
    return ResolvedConfig.from_json(json.dumps({"settings": table, "sources": {}}))


@dataclass(frozen=True)
class CallbackBus:
    """A bus that passes its jobs to a function."""

    callback: Callable[[list[Job], Blobs], Iterator[JobResult]]

    def run_jobs(self, jobs: list[Job], blobs: Blobs) -> Iterator[JobResult]:
        return self.callback(jobs, blobs)

    def close(self) -> None:
        pass


def create_lookup_bus(job_results: JobResults, device: str) -> CallbackBus:
    """Return a bus that runs the jobs missing from `job_results` inline, so that a trial uses one core."""
    return CallbackBus(
        lambda jobs, blobs: (job_results.get(job.id) or run_job(job, blobs, device) for job in jobs)
    )


def run_job(job: Job, blobs: Blobs, device: str) -> JobResult:
    return execute_job(job, blobs, device, Cache.open_default())


@contextmanager
def replay_config(
    config: ResolvedConfig, prices: PriceData, bus: CallbackBus, **pipeline_options: Any
) -> Iterator[Ledger]:
    """Run `config`, which must have a start day, through the pipeline, and yield the temporary ledger."""
    with Ledger.deserialize(prices.database) as ledger:
        store_config(ledger, MIN_DAY + 1, config.to_json(), wall_clock())
        Pipeline(config, ledger, bus, Cache(None), **pipeline_options).process_days(prices.end)
        yield ledger
