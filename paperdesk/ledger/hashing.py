"""The hash chain: each calendar day's hash covers the previous hash and that day's inputs and results.

A row is hashed on its own date, but earlier history is hashed on the day that added it: the start day, or the
day on which an instrument or a signal was added. Hashes therefore depend neither on how days were split into
spans nor on the wall clock. What is hashed, and its order, is part of the ledger's format; see `tables.py`.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from hashlib import sha256
from itertools import chain, pairwise
from typing import Any

import numpy as np
from msgspec.msgpack import encode

from paperdesk.config.history import get_instrument_start_days, get_start_day
from paperdesk.ledger import tables
from paperdesk.ledger.bars import read_bars
from paperdesk.ledger.configs import read_config_versions
from paperdesk.ledger.database import Ledger
from paperdesk.market.bars import Bars, merge_by_day
from paperdesk.market.calendar import MIN_DAY, Day, Span, format_day, format_days, to_day

_DAYS_PER_BATCH = 366
_HASHED_BAR_COLUMNS = ("open", "high", "low", "close", "volume", "open_interest", "estimated")

type _Chunks = Iterator[tuple[str, str, list[Any]]]
"""The date to whose hash each chunk belongs, its table's name, and its data."""


def get_day_hash(ledger: Ledger, day: Day) -> str | None:
    """Return the hexadecimal hash of the ledger through `day`, or None if `day` is not processed."""
    day_hash: str | None = ledger.fetch_value("SELECT hash FROM chain WHERE date = ?", format_day(day))
    return day_hash


def extend_hash_chain(ledger: Ledger) -> None:
    """Hash the processed days that have no hash. Call it inside the transaction that stores their results."""
    rows = ledger.fetch_all("SELECT date, hash FROM chain ORDER BY date DESC LIMIT 1")
    first_day, previous_hash = (to_day(rows[0][0]) + 1, rows[0][1]) if rows else (MIN_DAY, "")
    ledger.insert_rows("chain", list(_compute_hashes(ledger, first_day, previous_hash)))


def find_hash_mismatch(ledger: Ledger) -> str | None:
    """Return the first date whose stored hash is missing, extra, or does not match the ledger's data."""
    stored_hashes = dict(ledger.fetch_all("SELECT date, hash FROM chain"))
    for date, computed_hash in _compute_hashes(ledger, MIN_DAY, ""):
        if stored_hashes.pop(date, None) != computed_hash:
            return date
    return min(stored_hashes, default=None)


def _compute_hashes(ledger: Ledger, first_day: Day, previous_hash: str) -> Iterator[tuple[str, str]]:
    """Yield the date and hash of each processed day from `first_day` on."""
    last_day = ledger.get_last_day("settled") or MIN_DAY
    versions = read_config_versions(ledger)
    start_day = get_start_day(versions)
    start_dates = {
        instrument: format_day(max(day, start_day))
        for instrument, day in sorted(get_instrument_start_days(versions).items())
    }
    config_chunks = [
        (format_day(max(version.first_day, start_day)), "configs", [version.body]) for version in versions
    ]
    for day in range(max(first_day, start_day), last_day + 1, _DAYS_PER_BATCH):
        span = Span(day, min(day + _DAYS_PER_BATCH - 1, last_day))
        digests = {date: sha256() for date in format_days(span.get_days())}
        for date, table_name, rows in chain(
            config_chunks, _read_chunks(ledger, span, start_day, start_dates)
        ):
            if rows and date in digests:
                digests[date].update(encode((table_name, rows)))
        for date, digest in digests.items():
            previous_hash = sha256(f"{previous_hash} {date} {digest.hexdigest()}".encode()).hexdigest()
            yield date, previous_hash


def _read_chunks(ledger: Ledger, span: Span, start_day: Day, start_dates: dict[str, str]) -> _Chunks:
    """`start_dates` has the date on which each instrument was added, in order of instrument."""
    first_date, last_date = map(format_day, span)
    added_instruments = {name: date for name, date in start_dates.items() if first_date <= date <= last_date}
    yield from _read_bar_history(ledger, added_instruments)
    yield from _read_daily_bars(ledger, span, start_dates)
    for table in tables.TABLES:
        if not table.is_hashed:
            continue
        if table.is_per_instrument:
            history_query = table.build_query(f"instrument = ? AND {table.date_column} < ?")
            for instrument, date in added_instruments.items():
                yield date, table.name, ledger.fetch_all(history_query, instrument, date)
            query = table.build_query(
                f"instrument IN (SELECT value FROM json_each(?)) AND {table.date_column} BETWEEN ? AND ?"
            )
            rows = ledger.fetch_all(query, json.dumps([*start_dates]), first_date, last_date)
            instrument_index = table.columns.index("instrument")
            rows = [row for row in rows if row[0] >= start_dates[row[instrument_index]]]
        else:
            query = table.hash_query or table.build_query(f"{table.date_column} {{}}")
            if span.first == start_day:
                yield first_date, table.name, ledger.fetch_all(query.format("< ?"), first_date)
            rows = ledger.fetch_all(query.format("BETWEEN ? AND ?"), first_date, last_date)
        yield from _group_by_date(table.name, rows)


def _read_bar_history(ledger: Ledger, start_dates: dict[str, str]) -> _Chunks:
    """Yield each instrument's bars from before the date on which it was added."""
    for instrument, date in start_dates.items():
        if bars := read_bars(ledger, instrument, Span(MIN_DAY, to_day(date) - 1)):
            dates, contracts = format_days(bars.days), bars["contract"].tolist()
            yield date, "bars", [instrument, dates, contracts, _stack_bar_columns(bars).data]


def _read_daily_bars(ledger: Ledger, span: Span, start_dates: dict[str, str]) -> _Chunks:
    """Yield each day's instruments, contracts and values, in order of instrument and contract."""
    indexed_bars = []
    for index, (instrument, date) in enumerate(start_dates.items()):
        bars = read_bars(ledger, instrument, Span(max(span.first, to_day(date)), span.last))
        indexed_bars.append(bars.assign_columns({"instrument_index": np.full(len(bars), index)}))
    merged_bars = merge_by_day(indexed_bars)
    instruments = np.array([*start_dates], object)[merged_bars["instrument_index"]].tolist()
    contracts = merged_bars["contract"].tolist()
    values = _stack_bar_columns(merged_bars)
    days, first_rows = np.unique(merged_bars.days, return_index=True)
    row_ranges = pairwise([*first_rows.tolist(), len(merged_bars)])
    for date, (start, stop) in zip(format_days(days), row_ranges, strict=True):
        yield date, "bars", [instruments[start:stop], contracts[start:stop], values[start:stop].data]


def _stack_bar_columns(bars: Bars) -> np.ndarray:
    return np.column_stack([bars[column] for column in _HASHED_BAR_COLUMNS]).astype("<f8")


def _group_by_date(table_name: str, rows: list[Any]) -> _Chunks:
    rows_by_date = defaultdict(list)
    for row in rows:
        rows_by_date[row[0]].append(row)
    return ((date, table_name, day_rows) for date, day_rows in rows_by_date.items())
