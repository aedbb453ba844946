"""An account's daily equity, and the returns and drawdowns that follow from it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from paperdesk.analytics.returns import compute_drawdowns, compute_returns
from paperdesk.market.bars import Bars, Floats
from paperdesk.market.calendar import DAYS_PER_YEAR, Days

_POSITION_COLUMNS = ("price_moves", "currency_moves", "dividends", "borrow", "fees", "slippage")
_BISECTION_STEPS = 64
_MAX_LOG_GROWTH = 30.0


@dataclass(frozen=True)
class EquityCurve:
    days: Days
    equity: Floats
    opening_equity: float
    """The equity before the first day."""
    has_risk: bool = True
    """False if nothing but interest has changed the equity. Such an account has no Sharpe ratio."""
    cash_flows: Floats | float = 0
    """Each day's deposits less withdrawals. Those of the first day are part of `opening_equity`."""

    @classmethod
    def from_daily_equity(cls, daily: Bars, opening_cash: float) -> Self:
        """`daily` has the columns of the ledger's `equity` and `flows` tables."""
        has_risk = any(daily[column].any() for column in _POSITION_COLUMNS)
        equity, cash_flows = daily["equity"].copy(), daily["cash_flow"].copy()
        # A book without cash has no equity until one of its opening positions has a price.
        first_row = int(np.argmax(equity != 0)) if len(equity) and not opening_cash else 0
        opening_equity = opening_cash + float(cash_flows[: first_row + 1].sum())
        equity[:first_row] = opening_equity
        cash_flows[: first_row + 1] = 0
        return cls(daily.days, equity, opening_equity, has_risk, cash_flows)

    @cached_property
    def return_index(self) -> Floats:
        """The value of the opening equity before the first day, and then at each close.

        It is time-weighted: a cash flow changes no return. Every return, ratio and drawdown derives from it.
        """
        flow_shares = np.divide(self.cash_flows, self.equity, np.zeros(len(self.days)), where=self.equity > 0)
        return np.concatenate([[self.opening_equity], self.equity * np.cumprod(1 - flow_shares)])

    def apply_cash_flows(self, cash_flows: Floats | float) -> Self:
        """Return the curve of an account that has the same returns, and receives `cash_flows`."""
        growth = self.return_index[1:] / self.opening_equity
        units = np.divide(cash_flows, growth, np.zeros(len(growth)), where=growth > 0)
        return replace(self, equity=growth * (self.opening_equity + units.cumsum()), cash_flows=cash_flows)

    def compute_money_weighted_return(self) -> float | None:
        """Return the yearly rate at which the opening equity and the cash flows grow to the last equity.

        It is the internal rate of return. It is None without cash flows, or if no rate gives that equity.
        """
        if not np.any(self.cash_flows):
            return None
        amounts = np.zeros(len(self.days)) + self.cash_flows
        amounts[0] += self.opening_equity
        amounts[-1] -= self.equity[-1]
        rows = np.flatnonzero(amounts)
        day_count = int(self.days[-1] - self.days[0])
        invested_fractions = (self.days[-1] - self.days[rows]) / day_count

        def compute_surplus(log_growth: float) -> float:
            return float(amounts[rows] @ np.exp(log_growth * invested_fractions))

        # Bisection avoids importing SciPy, which would slow down `status`.
        low, high = -_MAX_LOG_GROWTH, _MAX_LOG_GROWTH
        if not compute_surplus(low) < 0 < compute_surplus(high):
            return None
        for _ in range(_BISECTION_STEPS):
            middle = (low + high) / 2
            low, high = (middle, high) if compute_surplus(middle) < 0 else (low, middle)
        return float(np.expm1(high * DAYS_PER_YEAR / day_count))

    def compute_returns(self) -> Floats:
        """Return the simple return from each close to the next."""
        return compute_returns(self.return_index[1:])

    def compute_total_returns(self) -> Floats:
        """Return the return from the opening to each close."""
        return self.return_index[1:] / self.opening_equity - 1

    def compute_drawdowns(self) -> Floats:
        return compute_drawdowns(self.return_index[1:], self.opening_equity)

    def compute_period_returns(self, unit: str) -> dict[str, float]:
        """Compute the return of each month or year (`unit` M or Y) that began with positive equity."""
        periods = self.days.astype("datetime64[D]").astype(f"datetime64[{unit}]")
        last_rows = np.flatnonzero(np.append(periods[1:] != periods[:-1], True))
        values = self.return_index[[0, *last_rows + 1]]
        return {
            str(period): float(closing / opening - 1)
            for period, opening, closing in zip(periods[last_rows], values, values[1:], strict=False)
            if opening > 0
        }

    def compute_last_return(self) -> float | None:
        """Return the last day's return, or None if that day began without positive equity."""
        opening, closing = self.return_index[-2:].tolist()
        return closing / opening - 1 if opening > 0 else None
