"""The agents' training environments, which simulate many episodes at once as arrays."""

from abc import abstractmethod
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common.vec_env import VecEnv

from paperdesk.market.bars import Bars, Floats, get_fill_prices
from paperdesk.market.costs import compute_accrual
from paperdesk.market.data import Panel
from paperdesk.portfolio.agents.features import (
    Indices,
    compute_book_features,
    compute_features,
    get_window_rows,
)
from paperdesk.portfolio.agents.spec import (
    AgentSpec,
    BookSpec,
    SlotSpec,
    convert_actions_to_weights,
    get_position_levels,
)
from paperdesk.signals.model import MIN_SAMPLES, InsufficientHistoryError
from paperdesk.signals.volatility import MIN_VOLATILITY, compute_daily_volatility

ENVIRONMENT_COUNT = 256
WARM_UP_BARS = 60

_MEAN_EPISODE_STEPS = 64
_RISK_FREE_RATE = 0.02
# These two prevent division by zero when there is no drawdown or no forecast error.
_MIN_DRAWDOWN = 0.01
_MIN_FORECAST_ERROR = 1e-4
_PERCENT = 100


class TradingEnvironment(VecEnv):
    """A vectorized environment whose observation is a sample index followed by the positions.

    The network looks up the features in `sample_features`, so the size of a replay buffer does not depend
    on the number of features.
    """

    render_mode = None

    def __init__(
        self,
        sample_features: Floats,
        next_sample_indices: Indices,
        position_count: int,
        action_space: spaces.Space[Any],
        seed: int,
    ) -> None:
        """`sample_features` has shape (samples, days, features). A next index of -1 ends the episode."""
        sample_count = len(sample_features)
        if sample_count < MIN_SAMPLES:
            raise InsufficientHistoryError(sample_count)
        self.sample_features = sample_features.astype(np.float32)
        self.sample_indices = np.zeros(ENVIRONMENT_COUNT, dtype=np.int64)
        self.positions = np.zeros((ENVIRONMENT_COUNT, position_count))
        self._next_sample_indices = next_sample_indices
        self._generator = np.random.default_rng(seed)
        observation_space = spaces.Box(-1.0, sample_count, (1 + position_count,), np.float32)
        super().__init__(ENVIRONMENT_COUNT, observation_space, action_space)

    @abstractmethod
    def apply_actions(self, actions: NDArray[Any]) -> Floats:
        """Update `positions` and return each environment's reward."""

    @abstractmethod
    def reset_positions(self, environment_indices: Indices) -> None:
        """Draw the initial positions of the environments that start an episode."""

    def reset(self) -> NDArray[np.float32]:
        return self._start_episodes(np.arange(ENVIRONMENT_COUNT))

    def step_async(self, actions: NDArray[Any]) -> None:
        self._actions = actions

    def step_wait(self) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any], list[dict[str, Any]]]:
        rewards = self.apply_actions(self._actions).astype(np.float32)
        self.sample_indices = self._next_sample_indices[self.sample_indices]
        is_truncated = self._generator.random(ENVIRONMENT_COUNT) < 1 / _MEAN_EPISODE_STEPS
        is_done = (self.sample_indices < 0) | is_truncated
        observations = self._start_episodes(np.flatnonzero(is_done))
        return observations, rewards, is_done, [{} for _ in range(ENVIRONMENT_COUNT)]

    def _start_episodes(self, environment_indices: Indices) -> NDArray[np.float32]:
        """Restart the given environments at random samples and return the observations of all."""
        self.sample_indices[environment_indices] = self._generator.integers(
            len(self.sample_features), size=len(environment_indices)
        )
        self.reset_positions(environment_indices)
        return np.column_stack([self.sample_indices, self.positions]).astype(np.float32)

    # The remaining VecEnv methods address wrapped environments, of which there are none.

    def close(self) -> None:
        pass

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self, attr_name)] * ENVIRONMENT_COUNT

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        raise NotImplementedError

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> list[Any]:
        raise NotImplementedError

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False] * ENVIRONMENT_COUNT


