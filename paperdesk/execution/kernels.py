"""The broker's arithmetic, compiled with Numba. Each day depends on the last, so days cannot be batched.

Arrays have one entry for each instrument, and money is in minor units, of which one currency unit has
`scale`. `fastmath` is off, so that every processor rounds alike. A kernel that produces rows writes them to a
record array from `row_count` on, and returns the new row count.

Numba invalidates its cache only when this file changes. Touch it after changing `to_minor_units`,
`compute_accrual` or `ORDER_REASONS`.
"""

from collections.abc import Callable
from typing import cast

import numpy as np
from numpy.typing import NDArray

from paperdesk.jit import create_jit_decorator
from paperdesk.market import costs, currencies
from paperdesk.market.bars import Floats, Mask
from paperdesk.market.calendar import Day, Days
from paperdesk.market.orders import ORDER_REASONS

ReasonCodes = NDArray[np.int64]
"""Indices into `ORDER_REASONS`."""
Records = NDArray[np.void]

QUANTITY_DECIMALS = 8
"""The precision of quantities. It also gives the lot size of an instrument that trades in fractions."""
WEIGHT_TOLERANCE = 1e-6
"""Weights that differ by less than this are equal."""

FORCED_REASON_CODES = tuple(map(ORDER_REASONS.index, ("removed", "bankrupt", "delisting")))
"""The orders that close a position regardless of volume."""

_FEE, _SLIPPAGE, _FEE_PER_UNIT, _FEE_MIN = range(4)

jit = create_jit_decorator(error_model="numpy")
to_minor_units = cast(Callable[[float, float], float], jit(currencies.to_minor_units))
_compute_accrual = cast(Callable[[float, int], float], jit(costs.compute_accrual))


@jit
def _round_quantity(quantity: float) -> float:
    return float(np.rint(quantity * 10.0**QUANTITY_DECIMALS) / 10.0**QUANTITY_DECIMALS)


@jit
def _truncate_to_lot(quantity: float, lot_size: float) -> float:
    """Round toward zero. The small excess keeps a quantity that is whole apart from floating-point error."""
    lot_count = np.trunc(quantity / lot_size * (1 + 2e-15) + np.copysign(1e-7, quantity))
    return _round_quantity(lot_count * lot_size)


@jit
def truncate_to_lots(quantities: Floats, lot_sizes: Floats) -> Floats:
    truncated = np.empty(len(lot_sizes))
    for index in range(len(lot_sizes)):
        truncated[index] = _truncate_to_lot(quantities[index], lot_sizes[index])
    return truncated


@jit
def compute_short_balances(
    market_values: Floats, borrow_rates: Floats, day_count: int, scale: float
) -> tuple[float, float]:
    """Return the absolute market value of the short positions, and the cost of borrowing them."""
    short_value = cost = 0.0
    for index in range(len(market_values)):
        if market_values[index] < 0:
            cost += to_minor_units(
                _compute_accrual(borrow_rates[index], day_count) * (-market_values[index] / scale), scale
            )
            short_value -= market_values[index]
    return short_value, cost


@jit
def mark_to_market(
    market_values: Floats, quantities: Floats, prices: Floats, is_cash_instrument: Mask, scale: float
) -> float:
    """Update `market_values` in place and return their sum. Futures have no market value."""
    total = 0.0
    for index in range(len(market_values)):
        value = to_minor_units(quantities[index] * prices[index], scale) if is_cash_instrument[index] else 0.0
        market_values[index] = value
        total += value
    return total


@jit
def compute_weights(
    quantities: Floats, trades: Floats, prices: Floats, equity: float, scale: float
) -> Floats:
    """Return the weights of the positions after `trades` are added to `quantities`."""
    weights = np.empty(len(prices))
    for index in range(len(prices)):
        weights[index] = (quantities[index] + trades[index]) * (scale * prices[index] / equity)
    return weights


@jit
def size_orders(
    weights: Floats,
    is_in_band: Mask,
    quantities: Floats,
    prices: Floats,
    lot_sizes: Floats,
    equity: float,
    scale: float,
) -> Floats:
    """Return the trades, in whole lots, that reach `weights`. They are zero where `is_in_band` is true."""
    trades = np.zeros(len(quantities))
    for index in range(len(quantities)):
        if not is_in_band[index]:
            target_quantity = weights[index] / (scale * prices[index] / equity)
            target_quantity = _truncate_to_lot(target_quantity, lot_sizes[index])
            trades[index] = _round_quantity(target_quantity - quantities[index])
    return trades


@jit
def replace_orders(
    day: Day,
    is_replaced: Mask,
    trades: Floats,
    reasons: ReasonCodes,
    order_quantities: Floats,
    order_reasons: ReasonCodes,
    order_days: Days,
    rows: Records,
    row_count: int,
) -> int:
    """Overwrite the three `order_` arrays where `is_replaced` is true, and record each nonzero order."""
    for index in range(len(trades)):
        if is_replaced[index]:
            order_quantities[index] = trades[index]
            order_reasons[index] = reasons[index]
            order_days[index] = day
            if trades[index]:
                order = rows[row_count]
                order["day"] = day
                order["instrument_index"] = index
                order["quantity"] = trades[index]
                order["reason"] = reasons[index]
                row_count += 1
    return row_count


