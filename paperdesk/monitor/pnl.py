"""Attribution of a book's profit and loss to its instruments."""

from collections import defaultdict
from dataclasses import dataclass

from paperdesk.ledger.performance import (
    compute_notionals,
    read_conversion_rates,
    read_multipliers,
    read_revaluations,
)
from paperdesk.ledger.queries import read_dividend_totals
from paperdesk.market.calendar import Span, to_day
from paperdesk.market.currencies import get_decimals, to_minor_units
from paperdesk.monitor.snapshot import LedgerSnapshot

COST_COLUMNS = ("fees", "slippage", "borrow")


@dataclass
class InstrumentPnl:
    """Amounts in the book's currency. `trading` is price moves less slippage."""

    trading: float = 0
    dividends: float = 0
    fees: float = 0
    currency_moves: float = 0

    @property
    def total(self) -> float:
        return self.trading + self.currency_moves + self.dividends - self.fees


def compute_instrument_pnl(snapshot: LedgerSnapshot, book: str) -> dict[str, InstrumentPnl]:
    """Return each instrument's P&L, largest first.

    Trading P&L is the position's current notional less the net notional bought and less its revaluation by
    exchange rates. This also applies to futures, whose daily settlements sum to the same difference.
    """
    trade_totals = snapshot.get_trade_totals(book)
    currency = snapshot.settings.books[book].currency
    scale = 10.0 ** get_decimals(currency)
    pnl: dict[str, InstrumentPnl] = defaultdict(InstrumentPnl)
    for instrument, paid in sorted(trade_totals.paid.items()):
        pnl[instrument] = InstrumentPnl(-paid / scale, 0, trade_totals.fees[instrument] / scale)
    positions = snapshot.get_positions(book)
    notionals = compute_notionals(
        read_multipliers(snapshot.ledger),
        [position.contract for position in positions],
        [position.quantity for position in positions],
        [position.price for position in positions],
    )
    if positions:
        last_day = to_day(positions[0].date)
        rates = read_conversion_rates(snapshot.ledger, book, Span(last_day, last_day))
        notionals *= [rates.get((position.date, position.instrument), 1.0) for position in positions]
    for position, notional in zip(positions, to_minor_units(notionals, scale).tolist(), strict=True):
        pnl[position.instrument].trading += notional / scale
    for instrument, amount in read_revaluations(snapshot.ledger, book, currency).items():
        pnl[instrument].trading -= amount / scale
        # A future's notional is never paid, so the account has no gain from its revaluation.
        if not snapshot.settings.instruments[instrument].contract_legs:
            pnl[instrument].currency_moves = amount / scale
    for instrument, amount in read_dividend_totals(snapshot.ledger, book).items():
        pnl[instrument].dividends = amount
    return dict(sorted(pnl.items(), key=lambda item: -item[1].total))
