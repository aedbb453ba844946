"""A desk whose system clock is wrong."""

from datetime import datetime
from http.server import BaseHTTPRequestHandler

import pytest

from paperdesk.daemon.commands import submit_halt, submit_resume
from tests.helpers import build_fixed_weight_config, read_table, run_cycle
from tests.live_desk import PRICES

EARLIER_CLOSES = {"2025-02-03": 100.0, "2025-02-04": 100.0}
MIDDAY_TIMESTAMP = 1738782000  # 14:00 in New York on 5 February 2025
YAHOO_CONFIG = build_fixed_weight_config(
    {"A": {"kind": "equity", "source": "yahoo:A"}}, {"A": 1.0}, start="2025-02-03"
)


@pytest.fixture
def set_server_time(monkeypatch):
    """A function that sets the `Date` header of the loopback servers."""
    return lambda text: monkeypatch.setattr(BaseHTTPRequestHandler, "date_time_string", lambda *_: text)


@pytest.mark.parametrize(
    ("server_time", "metadata"),
    [("Wed, 05 Feb 2025 19:00:00 GMT", {}), ("", {"regularMarketTime": MIDDAY_TIMESTAMP})],
    ids=["date header", "quote time"],
)
def test_fast_clock_stores_no_unfinished_yahoo_bar(tmp_path, yahoo, set_server_time, server_time, metadata):
    set_server_time(server_time)
    yahoo.serve_symbol("A", EARLIER_CLOSES | {"2025-02-05": 95.0}, **metadata)
    run_cycle(YAHOO_CONFIG, tmp_path, now="2025-02-06T03:00Z")
    set_server_time("Wed, 05 Feb 2025 21:31:00 GMT")
    yahoo.serve_symbol("A", EARLIER_CLOSES | {"2025-02-05": 103.0})
    run_cycle(YAHOO_CONFIG, tmp_path, now="2025-02-05T21:31Z")
    assert read_table(tmp_path, "equity").equity.tolist() == [100_000, 100_000, 103_000]


def test_early_last_trade_accepted_when_server_confirms_clock(tmp_path, yahoo, set_server_time):
    set_server_time("Wed, 05 Feb 2025 21:31:00 GMT")
    yahoo.serve_symbol("A", EARLIER_CLOSES | {"2025-02-05": 95.0}, regularMarketTime=MIDDAY_TIMESTAMP)
    run_cycle(YAHOO_CONFIG, tmp_path, now="2025-02-05T21:31Z")
    assert read_table(tmp_path, "equity").equity.iloc[-1] == 95_000


def test_fast_clock_stores_no_unfinished_candle(tmp_path, exchange, set_server_time):
    exchange("kraken", "2025-02-01", "2025-02-05")
    set_server_time("Wed, 05 Feb 2025 19:00:00 GMT")
    instruments = {"A": {"kind": "crypto", "source": "kraken:BTC/USD"}}
    run_cycle(YAHOO_CONFIG | {"instruments": instruments}, tmp_path, now="2025-02-06T03:00Z")
    assert read_table(tmp_path, "bars").date.max().day == 4


def test_one_fast_reading_does_not_end_grace_period(desk):
    unfinished_prices = PRICES["A"][:"2024-01-10"].copy()
    unfinished_prices.loc["2024-01-10", "close"] *= 0.95
    desk.add_instrument("A", unfinished_prices)
    desk.add_instrument("B", PRICES["B"][:"2024-01-09"])
    desk.run_once(10)
    desk.run_once(17, 9)
    desk.add_instrument("A")
    desk.add_instrument("B")
    desk.run_once(11)
    assert desk.get_rows("bars", "date >= '2024-01-10'", "close") == [
        (PRICES[name].close["2024-01-10"],) for name in "AB"
    ]
    assert desk.get_active_alert_kinds() == []


@pytest.mark.parametrize("has_later_edit", [False, True])
def test_edit_dated_by_fast_clock_applies_once_clock_is_correct(desk, has_later_edit):
    for name in "AB":
        desk.add_instrument(name, PRICES[name][:"2024-01-09"])
    desk.run_once(10)
    desk.add_book("first")
    run_cycle(desk.save_config(), desk.state, now="2025-01-10T03:00Z")
    for name in "AB":
        desk.add_instrument(name)
    if has_later_edit:
        desk.add_book("second")
    desk.run_once(11)
    desk.run_once(12)
    assert desk.get_days("equity", "book == 'first'") == [10, 11]
    assert desk.get_days("equity", "book == 'second'") == [10, 11] * has_later_edit
    assert desk.is_verified()


def test_halt_dated_by_fast_clock_applies_at_next_decision(desk):
    desk.run_once(10)
    submit_halt(desk.state, None, True, datetime.fromisoformat("2025-01-10T12:00Z"))
    desk.run_once(11)
    submit_resume(desk.state, None, desk.set_clock(12))
    desk.run_once(13)
    assert desk.get_alerts("halt") == [(10, "halt"), (12, "halt-cleared")]
    assert desk.is_verified()


def test_clock_at_1970_moves_no_pending_command(desk):
    desk.run_once(10)
    submit_halt(desk.state, None, True, desk.set_clock(13))
    run_cycle(desk.save_config(), desk.state, now="1970-01-01T00:05Z")
    desk.run_once(14)
    assert desk.get_alerts("halt") == [(13, "halt")]
