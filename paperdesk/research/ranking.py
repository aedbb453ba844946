"""Ranking a sweep's trials, with the statistics that correct for selecting the best of many."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import NormalDist
from typing import Any

import numpy as np

from paperdesk.analytics.returns import compute_sharpe, compute_sharpe_from_moments, compute_volatility
from paperdesk.market.bars import Floats
from paperdesk.research.grid import GridPoint
from paperdesk.research.trials import TrialResult

METRIC_NAMES = ("yearly_return", "volatility", "sharpe", "max_drawdown", "turnover", "yearly_costs")

_BLOCK_COUNT = 16
_MIN_BLOCK_DAYS = 4
_MAX_BATCH_CELLS = 1_000_000
# Sharpe ratios are compared at this precision, so that equal trials tie whatever the order of additions.
_DECIMALS = 10
_NORMAL = NormalDist()


@dataclass(frozen=True)
class RankedTrial:
    point: GridPoint
    result: TrialResult
    deflated_sharpe: float | None

    @property
    def metrics(self) -> dict[str, Any]:
        metrics = {name: getattr(self.result.performance, name) for name in METRIC_NAMES}
        return metrics | {"deflated_sharpe": self.deflated_sharpe}


@dataclass(frozen=True)
class Ranking:
    trials: list[RankedTrial]
    """In descending order of the deflated Sharpe ratio."""
    stored_trial_count: int
    """The number of trials that are stored in the sweep's directory."""
    expected_max_sharpe: float
    overfitting_probability: float | None


def rank_trials(
    point_results: Sequence[tuple[GridPoint, TrialResult]], sharpes: Sequence[float | None]
) -> Ranking:
    """`sharpes` has the annualized ratio of every stored trial, including those in `point_results`."""
    defined_sharpes = [sharpe for sharpe in sharpes if sharpe is not None]
    standard_deviation = float(np.std(defined_sharpes, ddof=1)) if len(defined_sharpes) > 1 else 0.0
    hurdle = compute_expected_max_sharpe(len(sharpes), standard_deviation)
    trials = [RankedTrial(point, result, _deflate_sharpe(result, hurdle)) for point, result in point_results]
    trials.sort(key=_get_sort_key, reverse=True)
    results = [result for _, result in point_results]
    overfitting = compute_overfitting_probability(_align_returns(results)) if results else None
    return Ranking(trials, len(sharpes), hurdle, overfitting)


def _get_sort_key(trial: RankedTrial) -> tuple[bool, float | None, float | None]:
    return trial.deflated_sharpe is not None, trial.deflated_sharpe, trial.result.performance.sharpe


def _deflate_sharpe(result: TrialResult, annual_hurdle: float) -> float | None:
    if result.performance.sharpe is None or not result.performance.volatility:
        return None
    returns = result.excess_returns["return"]
    # Books differ in trading days per year, so each converts the hurdle to a daily one with its own factor.
    daily_hurdle = annual_hurdle * float(compute_volatility(returns)) / result.performance.volatility
    return compute_deflated_sharpe(returns, daily_hurdle)


def _align_returns(results: Sequence[TrialResult]) -> Floats:
    """Return excess returns as days by trials, with 0 on the days that a book's markets are closed."""
    series = [result.excess_returns for result in results]
    days = np.unique(np.concatenate([returns.days for returns in series]))
    table = np.zeros((len(days), len(series)))
    for column, returns in enumerate(series):
        table[days.searchsorted(returns.days), column] = returns["return"]
    return table


def compute_expected_max_sharpe(trial_count: int, standard_deviation: float) -> float:
    """Return the expected maximum of `trial_count` Sharpe ratios with mean 0 and `standard_deviation`."""
    if trial_count < 2:
        return 0.0
    lower, upper = (_NORMAL.inv_cdf(1 - 1 / count) for count in (trial_count, trial_count * math.e))
    return standard_deviation * ((1 - np.euler_gamma) * lower + np.euler_gamma * upper)


def compute_probabilistic_sharpe(
    sharpe: float, hurdle: float, day_count: int, skewness: float, kurtosis: float
) -> float:
    """Return the confidence that the true daily Sharpe ratio exceeds `hurdle`. Normal `kurtosis` is 3."""
    variance = 1 - skewness * sharpe + (kurtosis - 1) / 4 * sharpe**2
    # The variance is zero only for returns that take two values.
    return _NORMAL.cdf((sharpe - hurdle) * math.sqrt((day_count - 1) / max(variance, 1e-12)))


def compute_deflated_sharpe(returns: Floats, hurdle: float) -> float:
    """Return the probabilistic Sharpe ratio of daily `returns`, which must vary, against a daily `hurdle`."""
    z_scores = (returns - returns.mean()) / returns.std()
    skewness = float((z_scores**3).mean())
    kurtosis = float((z_scores**4).mean())
    return compute_probabilistic_sharpe(
        float(compute_sharpe(returns)), hurdle, len(returns), skewness, kurtosis
    )


def compute_overfitting_probability(returns: Floats, block_count: int = _BLOCK_COUNT) -> float | None:
    """Return how often the best trial on half of the days ranks below the median on the other half (CSCV).

    `returns` is days by trials. Every choice of half of the consecutive blocks is evaluated, and a rank at
    the median counts as half. Returns None without two trials that differ, or with too few days.
    """
    day_count, trial_count = returns.shape
    if day_count < block_count * _MIN_BLOCK_DAYS or (returns == returns[:, :1]).all():
        return None
    blocks = np.array_split(returns, block_count)
    sizes = np.array([[len(block)] for block in blocks])
    sums, squares = (np.array([(block**power).sum(axis=0) for block in blocks]) for power in (1, 2))

    def compute_sharpes(block_masks: Floats) -> Floats:
        count = block_masks @ sizes
        mean = block_masks @ sums / count
        variance = block_masks @ squares / count - mean**2
        return compute_sharpe_from_moments(mean, variance).round(_DECIMALS)

    halves = combinations(range(block_count), block_count // 2)
    training_masks = np.array([[index in half for index in range(block_count)] for half in halves], float)
    batch_count = math.ceil(len(training_masks) * trial_count / _MAX_BATCH_CELLS)
    overfitted_count = 0.0
    for masks in np.array_split(training_masks, batch_count):
        in_sample = compute_sharpes(masks)
        out_of_sample = compute_sharpes(1 - masks)
        selected = np.take_along_axis(out_of_sample, in_sample.argmax(axis=1)[:, None], axis=1)
        overfitted_count += float((1 + np.sign(np.sign(out_of_sample - selected).sum(axis=1))).sum()) / 2
    return overfitted_count / len(training_masks)
