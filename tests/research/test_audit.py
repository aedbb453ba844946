"""An audit reports each injected fault with its first day, and passes correct strategies."""

import gzip
import textwrap
from datetime import date

import pandas as pd
import pytest

import paperdesk
from paperdesk.config.loading import load_config
from paperdesk.engine.resolved_config import ResolvedConfig
from paperdesk.logs import ignore_progress
from paperdesk.market.calendar import to_day
from paperdesk.portfolio.loading import BUILT_IN_STRATEGIES
from paperdesk.research import probes
from paperdesk.research.pools import open_local_pool
from paperdesk.research.replays import fetch_prices
from tests.helpers import (
    SMALL_AGENTS,
    SMALL_SIGNALS,
    generate_bars,
    write_config,
    write_event_market,
    write_futures_market,
    write_instrument,
)

FIRST_DAY, SECOND_DAY, DAY_BEFORE_CRASH = date(2020, 3, 2), date(2020, 3, 3), date(2020, 3, 26)
READ_CLOSES = 'pd.read_csv("A.csv", index_col=0, parse_dates=True)["close"]'

# By book: the header of its file, the body of `decide`, and the expected fault and date.
CASES = {
    "relative": (
        "",
        f"""ahead = {READ_CLOSES}.pct_change().shift(-1)
        return {{"A": 0.0 if ahead[str(view.date)] < -0.2 else 1.0}}""",
        ("look-ahead", DAY_BEFORE_CRASH),
    ),
    "absolute": (
        'ROWS = [line.split(",") for line in Path("DIRECTORY/A.csv").read_text().splitlines()[1:]]',
        """later = [float(row[4]) for row in ROWS if row[0] >= str(view.date)]
        return {"A": float(later[1] > later[0])}""",
        ("look-ahead", FIRST_DAY),
    ),
    "file-scaler": (
        f'MEAN, DEVIATION = {READ_CLOSES}.agg(["mean", "std"])',
        'return {"A": np.tanh((view.bars["A"].close.iloc[-1] - MEAN) / DEVIATION)}',
        ("look-ahead", FIRST_DAY),
    ),
    "base-scaler": (
        "",
        """all_values = view.array("index").base[:, 0]
        return {"A": (view.array("index")[-1, 0] - all_values.mean()) / all_values.std() / 9}""",
        ("look-ahead", FIRST_DAY),
    ),
    "numpy": (
        "",
        'return {"A": 9 / np.loadtxt("A.csv", delimiter=",", skiprows=1, usecols=4).mean()}',
        ("look-ahead", FIRST_DAY),
    ),
    "other-files": (
        'FEAR = pd.read_csv("fear.csv.gz", sep=";", decimal=",").fear',
        'return {"A": 9 / FEAR.mean()}',
        ("look-ahead", FIRST_DAY),
    ),
    "parquet": ("", 'return {"A": 9 / pd.read_parquet("A.parquet").close.mean()}', ("look-ahead", FIRST_DAY)),
    "unseeded": ("", 'return {"A": np.random.default_rng().random()}', ("non-determinism", FIRST_DAY)),
    "thread-local": (
        "import threading; LOCAL = threading.current_thread(); LOCAL.count = 0",
        'LOCAL.count += 1; return {"A": 1 / LOCAL.count}',
        ("hidden state", SECOND_DAY),
    ),
    # The engine fixes the hash seed, seeds generators and restores module state, so these are reproducible.
    "set-order": ("", "return {set(view.instruments).pop(): 1}", (None, None)),
    "global": ("SEEN = []", 'SEEN.append(1)\n        return {"A": 1 / len(SEEN)}', (None, None)),
    "seeded-once": ("np.random.seed(0)", 'return {"A": np.random.random()}', (None, None)),
    "helper": (
        'sys.path.insert(0, "DIRECTORY")\nimport counting',
        'return {"A": 1 / next(counting.days)}',
        ("failure", FIRST_DAY),
    ),
    "raises": ("", 'return {"A": 1 / (view.date.day - 3)}', ("failure", SECOND_DAY)),
    "unseen-open": (
        'TEXT = os.read(os.open("A.csv", os.O_RDONLY), 10**6)',
        'return {"A": 9 / len(TEXT)}',
        ("unchecked", None),
    ),
    "idle": ("", "return None", ("unchecked", None)),
    "correct-file": (
        f"CLOSES = {READ_CLOSES}",
        'return {"A": 9 / CLOSES[: str(view.date)].mean()}',
        (None, None),
    ),
    "correct-state": (
        "",
        """view.state["n"] = view.notes["n"] = view.state.get("n", 0) + 1
        return {"A": np.random.default_rng(view.date.toordinal()).random() / view.state["n"]}""",
        (None, None),
    ),
    "json-file": (
        'import json, pathlib; ALL = json.loads(pathlib.Path("prices.json").read_text())',
        'return {"A": 1}',
        ("unchecked", None),
    ),
    "undated-file": (
        'with open("size.txt") as file: SIZE = float(file.read())',
        'return {"A": SIZE}',
        (None, None),
    ),
}


