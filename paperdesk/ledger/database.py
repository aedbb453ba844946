"""The SQLite file: opening it, checking its format, transactions and bulk inserts."""

import re
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from paperdesk.errors import InputError
from paperdesk.ledger.file import (
    LOCK_TIMEOUT_SECONDS,
    PRIVATE_FILE_MODE,
    check_pages,
    connect_existing,
    raise_if_damaged,
)
from paperdesk.market.bars import Bars, Floats
from paperdesk.market.calendar import Day, Span, format_day, to_day, to_days
from paperdesk.serialization import replace_atomically
lazy from paperdesk.ledger.migrations import migrate_ledger

LEDGER_FILE_NAME = "ledger.sqlite"
SCHEMA_VERSION = 3
_ROWS_PER_STATEMENT = 64

LedgerKind = Literal["live", "replay"]
LastDayColumn = Literal["sealed", "settled"]
"""The columns of `desk`: the last day whose inputs are stored, and the last day that is processed."""


class Ledger:
    def __init__(self, connection: sqlite3.Connection, source_path: Path | None = None) -> None:
        self.connection = connection
        self._source_path = source_path
        """The existing file that was opened, which an error about damage names."""
        self.bar_cache: dict[str, tuple[Span, Bars]] = {}
        """By instrument, the span and bars that this connection stored last, to avoid reading them back."""

    @classmethod
    def open_if_exists(cls, state_directory: Path, write: bool = False) -> Self | None:
        """Open the ledger in `state_directory`, or return None. A reader sees one consistent snapshot.

        For an older format, a writer backs the file up and migrates it, and a reader migrates a temporary
        copy. Raise InputError for a newer format, and DamagedLedgerError for a truncated file.
        """
        path = state_directory / LEDGER_FILE_NAME
        if not path.is_file():
            return None
        ledger = cls(connect_existing(path, is_writer=write), path)
        try:
            if not write:
                ledger.connection.execute("PRAGMA query_only = ON")
                ledger.connection.execute("BEGIN")
            version = ledger.get_format_version()
        except sqlite3.Error:
            ledger.close()
            raise
        if version == SCHEMA_VERSION:
            return ledger
        if 0 < version < SCHEMA_VERSION:
            return ledger._migrate_format(is_writer=write)
        ledger.close()
        if version:
            raise InputError(
                f"{path} has format {version} and this release reads {SCHEMA_VERSION}; upgrade paperdesk"
            )
        return None  # The transaction that creates the schema never committed.

    def _migrate_format(self, is_writer: bool) -> Self:
        ledger = self
        if not is_writer:
            with self:
                ledger = self.create_empty(None)
                self.connection.backup(ledger.connection)
        elif self._source_path:
            # Earlier releases created files that anyone could read. Only the owner can change that.
            with suppress(PermissionError):
                self._source_path.chmod(PRIVATE_FILE_MODE)
        try:
            migrate_ledger(ledger)
        except BaseException:
            ledger.close()
            raise
        ledger.connection.execute(f"PRAGMA query_only = {not is_writer}")
        return ledger

    @classmethod
    def open_readonly(cls, state_directory: Path) -> Self:
        """Open the ledger in `state_directory` for reading. Raise InputError if there is none."""
        ledger = cls.open_if_exists(state_directory)
        if ledger is None:
            raise InputError(
                f"there is no ledger in {state_directory}; `paperdesk run` or `paperdesk replay` creates one"
            )
        return ledger

    @classmethod
    def create_empty(cls, path: Path | None) -> Self:
        """Create a database for `initialize_schema`. If `path` is None, it is deleted when closed."""
        if path and not path.exists():
            # The file appears with its header, because an empty one is refused as damaged.
            with replace_atomically(path) as temporary_path:
                temporary_path.touch(PRIVATE_FILE_MODE)
                cls.create_empty(temporary_path).close()
                # SQLite would apply the log of a deleted ledger to the new one.
                Path(f"{path}-wal").unlink(missing_ok=True)
        ledger = cls(sqlite3.connect(path or "", isolation_level=None, timeout=LOCK_TIMEOUT_SECONDS))
        # A day's fills are a few kilobytes, which would leave much of a smaller page empty.
        ledger.connection.execute("PRAGMA page_size = 16384")
        ledger.connection.execute("PRAGMA journal_mode = WAL")
        return ledger

    @classmethod
    def deserialize(cls, image: bytes) -> Self:
        """Return a temporary ledger with the contents that `serialize` returned."""
        ledger = cls.create_empty(None)
        with cls.create_empty(None) as in_memory:
            in_memory.connection.deserialize(image)
            # A deserialized database cannot grow past a gigabyte, but its copy can.
            in_memory.connection.backup(ledger.connection)
        return ledger

    def serialize(self) -> bytes:
        return self.connection.serialize()

    def initialize_schema(self, kind: LedgerKind) -> None:
        """Create the tables. Call it inside the first transaction, so that a crash leaves all or none."""
        self.apply_schema()
        self.insert_rows("desk", [(kind, None, None)])

    def apply_schema(self) -> None:
        """Create the tables, indexes and views of `schema.sql` that are missing, and set the format."""
        script = read_sql_file("schema.sql")
        self.execute_script(re.sub(r"CREATE (TABLE|INDEX|VIEW) (?!IF )", r"\g<0>IF NOT EXISTS ", script))
        self.connection.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")

    def execute_script(self, script: str) -> None:
        """Run statements that each end a line with `;`. Unlike sqlite3's `executescript`, do not commit."""
        for statement in script.split(";\n"):
            self.connection.execute(statement)

    @contextmanager
    def begin_transaction(self) -> Iterator[None]:
        """Take the write lock. Commit at the end of the block, or roll back if it raises."""
        try:
            with self.connection:
                self.connection.execute("BEGIN IMMEDIATE")
                yield
        except BaseException:
            self.bar_cache.clear()
            raise

    @contextmanager
    def disable_durability(self) -> Iterator[None]:
        """Write without a journal file or syncing. Only for a file that is discarded after a failure."""
        self.connection.executescript("PRAGMA journal_mode = MEMORY; PRAGMA synchronous = OFF")
        yield
        self.connection.executescript("PRAGMA synchronous = FULL; PRAGMA journal_mode = WAL")

    def insert_rows(self, table: str, rows: Iterable[Sequence[Any]], ignore_duplicates: bool = False) -> int:
        """Insert rows and return how many were new. Trailing columns that the rows lack get defaults."""
        remaining_rows = iter(rows)
        if (first_row := next(remaining_rows, None)) is None:
            return 0
        placeholders = ", ".join("?" * len(first_row))
        statement = f"INSERT INTO {self._format_insert_target(table, len(first_row))} VALUES ({placeholders})"
        if ignore_duplicates:
            statement += " ON CONFLICT DO NOTHING"
        return self.connection.executemany(statement, chain([first_row], remaining_rows)).rowcount

    def insert_arrays(self, table: str, row_count: int, columns: Sequence[np.ndarray | str]) -> None:
        """Insert rows given an array, or one string for all rows, per column. NaN is stored as null.

        Binding a parameter costs more than storing it, so a constant column is bound once per statement.
        """
        if not row_count:
            return
        constants, arrays, placeholders = [], [], []
        for column in columns:
            if isinstance(column, str) or _is_constant(column):
                constants.append(column if isinstance(column, str) else column.item(0))
                placeholders.append(f"?{len(constants)}")
            else:
                arrays.append(column)
                placeholders.append("?{}")
        cells = np.empty((row_count, len(arrays)), object)
        for index, array in enumerate(arrays):
            cells[:, index] = array
        target = self._format_insert_target(table, len(columns))
        batched_count = row_count - row_count % _ROWS_PER_STATEMENT
        for rows, batch_size in ((cells[:batched_count], _ROWS_PER_STATEMENT), (cells[batched_count:], 1)):
            if len(rows):
                batches = rows.reshape(len(rows) // batch_size, batch_size * len(arrays)).tolist()
                statement = _build_batch_insert(target, ", ".join(placeholders), batch_size, len(constants))
                self.connection.executemany(statement, (constants + batch for batch in batches))

    def copy_rows(self, source: Ledger, table: str, clause: str, *parameters: object) -> None:
        """Insert the rows of `source` that the WHERE `clause` selects, with all their columns."""
        query = f"SELECT {', '.join(self.get_column_names(table))} FROM {table} WHERE {clause}"
        self.insert_rows(table, source.connection.execute(query, parameters))

    def _format_insert_target(self, table: str, column_count: int) -> str:
        return f"{table} ({', '.join(self.get_column_names(table)[:column_count])})"

    def get_column_names(self, table: str) -> list[str]:
        return [name for (name,) in self.fetch_all("SELECT name FROM pragma_table_info(?)", table)]

    def fetch_all(self, query: str, *parameters: object) -> list[Any]:
        return self.connection.execute(query, parameters).fetchall()

    def fetch_value(self, query: str, *parameters: object) -> Any:
        """Return the first value of the first row, or None if there is no row."""
        rows = self.fetch_all(query, *parameters)
        return rows[0][0] if rows else None

    def check_integrity(self) -> None:
        """Read the whole file, and raise `DamagedLedgerError` if a page is malformed."""
        if self._source_path:
            check_pages(self.connection, self._source_path)

    def get_format_version(self) -> int:
        return int(self.fetch_value("PRAGMA user_version"))

    @property
    def kind(self) -> LedgerKind:
        kind: LedgerKind = self.fetch_value("SELECT kind FROM desk")
        return kind

    @property
    def path(self) -> Path | None:
        """None for a temporary ledger."""
        file_name = self.fetch_value("SELECT file FROM pragma_database_list WHERE name = 'main'")
        return Path(file_name) if file_name else None

    @property
    def is_temporary(self) -> bool:
        return self.path is None

    def get_last_day(self, stage: LastDayColumn) -> Day | None:
        date = self.fetch_value(f"SELECT {stage} FROM desk")
        return to_day(date) if date else None

    def set_last_day(self, stage: LastDayColumn, day: Day) -> None:
        self.connection.execute(f"UPDATE desk SET {stage} = ?", [format_day(day)])

    def close(self) -> None:
        self.connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self.close()
        if self._source_path:
            raise_if_damaged(self._source_path, error)


def read_sql_file(file_name: str) -> str:
    return Path(__file__).with_name(file_name).read_text(encoding="utf-8")


def _is_constant(column: np.ndarray) -> bool:
    first_value = column.item(0)
    is_nan = first_value != first_value
    return bool(np.isnan(column).all() if is_nan else (column == first_value).all())


@cache
def _build_batch_insert(target: str, row_template: str, row_count: int, constant_count: int) -> str:
    template = ", ".join([f"({row_template})"] * row_count)
    parameter_numbers = range(constant_count + 1, constant_count + 1 + template.count("{}"))
    # A failure rolls back the whole transaction, so OR FAIL lets SQLite skip the statement journal.
    return f"INSERT OR FAIL INTO {target} VALUES {template.format(*parameter_numbers)}"


def transpose_rows(rows: list[Any], column_count: int) -> list[tuple[Any, ...]]:
    return list(zip(*rows, strict=True)) if rows else [()] * column_count


def to_float_array(values: Sequence[Any]) -> Floats:
    """Convert a column of numbers. Null becomes NaN."""
    return np.fromiter(values, np.float64, len(values))


def rows_to_bars(rows: list[tuple[object, ...]], columns: Iterable[str]) -> Bars:
    """Convert rows that have a date followed by one number for each of `columns`."""
    names = list(columns)
    dates, *values = transpose_rows(rows, 1 + len(names))
    return Bars(to_days(dates), dict(zip(names, map(to_float_array, values), strict=True)))
