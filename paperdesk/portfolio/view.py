"""The input of a strategy: a book's trading parameters, and its market data through the decision day."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from itertools import compress
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd

from paperdesk.config.base import format_unknown_name
from paperdesk.market.bars import OHLCV, Bars, Floats, Mask, get_next_bar_fill_prices
from paperdesk.market.calendar import MIN_DAY, Day, Days, to_date
from paperdesk.market.costs import Costs
from paperdesk.market.data import Panel
from paperdesk.market.orders import FillRule
from paperdesk.market.targets import AccountSnapshot
from paperdesk.signals.registry import MODEL_BY_SIGNAL, get_required_models

_RECENT_BAR_DAYS = 30


@dataclass(frozen=True)
class TradingParameters:
    """The instruments of a book, and their costs and fill rules."""

    instruments: tuple[str, ...]
    costs: Costs
    fill: FillRule
    close_fill_indices: frozenset[int] = frozenset()
    """The indices of the instruments whose orders fill at the next bar's close instead of its open."""
    rolls_per_year: Floats | float = 0

    def get_agent_fields(self) -> dict[str, Any]:
        """Return the fields of an `AgentSpec` that describe the book."""
        return {
            "fill": self.fill,
            "at_close": sorted(self.close_fill_indices),
            "trade_costs": self.costs.per_trade.tolist(),
            "borrow_rates": self.costs.borrow.tolist(),
        }


def compute_drifted_weights(weights: Floats, growth: Floats) -> Floats:
    """Return the weights after prices are multiplied by `growth`, or zeros if no equity remains."""
    equity = 1 + (weights * (growth - 1)).sum(axis=-1, keepdims=True)
    return weights * growth / np.where(equity > 0, equity, np.inf)


def get_candidate_key(book: str) -> str:
    """Return the key of a candidate book's targets in `ViewData.policies`."""
    return f"book {book}"


class ViewData:
    """A book's market data through the end of a span. Each day's `View` is a slice of it."""

    def __init__(
        self,
        panel: Panel,
        parameters: TradingParameters,
        signals: Sequence[str],
        policies: dict[str, list[Bars]],
    ) -> None:
        self.panel = panel
        self.parameters = parameters
        self.signals = signals
        self.policies = policies
        self.instrument_indices = {name: index for index, name in enumerate(panel.names)}
        self.is_listed = panel.is_listed & ~panel.is_delisted
        # Other books and the broker read the same arrays.
        for bars in panel.bars:
            for array in (bars.days, *bars.columns.values()):
                array.flags.writeable = False
        # The bars also have the signals of other books' models, which must not influence this book.
        models = get_required_models(signals)
        self._undeclared_signals = {name for name, model in MODEL_BY_SIGNAL.items() if model not in models}
        self._column_frames: dict[str, pd.DataFrame] = {}
        self._instrument_frames: dict[int, pd.DataFrame] = {}
        self._concatenated_columns: dict[str, Floats] = {}
        self._level_tables: dict[str, tuple[Days, NDArray[Any]]] = {}

    @cached_property
    def has_recent_bar(self) -> Mask:
        last_bar_days = self.panel.align_arrays([bars.days for bars in self.panel.bars])
        has_recent_bar: Mask = last_bar_days > self.panel.days[:, None] - _RECENT_BAR_DAYS
        return has_recent_bar & self.is_listed

    @cached_property
    def instrument_offsets(self) -> Days:
        """The index of each instrument's first bar in the result of `concatenate_column`."""
        return np.cumsum([0, *map(len, self.panel.bars[:-1])])

    def get_column(self, column: str) -> Floats:
        """Return `column` as days by instruments."""
        if column in self._undeclared_signals:
            _raise_undeclared_signal(column)
        return self.panel[column]

    def concatenate_column(self, column: str) -> Floats:
        """Return `column` of every instrument's bars in one array, followed by a NaN."""
        if column in self._undeclared_signals:
            _raise_undeclared_signal(column)
        if column not in self._concatenated_columns:
            arrays = [self._get_instrument_column(column, index) for index in range(len(self.panel.bars))]
            self._concatenated_columns[column] = np.concatenate([*arrays, [np.nan]])
        return self._concatenated_columns[column]

    def _get_instrument_column(self, column: str, instrument_index: int) -> NDArray[Any]:
        bars = self.panel.bars[instrument_index]
        if column == "fill":
            return get_next_bar_fill_prices(bars, instrument_index in self.parameters.close_fill_indices)
        return bars.days if column == "day" else bars[column]

    def get_level_table(self, agent: str) -> tuple[Days, NDArray[Any]]:
        """Return the days on which an agent's policy changes, and its output by day, instrument and level."""
        if agent not in self._level_tables:
            outputs = self.policies.get(agent, [])
            days = np.unique(np.concatenate([[MIN_DAY], *(output.days for output in outputs)]))
            level_count = max((output["policy"].shape[1] for output in outputs if output), default=1)
            next_levels = np.full((len(days), len(self.panel.names), level_count), -1, dtype=np.int16)
            for instrument_index, output in enumerate(outputs):
                if output:
                    rows = output.find_latest_rows(days)
                    next_levels[rows >= 0, instrument_index] = output["policy"][rows[rows >= 0]]
            self._level_tables[agent] = days, next_levels
        return self._level_tables[agent]

    def get_column_frame(self, column: str) -> pd.DataFrame:
        if column not in self._column_frames:
            self._column_frames[column] = _build_frame(self.panel[column], self.panel.days, self.panel.names)
        return self._column_frames[column]

    def get_instrument_frame(self, instrument_index: int) -> pd.DataFrame:
        if instrument_index not in self._instrument_frames:
            bars = self.panel.bars[instrument_index]
            columns = [*OHLCV, "dividend", "split"]
            values = np.column_stack([bars[column] for column in columns])
            self._instrument_frames[instrument_index] = _build_frame(values, bars.days, columns)
        return self._instrument_frames[instrument_index]


