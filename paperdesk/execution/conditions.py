"""The price conditions that rest on a book's orders and positions between decisions."""

import numpy as np

from paperdesk.market.bars import Floats, Mask
from paperdesk.market.calendar import Day
from paperdesk.market.targets import StrategyTargets


class OrderConditions:
    """Each array has one entry for each instrument, which is NaN where the condition is not set."""

    def __init__(self, instrument_count: int) -> None:
        self._table = np.full((7, instrument_count), np.nan)
        self._price_levels = self._table[:4]
        self.limits: Floats = self._table[0]
        self.entry_stops: Floats = self._table[1]
        self.stops: Floats = self._table[2]
        self.take_profits: Floats = self._table[3]
        self.trails: Floats = self._table[4]
        self.sides: Floats = self._table[5]
        """The sign of the target weight. The exit conditions apply only to a position of that sign."""
        self.decision_days: Floats = self._table[6]
        self.indices: list[int] = []
        """The instruments that have conditions."""

    def replace_conditions(self, day: Day, targets: StrategyTargets) -> None:
        """Take the conditions of a new decision. A plain weight has none, and `KEEP` changes none."""
        if not (self.indices or targets.conditions):
            return
        is_replaced: Mask = np.ones(len(self.sides), dtype=bool)
        if targets.is_kept is not None:
            is_replaced[: len(targets.is_kept)] = ~targets.is_kept
        self._table[:, is_replaced] = np.nan
        for index, target in (targets.conditions or {}).items():
            levels = target.limit, target.entry_stop, target.stop, target.take_profit, target.trail
            self._table[:, index] = np.array([*levels, np.sign(target.weight), day], dtype=float)
        self.update_indices()

    def clear_conditions(self, index: int) -> None:
        self._table[:, index] = np.nan
        self.update_indices()

    def clear_entry_levels(self, index: int) -> None:
        self.limits[index] = self.entry_stops[index] = np.nan

    def has_entry_level(self, index: int) -> bool:
        return not (np.isnan(self.limits[index]) and np.isnan(self.entry_stops[index]))

    def apply_split(self, index: int, ratio: float, ex_day: Day) -> None:
        """Rescale the levels, unless they were set on or after the ex-date, at the new price."""
        if self.decision_days[index] < ex_day:
            self._price_levels[:, index] /= ratio

    def shift_levels(self, index: int, gap: float) -> None:
        self._price_levels[:, index] += gap

    def update_indices(self) -> None:
        self.indices = np.flatnonzero(~np.isnan(self.sides)).tolist()
