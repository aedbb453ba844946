"""Back-adjusted price series of futures and spreads. They are only exported, never used for trading."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from paperdesk.ledger.configs import read_settings
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.inputs import read_market_data
from paperdesk.logs import log
from paperdesk.market.bars import Bars
from paperdesk.market.calendar import MIN_DAY, Span, format_days
from paperdesk.market.contracts import Product
from paperdesk.market.rolls import back_adjust_prices

Adjustment = Literal["difference", "ratio"]
COLUMNS = ["date", "instrument", "contract", "close", "adjusted", "rolled_to", "estimated"]


def read_continuous_rows(ledger: Ledger, method: Adjustment) -> list[tuple[Any, ...]]:
    """Return rows of `COLUMNS` for every future and spread, ordered by date and instrument."""
    products = {name: product for name, product in read_settings(ledger).get_products().items() if product}
    market_data = read_market_data(ledger, products, Span(MIN_DAY, ledger.get_last_day("sealed") or MIN_DAY))
    return sorted(
        row
        for name, product in products.items()
        for row in _generate_rows(name, product, market_data.bars[name], method)
    )


def _generate_rows(
    instrument: str, product: Product, bars: Bars, method: Adjustment
) -> Iterator[tuple[Any, ...]]:
    closes = bars["close"]
    new_months = bars["month"]
    old_months = np.concatenate([new_months[:1], new_months[:-1]])
    old_months = np.where(np.isnan(old_months), new_months, old_months)
    roll_prices = np.where(old_months == new_months, closes, bars["new_close"] @ product.quote_factors)
    # With no contract to roll into, the roll gap is measured to the next available close.
    gap_rows = np.flatnonzero(np.isnan(new_months[:-1]))
    roll_prices[gap_rows] = closes[gap_rows + 1]
    if method == "ratio" and (np.minimum(closes, roll_prices) <= 0).any():
        log.warning(
            "the adjusted column is empty: a price is not above zero; use --adjust difference",
            instrument=instrument,
        )
        adjusted_closes = np.full(len(bars), None)
    else:
        adjusted_closes = back_adjust_prices(closes, roll_prices, method).round(10)

    columns = (old_months, new_months, closes.round(10), adjusted_closes, bars["estimated"])
    for date, old_month, new_month, close, adjusted_close, is_estimated in zip(
        format_days(bars.days), *(column.tolist() for column in columns), strict=True
    ):
        rolled_to = product.format_label(new_month) if new_month != old_month else ""
        yield (
            date,
            instrument,
            product.format_label(old_month),
            close,
            adjusted_close,
            rolled_to,
            int(is_estimated),
        )
