"""Latency of a live day on Redis, from fetch to commit, with one or ten years in the ledger."""

import logging
import shutil
import statistics
import tomllib
from collections.abc import Iterator
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from typing import Any

from benchmarks.harness import Measurement
from benchmarks.model_free.desks import EQUAL_WEIGHT_BOOK, PostFetchTimer, generate_random_walks, write_config
from benchmarks.stub_fits import StubFitBus
from paperdesk.bus.factory import open_bus
from paperdesk.cache import Cache
from paperdesk.config.loading import load_config, read_preset
from paperdesk.config.settings import DaemonSettings
from paperdesk.daemon.service import TradingService
from paperdesk.engine.resolved_config import ResolvedConfig
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.day_queries import DayQueries
from paperdesk.ledger.queries import read_trading_days
from paperdesk.market.calendar import to_day
from paperdesk.research.replays import filter_logs_below

_BARS_PER_YEAR = 261
_LAST_DATE = "2025-01-10"
_MAX_SECONDS_BY_INSTRUMENT_COUNT = {6: 0.25, 500: 5}


def _measure_day_seconds(
    directory: Path,
    bus: StubFitBus,
    books: dict[str, Any],
    instrument_count: int,
    years: int,
    history_years: int,
) -> float:
    """Return the median seconds per live day.

    Prices begin `history_years` before the first trading day. No model is fitted until the last January.
    """
    frames = generate_random_walks(instrument_count, (history_years + years) * _BARS_PER_YEAR, end=_LAST_DATE)
    config = load_config(write_config(directory, frames, books, start_row=history_years * _BARS_PER_YEAR))
    state_directory = directory / "state"
    dates = frames["S0"].index[-(6 if instrument_count < 100 else 2) :].tz_localize("UTC").to_pydatetime()
    now, seconds = dates[0], []
    state_directory.mkdir()
    with closing(
        TradingService(config, ResolvedConfig.from_config(config), state_directory, None, bus, lambda: now)
    ) as service:
        bus.warming_up = True
        service.run_cycle(to_day("2024-12-31"))
        bus.warming_up = False
        for date in dates:
            now = date + timedelta(hours=26)
            timer = PostFetchTimer()
            service.run_cycle(progress=timer)
            seconds.append(timer.seconds)
    with Ledger.open_readonly(state_directory) as ledger:
        assert not ledger.fetch_value("SELECT count(*) FROM failures")
        assert sum(day.label == "live" for day in read_trading_days(ledger)) == len(dates)
        last_day = DayQueries(ledger, _LAST_DATE)
        assert sum(len(last_day.read_target_weights(book)) for book in books) >= instrument_count
    shutil.rmtree(directory)
    # The first day is excluded because it fits the year's models.
    return statistics.median(seconds[1:])


def _measure_live_days(
    directory: Path, title: str, books: dict[str, Any], history_years: int
) -> Iterator[Measurement]:
    with (
        filter_logs_below(logging.ERROR),
        open_bus("redis", DaemonSettings(), None, directory, Cache(None)) as redis_bus,
    ):
        bus = StubFitBus(redis_bus)
        for instrument_count, max_seconds in _MAX_SECONDS_BY_INSTRUMENT_COUNT.items():
            for years in (1, 10):
                seconds = _measure_day_seconds(
                    directory / "desk", bus, books, instrument_count, years, history_years
                )
                yield Measurement(
                    f"A live day, {title}, {instrument_count} instruments, year {years}",
                    seconds,
                    under=max_seconds,
                )


def measure_equal_weight_day(directory: Path) -> Iterator[Measurement]:
    return _measure_live_days(directory, "equal weight", {"main": EQUAL_WEIGHT_BOOK}, history_years=0)


def measure_default_books_day(directory: Path) -> Iterator[Measurement]:
    books = tomllib.loads(read_preset("default"))["books"]
    for book in books.values():
        if book["strategy"] == "art-drl":
            # Fewer training steps do not change the network size, so prediction time is unaffected.
            book["params"] = book.get("params", {}) | {"steps": 4096}
    return _measure_live_days(directory, "the default books", books, history_years=2)
