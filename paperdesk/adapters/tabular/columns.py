"""Column detection: which columns belong to an instrument, and which field each one holds."""

import re

import numpy as np

from paperdesk.adapters.tabular.dates import is_date
from paperdesk.adapters.tabular.grid import Grid
from paperdesk.adapters.tabular.layout import classify_title
from paperdesk.config.base import format_unknown_name
from paperdesk.config.instruments import ReadOptions
from paperdesk.market.bars import OHLCV, PRICES, Floats

_HEADERLESS_FIELDS = {1: ("close",), 4: PRICES, 5: OHLCV}
# After the Unix timestamp, Kraken's candles have 6 columns and Binance's have 11.
_CANDLE_FIELDS = {6: OHLCV, 11: OHLCV}
_FIELD_ABBREVIATIONS = {"o": "open", "h": "high", "l": "low", "c": "close", "v": "volume", "t": "date"}
_CLOSE_FIELDS = {"close", "adj_close"}
_SHARED_FIELDS = {"date", "symbol", "contract"}
COLUMN_NUMBERS_HINT = "set read.columns to their numbers, such as { date = 1, close = 5 }"

FieldsByIndex = dict[int, tuple[str, int]]
"""The field name and rank of each recognized title, by column index."""


def detect_columns(grid: Grid, options: ReadOptions, name: str) -> dict[str, int]:
    """Return the column index of each field. `name` selects the instrument in a table of several."""
    configured: dict[str, int] = {
        column: _resolve_column(grid, column, title) for column, title in options.columns.items()
    }
    if grid.header:
        detected = _detect_by_title(grid, options, name, configured)
    elif configured.keys() & _CLOSE_FIELDS:
        detected = {}
    else:
        detected = _detect_by_count(grid)
    indices = {column: index for column, index in (detected | configured).items() if index >= 0}
    # Capital gains are part of the dividend, so ignoring that column ignores them too.
    if configured.get("dividend") == -1 and "capital_gain" not in configured:
        indices.pop("capital_gain", None)
    if "date" not in indices:
        indices["date"] = _find_date_column(grid, set(indices.values()))
    if not indices.keys() & _CLOSE_FIELDS:
        indices["close"] = _find_only_value_column(grid, indices, name)
    return indices


def is_ohlc_order(prices: dict[str, Floats]) -> bool:
    """Return whether `prices` is consistent with the column order open, high, low, close."""
    open_price, high, low, close = (prices[name] for name in PRICES)
    is_outside_range = (high < np.maximum(open_price, close)) | (low > np.minimum(open_price, close))
    # In the right order, an open is nearer to the previous close than a close is to the previous open.
    overnight_moves = np.nansum(np.abs(open_price[1:] - close[:-1]))
    two_day_moves = np.nansum(np.abs(close[1:] - open_price[:-1]))
    return bool(is_outside_range.mean() <= 0.2 and overnight_moves <= two_day_moves)


def _resolve_column(grid: Grid, column: str, title: str | int) -> int:
    """Return the index for a `read.columns` value: a title or a 1-based number. 0 gives -1 (ignored)."""
    if isinstance(title, int):
        if not 0 <= title <= len(grid.columns):
            raise grid.create_error(
                f"read.columns.{column} is {title}, but the table has {len(grid.columns)} columns"
            )
        return title - 1
    titles = grid.header[0] if grid.header else []
    indices = [index for index, candidate in enumerate(titles) if candidate.lower() == title.strip().lower()]
    if not indices:
        raise grid.create_error(f"read.columns.{column}: {format_unknown_name('column', title, titles)}")
    if len(indices) > 1:
        raise grid.create_error(f"read.columns.{column}: several columns are named {title!r}; use a number")
    return indices[0]


def _detect_by_count(grid: Grid) -> dict[str, int]:
    """Infer the fields of a table without a header from its number of columns."""
    # MetaTrader writes the time in a separate column.
    indices = [index for index in range(1, len(grid.columns)) if ":" not in grid.get_text(index)[0]]
    has_unix_timestamp = re.fullmatch(r"\d{10,}", grid.get_text(0)[0])
    fields_by_count = _HEADERLESS_FIELDS | (_CANDLE_FIELDS if has_unix_timestamp else {})
    if not (columns := fields_by_count.get(len(indices))):
        raise grid.create_error(f"there is no header, so {COLUMN_NUMBERS_HINT}")
    return dict(zip(columns, indices, strict=False))


