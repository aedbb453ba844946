"""Ordinary Python in a user's strategy gives the same ledger live and in a replay, and leaves no process."""

import json
import os
import signal
import sqlite3
import subprocess
from contextlib import closing
from textwrap import dedent

import psutil
import pytest

import paperdesk
from paperdesk.errors import PaperdeskError
from tests.helpers import PAPERDESK_COMMAND, read_exports, wait_until

MODULE_STATE_SOURCE = """
import functools, os, random, sys
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import ClassVar
import numpy as np, pandas as pd
from sklearn.linear_model import SGDRegressor
from paperdesk import Strategy
import sibling
lazy import lazy_sibling

random.seed(42)
np.random.seed(42)
GENERATOR, LEGACY, PYTHON = np.random.default_rng(42), np.random.RandomState(42), random.Random(42)
POOL = ThreadPoolExecutor(2)
POOL.submit(abs, 1).result()
MODEL = SGDRegressor(random_state=0).fit([[1.0], [2.0]], [1.0, 2.0])
TOTAL, NESTED, COUNTS, QUEUE, NAMES = 0, {"rows": [[]]}, Counter(), deque(), set()
ARRAY, FRAME = np.zeros(1), pd.DataFrame({"count": [0]})

@dataclass(slots=True)
class Slots:
    count: int = 0
SLOTS = Slots()

@functools.lru_cache
def get_cached_list():
    return []

@functools.cache
def get_preloaded_list():
    return []
get_preloaded_list()

def create_counter():
    count = 0
    def increment():
        nonlocal count
        count += 1
        return count
    return increment
increment = create_counter()

def append_to_default(values=[]):
    return append(values)

def append(values):
    values.append(1)
    return len(values)

class Own(Strategy):
    calls: ClassVar[int] = 0

    def decide(self, view):
        global TOTAL
        import deferred_sibling
        TOTAL += 1; Own.calls += 1; COUNTS["a"] += 1; ARRAY[0] += 1; SLOTS.count += 1; sibling.count += 1
        FRAME.loc[0, "count"] += 1
        NAMES.add(view.date)
        lists = [NESTED["rows"][0], QUEUE, get_cached_list(), get_preloaded_list()]
        lists += [deferred_sibling.values, lazy_sibling.values]
        counts = [TOTAL, Own.calls, COUNTS["a"], ARRAY[0], SLOTS.count, sibling.count, FRAME.iloc[0, 0]]
        counts += [len(NAMES), increment(), append_to_default(), *map(append, lists)]
        assert counts == [1] * 16, counts
        view.notes["draws"] = [source.random() for source in (random, np.random, GENERATOR, PYTHON)]
        view.notes["draws"].append(LEGACY.normal())
        view.notes["order"] = list(set("abcdefghijklmnop"))
        view.notes["coefficient"] = MODEL.partial_fit([[3.0]], [9.0]).coef_
        return {"A": sum(POOL.map(abs, [-0.5])) * GENERATOR.random()}
"""


def add_strategy(desk, header="", body="pass"):
    source = f"from paperdesk import Strategy\n{dedent(header)}\nclass Own(Strategy):\n"
    source += f"    def decide(self, view):\n        {body}\n        return {{'A': 0.5}}\n"
    desk.add_user_strategy()
    (desk.directory / "own.py").write_text(source)


def replay_desk(desk, **options):
    return paperdesk.replay(desk.save_config(), end="2024-01-06", **options)


def read_process_ids(path):
    return [int(line) for line in path.read_text().split()] if path.exists() else []


def is_running(process_id):
    try:
        return psutil.Process(process_id).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_module_state_gives_same_ledger_live_after_restart_and_in_replay(desk, monkeypatch, capfd):
    monkeypatch.syspath_prepend(desk.directory)
    desk.add_user_strategy()
    (desk.directory / "own.py").write_text(MODULE_STATE_SOURCE)
    (desk.directory / "sibling.py").write_text("count = 0")
    for name in ("deferred_sibling", "lazy_sibling"):
        (desk.directory / f"{name}.py").write_text("import random\nrandom.seed(1)\nvalues = []")
    desk.run_once(3)
    with desk.start_daemon() as run_cycle:
        run_cycle(4)
        run_cycle(7)
    assert desk.get_alerts("strategy") == []
    replay_desk(desk, state=desk.directory / "replay")
    assert read_exports(desk.state) == read_exports(desk.directory / "replay")
    draws = [draw for body in desk["notes"].body for draw in json.loads(body)["draws"]]
    assert len(set(draws)) == 6 * 5, "each generator draws another number each day"
    assert "module-level state is reset" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("header", "body"),
    [
        ("import itertools; STATE = itertools.count()", "next(STATE)"),
        ("STATE = (number for number in range(99))", "next(STATE)"),
        (
            "import sqlite3; STATE = sqlite3.connect(':memory:')\nSTATE.execute('CREATE TABLE t (x)')",
            "STATE.execute('INSERT INTO t VALUES (1)')",
        ),
    ],
)
def test_unrestorable_module_state_refused(desk, header, body):
    add_strategy(desk, header, body)
    with pytest.raises(PaperdeskError, match=r"2024-01-01: decide modified the module-level `STATE`.*state"):
        replay_desk(desk)


