"""Mock HTTP servers on loopback, and the real yfinance and ccxt clients configured to use them."""

import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import ccxt
import pandas as pd
from curl_cffi.requests import Session

from paperdesk.adapters.exchange import CcxtSource
from paperdesk.adapters.yahoo import YahooSource

DAY = 86_400
NO_RESPONSE = "silence"
"""A fault: the server accepts the request and never responds, so the client times out."""


class Server:
    """A loopback server. `respond(path, query)` returns a JSON value, or a (status, body) tuple.

    If `fault(path, query)` returns a response, it is sent instead. `clock()` gives the `Date` header's time.
    """

    def __init__(self, respond):
        self.requests = []
        self.fault = lambda path, query: None
        self.clock = time.time
        self._closed = threading.Event()
        server = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                url = urlsplit(self.path)
                request = unquote(url.path), dict(parse_qsl(url.query))
                server.requests.append(request)
                response = server.fault(*request) or respond(*request)
                if response == NO_RESPONSE:
                    server._closed.wait(30)
                    return
                status, body = response if isinstance(response, tuple) else (200, response)
                data = (body if isinstance(body, str) else json.dumps(body)).encode()
                self.send_response(status)
                self.send_header("Content-Length", str(len(data)))
                self.end_headers()
                self.wfile.write(data)

            def date_time_string(self, timestamp=None):
                return super().date_time_string(server.clock())

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()

    def rewrite_url(self, url):
        return re.sub(r"^\w+://[^/]+", f"http://127.0.0.1:{self._http.server_port}", url)

    def close(self):
        self._closed.set()
        self._http.shutdown()
        self._http.server_close()


class YahooServer(Server):
    def __init__(self):
        self.charts = {}
        self.timeout = 10
        super().__init__(self.build_response)
        server = self

        class LoopbackSession(Session):
            def request(self, method, url, *args, **kwargs):
                return super().request(
                    method, server.rewrite_url(url), *args, **kwargs | {"timeout": server.timeout}
                )

        self.source = YahooSource(LoopbackSession(trust_env=False))

    def serve_symbol(self, symbol, closes, dividends=(), splits=(), **meta):
        """Serve `symbol`. `closes` maps dates to prices; each bar opens at its close, at 09:30 local time."""
        meta = {"currency": "USD", "instrumentType": "ETF", "exchangeTimezoneName": "America/New_York"} | meta

        def to_timestamp(date):
            return int(pd.Timestamp(f"{date} 09:30", tz=meta["exchangeTimezoneName"]).timestamp())

        prices = list(closes.values())
        quote = dict.fromkeys(["open", "high", "low", "close"], prices)
        events = {
            "dividends": {
                to_timestamp(date): {"date": to_timestamp(date), "amount": amount}
                for date, amount in dividends
            },
            "splits": {
                to_timestamp(date): {
                    "date": to_timestamp(date),
                    "numerator": ratio,
                    "denominator": 1,
                    "splitRatio": f"{ratio}:1",
                }
                for date, ratio in splits
            },
        }
        result = {
            "meta": meta | {"symbol": symbol, "priceHint": 2, "validRanges": ["1d", "5d", "max"]},
            "timestamp": [to_timestamp(date) for date in closes],
            "events": {kind: entries for kind, entries in events.items() if entries},
            "indicators": {"quote": [quote | {"volume": [price and 4_000_000 for price in prices]}]},
        }
        self.charts[symbol] = {"chart": {"result": [result], "error": None}}

    def build_response(self, path, query):
        if path == "/v1/test/getcrumb":
            return "crumb"
        if path == "/v7/finance/quote":
            return {"quoteResponse": {"result": []}}
        error = {"code": "Not Found", "description": "No data found, symbol may be delisted"}
        return self.charts.get(
            path.removeprefix("/v8/finance/chart/"), (404, {"chart": {"result": None, "error": error}})
        )


class ExchangeServer(Server):
    """Serves one Bitcoin market, with the pagination of exchange `name`."""

    def __init__(self, name, first, last):
        self.open_times = [int(day.timestamp()) for day in pd.date_range(first, last, tz="UTC")]
        self.symbol = "BTC/USDT" if name == "binance" else "BTC/USD"
        super().__init__(getattr(self, f"_respond_as_{name}"))
        client = getattr(ccxt, name)({"enableRateLimit": False})
        client.urls["api"] = {
            key: self.rewrite_url(url) for key, url in client.urls["api"].items() if isinstance(url, str)
        }
        self.client = client
        self.source = CcxtSource(client)

    @staticmethod
    def build_candle(open_time):
        """Return open, high, low, close and volume. The close is the day number since 1970."""
        return [str(open_time // DAY + offset) for offset in (-1, 2, -2, 0, 7)]

    def _respond_as_coinbase(self, path, query):
        if path.endswith("/candles"):
            window = [
                open_time
                for open_time in self.open_times
                if int(query["start"]) <= open_time <= int(query["end"])
            ]
            fields = ("start", "open", "high", "low", "close", "volume")
            return {
                "candles": [
                    dict(zip(fields, [str(open_time), *self.build_candle(open_time)], strict=True))
                    for open_time in window[::-1]
                ]
            }
        if path.endswith("/products") and "product_type" not in query:
            pair = {"product_id": "BTC-USD", "base_currency_id": "BTC", "quote_currency_id": "USD"}
            return {
                "products": [pair | {"product_type": "SPOT", "status": "online", "trading_disabled": False}]
            }
        return {}

    def _respond_as_kraken(self, path, query):
        if path.endswith("/OHLC"):
            open_times = [
                open_time for open_time in self.open_times[-720:] if open_time > int(query["since"])
            ]
            return {
                "error": [],
                "result": {
                    "XXBTZUSD": [
                        [open_time, *self.build_candle(open_time)[:4], "1", "7", 1]
                        for open_time in open_times
                    ]
                },
            }
        if path.endswith("/AssetPairs"):
            pair = {
                "altname": "XBTUSD",
                "wsname": "XBT/USD",
                "base": "XXBT",
                "quote": "ZUSD",
                "status": "online",
            }
            return {"error": [], "result": {"XXBTZUSD": pair | {"pair_decimals": 1, "lot_decimals": 8}}}
        assets = {"XXBT": "XBT", "ZUSD": "USD"}
        return {
            "error": [],
            "result": {key: {"altname": name, "decimals": 8} for key, name in assets.items()},
        }

    def _respond_as_binance(self, path, query):
        if path.endswith("/klines"):
            open_times = [
                open_time for open_time in self.open_times if open_time * 1000 >= int(query["startTime"])
            ]
            return [
                [open_time * 1000, *self.build_candle(open_time)]
                for open_time in open_times[: int(query["limit"])]
            ]
        pair = {"symbol": "BTCUSDT", "baseAsset": "BTC", "quoteAsset": "USDT", "status": "TRADING"}
        return {"symbols": [pair | {"filters": [], "isSpotTradingAllowed": True}]}
