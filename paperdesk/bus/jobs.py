"""The jobs that workers execute: fit one model, or compute its outputs over a span."""

import re
from collections.abc import Iterator
from typing import Literal, Protocol, cast

from msgspec import Struct

from paperdesk.bus.models import create_model
from paperdesk.cache import Cache
from paperdesk.errors import PaperdeskError
from paperdesk.market.bars import Bars
from paperdesk.market.calendar import Span
from paperdesk.serialization import decode_message, encode_message
from paperdesk.signals.model import (
    InsufficientHistoryError,
    Model,
    ModelRuntime,
    SignalModel,
    dump_weights,
    load_weights,
)
from paperdesk.versions import compute_digest

Blobs = dict[str, bytes]
"""Encoded bar histories and weights by digest, so that jobs can share them."""

# Matched by name, because importing torch would add seconds to the jobs of models that do not use it.
_DEVICE_ERROR_TYPES = frozenset(
    {"AcceleratorError", "CudaError", "DeferredCudaCallError", "OutOfMemoryError"}
)
# torch raises a plain RuntimeError for failures of the driver, the CUDA libraries and its CPU allocator.
_DEVICE_ERROR_PATTERN = re.compile(
    r"\b(cuda|cublas|cudnn|cufft|curand|cusolver|cusparse|nvml|nvrtc|nvidia|DefaultCPUAllocator)",
    re.IGNORECASE,
)


class FitTask(Struct, frozen=True, tag="fit"):
    seed: int


class PredictTask(Struct, frozen=True, tag="predict"):
    weights: str
    span: Span


class BatchPredictTask(Struct, frozen=True, tag="batch-predict"):
    """Run a signal model on several instruments, each with separate weights."""

    weights: list[str]
    span: Span


class Job(Struct, frozen=True):
    """A task for one model. `histories` and the task's `weights` are keys of `Blobs`."""

    model: str
    params: str
    histories: list[str]
    task: FitTask | PredictTask | BatchPredictTask

    @property
    def id(self) -> str:
        """Equal jobs have equal results under one version of the code, so this is also the cache key."""
        return compute_digest(encode_message(self))

    @property
    def blobs(self) -> list[str]:
        return [*self.histories, *self.weights]

    @property
    def weights(self) -> list[str]:
        if isinstance(self.task, FitTask):
            return []
        return [self.task.weights] if isinstance(self.task, PredictTask) else self.task.weights


class JobResult(Struct, frozen=True):
    job: str
    """The `id` of the job."""
    outcome: Literal["succeeded", "insufficient-history", "model-error", "host-error", "cancelled", "crashed"]
    """`host-error` and `cancelled` do not depend on the model, so they are never stored in the ledger.

    Either the model or the host can cause `crashed`.
    """
    reason: str = ""
    weights: bytes | None = None
    outputs: list[Bars] = []

    @property
    def is_cacheable(self) -> bool:
        """Whether every execution of the job would return this result."""
        return self.outcome in ("succeeded", "insufficient-history")


class BusError(PaperdeskError):
    """A job or its result was lost. The ledger is unaffected, so the span can be retried."""


class WorkerError(BusError):
    """A worker or one of its fitting processes exited or timed out."""


class Bus(Protocol):
    def run_jobs(self, jobs: list[Job], blobs: Blobs) -> Iterator[JobResult]:
        """Yield one result for each job, in any order."""

    def close(self) -> None: ...


def execute_job(job: Job, blobs: Blobs, device: str, cache: Cache) -> JobResult:
    """Run `job` in this process. An exception from the model is classified and returned as the outcome."""
    try:
        model = create_model(job.model, job.params)
    except ImportError as error:
        return JobResult(job.id, "host-error", f"a worker cannot load {job.model}: {error}")
    histories = [decode_message(blobs[key], Bars) for key in job.histories]
    try:
        return _run_model(model, job, histories, blobs, ModelRuntime(device, cache.memoize_arrays))
    except InsufficientHistoryError as error:
        return JobResult(job.id, "insufficient-history", str(error))
    except MemoryError:
        return JobResult(job.id, "crashed", f"the {job.model} model ran out of memory")
    except Exception as error:
        # A model error is stored permanently, so a transient disk or GPU error must not be classified as one.
        if _is_host_error(error):
            reason = f"a worker could not run the {job.model} model on device {device!r}: {error}"
            return JobResult(job.id, "host-error", reason)
        return JobResult(job.id, "model-error", f"{type(error).__name__}: {error}")


def _run_model(
    model: Model, job: Job, histories: list[Bars], blobs: Blobs, runtime: ModelRuntime
) -> JobResult:
    if isinstance(job.task, FitTask):
        weights = model.fit(histories, job.task.seed, runtime)
        return JobResult(job.id, "succeeded", weights=dump_weights(weights))
    try:
        fits = [load_weights(blobs[key]) for key in job.weights]
    except PaperdeskError as error:
        return JobResult(job.id, "model-error", str(error))
    if isinstance(job.task, PredictTask):
        outputs = model.predict(fits[0], histories, job.task.span, runtime)
    else:
        outputs = cast(SignalModel, model).predict_each(fits, histories, job.task.span, runtime)
    return JobResult(job.id, "succeeded", outputs=outputs)


def _is_host_error(error: BaseException) -> bool:
    """Return whether `error` or its cause comes from the installation, the operating system or a device."""
    return (
        isinstance(error, PaperdeskError | ImportError | OSError)
        or any(base.__name__ in _DEVICE_ERROR_TYPES for base in type(error).__mro__)
        or (isinstance(error, RuntimeError) and bool(_DEVICE_ERROR_PATTERN.search(str(error))))
        or (error.__cause__ is not None and _is_host_error(error.__cause__))
    )
