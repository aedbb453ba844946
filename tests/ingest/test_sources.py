"""Fallback sources, rate limits, outages and exchange limits. Uses the real clients on loopback."""

import shutil
from datetime import UTC, datetime, timedelta
from itertools import count

import ccxt
import pytest

from paperdesk.adapters.base import RateLimitError, Request
from paperdesk.adapters.exchange import CcxtSource
from paperdesk.cache import Cache
from paperdesk.config.loading import load_config
from paperdesk.daemon.scheduler import run_scheduler
from paperdesk.daemon.service import open_service
from paperdesk.engine.verify import verify_ledger
from paperdesk.errors import InputError, SourceUnavailableError
from paperdesk.market.calendar import to_day
from tests.helpers import (
    build_fixed_weight_config,
    generate_bars,
    generate_contract_chain,
    read_alert_rows,
    read_table,
    run_cycle,
    select_rows,
    write_config,
    write_future,
    write_instrument,
)
from tests.live_desk import PRICES

CLOSES = generate_bars(0, "2024-02-26", "2024-03-28").close.round(2).rename(lambda date: f"{date:%F}")
RATE_LIMIT_RESPONSE = (429, "Too Many Requests")


class FallbackDesk:
    """Holds one fund from Yahoo, with a file as its fallback. Cycles run after New York's close in March."""

    def __init__(self, yahoo, directory):
        self.yahoo = yahoo
        self.directory = directory
        self.state = directory / "state"
        self.file_source = self.write_fallback(CLOSES * 1.002)
        instruments = {"FUND": {"kind": "equity", "source": ["yahoo:FUND", self.file_source]}}
        self.config = build_fixed_weight_config(instruments, {"FUND": 0.5}, start="2024-03-01")

    def write_fallback(self, closes):
        return write_instrument(self.directory, "FUND", closes.to_frame())["source"]

    def run_on_day(self, day, fault=None, last_yahoo_day=None):
        self.yahoo.fault = lambda path, query: fault if "chart" in path else None
        self.yahoo.serve_symbol("FUND", CLOSES[: f"2024-03-{last_yahoo_day or day:02}"].to_dict())
        run_cycle(self.config, self.state, now=f"2024-03-{day + 1:02}T03:00Z")

    def get_fallback_days(self):
        bars = read_table(self.state, "bars")
        return bars[bars.source == self.file_source].date.dt.day.tolist()


@pytest.fixture
def fallback_desk(yahoo, tmp_path):
    desk = FallbackDesk(yahoo, tmp_path)
    desk.run_on_day(4)
    return desk


def test_fallback_supplies_bars_during_outage_with_one_alert_and_one_clearing(fallback_desk):
    outage_days = [5, 6, 7, 8, 11, 12, 13, 14]
    for day in outage_days:
        fallback_desk.run_on_day(day, (503, "down"))
    fallback_desk.run_on_day(15)
    bars = read_table(fallback_desk.state, "bars")
    assert bars.columns[-1] == "source" and set(bars.source) == {"yahoo:FUND", fallback_desk.file_source}
    assert fallback_desk.get_fallback_days() == outage_days
    assert bars.close.iloc[-2:].tolist() == pytest.approx(
        [CLOSES["2024-03-14"] * 1.002, CLOSES["2024-03-15"]]
    )
    assert read_alert_rows(fallback_desk.state, "kind") == [("source-failed",), ("source-failed-cleared",)]
    assert verify_ledger(fallback_desk.state).startswith("verified")


def test_new_failure_reason_gives_new_alert(fallback_desk):
    fallback_desk.run_on_day(5, (503, "down"))
    fallback_desk.run_on_day(6, RATE_LIMIT_RESPONSE)
    fallback_desk.run_on_day(7, RATE_LIMIT_RESPONSE)
    assert ["429" in message for (message,) in read_alert_rows(fallback_desk.state, "message")] == [
        False,
        True,
    ]


