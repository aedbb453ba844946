"""Which risk rules a book has by default, and that they trade only as their names say."""

import numpy as np
import pandas as pd
import pytest

import paperdesk
from paperdesk.config.settings import BookSettings
from tests.helpers import build_fixed_weight_config, select_rows, write_instrument
from tests.risk.test_rules import replay_fixed_weights

ALL_RULES = {"regime", "drawdown", "band"}


@pytest.mark.parametrize(
    ("strategy", "risk", "expected"),
    [
        *[(strategy, {}, ALL_RULES) for strategy in ("art-drl", "nepo", "single-agent")],
        *[(strategy, {}, set()) for strategy in ("buy-and-hold", "fixed", "mine.py:Mine")],
        ("fixed", {"enabled": True}, ALL_RULES),
        ("fixed", {"max_gross": 2.0}, set()),
        ("fixed", {"regime_window": 30}, {"regime"}),
        ("fixed", {"cooldown": 5}, {"drawdown"}),
        ("fixed", {"band": 0.05}, {"band"}),
    ],
)
def test_optional_rules_are_on_only_where_requested(strategy, risk, expected):
    book = BookSettings.from_table({"strategy": strategy, "risk": risk}, "")
    is_on = {
        "regime": book.risk.regime_scale < 1,
        "drawdown": book.risk.max_drawdown < 1,
        "band": book.risk.band > 0,
    }
    assert {rule for rule in is_on if is_on[rule]} == expected
    assert BookSettings.from_table(book.model_dump(), "") == book


def generate_closes(calm_move, volatile_move):
    log_returns = np.resize([1, -1], 260) * np.r_[[calm_move] * 200, [volatile_move] * 6, [calm_move] * 54]
    return 100 * np.exp(log_returns.cumsum())


def test_buy_and_hold_trades_once_through_volatility_and_drawdown(tmp_path):
    closes = generate_closes(0.001, 0.03) * np.r_[[1] * 230, [0.6] * 30]
    prices = pd.DataFrame({"close": closes}, pd.date_range("2020-01-01", periods=260, name="date"))
    instruments = {"A": write_instrument(tmp_path, "A", prices, "crypto")}
    result = paperdesk.replay(
        {"instruments": instruments, "books": {"b": {"strategy": "buy-and-hold"}}}, start="2020-07-01"
    )
    assert result.fills.reason.tolist() == ["rebalance"]
    assert result.alerts.empty


def test_volatility_under_five_percent_is_no_regime(tmp_path):
    # The 20-day volatility rises tenfold, to about 2% a year.
    result = replay_fixed_weights(
        tmp_path, {"A": generate_closes(0.0001, 0.002)}, {"A": 0.8}, 999, start_row=190
    )
    assert result.fills.reason.tolist() == ["rebalance"]


def test_regime_change_in_one_instrument_trades_no_other(tmp_path):
    # B is scaled for volatility and then falls, so it is below its scaled target when A's regime begins.
    trend = np.r_[[1] * 206, np.linspace(1, 0.7, 54)]
    volatile_a = 100 * np.exp(
        (np.resize([1, -1], 260) * np.r_[[0.001] * 212, [0.03] * 6, [0.001] * 42]).cumsum()
    )
    closes = {"A": volatile_a, "B": generate_closes(0.001, 0.03) * trend}
    result = replay_fixed_weights(tmp_path, closes, {"A": 0.6, "B": 0.4}, 999, start_row=190, band=0.0)
    assert result.fills.reason.tolist() == ["rebalance"] * 2 + ["regime"] * 4
    assert not result.alerts.kind.str.startswith("limit").any()


@pytest.mark.parametrize("seed", range(6))
def test_limit_fill_always_reduces_position(tmp_path, seed):
    generator = np.random.default_rng(seed)
    volatilities = generator.choice([0.005, 0.04], (10, 3), p=[0.7, 0.3]).repeat(40, axis=0)
    closes = dict(zip("ABC", 100 * np.exp(generator.normal(0, volatilities).cumsum(axis=0)).T, strict=True))
    weights = {"A": 0.4, "B": -0.2, "C": 0.4}
    result = replay_fixed_weights(tmp_path, closes, weights, 50, start_row=150, fee_bps=10, max_weight=0.4)
    fills = result.fills.assign(position=result.fills.groupby("instrument").quantity.cumsum())
    limit_fills = fills[fills.reason == "limit"]
    assert len(limit_fills) > 0
    assert (limit_fills.position.abs() < (limit_fills.position - limit_fills.quantity).abs()).all()


@pytest.mark.parametrize("risk", [{"enabled": False}, {"max_gross": 2.0, "max_weight": 2.0}])
def test_target_that_needs_borrowing_raises_alert(tmp_path, risk):
    instrument = write_instrument(
        tmp_path, "A", "date,close\n2024-01-02,100\n2024-01-03,100\n2024-01-04,110\n"
    )
    result = paperdesk.replay(build_fixed_weight_config({"A": instrument}, {"A": 2}, 1, risk=risk))
    assert select_rows(result.alerts, "date", "kind") == [("2024-01-02", "leverage")]
    assert "200% of equity" in result.alerts.message[0]
