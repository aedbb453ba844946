"""The commands `deposit` and `withdraw` on a live desk."""

import sqlite3
from contextlib import closing
from datetime import datetime

import pytest

import paperdesk
from paperdesk.daemon.commands import submit_halt, submit_transfer
from paperdesk.ledger.commands import CommandKind
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.export import read_frame
from paperdesk.ledger.hashing import find_hash_mismatch
from paperdesk.monitor.messages import _format_equity_changes
from tests.helpers import run_cycle, write_instrument
from tests.monitor.helpers import fetch_url, serve_dashboard

COMMAND_TIME = datetime.fromisoformat("2024-01-10T09:00Z")


@pytest.fixture
def config(tmp_path):
    """A book of 100 coins, whose price rises from 100 to 110 on 10 January."""
    rows = [f"2024-01-{day:02},{100 if day < 10 else 110}\n" for day in range(1, 32)]
    rows += [f"2024-02-{day:02},110\n" for day in range(1, 10)]
    instrument = write_instrument(tmp_path, "COIN", "date,close\n" + "".join(rows), "crypto")
    book = {"strategy": "buy-and-hold", "cash": 10_000, "fee_bps": 0, "slippage_bps": 0}
    config = {"start": "2024-01-01", "instruments": {"COIN": instrument}, "books": {"b": book}}
    return config | {"dashboard": {"port": 0}}


def run_desk(config, directory, date):
    run_cycle(config, directory / "state", now=f"{date}T01:00Z")
    return directory / "state"


def read_table(state, table):
    with Ledger.open_readonly(state) as ledger:
        return read_frame(ledger, table)


def test_deposit_is_stored_input_and_changes_no_earlier_day(config, tmp_path, cli):
    state = run_desk(config, tmp_path, "2024-01-10")
    earlier_days = read_table(state, "days")
    submit_transfer(state, CommandKind.DEPOSIT, 5500.0, None, COMMAND_TIME)
    assert "Pending: book b receives a deposit of 5,500" in cli("status", "--state", state)[1]

    run_desk(config, tmp_path, "2024-01-11")
    with Ledger.open_readonly(state) as ledger:
        assert _format_equity_changes(ledger, "2024-01-10") == ["b: 16,500.00 (+1,000.00, +10.00%)"]
    run_desk(config, tmp_path, "2024-02-05")
    assert read_table(state, "days").head(len(earlier_days)).equals(earlier_days)
    assert read_table(state, "fills").quantity.tolist() == pytest.approx([100, 50], abs=1e-3)
    assert read_table(state, "commands").amount.tolist() == [5500]
    status = cli("status", "--state", state)[1]
    assert "+10.0%" in status and "money-weighted" in status and "Pending" not in status
    explanation = cli("explain", "2024-01-10", "--state", state)[1]
    assert "deposit b 5,500" in explanation and "+5,500.00" in explanation
    with serve_dashboard(state) as url:
        assert "Money-weighted" in fetch_url(url.rstrip("/") + "/book?name=b")[1]

    assert cli("verify", "--strict", "--state", state)[0] == 0
    assert cli("replay", "--from", state, "--state", tmp_path / "copy")[0] == 0
    assert read_table(tmp_path / "copy", "equity").equals(read_table(state, "equity"))
    with closing(sqlite3.connect(state / "ledger.sqlite")) as connection, connection:
        connection.execute("UPDATE commands SET amount = 1")
    with Ledger.open_readonly(state) as ledger:
        assert find_hash_mismatch(ledger) == "2024-01-10"


def test_halted_book_sells_for_withdrawal(config, tmp_path):
    state = run_desk(config, tmp_path, "2024-01-10")
    submit_halt(state, None, False, COMMAND_TIME)
    assert "will sell" in submit_transfer(state, CommandKind.WITHDRAW, 2200.0, "b", COMMAND_TIME)
    run_desk(config, tmp_path, "2024-01-14")
    fills = read_table(state, "fills")
    assert fills.reason.tolist() == ["rebalance", "withdrawal"]
    assert fills.quantity.tolist() == pytest.approx([100, -20], abs=1e-3)
    assert read_table(state, "equity").cash.iloc[-1] == 0


def test_invalid_transfers_are_refused(config, tmp_path, cli):
    config["books"]["other"] = config["books"]["b"]
    state = run_desk(config, tmp_path, "2024-01-10")
    assert cli("withdraw", "4000", "--book", "b", "--state", state)[0] == 0
    for arguments, expected_message in [
        ("deposit 5", "pass --book with one of b, other"),
        ("deposit 5 --book c", "unknown book 'c'"),
        *((f"deposit {amount} --book b", "above 0") for amount in ("0", "-5", "nan", "inf", "1e13")),
        ("deposit 0.001 --book b", "at most 2 decimals in USD"),
        ("withdraw 10000 --book other", "equity of book other is 10,000.00"),
        ("withdraw 6000 --book b", "6,000.00 after pending transfers"),
    ]:
        exit_code, _, error = cli(*arguments.split(), "--state", state)
        assert exit_code == 2 and expected_message in error, arguments
    assert read_table(state, "commands").amount.tolist() == [4000]


def test_bankrupt_book_refuses_deposit(config, tmp_path, cli):
    config["books"]["b"] |= {"strategy": "fixed", "params": {"weights": {"COIN": -11}}}
    config["books"]["b"]["risk"] = {"enabled": False}
    state = run_desk(config, tmp_path, "2024-01-12")
    assert "is bankrupt" in cli("deposit", "5000", "--state", state)[2]


def test_plot_shows_time_weighted_growth(config):
    config["books"]["b"]["deposit"] = {"amount": 1000, "every": "week"}
    config["books"]["b"] |= {"cash": 0, "positions": {"COIN": 100}}
    result = paperdesk.replay(config)
    (trace,) = result.plot().data
    assert (trace.name, trace.y[0], trace.y[-1]) == ("b", 1, pytest.approx(1.1))
    assert "money_weighted_return" in result._repr_html_()
