"""The daemon's and a worker's sides of the job streams on a real Redis server."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest

from paperdesk.bus import streams
from paperdesk.bus.jobs import BusError, FitTask, Job, JobResult, WorkerError
from paperdesk.bus.redis import RedisBus
from paperdesk.bus.server import connect_redis
from paperdesk.bus.worker import Worker
from paperdesk.config.settings import DaemonSettings
from paperdesk.errors import PaperdeskError

JOBS = [Job("forest", "{}", [f"history{index}"], FitTask(0)) for index in range(8)]
BLOBS = {f"history{index}": bytes([index]) * 1_000_000 for index in range(8)}


@pytest.fixture
def client(redis_server):
    with closing(connect_redis(redis_server.url)) as client:
        streams.ensure_group(client, streams.get_bars_key(), streams.WORKER_GROUP)
        yield client


@pytest.fixture
def bus(redis_server):
    with closing(RedisBus(redis_server.url, "desk", DaemonSettings(workers=0))) as bus:
        yield bus


def append_job(client, desk_id="desk"):
    fields = streams.encode_request(streams.JobRequest(desk_id, JOBS[0], 1, BLOBS))
    return client.xadd(streams.get_bars_key(), fields)


def create_stalled_worker(client, started_jobs):
    """Return a worker that appends its jobs to `started_jobs` and never finishes them."""
    executor = SimpleNamespace(capacity=2, submit_job=lambda job, *_: started_jobs.append(job) or Future())
    return Worker(client, executor)


@contextmanager
def run_echo_worker(client):
    """Run a worker that returns a job's first byte as weights. Yield the length of `bars` at each job."""
    stream_lengths = []
    is_stopped = False

    def submit_job(job, blobs, timeout_seconds):
        stream_lengths.append(client.xlen(streams.get_bars_key()))
        future = Future()
        future.set_result(JobResult(job.id, "succeeded", weights=blobs[job.histories[0]][:1]))
        return future

    def poll_until_stopped():
        worker = Worker(client, SimpleNamespace(capacity=1, submit_job=submit_job))
        while not is_stopped:
            worker.poll_jobs()

    with ThreadPoolExecutor(1) as executor:
        executor.submit(poll_until_stopped)
        try:
            yield stream_lengths
        finally:
            is_stopped = True


@pytest.mark.parametrize(("limit", "value"), [("MAX_PENDING_JOBS", 2), ("MAX_PENDING_BYTES", 1_500_000)])
def test_entries_carry_job_data_and_pending_entries_are_limited(bus, client, monkeypatch, limit, value):
    monkeypatch.setattr(f"paperdesk.bus.redis.{limit}", value)
    with run_echo_worker(client) as stream_lengths:
        results = {result.job: result.weights for result in bus.run_jobs(JOBS, BLOBS)}
    assert results == {job.id: bytes([index]) for index, job in enumerate(JOBS)}
    assert max(stream_lengths) <= 2
    assert client.xlen(streams.get_bars_key()) == client.xlen(streams.get_signals_key("desk")) == 0


def test_result_of_earlier_call_is_ignored(bus, client):
    streams.ensure_group(client, streams.get_signals_key("desk"), streams.DAEMON_GROUP)
    streams.append_result(client, "desk", b"1-0", JobResult(JOBS[0].id, "crashed"))
    with run_echo_worker(client):
        assert [result.outcome for result in bus.run_jobs(JOBS[:1], BLOBS)] == ["succeeded"]


def test_worker_of_other_version_takes_no_job_and_is_named_in_error(bus, client, monkeypatch):
    started_jobs = []
    append_job(client)
    with monkeypatch.context() as patch:
        patch.setattr(streams, "get_source_hash", lambda: "other")
        streams.ensure_group(client, streams.get_bars_key(), streams.WORKER_GROUP)
        create_stalled_worker(client, started_jobs).poll_jobs()
    assert started_jobs == []
    monkeypatch.setattr(streams, "LEASE_SECONDS", 0)
    with pytest.raises(PaperdeskError, match=r"another version of paperdesk \(source hash other\)"):
        list(bus.run_jobs(JOBS[:1], BLOBS))


def test_timeout_without_workers_names_stream_and_removes_jobs(bus, client, monkeypatch):
    monkeypatch.setattr(streams, "LEASE_SECONDS", 0)
    monkeypatch.setattr("paperdesk.bus.redis.WORKER_TIMEOUT_SECONDS", 0)
    with pytest.raises(WorkerError, match=f"no worker polled stream {streams.get_bars_key()}"):
        list(bus.run_jobs(JOBS, BLOBS))
    assert client.xlen(streams.get_bars_key()) == 0


def test_out_of_memory_server_is_reported_and_left_without_jobs(bus, client):
    client.config_set("maxmemory", 4_000_000)
    with pytest.raises(BusError, match=r"^Redis failed: command not allowed when used memory"):
        list(bus.run_jobs(JOBS, BLOBS))
    assert client.xlen(streams.get_bars_key()) == 0


def test_restarted_daemon_removes_stale_jobs_of_same_desk_only(redis_server, client):
    entry_ids = [append_job(client, desk_id) for desk_id in ("desk", "other", "desk")]
    RedisBus(redis_server.url, "desk", DaemonSettings(workers=0)).close()
    assert [entry_id for entry_id, _ in client.xrange(streams.get_bars_key())] == [entry_ids[1]]


def test_worker_does_not_restart_running_job_after_lease_expires(client):
    entry_id = append_job(client)
    started_jobs = []
    worker = create_stalled_worker(client, started_jobs)
    worker.poll_jobs()
    client.xclaim(streams.get_bars_key(), streams.WORKER_GROUP, "suspended", 0, [entry_id], idle=60_000)
    worker.poll_jobs()
    assert started_jobs == [JOBS[0]]
