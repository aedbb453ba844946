"""Trading costs, shared by fills, the agents' rewards and the selection among agents."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from paperdesk.market.bars import Floats

# A book that starts with little cash and grows by deposits does not keep placing such small orders.
_MAX_MIN_FEE_RATE = 0.01


@dataclass(frozen=True)
class Costs:
    """Fractions of notional, one for each of a book's instruments."""

    fee: Floats
    slippage: Floats
    borrow: Floats
    """The annual rate on short positions."""
    sides: Floats | float = 1.0
    """2 for a spread, whose notional covers one side while both sides incur costs."""
    commissions: Floats = field(default_factory=lambda: np.zeros((2, 1)))
    """Two rows in the book's currency: the fee for each share or contract, and the minimum of an order."""
    local_commissions: Floats = field(default_factory=lambda: np.zeros((2, 1)))
    """Like `commissions`, for the amounts that are set in each instrument's own currency."""

    def __post_init__(self) -> None:
        for rates in (self.fee, self.slippage, self.borrow):
            rates.flags.writeable = False

    @property
    def per_trade(self) -> Floats:
        """The proportional costs."""
        return (self.fee + self.slippage) * self.sides

    @cached_property
    def terms(self) -> Floats:
        """For each instrument a row: `fee`, `slippage`, the fee for each unit, and the minimum fee."""
        commissions = self.commissions + self.local_commissions
        return np.column_stack(np.broadcast_arrays(self.fee, self.slippage, *commissions))

    @property
    def unit_fees(self) -> Floats:
        return self.terms[:, 2]

    @property
    def min_fees(self) -> Floats:
        return self.terms[:, 3]

    @property
    def has_commissions(self) -> bool:
        return bool(self.terms[:, 2:].any())

    def convert_fees(self, exchange_rates: Floats) -> "Costs":
        """Return these costs with `local_commissions` converted to the book's currency."""
        if not self.local_commissions.any():
            return self
        return replace(self, local_commissions=self.local_commissions * exchange_rates)

    def estimate_rates(
        self, index: int, unit_values: Floats, exchange_rates: Floats | float, order_value: float
    ) -> Floats:
        """Return all costs of an order worth `order_value`, as a fraction of it, at each of `unit_values`.

        Amounts are in the book's currency. The band, the sizing and the agents use this rate.
        """
        shape = (2, len(self.fee))
        unit_fee, min_fee = np.broadcast_to(self.commissions, shape)[:, index]
        local_unit_fee, local_min_fee = np.broadcast_to(self.local_commissions, shape)[:, index]
        fee_rates = self.fee[index] + (unit_fee + local_unit_fee * exchange_rates) / unit_values
        min_rates = np.minimum((min_fee + local_min_fee * exchange_rates) / order_value, _MAX_MIN_FEE_RATE)
        sides = np.broadcast_to(self.sides, len(self.fee))[index]
        rates: Floats = (np.maximum(fee_rates, min_rates) + self.slippage[index]) * sides
        return rates


def compute_accrual(yearly_rate: Floats | float, days: int) -> Floats | float:
    """Return simple interest over `days` calendar days, on a 365-day year."""
    return yearly_rate * days / 365
