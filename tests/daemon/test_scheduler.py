import threading
import time
from datetime import UTC, datetime, timedelta
from itertools import count
from types import SimpleNamespace
from typing import override

import pytest

from paperdesk.config.loading import load_config
from paperdesk.daemon.scheduler import run_scheduler
from paperdesk.daemon.service import NextCycle, open_service
from paperdesk.errors import SourceUnavailableError
from paperdesk.ingest.fetch import Fetcher
from paperdesk.market.calendar import Span, TradingHours, format_days, to_day
from tests.helpers import generate_bars, read_table, wait_until, write_instrument

NEW_YORK = TradingHours(calendar="XNYS")


def test_scheduler_wakes_after_each_close_and_catches_up_after_outage(tmp_path, monkeypatch):
    coin = write_instrument(
        tmp_path, "COIN", generate_bars(0, "2024-01-01", "2024-01-31", weekends=True), "crypto"
    )
    config = {"start": "2024-01-01", "instruments": {"C": coin}, "books": {"b": {"strategy": "equal-weight"}}}
    clock_reads = count()
    fetch_calls = count()
    fetch_bars = Fetcher.fetch_bars

    def fetch_with_outage(*arguments):
        if 2 <= next(fetch_calls) < 14:
            raise SourceUnavailableError("no answer")
        return fetch_bars(*arguments)

    def read_clock():
        return datetime(2024, 1, 2, 1, tzinfo=UTC) + timedelta(hours=2 * next(clock_reads))

    monkeypatch.setattr(Fetcher, "fetch_bars", fetch_with_outage)
    with open_service(load_config(config), tmp_path / "state", read_clock, "local") as service:
        run_scheduler(service, to_day("2024-01-12"), tick_seconds=0.02)
    days = read_table(tmp_path / "state", "days")
    assert days.date.dt.day.tolist() == list(range(1, 13))
    assert set(days.label) == {"live", "caught-up"}
    assert (days.decided_at > (days.date + timedelta(days=1)).astype(str)).all()


@pytest.mark.parametrize(("date", "hour"), [("2024-03-08", 21), ("2024-03-11", 20), ("2041-07-01", 20)])
def test_close_time_follows_daylight_saving_in_any_year(date, hour):
    close = datetime.fromisoformat(f"{date}T{hour}:00Z")
    assert NEW_YORK.get_close_time(to_day(date)) == close
    assert (
        NEW_YORK.get_last_closed_day(close)
        == NEW_YORK.get_last_closed_day(close - timedelta(seconds=1)) + 1
        == to_day(date)
    )


def test_no_bar_expected_on_holiday():
    assert format_days(NEW_YORK.get_sessions(Span(to_day("2023-12-29"), to_day("2024-01-02")))) == [
        "2023-12-29",
        "2024-01-02",
    ]


def test_no_session_before_first_calendar_year():
    span = Span(to_day("1990-01-01"), to_day("1997-01-06"))
    assert format_days(TradingHours(calendar="XTKS").get_sessions(span)) == ["1997-01-06"]


@pytest.mark.parametrize("days", [-1, 20_000], ids=["backward one day", "forward from 1970"])
def test_scheduler_wakes_after_system_clock_step(monkeypatch, days):
    shift, cycles = timedelta(), []

    class ShiftedDatetime(datetime):
        @classmethod
        @override
        def now(cls, tz=None):
            return datetime.now(tz) + shift

    def run_cycle(until, progress):
        cycles.append(
            NextCycle(len(cycles), ShiftedDatetime.now(UTC) + timedelta(seconds=1 if days < 0 else 3600))
        )
        return cycles[-1]

    monkeypatch.setattr("apscheduler.schedulers.base.datetime", ShiftedDatetime)
    service = SimpleNamespace(
        validate_end_day=lambda until: None, clock=lambda: ShiftedDatetime.now(UTC), run_cycle=run_cycle
    )
    scheduler_thread = threading.Thread(
        target=run_scheduler, args=[service, 0], kwargs={"tick_seconds": 0.05}, daemon=True
    )
    scheduler_thread.start()
    wait_until(lambda: cycles)
    time.sleep(0.2)
    shift = timedelta(days=days)
    scheduler_thread.join(10)
    assert len(cycles) == 2
