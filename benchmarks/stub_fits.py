"""Stub fits for a desk that is too large to train in a benchmark.

Each model is fitted on one instrument, at the default size. The other instruments get perturbed copies of
those weights, so that jobs share no more data than they would with real fits.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from paperdesk.bus.jobs import Blobs, Bus, FitTask, Job, JobResult, execute_job
from paperdesk.cache import Cache
from paperdesk.signals.model import dump_weights, load_weights

_PERTURBED_WEIGHTS = ("up", "head.bias", "head.2.bias")


class StubFitBus:
    """Returns stub results for fit jobs, and delegates the other jobs to `bus`."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._weights_by_model = {}
        self.warming_up = True

    def __getattr__(self, name: str) -> object:
        return getattr(self._bus, name)

    def run_jobs(self, jobs: list[Job], blobs: Blobs) -> Iterator[JobResult]:
        if not isinstance(jobs[0].task, FitTask):
            return self._bus.run_jobs(jobs, blobs)
        return (self._create_fit_result(job, blobs, index) for index, job in enumerate(jobs))

    def _create_fit_result(self, job: Job, blobs: Blobs, index: int) -> JobResult:
        if self.warming_up:
            return JobResult(job.id, "insufficient-history", "skipped during warm-up")
        if job.model not in self._weights_by_model:
            result = execute_job(replace(job, histories=job.histories[:1]), blobs, "cpu", Cache(None))
            assert result.weights, result.reason
            self._weights_by_model[job.model] = load_weights(result.weights)
        weights = self._weights_by_model[job.model]
        perturbed = {name: weights[name] + index * 1e-6 for name in _PERTURBED_WEIGHTS if name in weights}
        return JobResult(job.id, "succeeded", weights=dump_weights(weights | perturbed))
