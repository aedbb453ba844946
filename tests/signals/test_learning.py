"""Each model learns a synthetic signal, and has no predictive skill on a random walk."""

import tomllib
from typing import get_args

import numpy as np
import pytest

from paperdesk.config import models
from paperdesk.config.loading import read_preset
from paperdesk.market.calendar import MIN_DAY, Span, to_day
from paperdesk.market.costs import Costs
from paperdesk.portfolio.agents.models import SlotAgent
from paperdesk.portfolio.agents.spec import Algorithm, get_position_levels
from paperdesk.portfolio.strategies.art_drl import ArtDrl
from paperdesk.portfolio.strategies.book_agents import Nepo, SingleAgent
from paperdesk.portfolio.view import TradingParameters
from paperdesk.research.papers.trial import Trial
from paperdesk.signals.bilstm import BiLSTM
from paperdesk.signals.forest import Forest
from paperdesk.signals.model import ModelRuntime
from tests.helpers import generate_bars, to_bars

TRAINING_SPAN = Span(MIN_DAY, to_day("2009-12-31"))
TEST_SPAN = Span(TRAINING_SPAN.last + 1, to_day("2019-12-31"))


def compute_cyclic_drift(rows):
    """Return a sine with a period of 80 bars and an amplitude of 0.6 of the daily volatility."""
    return 0.006 * np.sin(2 * np.pi * rows / 80)


def generate_history(seed, drift):
    return to_bars(generate_bars(seed, "2000-01-03", "2020-06-30", drift=drift))


def measure_hit_rate(model, signal, neutral, drift, seeds):
    """Return the hit rate over `TEST_SPAN` and its standard error, from non-overlapping predictions."""
    horizon, hits = model.params.horizon, []
    for seed in seeds:
        bars = generate_history(seed, drift)
        weights = model.fit([bars.select_span(TRAINING_SPAN)], seed, ModelRuntime())
        (output,) = model.predict(weights, [bars], TEST_SPAN, ModelRuntime())
        rows = np.arange(len(bars))[bars.get_row_slice(TEST_SPAN)]
        has_risen = bars["index"][rows + horizon] > bars["index"][rows]
        hits += ((output[signal] > neutral) == has_risen)[::horizon].tolist()
    print(f"{signal}: {np.mean(hits):.3f} of {len(hits)}")
    return np.mean(hits), 0.5 / np.sqrt(len(hits))


SIGNALS = {
    "bilstm": (BiLSTM(models.BiLSTMSettings()), "forecast", 0.0),
    "forest": (Forest(models.ForestSettings()), "up_probability", 0.5),
    **{
        method: (Forest(models.ForestSettings(method=method, trees=20)), "up_probability", 0.5)
        for method in ("bagging", "boosting", "logit")
    },
}


@pytest.mark.parametrize("name", SIGNALS)
def test_signal_model_learns_cycle(name):
    rate, _ = measure_hit_rate(*SIGNALS[name], compute_cyclic_drift, seeds=[1, 2])
    assert rate > 0.65


@pytest.mark.parametrize("name", SIGNALS)
def test_signal_model_has_no_skill_on_random_walk(name):
    rate, error = measure_hit_rate(*SIGNALS[name], 0.0, seeds=[1, 2, 3])
    assert abs(rate - 0.5) < 3 * error


def add_synthetic_signals(bars, daily_information, weekly_information=0.0):
    """Add noise signals, mixed with the given amounts of the next day's and the next week's return."""
    noise = np.random.default_rng(len(bars)).normal(size=(2, len(bars)))
    next_day_return = np.append(np.diff(np.log(bars["open"]))[1:], [0, 0]) / 0.01
    next_week_return = (np.roll(np.log(bars["open"]), -6) - np.roll(np.log(bars["open"]), -1)).clip(
        -0.1, 0.1
    ) / 0.022
    return bars.assign_columns(
        {
            "forecast": 0.002 * (noise[0] + weekly_information * next_week_return),
            "forecast_error": np.full(len(bars), 0.02),
            "up_probability": 0.5 + 0.05 * (noise[1] + daily_information * next_day_return),
        }
    )


