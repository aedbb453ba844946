"""Expanding an order in units of an instrument into the orders of its contracts."""

import math
from typing import NamedTuple

import numpy as np

from paperdesk.market.bars import Bars, Floats
from paperdesk.market.calendar import Day, format_day
from paperdesk.market.contracts import Product
from paperdesk.market.targets import OpenOrder, OrderType

ROLL_REASONS = ("roll", "expiry")
"""The reasons of the futures trades that the bars cause, without an order."""

Trade = tuple[float, float, str]
"""A contract month, a signed quantity in units of the instrument, and a reason."""


class PriceCondition(NamedTuple):
    type: OrderType
    level: float | None = None
    limit: float | None = None
    """Only for a stop-limit order."""


_MARKET = PriceCondition("market")


def plan_futures_trades(
    quantity: float, order_quantity: float, reason: str, old_month: float, new_month: float
) -> list[Trade]:
    """Return the trades that fill `order_quantity` and move the position `quantity` to `new_month`."""
    if math.isnan(new_month):
        return [(old_month, -quantity, "expiry")]
    if not quantity or old_month == new_month:
        return [(new_month, order_quantity, reason)]
    # Roll only the units that remain after the open order, so that no unit trades twice.
    rolled_quantity = sorted([0, quantity, quantity + order_quantity])[1]
    closed_quantity = rolled_quantity - quantity
    return [
        (old_month, closed_quantity, reason),
        (old_month, -rolled_quantity, "roll"),
        (new_month, rolled_quantity, "roll"),
        (new_month, order_quantity - closed_quantity, reason),
    ]


class OrderBuilder(NamedTuple):
    """Builds one instrument's orders for the bar after `row` of `bars`. Quantities are signed units."""

    instrument: str
    product: Product | None
    bars: Bars
    row: int

    def build_market_orders(
        self, quantity: float, order_quantity: float, reason: str, decided: Day
    ) -> list[OpenOrder]:
        """Return the orders for `order_quantity`, and for a roll of the position `quantity` if one is due."""
        if self.product is None:
            return self._build_orders(order_quantity, reason, decided, _MARKET, math.nan)
        months = self.bars["month"][self.row], self.bars["target_month"][self.row]
        orders = []
        for month, units, trade_reason in plan_futures_trades(quantity, order_quantity, reason, *months):
            day = int(self.bars.days[self.row]) if trade_reason in ROLL_REASONS else decided
            orders += self._build_orders(units, trade_reason, day, _MARKET, month)
        return orders

    def build_conditional_orders(
        self, quantity: float, reason: str, decided: Day, condition: PriceCondition
    ) -> list[OpenOrder]:
        """Return the orders that wait for a price. Before a roll, they are in the new contract's prices."""
        month = math.nan
        if self.product:
            month = self.bars["target_month"][self.row]
            differences = self._get_closes(month) - self.bars["new_close"][self.row]
            gap = float(np.nan_to_num(differences @ self.product.quote_factors))
            prices = (None if price is None else price + gap for price in (condition.level, condition.limit))
            condition = PriceCondition(condition.type, *prices)
        return self._build_orders(quantity, reason, decided, condition, month)

    def _get_closes(self, month: float) -> Floats:
        """Return each leg's last close in `month`, which is the held month or the next one."""
        is_held = month == self.bars["month"][self.row]
        closes: Floats = self.bars["new_close" if is_held else "next_close"][self.row]
        return closes

    def _build_orders(
        self, units: float, reason: str, decided: Day, condition: PriceCondition, month: float
    ) -> list[OpenOrder]:
        if not units or (self.product and math.isnan(month)):
            return []
        legs = [("", 1, float(self.bars["close"][self.row]))]
        if self.product:
            contracts = self.product.get_contracts(int(month))
            ratios = [leg.ratio for leg in self.product.legs]
            legs = list(zip(contracts, ratios, self._get_closes(month).tolist(), strict=True))
        orders = []
        for contract, ratio, close in legs:
            price = close if condition.level is None else condition.level
            orders.append(
                OpenOrder(
                    instrument=self.instrument,
                    contract=contract,
                    side="buy" if units * ratio > 0 else "sell",
                    quantity=float(abs(units * ratio)),
                    type=condition.type,
                    reference_price=None if math.isnan(price) else price,
                    reason=reason,
                    decided=format_day(decided),
                    limit_price=condition.limit,
                )
            )
        return orders
