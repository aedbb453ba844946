"""The pages that cover a whole desk, as lists of blocks for the dashboard and the report."""

from dataclasses import dataclass

import numpy as np

from paperdesk.ledger import queries
from paperdesk.ledger.configs import read_settings
from paperdesk.ledger.monitoring import read_logs
from paperdesk.market.alerts import Alert, is_warning
from paperdesk.market.bars import merge_by_day
from paperdesk.monitor.benchmark import get_benchmark
from paperdesk.monitor.explain import build_commands_table
from paperdesk.monitor.health import get_health
from paperdesk.monitor.hit_rates import evaluate_predictions, summarize_outcomes
from paperdesk.monitor.snapshot import LedgerSnapshot
from paperdesk.monitor.status import (
    RECENT_ALERT_COUNT,
    BookStatus,
    format_close_fill_note,
    format_estimates_note,
    get_book_statuses,
    get_estimated_ranges,
    list_pending_changes,
)
from paperdesk.monitor.tables import (
    Table,
    format_instrument,
    format_number,
    format_quantity,
    get_rounded_money_format,
    omit_empty_tables,
)
from paperdesk.monitor.web import charts
from paperdesk.monitor.web.charts import Chart

_MAX_TABLE_ROWS = 300
_MAX_CURVES = 12
# A rate over fewer predictions varies so much that it would determine the chart's scale.
_MIN_PREDICTIONS = 30


@dataclass(frozen=True)
class Tile:
    label: str
    value: str
    change: str = ""
    detail: str = ""
    book: str | None = None
    """The book to whose page the tile links."""


@dataclass(frozen=True)
class TileGroup:
    tiles: list[Tile]


type Block = Table | Chart | TileGroup | str


def read_live_flags(snapshot: LedgerSnapshot) -> dict[str, bool]:
    """Return whether each trading date was decided live."""
    return {day.date: day.label == "live" for day in queries.read_trading_days(snapshot.ledger)}


def format_live_note(snapshot: LedgerSnapshot, is_live_by_date: dict[str, bool]) -> str:
    if snapshot.ledger.kind == "replay":
        return "A replay: no day was decided live."
    live_count = sum(is_live_by_date.values())
    return (
        f"{live_count:,} of {len(is_live_by_date):,} days were decided live (shaded), and the rest caught up."
    )


def build_overview_page(snapshot: LedgerSnapshot) -> list[Block]:
    books = {name: book for name, book in get_book_statuses(snapshot).items() if snapshot.get_equity(name)}
    pending_notes = [f"Pending: {change}" for change in list_pending_changes(snapshot)]
    if not books:
        start_note = f"No day is processed yet. Trading starts on {snapshot.settings.start}."
        return [start_note, *pending_notes, *build_health_page(snapshot)]
    warnings = [alert for alert in reversed(snapshot.active_alerts) if is_warning(alert)]
    return [
        *pending_notes,
        TileGroup([_build_book_tile(snapshot, name, book) for name, book in books.items()]),
        *omit_empty_tables(_build_alerts_table("Open warnings", warnings)),
        _build_returns_chart(snapshot, books),
        _build_books_table(books),
        *(format_close_fill_note(name) for name, book in books.items() if book.fill == "close"),
        *(format_estimates_note(name, ranges) for name, ranges in get_estimated_ranges(snapshot).items()),
        _build_alerts_table("Latest alerts", queries.read_latest_alerts(snapshot.ledger, RECENT_ALERT_COUNT)),
    ]


def _build_book_tile(snapshot: LedgerSnapshot, name: str, book: BookStatus) -> Tile:
    detail = f"{format_number(snapshot.get_equity_curve(name).compute_last_return(), '+.2%')} last day"
    if book.leader:
        detail += f" · follows {book.leader}"
    total_return = format_number(book.performance.total_return, "+.1%")
    equity = format_number(book.performance.equity, get_rounded_money_format(book.currency))
    return Tile(name, equity, total_return, book.provisional_note or book.inactivity_note or detail, name)


def _build_books_table(books: dict[str, BookStatus]) -> Table:
    rows = [
        [
            name,
            format_number(book.performance.yearly_return, "+.1%"),
            format_number(book.performance.sharpe, ".2f"),
            format_number(book.performance.max_drawdown, ".1%"),
            format_number(book.performance.volatility, ".1%"),
            format_number(book.performance.turnover, ".1f"),
            format_number(book.performance.yearly_costs, ".2%"),
            book.benchmark,
        ]
        for name, book in books.items()
    ]
    headers = ["book", "a year", "Sharpe", "drawdown", "volatility", "turnover", "costs a year", "benchmark"]
    return Table("Books", headers, "bsnnnnnt", rows)


