"""Signals, crashes and recovery, with real processes and a real Redis server."""

import json
import signal
import subprocess
import sys
from contextlib import closing, suppress
from typing import NamedTuple

import psutil
import pytest

import paperdesk as api
from paperdesk.bus.redis import RedisBus
from paperdesk.bus.server import connect_redis
from paperdesk.ledger.database import Ledger
from paperdesk.market.calendar import to_day
from paperdesk.processes import lock_directory
from tests.helpers import (
    PAPERDESK_COMMAND,
    SMALL_SIGNALS,
    read_alert_rows,
    read_exports,
    run_command,
    wait_until,
    write_config,
    write_event_market,
)
from tests.live_desk import LiveDesk

END = "2021-03-31"
STRATEGY = """
from paperdesk import Strategy

class Forest(Strategy):
    signals = ["up_probability"]

    def decide(self, view):
        return view.signals["up_probability"].iloc[-1].dropna() / 4
"""


class Reference(NamedTuple):
    config: dict
    exports: dict


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """Return a configuration that needs workers, and the exports of an uninterrupted run."""
    directory = tmp_path_factory.mktemp("desk")
    (directory / "forest.py").write_text(STRATEGY)
    books = {"b": {"strategy": f"{directory}/forest.py:Forest"}}
    config = {
        "start": "2020-06-01",
        "instruments": write_event_market(directory),
        "books": books,
        "signals": SMALL_SIGNALS,
    }
    api.replay(config, state=directory / "state")
    return Reference(config, read_exports(directory / "state"))


@pytest.fixture
def start_command(tmp_path):
    processes = []

    def start_process(*arguments):
        with (tmp_path / f"{arguments[0]}.log").open("a") as log:
            processes.append(
                psutil.Popen(
                    [*PAPERDESK_COMMAND, *arguments, "-c", "paperdesk.toml"],
                    cwd=tmp_path,
                    stderr=log,
                    stdout=subprocess.DEVNULL,
                )
            )
        return processes[-1]

    yield start_process
    for process in processes:
        if process.poll() is None:
            process.terminate()
        process.wait()


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def find_descendant(process, command_fragment):
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            command = " ".join(child.cmdline())
            if command_fragment in command and not command.startswith("/bin/sh"):
                return child


def is_fully_processed(state):
    if ledger := Ledger.open_if_exists(state):
        with ledger:
            return ledger.get_last_day("settled") == to_day(END)


def test_second_daemon_refused_and_sigterm_stops_all_processes(
    reference, tmp_path, start_command, empty_cache, redis_executable
):
    empty_cache()
    write_config(tmp_path, reference.config)
    daemon = start_command("run")
    wait_until(lambda: "sleeping" in (tmp_path / "run.log").read_text())
    second_daemon = run_command("run", "--once", cwd=tmp_path, check=False)
    assert (second_daemon.returncode, second_daemon.stderr) == (
        1,
        "paperdesk: another paperdesk is already running on paperdesk-state\n",
    )
    assert "verified" in run_command("verify", cwd=tmp_path).stdout

    assert find_descendant(daemon, "paperdesk.bus.worker") and find_descendant(daemon, "-server")
    children = daemon.children(recursive=True)
    daemon.terminate()
    assert daemon.wait(60) == 0
    wait_until(lambda: not any(map(is_running, children)))
    lines = [json.loads(line) for line in (tmp_path / "run.log").read_text().splitlines()]
    assert lines[-1]["event"] == "stopped"
    assert read_exports(tmp_path / "paperdesk-state") == reference.exports


