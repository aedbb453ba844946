"""Executing jobs on this host, and the in-process bus, which needs no Redis."""

import threading
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor, as_completed
from typing import Any

from paperdesk.bus.jobs import Blobs, FitTask, Job, JobResult, execute_job
from paperdesk.cache import Cache
from paperdesk.processes import count_cores, create_process_pool

# Each fitting process uses about 320 MB for torch, so their number and idle time are limited.
_MAX_PROCESSES = 8
_IDLE_TIMEOUT_SECONDS = 20


class LocalBus:
    def __init__(self, executor: JobExecutor, fit_timeout_seconds: float | None = None) -> None:
        self._executor = executor
        self._fit_timeout_seconds = fit_timeout_seconds

    def run_jobs(self, jobs: list[Job], blobs: Blobs) -> Iterator[JobResult]:
        futures = [self._executor.submit_job(job, blobs, self._fit_timeout_seconds) for job in jobs]
        try:
            for future in as_completed(futures):
                yield future.result()
        finally:
            for future in futures:
                future.cancel()

    def close(self) -> None:
        self._executor.close()


class JobExecutor:
    """Runs predictions on one thread, and each fit in a subprocess."""

    def __init__(self, device: str, cache: Cache) -> None:
        self._device = device
        self._cache = cache
        self._predict_thread = ThreadPoolExecutor(1)
        self._fit_threads: ThreadPoolExecutor | None = None
        # Each fit thread has a pool of one process, so a fit that hangs or crashes affects no other fit.
        self._pools_by_thread: dict[int, Any] = {}
        self._pool_lock = threading.Lock()
        self._is_closed = False

    @property
    def capacity(self) -> int:
        """The number of fits that run concurrently."""
        return min(count_cores(), _MAX_PROCESSES)

    def submit_job(self, job: Job, blobs: Blobs, timeout_seconds: float | None = None) -> Future[JobResult]:
        """Start `job`. A fit that exceeds `timeout_seconds` is killed, and its outcome is `model-error`."""
        job_blobs = {key: blobs[key] for key in job.blobs}
        if not isinstance(job.task, FitTask):
            return self._predict_thread.submit(execute_job, job, job_blobs, self._device, self._cache)
        self._fit_threads = self._fit_threads or ThreadPoolExecutor(self.capacity)
        return self._fit_threads.submit(self._run_fit_job, job, job_blobs, timeout_seconds)

    def close(self) -> None:
        self._predict_thread.shutdown(cancel_futures=True)
        with self._pool_lock:
            self._is_closed = True
        for pool in list(self._pools_by_thread.values()):
            pool.shutdown(kill_workers=True)
        if self._fit_threads:
            self._fit_threads.shutdown(cancel_futures=True)

    def _run_fit_job(self, job: Job, blobs: Blobs, timeout_seconds: float | None) -> JobResult:
        thread_id = threading.get_ident()
        try:
            with self._pool_lock:
                if self._is_closed:
                    return JobResult(job.id, "cancelled", f"the worker stopped before the {job.model} fit")
                if thread_id not in self._pools_by_thread:
                    self._pools_by_thread[thread_id] = create_process_pool(1, _IDLE_TIMEOUT_SECONDS)
                pool = self._pools_by_thread[thread_id]
                future: Future[JobResult] = pool.submit(execute_job, job, blobs, self._device, self._cache)
            result = future.result(timeout_seconds)
            # After some CUDA errors every later CUDA call in the process fails, so the process is replaced.
            if result.outcome != "host-error":
                return result
        except TimeoutError:
            reason = f"the fit took more than {timeout_seconds:g} seconds (daemon.fit_minutes)"
            result = JobResult(job.id, "model-error", reason)
        except BrokenExecutor:
            result = JobResult(job.id, "crashed", f"the process that was fitting the {job.model} model died")
        self._pools_by_thread.pop(thread_id).shutdown(kill_workers=True)
        return result
