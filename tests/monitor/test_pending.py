"""Pending commands and configuration changes, and `explain` for a book without results."""

import os
from datetime import datetime

import pytest

from paperdesk.config.loading import load_config
from paperdesk.daemon import commands
from paperdesk.daemon.startup import open_supervised_service
from paperdesk.monitor.status import list_pending_changes
from tests.helpers import generate_bars, run_cycle, write_config, write_instrument
from tests.monitor.helpers import build_coin_config, create_reader, fetch_url, serve_dashboard

HOLD_STRATEGY_SOURCE = (
    "from paperdesk import Strategy\nclass Hold(Strategy):\n    def decide(self, view): return None\n"
)


def read_pending_changes(state):
    with create_reader(state).open_snapshot() as snapshot:
        return list_pending_changes(snapshot)


def test_halt_and_resume_pending_until_day_is_processed(tmp_path, cli):
    config, state = build_coin_config(tmp_path), tmp_path / "state"
    run_cycle(config, state, now="2024-01-10T01:00Z")
    commands.submit_halt(state, "b", True, datetime.fromisoformat("2024-01-10T09:00Z"))
    line = "book b closes every position and halts at the first decision after 2024-01-10T09:00:00Z"
    assert f"Pending: {line}" in " ".join(cli("status", "--state", state)[1].split())
    with serve_dashboard(state) as url:
        assert f"Pending: {line}" in fetch_url(url)[1]

    run_cycle(config, state, now="2024-01-10T10:00Z")
    assert read_pending_changes(state) == ["book b closes every position and halts on 2024-01-10"]
    run_cycle(config, state, now="2024-01-11T01:00Z")
    assert read_pending_changes(state) == []
    commands.submit_resume(state, None, datetime.fromisoformat("2024-01-11T09:00Z"))
    assert read_pending_changes(state) == [
        "every book resumes at the first decision after 2024-01-11T09:00:00Z"
    ]


def test_config_change_pending_until_effective_or_reverted(tmp_path):
    config, state = build_coin_config(tmp_path), tmp_path / "state"
    run_cycle(config, state, now="2024-01-10T01:00Z")
    run_cycle(config | {"cash_rate": 2}, state, now="2024-01-10T09:00Z")
    assert read_pending_changes(state) == [
        "cash_rate changed at 2024-01-10T09:00:00Z, for the decisions from 2024-01-10 on"
    ]
    run_cycle(config, state, now="2024-01-10T10:00Z")
    assert read_pending_changes(state) == []
    run_cycle(config | {"cash_rate": 3}, state, now="2024-01-10T11:00Z")
    run_cycle(config | {"cash_rate": 3}, state, now="2024-01-11T01:00Z")
    assert read_pending_changes(state) == []


@pytest.mark.parametrize("name", ["paperdesk.toml", "hold.py"])
def test_file_edit_pending_until_next_cycle(tmp_path, cli, name):
    def run_cycle_at(now):
        with open_supervised_service(
            load_config(tmp_path / "paperdesk.toml"),
            tmp_path / "paperdesk-state",
            create_reader(None, now).clock,
            "local",
            True,
        ) as service:
            service.run_cycle()

    def set_modification_time(file, timestamp):
        os.utime(file, (datetime.fromisoformat(timestamp).timestamp(),) * 2)

    (tmp_path / "hold.py").write_text(HOLD_STRATEGY_SOURCE)
    write_config(tmp_path, build_coin_config(tmp_path) | {"books": {"b": {"strategy": "hold.py:Hold"}}})
    for file in ("paperdesk.toml", "hold.py"):
        set_modification_time(file, "2024-01-01T00:00Z")
    run_cycle_at("2024-01-10T01:00Z")
    assert "Pending" not in cli("status")[1]
    set_modification_time(name, "2024-01-10T09:00Z")
    assert f"Pending: {name} was edited after the last cycle" in cli("status")[1]
    assert "Pending" not in cli("status", "--state", "paperdesk-state")[1]
    run_cycle_at("2024-01-10T10:00Z")
    assert "Pending" not in cli("status")[1]


def test_explain_gives_reason_for_missing_book(tmp_path, cli):
    config, state = build_coin_config(tmp_path), tmp_path / "state"
    config["instruments"]["FUND"] = write_instrument(
        tmp_path, "FUND", generate_bars(1, "2023-12-01", "2024-03-31")
    )
    coin, fund = ({"strategy": "equal-weight", "instruments": [name]} for name in ("COIN", "FUND"))
    run_cycle(config | {"books": {"old": coin, "fund": fund}}, state, now="2024-01-10T01:00Z")
    for now in ("2024-01-10T09:00Z", "2024-01-20T01:00Z"):
        run_cycle(config | {"books": {"new": coin, "fund": fund}}, state, now=now)
    assert "Book old (equal-weight), removed" in cli("explain", "2024-01-10", "--state", state)[1]
    for arguments, reason in {
        "2024-01-18 --book old": "the book had been removed, and its last day was 2024-01-17",
        "2024-01-05 --book new": "it was added later",
        "2024-01-06 --book fund": "none of its instruments had a bar",
        "2024-01-05 COIN --book fund": "COIN was not one of its instruments",
    }.items():
        assert cli("explain", *arguments.split(), "--state", state)[1].endswith(f"none; {reason}.\n")
