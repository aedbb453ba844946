"""A book's position in one future or spread: daily settlement, fills on every leg, and rolls."""

import math

import numpy as np

from paperdesk.execution import kernels
from paperdesk.execution.account import Account
from paperdesk.market.bars import Bars, Floats
from paperdesk.market.calendar import Day
from paperdesk.market.contracts import Product, step_month
from paperdesk.market.costs import Costs
from paperdesk.market.open_orders import ROLL_REASONS, plan_futures_trades
from paperdesk.market.orders import ORDER_REASONS

_FOREIGN_MONEY_SCALE = 100.0


class FuturesPosition:
    """The account counts units of the instrument, and the instrument's bars name the contracts.

    A roll is therefore not an order, and neither a new target nor a halt can cancel it. `row` is an index
    into `bars`, whose columns `paperdesk.market.rolls` describes.
    """

    def __init__(
        self, index: int, product: Product, bars: Bars, account: Account, fills_at_open: bool
    ) -> None:
        self.index = index
        self.fills_at_open = fills_at_open
        self.product = product
        self._bars = bars
        self._account = account
        self._point_values = np.array(product.point_values, dtype=float)
        self._quote_factors = np.array(product.quote_factors)

    def process_bar(self, row: int, fill_quantity: float) -> None:
        """Settle the overnight position, roll it if the bar does, and fill `fill_quantity` of the order."""
        bars, account = self._bars, self._account
        quantity = self._quantity
        if gap := self.get_roll_gap(row):
            account.conditions.shift_levels(self.index, gap)
            account.entries.prices[self.index] += gap
        if not (quantity or self._order_quantity):
            return
        old_prices, new_prices = self._get_fill_prices(row)
        self._settle_variation(quantity, bars["new_close"][row - 1], old_prices)

        old_month, new_month, decided = bars["month"][row - 1], bars["month"][row], int(bars.days[row - 1])
        if bars["estimated"][row] > bars["estimated"][row - 1]:
            label = self.product.format_label(new_month if math.isnan(old_month) else old_month)
            self._add_alert(
                "estimated", f"the source has no prices of {label} from this day; they are estimated"
            )
        if math.isnan(new_month) and quantity and not math.isnan(bars["target_month"][row - 1]):
            self._add_exit_alert(old_month, "is closed before expiry")
        order_reason = ORDER_REASONS[account.order_reasons[self.index]]
        trades = plan_futures_trades(quantity, fill_quantity, order_reason, old_month, new_month)
        for month, units, reason in trades:
            prices = new_prices if month == new_month else old_prices
            if reason in ROLL_REASONS:
                self._trade_legs(month, units, prices, reason, decided, account.costs)
            else:
                self._fill_order(month, units, prices, account.costs)
        if math.isnan(new_month):
            account.entries.add_trade(self.index, -account.entries.quantities[self.index], math.nan)
            account.order_quantities[self.index] = 0
        else:
            self._settle_variation(self._quantity, new_prices, bars["new_close"][row])

    def fill_at_close(self, row: int, fill_quantity: float) -> None:
        if not math.isnan(month := self._bars["month"][row]):
            self._fill_order(month, fill_quantity, self._bars["new_close"][row], self._account.costs)

    def fill_at_quote(self, row: int, fill_quantity: float, quote: float, costs: Costs) -> None:
        """Fill within a bar that `process_bar` has settled. A spread's other legs fill at their closes."""
        if math.isnan(month := self._bars["month"][row]):
            return
        closes = self._bars["new_close"][row]
        prices = closes.copy()
        prices[0] = (quote - self._quote_factors[1:] @ closes[1:]) / self._quote_factors[0]
        self._fill_order(month, fill_quantity, prices, costs)
        self._settle_variation(fill_quantity, prices, closes)

    def get_roll_gap(self, row: int) -> float:
        """Return the new contract's quote less the old one's if the bar rolls, and 0 otherwise."""
        months = self._bars["month"]
        if not (row and abs(months[row] - months[row - 1]) > 0):
            return 0.0
        old_prices, new_prices = self._get_fill_prices(row)
        return float(self._quote_factors @ (new_prices - old_prices))

    def compute_closing_gaps(self, rows: slice) -> Floats:
        """Return for each of `rows` the gap at the close between the contracts after and before the bar."""
        differences = self._bars["new_close"][rows] - self._bars["old_close"][rows]
        gaps: Floats = np.nan_to_num(differences @ self._quote_factors)
        return gaps

    def get_closing_quote(self, row: int) -> float:
        return float(self._quote_factors @ self._bars["new_close"][row])

    def announce_roll(self, row: int) -> None:
        """Add an alert on the day that a roll or an exit is decided. It fills on the next bar."""
        months, target_months = self._bars["month"], self._bars["target_month"]
        month, target_month = months[row], target_months[row]
        if not self._quantity or target_month == month:
            return
        if row and months[row - 1] == month and target_months[row - 1] == target_month:
            return  # Announced on an earlier day; the next contract had no bar today.
        if math.isnan(target_month):
            self._add_exit_alert(month, "is closed on its next bar, unless a price arrives")
        else:
            old_label, new_label = map(self.product.format_label, (month, target_month))
            self._add_alert("roll", f"rolls from {old_label} to {new_label} on its next bar")

    def warn_contract_too_large(self, lot_notional: float, target_notional: float) -> None:
        """Add an alert, once for each instrument, that the target rounds down to no contracts."""
        if self._account.size_alert_flags[self.index]:
            return
        self._account.size_alert_flags[self.index] = 1
        micro_roots = [leg.spec.micro for leg in self.product.legs]
        remedy = "add cash"
        if all(micro_roots):
            remedy = f"use the micro contract {'/'.join(map(str, micro_roots))}, or more cash"
        cause = f"one contract is worth {lot_notional:,.0f} and its slot is {target_notional:,.0f}"
        self._add_alert("too-large", f"{cause}, so none is held; {remedy}")

    def record_position(self, row: int) -> None:
        if quantity := self._quantity:
            contracts = self.product.get_contracts(int(self._bars["month"][row]))
            prices = self._bars["new_close"][row].tolist()
            for leg, contract, price in zip(self.product.legs, contracts, prices, strict=True):
                self._account.journal.record_futures_position(
                    self.index, contract, quantity * leg.ratio, price
                )

    @property
    def _quantity(self) -> float:
        return float(self._account.quantities[self.index])

    @property
    def _order_quantity(self) -> float:
        return float(self._account.order_quantities[self.index])

    def _get_fill_prices(self, row: int) -> tuple[Floats, Floats]:
        """Return the prices by leg of the month held overnight, and of the month held at the close."""
        old_prices, new_prices = self._bars["old_open"][row], self._bars["new_open"][row]
        if not self.fills_at_open or math.isnan(sum(old_prices.tolist() + new_prices.tolist())):
            return self._bars["old_close"][row], self._bars["new_close"][row]
        return old_prices, new_prices

    def _settle_variation(self, quantity: float, previous_prices: Floats, prices: Floats) -> None:
        """The gain arises in the contract's currency, and is converted at today's rate."""
        scale, rate = self._account.money_scale, self._account.exchange_rates[self.index]
        settlement_scale = scale if rate == 1 else _FOREIGN_MONEY_SCALE
        gain = kernels.compute_variation_margin(
            quantity, self._point_values, previous_prices, prices, settlement_scale
        )
        if rate != 1:
            gain = kernels.to_minor_units(gain / settlement_scale * rate, scale)
        self._account.book_flows(price_moves=gain)

    def _fill_order(self, month: float, quantity: float, prices: Floats, costs: Costs) -> None:
        if not quantity:
            return
        account, index = self._account, self.index
        account.order_quantities[index] -= quantity
        reason = ORDER_REASONS[account.order_reasons[index]]
        fill_prices = self._trade_legs(month, quantity, prices, reason, account.order_days[index], costs)
        account.entries.add_trade(index, quantity, float(self._quote_factors @ fill_prices))

    def _trade_legs(
        self, month: float, quantity: float, prices: Floats, reason: str, decided: Day, costs: Costs
    ) -> list[float]:
        """Return each leg's fill price."""
        if not quantity:
            return []
        account, index, scale = self._account, self.index, self._account.money_scale
        account.quantities[index] += quantity
        contracts = self.product.get_contracts(int(month))
        leg_points = (quantity * self._point_values * account.exchange_rates[index]).tolist()
        fill_prices = []
        for leg, contract, points, price in zip(
            self.product.legs, contracts, leg_points, prices.tolist(), strict=True
        ):
            contract_count = quantity * leg.ratio
            fill_price, notional, fee = kernels.compute_fill_cost(
                price, points, contract_count, costs.terms, index, scale
            )
            account.book_flows(fees=fee, slippage=notional - kernels.to_minor_units(points * price, scale))
            account.journal.record_fill(index, contract, contract_count, fill_price, fee, reason, decided)
            fill_prices.append(fill_price)
        return fill_prices

    def _add_exit_alert(self, month: float, consequence: str) -> None:
        next_label = self.product.format_label(step_month(int(month), self.product.cycle))
        label = self.product.format_label(month)
        self._add_alert("no-next-contract", f"{next_label} has no price, so {label} {consequence}")

    def _add_alert(self, kind: str, message: str) -> None:
        self._account.journal.add_alert(kind, message, self.index)
