"""The soak test's true prices and seeded faults, and the loopback servers and the file that supply them."""

import datetime as dt
import random
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pandas as pd

from paperdesk.config.roots import get_built_in_spec
from paperdesk.market.calendar import Span, TradingHours, format_days, to_day
from paperdesk.market.contracts import step_month, to_month
from tests.helpers import generate_bars
from tests.loopback import DAY, ExchangeServer, YahooServer

HISTORY_YEARS = 4
HOUR = 3600
OHLCV = ["open", "high", "low", "close", "volume"]
YAHOO_FUNDS = ("SPY", "GLD", "SLV", "WEAT")
FILE_FUND = "FUND"
# The range of each fault's duration in hours, and the number of alerts that it must cause.
FAULT_KINDS = {
    "yahoo-429": (4, 30, 1),
    "null-close": (12, 20, 1),
    "clock-forward": (1, 2, 0),
    "partial-csv": (14, 20, 1),
    "kill": (4, 4, 0),
    "yahoo-long-outage": (150, 200, 1),
    "evening-quote": (48, 72, 0),
    "coinbase-429": (4, 30, 1),
    "partial-config": (4, 20, 1),
    "clock-backward": (3, 6, 0),
    "yahoo-outage": (4, 60, 1),
    "partial-cache": (4, 4, 0),
    "coinbase-outage": (4, 60, 1),
    "partial-response": (4, 30, 1),
    "coinbase-long-outage": (150, 200, 1),
}


class Fault(NamedTuple):
    kind: str
    start: float
    """In seconds since 1970, as is `end`."""
    end: float
    magnitude: float
    """In [0, 1). It selects the symbol, the cut position, the clock offset or the delay of the kill."""

    @property
    def expected_alert_count(self):
        return FAULT_KINDS[self.kind][2]


def generate_faults(seed, start, day_count, kinds=tuple(FAULT_KINDS)):
    """Return faults that cycle through `kinds`. Each starts after a Tuesday session, and none overlap."""
    generator = random.Random(seed)
    sessions = TradingHours(calendar="XNYS").get_sessions(Span(to_day(start) + 1, to_day(start) + day_count))
    faults = []
    for day in sessions.tolist():
        kind = kinds[len(faults) % len(kinds)]
        # A forward jump falls in Wednesday's session. Other faults start before Tuesday's cycle.
        start_time = (day + 1) * DAY + (16 if kind == "clock-forward" else 3) * HOUR
        end_time = start_time + round(generator.uniform(*FAULT_KINDS[kind][:2]) * HOUR)
        is_tuesday = dt.datetime.fromtimestamp(day * DAY, dt.UTC).weekday() == 1
        is_isolated = not faults or start_time > faults[-1].end + 4 * DAY
        if is_tuesday and is_isolated and end_time < (to_day(start) + day_count - 1) * DAY:
            faults.append(Fault(kind, start_time, end_time, generator.random()))
    return faults


def _to_timestamps(dates, new_york_time):
    return pd.to_datetime(dates + f" {new_york_time}").tz_localize("America/New_York").as_unit("s").asi8


