"""Time the BiLSTM and forest signals on a GPU and on the CPU, in jobs of the daemon's size.

CUDA hosts run this module on Python 3.12.
"""

import argparse
import time
from itertools import batched, product
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.synthetic import BARS_PER_YEAR, generate_cyclic_bars
from paperdesk.config.models import BiLSTMSettings, ForestSettings
from paperdesk.market.bars import Bars, Floats
from paperdesk.market.calendar import Span, get_year_start
from paperdesk.signals.bilstm import BiLSTM
from paperdesk.signals.forest import Forest
from paperdesk.signals.model import INSTRUMENTS_PER_JOB, ModelRuntime, SignalModel, Weights

INSTRUMENT_COUNT = 500
YEAR_COUNT = 10

_TRAINING_YEARS = 4


class DeviceComparison(NamedTuple):
    model_name: str
    device_seconds: float
    cpu_seconds: float
    value_count: int
    mismatch_count: int


def compare_with_cpu(device: str, instrument_count: int, year_count: int) -> list[DeviceComparison]:
    """Time each model's predictions on `device` and on the CPU. Raise AssertionError if they differ."""
    bar_count = (year_count + _TRAINING_YEARS) * BARS_PER_YEAR
    histories = [generate_cyclic_bars(seed, bar_count, "2024-12-31") for seed in range(instrument_count)]
    last_day = int(histories[0].days[-1])
    spans = [
        Span(get_year_start(last_day, -offset), get_year_start(last_day, 1 - offset) - 1)
        for offset in range(year_count)
    ]
    comparisons = []
    for model in (BiLSTM(BiLSTMSettings()), Forest(ForestSettings())):
        weights = model.fit(histories[:1], 0, ModelRuntime())
        device_seconds, actual = _time_predictions(model, weights, histories, spans, device)
        cpu_seconds, expected = _time_predictions(model, weights, histories, spans, "cpu")
        # A value on a rounding boundary can differ by one unit of the sixth decimal.
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1.1e-6)
        mismatch_count = int((actual != expected).sum())
        comparisons.append(
            DeviceComparison(type(model).__name__, device_seconds, cpu_seconds, len(actual), mismatch_count)
        )
    mismatch_rate = sum(row.mismatch_count for row in comparisons) / sum(
        row.value_count for row in comparisons
    )
    assert mismatch_rate < 1e-5, f"too many values differ from the CPU's: {comparisons}"
    return comparisons


def _time_predictions(
    model: SignalModel, weights: Weights, histories: list[Bars], spans: list[Span], device: str
) -> tuple[float, Floats]:
    """Return the wall-clock seconds and all predicted values."""
    runtime = ModelRuntime(device)
    # An untimed first job excludes CUDA initialization and JIT compilation.
    model.predict(weights, histories[:INSTRUMENTS_PER_JOB], spans[0], runtime)
    start_time = time.perf_counter()
    columns = [
        column
        for span, batch in product(spans, batched(histories, INSTRUMENTS_PER_JOB))
        for output in model.predict(weights, list(batch), span, runtime)
        for column in output.columns.values()
    ]
    return time.perf_counter() - start_time, np.concatenate(columns)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cuda", description=__doc__)
    parser.add_argument("instruments", nargs="?", type=int, default=INSTRUMENT_COUNT)
    parser.add_argument("years", nargs="?", type=int, default=YEAR_COUNT)
    arguments = parser.parse_args()
    if min(arguments.instruments, arguments.years) < 1:
        parser.error(
            f"instruments and years must be positive, got {arguments.instruments} and {arguments.years}"
        )
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    print(
        f"{arguments.instruments} instruments, {arguments.years} years; "
        f"{torch.cuda.get_device_name()} against {torch.get_num_threads()} CPU threads",
        flush=True,
    )
    for row in compare_with_cpu("cuda", arguments.instruments, arguments.years):
        print(
            f"{row.model_name}: GPU {row.device_seconds:.2f} s, CPU {row.cpu_seconds:.2f} s, "
            f"speedup {row.cpu_seconds / row.device_seconds:.2f}; "
            f"{row.mismatch_count} of {row.value_count:,} values differ"
        )


if __name__ == "__main__":
    main()
