"""The average entry price and the entry day of each open position."""

import numpy as np

from paperdesk.execution import kernels
from paperdesk.execution.journal import Journal


class PositionEntries:
    """Follows the journal's fills on demand, so that the day loop pays nothing for it.

    Prices are as traded, and NaN where there is no position. Call `process_fills` before reading them.
    """

    def __init__(self, instrument_count: int, journal: Journal) -> None:
        self.quantities = np.zeros(instrument_count)
        self.prices = np.full(instrument_count, np.nan)
        self.days = np.full(instrument_count, np.nan)
        self.trigger_days = np.full(instrument_count, np.nan)
        """The last day on which an order with an entry level opened a position."""
        self.extreme_flags = np.full(instrument_count, np.nan)
        """1 if the best price of that day's bar followed the fill, and 0 if it may have preceded it."""
        self._journal = journal
        self._processed_count = 0

    def process_fills(self) -> None:
        """Apply the new fills of cash instruments. A future's legs are added as one with `add_trade`."""
        fills = self._journal.fills
        if self._processed_count < fills.row_count:
            new_fills = fills.rows[self._processed_count :]
            kernels.apply_fills_to_entries(new_fills, self.quantities, self.prices, self.days)
            self._processed_count = fills.row_count

    def add_trade(self, index: int, quantity: float, price: float) -> None:
        kernels.apply_trade_to_entry(
            self._journal.day, index, quantity, price, self.quantities, self.prices, self.days
        )

    def record_trigger(self, index: int, precedes_best_price: bool) -> None:
        self.trigger_days[index] = self._journal.day
        self.extreme_flags[index] = precedes_best_price

    def apply_split(self, index: int, new_quantity: float) -> None:
        """Spread the position's cost over `new_quantity` shares."""
        self.process_fills()
        if new_quantity and self.quantities[index]:
            self.prices[index] *= abs(self.quantities[index] / new_quantity)
        self.quantities[index] = new_quantity
