"""The interface of fitted models (signal models and agents) and the serialization of their weights."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import safetensors.numpy
from numpy.typing import NDArray

from paperdesk.cache import BatchFunction
from paperdesk.errors import PaperdeskError
from paperdesk.market.bars import Bars, Floats
from paperdesk.market.calendar import Span

Weights = dict[str, NDArray[Any]]
Memoizer = Callable[[str, list[Floats], BatchFunction], list[Floats]]
"""Takes a cache label, arrays and a function, and applies the function to arrays with no cached result."""

MIN_SAMPLES = 200
"""The minimum number of labeled days for a fit."""

WEIGHTS_FORMAT = "1"

INSTRUMENTS_PER_JOB = 32
"""Large enough to saturate a GPU, and small enough to distribute a desk's signals among workers."""


class InsufficientHistoryError(Exception):
    def __init__(self, sample_count: int) -> None:
        # Ledgers store and hash this message, so its text must not change.
        super().__init__(f"too little history: {sample_count} usable days, and {MIN_SAMPLES} are needed")


def compute_uncached(label: str, arrays: list[Floats], compute: BatchFunction) -> list[Floats]:
    return compute(arrays)


@dataclass(frozen=True)
class ModelRuntime:
    """The device and the cache of the calling process. Neither affects the predictions of given weights."""

    device: str = "cpu"
    memoize: Memoizer = compute_uncached


class Model(Protocol):
    def fit(self, histories: list[Bars], seed: int, runtime: ModelRuntime) -> Weights:
        """Return weights fitted on all of `histories`, which end before the refit date."""

    def predict(
        self, weights: Weights, histories: list[Bars], span: Span, runtime: ModelRuntime
    ) -> list[Bars]:
        """Return each instrument's output over `span`. A row depends on no later bar."""


class SignalModel(Model):
    """A model that is fitted per instrument and predicts for many instruments in one batch."""

    def predict(
        self, weights: Weights, histories: list[Bars], span: Span, runtime: ModelRuntime
    ) -> list[Bars]:
        return self.predict_each([weights] * len(histories), histories, span, runtime)

    @abstractmethod
    def predict_each(
        self, fits: list[Weights], histories: list[Bars], span: Span, runtime: ModelRuntime
    ) -> list[Bars]:
        """Return the output of each of `histories`, using the corresponding weights in `fits`."""


def dump_weights(weights: Weights) -> bytes:
    return safetensors.numpy.save(weights, metadata={"paperdesk": WEIGHTS_FORMAT})


def load_weights(data: bytes) -> Weights:
    try:
        return safetensors.numpy.load(data)
    except safetensors.SafetensorError as error:
        raise PaperdeskError(f"stored weights are damaged: {error}") from None
