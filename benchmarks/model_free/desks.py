"""Configurations on random-walk prices, and timers for the commands that run on them."""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import tomli_w
from pyarrow import csv

EQUAL_WEIGHT_BOOK = {"strategy": "equal-weight", "fee_bps": 10, "slippage_bps": 0}
NONBINDING_RISK_LIMITS = {"band": 0, "regime_scale": 1, "max_drawdown": 1}
"""Every risk check runs but none changes a target, since the peers have no such rules."""


def generate_random_walks(
    instrument_count: int, day_count: int, end: str = "2025-12-31"
) -> dict[str, pd.DataFrame]:
    generator, dates = np.random.default_rng(0), pd.bdate_range(end=end, periods=day_count, name="date")
    frames = {}
    for index in range(instrument_count):
        close = 100 * np.exp(generator.normal(0, 0.01, day_count).cumsum())
        prices = {"open": close * 1.001, "high": close * 1.01, "low": close * 0.99, "close": close}
        frames[f"S{index}"] = (
            pd.DataFrame(prices, dates).round(4).assign(volume=generator.integers(1e4, 1e6, day_count) * 1000)
        )
    return frames


def write_config(
    directory: Path,
    frames: dict[str, pd.DataFrame],
    books: dict[str, Any],
    lot: float = 1,
    start_row: int = 0,
) -> Path:
    """Write `frames` as CSV files, and a configuration that starts at `start_row`. Return its path."""
    directory.mkdir(exist_ok=True)
    for name, frame in frames.items():
        columns = {"date": frame.index.to_numpy("datetime64[D]"), **dict(frame.items())}
        csv.write_csv(pa.table(columns), directory / f"{name}.csv", csv.WriteOptions(quoting_header="none"))
    instruments = {name: {"kind": "equity", "source": f"file:{name}.csv", "lot": lot} for name in frames}
    config = {"start": frame.index[start_row].date(), "instruments": instruments, "books": books}
    (directory / "paperdesk.toml").write_text(tomli_w.dumps(config))
    return directory / "paperdesk.toml"


class ResourceUsage(NamedTuple):
    seconds: float
    gigabytes: float


def measure_command(directory: Path, command_line: str) -> ResourceUsage:
    """Run a command on the configuration in `directory`. Return its time with startup and peak memory."""
    with TemporaryFile() as stderr_file:
        start_time = time.perf_counter()
        arguments = [sys.executable, "-m", "paperdesk", *command_line.split()]
        if command_line != "--help":
            arguments += ["-c", "paperdesk.toml"]
        process = subprocess.Popen(arguments, cwd=directory, stdout=subprocess.DEVNULL, stderr=stderr_file)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start_time, os.waitstatus_to_exitcode(status)
        stderr_file.seek(0)
        assert not process.returncode, f"paperdesk {command_line}: {stderr_file.read()[-2000:].decode()}"
    return ResourceUsage(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9)


class PostFetchTimer:
    """A progress callback that measures the time since the sources were fetched."""

    def __call__(self, stage: str, fraction: float) -> None:
        if stage == "Fetched":
            self._fetch_end_time = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._fetch_end_time
