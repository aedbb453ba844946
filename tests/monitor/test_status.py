"""`status`, `explain` and the cells of exports."""

import io
import json
from hashlib import sha256

import pytest

import paperdesk as api
from paperdesk.config.loading import load_config
from paperdesk.daemon.startup import open_supervised_service
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.export import write_rows
from paperdesk.monitor.status import get_status
from tests.helpers import SMALL_SIGNALS, generate_bars, read_table, run_cycle, write_config, write_instrument
from tests.monitor.helpers import build_coin_config, create_reader

FOREST_STRATEGY_SOURCE = """
from paperdesk import Strategy

class Forest(Strategy):
    signals = ["up_probability"]

    def decide(self, view):
        view.notes = {"mood": "sure"}
        return {"A": 0.9, "B": 0.1}
"""


def read_overdue_day(state, now):
    with create_reader(state, now).open_snapshot() as snapshot:
        return get_status(snapshot).overdue_day


def test_day_overdue_after_next_noon_plus_settle_minutes(tmp_path):
    run_cycle(build_coin_config(tmp_path), tmp_path / "state", "2024-01-09")
    assert read_overdue_day(tmp_path / "state", "2024-01-11T12:29Z") is None
    assert read_overdue_day(tmp_path / "state", "2024-01-11T12:31Z") == "2024-01-10"


def test_weekend_and_holiday_are_not_overdue(tmp_path, yahoo):
    yahoo.serve_symbol("A", {"2024-01-10": 9, "2024-01-11": 10, "2024-01-12": 11})
    config = build_coin_config(tmp_path) | {"instruments": {"A": {"kind": "equity", "source": "yahoo:A"}}}
    with open_supervised_service(
        load_config(config), tmp_path / "state", create_reader(None, "2024-01-12T23:00Z").clock, "local", True
    ) as service:
        service.run_cycle()
    assert read_overdue_day(tmp_path / "state", "2024-01-17T12:00Z") is None
    assert read_overdue_day(tmp_path / "state", "2024-01-17T13:00Z") == "2024-01-16"


def test_status_exits_1_for_overdue_desk_but_not_for_replay(tmp_path, cli):
    write_config(tmp_path, build_coin_config(tmp_path))
    cli("run", "-c", "paperdesk.toml", "--once", "--until", "2024-01-09")
    code, out, _ = cli("status")
    assert code == 1 and "Behind: 2024-01-10 is overdue." in out
    code, out, _ = cli("status", "--json")
    released_keys = {
        "kind",
        "start",
        "last_day",
        "label",
        "decided_at",
        "books",
        "signals",
        "estimated",
        "alert_count",
        "alerts",
    }
    assert code == 1 and json.loads(out)["behind"] and released_keys < set(json.loads(out))
    assert (
        cli("replay", "-c", "paperdesk.toml", "--state", "past")[0]
        == cli("status", "--state", "past")[0]
        == 0
    )


