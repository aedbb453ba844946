"""Walk-forward model execution: fit the models that a span requires, then compute their outputs."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import batched

from msgspec.structs import replace

from paperdesk.bus.jobs import (
    BatchPredictTask,
    Blobs,
    Bus,
    BusError,
    FitTask,
    Job,
    JobResult,
    PredictTask,
    WorkerError,
)
from paperdesk.bus.models import get_lookback_bars
from paperdesk.cache import Cache
from paperdesk.errors import PaperdeskError
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.inputs import read_failures, read_fits
from paperdesk.logs import DetailCallback, log
from paperdesk.market.alerts import CLEARED_SUFFIX, Alert
from paperdesk.market.bars import Bars
from paperdesk.market.calendar import MIN_DAY, Day, Span, format_day, format_days
from paperdesk.market.results import FailureRecord, FitRecord, ModelRun
from paperdesk.serialization import decode_message, encode_message
from paperdesk.signals.model import INSTRUMENTS_PER_JOB
from paperdesk.signals.registry import MODEL_OUTPUTS
from paperdesk.signals.walk_forward import compute_fit_seed, get_next_refit_day, get_refit_day
from paperdesk.versions import compute_digest

_MIN_CACHED_SPAN_DAYS = 7
# A job that has crashed this many processes is stored as a failure of the model.
_MAX_CRASHES = 5


@dataclass(frozen=True)
class ModelRequest:
    """A request for one model's output over a span."""

    model: str
    subject: str
    params: str
    histories: dict[str, Bars]
    since: Day = MIN_DAY
    """The day on which the model's settings last changed. It is refitted then, invalidating earlier fits."""

    def get_fit_days(self, span: Span) -> Span:
        """Return the range of the fit dates that are valid for `span`. The last one is the scheduled fit."""
        first_day = self.since if self.since <= span.first else MIN_DAY
        return Span(first_day, max(first_day, get_refit_day(span.first)))

    def get_first_bar_date(self, span: Span) -> str:
        first_days = (bars.days[bars.get_row_slice(span)][:1] for bars in self.histories.values())
        return format_day(min(int(day) for days in first_days for day in days))


class _JobBuilder:
    """Creates a span's jobs and collects their blobs. Bars that several jobs use are encoded once."""

    def __init__(self) -> None:
        self.blobs: Blobs = {}
        self._history_keys: dict[tuple[int, int, int], str] = {}

    def create_fit_job(self, request: ModelRequest, refit_day: Day, seed: int) -> Job:
        # The job contains only bars before `refit_day`, so no label can use a later price.
        history_keys = [
            self._add_history(bars, 0, int(bars.days.searchsorted(refit_day)))
            for bars in request.histories.values()
        ]
        task = FitTask(compute_fit_seed(seed, request.model, list(request.histories), refit_day))
        return Job(request.model, request.params, history_keys, task)

    def create_predict_job(self, request: ModelRequest, weights: bytes, span: Span) -> Job:
        lookback = get_lookback_bars(request.model, request.params)
        # The lookback is counted from the refit day, so a day's history starts at the same bar in every span.
        days_since_refit = Span(get_refit_day(span.first), span.last)
        history_keys = []
        for bars in request.histories.values():
            rows = bars.get_row_slice(days_since_refit)
            start_row = 0 if lookback is None else max(rows.start - lookback, 0)
            history_keys.append(self._add_history(bars, start_row, rows.stop))
        return Job(request.model, request.params, history_keys, PredictTask(self._add_blob(weights), span))

    def _add_blob(self, data: bytes) -> str:
        key = compute_digest(data)
        self.blobs[key] = data
        return key

    def _add_history(self, bars: Bars, start_row: int, stop_row: int) -> str:
        if (key := (id(bars), start_row, stop_row)) not in self._history_keys:
            self._history_keys[key] = self._add_blob(
                encode_message(bars.take_rows(slice(start_row, stop_row)))
            )
        return self._history_keys[key]


