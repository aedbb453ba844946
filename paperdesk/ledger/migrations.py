"""Migrating ledgers of older formats.

Each step uses only its own SQL and constants, so that it does not change when the current schema does. After
the last step, whatever `schema.sql` defines and the ledger lacks is created. A new table therefore needs no
code here, unless it is backfilled. A step must not change hashed data that already has a hash.
"""

import json
import re
from collections import defaultdict
from itertools import groupby

import msgspec
import numpy as np

from paperdesk.ledger import hashing
from paperdesk.ledger.backup import create_format_backup
from paperdesk.ledger.database import SCHEMA_VERSION, Ledger, read_sql_file
from paperdesk.logs import log
from paperdesk.market.calendar import MIN_DAY, format_day
from paperdesk.market.currencies import to_minor_units

_FORMAT_1_RELEASE = "0.1.0"
_FORMAT_1_ART_DRL_PARAMETERS = frozendict(
    sizing="equal",
    floor=0.0,
    horizon=1,
    turnover_penalty=1.0,
    features=["indicators", "volatility", "forecast", "forest"],
    shared=True,
    reward="deviations",
    discount=0.5,
    score="pnl",
)
_FORMAT_2_PACKED_TABLES = frozendict(
    targets=("instrument, weight", "instrument"),
    cuts=("instrument, reason, wanted, allowed", "number"),
    orders=("instrument, contract, quantity, reason", "instrument, contract"),
    fills=("instrument, contract, quantity, price, fee, reason, decided", "number"),
    positions=("instrument, contract, quantity, price", "instrument, contract"),
)
"""The fields of each table's rows, and the order of the rows within a day."""
_FORMAT_2_ALERT_KEY_PATTERNS = frozendict(
    {"restated": r"multiplied by (\S+)$", "no-fit": r"^the (\S+) of (.*?) was not fitted"}
)
"""For the kinds that can be raised again, a pattern whose groups form the key in a format-2 message."""


def migrate_ledger(ledger: Ledger) -> None:
    """Migrate `ledger` to the current format in one transaction, after backing up its file, if it has one."""
    with ledger.begin_transaction():
        # Read under the write lock, since another writer may have migrated the file in the meantime.
        old_version = ledger.get_format_version()
        if old_version >= SCHEMA_VERSION:
            return
        backup_path = create_format_backup(ledger.path, old_version) if ledger.path else None
        try:
            _run_steps(ledger, old_version)
        except BaseException:
            # The rollback preserves the old file, and a daemon that retries must not accumulate copies.
            if backup_path:
                backup_path.unlink()
            raise
    if backup_path:
        log.info("migrated the ledger", format=SCHEMA_VERSION, backup=str(backup_path))


def _run_steps(ledger: Ledger, old_version: int) -> None:
    for version in range(old_version, SCHEMA_VERSION):
        for step in _STEPS[version]:
            step(ledger)
    ledger.apply_schema()
    if old_version == 1:
        # Format 1 had no hashes. They come last because hashing reads the current schema.
        hashing.extend_hash_chain(ledger)


def _create_format_2_tables(ledger: Ledger) -> None:
    ledger.execute_script(read_sql_file("format_2.sql"))
    ledger.insert_rows("writers", [(format_day(MIN_DAY), _FORMAT_1_RELEASE, "[]")])


def _add_fit_usage_dates(ledger: Ledger) -> None:
    """A fit was first used on its instrument's next bar, or on its book's next day."""
    ledger.execute_script("""
        ALTER TABLE fits ADD COLUMN needed TEXT;
        UPDATE fits SET needed = iif(
            model IN ('bilstm', 'forest'),
            (SELECT min(date) FROM bars WHERE instrument = subject AND bars.date >= fits.date),
            (SELECT min(date) FROM equity WHERE book = subject AND equity.date >= fits.date)
        )""")


def _pack_tables(ledger: Ledger) -> None:
    for table, (fields, order) in _FORMAT_2_PACKED_TABLES.items():
        query = f"SELECT {fields} FROM {table} WHERE date = ? AND book = ? ORDER BY {order}"
        packed_rows = (
            (date, book, msgspec.json.encode(ledger.fetch_all(query, date, book)).decode())
            for date, book in ledger.fetch_all(f"SELECT DISTINCT date, book FROM {table} ORDER BY 1, 2")
        )
        ledger.insert_rows(f"packed_{table}", packed_rows)
        ledger.connection.execute(f"DROP TABLE {table}")


def _backfill_failures(ledger: Ledger) -> None:
    """Format 1 stored a failed decision only as an alert with the text "book B failed on DATE: REASON"."""
    alerts = ledger.fetch_all("SELECT date, book, message FROM alerts WHERE kind = 'strategy-failed'")
    failures = [(date, book, "", message.partition(f" on {date}: ")[2]) for date, book, message in alerts]
    ledger.insert_rows("failures", failures)