@pytest.mark.parametrize(
    ("command_fragment", "expected_kinds"),
    [
        ("paperdesk.bus.worker", ["dead-worker", "dead-worker-cleared"]),
        ("LokyProcess", ["dead-worker", "dead-worker-cleared"]),
        ("-server", []),
    ],
)
def test_daemon_recovers_from_killed_child(
    reference, tmp_path, start_command, empty_cache, redis_executable, command_fragment, expected_kinds
):
    empty_cache()
    write_config(tmp_path, reference.config)
    daemon = start_command("run", "--once")
    wait_until(lambda: find_descendant(daemon, "LokyProcess"))
    children = daemon.children(recursive=True)
    find_descendant(daemon, command_fragment).kill()
    assert daemon.wait(300) == 0
    assert "retrying the span" in (tmp_path / "run.log").read_text()
    assert read_exports(tmp_path / "paperdesk-state") == reference.exports
    alert_kinds = [
        kind for (kind,) in read_alert_rows(tmp_path / "paperdesk-state", "kind") if "worker" in kind
    ]
    assert alert_kinds == expected_kinds
    wait_until(lambda: not any(map(is_running, children)))


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_daemon_stopped_during_fit_leaves_no_child_and_resumes_exactly(
    reference, tmp_path, start_command, empty_cache, redis_executable, signal_number
):
    empty_cache()
    write_config(tmp_path, reference.config)
    daemon = start_command("run")
    wait_until(lambda: find_descendant(daemon, "LokyProcess"))
    children = daemon.children(recursive=True)
    daemon.send_signal(signal_number)
    daemon.wait(60)
    wait_until(lambda: not any(map(is_running, children)))
    run_command("run", "--once", cwd=tmp_path)
    assert read_exports(tmp_path / "paperdesk-state") == reference.exports


def test_duplicate_jobs_and_redis_flush_leave_exports_unchanged(
    reference, tmp_path, redis_server, monkeypatch
):
    monkeypatch.setenv("PAPERDESK_REDIS_URL", f"{redis_server.url}?protocol=3")
    run_jobs, submitted_batches = RedisBus.run_jobs, []

    def run_jobs_twice(bus, jobs, blobs):
        submitted_batches.append(jobs)
        for result in run_jobs(bus, jobs * 2, blobs):
            if len(submitted_batches) % 3 == 0:
                client.flushall()
            yield result

    monkeypatch.setattr(RedisBus, "run_jobs", run_jobs_twice)
    with closing(connect_redis(redis_server.url)) as client:
        api.replay(reference.config, state=tmp_path / "state", span=30, bus="redis")
    assert len(submitted_batches) > 3
    assert read_exports(tmp_path / "state") == reference.exports


def test_missing_redis_server_falls_back_to_local_bus_with_one_warning(reference, tmp_path, cli, monkeypatch):
    monkeypatch.setattr("paperdesk.bus.factory.find_server", lambda: None)
    write_config(tmp_path, reference.config)
    code, _, stderr = cli("run", "--once")
    assert (code, stderr.count("install redis-server")) == (0, 1)
    assert is_fully_processed(tmp_path / "paperdesk-state")
    assert cli("replay", "--bus", "redis")[0] == 1


def test_user_file_shadowing_standard_module_not_imported_by_pool(tmp_path):
    (tmp_path / "signal.py").write_text("raise SystemExit('shadowed')")
    code = (
        "import os; from paperdesk.processes import create_process_pool;"
        "print(create_process_pool(1).submit(abs, -7).result(), 'PYTHONSAFEPATH' in os.environ)"
    )
    # As in the `paperdesk` command: the working directory is not on sys.path, and no flag says so.
    command = [sys.executable, "-c", f"import sys; del sys.path[0]; {code}"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("7 False\n", "")


def test_strategy_holding_gil_exits_with_killed_daemon(tmp_path, start_command):
    desk = LiveDesk(tmp_path)
    desk.add_user_strategy("open('started', 'w').close(); 10 ** 10 ** 10")
    desk.save_config()
    daemon = start_command("run", "--once")
    wait_until((tmp_path / "started").exists)
    children = daemon.children(recursive=True)
    try:
        daemon.kill()
        daemon.wait()
        with lock_directory(desk.state):
            wait_until(lambda: not any(map(is_running, children)), 20)
    finally:
        for child in filter(is_running, children):
            child.kill()
