"""Giving a strategy copies of its data files that end on a past day. The originals are not modified."""

import builtins
import csv
import gzip
import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
lazy import pandas as pd

from paperdesk.adapters.tabular.cells import CellError
from paperdesk.adapters.tabular.dates import is_date, parse_dates
from paperdesk.config.instruments import ReadOptions
from paperdesk.market.calendar import MIN_DAY, Day, Days
from paperdesk.portfolio.file_access import record_file_reads, resolve_recorded_path

ContentTruncator = Callable[[Day], bytes]
"""Returns a file's content without the rows dated after a day."""

_SAMPLED_ROWS = 50


class FileTruncator:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._truncators: dict[Path, ContentTruncator | None] = {}
        self.last_day = MIN_DAY
        self.truncated_files: set[Path] = set()
        """The files that have been replaced by a copy."""

    def is_copy(self, path: Path) -> bool:
        return path.is_relative_to(self._directory)

    def substitute_file(self, file: Any, mode: str) -> Any:
        """Return a copy of `file` that ends on `last_day` if it is a table with dates, or else `file`."""
        if set(mode) & set("wax+") or not (path := resolve_recorded_path(file)) or self.is_copy(path):
            return file
        with record_file_reads((), set()):
            if path not in self._truncators:
                self._truncators[path] = _create_truncator(path)
            if not (truncate_content := self._truncators[path]):
                return file
            copy = self._directory / f"{list(self._truncators).index(path)}{path.suffix}"
            # A new file, since the strategy may still be reading the previous copy.
            copy.unlink(missing_ok=True)
            copy.write_bytes(truncate_content(self.last_day))
        self.truncated_files.add(path)
        return copy


@contextmanager
def truncate_opened_files() -> Iterator[FileTruncator]:
    """Patch `open` for all threads. Call it only in a dedicated process."""
    original_open = builtins.open

    def open_truncated(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        return original_open(truncator.substitute_file(file, mode), mode, *arguments, **options)

    with ExitStack() as stack:
        truncator = FileTruncator(Path(stack.enter_context(TemporaryDirectory())))
        for module in (builtins, io):
            stack.enter_context(patch.object(module, "open", open_truncated))
        # NumPy's text readers keep the `open` that was defined when they were imported.
        with suppress(ImportError, AttributeError):
            openers = import_module("numpy.lib._datasource")._file_openers._file_openers
            stack.enter_context(patch.dict(openers, {None: open_truncated}))
        yield truncator


def _create_truncator(path: Path) -> ContentTruncator | None:
    if path.suffix == ".py":
        return None
    content = path.read_bytes()
    if path.suffix == ".gz":
        truncate_text = _create_text_truncator(gzip.decompress(content))
        return truncate_text and (lambda day: gzip.compress(truncate_text(day), 1))
    return (
        _create_parquet_truncator(content) if content.startswith(b"PAR1") else _create_text_truncator(content)
    )


def _create_text_truncator(content: bytes) -> ContentTruncator | None:
    # A JSON list of dates is invalid once lines are removed.
    if b"\0" in content or content.lstrip()[:1] in (b"[", b"{"):
        return None
    lines = np.array(content.splitlines(keepends=True), dtype=object)
    texts = [line.decode("utf-8-sig", "replace").strip() for line in lines]
    for separator in ",;\t| ":
        with suppress(csv.Error):
            rows = [next(csv.reader([text], delimiter=separator, skipinitialspace=True)) for text in texts]
            if (days := _parse_row_days(rows)) is not None:
                return lambda day: b"".join(lines[days <= day])
    return None


def _create_parquet_truncator(content: bytes) -> ContentTruncator | None:
    frame = pd.read_parquet(io.BytesIO(content))
    days = _parse_row_days(frame.reset_index(allow_duplicates=True).map(str).to_numpy().tolist())
    return None if days is None else lambda day: frame[days <= day].to_parquet()


def _parse_row_days(rows: list[list[str]]) -> Days | None:
    """Return each row's day from the first column that is mostly dates. Other rows get `MIN_DAY`."""
    sample = rows[:: len(rows) // _SAMPLED_ROWS + 1]
    for column in range(max(map(len, sample), default=0)):
        if 2 * sum(column < len(row) and is_date(row[column]) for row in sample) >= len(sample):
            dated_indices = [
                index for index, row in enumerate(rows) if column < len(row) and is_date(row[column])
            ]
            days = np.full(len(rows), MIN_DAY)
            with suppress(CellError):
                days[dated_indices] = parse_dates(
                    [rows[index][column].strip() for index in dated_indices], ReadOptions()
                ).days
                return days
    return None
