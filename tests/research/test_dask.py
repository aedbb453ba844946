"""A real scheduler and two workers on loopback, which share no directory with the sweep."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import paperdesk
from tests.helpers import PAPERDESK_COMMAND, wait_until, write_config
from tests.research.test_sweep import TREND, count_stored_trials, desk, read_results  # noqa: F401


@pytest.fixture
def cluster(tmp_path_factory):
    """Yield the scheduler's address and the processes: the scheduler and then the workers."""
    distributed = pytest.importorskip("distributed")
    processes = []

    def start_program(program, *arguments):
        working_directory = tmp_path_factory.mktemp(program)
        command = [sys.executable, "-m", f"distributed.cli.dask_{program}", "--host", "127.0.0.1", *arguments]
        command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        environment = os.environ | {
            "PAPERDESK_CACHE": str(working_directory),
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "DASK_TEMPORARY_DIRECTORY": str(working_directory),
        }
        processes.append(
            subprocess.Popen(command, cwd=working_directory, env=environment, stderr=subprocess.DEVNULL)
        )
        return working_directory

    try:
        scheduler_file = (
            start_program("scheduler", "--port", "0", "--scheduler-file", "scheduler.json") / "scheduler.json"
        )
        address = json.loads(wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text()))[
            "address"
        ]
        for _ in range(2):
            start_program("worker", address, "--no-nanny", "--nthreads", "2")
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
        yield address, processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_fits_shared_and_results_unchanged_after_worker_killed(desk, cluster, cli, empty_cache, tmp_path):  # noqa: F811
    address, (scheduler, worker, _) = cluster
    desk["signals"] = {"forest": {"trees": 3, "train_bars": 250}}
    source = TREND.replace("    lookback", '    signals = ["up_probability"]\n    lookback', 1)
    source = source.replace("0.5 * up", "up * view.array('up_probability')[-1, 0] / 2")
    Path("trend.py").write_text(source)
    write_config(tmp_path, desk)
    arguments = ["sweep", "seed=0,1", "params.lookback=2,8,32", 'books.b.instruments=["A"],["A","B"]']
    empty_cache()
    # Two seeds by two instruments by four years, however many trials need each fit at once.
    assert "12 run now, with 16 new fit(s)" in cli(*arguments, "--state", "local", "--workers", "2")[1]
    table = pd.read_csv("local/results.csv")
    assert table.sharpe.nunique() == 12
    assert "with 0 new fit(s)" in cli("sweep", "fee_bps=50", "--state", "higher_fee")[1]
    desk["books"]["b"]["params"] = {"lookback": 8}
    assert np.isclose(table.sharpe, paperdesk.replay(desk).summary.sharpe.b, rtol=1e-12).sum() == 1

    def start_sweep(*extra_arguments):
        command = [*PAPERDESK_COMMAND, *arguments, *extra_arguments, "--dask", address]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    empty_cache()
    process = start_sweep()
    wait_until(lambda: count_stored_trials() or process.poll() is not None)
    for name in ("A.csv", "B.csv", "trend.py"):
        Path(name).rename(f"{name}.moved")
    worker.kill()
    assert count_stored_trials() < 12
    stdout, stderr = process.communicate(timeout=120)
    assert process.returncode == 0 and "12 run now, with 16 new fit(s)" in stdout, stderr
    assert read_results() == read_results("local")

    for name in ("A.csv", "B.csv", "trend.py"):
        Path(f"{name}.moved").rename(name)
    process = start_sweep("fee_bps=1,2,3")
    wait_until(lambda: count_stored_trials() > 12)
    scheduler.kill()
    _, stderr = process.communicate(timeout=120)
    assert process.returncode == 1 and "was lost" in stderr.splitlines()[-1], stderr
