"""Source faults never make a live desk trade on a wrong price. Uses the real clients on loopback."""

import pandas as pd
import pytest

from paperdesk.engine.verify import verify_ledger
from paperdesk.errors import SourceUnavailableError
from paperdesk.market.bars import OHLCV
from paperdesk.market.calendar import format_day, to_day
from tests.helpers import (
    build_fixed_weight_config,
    generate_bars,
    read_alert_rows,
    read_exports,
    read_table,
    run_cycle,
    select_rows,
)
from tests.loopback import DAY, NO_RESPONSE, ExchangeServer

# The exchange was closed on Monday 20 June 2022.
FUND = generate_bars(0, "2022-06-06", "2022-06-30", volatility=0.02).close.round(2).drop("2022-06-20")
FUND.index = FUND.index.strftime("%F")


class MockMarket:
    """Mock Yahoo and Coinbase sources at 17:00 UTC, whose unfinished bars have false low prices."""

    def __init__(self, yahoo, coinbase, directory):
        self.yahoo, self.coinbase, self.state = yahoo, coinbase, directory / "state"
        self.opens = coinbase.open_times
        instruments = {
            "FUND": {"kind": "equity", "source": "yahoo:FUND", "lot": 0},
            "BTC": {"kind": "crypto", "source": "coinbase:BTC/USD"},
        }
        self.config = build_fixed_weight_config(
            instruments, {"FUND": 0.5, "BTC": 0.4}, rebalance_every=1, start="2022-06-07"
        )

    def run_on_day(self, day, fund=FUND, **events):
        date = f"2022-06-{day:02}"
        today = to_day(date) * DAY
        self.yahoo.serve_symbol(
            "FUND",
            {bar_date: close * (0.9 if bar_date == date else 1) for bar_date, close in fund[:date].items()},
            **events,
        )
        self.coinbase.open_times = [open_time for open_time in self.opens if open_time <= today]
        self.coinbase.build_candle = lambda open_time: ExchangeServer.build_candle(
            open_time - 2000 * DAY * (open_time == today)
        )
        return run_cycle(self.config, self.state, now=f"{date}T17:00Z")

    def inject_fault(self, servers, fault):
        for server in servers:
            server.fault = lambda path, query: fault if "chart" in path or "candles" in path else None

    def __getitem__(self, name):
        return read_table(self.state, name)

    @property
    def last_day(self):
        return select_rows(self["equity"], "date")[-1][0]

    def get_verified_fill_days(self, name):
        """Assert that every fill is at the open, and return the day of the month of each fill of `name`."""
        fills = select_rows(self["fills"], "date", "instrument", "price")
        expected_prices = [
            FUND[date] if instrument == "FUND" else to_day(date) - 1 for date, instrument, _ in fills
        ]
        assert [price for *_, price in fills] == pytest.approx(expected_prices)
        assert verify_ledger(self.state).startswith("verified")
        return [int(date[-2:]) for date, instrument, _ in fills if instrument == name]

    def matches_fault_free_run(self, day):
        faulted_exports, self.state = read_exports(self.state), self.state.with_name("fault-free")
        self.run_on_day(day)
        return read_exports(self.state) == faulted_exports and len(self.get_verified_fill_days("FUND")) > 2


@pytest.fixture
def market(yahoo, exchange, tmp_path):
    market = MockMarket(yahoo, exchange("coinbase", "2022-06-01", "2022-06-30"), tmp_path)
    market.run_on_day(9)
    return market


@pytest.mark.parametrize("source", ["yahoo", "coinbase"])
@pytest.mark.parametrize(
    "fault", [(429, "Too Many Requests"), (451, "{}"), (200, "<html>Sorry</html>"), NO_RESPONSE], ids=str
)
def test_bad_response_stores_nothing_and_catch_up_is_exact(market, source, fault):
    before, server = read_exports(market.state), getattr(market, source)
    market.inject_fault([server], fault)
    if fault == NO_RESPONSE:
        market.yahoo.timeout, market.coinbase.client.timeout = 0.3, 300
    with pytest.raises(SourceUnavailableError, match=f"(?i){source}"):
        market.run_on_day(10)
    assert read_exports(market.state) == before
    market.inject_fault([server], None)
    market.yahoo.timeout, market.coinbase.client.timeout = 10, 10_000
    market.run_on_day(14)
    assert market.matches_fault_free_run(14)


