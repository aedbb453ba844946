"""ART-DRL's selection of the leader, tested with fixed policies and with candidate books."""

import json
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

import paperdesk
from paperdesk.market.bars import Bars
from paperdesk.market.calendar import Span
from paperdesk.market.costs import Costs
from paperdesk.market.data import MarketData
from paperdesk.portfolio.runner import BookStrategy, StrategyRunner
from paperdesk.portfolio.schedule import RebalanceSchedule
from paperdesk.portfolio.strategies.art_drl import ArtDrl, compute_scores
from paperdesk.portfolio.view import TradingParameters
from tests.helpers import read_table, run_cycle, to_bars

UNSMOOTHED_PARAMS = {"sizing": "equal", "floor": 0, "horizon": 1, "window": 5}


def run_strategy(closes, cost=0.0, opens=None, **params):
    """Return each day's notes and weight, with DQN always in cash and PPO always long."""
    days = pd.date_range("2020-01-01", periods=len(closes))
    bars = to_bars(pd.DataFrame({"open": opens or [closes[0], *closes[:-1]], "close": closes}, days))
    trading_parameters = TradingParameters(["A"], Costs(np.array([cost]), np.zeros(1), np.zeros(1)), "next")
    strategy = ArtDrl(algorithms=["dqn", "ppo"], levels=2, **UNSMOOTHED_PARAMS | params)
    policies = {
        agent: [Bars(bars.days, {"policy": np.full((len(bars), 2), level)})]
        for agent, level in (("dqn", 0), ("ppo", 1))
    }
    span = Span(*bars.days[[0, -1]].tolist())
    book_strategy = BookStrategy(
        "main", "art-drl", strategy, trading_parameters, RebalanceSchedule(span.first, 1)
    )
    market = MarketData({"A": bars}, {}, bars)
    runner = StrategyRunner(book_strategy, market, span, policies, None, {}, BookStrategy.create_evaluator)
    for day in bars.days.tolist():
        runner.get_targets(day, Mock())
    decisions = runner.build_decisions()
    return [json.loads(body) for _, body in decisions.notes], decisions.weights[:, 0].tolist()


def test_leader_has_best_profit_over_window():
    notes, weights = run_strategy([100, 110, 109, 108, 107, 106, 105, 104])
    assert [note["leader"] for note in notes] == ["dqn", *["ppo"] * 5, "dqn", "dqn"]
    assert weights == [0, 1, 1, 1, 1, 1, 0, 0]


def test_shadow_profit_starts_at_next_open_and_includes_costs():
    notes, _ = run_strategy([100, 110, 121], cost=0.001, opens=[100, 105, 110])
    assert notes[1]["scores"] == {"dqn": 0, "ppo": round(110 / 105 - 1 - 0.001, 6)}
    assert notes[2]["scores"]["ppo"] == pytest.approx(notes[1]["scores"]["ppo"] + 0.1)


@pytest.mark.parametrize(
    ("close", "hurdle", "leader"), [(102.9, 2, "dqn"), (103.1, 2, "ppo"), (101.1, 0, "ppo")]
)
def test_leader_changes_only_when_lead_exceeds_hurdle(close, hurdle, leader):
    notes, _ = run_strategy([100, close], cost=0.01, hurdle=hurdle)
    assert notes[-1]["leader"] == leader


@pytest.mark.parametrize("score", ["sharpe", "sortino", "calmar"])
def test_ratio_scores_prefer_low_risk_and_pnl_prefers_high_profit(score):
    profits = np.array([[0.1, 0.01], [-0.08, -0.001], [0.05, 0.01]])
    assert (compute_scores("pnl", profits).argmax(), compute_scores(score, profits).argmax()) == (0, 1)
    assert [note["leader"] for note in run_strategy([100, 110, 90], score=score)[0]] == ["dqn", "ppo", "dqn"]


CANDIDATE_BOOKS = {
    "up": {"strategy": "fixed", "params": {"weights": {"UP": 1}}, "instruments": ["UP"]},
    "down": {"strategy": "fixed", "params": {"weights": {"DOWN": 1}}},
    "once": {"strategy": "buy-and-hold"},
}


