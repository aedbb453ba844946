"""Sweeps match replays, count every trial, resume, and share fits."""

import json
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from scipy import stats

import paperdesk
from paperdesk.research import grid
from paperdesk.research import sweep as sweeps
from tests.helpers import (
    PAPERDESK_COMMAND,
    generate_bars,
    wait_until,
    write_config,
    write_futures_market,
    write_instrument,
)

TREND = """
from paperdesk import Strategy

class Trend(Strategy):
    lookback: int = 20

    def decide(self, view):
        index = view.array("index")
        has_risen = index[-1] > index[-1 - self.lookback]
        return {name: 0.5 * up for name, up in zip(view.instruments, has_risen)}
"""


@pytest.fixture
def desk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("trend.py").write_text(TREND)
    instruments = {
        "A": write_instrument(tmp_path, "A", generate_bars(1, "2017-01-01", "2020-12-31", drift=0.0005)),
        "B": write_instrument(
            tmp_path, "B", generate_bars(2, "2017-01-01", "2020-12-31", weekends=True), "crypto"
        ),
    }
    config = {
        "start": "2020-01-02",
        "instruments": instruments,
        "books": {"b": {"strategy": "trend.py:Trend"}},
    }
    write_config(tmp_path, config)
    return config


def count_stored_trials(directory="paperdesk-sweep"):
    try:
        with closing(sqlite3.connect(f"file:{directory}/trials.sqlite?mode=ro", uri=True)) as connection:
            return connection.execute("SELECT count(*) FROM trials").fetchone()[0]
    except sqlite3.OperationalError:
        return 0


def read_results(directory="paperdesk-sweep"):
    return Path(directory, "results.csv").read_text()


def test_trials_match_replays_and_prices_fetched_once(desk, tmp_path, monkeypatch):
    from paperdesk.adapters.files import FileSource

    desk["instruments"]["B"]["source"] = pd.read_csv("B.csv")
    desk["instruments"]["WTI"] = write_futures_market(tmp_path)["WTI"]
    requested_names, fetch = [], FileSource.fetch_feed
    monkeypatch.setattr(
        FileSource,
        "fetch_feed",
        lambda self, request: requested_names.append(request.name) or fetch(self, request),
    )
    axes = {
        "params.lookback": [5, 40],
        "instruments.A.fee_bps": [30],
        "books.b.instruments": [["A", "WTI"], ["B"]],
    }
    result = paperdesk.sweep(desk, axes, start="2020-03-02", end="2020-11-30")
    assert len(requested_names) == len(set(requested_names)) == 3
    assert len(result.trials) == 4 and result.trials.deflated_sharpe.is_monotonic_decreasing

    desk["instruments"]["A"]["fee_bps"] = 30
    for rank, row in result.trials.iterrows():
        desk["books"]["b"] |= {
            "params": {"lookback": row["params.lookback"]},
            "instruments": row["books.b.instruments"],
        }
        replay_result = paperdesk.replay(desk, start="2020-03-02", end="2020-11-30")
        assert result.equity[rank].dropna().tolist() == replay_result.equity.equity.tolist()
        for metric in ("yearly_return", "sharpe", "max_drawdown", "turnover", "yearly_costs"):
            assert row[metric] == replay_result.summary[metric].b


def test_deflation_counts_earlier_sweeps(desk):
    first = paperdesk.sweep(desk, {"params.lookback": [3, 10, 30, 90]}, workers=1)
    second = paperdesk.sweep(desk, {"params.lookback": [30, 60, 60]}, workers=1)
    assert (first.counted, second.counted, len(second.trials)) == (4, 5, 2)

    sharpes = pd.concat([first.trials, second.trials]).drop_duplicates("params.lookback").sharpe
    hurdle = sharpes.std() * (
        0.42278 * stats.norm.ppf(1 - 1 / 5) + 0.57722 * stats.norm.ppf(1 - 1 / 5 / np.e)
    )
    returns = second.equity[1].pct_change().dropna()
    ratio = returns.mean() / returns.std()
    error = np.sqrt(1 - stats.skew(returns) * ratio + (stats.kurtosis(returns) + 2) / 4 * ratio**2)
    expected = stats.norm.cdf((ratio - hurdle / np.sqrt(365.25)) * np.sqrt(len(returns) - 1) / error)
    assert second.trials.deflated_sharpe[1] == pytest.approx(expected, abs=1e-4)
    assert 0 < first.overfitting < 1


