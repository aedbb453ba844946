import numpy as np
import pandas as pd
import pytest

import paperdesk
from paperdesk.config.roots import get_built_in_spec
from paperdesk.market.calendar import to_days
from tests.helpers import (
    SMALL_AGENTS,
    SMALL_SIGNALS,
    build_fixed_weight_config,
    build_spread,
    read_exports,
    read_table,
    run_cycle,
    write_future,
)
from tests.market.estimate_helpers import measure_estimate_drift
from tests.market.test_contracts import parse_delivery_month


@pytest.fixture
def real_future(data):
    def build_settings(root, **overrides):
        return {"kind": "future", "root": root, "source": f"file:{data}/futures/{root}.csv", **overrides}

    return build_settings


def test_rb_profit_equals_price_changes_minus_fees(real_future, data):
    rbob = real_future("RB", open_interest="previous-day")
    config = build_fixed_weight_config(
        {"RB": rbob}, {"RB": 0.15}, start="2014-01-02", cash=1_000_000, fee_bps=1
    )
    result = paperdesk.replay(config, end="2018-09-28")
    positions = result.positions.set_index("date")
    assert set(positions.quantity) == {1}
    months = positions.contract.map(parse_delivery_month)
    assert set(months.diff().dropna()) == {0, 1}

    prices = pd.read_csv(data / "futures/RB.csv", index_col=["date", "contract"], parse_dates=["date"])
    overnight = positions.contract[:-1]
    previous_closes, current_closes = (
        prices.close[list(zip(days, overnight, strict=True))]
        for days in (positions.index[:-1], positions.index[1:])
    )
    profit = round((current_closes.sum() - previous_closes.sum()) * 42_000 - result.fills.fee.sum(), 2)
    print(f"profit {profit}, over {months.nunique() - 1} rolls")
    assert round(result.equity.equity.iloc[-1] - 1_000_000, 2) == profit

    rolls = result.fills.query("reason == 'roll'")
    open_interest = (
        prices.open_interest[list(zip(rolls.decided, rolls.contract, strict=True))].to_numpy().reshape(-1, 2)
    )
    assert len(open_interest) == 57 and not (open_interest[:, 1] <= open_interest[:, 0]).any()


def test_cl_position_rolls_before_negative_may_2020_price(real_future):
    result = paperdesk.replay(
        build_fixed_weight_config({"W": real_future("CL")}, {"W": 0.5}, start="2020-03-02"), end="2020-05-29"
    )
    assert str(result.positions.query("contract == 'CLK20'").date.max().date()) == "2020-04-14"
    assert result.positions.price.min() > 0


def test_negative_price_is_accounted_exactly_and_signals_stay_finite(data, tmp_path):
    bars = pd.read_csv(data / "futures/CL.csv", index_col="date")["2017":"2021-01-29"]
    bars.loc[(bars.index == "2020-04-20") & (bars.contract == "CLM20"), "close"] = -37.63
    config = build_fixed_weight_config(
        {"W": write_future(tmp_path, "CL", bars)}, {"W": 0.05}, start="2020-04-01", cash=1_000_000
    )
    config["books"]["agents"] = {"strategy": "art-drl", "params": SMALL_AGENTS, "cash": 10_000_000}
    config["books"]["calm"] = {"strategy": "inverse-volatility"}
    result = paperdesk.replay(config | {"signals": SMALL_SIGNALS})
    moves = result.equity.query("book == 'b'").set_index("date").price_moves
    assert moves["2020-04-20":"2020-04-21"].tolist() == [2 * (-37_630 - 25_030), 2 * (11_570 + 37_630)]
    for frame in (result.signals, result.targets, result.equity):
        assert np.isfinite(frame.select_dtypes("float")).all(axis=None)
    assert not {"no-fit", "strategy-failed"} & set(result.alerts.kind)


@pytest.mark.parametrize("root", ["GC", "MGC", "ZW", "CL", "HO", "B"])
def test_nothing_is_held_on_or_after_first_notice_or_last_trade(real_future, root):
    config = build_fixed_weight_config(
        {"X": real_future(root)}, {"X": 0.2}, rebalance_every=21, start="2007-01-03", cash=10_000_000
    )
    result = paperdesk.replay(config, end="2024-10-01")
    positions = result.positions.groupby("contract").date.max()
    assert len(positions) > 60
    assert (
        to_days(positions.to_numpy())
        < [get_built_in_spec(root).get_deadline(parse_delivery_month(name)) for name in positions.index]
    ).all()
    # The micro gold file lacks the February 2015 contract.
    assert (result.alerts.kind == "no-next-contract").sum() == (root == "MGC")


def test_span_invariant_holds_across_real_rolls(real_future, data, tmp_path):
    instruments = {
        "SPY": {"kind": "equity", "source": f"file:{data}/daily/SPY.csv"},
        "BTC": {"kind": "crypto", "source": f"file:{data}/daily/BTC-USD.csv"},
        "WTI": real_future("CL"),
        "CRACK": build_spread((real_future("RB"), 1), (real_future("B"), -1)),
    }
    books = {name: {"strategy": name, "cash": 5_000_000} for name in ("equal-weight", "inverse-volatility")}
    config = {"start": "2020-02-03", "instruments": instruments, "books": books}
    paperdesk.replay(config, end="2020-06-01", state=tmp_path / "whole")
    paperdesk.replay(config, end="2020-06-01", state=tmp_path / "daily", span=1)
    for stop in ("2020-02-12", "2020-04-14", "2020-04-15", "2020-06-01"):
        run_cycle(config, tmp_path / "live", stop)
    assert (
        read_exports(tmp_path / "whole")
        == read_exports(tmp_path / "daily")
        == read_exports(tmp_path / "live")
    )
    assert set(read_table(tmp_path / "live", "fills").query("reason == 'roll'").instrument) == {
        "WTI",
        "CRACK",
    }


@pytest.mark.parametrize("root", ["CL", "GC"])
def test_estimates_allowed_by_default_track_real_chain(data, root):
    correlation, excess_returns = measure_estimate_drift(data, root)
    assert correlation > 0.98
    assert max(map(abs, excess_returns)) < 0.015
