"""yfinance's process-wide state: its HTTP session and its caches."""

from typing import Any

import yfinance
from yfinance._http import new_session
from yfinance.exceptions import YFRateLimitError

from paperdesk.cache import Cache


class _TimezoneCache:
    """Replaces yfinance's SQLite file, which fails every request once it is damaged or its disk is full."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def lookup(self, symbol: str) -> str | None:
        return (self._cache.read_entry(f"yahoo timezone {symbol}") or b"").decode() or None

    def store(self, symbol: str, timezone: str | None) -> None:
        self._cache.write_entry(f"yahoo timezone {symbol}", (timezone or "").encode())


class _NullCookieCache:
    """Keeps Yahoo's cookie off the disk. The session holds it for the lifetime of the process."""

    def lookup(self, strategy: str) -> None:
        pass

    def store(self, strategy: str, cookie: Any) -> None:
        pass


def prepare_session(session: Any = None) -> Any:
    """Move yfinance's caches into paperdesk's, and return `session`, or a new one, set to stop at a 429."""
    yfinance.cache._TzCacheManager._tz_cache = _TimezoneCache(Cache.open_default())
    yfinance.cache._CookieCacheManager._Cookie_cache = _NullCookieCache()
    session = session or new_session()
    send_request = session.request

    # After any error status, yfinance repeats its cookie handshake and the request, which prolongs the limit.
    def raise_on_rate_limit(*args: Any, **kwargs: Any) -> Any:
        response = send_request(*args, **kwargs)
        if response.status_code == 429:
            raise YFRateLimitError
        return response

    session.request = raise_on_rate_limit
    return session
