"""Baseline strategies, which use no agent."""

from typing import ClassVar

from paperdesk.config.base import format_unknown_name
from paperdesk.market.targets import KEEP, Keep
from paperdesk.portfolio.sizing import AnnualRate, Lookback, UnitFraction, compute_risk_balanced_weights
from paperdesk.portfolio.strategy import Strategy
from paperdesk.portfolio.view import TradingParameters, View

# Weights are rounded to six decimals, so a smaller increase could sell part of a position.
_MIN_ADDED_WEIGHT = 1e-6


class EqualWeight(Strategy):
    def decide(self, view: View) -> dict[str, float]:
        names = view.instruments
        return dict.fromkeys(names, 1 / len(names)) if names else {}


class Fixed(Strategy):
    weights: dict[str, float]

    def validate_parameters(self, trading_parameters: TradingParameters) -> None:
        for name in self.weights:
            if name not in trading_parameters.instruments:
                raise ValueError(
                    f"weights: {format_unknown_name('instrument', name, trading_parameters.instruments)}"
                )

    def decide(self, view: View) -> dict[str, float]:
        return self.weights


class BuyAndHold(Strategy):
    """Buys equal weights with the opening cash and with each deposit, and never sells.

    An instrument's part of the opening cash stays in cash until its first bar.
    """

    reads_account: ClassVar = True

    def decide(self, view: View) -> dict[str, float | Keep] | None:
        names, listed_names = view.trading_parameters.instruments, view.instruments
        entry_prices, account = view.state, view.account
        new_names = [name for name in listed_names if name not in entry_prices]
        if not (new_names or account.cash_flow > 0) or account.equity <= 0 or not listed_names:
            return None
        index = dict(zip(names, view.array("index")[-1].tolist(), strict=True))
        is_first_decision = not entry_prices
        entry_prices |= {name: index[name] for name in new_names}
        # Cash is also reserved for the instruments that have had no bar yet.
        unlisted_count = sum(name not in entry_prices for name in names)
        is_late_listing = not is_first_decision and account.cash_flow <= 0
        bought_names = new_names if is_late_listing else listed_names
        weights = {name: holding.weight for name, holding in account.positions.items()}
        # The positions of removed instruments are being sold.
        free_weight = account.cash / account.equity
        free_weight += sum(weight for name, weight in weights.items() if name not in names)
        added_weight = free_weight / (len(bought_names) + unlisted_count)
        if is_late_listing:
            # The proceeds of a delisted instrument stay in cash, and count at their final value.
            growth = sum(index[name] / entry_prices[name] for name in names if name in entry_prices)
            added_weight = min(added_weight, 1 / (growth + unlisted_count))
        if added_weight < _MIN_ADDED_WEIGHT:
            return None
        return {
            name: weights.get(name, 0.0) + added_weight if name in bought_names else KEEP
            for name in listed_names
        }


class InverseVolatility(Strategy):
    """Weights in inverse proportion to the volatility of each instrument's last `lookback` returns."""

    lookback: Lookback = 60
    volatility: AnnualRate | None = None
    roll_costs: AnnualRate | None = None
    trend: UnitFraction = 0

    def decide(self, view: View) -> dict[str, float] | None:
        if view.bar_counts.max() <= self.lookback:
            return None
        weights = compute_risk_balanced_weights(
            view, self.lookback, self.volatility, self.roll_costs, self.trend
        )
        return dict(zip(view.trading_parameters.instruments, weights.tolist(), strict=True))


class Trees(Strategy):
    """Holds an instrument's equal weight while its `up_probability` exceeds 0.5, and cash otherwise."""

    signals: ClassVar = ("up_probability",)
    rebalance_every: ClassVar = 20

    def decide(self, view: View) -> dict[str, float]:
        has_recent_bar = view.has_recent_bar
        weights = (has_recent_bar & (view.array("up_probability")[-1] > 0.5)) / max(has_recent_bar.sum(), 1)
        return dict(zip(view.trading_parameters.instruments, weights.tolist(), strict=True))
