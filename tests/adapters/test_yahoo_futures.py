"""Single contracts from the real yfinance client, and estimates for contracts that Yahoo has removed."""

import tomllib

import pandas as pd
import pytest

import paperdesk
from paperdesk.adapters.base import Request
from paperdesk.config.loading import read_preset
from paperdesk.engine.verify import verify_ledger
from tests.helpers import (
    build_fixed_weight_config,
    generate_contract_chain,
    read_alert_rows,
    read_exports,
    read_table,
    run_cycle,
    select_rows,
    write_future,
)

HOLIDAYS = ["2023-11-23", "2023-12-25", "2024-01-01", "2024-01-15", "2024-02-19"]
WTI = {"W": {"kind": "future", "root": "CL", "source": "yahoo:CL=F"}}


def build_chain(root="CL"):
    """Return a chain with 5% between consecutive months, whose only move is +10% on 1 February."""
    bars = generate_contract_chain(
        root,
        "2023-11-01",
        "2024-03-15",
        lambda row, contract_index: 50 * 1.05**contract_index * (1.1 if row >= 66 else 1),
        6,
    )
    return bars.drop(pd.to_datetime(HOLIDAYS)).round(2)


def serve_futures(yahoo, today, root="CL", exchange="NYM", **meta):
    """Serve the front month's history and the unexpired contracts, as of the end of `today`."""
    bars = build_chain(root)[:today]
    series = {f"{root}=F": bars.close.groupby("date").first()}
    series |= {f"{name}.{exchange}": bars.close[bars.contract == name] for name in bars.loc[today].contract}
    for symbol in [symbol for symbol in yahoo.charts if symbol.startswith(root)]:
        del yahoo.charts[symbol]
    for symbol, closes in series.items():
        yahoo.serve_symbol(
            symbol, {str(day.date()): close for day, close in closes.items()}, instrumentType="FUTURE", **meta
        )


def test_history_is_estimated_without_roll_gaps_and_status_lists_dates(yahoo, tmp_path, cli):
    serve_futures(yahoo, "2024-03-15")
    run_cycle(
        build_fixed_weight_config(WTI, {"W": 0.6}, start="2023-11-01"),
        tmp_path / "state",
        now="2024-03-16T05:00Z",
    )
    moves = read_table(tmp_path / "state", "equity").query("price_moves != 0")
    marks = read_table(tmp_path / "state", "positions").set_index("date").price
    assert select_rows(moves, "date") == [("2024-02-01",)]
    assert moves.price_moves.iloc[0] == pytest.approx(marks["2024-01-31"] * 100, rel=3e-3)
    assert "W has estimated prices for 2023-11-01 to 2024-02-16" in cli("status", "--state", "state")[1]


def test_contract_expired_during_outage_is_estimated_and_rolled_on_schedule(yahoo, tmp_path):
    config, state = build_fixed_weight_config(WTI, {"W": 0.7}, start="2024-01-23"), tmp_path / "state"
    serve_futures(yahoo, "2024-01-25")
    run_cycle(config, state, now="2024-01-26T06:00Z")
    stored_bars = read_table(state, "bars")
    assert not stored_bars.query("contract == 'CLH24'").estimated.any()
    serve_futures(yahoo, "2024-02-27")
    run_cycle(config, state, now="2024-02-28T06:00Z")

    march = read_table(state, "bars").query("contract == 'CLH24' and date > '2024-01-25'").set_index("date")
    assert march.estimated.all()
    assert march.close.tolist() == pytest.approx(
        build_chain().query("contract == 'CLH24'").close[march.index].tolist()
    )
    assert select_rows(read_table(state, "fills"), "date", "contract")[1:] == [
        ("2024-02-13", "CLH24"),
        ("2024-02-13", "CLJ24"),
    ]
    assert read_alert_rows(state, "date", "kind") == [
        ("2024-01-26", "estimated"),
        ("2024-02-12", "roll"),
    ]
    assert read_table(state, "equity").equity.iloc[-1] == 106_070
    assert verify_ledger(state).startswith("verified")


