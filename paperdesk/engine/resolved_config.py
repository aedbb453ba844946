"""A configuration with its defaults resolved and its strategies loaded, as the ledger stores it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self
from uuid import uuid4

import numpy as np

from paperdesk.config.base import format_unknown_name
from paperdesk.config.loading import Config, read_bounded_text
from paperdesk.config.settings import OPERATIONAL_TABLES, Settings, StoredSettings
from paperdesk.engine.strategy_process import UserStrategy
from paperdesk.engine.strategy_worker import LoadRequest, PackedParameters
from paperdesk.errors import InputError
from paperdesk.market.calendar import Day, RebalancePeriod, format_day, to_day
from paperdesk.portfolio.loading import (
    build_strategy,
    get_built_in_class,
    get_rebalance_rule,
    get_strategy_path,
)
from paperdesk.portfolio.runner import BookStrategy
from paperdesk.portfolio.schedule import RebalanceSchedule
from paperdesk.portfolio.strategy import Strategy
from paperdesk.portfolio.user_strategy import StrategyDefinition
from paperdesk.portfolio.view import TradingParameters
from paperdesk.signals.registry import get_required_models
from paperdesk.signals.walk_forward import get_first_signal_day

# The ledger does not store `daemon.strategy_seconds`, and a stored strategy has loaded within it before.
_STORED_LOAD_TIMEOUT_SECONDS = 600


def read_strategy_sources(config: Config) -> dict[str, str]:
    """Return the current source of each user strategy, by book."""
    paths = {name: get_strategy_path(book.strategy) for name, book in config.settings.books.items()}
    return {name: read_bounded_text(config.directory / path) for name, path in paths.items() if path}


@dataclass(frozen=True)
class ResolvedConfig:
    """The subprocesses of its user strategies run for as long as it, or a copy of it, is referenced."""

    settings: Settings
    sources: dict[str, str]
    """The source of each user strategy, by book."""
    strategies: dict[str, Strategy | UserStrategy]

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Raises `InputError` if a strategy does not load within `daemon.strategy_seconds`."""
        table = config.settings.model_dump(mode="json", exclude=OPERATIONAL_TABLES)
        return cls._from_table(table, read_strategy_sources(config), config.settings.daemon.strategy_seconds)

    @classmethod
    def from_json(cls, body: str, is_lenient: bool = False, records_files: bool = False) -> Self:
        """With `is_lenient`, a user strategy that no longer loads fails each decision instead of raising.

        `records_files` enables `UserStrategy.list_files_read`.
        """
        stored = json.loads(body)
        return cls._from_table(
            stored["settings"], stored["sources"], _STORED_LOAD_TIMEOUT_SECONDS, is_lenient, records_files
        )

    @classmethod
    def _from_table(
        cls,
        table: dict[str, Any],
        sources: dict[str, str],
        timeout_seconds: float,
        is_lenient: bool = False,
        records_files: bool = False,
    ) -> Self:
        settings = StoredSettings.from_table(table, "")
        load_id = uuid4().hex
        strategies: dict[str, Strategy | UserStrategy] = {}
        for name, book in settings.books.items():
            parameters = _build_trading_parameters(settings, name)
            if name not in sources:
                strategy_class = get_built_in_class(book.strategy, name)
                strategies[name] = build_strategy(
                    strategy_class, book.strategy, book.params, parameters, name
                )
                continue
            definition = StrategyDefinition(book.strategy, sources[name], json.dumps(book.params))
            packed_parameters = PackedParameters.from_parameters(parameters)
            request = LoadRequest(load_id, definition, packed_parameters, name, records_files)
            strategies[name] = strategy = UserStrategy.from_request(request, timeout_seconds)
            if strategy.load_error and not is_lenient:
                raise InputError(strategy.load_error)
        _validate_candidate_books(settings, strategies)
        return cls(settings, sources, strategies)

    def to_json(self) -> str:
        """Return JSON that includes every default, so that a later release's defaults cannot change it."""
        return json.dumps({"settings": self._to_table(), "sources": self.sources})

    def _to_table(self) -> dict[str, Any]:
        table = self.settings.model_dump(mode="json", exclude=OPERATIONAL_TABLES)
        for name, book in table["books"].items():
            rule = self.get_rebalance_rule(name)
            book["rebalance" if isinstance(rule, str) else "rebalance_every"] = rule
            if isinstance(strategy := self.strategies[name], Strategy):
                book["params"] = strategy.model_dump(mode="json")
        return table

    def replace_start(self, start: Day) -> Self:
        settings = StoredSettings.from_table(self._to_table() | {"start": format_day(start)}, "")
        return replace(self, settings=settings)

    def select_books(self, books: Sequence[str], keeps_benchmarks: bool = False) -> Self:
        """Return a copy with only `books`, their candidate books, and the instruments of both.

        With `keeps_benchmarks`, it also has the benchmarks of `books`. Every other `benchmark` is unset.
        """
        table = self._to_table()
        for name in books:
            if name not in table["books"]:
                raise InputError(format_unknown_name("book", name, table["books"]))
        for name, book_table in table["books"].items():
            if not (keeps_benchmarks and name in books):
                book_table["benchmark"] = None
        benchmarks = {table["books"][name]["benchmark"] for name in books}
        selected_books = {*books, *(benchmarks & table["books"].keys())}
        selected_books |= {*self.strategies[name].get_candidate_books() for name in selected_books}
        instruments = {name for book in selected_books for name in self.settings.get_instruments(book)}
        instruments |= benchmarks & table["instruments"].keys()
        table["books"] = _select_keys(table["books"], selected_books)
        table["instruments"] = _select_keys(table["instruments"], instruments)
        return type(self)(
            StoredSettings.from_table(table, ""),
            _select_keys(self.sources, selected_books),
            _select_keys(self.strategies, selected_books),
        )

    def reorder_like(self, earlier: Settings) -> Self:
        """Keep the order of the instruments and books in `earlier`, so that moving a table is no change."""
        tables = {}
        for key in ("instruments", "books"):
            entries = getattr(self.settings, key)
            tables[key] = {name: entries[name] for name in getattr(earlier, key) | entries if name in entries}
        return replace(self, settings=self.settings.model_copy(update=tables))

    def list_differences(self, other: Self) -> list[str]:
        """Return the dotted keys of the settings, and the paths of the strategy files, that differ."""
        paths = {
            str(get_strategy_path(self.settings.books[name].strategy))
            for name, source in self.sources.items()
            if other.sources.get(name, source) != source
        }
        return [*_find_differences(self._to_table(), other._to_table(), ""), *sorted(paths)]

    @property
    def start(self) -> Day:
        assert self.settings.start is not None, "call `replace_start` first"
        return to_day(self.settings.start)

    @property
    def first_day(self) -> Day:
        """The first day that the pipeline processes, which precedes `start` if signals need a warm-up."""
        return get_first_signal_day(self.start) if self.get_signal_models() else self.start

    def get_signal_models(self) -> dict[str, list[str]]:
        """Return the signal models of each instrument that requires any."""
        signals: dict[str, set[str]] = {name: set() for name in self.settings.instruments}
        for book, strategy in self.strategies.items():
            for name in self.settings.get_instruments(book):
                signals[name].update(strategy.signals)
        return {name: get_required_models(declared) for name, declared in signals.items() if declared}

    def get_book_strategy(self, book: str, rebalance_origin: Day | None = None) -> BookStrategy:
        """`rebalance_origin` is the first day of the schedule, by default `start`."""
        names = self.settings.get_instruments(book)
        crypto_instruments = frozenset(
            name for name in names if self.settings.instruments[name].kind == "crypto"
        )
        origin = self.start if rebalance_origin is None else rebalance_origin
        return BookStrategy(
            book,
            self.settings.books[book].strategy,
            self.strategies[book],
            _build_trading_parameters(self.settings, book),
            RebalanceSchedule(origin, self.get_rebalance_rule(book), crypto_instruments),
        )

    def get_rebalance_rule(self, book: str) -> int | RebalancePeriod:
        """Return the book's `rebalance` or `rebalance_every`, or else its strategy's."""
        settings, strategy = self.settings.books[book], self.strategies[book]
        if rule := settings.rebalance or settings.rebalance_every:
            return rule
        if isinstance(strategy, Strategy):
            return get_rebalance_rule(strategy, settings.strategy)
        return strategy.description.rebalance_rule


