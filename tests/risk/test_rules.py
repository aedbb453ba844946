import numpy as np
import pandas as pd
import pytest

import paperdesk
from tests.helpers import select_rows, write_instrument


def replay_fixed_weights(
    directory, closes, weights, rebalance_every=1, start_row=0, fee_bps=0, lot=0, **risk
):
    """Each day opens at the last close. `start_row` is the first trading day's index."""
    prices = pd.DataFrame(closes).astype(float)
    prices.index = pd.date_range("2020-01-01", periods=len(prices), name="date")
    instruments = {
        name: write_instrument(
            directory, name, pd.DataFrame({"open": close.shift(), "close": close}), "crypto", lot=lot
        )
        for name, close in prices.items()
    }
    book = {
        "strategy": "fixed",
        "params": {"weights": weights},
        "rebalance_every": rebalance_every,
        "cash": 10_000,
    }
    book |= {"fee_bps": fee_bps, "slippage_bps": 0, "borrow_rate": 0, "risk": {"enabled": True} | risk}
    return paperdesk.replay({"instruments": instruments, "books": {"b": book}}, start=prices.index[start_row])


def test_weight_limit_applies_before_gross_limit(tmp_path):
    closes = {"A": [100] * 2, "B": [100] * 2}
    result = replay_fixed_weights(
        tmp_path, closes, {"A": 0.9, "B": -0.4}, rebalance_every=99, max_weight=0.6, max_gross=0.5
    )
    assert select_rows(result.cuts, "instrument", "reason", "wanted", "allowed") == [
        ("A", "max-weight", 0.9, 0.6),
        ("A", "max-gross", 0.6, 0.3),
        ("B", "max-gross", -0.4, -0.2),
    ]
    assert select_rows(result.positions, "instrument", "quantity") == [("A", 30), ("B", -20)]


def test_limit_trims_drifted_position_on_hold(tmp_path):
    result = replay_fixed_weights(
        tmp_path, {"A": [100, 100, 200, 200]}, {"A": 0.5}, rebalance_every=99, max_weight=0.5
    )
    assert select_rows(result.fills, "quantity", "reason") == [(50, "rebalance"), (-12.5, "limit")]


def test_rounded_weights_do_not_breach_gross_limit(tmp_path):
    result = replay_fixed_weights(
        tmp_path, {name: [100] for name in "ABCDEF"}, dict.fromkeys("ABCDEF", 1 / 6)
    )
    assert result.targets.weight.tolist() == [0.166667] * 6
    assert result.cuts.empty


@pytest.mark.parametrize("rebalance_every", [1, 999])
def test_high_volatility_halves_exposure_until_it_ends(tmp_path, rebalance_every):
    log_returns = np.resize([1, -1], 260) * np.r_[[0.001] * 200, [0.03] * 6, [0.001] * 54]
    result = replay_fixed_weights(
        tmp_path,
        {"A": 100 * np.exp(log_returns.cumsum())},
        {"A": 0.8},
        rebalance_every,
        start_row=190,
        fee_bps=10,
    )
    assert select_rows(result.fills, "decided", "reason") == [
        ("2020-07-09", "rebalance"),
        ("2020-07-19", "regime"),
        ("2020-08-12", "regime"),
    ]
    positions = result.positions.set_index("date")
    weight = positions.quantity * positions.price / result.equity.set_index("date").equity
    assert weight[["2020-07-18", "2020-07-30", "2020-08-30"]].tolist() == pytest.approx(
        [0.8, 0.4, 0.8], abs=0.02
    )
    assert "regime" in set(result.cuts.reason)


@pytest.mark.parametrize("rebalance_every", [1, 999])
def test_drawdown_stop_sells_everything_until_cooldown_ends(tmp_path, rebalance_every):
    closes = {"A": [100, 100, 91, 89, 50, 40, 40, 40, 39]}
    result = replay_fixed_weights(tmp_path, closes, {"A": 1}, rebalance_every, max_drawdown=0.1, cooldown=3)
    assert select_rows(result.fills, "date", "quantity") == [
        ("2020-01-02", 100),
        ("2020-01-05", -100),
        ("2020-01-08", 222.5),
    ]
    assert result.fills.reason[1] == result.cuts.reason[0] == "drawdown"
    assert select_rows(result.alerts, "date", "kind") == [
        ("2020-01-04", "drawdown"),
        ("2020-01-07", "drawdown-cleared"),
    ]


@pytest.mark.parametrize(("fee_bps", "is_in_band"), [(0, False), (10, False), (80, True)])
def test_band_widens_with_cost(tmp_path, fee_bps, is_in_band):
    # On 3 January the weight drifts 7% from its target. The band is 5% at 10 bp, and 10% at 80 bp.
    result = replay_fixed_weights(tmp_path, {"A": [100, 100, 115, 115]}, {"A": 0.5}, fee_bps=fee_bps)
    assert (("2020-01-03", "band") in select_rows(result.cuts, "date", "reason")) == is_in_band
    sales = result.fills[result.fills.decided == "2020-01-03"].quantity.tolist()
    # Equity is about 10,750, so the target is 46.7 of the 50 units.
    assert sales == ([] if is_in_band else [pytest.approx(-3.27, abs=0.02)])


def test_disabled_risk_leaves_targets_unchanged(tmp_path):
    result = replay_fixed_weights(
        tmp_path, {"A": [100, 100, 60, 60]}, {"A": 0.9}, 99, enabled=False, max_weight=0.1
    )
    assert select_rows(result.fills, "quantity") == [(90,)]
    assert result.cuts.empty


def test_position_restored_after_high_volatility(tmp_path):
    log_returns = np.resize([1, -1], 260) * np.r_[[0.001] * 200, [0.03] * 6, [0.001] * 54]
    result = replay_fixed_weights(
        tmp_path, {"A": 100 * np.exp(log_returns.cumsum())}, {"A": 0.8}, 999, start_row=190, lot=60
    )
    assert result.fills.quantity.tolist() == [60, -60, 60]


def test_trimmed_position_is_not_trimmed_again_by_small_moves(tmp_path):
    result = replay_fixed_weights(
        tmp_path, {"A": [100, 100, 101, 102, 103, 104]}, {"A": 0.5}, 99, fee_bps=10, max_weight=0.5
    )
    assert result.fills.reason.tolist() == ["rebalance", "limit"]