def test_trial_rerun_after_input_or_code_change(desk, cli, tmp_path, monkeypatch):
    def is_trial_rerun():
        code, stdout, stderr = cli("sweep", "--end", "2020-04-30")
        assert code == 0, stderr
        return "1 run now" in stdout

    monkeypatch.syspath_prepend(tmp_path)
    Path("sizing.py").write_text("with open('size.txt') as file: SIZE = float(file.read())")
    Path("size.txt").write_text("0.5")
    Path("trend.py").write_text("import sizing" + TREND.replace("0.5", "sizing.SIZE"))
    assert is_trial_rerun() and not is_trial_rerun()
    bars = pd.read_csv("A.csv", index_col=0, dtype=str)
    bars[:"2020-11-30"].to_csv("A.csv")
    assert not is_trial_rerun(), "bars after the end are no input"

    bars.drop("2020-03-03").to_csv("A.csv")
    assert is_trial_rerun()
    for name, text in (("trend.py", "\n"), ("sizing.py", "\n"), ("size.txt", "1")):
        Path(name).write_text(Path(name).read_text() + text)
        assert is_trial_rerun(), name
    monkeypatch.setattr(sweeps, "get_software_hash", lambda: "another release")
    assert is_trial_rerun()
    assert count_stored_trials() == 6 and len(read_results().splitlines()) == 2
    assert "sizing" not in sys.modules


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_interrupted_sweep_resumes_and_leaves_no_process(desk, cli, signal_number):
    arguments = ["sweep", "params.lookback=2,4,8,16,32", "fee_bps=0,20", "--workers", "1"]
    process = subprocess.Popen([*PAPERDESK_COMMAND, *arguments], stderr=subprocess.DEVNULL)
    wait_until(lambda: count_stored_trials() >= 2)
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal_number)
    assert process.wait(30) != 0
    wait_until(
        lambda: not [child for child in children if child.is_running() and child.status() != "zombie"], 20
    )

    remaining_count = 10 - count_stored_trials()
    assert remaining_count > 0 and f"{remaining_count} run now" in cli(*arguments)[1]
    if signal_number == signal.SIGKILL:
        cli(*arguments, "--state", "uninterrupted")
        assert read_results() == read_results("uninterrupted")


def test_trials_reuse_strategy_subprocess(desk):
    Path("trend.py").write_text(
        f"import os\nwith open('pids', 'a') as file: print(os.getpid(), file=file){TREND}"
    )
    paperdesk.sweep(desk, {"params.lookback": [3, 10, 30]}, workers=1)
    assert len(set(Path("pids").read_text().split())) == 2, "one validates the grid, and one runs the trials"


def test_failed_trial_reported_and_others_ranked(desk, cli):
    code, stdout, stderr = cli("sweep", "params.lookback=5,99999", "--workers", "1")
    assert code == 1 and "1 trial(s) from 2020-01-02" in stdout
    assert "params.lookback=99999: book b failed on 2020-01-02: trend.py, line 9: IndexError" in stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            [f"{key}={','.join(map(str, range(999)))}" for key in ("seed", "cash", "fee_bps")],
            "997,002,999 trials",
        ),
        (["params.lookbak=1"], "did you mean 'lookback'"),
        (["fee_bp=1"], "did you mean 'fee_bps'"),
        (["fee_bps=1,-1"], "fee_bps=-1"),
        (["seed"], "a key and its values"),
        (["seed=1", "seed=2"], "twice"),
        (["cash=1", "books.b.cash=2"], "twice"),
        (["seed.x=1"], "not a table"),
        (["a..b=1"], "dotted path"),
        (["books.c.cash=1"], "unknown book"),
        (["daemon.workers=1"], "does not affect"),
        (["start=2020-01-02"], "same days"),
        (["--workers", "0"], "from 1"),
        (["--start", "2030-01-01"], "after the last bar"),
    ],
)
def test_invalid_grid_refused_before_any_trial(desk, cli, arguments, message):
    code, _, stderr = cli("sweep", *arguments)
    assert code == 2 and message in stderr
    assert not Path("paperdesk-sweep").exists()


def test_invalid_dask_address_refused(desk, cli):
    pytest.importorskip("distributed")
    for address in ("bogus://127.0.0.1:1", "127.0.0.1:port"):
        code, _, stderr = cli("sweep", "--dask", address)
        assert code == 2 and "not a Dask address" in stderr


def test_huge_range_refused_without_expansion(desk):
    with pytest.raises(paperdesk.PaperdeskError, match="at most 10,000"):
        paperdesk.sweep(desk, {"seed": range(10**12)})


def test_grid_values_parsed_as_toml_or_text():
    assert grid.parse_grid(["a=1,2.5,true", "b=x.py:Y, next", "c={x=1,y=2},{}", 'd=["A","B"],["A"]']) == {
        "a": [1, 2.5, True],
        "b": ["x.py:Y", "next"],
        "c": [{"x": 1, "y": 2}, {}],
        "d": [["A", "B"], ["A"]],
    }
    assert grid.format_value("=1+1") == json.dumps("=1+1")


def test_manual_example_runs(desk, tmp_path):
    desk["books"] = {"main": {"strategy": "equal-weight"}}
    write_config(tmp_path, desk)
    manual = (Path(__file__).parents[2] / "docs" / "research.md").read_text()
    exec(manual.partition("```python\n")[2].partition("```")[0], names := {})
    assert names["verdict"].fault is None and len(names["best"]) == 365
