"""One instrument's daily bars and their total-return index."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from paperdesk.market.calendar import Day, Days, Span

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

PRICES = ("open", "high", "low", "close")
OHLCV = (*PRICES, "volume")


class Bars(Struct, frozen=True, eq=False):
    """Named columns over ascending days. Prices are unadjusted; NaN marks a value that the source lacks."""

    days: np.ndarray
    columns: dict[str, np.ndarray]

    def __len__(self) -> int:
        return len(self.days)

    def __getitem__(self, column: str) -> NDArray[Any]:
        return self.columns[column]

    def get_row_slice(self, span: Span) -> slice:
        first, stop = self.days.searchsorted([span.first, span.last + 1]).tolist()
        return slice(first, stop)

    def find_latest_rows(self, days: Days) -> Days:
        """Return the row of the last bar on or before each day, or -1 before the first bar."""
        return self.days.searchsorted(days, side="right") - 1

    def take_rows(self, rows: slice | Mask | Days) -> Self:
        return type(self)(self.days[rows], {name: values[rows] for name, values in self.columns.items()})

    def select_span(self, span: Span) -> Self:
        return self.take_rows(self.get_row_slice(span))

    def select_columns(self, columns: Iterable[str]) -> Self:
        return type(self)(self.days, {name: self[name] for name in columns})

    def assign_columns(self, columns: dict[str, NDArray[Any]]) -> Self:
        return type(self)(self.days, self.columns | columns)

    def concat_rows(self, later: Self) -> Self:
        """Return these bars followed by `later`, with only the columns of `later`."""
        return type(self)(
            np.concatenate([self.days, later.days]),
            {name: np.concatenate([self[name], values]) for name, values in later.columns.items()},
        )


def create_empty_bars() -> Bars:
    return Bars(np.empty(0, np.int64), {name: np.empty(0) for name in OHLCV})


class CorporateAction(NamedTuple):
    """A source reports dividends and splits. Ingestion adds delistings."""

    ex_day: Day
    kind: Literal["dividend", "split", "delisting"]
    value: float
    """Cash per share after any split on `ex_day`, new shares per old, or a delisting's closing price."""


def add_total_return_index(
    bars: Bars, earlier: Bars | None = None, delisting_days: Iterable[Day] = ()
) -> Bars:
    """Add `index`: the value of one share bought at the first bar, with dividends reinvested.

    It is chained forward from `earlier`, so a new dividend or split changes no past value. The first bar
    after each of `delisting_days` is a new listing, which continues from the last value with no return.
    """
    growth = bars["split"] * (1 + bars["dividend"] / bars["close"])
    for day in delisting_days:
        row = int(bars.days.searchsorted(day))
        previous_bars = bars.take_rows(slice(row)) or earlier
        if row < len(bars) and previous_bars and previous_bars.days[-1] < day:
            growth[row] = previous_bars["close"][-1] / bars["close"][row]
    initial_shares = earlier["shares"][-1] if earlier else 1.0
    shares = np.cumprod(np.concatenate([[initial_shares], growth]))[1:]
    return bars.assign_columns({"shares": shares, "index": bars["close"] * shares})


def scale_to_index(bars: Bars, price: str) -> Floats:
    """Return the column `price` on the index's scale, or the index itself where that price is NaN."""
    index = bars["index"]
    # The offset is nonzero only for futures, whose prices can be zero or negative, unlike the index.
    scaled = np.maximum(bars[price] * bars["shares"] + (index - bars["close"] * bars["shares"]), index / 100)
    return np.where(np.isnan(scaled), index, scaled)


def get_next_bar_fill_prices(bars: Bars, at_close: bool) -> Floats:
    """Return the price, on the index's scale, at which each bar fills an order from the previous day."""
    return bars["index"] if at_close else scale_to_index(bars, "open")


def get_fill_prices(bars: Bars, same_close: bool, at_close: bool) -> Floats:
    """Return the price, on the index's scale, at which an order placed after each bar fills.

    The last bar has no successor, so its own close is used.
    """
    return (
        bars["index"]
        if same_close
        else np.append(get_next_bar_fill_prices(bars, at_close)[1:], bars["index"][-1:])
    )


def round_output(values: Floats) -> Floats:
    """Round to six decimals, which removes last-bit differences between batch sizes and devices."""
    # Adding zero turns -0.0 into 0.0, which would otherwise export differently.
    return values.round(6) + 0.0


def select_root(chain: Bars, root: str) -> Bars:
    """Return the bars of `chain` whose contracts belong to `root`, or all of them if `root` is empty."""
    return chain.take_rows(np.strings.slice(chain["contract"], 0, -3) == root) if root else chain


def merge_by_day(parts: list[Bars]) -> Bars:
    """Return the rows of all `parts`, in a stable sort by day."""
    days = np.concatenate([part.days for part in parts])
    order = days.argsort(kind="stable")
    return Bars(
        days[order],
        {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0].columns},
    )
