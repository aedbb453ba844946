"""Books that hold instruments in other currencies, on small synthetic files."""

import numpy as np
import pandas as pd
import pytest

from paperdesk.cache import Cache
from paperdesk.config.loading import load_config
from paperdesk.engine import api
from paperdesk.engine.replay import ReplayOptions, run_replay
from paperdesk.engine.verify import verify_ledger
from paperdesk.errors import InputError
from paperdesk.ledger.database import Ledger
from paperdesk.market.currencies import split_pair
from paperdesk.monitor.benchmark import get_benchmark
from paperdesk.monitor.pnl import compute_instrument_pnl
from paperdesk.monitor.snapshot import SnapshotReader
from tests.helpers import (
    build_fixed_weight_config,
    generate_bars,
    generate_contract_chain,
    read_alert_rows,
    read_exports,
    read_table,
    run_cycle,
    select_rows,
    write_config,
    write_future,
    write_instrument,
)
from tests.live_desk import LiveDesk

DATES = pd.bdate_range("2024-01-02", periods=5, name="date")


def build_closes(closes, title="close"):
    return pd.DataFrame({title: closes}, DATES[: len(closes)])


def write_pair(directory, name, rates):
    return write_instrument(directory, name, rates)["source"]


def read_pnl_parts(state):
    with SnapshotReader(state, Cache(None)).open_snapshot() as snapshot:
        pnl = compute_instrument_pnl(snapshot, "b")["A"]
    return round(pnl.trading, 2), pnl.currency_moves


@pytest.fixture
def config(tmp_path):
    """A euro book that buys 500 dollar shares at 100 on 3 January, when a dollar is worth 0.80 euros."""
    share = write_instrument(tmp_path, "A", build_closes([100, 100, 110, 110, 99]), currency="USD")
    config = build_fixed_weight_config({"A": share}, {"A": 0.4}, currency="EUR")
    return config | {"fx": {"EURUSD": write_pair(tmp_path, "EURUSD", build_closes([1.25] * 3 + [1.1, 1.1]))}}


def test_profit_is_split_into_price_and_currency_moves(config, tmp_path):
    results = api.replay(config, state=tmp_path / "state")
    assert read_pnl_parts(tmp_path / "state") == (-1000, 6000)
    assert select_rows(results.fills, "date", "quantity", "price") == [("2024-01-03", 500, 100)]
    assert select_rows(results.equity, "equity", "price_moves", "currency_moves")[1:] == [
        (100_000, 0, 0),
        (104_000, 4000, 0),
        (110_000, 0, 6000),
        (105_000, -5000, 0),
    ]


def test_inverse_cross_and_ecb_rates_give_same_equity(config, tmp_path):
    expected = api.replay(config).equity.equity.tolist()
    rates = np.array([1.25] * 3 + [1.1, 1.1])
    ecb_table = build_closes(rates, "USD").assign(JPY=160, CYP="N/A", GBP=0.85)[::-1]
    for pairs in (
        {"USDEUR": build_closes(1 / rates)},
        {"GBPUSD": build_closes(rates * 1.2), "GBPEUR": build_closes([1.2] * 5)},
        {"EURUSD": ecb_table},
    ):
        config["fx"] = {name: write_pair(tmp_path, name, frame) for name, frame in pairs.items()}
        assert api.replay(config).equity.equity.tolist() == expected


@pytest.mark.parametrize(
    ("title", "currency"),
    [
        ("close", "GBp"),
        ("close", "GBX"),
        ("Close (GBp)", None),
        ("Close (GBp)", "GBp"),
        ("Close (GBX)", "GBP"),
    ],
)
def test_pence_are_divided_once(tmp_path, title, currency):
    share = write_instrument(tmp_path, "A", build_closes([2500, 2500, 2600], title), currency=currency)
    results = api.replay(build_fixed_weight_config({"A": share}, {"A": 0.5}, currency="GBP"))
    assert select_rows(results.fills, "quantity", "price") == [(2000, 25)]
    assert results.equity.equity.iloc[-1] == 102_000


