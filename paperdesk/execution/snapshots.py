"""Describing an account to its strategy and to the user: positions, open orders and recent fills."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from paperdesk.execution.account import Account
from paperdesk.execution.futures import FuturesPosition
from paperdesk.execution.inputs import BrokerInputs
from paperdesk.execution.kernels import QUANTITY_DECIMALS
from paperdesk.execution.triggers import TriggerMatcher
from paperdesk.market.bars import Floats
from paperdesk.market.calendar import to_date
from paperdesk.market.open_orders import OrderBuilder, PriceCondition
from paperdesk.market.orders import ORDER_REASONS, Fill
from paperdesk.market.targets import AccountSnapshot, Holding, OpenOrder


class AccountReporter:
    """Describes the account as of the day that the broker has reached."""

    def __init__(
        self,
        account: Account,
        inputs: BrokerInputs,
        futures: Mapping[int, FuturesPosition],
        triggers: TriggerMatcher,
    ) -> None:
        self._account = account
        self._inputs = inputs
        self._futures = futures
        self._triggers = triggers
        self._names = inputs.panel.names
        self._reported_fill_count = 0
        self.unreported_fills: list[Any] = []
        """The fills of earlier spans that the strategy has not seen."""

    def build_snapshot(self) -> AccountSnapshot:
        account = self._account
        return AccountSnapshot(
            equity=account.equity / account.money_scale,
            cash=account.cash / account.money_scale,
            positions=self._build_holdings(),
            orders=self.list_open_orders(),
            fills=self.list_unreported_fills(),
            cash_flow=account.unreported_cash_flow / account.money_scale,
        )

    def get_ordered_weights(self) -> Floats:
        """Return the weights after the open orders fill."""
        account = self._account
        if account.equity <= 0:
            return np.zeros(len(self._names))
        return account.compute_weights(account.order_quantities, self._inputs.closes[self._row])

    def list_unreported_fills(self) -> list[Fill]:
        earlier_fills = [Fill(*fields) for fields in self.unreported_fills]
        return earlier_fills + self._account.journal.list_fills(self._reported_fill_count)

    def mark_reported(self) -> None:
        """Start the fills and the cash flow of the next snapshot from now."""
        self.unreported_fills = []
        self._reported_fill_count = self._account.journal.fills.row_count
        self._account.unreported_cash_flow = 0.0

    def list_open_orders(self) -> list[OpenOrder]:
        """Return every order that the next bars may fill, rolls and resting exits included."""
        account = self._account
        indices = {*np.flatnonzero(account.order_quantities).tolist(), *account.conditions.indices}
        return [
            order
            for index in sorted(indices | self._futures.keys())
            for order in self._list_instrument_orders(index)
        ]

    @property
    def _row(self) -> int:
        return int(self._inputs.days.searchsorted(self._account.journal.day))

    def _build_holdings(self) -> dict[str, Holding]:
        account, entries = self._account, self._account.entries
        entries.process_fills()
        weights = (
            account.quantities * self._inputs.closes[self._row] * account.money_scale / (account.equity or 1)
        )
        columns = account.quantities, weights, entries.prices, entries.days
        return {
            name: Holding(quantity, weight, None, None)
            if math.isnan(price)
            else Holding(quantity, weight, price, to_date(int(day)))
            for name, quantity, weight, price, day in zip(
                self._names, *(column.tolist() for column in columns), strict=True
            )
            if quantity
        }

    def _list_instrument_orders(self, index: int) -> Iterator[OpenOrder]:
        account, panel = self._account, self._inputs.panel
        bar_index = int(panel.bar_indices[self._row, index])
        if bar_index < 0:
            return
        product = self._futures[index].product if index in self._futures else None
        builder = OrderBuilder(self._names[index], product, panel.bars[index], bar_index)
        quantity, order_quantity = float(account.quantities[index]), float(account.order_quantities[index])
        reason, decided = ORDER_REASONS[account.order_reasons[index]], int(account.order_days[index])
        is_waiting = self._triggers.is_waiting_for_price(index)
        market_quantity = 0.0 if is_waiting else order_quantity
        yield from builder.build_market_orders(quantity, market_quantity, reason, decided)
        if is_waiting:
            condition = self._get_entry_condition(index)
            yield from builder.build_conditional_orders(order_quantity, reason, decided, condition)
        if (quantity + market_quantity) * account.conditions.sides[index] > 0:
            yield from self._list_exit_orders(index, builder, quantity + market_quantity)

    def _list_exit_orders(self, index: int, builder: OrderBuilder, quantity: float) -> Iterator[OpenOrder]:
        """Yield the orders that would close `quantity`. The first to fill cancels the other."""
        conditions = self._account.conditions
        exit_quantity, decided = -round(quantity, QUANTITY_DECIMALS), int(conditions.decision_days[index])
        stop_level, stop_reason = self._triggers.get_stop_level(index, builder.row + 1)
        if not math.isnan(stop_level):
            condition = PriceCondition("stop", stop_level)
            yield from builder.build_conditional_orders(exit_quantity, stop_reason, decided, condition)
        if not math.isnan(take_profit := float(conditions.take_profits[index])):
            condition = PriceCondition("limit", take_profit)
            yield from builder.build_conditional_orders(exit_quantity, "take-profit", decided, condition)

    def _get_entry_condition(self, index: int) -> PriceCondition:
        conditions = self._account.conditions
        limit, entry_stop = float(conditions.limits[index]), float(conditions.entry_stops[index])
        if math.isnan(entry_stop):
            return PriceCondition("limit", limit)
        if math.isnan(limit):
            return PriceCondition("stop", entry_stop)
        return PriceCondition("stop-limit", entry_stop, limit)
