"""The notification after a cycle: one plain-text message, however many days it covers."""

from collections import Counter
from collections.abc import Collection

from paperdesk.analytics.equity import EquityCurve
from paperdesk.config.monitoring import AlertSettings
from paperdesk.ledger import queries
from paperdesk.ledger.alerts import get_active_alerts
from paperdesk.ledger.configs import read_settings
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.hashing import get_day_hash
from paperdesk.ledger.monitoring import DeliveryCursor
from paperdesk.logs import redact_secrets
from paperdesk.market.alerts import CLEARED_SUFFIX, Alert, is_warning
from paperdesk.market.calendar import to_day
from paperdesk.market.currencies import get_decimals
from paperdesk.monitor.channels import Message
from paperdesk.monitor.orders import describe_order, list_due_orders
from paperdesk.monitor.outages import read_redundant_alerts
from paperdesk.monitor.tables import format_count, format_money, format_number, format_quantity

_MAX_LISTED_ALERTS = 12
_MAX_LISTED_FILLS = 8
_MAX_LISTED_ORDERS = 40


def build_alert_message(alerts: list[Alert]) -> Message | None:
    """Return a message that only lists `alerts`, or None if there are none."""
    if not alerts:
        return None
    title = f"paperdesk: {', '.join(dict.fromkeys(alert.kind for alert in alerts))}"
    return Message(title, redact_secrets("\n".join(_format_alerts(alerts))), any(map(is_warning, alerts)))


def build_pending_message(
    ledger: Ledger,
    cursor: DeliveryCursor,
    settings: AlertSettings,
    unstored_alerts: list[Alert],
    sent_alerts: Collection[Alert],
) -> Message | None:
    """Return a message about everything after `cursor`, or None if there is nothing to send.

    It includes `unstored_alerts`, which the ledger could not store, and omits `sent_alerts`, which were sent
    before the ledger stored them.
    """
    muted_kinds = {kind + suffix for kind in settings.mute for suffix in ("", CLEARED_SUFFIX)}
    omitted_alerts = {*sent_alerts, *read_redundant_alerts(ledger, muted_kinds)}
    alerts = [
        alert
        for alert in dict.fromkeys([*unstored_alerts, *queries.read_alerts_after(ledger, cursor.alert)])
        if alert not in omitted_alerts and alert.kind not in muted_kinds
    ]
    dates = queries.read_dates_after(ledger, cursor.day)
    if dates and (settings.digest or (alerts and len(dates) > 1)):
        return _build_digest(ledger, dates, alerts)
    return build_alert_message(alerts)


def _build_digest(ledger: Ledger, dates: list[str], alerts: list[Alert]) -> Message:
    active_alerts = get_active_alerts(ledger)
    if len(dates) == 1:
        title = f"paperdesk: {dates[0]}"
        alert_lines = _format_alerts(alerts)
    else:
        title = f"paperdesk: caught up {len(dates)} days, {dates[0]} to {dates[-1]}"
        alert_lines = _summarize_alerts(alerts, active_alerts)
    if alerts:
        title += f", {format_count(len(alerts), 'alert')}"
    earlier_count = len(set(active_alerts) - set(alerts))
    footer = [f"{format_count(earlier_count, 'earlier alert')} still open"] if earlier_count else []
    footer.append(f"Hash of {dates[-1]}: {get_day_hash(ledger, to_day(dates[-1]))}")
    sections = [
        alert_lines,
        _format_equity_changes(ledger, dates[0]),
        _format_fills(ledger, dates),
        _format_open_orders(ledger),
        footer,
    ]
    body = "\n\n".join("\n".join(section) for section in sections if section)
    return Message(title, redact_secrets(body), any(map(is_warning, alerts)))


def _format_alerts(alerts: list[Alert]) -> list[str]:
    return [f"{alert.date} {alert.message}" for alert in alerts]


def _summarize_alerts(alerts: list[Alert], active_alerts: list[Alert]) -> list[str]:
    """List every active alert, then other warnings and the rest, preferring the newest. Count the omitted."""
    if len(alerts) <= _MAX_LISTED_ALERTS:
        return _format_alerts(alerts)
    ranked_alerts = sorted(alerts, key=lambda alert: (alert in active_alerts, is_warning(alert), alert.date))
    listed_count = max(_MAX_LISTED_ALERTS, len(set(active_alerts) & set(alerts)))
    lines = _format_alerts(sorted(ranked_alerts[-listed_count:]))
    if omitted_counts := Counter(alert.kind for alert in ranked_alerts[:-listed_count]):
        lines.append(f"And {', '.join(f'{count} {kind}' for kind, count in omitted_counts.most_common())}.")
    return lines


def _format_equity_changes(ledger: Ledger, first_date: str) -> list[str]:
    books = read_settings(ledger).books
    lines = []
    for book, equity, change in queries.read_equity_changes(ledger, first_date):
        currency = books[book].currency
        curve = EquityCurve.from_daily_equity(queries.read_daily_equity(ledger, book), books[book].cash)
        opening, closing = curve.return_index[[int(curve.days.searchsorted(to_day(first_date))), -1]]
        details = [format_number(change, f"+,.{get_decimals(currency)}f")]
        if opening > 0:
            details.append(f"{closing / opening - 1:+z.2%}")
        lines.append(f"{book}: {format_money(equity, currency)} ({', '.join(details)})")
    return lines


def _format_fills(ledger: Ledger, dates: list[str]) -> list[str]:
    fill_count = queries.count_fills_since(ledger, dates[0])
    if len(dates) > 1 or fill_count > _MAX_LISTED_FILLS:
        return [format_count(fill_count, "fill")]
    return [
        f"{book} {'bought' if fill.quantity > 0 else 'sold'} {format_quantity(abs(fill.quantity))} "
        f"{fill.contract or fill.instrument} at {fill.price:,.7g}"
        for book, fills in queries.read_fills_by_book(ledger, dates[0]).items()
        for fill in fills
    ]


def _format_open_orders(ledger: Ledger) -> list[str]:
    orders = list_due_orders(ledger)
    if len(orders) > _MAX_LISTED_ORDERS:
        return [f"{format_count(len(orders), 'open order')}; `paperdesk orders` lists them"]
    lines = [f"{order.book}: {describe_order(order)}" for order in orders]
    return ["Open orders, which replace all earlier ones:", *lines] if lines else ["No orders are open."]