def test_day_waits_for_midnight_and_held_contract(yahoo, tmp_path):
    config, state = build_fixed_weight_config(WTI, {"W": 0.7}, start="2024-01-23"), tmp_path / "state"
    serve_futures(yahoo, "2024-01-25")
    assert (
        run_cycle(config, state, now="2024-01-26T03:00Z").due_time.isoformat() == "2024-01-26T00:30:00-05:00"
    )
    yahoo.serve_symbol("CLH24.NYM", {"2024-01-23": 60.78, "2024-01-24": 60.78}, instrumentType="FUTURE")
    run_cycle(config, state, now="2024-01-26T06:00Z")
    assert select_rows(read_table(state, "equity"), "date")[-1] == ("2024-01-24",)
    serve_futures(yahoo, "2024-01-25")
    run_cycle(config, state, now="2024-01-26T07:00Z")
    assert select_rows(read_table(state, "positions"), "date", "price")[-1] == ("2024-01-25", 60.78)


def test_wheat_prices_stay_in_cents(yahoo, tmp_path):
    serve_futures(yahoo, "2024-02-02", "ZW", "CBT", currency="USX")
    wheat = {"W": {"kind": "future", "root": "ZW", "source": "yahoo:ZW=F"}}
    run_cycle(
        build_fixed_weight_config(wheat, {"W": 0.03}, start="2024-01-29"),
        tmp_path / "state",
        now="2024-02-03T06:00Z",
    )
    assert read_table(tmp_path / "state", "equity").price_moves.sum() == 50 * 5.25


def test_estimates_do_not_depend_on_span_boundaries(tmp_path):
    front = (
        build_chain().close.groupby("date").first().to_frame()
        * pd.Series([1.013, 0.99] * 47)[:93].to_numpy()[:, None]
    )
    config = build_fixed_weight_config(
        {"W": write_future(tmp_path, "CL", front, allow_estimated=True)}, {"W": 0.9}, start="2023-11-01"
    )
    paperdesk.replay(config, state=tmp_path / "whole")
    for stop in ("2023-11-20", "2023-11-21", "2024-01-01", "2024-03-15"):
        run_cycle(config, tmp_path / "live", stop)
    assert read_exports(tmp_path / "live", ["bars", "equity"]) == read_exports(
        tmp_path / "whole", ["bars", "equity"]
    )


@pytest.mark.parametrize(
    ("root", "message"), [("G", "Yahoo has no contracts of G"), ("RB", 'should be "yahoo:RB=F"')]
)
def test_unsupported_root_is_rejected(yahoo, root, message):
    with pytest.raises(paperdesk.PaperdeskError, match=message):
        paperdesk.replay(build_fixed_weight_config({"W": WTI["W"] | {"root": root}}, {}))


def test_petroleum_preset_trades_five_instruments_and_names_substitute(yahoo, tmp_path, cli):
    assert "heating oil stands in" in cli("init", "--preset", "petroleum")[1]
    for root in ("BZ", "RB", "HO"):
        serve_futures(yahoo, "2024-03-15", root)
    config = tomllib.loads(read_preset("petroleum")) | {"start": "2024-01-02"}
    config["books"] = {"b": config["books"]["equal-weight"] | {"cash": 1e8, "max_volume_share": 0}}
    run_cycle(config, tmp_path / "state", now="2024-03-16T05:00Z")
    rolled = read_table(tmp_path / "state", "fills").query("reason == 'roll'")
    assert set(rolled.instrument) == set(config["instruments"]) and len(config["instruments"]) == 5
    assert set(read_table(tmp_path / "state", "alerts").kind) == {"roll"}


def build_front_month():
    return build_chain().close.groupby("date").first().to_frame().assign(open=lambda bars: bars.close)


def find_price_move_days(directory, root, front):
    config = build_fixed_weight_config(
        {"W": write_future(directory, root, front, allow_estimated=True)}, {"W": 0.9}, start="2023-11-01"
    )
    return select_rows(paperdesk.replay(config).equity.query("price_moves.abs() > 20"), "date")


def test_micro_root_excludes_parent_roll_gaps(tmp_path):
    assert find_price_move_days(tmp_path, "MCL", build_front_month()[["close"]]) == [("2024-02-01",)]