def test_future_exposes_only_its_profit_to_exchange_rate(config, tmp_path):
    closes = [50, 50, 51, 51, 50]
    chain = generate_contract_chain("CL", "2024-01-02", "2024-01-08", lambda row, _: closes[row])
    config["instruments"] = {"A": write_future(tmp_path, "CL", chain)}
    # One contract is 1,000 barrels: it gains $1,000 at 1.25 dollars per euro, and loses $1,000 at 1.10.
    results = api.replay(config, state=tmp_path / "state")
    assert results.equity.equity.tolist() == [100_000, 100_000, 100_800, 100_800, 99_890.91]
    assert read_pnl_parts(tmp_path / "state") == pytest.approx((-109.09, 0), abs=0.011)


def test_header_states_currency(config, tmp_path):
    expected = api.replay(config).equity
    closes = build_closes([100, 100, 110, 110, 99], "Close (USD)")
    config["instruments"]["A"] = write_instrument(tmp_path, "A", closes)
    pd.testing.assert_frame_equal(api.replay(config).equity, expected)


def test_unknown_currency_and_missing_pair_are_refused_before_storing(config, tmp_path):
    for currency, message in [(None, "states no currency"), ("GBp", "pair GBPEUR to")]:
        config["instruments"]["A"]["currency"] = currency
        with pytest.raises(InputError, match=message):
            run_cycle(config, tmp_path / "state")
        assert Ledger.open_if_exists(tmp_path / "state") is None


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (["eurusd"], "two different currency codes"),
        (["EUREUR"], "two different currency codes"),
        (["EUR"], "two different currency codes"),
        (["GBXEUR"], "hundredth of GBP"),
        (["EURUSD", "USDEUR"], "same currencies"),
        (["EURCHF"], "an instrument has the same name"),
    ],
)
def test_invalid_pair_is_refused(config, pairs, message):
    config["instruments"]["EURCHF"] = config["instruments"]["A"]
    with pytest.raises(InputError, match=message):
        load_config(config | {"fx": dict.fromkeys(pairs, "file:rates.csv")})


def test_pair_names_with_stablecoins_are_split():
    names = ["USDTUSD", "BTCUSDT", "SHIBUSD", "BTC/FDUSD"]
    assert [*map(split_pair, names)] == [("USDT", "USD"), ("BTC", "USDT"), ("SHIB", "USD"), ("BTC", "FDUSD")]


def test_source_of_inverse_rate_is_refused(config, tmp_path):
    write_pair(tmp_path, "EURUSD", build_closes([0.8] * 5, "Close (EUR)"))
    with pytest.raises(InputError, match="price of one EUR in USD, but its source is quoted in EUR"):
        api.replay(config)


def test_implausible_rate_is_withheld_and_can_be_corrected(config, tmp_path):
    source = write_pair(tmp_path, "EURUSD", build_closes([1.25, 1.25, 125, 1.1, 1.1]))
    results = api.replay(config)
    assert ("EURUSD", "suspect-bar") in select_rows(results.alerts, "instrument", "kind")
    assert results.equity.equity.iloc[2] == 104_000
    config["fx"]["EURUSD"] = {"source": source, "corrections": [{"date": "2024-01-04", "close": 1.1}]}
    assert api.replay(config).equity.equity.iloc[2] == 110_000


@pytest.mark.parametrize(("gap_length", "fill_date"), [(1, "2024-01-03"), (5, "2024-01-10")])
def test_missing_rate_delays_fill_and_holiday_does_not(config, tmp_path, gap_length, fill_date):
    bars = generate_bars(0, "2024-01-02", "2024-01-19")
    write_instrument(tmp_path, "A", bars)
    write_pair(tmp_path, "EURUSD", bars.drop(bars.index[1 : 1 + gap_length])[["close"]] / 100)
    results = api.replay(config)
    assert select_rows(results.fills, "date") == [(fill_date,)]
    assert (("EURUSD", "missing-bar") in select_rows(results.alerts, "instrument", "kind")) == (
        gap_length > 1
    )


def test_later_rates_do_not_extend_replay(config, tmp_path):
    write_pair(tmp_path, "EURUSD", generate_bars(0, "2024-01-02", "2024-02-29") / 100)
    assert api.replay(config).alerts.empty


