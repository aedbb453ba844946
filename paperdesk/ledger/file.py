"""The ledger as a file: its permissions, and the detection of a damaged or replaced file."""

import os
import sqlite3
from pathlib import Path

from paperdesk.errors import PaperdeskError

LOCK_TIMEOUT_SECONDS = 30
PRIVATE_FILE_MODE = 0o600
"""A ledger holds the source and the parameters of users' strategies."""


class DamagedLedgerError(PaperdeskError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(
            f"{path} is damaged ({reason}); restore a backup, or pass a new directory to --state"
        )


class ReplacedLedgerError(PaperdeskError):
    pass


def connect_existing(path: Path, is_writer: bool) -> sqlite3.Connection:
    """Open a ledger of any format. Raise `DamagedLedgerError` if the file is truncated or not a database."""
    # SQLite would treat an empty file as a new database, and delete its write-ahead log.
    if not path.stat().st_size:
        raise DamagedLedgerError(path, "it is empty")
    # Even a reader creates files beside the database, unless it is told that nothing can change.
    is_immutable = not (is_writer or os.access(path.parent, os.W_OK) or _has_write_ahead_log(path))
    uri = f"{path.absolute().as_uri()}?mode=rw&immutable={is_immutable:d}"
    connection = sqlite3.connect(uri, isolation_level=None, timeout=LOCK_TIMEOUT_SECONDS, uri=True)
    try:
        connection.execute("SELECT count(*) FROM sqlite_schema").fetchall()
        (page_size,) = connection.execute("PRAGMA page_size").fetchone()
        # SQLite pads a partial last page with zeros. During a checkpoint, the log still has the whole page.
        if path.stat().st_size % page_size and not _has_write_ahead_log(path):
            raise DamagedLedgerError(path, "it is truncated")
    except BaseException as error:
        connection.close()
        raise_if_damaged(path, error)
        raise
    return connection


def _has_write_ahead_log(path: Path) -> bool:
    try:
        return Path(f"{path.resolve()}-wal").stat().st_size > 0
    except FileNotFoundError:
        return False


def raise_if_damaged(path: Path, error: BaseException | None) -> None:
    """Raise `DamagedLedgerError` if `error` is SQLite's report of a corrupt file."""
    if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
        raise DamagedLedgerError(path, str(error)) from None


def check_pages(connection: sqlite3.Connection, path: Path) -> None:
    """Read every page of the database, and raise `DamagedLedgerError` for `path` if one is malformed."""
    try:
        (result,) = connection.execute("PRAGMA quick_check(1)").fetchone()
    except sqlite3.DatabaseError as error:
        raise_if_damaged(path, error)
        raise
    if result != "ok":
        raise DamagedLedgerError(path, result.splitlines()[-1])


class FileGuard:
    """Detects that an open ledger was deleted or replaced. SQLite would keep writing to the unlinked file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._identity: tuple[int, int] | None = None

    def check_file(self) -> None:
        """Raise `ReplacedLedgerError` unless the path names the file that an earlier call first found."""
        try:
            status = self._path.stat()
            identity = (status.st_dev, status.st_ino)
        except FileNotFoundError, NotADirectoryError:
            identity = None
        self._identity = self._identity or identity
        if identity != self._identity:
            raise ReplacedLedgerError(
                f"{self._path} was {'replaced' if identity else 'deleted'} while the daemon was running; "
                "stop the daemon, restore a backup and start it again"
            )
