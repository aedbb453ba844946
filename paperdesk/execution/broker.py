"""The paper broker: it opens and closes each day of one book's account."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from paperdesk.execution import kernels
from paperdesk.execution.account import MIN_LOT_SIZE, Account
from paperdesk.execution.actions import ActionProcessor, StoredQuantityReader
from paperdesk.execution.funding import (
    FundingPlan,
    add_withdrawal_sales,
    book_transfers,
    transfer_opening_positions,
)
from paperdesk.execution.futures import FuturesPosition
from paperdesk.execution.inputs import BrokerInputs, VolumeUnit
from paperdesk.execution.journal import Journal
from paperdesk.execution.kernels import ReasonCodes
from paperdesk.execution.lags import LaggedPrices
from paperdesk.execution.matching import fill_orders
from paperdesk.execution.snapshots import AccountReporter
from paperdesk.execution.triggers import TriggerMatcher
from paperdesk.market.alerts import CLEARED_SUFFIX
from paperdesk.market.bars import Floats, Mask
from paperdesk.market.calendar import MIN_DAY, Day, Span
from paperdesk.market.contracts import Product
from paperdesk.market.costs import Costs
from paperdesk.market.currencies import get_decimals, to_minor_units
from paperdesk.market.data import MarketData, Panel
from paperdesk.market.orders import FillRule, OrderLimits
from paperdesk.market.results import Statement
from paperdesk.market.targets import StrategyTargets


class FeeSchedule(NamedTuple):
    costs: Costs
    cash_rate: float | None
    """In percent a year. None means the published rates in the market data."""
    interest_on_short_proceeds: bool


@dataclass(frozen=True)
class BrokerSettings:
    book: str
    currency: str
    opening_cash: float
    fill_rule: FillRule
    reinvests_dividends: bool
    instruments: list[str]
    """The strategy's instruments, followed by those that were removed from the book."""
    lot_sizes: Floats
    order_limits: OrderLimits
    volume_units: list[VolumeUnit]
    get_fee_schedule: Callable[[Day], FeeSchedule]
    """Returns the schedule of the configuration in force on a day."""
    products: dict[int, Product]
    """The futures and spreads, by index in `instruments`."""
    close_fill_indices: frozenset[int]
    """The futures whose next bar fills an order at its close instead of its open."""
    removal_deadlines: dict[str, Day]
    """By removed instrument, the last day whose bar counts. A later sale fills at the last close."""
    funding: FundingPlan = field(default_factory=FundingPlan)
    currencies: Mapping[str, str] = frozendict()
    """The instruments' currencies, where the settings state them."""
    fx_pairs: tuple[str, ...] = ()


class ApprovedTargets(NamedTuple):
    """The weights that the risk manager lets the broker trade to."""

    weights: Floats
    is_changed: Mask
    """The instruments whose open orders are replaced."""
    is_in_band: Mask
    """The changed instruments that are close enough to their weight to need no order."""
    reasons: ReasonCodes
    is_rebalance: bool
    """True for a strategy's target, and false for a correction that a risk rule made on a hold."""


class HaltInstruction(Enum):
    CANCEL_ORDERS = auto()
    FLATTEN = auto()