class SlotEnvironment(TradingEnvironment):
    """Trains a slot agent. The reward is the return of one position minus its costs.

    The "deviations" reward is divided by volatility, so that the most volatile instrument does not dominate.
    """

    def __init__(self, spec: SlotSpec, histories: dict[int, Bars], seed: int) -> None:
        """The keys of `histories` are instrument indices in the book."""
        tables = [
            _build_slot_samples(spec, instrument_index, bars)
            for instrument_index, bars in histories.items()
            if len(bars) > WARM_UP_BARS + spec.horizon + 1
        ]
        if not tables:
            raise InsufficientHistoryError(0)
        self._samples = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
        self._spec = spec
        self._levels = get_position_levels(spec.levels, spec.short, spec.floor)
        is_last = self._samples["is_last"]
        next_sample_indices = np.where(is_last, -1, np.arange(len(is_last)) + spec.horizon)
        action_space = (
            spaces.Box(-1.0, 1.0, (1,)) if spec.algorithm == "ddpg" else spaces.Discrete(spec.levels)
        )
        super().__init__(self._samples.pop("features"), next_sample_indices, 1, action_space, seed)

    def reset_positions(self, environment_indices: Indices) -> None:
        self.positions[environment_indices, 0] = self._generator.choice(
            self._levels, len(environment_indices)
        )

    def apply_actions(self, actions: NDArray[Any]) -> Floats:
        if self._spec.algorithm == "ddpg":
            targets = np.interp(actions[:, 0], [-1, 1], self._levels[[0, -1]])
        else:
            targets = self._levels[actions]
        returns, trade_costs, borrow_costs, volatility = (
            self._samples[name][self.sample_indices]
            for name in ("return", "trade_cost", "borrow_cost", "volatility")
        )
        costs = np.abs(targets - self.positions[:, 0]) * trade_costs + np.maximum(-targets, 0) * borrow_costs
        self.positions[:, 0] = targets
        if self._spec.reward == "log-balance":
            return np.asarray(_PERCENT * np.log(np.maximum(1 + targets * returns - costs, 0.01)))
        return np.asarray(targets * np.clip(returns / volatility, -8, 8) - costs / volatility)


def _build_slot_samples(spec: SlotSpec, instrument_index: int, bars: Bars) -> dict[str, NDArray[Any]]:
    """Return one sample per decision day, with the return from its fill to the next decision's fill."""
    fill_prices = get_fill_prices(bars, spec.fill == "close", instrument_index in spec.at_close)
    fill_delay = int(spec.fill == "next")
    horizon = spec.horizon
    stop = len(bars) - horizon - fill_delay
    rows = np.arange(max(WARM_UP_BARS, stop - spec.train_bars), stop)
    holding_days = bars.days[rows + fill_delay + horizon] - bars.days[rows + fill_delay]
    return {
        "features": compute_features(bars, spec.features).astype(np.float32)[get_window_rows(rows)],
        "return": fill_prices[rows + horizon] / fill_prices[rows] - 1,
        "volatility": compute_daily_volatility(bars["index"])[rows] * np.sqrt(horizon),
        "trade_cost": _get_trade_costs(spec, instrument_index, bars)[rows] * spec.turnover_penalty,
        "borrow_cost": compute_accrual(spec.borrow_rates[instrument_index], 1) * holding_days,
        "is_last": rows + horizon >= stop,
    }


