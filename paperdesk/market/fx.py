"""Exchange rates, and a book's market data in the book's currency."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from paperdesk.errors import InputError
from paperdesk.market.bars import Bars
from paperdesk.market.calendar import MIN_DAY, Days
from paperdesk.market.currencies import SUBUNIT_CURRENCIES, split_pair, to_main_unit
from paperdesk.market.data import MarketData

RatePath = list[tuple[str, int]]
"""Currency pairs, each with the exponent (1 or -1) of its rate in the product that converts an amount."""


def find_rate_path(pairs: Iterable[str], currency: str, book_currency: str) -> RatePath | None:
    """Return the shortest chain of `pairs` that converts `currency` to `book_currency`, or None."""
    if currency == book_currency:
        return []
    paths: dict[str, RatePath] = {SUBUNIT_CURRENCIES.get(currency, currency): []}
    edges = []
    for pair in sorted(pairs):
        base, quote = split_pair(pair)
        edges += [(base, quote, pair, 1), (quote, base, pair, -1)]
    queue = [*paths]
    for source in queue:
        for start, end, pair, exponent in edges:
            if start == source and end not in paths:
                paths[end] = [*paths[source], (pair, exponent)]
                queue.append(end)
    return paths.get(book_currency)


def merge_pairs(pair_versions: Sequence[Iterable[str]]) -> tuple[str, ...]:
    """Return the pairs of the last configuration version, and each earlier pair that they cannot replace.

    An instrument that was removed together with its pair still needs a rate for its sale.
    """
    pairs = [*pair_versions[-1]]
    for earlier_pairs in reversed(pair_versions[:-1]):
        for pair in earlier_pairs:
            if find_rate_path(pairs, *split_pair(pair)) is None:
                pairs.append(pair)
    return tuple(pairs)


def convert_market(
    market: MarketData, currencies: Mapping[str, str], book_currency: str, pairs: Sequence[str]
) -> MarketData:
    """Return `market` for a book whose instruments have `currencies`. `pairs` name rates in `market.bars`.

    A foreign instrument gains the column `rate`, and loses its bars from before the first rate. Its `index`
    is in the book's currency, while its prices stay as traded. A future's index is not converted, because
    only its profit is exposed to the exchange rate.
    """
    foreign_currencies = {name: code for name, code in currencies.items() if code != book_currency}
    if not foreign_currencies:
        return market
    histories, rate_histories = dict(market.bars), {}
    for name, currency in foreign_currencies.items():
        if (path := find_rate_path(pairs, currency, book_currency)) is None:
            raise InputError(f"{name} is in {currency}, and no [fx] rate converts that to {book_currency}")
        rates = _multiply_rates(market, path, to_main_unit(currency)[1])
        bars = market.bars[name]
        bars = bars.take_rows(rates.find_latest_rows(bars.days) >= 0)
        bar_rates = rates["close"][rates.find_latest_rows(bars.days)]
        columns = {"rate": bar_rates}
        if "notional" not in bars.columns:
            columns |= {"index": bars["index"] * bar_rates, "shares": bars["shares"] * bar_rates}
        histories[name], rate_histories[name] = bars.assign_columns(columns), rates
    return replace(market, bars=histories, conversion_rates=rate_histories)


def _multiply_rates(market: MarketData, path: RatePath, factor: float) -> Bars:
    """Return the rate in force from each day, and whether that day's rate of any pair is missing."""
    if not path:
        return Bars(np.array([MIN_DAY]), {"close": np.array([factor]), "is_missing": np.zeros(1)})
    missing_days = np.concatenate([market.missing_bars[pair] for pair, _ in path])
    days: Days = np.unique(np.concatenate([missing_days, *(market.bars[pair].days for pair, _ in path)]))
    rates = np.full(len(days), factor)
    for pair, exponent in path:
        bars = market.bars[pair]
        # A day before the first bar has row -1, which selects the appended NaN.
        pair_rates = np.append(bars["close"], np.nan)[bars.find_latest_rows(days)]
        rates = rates * pair_rates if exponent > 0 else rates / pair_rates
    history = Bars(days, {"close": rates, "is_missing": np.isin(days, missing_days).astype(float)})
    return history.take_rows(~np.isnan(rates))
