"""The open orders as every report shows them, each with the trading day on which it is due."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from msgspec.structs import asdict

from paperdesk.ledger.calendars import read_upcoming_session
from paperdesk.ledger.configs import read_settings
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.orders import read_open_orders
from paperdesk.market.calendar import format_day
from paperdesk.market.targets import OrderType
from paperdesk.monitor.tables import Table, format_instrument, format_price, format_quantity


@dataclass(frozen=True)
class DueOrder:
    """An `OpenOrder` of a book. The field names are the keys of `orders --json`."""

    book: str
    instrument: str
    contract: str
    side: str
    quantity: float
    type: OrderType
    reference_price: float | None
    reason: str
    due: str
    """The instrument's first session after the last processed day."""
    decided: str
    limit_price: float | None

    @property
    def type_label(self) -> str:
        if self.limit_price is None:
            return self.type
        return f"{self.type} (limit {format_price(self.limit_price)})"


def list_due_orders(ledger: Ledger, books: Iterable[str] | None = None) -> list[DueOrder]:
    """Return the open orders of `books`, or of every book, after the last processed day."""
    settings = read_settings(ledger)

    @cache
    def get_due_date(instrument: str) -> str:
        trades_on_weekends = settings.instruments[instrument].kind == "crypto"
        return format_day(read_upcoming_session(ledger, instrument, trades_on_weekends))

    return [
        DueOrder(book=book, due=get_due_date(order.instrument), **asdict(order))
        for book in (settings.books if books is None else books)
        for order in read_open_orders(ledger, book)
    ]


def describe_order(order: DueOrder) -> str:
    """Return a phrase such as "buy 10 SPY, market near 512.3 (rebalance), due 2024-03-04"."""
    label = format_instrument(order.instrument, order.contract)
    price = ""
    if order.reference_price is not None:
        price = f" {'near' if order.type == 'market' else 'at'} {format_price(order.reference_price)}"
    quantity = _format_order_quantity(order)
    return f"{order.side} {quantity} {label}, {order.type_label}{price} ({order.reason}), due {order.due}"


def build_orders_table(orders: list[DueOrder], has_book_column: bool = False) -> Table:
    headers = ["book", "side", "quantity", "instrument", "type", "reference price", "reason", "due"]
    rows = [
        [
            order.book,
            order.side,
            _format_order_quantity(order),
            format_instrument(order.instrument, order.contract),
            order.type_label,
            format_price(order.reference_price),
            order.reason,
            order.due,
        ]
        for order in orders
    ]
    columns = slice(0 if has_book_column else 1, None)
    return Table("Open orders", headers[columns], "ttnttntt"[columns], [row[columns] for row in rows])


def _format_order_quantity(order: DueOrder) -> str:
    """Keep every digit, because a user copies the quantity to a broker."""
    return format_quantity(order.quantity, 15)