def test_unfinished_bars_are_never_stored(market):
    for day in (10, 11, 13, 14):
        market.run_on_day(day)
        assert market.last_day == f"2022-06-{day - 1:02}"
    assert market["revisions"].empty and market.matches_fault_free_run(14)


def test_late_bar_is_awaited_despite_newer_unfinished_bar(market):
    market.run_on_day(10, FUND.drop("2022-06-09"))
    assert market.last_day == "2022-06-08"
    market.run_on_day(14)
    assert not read_alert_rows(market.state, "kind") and market.matches_fault_free_run(14)


def test_split_restatement_does_not_change_equity(market):
    split = {"splits": [("2022-06-13", 4)]}
    for day in (13, 14, 16):
        market.run_on_day(day, FUND / 4, **split)
    equity, fills = market["equity"].equity, market["fills"].query("instrument == 'FUND'")
    assert fills.price.tolist() == pytest.approx(
        [*FUND["2022-06-08":"2022-06-10"], *FUND["2022-06-13":"2022-06-15"] / 4]
    )
    assert not read_alert_rows(market.state, "kind") and market["revisions"].empty
    market.state = market.state.with_name("unsplit")
    market.run_on_day(16)
    assert equity.tolist() == pytest.approx(market["equity"].equity.tolist(), abs=0.1)


def test_price_jitter_is_not_revision(market):
    stored_bars = market["bars"]
    market.run_on_day(10, FUND * 475.690911 / 475.690880)
    assert market["bars"][: len(stored_bars)].equals(stored_bars)
    assert market["revisions"].empty and not read_alert_rows(market.state, "kind")


@pytest.mark.parametrize("factor", [100, 0.01])
def test_bad_tick_is_never_used_for_fills_or_marks(market, factor):
    wrong_closes = FUND.mask(FUND.index == "2022-06-09", FUND * factor)
    market.run_on_day(10, wrong_closes)
    assert market.last_day == "2022-06-08"
    market.run_on_day(15, wrong_closes)
    assert market.get_verified_fill_days("FUND") == [8, 10, 13, 14]
    assert market["equity"].equity.between(90_000, 110_000).all()
    assert read_alert_rows(market.state, "date", "kind") == [
        ("2022-06-09", "suspect-bar"),
        ("2022-06-10", "suspect-bar-cleared"),
    ]


@pytest.mark.parametrize("factor", [100, 1 / 4], ids=["bad tick", "lost split"])
def test_price_corrected_within_grace_period_has_no_effect(market, factor):
    market.run_on_day(10, FUND.mask(FUND.index == "2022-06-09", FUND * factor))
    market.run_on_day(14)
    assert market.matches_fault_free_run(14)


def test_late_split_report_causes_no_loss(market):
    split = FUND.mask(FUND.index >= "2022-06-09", FUND / 4)
    for day in (10, 11, 13):
        market.run_on_day(day, split)
    assert market.last_day == "2022-06-12" and market.get_verified_fill_days("FUND") == [8]
    market.run_on_day(17, FUND / 4, splits=[("2022-06-09", 4)])
    assert market["positions"].query("instrument == 'FUND'").price.iloc[-1] == split["2022-06-16"]
    assert market["equity"].equity.between(90_000, 110_000).all()


