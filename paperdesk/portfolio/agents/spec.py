"""Agent specifications. This module imports neither torch nor stable-baselines3."""

from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from paperdesk.config.base import StrictModel
from paperdesk.market.bars import Floats, Mask
from paperdesk.market.orders import FillRule

Algorithm = Literal["dqn", "ppo", "a2c", "ddpg"]
Group = Literal["indicators", "volatility", "forecast", "forest", "paper"]
Reward = Literal["deviations", "log-balance"]
Steps = Annotated[int, Field(ge=4096, le=100_000_000)]
TrainBars = Annotated[int, Field(ge=250, le=1_000_000)]
Discount = Annotated[float, Field(ge=0, lt=1)]

_SIGNALS_BY_GROUP = {"forecast": ("forecast", "forecast_error"), "forest": ("up_probability",)}


class AgentSpec(StrictModel):
    algorithm: Algorithm
    features: list[Group]
    discount: float
    steps: int
    train_bars: int
    fill: FillRule
    at_close: list[int]
    trade_costs: list[float]
    borrow_rates: list[float]


class SlotSpec(AgentSpec):
    """An agent that selects one instrument's position, as a fraction of its slot (its maximum weight)."""

    kind: Literal["slot"] = "slot"
    levels: int
    short: bool
    floor: float
    shared: bool
    reward: Reward
    horizon: int
    """Bars between decisions, in training."""
    turnover_penalty: float
    """The multiplier of trading costs, in training."""


class BookSpec(AgentSpec):
    """An agent that selects long-only weights for all of a book's instruments at once."""

    kind: Literal["book"] = "book"
    reward: Literal["calmar", "sharpe"]
    period: int
    """Calendar days between decisions."""
    alpha: float = 0
    beta: float = 0


def get_required_signals(features: Sequence[Group]) -> list[str]:
    return [signal for group in features for signal in _SIGNALS_BY_GROUP.get(group, ())]


def get_position_levels(levels: int, short: bool, floor: float) -> Floats:
    """Return the positions that a slot agent can select, as fractions of the instrument's slot."""
    return np.linspace(-1.0 if short else floor, 1.0, levels)


def convert_actions_to_weights(algorithm: Algorithm, actions: Floats, is_listed: Mask) -> Floats:
    """Return a book agent's weights for each row of `actions`. They sum to one over listed instruments.

    A DQN action is the index of the only instrument to hold, or the instrument count for equal weights.
    The other algorithms output a value in [-1, 1] per instrument.
    """
    instrument_count = is_listed.shape[1]
    if algorithm == "dqn":
        scores = (
            np.vstack([np.eye(instrument_count), np.ones(instrument_count)])[actions.astype(int)] * is_listed
        )
    else:
        scores = (actions.clip(-1, 1) + 1) * is_listed
    scores = np.where(scores.sum(axis=1, keepdims=True) > 1e-6, scores, is_listed)
    weights: Floats = scores / scores.sum(axis=1, keepdims=True)
    return weights