@jit
def record_replaced_orders(
    day: Day, is_replaced: Mask, order_quantities: Floats, order_days: Days, rows: Records, row_count: int
) -> int:
    """Record each open order where `is_replaced` is true."""
    for index in range(len(order_quantities)):
        if is_replaced[index] and order_quantities[index]:
            replacement = rows[row_count]
            replacement["day"] = day
            replacement["instrument_index"] = index
            replacement["decided"] = order_days[index]
            row_count += 1
    return row_count


@jit
def drop_small_trades(
    trades: Floats,
    quantities: Floats,
    prices: Floats,
    min_values: Floats,
    exchange_min_values: Floats,
    exchange_min_quantities: Floats,
) -> None:
    """Zero each trade below a minimum. One that closes its position is exempt from `min_values` only."""
    for index in range(len(trades)):
        size = abs(trades[index])
        value = size * prices[index]
        is_dust = value < min_values[index] and trades[index] != -quantities[index]
        if is_dust or value < exchange_min_values[index] or size < exchange_min_quantities[index]:
            trades[index] = 0


@jit
def limit_to_capacity(order_quantity: float, reason: int, capacity: float, lot_size: float) -> float:
    """Return the part of an order that a bar with `capacity` units left can fill."""
    if abs(order_quantity) <= capacity or reason in FORCED_REASON_CODES:
        return order_quantity
    return float(np.sign(order_quantity)) * _truncate_to_lot(max(capacity, 0.0), lot_size)


@jit
def select_fillable_orders(
    order_quantities: Floats,
    order_reasons: ReasonCodes,
    can_fill: Mask,
    is_cash_instrument: Mask,
    capacities: Floats,
    lot_sizes: Floats,
    side: int,
) -> Floats | None:
    """Return the quantities of the buys (`side` 1) or sells (`side` -1) that can fill, or None."""
    trades, has_trades = np.zeros(len(order_quantities)), False
    for index in range(len(order_quantities)):
        if can_fill[index] and is_cash_instrument[index] and order_quantities[index] * side > 0:
            trades[index] = limit_to_capacity(
                order_quantities[index], order_reasons[index], capacities[index], lot_sizes[index]
            )
            has_trades = True
    return trades if has_trades else None


@jit
def update_liquidity_alerts(
    order_quantities: Floats,
    has_bar: Mask,
    can_fill: Mask,
    capacities: Floats,
    lot_sizes: Floats,
    alert_flags: Floats,
) -> NDArray[np.int64] | None:
    """Update `alert_flags` in place and return the changed indices, or None.

    A flag is 1 if the instrument's last bar left an order open because of a halt or the volume cap.
    """
    changed_indices, change_count = np.empty(len(alert_flags), np.int64), 0
    for index in range(len(alert_flags)):
        is_exhausted = not can_fill[index] or capacities[index] < lot_sizes[index]
        flag = 1.0 if order_quantities[index] != 0 and is_exhausted else 0.0
        if flag != alert_flags[index] and (has_bar[index] or order_quantities[index] == 0):
            alert_flags[index] = flag
            changed_indices[change_count] = index
            change_count += 1
    return changed_indices[:change_count] if change_count else None


@jit
def cancel_unfunded_buys(order_quantities: Floats, can_fill: Mask, is_cash_instrument: Mask) -> None:
    """Cancel the unfilled rest of today's buys, unless an open sell order could still pay for it."""
    for index in range(len(order_quantities)):
        if is_cash_instrument[index] and order_quantities[index] < 0:
            return
    for index in range(len(order_quantities)):
        if can_fill[index] and is_cash_instrument[index]:
            order_quantities[index] = 0


@jit
def compute_fill_cost(
    price: float, quantity: float, unit_count: float, cost_terms: Floats, index: int, scale: float
) -> tuple[float, float, float]:
    """Return the fill price after slippage, the signed notional at that price, and the fee.

    `quantity` multiplies the price, and `unit_count` counts the shares or contracts. `cost_terms` is
    `Costs.terms`.
    """
    fill_price = price * (1 + np.sign(quantity * price) * cost_terms[index, _SLIPPAGE])
    notional = quantity * fill_price
    fee = abs(notional) * cost_terms[index, _FEE] + abs(unit_count) * cost_terms[index, _FEE_PER_UNIT]
    if unit_count:
        fee = max(fee, cost_terms[index, _FEE_MIN])
    return fill_price, to_minor_units(notional, scale), to_minor_units(fee, scale)


@jit
def compute_cash_required(trades: Floats, prices: Floats, cost_terms: Floats, scale: float) -> float:
    total = 0.0
    for index in range(len(prices)):
        _, notional, fee = compute_fill_cost(
            prices[index], trades[index], trades[index], cost_terms, index, scale
        )
        total += notional + fee
    return total