@dataclass(frozen=True)
class ModelRunner:
    ledger: Ledger
    bus: Bus
    cache: Cache
    may_fit: bool
    """False for verification, where a missing fit or a new failure is an error."""
    _crash_counts: Counter[str] = field(default_factory=Counter)

    def run_models(
        self, requests: list[ModelRequest], span: Span, seed: int, report: DetailCallback
    ) -> tuple[list[list[Bars] | None], ModelRun]:
        """Return each request's outputs, and the fits, failures and alerts for the caller to commit.

        A request's outputs are None before its first fit and when its model fails.
        """
        builder = _JobBuilder()
        weights, fits = self._load_or_fit_weights(requests, span, seed, builder, report)
        # A span starts wherever a stored failure begins or ends, so its first day represents all its days.
        stored_failures = [
            read_failures(self.ledger, request.model, request.subject, span).get(span.first)
            for request in requests
        ]
        jobs = {
            index: builder.create_predict_job(request, request_weights, span)
            for index, (request, request_weights) in enumerate(zip(requests, weights, strict=True))
            if request_weights and not stored_failures[index]
        }
        results = self._run_predict_jobs(jobs, builder.blobs, span)

        run = ModelRun(fits=fits)
        outputs: list[list[Bars] | None] = [None] * len(requests)
        for index, request in enumerate(requests):
            reason = stored_failures[index]
            if index in results and results[index].outcome == "succeeded":
                outputs[index] = results[index].outputs
            elif index in results:
                reason = results[index].reason
                if not self.may_fit:
                    raise PaperdeskError(
                        f"{format_day(span.first)}: the {request.model} of {request.subject} failed: {reason}"
                    )
                run.failures += [
                    FailureRecord(date, request.subject, request.model, reason)
                    for date in format_days(span.get_days())
                ]
            run.alerts.append(_create_model_alert(request, span, reason))
        return outputs, run

    def _load_or_fit_weights(
        self,
        requests: list[ModelRequest],
        span: Span,
        seed: int,
        builder: _JobBuilder,
        report: DetailCallback,
    ) -> tuple[list[bytes | None], list[FitRecord]]:
        """Return each request's newest weights, and the fits that the ledger does not have yet."""
        weights = []
        jobs = {}
        for index, request in enumerate(requests):
            fit_days = request.get_fit_days(span)
            stored_fit, newest_weights = read_fits(self.ledger, request.model, request.subject, fit_days)
            weights.append(newest_weights)
            if stored_fit is None:
                if not self.may_fit:
                    raise PaperdeskError(
                        f"{format_day(span.first)}: the {request.model} fit of {request.subject} is missing"
                    )
                jobs[index] = builder.create_fit_job(request, fit_days.last, seed)

        fits = []
        results = self._run_jobs(jobs, builder.blobs, self.cache, lambda count: report(f"fitting {count}"))
        for index, result in results.items():
            request = requests[index]
            date = format_day(request.get_fit_days(span).last)
            first_used = request.get_first_bar_date(span)
            fits.append(
                FitRecord(
                    request.model, request.subject, date, result.weights, result.reason or None, first_used
                )
            )
            # After a failed fit, the previous weights stay in use.
            weights[index] = result.weights or weights[index]
        if fits:
            fitted_count = sum(bool(fit.weights) for fit in fits)
            log.info("refitted", date=fits[-1].date, models=len(fits), fitted=fitted_count)
        return weights, fits

    def _run_predict_jobs(self, jobs: dict[int, Job], blobs: Blobs, span: Span) -> dict[int, JobResult]:
        """Return results under the keys of `jobs`. The instruments of a signal model are sent in batches."""
        indices_by_model = defaultdict[tuple[str, str], list[int]](list)
        for index, job in jobs.items():
            if job.model in MODEL_OUTPUTS:
                indices_by_model[job.model, job.params].append(index)
        batches = [
            batch
            for indices in indices_by_model.values()
            for batch in batched(indices, INSTRUMENTS_PER_JOB, strict=False)
        ]
        batch_jobs = {batch: _merge_jobs([jobs[index] for index in batch], span) for batch in batches}
        cache = self.cache if _should_cache_outputs(span) else Cache(None)
        results = {}
        for batch, result in self._run_jobs(batch_jobs, blobs, cache).items():
            if result.outcome == "succeeded":
                for index, output in zip(batch, result.outputs, strict=True):
                    results[index] = replace(result, outputs=[output])
        # The jobs of a failed batch run separately, so that one instrument's failure affects no other.
        remaining_jobs = {index: job for index, job in jobs.items() if index not in results}
        return results | self._run_jobs(remaining_jobs, blobs, cache)

    def _run_jobs[Key](
        self, jobs: dict[Key, Job], blobs: Blobs, cache: Cache, report: DetailCallback = lambda _: None
    ) -> dict[Key, JobResult]:
        """Return results under the keys of `jobs`, from `cache` or the bus. Equal jobs run once."""
        jobs_by_id = {job.id: job for job in jobs.values()}
        results = {
            job_id: decode_message(data, JobResult)
            for job_id in jobs_by_id
            if (data := cache.read_entry(job_id))
        }
        if uncached_jobs := [job for job_id, job in jobs_by_id.items() if job_id not in results]:
            report(f"{len(results)}/{len(jobs_by_id)}")
            for result in self.bus.run_jobs(uncached_jobs, blobs):
                self._raise_if_transient(result)
                if result.is_cacheable:
                    cache.write_entry(result.job, encode_message(result))
                results[result.job] = result
                report(f"{len(results)}/{len(jobs_by_id)}")
        return {key: results[job.id] for key, job in jobs.items()}

    def _raise_if_transient(self, result: JobResult) -> None:
        """Raise if `result` must not be stored. `BusError` retries the span; others fail the cycle."""
        if result.outcome == "cancelled":
            raise BusError(result.reason)
        if result.outcome == "host-error":
            raise PaperdeskError(result.reason)
        if result.outcome == "crashed":
            self._crash_counts[result.job] += 1
            if self._crash_counts[result.job] < _MAX_CRASHES:
                raise WorkerError(result.reason)


def _create_model_alert(request: ModelRequest, span: Span, failure_reason: str | None) -> Alert:
    """Return the alert that raises or clears `model-failed`. The ledger stores only status changes."""
    title = f"the {request.model} of {request.subject}"
    if failure_reason:
        kind = "model-failed"
        message = f"{title} failed, and has no output until it recovers: {failure_reason}"
    else:
        kind = "model-failed" + CLEARED_SUFFIX
        message = f"{title} has recovered"
    return Alert(request.get_first_bar_date(span), "", f"{request.subject} {request.model}", kind, message)


def _should_cache_outputs(span: Span) -> bool:
    """Return False for a short span in the middle of a year, which is a live cycle that is never repeated.

    A short span next to a refit day can be part of a replay, which would have to import torch to compute it.
    """
    is_next_to_refit = span.first == get_refit_day(span.first) or span.last + 1 == get_next_refit_day(
        span.first
    )
    return is_next_to_refit or span.last - span.first >= _MIN_CACHED_SPAN_DAYS


def _merge_jobs(jobs: list[Job], span: Span) -> Job:
    history_keys = [key for job in jobs for key in job.histories]
    weight_keys = [key for job in jobs for key in job.weights]
    return replace(jobs[0], histories=history_keys, task=BatchPredictTask(weight_keys, span))
