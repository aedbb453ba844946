"""A daemon, its workers, Redis and the manual's `events` consumer as real processes."""

import subprocess
from contextlib import ExitStack, closing

import psutil
import pytest

import paperdesk
from paperdesk.bus import streams
from paperdesk.bus.server import connect_redis
from tests.bus.consumer import DocumentedConsumer, read_expected_lines
from tests.helpers import (
    PAPERDESK_COMMAND,
    SMALL_SIGNALS,
    generate_bars,
    read_alert_rows,
    read_exports,
    wait_until,
    write_config,
    write_instrument,
)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """Return a configuration that needs workers, and the exports of an undisturbed replay."""
    directory = tmp_path_factory.mktemp("reference")
    bars = generate_bars(0, "2018-01-01", "2021-02-26", drift=0.001)
    config = {
        "start": "2020-11-02",
        "instruments": {"A": write_instrument(directory, "A", bars)},
        "books": {"b": {"strategy": "trees", "rebalance_every": 1, "risk": {"max_weight": 0.5}}},
        "signals": SMALL_SIGNALS,
    }
    paperdesk.replay(config, state=directory / "state")
    return config, read_exports(directory / "state")


@pytest.fixture
def start_command(tmp_path):
    """Yield a function that starts a command on the test's configuration. It is terminated afterwards."""
    with ExitStack() as stack:

        def start_process(*arguments):
            command = [*PAPERDESK_COMMAND, *map(str, arguments), "-c", str(tmp_path / "paperdesk.toml")]
            process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path))
            stack.callback(process.terminate)
            return process

        yield start_process


def find_busy_worker(daemon):
    """Return a worker of `daemon` that has started a fitting process, once there are two workers."""
    try:
        children = psutil.Process(daemon.pid).children()
        workers = [child for child in children if "paperdesk.bus.worker" in child.cmdline()]
        for worker in workers:
            if len(workers) == 2 and any(
                "LokyProcess" in " ".join(child.cmdline()) for child in worker.children()
            ):
                return worker
    except psutil.NoSuchProcess:
        return None


def test_killing_one_of_two_workers_changes_no_result_and_consumer_sees_every_fill(
    reference, tmp_path, start_command, empty_cache, redis_executable
):
    config, expected_exports = reference
    empty_cache()
    write_config(tmp_path, config | {"daemon": {"workers": 2}})
    state = tmp_path / "state"
    with closing(DocumentedConsumer(state, tmp_path / "fills.txt")) as consumer:
        daemon = start_command("run", "--once", "--state", state)
        wait_until(lambda: find_busy_worker(daemon)).kill()
        assert daemon.wait(300) == 0
        expected_lines = read_expected_lines(state)
        assert len(expected_lines) > 5
        assert consumer.read_lines() == expected_lines
    assert read_exports(state) == expected_exports
    assert ("dead-worker",) in read_alert_rows(state, "kind")
    assert not (state / "events.json").exists()


def test_separate_worker_needs_only_url_and_claims_expired_job(
    reference, tmp_path, start_command, empty_cache, redis_server, monkeypatch
):
    config, expected_exports = reference
    empty_cache()
    monkeypatch.setenv("PAPERDESK_REDIS_URL", redis_server.url)
    write_config(tmp_path, config | {"daemon": {"workers": 0}})
    state = tmp_path / "state"
    daemon = start_command("run", "--once", "--state", state)
    with closing(connect_redis(redis_server.url)) as client:
        bars_key = streams.get_bars_key()
        wait_until(lambda: client.xlen(bars_key))
        ((entry_id, _),) = streams.read_new_entries(client, bars_key, streams.WORKER_GROUP, "dead", 1, None)
        client.xclaim(bars_key, streams.WORKER_GROUP, "dead", 0, [entry_id], idle=60_000)
        worker = start_command("worker")
        assert daemon.wait(300) == 0
        assert sorted(key.rpartition(b":")[2] for key in client.scan_iter(_type="stream")) == [
            b"bars",
            b"events",
        ]
        assert client.xlen(bars_key) == 0
    worker.terminate()
    assert worker.wait(60) == 0
    assert read_exports(state) == expected_exports
    # A configured server keeps the stream after the daemon has exited.
    with closing(DocumentedConsumer(state, tmp_path / "fills.txt")) as consumer:
        expected_lines = read_expected_lines(state)
        wait_until(lambda: consumer.read_lines() == expected_lines)