def create_config(directory, books, **params):
    """Return a configuration where UP gains and DOWN loses 1% a day, and the reverse from day 21."""
    returns = pd.Series([0.01] * 20 + [-0.01] * 20, pd.date_range("2020-01-01", periods=40, name="date"))
    instruments = {}
    for name, sign in (("DOWN", -1), ("UP", 1)):
        (100 * (1 + sign * returns).cumprod()).rename("close").to_csv(directory / f"{name}.csv")
        instruments[name] = {"kind": "crypto", "source": f"file:{directory / name}.csv"}
    params = {"algorithms": [], "books": books, "window": 3, "hurdle": 0} | params
    main = {"strategy": "art-drl", "params": params, "fee_bps": 0, "slippage_bps": 0, "fill": "close"}
    return {"start": "2020-01-02", "instruments": instruments, "books": {"main": main} | CANDIDATE_BOOKS}


def get_target_weights(result, book):
    book_targets = result.targets.query("book == @book")
    return book_targets.pivot(index="date", columns="instrument", values="weight")


def test_best_candidate_book_is_followed(tmp_path):
    result = paperdesk.replay(create_config(tmp_path, ["down", "up"]), books=["main"])
    assert set(result.equity.book) == {"main", "up", "down"}
    assert get_target_weights(result, "main").UP.tolist() == [0] + [1] * 19 + [0] * 19


@pytest.mark.parametrize("span", [None, 1])
def test_candidate_weights_drift_between_decisions(tmp_path, span):
    result = paperdesk.replay(create_config(tmp_path, ["once"]), span=span)
    assert len(get_target_weights(result, "once")) == 1
    assert get_target_weights(result, "main").UP.iloc[10] == round(1.01**10 / (1.01**10 + 0.99**10), 6)


@pytest.mark.parametrize(
    ("books", "message"),
    [
        ([], "are both empty"),
        (["upp"], "unknown book"),
        (["up", "up"], "up is listed twice"),
        (["main"], "main follows books itself"),
        (["down"], "down holds DOWN, and main does not"),
    ],
)
def test_invalid_candidates_are_rejected(tmp_path, books, message):
    config = create_config(tmp_path, books)
    config["books"]["main"]["instruments"] = ["UP"]
    with pytest.raises(paperdesk.PaperdeskError, match=message):
        paperdesk.replay(config)


def test_sweep_and_audit_include_candidate_books(tmp_path):
    config = create_config(tmp_path, ["up"])
    sweep_result = paperdesk.sweep(
        config, {"params.books": [["up"], ["down", "up"]]}, books="main", state=tmp_path
    )
    assert sweep_result.trials["params.books"].tolist() == [["down", "up"], ["up"]]
    verdicts = paperdesk.audit(config, books="main")
    assert {book: verdict.fault for book, verdict in verdicts.items()} == {"main": None, "up": None}


def test_candidate_book_pays_costs_only_for_rebalancing(tmp_path):
    def get_scores(fee):
        config = create_config(tmp_path, ["once", "daily"], window=10)
        config["books"] |= {"daily": {"strategy": "equal-weight"}}
        config["books"]["main"]["fee_bps"] = fee
        paperdesk.replay(config, end="2020-01-19", state=tmp_path / str(fee))
        return json.loads(read_table(tmp_path / str(fee), "notes").body.iloc[-1])["scores"]

    gross_scores, net_scores = get_scores(0), get_scores(100)
    assert net_scores["once"] == pytest.approx(gross_scores["once"], abs=2e-6)
    # Each day rebalancing trades 1% of equity, at 100 bp.
    assert gross_scores["daily"] - net_scores["daily"] == pytest.approx(10 * 0.01 * 0.01, rel=0.01)


def test_reconfigured_candidate_keeps_last_target(tmp_path):
    config = create_config(tmp_path, ["up"])
    run_cycle(config, tmp_path / "state", now="2020-01-11T01:00Z")
    config["books"]["up"] = config["books"]["up"] | {"strategy": "inverse-volatility", "params": {}}
    run_cycle(config, tmp_path / "state", now="2020-01-12T00:31Z")
    run_cycle(config, tmp_path / "state", now="2020-01-16T01:00Z")
    targets = read_table(tmp_path / "state", "targets").query("instrument == 'UP'")
    assert targets.query("book == 'up'").date.max() == pd.Timestamp("2020-01-10")
    assert targets.query("book == 'main'").weight.tolist() == [1] * len(targets.query("book == 'main'"))
