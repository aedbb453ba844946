"""A consistent read-only view of a ledger, with a disk cache for derived values."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path

import numpy as np
from msgspec import Raw, Struct

from paperdesk.analytics.equity import EquityCurve
from paperdesk.cache import Cache
from paperdesk.config.settings import Settings
from paperdesk.ledger.alerts import get_active_alerts
from paperdesk.ledger.configs import read_config_versions, read_removed_books, read_settings
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.hashing import get_day_hash
from paperdesk.ledger.inputs import read_market_data
from paperdesk.ledger.performance import TradeTotals, read_trade_totals
from paperdesk.ledger.queries import read_daily_equity, read_first_hash, read_last_date, read_positions
from paperdesk.market.alerts import Alert
from paperdesk.market.bars import Bars
from paperdesk.market.calendar import MIN_DAY, Clock, Day, Days, Span, format_day, wall_clock
from paperdesk.market.contracts import Product
from paperdesk.market.data import MarketData
from paperdesk.market.orders import Position
from paperdesk.serialization import decode_message, encode_message
from paperdesk.versions import get_source_hash


class _CacheEntry(Struct):
    """A value derived from the ledger through `last_day`, whose hash was `day_hash`."""

    last_day: int
    day_hash: str
    value: Raw


class _PriceHistory(Struct):
    bars: Bars
    """Only the columns that `get_history` returns."""
    last_bar: Bars
    """With all columns, which are required to continue the total-return index."""


class LedgerSnapshot:
    """A ledger as of one read transaction. Each derived value is computed at most once."""

    def __init__(
        self, ledger: Ledger, now: datetime, cache: Cache | None, has_schedule: bool, config_file: Path | None
    ) -> None:
        self.ledger = ledger
        self.now = now
        self.has_schedule = has_schedule
        self.config_file = config_file
        self.last_processed_day = ledger.get_last_day("settled") or MIN_DAY
        self._cache = cache
        self._histories: dict[str, Bars] = {}
        self._equity: dict[str, Bars] = {}
        self._trade_totals: dict[str, TradeTotals] = {}

    @cached_property
    def settings(self) -> Settings:
        return read_settings(self.ledger)

    @cached_property
    def products(self) -> dict[str, Product | None]:
        return self.settings.get_products()

    @cached_property
    def removal_dates(self) -> dict[str, str]:
        """The date on which each removed book left the configuration."""
        return {book: format_day(day) for book, day in read_removed_books(self.ledger).items()}

    @cached_property
    def books(self) -> list[str]:
        """The names of all books, with removed books last."""
        return sorted(self.settings.books, key=lambda book: book in self.removal_dates)

    @cached_property
    def last_date(self) -> str | None:
        """The last processed date on which a book traded."""
        return read_last_date(self.ledger)

    @cached_property
    def active_alerts(self) -> list[Alert]:
        return get_active_alerts(self.ledger)

    def get_equity(self, book: str) -> Bars:
        """Return the book's daily `equity`, `cash` and `PNL_COLUMNS`."""
        if book not in self._equity:
            self._equity[book] = read_daily_equity(self.ledger, book)
        return self._equity[book]

    def get_equity_curve(self, book: str) -> EquityCurve:
        return EquityCurve.from_daily_equity(self.get_equity(book), self.settings.books[book].cash)

    def split_days[T](
        self, days: Days, get_value: Callable[[Settings], T], book: str | None = None
    ) -> list[tuple[T, slice]]:
        """Return each successive value of a setting, with the rows of the sorted `days` to which it applied.

        If `book` is given, the configurations without that book are skipped.
        """
        versions = [version for version in self._settings_history if book in (None, *version[1].books)]
        changes = [
            (value, int(days.searchsorted(next(group)[0])))
            for value, group in groupby(versions, key=lambda version: get_value(version[1]))
        ]
        stops = [*(start for _, start in changes[1:]), len(days)]
        return [
            (value, slice(start, stop))
            for (value, start), stop in zip(changes, stops, strict=True)
            if start < stop
        ]

    def get_positions(self, book: str) -> list[Position]:
        """Return the positions at the book's last close."""
        daily = self.get_equity(book)
        return read_positions(self.ledger, book, format_day(int(daily.days[-1]))) if daily else []

    def get_history(self, instrument: str) -> Bars:
        """Return the total-return `index`, and a future's contract `month`."""
        if instrument not in self._histories:
            extend = partial(self._extend_history, instrument)
            history = self.compute_incrementally(f"history {instrument}", _PriceHistory, extend)
            self._histories[instrument] = history.bars
        return self._histories[instrument]

    def get_trade_totals(self, book: str) -> TradeTotals:
        if book not in self._trade_totals:
            extend = partial(read_trade_totals, self.ledger, book, self.settings.books[book].currency)
            self._trade_totals[book] = self.compute_incrementally(f"trade totals {book}", TradeTotals, extend)
        return self._trade_totals[book]

    def compute_cached[T](self, label: str, value_type: type[T], compute: Callable[[], T]) -> T:
        """Return `compute()`, cached per processed day. It must depend only on processed days."""
        return self.compute_incrementally(label, value_type, lambda span, previous_value: compute())

    def compute_incrementally[T](
        self, label: str, value_type: type[T], extend: Callable[[Span, T | None], T]
    ) -> T:
        """Return a value that covers all processed days, and cache it.

        Processed days are immutable, so `extend` receives only the days since the cached value, and that
        value or None.
        """
        if not (self._cache and self._last_hash):
            return extend(Span(MIN_DAY, self.last_processed_day), None)
        # The first hash identifies the ledger, so the number of entries does not grow with the days.
        key = f"{label} as of {self._first_hash}"
        first_day = MIN_DAY
        previous_value = None
        if encoded_entry := self._cache.read_entry(key):
            entry = decode_message(encoded_entry, _CacheEntry)
            if entry.day_hash == get_day_hash(self.ledger, entry.last_day):
                first_day = entry.last_day + 1
                previous_value = decode_message(bytes(entry.value), value_type)
                if first_day > self.last_processed_day:
                    return previous_value
        value = extend(Span(first_day, self.last_processed_day), previous_value)
        entry = _CacheEntry(self.last_processed_day, self._last_hash, Raw(encode_message(value)))
        self._cache.write_entry(key, encode_message(entry))
        return value

    @cached_property
    def _settings_history(self) -> list[tuple[Day, Settings]]:
        versions = read_config_versions(self.ledger, self.last_processed_day)
        return [(version.first_day, version.settings) for version in versions]

    @cached_property
    def _last_hash(self) -> str | None:
        return get_day_hash(self.ledger, self.last_processed_day)

    @cached_property
    def _first_hash(self) -> str | None:
        return read_first_hash(self.ledger)

    def _extend_history(self, instrument: str, span: Span, previous: _PriceHistory | None) -> _PriceHistory:
        if previous is None or not previous.last_bar:
            previous = None
            span = Span(MIN_DAY, span.last)
        previous_data = (
            MarketData({instrument: previous.last_bar}, {}, previous.last_bar) if previous else None
        )
        products = {instrument: self.products[instrument]}
        new_bars = read_market_data(self.ledger, products, span, previous_data).bars[instrument]
        if previous and not new_bars:
            return previous
        bars = _select_history_columns(new_bars)
        return _PriceHistory(
            previous.bars.concat_rows(bars) if previous else bars, new_bars.take_rows(slice(-1, None))
        )


