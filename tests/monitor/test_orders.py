"""Open orders in every report, and each order's outcome in the export."""

import json
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

import pandas as pd
import pytest

import paperdesk
from paperdesk.config.monitoring import AlertSettings
from paperdesk.daemon.commands import submit_halt
from paperdesk.engine.verify import verify_ledger
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.monitoring import DeliveryCursor
from paperdesk.monitor.messages import build_pending_message
from tests.helpers import (
    build_fixed_weight_config,
    build_spread,
    generate_bars,
    generate_contract_chain,
    read_table,
    run_cycle,
    select_rows,
    write_future,
    write_instrument,
)
from tests.monitor.helpers import fetch_url, serve_dashboard
from tests.monitor.order_helpers import (
    collect_evening_orders,
    count_order_matches,
    read_due_orders,
    write_strategy,
)

HOLIDAYS = pd.to_datetime(["2023-11-23", "2023-12-25", "2024-01-01", "2024-01-15", "2024-02-19"])


def write_fund(directory, name="FUND", seed=0):
    return write_instrument(directory, name, generate_bars(seed, "2023-11-01", "2024-03-15").drop(HOLIDAYS))


def write_coin(directory):
    bars = generate_bars(2, "2023-11-01", "2024-03-15", weekends=True)
    return write_instrument(directory, "COIN", bars, "crypto")


def write_crude(directory):
    chain = generate_contract_chain("CL", "2023-11-01", "2024-03-15", lambda row, index: 70 + row % 5 + index)
    return write_future(directory, "CL", chain.drop(HOLIDAYS))


def read_outcomes(state, instrument):
    orders = read_table(state, "orders")
    return select_rows(orders[orders.instrument == instrument], "date", "quantity", "outcome", "filled")


@pytest.fixture(scope="module")
def mixed_desk(tmp_path_factory):
    """The configuration, state directory and evening orders of funds, a coin, a future and a spread."""
    directory = tmp_path_factory.mktemp("desk")
    crude = write_crude(directory)
    instruments = {
        "FUND": write_fund(directory),
        "BOND": write_fund(directory, "BOND", seed=1),
        "COIN": write_coin(directory),
        "WTI": crude,
        "TIME": build_spread((crude, 1), (crude, -1, 1)),
    }
    weights = {"FUND": 0.5, "BOND": 0.3, "COIN": 0.2, "WTI": -0.3, "TIME": 0.3}
    config = build_fixed_weight_config(instruments, weights, rebalance_every=1, cash=5_000_000)
    state = directory / "state"
    return config, state, collect_evening_orders(config, state, "2024-02-18")


def test_evening_orders_equal_next_fills(mixed_desk):
    _, state, orders_by_date = mixed_desk
    counts = count_order_matches(orders_by_date, state)
    assert set(counts) == {"equal", "equal roll", "cut by cash", "due later"}
    assert counts["equal roll"] == 12
    assert verify_ledger(state).startswith("verified")


def test_due_date_skips_holiday_of_inferred_calendar(mixed_desk):
    *_, orders_by_date = mixed_desk
    due_dates = {order.instrument: order.due for order in orders_by_date["2024-02-18"]}
    assert (due_dates["FUND"], due_dates["COIN"]) == ("2024-02-20", "2024-02-19")


