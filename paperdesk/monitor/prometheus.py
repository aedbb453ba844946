"""A desk's metrics in the Prometheus text format."""

from datetime import datetime

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from paperdesk.ledger.monitoring import read_heartbeat
from paperdesk.ledger.queries import count_alerts_by_kind
from paperdesk.market.currencies import get_decimals
from paperdesk.monitor.health import get_health
from paperdesk.monitor.pnl import COST_COLUMNS
from paperdesk.monitor.snapshot import LedgerSnapshot
from paperdesk.monitor.status import get_book_statuses


def render_metrics(snapshot: LedgerSnapshot) -> bytes:
    registry = CollectorRegistry()
    _add_desk_metrics(registry, snapshot)
    _add_book_metrics(registry, snapshot)
    return generate_latest(registry)


def _add_gauge(registry: CollectorRegistry, name: str, description: str, *labels: str) -> Gauge:
    return Gauge(f"paperdesk_{name}", description, labels, registry=registry)


def _add_desk_metrics(registry: CollectorRegistry, snapshot: LedgerSnapshot) -> None:
    health = get_health(snapshot)
    trading = _add_gauge(registry, "trading", "0 while the desk is stopped, behind or failing its cycles.")
    trading.set(health.is_trading)
    behind = _add_gauge(registry, "behind", "1 when a trading day is overdue.")
    behind.set(health.overdue_date is not None)
    if snapshot.last_date:
        last_day = _add_gauge(registry, "last_day_timestamp_seconds", "The start of the last processed day.")
        last_day.set(datetime.fromisoformat(f"{snapshot.last_date}T00:00Z").timestamp())
    if heartbeat := read_heartbeat(snapshot.ledger):
        last_cycle = _add_gauge(registry, "last_cycle_timestamp_seconds", "When a cycle last succeeded.")
        last_cycle.set(datetime.fromisoformat(heartbeat.cycled_at).timestamp())
    stage_ok = _add_gauge(registry, "stage_ok", "0 while a stage or a channel is failing.", "stage")
    # Two channels of one service share a label. The failing one is set last, so that it is reported.
    for stage in sorted(health.stages, key=lambda stage: not stage.is_ok):
        stage_ok.labels(stage.name).set(stage.is_ok)
    _add_gauge(registry, "open_alerts", "The number of active alerts.").set(len(snapshot.active_alerts))
    alerts = _add_gauge(registry, "alerts", "The number of alerts in the ledger.", "kind")
    for kind, alert_count in count_alerts_by_kind(snapshot.ledger).items():
        alerts.labels(kind).set(alert_count)


def _add_book_metrics(registry: CollectorRegistry, snapshot: LedgerSnapshot) -> None:
    equity = _add_gauge(registry, "equity", "In the book's currency.", "book")
    cash = _add_gauge(registry, "cash", "In the book's currency.", "book")
    drawdown = _add_gauge(
        registry, "drawdown_ratio", "The fraction by which equity is below its peak.", "book"
    )
    costs = _add_gauge(registry, "costs", "Paid since the start, in the book's currency.", "book", "kind")
    weights = _add_gauge(registry, "weight_ratio", "Notional divided by equity.", "book", "instrument")
    halted = _add_gauge(registry, "halted", "1 while the book is halted.", "book")
    for book, status in get_book_statuses(snapshot).items():
        if status.removed:
            continue
        halted.labels(book).set(status.halted)
        equity.labels(book).set(status.performance.equity)
        cash.labels(book).set(status.performance.cash)
        for instrument, weight in status.weights.items():
            weights.labels(book, instrument).set(weight)
        if daily := snapshot.get_equity(book):
            drawdown.labels(book).set(snapshot.get_equity_curve(book).compute_drawdowns()[-1])
            for kind in COST_COLUMNS:
                costs.labels(book, kind).set(daily[kind].sum().round(get_decimals(status.currency)))