def test_late_front_month_switch_excludes_roll_gap(tmp_path):
    front = build_front_month()
    front.loc["2024-01-23"] = front.loc["2024-01-22"]
    front.loc["2024-02-01", "open"] = front.close["2024-01-31"]
    assert find_price_move_days(tmp_path, "CL", front) == [("2024-02-01",)]


def test_estimate_counts_move_once_when_front_month_lacks_last_stored_day(yahoo, tmp_path):
    config, state = build_fixed_weight_config(WTI, {"W": 0.7}, start="2024-01-23"), tmp_path / "state"
    serve_futures(yahoo, "2024-02-02")
    run_cycle(config, state, "2024-02-01", now="2024-02-03T06:00Z")
    serve_futures(yahoo, "2024-02-27")
    closes = build_front_month().close[:"2024-02-27"].drop(pd.Timestamp("2024-02-01"))
    yahoo.serve_symbol(
        "CL=F", {str(day.date()): close for day, close in closes.items()}, instrumentType="FUTURE"
    )
    run_cycle(config, state, now="2024-02-28T06:00Z")
    assert read_table(state, "equity").equity.iloc[-1] == 106_070


def test_unknown_contracts_are_named_in_error(yahoo):
    serve_futures(yahoo, "2024-02-02", exchange="OTHER")
    with pytest.raises(paperdesk.PaperdeskError, match=r"no prices for CLH24\.NYM, which has not expired"):
        paperdesk.replay(build_fixed_weight_config(WTI, {}))


@pytest.mark.parametrize(
    ("today", "quote_time"),
    [
        ("2024-01-26", "2024-01-28 23:53"),
        ("2024-01-29", "2024-01-29 23:53"),
        ("2024-01-29", "2024-01-29 22:00"),
    ],
)
def test_evening_quote_makes_no_bar_and_replaces_none(yahoo, tmp_path, today, quote_time):
    config = build_fixed_weight_config(WTI, {"W": 0.7}, start="2024-01-23")
    now = (pd.Timestamp(quote_time) + pd.Timedelta(hours=8)).isoformat() + "Z"
    serve_futures(yahoo, today)
    run_cycle(config, tmp_path / "expected", now=now)
    for response in yahoo.charts.values():
        (chart,) = response["chart"]["result"]
        chart["timestamp"].append(int(pd.Timestamp(quote_time, tz="America/New_York").timestamp()))
        (quote,) = chart["indicators"]["quote"]
        quote |= {name: [*values, 77] for name, values in quote.items()}
    run_cycle(config, tmp_path / "actual", now=now)
    assert read_table(tmp_path / "actual", "bars").date.max() == pd.Timestamp(today)
    assert read_exports(tmp_path / "actual") == read_exports(tmp_path / "expected")


def test_404_for_live_contract_is_retried_and_never_stored_as_absence(yahoo, tmp_path):
    config, now = build_fixed_weight_config(WTI, {"W": 0.7}, start="2024-01-23"), "2024-01-26T06:00Z"
    serve_futures(yahoo, "2024-01-25")
    run_cycle(config, tmp_path / "expected", now=now)

    not_found = yahoo.build_response("/v8/finance/chart/UNKNOWN", {})
    yahoo.fault = lambda path, query: not_found if path.endswith("CLH24.NYM") else None
    with pytest.raises(paperdesk.PaperdeskError, match=r"CLH24\.NYM"):
        run_cycle(config, tmp_path / "actual", now=now)
    responses = iter([not_found])
    yahoo.fault = lambda path, query: next(responses, None) if path.endswith("CLH24.NYM") else None
    run_cycle(config, tmp_path / "actual", now=now)
    assert read_exports(tmp_path / "actual") == read_exports(tmp_path / "expected")


@pytest.mark.parametrize("symbol", ["GC=F", "GCZ25.CMX"])
def test_future_declared_as_equity_is_rejected_whatever_its_type(yahoo, symbol):
    yahoo.serve_symbol(symbol, {"2025-06-02": 3300.0}, instrumentType="ALTSYMBOL")
    with pytest.raises(paperdesk.PaperdeskError, match='set kind = "future"'):
        yahoo.source.fetch_feed(Request(symbol, "equity"))