def test_reports_list_same_orders(mixed_desk, cli, monkeypatch):
    _, state, orders_by_date = mixed_desk
    orders = orders_by_date["2024-02-18"]
    monkeypatch.setenv("LINES", "60")
    expected = [asdict(order) for order in orders]
    assert json.loads(cli("orders", "--json", "--state", state)[1]) == expected
    assert json.loads(cli("status", "--json", "--state", state)[1])["orders"] == expected
    assert list(expected[0])[:9] == [
        *("book", "instrument", "contract", "side", "quantity", "type", "reference_price", "reason", "due")
    ]
    heading, table = cli("orders", "--state", state)[1].split("\n\n")
    assert heading == f"{len(orders)} open orders after 2024-02-18"
    assert table in cli("status", "--state", state)[1]
    with Ledger.open_readonly(state) as ledger:
        cursor = DeliveryCursor("channel", "json", alert=0, day="2024-02-17")
        digest = build_pending_message(ledger, cursor, AlertSettings(), [], []).body
    with serve_dashboard(state) as url:
        page = fetch_url(f"{url.rstrip('/')}/book?name=b")[1].partition("Open orders")[2]
    for order in orders:
        assert f"b: {order.side} {order.quantity:,.15g} {order.instrument}" in digest
        assert f"{order.quantity:,.15g}" in page
    monkeypatch.setenv("LINES", "10")
    assert f"{len(orders)} open orders; `paperdesk orders` lists them" in cli("status", "--state", state)[1]


def test_orders_loads_no_heavy_library(mixed_desk):
    script = (
        "import atexit, sys; from paperdesk.cli.main import main;"
        "atexit.register(lambda: print({'pandas', 'numba'} & set(sys.modules))); main(sys.argv[1:])"
    )
    command = [sys.executable, "-c", script, "orders", "--state", mixed_desk[1]]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.endswith("\nset()\n")


def test_explain_lists_roll_before_and_after_it_fills(mixed_desk, tmp_path, cli):
    config, state, orders_by_date = mixed_desk
    roll = next(order for orders in orders_by_date.values() for order in orders if order.reason == "roll")
    paperdesk.replay(config, end=roll.decided, state=tmp_path / "replay")
    assert read_due_orders(tmp_path / "replay") == orders_by_date[roll.decided]
    for directory in (state, tmp_path / "replay"):
        text = cli("explain", roll.decided, "WTI", "--state", directory)[1]
        section = " ".join(text.partition("\nOrders\n")[2].partition("\nFills")[0].split())
        assert f"WTI CLG24 {roll.quantity:g} roll WTI CLH24 -{roll.quantity:g} roll" in section


def test_weekend_orders_marked_as_replaced(mixed_desk):
    outcomes = {date: outcome for date, _, outcome, _ in read_outcomes(mixed_desk[1], "FUND")}
    assert [outcomes[f"2024-02-{day}"] for day in (16, 17, 18)] == ["replaced", "replaced", "open"]
    orders = read_table(mixed_desk[1], "orders")
    spread_orders = orders[(orders.instrument == "TIME") & (orders.outcome == "filled")]
    assert len(spread_orders) and (spread_orders.filled == spread_orders.quantity).all()


@pytest.mark.parametrize(
    ("next_bar", "expected"),
    [
        ("100,100,1e9,0", (1000, "filled", 1000)),
        ("104,104,1e9,0", (1000, "partly filled", 961)),
        ("100,100,3000,0", (1000, "open", 300)),
        ("300,300,1e9,0.3333333333", (1000, "filled", 1000)),
    ],
    ids=["whole", "cash", "volume", "reverse split"],
)
def test_outcome_and_filled_quantity(tmp_path, next_bar, expected):
    text = f"date,open,close,volume,stock_splits\n2024-01-02,100,100,1e9,0\n2024-01-03,{next_bar}\n"
    instruments = {"A": write_instrument(tmp_path, "A", text, prices="raw")}
    paperdesk.replay(build_fixed_weight_config(instruments, {"A": 1}), state=tmp_path / "state")
    assert read_outcomes(tmp_path / "state", "A") == [("2024-01-02", *expected)]