def test_real_bitcoin_crash_is_not_suspect(data, exchange, tmp_path):
    real = pd.read_csv(data / "daily" / "BTC-USD.csv", index_col=0).rename(columns=str.lower)
    server = exchange("coinbase", "2020-03-01", "2020-03-15")
    server.build_candle = lambda open_time: (
        real.loc[format_day(open_time // DAY), list(OHLCV)].astype(str).tolist()
    )
    instruments = {"BTC": {"kind": "crypto", "source": "coinbase:BTC/USD"}}
    config = build_fixed_weight_config(instruments, {"BTC": 0.5}, rebalance_every=1, start="2020-03-09")
    for day in (12, 13, 14):
        run_cycle(config, tmp_path / "state", now=f"2020-03-{day}T01:00Z")
        assert select_rows(read_table(tmp_path / "state", "days"), "date", "label")[-1] == (
            f"2020-03-{day - 1}",
            "live",
        )
    marks = read_table(tmp_path / "state", "positions").set_index("date").price
    assert marks["2020-03-12"] == real.close["2020-03-12"] < 0.65 * marks["2020-03-11"]
    assert read_table(tmp_path / "state", "alerts").empty


def test_delisted_fund_is_marked_at_last_close_while_others_trade(market):
    market.run_on_day(14)
    market.inject_fault([market.yahoo], market.yahoo.build_response("/v8/finance/chart/GONE", {}))
    market.run_on_day(16)
    assert market.last_day == "2022-06-13"
    market.run_on_day(24)
    assert (market.get_verified_fill_days("FUND")[-1], market.get_verified_fill_days("BTC")[-1]) == (13, 23)
    assert market["positions"].query("instrument == 'FUND'").price.iloc[-1] == FUND["2022-06-13"]
    assert read_alert_rows(market.state, "date", "instrument") == [("2022-06-14", "FUND")]


def test_outage_of_all_sources_pauses_desk_without_data_loss(market):
    market.inject_fault([market.yahoo, market.coinbase], (503, "down"))
    for day in range(10, 15):
        with pytest.raises(SourceUnavailableError):
            market.run_on_day(day)
    assert market.last_day == "2022-06-08"
    market.inject_fault([market.yahoo, market.coinbase], None)
    market.run_on_day(15)
    assert market.matches_fault_free_run(15)


def test_outage_of_one_source_suspends_only_affected_instrument(market):
    market.inject_fault([market.coinbase], (451, "{}"))
    for day in range(10, 15):
        with pytest.raises(SourceUnavailableError):
            market.run_on_day(day)
    market.run_on_day(14)
    assert market.last_day == "2022-06-13"
    market.inject_fault([market.coinbase], None)
    market.run_on_day(16)
    assert (market.get_verified_fill_days("FUND"), market.get_verified_fill_days("BTC")) == (
        [8, 9, 10, 13, 14, 15],
        [8, 14, 15],
    )
    assert "BTC" in set(market["alerts"].instrument)


def test_unknown_holiday_only_delays_desk(market, monkeypatch):
    monkeypatch.setattr("paperdesk.adapters.yahoo_calendars._CALENDARS", {})
    market.run_on_day(21)
    assert market.last_day == "2022-06-19"
    market.run_on_day(23)
    assert market.get_verified_fill_days("FUND")[-3:] == [17, 21, 22]


def test_single_failure_after_week_offline_loses_no_bar(market):
    for day in (10, 21):
        market.inject_fault([market.coinbase], (503, "down"))
        with pytest.raises(SourceUnavailableError):
            market.run_on_day(day)
    market.inject_fault([market.coinbase], None)
    market.run_on_day(21)
    assert market.matches_fault_free_run(21)


@pytest.mark.parametrize(("source", "symbol"), [("yahoo", "OTHER"), ("coinbase", "BTC/USD")])
def test_rate_limited_source_gets_no_more_requests_in_cycle(market, source, symbol):
    server, request_counts = getattr(market, source), []
    market.yahoo.serve_symbol("OTHER", FUND.to_dict())
    for extra_count in (0, 3):
        kind = "equity" if source == "yahoo" else "crypto"
        added = {f"X{index}": {"kind": kind, "source": f"{source}:{symbol}"} for index in range(extra_count)}
        market.config["instruments"] |= added
        market.inject_fault([server], None)
        market.run_on_day(9)
        market.inject_fault([server], (429, "Too Many Requests"))
        server.requests.clear()
        with pytest.raises(SourceUnavailableError, match="429"):
            market.run_on_day(10)
        request_counts.append(sum("chart" in path or "candles" in path for path, _ in server.requests))
    assert request_counts[0] == request_counts[1] > 0
