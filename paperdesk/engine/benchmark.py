"""Simulating a book's benchmark: a passive book with the same cash, costs and fill rule, in the same broker.

It depends only on stored inputs and on the configuration of each day, so later days never change a value.
"""

import json
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np

from paperdesk.config.history import ConfigVersion, merge_settings
from paperdesk.engine.book import BookStage
from paperdesk.engine.history import ConfigHistory
from paperdesk.engine.resolved_config import ResolvedConfig
from paperdesk.engine.strategy_process import create_evaluator
from paperdesk.execution.broker import BrokerSettings
from paperdesk.ledger.configs import read_config_versions
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.inputs import read_market_data
from paperdesk.ledger.queries import read_daily_equity
from paperdesk.ledger.results import SpanResults, commit_results
from paperdesk.market.bars import Bars
from paperdesk.market.calendar import MIN_DAY, Day, Span

REBALANCE_DAYS = 21


class _FractionalLotHistory(ConfigHistory):
    """Whole lots would leave a small account in cash, and no setting allows a fraction of a contract."""

    def build_broker_settings(self, book: str) -> BrokerSettings:
        settings = super().build_broker_settings(book)
        return replace(settings, lot_sizes=np.zeros_like(settings.lot_sizes))


def simulate_benchmark(ledger: Ledger, book: str, opening_cash: float, last_day: Day) -> Bars:
    """Return the benchmark's `read_daily_equity` through the processed day `last_day`. `ledger` is only read.

    The account holds the instrument that `benchmark` names, or else equal weights of the book's instruments.
    """
    build_config = partial(_build_benchmark_config, book, opening_cash)
    versions_by_body = groupby(read_config_versions(ledger, last_day), build_config)
    versions = [ConfigVersion(next(group).first_day, body) for body, group in versions_by_body]
    instruments = _FractionalLotHistory(versions).build_broker_settings(book).instruments
    settings = merge_settings(versions)
    products = settings.get_fetched_products()
    market = read_market_data(
        ledger, {name: products[name] for name in (*instruments, *settings.fx)}, Span(MIN_DAY, last_day)
    )
    last_days = [*(version.first_day - 1 for version in versions[1:]), last_day]
    # A separate ledger holds the account's state and positions, and none of the desk's halt commands.
    with Ledger.create_empty(None) as benchmark_ledger:
        benchmark_ledger.initialize_schema("replay")
        for index, version in enumerate(versions):
            history = _FractionalLotHistory(versions[: index + 1])
            span = Span(max(version.first_day, history.start), last_days[index])
            if span.first > span.last:
                continue
            config = ResolvedConfig.from_json(version.body)
            stage = BookStage(config, history, benchmark_ledger, partial(create_evaluator, None))
            books = stage.run_books(market, span, {book: {}})
            commit_results(benchmark_ledger, SpanResults(span, {}, {}, [], books, []), [], release_id="")
        return read_daily_equity(benchmark_ledger, book)


def _build_benchmark_config(book: str, opening_cash: float, version: ConfigVersion) -> str:
    """Return the body of `version` with the benchmark of `book` as its only book, under the same name."""
    table = json.loads(version.body)["settings"]
    book_table = table["books"].get(book)
    table["books"] = {}
    if book_table is not None:
        if (benchmark := book_table.get("benchmark")) in table["instruments"]:
            # Unlike buy-and-hold, a daily weight of 1 also invests the proceeds of an earlier benchmark.
            book_table |= {"strategy": "equal-weight", "instruments": [benchmark], "rebalance_every": 1}
        else:
            book_table |= {"strategy": "equal-weight", "rebalance_every": REBALANCE_DAYS}
        table["books"][book] = book_table | {
            "params": {},
            "cash": max(opening_cash, 0),
            "positions": {},
            "deposit": None,
            "rebalance": None,
            "benchmark": None,
            "dividends": "reinvest",
            "risk": {"enabled": False},
        }
    return json.dumps({"settings": table, "sources": {}})
