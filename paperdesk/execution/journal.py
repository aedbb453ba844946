"""The rows that a book produces during a span: collected as numbers, and formatted once at the end."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from paperdesk.execution import kernels
from paperdesk.execution.inputs import BrokerInputs
from paperdesk.execution.kernels import Records
from paperdesk.market.alerts import Alert
from paperdesk.market.bars import Floats, round_output
from paperdesk.market.calendar import MIN_DAY, Day, format_day, format_day_array, format_days
from paperdesk.market.orders import ORDER_REASONS, Fill
from paperdesk.market.results import PackedRows, Statement, pack_rows

# `contract` and `reason` are label codes (see `Journal._encode_label`), and money is in minor units.
_KEY = [("day", "i8"), ("instrument_index", "i8")]
_TRADE = [("contract", "i8"), ("quantity", "f8"), ("price", "f8")]
_ORDER_DTYPE = np.dtype([*_KEY, ("quantity", "f8"), ("reason", "i8")])
_POSITION_DTYPE = np.dtype([*_KEY, *_TRADE])
_FILL_DTYPE = np.dtype([*_KEY, *_TRADE, ("fee", "f8"), ("reason", "i8"), ("decided", "i8")])
_ADJUSTMENT_DTYPE = np.dtype([*_KEY, ("reason", "i8"), ("before", "f8"), ("after", "f8")])
_DIVIDEND_DTYPE = np.dtype([*_KEY, ("amount", "f8")])
_REPLACEMENT_DTYPE = np.dtype([*_KEY, ("decided", "i8")])
_EQUITY_COLUMN_COUNT = 11


class RecordBuffer:
    """A growable record array. A kernel writes to `reserve_rows(...)` and returns the new `row_count`."""

    def __init__(self, dtype: np.dtype[np.void]) -> None:
        self._rows = np.empty(0, dtype)
        self.row_count = 0

    @property
    def rows(self) -> Records:
        return self._rows[: self.row_count]

    def reserve_rows(self, extra_count: int) -> Records:
        """Return the underlying array, with capacity for `extra_count` more rows."""
        if (required := self.row_count + extra_count) > len(self._rows):
            self._rows, filled = np.empty(4 * required, self._rows.dtype), self.rows
            self._rows[: self.row_count] = filled
        return self._rows

    def append_row(self, *values: float) -> None:
        self.reserve_rows(1)[self.row_count] = values
        self.row_count += 1


class Journal:
    """Collects one book's rows. Each row is dated `day`, which the broker advances."""

    def __init__(self, book: str, instruments: Sequence[str], money_scale: float) -> None:
        self.money_scale = money_scale
        """The minor units in one unit of the book's currency."""
        self.day = MIN_DAY
        self.orders = RecordBuffer(_ORDER_DTYPE)
        self.fills = RecordBuffer(_FILL_DTYPE)
        self.replacements = RecordBuffer(_REPLACEMENT_DTYPE)
        self._adjustments = RecordBuffer(_ADJUSTMENT_DTYPE)
        self._futures_positions = RecordBuffer(_POSITION_DTYPE)
        self._dividends = RecordBuffer(_DIVIDEND_DTYPE)
        self._closing_quantities: list[Floats] = []
        self._equity_rows: list[tuple[float, ...]] = []
        self._alerts: list[Alert] = []
        self._book = book
        self._instruments = np.array(instruments, dtype=object)
        self._label_codes = {reason: code for code, reason in enumerate(ORDER_REASONS)}

    def record_close(self, quantities: Floats, *amounts: float) -> None:
        """Record the closing quantities, and the day's `equity` and `flows` rows in minor units."""
        self._closing_quantities.append(quantities)
        self._equity_rows.append((self.day, *amounts))

    def find_closing_quantity(self, index: int, before_day: Day) -> float | None:
        """Return the quantity at the last close before `before_day`, or None if that precedes this span."""
        row = bisect_left(self._equity_rows, (before_day,)) - 1
        return float(self._closing_quantities[row][index]) if row >= 0 else None

    def record_dividend(self, index: int, amount: float) -> None:
        self._dividends.append_row(self.day, index, amount)

    def record_futures_position(self, index: int, contract: str, quantity: float, price: float) -> None:
        self._futures_positions.append_row(self.day, index, self._encode_label(contract), quantity, price)

    def record_fill(
        self, index: int, contract: str, quantity: float, price: float, fee: float, reason: str, decided: Day
    ) -> None:
        contract_code, reason_code = self._encode_label(contract), self._encode_label(reason)
        self.fills.append_row(self.day, index, contract_code, quantity, price, fee, reason_code, decided)

    def list_fills(self, first_row: int) -> list[Fill]:
        if first_row == self.fills.row_count:
            return []
        labels, rows = [*self._label_codes], self.fills.rows[first_row:].tolist()
        return [
            Fill(
                date=format_day(day),
                instrument=self._instruments[index],
                contract=labels[contract],
                quantity=quantity,
                price=price,
                fee=fee / self.money_scale,
                reason=labels[reason],
                decided=format_day(decided),
            )
            for day, index, contract, quantity, price, fee, reason, decided in rows
        ]

    def record_adjustments(self, reason: str, before: Floats, after: Floats) -> Floats:
        """Record each weight that the rule named `reason` changed, and return `after`."""
        buffer = self._adjustments
        rows = buffer.reserve_rows(len(before))
        buffer.row_count = kernels.record_adjustments(
            self.day, self._encode_label(reason), before, after, rows, buffer.row_count
        )
        return after

    def add_alert(self, kind: str, message: str, index: int | None = None) -> None:
        """Add an alert about the book, or about its instrument at `index`."""
        instrument = "" if index is None else self._instruments[index]
        prefix = f"book {self._book}: {instrument}: " if instrument else f"book {self._book}: "
        self._alerts.append(Alert(format_day(self.day), self._book, instrument, kind, prefix + message))

    def build_statement(self, inputs: BrokerInputs) -> Statement:
        days, *amounts = np.array(self._equity_rows).reshape(-1, _EQUITY_COLUMN_COUNT).T
        dates = format_days(days.astype(np.int64))
        *money_columns, currency_moves, cash_flows = (
            (column / self.money_scale + 0.0).tolist() for column in amounts
        )
        books = [self._book] * len(dates)
        labels = np.array([*self._label_codes], dtype=object)
        dividends = self._dividends.rows
        return Statement(
            equity=list(zip(dates, books, *money_columns, strict=True)),
            flows=[row for row in zip(dates, books, currency_moves, cash_flows, strict=True) if any(row[2:])],
            conversions=[
                (dates[row], self._book, self._instruments[index], float(inputs.exchange_rates[row, index]))
                for index in inputs.foreign_indices
                for row in np.flatnonzero(inputs.panel.is_listed[:, index]).tolist()
            ],
            replacements=[
                (format_day(day), self._book, self._instruments[index], format_day(decided))
                for day, index, decided in self.replacements.rows.tolist()
            ],
            positions=self._pack_positions(labels, inputs),
            orders=self._pack_orders(labels),
            fills=self._pack_fills(labels),
            fill_count=self.fills.row_count,
            cuts=self._pack_adjustments(labels),
            dividends=self._pack_rows(dividends, dividends["amount"] / self.money_scale),
            alerts=self._alerts,
        )

    def _encode_label(self, label: str) -> int:
        """Return the code of a reason or a contract name. Code 0 is the empty string."""
        return self._label_codes.setdefault(label, len(self._label_codes))

    def _pack_rows(self, rows: Records, *columns: np.ndarray) -> PackedRows:
        return pack_rows(self._book, rows["day"], [self._instruments[rows["instrument_index"]], *columns])

    def _pack_adjustments(self, labels: NDArray[np.object_]) -> PackedRows:
        rows = self._adjustments.rows
        before, after = round_output(rows["before"]), round_output(rows["after"])
        return self._pack_rows(rows, labels[rows["reason"]], before, after)

    def _pack_fills(self, labels: NDArray[np.object_]) -> PackedRows:
        rows = self.fills.rows
        return self._pack_rows(
            rows,
            labels[rows["contract"]],
            rows["quantity"],
            rows["price"],
            rows["fee"] / self.money_scale,
            labels[rows["reason"]],
            format_day_array(rows["decided"]),
        )

    def _pack_orders(self, labels: NDArray[np.object_]) -> PackedRows:
        rows = self.orders.rows
        rows = rows.take(self._compute_sort_keys(rows).argsort(kind="stable"))
        return self._pack_rows(rows, np.full(len(rows), "", object), rows["quantity"], labels[rows["reason"]])

    def _pack_positions(self, labels: NDArray[np.object_], inputs: BrokerInputs) -> PackedRows:
        quantities = np.array(self._closing_quantities).reshape(inputs.closes.shape)
        is_held = quantities * inputs.is_cash_instrument != 0
        day_indices, instrument_indices = np.nonzero(is_held)
        rows = np.zeros(len(day_indices), _POSITION_DTYPE)
        rows["day"], rows["instrument_index"] = inputs.days[day_indices], instrument_indices
        rows["quantity"], rows["price"] = quantities[is_held], inputs.traded_closes[is_held]
        if self._futures_positions.row_count:
            rows = np.concatenate([rows, self._futures_positions.rows])
        sort_keys = self._compute_sort_keys(rows) * len(labels) + _rank_strings(labels)[rows["contract"]]
        rows = rows.take(sort_keys.argsort(kind="stable"))
        return self._pack_rows(rows, labels[rows["contract"]], rows["quantity"], rows["price"])

    def _compute_sort_keys(self, rows: Records) -> NDArray[np.int64]:
        """Return keys that order `rows` by day, then by instrument name."""
        name_ranks = _rank_strings(self._instruments)[rows["instrument_index"]]
        keys: NDArray[np.int64] = rows["day"] * len(self._instruments) + name_ranks
        return keys


def _rank_strings(strings: NDArray[np.object_]) -> NDArray[np.int64]:
    return strings.argsort().argsort()
