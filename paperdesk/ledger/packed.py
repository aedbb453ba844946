"""Reading the tables that store each book's day as one JSON array.

Each has a view in `schema.sql` that expands it to plain rows. Decoding in Python is faster for many days, and
exact: some SQLite versions misread the last bit of a number.
"""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

import msgspec

from paperdesk.errors import PaperdeskError
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.tables import TABLES

FIELDS = frozendict({table.name: table.packed_fields for table in TABLES if table.packed_fields})
"""By table, the name and type of each element of a row."""
BATCH_SIZE = 2048
_NUMBERED_TABLES = frozenset(table.name for table in TABLES if "number" in table.order_by)

Columns = list[Sequence[Any]]


def read_days(
    ledger: Ledger, table: str, where: str = "1", *parameters: object
) -> Iterator[tuple[str, str, list[Any]]]:
    """Yield (date, book, rows) in order of date and book. `where` is a condition on those two columns."""
    body_type: Any = list[tuple[*FIELDS[table].values()]]  # type: ignore[misc]
    decoder = msgspec.json.Decoder(body_type)
    for date, book, body in _select_bodies(ledger, table, where, *parameters):
        try:
            yield date, book, decoder.decode(body)
        except (msgspec.DecodeError, TypeError) as error:
            raise PaperdeskError(f"the ledger is damaged on {date}: {table} (book {book}): {error}") from None


def _select_bodies(ledger: Ledger, table: str, where: str, *parameters: object) -> Iterator[Any]:
    query = f"SELECT date, book, body FROM packed_{table} WHERE {where} ORDER BY date, book"
    return ledger.connection.execute(query, parameters)


def read_rows(ledger: Ledger, table: str, where: str = "1", *parameters: object) -> Iterator[tuple[Any, ...]]:
    """Yield rows with the columns of the table's view."""
    is_numbered = table in _NUMBERED_TABLES
    for date, book, rows in read_days(ledger, table, where, *parameters):
        for number, row in enumerate(rows):
            yield (date, book, number, *row) if is_numbered else (date, book, *row)


def read_columns(ledger: Ledger, table: str, where: str = "1", *parameters: object) -> Iterator[Columns]:
    """Yield batches of rows as columns: the date, the book and each field."""
    dates, books, batch = list[str](), list[str](), list[Any]()
    for date, book, rows in read_days(ledger, table, where, *parameters):
        dates += [date] * len(rows)
        books += [book] * len(rows)
        batch += rows
        if len(batch) >= BATCH_SIZE:
            yield [dates, books, *zip(*batch, strict=True)]
            dates, books, batch = [], [], []
    if batch:
        yield [dates, books, *zip(*batch, strict=True)]


def read_differing_rows(
    left: Ledger, right: Ledger, table: str, where: str
) -> tuple[Iterator[Any], Iterator[Any]]:
    """Return the rows of both ledgers, from the first date on which their JSON differs."""
    for pair in zip_longest(_select_bodies(left, table, where), _select_bodies(right, table, where)):
        if pair[0] != pair[1]:
            first_date = min(str(row[0]) for row in pair if row)
            condition = f"{where} AND date >= ?"
            return read_rows(left, table, condition, first_date), read_rows(
                right, table, condition, first_date
            )
    return iter(()), iter(())


def count_rows(ledger: Ledger, table: str, since: str = "") -> int:
    """Return the number of rows dated `since` or later."""
    query = f"SELECT total(json_array_length(body)) FROM packed_{table} WHERE date >= ?"
    return int(ledger.fetch_value(query, since))
