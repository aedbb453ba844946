"""Exporting ledger tables as CSV text and pandas frames."""

import csv
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from io import StringIO
from itertools import batched
from typing import Any, TextIO

import numpy as np
lazy import pandas as pd

from paperdesk.errors import InputError
from paperdesk.ledger import packed
from paperdesk.ledger.database import Ledger, to_float_array
from paperdesk.ledger.orders import ORDER_COLUMNS, read_order_rows
from paperdesk.ledger.packed import Columns
from paperdesk.ledger.sources import BAR_SOURCE_SQL
from paperdesk.ledger.trades import RoundTrip, read_round_trips
from paperdesk.market.currencies import COIN_DECIMALS
from paperdesk.signals.registry import MODEL_BY_SIGNAL

_SIGNAL_COLUMNS = ", ".join(f"max(iif(name = '{name}', value, NULL)) AS {name}" for name in MODEL_BY_SIGNAL)

EXPORT_QUERIES = frozendict(
    equity="SELECT date, book, equity, cash, price_moves, dividends, interest, borrow, fees, slippage,"
    " coalesce(currency_moves, 0.0) AS currency_moves, coalesce(cash_flow, 0.0) AS cash_flow"
    " FROM equity LEFT JOIN flows USING (date, book) ORDER BY date, book",
    positions=None,
    fills=None,
    targets=None,
    signals=f"SELECT date, instrument, {_SIGNAL_COLUMNS} FROM signals GROUP BY 1, 2 ORDER BY 1, 2",
    bars="SELECT date, instrument, contract, open, high, low, close, volume, open_interest, estimated,"
    f" {BAR_SOURCE_SQL} AS source FROM bars ORDER BY 1, 2, 3",
    alerts="SELECT date, book, instrument, kind, message FROM alerts ORDER BY 1, 2, 3, 4, 5",
    cuts=None,
    orders=None,
    trades=None,
    actions="SELECT date, instrument, kind, value, ex_date FROM actions ORDER BY 1, 2, 5, 3",
    revisions="SELECT date, instrument, contract, sealed, revised, seen_at FROM revisions ORDER BY 1, 2, 3",
    notes="SELECT date, book, body FROM notes ORDER BY date, book",
    days="SELECT date, label, decided_at, hash FROM days LEFT JOIN chain USING (date) ORDER BY date",
    commands="SELECT date, recorded_at, command, book, instrument, contract, bar, open, close, amount"
    " FROM commands ORDER BY number",
    suspects="SELECT date, instrument, contract, open, close, reason FROM suspects ORDER BY 1, 2, 3",
    configs="SELECT effective AS date, recorded_at, body FROM configs ORDER BY 1",
)
"""The query of each export, or None for a packed or a derived table."""
_DERIVED_EXPORTS: Mapping[str, tuple[Sequence[str], Callable[[Ledger], Iterable[tuple[Any, ...]]]]] = (
    frozendict(orders=(ORDER_COLUMNS, read_order_rows), trades=(RoundTrip._fields, read_round_trips))
)
"""The column names of each derived export, and the function that returns its rows."""

_MONEY_COLUMNS = frozenset(
    {"equity", "cash", "price_moves", "dividends", "interest", "borrow", "fees", "slippage", "fee"}
    | {"currency_moves", "cash_flow", "pnl"}
)
_DATE_COLUMNS = ("date", "decided", "ex_date", "entry_date", "exit_date")


def write_csv(ledger: Ledger, table: str, output: TextIO) -> None:
    """Write an export. Raise InputError if `table` is unknown."""
    _write_batches(*_read_batches(ledger, table), output)


def write_rows(column_names: list[str], rows: Iterable[tuple[Any, ...]], output: TextIO) -> None:
    """Write any rows as CSV, formatted like an export."""
    _write_batches(column_names, _transpose_batches(rows), output)


def read_frame(ledger: Ledger, table: str) -> pd.DataFrame:
    """Return an export as a frame, with dates parsed. Raise InputError if `table` is unknown."""

    def to_array(column_name: str, values: Sequence[Any]) -> Any:
        is_float = table in packed.FIELDS and packed.FIELDS[table].get(column_name) is float
        is_float |= column_name == "exit_price"
        return to_float_array(values) if is_float else np.array(values, dtype=object)

    column_names, batches = _read_batches(ledger, table)
    array_batches = [[*map(to_array, column_names, batch, strict=True)] for batch in batches]
    arrays = [np.concatenate(chunks) for chunks in zip(*array_batches, strict=True)]
    columns = {}
    for name, values in zip(column_names, arrays or [np.empty(0, object)] * len(column_names), strict=True):
        if name in _DATE_COLUMNS:
            codes, dates = pd.factorize(values, use_na_sentinel=False)
            columns[name] = pd.Series(pd.to_datetime(dates, format="%Y-%m-%d")[codes])
        else:
            columns[name] = pd.Series(values).infer_objects()
    return pd.DataFrame(columns)


def _read_batches(ledger: Ledger, table: str) -> tuple[list[str], Iterator[Columns]]:
    """Return an export's column names, and its rows as batches of columns."""
    if table not in EXPORT_QUERIES:
        raise InputError(f"unknown table {table!r}; choose from {', '.join(EXPORT_QUERIES)}, continuous")
    if query := EXPORT_QUERIES[table]:
        cursor = ledger.connection.execute(query)
        return [column[0] for column in cursor.description], _transpose_batches(cursor)
    if table in _DERIVED_EXPORTS:
        column_names, read_rows = _DERIVED_EXPORTS[table]
        return [*column_names], _transpose_batches(read_rows(ledger))
    return ["date", "book", *packed.FIELDS[table]], packed.read_columns(ledger, table)


def _transpose_batches(rows: Iterable[tuple[Any, ...]]) -> Iterator[Columns]:
    return (list(zip(*batch, strict=True)) for batch in batched(rows, packed.BATCH_SIZE, strict=False))


def _write_batches(column_names: list[str], batches: Iterable[Columns], output: TextIO) -> None:
    csv.writer(output, lineterminator="\n").writerow(column_names)
    for columns in batches:
        buffer = StringIO()
        rows = zip(*map(_format_column, column_names, columns, strict=False), strict=True)
        csv.writer(buffer, lineterminator="\n").writerows(rows)
        output.write(buffer.getvalue())


def _format_column(column_name: str, values: Sequence[Any]) -> Iterable[Any]:
    if column_name in _MONEY_COLUMNS:
        return map(_format_money, values)
    if set(map(type, values)) == {float} and "e" not in (text := "%.15g " * len(values) % tuple(values)):
        return text.split()
    # Names and dates repeat, so each distinct value is formatted once.
    return map({value: _format_cell(value) for value in set(values)}.__getitem__, values)


def _format_money(amount: float) -> str:
    """Format with two decimals, or with as many as a currency with a smaller unit needs."""
    text = f"{amount:.2f}"
    return text if float(text) == amount else f"{amount:.{COIN_DECIMALS}f}".rstrip("0")


def _format_cell(value: Any) -> Any:
    """Format a float with 15 significant digits, which hides binary rounding, and without an exponent.

    Text that a spreadsheet would evaluate as a formula is prefixed with an apostrophe.
    """
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    if not isinstance(value, float):
        return value
    text = f"{value:.15g}"
    return np.format_float_positional(float(text), trim="-") if "e" in text else text
