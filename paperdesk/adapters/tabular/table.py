"""Conversion of a grid to one instrument's validated bars. Errors name the line and the value."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from paperdesk.adapters.base import Request
from paperdesk.adapters.futures import normalize_contract_names, select_last_daily_prices
from paperdesk.adapters.tabular.cells import CellError, find_currency, parse_numbers
from paperdesk.adapters.tabular.columns import COLUMN_NUMBERS_HINT, detect_columns, is_ohlc_order
from paperdesk.adapters.tabular.dates import Dates, parse_dates
from paperdesk.adapters.tabular.grid import Grid
from paperdesk.config.base import format_unknown_name
from paperdesk.config.instruments import ReadOptions
from paperdesk.market.bars import PRICES, Bars, Mask
from paperdesk.market.calendar import Days
from paperdesk.market.contracts import ContractSpec

_OTHER_CONTRACT_FIELDS = ("forward_contract", "carry_contract")
_TEXT_FIELDS = ("date", "symbol", "contract", *_OTHER_CONTRACT_FIELDS)


def read_table(grid: Grid, request: Request) -> tuple[Bars, str | None]:
    """Return the requested instrument's recognized columns, oldest row first, and its stated currency."""
    if not grid.lines:
        raise grid.create_error("the table has no prices")
    indices = detect_columns(grid, request.read_options, request.name)
    symbol = request.read_options.symbol or request.name
    rows: Sequence[int] = range(len(grid.lines))
    try:
        dates = _read_dates(grid, indices["date"], request.read_options)
        if (symbol_index := indices.pop("symbol", None)) is not None:
            if (key := (symbol_index, indices["date"])) not in grid.cache:
                grid.cache[key] = _group_rows_by_symbol(grid.get_text(symbol_index), dates.days)
            rows_by_symbol, has_several_series = grid.cache[key]
            if request.read_options.symbol or (has_several_series and not request.strip):
                if not (rows := rows_by_symbol.get(symbol.upper(), [])):
                    reason = format_unknown_name("symbol", symbol, rows_by_symbol)
                    raise grid.create_error(f"set read.symbol: {reason}")
                dates = Dates(dates.days[rows], dates.seconds[rows])
            elif has_several_series:
                indices.setdefault("contract", symbol_index)
        bars = _parse_bars(grid, indices, rows, dates, request)
    except CellError as error:
        row = rows[error.row]
        text = grid.get_text(indices[error.column])[row].strip()[:80]
        raise grid.create_error(f"{error.column} {text!r} {error.reason}", grid.lines[row]) from None
    return bars, _detect_currency(grid, indices.get("close", indices.get("adj_close", 0)), rows[0], symbol)


def _read_dates(grid: Grid, index: int, options: ReadOptions) -> Dates:
    if (key := (index, options.date_order, options.timezone)) not in grid.cache:
        days, seconds = parse_dates(cells := grid.get_text(index), options)
        # CoinGecko stamps a price with its sampling time, so a price at midnight is the previous day's close.
        titles = {re.sub(r"[\W_]|s$", "", title.lower()) for row in grid.header[:1] for title in row}
        is_market_chart = {"price", "marketcap", "totalvolume"} <= titles and re.search(r":|\d{10}", cells[0])
        has_snapshots = "snappedat" in titles or is_market_chart
        grid.cache[key] = Dates(days - (seconds < 3600) if has_snapshots else days, seconds)
    return cast(Dates, grid.cache[key])


def _detect_currency(grid: Grid, close_index: int, row: int, symbol: str) -> str | None:
    """Return the currency in the close's header cells, in its cell in `row`, or in a `currency` column."""
    titles = grid.header[0] if grid.header else []
    # A title that is only a code names the series, as in a table of exchange rates.
    texts = [title for title in titles[close_index : close_index + 1] if len(title) > 3]
    texts += [header_row[close_index] for header_row in grid.header[1:]]
    indices = [close_index, *(index for index, title in enumerate(titles) if title.lower() == "currency")]
    texts += [str(grid.columns[index][row]) for index in indices]
    return next(filter(None, (find_currency(text, symbol.upper()) for text in texts)), None)


def _group_rows_by_symbol(symbols: Sequence[str], days: Days) -> tuple[dict[str, list[int]], bool]:
    """Return each symbol's rows, and whether the symbols are several series rather than one renamed."""
    groups = defaultdict(list)
    for row, text in enumerate(symbols):
        groups[text.strip().upper()].append(row)
    return groups, len(groups) > 1 and len(np.unique(days)) < len(days)


def _reject_cells(is_invalid: Mask, column: str, reason: str) -> None:
    if is_invalid.any():
        raise CellError(column, int(is_invalid.argmax()), reason)


