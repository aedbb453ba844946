"""The real ccxt clients against a loopback server."""

import pytest

from paperdesk.adapters.base import MAX_ATTEMPTS, Request
from paperdesk.errors import InputError, SourceUnavailableError
from paperdesk.market.calendar import to_day
from tests.helpers import read_table, run_cycle, select_rows

EXCHANGES = ["coinbase", "kraken", "binance"]
FIRST, LAST = "2020-02-10", "2024-01-10"


def fetch_feed(server, since=None):
    return server.source.fetch_feed(Request(server.symbol, "crypto", since and to_day(since)))


def build_candle_fault(fault):
    return lambda path, query: fault if path.endswith(("candles", "OHLC", "klines")) else None


@pytest.mark.parametrize("name", EXCHANGES)
def test_pagination_fetches_full_history(exchange, name):
    bars = fetch_feed(exchange(name, FIRST, LAST)).bars
    first = to_day(LAST) - 719 if name == "kraken" else to_day(FIRST)
    assert bars.days.tolist() == bars["close"].tolist() == list(range(first, to_day(LAST) + 1))
    assert (bars["open"] == bars["close"] - 1).all()


@pytest.mark.parametrize("name", EXCHANGES)
def test_fetch_starts_at_since_day(exchange, name):
    assert fetch_feed(exchange(name, FIRST, LAST), "2024-01-09").bars.days.tolist() == [
        to_day(LAST) - 1,
        to_day(LAST),
    ]


def test_pagination_crosses_long_gap(exchange):
    server = exchange("coinbase", FIRST, LAST)
    del server.open_times[50:900]
    assert len(fetch_feed(server).bars) == len(server.open_times)


@pytest.mark.parametrize("name", EXCHANGES)
@pytest.mark.parametrize(
    "fault", [(451, "{}"), (429, "slow down"), (200, "<html>Sorry</html>"), (200, '{"cand')]
)
def test_bad_response_raises_after_retries(exchange, name, fault):
    server = exchange(name, FIRST, LAST)
    fetch_feed(server, LAST)
    server.requests.clear()
    server.fault = build_candle_fault(fault)
    with pytest.raises(SourceUnavailableError, match=name):
        fetch_feed(server)
    assert len(server.requests) == (1 if fault[0] == 429 else MAX_ATTEMPTS)


def test_single_failure_is_retried(exchange):
    server, faults = exchange("coinbase", FIRST, LAST), iter([(503, "busy")])
    server.fault = lambda path, query: path.endswith("candles") and next(faults, None)
    assert len(fetch_feed(server, LAST).bars) == 1


@pytest.mark.parametrize("name", EXCHANGES)
def test_invalid_market_list_is_not_cached(exchange, name):
    server = exchange(name, FIRST, LAST)
    server.fault = lambda path, query: (200, "<html></html>")
    with pytest.raises(SourceUnavailableError):
        fetch_feed(server, LAST)
    server.fault = lambda path, query: None
    assert len(fetch_feed(server, LAST).bars) == 1


def test_unknown_symbol_error_suggests_match(exchange):
    with pytest.raises(InputError, match="unknown symbol 'BTC-USD'; did you mean 'BTC/USD'"):
        exchange("coinbase", FIRST, LAST).source.fetch_feed(Request("BTC-USD", "crypto"))


def test_candles_not_at_utc_midnight_are_rejected(exchange):
    server = exchange("binance", FIRST, LAST)
    server.open_times = [open_time + 16 * 3600 for open_time in server.open_times]
    with pytest.raises(InputError, match="00:00 UTC"):
        fetch_feed(server)


def test_unfinished_candle_is_skipped_and_stablecoin_requires_currency(exchange, tmp_path):
    exchange("binance", FIRST, LAST)
    coin = {"kind": "crypto", "source": "binance:BTC/USDT"}
    config = {
        "start": "2024-01-08",
        "instruments": {"BTC": coin},
        "books": {"b": {"strategy": "equal-weight"}},
    }
    with pytest.raises(InputError, match="quoted in USDT"):
        run_cycle(config, tmp_path / "state", now="2024-01-10T23:00Z")
    coin["currency"] = "USD"
    run_cycle(config, tmp_path / "state", now="2024-01-10T23:00Z")
    assert select_rows(read_table(tmp_path / "state", "equity"), "date") == [("2024-01-08",), ("2024-01-09",)]


def test_single_empty_page_causes_no_gap(exchange):
    server, faults = exchange("coinbase", FIRST, LAST), iter([None, (200, "{}")])
    server.fault = lambda path, query: path.endswith("candles") and next(faults, None)
    assert len(fetch_feed(server, FIRST).bars) == len(server.open_times)


def test_market_list_is_reloaded_for_missing_symbol(exchange):
    server = exchange("binance", FIRST, LAST)
    other = {"symbol": "ETHUSDT", "baseAsset": "ETH", "quoteAsset": "USDT", "filters": []}
    server.fault = lambda path, query: {"symbols": [other]}
    with pytest.raises(InputError, match="unknown symbol"):
        fetch_feed(server, LAST)
    server.fault = lambda path, query: None
    assert len(fetch_feed(server, LAST).bars) == 1


def test_geographic_block_raises_after_retries(exchange):
    server = exchange("binance", FIRST, LAST)
    server.fault = lambda path, query: (451, {"code": 0, "msg": "Unavailable from a restricted location"})
    with pytest.raises(SourceUnavailableError, match="451"):
        fetch_feed(server)
    assert [path for path, _ in server.requests] == ["/api/v3/exchangeInfo"] * MAX_ATTEMPTS
