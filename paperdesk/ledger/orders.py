"""Reading the open orders, and deriving the outcome of every order that was placed."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from paperdesk.ledger import packed
from paperdesk.ledger.configs import read_settings
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.inputs import read_market_data
from paperdesk.market.calendar import MIN_DAY, Span, to_day
from paperdesk.market.open_orders import OrderBuilder
from paperdesk.market.targets import OpenOrder

ORDER_COLUMNS = ("date", "book", *packed.FIELDS["orders"], "outcome", "filled")

Outcome = Literal["open", "filled", "partly filled", "replaced", "cancelled"]

_QUANTITY_DECIMALS = 8
_MIN_QUANTITY = 10.0**-_QUANTITY_DECIMALS


def read_open_orders(ledger: Ledger, book: str) -> list[OpenOrder]:
    """Return the book's open orders after its last processed day."""
    if body := ledger.fetch_value("SELECT body FROM open_orders WHERE book = ?", book):
        return msgspec.json.decode(body, type=list[OpenOrder])
    state = ledger.fetch_value("SELECT account FROM states WHERE book = ?", book)
    return _derive_open_orders(ledger, json.loads(state)) if state else []


def _derive_open_orders(ledger: Ledger, account: dict[str, Any]) -> list[OpenOrder]:
    """Derive them from the state of a book that has not traded since format 2, which had no conditions."""
    products = {
        name: product
        for name, product in read_settings(ledger).get_products().items()
        if account["order"].get(name) or (product and account["quantity"].get(name))
    }
    market = read_market_data(ledger, products, Span(MIN_DAY, ledger.get_last_day("settled") or MIN_DAY))
    return [
        order
        for name, product in products.items()
        for order in OrderBuilder(name, product, market.bars[name], -1).build_market_orders(
            account["quantity"][name],
            account["order"][name],
            account["reason"][name],
            to_day(account["decided"][name]) if account["order"][name] else MIN_DAY,
        )
    ]


def read_order_rows(ledger: Ledger) -> Iterator[tuple[Any, ...]]:
    """Yield every order with `ORDER_COLUMNS`. `filled` is signed, in the units of the order's `quantity`."""
    history = _OrderHistory(ledger)
    for date, book, orders in packed.read_days(ledger, "orders"):
        for instrument, contract, quantity, reason in orders:
            outcome = history.get_outcome(date, book, instrument, quantity, reason)
            yield date, book, instrument, contract, quantity, reason, *outcome


class _OrderHistory:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._settings = settings = read_settings(ledger)
        self._replaced_keys = set(ledger.fetch_all("SELECT decided, book, instrument FROM replacements"))
        self._open_keys = {
            (order.decided, book, order.instrument, order.reason)
            for book in settings.books
            for order in read_open_orders(ledger, book)
        }
        self._splits = defaultdict[str, list[tuple[str, str, float]]](list)
        query = "SELECT instrument, ex_date, date, value FROM actions WHERE kind = 'split'"
        for instrument, ex_date, date, ratio in ledger.fetch_all(query):
            self._splits[instrument].append((ex_date, date, ratio))
        self._filled_units = defaultdict[tuple[str, str, str, str], float](float)
        self._split_ratios: dict[tuple[str, str, str, str], float] = {}
        """For the orders that a split rescaled, the shares filled for each share ordered."""
        self._sum_fills()

    def get_outcome(
        self, date: str, book: str, instrument: str, quantity: float, reason: str
    ) -> tuple[Outcome, float]:
        """Return the order's outcome and its filled quantity."""
        key = date, book, instrument, reason
        filled_units = self._filled_units.get(key, 0.0)
        tolerance = _MIN_QUANTITY / 2 + abs(quantity) * 1e-14
        if ratio := self._split_ratios.get(key):
            # The rescaled order was rounded down to whole lots.
            lot_size = max(self._settings.instruments[instrument].lot, 2 * _MIN_QUANTITY)
            tolerance = lot_size / ratio * (1 - 1e-6)
        if abs(quantity) - filled_units < tolerance:
            return "filled", quantity
        filled_quantity = math.copysign(round(filled_units, _QUANTITY_DECIMALS), quantity) + 0.0
        if key in self._open_keys:
            return "open", filled_quantity
        if key[:3] in self._replaced_keys or self._has_later_order_before_bar(date, book, instrument):
            return "replaced", filled_quantity
        return "partly filled" if filled_quantity else "cancelled", filled_quantity

    def _sum_fills(self) -> None:
        contracts_per_unit = {
            name: sum(abs(leg.ratio) for leg in product.legs)
            for name, product in self._settings.get_products().items()
            if product
        }
        for date, book, fills in packed.read_days(self._ledger, "fills"):
            for instrument, _, quantity, _, _, reason, decided in fills:
                key = decided, book, instrument, reason
                units = abs(quantity) / contracts_per_unit.get(instrument, 1)
                for ex_date, booked_date, ratio in self._splits.get(instrument, ()):
                    if decided < ex_date and booked_date <= date:
                        units /= ratio
                        self._split_ratios[key] = abs(quantity) / units
                self._filled_units[key] += units

    def _has_later_order_before_bar(self, date: str, book: str, instrument: str) -> bool:
        """This identifies a replacement on the days of formats 1 and 2, which did not record them."""
        query = """
            SELECT 1 FROM orders WHERE book = ?2 AND instrument = ?3 AND date > ?1 AND date < coalesce(
                (SELECT min(date) FROM bars WHERE instrument = ?3 AND date > ?1), '9999'
            ) LIMIT 1"""
        return bool(self._ledger.fetch_value(query, date, book, instrument))
