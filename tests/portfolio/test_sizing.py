"""Risk-balanced weights, on prices whose volatilities and trends are known."""

import numpy as np
import pandas as pd
import pytest

from paperdesk.market.calendar import MIN_DAY, Span
from paperdesk.market.costs import Costs
from paperdesk.market.data import MarketData, Panel
from paperdesk.portfolio.sizing import compute_risk_balanced_weights
from paperdesk.portfolio.strategies.reversion import Olmar
from paperdesk.portfolio.view import TradingParameters, View, ViewData
from tests.helpers import to_bars

DAYS = pd.date_range("2019-01-01", periods=500)


def generate_alternating_bars(volatility, drift=0.0, days=DAYS):
    returns = volatility * (-1) ** np.arange(len(days)) + drift
    return to_bars(pd.DataFrame({"close": 100 * np.exp(np.cumsum(returns))}, days))


def create_view(*histories, rolls=0):
    bars_by_name = dict(zip("ABC", histories, strict=False))
    panel = Panel(MarketData(bars_by_name, {}, histories[0]), list(bars_by_name), Span(MIN_DAY, 99_999))
    costs = Costs(np.full(len(bars_by_name), 0.001), *np.zeros((2, len(bars_by_name))))
    trading_parameters = TradingParameters(tuple(bars_by_name), costs, "next", rolls_per_year=np.array(rolls))
    return View(ViewData(panel, trading_parameters, (), {}), len(panel.days) - 1, {})


def test_weights_equalize_risk_and_meet_volatility_target():
    view = create_view(generate_alternating_bars(0.01), generate_alternating_bars(0.03))
    assert compute_risk_balanced_weights(view, 20, None, None, 0) == pytest.approx([0.75, 0.25])
    weights = compute_risk_balanced_weights(view, 20, 0.1, None, 0)
    assert weights @ [0.01, 0.03] * 365.25**0.5 == pytest.approx(0.1)
    assert compute_risk_balanced_weights(view, 20, 5, None, 0) == pytest.approx([0.75, 0.25])


def test_roll_cost_budget_scales_only_futures():
    view = create_view(generate_alternating_bars(0.01), generate_alternating_bars(0.01), rolls=[0, 12])
    assert compute_risk_balanced_weights(view, 20, None, 0.006, 0) == pytest.approx([0.5, 0.25])


@pytest.mark.parametrize(("falling_days", "expected"), [(0, 1), (60, 2 / 3), (120, 1 / 3), (300, 0)])
def test_weight_loses_one_third_per_adverse_trend_period(falling_days, expected):
    drift = np.where(np.arange(500) < 500 - falling_days, 0.002, -0.002)
    view = create_view(generate_alternating_bars(0.001, drift))
    assert compute_risk_balanced_weights(view, 20, None, None, 1) == pytest.approx([expected])
    short = compute_risk_balanced_weights(view, 20, None, None, 1, np.array([-0.5]))
    assert short == pytest.approx([-0.5 * (1 - expected)])


def test_volatility_floor_limits_treasury_bill_weight():
    view = create_view(generate_alternating_bars(0.00001), generate_alternating_bars(0.012))
    assert compute_risk_balanced_weights(view, 20, 0.12, None, 0) == pytest.approx([0.8, 0.2])


def test_delisted_instrument_is_excluded():
    view = create_view(
        generate_alternating_bars(0.01),
        generate_alternating_bars(0.002, days=DAYS[:-30]),
        generate_alternating_bars(0.01, days=DAYS[:-29]),
    )
    assert compute_risk_balanced_weights(view, 20, None, None, 0) == pytest.approx([0.5, 0, 0.5])
    assert Olmar().decide(view) == {"A": 0.5, "C": 0.5}
