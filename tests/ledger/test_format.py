"""Extending the ledger's schema, and refusing data that a later release wrote."""

import pytest

from paperdesk.daemon.commands import submit_halt
from paperdesk.engine.verify import verify_ledger
from paperdesk.errors import PaperdeskError
from paperdesk.ledger import tables
from paperdesk.ledger.commands import (
    Command,
    CommandKind,
    add_command,
    is_halt_commanded,
    read_commands,
)
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.hashing import extend_hash_chain, find_hash_mismatch
from paperdesk.ledger.inputs import copy_inputs
from paperdesk.ledger.verification import find_result_differences
from paperdesk.market.calendar import MIN_DAY, Span, to_day, wall_clock
from tests.ledger.tampering import execute_ledger_edit


@pytest.fixture
def ledger(desk):
    """A writable ledger that is processed through 2024-01-04."""
    desk.run_once(5)
    with Ledger.open_if_exists(desk.state, write=True) as ledger:
        yield ledger


@pytest.fixture
def empty_ledger():
    with Ledger.create_empty(None) as ledger:
        ledger.initialize_schema("replay")
        yield ledger


@pytest.fixture
def register_table(ledger, empty_ledger, monkeypatch):
    def register_table(role):
        for database in (ledger, empty_ledger):
            database.connection.execute("CREATE TABLE payments (book TEXT, date TEXT, amount REAL)")
        table = tables.Table("payments", role, columns=("date", "book", "amount"), order_by=("date", "book"))
        monkeypatch.setattr(tables, "TABLES", (*tables.TABLES, table))

    return register_table


def test_every_table_is_registered_or_exempt(empty_ledger):
    rows = empty_ledger.fetch_all("SELECT name FROM sqlite_master WHERE type = 'table'")
    stored_names = {name.removeprefix("packed_") for (name,) in rows}
    assert stored_names - {table.name for table in tables.TABLES} == {
        *("configs", "bars", "chain", "states", "book_summaries", "open_orders", "replacements"),
        *("desk", "writers", "days", "alerts", "channels", "pulse", "logs", "source_outages"),
    }


def test_new_columns_change_no_hash_and_need_no_writer_change(ledger, desk):
    for (name,) in ledger.fetch_all("SELECT name FROM sqlite_master WHERE type = 'table'"):
        ledger.connection.execute(f"ALTER TABLE {name} ADD COLUMN extra DEFAULT 7")
    desk.run_once(7)
    assert verify_ledger(desk.state).startswith("verified 6 days")


def test_new_table_changes_no_old_hash_and_is_hashed_on_new_days(ledger, register_table):
    register_table("input")
    assert find_hash_mismatch(ledger) is None
    ledger.insert_rows("payments", [("b", "2024-01-05", 100.0)])
    ledger.set_last_day("settled", to_day("2024-01-05"))
    extend_hash_chain(ledger)
    assert find_hash_mismatch(ledger) is None
    ledger.connection.execute("UPDATE payments SET amount = 101")
    assert find_hash_mismatch(ledger) == "2024-01-05"


def test_new_input_table_is_copied(ledger, empty_ledger, register_table):
    register_table("input")
    ledger.insert_rows("payments", [("b", "2024-01-03", 100.0), ("b", "2024-01-04", 200.0)])
    copy_inputs(ledger, empty_ledger, to_day("2024-01-03"))
    assert empty_ledger.fetch_all("SELECT book, date, amount FROM payments") == [("b", "2024-01-03", 100.0)]


def test_new_result_table_is_compared(ledger, empty_ledger, register_table):
    register_table("result")
    ledger.insert_rows("payments", [("b", "2024-01-03", 100.0)])
    empty_ledger.insert_rows("payments", [("b", "2024-01-03", 200.0)])
    differences = list(find_result_differences(ledger, empty_ledger, Span(MIN_DAY, to_day("2024-01-04"))))
    assert differences[-1] == ("2024-01-03", "payments (book b): amount is 100.0, recomputed 200.0")


def test_unknown_state_version_is_refused(ledger, desk):
    ledger.connection.execute("UPDATE states SET version = 99")
    with pytest.raises(PaperdeskError, match=r"state of book b has version 99.*upgrade paperdesk"):
        desk.run_once(7)
    assert ledger.get_last_day("settled") == to_day("2024-01-04")


def test_unknown_stored_command_is_error_and_does_not_halt(ledger, desk):
    submit_halt(desk.state, None, False, desk.set_clock(5))
    assert execute_ledger_edit(desk.state, "UPDATE commands SET command = 'teleport'")
    with pytest.raises(PaperdeskError, match="unknown command 'teleport'"):
        desk.run_once(7)
    assert ledger.get_last_day("settled") == to_day("2024-01-04")


def test_unknown_command_is_not_stored(empty_ledger):
    with pytest.raises(PaperdeskError, match="unknown command 'teleport'"):
        add_command(empty_ledger, Command("teleport"), wall_clock())
    assert read_commands(empty_ledger) == []


def test_last_command_for_book_determines_commanded_halt(empty_ledger):
    assert not is_halt_commanded([], "a")
    correction = Command(CommandKind.REJECT, instrument="A", bar="2024-01-02")
    for command in (Command(CommandKind.FLATTEN), Command(CommandKind.RESUME, "a"), correction):
        add_command(empty_ledger, command, wall_clock())
    commands = read_commands(empty_ledger)
    assert [is_halt_commanded(commands, book) for book in "ab"] == [False, True]