def _detect_by_title(
    grid: Grid, options: ReadOptions, name: str, configured: dict[str, int]
) -> dict[str, int]:
    titles = grid.header[0]
    if "fields" not in grid.cache:
        grid.cache["fields"] = _classify_titles(grid)
    fields: FieldsByIndex = grid.cache["fields"]
    columns = [column for column, _ in fields.values()]
    is_single_instrument = len(set(columns) & set(PRICES)) > 2 or any(
        column in _CLOSE_FIELDS and rank < 2 for column, rank in fields.values()
    )

    symbol = (options.symbol or name).lower()
    instrument_fields = {}
    labelled_indices = [
        index for row in grid.header[1:] for index, cell in enumerate(row) if cell and cell.lower() == symbol
    ]
    if max(map(columns.count, _CLOSE_FIELDS)) > 1:
        instrument_fields = {index: fields[index] for index in labelled_indices if index in fields}
    if not instrument_fields and not is_single_instrument:
        instrument_fields = _find_symbol_columns(symbol, titles) or _find_euro_rate_column(symbol, titles)
    if instrument_fields or (
        configured.keys() & _CLOSE_FIELDS and not is_single_instrument and 2 * len(fields) <= len(titles)
    ):
        # The remaining columns belong to other instruments, even those with the tickers LOW and OPEN.
        shared_fields = _SHARED_FIELDS if is_single_instrument else _SHARED_FIELDS | {"dividend", "split"}
        fields = {
            index: field for index, field in fields.items() if field[0] in shared_fields
        } | instrument_fields
    elif options.symbol and "symbol" not in [*columns, *configured] and not labelled_indices:
        raise grid.create_error(f"read.symbol: {format_unknown_name('column', options.symbol, titles)}")

    detected: dict[str, int] = {}
    for index, (column, rank) in sorted(fields.items(), key=lambda item: item[1][1]):
        is_configured = column in configured or index in configured.values()
        if is_configured or (first_index := detected.setdefault(column, index)) == index:
            continue
        # Exchanges list the base currency volume first, then the quote currency volume.
        if fields[first_index][1] == rank and column != "symbol" and not (column == "volume" and rank):
            remedy = f"set {'read.symbol or ' if grid.header[1:] else ''}read.columns.{column}"
            raise grid.create_error(
                f"there are two {column} columns, {first_index + 1} and {index + 1}; {remedy}"
            )
    return detected


def _classify_titles(grid: Grid) -> FieldsByIndex:
    titles = [title.lower() for title in grid.header[0]]
    fields = {index: field for index, title in enumerate(titles) if (field := classify_title(title))}
    if set("ohlc") <= set(titles):
        fields |= {
            titles.index(key): (name, 1) for key, name in _FIELD_ABBREVIATIONS.items() if key in titles
        }
    # yfinance writes Price, Ticker and Date in the header rows of the date column.
    has_date = any(column == "date" for column, _ in fields.values())
    if grid.header[1:] and not has_date and is_date(grid.get_text(0)[0]):
        fields[0] = ("date", 0)
    return fields


def _find_symbol_columns(symbol: str, titles: list[str]) -> FieldsByIndex:
    """Return the columns whose title contains `symbol`, such as SPY, SPY.Close and Open_SPY."""
    fields = {}
    for index, title in enumerate(map(str.lower, titles)):
        if symbol and symbol in title:
            match = re.fullmatch(rf"{re.escape(symbol)}[ ._:]+(.+)|(.+?)[ ._:]+{re.escape(symbol)}", title)
            if field := ("close", 1) if title == symbol else match and classify_title(match[1] or match[2]):
                fields[index] = field
    return fields


def _find_euro_rate_column(symbol: str, titles: list[str]) -> FieldsByIndex:
    """Return the column of a pair such as EURUSD in the ECB's table, whose titles are currency codes."""
    codes = [title.lower() for title in titles]
    quote = symbol[3:].removeprefix("/")
    is_euro_table = {"usd", "gbp", "jpy"} <= {*codes} and "eur" not in codes
    is_euro_pair = symbol.startswith("eur") and len(quote) == 3
    return {codes.index(quote): ("close", 1)} if is_euro_table and is_euro_pair and quote in codes else {}


def _find_only_value_column(grid: Grid, indices: dict[str, int], name: str) -> int:
    """Return the index of the only unassigned column, which is the close regardless of its title."""
    titles = grid.header[0] if grid.header else []
    candidates = [
        index for index in range(len(titles)) if index not in indices.values() and any(grid.get_text(index))
    ]
    # pandas writes its index in a column without a title.
    candidates = [index for index in candidates if titles[index]] or candidates
    if len(candidates) != 1 or indices.keys() & set(PRICES):
        expected_titles = f"close or {name}" if name else "close"
        raise grid.create_error(
            f"no column is named {expected_titles} among {', '.join(titles)[:80]!r}; "
            "set read.columns.close, or read.symbol in a table of several instruments"
        )
    return candidates[0]


def _find_date_column(grid: Grid, assigned_indices: set[int]) -> int:
    for index in range(len(grid.columns)):
        # After the first column, a number that could be a Unix timestamp is more likely a volume.
        cell = grid.get_text(index)[0]
        is_volume = index > 0 and cell.replace(".", "", 1).isdigit()
        if index not in assigned_indices and is_date(cell) and not is_volume:
            return index
    raise grid.create_error("no column is named date or has a date in its first row; set read.columns.date")
