"""Editing a ledger file directly, to test that the change is detected."""

import re
from itertools import groupby

import msgspec

from paperdesk.ledger import packed
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.tables import TABLES


def execute_ledger_edit(state_directory, statement):
    """Run SQL as if the views of packed tables were writable, and return the number of rows changed."""
    tables = [table for table in TABLES if table.packed_fields and re.search(rf"\b{table.name}\b", statement)]
    with Ledger.open_if_exists(state_directory, write=True) as ledger, ledger.begin_transaction():
        for table in tables:
            unpack_table(ledger, table)
        row_count = ledger.connection.execute(statement).rowcount
        for table in tables:
            repack_table(ledger, table)
        return row_count


def unpack_table(ledger, table):
    """Create a temporary table with the view's rows, which shadows the view."""
    columns = [f"{name} {'REAL' * (table.packed_fields.get(name) is float)}" for name in table.columns]
    ledger.connection.execute(f"CREATE TEMP TABLE {table.name} ({', '.join(columns)})")
    ledger.insert_rows(table.name, packed.read_rows(ledger, table.name))


def repack_table(ledger, table):
    fields, order = ", ".join(table.packed_fields), ", ".join(table.order_by)
    rows = ledger.fetch_all(f"SELECT date, book, {fields} FROM {table.name} ORDER BY {order}")
    packed_rows = [
        (*key, msgspec.json.encode([row[2:] for row in day_rows]).decode())
        for key, day_rows in groupby(rows, key=lambda row: row[:2])
    ]
    ledger.connection.execute(f"DELETE FROM packed_{table.name}")
    ledger.insert_rows(f"packed_{table.name}", packed_rows)
