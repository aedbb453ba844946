"""`format-1.tar.xz` is a live desk that release 0.1.0 wrote, on synthetic prices, with its exports.

It has an ART-DRL book, a user's strategy that failed once, a future, dividends and a replaced source. Its
ledger ends on 2021-01-22 and its price files continue. `test_frozen_ledgers.py` describes `format-2.tar.xz`.
"""

import json
import re
import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from paperdesk.config.loading import load_config
from paperdesk.engine.replay import ReplayOptions, run_replay
from paperdesk.engine.verify import verify_ledger
from paperdesk.ledger import migrations
from paperdesk.ledger.alerts import store_alerts
from paperdesk.ledger.database import SCHEMA_VERSION, Ledger
from paperdesk.ledger.results import read_book_summary
from paperdesk.market.alerts import Alert
from tests.helpers import drop_added_columns, read_exports, read_table, run_cycle, select_rows


@pytest.fixture
def state_directory(tmp_path):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "paperdesk-state"


@pytest.fixture
def format_2_directory(tmp_path):
    with tarfile.open(Path(__file__).with_name("format-2.tar.xz")) as archive:
        archive.extractall(tmp_path / "format-2", filter="data")
    return tmp_path / "format-2/operations/paperdesk-state"


def read_format_version(state_directory):
    with closing(sqlite3.connect(state_directory / "ledger.sqlite")) as connection:
        return connection.execute("PRAGMA user_version").fetchone()[0]