def test_fallback_used_while_primary_source_stops_updating(fallback_desk):
    for day in (5, 6):
        fallback_desk.run_on_day(day, last_yahoo_day=4)
    assert fallback_desk.get_fallback_days() == [5, 6]
    assert read_alert_rows(fallback_desk.state, "kind") == [("source-failed",)]


@pytest.mark.parametrize(
    ("closes", "reason"),
    [(CLOSES * 1.01, "its close of 2024-03-04 is"), (CLOSES["2024-03-04":], "fewer than 3 recent days")],
)
def test_unverified_fallback_not_used(fallback_desk, closes, reason):
    fallback_desk.write_fallback(closes)
    with pytest.raises(SourceUnavailableError, match=f"Yahoo.*; fallback file:.*{reason}"):
        fallback_desk.run_on_day(5, (503, "down"))
    assert fallback_desk.get_fallback_days() == []


def test_outdated_fallback_not_used_in_catch_up(fallback_desk):
    fallback_desk.write_fallback(CLOSES[:"2024-03-06"])
    with pytest.raises(SourceUnavailableError, match="has no bars after 2024-03-06"):
        fallback_desk.run_on_day(20, (503, "down"))


def test_check_reports_disagreeing_fallback(fallback_desk, cli):
    path = write_config(fallback_desk.directory, fallback_desk.config)
    assert cli("check", "-c", path)[0] == 0
    fallback_desk.write_fallback(CLOSES * 2)
    code, _, errors = cli("check", "-c", path)
    assert code == 1 and "fallback file:" in errors


def test_futures_fallback_recorded_for_each_contract(tmp_path):
    chain = generate_contract_chain(
        "CL", "2024-01-02", "2024-02-29", lambda row, index: 70 + row / 10 + index
    )
    future = write_future(tmp_path, "CL", chain)
    fallback_path = shutil.copy(tmp_path / "CL.csv", tmp_path / "copy.csv")
    sources = [future["source"], f"file:{fallback_path}"]
    config = build_fixed_weight_config({"WTI": future | {"source": sources}}, {"WTI": 0.8})
    run_cycle(config, tmp_path / "state", now="2024-01-10T06:00Z")
    (tmp_path / "CL.csv").unlink()
    run_cycle(config, tmp_path / "state", now="2024-01-12T06:00Z")
    bars = read_table(tmp_path / "state", "bars")
    assert bars.source.tolist() == [sources[date.day > 9] for date in bars.date] and bars.date.max().day == 11


@pytest.mark.parametrize("source", [[], ["yahoo:A", "yahoo:A"], ["yahoo:A", 5], ["yahoo:A", "B"]])
def test_invalid_source_list_refused(source):
    with pytest.raises(InputError, match=r"instruments\.A\.source"):
        load_config(build_fixed_weight_config({"A": {"kind": "equity", "source": source}}, {"A": 1}))


class QuotaDesk:
    """Six funds on a Yahoo server that answers four requests for history in each cycle."""

    def __init__(self, yahoo, directory):
        self.yahoo = yahoo
        self.state = directory / "state"
        instruments = {name: {"kind": "equity", "source": f"yahoo:{name}"} for name in "ABCDEF"}
        self.config = build_fixed_weight_config(instruments, {"A": 0.5}, start="2024-03-01")
        yahoo.fault = lambda path, query: RATE_LIMIT_RESPONSE if len(self.list_symbols()) > 4 else None

    def list_symbols(self):
        requests = self.yahoo.requests
        return [path[-1] for path, query in requests if "chart" in path and query.get("range") != "1d"]

    def reset_quota(self, closes):
        self.yahoo.requests.clear()
        for name in "ABCDEF":
            self.yahoo.serve_symbol(name, closes.to_dict())

    def run_once(self, closes, now):
        self.reset_quota(closes)
        run_cycle(self.config, self.state, now=now)