class MarketServers:
    """Serves the bars as of the true time `now`, including unfinished ones, with the active `fault`."""

    def __init__(self, stack, start, end):
        self.now, self.fault = 0, None
        first = start - dt.timedelta(days=365 * HISTORY_YEARS)
        sessions = TradingHours(calendar="XNYS").get_sessions(Span(to_day(first), to_day(end)))
        dates = pd.Index(format_days(sessions))
        self._open_times, self._close_times = _to_timestamps(dates, "09:30"), _to_timestamps(dates, "16:00")
        self.true_bars = {
            symbol: generate_bars(seed, first, end).loc[pd.to_datetime(dates)].round(2).set_axis(dates)
            for seed, symbol in enumerate((*YAHOO_FUNDS, FILE_FUND, "CL=F"))
        }
        """By symbol or contract, indexed by date."""
        self._expiries = {}
        spec = get_built_in_spec("CL")
        for month_offset in range((end - start).days // 28 + 12):
            month = step_month(to_month(to_day(start)) - 2, spec.listed, month_offset + 1)
            contract = spec.format_contract(month)
            self._expiries[contract] = spec.get_last_trade_day(month)
            # Each contract has distinct prices, so a bar stored under another contract is detected.
            self.true_bars[contract] = (self.true_bars["CL=F"] + 0.01 * (month_offset + 1)).round(2)
            self.true_bars[contract]["volume"] = self.true_bars["CL=F"].volume
        coin = generate_bars(9, first, end, weekends=True, volatility=0.03).round(2)
        self.true_bars["BTC"] = coin.set_axis(coin.index.strftime("%Y-%m-%d"))
        self._candles = dict(zip(coin.index.as_unit("s").asi8.tolist(), coin.values.tolist(), strict=True))
        self._csv_lines = self.true_bars[FILE_FUND].to_csv(index_label="date").splitlines(keepends=True)

        self.yahoo = stack.enter_context(closing(YahooServer()))
        self.coinbase = stack.enter_context(closing(ExchangeServer("coinbase", first, first)))
        self.yahoo.fault = self._respond_as_yahoo
        self.coinbase.fault = lambda *_: self._get_error_response("coinbase")
        self.coinbase.build_candle = self._build_candle
        self.yahoo.clock = self.coinbase.clock = lambda: self.now

    def set_time(self, now, fault):
        self.now, self.fault = now, fault
        self.coinbase.open_times = [open_time for open_time in self._candles if open_time <= now]
        self.yahoo.requests.clear()
        self.coinbase.requests.clear()

    def has_fault(self, *kinds):
        return self.fault is not None and self.fault.kind in kinds

    def format_csv(self):
        """Return the file fund's closed bars. `partial-csv` cuts them in the middle or in the last close."""
        lines = self._csv_lines[: 1 + self._close_times.searchsorted(self.now)]
        text = "".join(lines)
        if not self.has_fault("partial-csv"):
            return text
        if self.fault.magnitude < 0.5:
            return text[: int(len(text) * (0.25 + self.fault.magnitude))]
        return text[: text.rindex(",") - 2]

    def _get_error_response(self, provider):
        if self.has_fault(f"{provider}-429"):
            return 429, "Too Many Requests"
        if self.has_fault(f"{provider}-outage", f"{provider}-long-outage"):
            return 503, "Service Unavailable"
        return None

    def _build_candle(self, open_time):
        candle = self._candles[open_time]
        is_unfinished = self.now < open_time + DAY
        return [str(value) for value in ([candle[0]] * 4 + [1] if is_unfinished else candle)]

    def _respond_as_yahoo(self, path, query):
        """Return a chart or an error, or None for the server's default response."""
        if error_response := self._get_error_response("yahoo"):
            return error_response
        symbol = path.removeprefix("/v8/finance/chart/")
        name = symbol.removesuffix(".NYM")
        today = self.now // DAY
        if name not in self.true_bars or not today - 3 <= self._expiries.get(name, today) < today + 250:
            return None
        if self.has_fault("partial-response"):
            return 200, '{"chart": {"result": [{"meta": {"currency": "US'
        is_future = name not in YAHOO_FUNDS
        last_time = min(self.now, (self._expiries.get(name, today) + 1) * DAY)
        first_time = int(query.get("period1", self.now - 7 * DAY))
        rows = slice(*self._open_times.searchsorted([first_time, last_time]))
        timestamps = self._open_times[rows].tolist()
        bars = self.true_bars[name].to_numpy()[rows].tolist()
        if bars and self.now < self._close_times[rows][-1]:
            bars[-1] = [bars[-1][0]] * 4 + [1]
        if self.has_fault("null-close") and name == YAHOO_FUNDS[int(self.fault.magnitude * len(YAHOO_FUNDS))]:
            for index in np.flatnonzero(self._close_times[rows] > self.fault.start - DAY):
                bars[index][3] = None
        if self.has_fault("evening-quote") and is_future and bars:
            evening_time = timestamps[-1] + 13 * HOUR
            if evening_time < self.now:
                timestamps.append(evening_time)
                bars.append([round(bars[-1][3] * 1.01, 2)] * 4 + [1])
        meta = {
            "symbol": symbol,
            "currency": "USD",
            "instrumentType": "FUTURE" if is_future else "ETF",
            "exchangeName": "NYM" if is_future else "PCX",
            "exchangeTimezoneName": "America/New_York",
            "priceHint": 2,
            "validRanges": ["1d", "5d", "max"],
        }
        quote = {field: [bar[index] for bar in bars] for index, field in enumerate(OHLCV)}
        chart = {"meta": meta, "timestamp": timestamps, "indicators": {"quote": [quote]}}
        return {"chart": {"result": [chart], "error": None}}