def test_live_desk_equals_replay(config, tmp_path):
    instruments = config["instruments"]
    write_instrument(tmp_path, "A", generate_bars(0, "2023-12-01", "2024-01-19"))
    coin = generate_bars(1, "2024-01-06", "2024-01-19", weekends=True)
    instruments["B"] = write_instrument(tmp_path, "B", coin, "crypto", currency="USD")
    rates = generate_bars(2, "2023-12-15", "2024-01-19")[["close"]] / 100
    write_pair(tmp_path, "EURUSD", rates.drop(pd.bdate_range("2024-01-09", "2024-01-15")))
    config["books"]["b"] |= {
        "strategy": "inverse-volatility",
        "params": {"lookback": 5},
        "rebalance_every": 2,
        "fee_min": 1,
    }
    for date in pd.date_range("2024-01-02", "2024-01-19"):
        run_cycle(config, tmp_path / "live", until=f"{date:%F}")
    api.replay(config, state=tmp_path / "replay")
    with run_replay(load_config(config), ReplayOptions(from_state=tmp_path / "live"), tmp_path / "copy"):
        pass
    assert len(read_table(tmp_path / "live", "fills")) > 2
    assert (
        read_exports(tmp_path / "live")
        == read_exports(tmp_path / "replay")
        == read_exports(tmp_path / "copy")
    )
    assert verify_ledger(tmp_path / "live", strict=True) == verify_ledger(tmp_path / "replay", strict=True)


def test_desk_waits_for_rate_and_uses_fallback(config, tmp_path):
    state = tmp_path / "state"
    config["fx"]["EURUSD"] = [config["fx"]["EURUSD"], f"file:{tmp_path}/spare.csv"]
    write_pair(tmp_path, "EURUSD", build_closes([1.25] * 3))
    run_cycle(config, state, now="2024-01-06T01:00Z")
    assert len(read_table(state, "equity")) == 3
    (tmp_path / "EURUSD.csv").unlink()
    write_pair(tmp_path, "spare", build_closes([1.25] * 3 + [1.1]))
    run_cycle(config, state, now="2024-01-06T02:00Z")
    assert read_table(state, "equity").equity.iloc[-1] == 110_000


def test_pair_is_added_and_removed_on_live_desk(tmp_path):
    desk = LiveDesk(tmp_path)
    desk.run_once(4)
    desk.add_instrument("C")
    desk.instruments["C"]["currency"] = "EUR"
    with pytest.raises(InputError, match="pair EURUSD to"):
        desk.run_once(5)
    rates = generate_bars(5, "2023-12-01", "2024-02-29")[["close"]] / 100
    desk.config["fx"] = {"EURUSD": write_pair(tmp_path, "EURUSD", rates)}
    for day in range(5, 10):
        desk.run_once(day)
    del desk.config["fx"], desk.instruments["C"]
    for day in range(10, 24):
        desk.run_once(day)
    assert desk.get_rows("fills", "instrument == 'C'", "reason")[-1] == ("removed",)
    assert desk.get_days("equity", "currency_moves != 0")
    assert desk.get_days("equity")[-1] == 22
    assert desk.get_active_alert_kinds() == []
    assert desk.is_verified()


@pytest.mark.parametrize("currency", ["EUR", "USX"])
def test_stored_currency_cannot_change(config, tmp_path, currency):
    run_cycle(config, tmp_path / "state", until="2024-01-03")
    config["instruments"]["A"]["currency"] = currency
    with pytest.raises(InputError, match="currency cannot change"):
        run_cycle(config, tmp_path / "state")
    assert read_alert_rows(tmp_path / "state", "kind") == []


def test_commands_convert_foreign_instrument(config, tmp_path, cli):
    config["books"]["b"]["benchmark"] = "A"
    options = ["-c", write_config(tmp_path, config)]
    state_options = [*options, "--state", "state"]
    for arguments, expected in [
        (["check", *options], "EURUSD"),
        (["replay", *state_options], "105,000"),
        (["status", *state_options], "42.9%"),
        (["explain", "2024-01-05", *state_options], "6,000.00"),
        (["sweep", "fee_bps=0,1", "--workers", "1", *options], "fee_bps"),
        (["audit", *options], "b"),
    ]:
        code, stdout, stderr = cli(*arguments)
        assert code == 0, stderr
        assert expected in stdout
    with SnapshotReader(tmp_path / "state", Cache(None)).open_snapshot() as snapshot:
        # 1,250 shares at $99, with 1.10 dollars per euro.
        assert get_benchmark(snapshot, "b").curve.equity[-1] == 112_500
