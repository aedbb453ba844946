"""A replay gives the money of a real account, or refuses and names entries that resolve each date."""

import re
import tomllib

import numpy as np
import pandas as pd
import pytest

import paperdesk
from paperdesk.errors import InputError
from tests.helpers import (
    build_fixed_weight_config,
    generate_bars,
    generate_contract_chain,
    read_alert_rows,
    read_table,
    write_config,
    write_future,
    write_instrument,
)

PRICES = ["open", "high", "low", "close"]
SHAPES = {
    "close": ["close"],
    "open-close": ["open", "close"],
    "ohlc": [*PRICES, "volume"],
    "close-splits": ["close", "splits"],
    "ohlc-splits": [*PRICES, "volume", "splits"],
}


def write_desk(directory, bars, kind="equity", start="2024-01-02", **settings):
    """Write a book that buys X for 100,000 at the close of `start`. Y only keeps the calendar running."""
    other = pd.DataFrame({"close": 10.0}, pd.date_range(start, "2024-03-29", freq="B", name="date"))
    instruments = {
        "X": write_instrument(directory, "X", bars, kind, lot=0, max_volume_share=0, **settings),
        "Y": write_instrument(directory, "Y", other),
    }
    config = build_fixed_weight_config(instruments, {"X": 1}, start=start, fill="close")
    return write_config(directory, config)


def replay_equity(directory, bars, kind="equity", end=None, **settings):
    result = paperdesk.replay(write_desk(directory, bars, kind, **settings), end=end)
    return result.equity.set_index("date").equity


def build_flat_bars(**factors):
    """Return bars at 100, multiplied by each factor from its day of January on. A key is such as `d8`."""
    bars = pd.DataFrame(100.0, pd.bdate_range("2024-01-02", "2024-03-29", name="date"), ["open", "close"])
    for key, factor in factors.items():
        bars.loc[f"2024-01-{key[1:]:0>2}" :] *= factor
    return bars


def parse_entries(error):
    lines = re.findall(r"^  (corrections = .*)", str(error), re.MULTILINE)
    return [tomllib.loads(line)["corrections"][0] for line in lines]


def get_entries(directory, bars, kind="equity", **settings):
    with pytest.raises(InputError) as refusal:
        replay_equity(directory, bars, kind, **settings)
    return parse_entries(refusal.value)


def list_keys(entry):
    return " ".join(key for key in entry if key != "date")


@pytest.mark.parametrize(
    ("kind", "factor", "expected"),
    [
        ("equity", 0.5, {"split": 100_000, "accept": 50_000}),
        ("equity", 1 / 1.5, {"split": 100_000, "accept": 66_666.67}),
        ("equity", 3, {"split": 100_000, "accept": 300_000}),
        ("equity", 0.01, {"unit": 100_000, "split": 100_000, "accept": 1_000}),
        ("crypto", 1000, {"unit": 100_000, "split": 100_000, "accept": 100_000_000}),
    ],
)
def test_each_suggested_entry_resolves_ambiguous_jump(tmp_path, kind, factor, expected):
    bars = build_flat_bars(d8=factor)
    equity = {
        list_keys(entry): replay_equity(tmp_path, bars, kind, corrections=[entry])["2024-01-08"]
        for entry in get_entries(tmp_path, bars, kind)
    }
    assert equity == pytest.approx(expected, abs=0.02)


def test_refusal_lists_every_date_and_exits_2(cli, tmp_path):
    bars = build_flat_bars(d8=100, d22=0.01, d29=0.25)
    exit_code, _, stderr = cli("replay", "-c", write_desk(tmp_path, bars))
    assert exit_code == 2
    assert re.findall(r"^X (\S+):", stderr, re.MULTILINE) == ["2024-01-08", "2024-01-22", "2024-01-29"]
    first_entries = {entry["date"]: entry for entry in reversed(parse_entries(stderr))}
    assert set(replay_equity(tmp_path, bars, corrections=[*first_entries.values()])) == {100_000}


def test_inverted_split_is_refused_again(tmp_path):
    entry = {"date": "2024-01-08", "split": 0.25}
    assert get_entries(tmp_path, build_flat_bars(d8=0.25), corrections=[entry])[0]["split"] == 4


def test_bad_tick_and_jump_after_end_need_no_answer(tmp_path):
    bars = build_flat_bars(d8=100, d9=0.01, d22=0.5)
    assert set(replay_equity(tmp_path, bars, end="2024-01-19")) == {100_000}


