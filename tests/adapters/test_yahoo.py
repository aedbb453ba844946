"""The real yfinance client against a loopback server."""

import json

import pytest

from paperdesk.adapters.base import Request
from paperdesk.errors import InputError, SourceUnavailableError
from paperdesk.market.bars import CorporateAction
from paperdesk.market.calendar import format_days, to_day
from tests.helpers import read_alert_rows, read_table, run_cycle, select_rows

WEEK = {"2024-01-08": 400, "2024-01-09": 404, "2024-01-10": 408, "2024-01-11": 412}


def fetch_feed(yahoo, symbol="FUND", since=None):
    return yahoo.source.fetch_feed(Request(symbol, "equity", since and to_day(since)))


def build_config(*symbols, **book):
    instruments = {symbol: {"kind": "equity", "source": f"yahoo:{symbol}"} for symbol in symbols}
    book = {"strategy": "buy-and-hold", "cash": 40_400, "fee_bps": 0, "slippage_bps": 0} | book
    return {"start": "2024-01-08", "instruments": instruments, "books": {"b": book}}


def test_splits_are_undone_in_prices_volumes_and_dividends(yahoo):
    closes = {"2024-01-08": 100, "2024-01-09": 101, "2024-01-10": 102}
    yahoo.serve_symbol("FUND", closes, dividends=[("2024-01-09", 0.25)], splits=[("2024-01-10", 4)])
    feed = fetch_feed(yahoo)
    assert format_days(feed.bars.days) == list(closes)
    assert feed.bars["close"].tolist() == feed.bars["open"].tolist() == [400, 404, 102]
    assert feed.bars["volume"].tolist() == [1_000_000, 1_000_000, 4_000_000]
    assert feed.actions == [
        CorporateAction(to_day("2024-01-09"), "dividend", 1),
        CorporateAction(to_day("2024-01-10"), "split", 4),
    ]


def test_null_row_is_dropped_but_dividend_is_kept(yahoo):
    yahoo.serve_symbol("FUND", WEEK | {"2024-01-09": None}, dividends=[("2024-01-09", 2)])
    feed = fetch_feed(yahoo)
    assert feed.bars["close"].tolist() == [400, 408, 412]
    assert feed.actions == [CorporateAction(to_day("2024-01-09"), "dividend", 2)]


def test_pence_convert_to_pounds_and_dollar_book_rejects_them(yahoo, tmp_path):
    yahoo.serve_symbol(
        "FUND", WEEK, [("2024-01-09", 2)], currency="GBp", exchangeTimezoneName="Europe/London"
    )
    feed = fetch_feed(yahoo)
    assert (feed.currency, feed.bars["close"][0], feed.actions[0].value) == ("GBP", 4, 0.02)
    with pytest.raises(InputError, match="FUND is quoted in GBP, and book b is in USD"):
        run_cycle(build_config("FUND"), tmp_path / "state")


def test_dates_use_exchange_timezone(yahoo):
    yahoo.serve_symbol("FUND", WEEK, exchangeTimezoneName="Australia/Sydney")
    assert format_days(fetch_feed(yahoo).bars.days) == list(WEEK)


def test_unknown_symbol_raises_and_delisted_symbol_returns_no_bars(yahoo):
    with pytest.raises(InputError, match="no prices for the symbol 'NOPE'"):
        fetch_feed(yahoo, "NOPE")
    assert len(fetch_feed(yahoo, "NOPE", since="2024-01-01").bars) == 0


def test_future_configured_as_equity_is_rejected(yahoo):
    yahoo.serve_symbol("CL=F", WEEK, instrumentType="FUTURE")
    with pytest.raises(InputError, match="roll gaps"):
        fetch_feed(yahoo, "CL=F")


SERVER_ERROR = {
    "chart": {"result": None, "error": {"code": "Internal Server Error", "description": "Try again"}}
}


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize(
    "fault",
    [
        (429, "Too Many Requests"),
        (500, "oops"),
        (200, "<html>Sorry</html>"),
        (500, SERVER_ERROR),
        (200, "{}"),
    ],
)
def test_failure_is_retried_and_not_cached(yahoo, fault, is_cached):
    yahoo.serve_symbol("FUND", WEEK)
    if is_cached:
        fetch_feed(yahoo)
    yahoo.requests.clear()
    yahoo.fault = lambda path, query: fault if "chart" in path else None
    with pytest.raises(SourceUnavailableError):
        fetch_feed(yahoo, since="2024-01-01" if is_cached else None)
    request_count = sum("chart" in path for path, _ in yahoo.requests)
    assert request_count == 1 if fault[0] == 429 else 3 <= request_count <= 15
    yahoo.fault = lambda path, query: None
    assert len(fetch_feed(yahoo).bars) == 4


