"""Running a configuration's models before its replays, each job once and all on one pool."""

import json
import logging
import threading
from collections.abc import Iterator
from concurrent.futures import Future, as_completed

from paperdesk.bus.jobs import Blobs, FitTask, Job, JobResult
from paperdesk.cache import Cache
from paperdesk.engine.resolved_config import ResolvedConfig
from paperdesk.logs import log
from paperdesk.research.pools import Pool
from paperdesk.research.replays import (
    CallbackBus,
    JobResults,
    PriceData,
    filter_logs_below,
    replay_config,
    run_job,
)
from paperdesk.serialization import decode_message, encode_message


def compute_model_key(config: ResolvedConfig) -> str | None:
    """Return a key shared by configurations that submit equal jobs on equal prices, or None for no jobs."""
    agents = [
        (book.trading_parameters.instruments, name, spec.model_dump_json())
        for book in map(config.get_book_strategy, config.settings.books)
        for name, spec in book.strategy.get_agent_specs(book.trading_parameters).items()
    ]
    signal_models = config.get_signal_models()
    if not (agents or signal_models):
        return None
    return json.dumps(
        [config.settings.seed, config.settings.signals.model_dump_json(), signal_models, agents]
    )


class ModelPrefetcher:
    """Several threads may prefetch concurrently. Equal jobs are submitted to the pool once."""

    def __init__(self, pool: Pool, device: str) -> None:
        self.device = device
        self.fit_count = 0
        """The number of fits that were submitted to the pool."""
        self._pool = pool
        self._cache = Cache.open_default()
        self._futures: dict[str, Future[JobResult]] = {}
        self._lock = threading.Lock()

    def prefetch_results(self, config: ResolvedConfig, prices: PriceData) -> JobResults:
        job_results = JobResults()

        def run_jobs(jobs: list[Job], blobs: Blobs) -> Iterator[JobResult]:
            with self._lock:
                futures = [self._submit_job(job, blobs) for job in jobs]
            for future in as_completed(futures):
                result = future.result()
                job_results[result.job] = result
                yield result

        bus = CallbackBus(run_jobs)
        with filter_logs_below(logging.WARNING), replay_config(config, prices, bus, runs_books=False):
            pass
        log.info("models are ready", book=", ".join(config.settings.books), seed=config.settings.seed)
        return job_results

    def _submit_job(self, job: Job, blobs: Blobs) -> Future[JobResult]:
        if job.id in self._futures:
            return self._futures[job.id]
        if cache_entry := self._cache.read_entry(job.id):
            future = Future[JobResult]()
            future.set_result(decode_message(cache_entry, JobResult))
        else:
            future = self._pool.submit_task(run_job, job, {key: blobs[key] for key in job.blobs}, self.device)
            future.add_done_callback(self._cache_result)
            self.fit_count += isinstance(job.task, FitTask)
        self._futures[job.id] = future
        return future

    def _cache_result(self, future: Future[JobResult]) -> None:
        """Write to this host's cache wherever the job ran, so that an interrupted sweep loses no fit."""
        if not (future.cancelled() or future.exception()) and future.result().is_cacheable:
            self._cache.write_entry(future.result().job, encode_message(future.result()))
