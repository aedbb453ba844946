"""The daemon's side of the job streams: it appends jobs to `bars` and reads results from `signals`."""

import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import redis

from paperdesk.bus import streams
from paperdesk.bus.jobs import Blobs, BusError, Job, JobResult, WorkerError
from paperdesk.bus.server import PrivateServer, connect_redis, ensure_server
from paperdesk.config.loading import REDIS_URL_VARIABLE
from paperdesk.config.settings import DaemonSettings
from paperdesk.errors import PaperdeskError
from paperdesk.processes import ChildProcess

# The limits on one desk's entries in `bars`. The entry that crosses the size limit is still appended.
MAX_PENDING_JOBS = 256
MAX_PENDING_BYTES = 128 * 2**20
WORKER_TIMEOUT_SECONDS = 120
_POLL_MS = 500
# A killed daemon cannot delete its `signals` stream.
_SIGNALS_TTL_SECONDS = 86_400


@contextmanager
def _convert_redis_errors() -> Iterator[None]:
    try:
        yield
    except redis.RedisError as error:
        # For a pipeline, redis-py prefixes the message with the command, including its binary data.
        raise BusError(f"Redis failed: {str(error).rpartition(' caused error: ')[2]}") from error


class RedisBus:
    def __init__(self, server: str | PrivateServer, desk_id: str, settings: DaemonSettings) -> None:
        """`server` is a URL or a private server. `desk_id` distinguishes the desks that share a server."""
        self.server = server
        self.desk_id = desk_id
        self._settings = settings
        self._bars_key = streams.get_bars_key()
        self._signals_key = streams.get_signals_key(desk_id)
        self._workers: list[ChildProcess] = []
        self._client = connect_redis(ensure_server(server))
        with _convert_redis_errors():
            self._remove_stale_jobs()

    def run_jobs(self, jobs: list[Job], blobs: Blobs) -> Iterator[JobResult]:
        """Yield each job's result. Raise `BusError` if Redis or a worker fails; the call can be repeated."""
        self._start_workers(ensure_server(self.server))
        queue = deque(jobs)
        pending_sizes: dict[bytes, int] = {}
        has_host_error = False
        try:
            with _convert_redis_errors():
                self._ensure_streams()
                while queue or pending_sizes:
                    self._submit_jobs(queue, blobs, pending_sizes)
                    request_id, result = self._wait_for_result(next(iter(pending_sizes)))
                    # Any other result is a duplicate, or belongs to an earlier call that failed.
                    if request_id in pending_sizes:
                        del pending_sizes[request_id]
                        has_host_error |= result.outcome == "host-error"
                        yield result
        finally:
            if pending_sizes:
                with suppress(redis.RedisError):
                    streams.remove_entries(self._client, self._bars_key, streams.WORKER_GROUP, *pending_sizes)
            # After some CUDA errors every later CUDA call in the process fails, so a retry needs new workers.
            if has_host_error:
                self._stop_workers()

    def close(self) -> None:
        self._stop_workers()
        with suppress(redis.RedisError):
            self._client.delete(self._signals_key)
        self._client.close()

    def _remove_stale_jobs(self) -> None:
        """Remove the jobs that a killed daemon of this desk left. Entries are large, so read them singly."""
        entries: Any = self._client.xrange(self._bars_key, count=1)
        while entries:
            ((entry_id, fields),) = entries
            if fields[b"desk"] == self.desk_id.encode():
                streams.remove_entries(self._client, self._bars_key, streams.WORKER_GROUP, entry_id)
            entries = self._client.xrange(self._bars_key, b"(" + entry_id, count=1)

    def _ensure_streams(self) -> None:
        """Create the streams and groups, which a restart, a flush or an eviction deletes."""
        streams.ensure_group(self._client, self._bars_key, streams.WORKER_GROUP)
        streams.ensure_group(self._client, self._signals_key, streams.DAEMON_GROUP)
        self._client.expire(self._signals_key, _SIGNALS_TTL_SECONDS)

    def _submit_jobs(self, queue: deque[Job], blobs: Blobs, pending_sizes: dict[bytes, int]) -> None:
        """Move jobs from `queue` to `bars` up to the limits. `pending_sizes` maps entry ids to bytes."""
        timeout_seconds = self._settings.fit_minutes * 60
        while (
            queue
            and len(pending_sizes) < MAX_PENDING_JOBS
            and sum(pending_sizes.values()) < MAX_PENDING_BYTES
        ):
            request = streams.JobRequest(self.desk_id, queue.popleft(), timeout_seconds, blobs)
            fields: Any = streams.encode_request(request)
            entry_id: Any = self._client.xadd(self._bars_key, fields)
            pending_sizes[entry_id] = sum(map(len, fields.values()))

    def _wait_for_result(self, oldest_request_id: bytes) -> tuple[bytes, JobResult]:
        """Return the next entry of `signals`, checking the workers and the oldest job between polls."""
        last_heartbeat_time = time.monotonic()
        is_request_missing = False
        group = streams.DAEMON_GROUP
        while True:
            for entry_id, fields in streams.read_new_entries(
                self._client, self._signals_key, group, group, 1, _POLL_MS
            ):
                streams.remove_entries(self._client, self._signals_key, group, entry_id)
                return streams.decode_result(fields)
            self._remove_dead_workers()
            if is_request_missing:
                raise BusError(f"Redis lost entry {oldest_request_id.decode()} of stream {self._bars_key}")
            # A worker appends the result before it deletes the job, so one more read finds any result.
            is_request_missing = not self._client.xrange(self._bars_key, oldest_request_id, oldest_request_id)
            # This also raises if Redis is out of memory, in which case no worker can append a result.
            self._ensure_streams()
            if self._client.exists(streams.get_heartbeat_key()):
                last_heartbeat_time = time.monotonic()
            else:
                self._check_worker_timeout(time.monotonic() - last_heartbeat_time)

    def _check_worker_timeout(self, elapsed_seconds: float) -> None:
        """Raise if `elapsed_seconds` without a worker of this version is too long to keep waiting."""
        # The daemon's workers get the full timeout, because they can be slow to start.
        if elapsed_seconds < (WORKER_TIMEOUT_SECONDS if self._workers else streams.LEASE_SECONDS):
            return
        prefix = streams.HEARTBEAT_KEY_PREFIX
        version_tags = {
            key.decode().removeprefix(prefix) for key in self._client.scan_iter(f"{prefix}*", 1000)
        }
        version_tag = streams.get_version_tag()
        if version_tag in version_tags or (not version_tags and elapsed_seconds < WORKER_TIMEOUT_SECONDS):
            return
        self._stop_workers()
        remedy = "run `paperdesk worker` from the same version of paperdesk as the daemon"
        if other_tags := ", ".join(sorted(version_tags)):
            raise PaperdeskError(
                f"every worker runs another version of paperdesk (source hash {other_tags}) "
                f"than the daemon ({version_tag}); {remedy}"
            )
        raise WorkerError(
            f"no worker polled stream {self._bars_key} within {WORKER_TIMEOUT_SECONDS} s; {remedy}"
        )

    def _remove_dead_workers(self) -> None:
        """Raise `WorkerError` if any of the daemon's workers has exited."""
        if dead_workers := [worker for worker in self._workers if not worker.is_alive]:
            for worker in dead_workers:
                worker.stop_process()
                self._workers.remove(worker)
            raise WorkerError(f"{len(dead_workers)} of the daemon's {self._settings.workers} workers died")

    def _start_workers(self, url: str) -> None:
        """Start the missing workers. Only jobs trigger this, so a desk without models starts none."""
        self._remove_dead_workers()
        while len(self._workers) < self._settings.workers:
            # -P prevents a user's files in the working directory from shadowing libraries.
            command = [sys.executable, "-P", "-m", "paperdesk.bus.worker", self._settings.device]
            self._workers.append(ChildProcess(command, {REDIS_URL_VARIABLE: url}))

    def _stop_workers(self) -> None:
        while self._workers:
            self._workers.pop().stop_process()
