"""Filling the orders that wait for a price: limits, entry stops, stops, take-profits and trailing stops.

A daily bar does not show the order of its high and low. Where that matters, the worse outcome happens.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from paperdesk.execution.account import Account
from paperdesk.execution.futures import FuturesPosition
from paperdesk.execution.inputs import BrokerInputs
from paperdesk.execution.matching import fill_orders
from paperdesk.market.bars import PRICES, Mask
from paperdesk.market.data import BookedAction
from paperdesk.market.orders import ORDER_REASONS

_REBALANCE_CODE = ORDER_REASONS.index("rebalance")
_RESTORING_CODES = (ORDER_REASONS.index("regime"), ORDER_REASONS.index("drawdown"))


class PriceRange(NamedTuple):
    """A bar, or the part of one that follows a fill."""

    first: float
    high: float
    low: float
    last: float

    @classmethod
    def from_prices(cls, first: float, last: float, *other_prices: float) -> PriceRange:
        prices = [price for price in (first, last, *other_prices) if not math.isnan(price)]
        return cls(prices[0], max(prices), min(prices), last)

    def get_extreme(self, direction: float) -> float:
        return self.high if direction > 0 else self.low

    def find_touch_price(self, level: float, direction: float) -> float | None:
        """Return the first price at or beyond `level`, upward for a positive `direction`, or None."""
        if (self.first - level) * direction >= 0:
            return self.first
        return level if (self.get_extreme(direction) - level) * direction >= 0 else None


class ExitFill(NamedTuple):
    price: float
    reason: str


class TriggerMatcher:
    """Applies `account.conditions` to each day's bars, after the market orders have filled at the open."""

    def __init__(
        self,
        account: Account,
        inputs: BrokerInputs,
        futures: Mapping[int, FuturesPosition],
        actions: Mapping[str, Sequence[BookedAction]],
        fills_at_close: bool,
    ) -> None:
        self._account = account
        self._conditions = account.conditions
        self._inputs = inputs
        self._futures = futures
        self._actions = actions
        self._fills_at_close = fills_at_close
        self.exited_indices: list[int] = []
        """The instruments whose position an exit closed on the current day."""

    def is_waiting_for_price(self, index: int) -> bool:
        """Return whether the open order has an entry level. An order that reduces risk never has one."""
        account = self._account
        order_quantity, reason = account.order_quantities[index], account.order_reasons[index]
        is_restoring = reason in _RESTORING_CODES and order_quantity * account.quantities[index] >= 0
        is_entry = bool(order_quantity) and (reason == _REBALANCE_CODE or is_restoring)
        return is_entry and self._conditions.has_entry_level(index)

    def exclude_waiting_orders(self, can_fill: Mask) -> Mask:
        """Return `can_fill` for market orders."""
        if not self._conditions.indices:
            return can_fill
        can_fill = can_fill.copy()
        can_fill[[index for index in self._conditions.indices if self.is_waiting_for_price(index)]] = False
        return can_fill

    def match_bars(self, row: int, can_fill: Mask) -> None:
        self.exited_indices = []
        for index in self._conditions.indices:
            if can_fill[index] and self._inputs.is_tradable[row, index]:
                self._match_bar(index, row)

    def expire_filled_entries(self) -> None:
        """Drop the entry levels of the positions that need no further order."""
        account = self._account
        for index in self._conditions.indices:
            if account.quantities[index] and not account.order_quantities[index]:
                self._conditions.clear_entry_levels(index)

    def get_stop_level(self, index: int, bar_count: int) -> tuple[float, str]:
        """Return the nearer of the stop and the trailing stop after `bar_count` bars, and its reason."""
        conditions = self._conditions
        stop, side = float(conditions.stops[index]), conditions.sides[index]
        if math.isnan(conditions.trails[index]):
            return stop, "stop"
        best_price = self._find_best_price(index, bar_count, side)
        trailing_stop = float(best_price - side * conditions.trails[index] * abs(best_price))
        return (stop, "stop") if (stop - trailing_stop) * side >= 0 else (trailing_stop, "trail")

    def _match_bar(self, index: int, row: int) -> None:
        account, bar = self._account, self._read_bar(index, row)
        if not (account.quantities[index] or account.order_quantities[index]):
            self._expire_suspended_target(index, bar)
            return
        exit_fill = self._find_exit(index, row, bar)
        entry = self._trigger_entry(index, bar) if self.is_waiting_for_price(index) else None
        if entry and not (exit_fill and self._is_exit_first(index, bar, entry.first, exit_fill)):
            self._fill_entry(index, row, bar, entry)
            # An exit of the earlier position is certain, whichever extreme came first.
            later_prices = entry._replace(high=bar.high, low=bar.low) if exit_fill else entry
            exit_fill = self._find_exit(index, row, later_prices)
        if exit_fill:
            self._fill_exit(index, row, exit_fill)

    def _expire_suspended_target(self, index: int, bar: PriceRange) -> None:
        """Drop a target that reaches an exit level while a halt or a risk rule keeps its position closed.

        Restoring it would buy and sell at the same open.
        """
        conditions, side = self._conditions, self._conditions.sides[index]
        if conditions.has_entry_level(index):
            return
        stop_price = bar.find_touch_price(conditions.stops[index], -side)
        if stop_price is not None or bar.find_touch_price(conditions.take_profits[index], side) is not None:
            self.exited_indices.append(index)
            conditions.clear_conditions(index)

    def _trigger_entry(self, index: int, bar: PriceRange) -> PriceRange | None:
        """Return the prices from the open order's fill on, or None. A triggered entry stop is cleared."""
        conditions, direction = self._conditions, np.sign(self._account.order_quantities[index])
        entry_stop, limit = float(conditions.entry_stops[index]), float(conditions.limits[index])
        trigger_price = bar.first if math.isnan(entry_stop) else bar.find_touch_price(entry_stop, direction)
        if trigger_price is None:
            return None
        conditions.entry_stops[index] = np.nan
        # After a trigger within the bar, only the close proves that the price came back to the limit.
        is_at_open = trigger_price == bar.first
        after_trigger = bar if is_at_open else PriceRange.from_prices(trigger_price, bar.last)
        price = trigger_price if math.isnan(limit) else after_trigger.find_touch_price(limit, -direction)
        if price is None:
            return None
        if is_at_open and price == bar.first:
            return bar
        # The best price follows the fill for certain only if the price was moving toward it.
        side = conditions.sides[index]
        is_moving_to_best = (price - bar.first) * side > 0 and (is_at_open or price == trigger_price)
        best_price = bar.get_extreme(side) if is_moving_to_best else price
        return PriceRange.from_prices(price, bar.last, bar.get_extreme(-side), best_price)

    def _is_exit_first(self, index: int, bar: PriceRange, entry_price: float, exit_fill: ExitFill) -> bool:
        """On one side of the open, the nearer level is first. Otherwise the worse sequence happens."""
        entry_distance, exit_distance = entry_price - bar.first, exit_fill.price - bar.first
        if entry_distance * exit_distance >= 0:
            return abs(exit_distance) <= abs(entry_distance)
        return self._has_reducing_order(index) != (exit_fill.reason == "take-profit")

    def _fill_entry(self, index: int, row: int, bar: PriceRange, entry: PriceRange) -> None:
        account, conditions, side = self._account, self._conditions, self._conditions.sides[index]
        is_opening = account.quantities[index] * side <= 0
        self._fill_order(index, row, entry.first, has_slippage=math.isnan(conditions.limits[index]))
        if is_opening:
            account.entries.record_trigger(index, entry.get_extreme(side) == bar.get_extreme(side))
        if account.quantities[index] and not account.order_quantities[index]:
            conditions.clear_entry_levels(index)

    def _find_exit(self, index: int, row: int, bar: PriceRange) -> ExitFill | None:
        side = self._conditions.sides[index]
        if not self._account.quantities[index] * side > 0:
            return None
        stop_level, reason = self.get_stop_level(index, int(self._inputs.panel.bar_indices[row, index]))
        price = bar.find_touch_price(stop_level, -side)
        profit_price = bar.find_touch_price(float(self._conditions.take_profits[index]), side)
        if self._has_reducing_order(index) and not self.is_waiting_for_price(index):
            # That market order has used the bar's volume, and a take-profit must not cancel its rest.
            profit_price = None
        if profit_price is not None and (price is None or profit_price == bar.first != price):
            return ExitFill(profit_price, "take-profit")
        return None if price is None else ExitFill(price, reason)

    def _fill_exit(self, index: int, row: int, exit_fill: ExitFill) -> None:
        account, is_take_profit = self._account, exit_fill.reason == "take-profit"
        account.place_orders(self._select_instrument(index), -account.quantities, exit_fill.reason)
        self._fill_order(index, row, exit_fill.price, has_slippage=not is_take_profit)
        self.exited_indices.append(index)
        if is_take_profit and account.quantities[index]:
            # Volume limited the fill. The rest waits for the level again, unlike the rest of a stop.
            account.order_quantities[index] = 0
        else:
            self._conditions.clear_conditions(index)

    def _has_reducing_order(self, index: int) -> bool:
        return bool(self._account.order_quantities[index] * self._account.quantities[index] < 0)

    def _fill_order(self, index: int, row: int, price: float, has_slippage: bool) -> None:
        account, inputs = self._account, self._inputs
        costs = account.costs if has_slippage else replace(account.costs, slippage=0 * account.costs.slippage)
        if position := self._futures.get(index):
            quantity = account.reserve_capacity(index, inputs.capacities[row])
            position.fill_at_quote(int(inputs.panel.bar_indices[row, index]), quantity, price, costs)
        else:
            prices = inputs.opens[row].copy()
            prices[index] = price * account.exchange_rates[index]
            fill_orders(account, self._select_instrument(index), prices, inputs.capacities[row], costs)

    def _read_bar(self, index: int, row: int) -> PriceRange:
        bars, bar_index = self._inputs.panel.bars[index], int(self._inputs.panel.bar_indices[row, index])
        open_price, high, low, close = (float(bars[column][bar_index]) for column in PRICES)
        if position := self._futures.get(index):
            gap, close = position.get_roll_gap(bar_index), position.get_closing_quote(bar_index)
            open_price, high, low = open_price + gap, high + gap, low + gap
            is_first_bar = self._conditions.decision_days[index] >= bars.days[max(bar_index - 1, 0)]
            if is_first_bar and not position.fills_at_open:
                # This bar began before the decision, so only its close is certain to follow it.
                return PriceRange.from_prices(close, close)
        return PriceRange.from_prices(open_price, close, high, low)

    def _find_best_price(self, index: int, bar_count: int, side: float) -> float:
        """Return the best price since entry among the first `bar_count` bars, on today's price scale."""
        account, bars = self._account, self._inputs.panel.bars[index]
        account.entries.process_fills()
        entry_day, entry_price = account.entries.days[index], account.entries.prices[index]
        position = self._futures.get(index)
        has_entry_extreme = not self._fills_at_close and (position is None or position.fills_at_open)
        if math.isnan(entry_day):
            entry_day, has_entry_extreme = self._conditions.decision_days[index], False
        elif entry_day == account.entries.trigger_days[index]:
            has_entry_extreme = bool(account.entries.extreme_flags[index])
        first = max(int(bars.days.searchsorted(entry_day, side="right")) - 1, 0)
        # The adjustments run through the current bar, which is not among the `bar_count` while it trades.
        rows = slice(first, int(bars.days.searchsorted(account.journal.day, side="right")))
        prices = np.array([bars[column][rows] for column in PRICES])
        if not has_entry_extreme:
            prices[:, :1] = bars["close"][rows][:1]
        if position:
            prices += position.compute_closing_gaps(rows)[::-1].cumsum()[::-1]
        else:
            # The bars show a late split on the day of its booking, but prices change on its ex-date.
            for action in self._actions.get(self._inputs.panel.names[index], ()):
                if action.kind == "split" and action.day <= account.journal.day:
                    prices[:, bars.days[rows] < action.ex_day] /= action.value
        earlier_prices = prices[:, : max(bar_count - first, 0)]
        return float(side * np.fmax.reduce(side * np.append(earlier_prices, entry_price)))

    def _select_instrument(self, index: int) -> Mask:
        is_selected: Mask = np.arange(len(self._account.quantities)) == index
        return is_selected
