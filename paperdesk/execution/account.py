"""A book's cash, positions and open orders."""

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple

from paperdesk.execution import kernels
from paperdesk.execution.conditions import OrderConditions
from paperdesk.execution.entries import PositionEntries
from paperdesk.execution.journal import Journal
from paperdesk.execution.kernels import QUANTITY_DECIMALS, ReasonCodes
from paperdesk.market.bars import Floats, Mask
from paperdesk.market.calendar import MIN_DAY, Day
from paperdesk.market.costs import Costs, compute_accrual
from paperdesk.market.orders import ORDER_REASONS

MIN_LOT_SIZE = 10.0**-QUANTITY_DECIMALS
_CLOSING_REASON_CODES = [
    *map(ORDER_REASONS.index, ("flatten", "removed", "bankrupt", "stop", "trail", "withdrawal"))
]


class DailyFlows(Struct):
    """The parts of a day's change in equity, in minor units. Borrow, fees and slippage are expenses."""

    price_moves: float = 0
    dividends: float = 0
    interest: float = 0
    borrow: float = 0
    fees: float = 0
    slippage: float = 0
    currency_moves: float = 0
    cash_flow: float = 0


class Account:
    """Money is in minor units, such as cents, and each array has one entry for each instrument.

    An instrument has at most one open order. Futures have quantities and orders but no market value, because
    they are settled in cash every day.
    """

    def __init__(
        self,
        opening_cash: float,
        lot_sizes: Floats,
        costs: Costs,
        min_order_values: Floats,
        is_cash_instrument: Mask,
        journal: Journal,
    ) -> None:
        instrument_count = len(lot_sizes)
        self.lot_sizes = np.maximum(lot_sizes, MIN_LOT_SIZE)
        self.costs = costs
        self.min_order_values = min_order_values
        self.exchange_minimums = np.zeros(instrument_count), np.zeros(instrument_count)
        """The smallest value and the smallest quantity of an order that each exchange accepts."""
        self.money_scale = journal.money_scale
        self.is_cash_instrument = is_cash_instrument
        self.journal = journal
        self.cash = kernels.to_minor_units(float(opening_cash), self.money_scale)
        self.quantities = np.zeros(instrument_count)
        self.market_values = np.zeros(instrument_count)
        """At the last mark."""
        self.invested_value = 0.0
        """The sum of `market_values`, plus net purchases since the last mark."""
        self.order_quantities = np.zeros(instrument_count)
        self.order_reasons = np.zeros(instrument_count, np.int64)
        self.order_days = np.full(instrument_count, MIN_DAY)
        self.conditions = OrderConditions(instrument_count)
        self.entries = PositionEntries(instrument_count, journal)
        self.exchange_rates = np.ones(instrument_count)
        """The value of each instrument's currency. Methods take prices in the book's currency."""
        self.untransferred_quantities = np.zeros(instrument_count)
        """The opening positions that have had no price yet."""
        self.unreported_cash_flow = 0.0
        """Deposits less withdrawals since the strategy's last decision."""
        self.uninvested_dividends = np.zeros(instrument_count)
        self.exposures = np.zeros(instrument_count)
        """The signed notional at the last close of the last span."""
        self.is_bankrupt = False
        self.is_overdrawn = False
        """True from a withdrawal that exceeds the cash until the cash is no longer negative."""
        self.last_day = MIN_DAY
        """The day of the last close."""
        self.liquidity_alert_flags = np.zeros(instrument_count)
        """1 while an alert is active that an order cannot fill in full."""
        self.size_alert_flags = np.zeros(instrument_count)
        """1 after an alert that one contract is larger than its target."""
        self._flows = DailyFlows()

    @property
    def equity(self) -> float:
        return self.cash + self.invested_value

    @property
    def cash_flow(self) -> float:
        """Today's deposits less withdrawals."""
        return self._flows.cash_flow

    @property
    def has_cancellable_order(self) -> Mask:
        """True for the open orders that a halt cancels: all except close-outs and sales for a withdrawal."""
        is_cancellable: Mask = (self.order_quantities != 0) & ~np.isin(
            self.order_reasons, _CLOSING_REASON_CODES
        )
        return is_cancellable

    def compute_weights(self, trades: Floats, prices: Floats) -> Floats:
        """Return the weights of the positions after `trades`."""
        return kernels.compute_weights(self.quantities, trades, prices, self.equity, self.money_scale)

    def accrue_interest(self, day_count: int, cash_rate: float, includes_short_proceeds: bool) -> None:
        """Book interest at `cash_rate` percent a year, and borrow cost, on the balances of the last close."""
        scale, balance = self.money_scale, self.cash
        short_value, borrow_cost = kernels.compute_short_balances(
            self.market_values, self.costs.borrow, day_count, scale
        )
        if balance > 0 and not includes_short_proceeds:
            # The lender of the shares holds their market value as collateral.
            balance = max(balance - short_value, 0)
        if cash_rate:
            interest_rate = float(compute_accrual(cash_rate / 100, day_count))
            self._flows.interest = kernels.to_minor_units(interest_rate * balance / scale, scale)
        self._flows.borrow = borrow_cost
        self.cash += self._flows.interest - borrow_cost

    def apply_split(
        self, index: int, ratio: float, ex_day: Day, entitled_quantity: float, price: float
    ) -> None:
        """Add the new shares of `entitled_quantity`, and rescale the open order.

        A remainder below one lot is sold at `price`, at no cost.
        """
        is_closing_order = self.order_quantities[index] == -self.quantities[index]
        quantity = np.round(self.quantities[index] + entitled_quantity * (ratio - 1), QUANTITY_DECIMALS)
        self.quantities[index] = quantity
        self.entries.apply_split(index, quantity)
        self.conditions.apply_split(index, ratio, ex_day)
        if self.lot_sizes[index] > MIN_LOT_SIZE:
            whole_quantity = self._truncate_to_lots(self.quantities)[index]
            self.trade_without_costs(
                index, np.round(whole_quantity - quantity, QUANTITY_DECIMALS), price, "split"
            )
        if not self.order_quantities[index]:
            return
        if is_closing_order:
            self.order_quantities[index] = -self.quantities[index]
        elif self.order_days[index] < ex_day:
            # An order placed on or after the ex-date was sized at the new price.
            self.order_quantities[index] = self._truncate_to_lots(self.order_quantities * ratio)[index]

    def pay_dividend(self, index: int, amount: float) -> None:
        """Book `amount`, in the instrument's currency. It is negative for a short position."""
        if payment := kernels.to_minor_units(amount * self.exchange_rates[index], self.money_scale):
            self._flows.dividends += payment
            self.cash += payment
            self.uninvested_dividends[index] += max(payment, 0)
            self.journal.record_dividend(index, payment)

    def close_delisted_position(self, index: int, price: float) -> None:
        """Cancel the open order, and settle the position at `price`, in the instrument's currency."""
        self.trade_without_costs(
            index, -self.quantities[index], price * self.exchange_rates[index], "delisting"
        )
        self.order_quantities[index] = self.uninvested_dividends[index] = 0
        self.conditions.clear_conditions(index)

    def trade_without_costs(self, index: int, quantity: float, price: float, reason: str) -> None:
        if not quantity:
            return
        self.quantities[index] = np.round(self.quantities[index] + quantity, QUANTITY_DECIMALS) + 0.0
        self.book_purchase(kernels.to_minor_units(quantity * price, self.money_scale))
        traded_price = price / self.exchange_rates[index]
        self.journal.record_fill(index, "", quantity, traded_price, 0, reason, self.journal.day)

    def reserve_capacity(self, index: int, capacities: Floats) -> float:
        """Return the part of a futures order that `capacities` allows, and deduct it from them."""
        if not (order_quantity := self.order_quantities[index]):
            return 0.0
        quantity = kernels.limit_to_capacity(
            order_quantity, self.order_reasons[index], capacities[index], self.lot_sizes[index]
        )
        capacities[index] -= abs(quantity)
        return quantity

    def drop_small_trades(self, trades: Floats, prices: Floats) -> Floats:
        """Zero, in place, the trades below the book's or the exchange's minimum, and return `trades`."""
        kernels.drop_small_trades(
            trades, self.quantities, prices, self.min_order_values, *self.exchange_minimums
        )
        return trades

    def replace_orders(self, is_replaced: Mask, trades: Floats, reasons: ReasonCodes) -> None:
        """Make `trades` the open orders of the instruments where `is_replaced` is true."""
        if np.count_nonzero(self.order_quantities):
            replacements = self.journal.replacements
            replacements.row_count = kernels.record_replaced_orders(
                self.journal.day,
                is_replaced,
                self.order_quantities,
                self.order_days,
                replacements.reserve_rows(len(trades)),
                replacements.row_count,
            )
        orders = self.journal.orders
        orders.row_count = kernels.replace_orders(
            self.journal.day,
            is_replaced,
            trades,
            reasons,
            self.order_quantities,
            self.order_reasons,
            self.order_days,
            orders.reserve_rows(len(trades)),
            orders.row_count,
        )

    def place_orders(self, is_replaced: Mask, trades: Floats, reason: str) -> None:
        """Like `replace_orders`, with one reason for every order."""
        self.replace_orders(is_replaced, trades, np.full(len(trades), ORDER_REASONS.index(reason)))

    def close_positions(self, is_selected: Mask, reason: str) -> None:
        """Place closing orders for the selected positions, unless their open orders already close them."""
        needs_order = is_selected & (self.quantities + self.order_quantities != 0)
        if needs_order.any():
            self.place_orders(needs_order, -self.quantities, reason)

    def cancel_orders(self) -> None:
        self.order_quantities[self.has_cancellable_order] = 0

    def reinvest_dividends(self, prices: Floats) -> None:
        """Order the lots that each long position's dividends pay for, where no other order is open."""
        budgets = np.where(self.quantities > 0, self.uninvested_dividends, 0)
        unit_costs = self.money_scale * prices * (1 + self.costs.per_trade)
        unit_costs += self.money_scale * self.costs.unit_fees
        min_fees = self.money_scale * self.costs.min_fees
        affordable_quantities = self._truncate_to_lots(np.maximum(budgets - min_fees, 0) / unit_costs)
        buys = np.where(self.order_quantities == 0, affordable_quantities, 0)
        self.drop_small_trades(buys, prices)
        self.place_orders(buys > 0, buys, "dividend")
        self.uninvested_dividends = np.floor(
            np.maximum(budgets - buys * unit_costs - min_fees * (buys > 0), 0)
        )

    def mark_to_market(self, prices: Floats) -> None:
        total = kernels.mark_to_market(
            self.market_values, self.quantities, prices, self.is_cash_instrument, self.money_scale
        )
        self._flows.price_moves += total - self.invested_value
        self.invested_value = total

    def apply_exchange_rates(self, rates: Floats, previous_rates: Floats) -> None:
        """Separate from today's price moves what the new `rates` add to the positions of the last close."""
        self.exchange_rates = rates
        gain = float(np.rint(self.market_values * (rates / previous_rates - 1)).sum())
        self._flows.currency_moves += gain
        self.invested_value += gain

    def book_cash_flow(self, amount: float) -> None:
        """Book a deposit, or a withdrawal if `amount` is negative. It is no part of the return."""
        self._flows.cash_flow += amount
        self.unreported_cash_flow += amount
        self.cash += amount

    def book_purchase(self, market_value: float) -> None:
        """Move `market_value` from cash to positions. It is negative for a sale."""
        self.cash -= market_value
        self.invested_value += market_value

    def book_flows(self, price_moves: float = 0, fees: float = 0, slippage: float = 0) -> None:
        """Apply these amounts to cash, and add them to the day's flows."""
        self._flows.price_moves += price_moves
        self._flows.fees += fees
        self._flows.slippage += slippage
        self.cash += price_moves - fees - slippage

    def record_close(self, day: Day) -> None:
        """Write the day's closing balances and flows to the journal, and reset the flows."""
        self.last_day = day
        self.journal.record_close(self.quantities.copy(), self.equity, self.cash, *astuple(self._flows))
        self._flows = DailyFlows()

    def _truncate_to_lots(self, quantities: Floats) -> Floats:
        return kernels.truncate_to_lots(quantities, self.lot_sizes)
