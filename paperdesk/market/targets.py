"""What a strategy and an account exchange: targets with price conditions, and a snapshot of the account."""

import math
from datetime import date
from enum import Enum
from numbers import Real
from typing import Literal, NamedTuple

from msgspec import Struct

from paperdesk.market.bars import Floats, Mask
from paperdesk.market.orders import Fill

OrderType = Literal["market", "limit", "stop", "stop-limit"]

PRICE_LEVELS = ("limit", "entry_stop", "stop", "take_profit")
"""The fields of `Target` that are prices."""


class Keep(Enum):
    KEEP = "KEEP"


KEEP = Keep.KEEP
"""In place of a weight, it leaves that instrument's position and orders unchanged."""


class Target(Struct, frozen=True):
    """A weight with conditions, which rest until a new target replaces them. Prices are as traded."""

    weight: float
    limit: float | None = None
    """The order fills only at this price or a better one."""
    entry_stop: float | None = None
    """The order waits until the price rises to this level for a buy, or falls to it for a sale."""
    stop: float | None = None
    """The position closes when the price moves against it to this level."""
    take_profit: float | None = None
    """The position closes when the price moves in its favor to this level."""
    trail: float | None = None
    """A stop at this fraction from the best price since entry."""


class StrategyTargets(NamedTuple):
    """One decision, in the order of the book's instruments."""

    weights: Floats
    is_kept: Mask | None = None
    """True where the strategy returned `KEEP`. None if it did nowhere."""
    conditions: dict[int, Target] | None = None
    """By instrument index, the targets that are a `Target`."""


class Holding(Struct, frozen=True):
    """An open position. Its entry is None if paperdesk 0.2.0 or earlier opened it."""

    quantity: float
    """In shares or units; negative is short."""
    weight: float
    entry_price: float | None
    """The average fill price of the units held, adjusted for later splits and rolls."""
    entry_date: date | None


class OpenOrder(Struct, frozen=True):
    """An order that is waiting for a bar. A spread has one for each leg, and a roll has two."""

    instrument: str
    contract: str
    """Empty except for futures."""
    side: Literal["buy", "sell"]
    quantity: float
    """Positive, in shares or contracts."""
    type: OrderType
    reference_price: float | None
    """The level of a limit or stop order, or the last close of a market order, if it has one."""
    reason: str
    decided: str
    """The date of the decision, or of the last bar for a roll."""
    limit_price: float | None = None
    """The limit of a stop-limit order."""


class AccountSnapshot(Struct, frozen=True):
    """A book's account at today's close. Amounts are in the book's currency."""

    equity: float
    cash: float
    positions: dict[str, Holding]
    """Only the instruments that are held."""
    orders: list[OpenOrder]
    fills: list[Fill]
    """Those since the last decision."""
    cash_flow: float
    """Deposits less withdrawals since the last decision."""


def validate_target(name: str, target: Target, close: float, allows_negative_prices: bool) -> Target:
    """Return `target` with floats. Raise ValueError, naming the instrument `name`, for an invalid level."""
    values: dict[str, float] = {}
    for field in ("weight", *PRICE_LEVELS, "trail"):
        value = getattr(target, field)
        if value is None and field != "weight":
            continue
        if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
            raise ValueError(f"the {field} of {name} is {value!r}; it must be a finite number")
        values[field] = float(value)
        if field in PRICE_LEVELS and values[field] <= 0 and not allows_negative_prices:
            raise ValueError(f"the {field} of {name} is {value}; a price must be positive")
    if not 0 < values.get("trail", 0.5) < 1:
        raise ValueError(f"the trail of {name} is {target.trail}; it must be a fraction between 0 and 1")

    weight = values["weight"]
    entry_price = values.get("entry_stop", values.get("limit", close))
    for field, direction in (("stop", -1), ("take_profit", 1)):
        if field in values and (values[field] - entry_price) * direction * weight < 0:
            position = "long" if weight > 0 else "short"
            relation = "above" if direction * weight > 0 else "below"
            raise ValueError(
                f"the {field} of {name} is {values[field]:.10g}; "
                f"for a {position} position it must be {relation} the price of {entry_price:.10g}"
            )
    return Target(**values)