class BookEnvironment(TradingEnvironment):
    """Trains a book agent, with the reward of NEPO ("sharpe") or of ART-DRL's first method ("calmar")."""

    def __init__(self, spec: BookSpec, panel: Panel, seed: int) -> None:
        self._spec = spec
        next_rows = panel.days.searchsorted(panel.days + spec.period)
        # An order on the last day has no fill price yet.
        stop = int(next_rows.searchsorted(len(panel.days) - 1))
        self._panel_rows = rows = np.arange(max(WARM_UP_BARS, stop - spec.train_bars), stop)
        fill_prices = panel.align_arrays(
            [
                get_fill_prices(bars, spec.fill == "close", instrument_index in spec.at_close)
                for instrument_index, bars in enumerate(panel.bars)
            ]
        )
        self._period_returns = np.nan_to_num(fill_prices[next_rows[rows]] / fill_prices[rows] - 1)
        self._daily_log_returns = np.nan_to_num(np.diff(np.log(panel["index"]), axis=0, prepend=np.nan))
        self._is_listed = panel.is_listed[rows]
        trade_costs = [_get_trade_costs(spec, index, bars) for index, bars in enumerate(panel.bars)]
        self._trade_costs = np.nan_to_num(panel.align_arrays(trade_costs)[rows])
        if spec.reward == "sharpe":
            self._forecast_errors = np.fmax(panel["forecast_error"][rows], _MIN_FORECAST_ERROR)
        self._log_equity, self._peak_log_equity, self._max_drawdown = np.zeros((3, ENVIRONMENT_COUNT))
        instrument_count = len(panel.names)
        super().__init__(
            compute_book_features(panel, spec.features, rows),
            np.where(next_rows[rows] < stop, next_rows[rows] - rows[:1].sum(), -1),
            instrument_count,
            spaces.Discrete(instrument_count + 1)
            if spec.algorithm == "dqn"
            else spaces.Box(-1.0, 1.0, (instrument_count,)),
            seed,
        )

    def reset_positions(self, environment_indices: Indices) -> None:
        is_listed = self._is_listed[self.sample_indices[environment_indices]]
        actions = self._generator.uniform(-1, 1, is_listed.shape)
        self.positions[environment_indices] = convert_actions_to_weights("ddpg", actions, is_listed)
        for values in (self._log_equity, self._peak_log_equity, self._max_drawdown):
            values[environment_indices] = 0

    def apply_actions(self, actions: NDArray[Any]) -> Floats:
        old_weights = self.positions
        weights = convert_actions_to_weights(
            self._spec.algorithm, actions, self._is_listed[self.sample_indices]
        )
        self.positions = weights
        returns = self._period_returns[self.sample_indices]
        trade_costs = np.abs(weights - old_weights) * self._trade_costs[self.sample_indices]
        net_returns = (weights * returns - trade_costs).sum(axis=1)
        if self._spec.reward == "calmar":
            return self._compute_calmar_reward(net_returns)
        no_trade_score = self._compute_sharpe_per_error(old_weights, (old_weights * returns).sum(axis=1))
        return self._compute_sharpe_per_error(weights, net_returns) - no_trade_score

    def _compute_calmar_reward(self, returns: Floats) -> Floats:
        """Update the episode's equity and maximum drawdown, and return the reward."""
        log_returns = np.log(np.maximum(1 + returns, 0.01))
        self._log_equity += log_returns
        self._peak_log_equity = np.maximum(self._peak_log_equity, self._log_equity)
        self._max_drawdown = np.maximum(
            self._max_drawdown, -np.expm1(self._log_equity - self._peak_log_equity)
        )
        calmar = log_returns / (self._max_drawdown + _MIN_DRAWDOWN)
        volatility = self._compute_volatility(self.positions)
        reward: Floats = log_returns + self._spec.alpha * calmar - self._spec.beta * volatility
        return _PERCENT * reward

    def _compute_sharpe_per_error(self, weights: Floats, returns: Floats) -> Floats:
        """Return one period's excess return over trailing volatility, divided by the forecast error."""
        period = self._spec.period
        excess_returns = returns - compute_accrual(_RISK_FREE_RATE, period)
        sharpe = excess_returns / self._compute_volatility(weights) / np.sqrt(period)
        forecast_error = (weights * self._forecast_errors[self.sample_indices]).sum(axis=1)
        ratio: Floats = sharpe / np.maximum(forecast_error, _MIN_FORECAST_ERROR)
        return np.clip(ratio / _PERCENT, -8, 8)

    def _compute_volatility(self, weights: Floats) -> Floats:
        """Return the daily volatility of each row of `weights` over the last `WARM_UP_BARS` days."""
        rows = self._panel_rows[self.sample_indices, None] - np.arange(WARM_UP_BARS)
        volatility: Floats = np.einsum("cda,ca->cd", self._daily_log_returns[rows], weights).std(axis=1)
        return np.maximum(volatility, MIN_VOLATILITY)


def _get_trade_costs(spec: AgentSpec, instrument_index: int, bars: Bars) -> Floats:
    """Return the cost rate of a trade on each bar. It varies if the book pays commissions."""
    return bars.columns.get("trade_cost", np.full(len(bars), spec.trade_costs[instrument_index]))
