"""Simple returns and their risk measures.

Time runs along the first axis. A result is per period unless the function takes `periods_per_year`.
"""

import numpy as np

from paperdesk.market.bars import Floats
from paperdesk.market.calendar import DAYS_PER_YEAR, Days

# Keeps a ratio finite for returns that are constant or never negative.
_MIN_RISK = 1e-6


def compute_returns(equity: Floats) -> Floats:
    """Return the simple return between each two consecutive values."""
    return equity[1:] / equity[:-1] - 1


def count_years(days: Days) -> float:
    """Return the time from the first to the last of `days`, in years."""
    return float(days[-1] - days[0]) / DAYS_PER_YEAR


def compute_periods_per_year(days: Days) -> float:
    """Return the number of returns per year: 365 for a book with crypto, and about 252 without."""
    return (len(days) - 1) / count_years(days)


def compute_drawdowns(equity: Floats, opening_equity: float) -> Floats:
    """Return each day's decline from the running maximum of equity, as a positive fraction."""
    return 1 - equity / np.maximum(np.maximum.accumulate(equity), opening_equity)


def compute_max_drawdown(returns: Floats) -> Floats:
    equity = np.cumprod(1 + returns, axis=0, dtype=np.float64)
    max_drawdown: Floats = compute_drawdowns(equity, 1).max(axis=0)
    return max_drawdown


def compute_volatility(returns: Floats, periods_per_year: float = 1) -> Floats:
    """Return the sample standard deviation, which is 0 for a single return."""
    volatility: Floats = returns.std(axis=0, ddof=min(len(returns) - 1, 1)) * float(np.sqrt(periods_per_year))
    return volatility


def compute_sharpe(returns: Floats, periods_per_year: float = 1) -> Floats:
    """Return the mean over the sample standard deviation. Subtract the risk-free return first."""
    scaled_mean = returns.mean(axis=0) * float(np.sqrt(periods_per_year))
    return _divide_by_risk(scaled_mean, compute_volatility(returns))


def compute_sharpe_from_moments(mean: Floats, variance: Floats, min_variance: float = 0) -> Floats:
    """Return the Sharpe ratios of samples that are known only by their moments.

    A sample whose `variance` is at most `min_variance`, such as that of a book in cash, scores 0.
    """
    return mean / np.sqrt(np.where(variance > min_variance, variance, np.inf))


def compute_sortino(returns: Floats) -> Floats:
    """Return the mean over the downside deviation: the root mean square of returns, with gains set to 0."""
    return _divide_by_risk(returns.mean(axis=0), np.sqrt((np.minimum(returns, 0) ** 2).mean(axis=0)))


def compute_calmar(returns: Floats) -> Floats:
    return _divide_by_risk(returns.mean(axis=0), compute_max_drawdown(returns))


def compute_omega(returns: Floats) -> Floats:
    return _divide_by_risk(np.maximum(returns, 0).sum(axis=0), np.maximum(-returns, 0).sum(axis=0))


def _divide_by_risk(gain: Floats, risk: Floats) -> Floats:
    return gain / np.maximum(risk, _MIN_RISK)
