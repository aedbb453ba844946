"""Evaluation by the papers' conventions: one train/test split, weights times returns, and their metrics."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.stats import binomtest

from paperdesk.analytics.returns import (
    compute_max_drawdown,
    compute_omega,
    compute_sharpe,
    compute_sortino,
    compute_volatility,
)
from paperdesk.bus.models import create_model
from paperdesk.market.bars import Bars, Floats, Mask, create_empty_bars, get_fill_prices
from paperdesk.market.calendar import MIN_DAY, Days, Span
from paperdesk.market.data import MarketData, Panel
from paperdesk.market.targets import KEEP, AccountSnapshot, Holding
from paperdesk.portfolio.strategy import Strategy
from paperdesk.portfolio.view import TradingParameters, View, ViewData, compute_drifted_weights
from paperdesk.signals.model import ModelRuntime

type Policies = dict[str, list[Bars]]

TRADING_DAYS_PER_YEAR = 252
"""The convention of all four papers."""


def compute_net_returns(weights: Floats, relatives: Floats, cost: Floats | float = 0) -> Floats:
    """Return each day's return on `weights`, net of `cost` per unit of weight traded to reach them."""
    gross_returns = 1 + (weights * (relatives - 1)).sum(axis=1)
    drifted_weights = np.vstack([0 * weights[0], compute_drifted_weights(weights, relatives)[:-1]])
    returns: Floats = gross_returns * (1 - (np.abs(weights - drifted_weights) * cost).sum(axis=1)) - 1
    return returns


def to_date_index(days: Days) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(days.astype("datetime64[D]"), name="date")


@dataclass(frozen=True)
class Trial:
    """Trains a strategy once, on the days before `test_span`, and tests it on `test_span`."""

    histories: dict[str, Bars]
    trading_parameters: TradingParameters
    test_span: Span
    """The days on which the strategy decides."""

    @cached_property
    def _panel(self) -> Panel:
        last_day = max(int(bars.days[-1]) for bars in self.histories.values())
        return Panel(
            MarketData(self.histories, {}, create_empty_bars()), list(self.histories), Span(MIN_DAY, last_day)
        )

    @cached_property
    def _decision_rows(self) -> Days:
        rows = np.arange(len(self._panel.days) - 1)
        return rows[np.isin(self._panel.days[:-1], self.test_span.get_days())]

    @cached_property
    def relatives(self) -> Floats:
        """The price relatives from each decision's fill to the next decision's fill."""
        panel, fills_at_close = self._panel, self.trading_parameters.fill == "close"
        fills = panel.align_arrays(
            [get_fill_prices(bars, fills_at_close, at_close=False) for bars in panel.bars]
        )
        relatives: Floats = np.nan_to_num(fills[self._decision_rows + 1] / fills[self._decision_rows], nan=1)
        return relatives

    def fit_policies(self, strategy: Strategy) -> Policies:
        """Fit the strategy's agents on the days before `test_span`, and return their outputs for it."""
        histories = list(self.histories.values())
        policies = {}
        training_histories = [bars.select_span(Span(MIN_DAY, self.test_span.first - 1)) for bars in histories]
        for name, spec in strategy.get_agent_specs(self.trading_parameters).items():
            model = create_model(name, spec.model_dump_json())
            policies[name] = model.predict(
                model.fit(training_histories, 0, ModelRuntime()), histories, self.test_span, ModelRuntime()
            )
        return policies

    def compute_weights(self, strategy: Strategy, policies: Policies) -> Floats:
        """Return the weights after each day's decision. Between rebalances they drift with prices."""
        view_data = ViewData(self._panel, self.trading_parameters, strategy.signals, policies)
        names = self.trading_parameters.instruments
        view = View(view_data, 0, {})
        current_weights = np.zeros(len(names))
        weights = []
        for day_index, (row, relative) in enumerate(
            zip(self._decision_rows.tolist(), self.relatives, strict=True)
        ):
            held_weights = dict(zip(names, current_weights.tolist(), strict=True))
            view = View(
                view_data, row, view.state, _build_account(held_weights) if strategy.reads_account else None
            )
            if day_index % strategy.rebalance_every == 0 and (target := strategy.decide(view)) is not None:
                current_weights = np.array(
                    [
                        held_weights[name] if target.get(name) is KEEP else target.get(name, 0.0)
                        for name in names
                    ]
                )
            weights.append(current_weights)
            current_weights = compute_drifted_weights(current_weights, relative)
        return np.array(weights)

    def evaluate_strategy(self, strategy: Strategy) -> pd.Series[float]:
        return self.compute_returns(self.compute_weights(strategy, self.fit_policies(strategy)))

    def compute_returns(self, weights: Floats) -> pd.Series[float]:
        """Return daily returns net of costs, indexed by the day after each decision."""
        returns = compute_net_returns(weights, self.relatives, self.trading_parameters.costs.per_trade)
        return pd.Series(returns, to_date_index(self._panel.days[self._decision_rows + 1]))


