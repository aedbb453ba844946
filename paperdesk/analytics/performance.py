"""A book's performance metrics, computed from its daily equity."""

from dataclasses import dataclass, replace

import numpy as np

from paperdesk.analytics.equity import EquityCurve
from paperdesk.analytics.returns import (
    compute_periods_per_year,
    compute_sharpe,
    compute_volatility,
    count_years,
)
from paperdesk.market.bars import Floats

_MIN_CALENDAR_DAYS = 30


@dataclass(frozen=True)
class Performance:
    """Returns and costs are fractions. Annualized metrics are None for a period of under 30 days."""

    equity: float
    cash: float
    total_return: float
    max_drawdown: float
    yearly_return: float | None = None
    volatility: float | None = None
    sharpe: float | None = None
    """Computed from daily returns in excess of the interest on cash. None for a book with only cash."""
    yearly_costs: float | None = None
    """Fees, slippage and borrow cost, divided by equity."""
    turnover: float | None = None
    """The notional bought plus the notional sold per year, rolls included, divided by equity."""
    money_weighted_return: float | None = None
    """The yearly internal rate of return. None for a book without cash flows after its first day."""


def compute_performance(
    curve: EquityCurve,
    costs: Floats | None = None,
    traded: Floats | None = None,
    risk_free: Floats | float = 0,
) -> Performance:
    """Return the metrics of a curve that has at least one day. The result's `cash` is NaN.

    `costs` and `traded` are daily amounts of money; without them, `yearly_costs` and `turnover` are None.
    """
    days, equity = curve.days, curve.equity
    if curve.opening_equity <= 0:
        return Performance(float(equity[-1]), np.nan, 0.0, 0.0)
    growth = float(curve.return_index[-1] / curve.opening_equity)
    performance = Performance(
        equity=float(equity[-1]),
        cash=np.nan,
        total_return=growth - 1,
        max_drawdown=float(curve.compute_drawdowns().max()),
    )
    if days[-1] - days[0] < _MIN_CALENDAR_DAYS or equity.min() <= 0:
        return performance

    years = count_years(days)
    previous_equity = np.concatenate([[curve.opening_equity], equity[:-1]])

    def annualize_amounts(amounts: Floats | None) -> float | None:
        return None if amounts is None else float((amounts / previous_equity).sum()) / years

    returns = curve.compute_returns()
    periods_per_year = compute_periods_per_year(days)
    volatility = float(compute_volatility(returns, periods_per_year))
    excess_returns = returns - risk_free
    has_risk = curve.has_risk and volatility > 0
    return replace(
        performance,
        yearly_return=growth ** (1 / years) - 1,
        volatility=volatility,
        sharpe=float(compute_sharpe(excess_returns, periods_per_year)) if has_risk else None,
        yearly_costs=annualize_amounts(costs),
        turnover=annualize_amounts(traded),
        money_weighted_return=curve.compute_money_weighted_return(),
    )
