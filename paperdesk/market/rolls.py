"""Futures rolls: the contract held on each day, and a positive total-return index across rolls.

A chain is `Bars` with a `contract` column and a row for each contract each day. Its `held_month` is the
delivery month that the source says to hold that day, or NaN where the roll rules decide. The continuous
series has a row for each day on which the held contract traded, with these additional columns:

    month                  the delivery month held at the close; NaN when there is none to hold
    target_month           the month to hold from the next bar: a roll is decided one bar before it fills
    old_open, old_close    by leg, the prices of the month held overnight; `close` is their quote
    new_open, new_close    the same of `month`, which differs on the day of a roll
    next_close             the closes of the month after that, or NaN
    notional, margin       of one unit; returns and weights are taken over `notional`, which is positive
    overtaken              1 or 0 for whether the next month has more open interest; NaN if unknown
    estimated              1 where a price is an estimate
    follows_source         1 where `month` is the chain's `held_month`
"""

import math
from functools import cache, reduce
from typing import Literal, NamedTuple

import numpy as np

from paperdesk.market.bars import OHLCV, Bars, Floats, create_empty_bars
from paperdesk.market.calendar import Day, Days, Span
from paperdesk.market.contracts import Month, Product, step_month, to_month

CHAIN_COLUMNS = (*OHLCV, "open_interest", "estimated", "held_month")

_NAN = math.nan
_MONTHS_SEARCHED = 24
# After this many calendar days without a bar, the position rolls, provided that the next contract trades.
_STALE_DAYS = 5
# When a price collapses toward zero or through it, these keep the notional and the index positive.
_NOTIONAL_FLOOR = 0.5
_INDEX_FLOOR = 0.01


class Quote(NamedTuple):
    open: float
    high: float
    low: float
    close: float
    volume: float
    open_interest: float
    estimated: float
    held_month: float = _NAN


class _Row(NamedTuple):
    open: float
    high: float
    low: float
    close: float
    volume: float
    dividend: float
    split: float
    shares: float
    index: float  # type: ignore[assignment]
    month: float
    target_month: float
    old_open: list[float]
    old_close: list[float]
    new_open: list[float]
    new_close: list[float]
    next_close: list[float]
    day: float
    notional: float
    margin: float
    overtaken: float
    estimated: float
    follows_source: float


def to_contract_chain(bars: Bars, contracts: np.ndarray | str, estimated: bool = False) -> Bars:
    """Return `bars` as rows of a chain, with NaN in the missing columns."""
    nan_column = np.full(len(bars), np.nan)
    columns = {name: bars.columns.get(name, nan_column) for name in CHAIN_COLUMNS}
    labels = {
        "estimated": np.full(len(bars), float(estimated)),
        "contract": np.broadcast_to(contracts, len(bars)),
    }
    return Bars(bars.days, columns | labels)


def create_empty_chain() -> Bars:
    return to_contract_chain(create_empty_bars(), "none")


def build_continuous_series(
    product: Product, chain: Bars, span: Span, earlier: Bars | None
) -> tuple[Bars, Days]:
    """Return the instrument's bars over `span`, continuing from the last row of `earlier`.

    Also return the days on which all its roots traded but it has no bar.
    """
    previous = _Row(*(earlier[name][-1].tolist() for name in _Row._fields)) if earlier else None
    tracker = _RollTracker(product, chain)
    rows = []
    missing_days = []
    open_days = set(get_shared_days(chain, product).tolist())
    first = span.first if previous else int(chain.days.min(initial=span.last + 1))
    for day in range(first, span.last + 1):
        if row := tracker.compute_row(day, previous):
            rows.append(previous := row)
        elif previous and day in open_days:
            missing_days.append(day)
    columns = {}
    for field_index, name in enumerate(_Row._fields):
        shape = (-1, len(product.legs)) if name.startswith(("old_", "new_", "next_")) else (-1,)
        columns[name] = np.array([row[field_index] for row in rows], dtype=np.float64).reshape(shape)
    days = columns["day"].astype(np.int64)
    bars = Bars(days, columns)
    return bars, np.array(missing_days, dtype=np.int64)


def get_shared_days(chain: Bars, product: Product) -> Days:
    """Return the days on which every leg's root has a bar of some contract."""
    # A contract's name is its root, a month code and two digits.
    roots = np.array([name[:-3] for name in chain["contract"].tolist()], dtype=str)
    return reduce(np.intersect1d, (np.unique(chain.days[roots == leg.spec.root]) for leg in product.legs))


def _to_optional_month(value: float) -> Month | None:
    return None if math.isnan(value) else int(value)


