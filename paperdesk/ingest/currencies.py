"""Determining each instrument's currency, and checking that its books can convert it."""

from paperdesk.adapters.base import Feed
from paperdesk.config.settings import Settings
from paperdesk.errors import InputError
from paperdesk.market.currencies import SUBUNIT_CURRENCIES, split_pair
from paperdesk.market.fx import find_rate_path


def resolve_currency(settings: Settings, name: str, feed: Feed, stored_currency: str | None) -> str | None:
    """Return the currency of the bars in `feed`, or None for a pair or while a new source is failing.

    Raise `InputError` if it is unknown, differs from `stored_currency`, or has no rate for one of its books.
    """
    if name in settings.fx:
        _check_quote_currency(name, settings.fx[name].currency or feed.currency)
        return None
    currency = settings.get_currency(name) or feed.currency or stored_currency
    if currency is None:
        if feed.failure or not settings.books:
            return None
        currency = _get_shared_currency(settings, name)
    if stored_currency not in (None, currency):
        raise InputError(
            f"instruments.{name} is now quoted in {currency}, and its currency cannot change: its bars are "
            f"stored in {stored_currency}. Revert the edit, or add an instrument with another name"
        )
    _check_rate_paths(settings, name, currency)
    return currency


def _get_shared_currency(settings: Settings, name: str) -> str:
    currency, *other_currencies = {book.currency for book in settings.books.values()}
    if other_currencies or settings.fx:
        raise InputError(
            f"instruments.{name}: its source states no currency, and the desk uses several; "
            'set its `currency`, such as "USD", or "GBp" for prices in pence'
        )
    return currency


def _check_quote_currency(pair: str, stated_currency: str | None) -> None:
    """A source that states another currency has the inverse rate, or the rate of another pair."""
    base, quote = split_pair(pair)
    if stated_currency not in (None, quote):
        raise InputError(
            f"fx.{pair} should be the price of one {base} in {quote}, but its source is quoted in "
            f'{stated_currency}; rename the pair, or set `currency = "{quote}"` if the rates are right'
        )


def _check_rate_paths(settings: Settings, name: str, currency: str) -> None:
    for book_name, book in settings.books.items():
        if find_rate_path(settings.fx, currency, book.currency) is None and name in (
            book.benchmark,
            *settings.get_instruments(book_name),
        ):
            pair = SUBUNIT_CURRENCIES.get(currency, currency) + book.currency
            raise InputError(
                f"instruments.{name} is quoted in {currency}, and book {book_name} is in {book.currency}; "
                f"add a source for the pair {pair} to [fx], or set the book's `currency`, or the "
                "instrument's to treat a stablecoin at par"
            )