@pytest.mark.parametrize("book_count", [1, 6, 14, 60])
def test_status_fits_one_screen(tmp_path, cli, book_count, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("LINES", "24")
    run_cycle(
        build_coin_config(tmp_path, [f"{number} {'long ' * 11}" for number in range(book_count)]),
        tmp_path / "s",
        "2024-02-09",
    )
    with Ledger.open_if_exists(tmp_path / "s", write=True) as ledger:
        ledger.insert_rows(
            "alerts", [("2024-02-09", "", f"X{n}", "stale", "\x1b[31mwords\n" * 99) for n in range(30)]
        )
    out = cli("status", "--state", "s")[1]
    assert len(out.splitlines()) < 24 and max(map(len, out.splitlines())) <= 80
    assert "\x1b" not in out and ("more books" in out) == (book_count > 6) and "(open)" in out


@pytest.fixture(scope="module")
def forest_replay(tmp_path_factory):
    directory = tmp_path_factory.mktemp("explain")
    (directory / "forest.py").write_text(FOREST_STRATEGY_SOURCE)
    prices = {
        name: write_instrument(directory, name, generate_bars(seed, "2019-01-01", "2021-03-31"))
        for seed, name in enumerate("AB")
    }
    books = {"main": {"strategy": f"{directory}/forest.py:Forest", "risk": {"max_weight": 0.5}}}
    config = {"start": "2021-01-08", "instruments": prices, "books": books, "signals": SMALL_SIGNALS}
    return directory / "state", api.replay(config, state=directory / "state")


def test_explain_traces_day_from_bar_to_fill(forest_replay, cli):
    state, result = forest_replay
    code, out, _ = cli("explain", "2021-01-08", "A", "--state", state)
    lines = [" ".join(line.split()) for line in out.splitlines()]
    fill, signal = (
        result.fills.iloc[0],
        result.signals.set_index(["date", "instrument"]).up_probability["2021-01-08", "A"],
    )
    with Ledger.open_readonly(state) as ledger:
        weights = ledger.fetch_value("SELECT weights FROM fits WHERE subject = 'A' AND date = '2021-01-01'")
    expected_lines = [
        f"A up_probability {signal:.6f}",
        f"forest A 2021-01-01 {sha256(weights).hexdigest()[:12]}",
        'mood "sure"',
        "A 90.00%",
        "A max-weight 90.00% 50.00%",
        f"A {fill.quantity:,.0f} rebalance",
        f"2021-01-11 A {fill.quantity:,.0f} {fill.price:.7g} {fill.fee:.2f} rebalance 2021-01-08",
    ]
    assert code == 0 and [line for line in lines if line in expected_lines] == expected_lines
    assert read_table(state, "days").hash[0] in lines[0] and not [
        line for line in lines if line.startswith("B ")
    ]
    assert "B 10.00%" in " ".join(cli("explain", "2021-01-08", "--state", state)[1].split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("2021-01-09", "the days around it are 2021-01-08 and 2021-01-11"),
        ("2020-01-01", "the first is 2021-01-08"),
        ("2030-01-01", "the last is 2021-03-31"),
        ("2021-01-08 a", "did you mean 'A'?"),
        ("2021-01-08 --book mian", "did you mean 'main'?"),
        ("yesterday", "does not match"),
    ],
)
def test_explain_rejects_unknown_date_instrument_and_book(forest_replay, cli, arguments, message):
    code, out, err = cli("explain", *arguments.split(), "--state", forest_replay[0])
    assert (code, out) == (2, "") and message in err


def test_hit_rates_match_exported_signals(forest_replay):
    state, result = forest_replay
    closes = read_table(state, "bars").pivot(index="date", columns="instrument", values="close")
    predictions = result.signals.pivot(index="date", columns="instrument", values="up_probability")[
        "2021-01-08":
    ]
    with create_reader(state).open_snapshot() as snapshot:
        (rate,), horizon = get_status(snapshot).signals, snapshot.settings.signals.forest.horizon
    is_up, predictions = (
        (closes.shift(-horizon) > closes).loc[predictions.index[:-horizon]].values,
        predictions[:-horizon].values,
    )
    is_directional = predictions != 0.5
    assert (rate.calls, rate.base_rate) == (is_directional.sum(), is_up[is_directional].mean())
    assert rate.hit_rate == (is_up == (predictions > 0.5))[is_directional].mean()


def test_cached_status_matches_uncached_status(forest_replay, cli, empty_cache):
    empty_cache()
    first, second = (cli("status", "--json", "--state", forest_replay[0]) for _ in range(2))
    assert first == second and json.loads(second[1])["signals"]


def test_export_escapes_spreadsheet_formulas():
    texts, out = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", " =1"], io.StringIO()
    write_rows(["message", "weight"], [*((text, -1.5) for text in texts), ("a-b", -2)], out)
    assert out.getvalue().splitlines()[1:] == [*(f"'{text},-1.5" for text in texts), "a-b,-2"]
