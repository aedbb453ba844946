"""NEPO's five-day price forecasters, both as published and without look-ahead."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.linear_model import LinearRegression
from sklearn.svm import SVR

from paperdesk.config import models
from paperdesk.market.bars import Bars, Floats
from paperdesk.market.calendar import Span
from paperdesk.signals import vmd
from paperdesk.signals.bilstm import BiLSTM, Network, train_epochs
from paperdesk.signals.model import ModelRuntime
from paperdesk.signals.tensors import to_float32

MODELS = ("vmd-bilstm", "bilstm", "lstm", "svr", "linear", "no change")


def compute_trailing_modes(prices: Floats, params: models.BiLSTMSettings) -> Floats:
    """Return, per day, the last `params.lookback` values of the modes of the window that ends on it.

    The shape is (days, lookback, modes). Days before the first full window are NaN.
    """
    modes = np.full((len(prices), params.lookback, params.modes), np.nan)
    windows = sliding_window_view(prices / prices[0], params.window)
    modes[params.window - 1 :] = vmd.decompose_windows(windows, params.modes)[
        :, :, -params.lookback :
    ].transpose(0, 2, 1)
    return modes


@dataclass(frozen=True)
class Forecaster:
    """Forecasts one asset's return with one model.

    If `causal_modes` is None, it decomposes and scales the whole series, as the paper does. Otherwise it uses
    only past data.
    """

    model: str
    params: models.BiLSTMSettings
    bars: Bars
    test_start_row: int
    refit_every: int
    causal_modes: Floats | None

    def __call__(self) -> Floats:
        """Return each day's forecast return. Rows before the test are in-sample forecasts, or zero."""
        prices, horizon = self.bars["index"], self.params.horizon
        forecasts = np.zeros(len(prices))
        if self.model == "no change":
            return forecasts
        inputs = self._build_inputs()
        first_row = int(np.isfinite(inputs).all(axis=(1, 2)).argmax())
        for start in range(self.test_start_row, len(prices), self.refit_every):
            rows = slice(first_row if start == self.test_start_row else start, start + self.refit_every)
            if self.model == "forecast signal":
                forecasts[start : rows.stop] = self._predict_with_signal_model(
                    start, min(rows.stop, len(prices))
                )
                continue
            # In the paper's protocol, the last training labels overlap the test period.
            stop = min(start if self.causal_modes is None else start - horizon + 1, len(prices) - horizon)
            scaling_inputs = inputs[first_row : None if self.causal_modes is None else start + 1]
            minimum, value_range = scaling_inputs.min(axis=(0, 1)), np.ptp(scaling_inputs, axis=(0, 1))
            scaled_inputs = (inputs - minimum) / np.maximum(value_range, 1e-12)
            # The label is the price change, since a model of the level fails outside its training range.
            changes = prices[first_row + horizon : stop + horizon] - prices[first_row:stop]
            predicted_changes = changes.std() * self._fit_and_predict(
                scaled_inputs[first_row:stop], changes / changes.std(), scaled_inputs[rows]
            )
            forecasts[rows] = predicted_changes / prices[rows]
        return forecasts

    def _build_inputs(self) -> Floats:
        """Return an array of shape (rows, lookback, features). The features are the price and its modes."""
        prices, lookback = self.bars["index"], self.params.lookback

        def build_windows(series: Floats) -> Floats:
            padded = np.vstack([np.full((lookback - 1, series.shape[1]), np.nan), series])
            return sliding_window_view(padded, lookback, axis=0).transpose(0, 2, 1)

        closes = build_windows(prices[:, None])
        if self.model != "vmd-bilstm":
            return closes
        if self.causal_modes is None:
            (whole_series_modes,) = vmd.decompose_windows(prices[None] / prices[0], self.params.modes)
            return np.concatenate([closes, build_windows(whole_series_modes.T)], axis=2)
        return np.concatenate([closes, self.causal_modes[: len(prices)]], axis=2)

    def _fit_and_predict(self, train_inputs: Floats, labels: Floats, test_inputs: Floats) -> Floats:
        if self.model in ("svr", "linear"):
            regression = SVR() if self.model == "svr" else LinearRegression()
            return np.asarray(regression.fit(train_inputs[..., 0], labels).predict(test_inputs[..., 0]))
        torch.manual_seed(0)
        network = Network(train_inputs.shape[2], self.params.hidden, bidirectional=self.model != "lstm")
        for _ in train_epochs(network, to_float32(train_inputs), to_float32(labels), self.params):
            pass
        return np.asarray(network(to_float32(test_inputs)).detach(), dtype=np.float64)

    def _predict_with_signal_model(self, start: int, stop: int) -> Floats:
        """Return the forecasts of the `forecast` signal's model, which predicts returns and stops early."""
        model, days = BiLSTM(self.params), self.bars.days
        weights = model.fit([self.bars.take_rows(slice(start))], 0, ModelRuntime())
        (output,) = model.predict(
            weights, [self.bars], Span(int(days[start]), int(days[stop - 1])), ModelRuntime()
        )
        return output["forecast"]
