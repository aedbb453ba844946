"""The agents as models that workers fit and run.

Only `fit` imports stable-baselines3, which prediction does not need.
"""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch

from paperdesk.market.bars import Bars, create_empty_bars, round_output
from paperdesk.market.calendar import MIN_DAY, Span
from paperdesk.market.data import MarketData, Panel
from paperdesk.portfolio.agents.features import compute_book_features, compute_features, get_window_rows
from paperdesk.portfolio.agents.network import Actor, append_positions, load_actor
from paperdesk.portfolio.agents.spec import BookSpec, SlotSpec, get_position_levels
from paperdesk.signals.model import InsufficientHistoryError, ModelRuntime, Weights
from paperdesk.signals.tensors import select_device

# Each day has `levels ** 2` outputs. With 201 levels, a batch of ten years would take gigabytes.
_MAX_BATCH_OUTPUTS = 2**20


@dataclass(frozen=True)
class SlotAgent:
    """An agent that sizes one instrument at a time.

    Unless `spec.shared` is true, each instrument has separate weights, whose keys start with its index.
    """

    spec: SlotSpec

    def fit(self, histories: list[Bars], seed: int, runtime: ModelRuntime) -> Weights:
        if self.spec.shared:
            return self._fit_actor(dict(enumerate(histories)), seed)
        weights: Weights = {}
        for index, bars in enumerate(histories):
            with suppress(InsufficientHistoryError):
                actor_weights = self._fit_actor({index: bars}, seed + index)
                weights |= {self._get_key_prefix(index) + key: array for key, array in actor_weights.items()}
        if not weights:
            raise InsufficientHistoryError(0)
        return weights

    def predict(
        self, weights: Weights, histories: list[Bars], span: Span, runtime: ModelRuntime
    ) -> list[Bars]:
        """Return each instrument's `policy` table, starting at its latest bar as of `span.first`."""
        device = select_device(runtime.device)
        rows = [
            np.arange(max(bars.find_latest_rows(np.array([span.first]))[0], 0), bars.get_row_slice(span).stop)
            for bars in histories
        ]
        indices_by_prefix: dict[str, list[int]] = {}
        for index in np.flatnonzero([*map(len, rows)]).tolist():
            indices_by_prefix.setdefault(self._get_key_prefix(index), []).append(index)

        policies = [Bars(instrument_rows[:0], {}) for instrument_rows in rows]
        for prefix, indices in indices_by_prefix.items():
            actor_weights = {
                key.removeprefix(prefix): array for key, array in weights.items() if key.startswith(prefix)
            }
            if not actor_weights:
                continue
            actor = load_actor(actor_weights, device)
            windows = [
                compute_features(histories[index], self.spec.features)[get_window_rows(rows[index])]
                for index in indices
            ]
            inputs = torch.as_tensor(np.concatenate(windows), device=device)
            batches = torch.split(inputs, _MAX_BATCH_OUTPUTS // self.spec.levels**2)
            table = torch.cat([self._compute_policy_table(actor, batch) for batch in batches]).cpu().numpy()
            ends = np.cumsum([len(rows[index]) for index in indices])
            for index, policy in zip(indices, np.split(table, ends[:-1]), strict=True):
                policies[index] = Bars(histories[index].days[rows[index]], {"policy": policy})
        return policies

    def _get_key_prefix(self, instrument_index: int) -> str:
        return "" if self.spec.shared else f"{instrument_index}/"

    def _fit_actor(self, histories: dict[int, Bars], seed: int) -> Weights:
        from paperdesk.portfolio.agents.environments import SlotEnvironment
        from paperdesk.portfolio.agents.training import extract_actor_weights, train_agent

        learner = train_agent(self.spec, SlotEnvironment(self.spec, histories, seed), seed)
        return extract_actor_weights(learner, self.spec)

    def _compute_policy_table(self, actor: Actor, inputs: torch.Tensor) -> torch.Tensor:
        """Return the next level for each day and each current level, with shape (days, levels).

        Evaluating every current level removes the dependency on the previous day, so days can be batched.
        """
        level_count = self.spec.levels
        encoded = actor.encoder(inputs)[:, None].expand(-1, level_count, -1)
        levels = encoded.new_tensor(get_position_levels(level_count, self.spec.short, self.spec.floor))
        positions = levels[None, :, None].expand(len(inputs), -1, -1)
        output: torch.Tensor = actor.head(append_positions(encoded, positions))
        if self.spec.algorithm == "ddpg":
            return ((output[..., 0].tanh() + 1) / 2 * (level_count - 1)).round().to(torch.uint8)
        return output.argmax(-1).to(torch.uint8)


@dataclass(frozen=True)
class BookAgent:
    """An agent that sets the weights of all instruments in a book."""

    spec: BookSpec

    def fit(self, histories: list[Bars], seed: int, runtime: ModelRuntime) -> Weights:
        from paperdesk.portfolio.agents.environments import BookEnvironment
        from paperdesk.portfolio.agents.training import extract_actor_weights, train_agent

        if not any(histories):
            raise InsufficientHistoryError(0)
        learner = train_agent(self.spec, BookEnvironment(self.spec, _build_panel(histories), seed), seed)
        return extract_actor_weights(learner, self.spec)

    def predict(
        self, weights: Weights, histories: list[Bars], span: Span, runtime: ModelRuntime
    ) -> list[Bars]:
        """Return three outputs: each day's encoding, and the head's two layers with the bias as last column.

        Continuous portfolio weights cannot be tabulated, so the strategy evaluates the head itself.
        """
        device = select_device(runtime.device)
        panel = _build_panel(histories)
        rows = np.arange(*panel.days.searchsorted([span.first, span.last + 1]))
        inputs = torch.tensor(compute_book_features(panel, self.spec.features, rows), device=device)
        encoded = round_output(load_actor(weights, device).encoder(inputs).cpu().numpy())
        layers = (
            np.column_stack([weights[f"head.{index}.weight"], weights[f"head.{index}.bias"]])
            for index in (0, 2)
        )
        return [
            Bars(panel.days[rows], {"policy": encoded}),
            *(Bars(np.array([MIN_DAY]), {"policy": layer[None]}) for layer in layers),
        ]


def _build_panel(histories: list[Bars]) -> Panel:
    bars_by_name = {str(index): bars for index, bars in enumerate(histories)}
    last_day = max(int(bars.days[-1]) for bars in histories if bars)
    return Panel(
        MarketData(bars_by_name, {}, create_empty_bars()), list(bars_by_name), Span(MIN_DAY, last_day)
    )
