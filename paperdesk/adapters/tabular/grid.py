"""Loading the header and cells of a CSV file, a workbook, a Parquet file or a DataFrame."""

import csv
import io
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
lazy import openpyxl
lazy import pandas as pd
lazy from openpyxl.cell.read_only import ReadOnlyCell
lazy from openpyxl.worksheet._reader import WorkSheetParser
lazy from pyarrow import parquet, types

from paperdesk.adapters.tabular import layout, limits
from paperdesk.adapters.tabular.cells import Cells, NumericCell
from paperdesk.config.base import format_unknown_name
from paperdesk.config.instruments import ReadOptions
from paperdesk.errors import InputError

_UNSUPPORTED_SUFFIXES = (".xls", ".ods", ".numbers", ".zip", ".gz", ".bz2", ".xz", ".zst", ".7z")
_PARQUET_BATCH_BYTES = 32_000_000
_MAX_WORKBOOK_CELL_LENGTH = 200
# A decimal comma counts even in a column that is not read, such as a change of "-0,30%".
_DECIMAL_COMMA = re.compile(r'"[-+]?[\d.]+,\d\d?[ %KMB]*"')


@dataclass(frozen=True, eq=False)
class Grid:
    location: str
    header: list[list[str]]
    """The title row, then any rows of symbols or units. Empty if the table has no header."""
    columns: Sequence[Cells]
    lines: Sequence[int]
    header_line: int = 0
    unit: str = "line"
    prefer_decimal_point: bool = True
    """Whether to read an ambiguous number such as 1.234 with a decimal point."""
    cache: dict[Any, Any] = field(default_factory=dict)
    """Intermediate results shared by the instruments of one table."""

    def create_error(self, reason: str, line: int | None = None) -> InputError:
        """Return an error that names `line`, by default the header's line."""
        line = self.header_line if line is None else line
        return InputError(f"{self.location}{f', {self.unit} {line}' if line else ''}: {reason}")

    def get_text(self, column: int) -> Sequence[str]:
        cells = self.columns[column]
        if isinstance(cells, np.ndarray):
            return [f"{value:.0f}" if value.is_integer() else repr(value) for value in cells.tolist()]
        return cells


def load_file(path: Path, options: ReadOptions, write_timeout: float = 0) -> Grid:
    """Load `path` as its suffix says. Skip an unterminated CSV line newer than `write_timeout` seconds."""
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise InputError(f"{path}: cannot read {suffix} files; save it as CSV, xlsx or Parquet")
    try:
        limits.check_limit(str(path), "size in bytes", path.stat().st_size, limits.MAX_BYTES)
        if not path.is_file():
            raise InputError(f"{path}: not a regular file")
        if suffix in (".parquet", ".pq"):
            return _load_parquet(path)
        if suffix in (".xlsx", ".xlsm"):
            return _load_workbook(path, options.sheet)
        content = path.read_bytes()
        is_recent = abs(time.time() - path.stat().st_mtime) < write_timeout
    except InputError:
        raise
    except Exception as error:  # the libraries do not document what a corrupt file raises
        reason = getattr(error, "strerror", None) or f"not a readable {suffix} file ({type(error).__name__})"
        raise InputError(f"{path}: {reason}") from error
    return load_csv(str(path), content, options.encoding, skip_unterminated_line=is_recent)


def load_csv(location: str, content: bytes, encoding: str, skip_unterminated_line: bool = False) -> Grid:
    limits.check_text_size(location, content)
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding).read().removeprefix("\ufeff")
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        remedy = 'set read.encoding, such as "cp1252" or "utf-16"'
        raise InputError(f"{location}, line {line}: this is not {encoding.upper()} text; {remedy}") from None
    if skip_unterminated_line:
        text = text[: text.rfind("\n") + 1]
    delimiter = layout.detect_delimiter(text)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        rows = {reader.line_num: row for row in reader if "".join(row).strip()}  # noqa: B035
    except csv.Error as error:
        raise InputError(f"{location}, line {reader.line_num}: not valid CSV: {error}") from None
    prefer_decimal_point = delimiter == "," and not _DECIMAL_COMMA.search(text, 0, layout.SAMPLE_SIZE)
    return _build_grid(location, "line", rows, prefer_decimal_point)


def load_frame(location: str, frame: Any) -> Grid:
    frame = pd.DataFrame(frame)
    if any(frame.index.names) or not pd.api.types.is_integer_dtype(frame.index):
        index_names = [name or "" for name in frame.index.names]
        frame = frame.rename_axis(index_names).reset_index(allow_duplicates=True)
    header = [list(map(str, frame.columns.get_level_values(level))) for level in range(frame.columns.nlevels)]
    header.sort(key=layout.count_known_fields, reverse=True)
    columns: list[Cells] = [
        values.to_numpy(np.float64, na_value=np.nan)
        if pd.api.types.is_any_real_numeric_dtype(values)
        else values.astype("string").fillna("").tolist()
        for _, values in frame.dropna(how="all").items()
    ]
    row_numbers = np.flatnonzero(frame.notna().any(axis=1)) + 1
    return Grid(location, header, columns, row_numbers.tolist(), unit="row")


