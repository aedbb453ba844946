"""Market data by instrument, and aligned on a book's trading days."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from paperdesk.market.bars import Bars, Floats, Mask, create_empty_bars
from paperdesk.market.calendar import Day, Days, Span


class BookedAction(NamedTuple):
    """A corporate action as the ledger has it."""

    day: Day
    """The day on which accounts apply it. It is after `ex_day` if the source reported the action late."""
    ex_day: Day
    kind: Literal["dividend", "split", "delisting"]
    value: float
    """Cash per share after any split on `ex_day`, new shares per old, or a delisting's closing price."""


class ExchangeLimits(NamedTuple):
    """An exchange's limits on one order. Zero means no limit."""

    min_quantity: float = 0.0
    min_value: float = 0.0
    """In the instrument's currency."""
    quantity_step: float = 0.0


class MarketData(Struct, frozen=True):
    """Stored market inputs for a range of days."""

    bars: dict[str, Bars]
    missing_bars: dict[str, np.ndarray]
    """By instrument, the sessions that have no bar."""
    cash_rates: Bars
    """`close` is the annual cash rate in percent, effective from that day."""
    actions: dict[str, list[BookedAction]] = {}
    """By instrument that has any, in order of `day`, then of `ex_day`."""
    exchange_limits: dict[str, Bars] = {}
    """By instrument that has any: `min_quantity`, `min_value` and `quantity_step`, from each day on."""
    conversion_rates: dict[str, Bars] = {}
    """Only in one book's market data: by foreign instrument, the value of its currency from each day on."""
    next_sessions: dict[str, dict[Day, Day]] = {}
    """By instrument and bar day, the next session where it differs from `get_default_next_sessions`."""
    price_days: dict[str, dict[Day, Day]] = {}
    """By instrument and bar day, the earlier day whose prices a lagged bar has."""
    currencies: dict[str, str] = {}
    """By instrument, the stored currency of its bars."""

    def concat_data(self, later: Self) -> Self:
        return type(self)(
            {name: bars.concat_rows(later.bars[name]) for name, bars in self.bars.items()},
            {
                name: np.concatenate([days, later.missing_bars[name]])
                for name, days in self.missing_bars.items()
            },
            self.cash_rates.concat_rows(later.cash_rates),
            self.actions
            | {name: self.actions.get(name, []) + actions for name, actions in later.actions.items()},
            self.exchange_limits
            | {
                name: self.exchange_limits[name].concat_rows(limits)
                if name in self.exchange_limits
                else limits
                for name, limits in later.exchange_limits.items()
            },
            next_sessions=_merge_day_maps(self.next_sessions, later.next_sessions),
            price_days=_merge_day_maps(self.price_days, later.price_days),
            currencies=self.currencies | later.currencies,
        )

    def get_delisting_days(self, name: str) -> list[Day]:
        return [action.day for action in self.actions.get(name, ()) if action.kind == "delisting"]

    def find_gap_starts(self, span: Span) -> Iterator[tuple[str, Day]]:
        """Yield the instrument and the first day of each run of missing bars that starts in `span`."""
        for name, missing_days in self.missing_bars.items():
            if not len(missing_days):
                continue
            previous_bar_rows = self.bars[name].find_latest_rows(missing_days)
            for day in missing_days[np.diff(previous_bar_rows, prepend=-2) != 0].tolist():
                if span.first <= day <= span.last:
                    yield name, day

    def get_trading_days(self, names: Sequence[str], span: Span) -> Days:
        """Return the days in `span` on which any of the instruments `names` has a bar or an action."""
        has_bar = np.zeros(max(span.last - span.first + 1, 0), dtype=bool)
        for name in names:
            bars = self.bars[name]
            has_bar[bars.days[bars.get_row_slice(span)] - span.first] = True
            for action in self.actions.get(name, ()):
                if span.first <= action.day <= span.last:
                    has_bar[action.day - span.first] = True
        return np.flatnonzero(has_bar) + span.first


def _merge_day_maps(
    earlier: dict[str, dict[Day, Day]], later: dict[str, dict[Day, Day]]
) -> dict[str, dict[Day, Day]]:
    return earlier | {name: earlier.get(name, {}) | days for name, days in later.items()}


