"""Recording the data files and modules that a user's strategy reads."""

import os
import site
import sys
import sysconfig
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any, NamedTuple

lazy from pyarrow import parquet


class _Recording(NamedTuple):
    strategy_paths: Collection[str]
    files: set[Path]


_recording: ContextVar[_Recording | None] = ContextVar("recording", default=None)


@contextmanager
def record_file_reads(strategy_paths: Collection[str], files: set[Path]) -> Iterator[None]:
    """Add to `files` each user file that is read while code from `strategy_paths` is on the stack.

    An empty `strategy_paths` suspends an enclosing recording.
    """
    if strategy_paths:
        _install_hooks()
    token = _recording.set(_Recording(strategy_paths, files) if strategy_paths else None)
    try:
        yield
    finally:
        _recording.reset(token)


def resolve_recorded_path(file: object) -> Path | None:
    """Return the user file that the `open` argument `file` names, if a recorded strategy is the caller."""
    recording = _recording.get()
    if not recording or not isinstance(file, str | bytes | os.PathLike):
        return None
    frames = traceback.walk_stack(sys._getframe())
    if not any(frame.f_code.co_filename in recording.strategy_paths for frame, _ in frames):
        return None
    name = os.fsdecode(file)
    with suppress(ValueError):
        name = source_from_cache(name)
    path = Path(name).absolute()
    return path if is_user_path(str(path)) and path.is_file() else None


def is_user_path(path: str) -> bool:
    """Return whether the absolute `path` is outside Python, its installed packages and system data."""
    return not path.startswith(_get_system_prefixes()) and "/site-packages/" not in path


@cache
def _get_system_prefixes() -> tuple[str, ...]:
    directories = [
        Path(__file__).parents[1],
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        *("/proc", "/sys", "/etc", "/usr/share/zoneinfo"),
    ]
    return tuple(f"{directory}/" for directory in directories)


@cache
def _install_hooks() -> None:
    """An audit hook receives every file that any library opens through Python."""

    def record_event(event: str, arguments: tuple[Any, ...]) -> None:
        is_read = event == "sqlite3.connect" or (event == "open" and not arguments[2] & os.O_WRONLY)
        if is_read and (recording := _recording.get()) and (path := resolve_recorded_path(arguments[0])):
            recording.files.add(path)

    sys.addaudithook(record_event)
    _patch_parquet_reader()


def _patch_parquet_reader() -> None:
    """pandas reads Parquet with Arrow, which opens files in native code and raises no audit event."""
    read_native_table = parquet.read_table

    def read_table(source: Any, **options: Any) -> Any:
        if not (path := resolve_recorded_path(source)):
            return read_native_table(source, **options)
        with path.open("rb") as file:
            return read_native_table(file, **options | {"filesystem": None})

    parquet.read_table = read_table
