"""Strategies in which one agent sets all of a book's weights."""

from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from paperdesk.market.bars import round_output
from paperdesk.portfolio.agents.spec import (
    Algorithm,
    BookSpec,
    Discount,
    Steps,
    TrainBars,
    convert_actions_to_weights,
)
from paperdesk.portfolio.strategy import Strategy
from paperdesk.portfolio.view import TradingParameters, View


class _BookAgentStrategy(Strategy):
    algorithm: Algorithm = "ddpg"
    steps: Steps = 100_000
    train_bars: TrainBars = 2520

    def decide(self, view: View) -> dict[str, float] | None:
        encoded, hidden_layer, output_layer = (
            view.get_policy_output(self.algorithm, index) for index in range(3)
        )
        if encoded is None or hidden_layer is None or output_layer is None:
            return None
        previous_weights = [view.state.get(name, 0.0) for name in view.trading_parameters.instruments]
        hidden = np.maximum((hidden_layer * np.concatenate([encoded, previous_weights, [1]])).sum(axis=1), 0)
        output = (output_layer * np.append(hidden, 1)).sum(axis=1)
        actions = {"dqn": output.argmax(), "ddpg": np.tanh(output)}.get(self.algorithm, output)
        (weights,) = round_output(
            convert_actions_to_weights(self.algorithm, np.array([actions]), view.has_recent_bar[None])
        )
        view.state = dict(zip(view.trading_parameters.instruments, weights.tolist(), strict=True))
        return view.state

    def _build_agent_specs(self, trading_parameters: TradingParameters, **fields: Any) -> dict[str, BookSpec]:
        return {
            self.algorithm: BookSpec(**self.model_dump(), **trading_parameters.get_agent_fields(), **fields)
        }


class Nepo(_BookAgentStrategy):
    """Weights from the VMD-BiLSTM forecasts and their errors, once a week."""

    signals: ClassVar = ("forecast", "forecast_error")
    rebalance_every: ClassVar = 5

    def get_agent_specs(self, trading_parameters: TradingParameters) -> dict[str, BookSpec]:
        # The reward is the improvement over the previous weights, so a nonzero discount would reward a
        # bad action for the improvement that it allows in the next step.
        return self._build_agent_specs(
            trading_parameters, features=["volatility", "forecast"], reward="sharpe", period=7, discount=0
        )


class SingleAgent(_BookAgentStrategy):
    """ART-DRL's first method. Reward: log return * (1 + `alpha` / drawdown) - `beta` * volatility."""

    algorithm: Algorithm = "ppo"
    alpha: float = Field(0.13, ge=0, le=100)
    beta: float = Field(0.0089, ge=0, le=100)
    discount: Discount = 0.99

    def get_agent_specs(self, trading_parameters: TradingParameters) -> dict[str, BookSpec]:
        return self._build_agent_specs(trading_parameters, features=["paper"], reward="calmar", period=1)
