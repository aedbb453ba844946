"""The explanation of one trading day, from its bars to the fills of its orders."""

import json
from dataclasses import dataclass

import numpy as np

from paperdesk.config.base import format_unknown_name
from paperdesk.config.settings import Settings
from paperdesk.errors import InputError
from paperdesk.ledger.configs import read_settings
from paperdesk.ledger.day_queries import DayQueries, read_notes
from paperdesk.ledger.hashing import get_day_hash
from paperdesk.ledger.queries import PNL_COLUMNS, read_adjacent_dates, read_control_events, read_trading_day
from paperdesk.market.calendar import MIN_DAY, Span, to_day
from paperdesk.market.contracts import step_month
from paperdesk.market.open_orders import ROLL_REASONS
from paperdesk.market.orders import Fill
from paperdesk.monitor.orders import DueOrder, build_orders_table, list_due_orders
from paperdesk.monitor.snapshot import LedgerSnapshot
from paperdesk.monitor.tables import (
    Table,
    build_fills_table,
    format_instrument,
    format_money,
    format_number,
    format_price,
    format_quantity,
    omit_empty_tables,
)
from paperdesk.signals.registry import MODEL_OUTPUTS


@dataclass(frozen=True)
class Explanation:
    heading: str
    sections: list[tuple[str, list[Table]]]
    """The title and tables of the market section and of each book's section."""


def explain_day(
    snapshot: LedgerSnapshot, date: str, instrument: str | None = None, book: str | None = None
) -> Explanation:
    """Explain `date`, optionally for one instrument or book. Raise InputError if any of them is unknown."""
    ledger = snapshot.ledger
    trading_day = read_trading_day(ledger, date)
    if trading_day is None:
        raise InputError(_describe_unknown_date(snapshot, date))
    if instrument is not None and instrument not in snapshot.products:
        raise InputError(format_unknown_name("instrument", instrument, snapshot.products))
    if book is not None and book not in snapshot.settings.books:
        raise InputError(format_unknown_name("book", book, snapshot.settings.books))

    settings = read_settings(ledger, to_day(date))
    queries = DayQueries(ledger, date, instrument)
    builder = _TableBuilder(snapshot, settings, queries)
    sections = [("Market", builder.build_market_tables())]
    for name, closing_amounts in queries.read_equity_by_book().items():
        is_removed = name not in settings.books
        desk_settings = snapshot.settings if is_removed else settings
        traded_instruments = [fill.instrument for fill in queries.read_fills(name)]
        if book in (None, name) and instrument in (
            None,
            *desk_settings.get_instruments(name),
            *traded_instruments,
        ):
            strategy = desk_settings.books[name].strategy
            title = f"Book {name}" + f" ({strategy})" * (strategy != name) + ", removed" * is_removed
            sections.append((title, builder.build_book_tables(name, strategy, closing_amounts)))
    if book is not None and len(sections) == 1:
        empty_text = f"None; {builder.describe_missing_book(book)}."
        sections.append((f"Book {book}", [Table("Decision", [], "", [], empty_text=empty_text)]))
    origin = (
        "replayed" if ledger.kind == "replay" else f"{trading_day.label}, decided {trading_day.decided_at}"
    )
    return Explanation(f"{date} ({origin}), hash {get_day_hash(ledger, to_day(date))}", sections)


def build_commands_table(snapshot: LedgerSnapshot, date: str | None = None) -> Table:
    """List commands and configuration changes: all, or those that took effect on `date`."""
    events = read_control_events(snapshot.ledger)
    if date is not None:
        previous_date, _ = read_adjacent_dates(snapshot.ledger, date)
        events = [event for event in events if (previous_date or "") < (event.effective_date or "") <= date]
    rows = []
    for event in events:
        words = [event.kind, event.book, event.instrument, event.contract, event.bar_date]
        if event.close is not None:
            words.append(f"with {format_quantity(event.close)}")
        if event.amount is not None:
            words.append(f"{event.amount:,.15g}")
        rows.append([event.effective_date or "next", event.recorded_at, " ".join(filter(None, words))])
    return Table("Commands", ["from", "given", "command"], "ttm", rows)


def _describe_unknown_date(snapshot: LedgerSnapshot, date: str) -> str:
    previous_date, next_date = read_adjacent_dates(snapshot.ledger, date)
    if previous_date and next_date:
        return f"no book traded on {date}; the days around it are {previous_date} and {next_date}"
    if previous_date:
        return f"{date} is not a processed day; the last is {previous_date}"
    if next_date:
        return f"{date} is not a processed day; the first is {next_date}"
    return f"{date} is not a processed day; there is none yet"


