"""Storing and reading what the ledger knows about sources: provenance, exchange limits and outages."""

from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from paperdesk.ledger.database import Ledger
from paperdesk.market.bars import Bars, select_root
from paperdesk.market.calendar import Day, format_day, format_timestamp, to_day
from paperdesk.market.data import ExchangeLimits

BAR_SOURCE_SQL = (
    "(SELECT source FROM bar_sources AS s WHERE s.instrument = bars.instrument AND s.date <= bars.date"
    " AND s.root = substr(bars.contract, 1, length(bars.contract) - 3) ORDER BY s.date DESC LIMIT 1)"
)
"""SQL for the source of a row of `bars`. A contract's name is its root, a month code and two digits."""

type SourceHistory = list[tuple[Day, str]]
"""Each source of a series, with the day of the first bar that it supplied, in order of day."""


class Outage(NamedTuple):
    first_failed_at: datetime
    last_failed_at: datetime


def store_bar_sources(ledger: Ledger, instrument: str, new_bars: Bars, sources: Mapping[str, str]) -> None:
    """Record the source of `new_bars` for each root in `sources`. Call it inside a transaction."""
    for root, source in sources.items():
        history = read_source_history(ledger, instrument, root)
        if (not history or history[-1][1] != source) and (root_bars := select_root(new_bars, root)):
            ledger.insert_rows("bar_sources", [(instrument, root, format_day(root_bars.days[0]), source)])


def read_source_history(ledger: Ledger, instrument: str, root: str) -> SourceHistory:
    """`root` is empty except for futures. Bars that formats 1 and 2 stored have no recorded source."""
    query = "SELECT date, source FROM bar_sources WHERE instrument = ? AND root = ? ORDER BY date"
    return [(to_day(date), source) for date, source in ledger.fetch_all(query, instrument, root)]


def store_exchange_limits(ledger: Ledger, instrument: str, new_bars: Bars, limits: ExchangeLimits) -> None:
    """Store `limits` from the first of `new_bars` on, if they changed. Call it inside a transaction."""
    rows = ledger.fetch_all(
        "SELECT min_quantity, min_value, quantity_step FROM exchange_limits"
        " WHERE instrument = ? ORDER BY date DESC LIMIT 1",
        instrument,
    )
    if new_bars and limits != (rows[0] if rows else ExchangeLimits()):
        ledger.insert_rows("exchange_limits", [(instrument, format_day(new_bars.days[0]), *limits)])


def read_outages(ledger: Ledger) -> dict[str, Outage]:
    """Return the current outages by configuration key."""
    rows = ledger.fetch_all("SELECT setting, first_failed_at, last_failed_at FROM source_outages")
    return {setting: Outage(*map(datetime.fromisoformat, times)) for setting, *times in rows}


def replace_outages(ledger: Ledger, outages: Mapping[str, Outage]) -> None:
    """Replace all current outages, in a transaction of its own."""
    rows = [(setting, *map(format_timestamp, outage)) for setting, outage in outages.items()]
    with ledger.begin_transaction():
        ledger.connection.execute("DELETE FROM source_outages")
        ledger.insert_rows("source_outages", rows)
