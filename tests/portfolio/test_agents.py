from typing import get_args

import numpy as np
import pytest
import torch

from paperdesk.market.calendar import Span
from paperdesk.market.costs import Costs
from paperdesk.market.data import MarketData, Panel
from paperdesk.portfolio.agents.environments import ENVIRONMENT_COUNT, BookEnvironment, SlotEnvironment
from paperdesk.portfolio.agents.features import WINDOW_BARS, compute_features
from paperdesk.portfolio.agents.models import BookAgent, SlotAgent
from paperdesk.portfolio.agents.network import EMBEDDING_WIDTH, HEAD_COUNT, Encoder
from paperdesk.portfolio.agents.spec import Algorithm, convert_actions_to_weights, get_position_levels
from paperdesk.portfolio.agents.training import extract_actor_weights, train_agent
from paperdesk.portfolio.strategies.art_drl import ArtDrl
from paperdesk.portfolio.strategies.book_agents import Nepo, SingleAgent
from paperdesk.portfolio.view import TradingParameters, View, ViewData
from paperdesk.signals.model import ModelRuntime
from paperdesk.signals.volatility import MIN_VOLATILITY
from tests.helpers import generate_bars, to_bars

SMALL_PARAMS = {"steps": 4096, "train_bars": 250}
DAILY_PARAMS = {"horizon": 1, "turnover_penalty": 1}


def generate_history(seed=0, error=0.02, **options):
    prices = generate_bars(seed, "2015-01-01", "2016-12-31", **options)
    return to_bars(prices.assign(forecast=0.0, forecast_error=error, up_probability=0.5))


def create_trading_parameters(count, fill="next"):
    costs = Costs(np.full(count, 0.001), np.zeros(count), np.full(count, 0.0365))
    return TradingParameters(tuple("ABC"[:count]), costs, fill)


def create_slot_spec(algorithm, **params):
    strategy = ArtDrl(algorithms=[algorithm], levels=5, short=True, **SMALL_PARAMS | DAILY_PARAMS | params)
    return strategy.get_agent_specs(create_trading_parameters(1))[algorithm]


def create_panel(*histories):
    bars_by_name = dict(zip("ABC", histories, strict=False))
    return Panel(MarketData(bars_by_name, {}, histories[0]), list(bars_by_name), Span(0, 99_999))


def create_randomized_learner(spec, environment):
    """Randomize the weights: short training can give a constant action, which would hide a wrong export."""
    learner = train_agent(spec, environment, 0)
    for layer in learner.policy.modules():
        if isinstance(layer, torch.nn.Linear):
            torch.nn.init.normal_(layer.weight, std=1.5 / layer.in_features**0.5)
    return learner


@pytest.mark.parametrize("algorithm", get_args(Algorithm))
def test_policy_table_matches_trained_agent(algorithm):
    spec, bars = create_slot_spec(algorithm), generate_history()
    learner = create_randomized_learner(spec, SlotEnvironment(spec, {0: bars}, 0))
    training_span = Span(*bars.days[[-252, -3]].tolist())
    (output,) = SlotAgent(spec).predict(
        extract_actor_weights(learner, spec), [bars], training_span, ModelRuntime()
    )
    assert len(np.unique(output["policy"])) > 1
    for level, size in enumerate(get_position_levels(5, True, 0)):
        actions, _ = learner.predict(
            np.column_stack([np.arange(250), np.full(250, size)]), deterministic=True
        )
        expected = np.rint(2 * actions[:, 0] + 2) if algorithm == "ddpg" else actions
        assert output["policy"][:, level].tolist() == expected.tolist()


@pytest.mark.parametrize("algorithm", get_args(Algorithm))
def test_book_weights_match_trained_agent(algorithm):
    strategy, panel = (
        SingleAgent(algorithm=algorithm, **SMALL_PARAMS),
        create_panel(*map(generate_history, range(3))),
    )
    spec = strategy.get_agent_specs(create_trading_parameters(3))[algorithm]
    learner = create_randomized_learner(spec, BookEnvironment(spec, panel, 0))
    outputs = BookAgent(spec).predict(
        extract_actor_weights(learner, spec), panel.bars, Span(0, 99_999), ModelRuntime()
    )
    view_data = ViewData(panel, create_trading_parameters(3), (), {algorithm: outputs})
    previous_weights = [0.2, 0.3, 0.5]
    distinct_weights = set()
    for sample, row in enumerate(range(len(panel.days) - 252, len(panel.days) - 2)):
        actions, _ = learner.predict(np.array([[sample, *previous_weights]]), deterministic=True)
        previous_weights = list(
            strategy.decide(View(view_data, row, dict(zip("ABC", previous_weights, strict=True)))).values()
        )
        assert previous_weights == pytest.approx(
            convert_actions_to_weights(algorithm, actions, np.ones((1, 3), bool))[0], abs=1e-4
        )
        distinct_weights.add(tuple(previous_weights))
    assert len(distinct_weights) > 1