def _build_account(weights: dict[str, float]) -> AccountSnapshot:
    """Return an account with an equity of 1, whose quantities are its weights."""
    positions = {name: Holding(weight, weight, None, None) for name, weight in weights.items() if weight}
    return AccountSnapshot(1.0, 1 - sum(weights.values()), positions, orders=[], fills=[], cash_flow=0.0)


def compute_return_metrics(
    returns: Floats | pd.Series[float], risk_free: Floats | float = 0
) -> dict[str, float]:
    """Return annualized metrics of daily `returns`. Sharpe and Sortino subtract the daily `risk_free`."""
    daily_returns = np.asarray(returns)
    excess_returns = daily_returns - risk_free
    annual_return = float(np.prod(1 + daily_returns) ** (TRADING_DAYS_PER_YEAR / len(daily_returns)) - 1)
    drawdown = float(compute_max_drawdown(daily_returns))
    return {
        "return": annual_return,
        "volatility": float(compute_volatility(daily_returns, TRADING_DAYS_PER_YEAR)),
        "sharpe": float(compute_sharpe(excess_returns, TRADING_DAYS_PER_YEAR)),
        "sortino": float(compute_sortino(excess_returns) * TRADING_DAYS_PER_YEAR**0.5),
        # The papers divide the compound annual return, whereas `compute_calmar` divides the mean return.
        "calmar": annual_return / drawdown if drawdown else np.nan,
        "drawdown": drawdown,
        "omega": float(compute_omega(daily_returns)),
    }


def compute_classification_metrics(predicted_up: Mask, actual_up: Mask) -> dict[str, float]:
    """Return the accuracy, Cohen's kappa, and the positive and negative predictive values."""
    accuracy = _compute_rate(predicted_up == actual_up)
    chance_both_up = _compute_rate(predicted_up) * _compute_rate(actual_up)
    chance_both_down = _compute_rate(~predicted_up) * _compute_rate(~actual_up)
    chance_accuracy = chance_both_up + chance_both_down
    return {
        "accuracy": accuracy,
        "kappa": (accuracy - chance_accuracy) / (1 - chance_accuracy) if chance_accuracy < 1 else np.nan,
        "ppv": _compute_rate(actual_up[predicted_up]),
        "npv": _compute_rate(~actual_up[~predicted_up]),
    }


def compute_accuracy_interval(predicted_up: Mask, actual_up: Mask, horizon: int) -> dict[str, float]:
    """Return the accuracy's 95% Wilson interval and the base rate, or `{}` for under `horizon` samples.

    Daily predictions overlap, so only one per `horizon` days counts as independent.
    """
    if not (independent_count := len(actual_up) // horizon):
        return {}
    correct_count = round(_compute_rate(predicted_up == actual_up) * independent_count)
    low, high = binomtest(correct_count, independent_count).proportion_ci(method="wilson")
    return {"low": low, "high": high, "base_rate": _compute_rate(actual_up)}


def _compute_rate(mask: Mask) -> float:
    return float(mask.mean()) if len(mask) else np.nan
