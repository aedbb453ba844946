"""ART-DRL: simulate candidate agents and books, and follow the one with the best recent score."""

from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

import numpy as np
from pydantic import Field

from paperdesk.analytics import returns
from paperdesk.market.bars import Floats, round_output
from paperdesk.market.calendar import Days
from paperdesk.market.costs import compute_accrual
from paperdesk.portfolio.agents.spec import (
    Algorithm,
    Discount,
    Group,
    Reward,
    SlotSpec,
    Steps,
    TrainBars,
    get_position_levels,
    get_required_signals,
)
from paperdesk.portfolio.sizing import AnnualRate, Lookback, UnitFraction, compute_risk_balanced_weights
from paperdesk.portfolio.strategy import Strategy
from paperdesk.portfolio.view import TradingParameters, View, compute_drifted_weights

Score = Literal["pnl", "sharpe", "sortino", "calmar"]

# Ledgers store these keys, so they must not change.
_ATTRIBUTE_BY_STATE_KEY = frozendict(
    seen="bar_counts",
    levels="levels",
    sizes="sizes",
    wanted="target_weights",
    held="current_weights",
    pnl="profits",
)


def compute_scores(score: Score, profits: Floats) -> Floats:
    """Return each candidate's score. `profits` has shape (periods, candidates)."""
    scores: Floats = profits.sum(axis=0) if score == "pnl" else getattr(returns, f"compute_{score}")(profits)
    return scores


class ArtDrl(Strategy):
    algorithms: list[Algorithm] = Field(default=list(get_args(Algorithm)))
    books: list[str] = Field(default=[])
    """Other books of the desk, which are candidates in addition to the agents."""
    score: Score = "pnl"
    window: int = Field(60, ge=1, le=1000)
    """The number of completed periods over which candidates are scored."""
    hurdle: float = Field(2.0, ge=0, le=1e12)
    """The lead required for a switch, as a multiple of the switching cost; 2 covers a round trip."""
    sizing: Literal["risk", "equal", "normalised"] = "risk"
    lookback: Lookback = 120
    volatility: AnnualRate = 0.12
    roll_costs: AnnualRate = 0.008
    trend: UnitFraction = 1
    floor: float = Field(0.5, ge=0, lt=1)
    horizon: int = Field(20, ge=1, le=250)
    turnover_penalty: float = Field(2, ge=0, le=1000)
    levels: int = Field(5, ge=2, le=201)
    short: bool = False
    features: list[Group] = Field(default=["indicators", "volatility", "forecast", "forest"], min_length=1)
    shared: bool = True
    reward: Reward = "deviations"
    discount: Discount = 0.5
    """A position affects later rewards only through the cost of changing it, so a low value suffices."""
    steps: Steps = 100_000
    train_bars: TrainBars = 2520

    @property
    def signals(self) -> list[str]:  # type: ignore[override]
        return get_required_signals(self.features) if self.algorithms else []

    def validate_parameters(self, trading_parameters: TradingParameters) -> None:
        if not (names := self._candidate_names):
            raise ValueError("`algorithms` and `books` are both empty; list at least one candidate to follow")
        if duplicates := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"{duplicates[0]} is listed twice in `algorithms` and `books`")
        if self.short and self.levels % 2 == 0:
            raise ValueError(
                f"levels: should be odd when short = true, so that one level is zero; got {self.levels}"
            )

    def get_agent_specs(self, trading_parameters: TradingParameters) -> dict[str, SlotSpec]:
        fields = self.model_dump(include=set(SlotSpec.model_fields)) | trading_parameters.get_agent_fields()
        return {algorithm: SlotSpec(algorithm=algorithm, **fields) for algorithm in self.algorithms}

    def get_candidate_books(self) -> list[str]:
        return self.books

    def decide(self, view: View) -> dict[str, float] | None:
        level_sizes = get_position_levels(self.levels, self.short, self.floor)
        names = self._candidate_names
        instruments = view.trading_parameters.instruments
        if view.state:
            shadows = ShadowPortfolios.from_state(view.state)
            shadows.mark_to_market(view, self.window)
        else:
            # Risk-balanced weights are a safe initial position. The other sizing methods start in cash.
            level = self.levels - 1 if self.sizing == "risk" else np.abs(level_sizes).argmin()
            levels = np.full((len(self.algorithms), len(instruments)), level)
            shadows = ShadowPortfolios.from_levels(levels, level_sizes[levels], len(names))

        is_fitted = self._apply_agent_policies(shadows, level_sizes, view)
        book_weights = [view.get_candidate_weights(book) for book in self.books]
        eligible = np.flatnonzero([*is_fitted, *(row is not None for row in book_weights)]).tolist()
        if not eligible:
            return None
        shadows.bar_counts = view.bar_counts
        agent_count = len(self.algorithms)
        weights = np.vstack(
            [self._convert_sizes_to_weights(shadows.sizes, view), shadows.target_weights[agent_count:]]
        )
        # A book whose settings changed has no target until its next decision, so its last one remains.
        for index, row in enumerate(book_weights, agent_count):
            if row is not None:
                weights[index] = row
        shadows.target_weights = weights
        profits = shadows.profits if len(shadows.profits) else np.zeros((1, len(names)))
        leader = self._select_leader(view.state.get("leader"), eligible, profits, weights, view.trade_costs)
        view.state = shadows.to_state() | {"leader": leader}
        scores = round_output(compute_scores(self.score, profits)).tolist()
        view.notes = {"leader": names[leader], "scores": dict(zip(names, scores, strict=True))}
        return dict(zip(instruments, weights[leader].tolist(), strict=True))

    @property
    def _candidate_names(self) -> list[str]:
        return [*self.algorithms, *self.books]

    def _apply_agent_policies(self, shadows: ShadowPortfolios, level_sizes: Floats, view: View) -> list[bool]:
        """Update the agents' levels and sizes for instruments with a new bar. Return which are fitted."""
        next_levels = np.reshape(
            list(map(view.get_agent_levels, self.algorithms, shadows.levels, strict=False)),
            shadows.levels.shape,
        )
        new_bar_counts = view.bar_counts - shadows.bar_counts
        has_action = (next_levels >= 0) & (new_bar_counts > 0)
        # An agent is trained to hold a position for `horizon` bars, so its actions are smoothed over as many.
        decay = (1 - 1 / self.horizon) ** np.where(shadows.bar_counts > 0, new_bar_counts, 1)
        shadows.levels = np.where(has_action, next_levels, shadows.levels).astype(np.int64)
        smoothed_sizes = decay * shadows.sizes + (1 - decay) * level_sizes[shadows.levels]
        shadows.sizes = np.where(has_action, smoothed_sizes, shadows.sizes)
        return [bool((agent_levels >= 0).any()) for agent_levels in next_levels]

    def _convert_sizes_to_weights(self, sizes: Floats, view: View) -> Floats:
        if self.sizing == "risk":
            return compute_risk_balanced_weights(
                view, self.lookback, self.volatility, self.roll_costs, self.trend, sizes
            )
        has_recent_bar = view.has_recent_bar
        sizes = sizes * has_recent_bar
        if self.sizing == "equal":
            return sizes * (1 / int(has_recent_bar.sum()))
        gross_exposure: Floats = np.abs(sizes).sum(axis=1, keepdims=True)
        return sizes / np.where(gross_exposure > 1e-9, gross_exposure, 1)

    def _select_leader(
        self,
        leader: int | None,
        eligible: list[int],
        profits: Floats,
        weights: Floats,
        trade_costs: Floats,
    ) -> int:
        """Return the index of the candidate with the best score after `hurdle` times the switching cost."""
        if leader is None:
            return eligible[0]
        switching_costs = (np.abs(weights - weights[leader]) * trade_costs).sum(axis=1)
        net_profits = profits - self.hurdle * switching_costs / len(profits)
        net_scores = round_output(compute_scores(self.score, net_profits))
        # `max` returns the first maximum, so the current leader wins a tie.
        return max([leader, *eligible], key=lambda index: net_scores[index])


