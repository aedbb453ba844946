"""Round trips, derived from the stored fills. One lasts from a flat position to the next flat position."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from paperdesk.config.settings import Settings
from paperdesk.ledger import packed
from paperdesk.ledger.configs import read_settings
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.performance import read_conversion_rates, read_multipliers
from paperdesk.ledger.queries import read_positions
from paperdesk.market.calendar import MIN_DAY, Span, to_day
from paperdesk.market.currencies import get_decimals, to_minor_units

_QUANTITY_DECIMALS = 8


class RoundTrip(NamedTuple):
    """A row of `export trades`. Prices are as traded, and amounts are in the book's currency."""

    book: str
    instrument: str
    side: str
    entry_date: str
    exit_date: str | None
    quantity: float
    """The units entered in total, adjusted for later splits."""
    entry_price: float
    """The average, adjusted for later splits and rolls."""
    exit_price: float | None
    exit_reason: str
    """The reason of the last fill, or `open`."""
    fees: float
    dividends: float
    borrow: float
    pnl: float
    """Net of every cost. An open round trip is valued at the book's last close."""
    holding_days: int
    """Calendar days."""


class _Execution(NamedTuple):
    """A fill of a cash instrument or a future, or the fills of all legs of a spread."""

    units: float
    price: float
    notional: float
    """Signed, in minor units of the book's currency, or in a foreign future's own currency."""
    fee: float
    reason: str


@dataclass
class _TripTotals:
    """Money is in minor units."""

    instrument: str
    side: int
    entry_date: str
    last_fill_date: str = ""
    exit_reason: str = "open"
    position: float = 0
    entered_units: float = 0
    entry_value: float = 0
    exited_units: float = 0
    exit_value: float = 0
    proceeds: float = 0
    unsettled_proceeds: float = 0
    """Of a foreign future, in its own currency."""
    fees: float = 0
    dividends: float = 0
    borrow: float = 0


def read_round_trips(ledger: Ledger) -> list[RoundTrip]:
    """Return the round trips of every book, ordered by entry date, book and instrument."""
    settings = read_settings(ledger)
    trips = [trip for book in settings.books for trip in _TripBuilder(ledger, settings, book).build_trips()]
    return sorted(trips, key=lambda trip: (trip.entry_date, trip.book, trip.instrument))


