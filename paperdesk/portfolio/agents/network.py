"""The agents' network: a Transformer encoder over five days, then a small head.

The modules' attribute names are the keys of stored weights and must not change.
"""

import torch
from torch import nn

from paperdesk.portfolio.agents.features import WINDOW_BARS
from paperdesk.signals.model import Weights
from paperdesk.signals.tensors import prepare_for_inference

EMBEDDING_WIDTH = 16
HEAD_COUNT = 2
HIDDEN_WIDTH = 32


class Encoder(nn.Module):
    """One pre-norm Transformer layer. Only the last token is used, so only its query is computed."""

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.embed = nn.Linear(feature_count, EMBEDDING_WIDTH)
        self.order = nn.Parameter(0.1 * torch.randn(WINDOW_BARS, EMBEDDING_WIDTH))
        self.norm = nn.LayerNorm(EMBEDDING_WIDTH)
        self.query, self.key, self.value, self.mix = (
            nn.Linear(EMBEDDING_WIDTH, EMBEDDING_WIDTH) for _ in range(4)
        )
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(EMBEDDING_WIDTH),
            nn.Linear(EMBEDDING_WIDTH, 2 * EMBEDDING_WIDTH),
            nn.ReLU(),
            nn.Linear(2 * EMBEDDING_WIDTH, EMBEDDING_WIDTH),
        )

    def forward(self, days: torch.Tensor) -> torch.Tensor:
        # With days as the first axis, reductions over days are vectorized across the batch.
        tokens = self.embed(days.transpose(0, 1)) + self.order[:, None]
        normalized, head_shape = self.norm(tokens), (HEAD_COUNT, EMBEDDING_WIDTH // HEAD_COUNT)
        scores = (
            (self.query(normalized[-1]) * self.key(normalized))
            .unflatten(-1, head_shape)
            .sum(-1, keepdim=True)
        )
        attention = (scores / head_shape[1] ** 0.5).softmax(0)
        attended = (attention * self.value(normalized).unflatten(-1, head_shape)).sum(0).flatten(1)
        last_token: torch.Tensor = tokens[-1] + self.mix(attended)
        encoded: torch.Tensor = last_token + self.feed_forward(last_token)
        return encoded


def append_positions(encoded: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Return the head's input. Positions bypass the encoder, so it can process many days in one batch."""
    return torch.cat([encoded, positions], dim=-1)


class Actor(nn.Module):
    """The policy network of a trained agent, which runs without stable-baselines3."""

    def __init__(self, feature_count: int, position_count: int, output_count: int) -> None:
        super().__init__()
        self.encoder = Encoder(feature_count)
        self.head = nn.Sequential(
            nn.Linear(EMBEDDING_WIDTH + position_count, HIDDEN_WIDTH),
            nn.ReLU(),
            nn.Linear(HIDDEN_WIDTH, output_count),
        )


def load_actor(weights: Weights, device: torch.device) -> Actor:
    feature_count = weights["encoder.embed.weight"].shape[1]
    position_count = weights["head.0.weight"].shape[1] - EMBEDDING_WIDTH
    output_count = weights["head.2.weight"].shape[0]
    return prepare_for_inference(Actor(feature_count, position_count, output_count), weights, device)
