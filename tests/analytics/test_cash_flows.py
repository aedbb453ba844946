"""Time-weighted and money-weighted returns, checked against worked calculations and SciPy."""

import numpy as np
import pytest
from scipy.optimize import brentq

from paperdesk.analytics.equity import EquityCurve
from paperdesk.analytics.performance import compute_performance
from paperdesk.market.bars import Bars
from paperdesk.market.calendar import DAYS_PER_YEAR


def build_curve(days, equity, cash_flows, opening_cash):
    names = ("price_moves", "currency_moves", "dividends", "borrow", "fees", "slippage")
    columns = dict.fromkeys(names, np.ones(len(days)))
    columns |= {"equity": np.array(equity, float), "cash_flow": np.array(cash_flows, float)}
    return EquityCurve.from_daily_equity(Bars(np.array(days), columns), opening_cash)


def test_returns_match_worked_calculation():
    # 1,000 gains 50%, receives 1,500 and loses 20%. One period's growth g solves 1000 g^2 + 1500 g = 2400.
    performance = compute_performance(build_curve([0, 365, 730], [1000, 3000, 2400], [0, 1500, 0], 1000))
    assert (performance.total_return, performance.max_drawdown) == pytest.approx((0.2, 0.2))
    growth = (-1.5 + (1.5**2 + 4 * 2.4) ** 0.5) / 2
    assert performance.money_weighted_return == pytest.approx(growth ** (DAYS_PER_YEAR / 365) - 1)


@pytest.mark.parametrize("seed", range(5))
def test_returns_match_daily_loop_and_scipy(seed):
    generator = np.random.default_rng(seed)
    days = np.arange(0, 3650, 7)
    returns = generator.normal(0.001, 0.02, len(days))
    cash_flows = generator.uniform(-100, 300, len(days))
    equity = [(10_000 + cash_flows[0]) * (1 + returns[0])]
    for period_return, cash_flow in zip(returns[1:], cash_flows[1:], strict=True):
        equity.append(equity[-1] * (1 + period_return) + cash_flow)
    curve = build_curve(days, equity, cash_flows, 10_000)

    def compute_present_value(rate):
        discounts = (1 + rate) ** (-days / DAYS_PER_YEAR)
        return equity[-1] * discounts[-1] - 10_000 - cash_flows @ discounts

    assert curve.compute_total_returns() == pytest.approx(np.cumprod(1 + returns) - 1)
    assert curve.compute_money_weighted_return() == pytest.approx(brentq(compute_present_value, -0.9, 9))
    unfunded_curve = EquityCurve(days, curve.return_index[1:], curve.opening_equity)
    assert unfunded_curve.compute_money_weighted_return() is None
    assert unfunded_curve.apply_cash_flows(curve.cash_flows).equity == pytest.approx(equity)


def test_returns_start_at_first_price_of_opening_position():
    curve = build_curve([0, 1, 2], [0, 1000, 1100], [0, 1000, 0], 0)
    assert curve.compute_total_returns() == pytest.approx([0, 0, 0.1])