def test_replay_cannot_end_on_unconfirmed_crash(tmp_path):
    bars = build_flat_bars(d8=0.2)
    assert replay_equity(tmp_path, bars, "crypto", end="2024-01-10").iloc[-1] == 20_000
    (entry,) = get_entries(tmp_path, bars, "crypto", end="2024-01-09")
    assert replay_equity(tmp_path, bars, "crypto", corrections=[entry])["2024-01-08"] == 20_000


def test_last_bar_can_be_rejected_or_replaced(tmp_path):
    bars = build_flat_bars(d8=100)[:"2024-01-08"]
    rejection = get_entries(tmp_path, bars)[-1]
    assert replay_equity(tmp_path, bars, corrections=[rejection]).iloc[-1] == 100_000
    replacement = {"date": "2024-01-08", "close": 41.5}
    assert replay_equity(tmp_path, bars, corrections=[replacement]).iloc[-1] == 41_500


def test_new_listing_does_not_answer_crash_before_delisting(tmp_path):
    bars = build_flat_bars(d8=0.07).drop(pd.bdate_range("2024-01-10", "2024-03-01"))
    (entry,) = get_entries(tmp_path, bars, "crypto")
    assert replay_equity(tmp_path, bars, "crypto", corrections=[entry]).iloc[-1] == 7_000


@pytest.mark.parametrize("contracts", [["CLH24"], None])
def test_unit_change_of_futures_is_converted_back(tmp_path, contracts):
    def replay_chain(chain, **settings):
        config = build_fixed_weight_config({"X": write_future(tmp_path, "CL", chain, **settings)}, {"X": 1})
        return paperdesk.replay(write_config(tmp_path, config)).equity.equity.tolist()

    chain = generate_contract_chain("CL", "2023-12-01", "2024-02-29", lambda row, index: 70 + index + row / 8)
    expected = replay_chain(chain)
    chain.loc[(chain.index >= "2024-01-08") & chain.contract.isin(contracts or chain.contract), "close"] *= (
        100
    )
    with pytest.raises(InputError, match="X 2024-01-08") as refusal:
        replay_chain(chain)
    assert replay_chain(chain, corrections=parse_entries(refusal.value)[:1]) == pytest.approx(expected)


def test_adjusted_prices_exclude_split(tmp_path):
    assert replay_equity(tmp_path, build_flat_bars(d8=0.5), prices="adjusted")["2024-01-08"] == 50_000


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([{}], "needs either"),
        ([{"accept": True, "reject": True}], "needs either"),
        ([{"open": 5, "accept": True}], "`open` needs `close`"),
        ([{"close": -5}], "only futures"),
        ([{"split": 0}], "split"),
        ([{"accept": True}, {"split": 2}], "listed twice"),
    ],
)
def test_invalid_correction_is_refused(tmp_path, entries, message):
    corrections = [{"date": "2024-01-08"} | entry for entry in entries]
    with pytest.raises(InputError, match=message):
        replay_equity(tmp_path, build_flat_bars(), corrections=corrections)


def plant_event(random, bars, event, date):
    """Change `bars` from `date` on. Return the value per original share, and the keys of the true answer."""
    values = bars.close.copy()
    if event == "split":
        ratio = float(random.choice([2, 3, 4, 5, 10, 20, 1 / 2, 1 / 5, 1 / 10]))
        bars.loc[date:, PRICES] /= ratio
        bars.loc[date, "splits"] = ratio
        return values, {"split": ratio}
    if event == "unit":
        factor = float(random.choice([100, 1e3, 1e4, 1e-2, 1e-3]))
        bars.loc[date:, PRICES] *= factor
        return values, {"unit": 1 / factor}
    if event == "crash":
        open_price = bars.open[date]
        bars.loc[date:, PRICES] *= random.choice([0.5, 0.25, 0.1, 0.01, *random.uniform(0.02, 0.7, 4)])
        if random.random() < 0.5:
            bars.loc[date, ["open", "high"]] = open_price
        return bars.close.copy(), {"accept": True}
    if event == "halt":
        halted_dates = bars[date:].index[: random.integers(1, 12)]
        bars.loc[halted_dates, PRICES] = bars.close.shift()[date]
        bars.loc[halted_dates, "volume"] = 0
        bars.loc[bars.index > halted_dates[-1], PRICES] *= random.uniform(0.7, 1.3)
        return bars.close.copy(), None
    bars.loc[date:, "close"] = np.nan
    return bars.close.dropna(), None


