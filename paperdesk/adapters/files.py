"""The source for price files and DataFrames."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from paperdesk.adapters.adjustments import (
    add_capital_gains,
    convert_to_raw_prices,
    extract_actions,
    rescale_prices,
)
from paperdesk.adapters.base import (
    ContractStrip,
    Feed,
    Request,
    select_usable_bars,
    select_valid_bars,
)
from paperdesk.adapters.estimates import estimate_contracts
from paperdesk.adapters.futures import build_held_chain, is_held_contract_table, require_expiry_dates
from paperdesk.adapters.tabular.grid import Grid, load_file, load_frame
from paperdesk.adapters.tabular.table import read_table
from paperdesk.errors import InputError, SourceUnavailableError
from paperdesk.market.bars import OHLCV, PRICES, Bars, select_root
from paperdesk.market.calendar import MIN_DAY, Span, TradingHours, format_day
from paperdesk.market.currencies import to_main_unit
from paperdesk.market.rolls import to_contract_chain

WRITE_TIMEOUT_SECONDS = 120
"""For this long after a file is modified, a live desk waits for a last row that has no line end."""


class FileSource:
    def __init__(self, base_directory: Path) -> None:
        self._base_directory = base_directory

    def fetch_feed(self, request: Request) -> Feed:
        cache_key = request.symbol, request.read_options.encoding, request.read_options.sheet
        if cache_key not in request.cache:
            request.cache[cache_key] = self._load_grid(request)
        return build_feed(request.cache[cache_key], request)

    def _load_grid(self, request: Request) -> Grid:
        if request.frame is not None:
            return load_frame("the frame", request.frame)
        path = self._base_directory / os.path.expanduser(request.symbol)  # noqa: PTH111 (never raises)
        return load_file(path, request.read_options, WRITE_TIMEOUT_SECONDS if request.is_live else 0)


def build_feed(grid: Grid, request: Request) -> Feed:
    """Return the requested instrument's unadjusted bars, corporate actions and currency."""
    table, currency = read_table(grid, request)
    location = grid.location
    if request.strip:
        return Feed(
            _build_contract_chain(table, location, request.strip, request.stored_bars),
            TradingHours(),
            has_implicit_holidays=True,
        )
    if "close" not in table.columns:
        # Discard open, high and low: nothing indicates whether they are adjusted too.
        other_columns = table.select_columns(name for name in table.columns if name not in PRICES)
        table = other_columns.assign_columns({"close": table["adj_close"]})
        request = replace(request, prices="adjusted")
    reports_splits = bool({"split", "adj_close"} & table.columns.keys())
    blank = np.full(len(table), np.nan)
    table = Bars(table.days, dict.fromkeys((*OHLCV, "dividend", "split"), blank) | table.columns)
    if "capital_gain" in table.columns:
        table = table.assign_columns(
            {"dividend": add_capital_gains(table["dividend"], table["capital_gain"])}
        )
    if not np.isfinite(table["close"]).any():
        raise InputError(f"{location}: the file has no prices; every close is blank")

    currency, stated_unit = to_main_unit(currency)
    # Pence are converted once, whether the header, the setting or both state them.
    unit = min(stated_unit, to_main_unit(request.currency)[1])
    raw_bars, ambiguities = convert_to_raw_prices(table, request.prices, request.stored_bars, unit, location)
    bars, actions = rescale_prices(
        select_usable_bars(request, raw_bars.select_columns(OHLCV)), extract_actions(raw_bars), unit
    )
    return Feed(
        bars,
        TradingHours(weekends=request.kind == "crypto"),
        actions,
        currency,
        has_implicit_holidays=True,
        ambiguities=ambiguities,
        reports_splits=reports_splits,
    )


def _build_contract_chain(table: Bars, location: str, strip: ContractStrip, stored_bars: Bars) -> Bars:
    """Return the file's contract chain.

    A file without a `contract` column is the unadjusted front month, from which the contracts are estimated.
    """
    has_contracts = "contract" in table.columns
    blank_prices = dict.fromkeys(PRICES, np.full(len(table), np.nan))
    bars = select_valid_bars(Bars(table.days, blank_prices | table.columns), allow_negative=has_contracts)
    if not bars:
        raise InputError(f"{location}: the file has no prices; every close is blank or invalid")
    if is_held_contract_table(bars, strip.spec):
        return build_held_chain(bars, strip)
    require_expiry_dates(strip.spec)
    if has_contracts:
        return to_contract_chain(bars, bars["contract"])
    # Estimates begin after the stored bars, so ingestion cannot see that the file lost some of those.
    if bars.days[-1] < select_root(stored_bars, strip.spec.root).days.max(initial=MIN_DAY):
        raise SourceUnavailableError(f"{location} has no bars after {format_day(bars.days[-1])}")
    months = list(strip.iter_months(Span(int(bars.days[0]), int(bars.days[-1]))))
    return estimate_contracts(bars, months, strip, stored_bars)
