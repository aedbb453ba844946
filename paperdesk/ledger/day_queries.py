"""Read-only queries for the inputs and results of one date, which `explain` shows."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256
from itertools import starmap
from typing import Any, NamedTuple

from paperdesk.ledger.database import Ledger
from paperdesk.ledger.queries import PNL_COLUMNS, SuspectBar
from paperdesk.market.alerts import Alert
from paperdesk.market.orders import Fill, Order
from paperdesk.market.results import FailureRecord

# The primary key of `bars` starts with the instrument. Listing the instruments by index seeks turns a table
# scan into one lookup per instrument.
_BARS_CONDITION = """date = ?1 AND instrument IN (
    WITH RECURSIVE names (name) AS (
        SELECT min(instrument) FROM bars
        UNION SELECT (SELECT min(instrument) FROM bars WHERE instrument > name) FROM names
    ) SELECT name FROM names
)"""
# A substring search for the date in each day's JSON is much faster than parsing it.
_ORDER_FILLS_CONDITION = """decided = ?1 AND date IN (
    SELECT date FROM packed_fills WHERE date >= ?1 AND book = ?3 AND instr(body, ?1)
)"""


class BarRow(NamedTuple):
    instrument: str
    contract: str
    estimated: int
    open: float | None
    high: float | None
    low: float | None
    close: float
    volume: float | None


class CorporateActionRow(NamedTuple):
    instrument: str
    kind: str
    value: float
    ex_date: str


class RevisionRow(NamedTuple):
    instrument: str
    contract: str
    revised: float
    """The close that the source reported after the day's inputs were stored."""


class SignalRow(NamedTuple):
    instrument: str
    name: str
    value: float


class WeightAdjustment(NamedTuple):
    instrument: str
    reason: str
    target_weight: float
    approved_weight: float


class FitSummary(NamedTuple):
    """A fit with either `weights_hash` (SHA-256, in hexadecimal) or `failure`."""

    date: str
    weights_hash: str | None
    failure: str | None


def read_notes(ledger: Ledger, book: str, date: str) -> Any:
    """Return the decoded `view.notes` of the book's decision on `date`, or an empty dict."""
    body = ledger.fetch_value("SELECT body FROM notes WHERE date = ? AND book = ?", date, book)
    return json.loads(body or "{}")


