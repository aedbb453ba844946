"""The NEPO paper's forecast of the return over `horizon` bars: a BiLSTM over VMD modes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from paperdesk.config import models
from paperdesk.market.bars import Bars, Floats, round_output
from paperdesk.market.calendar import Span
from paperdesk.signals.model import MIN_SAMPLES, InsufficientHistoryError, ModelRuntime, SignalModel, Weights
from paperdesk.signals.modes import compute_trailing_modes
from paperdesk.signals.tensors import (
    extract_weights,
    load_state,
    prepare_for_inference,
    select_device,
    to_float32,
)
from paperdesk.signals.volatility import compute_daily_volatility

_BATCH_SIZE = 256
_EARLY_STOPPING_EPOCHS = 4
_VALIDATION_FRACTION = 0.2


class Network(nn.Module):
    def __init__(self, modes: int, hidden: int, bidirectional: bool = True) -> None:
        super().__init__()
        self.scale = nn.Buffer(torch.ones(modes))
        self.lstm = nn.LSTM(modes, hidden, batch_first=True, bidirectional=bidirectional)
        self.head = nn.Linear((1 + bidirectional) * hidden, 1)
        # The initial forecast is zero, and `fit` returns it unless training lowers the validation loss.
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, modes: torch.Tensor) -> torch.Tensor:
        _, (final_states, _) = self.lstm(modes / self.scale)
        scaled_return: torch.Tensor = self.head(torch.cat([*final_states], dim=1))
        return scaled_return.squeeze(1)


def train_epochs(
    network: Network, inputs: torch.Tensor, labels: torch.Tensor, params: models.BiLSTMSettings
) -> Iterator[int]:
    """Minimize the mean squared error, yielding the epoch number after each epoch."""
    optimizer = torch.optim.Adam(network.parameters(), params.learning_rate)
    for epoch in range(params.epochs):
        for batch in torch.split(torch.randperm(len(labels)).to(labels.device), _BATCH_SIZE):
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.mse_loss(network(inputs[batch]), labels[batch]))
            optimizer.step()
        yield epoch


@dataclass(frozen=True)
class BiLSTM(SignalModel):
    params: models.BiLSTMSettings

    def fit(self, histories: list[Bars], seed: int, runtime: ModelRuntime) -> Weights:
        (bars,) = histories
        index, horizon = bars["index"], self.params.horizon
        stop = len(index) - horizon
        start = max(self.params.window - 1, stop - self.params.train_bars)
        validation_count = int((stop - start) * _VALIDATION_FRACTION)
        # Samples whose labels overlap the validation set are excluded from training.
        training_count = stop - start - validation_count - horizon
        if stop - start < MIN_SAMPLES or training_count < 1:
            raise InsufficientHistoryError(max(min(stop - start, training_count + validation_count), 0))

        device = select_device(runtime.device)
        # The last `horizon` rows have no label, but they complete the last quarter, which is the cache key.
        modes = compute_trailing_modes(
            [(bars, slice(start, len(bars)))], self.params, device, runtime.memoize
        )
        inputs = to_float32(modes[:-horizon]).to(device)
        volatility = self._compute_horizon_volatility(index)[start:stop]
        scaled_returns = np.log(index[start + horizon :] / index[start:stop]) / volatility
        labels = to_float32(np.clip(scaled_returns, -4, 4)).to(device)
        torch.manual_seed(seed)
        network = Network(self.params.modes, self.params.hidden).to(device)
        network.scale.copy_(inputs[:training_count].square().mean(dim=(0, 1)).sqrt().clamp(min=1e-3))

        def compute_validation_loss() -> float:
            with torch.no_grad():
                predictions = network(inputs[-validation_count:])
                return float(nn.functional.mse_loss(predictions, labels[-validation_count:]))

        best_weights = extract_weights(network)
        best_loss = compute_validation_loss()
        epochs_without_improvement = 0
        for _ in train_epochs(network, inputs[:training_count], labels[:training_count], self.params):
            if (loss := compute_validation_loss()) < best_loss:
                best_weights = extract_weights(network)
                best_loss = loss
                epochs_without_improvement = 0
                continue
            epochs_without_improvement += 1
            if epochs_without_improvement == _EARLY_STOPPING_EPOCHS:
                break
        return best_weights

    def predict_each(
        self, fits: list[Weights], histories: list[Bars], span: Span, runtime: ModelRuntime
    ) -> list[Bars]:
        device = select_device(runtime.device)
        segments = [(bars, bars.get_row_slice(span)) for bars in histories]
        row_counts = [rows.stop - rows.start for _, rows in segments]
        modes = torch.as_tensor(
            compute_trailing_modes(segments, self.params, device, runtime.memoize), device=device
        )
        network = prepare_for_inference(Network(self.params.modes, self.params.hidden), fits[0], device)
        predictions = [
            load_state(network, weights)(inputs)
            for weights, inputs in zip(fits, torch.split(modes, row_counts), strict=True)
        ]
        # One transfer from the device serves all instruments.
        cpu_predictions = torch.split(torch.cat(predictions).cpu(), row_counts)
        outputs = []
        for (bars, rows), scaled_returns in zip(segments, cpu_predictions, strict=True):
            volatility = self._compute_horizon_volatility(bars["index"])[rows]
            forecast = np.expm1(scaled_returns.numpy() * volatility)
            outputs.append(Bars(bars.days[rows], {"forecast": round_output(forecast)}))
        return outputs

    def _compute_horizon_volatility(self, index: Floats) -> Floats:
        """Return the volatility over `horizon` bars, which is the unit of the network's output."""
        volatility: Floats = compute_daily_volatility(index) * np.sqrt(self.params.horizon)
        return volatility
