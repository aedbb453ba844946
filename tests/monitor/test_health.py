"""The health of a live desk, as `status`, the dashboard, `/healthz` and `/metrics` report it."""

import json
import signal
import subprocess
from contextlib import contextmanager

import pytest

from paperdesk.config.loading import load_config
from paperdesk.daemon.startup import open_supervised_service
from paperdesk.errors import InputError
from paperdesk.monitor.health import get_health
from paperdesk.monitor.liveness import read_daemon_state
from paperdesk.monitor.status import get_status
from tests.helpers import PAPERDESK_COMMAND, wait_until
from tests.live_desk import PRICES
from tests.monitor.helpers import create_reader, fetch_url, serve_dashboard


@contextmanager
def start_daemon(desk, once=False):
    """Yield a function that runs a supervised cycle on a day of January, by default at 00:30."""

    def run_cycle_at(day, *time):
        desk.save_config()
        desk.set_clock(day, *time or (0, 30))
        service.run_cycle()

    desk.config["dashboard"] = {"enabled": False}
    desk.set_clock(2)
    config = load_config(desk.save_config())
    with open_supervised_service(config, desk.state, lambda: desk.now, "local", once) as service:
        yield run_cycle_at


def read_health(desk):
    with create_reader(desk.state, desk.now.isoformat()).open_snapshot() as snapshot:
        return get_health(snapshot)


def get_failing_stages(desk):
    return {stage.name: stage.detail for stage in read_health(desk).stages if not stage.is_ok}


def assert_health_everywhere(desk, expected_status, expected_description, is_trading):
    with create_reader(desk.state, desk.now.isoformat()).open_snapshot() as snapshot:
        status = get_status(snapshot)
    assert (status.health, status.health_description) == (expected_status, expected_description)
    with serve_dashboard(desk.state, desk.now.isoformat()) as url:
        status_code, body = fetch_url(f"{url}healthz")
        assert (status_code, json.loads(body)["status"]) == (200 if is_trading else 503, expected_status)
        assert f"paperdesk_trading {is_trading:d}.0" in fetch_url(f"{url}metrics")[1]
        assert f">{expected_description or 'Up to date'}" in fetch_url(f"{url}health")[1]


def test_stopped_daemon_is_not_running_but_single_run_is_healthy(desk):
    with start_daemon(desk) as run_cycle_at:
        run_cycle_at(2)
        assert_health_everywhere(desk, "ok", "", is_trading=True)
    assert_health_everywhere(desk, "stopped", "Not running", is_trading=False)
    assert get_failing_stages(desk)["Scheduler"].startswith("Not running")
    with start_daemon(desk, once=True) as run_cycle_at:
        run_cycle_at(3)
    assert read_health(desk).status == "ok"


def test_hangup_reloads_configuration_and_kill_reads_as_not_running(desk, cli):
    desk.config |= {"dashboard": {"enabled": False}, "daemon": {"retry_minutes": 1440}}
    desk.config["start"] = "2024-02-27"
    command = [*PAPERDESK_COMMAND, "run", "-c", desk.save_config()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon:
        try:
            assert any("sleeping" in line for line in daemon.stderr)
            assert read_daemon_state(desk.state) == "running"
            desk.books["b"]["fee_bps"] = 0
            desk.save_config()
            daemon.send_signal(signal.SIGHUP)
            wait_until(lambda: desk.get_alerts("config-changed") or daemon.poll())
            assert daemon.poll() is None
        finally:
            daemon.kill()
    exit_code, output, _ = cli("status", "-c", "paperdesk.toml")
    assert exit_code == 1 and "Not running" in output


def test_desk_healthy_after_catch_up_with_miss_in_history(desk):
    with start_daemon(desk) as run_cycle_at:
        run_cycle_at(2)
        desk.set_clock(6, 20)
        assert_health_everywhere(desk, "behind", "Behind: 2024-01-02 is overdue", is_trading=False)
        assert set(get_failing_stages(desk)) == {"Scheduler", "Data"}
        run_cycle_at(6, 20)
        assert read_health(desk).status == "ok"
    (message,) = desk["alerts"].query("kind == 'missed-day'").message
    assert message == "2024-01-02 to 2024-01-05 was missed, and caught up at 2024-01-06T20:00:00Z"


def test_desk_waiting_for_overdue_bar_blames_data_only(desk):
    desk.add_instrument("B", PRICES["B"][:"2024-01-01"])
    with start_daemon(desk) as run_cycle_at:
        run_cycle_at(2)
        run_cycle_at(3, 14)
        assert read_health(desk).status == "behind"
        assert list(get_failing_stages(desk)) == ["Data"] and "B" in get_failing_stages(desk)["Data"]


def test_new_strategy_failure_replaces_reason_and_sends_message(desk, webhook):
    desk.config["alerts"] = {"digest": False}
    desk.add_user_strategy("1 / 0 if day < 3 else {}['price']")
    with start_daemon(desk) as run_cycle_at:
        for day in range(2, 6):
            run_cycle_at(day)
        assert_health_everywhere(desk, "degraded", "Degraded: Strategies", is_trading=True)
        detail = get_failing_stages(desk)["Strategies"]
    assert "KeyError" in detail and "ZeroDivisionError" not in detail
    messages = "".join(webhook.pop_messages())
    assert (messages.count("ZeroDivisionError"), messages.count("KeyError")) == (1, 1)


def test_new_cycle_failure_replaces_reason_and_sends_message(desk, webhook):
    with start_daemon(desk) as run_cycle_at:
        run_cycle_at(2)
        for name in "AB":
            (desk.directory / f"{name}.csv").unlink()
            for hour in (1, 2):
                with pytest.raises(InputError):
                    run_cycle_at(3, hour)
            desk.add_instrument(name)
        assert_health_everywhere(
            desk, "failing", "Failing: the last cycle did not complete", is_trading=False
        )
        detail = get_failing_stages(desk)["Scheduler"]
    assert "B.csv" in detail and "A.csv" not in detail
    assert "".join(webhook.pop_messages()).count("a cycle failed") == 2
