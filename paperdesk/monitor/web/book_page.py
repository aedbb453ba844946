"""The page of one book, as a list of blocks for the dashboard and the report."""

from calendar import month_abbr

import numpy as np

from paperdesk.analytics.equity import EquityCurve
from paperdesk.analytics.performance import compute_performance
from paperdesk.analytics.returns import compute_periods_per_year
from paperdesk.analytics.statistics import (
    CONFIDENCE_LEVEL,
    compute_sharpe_difference_interval,
    compute_sharpe_interval,
)
from paperdesk.ledger.currencies import read_currencies
from paperdesk.ledger.day_queries import read_notes
from paperdesk.ledger.performance import read_cash_returns
from paperdesk.ledger.queries import read_latest_fills, read_leaders
from paperdesk.market.bars import Bars
from paperdesk.market.calendar import format_days, to_day, to_days
from paperdesk.market.currencies import get_decimals
from paperdesk.monitor.benchmark import Benchmark, get_benchmark
from paperdesk.monitor.orders import build_orders_table, list_due_orders
from paperdesk.monitor.pnl import COST_COLUMNS, compute_instrument_pnl
from paperdesk.monitor.snapshot import LedgerSnapshot
from paperdesk.monitor.status import BookStatus, format_close_fill_note, get_book_status
from paperdesk.monitor.tables import (
    Table,
    build_fills_table,
    format_instrument,
    format_money,
    format_number,
    format_price,
    format_quantity,
    get_rounded_money_format,
)
from paperdesk.monitor.web import charts
from paperdesk.monitor.web.charts import Chart
from paperdesk.monitor.web.desk_pages import Block, Tile, TileGroup, format_live_note, read_live_flags
from paperdesk.signals.volatility import detect_high_volatility

_MAX_FILLS = 60
_MAX_REGIME_ROWS = 40


def build_book_page(snapshot: LedgerSnapshot, book: str) -> list[Block]:
    daily = snapshot.get_equity(book)
    if not daily:
        return ["This book has not traded a day yet."]
    status = get_book_status(snapshot, book)
    curve = snapshot.get_equity_curve(book)
    benchmark = get_benchmark(snapshot, book)
    return [
        *([f"This book's {status.provisional_note}."] if status.provisional else []),
        *([f"This book {status.inactivity_note}."] if status.inactivity_note else []),
        _build_tiles(curve, status, benchmark),
        *([format_close_fill_note(book)] if status.fill == "close" else []),
        _build_equity_chart(snapshot, book, benchmark, status.currency),
        _build_positions_table(snapshot, book, status),
        build_orders_table(list_due_orders(snapshot.ledger, [book])),
        *_build_sharpe_tables(snapshot, curve, benchmark),
        *([_build_leader_chart(snapshot, book, status.leader)] if status.leader else []),
        _build_regime_chart(snapshot, book),
        _build_monthly_returns_table(curve),
        _build_pnl_table(snapshot, book, status.currency),
        _build_costs_table(daily, status.currency),
        _build_latest_fills_table(snapshot, book, status.currency),
    ]


def _build_tiles(curve: EquityCurve, status: BookStatus, benchmark: Benchmark) -> TileGroup:
    performance = status.performance
    benchmark_performance = compute_performance(benchmark.curve)

    def build_comparison_tile(label: str, metric: str, format_spec: str) -> Tile:
        value = format_number(getattr(performance, metric), format_spec)
        benchmark_value = format_number(getattr(benchmark_performance, metric), format_spec)
        return Tile(label, value, detail=f"{benchmark.label} {benchmark_value}")

    last_return = format_number(curve.compute_last_return(), "+.2%")
    equity = format_number(performance.equity, get_rounded_money_format(status.currency))
    return TileGroup(
        [
            Tile(f"Equity, {status.currency}", equity, detail=f"{last_return} last day"),
            build_comparison_tile("Return", "total_return", "+.1%"),
            build_comparison_tile("A year", "yearly_return", "+.1%"),
            *_build_money_weighted_tiles(curve, status, benchmark),
            build_comparison_tile("Max drawdown", "max_drawdown", ".1%"),
            Tile("Turnover", format_number(performance.turnover, ".1f"), detail="times equity a year"),
            Tile("Cost drag", format_number(performance.yearly_costs, ".2%"), detail="of equity a year"),
        ]
    )


def _build_money_weighted_tiles(curve: EquityCurve, status: BookStatus, benchmark: Benchmark) -> list[Tile]:
    """Compare the book with its benchmark under the same cash flows. A book without any has no tile."""
    if (yearly_return := status.performance.money_weighted_return) is None:
        return []
    funded_curve = benchmark.curve.apply_cash_flows(curve.cash_flows)
    benchmark_return = format_number(funded_curve.compute_money_weighted_return(), "+.1%")
    benchmark_equity = format_number(funded_curve.equity[-1], get_rounded_money_format(status.currency))
    detail = f"{benchmark.label} {benchmark_return}, ending at {benchmark_equity}"
    return [Tile("Money-weighted, a year", format_number(yearly_return, "+.1%"), detail=detail)]


