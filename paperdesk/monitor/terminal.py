"""Terminal output of `status`, `orders` and `explain`."""

import textwrap
from collections.abc import Iterator
from itertools import accumulate, chain

from paperdesk.monitor.explain import Explanation
from paperdesk.monitor.orders import DueOrder, build_orders_table
from paperdesk.monitor.status import (
    RECENT_ALERT_COUNT,
    BookStatus,
    Status,
    format_close_fill_note,
    format_estimates_note,
)
from paperdesk.monitor.tables import format_count, format_money, format_number

_MAX_POSITIONS = 8
_MAX_PENDING_CHANGES = 3
_MAX_ORDERS = 20
_MIN_NAME_WIDTH = 12


def format_status(status: Status, width: int, height: int | None = None) -> list[str]:
    """Return the lines of `status`. To fit `height`, orders are omitted first, then positions and books."""
    header = [line for text in _format_heading(status) for line in _wrap_text(text, width)]
    footer = [*_format_hit_rates(status), *_format_alerts(status, width, height and max(height // 4, 2))]
    book_lines = _format_books(status, width)
    notes = [_wrap_text(text, width) for text in _format_notes(status)]
    if height is not None:
        max_lines = max(height - len(header) - len(footer) - 1 - bool(status.orders), 3)
        if len(book_lines) > max_lines:
            omitted_books = format_count(len(book_lines) - max_lines + 1, "more book")
            book_lines = [*book_lines[: max_lines - 1], f"and {omitted_books}; see --json"]
        notes = _truncate_paragraphs(notes, max_lines - len(book_lines) - 1)
    lines = [*header, "", *book_lines, *([""] if notes else []), *chain.from_iterable(notes)]
    spare_line_count = None if height is None else height - len(lines) - len(footer)
    return [*lines, *_format_open_orders(status.orders, width, spare_line_count), *footer]


def format_orders(orders: list[DueOrder], last_date: str | None) -> list[str]:
    """Return the lines of `orders`. `last_date` is the last processed trading day."""
    if last_date is None:
        return ["No day is processed yet."]
    if not orders:
        return [f"No orders are open after {last_date}."]
    return [f"{format_count(len(orders), 'open order')} after {last_date}", "", *_align_orders(orders)]


def _align_orders(orders: list[DueOrder]) -> list[str]:
    table = build_orders_table(orders, has_book_column=True)
    return _align_columns([table.headers, *table.rows], table.type_codes)


def _format_open_orders(orders: list[DueOrder], width: int, max_lines: int | None) -> list[str]:
    """List all orders or only count them, because part of a roll or a spread would mislead."""
    if not orders:
        return []
    if len(orders) <= _MAX_ORDERS:
        header, *rows = _align_orders(orders)
        for lines in (["", "Open orders", header, *rows], ["Open orders", *rows]):
            if max_lines is None or sum(len(line) // (width + 1) + 1 for line in lines) <= max_lines:
                return lines
    return [f"{format_count(len(orders), 'open order')}; `paperdesk orders` lists them"]


def format_explanation(explanation: Explanation) -> Iterator[str]:
    yield explanation.heading
    for title, tables in explanation.sections:
        yield from ("", _sanitize_text(title), "-" * len(title))
        for table in tables:
            if table.rows:
                yield table.title
                yield from (
                    f"  {line}" for line in _align_columns([table.headers, *table.rows], table.type_codes)
                )
            else:
                yield f"{table.title}: {_sanitize_text(table.empty_text[0].lower() + table.empty_text[1:])}"


def _sanitize_text(text: str) -> str:
    """Replace control characters, which a message quoting a user's file could send to the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def _wrap_text(text: str, width: int) -> list[str]:
    return textwrap.wrap(
        _sanitize_text(text), max(width, 20), subsequent_indent="  ", max_lines=2, placeholder=" ..."
    )


def _align_columns(rows: list[list[str]], type_codes: str) -> list[str]:
    """Return one line for each row, with numeric columns aligned right."""
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    aligners = [str.rjust if code in "ns" else str.ljust for code in type_codes]
    return [
        "  ".join(
            align(_sanitize_text(cell), width)
            for cell, align, width in zip(row, aligners, widths, strict=True)
        ).rstrip()
        for row in rows
    ]


def _truncate_paragraphs(paragraphs: list[list[str]], max_lines: int | None) -> list[list[str]]:
    """Return the leading paragraphs that fit in `max_lines`."""
    line_counts = accumulate(map(len, paragraphs))
    return [
        paragraph
        for paragraph, line_count in zip(paragraphs, line_counts, strict=True)
        if max_lines is None or line_count <= max_lines
    ]


def _format_heading(status: Status) -> Iterator[str]:
    if status.last_day is None:
        yield f"No day is processed yet. Trading starts on {status.start}."
    elif status.kind == "replay":
        yield f"Replay of {status.start} to {status.last_day}"
    else:
        yield f"Desk from {status.start} to {status.last_day} ({status.label}, decided {status.decided_at})"
    if status.health_description:
        yield f"{status.health_description}."
    if omitted_changes := status.pending[:-_MAX_PENDING_CHANGES]:
        yield f"Pending: {len(omitted_changes)} more before these; see --json"
    yield from (f"Pending: {change}" for change in status.pending[-_MAX_PENDING_CHANGES:])


def _format_hit_rates(status: Status) -> list[str]:
    rows = [
        [rate.signal, f"{rate.calls:,}", f"{rate.hit_rate:.1%}", f"{rate.base_rate:.1%}"]
        for rate in status.signals
    ]
    return (
        ["", *_align_columns([["signal", "calls", "hit rate", "price rose"], *rows], "tnnn")] if rows else []
    )


def _format_alerts(status: Status, width: int, max_lines: int | None) -> list[str]:
    """List active alerts before the others, each group newest first."""
    inactive_alerts = [alert for alert in status.alerts if alert not in status.open_alerts]
    alerts = [*reversed(status.open_alerts), *reversed(inactive_alerts)]
    paragraphs = [
        _wrap_text(f"{alert['date']}  {'(open) ' * (alert in status.open_alerts)}{alert['message']}", width)
        for alert in alerts[:RECENT_ALERT_COUNT]
    ]
    paragraphs = _truncate_paragraphs(paragraphs, max_lines)
    if not paragraphs:
        return []
    prefix = f"{len(status.open_alerts)} open; " if status.open_alerts else ""
    return [
        "",
        f"Alerts ({prefix}{len(paragraphs)} of {status.alert_count})",
        *chain.from_iterable(paragraphs),
    ]


def _format_books(status: Status, width: int) -> list[str]:
    rows = [["equity", "return", "a year", "Sharpe", "drawdown", "costs/yr"]]
    for book in status.books.values():
        performance = book.performance
        rows.append(
            [
                format_money(performance.equity, book.currency),
                format_number(performance.total_return, "+.1%"),
                format_number(performance.yearly_return, "+.1%"),
                format_number(performance.sharpe, ".2f"),
                format_number(performance.max_drawdown, ".1%"),
                format_number(performance.yearly_costs, ".2%"),
            ]
        )
    metric_lines = _align_columns(rows, "nnnnnn")
    name_width = max(width - len(metric_lines[0]) - 2, _MIN_NAME_WIDTH)
    names = [
        name if len(name) <= name_width else f"{name[: name_width - 3]}..."
        for name in ("book", *status.books)
    ]
    return _align_columns([[*row] for row in zip(names, metric_lines, strict=True)], "tt")


def _format_notes(status: Status) -> Iterator[str]:
    """Yield caveats on the metrics before positions, because truncation drops the last notes."""
    for name, book in status.books.items():
        if book.provisional:
            yield f"{name}'s {book.provisional_note}"
        if book.inactivity_note:
            yield f"{name} {book.inactivity_note}"
        if (yearly_return := book.performance.money_weighted_return) is not None:
            yield f"{name}'s returns are time-weighted; money-weighted, it made {yearly_return:+z.1%} a year"
        if book.fill == "close":
            yield format_close_fill_note(name)
    for instrument, ranges in status.estimated.items():
        yield format_estimates_note(instrument, ranges)
    for name, book in status.books.items():
        if not book.removed:
            yield f"{name} holds {_format_positions(book)}{f'; follows {book.leader}' if book.leader else ''}"
    books_by_benchmark: dict[str, list[str]] = {}
    for name, book in status.books.items():
        books_by_benchmark.setdefault(book.benchmark, []).append(name)
    labels = (f"{label} for {', '.join(names)}" for label, names in books_by_benchmark.items())
    yield f"Benchmark in `report`: {'; '.join(labels)}"


def _format_positions(book: BookStatus) -> str:
    weights = sorted(book.weights.items(), key=lambda item: -abs(item[1]))
    contracts = {instrument: f" ({'/'.join(names)})" for instrument, names in book.contracts.items()}
    text = ", ".join(
        f"{instrument}{contracts.get(instrument, '')} {weight:.1%}"
        for instrument, weight in weights[:_MAX_POSITIONS]
    )
    if len(weights) > _MAX_POSITIONS:
        text += f" and {len(weights) - _MAX_POSITIONS} more"
    return text or "only cash"