class Panel:
    """Bars aligned as read-only arrays of days by instruments.

    An instrument repeats its latest bar on days without one, and is NaN before its first bar.
    """

    def __init__(self, market_data: MarketData, names: Sequence[str], span: Span) -> None:
        self.names = list(names)
        self.bars = [market_data.bars[name] for name in names]
        self.days = market_data.get_trading_days(names, span)
        # `align_arrays` concatenates these slices: each instrument's bars in the span, plus the previous bar.
        span_slices = [bars.get_row_slice(span) for bars in self.bars]
        self._row_slices = [slice(max(rows.start - 1, 0), rows.stop) for rows in span_slices]
        has_bar = np.zeros((len(names), len(self.days)), dtype=bool)
        if len(self.days):
            day_indices = np.zeros(self.days[-1] - self.days[0] + 1, np.int64)
            day_indices[self.days - self.days[0]] = np.arange(len(self.days))
            for instrument_has_bar, bars, rows in zip(has_bar, self.bars, span_slices, strict=True):
                instrument_has_bar[day_indices[bars.days[rows] - self.days[0]]] = True
        self.has_bar = has_bar.T
        self.bar_indices = has_bar.cumsum(axis=1).T + np.array(
            [rows.start - 1 for rows in span_slices], dtype=np.int64
        )
        self.is_listed = self.bar_indices >= 0
        self.actions = {name: market_data.actions[name] for name in names if name in market_data.actions}
        self._delisting_days = [market_data.get_delisting_days(name) for name in names]
        rates = market_data.conversion_rates
        self.conversion_rates = {name: rates[name] for name in names if name in rates}
        self._columns: dict[str, Floats] = {}

    @cached_property
    def is_delisted(self) -> Mask:
        """True from the day of an instrument's delisting until its next bar, which is a new listing."""
        is_delisted = np.zeros_like(self.is_listed)
        for index, (bars, delisting_days) in enumerate(zip(self.bars, self._delisting_days, strict=True)):
            for day in delisting_days:
                last_bar_index = bars.days.searchsorted(day) - 1
                is_delisted[:, index] |= (self.days >= day) & (self.bar_indices[:, index] == last_bar_index)
        return is_delisted

    def __getitem__(self, column: str) -> Floats:
        if column not in self._columns:
            values = self.align_arrays([bars[column] for bars in self.bars])
            is_converted = column == "index" and self.conversion_rates
            self._columns[column] = self._apply_daily_rates(values) if is_converted else values
        return self._columns[column]

    def has_column(self, column: str) -> bool:
        return all(column in bars.columns for bars in self.bars)

    def build_market_data(self) -> MarketData:
        """Return the data from which an equal panel can be built."""
        bars = dict(zip(self.names, self.bars, strict=True))
        return MarketData(bars, {}, create_empty_bars(), self.actions, conversion_rates=self.conversion_rates)

    def align_rates(self, column: str, default: float, days: Days | None = None) -> Floats:
        """Return `column` of each instrument's conversion rates on `days`, or `default` where it has none."""
        days = self.days if days is None else days
        aligned = np.full((len(days), len(self.names)), default)
        for index, name in enumerate(self.names):
            if rates := self.conversion_rates.get(name):
                aligned[:, index] = np.append(rates[column], default)[rates.find_latest_rows(days)]
        return aligned

    def _apply_daily_rates(self, index_values: Floats) -> Floats:
        """Move a converted index from the rate of its last bar to that of each day."""
        no_rates = [np.full(len(bars), np.nan) for bars in self.bars]
        bar_rates = self.align_arrays(
            [
                no_rate if "notional" in bars.columns else bars.columns.get("rate", no_rate)
                for bars, no_rate in zip(self.bars, no_rates, strict=True)
            ]
        )
        converted: Floats = index_values * np.nan_to_num(self.align_rates("close", 1.0) / bar_rates, nan=1)
        converted.flags.writeable = False
        return converted

    def align_arrays(self, series: Sequence[NDArray[Any]]) -> Floats:
        """Align `series`, which has one array per instrument with one value per bar, on the panel's days."""
        concatenated = np.concatenate(
            [*(values[rows] for values, rows in zip(series, self._row_slices, strict=True)), [np.nan]]
        )
        aligned = np.empty(self.bar_indices.shape, order="F")
        concatenated.take(self._flat_indices.T, out=aligned.T, mode="wrap")
        aligned.flags.writeable = False
        return aligned

    @cached_property
    def _flat_indices(self) -> NDArray[np.int64]:
        starts, stops = np.array([(rows.start, rows.stop) for rows in self._row_slices]).T
        return np.where(self.is_listed, self.bar_indices + np.cumsum(stops - starts) - stops, -1)
