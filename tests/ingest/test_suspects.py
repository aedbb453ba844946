"""Price errors are suspect, and real moves are not."""

import numpy as np
import pandas as pd
import pytest

from paperdesk.ingest.suspects import SplitRisk, find_suspect_runs
from paperdesk.market.bars import PRICES, Bars, CorporateAction


def build_bars(closes, opens=None, has_range=False):
    closes = np.array(closes, dtype=float)
    opens = closes if opens is None else np.array(opens, dtype=float)
    scale = 1 if has_range else np.nan
    columns = {"high": np.fmax(opens, closes) * scale, "low": np.fmin(opens, closes) * scale}
    return Bars(np.arange(len(closes)), {"open": opens, "close": closes} | columns)


def find_suspect_bars(bars, actions=(), split_risk=SplitRisk.UNREPORTED, accepted=()):
    runs = find_suspect_runs(bars, actions, split_risk=split_risk, is_accepted=np.isin(bars.days, accepted))
    return {row: reason for run in runs for row, reason in run.reasons.items()}


def find_suspect_rows(closes, opens=None, has_range=False, **options):
    return list(find_suspect_bars(build_bars(closes, opens, has_range), **options))


@pytest.mark.parametrize("factor", [100, 0.01, 10, 0.001])
def test_only_bad_tick_is_suspect(factor):
    good, bad = [50, 51, 52, 51, 50], [50, 51, 52 * factor, 51, 50]
    assert (
        find_suspect_rows(bad, good)
        == find_suspect_rows(good, bad)
        == find_suspect_rows(bad, bad)
        == find_suspect_rows(bad, [np.nan] * 5)
        == [2]
    )


def test_unit_error_stays_suspect_until_reverted_or_accepted():
    closes = [5, 5.1, *[510, 505, 520] * 4]
    assert find_suspect_rows([*closes, 5.2]) == list(range(2, 14))
    assert find_suspect_rows(closes, accepted=[4]) == [2, 3]
    assert find_suspect_bars(build_bars(closes))[2] == (
        "its close is 100 times the last good close, as if in another unit"
    )


@pytest.mark.parametrize("ratio", [2, 3, 4, 10, 1 / 2, 1 / 8])
def test_missing_split_stays_suspect_until_reported(ratio):
    closes = [498, 500, *(np.array([505, 540, 560, 570, 555]) / ratio)]
    assert find_suspect_rows(closes) == [2, 3, 4, 5, 6]
    assert find_suspect_rows(closes, actions=[CorporateAction(2, "split", ratio)]) == []


def test_split_already_in_prices_is_suspect():
    assert find_suspect_rows([125, 126, 125, 124], actions=[CorporateAction(2, "split", 4)]) == [2, 3]


def test_large_dividend_is_not_suspect():
    assert find_suspect_rows([100, 100, 50, 51], actions=[CorporateAction(2, "dividend", 50)]) == []


@pytest.mark.parametrize("split_risk", [SplitRisk.NONE, SplitRisk.REPORTED])
def test_persistent_gap_is_valid_from_third_bar_unless_split_is_possible(split_risk):
    closes = [100, 100, 25, 24, 26, 25]
    assert find_suspect_rows(closes, split_risk=split_risk) == [2, 3]
    assert find_suspect_rows(closes) == [2, 3, 4, 5]


def test_continuing_collapse_counts_as_persistent():
    closes = np.cumprod([60, 0.5, 0.55, 0.062, 0.003, 0.03])
    assert find_suspect_rows(closes, closes * np.nan, split_risk=SplitRisk.NONE) == [3, 4]


@pytest.mark.parametrize("factor", [0.5, 0.25, 0.1, 0.003, 4.5])
def test_move_within_bar_range_is_valid_on_its_day(factor):
    closes, opens = [100, 100 * factor, 100 * factor], [100, 98, 100 * factor]
    assert find_suspect_rows(closes, opens, has_range=True) == []


