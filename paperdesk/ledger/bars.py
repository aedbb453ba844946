"""Storing and reading bars as arrays."""

import json
from collections.abc import Mapping, Sequence

import numpy as np

from paperdesk.errors import PaperdeskError
from paperdesk.ledger.database import Ledger, to_float_array, transpose_rows
from paperdesk.market.bars import OHLCV, Bars
from paperdesk.market.calendar import Day, Span, format_day, format_day_array, to_days
from paperdesk.market.rolls import CHAIN_COLUMNS

_SELECT_BARS = (
    f"SELECT date, contract, {', '.join(CHAIN_COLUMNS)} FROM bars"
    " WHERE instrument = ? AND date BETWEEN ? AND ? ORDER BY date, contract"
)


def store_bars(ledger: Ledger, instrument: str, bars: Bars, span: Span) -> None:
    """`bars` must include all of the instrument's bars in `span`, and may include earlier history."""
    bars = bars.take_rows(np.lexsort((bars["contract"], bars.days)))
    # Cache the values that SQLite would return: it has no negative zero, and stores every NaN as null.
    numeric_columns = {
        column: np.where(np.isnan(bars[column]), np.nan, bars[column] + 0.0) for column in CHAIN_COLUMNS
    }
    columns = [format_day_array(bars.days), bars["contract"], *numeric_columns.values()]
    ledger.insert_arrays("bars", len(bars), [instrument, *columns])
    ledger.bar_cache[instrument] = span, Bars(bars.days, numeric_columns | {"contract": bars["contract"]})


def read_bars(ledger: Ledger, instrument: str, span: Span) -> Bars:
    """Return the bars in order of day and contract. The `contract` column is empty except for futures."""
    if instrument in ledger.bar_cache:
        cached_span, cached_bars = ledger.bar_cache[instrument]
        if cached_span.first <= span.first and span.last <= cached_span.last:
            return cached_bars.select_span(span)
    rows = ledger.fetch_all(_SELECT_BARS, instrument, *map(format_day, span))
    dates, contracts, *numeric_values = transpose_rows(rows, 2 + len(CHAIN_COLUMNS))
    try:
        days = to_days(dates)
        columns = dict(zip(CHAIN_COLUMNS, map(to_float_array, numeric_values), strict=True))
    except ValueError as error:
        raise PaperdeskError(f"the ledger is damaged in the bars of {instrument}: {error}") from None
    labels = np.array(contracts, dtype=str) if any(contracts) else np.zeros(len(dates), dtype="U1")
    return Bars(days, columns | {"contract": labels})


def has_bars_since(ledger: Ledger, first_day: Day) -> bool:
    return bool(ledger.fetch_value("SELECT 1 FROM bars WHERE date >= ? LIMIT 1", format_day(first_day)))


def scale_bars(ledger: Ledger, instruments: Sequence[str], factors: Mapping[Day, float]) -> None:
    """Multiply each day's prices and volume by its factor. Only for a temporary copy, in a transaction."""
    assignments = ", ".join(f"{column} = {column} * ?1" for column in OHLCV)
    ledger.connection.executemany(
        f"UPDATE bars SET {assignments} WHERE instrument IN (SELECT value FROM json_each(?3)) AND date = ?2",
        [(factor, format_day(day), json.dumps(instruments)) for day, factor in factors.items()],
    )
    ledger.bar_cache.clear()