@pytest.mark.parametrize("event", ["split", "crash", "unit", "halt", "delisting"])
@pytest.mark.parametrize("shape", SHAPES)
def test_random_event_matches_expected_equity_or_is_refused(tmp_path, event, shape):
    for seed in range(4):
        random = np.random.default_rng([seed, *f"{event} {shape}".encode()])
        kind = "equity" if event == "split" or seed % 2 else "crypto"
        bars = generate_bars(random.integers(2**32), "2023-12-01", "2024-03-29", weekends=kind == "crypto")
        bars["splits"] = 0.0
        date = f"{random.choice(pd.bdate_range('2024-01-04', '2024-02-09').date)}"
        values, answer = plant_event(random, bars, event, date)
        bars = bars.dropna()[SHAPES[shape]]
        settings = {"prices": "raw"} if "splits" in bars else {}
        try:
            equity = replay_equity(tmp_path, bars, kind, **settings)
        except InputError as error:
            assert answer and f"X {date}: " in str(error)
            entries = [entry for entry in parse_entries(error) if entry.keys() == {"date", *answer}]
            assert len(entries) == 1
            equity = replay_equity(tmp_path, bars, kind, corrections=[entries[0] | answer], **settings)
        expected = 100_000 * values.reindex(equity.index, method="ffill") / values["2024-01-02"]
        # A gap that is confirmed by persistence is booked on its third bar.
        confirming_dates = bars[date:].index[:2] if event == "crash" else []
        is_stale = equity.index.isin(confirming_dates) & (equity == equity.shift())
        if event == "crash" and "high" in bars and bars.open[date] > 0.9 * bars.close.shift()[date]:
            assert not is_stale.any()
        np.testing.assert_allclose(equity[~is_stale], expected[~is_stale], atol=0.05, rtol=1e-6)


def write_rate_desk(directory, rates):
    config = build_fixed_weight_config({"X": write_instrument(directory, "X", build_flat_bars())}, {"X": 0})
    return write_config(directory, config | {"cash_rate": write_instrument(directory, "R", rates)["source"]})


@pytest.mark.parametrize("bad_rate", [500, 50, 0.05])
def test_bad_cash_rate_is_withheld(tmp_path, bad_rate):
    rates = build_flat_bars()[["close"]] / 20
    expected = paperdesk.replay(write_rate_desk(tmp_path, rates)).equity
    rates.loc["2024-01-12"] = bad_rate
    result = paperdesk.replay(write_rate_desk(tmp_path, rates), state=tmp_path / "state")
    assert result.equity.equity.tolist() == expected.equity.tolist()
    assert read_alert_rows(tmp_path / "state", "date", "kind") == [
        ("2024-01-12", "suspect-bar"),
        ("2024-01-15", "suspect-bar-cleared"),
    ]


def test_cash_rate_in_another_unit_is_refused(tmp_path):
    with pytest.raises(InputError, match="on 2024-01-12, 500% follows 5%"):
        paperdesk.replay(write_rate_desk(tmp_path, build_flat_bars(d12=100)[["close"]] / 20))


@pytest.mark.parametrize("directory_name", ["coins", "funds", "abroad"])
def test_real_history_has_no_withheld_bar(data, tmp_path, directory_name):
    paths = [path for path in sorted(data.glob(f"{directory_name}/*.csv")) if "eurofxref" not in path.name]
    kind = "crypto" if directory_name == "coins" else "equity"
    instruments = {path.stem: {"kind": kind, "source": f"file:{path}", "lot": 0} for path in paths}
    config = build_fixed_weight_config(instruments, {paths[0].stem: 0}, start="1990-01-02")
    paperdesk.replay(write_config(tmp_path, config), state=tmp_path / "state")
    assert len(paths) >= 8
    assert read_table(tmp_path / "state", "suspects").empty


def test_real_coin_crashes_are_booked_on_their_own_days(data, tmp_path):
    paths = sorted(data.glob("coins/*.csv"))
    for path in paths:
        closes = pd.read_csv(path, index_col="date", parse_dates=True).close
        instrument = {"kind": "crypto", "source": f"file:{path}", "max_volume_share": 0}
        start = f"{closes.index[0].date()}"
        config = build_fixed_weight_config({"X": instrument}, {"X": 1}, start=start, fill="close", cash=1e6)
        equity = paperdesk.replay(write_config(tmp_path, config)).equity.set_index("date").equity
        np.testing.assert_allclose(equity[closes.index], 1e6 * closes / closes.iloc[0], atol=0.02, rtol=1e-7)
    assert len(paths) == 8
