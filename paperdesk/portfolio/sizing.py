"""Inverse-volatility weights with a volatility target, a roll-cost budget and a trend filter."""

from typing import Annotated

import numpy as np
from pydantic import Field

from paperdesk.market.bars import Floats
from paperdesk.market.calendar import DAYS_PER_YEAR
from paperdesk.portfolio.view import View
from paperdesk.signals.volatility import MIN_VOLATILITY

Lookback = Annotated[int, Field(ge=2, le=1_000_000)]
AnnualRate = Annotated[float, Field(gt=0, le=10)]
UnitFraction = Annotated[float, Field(ge=0, le=1)]

# About 5% a year. Otherwise a Treasury bill fund would get nearly all the weight, and the book's
# volatility would be far below its target.
_MIN_DAILY_VOLATILITY = 0.003
_TREND_DAYS = np.array([91, 182, 365])


def compute_risk_balanced_weights(
    view: View,
    lookback: int,
    volatility: float | None,
    roll_costs: float | None,
    trend: float,
    sizes: Floats | float = 1,
) -> Floats:
    """Return weights inversely proportional to the volatility of each instrument's last `lookback` returns.

    An instrument with fewer returns or no recent bar gets zero. The weights sum to one, and then:

    1. All are scaled down if their annualized volatility over `lookback` days exceeds `volatility`.
    2. Futures are scaled down if their annual roll costs exceed `roll_costs`, a fraction of equity.
    3. Each is reduced by `trend` / 3 for each of 3, 6 and 12 months with an adverse return.
    4. Each is multiplied by `sizes`, which is negative for a short position.
    """
    bar_counts = view.bar_counts
    if not (is_eligible := (bar_counts > lookback) & view.has_recent_bar).any():
        return sizes * np.zeros(len(bar_counts))
    returns = np.diff(
        np.log(view.get_bar_values("index", bar_counts - np.arange(lookback + 1, 0, -1)[:, None])), axis=0
    )
    min_volatility = MIN_VOLATILITY if volatility is None else _MIN_DAILY_VOLATILITY
    weights = np.where(is_eligible, 1 / np.maximum(returns.std(axis=0), min_volatility), 0)
    weights /= weights.sum()

    index, days = view.array("index"), view.days
    if volatility is not None:
        recent_returns = np.diff(np.log(index[-lookback - 1 :]), axis=0)
        portfolio_returns = np.where(weights > 0, recent_returns * weights, 0).sum(axis=1)
        annual_volatility = float(
            np.sqrt((portfolio_returns**2).sum() * DAYS_PER_YEAR / (days[-1] - days[-lookback - 1]))
        )
        weights *= volatility / max(annual_volatility, volatility)
    if roll_costs is not None:
        annual_roll_costs = 2 * view.trading_parameters.rolls_per_year * view.trade_costs
        weights[annual_roll_costs > 0] *= roll_costs / max((weights * annual_roll_costs).sum(), roll_costs)
    past_index = index[days.searchsorted(days[-1] - _TREND_DAYS)]
    adverse_fraction = np.where(
        np.less(sizes, 0), (index[-1] > past_index).mean(axis=0), (index[-1] < past_index).mean(axis=0)
    )
    adjusted_weights: Floats = sizes * (weights * (1 - trend * adverse_fraction))
    return adjusted_weights
