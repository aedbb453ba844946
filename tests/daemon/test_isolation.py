"""Truncated, oversized and extreme configurations, which must neither trade nor stop a desk."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from paperdesk.adapters.base import RateLimitError
from paperdesk.config.loading import load_config
from paperdesk.config.settings import Settings, StoredSettings
from paperdesk.daemon import scheduler
from paperdesk.daemon.service import NextCycle, open_service
from paperdesk.errors import InputError


def run_saved_files(desk, day, *time):
    desk.set_clock(day, *time)
    config = load_config(desk.directory / "paperdesk.toml")
    with open_service(config, desk.state, lambda: desk.now, "local") as service:
        service.run_cycle()


@pytest.mark.parametrize(
    ("file_name", "lost_text"),
    [
        ("paperdesk.toml", "[books.last]"),
        ("paperdesk.toml", "rebalance_every"),
        ("paperdesk.toml", "99\n"),
        ("own.py", "        return"),
    ],
)
def test_truncated_file_changes_no_decision(desk, file_name, lost_text):
    desk.add_user_strategy()
    desk.books["last"] = {"strategy": "equal-weight", "rebalance_every": 199}
    desk.run_once(3)
    path = desk.directory / file_name
    text = path.read_text()
    path.write_text(text[: text.rindex(lost_text)])
    run_saved_files(desk, 4, 0, 30)
    run_saved_files(desk, 4, 0, 45)
    path.write_text(text)
    run_saved_files(desk, 6, 0, 30)
    assert desk.get_alerts("config") == [(4, "config-held"), (6, "config-held-cleared")]
    assert len(desk["configs"]) == 1 and desk.get_days("fills", "book == 'last'") == [2]
    assert desk.get_days("targets", "book == 'own'") == [1, 2, 3, 4, 5]


def test_running_daemon_applies_removal_that_persists(desk):
    desk.add_book("last")
    desk.set_clock(3)
    with desk.start_daemon() as run_cycle_at:
        run_cycle_at(3)
        del desk.books["last"]
        for day in (4, 5, 6):
            desk.books["b"]["fee_bps"] = day
            run_cycle_at(day)
    assert desk.get_days("targets", "book == 'last'") == [1, 2, 3]
    assert desk.get_days("fills", "reason == 'removed'") == [5]
    assert desk.get_active_alert_kinds() == [] and desk.is_verified()


OVERSIZED_SUFFIXES = {
    "array": ("a = " + "[" * 2000 + "]" * 2000, "nested more than 32 levels"),
    "short array": ("a = " + "[" * 40 + "]" * 40, "nested more than 32 levels"),
    "key": (".".join("a" * 5000) + " = 1", "nested more than 32 levels"),
    "header": ("[" + ".".join(['"a"'] * 300) + "]", "nested more than 32 levels"),
    "decimal": ("a = " + "9" * 5000, "64 bits"),
    "hexadecimal": ("a = 0x" + "f" * 5000, "64 bits"),
    "NUL": ('[instruments.C]\nkind = "crypto"\nsource = "file:C\\u0000.csv"', "C.source: contains a NUL"),
    "length": ("#" * 1_000_000, "limit of 1,000,000 characters"),
    "cooldown": (f"cooldown = {2**63 - 1}", "cooldown: should be at most 1,000,000"),
}


def test_oversized_configurations_refused_while_daemon_trades(desk):
    path = desk.save_config()
    text = path.read_text()
    desk.set_clock(2, 0, 30)
    with open_service(load_config(path), desk.state, lambda: desk.now, "local") as service:
        service.run_cycle()
        for day, (suffix, expected_reason) in enumerate(OVERSIZED_SUFFIXES.values(), 3):
            path.write_text(f"{text}{suffix}\n")
            with pytest.raises(InputError, match=expected_reason):
                load_config(path)
            desk.set_clock(day, 0, 30)
            service.run_cycle()
            assert expected_reason in desk["alerts"].query("kind == 'config-refused'").message.iloc[-1]
    assert desk.get_days("targets") == list(range(1, len(OVERSIZED_SUFFIXES) + 2))


def test_deeply_nested_note_fails_only_one_book(desk):
    desk.add_user_strategy("for _ in range(100): view.notes['leader'] = [view.notes.get('leader')]")
    desk.run_once(4)
    assert "more than 100 levels" in desk["alerts"].query("kind == 'strategy-failed'").message.iloc[0]
    assert desk.get_days("targets", "book == 'b'") == [1, 2, 3]


def test_book_at_upper_bounds_trades_and_verifies(desk):
    risk = {
        "cooldown": 10**6,
        "max_drawdown": 1e-9,
        "regime_window": 10**6,
        "max_weight": 1e12,
        "max_gross": 1e12,
    }
    desk.add_book("stopped", risk=risk, rebalance_every=10**6)
    desk.add_book("slow", "inverse-volatility", params={"lookback": 10**6})
    desk.add_instrument("C")
    desk.instruments["C"]["lot"] = 1e12
    desk.run_once(10)
    desk.run_once(20)
    assert "drawdown" in desk.get_active_alert_kinds()
    assert desk.get_days("equity", "book == 'b'")[-1] == 19 and desk.is_verified()


def test_stored_value_beyond_bound_is_clamped(desk):
    desk.books["b"]["risk"] = {"cooldown": 10**20}
    assert StoredSettings.from_table(desk.config, "").books["b"].risk.cooldown == 10**6
    with pytest.raises(InputError, match="at most 1,000,000"):
        Settings.from_table(desk.config, "")


@pytest.mark.parametrize(
    ("error", "has_ledger", "expected_minutes"),
    [(OverflowError(), True, [15, 15, 15, 15]), (RateLimitError("HTTP 429"), False, [15, 30, 60, 60])],
)
def test_scheduler_retries_failed_cycle(monkeypatch, error, has_ledger, expected_minutes):
    now = datetime(2024, 1, 2, tzinfo=UTC)
    delays = []

    def run_cycle(until, progress):
        if len(delays) < 4:
            raise error
        return NextCycle(until + 1, now)

    monkeypatch.setattr(scheduler, "_sleep_until", lambda due_time, *_: delays.append(due_time - now))
    service = SimpleNamespace(
        validate_end_day=lambda until: None,
        clock=lambda: now,
        run_cycle=run_cycle,
        has_ledger=has_ledger,
        retry_interval=timedelta(minutes=15),
    )
    scheduler.run_scheduler(service, 0)
    assert delays == [timedelta(minutes=minutes) for minutes in expected_minutes]
