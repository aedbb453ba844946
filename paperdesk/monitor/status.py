"""A desk's current status. The field names of `Status` and `BookStatus` are the keys of `status --json`."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from paperdesk.analytics.performance import Performance
from paperdesk.ledger import queries
from paperdesk.ledger.commands import read_commands
from paperdesk.ledger.configs import read_config_versions
from paperdesk.ledger.database import LedgerKind
from paperdesk.ledger.hashing import get_day_hash
from paperdesk.ledger.inputs import read_contradicted_closes
from paperdesk.ledger.monitoring import read_heartbeat
from paperdesk.ledger.performance import read_performance
from paperdesk.ledger.results import read_book_summary, read_last_notes
from paperdesk.market.calendar import format_day, format_timestamp, to_day
from paperdesk.monitor.benchmark import format_benchmark_label
from paperdesk.monitor.health import HealthStatus, get_health
from paperdesk.monitor.hit_rates import HitRate, compute_hit_rates
from paperdesk.monitor.orders import DueOrder, list_due_orders
from paperdesk.monitor.snapshot import LedgerSnapshot
from paperdesk.monitor.tables import format_instrument

RECENT_ALERT_COUNT = 5


@dataclass(frozen=True)
class BookStatus:
    strategy: str
    currency: str
    fill: str
    performance: Performance
    weights: dict[str, float]
    contracts: dict[str, list[str]]
    """By futures instrument, the contracts held, long legs first."""
    leader: str | None
    """The agent that an ART-DRL book follows."""
    halted: bool
    removed: str | None
    """The date on which the book left the configuration."""
    provisional: bool
    """Whether the book holds an instrument whose latest bar is withheld."""
    withheld: list[str]
    """The instruments that make the equity provisional."""

    @property
    def provisional_note(self) -> str:
        """Why the equity can be wrong, as a phrase that starts with "equity". Empty unless `provisional`."""
        if not self.provisional:
            return ""
        return f"equity is provisional: the latest bar of {', '.join(self.withheld)} is withheld"

    benchmark: str
    """The name of an instrument or a book, or "equal weight"."""

    @property
    def inactivity_note(self) -> str:
        """Why the book does not trade, as a phrase to follow its name. Empty for an active book."""
        if self.removed:
            return f"was removed on {self.removed}"
        return "is halted" if self.halted else ""


@dataclass(frozen=True)
class Status:
    kind: LedgerKind
    start: str
    last_day: str | None
    label: str | None
    decided_at: str | None
    books: dict[str, BookStatus]
    signals: list[HitRate]
    estimated: dict[str, list[tuple[str, str]]]
    """By instrument, the first and last date of each range in which some contract's price is estimated."""
    alert_count: int
    alerts: list[dict[str, str]]
    """The most recent alerts, oldest first."""
    open_alerts: list[dict[str, str]]
    """The alerts whose condition is still active."""
    health: HealthStatus
    health_description: str
    """Empty if `health` is `ok`."""
    behind: bool
    overdue_day: str | None
    hash: str | None
    """The ledger's hash through `last_day`."""
    pending: list[str]
    orders: list[DueOrder]
    """The open orders, as in `orders --json`."""


def get_status(snapshot: LedgerSnapshot) -> Status:
    ledger = snapshot.ledger
    last_day = queries.read_trading_day(ledger, snapshot.last_date) if snapshot.last_date else None
    recent_alerts = queries.read_relevant_alerts(ledger, RECENT_ALERT_COUNT)
    health = get_health(snapshot)
    return Status(
        kind=ledger.kind,
        start=str(snapshot.settings.start),
        last_day=snapshot.last_date,
        label=last_day.label if last_day else None,
        decided_at=last_day.decided_at if last_day else None,
        books=get_book_statuses(snapshot),
        signals=compute_hit_rates(snapshot),
        estimated=get_estimated_ranges(snapshot),
        alert_count=queries.count_relevant_alerts(ledger),
        alerts=[alert.to_dict() for alert in reversed(recent_alerts)],
        open_alerts=[alert.to_dict() for alert in snapshot.active_alerts],
        health=health.status,
        health_description=health.description,
        behind=health.overdue_date is not None,
        overdue_day=health.overdue_date,
        hash=get_day_hash(ledger, to_day(last_day.date)) if last_day else None,
        pending=list_pending_changes(snapshot),
        orders=list_due_orders(ledger),
    )


def get_book_statuses(snapshot: LedgerSnapshot) -> dict[str, BookStatus]:
    return {book: get_book_status(snapshot, book) for book in snapshot.books}


