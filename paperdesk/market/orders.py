"""Orders, fills and positions.

The day loop holds these as arrays, because an object for each row would make it about twice as slow. The
types here are built when a caller asks for single rows.
"""

from typing import Literal, NamedTuple

from paperdesk.market.bars import Floats

FillRule = Literal["next", "close"]
"""Whether an order fills on the next bar, or at the close of the bar on which it was decided."""

ORDER_REASONS = (
    "",
    "rebalance",
    "limit",
    "regime",
    "drawdown",
    "dividend",
    "flatten",
    "removed",
    "bankrupt",
    "delisting",
    "stop",
    "take-profit",
    "trail",
    "withdrawal",
)
"""The reasons for which an order is placed. An account stores a reason as its index in this tuple."""


class OrderLimits(NamedTuple):
    """The configured limits on orders, with one value for each of a book's instruments."""

    max_volume_shares: Floats
    """The largest fraction of a bar's volume that fills; infinite for no limit."""
    min_values: Floats
    """The smallest notional of an order that does not close its position, in the book's currency."""


class Order(NamedTuple):
    """A market order, placed after the close of `date`."""

    date: str
    instrument: str
    contract: str
    """Empty: the bar that fills an order determines the contract."""
    quantity: float
    """In units of the instrument; negative sells."""
    reason: str


class Fill(NamedTuple):
    """An executed trade. A spread has one fill for each leg."""

    date: str
    instrument: str
    contract: str
    """Empty except for futures."""
    quantity: float
    """In shares or contracts; negative sells."""
    price: float
    """Includes slippage."""
    fee: float
    """In the book's currency."""
    reason: str
    decided: str
    """The date of the order."""


class Position(NamedTuple):
    """A holding at the close of `date`. A spread has one position for each leg."""

    date: str
    instrument: str
    contract: str
    """Empty except for futures."""
    quantity: float
    """In shares or contracts; negative is short."""
    price: float
    """The close at which the position is marked."""