@dataclass(frozen=True)
class _TableBuilder:
    snapshot: LedgerSnapshot
    settings: Settings
    """The settings in effect on the explained date."""
    queries: DayQueries

    def build_market_tables(self) -> list[Table]:
        signal_rows = [[row.instrument, row.name, f"{row.value:.6f}"] for row in self.queries.read_signals()]
        instruments = (
            [self.queries.instrument] if self.queries.instrument else list(self.settings.instruments)
        )
        return [
            self._build_bars_table(),
            *omit_empty_tables(self._build_events_table()),
            Table(
                "Signals", ["instrument", "signal", "value"], "ttn", signal_rows, empty_text="None are used."
            ),
            *omit_empty_tables(
                self._build_models_table(instruments, is_signal_model=True),
                self._build_failures_table(instruments, is_signal_model=True),
                build_commands_table(self.snapshot, self.queries.date),
                self._build_alerts_table(""),
            ),
        ]

    def build_book_tables(self, book: str, strategy: str, closing_amounts: tuple[float, ...]) -> list[Table]:
        """`closing_amounts` is the book's equity followed by `PNL_COLUMNS`."""
        queries = self.queries
        currency = self.snapshot.settings.books[book].currency
        earlier_order_fills = [fill for fill in queries.read_fills(book) if fill.decided < queries.date]
        target_rows = [[name, f"{weight:.2%}"] for name, weight in queries.read_target_weights(book).items()]
        adjustment_rows = [
            [row.instrument, row.reason, f"{row.target_weight:.2%}", f"{row.approved_weight:.2%}"]
            for row in queries.read_adjustments(book)
        ]
        order_fills = queries.read_order_fills(book)
        open_orders = [
            order
            for order in list_due_orders(self.snapshot.ledger, [book])
            if queries.instrument in (None, order.instrument)
        ]
        order_rows = self._build_order_rows(book, order_fills, open_orders)
        is_last_day = not queries.has_later_book_date(book)
        no_target_text = "None; the strategy held or was not called."
        no_fill_text = self._describe_unfilled_orders(book) if order_rows else "None."
        flows = queries.read_flows(book)
        closing_headers = ["equity", *(column.replace("_", " ") for column in (*PNL_COLUMNS, *flows))]
        return [
            *omit_empty_tables(
                build_fills_table("Fills of earlier orders", earlier_order_fills, currency),
                self._build_models_table([book], is_signal_model=False),
                self._build_failures_table([book], is_signal_model=False),
                self._build_notes_table(book, strategy),
            ),
            Table("Target", ["instrument", "weight"], "tn", target_rows, empty_text=no_target_text),
            Table("Risk adjustments", ["instrument", "rule", "target", "approved"], "ttnn", adjustment_rows),
            Table("Orders", ["instrument", "quantity", "reason"], "tnt", order_rows),
            build_fills_table("Fills", order_fills, currency, empty_text=no_fill_text),
            *omit_empty_tables(build_orders_table(open_orders if is_last_day else [])),
            Table(
                "At the close",
                closing_headers,
                "n" * len(closing_headers),
                [[format_money(amount, currency) for amount in (*closing_amounts, *flows.values())]],
            ),
            *omit_empty_tables(self._build_cash_flow_table(book, currency), self._build_alerts_table(book)),
        ]

    def _build_cash_flow_table(self, book: str, currency: str) -> Table:
        daily = self.snapshot.get_equity(book)
        amounts = daily["cash_flow"][daily.days == to_day(self.queries.date)]
        rows = [[format_money(amount, currency, "+")] for amount in amounts.tolist() if amount]
        return Table("Cash flow", ["deposits less withdrawals"], "n", rows)

    def describe_missing_book(self, book: str) -> str:
        """Return the reason why `book` has no results on this date."""
        if book not in self.settings.books:
            if last_date := self.queries.read_last_book_date(book):
                return f"the book had been removed, and its last day was {last_date}"
            return "it was added later"
        if self.queries.instrument not in (None, *self.settings.get_instruments(book)):
            return f"{self.queries.instrument} was not one of its instruments"
        return "none of its instruments had a bar"

    def _build_order_rows(self, book: str, fills: list[Fill], open_orders: list[DueOrder]) -> list[list[str]]:
        """List the day's orders and its rolls. A roll is no stored order, but is either filled or open."""
        trades = [
            (order.instrument, "", order.quantity, order.reason) for order in self.queries.read_orders(book)
        ]
        trades += [
            (fill.instrument, fill.contract, fill.quantity, fill.reason)
            for fill in fills
            if fill.reason in ROLL_REASONS
        ]
        trades += [
            (
                order.instrument,
                order.contract,
                order.quantity * (1 if order.side == "buy" else -1),
                order.reason,
            )
            for order in open_orders
            if order.reason in ROLL_REASONS and order.decided == self.queries.date
        ]
        return [
            [format_instrument(instrument, contract), format_quantity(quantity), reason]
            for instrument, contract, quantity, reason in trades
        ]

    def _describe_unfilled_orders(self, book: str) -> str:
        if self.queries.has_later_book_date(book):
            return "None; the orders were replaced, reduced or are still open."
        return "None yet; the orders are open."

    def _build_bars_table(self) -> Table:
        rows = [
            [
                format_instrument(bar.instrument, bar.contract) + " (estimated)" * bar.estimated,
                *map(format_price, (bar.open, bar.high, bar.low, bar.close)),
                format_quantity(bar.volume, 12),
            ]
            for bar in self.queries.read_bars()
            if not bar.contract or bar.contract in self._get_relevant_contracts(bar.instrument)
        ]
        headers = ["instrument", "open", "high", "low", "close", "volume"]
        return Table("Bars", headers, "tnnnnn", rows, empty_text="Closed.")

    def _get_relevant_contracts(self, instrument: str) -> list[str]:
        """Return the contracts held at the previous close and at this close, and the next in the cycle."""
        product = self.snapshot.products[instrument]
        assert product
        history = self.snapshot.get_history(instrument).select_span(Span(MIN_DAY, to_day(self.queries.date)))
        last_months = history["month"][-2:]
        months = last_months[~np.isnan(last_months)].astype(int).tolist()
        if months:
            months.append(step_month(months[-1], product.cycle))
        return [contract for month in months for contract in product.get_contracts(month)]

    def _build_events_table(self) -> Table:
        rows = [
            [name, "the bar is missing; the last close is used"] for name in self.queries.read_missing_bars()
        ]
        for action in self.queries.read_corporate_actions():
            rows.append(
                [action.instrument, f"{action.kind} of {format_quantity(action.value)}, ex {action.ex_date}"]
            )
        for revision in self.queries.read_revisions():
            revised_close = format_quantity(revision.revised)
            message = f"the source revised the close to {revised_close}; the ledger is unchanged"
            rows.append([format_instrument(revision.instrument, revision.contract), message])
        for bar in self.queries.read_suspect_bars():
            message = f"a close of {format_quantity(bar.close)} was suspect: {bar.reason}"
            rows.append([format_instrument(bar.instrument, bar.contract), message])
        return Table("Events", ["instrument", "event"], "tm", rows)

    def _build_notes_table(self, book: str, strategy: str) -> Table:
        notes = read_notes(self.snapshot.ledger, book, self.queries.date)
        if strategy == "art-drl" and notes:
            metric = self.settings.books[book].params["score"]
            header = "recent profit" if metric == "pnl" else f"recent {metric.title()} ratio"
            format_spec = "+.4%" if metric == "pnl" else "+.2f"
            rows = [
                [agent, format_number(score, format_spec), "followed" * (agent == notes["leader"])]
                for agent, score in notes["scores"].items()
            ]
            return Table("Agents' scores", ["agent", header, ""], "tst", rows)
        items = notes.items() if isinstance(notes, dict) else [("", notes)]
        return Table("Notes", ["note", "value"], "tm", [[key, json.dumps(value)] for key, value in items])

    def _build_models_table(self, subjects: list[str], is_signal_model: bool) -> Table:
        rows = [
            [
                model,
                subject,
                fit.date,
                fit.weights_hash[:12] if fit.weights_hash else f"failed: {fit.failure}",
            ]
            for model, subject in self.queries.read_fit_keys()
            if subject in subjects and (model in MODEL_OUTPUTS) == is_signal_model
            for fit in self.queries.read_current_fits(model, subject)
        ]
        return Table("Models", ["model", "subject", "fitted", "weights (SHA-256)"], "tttm", rows)

    def _build_failures_table(self, subjects: list[str], is_signal_model: bool) -> Table:
        rows = [
            [failure.model or "strategy", failure.subject, failure.reason]
            for failure in self.queries.read_failures()
            if failure.subject in subjects and (failure.model in MODEL_OUTPUTS) == is_signal_model
        ]
        return Table("Failures", ["component", "subject", "reason"], "ttm", rows)

    def _build_alerts_table(self, book: str) -> Table:
        rows = [[alert.kind, alert.message] for alert in self.queries.read_alerts(book)]
        return Table("Alerts", ["kind", "message"], "tm", rows)
