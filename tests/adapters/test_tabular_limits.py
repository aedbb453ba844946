"""Oversized files are refused before they are expanded, and sparse workbooks stay sparse."""

import os
import tracemalloc
from datetime import date, timedelta

import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

from paperdesk.adapters.tabular import limits
from paperdesk.adapters.tabular.grid import load_file
from paperdesk.config.instruments import ReadOptions
from paperdesk.errors import InputError

DAYS = [date(2020, 1, 1) + timedelta(index) for index in range(500)]


def load_grid(path):
    return load_file(path, ReadOptions())


def write_workbook(path, extra_cells):
    workbook = openpyxl.Workbook()
    for row in [["date", "close"], *([day, 100] for day in DAYS)]:
        workbook.active.append(row)
    for (row, column), text in extra_cells.items():
        workbook.active.cell(row, column, text)
    workbook.save(path)
    return path


@pytest.mark.parametrize(
    ("line", "line_count", "quantity"),
    [
        (b"1" * 1_000_001, 1, "line length in bytes"),
        (b"", 5_000_001, "number of lines"),
        (b";" * 1000, 30_000, "number of cells"),
    ],
    ids=["line-length", "lines", "cells"],
)
def test_oversized_csv_is_refused(tmp_path, line, line_count, quantity):
    (tmp_path / "p.csv").write_bytes((line + b"\n") * line_count)
    with pytest.raises(InputError, match=f"p.csv: the {quantity} exceeds the limit"):
        load_grid(tmp_path / "p.csv")


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_line_length_limit_is_exact(line_end):
    content = (b"1" * limits.MAX_LINE_BYTES + line_end) * 3
    limits.check_text_size("p.csv", content)
    with pytest.raises(InputError, match="line length"):
        limits.check_text_size("p.csv", content + b"1" + content)


def test_named_pipe_is_refused(tmp_path):
    os.mkfifo(tmp_path / "p.csv")
    with pytest.raises(InputError, match="not a regular file"):
        load_grid(tmp_path / "p.csv")


def test_distant_workbook_cells_allocate_no_empty_cells(tmp_path):
    path = write_workbook(tmp_path / "p.xlsx", {(1, 16_384): "note", (1_048_576, 16_384): "end"})
    tracemalloc.start()
    try:
        grid = load_grid(path)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert list(grid.columns[1]) == ["100"] * len(DAYS)
    assert peak_bytes < 10_000_000


@pytest.mark.parametrize(
    ("extra_cells", "quantity"),
    [
        ({(index, index): "x" for index in range(3, 3300)}, "number of cells"),
        ({(row, 3): f"{row:032000}" for row in range(1, 300)}, "unpacked size in bytes"),
    ],
    ids=["diagonal", "long-text"],
)
def test_oversized_workbook_is_refused(tmp_path, extra_cells, quantity):
    with pytest.raises(InputError, match=f"p.xlsx: the {quantity} exceeds the limit"):
        load_grid(write_workbook(tmp_path / "p.xlsx", extra_cells))


@pytest.mark.parametrize(
    ("is_categorical", "options"),
    [
        (True, {}),
        (False, {}),
        (False, {"use_dictionary": False}),
        (False, {"use_dictionary": False, "column_encoding": {"note": "DELTA_BYTE_ARRAY"}}),
    ],
    ids=["categorical", "dictionary", "plain", "delta"],
)
def test_repeated_parquet_text_counts_as_unpacked_size(tmp_path, is_categorical, options):
    notes = pa.array(["y" * 20_000] * len(DAYS))
    table = pa.table(
        {
            "date": DAYS,
            "close": [100.0] * len(DAYS),
            "note": notes.dictionary_encode() if is_categorical else notes,
        }
    )
    parquet.write_table(table, tmp_path / "p.parquet", compression="zstd", **options)
    with pytest.raises(
        InputError, match=r"unpacked size in bytes exceeds .*; remove unused rows and columns"
    ):
        load_grid(tmp_path / "p.parquet")
    parquet.write_table(table.drop_columns("note"), tmp_path / "p.parquet")
    assert len(load_grid(tmp_path / "p.parquet").lines) == len(DAYS)


def test_parquet_text_is_read_and_nested_columns_are_skipped(tmp_path):
    table = pa.table({"date": ["2024-01-02"], "symbol": pa.array(["A"]).dictionary_encode(), "tags": [["x"]]})
    parquet.write_table(table, tmp_path / "p.parquet")
    assert load_grid(tmp_path / "p.parquet").columns == [["2024-01-02"], ["A"]]