def _build_equity_chart(snapshot: LedgerSnapshot, book: str, benchmark: Benchmark, currency: str) -> Chart:
    days = snapshot.get_equity(book).days
    decimals = get_decimals(currency)
    traces = []
    for label, curve, color in (
        (book, snapshot.get_equity_curve(book), charts.get_color(0)),
        (f"{benchmark.label} (benchmark)", benchmark.curve, charts.GRAY),
    ):
        traces.append(charts.build_line_trace(label, days, curve.return_index[1:], color, decimals=decimals))
        traces.append(
            charts.build_line_trace(label, days, -curve.compute_drawdowns(), color, is_lower_panel=True)
        )
    traces[1] |= {"fill": "tozeroy", "fillcolor": f"{charts.get_color(0)}30"}
    first_date, last_date = format_days(days[[0, -1]])
    is_live_by_date = {
        date: is_live
        for date, is_live in read_live_flags(snapshot).items()
        if first_date <= date <= last_date
    }
    note = f"{format_live_note(snapshot, is_live_by_date)} {benchmark.description}"
    if snapshot.get_equity(book)["cash_flow"][1:].any():
        note += " The curves exclude deposits and withdrawals."
    return charts.build_drawdown_chart("Equity and drawdown", traces, is_live_by_date, note, currency)


def _build_positions_table(snapshot: LedgerSnapshot, book: str, status: BookStatus) -> Table:
    positions = sorted(
        snapshot.get_positions(book), key=lambda position: -abs(status.weights.get(position.instrument, 0))
    )
    rows = []
    seen_instruments = set()
    currencies = read_currencies(snapshot.ledger, to_day(positions[0].date)) if positions else {}
    for position in positions:
        instrument = position.instrument
        # A spread's weight covers all of its legs, so it is shown only on the first.
        weight = (
            "" if instrument in seen_instruments else format_number(status.weights.get(instrument), ".1%")
        )
        label = format_instrument(instrument, position.contract)
        price = format_price(position.price)
        if (currency := currencies.get(instrument, status.currency)) != status.currency:
            price += f" {currency}"
        rows.append([label, weight, format_quantity(position.quantity), price])
        seen_instruments.add(instrument)
    note = f"Cash: {format_money(status.performance.cash, status.currency)}."
    if status.contracts:
        note += " Futures are weighted by notional."
    return Table("Holdings", ["instrument", "weight", "quantity", "price"], "tnnn", rows, note, "Only cash.")


def _build_sharpe_tables(snapshot: LedgerSnapshot, curve: EquityCurve, benchmark: Benchmark) -> list[Table]:
    """Return the table of confidence intervals, or no table if the book's ratio is undefined."""
    if not curve.has_risk or curve.equity.min() <= 0 or len(curve.days) < 2:
        return []
    cash_returns = read_cash_returns(snapshot.ledger, curve.days)
    excess_returns = curve.compute_returns() - cash_returns
    periods_per_year = compute_periods_per_year(curve.days)
    intervals = {"This book": compute_sharpe_interval(excess_returns, periods_per_year)}
    if benchmark.curve.has_risk and benchmark.curve.equity.min() > 0:
        benchmark_returns = benchmark.curve.compute_returns() - cash_returns
        intervals[f"Benchmark ({benchmark.label})"] = compute_sharpe_interval(
            benchmark_returns, periods_per_year
        )
        intervals["Difference"] = compute_sharpe_difference_interval(
            excess_returns, benchmark_returns, periods_per_year
        )
    rows = [
        [label, f"{interval.estimate:.2f}", f"{interval.low:.2f} to {interval.high:.2f}"]
        for label, interval in intervals.items()
        if interval
    ]
    note = "From a block bootstrap of daily returns." if rows else ""
    if (difference := intervals.get("Difference")) and difference.low <= 0 <= difference.high:
        note += " The difference is not statistically significant: its interval includes zero."
    headers = ["", "estimate", f"{CONFIDENCE_LEVEL:.0%} interval"]
    return [Table("Sharpe ratio", headers, "tnn", rows, note, "It needs 60 days of changing equity.")]


