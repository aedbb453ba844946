"""Sending one cycle's requests to sources, without wasting a provider's quota."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from paperdesk.adapters.base import Feed, RateLimitError, Request, Source
from paperdesk.cache import Cache
from paperdesk.errors import InputError
from paperdesk.market.calendar import Clock
from paperdesk.serialization import decode_message, encode_message

_LOCAL_SCHEMES = ("file", "frame")
_READ_OPTION_REMEDY = re.compile(r"; [^;]*\bread\.\w.*")
_RATE_FILE_REMEDY = "; use a UTF-8 CSV file with the header date,rate and rows such as 2024-01-31,5.25"


class RetainedResponses:
    """Keeps the responses of a cycle that a rate limit interrupted, so that the next cycle resumes.

    They are kept in memory, and in the cache for the next process. Losing them only repeats requests.
    """

    def __init__(self, cache: Cache, desk_key: str, clock: Clock, settle_delay: timedelta) -> None:
        self._cache = cache
        self._cache_key = f"retained responses {desk_key}"
        self._clock = clock
        self._settle_delay = settle_delay
        stored = cache.read_entry(self._cache_key)
        self._retained = decode_message(stored, dict[str, tuple[datetime, Feed]]) if stored else {}
        self._current: dict[str, tuple[datetime, Feed]] = {}

    def fetch_feed(self, key: str, send_request: Callable[[], Feed]) -> Feed:
        """Return the retained response for `key` if it is still current, or else call `send_request`."""
        now = self._clock()
        response = self._retained.get(key)
        if response is None or not self._is_current(*response, now):
            response = now, send_request()
        self._current[key] = response
        return response[1]

    def finish_cycle(self, is_interrupted: bool) -> None:
        """Retain this cycle's responses if `is_interrupted`, or else discard all responses."""
        if is_interrupted:
            self._cache.write_entry(self._cache_key, encode_message(self._current))
        elif self._retained:
            self._cache.delete_entry(self._cache_key)
        self._retained = self._current if is_interrupted else {}
        self._current = {}

    def _is_current(self, fetched_at: datetime, feed: Feed, now: datetime) -> bool:
        """After the market's next close, the response's unfinished bar would pass for a finished one."""
        closed_days = {
            feed.hours.get_last_closed_day(time - self._settle_delay) for time in (fetched_at, now)
        }
        return fetched_at <= now and len(closed_days) == 1


class SourceClient:
    """Sends the requests of one cycle.

    A response is cached until the last of `planned_sources` that equals its source has been requested. After
    a rate limit error, the remaining requests to that provider fail without being sent.
    """

    def __init__(
        self,
        get_source: Callable[[str], Source],
        planned_sources: Iterable[str],
        frames: Mapping[str, Any],
        retained_responses: RetainedResponses | None = None,
    ) -> None:
        self._get_source = get_source
        self._remaining_counts = Counter(planned_sources)
        self._frames = frames
        self._retained_responses = retained_responses
        self._response_caches: dict[str, dict[Any, Any]] = {}
        self._rate_limit_reasons: dict[str, str] = {}

    @property
    def is_rate_limited(self) -> bool:
        return bool(self._rate_limit_reasons)

    def request_feed(self, source: str, request: Request) -> Feed:
        """Return the response of `source`, a configured value such as "yahoo:SPY", to `request`."""
        scheme, _, symbol = source.partition(":")
        if scheme == "frame" and source not in self._frames:
            raise InputError(f"source {source!r} has no DataFrame; in Python, pass the DataFrame as `source`")
        self._remaining_counts[source] -= 1
        response_cache = self._response_caches.setdefault(source, {})
        if self._remaining_counts[source] <= 0:
            del self._response_caches[source]
        request = replace(request, symbol=symbol, cache=response_cache, frame=self._frames.get(source))
        if self._retained_responses is None or scheme in _LOCAL_SCHEMES:
            return self._send_request(scheme, request)
        # The days of the stored bars identify them, because a stored bar never changes.
        key = repr([source, replace(request, cache={}, stored_bars=request.stored_bars.select_columns([]))])
        return self._retained_responses.fetch_feed(key, lambda: self._send_request(scheme, request))

    def _send_request(self, scheme: str, request: Request) -> Feed:
        # Each host of an `https://` source has its own quota.
        provider = request.symbol.split("/")[2] if request.symbol.startswith("//") else scheme
        if provider in self._rate_limit_reasons:
            raise RateLimitError(self._rate_limit_reasons[provider])
        try:
            return self._get_source(scheme).fetch_feed(request)
        except RateLimitError as error:
            self._rate_limit_reasons[provider] = str(error)
            raise
        except InputError as error:
            # Only `cash_rate` is requested without a name, and it has no read options.
            if not request.name:
                error.args = (_READ_OPTION_REMEDY.sub(_RATE_FILE_REMEDY, str(error)),)
            raise