class _RollTracker:
    def __init__(self, product: Product, chain: Bars) -> None:
        self._product = product
        self._get_roll_window = cache(product.get_roll_window)
        self._get_contracts = cache(product.get_contracts)
        self._values = np.column_stack([chain[name] for name in CHAIN_COLUMNS])
        keys = zip(chain.days.tolist(), chain["contract"].tolist(), strict=True)
        self._rows = {key: row for row, key in enumerate(keys)}
        self._days = set(chain.days.tolist())
        named_rows = chain.take_rows(np.isfinite(chain["held_month"]))
        self._source_months: dict[Day, Month] = dict(
            zip(named_rows.days.tolist(), named_rows["held_month"].astype(int).tolist(), strict=True)
        )

    def _get_quotes(self, day: Day, month: Month | None) -> list[Quote] | None:
        """Return every leg's quote, or None if any is missing, because the legs only trade together."""
        if month is None:
            return None
        try:
            return [
                Quote(*self._values[self._rows[day, name]].tolist()) for name in self._get_contracts(month)
            ]
        except KeyError:
            return None

    def compute_row(self, day: Day, previous: _Row | None) -> _Row | None:
        if day in self._source_months:
            return self._follow_source(day, previous, self._source_months[day])
        if not self._product.has_expiry_dates or (
            previous and previous.follows_source and day not in self._days
        ):
            return None
        held_month = _to_optional_month(previous.month) if previous else None
        if previous is None or held_month is None:
            return self._start_position(day, previous)

        target_month = _to_optional_month(previous.target_month)
        old_quotes = self._get_quotes(day, held_month)
        is_overdue = day >= self._get_roll_window(held_month).last_exit
        if old_quotes and target_month == held_month and not is_overdue:
            return self._build_row(day, previous, old_quotes, held_month, old_quotes)

        next_month = step_month(held_month, self._product.cycle)
        new_quotes = self._get_quotes(day, next_month)
        if old_quotes is None:
            if not (is_overdue or (new_quotes and day - previous.day >= _STALE_DAYS)):
                return None
            old_quotes = [
                self._estimate_exit_quote(day, previous, held_month, leg)
                for leg in range(len(previous.new_close))
            ]
        if new_quotes:
            return self._build_row(day, previous, old_quotes, next_month, new_quotes)
        return self._build_row(
            day, previous, old_quotes, None if is_overdue or target_month is None else held_month, old_quotes
        )

    def _follow_source(self, day: Day, previous: _Row | None, month: Month) -> _Row | None:
        """Hold `month`. A contract that is left without a price is closed at its last close."""
        if not (quotes := self._get_quotes(day, month)):
            return None
        if previous is None or math.isnan(previous.month):
            return self._build_row(day, previous, quotes, month, quotes)
        old_quotes = self._get_quotes(day, int(previous.month)) or [
            Quote(_NAN, _NAN, _NAN, close, _NAN, _NAN, estimated=1) for close in previous.new_close
        ]
        return self._build_row(day, previous, old_quotes, month, quotes)

    def _estimate_exit_quote(self, day: Day, previous: _Row, held_month: Month, leg: int) -> Quote:
        """Return a leg's exit quote. Without a bar, add the next month's price change to the last close."""
        held_row = self._rows.get((day, self._get_contracts(held_month)[leg]))
        if held_row is not None:
            return Quote(*self._values[held_row].tolist())
        next_month = step_month(held_month, self._product.cycle)
        next_row = self._rows.get((day, self._get_contracts(next_month)[leg]))
        price_change = (
            _NAN
            if next_row is None
            else Quote(*self._values[next_row].tolist()).close - previous.next_close[leg]
        )
        close = previous.new_close[leg] + (0 if math.isnan(price_change) else price_change)
        return Quote(_NAN, _NAN, _NAN, close, _NAN, _NAN, estimated=1)

    def _start_position(self, day: Day, previous: _Row | None) -> _Row | None:
        """Start on the nearest month that has quotes and is not about to be rolled."""
        month = to_month(day) - 1
        for _ in range(_MONTHS_SEARCHED if day in self._days else 0):
            month = step_month(month, self._product.cycle)
            if day < self._get_roll_window(month).by_calendar and (quotes := self._get_quotes(day, month)):
                return self._build_row(day, previous, quotes, month, quotes)
        return None

    def _select_target_month(
        self,
        day: Day,
        previous: _Row | None,
        month: Month,
        quotes: list[Quote],
        next_quotes: list[Quote] | None,
    ) -> tuple[Month | None, float]:
        """Return the month to hold from the next bar, and the value of `overtaken` for `day`."""
        window = self._get_roll_window(month)
        next_month = step_month(month, self._product.cycle)
        same_month_row = previous if previous and previous.month == month else None
        if next_quotes is None:
            current_target = _to_optional_month(same_month_row.target_month) if same_month_row else month
            return (None if day >= window.last_decision else current_target), _NAN

        quote = quotes[window.leg]
        next_quote = next_quotes[window.leg]
        overtaken = has_crossed = _compare_activity(next_quote.open_interest, quote.open_interest)
        if self._product.lag_open_interest:
            has_crossed = same_month_row.overtaken if same_month_row else _NAN
        if math.isnan(has_crossed):
            has_crossed = _compare_activity(next_quote.volume, quote.volume)
        if math.isnan(has_crossed):
            has_crossed = day >= window.by_calendar
        is_due = (has_crossed and day >= window.opens) or day >= window.last_decision
        is_pending = same_month_row is not None and same_month_row.target_month != month
        return (next_month if is_due or is_pending else month), overtaken

    def _build_row(
        self,
        day: Day,
        previous: _Row | None,
        old_quotes: list[Quote],
        month: Month | None,
        new_quotes: list[Quote],
    ) -> _Row:
        product = self._product
        point_values = product.point_values
        old_close = [quote.close for quote in old_quotes]
        new_close = [quote.close for quote in new_quotes]
        leg_notionals = [
            abs(point_value * close) for point_value, close in zip(point_values, new_close, strict=True)
        ]
        # A spread's notional is that of its larger side.
        side_notionals = (
            sum(
                leg_notional
                for leg_notional, point_value in zip(leg_notionals, point_values, strict=True)
                if point_value * sign > 0
            )
            for sign in (1, -1)
        )
        notional = max(*side_notionals, _NOTIONAL_FLOOR * previous.notional if previous else 0, 0.01)

        index, shares = (
            (previous.index, previous.index / previous.notional) if previous else (100.0, 100 / notional)
        )
        if previous and not math.isnan(previous.month):
            gain = sum(
                point_value * (current_close - previous_close)
                for point_value, current_close, previous_close in zip(
                    point_values, old_close, previous.new_close, strict=True
                )
            )
            index *= max(1 + gain / previous.notional, _INDEX_FLOOR)
        next_quotes = None if month is None else self._get_quotes(day, step_month(month, product.cycle))
        follows_source = day in self._source_months
        target_month, overtaken = (
            (month, _NAN)
            if month is None or follows_source
            else self._select_target_month(day, previous, month, new_quotes, next_quotes)
        )
        close = sum(factor * price for factor, price in zip(product.quote_factors, old_close, strict=True))
        # A spread's high and low cannot be derived from those of its legs.
        ohlcv = old_quotes[0][:5] if len(old_quotes) == 1 else (_NAN, _NAN, _NAN, close, _NAN)
        return _Row(
            *ohlcv,
            dividend=0.0,
            split=1.0,
            shares=shares * abs(point_values[0]),
            index=index,
            month=_NAN if month is None else month,
            target_month=_NAN if target_month is None else target_month,
            old_open=[quote.open for quote in old_quotes],
            old_close=old_close,
            new_open=[quote.open for quote in new_quotes],
            new_close=new_close,
            next_close=[quote.close for quote in next_quotes] if next_quotes else [_NAN] * len(new_quotes),
            day=day,
            notional=notional,
            margin=sum(
                leg_notional * leg.spec.margin
                for leg_notional, leg in zip(leg_notionals, product.legs, strict=True)
            ),
            overtaken=overtaken,
            estimated=max(quote.estimated for quote in (*old_quotes, *new_quotes)),
            follows_source=float(follows_source),
        )


def _compare_activity(value: float, other: float) -> float:
    """Return 1 if `value` exceeds `other`, else 0. Return NaN if either is NaN or both are 0.

    Some files write 0 for an unknown volume or open interest.
    """
    return float(value > other) if value + other > 0 else _NAN


def back_adjust_prices(
    prices: Floats, post_roll_prices: Floats, method: Literal["difference", "ratio"]
) -> Floats:
    """Adjust earlier prices so that rolls cause no price change.

    `post_roll_prices` has the price of the contract held after each row, which differs from `prices` on a
    roll.
    """
    if method == "difference":
        return prices + np.cumsum((post_roll_prices - prices)[::-1])[::-1]
    return prices * np.cumprod((post_roll_prices / prices)[::-1])[::-1]
