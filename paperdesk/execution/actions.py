"""Applying corporate actions to an account: splits, dividends and delistings."""

import math
from collections import defaultdict
from collections.abc import Callable

from paperdesk.execution.account import Account
from paperdesk.execution.inputs import BrokerInputs
from paperdesk.market.calendar import Day
from paperdesk.market.data import BookedAction, MarketData

StoredQuantityReader = Callable[[str, Day], float]
"""Takes an instrument and a day, and returns the book's stored quantity at its last close before that day."""

# A dividend is per share after a split on its ex-date, and a delisting ends the entitlement to both.
_KIND_ORDER = ("split", "dividend", "delisting")


class ActionProcessor:
    """Each action applies to the position at the last close before its own ex-date, however late it is."""

    def __init__(
        self,
        market: MarketData,
        inputs: BrokerInputs,
        account: Account,
        read_stored_quantity: StoredQuantityReader,
    ) -> None:
        self._inputs = inputs
        self._account = account
        self._read_stored_quantity = read_stored_quantity
        self._actions = [market.actions.get(name, []) for name in inputs.panel.names]
        self._delistings = [
            [action for action in actions if action.kind == "delisting"] for actions in self._actions
        ]
        self._actions_by_day: dict[Day, list[tuple[int, BookedAction]]] = defaultdict(list)
        for index, actions in enumerate(self._actions):
            for action in actions:
                if len(inputs.days) and action.day >= inputs.days[0]:
                    self._actions_by_day[action.day].append((index, action))

    def apply_actions(self, day: Day, row: int) -> Day | None:
        """Apply the actions booked on `day`, and return the earliest ex-date of the late ones, if any."""
        if day not in self._actions_by_day:
            return None
        account, late_ex_days = self._account, []
        for index, action in sorted(self._actions_by_day[day], key=lambda entry: _get_sort_key(entry[1])):
            if action.kind == "delisting":
                self._apply_delisting(index, action)
                continue
            quantity = float(account.quantities[index])
            if delisting := self._find_preceding_delisting(index, action):
                quantity = self._get_entitled_quantity(index, action._replace(ex_day=delisting.ex_day))
            elif action.ex_day <= account.last_day:
                late_ex_days.append(action.ex_day)
                quantity = self._get_entitled_quantity(index, action)
            if action.kind == "split":
                account.apply_split(
                    index, action.value, action.ex_day, quantity, self._inputs.opens[row, index]
                )
            else:
                account.pay_dividend(index, quantity * action.value)
        return min(late_ex_days, default=None)

    def _apply_delisting(self, index: int, action: BookedAction) -> None:
        if quantity := self._account.quantities[index]:
            message = f"delisted; its position of {quantity:,.10g} is closed at {action.value:,.7g}"
            self._account.journal.add_alert("delisted", message, index)
        self._account.close_delisted_position(index, action.value)

    def _find_preceding_delisting(self, index: int, action: BookedAction) -> BookedAction | None:
        """Return the delisting that `action` follows with no bar in between. Its holders get the payout."""
        bar_days = self._inputs.panel.bars[index].days
        for delisting in self._delistings[index]:
            if delisting.ex_day < action.ex_day and bar_days.searchsorted(
                delisting.ex_day
            ) == bar_days.searchsorted(action.ex_day, "right"):
                return delisting
        return None

    def _get_entitled_quantity(self, index: int, action: BookedAction) -> float:
        """Return the quantity to which a late action applies.

        The recorded position lacks the splits that were booked on or after the ex-date. A dividend counts
        those up to its ex-date. A split counts all that are applied, since its new shares join today's.
        """
        quantity = self._account.journal.find_closing_quantity(index, action.ex_day)
        if quantity is None:
            quantity = self._read_stored_quantity(self._inputs.panel.names[index], action.ex_day)
        ratios = [
            split.value
            for split in self._actions[index]
            if split.kind == "split"
            and action.ex_day <= split.day <= action.day
            and (split.day, _get_sort_key(split)) < (action.day, _get_sort_key(action))
            and (action.kind == "split" or split.ex_day <= action.ex_day)
        ]
        return quantity * math.prod(ratios)


def _get_sort_key(action: BookedAction) -> tuple[bool, Day, int]:
    return action.kind == "delisting", action.ex_day, _KIND_ORDER.index(action.kind)