def _load_parquet(path: Path) -> Grid:
    location, file_bytes = str(path), path.stat().st_size
    with parquet.ParquetFile(path) as file:
        metadata = file.metadata
        limits.check_limit(location, "number of rows", metadata.num_rows, limits.MAX_LINES)
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        limits.check_unpacked_size(location, sum(group.total_byte_size for group in groups), file_bytes)
        limits.check_unpacked_size(location, 8 * metadata.num_rows * metadata.num_columns, file_bytes)
        names = [column.name for column in file.schema_arrow if not types.is_nested(column.type)]
        # Repeated text is stored once, so only decoding shows its size. No value is larger than its chunk.
        text_bytes = 0
        for index, column in enumerate(file.schema):
            if "BYTE_ARRAY" in column.physical_type and column.path in names:
                chunk_bytes = max(group.column(index).total_uncompressed_size for group in groups)
                batch_size = 1 + _PARQUET_BATCH_BYTES // chunk_bytes
                for (values,) in file.iter_batches(batch_size, columns=[column.path]):
                    text_bytes += values.cast(getattr(values.type, "value_type", values.type)).nbytes
                    limits.check_unpacked_size(location, text_bytes, file_bytes)
        return load_frame(location, file.read(names).to_pandas())


def _load_workbook(path: Path, sheet_name: str | None) -> Grid:
    with ZipFile(path) as archive:
        unpacked_bytes = sum(part.file_size for part in archive.infolist())
    limits.check_unpacked_size(str(path), unpacked_bytes, path.stat().st_size)
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
        sheets = {sheet.title: sheet for sheet in workbook.worksheets}
        names = [name for name, sheet in sheets.items() if _has_bars(sheet)] or list(sheets)
        if sheet_name is None and len(names) > 1:
            raise InputError(f"{path}: there are several sheets; set read.sheet to one of {', '.join(names)}")
        if (sheet_name := sheet_name or names[0]) not in sheets:
            raise InputError(f"{path}: read.sheet: {format_unknown_name('sheet', sheet_name, sheets)}")
        sparse_rows = dict(_iter_sheet_rows(sheets[sheet_name]))
    used_columns = set().union(*sparse_rows.values())
    # Empty columns are kept up to Z, so that the numbers in `read.columns` match the sheet.
    columns = sorted({*used_columns, *range(1, min(max(used_columns, default=0), 27))})
    cell_count = len(sparse_rows) * len(columns)
    limits.check_limit(str(path), "number of cells", cell_count, limits.MAX_WORKBOOK_CELLS)
    rows = {number: [row.get(column, "") for column in columns] for number, row in sparse_rows.items()}
    return _build_grid(f"{path}, sheet {sheet_name}", "row", rows, prefer_decimal_point=True)


def _has_bars(sheet: Any) -> bool:
    return any(layout.is_data_row(list(row.values())) for _, row in _iter_sheet_rows(sheet))


def _iter_sheet_rows(sheet: Any) -> Iterator[tuple[int, dict[int, str]]]:
    """Yield each nonblank row's number and its cells by column. `iter_rows` would create every empty cell."""
    workbook = sheet.parent
    with sheet._get_source() as source:
        options = {"data_only": True, "epoch": workbook.epoch, "date_formats": workbook._date_formats}
        for number, cells in WorkSheetParser(source, sheet._shared_strings, **options).parse():
            filled_cells = [ReadOnlyCell(sheet, **cell) for cell in cells if cell["value"] is not None]
            if row := {cell.column: text for cell in filled_cells if (text := _format_cell(cell)).strip()}:
                yield number, row


def _format_cell(cell: Any) -> str:
    if type(cell.value) in (int, float):
        return NumericCell(cell.value * 100 if "%" in cell.number_format else cell.value)
    return str(cell.value)[:_MAX_WORKBOOK_CELL_LENGTH]


def _build_grid(location: str, unit: str, rows: layout.Rows, prefer_decimal_point: bool) -> Grid:
    if not rows:
        raise InputError(f"{location}: the file is empty")
    header_lines, lines = layout.detect_layout(rows)
    if not lines:
        raise InputError(f"{location}: the file has no prices; no row has a date and a number")
    body = [rows[line] for line in lines]
    titles = rows[header_lines[0]] if header_lines else body[0]
    width = len(titles)
    min_row_length = min(map(len, body))
    # The header can have a trailing delimiter that the rows lack.
    while width > min_row_length and not titles[width - 1].strip():
        width -= 1
    for line, row in zip(lines, body, strict=True):
        if len(row) < width or (len(row) > width and "".join(row[width:]).strip()):
            raise InputError(f"{location}, {unit} {line}: expected {width} values, found {len(row)}")
    header = [[cell.strip() for cell in (rows[line] + [""] * width)[:width]] for line in header_lines]
    # A merged cell has its text in its first column only. The date column is never merged.
    for index in [index for index in range(2, width) if any(row[index] for row in header)]:
        for row in header:
            row[index] = row[index] or row[index - 1]
    columns = list(zip(*body, strict=False))[:width]
    return Grid(location, header, columns, lines, (header_lines or lines)[0], unit, prefer_decimal_point)
