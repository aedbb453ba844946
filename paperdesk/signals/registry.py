"""The signals that a strategy can declare, and the model that produces each."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from paperdesk.config.models import SignalSettings
from paperdesk.market.bars import Bars, Floats, round_output
from paperdesk.signals.volatility import compute_trailing_mean

ERROR_WINDOW = 90


class ModelOutput(NamedTuple):
    signal: str
    neutral: float
    """The value before the model's first fit. A larger value predicts a price increase."""


MODEL_OUTPUTS = {"bilstm": ModelOutput("forecast", 0.0), "forest": ModelOutput("up_probability", 0.5)}
MODEL_BY_SIGNAL = {"forecast": "bilstm", "forecast_error": "bilstm", "up_probability": "forest"}


def get_required_models(signals: Iterable[str]) -> list[str]:
    return sorted({MODEL_BY_SIGNAL[signal] for signal in signals})


def add_signal_columns(bars: Bars, outputs: dict[str, Bars], settings: SignalSettings) -> Bars:
    """Return `bars` with each model's signal columns, which are neutral on days without output."""
    columns = {}
    for model, output in outputs.items():
        signal, neutral = MODEL_OUTPUTS[model]
        columns[signal] = np.full(len(bars), neutral)
        columns[signal][bars.days.searchsorted(output.days)] = output[signal]
    if "forecast" in columns:
        columns["forecast_error"] = compute_forecast_error(
            columns["forecast"], bars["index"], settings.bilstm.horizon
        )
    return bars.assign_columns(columns)


def compute_forecast_error(forecast: Floats, index: Floats, horizon: int) -> Floats:
    """Return the root mean square error of the last 90 forecasts whose horizon has ended."""
    errors = index[horizon:] / index[:-horizon] - 1 - forecast[:-horizon]
    error = np.zeros(len(index))
    error[horizon:] = np.sqrt(np.maximum(compute_trailing_mean(errors**2, ERROR_WINDOW), 0))
    return round_output(error)
