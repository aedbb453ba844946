"""Synthetic bars with a learnable cycle. CUDA hosts import this module on Python 3.12."""

import numpy as np
import pandas as pd

from paperdesk.market.bars import Bars, add_total_return_index
from paperdesk.market.calendar import to_days

BARS_PER_YEAR = 261


def generate_cyclic_bars(seed: int, bar_count: int, end: str = "2025-01-31", frequency: str = "B") -> Bars:
    """Return a random walk whose drift is a sine with a period of 80 bars.

    The amplitude is 0.6 of the daily volatility. `frequency` is "B" for weekdays or "D" for all days.
    """
    generator = np.random.default_rng(seed)
    drift = 0.006 * np.sin(2 * np.pi * np.arange(bar_count) / 80)
    overnight_returns = generator.normal(0, 0.004, bar_count)
    session_returns = generator.normal(drift, 0.009)
    closes = 100 * np.exp(np.cumsum(overnight_returns + session_returns))
    opens = closes / np.exp(session_returns)
    range_factors = 1 + np.abs(generator.normal(0, 0.005, bar_count))
    columns = {
        "open": opens,
        "high": np.maximum(opens, closes) * range_factors,
        "low": np.minimum(opens, closes) / range_factors,
        "close": closes,
        "volume": generator.integers(1_000, 9_000, bar_count).astype(float),
        "dividend": np.zeros(bar_count),
        "split": np.ones(bar_count),
    }
    dates = pd.date_range(end=end, periods=bar_count, freq=frequency)
    return add_total_return_index(Bars(to_days(dates.to_numpy()), columns))
