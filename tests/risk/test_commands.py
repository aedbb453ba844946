"""`halt`, `resume` and `correct`. Every `run_once` restarts the desk."""

import re

import pytest

from paperdesk.cli import control
from tests.helpers import generate_contract_chain, read_exports, write_future
from tests.live_desk import PRICES


@pytest.fixture
def submit_command(desk, cli, monkeypatch):
    """Return a function that runs a CLI command at noon on a day of January 2024."""

    monkeypatch.setattr(control, "wall_clock", lambda: desk.now)

    def run_at_noon(day, command, expected_code=0):
        desk.set_clock(day)
        exit_code, stdout, stderr = cli(*command.split())
        assert exit_code == expected_code, stderr
        return stderr if expected_code else stdout

    return run_at_noon


def test_halted_book_keeps_positions_while_others_trade(desk, submit_command):
    desk.add_book("other")
    desk.run_once(4)
    submit_command(4, "halt --book b")
    for day in (5, 6, 8):
        desk.run_once(day)
    assert desk.get_active_alert_kinds() == ["halt"]
    submit_command(8, "resume")
    desk.run_once(11)
    assert desk.get_days("orders", "book == 'b'") == [1, 2, 3, 8, 9, 10]
    assert desk.get_days("orders", "book == 'other'") == list(range(1, 11))
    assert desk.get_days("positions", "book == 'b'") == list(range(2, 11))
    assert desk.get_alerts() == [(4, "halt"), (8, "halt-cleared")]
    assert desk.is_verified()


def test_commands_keep_effective_dates_during_catch_up(desk, submit_command):
    desk.run_once(2)
    submit_command(5, "halt --flatten")
    submit_command(9, "resume")
    desk.run_once(13)
    assert desk.get_rows("commands", "book == ''", "date", "recorded_at", "command") == [
        ("2024-01-05", "2024-01-05T12:00:00Z", "flatten"),
        ("2024-01-09", "2024-01-09T12:00:00Z", "resume"),
    ]
    assert desk.get_days("fills", "reason == 'flatten'") == [6]
    assert desk.get_days("positions") == [2, 3, 4, 5, 10, 11, 12]
    caught_up, desk.state = read_exports(desk.state), desk.directory / "daily"
    for day in range(2, 14):
        desk.run_once(day)
        if command := {5: "halt --flatten", 9: "resume"}.get(day):
            submit_command(day, f"{command} --state daily")
    assert read_exports(desk.state) == caught_up


def test_holding_strategy_rebuys_after_flatten(desk, submit_command):
    desk.add_book("b", "buy-and-hold")
    desk.run_once(4)
    submit_command(4, "halt --flatten")
    submit_command(7, "resume --book b")
    desk.run_once(10)
    assert desk.get_days("positions") == [2, 3, 4, 8, 9]
    assert desk["equity"].cash.iloc[-1] < 20_000


def test_halted_future_still_rolls(desk, submit_command):
    prices = generate_contract_chain(
        "CL", "2023-12-01", "2024-02-29", lambda row, expiry_index: 70 + expiry_index
    )
    desk.instruments.clear()
    desk.instruments["WTI"] = write_future(desk.directory, "CL", prices)
    desk.run_once(4)
    submit_command(4, "halt")
    desk.run_once(31)
    assert set(desk["fills"].query("date > '2024-01-04'").reason) == {"roll"}
    assert desk.is_verified()


@pytest.fixture
def bad_close(desk):
    """A's close of 5 January is 100 times too high, and the desk is waiting for a correction."""
    prices = PRICES["A"].copy()
    prices.loc["2024-01-05", ["high", "close"]] *= 100
    desk.add_instrument("A", prices)
    desk.run_once(5)
    desk.run_once(6)
    assert (desk.get_days("days")[-1], desk.get_active_alert_kinds()) == (4, ["suspect-bar"])
    return prices.close["2024-01-05"]


@pytest.mark.parametrize("options", ["--accept", "--reject", "--close 99.5 --open 99"])
def test_correction_applies_to_pending_day(desk, submit_command, bad_close, options):
    submit_command(6, f"correct A 2024-01-05 {options}")
    desk.run_once(6, 13)
    assert desk.get_days("days")[-1] == 5
    bar = desk.get_rows("bars", "instrument == 'A' and date > '2024-01-04'", "open", "close")
    expected = {"--accept": [(PRICES["A"].open["2024-01-05"], bad_close)], "--reject": []}
    assert bar == expected.get(options, [(99, 99.5)])
    assert desk.get_rows("suspects", "instrument == 'A'", "close")[0] == (bad_close,)
    desk.run_once(9)
    # After an accepted close, the old level is the suspect one.
    assert desk.get_active_alert_kinds() == (["suspect-bar"] if options == "--accept" else [])
    assert desk["revisions"].empty and desk.is_verified()


def test_correction_of_processed_day_rewrites_nothing(desk, submit_command):
    prices = PRICES["A"].copy()
    prices.loc["2024-01-05":] *= 100
    desk.add_instrument("A", prices)
    desk.run_once(9)
    before = read_exports(desk.state)
    assert "stays so" in submit_command(9, "correct A 2024-01-05 --accept")
    desk.run_once(11)
    # An open order gets its outcome later.
    before["orders"] = re.sub(r"(?m)^.*,open,0\n", "", before["orders"])
    assert all(text.startswith(before[name]) for name, text in read_exports(desk.state).items())
    assert desk.get_days("bars", "instrument == 'A' and date >= '2024-01-04'") == [4, 9, 10]
    assert desk.get_alerts("suspect") == [(5, "suspect-bar"), (9, "suspect-bar-cleared")]
    assert desk.is_verified()


def test_invalid_command_is_refused_and_not_stored(desk, submit_command, bad_close):
    for command, reason in [
        ("halt --book c", "unknown book 'c'"),
        ("resume", "no book is halted"),
        ("correct A 2024-01-05", "exactly one of"),
        ("correct A 2024-01-05 --accept --reject", "exactly one of"),
        ("correct A 2024-01-05 --close -1", "not a price"),
        ("correct A 2024-01-05 --close nan", "not a price"),
        ("correct A 2024-01-04 --reject", "no withheld bar"),
        ("correct Z 2024-01-05 --reject", "unknown instrument"),
        ("halt --state nowhere", "no ledger"),
    ]:
        assert reason in submit_command(6, command, expected_code=2)
    assert desk["commands"].empty
    submit_command(6, "replay --from paperdesk-state --state again")
    assert "holds a replay" in submit_command(6, "halt --state again", expected_code=2)
