"""Background jobs on APScheduler, which can delay neither trading nor, beyond a grace period, exit."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

from apscheduler.executors.debug import DebugExecutor
from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.triggers.date import DateTrigger

from paperdesk.logs import log

ERROR_RETRY_SECONDS = 60.0


def call_with_timeout[T](function: Callable[[], T], timeout_seconds: float) -> T:
    """Return the result of `function`, or raise `TimeoutError` and leave it running on a daemon thread."""
    future: Future[T] = Future()

    def complete_future() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=complete_future, daemon=True).start()
    if not wait([future], timeout_seconds).done:
        raise TimeoutError(f"no result within {timeout_seconds:g} s")
    return future.result()


@dataclass(frozen=True, eq=False)
class BackgroundJob:
    name: str
    function: Callable[[], float | None]
    """Returns the seconds until its next run, or None to run only when it is submitted again."""
    timeout_seconds: float
    lock: threading.Lock = field(default_factory=threading.Lock)


class _DaemonThreadExecutor(DebugExecutor):  # type: ignore[misc]
    """Python joins the threads of APScheduler's pool at exit, so a hung job there would block the exit."""

    def _do_submit_job(self, job: Any, run_times: list[datetime]) -> None:
        threading.Thread(target=super()._do_submit_job, args=[job, run_times], daemon=True).start()


class JobRunner:
    """Runs of one job are sequential, and different jobs are concurrent.

    A run that raises or exceeds its timeout is logged, and repeated after `ERROR_RETRY_SECONDS`.
    """

    def __init__(self) -> None:
        self._scheduler = BackgroundScheduler(
            timezone=UTC,
            executors={"default": _DaemonThreadExecutor()},
            # By default APScheduler drops a run that is one second late or overlaps the previous run.
            job_defaults={"misfire_grace_time": None, "max_instances": sys.maxsize},
        )
        self._condition = threading.Condition()
        self._queued_jobs: set[BackgroundJob] = set()
        self._unfinished_count = 0
        self._is_closed = False
        self._scheduler.start()

    def submit_job(self, job: BackgroundJob) -> None:
        """Ensure that a run of `job` starts after this call. Returns immediately."""
        with self._condition:
            if self._is_closed or job in self._queued_jobs:
                return
            self._scheduler.add_job(self._run_job, DateTrigger(timezone=UTC), [job])
            self._queued_jobs.add(job)
            self._unfinished_count += 1

    def close(self, grace_period_seconds: float) -> None:
        """Wait at most `grace_period_seconds` for the submitted runs, and cancel the delayed ones."""
        with self._condition:
            self._is_closed = True
            self._condition.wait_for(lambda: not self._unfinished_count, grace_period_seconds)
        # APScheduler's thread raises JobLookupError if it dispatches a job during the shutdown.
        self._scheduler.remove_all_jobs()
        self._scheduler.shutdown(wait=False)

    def _run_job(self, job: BackgroundJob) -> None:
        with job.lock:
            with self._condition:
                self._queued_jobs.remove(job)
            try:
                delay_seconds = call_with_timeout(job.function, job.timeout_seconds)
            except Exception:
                log.exception("a background job failed; trading continues", job=job.name)
                delay_seconds = ERROR_RETRY_SECONDS
        with self._condition:
            if delay_seconds is not None and not self._is_closed:
                trigger = DateTrigger(datetime.now(UTC) + timedelta(seconds=delay_seconds), UTC)
                self._scheduler.add_job(self.submit_job, trigger, [job], id=job.name, replace_existing=True)
            self._unfinished_count -= 1
            self._condition.notify_all()