def _build_returns_chart(snapshot: LedgerSnapshot, books: dict[str, BookStatus]) -> Chart:
    """Plot the books, and the first book's benchmark unless it is one of them."""
    curves = [
        (name, snapshot.get_equity_curve(name), charts.get_color(index))
        for index, name in enumerate(list(books)[:_MAX_CURVES])
    ]
    first_name, first_book = next(iter(books.items()))
    if first_book.benchmark not in books:
        benchmark = get_benchmark(snapshot, first_name)
        curves.append((f"{benchmark.label} (benchmark)", benchmark.curve, charts.GRAY))
    traces = []
    for label, curve, color in curves:
        drawdowns = curve.compute_drawdowns()
        traces.append(charts.build_line_trace(label, curve.days, curve.compute_total_returns(), color))
        traces.append(charts.build_line_trace(label, curve.days, -drawdowns, color, is_lower_panel=True))
    is_live_by_date = read_live_flags(snapshot)
    note = format_live_note(snapshot, is_live_by_date)
    return charts.build_drawdown_chart("Return and drawdown", traces, is_live_by_date, note)


def build_signals_page(snapshot: LedgerSnapshot) -> list[Block]:
    blocks: list[Block] = []
    for signal, outcomes_by_instrument in evaluate_predictions(snapshot).items():
        outcomes = merge_by_day([*outcomes_by_instrument.values()])
        counts = np.arange(1, len(outcomes) + 1)
        is_last_of_day = np.append(np.diff(outcomes.days) > 0, True)
        is_plotted = is_last_of_day & (counts >= min(_MIN_PREDICTIONS, len(outcomes)))
        traces = [
            charts.build_line_trace(
                label, outcomes.days[is_plotted], (np.cumsum(outcomes[column]) / counts)[is_plotted], color
            )
            for label, column, color in (
                ("hit rate", "is_hit", charts.get_color(0)),
                ("base rate", "is_up", charts.GRAY),
            )
        ]
        note = "The base rate is how often the price rose: the hit rate of always predicting a rise."
        blocks.append(charts.build_rate_chart(f"{signal}: hit rate so far", traces, note))

        rates = [
            summarize_outcomes(name, [rows])
            for name, rows in (*outcomes_by_instrument.items(), ("All", outcomes))
        ]
        *rows, total_row = (
            [
                rate.signal,
                f"{rate.calls:,}",
                f"{rate.hit_rate:.1%}",
                f"{rate.base_rate:.1%}",
                f"{rate.hit_rate - rate.base_rate:+.1%}",
            ]
            for rate in rates
        )
        headers = ["instrument", "calls", "hit rate", "base rate", "difference"]
        blocks.append(Table(f"{signal} by instrument", headers, "tnnns", rows, total_row=total_row))
    return blocks or ["No signal has a prediction whose outcome is known."]


def build_alerts_page(snapshot: LedgerSnapshot) -> list[Block]:
    alerts = queries.read_latest_alerts(snapshot.ledger, _MAX_TABLE_ROWS)
    note = f"The latest {_MAX_TABLE_ROWS}; the export has them all." if len(alerts) == _MAX_TABLE_ROWS else ""
    return [
        _build_alerts_table("Open alerts", snapshot.active_alerts[::-1]),
        _build_alerts_table("Alerts", alerts, note),
    ]


def _build_alerts_table(title: str, alerts: list[Alert], note: str = "") -> Table:
    rows = [[alert.date, alert.kind, alert.message] for alert in alerts]
    return Table(title, ["date", "kind", "message"], "ttm", rows, note)


def build_health_page(snapshot: LedgerSnapshot) -> list[Block]:
    ledger = snapshot.ledger
    stage_rows = [
        [stage.name, "ok" if stage.is_ok else "failing", stage.detail]
        for stage in get_health(snapshot).stages
    ]
    instrument_rows = [
        [name, instrument.kind, queries.read_last_bar_date(ledger, name) or "none"]
        for name, instrument in read_settings(ledger, snapshot.last_processed_day).instruments.items()
    ]
    suspect_rows = [
        [bar.date, format_instrument(bar.instrument, bar.contract), format_quantity(bar.close), bar.reason]
        for bar in queries.read_latest_suspect_bars(ledger, _MAX_TABLE_ROWS)
    ]
    log_rows = [[*line] for line in reversed(read_logs(ledger))]
    return [
        Table("Stages", ["stage", "health", "detail"], "thm", stage_rows),
        Table("Instruments", ["instrument", "kind", "last bar"], "ttt", instrument_rows),
        *omit_empty_tables(
            build_commands_table(snapshot),
            Table("Suspect bars", ["date", "instrument", "close", "reason"], "ttnm", suspect_rows),
        ),
        Table("Recent log", ["time", "level", "message"], "thm", log_rows),
    ]