class Broker:
    """Runs one book's account over one span. Call `open_day` and `close_day` for each of `trading_days`."""

    def __init__(
        self,
        settings: BrokerSettings,
        market: MarketData,
        span: Span,
        read_stored_quantity: StoredQuantityReader,
    ) -> None:
        self._settings = settings
        self._cash_rates = market.cash_rates
        self._fee_schedule = settings.get_fee_schedule(span.first)
        market = _truncate_removed_instruments(market, settings.removal_deadlines)
        panel = Panel(market, settings.instruments, span)
        self.inputs = inputs = BrokerInputs.from_panel(
            panel, list(settings.products), settings.order_limits.max_volume_shares, settings.volume_units
        )
        self.trading_days: list[Day] = inputs.days.tolist()
        self.is_removed = np.isin(settings.instruments, list(settings.removal_deadlines))
        self._journal = Journal(settings.book, settings.instruments, 10.0 ** get_decimals(settings.currency))
        self.account = Account(
            settings.opening_cash,
            settings.lot_sizes,
            self._fee_schedule.costs,
            settings.order_limits.min_values,
            inputs.is_cash_instrument,
            self._journal,
        )
        if settings.funding.opening_quantities is not None:
            self.account.untransferred_quantities[:] = settings.funding.opening_quantities
        futures = {
            index: FuturesPosition(
                index, product, panel.bars[index], self.account, index not in settings.close_fill_indices
            )
            for index, product in settings.products.items()
        }
        self._futures = list(futures.values())
        self.triggers = TriggerMatcher(
            self.account, inputs, futures, market.actions, settings.fill_rule == "close"
        )
        self.reporter = AccountReporter(self.account, inputs, futures, self.triggers)
        self._actions = ActionProcessor(market, inputs, self.account, read_stored_quantity)
        self._lagged_prices = LaggedPrices(market.price_days, settings.instruments, self.account)
        self._exchange_limits = {
            index: market.exchange_limits[name]
            for index, name in enumerate(settings.instruments)
            if name in market.exchange_limits
        }
        self._is_liquidity_limited = bool(
            np.isfinite(inputs.capacities).any() or (inputs.has_bar != inputs.can_fill).any()
        )
        self._published_rates = self._get_published_rates(self.trading_days)
        self.earliest_late_ex_day: Day | None = None
        """The earliest ex-date among today's late corporate actions. Marks since then were wrong."""
        self.row = -1
        """The current day's index in the arrays of `inputs`."""

    def open_day(self, day: Day) -> None:
        """Book interest, corporate actions and cash flows, fill the open orders, and mark positions."""
        self.row = row = self.row + 1
        self._journal.day = day
        account, inputs, funding = self.account, self.inputs, self._settings.funding
        self._has_bar, self._closes = inputs.has_bar[row], inputs.closes[row]
        self._can_fill, self._capacities = inputs.can_fill[row], inputs.capacities[row]
        if inputs.foreign_indices:
            account.apply_exchange_rates(inputs.exchange_rates[row], self._get_previous_exchange_rates())
        if self._exchange_limits:
            self._apply_exchange_limits(day)
        if account.last_day != MIN_DAY:
            self._accrue_interest(day, account.last_day)
        self.earliest_late_ex_day = self._actions.apply_actions(day, row)
        if funding.deposit or funding.transfers:
            book_transfers(account, funding, day)
        if funding.opening_quantities is not None:
            transfer_opening_positions(account, inputs.is_tradable[row], self._closes)
        self._fill_on_bar(day)
        if account.is_overdrawn and account.cash >= 0:
            account.is_overdrawn = False
        if account.equity <= 0 and not (account.is_bankrupt or account.untransferred_quantities.any()):
            account.is_bankrupt = True
            self._journal.add_alert(
                "bankrupt", "equity is zero or negative; it closes every position and stops"
            )

        self._apply_costs(self._fee_schedule.costs)
        if self._settings.removal_deadlines:
            self._sell_removed_instruments(day)

    def close_day(
        self,
        day: Day,
        instruction: ApprovedTargets | HaltInstruction | None,
        targets: StrategyTargets | None = None,
    ) -> None:
        """Place the orders that `instruction` calls for, and record the day's close. None is a hold.

        `targets` is today's decision, whose price conditions apply to those orders.
        """
        account = self.account
        if targets:
            account.conditions.replace_conditions(day, targets)
            self._shift_new_levels(targets)
        if account.is_bankrupt:
            account.close_positions(~self.is_removed, "bankrupt")
        elif isinstance(instruction, HaltInstruction):
            account.cancel_orders()
            if instruction is HaltInstruction.FLATTEN:
                account.close_positions(np.ones_like(self.is_removed), "flatten")
            self._submit_orders(None)
        else:
            if day in self._lagged_prices:
                open_orders = account.order_quantities.copy(), account.order_days.copy()
                self._submit_orders(instruction)
                self._lagged_prices.restore_order_days(day, *open_orders)
            else:
                self._submit_orders(instruction)
            self.triggers.expire_filled_entries()
            if self._settings.reinvests_dividends and np.count_nonzero(account.uninvested_dividends):
                account.reinvest_dividends(self._closes)
        if self._settings.fill_rule == "close":
            self._fill_at_close(self.triggers.exclude_waiting_orders(self._get_fillable_mask(day)))
            self._update_liquidity_alerts()
        for position in self._futures:
            if self._has_bar[position.index]:
                position.announce_roll(self._get_bar_index(position))
            position.record_position(self._get_bar_index(position))
        account.record_close(day)

    def build_statement(self) -> Statement:
        """Return the span's rows. Call it after the last `close_day`."""
        if self.trading_days:
            account = self.account
            account.exposures = to_minor_units(account.quantities * self._closes, account.money_scale)
        return self._journal.build_statement(self.inputs)

    def _get_bar_index(self, position: FuturesPosition) -> int:
        return int(self.inputs.panel.bar_indices[self.row, position.index])

    def _shift_new_levels(self, targets: StrategyTargets) -> None:
        """A strategy sees the old contract's prices on a roll's bar, so its levels need that roll's gap."""
        for position in self._futures:
            if position.index in (targets.conditions or ()) and (row := self._get_bar_index(position)) >= 0:
                (gap,) = position.compute_closing_gaps(slice(row, row + 1))
                self.account.conditions.shift_levels(position.index, gap)

    def _get_published_rates(self, days: list[Day]) -> list[float]:
        """Return the cash rate in force on each day. It is 0 before the first published rate."""
        rates = np.concatenate([[0.0], self._cash_rates["close"]])
        published: list[float] = rates[self._cash_rates.find_latest_rows(np.array(days)) + 1].tolist()
        return published

    def _accrue_interest(self, day: Day, previous_day: Day) -> None:
        """A new configuration applies from today's decision, so today's open uses the previous schedule."""
        if self.row == 0:
            schedule = self._settings.get_fee_schedule(previous_day)
            (published_rate,) = self._get_published_rates([previous_day])
        else:
            schedule, published_rate = self._fee_schedule, self._published_rates[self.row - 1]
        self._apply_costs(schedule.costs)
        cash_rate = published_rate if schedule.cash_rate is None else schedule.cash_rate
        self.account.accrue_interest(day - previous_day, cash_rate, schedule.interest_on_short_proceeds)

    def _apply_costs(self, costs: Costs) -> None:
        account = self.account
        account.costs = costs.convert_fees(account.exchange_rates) if self.inputs.foreign_indices else costs

    def _get_previous_exchange_rates(self) -> Floats:
        if self.row:
            rates: Floats = self.inputs.exchange_rates[self.row - 1]
            return rates
        return self.inputs.panel.align_rates("close", 1.0, np.array([self.account.last_day]))[0, :]

    def _fill_on_bar(self, day: Day) -> None:
        """Fill the market orders at the open and the others at their levels, and mark at the close."""
        account, has_price = self.account, self._get_fillable_mask(day)
        can_fill = self.triggers.exclude_waiting_orders(has_price)
        fill_orders(account, can_fill, self.inputs.opens[self.row], self._capacities, account.costs)
        for position in self._futures:
            if self._has_bar[index := position.index]:
                fill_quantity = account.reserve_capacity(index, self._capacities) if can_fill[index] else 0.0
                position.process_bar(self._get_bar_index(position), fill_quantity)
        self.triggers.match_bars(self.row, has_price)
        account.mark_to_market(self._closes)
        if self._settings.fill_rule == "next":
            self._update_liquidity_alerts()

    def _get_fillable_mask(self, day: Day) -> Mask:
        """Return the instruments whose bar of `day` can fill their open order."""
        can_fill: Mask = self._can_fill
        if day not in self._lagged_prices:
            return can_fill
        return self._lagged_prices.exclude_later_orders(day, can_fill, self._settings.fill_rule == "close")

    def _fill_at_close(self, can_fill: Mask) -> None:
        account = self.account
        fill_orders(account, can_fill, self._closes, self._capacities, account.costs)
        account.mark_to_market(self._closes)
        for position in self._futures:
            if can_fill[position.index]:
                fill_quantity = account.reserve_capacity(position.index, self._capacities)
                position.fill_at_close(self._get_bar_index(position), fill_quantity)

    def _sell_removed_instruments(self, day: Day) -> None:
        self.account.uninvested_dividends[self.is_removed] = 0
        self.account.close_positions(self.is_removed, "removed")
        deadlines = self._settings.removal_deadlines
        is_overdue = np.array([deadlines.get(name, day) < day for name in self._settings.instruments])
        if self.account.order_quantities[is_overdue].any():
            self._fill_at_close(is_overdue)

    def _apply_exchange_limits(self, day: Day) -> None:
        account = self.account
        min_values, min_quantities = account.exchange_minimums
        for index, limits in self._exchange_limits.items():
            if (row := int(limits.days.searchsorted(day, side="right")) - 1) >= 0:
                min_values[index] = limits["min_value"][row] * account.exchange_rates[index]
                min_quantities[index] = limits["min_quantity"][row]
                step = limits["quantity_step"][row]
                account.lot_sizes[index] = max(self._settings.lot_sizes[index], step, MIN_LOT_SIZE)

    def _update_liquidity_alerts(self) -> None:
        account, flags = self.account, self.account.liquidity_alert_flags
        if not (self._is_liquidity_limited or np.count_nonzero(flags)):
            return
        changed_indices = kernels.update_liquidity_alerts(
            account.order_quantities,
            self._has_bar,
            self._can_fill,
            self._capacities,
            account.lot_sizes,
            flags,
        )
        for index in () if changed_indices is None else changed_indices.tolist():
            if flags[index]:
                cause = "it exceeds max_volume_share" if self._can_fill[index] else "trading is halted"
                message = f"an order for {account.order_quantities[index]:,.10g} stays open, because {cause}"
                self._journal.add_alert("illiquid", message, index)
            else:
                self._journal.add_alert("illiquid" + CLEARED_SUFFIX, "no order is waiting for volume", index)

    def _submit_orders(self, targets: ApprovedTargets | None) -> None:
        """Order the trades to `targets`, if there are any, and the sales that a withdrawal requires."""
        account = self.account
        if targets is None:
            if account.is_overdrawn:
                is_replaced = np.zeros_like(self.is_removed)
                self._replace_orders(is_replaced, account.order_quantities, account.order_reasons)
            return
        if targets.is_rebalance:
            # The target weights already account for this cash.
            account.uninvested_dividends[targets.is_changed] = 0
        trades = kernels.size_orders(
            targets.weights,
            targets.is_in_band,
            account.quantities,
            self._closes,
            account.lot_sizes,
            account.equity,
            account.money_scale,
        )
        account.drop_small_trades(trades, self._closes)
        is_replaced = targets.is_changed
        if self._settings.removal_deadlines:
            is_replaced = is_replaced & ~self.is_removed
        self._replace_orders(is_replaced, trades, targets.reasons)
        if self._futures:
            self._report_zero_contract_targets(targets, trades)

    def _replace_orders(self, is_replaced: Mask, trades: Floats, reasons: ReasonCodes) -> None:
        account = self.account
        if account.is_overdrawn:
            account.uninvested_dividends.fill(0)
            is_replaced, trades, reasons = add_withdrawal_sales(
                account, is_replaced, trades, reasons, self._closes
            )
        account.replace_orders(is_replaced, trades, reasons)

    def _report_zero_contract_targets(self, targets: ApprovedTargets, trades: Floats) -> None:
        account, weights = self.account, targets.weights
        ends_flat = np.abs(account.quantities + trades) < account.lot_sizes / 2
        is_too_large = targets.is_changed & ~targets.is_in_band & ~account.is_cash_instrument & ends_flat
        self._journal.record_adjustments("whole-contracts", weights, np.where(is_too_large, 0, weights))
        for position in self._futures:
            index = position.index
            if is_too_large[index] and (
                target_notional := abs(weights[index]) * account.equity / account.money_scale
            ):
                position.warn_contract_too_large(
                    self._closes[index] * account.lot_sizes[index], target_notional
                )


def _truncate_removed_instruments(market: MarketData, deadlines: dict[str, Day]) -> MarketData:
    """Drop their bars and ex-dates after `deadlines`, which would otherwise be trading days of the book."""
    histories, actions = dict(market.bars), dict(market.actions)
    for name, deadline in deadlines.items():
        histories[name] = histories[name].select_span(Span(MIN_DAY, deadline))
        actions[name] = [action for action in actions.get(name, ()) if action.ex_day <= deadline]
    return replace(market, bars=histories, actions=actions)
