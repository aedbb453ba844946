"""A book's performance metrics and trade totals, from its stored equity and fills."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from msgspec import Struct

from paperdesk.analytics.equity import EquityCurve
from paperdesk.analytics.performance import Performance, compute_performance
from paperdesk.config.settings import BookSettings
from paperdesk.ledger import packed
from paperdesk.ledger.configs import read_config_versions, read_settings
from paperdesk.ledger.database import Ledger, rows_to_bars, to_float_array
from paperdesk.ledger.queries import read_daily_equity
from paperdesk.market.bars import Floats
from paperdesk.market.calendar import MIN_DAY, Days, Span, format_day, format_days
from paperdesk.market.costs import compute_accrual
from paperdesk.market.currencies import get_decimals, to_minor_units


class TradeTotals(Struct):
    traded: dict[str, float] = {}
    """By date, the notional bought plus the notional sold, without fills that no order caused."""
    paid: dict[str, float] = {}
    """By instrument, the notional bought minus the notional sold, in minor units."""
    fees: dict[str, float] = {}
    """By instrument, in minor units."""


def read_cash_returns(ledger: Ledger, days: Days) -> Floats:
    """Return the interest on one unit of cash from each of `days` to the next."""
    rates = rows_to_bars(ledger.fetch_all("SELECT date, rate FROM rates ORDER BY date"), ["rate"])
    published_rates = np.concatenate([[0.0], rates["rate"]])[rates.find_latest_rows(days) + 1]
    annual_rates = published_rates
    for version in read_config_versions(ledger):
        cash_rate = version.settings.cash_rate
        version_rates = published_rates if isinstance(cash_rate, str) else cash_rate
        annual_rates = np.where(days < version.first_day, annual_rates, version_rates)
    return np.diff(days) * compute_accrual(annual_rates[:-1] / 100, 1)


def read_performance(
    ledger: Ledger, book: str, settings: BookSettings, trade_totals: TradeTotals | None = None
) -> Performance:
    """Return the book's metrics over all its days. Passing `trade_totals` avoids reading its fills."""
    daily = read_daily_equity(ledger, book)
    if not daily:
        return Performance(settings.cash, settings.cash, 0.0, 0.0)
    span = Span(MIN_DAY, int(daily.days[-1]))
    trade_totals = trade_totals or read_trade_totals(ledger, book, settings.currency, span)
    traded_notionals = np.array([trade_totals.traded.get(date, 0.0) for date in format_days(daily.days)])
    performance = compute_performance(
        EquityCurve.from_daily_equity(daily, settings.cash),
        daily["fees"] + daily["slippage"] + daily["borrow"],
        traded_notionals,
        read_cash_returns(ledger, daily.days),
    )
    return replace(performance, cash=float(daily["cash"][-1]))


def read_book_performances(ledger: Ledger) -> dict[str, Performance]:
    return {name: read_performance(ledger, name, book) for name, book in read_settings(ledger).books.items()}


def read_trade_totals(
    ledger: Ledger, book: str, currency: str, span: Span, earlier: TradeTotals | None = None
) -> TradeTotals:
    """Return the totals of the book's fills in `span`. If `earlier` is given, update it and return it."""
    totals = earlier or TradeTotals()
    multipliers = read_multipliers(ledger)
    scale = 10.0 ** get_decimals(currency)
    rates = read_conversion_rates(ledger, book, span)
    batches = packed.read_columns(
        ledger, "fills", "book = ? AND date BETWEEN ? AND ?", book, *map(format_day, span)
    )
    for dates, _, instruments, contracts, quantities, prices, fees, reasons, _ in batches:
        notionals = compute_notionals(multipliers, contracts, quantities, prices)
        if rates:
            notionals *= [rates.get(key, 1.0) for key in zip(dates, instruments, strict=True)]
        is_trade = ~np.isin(np.array(reasons, object), ("split", "delisting", "opening"))
        _accumulate_by_key(dates, (totals.traded, np.abs(notionals) * is_trade))
        _accumulate_by_key(
            instruments,
            (totals.paid, to_minor_units(notionals, scale)),
            (totals.fees, to_minor_units(to_float_array(fees), scale)),
        )
    return totals


def read_conversion_rates(ledger: Ledger, book: str, span: Span) -> dict[tuple[str, str], float]:
    """Return the value of each foreign instrument's currency in the book's, by date and instrument."""
    query = "SELECT date, instrument, rate FROM conversions WHERE book = ? AND date BETWEEN ? AND ?"
    rows = ledger.fetch_all(query, book, *map(format_day, span))
    return {(date, instrument): rate for date, instrument, rate in rows}


def read_revaluations(ledger: Ledger, book: str, currency: str) -> dict[str, float]:
    """Return by foreign instrument how much exchange rates changed the notional held, in minor units."""
    query = (
        "SELECT date, instrument, rate, lead(rate, 1, rate) OVER (PARTITION BY instrument ORDER BY date)"
        " FROM conversions WHERE book = ?"
    )
    rates = {(date, instrument): values for date, instrument, *values in ledger.fetch_all(query, book)}
    totals: dict[str, float] = {}
    if not rates:
        return totals
    multipliers, scale = read_multipliers(ledger), 10.0 ** get_decimals(currency)
    for dates, _, instruments, contracts, quantities, prices in packed.read_columns(
        ledger, "positions", "book = ?", book
    ):
        keys = zip(dates, instruments, strict=True)
        day_rates, next_rates = np.array([rates.get(key, [1.0, 1.0]) for key in keys]).reshape(-1, 2).T
        notionals = compute_notionals(multipliers, contracts, quantities, prices)
        changes = to_minor_units(notionals * day_rates, scale) * (next_rates / day_rates - 1)
        _accumulate_by_key(instruments, (totals, np.rint(changes)))
    return totals


def read_multipliers(ledger: Ledger) -> dict[str, float]:
    """Return the contract multiplier of each futures root in any stored configuration."""
    rows = ledger.fetch_all("SELECT json_extract(body, '$.settings.roots') FROM configs ORDER BY effective")
    return {name: root["multiplier"] for (roots,) in rows for name, root in json.loads(roots).items()}


def compute_notionals(
    multipliers: dict[str, float],
    contracts: Sequence[str],
    quantities: Sequence[float],
    prices: Sequence[float],
) -> Floats:
    """Return each row's signed notional. `multipliers` is keyed by futures root."""
    # A contract's name is its root, a month code and two digits.
    by_contract = {contract: multipliers.get(contract[:-3], 1.0) for contract in set(contracts)}
    row_multipliers = to_float_array([*map(by_contract.get, contracts)])
    return to_float_array(quantities) * row_multipliers * to_float_array(prices)


def _accumulate_by_key(keys: Sequence[Any], *accumulators: tuple[dict[str, float], Floats]) -> None:
    """For each pair of totals and amounts, add each amount to the total of its row's key."""
    key_indices = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    row_indices = np.fromiter(map(key_indices.get, keys), np.int64, len(keys))
    for totals, amounts in accumulators:
        for key, amount in zip(key_indices, np.bincount(row_indices, amounts).tolist(), strict=True):
            totals[key] = totals.get(key, 0.0) + amount