def test_second_cycle_finishes_under_quota(yahoo, tmp_path):
    desk = QuotaDesk(yahoo, tmp_path)
    for date in ("2024-03-04", "2024-03-05"):
        with pytest.raises(RateLimitError):
            desk.run_once(CLOSES[:date], f"{date}T23:00Z")
        desk.run_once(CLOSES[:date], f"{date}T23:15Z")
        assert desk.list_symbols() == ["E", "F"]
        assert select_rows(read_table(desk.state, "bars"), "date").count((date,)) == 6


def test_daemon_resumes_under_quota_without_cache(yahoo, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PAPERDESK_CACHE", str(tmp_path / "file" / "cache"))
    desk = QuotaDesk(yahoo, tmp_path)
    now = datetime(2024, 3, 4, 23, tzinfo=UTC)
    with open_service(load_config(desk.config), desk.state, lambda: now, "local") as service:
        desk.reset_quota(CLOSES[:"2024-03-04"])
        with pytest.raises(RateLimitError):
            service.run_cycle()
        desk.reset_quota(CLOSES[:"2024-03-04"])
        service.run_cycle()
    assert desk.list_symbols() == ["E", "F"]


def test_scheduler_outlasts_rate_limit_on_first_day(yahoo, tmp_path):
    desk = QuotaDesk(yahoo, tmp_path)
    desk.reset_quota(CLOSES[:"2024-03-04"])
    yahoo.fault = lambda path, query: RATE_LIMIT_RESPONSE if len(desk.list_symbols()) in (3, 4) else None
    clock_reads = count()

    def read_clock():
        return datetime(2024, 3, 4, 23, tzinfo=UTC) + timedelta(minutes=5 * next(clock_reads))

    with open_service(load_config(desk.config), desk.state, read_clock, "local") as service:
        run_scheduler(service, to_day("2024-03-04"), tick_seconds=0.01)
    assert "".join(desk.list_symbols()) == "ABCCCDEF"
    assert select_rows(read_table(desk.state, "days"), "date")[-1] == ("2024-03-04",)


def test_response_from_before_close_not_reused_after_close(yahoo, tmp_path):
    desk = QuotaDesk(yahoo, tmp_path)
    closes = CLOSES[:"2024-03-04"]
    with pytest.raises(RateLimitError):
        desk.run_once(closes.mask(closes.index == "2024-03-04", 95), "2024-03-04T18:00Z")
    with pytest.raises(RateLimitError):
        desk.run_once(closes, "2024-03-04T23:00Z")
    desk.run_once(closes, "2024-03-04T23:15Z")
    assert read_table(desk.state, "bars").close.iloc[-6:].tolist() == [closes.iloc[-1]] * 6


@pytest.mark.parametrize("since", [None, 19_800])
def test_rate_limit_takes_at_most_three_requests(yahoo, since):
    yahoo.fault = lambda path, query: RATE_LIMIT_RESPONSE
    with pytest.raises(RateLimitError):
        yahoo.source.fetch_feed(Request("FUND", "equity", since))
    assert 1 <= len(yahoo.requests) <= 3


def test_damaged_timezone_cache_is_rebuilt(yahoo):
    yahoo.serve_symbol("DAMAGED", CLOSES.to_dict())
    request_counts = []
    for is_damaged in (False, False, True, False):
        if is_damaged:
            cache = Cache.open_default()
            cache._get_path(cache.directory, "yahoo timezone DAMAGED").write_bytes(b"damaged")
        yahoo.requests.clear()
        assert len(yahoo.source.fetch_feed(Request("DAMAGED", "equity", 19_700)).bars) == len(CLOSES)
        request_counts.append(sum("chart" in path for path, _ in yahoo.requests))
    assert request_counts == [2, 1, 2, 1]


@pytest.mark.parametrize("rows", [slice(None, "2023-12-20"), slice("2024-01-17", None)], ids=["end", "start"])
def test_truncated_file_in_catch_up_loses_no_day(desk, rows):
    desk.run_once(5)
    desk.add_instrument("A", PRICES["A"][rows])
    with pytest.raises(SourceUnavailableError, match=r"instruments\.A: .* has no bars"):
        desk.run_once(19)
    desk.add_instrument("A")
    desk.run_once(19, 0, 45)
    assert desk.get_days("bars", "instrument == 'A' and date >= '2024-01-01'") == [*range(1, 19)]


def test_truncated_front_month_file_fails_cycle(tmp_path):
    bars = generate_bars(0, "2023-12-01", "2024-01-31")
    config = build_fixed_weight_config({"WTI": write_future(tmp_path, "CL", bars)}, {"WTI": 0.8})
    run_cycle(config, tmp_path / "state", now="2024-01-05T06:00Z")
    write_future(tmp_path, "CL", bars[:"2023-12-20"])
    with pytest.raises(SourceUnavailableError, match="has no bars after 2023-12-20"):
        run_cycle(config, tmp_path / "state", now="2024-01-19T06:00Z")


def test_one_empty_response_in_catch_up_loses_no_day(yahoo, tmp_path):
    instruments = {name: {"kind": "equity", "source": f"yahoo:{name}"} for name in "AB"}
    config = build_fixed_weight_config(instruments, {"A": 0.5}, start="2024-03-01")
    for name in "AB":
        yahoo.serve_symbol(name, CLOSES.to_dict())
    run_cycle(config, tmp_path / "state", now="2024-03-04T23:00Z")
    chart = yahoo.charts.pop("A")
    with pytest.raises(SourceUnavailableError):
        run_cycle(config, tmp_path / "state", now="2024-03-20T23:00Z")
    yahoo.charts["A"] = chart
    run_cycle(config, tmp_path / "state", now="2024-03-20T23:15Z")
    assert len(read_table(tmp_path / "state", "bars")) == 2 * len(CLOSES[:"2024-03-20"])


def test_grace_period_ends_without_cache(desk, empty_cache):
    desk.run_once(9)
    (desk.directory / "B.csv").unlink()
    for day in range(10, 15):
        empty_cache()
        with pytest.raises(InputError, match=r"B\.csv"):
            desk.run_once(day)
    for day in (15, 16):
        desk.run_once(day)
    assert desk.get_days("days")[-1] == 15
    desk.add_instrument("B")
    desk.run_once(17)
    assert desk.get_alerts("source-failed") == [(15, "source-failed"), (17, "source-failed-cleared")]


def test_exchange_limits_apply_from_day_first_seen(exchange, tmp_path):
    server = exchange("coinbase", "2025-02-01", "2025-02-20")
    instruments = {"C": {"kind": "crypto", "source": "coinbase:BTC/USD"}}
    config = build_fixed_weight_config(instruments, {"C": 0.02}, 1, "2025-02-05", cash=2000)

    def run_with_limits(day, **limits):
        def add_limits(path, query):
            if path.endswith("/products") and "product_type" not in query:
                return {"products": [server._respond_as_coinbase(path, query)["products"][0] | limits]}

        server.fault = add_limits
        server.client.load_markets(reload=True)
        run_cycle(config, tmp_path / "state", now=f"2025-02-{day}T01:00Z")
        return select_rows(read_table(tmp_path / "state", "fills"), "date", "quantity")

    # The target is 40 USD, or 0.00199 BTC.
    assert run_with_limits("08", quote_min_size="50", base_increment="0.0005") == []
    assert run_with_limits("10", base_min_size="0.002", base_increment="0.0005") == []
    assert run_with_limits("12", quote_min_size="10", base_increment="0.0005") == [("2025-02-11", 0.0015)]
    assert verify_ledger(tmp_path / "state").startswith("verified")


def test_only_spot_markets_loaded(exchange):
    server = exchange("binance", "2025-02-01", "2025-02-10")
    server.fault = lambda path, query: (503, "down") if len(server.requests) > 1 and "Info" in path else None
    assert len(server.source.fetch_feed(Request("BTC/USDT", "crypto", 20_000)).bars) == 10
    client = ccxt.htx()
    CcxtSource(client)
    assert client.options["fetchMarkets"]["types"] == {"spot": True, "linear": False, "inverse": False}
