"""The time each agent takes to learn a synthetic cycle, compared with stable-baselines3's defaults.

Both use the same features, reward, ten-year test set and one thread. The peer uses an unvectorized
environment and the library's default network and settings, except for the discount. Each is refitted with
twice the steps until it reaches the score, and only the last fit is timed.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import get_args

import gymnasium
import numpy as np
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.logger import Logger

from benchmarks.harness import Measurement
from benchmarks.synthetic import BARS_PER_YEAR, generate_cyclic_bars
from paperdesk.market.calendar import Span
from paperdesk.market.costs import Costs
from paperdesk.portfolio.agents.environments import WARM_UP_BARS
from paperdesk.portfolio.agents.features import compute_features, get_window_rows
from paperdesk.portfolio.agents.models import SlotAgent
from paperdesk.portfolio.agents.spec import Algorithm
from paperdesk.portfolio.strategies.art_drl import ArtDrl
from paperdesk.portfolio.view import TradingParameters
from paperdesk.signals.model import ModelRuntime
from paperdesk.signals.volatility import compute_daily_volatility

# 90% of the agents' score after their default 100,000 steps.
TARGET_SCORE = 20
TIMEOUT_SECONDS = 10
SEED_COUNT = 3
LEVELS = np.linspace(0, 1, 5)

_EPISODE_STEPS = 64
_TRADING_PARAMETERS = TradingParameters(["A", "B"], Costs(*np.full((3, 2), 1.5e-4)), "next")
_TASK = {
    "features": ["indicators", "volatility"],
    "levels": len(LEVELS),
    "floor": 0,
    "horizon": 1,
    "turnover_penalty": 1,
    "discount": 0.5,
}
_HISTORIES = [generate_cyclic_bars(seed, 20 * BARS_PER_YEAR) for seed in (1, 2)]
_TRAINING_HISTORIES = [bars.take_rows(slice(10 * BARS_PER_YEAR)) for bars in _HISTORIES]
_TEST_ROWS = np.arange(10 * BARS_PER_YEAR, 20 * BARS_PER_YEAR - 2)

Policy = Callable[[], list[np.ndarray]]
"""Returns each instrument's table of next levels, with shape (test days, levels)."""


class PeerEnvironment(gymnasium.Env):
    """The slot agent's task as a conventional environment, with one position and one step at a time."""

    def __init__(
        self, inputs: np.ndarray, returns: np.ndarray, costs: np.ndarray, is_continuous: bool
    ) -> None:
        """`returns` and `costs` (per unit of turnover) are divided by the daily volatility."""
        self._inputs, self._returns, self._costs = inputs, returns, costs
        self.observation_space = spaces.Box(-5, 5, (inputs.shape[1] + 1,), np.float32)
        self.action_space = spaces.Box(-1, 1, (1,)) if is_continuous else spaces.Discrete(len(LEVELS))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._row = self.np_random.integers(len(self._inputs) - _EPISODE_STEPS)
        self._end, self._position = self._row + _EPISODE_STEPS, self.np_random.choice(LEVELS)
        return self._get_observation(), {}

    def step(self, action):
        target = LEVELS[action] if isinstance(self.action_space, spaces.Discrete) else (action[0] + 1) / 2
        reward = target * self._returns[self._row] - abs(target - self._position) * self._costs[self._row]
        self._row, self._position = self._row + 1, target
        return self._get_observation(), float(reward), False, self._row == self._end, {}

    def _get_observation(self) -> np.ndarray:
        return np.append(self._inputs[self._row], self._position).astype(np.float32)


def measure_time_to_score(directory: Path) -> Iterator[Measurement]:
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        # The first fit in a process imports more of torch, so it is not timed.
        _fit_agent("ppo", 0, 4096)
        for algorithm in get_args(Algorithm):
            seconds = _measure_median_seconds(partial(_fit_agent, algorithm), 4096)
            peer_seconds = _measure_median_seconds(partial(_fit_peer, algorithm), 128)
            assert seconds < TIMEOUT_SECONDS, f"{algorithm} did not reach the score"
            name = "stable-baselines3" + (
                ", stopped short of the score at" if peer_seconds == TIMEOUT_SECONDS else ""
            )
            work = f"{algorithm.upper()}, to a score of {TARGET_SCORE} on a synthetic cycle"
            yield Measurement(work, seconds, peer=name, peer_value=peer_seconds, times=5)
    finally:
        torch.set_num_threads(thread_count)