def _build_frame(values: Floats, days: Days, columns: list[str]) -> pd.DataFrame:
    return pd.DataFrame(values, pd.DatetimeIndex(days.astype("datetime64[D]"), name="date"), columns)


class UndeclaredSignalError(KeyError):
    def __str__(self) -> str:
        """`KeyError` would quote the message."""
        return str(self.args[0])


def _raise_undeclared_signal(name: str) -> NoReturn:
    if name not in MODEL_BY_SIGNAL:
        raise UndeclaredSignalError(format_unknown_name("signal", str(name), MODEL_BY_SIGNAL))
    raise UndeclaredSignalError(f"to read signal {name!r}, declare it in the class: signals = [{name!r}]")


class _SignalFrames(dict[str, "pd.DataFrame"]):
    def __missing__(self, name: str) -> NoReturn:
        _raise_undeclared_signal(name)


class View:
    """The input of one decision. All of its data ends on the decision day."""

    def __init__(
        self, data: ViewData, row: int, state: dict[str, Any], account: AccountSnapshot | None = None
    ) -> None:
        self._data = data
        self._account = account
        self._row = row
        self.state = state
        """The ledger stores it between decisions, as JSON."""
        self.notes: dict[str, Any] = {}
        """The ledger stores it with this decision, as JSON."""

    @property
    def date(self) -> date:
        return to_date(self._day)

    @property
    def account(self) -> AccountSnapshot:
        assert self._account, "a built-in strategy that reads its account sets `reads_account`"
        return self._account

    @property
    def trading_parameters(self) -> TradingParameters:
        return self._data.parameters

    @property
    def instruments(self) -> list[str]:
        """The book's instruments that have had a bar and are not delisted."""
        is_listed = self._data.is_listed[self._row].tolist()
        return list(compress(self.trading_parameters.instruments, is_listed))

    @cached_property
    def prices(self) -> pd.DataFrame:
        """The total-return index on the book's days, in its currency. A closed market repeats its price."""
        return self._data.get_column_frame("index").iloc[: self._row + 1]

    @cached_property
    def signals(self) -> dict[str, pd.DataFrame]:
        """Each declared signal, shaped like `prices`."""
        return _SignalFrames(
            (name, self._data.get_column_frame(name).iloc[: self._row + 1]) for name in self._data.signals
        )

    @property
    def bars(self) -> Mapping[str, pd.DataFrame]:
        """Each instrument's unadjusted bars, on its own trading days."""
        return _InstrumentFrames(self._data, self._row)

    # The remaining members are arrays in the order of `trading_parameters.instruments`, which are faster
    # than frames.

    @property
    def days(self) -> Days:
        """The days of `array`'s rows, counted from 1970-01-01."""
        return self._data.panel.days[: self._row + 1].copy()

    @property
    def is_listed(self) -> Mask:
        is_listed: Mask = self._data.is_listed[self._row].copy()
        return is_listed

    @property
    def has_recent_bar(self) -> Mask:
        """False after 30 days without a bar. A delisted instrument has no volatility and cannot be traded."""
        has_recent_bar: Mask = self._data.has_recent_bar[self._row].copy()
        return has_recent_bar

    @property
    def trade_costs(self) -> Floats:
        """The cost of a trade today, as a fraction of its notional, commissions included."""
        if not self._data.panel.has_column("trade_cost"):
            return self.trading_parameters.costs.per_trade
        costs: Floats = np.nan_to_num(self._data.panel["trade_cost"][self._row])
        return costs

    @property
    def bar_counts(self) -> Days:
        counts: Days = self._data.panel.bar_indices[self._row] + 1
        return counts

    def get_bar_values(self, column: str, bar_indices: Days) -> Floats:
        """Return `column` at each instrument's `bar_indices`, or NaN for a negative or future index.

        The last axis is the instrument. `column` may also be `day`, or `fill`: the price, on the scale of the
        total-return index, at which the bar fills an order of the day before.
        """
        is_available = (bar_indices >= 0) & (bar_indices <= self._data.panel.bar_indices[self._row])
        indices = np.where(is_available, self._data.instrument_offsets + bar_indices, -1)
        return self._data.concatenate_column(column)[indices]

    def array(self, column: str) -> Floats:
        """Return `index`, a price or a declared signal as a read-only array of days by instruments."""
        return self._data.get_column(column)[: self._row + 1]

    def get_policy_output(self, agent: str, output_index: int) -> NDArray[Any] | None:
        """Return the latest row of one of an agent's outputs, or None before its first fit."""
        latest = self._find_latest_policy(agent, output_index)
        return None if latest is None else latest[1]

    def get_agent_levels(self, agent: str, current_levels: Days) -> Days:
        """Return an agent's next position level for each instrument, or -1 before its first fit."""
        days, level_table = self._data.get_level_table(agent)
        policy = level_table[days.searchsorted(self._day, side="right") - 1]
        levels: Days = policy[np.arange(len(current_levels)), np.minimum(current_levels, policy.shape[1] - 1)]
        return levels

    def get_candidate_weights(self, book: str) -> Floats | None:
        """Return the last target of `book`, drifted by later price changes, or None before its first."""
        if (latest := self._find_latest_policy(get_candidate_key(book), 0)) is None:
            return None
        target_day, target_weights = latest
        panel = self._data.panel
        growth = panel["index"][self._row] / panel["index"][panel.days.searchsorted(target_day)]
        return compute_drifted_weights(target_weights, np.nan_to_num(growth, nan=1))

    def _find_latest_policy(self, key: str, output_index: int) -> tuple[Day, NDArray[Any]] | None:
        if key not in self._data.policies:
            return None
        output = self._data.policies[key][output_index]
        row = int(output.days.searchsorted(self._day, side="right")) - 1
        return (int(output.days[row]), output["policy"][row]) if row >= 0 else None

    @property
    def _day(self) -> Day:
        return int(self._data.panel.days[self._row])


class _InstrumentFrames(Mapping[str, "pd.DataFrame"]):
    """Builds each instrument's frame on first access."""

    def __init__(self, data: ViewData, row: int) -> None:
        self._data = data
        self._row = row

    def __getitem__(self, name: str) -> pd.DataFrame:
        instrument_index = self._data.instrument_indices[name]
        bar_count = self._data.panel.bar_indices[self._row, instrument_index] + 1
        return self._data.get_instrument_frame(instrument_index).iloc[:bar_count]

    def __iter__(self) -> Iterator[str]:
        return iter(self._data.instrument_indices)

    def __len__(self) -> int:
        return len(self._data.instrument_indices)
