"""Keeping orders from filling at a lagged bar whose price was set before they were decided."""

from collections.abc import Mapping, Sequence

import numpy as np

from paperdesk.execution.account import Account
from paperdesk.market.bars import Floats, Mask
from paperdesk.market.calendar import Day, Days


class LaggedPrices:
    """The bars of one book that have an earlier day's prices."""

    def __init__(
        self, price_days: Mapping[str, Mapping[Day, Day]], instruments: Sequence[str], account: Account
    ) -> None:
        self._account = account
        self._price_days: dict[Day, dict[int, Day]] = {}
        for index, name in enumerate(instruments):
            for day, price_day in price_days.get(name, {}).items():
                self._price_days.setdefault(day, {})[index] = price_day

    def __contains__(self, day: Day) -> bool:
        return day in self._price_days

    def exclude_later_orders(self, day: Day, can_fill: Mask, fills_same_day: bool) -> Mask:
        """Return `can_fill` without the orders for which the price in the bar of `day` is too early."""
        account, can_fill = self._account, can_fill.copy()
        for index, price_day in self._price_days[day].items():
            first_fill_day = account.order_days[index] + (0 if fills_same_day else 1)
            if account.order_quantities[index] and price_day < first_fill_day:
                can_fill[index] = False
        return can_fill

    def restore_order_days(self, day: Day, previous_quantities: Floats, previous_days: Days) -> None:
        """Treat a new order in the direction of an open one as its amendment, which keeps its date.

        Otherwise a book that decides daily would replace each order before its price is published.
        """
        account = self._account
        for index in self._price_days[day]:
            if np.sign(account.order_quantities[index]) * previous_quantities[index] > 0:
                account.order_days[index] = previous_days[index]