def _measure_median_seconds(fit: Callable[[int, int], Policy], steps: int) -> float:
    times: list[float] = []
    # Once most seeds have timed out, the median is the timeout.
    while len(times) < SEED_COUNT and times.count(TIMEOUT_SECONDS) <= SEED_COUNT // 2:
        times.append(_measure_seconds_to_score(partial(fit, len(times)), steps))
    return statistics.median(times)


def _measure_seconds_to_score(fit: Callable[[int], Policy], steps: int) -> float:
    while True:
        start_time = time.process_time()
        policy = fit(steps)
        seconds = time.process_time() - start_time
        if seconds >= TIMEOUT_SECONDS or _compute_score(policy()) >= TARGET_SCORE:
            return min(seconds, TIMEOUT_SECONDS)
        steps *= 2


def _compute_score(tables: list[np.ndarray]) -> float:
    """Return the t-statistic of the profit in excess of the mean position's."""
    profits = []
    for bars, table in zip(_HISTORIES, tables, strict=True):
        level = 0
        position = LEVELS[[level := choices[level] for choices in table]]
        profits += [
            *(position - position.mean()) * (bars["open"][_TEST_ROWS + 2] / bars["open"][_TEST_ROWS + 1] - 1)
        ]
    return np.mean(profits) / max(np.std(profits), 1e-12) * np.sqrt(len(profits))


def _fit_agent(algorithm: Algorithm, seed: int, steps: int) -> Policy:
    (spec,) = (
        ArtDrl(algorithms=[algorithm], steps=steps, **_TASK).get_agent_specs(_TRADING_PARAMETERS).values()
    )
    agent, span = SlotAgent(spec), Span(*_HISTORIES[0].days[_TEST_ROWS[[0, -1]]].tolist())
    weights = agent.fit(_TRAINING_HISTORIES, seed, ModelRuntime())
    return lambda: [table["policy"] for table in agent.predict(weights, _HISTORIES, span, ModelRuntime())]


def _fit_peer(algorithm: Algorithm, seed: int, steps: int) -> Policy:
    deadline, rows = time.process_time() + TIMEOUT_SECONDS, np.arange(WARM_UP_BARS, 10 * BARS_PER_YEAR - 2)

    def compute_inputs(bars, rows):
        return compute_features(bars, _TASK["features"])[get_window_rows(rows)].reshape(len(rows), -1)

    volatility = np.concatenate(
        [compute_daily_volatility(bars["index"])[rows] for bars in _TRAINING_HISTORIES]
    )
    returns = np.concatenate(
        [bars["open"][rows + 2] / bars["open"][rows + 1] - 1 for bars in _TRAINING_HISTORIES]
    )
    environment = PeerEnvironment(
        np.concatenate([compute_inputs(bars, rows) for bars in _TRAINING_HISTORIES]),
        np.clip(returns / volatility, -8, 8),
        _TRADING_PARAMETERS.costs.per_trade[0] / volatility,
        is_continuous=algorithm == "ddpg",
    )
    algorithm_class = getattr(stable_baselines3, algorithm.upper())
    learner = algorithm_class("MlpPolicy", environment, gamma=_TASK["discount"], seed=seed, device="cpu")
    learner.set_logger(Logger(None, []))
    learner.learn(steps, callback=lambda *_: time.process_time() < deadline)

    def compute_table(days: np.ndarray) -> np.ndarray:
        observations = (np.column_stack([days, np.full(len(days), position)]) for position in LEVELS)
        actions = np.column_stack([learner.predict(batch, deterministic=True)[0] for batch in observations])
        return np.rint((actions + 1) / 2 * (len(LEVELS) - 1)).astype(int) if algorithm == "ddpg" else actions

    return lambda: [compute_table(compute_inputs(bars, _TEST_ROWS)) for bars in _HISTORIES]