def measure_slot_skill(algorithm, drift=0.0, daily_information=0.0, **params):
    """Return the t-statistic over `TEST_SPAN` of the agent's profit in excess of its mean position's."""
    histories = [add_synthetic_signals(generate_history(seed, drift), daily_information) for seed in (1, 2)]
    trading_parameters = TradingParameters(["A", "B"], Costs(*np.full((3, 2), 1.5e-4)), "next")
    (spec,) = ArtDrl(algorithms=[algorithm], **params).get_agent_specs(trading_parameters).values()
    agent, sizes = SlotAgent(spec), get_position_levels(spec.levels, spec.short, spec.floor)
    weights = agent.fit([bars.select_span(TRAINING_SPAN) for bars in histories], 0, ModelRuntime())
    profits = []
    for bars, table in zip(
        histories, agent.predict(weights, histories, TEST_SPAN, ModelRuntime()), strict=True
    ):
        level, positions = 0, []
        for policy in table["policy"]:
            positions.append(sizes[level := policy[level]])
        rows = bars.days.searchsorted(table.days)
        profits += (
            (positions - np.mean(positions)) * (bars["open"][rows + 2] / bars["open"][rows + 1] - 1)
        ).tolist()
    return compute_t_statistic(algorithm, profits)


def compute_t_statistic(algorithm, profits):
    score = np.mean(profits) / max(np.std(profits), 1e-12) * np.sqrt(len(profits))
    print(f"{algorithm}: t = {score:.1f}")
    return score


@pytest.mark.parametrize("algorithm", get_args(Algorithm))
class TestSlotAgent:
    def test_learns_cycle(self, algorithm):
        assert measure_slot_skill(algorithm, drift=compute_cyclic_drift) > 10

    def test_learns_informative_signal(self, algorithm):
        # DDPG needs the most steps to converge.
        steps = 100_000 if algorithm == "ddpg" else 30_000
        assert (
            measure_slot_skill(
                algorithm, daily_information=0.5, horizon=1, floor=0, turnover_penalty=1, steps=steps
            )
            > 10
        )

    def test_has_no_skill_on_random_walk(self, algorithm):
        assert abs(measure_slot_skill(algorithm)) < 3


PAPER_PARAMS = tomllib.loads(read_preset("art-drl"))["books"]["method-3"]["params"] | {"steps": 12_000}


def test_per_instrument_agent_learns_cycle_but_not_random_walk():
    assert measure_slot_skill("ppo", drift=compute_cyclic_drift, **PAPER_PARAMS) > 10
    assert abs(measure_slot_skill("ppo", **PAPER_PARAMS)) < 3


def measure_book_skill(strategy, drift=0.0, weekly_information=0.0):
    """Return the same t-statistic for a book agent, on two instruments with opposite drifts."""
    drifts = {1: drift, 2: (lambda rows: -drift(rows)) if drift else 0.0}
    histories = {
        str(seed): add_synthetic_signals(generate_history(seed, instrument_drift), 0, weekly_information)
        for seed, instrument_drift in drifts.items()
    }
    histories["2"] = histories["2"].assign_columns({"forecast": np.zeros(len(histories["2"]))})
    trading_parameters = TradingParameters(list(histories), Costs(*np.full((3, 2), 1.5e-4)), "next")
    trial = Trial(histories, trading_parameters, TEST_SPAN)
    weights = trial.compute_weights(strategy, trial.fit_policies(strategy))[:, 0]
    rows = np.arange(len(histories["1"]))[histories["1"].get_row_slice(TEST_SPAN)]
    first_returns, second_returns = (
        bars["open"][rows + 2] / bars["open"][rows + 1] for bars in histories.values()
    )
    return compute_t_statistic(
        type(strategy).__name__, (weights - weights.mean()) * (first_returns - second_returns)
    )


def test_nepo_learns_informative_forecast_but_not_noise():
    assert measure_book_skill(Nepo(), weekly_information=2) > 8
    assert abs(measure_book_skill(Nepo(steps=40_000))) < 3


@pytest.mark.parametrize("algorithm", get_args(Algorithm))
def test_single_agent_learns_cycle_but_not_random_walk(algorithm):
    strategy = SingleAgent(algorithm=algorithm, steps=30_000 if algorithm == "ddpg" else 15_000, discount=0.5)
    assert measure_book_skill(strategy, drift=compute_cyclic_drift) > 10
    assert abs(measure_book_skill(strategy)) < 3