def _build_leader_chart(snapshot: LedgerSnapshot, book: str, current_leader: str) -> Chart:
    leaders = read_leaders(snapshot.ledger, book)
    scores = read_notes(snapshot.ledger, book, max(leaders))["scores"]
    agents = dict.fromkeys([*scores, *(leader for leader in leaders.values() if isinstance(leader, str))])
    flags_by_agent = {agent: [leader == agent for leader in leaders.values()] for agent in agents}
    shares = ", ".join(f"{agent} {np.mean(flags):.0%}" for agent, flags in flags_by_agent.items())
    note = f"Now {current_leader}. Share of days: {shares}."
    return charts.build_timeline_chart("Which agent led", to_days(list(leaders)), flags_by_agent, None, note)


def _build_regime_chart(snapshot: LedgerSnapshot, book: str) -> Chart:
    days = snapshot.get_equity(book).days
    risk = snapshot.settings.books[book].risk
    periods = snapshot.split_days(days, lambda settings: settings.books[book].risk.regime_window, book)
    flags_by_instrument = {}
    for instrument in snapshot.settings.get_instruments(book)[:_MAX_REGIME_ROWS]:
        history = snapshot.get_history(instrument)
        bar_rows = history.find_latest_rows(days)
        flags: list[bool] = []
        for window, rows in periods:
            # A day before the first bar has row -1, which selects the appended False.
            flags += np.append(detect_high_volatility(history, window), False)[bar_rows[rows]].tolist()
        flags_by_instrument[instrument] = flags
    instruments = ", ".join(instrument for instrument, flags in flags_by_instrument.items() if flags[-1])
    note = f"High volatility now: {instruments or 'none'}. "
    note += (
        f"This book then holds {risk.regime_scale:.0%} of its target."
        if risk.enabled and risk.regime_scale < 1
        else "This book ignores regimes."
    )
    return charts.build_timeline_chart("High-volatility regimes", days, flags_by_instrument, charts.RED, note)


def _build_monthly_returns_table(curve: EquityCurve) -> Table:
    monthly_returns = {month: f"{value:+z.1%}" for month, value in curve.compute_period_returns("M").items()}
    rows = [
        [
            year,
            format_number(yearly_return, "+.1%"),
            *(monthly_returns.get(f"{year}-{month:02}", "") for month in range(1, 13)),
        ]
        for year, yearly_return in reversed(curve.compute_period_returns("Y").items())
    ]
    return Table("Monthly returns", ["", "year", *month_abbr[1:]], "t" + "s" * 13, rows)


def _build_pnl_table(snapshot: LedgerSnapshot, book: str, currency: str) -> Table:
    daily = snapshot.get_equity(book)
    pnl_by_instrument = compute_instrument_pnl(snapshot, book)
    total_pnl = float(daily["equity"][-1] - daily["cash_flow"].sum()) - snapshot.settings.books[book].cash
    unattributed = {"Interest": float(daily["interest"].sum()), "Borrow cost": -float(daily["borrow"].sum())}
    unattributed["Rounding"] = (
        total_pnl - sum(pnl.total for pnl in pnl_by_instrument.values()) - sum(unattributed.values())
    )
    has_currency_moves = bool(daily["currency_moves"].any())
    parts = ["trading", *["currency"] * has_currency_moves, "dividends", "fees"]
    rows = []
    for instrument, pnl in pnl_by_instrument.items():
        amounts = (pnl.trading, *[pnl.currency_moves] * has_currency_moves, pnl.dividends, -pnl.fees)
        cells = (format_money(amount, currency) for amount in amounts)
        rows.append([instrument, format_money(pnl.total, currency, "+"), *cells])
    blanks = [""] * len(parts)
    rows += [
        [label, format_money(amount, currency, "+"), *blanks]
        for label, amount in unattributed.items()
        if round(amount, get_decimals(currency))
    ]
    headers = ["instrument", "P&L", *parts]
    note = "Trading is price moves after slippage."
    total_row = ["Book", format_money(total_pnl, currency, "+"), *blanks]
    return Table("P&L by instrument", headers, "ts" + "n" * len(parts), rows, note, total_row=total_row)


def _build_costs_table(daily: Bars, currency: str) -> Table:
    def format_row(label: str, period: Bars) -> list[str]:
        costs = [float(period[column].sum()) for column in COST_COLUMNS]
        return [label, *(format_money(cost, currency) for cost in (sum(costs), *costs))]

    years = daily.days.astype("datetime64[D]").astype("datetime64[Y]")
    rows = [format_row(str(year), daily.take_rows(years == year)) for year in np.unique(years)[::-1]]
    return Table("Costs", ["year", "total", *COST_COLUMNS], "tnnnn", rows, total_row=format_row("All", daily))


def _build_latest_fills_table(snapshot: LedgerSnapshot, book: str, currency: str) -> Table:
    fills = read_latest_fills(snapshot.ledger, book, _MAX_FILLS)
    note = f"The latest {_MAX_FILLS}; the export has them all." if len(fills) == _MAX_FILLS else ""
    return build_fills_table("Fills", fills, currency, note)
