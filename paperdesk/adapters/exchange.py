"""The source for spot markets on any ccxt exchange."""

import re
from collections.abc import Callable
from datetime import UTC, date, datetime
from functools import partial
from typing import Any

import ccxt
import numpy as np

from paperdesk.adapters.base import (
    Feed,
    RateLimitError,
    Request,
    call_with_retries,
    parse_response_time,
    select_usable_bars,
)
from paperdesk.config.base import format_unknown_name
from paperdesk.errors import InputError, SourceUnavailableError
from paperdesk.market.bars import OHLCV, Bars
from paperdesk.market.calendar import Day, TradingHours, to_day
from paperdesk.market.data import ExchangeLimits

_DAY_MS = 86_400_000
_EARLIEST_DAY = to_day(date(2011, 1, 1))
_MIN_PAGE_SIZE = 100
_RATE_LIMIT_ERRORS = (ccxt.RateLimitExceeded, ccxt.DDoSProtection)


def create_client(exchange: str) -> Any:
    if exchange not in ccxt.exchanges:
        raise InputError(format_unknown_name("source", exchange, ["yahoo", "file", *ccxt.exchanges]))
    return getattr(ccxt, exchange)()


def _disable_derivative_markets(client: Any) -> None:
    """Load only spot markets, so that an outage of the exchange's futures API does not fail a spot symbol."""
    options = client.options.get("fetchMarkets")
    if isinstance(options, dict) and "types" in options:
        types = options["types"]
        options["types"] = {name: name == "spot" for name in types} if isinstance(types, dict) else ["spot"]


def _summarize_error(error: Exception) -> str:
    """Omit the query and the body, which differ between requests and would make an outage look new."""
    if match := re.search(r"\b(?:GET|POST) \S+ (\d{3})\b", str(error)):
        return f"HTTP {match[1]}"
    return " ".join(re.sub(r"\?\S+", "", str(error)).split())[:200]


class CcxtSource:
    def __init__(self, client: Any) -> None:
        self._client = client
        self._markets_date: date | None = None
        # ccxt converts an HTML page with status 200 to an empty list, which would look like a gap.
        client.enableLastJsonResponse = True
        _disable_derivative_markets(client)

    def fetch_feed(self, request: Request) -> Feed:
        client = self._client
        if request.strip:
            raise InputError(
                f'{client.id} cannot supply futures ({request.symbol}); use a "file:" or "yahoo:" source'
            )
        if not client.has.get("fetchOHLCV") or "1d" not in (client.timeframes or {}):
            raise InputError(f"{client.id} has no daily candles; use another exchange")
        markets = self._call_exchange(partial(self._load_markets, request.symbol))
        if request.symbol not in markets:
            raise InputError(f"{client.id}: {format_unknown_name('symbol', request.symbol, markets)}")
        market = markets[request.symbol]
        if not market["spot"]:
            raise InputError(f"{request.symbol} on {client.id} is not a spot market; use a BASE/QUOTE symbol")

        candles = self._fetch_candles(
            request.symbol, _EARLIEST_DAY if request.since is None else request.since
        )
        if not candles and request.since is None:
            raise InputError(f"{client.id} has no daily candles for {request.symbol}")
        days = sorted(candles)
        values = np.array([candles[day] for day in days], dtype=np.float64).reshape(-1, len(OHLCV))
        bars = Bars(np.array(days, dtype=np.int64), dict(zip(OHLCV, values.T, strict=True)))
        return Feed(
            select_usable_bars(request, bars),
            TradingHours(weekends=True),
            currency=market["quote"],
            response_time=parse_response_time(client.last_response_headers or {}),
            exchange_limits=self._read_limits(market),
        )

    def _read_limits(self, market: Any) -> ExchangeLimits:
        min_quantity, min_value = ((market["limits"].get(key) or {}).get("min") for key in ("amount", "cost"))
        # A few exchanges state a number of significant digits, which is no fixed step.
        step = market["precision"].get("amount") if self._client.precisionMode == ccxt.TICK_SIZE else None
        return ExchangeLimits(float(min_quantity or 0), float(min_value or 0), float(step or 0))

    def _load_markets(self, symbol: str) -> Any:
        # ccxt caches the market list indefinitely, even if limits changed or a bad response omitted a market.
        today = datetime.now(UTC).date()
        is_stale = self._markets_date != today or symbol not in (self._client.markets or {})
        markets = self._client.load_markets(reload=is_stale)
        self._markets_date = today
        if not markets:
            raise SourceUnavailableError(f"{self._client.id} returned an empty market list")
        return markets

    def _fetch_candles(self, symbol: str, since: Day) -> dict[Day, list[float]]:
        client = self._client
        limit = (((client.features or {}).get("spot") or {}).get("fetchOHLCV") or {}).get("limit")
        candles: dict[Day, list[float]] = {}
        is_listed = since > _EARLIEST_DAY
        while since <= to_day(datetime.now(UTC).date()):
            fetch_page = partial(
                self._call_exchange, partial(self._fetch_page, symbol, since, limit or _MIN_PAGE_SIZE)
            )
            # ccxt returns an empty page for any JSON without candles. Request it again, since skipping it
            # would store a false gap.
            for open_time_ms, *values in fetch_page() or (fetch_page() if is_listed or candles else []):
                if open_time_ms % _DAY_MS:
                    raise InputError(
                        f"{client.id}'s daily candles for {symbol} do not start at 00:00 UTC; "
                        "use another exchange"
                    )
                candles.setdefault(open_time_ms // _DAY_MS, values[: len(OHLCV)])
            latest_day = max(candles, default=since - 1)
            # Some exchanges serve a fixed date window, so an empty page does not end the history.
            since = latest_day + 1 if latest_day >= since else since + _MIN_PAGE_SIZE
        return candles

    def _fetch_page(self, symbol: str, since: Day, limit: int) -> Any:
        self._client.last_json_response = None
        page = self._client.fetch_ohlcv(symbol, "1d", since=since * _DAY_MS, limit=limit)
        if self._client.last_json_response is None:
            raise SourceUnavailableError(f"{self._client.id}'s response was not price data")
        return page

    def _call_exchange(self, request_function: Callable[[], Any]) -> Any:
        """Call `request_function` with retries, and convert ccxt's exceptions to paperdesk's."""

        def send_request() -> Any:
            try:
                return request_function()
            except ccxt.BadSymbol as error:
                raise InputError(str(error)) from error
            except ccxt.BaseError as error:
                reason = _summarize_error(error)
                error_type = (
                    RateLimitError if isinstance(error, _RATE_LIMIT_ERRORS) else SourceUnavailableError
                )
                raise error_type(
                    f"{self._client.id} did not answer ({type(error).__name__}: {reason})"
                ) from error
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise SourceUnavailableError(f"{self._client.id}'s response was not price data") from error

        return call_with_retries(send_request)
