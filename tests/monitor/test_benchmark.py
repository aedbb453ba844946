"""Benchmarks and hit rates: worked values, and independence from later configuration changes."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import paperdesk as api
from paperdesk.errors import InputError
from paperdesk.market.calendar import to_day
from paperdesk.monitor.benchmark import get_benchmark
from paperdesk.monitor.hit_rates import evaluate_predictions
from paperdesk.monitor.pnl import compute_instrument_pnl
from tests.helpers import build_fixed_weight_config, generate_bars, run_cycle, write_config, write_instrument
from tests.live_desk import PRICES, LiveDesk
from tests.monitor.helpers import create_reader

INDEX_PRICES = """\
date,open,close,dividends
2024-01-02,300,300,0
2024-01-03,300,330,0
2024-01-04,320,320,10
2024-01-05,320,352,0
"""


def read_benchmark(state, book="b"):
    with create_reader(state).open_snapshot() as snapshot:
        return get_benchmark(snapshot, book)


@pytest.fixture
def config(tmp_path):
    instruments = {
        "A": write_instrument(tmp_path, "A", generate_bars(0, "2024-01-02", "2024-01-05")),
        "INDEX": write_instrument(tmp_path, "INDEX", INDEX_PRICES, prices="raw"),
    }
    config = build_fixed_weight_config(instruments, {"A": 1}, cash=1000, benchmark="INDEX")
    config["books"]["b"]["instruments"] = ["A"]
    config["books"]["other"] = config["books"]["b"] | {"cash": 5000, "params": {"weights": {"A": 0.5}}}
    return config


def test_instrument_is_bought_and_held_with_dividends(config, tmp_path):
    api.replay(config, books="b", state=tmp_path / "state")
    benchmark = read_benchmark(tmp_path / "state")
    # 3.33 shares at 300. Their dividend of 33.33 buys at the open of 320, and then gains 10% too.
    assert benchmark.curve.equity == pytest.approx([1000, 1100, 1100, 1210], abs=0.011)
    assert benchmark.label == "INDEX"


def test_book_benchmark_is_scaled_to_opening_equity(config, tmp_path):
    config["books"]["b"]["benchmark"] = "other"
    result = api.replay(config, books="b", state=tmp_path / "state")
    expected = result.equity.query("book == 'other'").equity.to_numpy() / 5
    assert read_benchmark(tmp_path / "state").curve.equity == pytest.approx(expected)


def test_benchmark_is_labelled_in_status_and_report(config, tmp_path, cli):
    options = "-c", write_config(tmp_path, config), "--state", tmp_path / "state"
    assert "INDEX for b, other" in cli("replay", *options)[1]
    assert json.loads(cli("status", "--json", *options)[1])["books"]["b"]["benchmark"] == "INDEX"
    cli("report", "-o", tmp_path / "report.html", *options)
    assert "INDEX +21.0%" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("benchmark", "other_settings", "message"),
    [("INDX", {}, "INDEX"), ("b", {}, "its own benchmark"), ("other", {"currency": "EUR"}, "is in EUR")],
)
def test_invalid_benchmark_is_refused(config, benchmark, other_settings, message):
    config["books"]["b"]["benchmark"] = benchmark
    config["books"]["other"] |= other_settings
    with pytest.raises(InputError, match=rf"books\.b\.benchmark: .*{message}"):
        api.replay(config)


def test_benchmark_instrument_in_another_currency_is_refused(config):
    config["instruments"]["INDEX"]["currency"] = "EUR"
    with pytest.raises(InputError, match="INDEX is quoted in EUR"):
        api.replay(config)


def test_configuration_changes_keep_past_benchmark_values(tmp_path):
    desk = LiveDesk(tmp_path)
    desk.add_book("other", "buy-and-hold", instruments=["B"])
    changes = [
        lambda: desk.add_instrument("C"),
        lambda: desk.books["b"].update(fee_bps=200),
        lambda: desk.books["b"].update(benchmark="A"),
        lambda: desk.books["b"].update(benchmark="other"),
        lambda: desk.books["b"].update(benchmark="C", instruments=["A"]),
        lambda: desk.books.pop("b"),
    ]
    desk.run_once(4)
    values = read_benchmark(desk.state).curve.equity.tolist()
    for day, apply_change in zip(range(8, 32, 4), changes, strict=True):
        apply_change()
        desk.run_once(day - 4, 12, 0)
        desk.run_once(day)
        earlier_values, values = values, read_benchmark(desk.state).curve.equity.tolist()
        assert values[: len(earlier_values)] == earlier_values
        assert len(values) > len(earlier_values)
    # Row 13 is 14 January, when the benchmark holds only A. Four days later it is the book that holds B.
    for row, name in ((13, "A"), (17, "B")):
        closes = PRICES[name].close["2024-01-01":].to_numpy()
        assert values[row + 1] / values[row] == pytest.approx(closes[row + 1] / closes[row], abs=2e-4)


@pytest.mark.parametrize(("version", "desk_path"), [(1, "."), (2, "operations")])
def test_older_formats_have_benchmark_and_dividends(version, desk_path, tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "ledger" / f"format-{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    state = next((tmp_path / desk_path).rglob("ledger.sqlite")).parent
    with create_reader(state).open_snapshot() as snapshot:
        for book in snapshot.books:
            daily, curve = snapshot.get_equity(book), get_benchmark(snapshot, book).curve
            assert len(curve.equity) == len(daily) and curve.compute_returns().std() > 0.001
            dividends = sum(pnl.dividends for pnl in compute_instrument_pnl(snapshot, book).values())
            assert dividends == pytest.approx(daily["dividends"].sum())


def test_horizon_change_keeps_past_hit_rates(tmp_path):
    prices = generate_bars(0, "2018-01-01", "2020-12-31", drift=lambda row: 0.006 * np.sin(row / 13))
    forest = {"trees": 5, "train_bars": 250, "horizon": 20}
    instruments = {"A": write_instrument(tmp_path, "A", prices)}
    config = {
        "start": "2020-01-02",
        "signals": {"forest": forest},
        "instruments": instruments,
        "books": {"b": {"strategy": "trees"}},
    }

    def run_and_evaluate(*times):
        for now in times:
            run_cycle(config, tmp_path / "state", now=now)
        with create_reader(tmp_path / "state").open_snapshot() as snapshot:
            return evaluate_predictions(snapshot)["up_probability"]

    before = run_and_evaluate("2020-11-03T01:00Z")["A"]
    forest["horizon"] = 5
    instruments["B"] = write_instrument(tmp_path, "B", prices)
    after = run_and_evaluate("2020-11-03T12:00Z", "2020-11-20T01:00Z")
    assert after["A"].days[: len(before)].tolist() == before.days.tolist()
    assert after["A"]["is_hit"][: len(before)].tolist() == before["is_hit"].tolist()
    # The values that were computed for the earlier days of B are no predictions.
    assert after["B"].days[0] == to_day("2020-11-10")


def test_cash_flows_change_no_return(tmp_path):
    prices = (
        "date,open,close\n2024-01-30,100,100\n2024-01-31,100,110\n2024-02-01,110,110\n2024-02-02,110,121\n"
    )
    instruments = {"A": write_instrument(tmp_path, "A", prices, lot=0)}
    funding = {"cash": 0, "positions": {"A": 10}, "deposit": {"amount": 1100}}
    config = build_fixed_weight_config(
        instruments, {"A": 1}, rebalance_every=1, start="2024-01-30", **funding
    )
    result = api.replay(config, state=tmp_path / "state")
    assert result.equity.equity.tolist() == [1000, 1100, 2200, 2420]
    assert result.summary.total_return["b"] == pytest.approx(0.21)
    assert read_benchmark(tmp_path / "state").curve.equity == pytest.approx([1000, 1100, 1100, 1210])
    with create_reader(tmp_path / "state").open_snapshot() as snapshot:
        assert compute_instrument_pnl(snapshot, "b")["A"].total == 320