@dataclass
class ShadowPortfolios:
    """The simulated portfolio of each candidate. The agents come first, then the books."""

    bar_counts: Days
    """The number of processed bars of each instrument."""
    levels: Days
    """The last selected level indices, with shape (agents, instruments)."""
    sizes: Floats
    """The smoothed positions as fractions of a slot, with shape (agents, instruments)."""
    target_weights: Floats
    """The weights that fill on each instrument's next bar, with shape (candidates, instruments)."""
    current_weights: Floats
    profits: Floats
    """The profits after costs as fractions of equity, with shape (completed periods, candidates)."""

    @classmethod
    def from_levels(cls, levels: Days, sizes: Floats, candidate_count: int) -> Self:
        """Return portfolios with no positions and no history."""
        instrument_count = levels.shape[1]
        target_weights, current_weights = np.zeros((2, candidate_count, instrument_count))
        bar_counts = np.zeros(instrument_count, dtype=np.int64)
        return cls(bar_counts, levels, sizes, target_weights, current_weights, np.zeros((0, candidate_count)))

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        shadows = cls(**{name: np.array(state[key]) for key, name in _ATTRIBUTE_BY_STATE_KEY.items()})
        # JSON does not preserve the shape of an array with no rows.
        shadows.levels = shadows.levels.reshape(-1, len(shadows.bar_counts))
        shadows.sizes = shadows.sizes.reshape(shadows.levels.shape)
        shadows.profits = shadows.profits.reshape(-1, len(shadows.current_weights))
        return shadows

    def to_state(self) -> dict[str, Any]:
        return {key: getattr(self, name).tolist() for key, name in _ATTRIBUTE_BY_STATE_KEY.items()}

    def mark_to_market(self, view: View, window: int) -> None:
        """Fill `target_weights` by the book's fill rule and append the profits, keeping `window` periods."""
        costs = view.trading_parameters.costs
        has_new_bar = (self.bar_counts > 0) & (self.bar_counts < view.bar_counts)
        rows = np.array([self.bar_counts, view.bar_counts]) - 1
        previous_prices, prices = view.get_bar_values("index", rows)
        previous_days, days = view.get_bar_values("day", rows)
        if view.trading_parameters.fill == "close":
            fill_prices = previous_prices
        else:
            fill_prices = view.get_bar_values("fill", self.bar_counts)
        old_weights, new_weights = self.current_weights, self.target_weights
        gains = old_weights * (fill_prices / previous_prices - 1) + new_weights * (prices / fill_prices - 1)
        trade_costs = np.abs(new_weights - old_weights) * view.trade_costs
        borrow_costs = np.maximum(-new_weights, 0) * compute_accrual(costs.borrow, 1) * (days - previous_days)
        profits = np.where(has_new_bar, gains - (trade_costs + borrow_costs), 0).sum(axis=1)
        self.profits = np.vstack([self.profits, round_output(profits)])[-window:]
        self.current_weights = np.where(has_new_bar, new_weights, old_weights)
        # As in training, an agent pays only for changes of position. A book also pays to rebalance drift.
        book_rows = slice(len(self.levels), None)
        self.current_weights[book_rows] = compute_drifted_weights(
            self.current_weights[book_rows], np.where(has_new_bar, prices / previous_prices, 1)
        )