def _parse_bars(
    grid: Grid, indices: dict[str, int], rows: Sequence[int], dates: Dates, request: Request
) -> Bars:
    def select_rows(cells: Any) -> Any:
        if len(rows) == len(cells):
            return cells
        return cells[rows] if isinstance(cells, np.ndarray) else [cells[row] for row in rows]

    prefer_decimal_point = grid.prefer_decimal_point or _implies_decimal_point(grid, indices)
    cells = {
        name: select_rows(grid.columns[index]) for name, index in indices.items() if name not in _TEXT_FIELDS
    }
    is_rate = request.kind == "rate"
    columns = parse_numbers(
        cells, request.read_options.decimal, prefer_decimal_point=prefer_decimal_point, allow_percent=is_rate
    )
    for name, values in columns.items():
        if name in ("close", "adj_close") and not (is_rate or request.strip):
            _reject_cells(values <= 0, name, "is not a positive price")
        # Interactive Brokers writes -1 for a missing volume.
        if name == "volume":
            columns[name] = values = np.where(values == -1, np.nan, values)
        if name not in (*PRICES, "adj_close", "forward", "carry"):
            _reject_cells(values < 0, name, "is negative")
        if name == "split":
            is_split = (values > 0) & (values != 1)
            reason = "is followed by another split, so it is a cumulative factor; set read.columns.split = 0"
            _reject_cells(is_split[1:] & is_split[:-1] & (np.diff(dates.days) != 0), name, reason)
    bars = Bars(dates.days, columns)
    contracts = np.full(len(rows), "")
    if "contract" in indices:
        spec = request.strip.spec if request.strip else None
        contracts = _parse_contracts(select_rows(grid.get_text(indices["contract"])), spec)
        bars = bars.assign_columns({"contract": contracts} if spec else {})
        if spec and "forward_contract" in indices:
            for name in indices.keys() & _OTHER_CONTRACT_FIELDS:
                names = normalize_contract_names(select_rows(grid.get_text(indices[name])), spec)
                bars = bars.assign_columns({name: names})
            return select_last_daily_prices(bars, dates.seconds)

    bars = _deduplicate_rows(bars, contracts, dates.seconds)
    # A weekly or monthly row is dated at the start of its period, which would leak a future close.
    steps = np.diff(np.unique(bars.days))
    if "high" in columns and not is_rate and len(steps) > 3 and steps.min() > 4:
        raise grid.create_error(f"rows are {steps.min()}+ days apart; use daily, not weekly or monthly rows")
    is_order_assumed = not grid.header and not request.read_options.columns and "open" in columns
    if is_order_assumed and not is_ohlc_order(bars.columns):
        raise grid.create_error(f"there is no header, and the prices are not OHLC; {COLUMN_NUMBERS_HINT}")
    return bars


def _implies_decimal_point(grid: Grid, indices: dict[str, int]) -> bool:
    """Return whether year-first dates under the title `date` imply a decimal point.

    They do not if some closes have no separator, as in 998 and 1.002.
    """
    date_index = indices["date"]
    closes = grid.get_text(indices.get("close", indices.get("adj_close", 0)))
    has_english_title = grid.header and grid.header[0][date_index].lower().strip("<>") == "date"
    is_year_first = has_english_title and re.match(r"\s*\d{4}[-.]", grid.get_text(date_index)[0])
    return bool(is_year_first) and not any(map(str.isdigit, map(str.strip, closes)))


def _parse_contracts(cells: Sequence[str], spec: ContractSpec | None) -> np.ndarray:
    if spec is None:
        has_contract = np.array([bool(text.strip()) for text in cells])
        _reject_cells(has_contract, "contract", 'is a futures contract; set kind = "future" and its `root`')
        return np.full(len(cells), "")
    contracts = normalize_contract_names(cells, spec)
    _reject_cells(contracts == "", "contract", f"is not a name such as {spec.root}K20 or 2020-05")
    return contracts


def _deduplicate_rows(bars: Bars, contracts: np.ndarray, seconds: Days) -> Bars:
    """Sort `bars` and drop exact duplicates. Raise `CellError` for intraday or conflicting rows."""
    names, contract_indices = np.unique(contracts, return_inverse=True)
    keys = bars.days * len(names) + contract_indices
    _, first_rows, key_indices = np.unique(keys, return_index=True, return_inverse=True)
    original_rows = first_rows[key_indices]
    reason = "is a second time in one day; intraday rows are not daily bars"
    _reject_cells(seconds != seconds[original_rows], "date", reason)
    reason = "appears twice with different values; intraday rows are not read, and futures need a `contract`"
    for values in bars.columns.values():
        # `x == x` is false only for NaN, so two blank cells do not conflict.
        originals = values[original_rows]
        _reject_cells((values != originals) & ((values == values) | (originals == originals)), "date", reason)
    return bars.take_rows(first_rows)
