"""Regression tests for bugs reported in other trading systems, where no other test has the trigger."""

import json
import threading
from datetime import UTC, datetime, timedelta
from functools import partialmethod
from types import SimpleNamespace

from apscheduler.schedulers.background import BackgroundScheduler

from paperdesk.daemon.scheduler import run_scheduler
from paperdesk.engine.verify import verify_ledger
from tests.helpers import (
    build_fixed_weight_config,
    generate_bars,
    read_table,
    run_cycle,
    select_rows,
    write_instrument,
)
from tests.live_desk import LiveDesk

FLIP = """\
from paperdesk import Strategy

class Flip(Strategy):
    def decide(self, view):
        return {"2024-01-02": {"A": 0.1}, "2024-01-03": {"A": -0.1}}.get(str(view.prices.index[-1].date()))
"""


def test_position_reversal_fill_is_stored_once_and_survives_restart(tmp_path):
    (tmp_path / "flip.py").write_text(FLIP)
    flat = generate_bars(0, "2024-01-02", "2024-01-09")[["close"]].assign(close=100)
    instruments = {"A": write_instrument(tmp_path, "A", flat, borrow_rate=0)}
    config = build_fixed_weight_config(
        instruments, {}, rebalance_every=1, strategy=f"{tmp_path}/flip.py:Flip", params={}, cash=1000
    )
    for until in ("2024-01-03", "2024-01-04", "2024-01-04", "2024-01-05"):
        run_cycle(config, tmp_path / "state", until)
    assert select_rows(read_table(tmp_path / "state", "fills"), "quantity") == [(1,), (-2,)]
    assert select_rows(read_table(tmp_path / "state", "positions"), "quantity") == [(1,), (-1,), (-1,)]
    assert verify_ledger(tmp_path / "state").startswith("verified")


def test_strategy_history_ends_on_decision_day(tmp_path):
    desk = LiveDesk(tmp_path)
    desk.add_user_strategy(
        "view.notes['last'] = max(view.prices.index.max(), view.bars['A'].index.max()).day"
    )
    desk.run_once(9)
    assert [json.loads(body)["last"] for body in desk["notes"].body] == list(range(1, 9))


def test_late_scheduler_tick_is_not_skipped(monkeypatch):
    late = partialmethod(BackgroundScheduler.add_job, next_run_time=datetime.now(UTC) - timedelta(seconds=2))
    monkeypatch.setattr(BackgroundScheduler, "add_job", late)
    main_thread, ticked = threading.current_thread(), threading.Event()

    def read_clock():
        if threading.current_thread() is not main_thread:
            ticked.set()
        return datetime.now(UTC)

    def run_last_cycle(until, progress):
        ticked.wait(20)
        return SimpleNamespace(day=until + 1)

    run_scheduler(
        SimpleNamespace(validate_end_day=lambda until: None, clock=read_clock, run_cycle=run_last_cycle),
        0,
        tick_seconds=3600,
    )
    assert ticked.is_set()