def test_desk_skips_unfinished_bar_and_applies_restating_split(yahoo, tmp_path):
    state = tmp_path / "state"
    yahoo.serve_symbol("FUND", WEEK | {"2024-01-11": 1})
    upcoming = run_cycle(build_config("FUND"), state, now="2024-01-11T18:00Z")
    assert upcoming.due_time.isoformat() == "2024-01-11T16:30:00-05:00"
    restated = {date: close / 4 for date, close in WEEK.items()}
    yahoo.serve_symbol("FUND", restated | {"2024-01-12": 104}, splits=[("2024-01-12", 4)])
    upcoming = run_cycle(build_config("FUND"), state, now="2024-01-12T21:30Z")
    assert select_rows(read_table(state, "positions"), "quantity", "price") == [
        (100, 404),
        (100, 408),
        (100, 412),
        (400, 104),
    ]
    assert not read_alert_rows(state, "kind")
    assert upcoming.day == to_day("2024-01-16")  # after the weekend and a holiday


def test_confirmed_gap_delays_fill_and_emits_alert(yahoo, tmp_path):
    yahoo.serve_symbol("FUND", WEEK)
    yahoo.serve_symbol("HOLE", WEEK | {"2024-01-09": None})
    run_cycle(build_config("FUND", "HOLE"), tmp_path / "state", now="2024-01-11T22:00Z")
    fills = read_table(tmp_path / "state", "fills")
    assert select_rows(fills, "date", "instrument") == [("2024-01-09", "FUND"), ("2024-01-10", "HOLE")]
    assert read_alert_rows(tmp_path / "state", "date", "instrument", "kind") == [
        ("2024-01-09", "HOLE", "missing-bar"),
        ("2024-01-10", "HOLE", "missing-bar-cleared"),
    ]


@pytest.mark.parametrize(
    ("capture", "bars", "first_close", "actions"),
    [
        ("AAPL_split_dividend", 49, 129.04, ["split", "dividend"]),
        ("NVDA_across_split", 6, 75.865, ["split"]),
        ("OCDO_pence", 1, 12.595, []),
        ("WSU_null_row", 2, 34.45, []),
        ("BTC_crypto", 3, 7200.174, []),
    ],
)
def test_recorded_responses_parse(yahoo, data, capture, bars, first_close, actions):
    yahoo.charts["FUND"] = json.loads((data / f"wire/yahoo_{capture}.json").read_text())
    feed = fetch_feed(yahoo)
    assert (len(feed.bars), [action.kind for action in feed.actions]) == (bars, actions)
    assert feed.bars["close"][0] == pytest.approx(first_close)


def test_split_listed_before_restatement_is_not_undone(yahoo):
    yahoo.serve_symbol("FUND", WEEK | {"2024-01-12": 104}, splits=[("2024-01-12", 4)])
    assert fetch_feed(yahoo).bars["close"].tolist() == [400, 404, 408, 412, 104]


def test_currency_closes_at_local_midnight(yahoo):
    yahoo.serve_symbol("FUND", WEEK, instrumentType="CURRENCY", exchangeTimezoneName="Europe/London")
    assert (
        fetch_feed(yahoo).hours.get_close_time(to_day("2024-01-11")).isoformat()
        == "2024-01-12T00:00:00+00:00"
    )


def get_chart_events(yahoo):
    return yahoo.charts["FUND"]["chart"]["result"][0]["events"]


def test_capital_gains_are_paid_once(yahoo):
    yahoo.serve_symbol("FUND", WEEK, [("2024-01-09", 1), ("2024-01-10", 6)], instrumentType="MUTUALFUND")
    get_chart_events(yahoo)["capitalGains"] = {
        timestamp: {"date": timestamp, "amount": 5} for timestamp in get_chart_events(yahoo)["dividends"]
    }
    assert [action.value for action in fetch_feed(yahoo).actions] == [6, 6]


def test_foreign_dividend_uses_exchange_rate_before_ex_date(yahoo):
    london = {"exchangeTimezoneName": "Europe/London"}
    yahoo.serve_symbol("FUND", WEEK, [("2024-01-09", 3), ("2024-01-10", 0.5)], currency="GBp", **london)
    for dividend, currency in zip(get_chart_events(yahoo)["dividends"].values(), ["GBp", "USD"], strict=True):
        dividend["currency"] = currency
    with pytest.raises(SourceUnavailableError, match="pays dividends in USD"):
        fetch_feed(yahoo)
    yahoo.serve_symbol(
        "USDGBP=X", {"2024-01-09": 0.8, "2024-01-10": 0.9}, instrumentType="CURRENCY", **london
    )
    assert [action.value for action in fetch_feed(yahoo).actions] == pytest.approx([0.03, 0.4])
