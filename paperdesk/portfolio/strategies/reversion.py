"""Mean-reversion strategies: PAMR, OLMAR, MAMR and Anticor."""

from abc import abstractmethod
from math import inf
from typing import Literal

import numpy as np
from pydantic import Field

from paperdesk.market.bars import Floats
from paperdesk.portfolio.strategies.online import (
    Memory,
    OnlineStrategy,
    blend_weights,
    compute_expert_returns,
    compute_wealth_shares,
    create_uniform_weights,
    get_expert_weights,
    prepend_history,
)
from paperdesk.portfolio.view import TradingParameters
lazy from paperdesk.portfolio.strategies.online_kernels import run_anticor, run_passive_aggressive

ReturnIntervals = list[tuple[float, float, float]]
"""Tuples (low, high, target): a return in (low, high] is moved to the target."""

_MAX_WINDOW = 250
_MIN_MIXED_WINDOW = 3


class Pamr(OnlineStrategy):
    """Li, Zhao, Hoi and Gopalkrishnan (2012): limit the gross return on the last relatives to `epsilon`."""

    epsilon: float = Field(0.5, ge=0, le=1000)

    def update_weights(self, memory: Memory, relatives: Floats) -> Floats:
        previous_weights = memory.get("held", create_uniform_weights(relatives.shape[1]))
        target = self.epsilon - 1
        weights: Floats = run_passive_aggressive(
            previous_weights, relatives, np.array([(target, inf, target)])
        )
        memory["held"] = weights[-1]
        return weights


class _MovingAverageReversion(OnlineStrategy):
    """Predicts that each price reverts to its moving average."""

    window: int = Field(5, ge=2, le=_MAX_WINDOW)
    mix: bool = False
    """Buy and hold an equal mix of the experts with windows from 3 to `window`."""

    @abstractmethod
    def get_return_intervals(self) -> ReturnIntervals: ...

    def validate_parameters(self, trading_parameters: TradingParameters) -> None:
        if self.mix and self.window < _MIN_MIXED_WINDOW:
            raise ValueError(
                f"window: should be at least {_MIN_MIXED_WINDOW} when mix = true, got {self.window}"
            )

    def update_weights(self, memory: Memory, relatives: Floats) -> Floats:
        windows = range(_MIN_MIXED_WINDOW if self.mix else self.window, self.window + 1)
        history, start_row = prepend_history(memory, "seen", relatives, self.window)
        experts = zip(
            get_expert_weights(memory, "held", len(windows), history.shape[1]), windows, strict=True
        )
        intervals = np.array(self.get_return_intervals())
        weights = np.stack(
            [
                run_passive_aggressive(
                    previous_weights, _predict_relatives(history, window)[start_row:], intervals
                )
                for previous_weights, window in experts
            ],
            axis=1,
        )
        return blend_weights(
            compute_wealth_shares(memory, compute_expert_returns(memory, "held", weights, relatives)), weights
        )


def _predict_relatives(relatives: Floats, window: int) -> Floats:
    """Return the mean of the last `window` prices divided by the current price.

    As in the OLMAR authors' code, the first row is 1 and the other rows before `window` are the relatives.
    """
    expected = relatives.copy()
    expected[0] = 1
    if (day_count := len(relatives) - window) > 0:
        total, lagged_price = np.ones((2, day_count, relatives.shape[1]))
        for lag in range(window - 1):
            lagged_price /= relatives[window - lag :][:day_count]
            total += lagged_price
        expected[window:] = total / window
    return expected


class Olmar(_MovingAverageReversion):
    """Li and Hoi (2012): require a predicted gross return of at least `epsilon`."""

    epsilon: float = Field(10, ge=0, le=1000)

    def get_return_intervals(self) -> ReturnIntervals:
        return [(-inf, self.epsilon - 1, self.epsilon - 1)]


class Mamr(_MovingAverageReversion):
    """Multiperiodical asymmetric mean reversion (2020). Its loss and its defaults are reconstructions."""

    epsilon: float = Field(100, gt=0, le=1000)
    c1: float = Field(10, ge=0.001, le=1e12)
    c2: float = Field(100, ge=0.001, le=1e12)
    loss: Literal["a", "b"] = "b"

    def validate_parameters(self, trading_parameters: TradingParameters) -> None:
        super().validate_parameters(trading_parameters)
        if self.c1 >= self.c2:
            raise ValueError(f"c1: should be less than c2 ({self.c2:g}), got {self.c1:g}")

    def get_return_intervals(self) -> ReturnIntervals:
        upper, lower = self.epsilon / self.c1, self.epsilon / self.c2
        return [(-upper, 0, upper if self.loss == "b" else 0), (0, lower, lower), (lower, upper, upper)]


class Anticor(OnlineStrategy):
    """Borodin, El-Yaniv and Gogan (2004), bought and held over the windows from 2 to `window`."""

    window: int = Field(30, ge=2, le=_MAX_WINDOW)
    nested: bool = True
    """Run Anticor again, with those windows' portfolios as its assets."""
    drift: bool = True
    """Start each day from the weights after price drift, instead of the previous target weights."""

    def update_weights(self, memory: Memory, relatives: Floats) -> Floats:
        weights, returns = self._update_experts(memory, "inner", relatives)
        if not self.nested:
            return blend_weights(compute_wealth_shares(memory, returns), weights)
        outer_weights, returns = self._update_experts(memory, "outer", returns)
        return blend_weights(blend_weights(compute_wealth_shares(memory, returns), outer_weights), weights)

    def _update_experts(self, memory: Memory, name: str, relatives: Floats) -> tuple[Floats, Floats]:
        history, start_row = prepend_history(memory, f"{name} seen", relatives, 2 * self.window)
        experts = enumerate(get_expert_weights(memory, name, self.window - 1, history.shape[1]), start=2)
        weights = np.stack(
            [
                run_anticor(previous_weights, history, start_row, window, self.drift)
                for window, previous_weights in experts
            ],
            axis=1,
        )
        return weights, compute_expert_returns(memory, name, weights, relatives)