def _select_keys[T](mapping: dict[str, T], keys: set[str]) -> dict[str, T]:
    return {key: value for key, value in mapping.items() if key in keys}


def _validate_candidate_books(settings: Settings, strategies: Mapping[str, Strategy | UserStrategy]) -> None:
    for book, strategy in strategies.items():
        for candidate in strategy.get_candidate_books():
            if candidate not in strategies:
                reason = format_unknown_name("book", candidate, strategies)
            elif strategies[candidate].get_candidate_books():
                reason = f"{candidate} follows books itself, so it cannot be followed"
            elif missing := {*settings.get_instruments(candidate)} - {*settings.get_instruments(book)}:
                reason = f"{candidate} holds {', '.join(sorted(missing))}, and {book} does not"
            else:
                continue
            raise InputError(f"books.{book}.params: {reason}")


def _build_trading_parameters(settings: Settings, book: str) -> TradingParameters:
    instruments = settings.get_instruments(book)
    products = settings.get_products()
    return TradingParameters(
        tuple(instruments),
        settings.get_costs(book),
        settings.books[book].fill,
        settings.get_close_fill_indices(book),
        np.array([len(product.cycle) if (product := products[name]) else 0.0 for name in instruments]),
    )


def _find_differences(first: Any, second: Any, path: str) -> Iterator[str]:
    if isinstance(first, dict) and isinstance(second, dict):
        for key in first | second:
            yield from _find_differences(first.get(key), second.get(key), f"{path}.{key}" if path else key)
    elif isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        yield from _find_differences(dict(enumerate(first)), dict(enumerate(second)), path)
    elif first != second:
        yield path