def test_close_outside_bar_range_is_suspect():
    bars = build_bars([100, 100, 100], has_range=True).assign_columns({"close": np.array([100, 10, 100.0])})
    assert list(find_suspect_bars(bars)) == [1]


@pytest.mark.parametrize("factor", [100, 1e3, 1e6, 0.01, 1e-3, 1e-6])
@pytest.mark.parametrize("split_risk", SplitRisk)
def test_unit_change_precedes_range_and_persistence_rules(factor, split_risk):
    closes = np.array([5, 5.1 * factor, 5.2 * factor, 5 * factor, 5 * factor])
    opens = [5, *closes[:-1]]
    assert find_suspect_rows(closes, opens, has_range=True, split_risk=split_risk) == [1, 2, 3, 4]


def test_drift_back_to_old_level_does_not_end_ambiguous_run():
    assert find_suspect_rows([100, *np.geomspace(50, 100, 30)]) == list(range(1, 31))


def test_real_fall_on_day_of_listed_split_is_valid_once_persistent():
    split = [CorporateAction(1, "split", 2)]
    assert find_suspect_rows([100, 15, 15, 15], actions=split, split_risk=SplitRisk.REPORTED) == [1, 2]


def test_contracts_are_checked_separately():
    chain = Bars(
        np.repeat([1, 2, 3], 2),
        {
            "contract": np.array(["CLK20", "CLM20"] * 3),
            **dict.fromkeys(["open", "high", "low"], np.full(6, np.nan)),
            "close": np.array([18.27, 25.03, -37.63, 2043, 10.01, 11.57]),
        },
    )
    assert list(find_suspect_bars(chain, split_risk=SplitRisk.NONE)) == [3]
    assert find_suspect_bars(chain.take_rows(slice(0)), split_risk=SplitRisk.NONE) == {}


def test_slices_give_same_results():
    random = np.random.default_rng(0)
    for _ in range(40):
        shifts = random.choice([1, 100, 0.01, 0.25, 0.5, 0.22], 40, p=[0.9, *[0.02] * 5]).cumprod()
        closes = shifts * np.exp(random.normal(0, 0.03, 40).cumsum())
        ticks = random.choice([1, 100, 0.01], (2, 40), p=[0.94, 0.03, 0.03])
        bars = build_bars(closes * ticks[0], closes * ticks[1])
        all_suspects = find_suspect_bars(bars)
        for split_row in range(1, 40):
            assert list(find_suspect_bars(bars.take_rows(slice(split_row)))) == [
                row for row in all_suspects if row < split_row
            ]
            if split_row not in all_suspects:
                later_suspects = find_suspect_bars(bars.take_rows(slice(split_row, None)))
                assert [row + split_row for row in later_suspects] == [
                    row for row in all_suspects if row > split_row
                ]


def test_no_real_move_is_suspect(data):
    bar_count = 0
    for path in [*data.glob("daily/*.csv"), *data.glob("futures/*.csv")]:
        if path.stem in ("DTB3", "^IRX"):
            continue
        table = pd.read_csv(path).rename(columns={"adj_close": "close"} if path.stem == "FTGC" else {})
        columns = {name: table.get(name, table.close * np.nan).to_numpy(float) for name in PRICES}
        columns["open"] = np.where(columns["open"] == 0, np.nan, columns["open"])
        if "contract" in table or table.close.min() < 0:
            columns["contract"] = np.asarray(table.get("contract", ["front"] * len(table)), dtype=str)
        bars = Bars(np.arange(len(table)), columns)
        is_commodity = "contract" in columns or "SPOT" in path.stem
        split_risk = SplitRisk.NONE if is_commodity else SplitRisk.UNREPORTED
        assert find_suspect_bars(bars, split_risk=split_risk) == {}, path
        bar_count += len(bars)
    for path in data.glob("olps/*.csv"):
        for closes in pd.read_csv(path).cumprod().to_numpy().T:
            assert find_suspect_rows(closes, closes * np.nan, split_risk=SplitRisk.NONE) == [], path
            bar_count += len(closes)
    assert bar_count > 900_000
