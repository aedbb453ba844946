"""Trailing means and volatility.

They use cumulative sums, so appending later bars does not change any bit of an earlier value.
"""

import numpy as np

from paperdesk.market.bars import Bars, Floats, Mask
from paperdesk.market.calendar import DAYS_PER_YEAR

MIN_VOLATILITY = 1e-4
"""The lower bound of daily volatility, which prevents division by zero for a constant price."""

VOLATILITY_WINDOW = 60

_MIN_BASELINE_BARS = 120
_MIN_HIGH_YEARLY_VOLATILITY = 0.05


def compute_log_returns(index: Floats) -> Floats:
    """Return the log return of each bar, which is zero for the first."""
    log_prices = np.log(index)
    returns: Floats = log_prices - np.concatenate([log_prices[:1], log_prices[:-1]])
    return returns


def compute_trailing_mean(values: Floats, window: int) -> Floats:
    """Return the mean of the last `window` values at each index, or of all values if there are fewer."""
    sums = values.cumsum()
    initial_means = sums[:window] / np.arange(1.0, min(window, len(values)) + 1)
    if len(values) <= window:
        return initial_means
    return np.concatenate([initial_means, (sums[window:] - sums[:-window]) / window])


def compute_trailing_std(values: Floats, window: int) -> Floats:
    return _compute_std_from_mean(values, compute_trailing_mean(values, window), window)


def _compute_std_from_mean(values: Floats, mean: Floats, window: int) -> Floats:
    return np.sqrt(np.maximum(compute_trailing_mean(values**2, window) - mean**2, 0))


def compute_daily_volatility(index: Floats, window: int = VOLATILITY_WINDOW) -> Floats:
    """Return the trailing standard deviation of log returns, with a minimum of `MIN_VOLATILITY`."""
    return np.maximum(compute_trailing_std(compute_log_returns(index), window), MIN_VOLATILITY)


def detect_high_volatility(bars: Bars, window: int) -> Mask:
    """Return where trailing volatility exceeds its baseline mean by more than one standard deviation.

    The baseline consists of all earlier values, of which there must be at least 120. Volatility under 5%
    a year is never high.
    """
    is_high_volatility = np.zeros(len(bars), dtype=bool)
    if len(bars) <= window + _MIN_BASELINE_BARS:
        return is_high_volatility
    volatility = compute_daily_volatility(bars["index"], window)[window:]
    expanding_window = len(volatility) + 1
    mean = compute_trailing_mean(volatility, expanding_window)
    # The margin prevents rounding errors from flagging a series with constant volatility.
    threshold = (mean + _compute_std_from_mean(volatility, mean, expanding_window)) * (1 + 1e-6)
    is_above_baseline = volatility[_MIN_BASELINE_BARS:] > threshold[_MIN_BASELINE_BARS - 1 : -1]

    bars_per_year = window * DAYS_PER_YEAR / (bars.days[window:] - bars.days[:-window])
    is_above_floor = volatility * np.sqrt(bars_per_year) >= _MIN_HIGH_YEARLY_VOLATILITY
    is_high_volatility[window + _MIN_BASELINE_BARS :] = (
        is_above_baseline & is_above_floor[_MIN_BASELINE_BARS:]
    )
    return is_high_volatility
