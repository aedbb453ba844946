"""The alerts that follow from a span's results. The ledger drops those that repeat an active condition."""

import json
from collections.abc import Iterator
from itertools import groupby

import numpy as np

from paperdesk.config.settings import Settings
from paperdesk.engine.history import ConfigHistory
from paperdesk.ledger.alerts import get_active_alerts, is_alert_active
from paperdesk.ledger.configs import read_creation_date
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.inputs import has_suspect_bar
from paperdesk.ledger.results import SpanResults, read_last_notes
from paperdesk.market.alerts import CLEARED_SUFFIX, CONDITION_KINDS, Alert
from paperdesk.market.calendar import Day, Span, format_day, to_day
from paperdesk.market.data import MarketData
from paperdesk.market.results import Decisions, ModelRun
from paperdesk.signals.walk_forward import get_refit_day


def collect_span_alerts(
    ledger: Ledger, history: ConfigHistory, market: MarketData, results: SpanResults, now: str, is_live: bool
) -> list[Alert]:
    """`history` ends with the configuration version of the span, and `now` is a timestamp."""
    span, last_date = results.span, format_day(results.span.last)
    alerts = [*_generate_gap_alerts(ledger, market, Span(max(span.first, history.start), span.last))]
    for run in results.model_runs:
        alerts += _generate_model_alerts(run, history.start)
    for book, book_results in results.books.items():
        if book_results.decisions:
            alerts += _generate_failure_alerts(book, book_results.decisions)
            alerts += _generate_switch_alerts(ledger, book, book_results.decisions)
    for book_results in results.books.values():
        alerts += book_results.statement.alerts
    if is_live:
        alerts += _generate_lateness_alerts(ledger, results)
    if len(history.versions) > 1:
        known_alerts = [*get_active_alerts(ledger), *alerts]
        alerts += _clear_removed_conditions(known_alerts, history.versions[-1].settings, last_date)
    return [
        *alerts,
        Alert(last_date, "", "", "dead-worker" + CLEARED_SUFFIX, f"jobs complete again at {now}"),
    ]


def format_strategy_failure(book: str, date: str, reason: str) -> str:
    return f"book {book} failed on {date}: {reason}"


def _generate_gap_alerts(ledger: Ledger, market: MarketData, span: Span) -> Iterator[Alert]:
    for name, day in market.find_gap_starts(span):
        # A withheld bar and an overdue one have their own alerts.
        if not has_suspect_bar(ledger, name, day) and not is_alert_active(ledger, "stale", "", name):
            message = (
                f"{name}: no bar for {format_day(day)}; it is marked at its last close until a bar arrives"
            )
            yield Alert(format_day(day), "", name, "missing-bar", message)
    for name in market.actions:
        for day in market.get_delisting_days(name):
            if span.first <= day <= span.last:
                message = f"{name}: it counts as delisted, and no further bar is expected"
                yield Alert(format_day(day), "", name, "missing-bar" + CLEARED_SUFFIX, message)
    for name, missing_days in market.missing_bars.items():
        if not len(missing_days):
            continue
        bar_days = market.bars[name].days
        next_rows = np.unique(bar_days.searchsorted(missing_days))
        for day in bar_days[next_rows[next_rows < len(bar_days)]].tolist():
            if span.first <= day <= span.last:
                message = f"{name}: its bars have resumed"
                yield Alert(format_day(day), "", name, "missing-bar" + CLEARED_SUFFIX, message)


def _generate_model_alerts(run: ModelRun, start_day: Day) -> Iterator[Alert]:
    yield from run.alerts
    for fit in run.fits:
        # Insufficient history is normal in the warm-up years.
        if fit.failure and to_day(fit.date) >= get_refit_day(start_day):
            message = f"the {fit.model} of {fit.subject} was not fitted: {fit.failure}"
            yield Alert(fit.date, "", "", "no-fit", message, key=f"{fit.model} {fit.subject}")


def _generate_failure_alerts(book: str, decisions: Decisions) -> Iterator[Alert]:
    for _, outcomes in groupby(decisions.outcomes, key=lambda outcome: outcome[1]):
        date, reason = next(outcomes)
        if reason:
            yield Alert(date, book, "", "strategy-failed", format_strategy_failure(book, date, reason))
        else:
            yield Alert(date, book, "", "strategy-failed" + CLEARED_SUFFIX, f"book {book} decides again")


def _generate_switch_alerts(ledger: Ledger, book: str, decisions: Decisions) -> Iterator[Alert]:
    """A strategy that follows one of several agents names it in the note `leader`."""
    previous_leader = _parse_leader(read_last_notes(ledger, book)) if decisions.notes else None
    for date, notes in decisions.notes:
        leader = _parse_leader(notes)
        if previous_leader and leader and leader != previous_leader:
            yield Alert(
                date, book, "", "agent-switch", f"book {book}: switches from {previous_leader} to {leader}"
            )
        previous_leader = leader


def _parse_leader(notes: str | None) -> object:
    parsed_notes = json.loads(notes) if notes and '"leader"' in notes else None
    return parsed_notes.get("leader") if isinstance(parsed_notes, dict) else None


def _generate_lateness_alerts(ledger: Ledger, results: SpanResults) -> Iterator[Alert]:
    """A miss is cleared by the span that catches up. Days before the desk's first run are not missed."""
    creation_date = read_creation_date(ledger)
    missed_dates = [date for date, label, _ in results.days if label != "live" and date >= creation_date]
    if missed_dates:
        dates = " to ".join(dict.fromkeys([missed_dates[0], missed_dates[-1]]))
        decided_at = results.days[-1][2]
        yield Alert(
            missed_dates[0], "", "", "missed-day", f"{dates} was missed, and caught up at {decided_at}"
        )
    if results.days:
        last_date = results.days[-1][0]
        yield Alert(
            last_date, "", "", "missed-day" + CLEARED_SUFFIX, f"the desk has caught up to {last_date}"
        )


def _clear_removed_conditions(alerts: list[Alert], settings: Settings, date: str) -> list[Alert]:
    """Clear the conditions of the books and instruments that `settings` lacks. No stage would clear them."""
    return [
        alert._replace(
            date=date,
            kind=alert.kind + CLEARED_SUFFIX,
            message=f"{alert.instrument or alert.book} is removed",
        )
        for alert in alerts
        if alert.kind in CONDITION_KINDS and _is_subject_removed(alert, settings)
    ]


def _is_subject_removed(alert: Alert, settings: Settings) -> bool:
    if alert.kind == "model-failed":
        subject = alert.instrument.rpartition(" ")[0]
        return subject not in settings.instruments and subject not in settings.books
    if alert.book and alert.book not in settings.books:
        return True
    instruments = settings.get_instruments(alert.book) if alert.book else settings.get_fetched_products()
    return bool(alert.instrument) and alert.instrument not in instruments