def test_module_loaded_once_in_one_subprocess_that_ends_with_replay(desk, capfd):
    header = "import os\nprint('loaded', os.getpid())\nSEEN = []"
    add_strategy(desk, header, "SEEN.append(1); print('decided', os.getpid())")
    replay_desk(desk, span=1)
    stdout, stderr = capfd.readouterr()
    lines = [line.split() for line in stderr.splitlines() if line.startswith(("loaded", "decided"))]
    assert stdout == ""
    assert [event for event, _ in lines] == ["loaded"] + ["decided"] * 6
    (process_id,) = {int(process_id) for _, process_id in lines}
    assert not is_running(process_id)


def test_restarted_subprocess_inherits_no_file_descriptor(desk):
    body = "view.notes['count'] = psutil.Process().num_fds() if view.date.day == 2 else os._exit(1)"
    add_strategy(desk, "import os, psutil", body)
    desk.run_once(3)
    # The three standard streams, the socket, and the descriptor that lists them.
    assert json.loads(desk["notes"].body.item())["count"] <= 5


def test_openmp_library_used_on_import_runs_with_several_threads(desk, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    header = """
        import numpy as np
        from sklearn.ensemble import HistGradientBoostingRegressor
        X = np.random.default_rng(0).normal(size=(500, 4))
        MODEL = HistGradientBoostingRegressor(max_iter=3).fit(X, X[:, 0])
    """
    add_strategy(desk, header, "MODEL.predict(X)")
    assert replay_desk(desk).targets.query("book == 'own'").date.nunique() == 6


def test_accidental_death_retried(desk):
    marker = desk.directory / "died"
    body = "if view.date.day == 2 and not os.path.exists(MARKER): os.mkdir(MARKER); os._exit(1)"
    add_strategy(desk, f"import os; MARKER = {str(marker)!r}", body)
    assert replay_desk(desk).targets.query("book == 'own'").date.nunique() == 6
    assert marker.exists()


def test_timeout_halves_and_kills_child_processes(desk):
    path = desk.directory / "children"
    desk.config["daemon"] = {"strategy_seconds": 2}
    body = f"subprocess.run(['sh', '-c', 'echo $$ >> {path}; exec sleep 120'])"
    add_strategy(desk, "import subprocess", body)
    desk.run_once(3)
    with closing(sqlite3.connect(desk.state / "ledger.sqlite")) as connection:
        reasons = [reason for (reason,) in connection.execute("SELECT reason FROM failures ORDER BY date")]
    assert reasons == ["it gave no answer in 2 seconds", "it gave no answer in 1 seconds"]
    assert len(read_process_ids(path)) == 2
    wait_until(lambda: not any(map(is_running, read_process_ids(path))), 20)


def test_process_group_killed_when_engine_gets_sigkill(desk):
    path = desk.directory / "children"
    command = f"['sh', '-c', 'echo $PPID $$ > {path}; exec sleep 120']"
    add_strategy(desk, "import subprocess", f"subprocess.Popen({command}); 10 ** 10 ** 10")
    with subprocess.Popen([*PAPERDESK_COMMAND, "replay", "-c", desk.save_config()]) as engine:
        try:
            process_ids = wait_until(lambda: read_process_ids(path))
        finally:
            os.kill(engine.pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, process_ids)), 20)


def test_lone_surrogate_stops_no_other_book(desk):
    desk.add_user_strategy(
        "view.notes['leader'] = os.fsdecode(b'caf\\xe9') if day == 2 else '\\U0001f600'\n"
        "        if day == 4: raise ValueError(os.fsdecode(b'caf\\xe9'))"
    )
    desk.run_once(6)
    assert desk.get_days("targets", "book == 'own'") == [1, 3, 5]
    assert desk.get_days("targets", "book == 'b'") == [1, 2, 3, 4, 5]
    first_message, second_message = desk["alerts"].query("kind == 'strategy-failed'").message
    assert "lone surrogate" in first_message
    assert "caf\\udce9" in second_message
