"""Recognizing Yahoo's futures, and removing their evening quotes before yfinance turns them into bars."""

import re
from datetime import datetime
from types import SimpleNamespace
from typing import Any
from zoneinfo import ZoneInfo

from paperdesk.adapters.base import parse_response_time
from paperdesk.market.contracts import MONTH_CODES

_FUTURES_SYMBOL = re.compile(rf".+=F|\w+[{MONTH_CODES}]\d\d\.(CBT|CME|CMX|NYB|NYM)", re.IGNORECASE)
_NEW_YORK = ZoneInfo("America/New_York")
# Every session has ended by 17:00 in New York, and trades from this hour belong to the next one.
_EVENING_OPEN_HOUR = 18


def is_future(symbol: str, metadata: Any) -> bool:
    """Return whether `symbol` is a future. Yahoo gives some of them the type ALTSYMBOL."""
    return metadata.get("instrumentType") == "FUTURE" or bool(_FUTURES_SYMBOL.fullmatch(symbol))


class EveningQuoteFilter:
    """A proxy for yfinance's HTTP client that removes evening quotes from a future's chart.

    Yahoo appends the latest trade as a row. yfinance discards that row's time and lets it replace the day's
    settlement, so it cannot be removed afterwards.
    """

    def __init__(self, client: Any, symbol: str) -> None:
        self._client = client
        self._symbol = symbol
        self.response_time: datetime | None = None
        """The server's time in the latest response, which yfinance discards."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def get(self, *args: Any, **kwargs: Any) -> Any:
        response = self._client.get(*args, **kwargs)
        self.response_time = parse_response_time(response.headers)
        body = response.json()
        for chart in (body.get("chart") or {}).get("result") or []:
            if chart.get("timestamp") and is_future(self._symbol, chart["meta"]):
                _remove_evening_quotes(chart)
        return SimpleNamespace(text=response.text, json=lambda: body)

    cache_get = get


def _remove_evening_quotes(chart: dict[str, Any]) -> None:
    """Keep the first row of each weekday, unless it is stamped in the evening."""
    rows_by_date: dict[object, int] = {}
    for row, timestamp in enumerate(chart["timestamp"]):
        local_time = datetime.fromtimestamp(timestamp, _NEW_YORK)
        if local_time.hour < _EVENING_OPEN_HOUR and local_time.weekday() < 5:
            rows_by_date.setdefault(local_time.date(), row)
    chart["timestamp"] = [chart["timestamp"][row] for row in rows_by_date.values()]
    for (columns,) in chart["indicators"].values():
        for name, values in columns.items():
            columns[name] = [values[row] for row in rows_by_date.values()]
