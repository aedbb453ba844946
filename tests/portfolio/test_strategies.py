from textwrap import dedent, indent

import pandas as pd
import pytest

import paperdesk
from paperdesk.config.loading import PRESETS_DIRECTORY
from tests.helpers import (
    SMALL_SIGNALS,
    generate_bars,
    read_table,
    run_cycle,
    select_rows,
    write_event_market,
    write_instrument,
)


@pytest.fixture
def build_config(tmp_path):
    instruments = write_event_market(tmp_path)

    def build_config(strategy, **book):
        return {
            "start": "2021-01-02",
            "instruments": instruments,
            "books": {"b": {"strategy": strategy, **book}},
        }

    return build_config


def write_strategy(directory, body):
    """Write a strategy file whose `decide` starts on line 4."""
    header = "from paperdesk import Strategy\nclass Own(Strategy):\n    def decide(self, view):\n"
    (directory / "own.py").write_text(header + indent(dedent(body).strip(), " " * 8))
    return f"{directory}/own.py:Own"


def get_target_weights(result):
    return result.targets.pivot(index="date", columns="instrument", values="weight")


def test_equal_weight_excludes_unlisted_instrument(build_config):
    weights = get_target_weights(paperdesk.replay(build_config("equal-weight")))
    assert weights.loc["2021-01-05"].to_dict() == {
        "COIN": 0.333333,
        "FUND": 0.333333,
        "GONE": 0.333333,
        "LATE": 0,
    }
    assert weights.loc["2021-01-06"].tolist() == [0.25] * 4


def test_buy_and_hold_reserves_cash_for_late_listing(build_config):
    weights = get_target_weights(paperdesk.replay(build_config("buy-and-hold")))
    assert weights.index.astype(str).tolist() == ["2021-01-02", "2021-01-06"]
    assert weights.sum(axis=1).tolist() == pytest.approx([0.75, 1], abs=1e-5)


def test_inverse_volatility_halves_weight_at_double_volatility(tmp_path):
    instruments = {
        name: write_instrument(
            tmp_path, name, generate_bars(0, "2020-01-01", "2020-06-30", volatility=volatility)
        )
        for name, volatility in (("CALM", 0.01), ("WILD", 0.02))
    }
    config = {"instruments": instruments, "books": {"b": {"strategy": "inverse-volatility"}}}
    assert get_target_weights(paperdesk.replay(config)).drop_duplicates().to_numpy().tolist() == [
        [0.666667, 0.333333]
    ]


def test_rebalance_interval_counts_common_trading_days_after_delisting(build_config):
    weights = get_target_weights(
        paperdesk.replay(build_config("equal-weight", rebalance_every=5), end="2021-02-03")
    )
    assert weights.index.strftime("%m-%d").tolist() == ["01-04", "01-11", "01-19", "01-26", "02-02"]


def test_starter_strategy_uses_params(build_config, tmp_path):
    result = paperdesk.replay(
        build_config(
            f"{PRESETS_DIRECTORY}/momentum.py.txt:Momentum", params={"lookback": 3}, rebalance_every=1
        )
    )
    coin = pd.read_csv(tmp_path / "COIN.csv", index_col="date").close
    assert (get_target_weights(result).COIN > 0).tolist() == (coin > coin.shift(3))["2021-01-02":].tolist()


def test_view_ends_on_decision_day_and_is_isolated_from_writes(build_config, tmp_path):
    body = """
        assert view.prices.index[-1].date() == view.date
        assert all(bars.empty or bars.index[-1].date() <= view.date for bars in view.bars.values())
        assert (view.prices["COIN"].dropna() > 0).all() and (view.bars["COIN"]["close"] > 0).all()
        assert not view.array("index").flags.writeable and view.signals == {}
        prices, bars = view.prices, view.bars["COIN"]
        prices.iloc[:] = bars.iloc[:] = -1.0
        view.state["calls"] = view.state.get("calls", 0) + 1
        return {"COIN": view.state["calls"] / 100}
    """
    weights = get_target_weights(
        paperdesk.replay(build_config(write_strategy(tmp_path, body)), end="2021-01-04")
    )
    assert weights["COIN"].tolist() == [0.01, 0.02, 0.03]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1 / 0", r"own.py, line 4: ZeroDivisionError"),
        ("return {'COIN': float('nan')}", "the weight of COIN is nan"),
        ("return {'CION': 1}", "did you mean 'COIN'"),
        ("return [0.5]", "returned a list"),
        ("self.seen = 1", "keep that value in view.state"),
        ("view.state['a'] = object()", "not JSON"),
        ("view.state['a'] = {'x', 'y'}", "a set is not JSON"),
        ("view.array('close')[:] = 1", "read-only"),
        ("view.trading_parameters.instruments.sort()", "'tuple' object has no attribute"),
        ("view.signals['forecast']", "declare it in the class"),
        ("raise SystemExit", "SystemExit"),
    ],
)
def test_strategy_failure_stops_replay_with_cause(build_config, tmp_path, body, message):
    with pytest.raises(paperdesk.PaperdeskError, match=f"book b failed on 2021-01-02: .*{message}"):
        paperdesk.replay(build_config(write_strategy(tmp_path, body)), state=tmp_path / "state")
    assert not (tmp_path / "state").exists()


def test_live_strategy_failure_holds_and_alerts(build_config, tmp_path):
    run_cycle(
        build_config(write_strategy(tmp_path, "return {'COIN': 0.1 / (view.date.day != 3)}")),
        tmp_path / "state",
        "2021-01-04",
    )
    assert sorted(set(select_rows(read_table(tmp_path / "state", "targets"), "date"))) == [
        ("2021-01-02",),
        ("2021-01-04",),
    ]
    assert select_rows(
        read_table(tmp_path / "state", "alerts").query("kind != 'regime'"), "date", "kind"
    ) == [
        ("2021-01-03", "strategy-failed"),
        ("2021-01-04", "strategy-failed-cleared"),
    ]


def test_private_attribute_reset_between_decisions(build_config, tmp_path):
    body = """
        self._calls = getattr(self, "_calls", 0) + 1
        view.state["low"] = min(view.state.get("low", float("inf")), float("inf"))
        return {"COIN": self._calls / 10}
    """
    assert (
        get_target_weights(
            paperdesk.replay(build_config(write_strategy(tmp_path, body)), end="2021-01-04")
        ).COIN.tolist()
        == [0.1] * 3
    )


@pytest.mark.parametrize(
    "expression",
    ["view.array('up_probability')", "view.get_bar_values('up_probability', view.bar_counts - 1)"],
)
def test_signal_declared_only_by_other_book_is_error(build_config, tmp_path, expression):
    config = build_config(write_strategy(tmp_path, expression), instruments=["FUND"])
    config["books"]["other"] = {"strategy": "trees", "instruments": ["FUND"]}
    config["signals"] = SMALL_SIGNALS
    with pytest.raises(paperdesk.PaperdeskError, match=r"line 4: .*declare it.*\['up_probability'\]"):
        paperdesk.replay(config, end="2021-01-05")
