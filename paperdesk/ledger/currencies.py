"""Storing and reading the currency of each instrument's bars."""

from paperdesk.ledger.configs import read_settings
from paperdesk.ledger.database import Ledger
from paperdesk.market.calendar import Day, format_day


def store_currency(ledger: Ledger, instrument: str, first_day: Day, currency: str) -> None:
    """Store `currency` unless the instrument already has one. Call it inside a transaction."""
    ledger.insert_rows("currencies", [(instrument, format_day(first_day), currency)], ignore_duplicates=True)


def read_currencies(ledger: Ledger, last_day: Day) -> dict[str, str]:
    """Return the currencies that were stored by `last_day`, by instrument."""
    query = "SELECT instrument, currency FROM currencies WHERE date <= ? ORDER BY 1"
    return dict(ledger.fetch_all(query, format_day(last_day)))


def read_stored_currency(ledger: Ledger, instrument: str) -> str | None:
    """Return the currency of the instrument's stored bars, or None if it is not known."""
    if currency := ledger.fetch_value("SELECT currency FROM currencies WHERE instrument = ?", instrument):
        return str(currency)
    if not ledger.fetch_value("SELECT 1 FROM bars WHERE instrument = ? LIMIT 1", instrument):
        return None
    # Formats 1 and 2 stored no currency, and every instrument was in the currency of its books.
    settings = read_settings(ledger)
    currencies = {
        book.currency for name, book in settings.books.items() if instrument in settings.get_instruments(name)
    }
    return currencies.pop() if len(currencies) == 1 else None