class _TripBuilder:
    """Follows one book's days in order."""

    def __init__(self, ledger: Ledger, settings: Settings, book: str) -> None:
        self._ledger = ledger
        self._settings = settings
        self._book = book
        self._products = settings.get_products()
        self._multipliers = read_multipliers(ledger)
        self._scale = 10.0 ** get_decimals(settings.books[book].currency)
        self._rates = read_conversion_rates(
            ledger, book, Span(MIN_DAY, ledger.get_last_day("settled") or MIN_DAY)
        )
        # A foreign future settles at each day's rate, so its entry and exit do not determine its P&L.
        self._foreign_futures = {name for _, name in self._rates if self._products[name]}
        self._trips = defaultdict[str, list[_TripTotals]](list)
        self._open_trips: dict[str, _TripTotals] = {}
        self._date = ""

    def build_trips(self) -> Iterator[RoundTrip]:
        ledger, book = self._ledger, self._book
        fills_by_date = {
            date: fills for date, _, fills in packed.read_days(ledger, "fills", "book = ?", book)
        }
        splits_by_date = defaultdict[str, dict[str, str]](dict)
        for date, name, ex_date in ledger.fetch_all(
            "SELECT date, instrument, ex_date FROM actions WHERE kind = 'split'"
        ):
            splits_by_date[date][name] = ex_date
        query = "SELECT date, borrow FROM equity WHERE book = ? ORDER BY date"
        for date, borrow_cost in ledger.fetch_all(query, book):
            if borrow_cost:
                self._allocate_borrow_cost(borrow_cost)
            self._date = date
            fills = fills_by_date.get(date, [])
            for name, ex_date in splits_by_date.get(date, {}).items():
                self._apply_split(name, ex_date, fills)
            for name, execution in self._group_legs(fills):
                self._apply_execution(name, execution)
            if names := self._foreign_futures & self._open_trips.keys():
                values = self._read_closing_values()
                for name in names:
                    self._settle_foreign_future(self._open_trips[name], values[name])
        self._allocate_dividends()
        for name, value in self._read_closing_values().items():
            if name not in self._foreign_futures:
                self._open_trips[name].proceeds += value
        return (self._build_row(trip) for trips in self._trips.values() for trip in trips)

    def _to_minor_units(self, amount: float) -> float:
        return float(to_minor_units(amount, self._scale))

    def _compute_notional(self, name: str, contract: str, quantity: float, price: float) -> float:
        # A contract's name is its root, a month code and two digits.
        notional = quantity * self._multipliers.get(contract[:-3], 1.0) * price
        if name in self._foreign_futures:
            return notional
        return self._to_minor_units(notional * self._rates.get((self._date, name), 1.0))

    def _read_closing_values(self) -> dict[str, float]:
        values = defaultdict[str, float](float)
        for _, name, contract, quantity, price in read_positions(self._ledger, self._book, self._date):
            values[name] += self._compute_notional(name, contract, quantity, price)
        return values

    def _group_legs(self, fills: list[Any]) -> Iterator[tuple[str, _Execution]]:
        """The legs of a spread fill consecutively, in the order of its product."""
        index = 0
        while index < len(fills):
            name, _, quantity, _, _, reason, _ = fills[index]
            product = self._products[name]
            quote_factors = product.quote_factors if product else [1.0]
            quote = notional = total_fee = 0.0
            for quote_factor in quote_factors:
                _, contract, leg_quantity, price, fee, _, _ = fills[index]
                quote += quote_factor * price
                notional += self._compute_notional(name, contract, leg_quantity, price)
                total_fee += round(fee * self._scale)
                index += 1
            units = quantity / product.legs[0].ratio if product else quantity
            yield name, _Execution(units, quote, notional, total_fee, reason)

    def _apply_execution(self, name: str, execution: _Execution) -> None:
        units, price, notional, fee, reason = execution
        if (trip := self._open_trips.get(name)) is None:
            trip = self._open_trips[name] = _TripTotals(name, 1 if units > 0 else -1, self._date)
            self._trips[name].append(trip)
        position = trip.position if reason == "roll" else round(trip.position + units, _QUANTITY_DECIMALS)
        if position * trip.position < 0:
            # A reversal closes one round trip and opens another, which share its cost.
            share = -trip.position / units
            closing_notional = notional * share if name in self._foreign_futures else round(notional * share)
            closing = _Execution(-trip.position, price, closing_notional, round(fee * share), reason)
            opening = _Execution(position, price, notional - closing.notional, fee - closing.fee, reason)
            self._apply_execution(name, closing)
            self._apply_execution(name, opening)
            return

        if reason == "roll":
            # The two sides of a roll shift the entry price by the gap between the contracts.
            trip.entry_value += trip.side * units * price
        elif units * trip.side > 0:
            trip.entered_units += abs(units)
            trip.entry_value += abs(units) * price
        else:
            trip.exited_units += abs(units)
            trip.exit_value += abs(units) * price
        if name in self._foreign_futures:
            trip.unsettled_proceeds -= notional
        else:
            trip.proceeds -= notional
        trip.fees += fee
        trip.last_fill_date = self._date
        self._set_position(trip, position, reason)

    def _set_position(self, trip: _TripTotals, position: float, reason: str) -> None:
        trip.position = position
        trip.exit_reason = "open" if position else reason
        self._open_trips[trip.instrument] = trip
        if not position:
            del self._open_trips[trip.instrument]
            if trip.instrument in self._foreign_futures:
                self._settle_foreign_future(trip, 0)

    def _settle_foreign_future(self, trip: _TripTotals, value: float) -> None:
        rate = self._rates[self._date, trip.instrument]
        trip.proceeds += self._to_minor_units((trip.unsettled_proceeds + value) * rate)
        trip.unsettled_proceeds = -value

    def _apply_split(self, name: str, ex_date: str, fills: list[Any]) -> None:
        """Add the shares that today's fills do not explain. A late split can reopen a round trip."""
        if not self._trips.get(name):
            return
        trip = self._trips[name][-1]
        positions = read_positions(self._ledger, self._book, self._date)
        closing_quantity = sum(position.quantity for position in positions if position.instrument == name)
        traded_quantity = sum(quantity for instrument, _, quantity, *_ in fills if instrument == name)
        position = round(closing_quantity - traded_quantity, _QUANTITY_DECIMALS)
        if position == trip.position:
            return
        if trip.position and trip.last_fill_date < ex_date:
            trip.entered_units *= position / trip.position
            trip.exited_units *= position / trip.position
        else:
            trip.entered_units += trip.side * (position - trip.position)
        self._set_position(trip, position, "split")

    @cached_property
    def _borrow_rates(self) -> dict[str, float]:
        rates = self._settings.get_costs(self._book).borrow.tolist()
        return dict(zip(self._settings.get_instruments(self._book), rates, strict=True))

    def _allocate_borrow_cost(self, cost: float) -> None:
        """The ledger has only the book's total, so divide it among the short positions of the last close."""
        short_values = {
            name: -value
            for name, value in self._read_closing_values().items()
            if value < 0 and not self._products[name]
        }
        weights = {name: value * self._borrow_rates.get(name, 0) for name, value in short_values.items()}
        if not any(weights.values()):
            # The rate that caused this cost is no longer in the configuration.
            weights = short_values
        remaining_cost, remaining_weight = self._to_minor_units(cost), sum(weights.values())
        for name, weight in sorted(weights.items(), key=lambda item: item[1]):
            share = round(remaining_cost * weight / remaining_weight)
            self._open_trips[name].borrow += share
            remaining_cost -= share
            remaining_weight -= weight

    def _allocate_dividends(self) -> None:
        """A dividend belongs to the round trip that was open before its ex-date, however late it is."""
        query = """
            SELECT instrument, amount, coalesce((
                SELECT max(ex_date) FROM actions
                WHERE (instrument, date, kind) = (dividends.instrument, dividends.date, 'dividend')
            ), date) FROM dividends WHERE book = ?"""
        for name, amount, ex_date in self._ledger.fetch_all(query, self._book):
            trips = self._trips[name]
            trip = next((trip for trip in reversed(trips) if trip.entry_date < ex_date), trips[0])
            trip.dividends += self._to_minor_units(amount)

    def _build_row(self, trip: _TripTotals) -> RoundTrip:
        exit_date = None if trip.position else trip.last_fill_date
        return RoundTrip(
            book=self._book,
            instrument=trip.instrument,
            side="long" if trip.side > 0 else "short",
            entry_date=trip.entry_date,
            exit_date=exit_date,
            quantity=round(trip.entered_units, _QUANTITY_DECIMALS),
            entry_price=_compute_average_price(trip.entry_value, trip.entered_units),
            exit_price=_compute_average_price(trip.exit_value, trip.exited_units) if exit_date else None,
            exit_reason=trip.exit_reason,
            fees=trip.fees / self._scale,
            dividends=trip.dividends / self._scale,
            borrow=trip.borrow / self._scale,
            pnl=(trip.proceeds + trip.dividends - trip.fees - trip.borrow) / self._scale,
            holding_days=to_day(exit_date or self._date) - to_day(trip.entry_date),
        )


def _compute_average_price(value: float, units: float) -> float:
    """Round to 12 significant digits, which removes the floating-point error of the sums."""
    return float(f"{value / units:.12g}") if units else 0.0
