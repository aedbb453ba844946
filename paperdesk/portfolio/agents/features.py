"""The agents' input features, in named groups. Each feature is centered on zero and of order one."""

from collections.abc import Callable, Sequence

import numpy as np
import talib
from numpy.typing import NDArray

from paperdesk.market.bars import Bars, Floats, scale_to_index
from paperdesk.market.data import Panel
from paperdesk.portfolio.agents.spec import Group
from paperdesk.signals.indicators import compute_scale_free_indicators, get_adjusted_volume, stack_features
from paperdesk.signals.volatility import compute_daily_volatility, compute_log_returns, compute_trailing_mean

Indices = NDArray[np.int64]

WINDOW_BARS = 5
"""The number of consecutive bars in one network input."""


def compute_features(bars: Bars, groups: Sequence[Group]) -> Floats:
    """Return one instrument's features, with shape (bars, features)."""
    return stack_features([feature for group in groups for feature in _FEATURE_GROUPS[group](bars)])


def compute_book_features(panel: Panel, groups: Sequence[Group], rows: Indices) -> Floats:
    """Return all instruments' features, with shape (rows, days, features); zero before the first bar."""
    tables = [compute_features(bars, groups) for bars in panel.bars]
    # A bar index of -1 means that there is no bar yet, and selects the appended row of zeros.
    padded = [np.vstack([table, np.zeros(table.shape[1])]) for table in tables]
    window_rows = panel.bar_indices[get_window_rows(rows)]
    return np.concatenate([table[window_rows[..., index]] for index, table in enumerate(padded)], axis=-1)


def get_window_rows(rows: Indices) -> Indices:
    """Return the indices of the five bars ending at each of `rows`, padded by repeating the first bar."""
    window_rows: Indices = np.maximum(rows[:, None] + np.arange(1 - WINDOW_BARS, 1), 0)
    return window_rows


def _compute_volatility_features(bars: Bars) -> list[Floats]:
    index = bars["index"]
    volatility = compute_daily_volatility(index)
    upper, middle, lower = talib.BBANDS(index, 20)
    return [
        # Costs do not scale with volatility, so the agent also needs its absolute level.
        np.log(volatility / 0.015),
        2 * np.log(compute_daily_volatility(index, 20) / volatility),
        2 * (np.sqrt(talib.EMA(compute_log_returns(index) ** 2, 10)) / volatility - 1),
        (upper - lower) / middle / volatility / 4 - 2,
    ]


def _compute_forecast_features(bars: Bars) -> list[Floats]:
    error = np.maximum(bars["forecast_error"], 1e-4)
    return [4 * bars["forecast"] / error, np.log(error / compute_daily_volatility(bars["index"]) / 2)]


def _compute_paper_features(bars: Bars) -> list[Floats]:
    """Return the ART-DRL paper's 30 features, with price levels as scaled distances from the close."""
    close = bars["index"]
    volatility = compute_daily_volatility(close)
    volume = get_adjusted_volume(bars)
    open_price, high, low = (scale_to_index(bars, price) for price in ("open", "high", "low"))

    def compute_distance(series: Floats, length: float) -> Floats:
        distance: Floats = (series / close - 1) / volatility / np.sqrt(length)
        return distance

    def get_lagged_close(lag: int) -> Floats:
        return close[np.maximum(np.arange(len(close)) - lag, 0)]

    tenkan, kijun, span_b = (talib.MIDPRICE(high, low, length) for length in (9, 26, 52))
    span_a = (tenkan + kijun) / 2
    return [
        *(compute_distance(price, 1) for price in (open_price, high, low)),
        *(compute_distance(get_lagged_close(length), length) for length in (1, 5, 10)),
        np.log((volume + 1) / (compute_trailing_mean(volume, 20) + 1)),
        *(
            compute_distance(mean(close, length), length / 3)
            for mean in (talib.SMA, talib.EMA)
            for length in (50, 200)
        ),
        (talib.RSI(close, 14) - 50) / 15,
        *(series / close / volatility for series in talib.MACD(close, 12, 26, 9)),
        talib.SMA(talib.TRANGE(high, low, close), 14) / close / volatility - 1,
        *(compute_distance(band, 20) for band in talib.BBANDS(close, 20)),
        # Ichimoku. The lagging span is the close of 26 bars ago, because the charted one would be lookahead.
        *map(compute_distance, (tenkan, kijun, span_a, span_b, get_lagged_close(26)), (3, 9, 6, 17, 26)),
        compute_distance(span_a, 6) - compute_distance(span_b, 6),
        compute_distance(tenkan, 3) - compute_distance(kijun, 3),
        *_compute_volatility_features(bars),
    ]


_FEATURE_GROUPS: dict[Group, Callable[[Bars], list[Floats]]] = {
    "indicators": lambda bars: [*compute_scale_free_indicators(bars).T],
    "volatility": _compute_volatility_features,
    "forecast": _compute_forecast_features,
    "forest": lambda bars: [8 * (bars["up_probability"] - 0.5)],
    "paper": _compute_paper_features,
}
