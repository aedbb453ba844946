"""Online portfolio selection: long-only strategies that learn from one price relative at a time.

A price relative is the ratio of a price to the previous one. An expert is one of several portfolios that
a strategy combines.
"""

from abc import abstractmethod
from functools import lru_cache
from itertools import compress

import numpy as np
from pydantic import Field

from paperdesk.market.bars import Floats
from paperdesk.portfolio.strategy import Strategy
from paperdesk.portfolio.view import View
lazy from paperdesk.portfolio.strategies.online_kernels import run_exponential_gradient

Memory = dict[str, Floats]
"""The arrays that persist between decisions. Ledgers store the keys, so they must not change."""


class OnlineStrategy(Strategy):
    """Starts from equal weights, and resets when the set of instruments with a recent bar changes.

    A price relative runs from one decision to the next, so windows count decisions.
    """

    def decide(self, view: View) -> dict[str, float]:
        has_recent_bar = view.has_recent_bar
        state = view.state
        names = list(compress(view.trading_parameters.instruments, has_recent_bar))
        prices = view.array("index")[-1][has_recent_bar]
        memory: Memory = {}
        weights = create_uniform_weights(len(names))
        if state.get("instruments") == names:
            memory = {name: np.array(values) for name, values in state["memory"].items()}
            (weights,) = self.update_weights(memory, (prices / state["prices"])[None])
        view.state = {"instruments": names, "prices": prices, "memory": memory}
        return dict(zip(names, weights.tolist(), strict=True))

    @abstractmethod
    def update_weights(self, memory: Memory, relatives: Floats) -> Floats:
        """Return the weights after each row of `relatives`, and update `memory`, which is initially empty."""


def create_uniform_weights(asset_count: int) -> Floats:
    return np.full(asset_count, 1 / asset_count)


def prepend_history(memory: Memory, name: str, relatives: Floats, max_rows: int) -> tuple[Floats, int]:
    """Return the stored rows followed by `relatives`, and the stored row count. Store the last `max_rows`."""
    history = np.concatenate([memory.get(name, relatives[:0]), relatives])
    memory[name] = history[-max_rows:]
    return history, len(history) - len(relatives)


def get_expert_weights(memory: Memory, name: str, expert_count: int, asset_count: int) -> Floats:
    return memory.get(name, np.tile(create_uniform_weights(asset_count), (expert_count, 1)))


def compute_expert_returns(memory: Memory, name: str, weights: Floats, relatives: Floats) -> Floats:
    """Return the gross return of each expert's previous weights, with shape (days, experts).

    `weights` has shape (days, experts, assets), and its last row is stored in `memory`.
    """
    previous_weights = np.concatenate(
        [get_expert_weights(memory, name, *weights.shape[1:])[None], weights[:-1]]
    )
    memory[name] = weights[-1]
    returns: Floats = np.einsum("dea,da->de", previous_weights, relatives)
    return returns


def compute_wealth_shares(memory: Memory, returns: Floats) -> Floats:
    """Return each expert's share of an equally weighted buy-and-hold mix, with shape (days, experts)."""
    # In place: with thousands of experts, allocating an array costs more than the arithmetic.
    shares = np.log(returns)
    np.cumsum(shares, axis=0, out=shares)
    shares += memory.get("wealth", 0)
    memory["wealth"] = shares[-1].copy()
    shares -= shares.max(axis=1, keepdims=True)
    np.exp(shares, out=shares)
    shares /= shares.sum(axis=1, keepdims=True)
    return shares


def blend_weights(shares: Floats, weights: Floats) -> Floats:
    blended: Floats = np.einsum("de,dea->da", shares, weights)
    return blended


class ExponentialGradient(OnlineStrategy):
    """Helmbold, Schapire, Singer and Warmuth (1998)."""

    eta: float = Field(0.05, gt=0, le=100)

    def update_weights(self, memory: Memory, relatives: Floats) -> Floats:
        previous_weights = memory.get("held", create_uniform_weights(relatives.shape[1]))
        weights: Floats = run_exponential_gradient(previous_weights, relatives, self.eta)
        memory["held"] = weights[-1]
        return weights


class Universal(OnlineStrategy):
    """Cover (1991): equal initial wealth in a sample of constant rebalanced portfolios."""

    samples: int = Field(5000, ge=1, le=100_000)

    def update_weights(self, memory: Memory, relatives: Floats) -> Floats:
        portfolios = _sample_portfolios(self.samples, relatives.shape[1])
        # A matrix product's last bits would depend on the number of threads.
        shares = compute_wealth_shares(memory, np.einsum("da,ea->de", relatives, portfolios))
        weights: Floats = np.einsum("de,ea->da", shares, portfolios)
        return weights


@lru_cache(maxsize=8)
def _sample_portfolios(samples: int, asset_count: int) -> Floats:
    # NumPy guarantees the RandomState stream across releases, and a desk uses the same sample for years.
    return np.random.RandomState(0).dirichlet(np.ones(asset_count), samples)
