"""The 13 technical indicators of Sadorsky (2021), on the total-return index."""

import numpy as np
import talib
from talib._ta_lib import MA_Type

from paperdesk.market.bars import Bars, Floats, scale_to_index
from paperdesk.signals.volatility import compute_daily_volatility, compute_trailing_mean

INDICATOR_WARM_UP_BARS = 199
"""The first row on which every indicator is defined."""

_CHANGE_WINDOW = 20


def get_adjusted_volume(bars: Bars) -> Floats:
    # Volume is expressed in the first bar's shares, so that a split does not change its scale.
    volume: Floats = np.where(np.isnan(bars["volume"]), 0, bars["volume"]) / bars["shares"]
    return volume


def compute_indicators(bars: Bars) -> dict[str, Floats]:
    """Return the indicators as R's TTR package defines them, with its default periods; NaN in warm-up."""
    close, volume = bars["index"], get_adjusted_volume(bars)
    high, low = scale_to_index(bars, "high"), scale_to_index(bars, "low")
    fast_k, fast_d = talib.STOCHF(high, low, close, 14, 3)
    macd = talib.PPO(close, 12, 26, MA_Type.EMA)
    return {
        "rsi": talib.RSI(close, 14),
        "fast_k": fast_k / 100,
        "fast_d": fast_d / 100,
        "slow_d": talib.SMA(fast_d / 100, 3),
        "adx": talib.ADX(high, low, close, 14),
        "macd": macd,
        "macd_signal": talib.EMA(macd, 9),
        "roc": np.log(talib.ROCR(close, 1)),
        "obv": talib.OBV(close, volume),
        "ma50": talib.SMA(close, 50),
        "ma200": talib.SMA(close, 200),
        "mfi": talib.MFI(high, low, close, volume, 14),
        "wad": talib.WAD(high, low, close),
    }


def compute_scale_free_indicators(bars: Bars) -> Floats:
    """Return the indicators with shape (bars, 13), centered on zero and of order one; zero in warm-up.

    The moving averages, OBV and WAD are non-stationary levels. The averages are therefore converted to
    the distance from the price, and OBV and WAD to 20-bar changes.
    """
    indicators, close = compute_indicators(bars), bars["index"]
    volatility = compute_daily_volatility(close)

    def compute_change(series: Floats) -> Floats:
        return series - series[np.maximum(np.arange(len(series)) - _CHANGE_WINDOW, 0)]

    mean_volume = np.maximum(compute_trailing_mean(get_adjusted_volume(bars), _CHANGE_WINDOW), 1e-12)
    scaled = [
        (indicators["rsi"] - 50) / 15,
        *((indicators[name] - 0.5) / 0.3 for name in ("fast_k", "fast_d", "slow_d")),
        (indicators["adx"] - 25) / 10,
        *(indicators[name] / 100 / volatility for name in ("macd", "macd_signal")),
        indicators["roc"] / volatility,
        compute_change(indicators["obv"]) / mean_volume / np.sqrt(_CHANGE_WINDOW),
        np.log(close / indicators["ma50"]) / volatility / 4,
        np.log(close / indicators["ma200"]) / volatility / 8,
        (indicators["mfi"] - 50) / 15,
        compute_change(indicators["wad"]) / close / volatility / np.sqrt(_CHANGE_WINDOW),
    ]
    return stack_features(scaled)


def stack_features(features: list[Floats]) -> Floats:
    """Stack `features` as columns, replace NaN with zero and clip outliers to [-5, 5]."""
    table: Floats = np.array(features, dtype=np.float64).clip(-5, 5)
    table[np.isnan(table)] = 0
    return np.ascontiguousarray(table.T)
