"""Money and shares that enter or leave an account: opening positions, deposits and withdrawals."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from paperdesk.execution import kernels
from paperdesk.execution.account import Account
from paperdesk.market.bars import Floats, Mask
from paperdesk.market.calendar import MIN_DAY, Day, to_date
from paperdesk.market.orders import ORDER_REASONS

DepositPeriod = Literal["week", "month", "quarter", "year"]

_REBALANCE_CODE = ORDER_REASONS.index("rebalance")
_WITHDRAWAL_CODE = ORDER_REASONS.index("withdrawal")
_BISECTION_STEPS = 60
# An overdraft below this fraction of the positions is paid by one sale, to avoid a commission on each.
_SINGLE_SALE_FRACTION = 0.01


class FundingPlan(NamedTuple):
    """Amounts are in the book's currency, and a negative amount is a withdrawal."""

    opening_quantities: Floats | None = None
    deposit: float = 0
    """It is booked on the book's first day of each later `deposit_period`."""
    deposit_period: DepositPeriod = "month"
    transfers: Sequence[tuple[Day, float]] = ()
    """The amounts that commands gave, each with the first day on which it may be booked."""


def book_transfers(account: Account, plan: FundingPlan, day: Day) -> None:
    """Book the deposits and withdrawals that are due. One that would take all the equity is refused."""
    amounts = [amount for first_day, amount in plan.transfers if account.last_day < first_day <= day]
    if plan.deposit and account.last_day != MIN_DAY:
        is_new_period = _get_period(day, plan.deposit_period) != _get_period(
            account.last_day, plan.deposit_period
        )
        amounts += [plan.deposit] if is_new_period else []
    for amount in amounts:
        minor_units = kernels.to_minor_units(float(amount), account.money_scale)
        if account.is_bankrupt:
            account.journal.add_alert("transfer", f"it is bankrupt, so {amount:,.10g} is not booked")
        elif minor_units < 0 and -minor_units >= account.equity:
            equity = account.equity / account.money_scale
            message = f"a withdrawal of {-amount:,.10g} is not booked, because equity is {equity:,.10g}"
            account.journal.add_alert("transfer", message)
        else:
            account.book_cash_flow(minor_units)
            account.is_overdrawn |= bool(minor_units < 0 and account.cash < 0)


def transfer_opening_positions(account: Account, is_priced: Mask, closes: Floats) -> None:
    """Add each opening position that has a price, as a deposit of its value and a purchase without costs."""
    for index in np.flatnonzero((account.untransferred_quantities != 0) & is_priced).tolist():
        quantity = float(account.untransferred_quantities[index])
        account.untransferred_quantities[index] = 0
        account.book_cash_flow(kernels.to_minor_units(quantity * closes[index], account.money_scale))
        account.trade_without_costs(index, quantity, closes[index], "opening")
        # A trailing stop must ignore the high before this close.
        account.entries.record_trigger(index, precedes_best_price=False)


def deduct_overdraft(account: Account, weights: Floats) -> Floats:
    """Return `weights` after the proportional sale of long positions that would repay the overdraft."""
    if not account.is_overdrawn:
        return weights
    long_value = np.maximum(account.market_values, 0).sum()
    remaining_fraction = max(1 + account.cash / long_value, 0) if long_value else 1
    return np.where(account.market_values > 0, weights * remaining_fraction, weights)


def add_withdrawal_sales(
    account: Account, is_replaced: Mask, trades: Floats, reasons: kernels.ReasonCodes, prices: Floats
) -> tuple[Mask, Floats, kernels.ReasonCodes]:
    """Return the arguments of `Account.replace_orders`, extended by the sales that repay the overdraft.

    Market sales that are already ordered count first. Buys are ignored, because they fill only out of cash,
    except those that cover a short position.
    """
    quantities, conditions = account.quantities, account.conditions
    orders = np.where(is_replaced, trades, account.order_quantities)
    order_reasons = np.where(is_replaced, reasons, account.order_reasons)
    has_entry_level = ~(np.isnan(conditions.limits) & np.isnan(conditions.entry_stops))
    is_market_order = account.is_cash_instrument & ~(has_entry_level & (order_reasons == _REBALANCE_CODE))
    certain_trades = np.where(is_market_order, np.minimum(orders, np.maximum(-quantities, 0)), 0)
    sales = _size_sales(account, certain_trades, prices)
    is_sold = sales > 0
    return (
        is_replaced | is_sold,
        np.where(is_sold, np.round(certain_trades - sales, kernels.QUANTITY_DECIMALS), trades),
        np.where(is_sold, _WITHDRAWAL_CODE, reasons),
    )


def _size_sales(account: Account, certain_trades: Floats, prices: Floats) -> Floats:
    """Return the smallest quantities to sell, beyond `certain_trades`, that leave no negative cash."""

    def compute_shortfall(sales: Floats) -> float:
        trades, terms = certain_trades - sales, account.costs.terms
        return kernels.compute_cash_required(trades, prices, terms, account.money_scale) - account.cash

    no_sales = np.zeros(len(prices))
    if (shortfall := compute_shortfall(no_sales)) <= 0:
        return no_sales
    available = np.maximum(account.quantities + certain_trades, 0) * account.is_cash_instrument
    values = available * prices * account.money_scale
    largest_position = np.where(np.arange(len(values)) == values.argmax(), available, 0)
    if shortfall < _SINGLE_SALE_FRACTION * values.sum() and compute_shortfall(largest_position) <= 0:
        available = largest_position
    min_values, min_quantities = account.exchange_minimums
    min_sales = np.maximum(np.divide(min_values, prices, no_sales.copy(), where=prices > 0), min_quantities)

    # Lots and minimum commissions make the proceeds a step function of the fraction that is sold.
    sales, low, high = available, 0.0, 1.0
    for _ in range(_BISECTION_STEPS):
        fraction = (low + high) / 2
        lot_counts = np.ceil(np.maximum(fraction * available, min_sales) / account.lot_sizes)
        candidate_sales = np.minimum(lot_counts * account.lot_sizes, available)
        if compute_shortfall(candidate_sales) <= 0:
            sales, high = candidate_sales, fraction
        else:
            low = fraction
    return sales


def _get_period(day: Day, period: DepositPeriod) -> tuple[int, ...]:
    date = to_date(day)
    if period == "week":
        return date.isocalendar()[:2]
    month_count = {"month": 1, "quarter": 3, "year": 12}[period]
    return date.year, (date.month - 1) // month_count
