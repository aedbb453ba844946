"""The measurement type, timing helpers and peer runner that all benchmarks share.

A benchmark group is a package in this directory whose `ROWS` maps each benchmark's name to a function. The
function takes an empty directory and yields `Measurement` objects. It raises `BenchmarkSkipped` if it cannot
run on this machine. It calls `assert_results_agree` first, since timings of different results are not
comparable.

A peer is a script in the group's `peers/` directory, which also contains its `requirements.txt`. It imports
nothing from paperdesk, times its own work, and prints JSON as its last line.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

PEERS_DIRECTORY = Path(os.environ.get("PAPERDESK_PEERS") or Path(__file__).parent / ".peers")
SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"), "1"
)


class BenchmarkSkipped(Exception):
    """The benchmark cannot run on this machine. The message gives the reason."""


@dataclass(frozen=True)
class Measurement:
    work: str
    value: float
    unit: str = "s"
    under: float | None = None  # Target: an exclusive upper bound on `value`.
    peer: str = ""
    peer_value: float | None = None
    times: float | None = None  # Target: the minimum of `peer_value / value`.

    @property
    def is_target_missed(self) -> bool:
        if self.times and self.peer_value:
            return self.peer_value / self.value < self.times
        return self.under is not None and self.value >= self.under


def create_lazy_benchmark(
    package: str, module: str, function: str
) -> Callable[[Path], Iterator[Measurement]]:
    """Return a benchmark that imports `module` when it runs, so that it loads only its own libraries."""
    return lambda directory: getattr(import_module(f"{package}.{module}"), function)(directory)


def measure_seconds[T](work: Callable[[], T], runs: int = 1) -> tuple[float, T]:
    """Call `work` `runs` times. Return the minimum wall-clock seconds and the last result."""
    seconds = []
    for _ in range(runs):
        start_time = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - start_time)
    return min(seconds), result


def assert_results_agree(
    peer_name: str, actual: Any, expected: Any, rtol: float = 0, atol: float = 0
) -> None:
    np.testing.assert_allclose(actual, expected, rtol, atol, err_msg=f"paperdesk and {peer_name} disagree")


def get_data_path(name: str) -> Path:
    """Return a path under `PAPERDESK_TEST_DATA`, which has real prices that cannot be redistributed."""
    directory = os.environ.get("PAPERDESK_TEST_DATA")
    if not directory or not (Path(directory) / name).exists():
        raise BenchmarkSkipped(f"PAPERDESK_TEST_DATA is not a directory that contains {name}")
    return Path(directory).resolve() / name


def run_peer(script: Path, *arguments: object) -> Any:
    """Run a script on one core in its group's environment, and return the JSON that it prints last."""
    command = [_install_peers(script.parent), script, *map(str, arguments)]
    environment = {
        name: value for name, value in os.environ.items() if name != "PYTHONPATH"
    } | SINGLE_THREAD_ENVIRONMENT
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"{script.name} failed:\n{process.stderr}")
    return json.loads(process.stdout.splitlines()[-1])


def _install_peers(scripts_directory: Path) -> Path:
    """Return the Python of a group's virtual environment, rebuilding it if the requirements changed."""
    requirements = scripts_directory / "requirements.txt"
    venv_directory = PEERS_DIRECTORY / scripts_directory.parent.name
    python = venv_directory / "bin" / "python"
    stamp_path = venv_directory / "requirements.txt"
    expected = sys.version + "".join(
        path.read_text() for path in sorted(scripts_directory.glob("requirements*.txt"))
    )
    if not stamp_path.exists() or stamp_path.read_text() != expected:
        print(f"Installing {requirements} in {venv_directory}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", venv_directory], check=True)
        subprocess.run([python, "-m", "pip", "install", "-qr", requirements], check=True, stdout=sys.stderr)
        if (no_deps_file := scripts_directory / "requirements-no-deps.txt").exists():
            options = ["--no-deps", "--ignore-requires-python", "-qr", no_deps_file]
            subprocess.run([python, "-m", "pip", "install", *options], check=True, stdout=sys.stderr)
        stamp_path.write_text(expected)
    return python
