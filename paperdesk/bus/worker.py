"""A worker: it reads jobs from `bars` and appends results to `signals`. It is stateless and safe to kill."""

import logging
import os
import socket
import sys
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, suppress
from typing import Any

import redis

from paperdesk.bus import streams
from paperdesk.bus.jobs import JobResult
from paperdesk.bus.local import JobExecutor
from paperdesk.bus.server import connect_redis
from paperdesk.cache import Cache
from paperdesk.config.loading import REDIS_URL_VARIABLE
from paperdesk.errors import PaperdeskError
from paperdesk.logs import configure_logging, log
from paperdesk.processes import StopRequested, raise_if_stop_requested, stop_on_signals


class Worker:
    def __init__(self, client: redis.Redis, executor: JobExecutor) -> None:
        self._client = client
        self._executor = executor
        self._capacity = executor.capacity
        self._bars_key = streams.get_bars_key()
        self._consumer_name = f"{socket.gethostname()}-{os.getpid()}"
        self._running_jobs: dict[Future[JobResult], tuple[str, bytes]] = {}
        """The desk id and the entry id of each job in progress."""

    def serve_forever(self) -> None:
        is_connected = False
        while True:
            raise_if_stop_requested()
            try:
                if not is_connected:
                    streams.ensure_group(self._client, self._bars_key, streams.WORKER_GROUP)
                    is_connected = True
                self.poll_jobs()
            except redis.RedisError as error:
                if is_connected:
                    log.warning("worker lost its Redis connection", reason=str(error))
                is_connected = False
                time.sleep(0.5)

    def poll_jobs(self) -> None:
        """Start new jobs, send finished results and renew leases. This blocks for at most about a second."""
        self._client.set(streams.get_heartbeat_key(), self._consumer_name, ex=streams.LEASE_SECONDS)
        if free_slots := self._capacity - len(self._running_jobs):
            for entry_id, fields in self._claim_entries(free_slots):
                request = streams.decode_request(fields)
                future = self._executor.submit_job(request.job, request.blobs, request.timeout_seconds)
                self._running_jobs[future] = (request.desk_id, entry_id)
        for future in wait(self._running_jobs, timeout=0.2, return_when=FIRST_COMPLETED).done:
            streams.append_result(self._client, *self._running_jobs.pop(future), future.result())
        if entry_ids := self._get_running_entry_ids():
            # Claiming an entry again resets its idle time, which renews the lease.
            self._client.xclaim(
                self._bars_key, streams.WORKER_GROUP, self._consumer_name, 0, [*entry_ids], justid=True
            )

    def _get_running_entry_ids(self) -> set[bytes]:
        return {entry_id for _, entry_id in self._running_jobs.values()}

    def _claim_entries(self, count: int) -> list[streams.Entry]:
        """Return up to `count` entries: those whose lease has expired or, if there are none, new ones."""
        consumer = (self._bars_key, streams.WORKER_GROUP, self._consumer_name)
        response: Any = self._client.xautoclaim(*consumer, streams.LEASE_SECONDS * 1000, count=count)
        # After a system suspend, the leases of this worker's running jobs have expired too.
        running_ids = self._get_running_entry_ids()
        expired = [
            (entry_id, fields) for entry_id, fields in response[1] if fields and entry_id not in running_ids
        ]
        block_ms = None if self._running_jobs else 1000
        return expired or streams.read_new_entries(self._client, *consumer, count, block_ms)


def run_worker(url: str, device: str) -> None:
    """Execute jobs until SIGTERM or SIGINT."""
    with (
        suppress(StopRequested),
        stop_on_signals(),
        closing(connect_redis(url)) as client,
        closing(JobExecutor(device, Cache.open_default())) as executor,
    ):
        log.info("worker ready", device=device, pid=os.getpid(), source_hash=streams.get_version_tag())
        Worker(client, executor).serve_forever()


if __name__ == "__main__":
    configure_logging()
    # The daemon's workers share a terminal with its progress bar, so they log only warnings and errors.
    logging.getLogger("paperdesk").setLevel(logging.WARNING)
    try:
        run_worker(os.environ[REDIS_URL_VARIABLE], sys.argv[1])
    except PaperdeskError as error:
        log.error("worker stopped", reason=str(error))
