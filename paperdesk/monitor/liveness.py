"""Whether a desk's daemon is running, from a file lock that the system releases however the process ends."""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

from paperdesk.ledger.database import LEDGER_FILE_NAME

_LOCK_FILE_NAME = "daemon.lock"

DaemonState = Literal["running", "stopped", "none"]
"""`none` is a desk that expects no daemon: a backup, or one whose last process was `run --once`."""


@contextmanager
def publish_daemon_state(state_directory: Path, is_single_run: bool) -> Iterator[None]:
    """Report a running daemon within the block, or none for a single run. Requires the directory's lock."""
    path = state_directory / _LOCK_FILE_NAME
    with ExitStack() as stack:
        # The daemon must start on a full disk, so that it can send an alert about it.
        with suppress(OSError):
            if is_single_run:
                path.unlink(missing_ok=True)
            else:
                # This blocks only for the instant in which `read_daemon_state` holds the lock.
                fcntl.flock(stack.enter_context(path.open("a")), fcntl.LOCK_EX)
        try:
            yield
        finally:
            if not (state_directory / LEDGER_FILE_NAME).exists():
                path.unlink(missing_ok=True)


def read_daemon_state(state_directory: Path) -> DaemonState:
    try:
        with (state_directory / _LOCK_FILE_NAME).open() as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return "none"
    except BlockingIOError:
        return "running"
    return "stopped"
