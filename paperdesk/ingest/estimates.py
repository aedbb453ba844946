"""Refusing to trade on estimated futures history that is not known to be accurate."""

from collections.abc import Mapping

from paperdesk.adapters.base import Feed
from paperdesk.adapters.estimates import find_estimate_defect
from paperdesk.config.settings import Settings
from paperdesk.errors import InputError
from paperdesk.ledger.bars import read_bars
from paperdesk.ledger.database import Ledger
from paperdesk.market.calendar import Span, TradingHours, format_day


def check_estimated_history(settings: Settings, feeds: Mapping[str, Feed], span: Span) -> None:
    """Raise `InputError` if a book could trade on unreliable estimates in `span` without `allow_estimated`.

    Estimates before `span` only warm up signals, and are always allowed.
    """
    traded_names = {name for book in settings.books for name in settings.get_instruments(book)}
    messages = []
    for name, product in settings.get_products().items():
        if not product or name not in traded_names or settings.instruments[name].allow_estimated:
            continue
        chain = feeds[name].bars
        estimated_days = chain.days[(chain["estimated"] == 1) & (chain.days >= span.first)]
        if not (estimated_days <= span.last).any() or not (
            defect := find_estimate_defect(product, feeds[name])
        ):
            continue
        first_day, last_day = int(estimated_days[0]), int(estimated_days[-1])
        start_remedy = f"start on {format_day(last_day + 1)} or later, " if last_day < chain.days[-1] else ""
        messages.append(
            f"{name} has only estimated prices from {format_day(first_day)} to {format_day(last_day)}, and "
            f"{defect}; {start_remedy}use a file of individual contracts, or accept the error with "
            f"`allow_estimated = true` in [instruments.{name}]"
        )
    if messages:
        raise InputError("\n".join(messages))


def check_stored_warm_up(settings: Settings, ledger: Ledger, span: Span) -> None:
    """Apply `check_estimated_history` to the days in `span`, which `ledger` stored without trading them."""
    feeds = {
        name: Feed(read_bars(ledger, name, span), TradingHours())
        for name, product in settings.get_products().items()
        if product
    }
    check_estimated_history(settings, feeds, span)