def read_files(directory):
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.iterdir() if path.is_file()
    }


@pytest.fixture(scope="module")
def audit_results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("audit")
    bars = generate_bars(1, "2019-10-01", "2020-06-30")
    bars.loc["2020-03-27":, ["open", "high", "low", "close"]] *= 0.75
    instruments = {name: write_instrument(directory, name, bars) for name in "ABCD"}
    bars.to_parquet(directory / "A.parquet")
    fear = pd.DataFrame({"fear": bars.close, "day": bars.index.strftime("%d.%m.%Y")})[::-1]
    (directory / "fear.csv.gz").write_bytes(
        gzip.compress(fear.to_csv(sep=";", decimal=",", index=False).encode())
    )
    (directory / "size.txt").write_text("0.5")
    pd.read_csv(directory / "A.csv").to_json(directory / "prices.json")
    (directory / "counting.py").write_text("import itertools\ndays = itertools.count(1)")
    for book, (header, body, _) in CASES.items():
        source = "import os, sys\nfrom pathlib import Path\nimport numpy as np, pandas as pd\n"
        source += (
            f"from paperdesk import Strategy\n{header}\nclass Mine(Strategy):\n    def decide(self, view):\n"
        )
        (directory / f"{book}_.py").write_text(
            f"{source}        {body}\n".replace("DIRECTORY", str(directory))
        )
    books = {book: {"strategy": f"{book}_.py:Mine"} for book in CASES}
    write_config(directory, {"start": FIRST_DAY, "instruments": instruments, "books": books})
    before = read_files(directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        verdicts = paperdesk.audit(end="2020-04-03")
    assert read_files(directory) == before
    return directory, verdicts


@pytest.mark.parametrize("book", CASES)
def test_fault_and_first_date_reported(audit_results, book):
    verdict = audit_results[1][book]
    assert (verdict.fault, verdict.date) == CASES[book][2], verdict


def test_untruncated_files_reported(audit_results):
    directory, verdicts = audit_results
    assert {book: verdict.uncut for book, verdict in verdicts.items() if verdict.uncut} == {
        "json-file": (directory / "prices.json",),
        "undated-file": (directory / "size.txt",),
        "unseen-open": (directory / "A.csv",),
    }


def test_altered_later_prices_change_earlier_decisions_only_with_look_ahead(audit_results):
    config, first_changes = load_config(audit_results[0] / "paperdesk.toml"), {}
    (audit_results[0] / "level.py").write_text(
        (audit_results[0] / "base-scaler_.py").read_text().replace(".base", "")
    )
    table = config.settings.model_dump(mode="json", include={"start", "instruments"})
    with open_local_pool(1) as pool:
        for name in ("base-scaler_.py", "level.py"):
            setting = f"{audit_results[0] / name}:Mine"
            resolved_config = ResolvedConfig.from_config(
                load_config(table | {"books": {"b": {"strategy": setting}}})
            )
            prices = fetch_prices(config, [resolved_config], None, None, ignore_progress)
            task = probes.AuditTask(resolved_config, "b", prices, {}, "cpu")
            expected = pool.submit_task(probes.replay_decisions, task).result()
            altered = pool.submit_task(probes.replay_altered_prices, task, to_day(DAY_BEFORE_CRASH)).result()
            first_changes[name] = probes.find_first_difference(expected, altered, prices.end).day
    assert first_changes == {"base-scaler_.py": to_day(FIRST_DAY), "level.py": to_day(DAY_BEFORE_CRASH) + 1}


def test_command_exits_1_on_fault(audit_results, cli, monkeypatch):
    monkeypatch.chdir(audit_results[0])
    code, stdout, _ = cli("audit", "--book", "relative", "--book", "correct-file", "--end", "2020-04-03")
    assert code == 1
    assert stdout == textwrap.dedent(f"""\
        relative: look-ahead on 2020-03-26
          In a replay it gives A 0; without the later rows of {audit_results[0]}/A.csv, it gives A 1.
        correct-file: passed
          25 decisions from 2020-03-02 to 2020-04-03 were the same in every run.
        """)


def test_built_in_strategies_pass(cli, tmp_path):
    instruments = write_event_market(tmp_path) | {"WTI": write_futures_market(tmp_path)["WTI"]}
    params = {"fixed": {"weights": {"FUND": 0.5}}, "art-drl": SMALL_AGENTS | {"algorithms": ["a2c"]}}
    params |= dict.fromkeys(("nepo", "single-agent"), SMALL_AGENTS)
    books = {name: {"strategy": name, "params": params.get(name, {})} for name in BUILT_IN_STRATEGIES}
    for name, kind in BUILT_IN_STRATEGIES.items():
        if kind.signals:
            books[name]["instruments"] = ["FUND", "LATE"]
    write_config(
        tmp_path,
        {"start": "2021-01-04", "instruments": instruments, "books": books, "signals": SMALL_SIGNALS},
    )
    code, stdout, stderr = cli("audit", "--end", "2021-02-05")
    assert (code, stdout.count(": passed")) == (0, len(BUILT_IN_STRATEGIES)), stdout + stderr