def _preserve_art_drl_behavior(ledger: Ledger) -> None:
    """Store format 1's ART-DRL behavior as explicit parameters, since the later defaults differ."""
    books = {}
    for effective, body in ledger.fetch_all("SELECT effective, body FROM configs ORDER BY effective"):
        config = json.loads(body)
        books = {
            name: book for name, book in config["settings"]["books"].items() if book["strategy"] == "art-drl"
        }
        for book in books.values():
            book["params"] |= _FORMAT_1_ART_DRL_PARAMETERS
        ledger.connection.execute(
            "UPDATE configs SET body = ? WHERE effective = ?", [json.dumps(config), effective]
        )
    for name, body in ledger.fetch_all("SELECT book, strategy FROM states"):
        if name in books and (state := json.loads(body)):
            parameters, levels = books[name]["params"], state["wanted"]
            sizes = np.linspace(-1.0 if parameters["short"] else 0.0, 1.0, parameters["levels"])[levels]
            weights = sizes * state.pop("slot")
            state |= {"levels": levels, "sizes": sizes.tolist(), "wanted": weights.tolist()}
            ledger.connection.execute(
                "UPDATE states SET strategy = ? WHERE book = ?", [json.dumps(state), name]
            )


def _add_state_versions(ledger: Ledger) -> None:
    """The states of format 2 have version 1."""
    ledger.connection.execute("ALTER TABLE states ADD COLUMN version INTEGER NOT NULL DEFAULT 1")
    for date, body in ledger.fetch_all("SELECT date, states FROM writers"):
        states = [[*state, 1] for state in json.loads(body)]
        ledger.connection.execute("UPDATE writers SET states = ? WHERE date = ?", [json.dumps(states), date])


def _backfill_book_summaries(ledger: Ledger) -> None:
    ledger.execute_script("""
        CREATE TABLE book_summaries (
            book TEXT PRIMARY KEY, is_halted INTEGER NOT NULL, exposures TEXT NOT NULL
        ) WITHOUT ROWID;
        INSERT INTO book_summaries SELECT
            book,
            coalesce(json_extract(account, '$.command'), 'resume') != 'resume',
            (SELECT json_group_object(key, value / 100.0) FROM json_each(account, '$.exposure'))
        FROM states""")


def _add_alert_keys(ledger: Ledger) -> None:
    """Rebuild `alerts` to replace its unique constraint. Row ids stay, because `channels` refers to them."""
    ledger.execute_script("""
        ALTER TABLE alerts RENAME TO format_2_alerts;
        CREATE TABLE alerts (
            date TEXT NOT NULL, book TEXT NOT NULL, instrument TEXT NOT NULL, kind TEXT NOT NULL,
            message TEXT NOT NULL, key TEXT, UNIQUE (date, book, instrument, kind, key)
        );
        INSERT INTO alerts (rowid, date, book, instrument, kind, message)
            SELECT rowid, date, book, instrument, kind, message FROM format_2_alerts;
        DROP TABLE format_2_alerts""")
    keys = []
    for row_id, kind, message in ledger.fetch_all("SELECT rowid, kind, message FROM alerts ORDER BY rowid"):
        pattern = _FORMAT_2_ALERT_KEY_PATTERNS.get(kind)
        match = re.search(pattern, message) if pattern else None
        keys.append((" ".join(match.groups()) if match else "", row_id))
    # Of the alerts that only their messages distinguished, the first gets the key and the rest keep null.
    ledger.connection.executemany("UPDATE OR IGNORE alerts SET key = ? WHERE rowid = ?", keys)


def _backfill_dividends(ledger: Ledger) -> None:
    """Format 2 stored only each day's total. Attribute it by the positions before each ex-date."""
    ledger.execute_script("""
        CREATE TABLE dividends (
            date TEXT, book TEXT, instrument TEXT, amount REAL NOT NULL, PRIMARY KEY (date, book, instrument)
        ) WITHOUT ROWID""")
    query = """
        SELECT equity.date, book, equity.dividends, instrument, value * coalesce((
            SELECT value FROM actions AS split
            WHERE (instrument, ex_date, kind) = (actions.instrument, actions.ex_date, 'split')
        ), 1) * (
            SELECT total(json_extract(position.value, '$[2]'))
            FROM packed_positions AS held, json_each(body) AS position
            WHERE held.book = equity.book AND json_extract(position.value, '$[0]') = actions.instrument
                AND held.date = (
                    SELECT max(date) FROM equity AS earlier
                    WHERE book = equity.book AND date < actions.ex_date
                )
        )
        FROM actions JOIN equity USING (date)
        WHERE kind = 'dividend' AND equity.dividends != 0 ORDER BY 1, 2"""
    for (date, book, total), rows in groupby(ledger.fetch_all(query), key=lambda row: row[:3]):
        amounts = defaultdict[str, float](float)
        for *_, instrument, amount in rows:
            amounts[instrument] += amount
        cents = {name: float(to_minor_units(amount, 100)) for name, amount in amounts.items()}
        # The largest dividend absorbs any difference from the booked total.
        cents[max(cents, key=lambda name: abs(cents[name]))] += round(total * 100) - sum(cents.values())
        ledger.insert_rows(
            "dividends", [(date, book, name, cents[name] / 100) for name in cents if cents[name]]
        )


def _add_held_months(ledger: Ledger) -> None:
    ledger.connection.execute("ALTER TABLE bars ADD COLUMN held_month INTEGER")


def _add_command_amounts(ledger: Ledger) -> None:
    ledger.connection.execute("ALTER TABLE commands ADD COLUMN amount REAL")


_STEPS = frozendict(
    {
        1: (
            _create_format_2_tables,
            _add_fit_usage_dates,
            _pack_tables,
            _backfill_failures,
            _preserve_art_drl_behavior,
        ),
        2: (
            _add_held_months,
            _add_command_amounts,
            _add_state_versions,
            _backfill_book_summaries,
            _add_alert_keys,
            _backfill_dividends,
        ),
    }
)
"""By format, the steps that lead to the next one, in order."""
