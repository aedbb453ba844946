"""Process management: child processes, process pools, stop signals and the state directory's lock."""

import os
import signal
import threading
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
lazy import fcntl
lazy import subprocess
lazy from multiprocessing import resource_tracker

lazy import loky

from paperdesk.errors import InputError, PaperdeskError

# A background shell reads a pipe whose write end only the daemon has. When the daemon exits, even by SIGKILL,
# the pipe closes, and the shell signals the child's process group and removes the directory $0. `exec` gives
# the child the outer shell's pid. Only the background shell keeps stdout, so EOF means that it has finished.
_WATCHDOG_SCRIPT = """
[ -z "$0" ] || mkdir -m 700 "$0" || exit
exec 3<&0
(read _ <&3; trap '' TERM; kill -TERM 0; [ -z "$0" ] || rm -rf "$0") 2>/dev/null &
exec "$@" </dev/null >/dev/null 3<&-
"""
_STOP_TIMEOUT_SECONDS = 10


class ChildProcess:
    """A subprocess that is terminated when this process exits."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str] | None = None,
        directory: Path | None = None,
    ) -> None:
        """Start `command`. `directory` is created with mode 700, and removed when either process stops."""
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG_SCRIPT, directory or "", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **(environment or {})},
            start_new_session=True,
        )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def stop_process(self) -> None:
        try:
            self._process.communicate(timeout=_STOP_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.communicate()


def exit_with_parent(parent_pid: int) -> None:
    """In a child process, ignore SIGINT and exit when the process `parent_pid` does, even by SIGKILL."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def poll_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=poll_parent, daemon=True).start()


# With more threads, the order of additions, and therefore a fit, would depend on the number of cores.
SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
# loky would mistake importing libraries for a memory leak, and restart the process.
_NO_LEAK_CHECK = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e12"}
# Without this variable, a user's signal.py in the working directory would shadow the standard module.
_SAFE_PATH_VARIABLE = "PYTHONSAFEPATH"


def count_cores() -> int:
    return int(loky.cpu_count())


def create_process_pool(
    size: int, idle_seconds: float | None = None, environment: Mapping[str, str] = frozendict()
) -> Any:
    """Return a loky executor. Unlike multiprocessing, loky does not import the user's script again."""
    warnings.filterwarnings("ignore", "A worker stopped while some jobs", module="loky")
    # The two resource tracker processes start here and inherit this process's environment.
    with _enable_safe_path():
        resource_tracker.ensure_running()
        return loky.ProcessPoolExecutor(
            size,
            timeout=idle_seconds,
            initializer=exit_with_parent,
            initargs=(os.getpid(),),
            env={**SINGLE_THREAD_ENVIRONMENT, **_NO_LEAK_CHECK, _SAFE_PATH_VARIABLE: "1", **environment},
        )


@contextmanager
def _enable_safe_path() -> Iterator[None]:
    was_unset = not os.environ.get(_SAFE_PATH_VARIABLE)
    os.environ[_SAFE_PATH_VARIABLE] = "1"
    try:
        yield
    finally:
        if was_unset:
            os.environ.pop(_SAFE_PATH_VARIABLE, None)


_stop_requested = threading.Event()


class StopRequested(BaseException):
    """Raised on SIGTERM or SIGINT. It is not an `Exception`, so that error handlers do not catch it."""


@contextmanager
def stop_on_signals() -> Iterator[None]:
    def handle_signal(*_: object) -> None:
        # A second signal must not interrupt the cleanup.
        if not _stop_requested.is_set():
            _stop_requested.set()
            raise StopRequested

    previous_handlers = {
        signal_number: signal.signal(signal_number, handle_signal)
        for signal_number in (signal.SIGTERM, signal.SIGINT)
    }
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
        _stop_requested.clear()


def raise_if_stop_requested() -> None:
    """Raise `StopRequested` again, in case a bare `except` or a finalizer suppressed the first one."""
    if _stop_requested.is_set():
        raise StopRequested


@contextmanager
def lock_directory(state_directory: Path) -> Iterator[None]:
    """Lock `state_directory`, creating it with mode 700. If it is new and still empty on exit, remove it."""
    new_directories = [
        directory for directory in (state_directory, *state_directory.parents) if not directory.exists()
    ]
    try:
        state_directory.mkdir(parents=True, exist_ok=True)
        # A directory that has other contents, or another owner, keeps the mode that its user chose.
        if not any(state_directory.iterdir()):
            with suppress(PermissionError):
                state_directory.chmod(0o700)
        descriptor = os.open(state_directory, os.O_RDONLY)
    except OSError as error:
        raise InputError(f"cannot use {state_directory} as a state directory: {error.strerror}") from None
    try:
        # The system releases this lock however the process ends, so it is never stale.
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise PaperdeskError(f"another paperdesk is already running on {state_directory}") from None
    try:
        yield
    finally:
        with suppress(OSError):
            for directory in new_directories:
                directory.rmdir()
        os.close(descriptor)