def _select_history_columns(bars: Bars) -> Bars:
    months = bars.columns.get("month", np.zeros(len(bars)))
    return Bars(bars.days, {"index": bars["index"], "month": months})


@dataclass(frozen=True)
class SnapshotReader:
    """Opens snapshots of the ledger in a state directory."""

    state_directory: Path
    cache: Cache | None = None
    clock: Clock = wall_clock
    has_schedule: bool = True
    """False for a desk that is never overdue, such as the demo."""
    config_file: Path | None = None
    """The desk's configuration file, if known."""

    @contextmanager
    def open_snapshot(self) -> Iterator[LedgerSnapshot]:
        with Ledger.open_readonly(self.state_directory) as ledger:
            yield LedgerSnapshot(ledger, self.clock(), self.cache, self.has_schedule, self.config_file)


def create_cached_reader(
    state_directory: Path,
    clock: Clock = wall_clock,
    has_schedule: bool = True,
    config_file: Path | None = None,
) -> SnapshotReader:
    """Return a reader that uses the default cache.

    Cache keys include `state_directory`, because an edited copy of a ledger has the original's hashes.
    """
    cache = Cache.open_default(lambda: f"{get_source_hash()} {state_directory.resolve()}")
    return SnapshotReader(state_directory, cache, clock, has_schedule, config_file)
