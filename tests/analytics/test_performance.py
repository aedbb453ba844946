import numpy as np
import pytest

import paperdesk as api
from paperdesk.analytics.equity import EquityCurve
from paperdesk.analytics.performance import compute_performance
from tests.helpers import (
    build_fixed_weight_config,
    generate_bars,
    generate_contract_chain,
    write_future,
    write_instrument,
)


def test_metrics_match_worked_example():
    days, equity = np.array([0, 487, 974, 1461]), np.array([100.0, 150, 120, 1600])
    performance = compute_performance(
        EquityCurve(days, equity, 100), costs=np.array([0, 1, 3, 6.0]), traded=np.array([100, 0, 150, 0.0])
    )
    assert (performance.total_return, performance.yearly_return, performance.max_drawdown) == pytest.approx(
        (15, 1, 0.2)
    )
    assert (performance.yearly_costs, performance.turnover) == pytest.approx((0.08 / 4, 2 / 4))
    assert compute_performance(EquityCurve(days, equity, 100)).turnover is None
    assert compute_performance(EquityCurve(days, equity, 200)).max_drawdown == 0.5


def test_turnover_counts_full_futures_notional(tmp_path):
    flat = generate_bars(0, "2024-01-01", "2024-03-29", volatility=0)
    crude = write_future(
        tmp_path,
        "CL",
        generate_contract_chain("CL", "2024-01-01", "2024-03-29", lambda row, contract_index: 50),
    )
    config = build_fixed_weight_config(
        {"A": write_instrument(tmp_path, "A", flat), "WTI": crude}, {"A": 0.25, "WTI": 0.5}
    )
    result = api.replay(config)
    roll_fill_count = (result.fills.reason == "roll").sum()
    assert roll_fill_count >= 4
    assert result.summary.turnover["b"] == pytest.approx((0.75 + 0.5 * roll_fill_count) / (87 / 365.25))


def test_sharpe_excludes_interest_on_cash(tmp_path):
    prices = generate_bars(0, "2023-01-01", "2024-03-29", drift=0.002)
    config = build_fixed_weight_config({"A": write_instrument(tmp_path, "A", prices)}, {"A": 1}) | {
        "cash_rate": 4.0
    }
    grid = {"params.weights.A": [0, 0.05, 1]}
    trials = api.sweep(config, grid, state=tmp_path / "sweep").trials.set_index("params.weights.A")
    assert trials.index[-1] == 0 and np.isnan(trials.sharpe[0])
    assert trials.sharpe[0.05] == pytest.approx(trials.sharpe[1], abs=0.25)


@pytest.mark.parametrize(("cash", "cash_rate"), [(1000, 5), (10, 5), (1000, 0)])
def test_book_with_only_cash_has_no_sharpe(cash, cash_rate, tmp_path):
    instruments = {"A": write_instrument(tmp_path, "A", generate_bars(0, "2024-01-01", "2024-06-28"))}
    config = build_fixed_weight_config(instruments, {"A": 0}, cash=cash) | {"cash_rate": cash_rate}
    assert np.isnan(api.replay(config).summary.sharpe["b"])
