"""Confidence intervals of Sharpe ratios: percentile intervals from a circular block bootstrap.

Blocks of consecutive days are sampled because returns and their volatility are autocorrelated. The seed is
fixed, so the same returns always give the same interval.
"""

from dataclasses import dataclass

import numpy as np

from paperdesk.analytics.returns import compute_sharpe, compute_sharpe_from_moments
from paperdesk.market.bars import Floats

CONFIDENCE_LEVEL = 0.95
_RESAMPLE_COUNT = 2000
_MIN_RETURN_COUNT = 60
# Rounding in the cumulative sums gives a constant resample about this fraction of the series' variance.
_RELATIVE_VARIANCE_TOLERANCE = 1e-10


@dataclass(frozen=True)
class Interval:
    estimate: float
    low: float
    high: float


def compute_sharpe_interval(returns: Floats, periods_per_year: float, seed: int = 0) -> Interval | None:
    """Return the annualized Sharpe ratio's interval, or None if `returns` are constant or fewer than 60."""
    return _bootstrap_interval(np.array([returns], dtype=float), [1], periods_per_year, seed)


def compute_sharpe_difference_interval(
    returns: Floats, benchmark_returns: Floats, periods_per_year: float, seed: int = 0
) -> Interval | None:
    """Return the interval of the Sharpe ratio of `returns` minus that of `benchmark_returns`.

    Both cover the same days and are resampled with the same blocks, so their common sampling error cancels.
    """
    series = np.array([returns, benchmark_returns], dtype=float)
    return _bootstrap_interval(series, [1, -1], periods_per_year, seed)


def get_block_length(day_count: int) -> int:
    """Return twice the cube root, the optimal length's growth rate: 13 days for one year, 27 for ten."""
    return round(2 * float(np.cbrt(day_count)))


def _bootstrap_interval(
    series: Floats, signs: list[int], periods_per_year: float, seed: int
) -> Interval | None:
    """Return the interval of the sum of the Sharpe ratios of the rows of `series`, each with its sign."""
    day_count = series.shape[1]
    if day_count < _MIN_RETURN_COUNT or not np.isfinite(series).all() or not np.ptp(series, axis=1).all():
        return None
    lengths = np.diff([*range(0, day_count, get_block_length(day_count)), day_count])
    starts = np.random.default_rng(seed).integers(day_count, size=(_RESAMPLE_COUNT, len(lengths)))
    weights = np.array(signs) * np.sqrt(periods_per_year)
    samples = weights @ np.array([_resample_sharpes(returns, starts, starts + lengths) for returns in series])
    low, high = np.quantile(samples, [(1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2])
    estimate = weights @ compute_sharpe(series.T)
    return Interval(float(estimate), float(low), float(high))


def _resample_sharpes(returns: Floats, starts: np.ndarray, stops: np.ndarray) -> Floats:
    """Return each resample's Sharpe ratio. Block sums come from cumulative sums, to avoid copying blocks."""

    def compute_means(values: Floats) -> Floats:
        cumulative_sums = np.concatenate([[0], np.cumsum(np.tile(values, 2))])
        return np.asarray((cumulative_sums[stops] - cumulative_sums[starts]).sum(axis=1) / len(values))

    mean = compute_means(returns)
    variance = (compute_means(returns**2) - mean**2) * len(returns) / (len(returns) - 1)
    return compute_sharpe_from_moments(mean, variance, _RELATIVE_VARIANCE_TOLERANCE * returns.var())