@dataclass(frozen=True)
class DayQueries:
    """Queries for `date`. Rows are in the order of their table's key.

    If `instrument` is set, tables with an instrument column return only the rows for that instrument and
    those for no instrument.
    """

    ledger: Ledger
    date: str
    instrument: str | None = None

    def read_bars(self) -> list[BarRow]:
        return list(starmap(BarRow, self._select_rows("bars", BarRow._fields, condition=_BARS_CONDITION)))

    def read_missing_bars(self) -> list[str]:
        """Return the instruments whose expected bar is missing."""
        return [instrument for (instrument,) in self._select_rows("absences", ["instrument"])]

    def read_corporate_actions(self) -> list[CorporateActionRow]:
        return list(starmap(CorporateActionRow, self._select_rows("actions", CorporateActionRow._fields)))

    def read_revisions(self) -> list[RevisionRow]:
        return list(starmap(RevisionRow, self._select_rows("revisions", RevisionRow._fields)))

    def read_suspect_bars(self) -> list[SuspectBar]:
        return list(starmap(SuspectBar, self._select_rows("suspects", SuspectBar._fields)))

    def read_signals(self) -> list[SignalRow]:
        return list(starmap(SignalRow, self._select_rows("signals", SignalRow._fields)))

    def read_alerts(self, book: str) -> list[Alert]:
        """Return the book's alerts, or those for no book if `book` is empty."""
        rows = self._select_rows("alerts", ["date", "book", "instrument", "kind", "message"], book)
        return list(starmap(Alert, rows))

    def read_target_weights(self, book: str) -> dict[str, float]:
        return dict(self._select_rows("targets", ["instrument", "weight"], book))

    def read_adjustments(self, book: str) -> list[WeightAdjustment]:
        rows = self._select_rows("cuts", ["instrument", "reason", "wanted", "allowed"], book)
        return list(starmap(WeightAdjustment, rows))

    def read_orders(self, book: str) -> list[Order]:
        return list(starmap(Order, self._select_rows("orders", Order._fields, book)))

    def read_fills(self, book: str) -> list[Fill]:
        """Return the fills executed on this date."""
        return list(starmap(Fill, self._select_rows("fills", Fill._fields, book)))

    def read_order_fills(self, book: str) -> list[Fill]:
        """Return the fills, on any date, of the orders placed on this date."""
        return list(starmap(Fill, self._select_rows("fills", Fill._fields, book, _ORDER_FILLS_CONDITION)))

    def read_equity_by_book(self) -> dict[str, tuple[float, ...]]:
        """Return the closing equity followed by `PNL_COLUMNS`, for each book that traded on this date."""
        query = f"SELECT book, equity, {', '.join(PNL_COLUMNS)} FROM equity WHERE date = ? ORDER BY book"
        return {row[0]: row[1:] for row in self.ledger.fetch_all(query, self.date)}

    def read_flows(self, book: str) -> dict[str, float]:
        """Return the book's `currency_moves` and `cash_flow` on this date, each only if it is nonzero."""
        query = "SELECT currency_moves, cash_flow FROM flows WHERE date = ? AND book = ?"
        return {
            column: amount
            for row in self.ledger.fetch_all(query, self.date, book)
            for column, amount in zip(("currency_moves", "cash_flow"), row, strict=True)
            if amount
        }

    def read_last_book_date(self, book: str) -> str | None:
        """Return the book's last trading date on or before this date."""
        query = "SELECT max(date) FROM equity WHERE date <= ? AND book = ?"
        date: str | None = self.ledger.fetch_value(query, self.date, book)
        return date

    def has_later_book_date(self, book: str) -> bool:
        query = "SELECT 1 FROM equity WHERE date > ? AND book = ? LIMIT 1"
        return bool(self.ledger.fetch_value(query, self.date, book))

    def read_failures(self) -> list[FailureRecord]:
        query = "SELECT date, subject, model, reason FROM failures WHERE date = ?"
        return list(starmap(FailureRecord, self.ledger.fetch_all(query, self.date)))

    def read_fit_keys(self) -> list[tuple[str, str]]:
        """Return each model and subject with a fit up to this date, without reading megabytes of weights."""
        return self.ledger.fetch_all("SELECT DISTINCT model, subject FROM fits WHERE date <= ?", self.date)

    def read_current_fits(self, model: str, subject: str) -> list[FitSummary]:
        """Return the fits up to this date, newest first, back to the latest one that has weights.

        A failed fit leaves the previous weights in use.
        """
        query = """
            SELECT date, weights, failure FROM fits
            WHERE model = ? AND subject = ? AND date <= ? ORDER BY date DESC
        """
        fits = []
        for date, weights, failure in self.ledger.connection.execute(query, (model, subject, self.date)):
            fits.append(FitSummary(date, sha256(weights).hexdigest() if weights else None, failure))
            if weights:
                break
        return fits

    def _select_rows(
        self, table: str, columns: Iterable[str], book: str | None = None, condition: str = "date = ?1"
    ) -> list[Any]:
        """In `condition`, ?1 is the date, ?2 the instrument and ?3 the book."""
        condition += " AND (?2 IS NULL OR instrument IN (?2, ''))"
        parameters = [self.date, self.instrument]
        if book is not None:
            condition += " AND book = ?3"
            parameters.append(book)
        query = f"SELECT {', '.join(columns)} FROM {table} WHERE {condition}"
        return self.ledger.fetch_all(query, *parameters)