@jit
def split_covering_buys(
    buys: Floats, quantities: Floats, prices: Floats, cost_terms: Floats, scale: float
) -> tuple[Floats, Floats]:
    """Return the part of each buy that covers a short position, and the proportional cost of the rest."""
    covers, remainder_costs = np.empty(len(buys)), np.empty(len(buys))
    for index in range(len(buys)):
        covers[index] = min(buys[index], max(-quantities[index], 0.0))
        remainder = buys[index] - covers[index]
        fill_price, _, _ = compute_fill_cost(prices[index], remainder, remainder, cost_terms, index, scale)
        remainder_costs[index] = remainder * (scale * fill_price * (1 + cost_terms[index, _FEE]))
    return covers, remainder_costs


@jit
def scale_buys(buys: Floats, covers: Floats, fraction: float, lot_sizes: Floats) -> Floats:
    """Return `covers` plus `fraction` of the rest of each buy, in whole lots."""
    scaled = np.empty(len(lot_sizes))
    for index in range(len(lot_sizes)):
        remainder = _truncate_to_lot((buys[index] - covers[index]) * fraction, lot_sizes[index])
        scaled[index] = _round_quantity(covers[index] + remainder)
    return scaled


@jit
def execute_trades(
    day: Day,
    trades: Floats,
    prices: Floats,
    exchange_rates: Floats,
    cost_terms: Floats,
    scale: float,
    capacities: Floats,
    quantities: Floats,
    order_quantities: Floats,
    order_reasons: ReasonCodes,
    order_days: Days,
    rows: Records,
    row_count: int,
) -> tuple[int, float, float, float]:
    """Move `trades` from `order_quantities` to `quantities`, deduct them from `capacities`, and record them.

    Return the new row count, and the total market value, fees and slippage of the fills.
    """
    total_value = total_fees = total_slippage = 0.0
    for index in range(len(trades)):
        quantities[index] = _round_quantity(quantities[index] + trades[index])
        order_quantities[index] = _round_quantity(order_quantities[index] - trades[index])
        if trades[index]:
            fill_price, notional, fee = compute_fill_cost(
                prices[index], trades[index], trades[index], cost_terms, index, scale
            )
            market_value = to_minor_units(trades[index] * prices[index], scale)
            capacities[index] -= abs(trades[index])
            total_value += market_value
            total_fees += fee
            total_slippage = total_slippage + notional - market_value
            fill = rows[row_count]
            fill["day"] = day
            fill["instrument_index"] = index
            fill["contract"] = 0
            fill["quantity"] = trades[index]
            fill["price"] = fill_price / exchange_rates[index]
            fill["fee"] = fee
            fill["reason"] = order_reasons[index]
            fill["decided"] = order_days[index]
            row_count += 1
    return row_count, total_value, total_fees, total_slippage


@jit
def apply_trade_to_entry(
    day: Day, index: int, trade: float, price: float, quantities: Floats, prices: Floats, days: Floats
) -> None:
    """Add `trade` to `quantities`, and update the position's average entry price and its entry day."""
    old_quantity = quantities[index]
    quantities[index] = quantity = _round_quantity(old_quantity + trade)
    if not quantity:
        prices[index] = days[index] = np.nan
    elif old_quantity * quantity <= 0:
        prices[index] = price
        days[index] = day
    elif trade * old_quantity > 0:
        prices[index] += (price - prices[index]) * trade / quantity


@jit
def apply_fills_to_entries(fills: Records, quantities: Floats, prices: Floats, days: Floats) -> None:
    """Call `apply_trade_to_entry` for each fill that has no contract."""
    for fill in fills:
        if not fill["contract"]:
            index = fill["instrument_index"]
            apply_trade_to_entry(
                fill["day"], index, fill["quantity"], fill["price"], quantities, prices, days
            )


@jit
def compute_variation_margin(
    quantity: float, point_values: Floats, previous_prices: Floats, prices: Floats, scale: float
) -> float:
    """Return the gain over all legs. Each notional is rounded alone, so daily gains sum to the whole move."""
    gain = 0.0
    for leg in range(len(point_values)):
        points = quantity * point_values[leg]
        gain += to_minor_units(points * prices[leg], scale) - to_minor_units(
            points * previous_prices[leg], scale
        )
    return gain


@jit
def record_adjustments(
    day: Day, reason: int, before: Floats, after: Floats, rows: Records, row_count: int
) -> int:
    """Record each weight that differs between `before` and `after`."""
    for index in range(len(before)):
        if abs(before[index] - after[index]) >= WEIGHT_TOLERANCE:
            adjustment = rows[row_count]
            adjustment["day"] = day
            adjustment["instrument_index"] = index
            adjustment["reason"] = reason
            adjustment["before"] = before[index]
            adjustment["after"] = after[index]
            row_count += 1
    return row_count