def execute_sql(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()


def list_backups(state_directory):
    return sorted(path.name for path in state_directory.glob("ledger.format-*"))


def migrate_file(state_directory):
    Ledger.open_if_exists(state_directory, write=True).close()


def read_schema(ledger):
    """Return the columns of every table and view, and the columns of every index."""
    columns = ledger.fetch_all(
        "SELECT item.name, cid, info.name, info.type, info.'notnull', dflt_value, pk"
        " FROM sqlite_master AS item, pragma_table_info(item.name) AS info ORDER BY 1, 2"
    )
    indexes = ledger.fetch_all(
        "SELECT tbl_name, item.name, seqno, info.name"
        " FROM sqlite_master AS item, pragma_index_info(item.name) AS info ORDER BY 1, 2, 3"
    )
    return columns, indexes


def assert_exports_unchanged(state_directory):
    expected_exports = {
        path.stem: path.read_text() for path in (state_directory.parent / "exports").iterdir()
    }
    exports = read_exports(state_directory, expected_exports)
    exports = {table: drop_added_columns(text, expected_exports[table]) for table, text in exports.items()}
    assert exports == expected_exports


def list_recomputed_ranges(verify_output):
    return [line.partition(",")[0] for line in verify_output.splitlines()[2:]]


def test_readers_see_all_data_and_do_not_modify_file(state_directory, cli):
    original_bytes = (state_directory / "ledger.sqlite").read_bytes()
    assert_exports_unchanged(state_directory)
    assert "agents" in cli("status")[1]
    exit_code, output, _ = cli("verify", "--strict", "-c", "paperdesk.toml")
    assert exit_code == 0 and output.startswith("verified 44 days")
    assert list_recomputed_ranges(output) == ["recomputed 2020-12-10 to 2021-01-22"]
    assert cli("replay", "--from", state_directory, "--state", "again")[0] == 0
    fills = [
        read_table(directory, "fills").query("book == 'own'").values.tolist()
        for directory in (state_directory, Path("again"))
    ]
    assert fills[0] == fills[1] != []
    assert (state_directory / "ledger.sqlite").read_bytes() == original_bytes
    assert list_backups(state_directory) == []


def apply_upgrade_step(state_directory):
    """Apply the changelog's upgrade steps, which keep the ART-DRL behavior and the fills of 0.1.0."""
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
    art_drl_step = re.search(r"```toml\n(\[books.art-drl.params\].*?)```", changelog, re.S)[1]
    fill_lines = re.findall(r"`(\w+ = \w+)`", re.search(r"Need the fills and interest.*", changelog)[0])
    config = state_directory.parent / "paperdesk.toml"
    text = config.read_text().replace("[books.agents.params]\n", art_drl_step.replace("art-drl", "agents"))
    config.write_text(re.sub(r"(?m)^\[books\.\w+\]$", lambda match: "\n".join([match[0], *fill_lines]), text))


def test_current_art_drl_applies_from_next_decision_without_upgrade_step(state_directory):
    run_cycle(state_directory.parent / "paperdesk.toml", state_directory, now="2021-01-23T02:00Z")
    run_cycle(state_directory.parent / "paperdesk.toml", state_directory, now="2021-01-30T01:00Z")
    assert select_rows(read_table(state_directory, "alerts").query("kind == 'config-changed'"), "date") == [
        ("2021-01-23",)
    ]
    assert "recomputed 2020-12-10 to 2021-01-22" in verify_ledger(
        state_directory
    ) and "could not" not in verify_ledger(state_directory)


def test_daemon_migrates_ledger_and_continues(state_directory):
    apply_upgrade_step(state_directory)
    hashes = read_table(state_directory, "days").hash.tolist()
    run_cycle(state_directory.parent / "paperdesk.toml", state_directory, now="2021-01-23T02:00Z")
    assert read_format_version(state_directory) == SCHEMA_VERSION
    assert_exports_unchanged(state_directory)

    run_cycle(state_directory.parent / "paperdesk.toml", state_directory, now="2021-02-20T01:00Z")
    assert read_table(state_directory, "days").hash.tolist()[:44] == hashes
    assert set(read_table(state_directory, "fills").query("date > '2021-01-25'").book) == {"agents", "own"}
    assert not read_table(state_directory, "alerts").kind.str.contains("config").any()
    # The user's strategy counts its decisions in its state_directory: 31 had been made.
    assert select_rows(
        read_table(state_directory, "targets").query("book == 'own' and date > '2021-01-22'"), "weight"
    )[0] == (0.5,)
    output = verify_ledger(state_directory, strict=True)
    assert output.startswith("verified 72 days")
    assert list_recomputed_ranges(output) == [
        "recomputed 2020-12-10 to 2021-01-22",
        "recomputed 2021-01-23 to 2021-02-19",
    ]
    # ART-DRL gives the same results from its migrated state_directory as from the start.
    with run_replay(
        load_config(state_directory.parent / "paperdesk.toml"),
        ReplayOptions(from_state=state_directory),
        state_directory.parent / "again",
    ):
        pass
    assert read_exports(state_directory.parent / "again", ["targets", "notes"]) == read_exports(
        state_directory, ["targets", "notes"]
    )


def test_failed_migration_preserves_format_1(state_directory, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(migrations.hashing, "extend_hash_chain", lambda ledger: 1 / 0)
        run_cycle(state_directory.parent / "paperdesk.toml", state_directory, now="2021-01-23T02:00Z")
    assert read_format_version(state_directory) == 1
    assert_exports_unchanged(state_directory)
    assert list_backups(state_directory) == []


def test_migrated_schema_equals_new_schema(state_directory, format_2_directory):
    with Ledger.create_empty(None) as ledger:
        ledger.initialize_schema("live")
        expected = read_schema(ledger)
    for directory in (state_directory, format_2_directory):
        with Ledger.open_readonly(directory) as ledger:
            assert read_schema(ledger) == expected


def test_writer_backs_up_old_file_and_never_overwrites_backup(format_2_directory):
    def dump_database(path):
        with closing(sqlite3.connect(path)) as connection:
            return [*connection.iterdump(), *connection.execute("PRAGMA user_version")]

    path, backup_path = format_2_directory / "ledger.sqlite", format_2_directory / "ledger.format-2.sqlite"
    expected = dump_database(path)
    migrate_file(format_2_directory)
    migrate_file(format_2_directory)
    assert list_backups(format_2_directory) == [backup_path.name]
    assert read_format_version(format_2_directory) == SCHEMA_VERSION

    shutil.copy(backup_path, path)
    execute_sql(path, "DELETE FROM alerts")
    migrate_file(format_2_directory)
    assert list_backups(format_2_directory) == ["ledger.format-2.2.sqlite", backup_path.name]
    assert dump_database(backup_path) == expected


def test_migration_backfills_halt_status_and_exposures(format_2_directory):
    rows = execute_sql(format_2_directory / "ledger.sqlite", "SELECT book, account FROM states")
    accounts = {book: json.loads(account) for book, account in rows}
    expected_books = json.loads((format_2_directory.parent / "stored/status.json").read_text())["books"]
    with Ledger.open_readonly(format_2_directory) as ledger:
        summaries = {book: read_book_summary(ledger, book) for book in accounts}
    assert summaries == {
        book: (
            expected_books[book]["halted"],
            {name: cents / 100 for name, cents in account["exposure"].items()},
        )
        for book, account in accounts.items()
    }
    assert {summary.is_halted for summary in summaries.values()} == {False, True}


def test_migration_keeps_alert_ids_and_suppresses_reworded_alerts(format_2_directory):
    path = format_2_directory / "ledger.sqlite"
    execute_sql(
        path,
        "INSERT INTO alerts (rowid, date, book, instrument, kind, message) VALUES"
        " (9001, '2020-11-02', '', 'X', 'restated', 'X: new bars are multiplied by 0.25'),"
        " (9003, '2020-11-02', '', '', 'no-fit', 'the ppo of my book was not fitted: reason'),"
        " (9005, '2020-11-02', 'b', 'X', 'roll', 'first'), (9007, '2020-11-02', 'b', 'X', 'roll', 'second')",
    )
    query = "SELECT rowid, date, book, instrument, kind, message FROM alerts ORDER BY rowid"
    expected = execute_sql(path, query)
    reworded_alerts = [
        Alert("2020-12-01", "", "X", "restated", "reworded", "0.25"),
        Alert("2020-11-02", "", "", "no-fit", "reworded", "ppo my book"),
        Alert("2020-11-02", "b", "X", "roll", "reworded"),
    ]
    with Ledger.open_if_exists(format_2_directory, write=True) as ledger:
        assert store_alerts(ledger, reworded_alerts) == []
    assert execute_sql(path, query) == expected