def get_book_status(snapshot: LedgerSnapshot, book: str) -> BookStatus:
    ledger = snapshot.ledger
    settings = snapshot.settings.books[book]
    performance = read_performance(ledger, book, settings, snapshot.get_trade_totals(book))
    is_halted, exposures = read_book_summary(ledger, book)
    removal_date = snapshot.removal_dates.get(book)
    weights = {
        instrument: notional / performance.equity
        for instrument, notional in exposures.items()
        if notional and performance.equity > 0
    }
    contracts: dict[str, list[str]] = {}
    for position in sorted(snapshot.get_positions(book), key=lambda position: -position.quantity):
        if position.contract:
            contracts.setdefault(position.instrument, []).append(position.contract)
    held_contracts = {(position.instrument, position.contract) for position in snapshot.get_positions(book)}
    contradicted_closes = read_contradicted_closes(
        ledger, max(to_day(snapshot.now.date()), snapshot.last_processed_day)
    )
    withheld_names = sorted({name for name, _ in held_contracts & contradicted_closes})
    notes = read_last_notes(ledger, book)
    return BookStatus(
        strategy=settings.strategy,
        currency=settings.currency,
        fill=settings.fill,
        performance=performance,
        weights=weights,
        contracts=contracts,
        leader=json.loads(notes).get("leader") if notes and settings.strategy == "art-drl" else None,
        halted=is_halted and not removal_date,
        removed=removal_date,
        provisional=bool(withheld_names),
        withheld=withheld_names,
        benchmark=format_benchmark_label(settings.benchmark),
    )


def get_estimated_ranges(snapshot: LedgerSnapshot) -> dict[str, list[tuple[str, str]]]:
    return {
        instrument: ranges
        for instrument, product in snapshot.products.items()
        if product and (ranges := queries.read_estimated_ranges(snapshot.ledger, instrument))
    }


def format_estimates_note(instrument: str, ranges: list[tuple[str, str]]) -> str:
    dates = ", ".join(f"{first_date} to {last_date}" for first_date, last_date in ranges)
    return f"{instrument} has estimated prices for {dates}"


def format_close_fill_note(book: str) -> str:
    return f"{book} fills at the close that it decides on, which no real order can"


def list_pending_changes(snapshot: LedgerSnapshot) -> list[str]:
    """Describe the commands, configuration changes and file edits that no processed day reflects yet."""
    if snapshot.ledger.kind == "replay":
        return []
    return [
        *_describe_commands(snapshot),
        *_describe_config_changes(snapshot),
        *_describe_file_edits(snapshot),
    ]


def _describe_commands(snapshot: LedgerSnapshot) -> Iterator[str]:
    for entry in read_commands(snapshot.ledger):
        command = entry.command
        if entry.effective_date and entry.effective_date <= format_day(snapshot.last_processed_day):
            continue
        if command.is_correction:
            label = format_instrument(command.instrument, command.contract)
            yield f"the next cycle will {command.kind} the {command.bar} bar of {label}"
        elif entry.effective_date:
            yield f"{command.effect} on {entry.effective_date}"
        else:
            yield f"{command.effect} at the first decision after {format_timestamp(entry.recorded_at)}"


def _describe_config_changes(snapshot: LedgerSnapshot) -> Iterator[str]:
    """Use the stored alerts, because comparing two configurations would execute their strategy files."""
    for version in read_config_versions(snapshot.ledger):
        if version.first_day > snapshot.last_processed_day:
            for alert in queries.read_config_change_alerts(snapshot.ledger, format_day(version.first_day)):
                yield alert.message


def _describe_file_edits(snapshot: LedgerSnapshot) -> Iterator[str]:
    """Use modification times, because the daemon reads its files only during a cycle."""
    config_file = snapshot.config_file
    heartbeat = read_heartbeat(snapshot.ledger)
    if not (config_file and heartbeat):
        return
    version = read_config_versions(snapshot.ledger)[-1]
    strategy_files = {version.settings.books[book].strategy.rpartition(":")[0] for book in version.sources}
    for path in (config_file, *(config_file.parent / name for name in sorted(strategy_files))):
        with suppress(OSError):
            # The ledger stores timestamps in whole seconds.
            modified_at = datetime.fromtimestamp(int(path.stat().st_mtime), UTC)
            if datetime.fromisoformat(heartbeat.cycled_at) < modified_at <= snapshot.now:
                yield f"{path.name} was edited after the last cycle, and the next one reads it"
