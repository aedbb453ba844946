"""A sweep's grid: values for settings, named by dotted paths."""

import json
import math
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from paperdesk.config.base import format_unknown_name
from paperdesk.config.loading import Config
from paperdesk.config.settings import OPERATIONAL_TABLES, BookSettings, Settings
from paperdesk.engine.resolved_config import ResolvedConfig
from paperdesk.errors import InputError

MAX_TRIALS = 10_000

Grid = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class GridPoint:
    """One book, with one value for each key that applies to it."""

    book: str
    choices: dict[str, Any]
    config: ResolvedConfig


def parse_grid(arguments: Sequence[str]) -> Grid:
    """Parse `key=value,value` arguments. A value that is not valid TOML is a string."""
    grid = {}
    for argument in arguments:
        key, _, values = argument.partition("=")
        if not values:
            raise InputError(f"{argument!r} should be a key and its values, such as params.lookback=20,60")
        if key in grid:
            raise InputError(f"{key} is given twice")
        parsed_list = _parse_value(f"[{values}]")
        is_valid_toml = isinstance(parsed_list, list)
        grid[key] = (
            parsed_list if is_valid_toml else [_parse_value(value.strip()) for value in values.split(",")]
        )
    return grid


def _parse_value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def format_value(value: Any) -> str:
    """Format `value` for a table cell, quoting text that a spreadsheet could evaluate as a formula."""
    is_plain_text = isinstance(value, str) and re.match(r"\w", value) and value.isprintable()
    return (
        str(value)
        if is_plain_text
        else json.dumps(value, default=str, ensure_ascii=False, separators=(",", ":"))
    )


def expand_grid(config: Config, grid: Grid, books: Sequence[str]) -> list[GridPoint]:
    """Return each book's validated combinations. `books` defaults to those in the keys, or else to all."""
    paths = {key: _parse_path(key) for key in grid}
    named_books = [path[1] for path in paths.values() if path[0] == "books"]
    books = list(dict.fromkeys(books or named_books or config.settings.books))
    for name in (*books, *named_books):
        if name not in config.settings.books:
            raise InputError(format_unknown_name("book", name, config.settings.books))
        if name not in books:
            raise InputError(f"the grid varies book {name}, which is not among the books to sweep")
    for key, values in grid.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise InputError(f"{key}: give a list of one or more values")

    axes = {book: _select_axes(paths, book) for book in books}
    count = sum(math.prod(len(grid[key]) for key in book_axes) for book_axes in axes.values())
    if count > MAX_TRIALS:
        raise InputError(f"the grid has {count:,} trials, and a sweep takes at most {MAX_TRIALS:,}")
    return list(_resolve_points(config, grid, axes))


def _parse_path(key: str) -> tuple[str, ...]:
    parts = re.findall(r'"[^"]+"|[^."]+', key)
    if not parts or ".".join(parts) != key:
        raise InputError(f"{key!r} is not a dotted path such as books.main.risk.band")
    path = tuple(part.strip('"') for part in parts)
    if path[0] not in (valid_keys := [*Settings.model_fields, *BookSettings.model_fields]):
        raise InputError(f"{key}: {format_unknown_name('key', path[0], valid_keys)}")
    if path[0] in OPERATIONAL_TABLES:
        raise InputError(f"{key} does not affect results")
    if path in (("start",), ("books",)):
        raise InputError(f"{key} cannot vary: a sweep compares its books over the same days")
    return path


def _select_axes(paths: dict[str, tuple[str, ...]], book: str) -> dict[str, tuple[str, ...]]:
    """Return the full paths of the keys that apply to `book`. A book setting needs no `books.NAME`."""
    axes: dict[str, tuple[str, ...]] = {}
    for key, path in paths.items():
        full_path = path if path[0] in Settings.model_fields else ("books", book, *path)
        if full_path in axes.values():
            raise InputError(f"{'.'.join(full_path)} is given twice")
        if full_path[0] != "books" or full_path[1] == book:
            axes[key] = full_path
    return axes


def _resolve_points(
    config: Config, grid: Grid, axes_by_book: dict[str, dict[str, tuple[str, ...]]]
) -> Iterator[GridPoint]:
    base_table = config.settings.model_dump(mode="json", exclude=OPERATIONAL_TABLES)
    # A risk rule is on only if one of its keys is set, so the defaults must not count as set.
    for name, book_table in base_table["books"].items():
        book_table["risk"] = dict(config.table["books"][name].get("risk", {}))
    for book, axes in axes_by_book.items():
        for values in product(*(grid[key] for key in axes)):
            choices = dict(zip(axes, values, strict=True))
            table = deepcopy(base_table)
            try:
                # A table is set before any key within it.
                for key in sorted(axes, key=lambda key: len(axes[key])):
                    _set_value(table, axes[key], deepcopy(choices[key]))
                point_config = replace(config, settings=Settings.from_table(table, ""))
                # This variable keeps the other books' strategy subprocesses running for the next point.
                full_config = ResolvedConfig.from_config(point_config)
                book_config = full_config.select_books([book])
            except InputError as error:
                raise InputError(f"{error} ({describe_point(book, choices)})") from None
            yield GridPoint(book, choices, book_config)


def describe_point(book: str, choices: dict[str, Any]) -> str:
    return " ".join([f"book {book}", *(f"{key}={format_value(value)}" for key, value in choices.items())])


def _set_value(table: Any, path: tuple[str, ...], value: Any) -> None:
    first, *remaining_path = path
    if isinstance(table, list) and first.isdecimal() and int(first) < len(table):
        key: str | int = int(first)
    elif isinstance(table, dict):
        table.setdefault(key := first, {})
    else:
        raise InputError(f"cannot set {first!r} in {format_value(table)}, which is not a table")
    if remaining_path:
        _set_value(table[key], tuple(remaining_path), value)
    else:
        table[key] = value