def test_unlisted_instruments_get_zero_weight():
    is_listed = np.array([[True, True, False]] * 3)
    assert convert_actions_to_weights("dqn", np.array([0, 2, 3]), is_listed).tolist() == [
        [1, 0, 0],
        *[[0.5, 0.5, 0]] * 2,
    ]
    actions = np.array([[0.5, -0.5, 1], [-1, -1, 1], [7, -3, 0]])
    assert convert_actions_to_weights("ppo", actions, is_listed).tolist() == [
        [0.75, 0.25, 0],
        [0.5, 0.5, 0],
        [1, 0, 0],
    ]


@pytest.mark.parametrize("reward", ["deviations", "log-balance"])
def test_slot_reward_includes_turnover_and_borrow_costs(reward):
    environment = SlotEnvironment(
        create_slot_spec("dqn", reward=reward), {0: generate_history(volatility=0, weekends=True)}, 0
    )
    costs = (environment.reset()[:, -1] + 1) * 0.001 + 0.0001
    _, rewards, _, _ = environment.step(np.zeros(ENVIRONMENT_COUNT, dtype=int))
    expected = -costs / MIN_VOLATILITY if reward == "deviations" else 100 * np.log(1 - costs)
    np.testing.assert_allclose(rewards, expected, rtol=1e-3)


def step_into_first_instrument(strategy, *histories):
    """Allocate everything to the first instrument. Return the bar indices, prior weights and rewards."""
    (spec,) = strategy.get_agent_specs(create_trading_parameters(2, "close")).values()
    environment = BookEnvironment(spec, create_panel(*histories), 0)
    observations = environment.reset()
    rewards = environment.step(np.tile([1.0, -1.0], (ENVIRONMENT_COUNT, 1)))[1]
    return environment._panel_rows[observations[:, 0].astype(int)], observations[:, 1:], rewards


def test_single_agent_reward_matches_paper():
    index = generate_history()["index"]
    rows, previous_weights, rewards = step_into_first_instrument(
        SingleAgent(**SMALL_PARAMS), generate_history(), generate_history(1)
    )
    for row, (_, second_weight), reward in zip(rows, previous_weights, rewards, strict=True):
        gain = index[row + 1] / index[row] - 1 - 2 * second_weight * 0.001
        volatility = np.diff(np.log(index[row - 60 : row + 1])).std()
        expected = np.log1p(gain) * (1 + 0.13 / (max(-gain, 0) + 0.01)) - 0.0089 * volatility
        assert reward == pytest.approx(100 * expected, abs=1e-4)


def test_nepo_reward_is_change_in_sharpe_ratio_over_forecast_error():
    histories = generate_history(), generate_history(1, error=0.05)
    prices = np.column_stack([bars["index"] for bars in histories])

    def compute_score(row, weights, cost):
        gain = weights @ (prices[row + 5] / prices[row] - 1) - cost - 0.02 * 7 / 365
        volatility = (np.diff(np.log(prices[row - 60 : row + 1]), axis=0) @ weights).std() * 7**0.5
        return gain / volatility / (weights @ [0.02, 0.05])

    for row, previous_weights, reward in zip(
        *step_into_first_instrument(Nepo(**SMALL_PARAMS), *histories), strict=True
    ):
        expected = compute_score(row, np.array([1, 0]), 2 * previous_weights[1] * 0.001) - compute_score(
            row, previous_weights, 0
        )
        assert reward == pytest.approx(expected / 100, abs=1e-4)


def test_paper_features_have_no_lookahead():
    all_features = compute_features(generate_history(), ["paper"])
    assert all_features.shape[1] == 30 and (all_features[250:].std(axis=0) > 0.05).all()
    np.testing.assert_array_equal(
        compute_features(generate_history().take_rows(slice(300)), ["paper"]), all_features[:300]
    )


def test_encoder_matches_last_token_of_standard_transformer_layer():
    encoder = Encoder(20)
    layer = torch.nn.TransformerEncoderLayer(
        EMBEDDING_WIDTH, HEAD_COUNT, 2 * EMBEDDING_WIDTH, 0.0, batch_first=True, norm_first=True
    )
    projections = (encoder.query, encoder.key, encoder.value)
    layer.self_attn.in_proj_weight.data = torch.cat([projection.weight for projection in projections])
    layer.self_attn.in_proj_bias.data = torch.cat([projection.bias for projection in projections])
    layer.self_attn.out_proj, layer.norm1 = encoder.mix, encoder.norm
    layer.norm2, layer.linear1, _, layer.linear2 = encoder.feed_forward
    days = torch.randn(7, WINDOW_BARS, 20)
    torch.testing.assert_close(encoder(days), layer(encoder.embed(days) + encoder.order)[:, -1])
