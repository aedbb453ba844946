"""Consistent copies of a ledger file, which its daemon may be writing."""

import sqlite3
from contextlib import closing
from itertools import count
from pathlib import Path

from paperdesk.errors import InputError
from paperdesk.ledger.database import LEDGER_FILE_NAME, Ledger
from paperdesk.ledger.file import PRIVATE_FILE_MODE, check_pages, connect_existing
from paperdesk.market.calendar import Day, format_day
from paperdesk.processes import lock_directory
from paperdesk.serialization import replace_atomically


def create_backup(state_directory: Path, backup_directory: Path) -> str:
    """Copy the ledger so that `backup_directory` is a state directory, and return a message for the user."""
    source_path = state_directory / LEDGER_FILE_NAME
    if not source_path.is_file():
        raise InputError(f"there is no ledger in {state_directory}")
    # SQLite would apply a write-ahead log left by an earlier ledger to the copy.
    if any((backup_directory / f"{LEDGER_FILE_NAME}{suffix}").exists() for suffix in ("", "-wal")):
        raise InputError(f"{backup_directory} already contains a ledger; give the backup a new directory")
    with lock_directory(backup_directory):
        last_processed_day = _copy_ledger_file(source_path, backup_directory / LEDGER_FILE_NAME)
    extent = f" through {format_day(last_processed_day)}" if last_processed_day else ""
    return f"the ledger{extent} is copied to {backup_directory}"


def create_format_backup(path: Path, version: int) -> Path:
    """Copy the ledger at `path` to an unused name in its directory, and return the copy's path.

    The name is `ledger.format-2.sqlite` for `version` 2, then `ledger.format-2.2.sqlite`, and so on. The
    caller must hold the ledger's write lock, so that no other process chooses the same name.
    """
    suffixes = ("" if number == 1 else f".{number}" for number in count(1))
    candidates = (path.with_stem(f"{path.stem}.format-{version}{suffix}") for suffix in suffixes)
    backup_path = next(candidate for candidate in candidates if not candidate.exists())
    _copy_ledger_file(path, backup_path)
    return backup_path


def _copy_ledger_file(source_path: Path, target_path: Path) -> Day | None:
    """Create `target_path` atomically, and return the copy's last processed day."""
    # `Ledger.open_readonly` would migrate the copy, and a backup must keep its format.
    with (
        replace_atomically(target_path) as temporary_path,
        closing(connect_existing(source_path, is_writer=False)) as source,
    ):
        temporary_path.touch(PRIVATE_FILE_MODE)
        with closing(sqlite3.connect(temporary_path)) as target:
            source.backup(target)
            check_pages(target, source_path)
            return Ledger(target).get_last_day("settled")