def test_halt_cancels_weekend_order(tmp_path):
    instruments, state = {"FUND": write_fund(tmp_path), "COIN": write_coin(tmp_path)}, tmp_path / "state"
    config = build_fixed_weight_config(instruments, {"FUND": 0.5}, start="2024-01-05")
    run_cycle(config, state, now="2024-01-06T09:00Z")
    assert [order.due for order in read_due_orders(state)] == ["2024-01-08"]
    submit_halt(state, "b", False, datetime.fromisoformat("2024-01-06T10:00Z"))
    run_cycle(config, state, now="2024-01-07T09:00Z")
    assert read_due_orders(state) == []
    assert [row[2:] for row in read_outcomes(state, "FUND")] == [("cancelled", 0)]


def test_stop_listed_in_prices_of_new_contract_before_roll(mixed_desk, tmp_path):
    book = write_strategy(tmp_path, "return {'WTI': Target(0.8, stop=50, take_profit=90)}")
    rolls = (order for orders in mixed_desk[2].values() for order in orders if order.reason == "roll")
    config = build_fixed_weight_config({"WTI": write_crude(tmp_path)}, {}, **book)
    paperdesk.replay(config, end=next(rolls).decided, state=tmp_path / "state")
    exits = [order for order in read_due_orders(tmp_path / "state") if order.reason != "roll"]
    assert [(order.contract, order.side, order.type, order.reference_price) for order in exits] == [
        ("CLH24", "sell", "stop", 51),
        ("CLH24", "sell", "limit", 91),
    ]


@pytest.mark.parametrize("statement", ["UPDATE open_orders SET body = '[]'", "DELETE FROM replacements"])
def test_verify_detects_changed_orders(mixed_desk, tmp_path, statement):
    with (
        Ledger.open_readonly(mixed_desk[1]) as ledger,
        closing(sqlite3.connect(tmp_path / "ledger.sqlite", autocommit=True)) as copy,
    ):
        ledger.connection.backup(copy)
        copy.execute(statement)
    with pytest.raises(paperdesk.PaperdeskError, match="open or replaced orders"):
        verify_ledger(tmp_path)


def test_format_2_orders_match_recomputation(tmp_path, cli):
    with tarfile.open(Path(__file__).parents[1] / "ledger" / "format-2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    old_state, new_state = tmp_path / "operations" / "paperdesk-state", tmp_path / "new"
    config_file = tmp_path / "operations" / "paperdesk.toml"
    assert cli("replay", "-c", config_file, "--from", old_state, "--state", new_state)[0] == 0
    orders = read_due_orders(old_state)
    assert any(order.contract for order in orders)
    assert set(orders) == set(read_due_orders(new_state))
    old_orders, new_orders = (read_table(state, "orders") for state in (old_state, new_state))
    assert "replaced" in set(old_orders.outcome)
    # Format 2 does not show that a target which required no order replaced the open one.
    is_different = old_orders.outcome != new_orders.outcome
    assert set(zip(old_orders.outcome[is_different], new_orders.outcome[is_different], strict=True)) <= {
        ("cancelled", "replaced"),
        ("partly filled", "replaced"),
    }


def test_limit_order_rests_and_stop_enters_history_when_triggered(tmp_path):
    bars = "date,close\n2024-01-02,100\n2024-01-03,99\n2024-01-04,95\n2024-01-05,89\n"
    book = write_strategy(
        tmp_path, "return {'A': Target(0.1, limit=95, stop=90)} if len(view.prices) == 1 else None"
    )
    config = build_fixed_weight_config({"A": write_instrument(tmp_path, "A", bars)}, {}, 1, **book)
    for end, expected_orders, expected_outcomes in [
        ("2024-01-03", [("buy", 100, "limit", 95)], ["open"]),
        ("2024-01-04", [("sell", 100, "stop", 90)], ["filled"]),
        ("2024-01-05", [], ["filled", "filled"]),
    ]:
        paperdesk.replay(config, end=end, state=tmp_path / end)
        orders = read_due_orders(tmp_path / end)
        assert [
            (order.side, order.quantity, order.type, order.reference_price) for order in orders
        ] == expected_orders
        assert list(read_table(tmp_path / end, "orders").outcome) == expected_outcomes
