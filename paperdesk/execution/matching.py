"""Filling the open orders of cash instruments. Futures fill in `paperdesk.execution.futures`."""

import numpy as np

from paperdesk.execution import kernels
from paperdesk.execution.account import Account
from paperdesk.market.bars import Floats, Mask
from paperdesk.market.costs import Costs

_SELL, _BUY = -1, 1
_BISECTION_STEPS = 50


def fill_orders(account: Account, can_fill: Mask, prices: Floats, capacities: Floats, costs: Costs) -> None:
    """Fill open orders at `prices` where `can_fill` is true: sells first, then the buys that cash covers.

    A fill takes at most its instrument's entry of `capacities`, which it reduces. The rest stays open.
    """
    orders, is_cash_instrument = account.order_quantities, account.is_cash_instrument
    if not np.count_nonzero(orders):
        return
    selection = orders, account.order_reasons, can_fill, is_cash_instrument, capacities, account.lot_sizes
    if (sells := kernels.select_fillable_orders(*selection, _SELL)) is not None:
        _execute_trades(account, sells, prices, capacities, costs)
    if (buys := kernels.select_fillable_orders(*selection, _BUY)) is None:
        return
    funded_buys = _limit_buys_to_cash(account, buys, prices, costs)
    if funded_buys is buys:
        _execute_trades(account, buys, prices, capacities, costs)
        return
    if account.equity > 0:
        before, after = account.compute_weights(buys, prices), account.compute_weights(funded_buys, prices)
        account.journal.record_adjustments("cash", before, after)
    _execute_trades(account, funded_buys, prices, capacities, costs)
    kernels.cancel_unfunded_buys(orders, can_fill, is_cash_instrument)


def _limit_buys_to_cash(account: Account, buys: Floats, prices: Floats, costs: Costs) -> Floats:
    """Return `buys` itself if cash covers them, else all buys scaled by one fraction.

    A buy that covers a short position is never scaled, because it reduces risk.
    """
    pricing = prices, costs.terms, account.money_scale
    if kernels.compute_cash_required(buys, *pricing) <= account.cash:
        return buys
    covers, remainder_costs = kernels.split_covering_buys(buys, account.quantities, *pricing)
    budget = account.cash - kernels.compute_cash_required(covers, *pricing)
    remainder_cost = float(np.add.reduce(remainder_costs))
    if budget <= 0 or not remainder_cost:
        return covers
    # Each fill rounds twice to a minor unit, which can overdraw. The second attempt reserves that much.
    for reserve in (0, 2 * len(buys)):
        fraction = min(max((budget - reserve) / remainder_cost, 0.0), 1.0)
        scaled_buys = kernels.scale_buys(buys, covers, fraction, account.lot_sizes)
        if kernels.compute_cash_required(scaled_buys, *pricing) <= account.cash:
            break
    else:
        # Commissions are not proportional, so search for the largest fraction that the cash covers.
        scaled_buys, low, high = covers, 0.0, fraction
        for _ in range(_BISECTION_STEPS):
            fraction = (low + high) / 2
            candidate_buys = kernels.scale_buys(buys, covers, fraction, account.lot_sizes)
            if kernels.compute_cash_required(candidate_buys, *pricing) <= account.cash:
                scaled_buys, low = candidate_buys, fraction
            else:
                high = fraction
    return np.maximum(account.drop_small_trades(scaled_buys, prices), covers)


def _execute_trades(
    account: Account, trades: Floats, prices: Floats, capacities: Floats, costs: Costs
) -> None:
    fills = account.journal.fills
    fills.row_count, market_value, fees, slippage = kernels.execute_trades(
        account.journal.day,
        trades,
        prices,
        account.exchange_rates,
        costs.terms,
        account.money_scale,
        capacities,
        account.quantities,
        account.order_quantities,
        account.order_reasons,
        account.order_days,
        fills.reserve_rows(len(trades)),
        fills.row_count,
    )
    account.book_purchase(market_value)
    account.book_flows(fees=fees, slippage=slippage)
