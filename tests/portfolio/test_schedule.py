import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import paperdesk
from paperdesk.engine.verify import verify_ledger
from paperdesk.errors import InputError
from tests.helpers import generate_bars, read_exports, read_table, run_cycle, write_config, write_instrument

MOVING_AVERAGE_STRATEGY = """\
from paperdesk import Strategy

class MovingAverage(Strategy):
    rebalance = "month-end"

    def decide(self, view):
        closes = view.prices["SPY"].resample("ME").last()
        return {"SPY": float(closes.iloc[-1] > closes.iloc[-10:].mean())}
"""


def build_config(instruments, start, strategy="equal-weight", **book):
    costs = {"fee_bps": 0, "slippage_bps": 0}
    return {
        "start": start,
        "instruments": instruments,
        "books": {"b": {"strategy": strategy, **costs, **book}},
    }


def list_dates(targets):
    return sorted(set(targets.date.dt.strftime("%Y-%m-%d")))


def replay_dates(instruments, start, end=None, **book):
    return list_dates(paperdesk.replay(build_config(instruments, start, **book), end=end).targets)


def get_fund_instruments(data, *names):
    return {name: {"kind": "equity", "source": f"file:{data}/funds/{name}.csv"} for name in names}


def read_fund(data, name):
    return pd.read_csv(data / "funds" / f"{name}.csv", index_col="date", parse_dates=True)


def compute_yearly_returns(data, weights):
    """Return the yearly returns in percent of trading to `weights` at the next opens, without borrowing."""
    funds = {name: read_fund(data, name)[weights.index[0] : "2025"] for name in weights}
    closes = pd.DataFrame({name: fund.adj_close for name, fund in funds.items()})
    opens = pd.DataFrame({name: fund.open * fund.adj_close / fund.close for name, fund in funds.items()})
    shares, cash, equity, target_shares = np.zeros(len(funds)), 1.0, [], None
    for date, open_prices, close_prices in zip(
        closes.index, opens.to_numpy(), closes.to_numpy(), strict=True
    ):
        if target_shares is not None:
            sales, purchases = np.maximum(shares - target_shares, 0), np.maximum(target_shares - shares, 0)
            cash += sales @ open_prices
            if (cost := purchases @ open_prices) > max(cash, 0):
                purchases *= cash / cost
            cash -= purchases @ open_prices
            shares, target_shares = shares - sales + purchases, None
        equity.append(cash + shares @ close_prices)
        if date in weights.index:
            target_shares = weights.loc[date].to_numpy() * equity[-1] / close_prices
    return to_yearly_returns(pd.Series(equity, closes.index))


def to_yearly_returns(equity):
    return equity.resample("YE").last().pct_change()["2008":"2025"] * 100


def replay_yearly_returns(config):
    equity = paperdesk.replay(config, end="2025-12-31").equity.set_index("date").equity
    return to_yearly_returns(equity)


def select_month_ends(series):
    return series.groupby(series.index.to_period("M")).tail(1)


def test_month_end_sixty_forty_matches_pandas(data):
    month_ends = select_month_ends(read_fund(data, "VTI").close).loc["2007-11-30":].index
    weights = {"VTI": 0.6, "BND": 0.4}
    expected = compute_yearly_returns(data, pd.DataFrame(weights, month_ends))
    config = build_config(
        get_fund_instruments(data, *weights),
        "2007-11-30",
        "fixed",
        params={"weights": weights},
        rebalance="month-end",
    )
    differences = (replay_yearly_returns(config) - expected).abs()
    assert differences.count() == 18 and differences.max() < 0.05, differences


def test_ten_month_moving_average_matches_pandas(data, tmp_path):
    closes = select_month_ends(read_fund(data, "SPY").adj_close)
    weights = (closes > closes.rolling(10).mean()).astype(float).to_frame("SPY")["2007-11-30":]
    (tmp_path / "own.py").write_text(MOVING_AVERAGE_STRATEGY)
    config = build_config(get_fund_instruments(data, "SPY"), "2007-11-30", f"{tmp_path}/own.py:MovingAverage")
    differences = (replay_yearly_returns(config) - compute_yearly_returns(data, weights)).abs()
    assert differences.count() == 18 and differences.max() < 0.05, differences


@pytest.mark.parametrize(
    ("rebalance", "frequency"),
    [("week-end", "W"), ("month-end", "M"), ("quarter-end", "Q"), ("year-end", "Y")],
)
def test_file_without_calendar_decides_on_last_sessions(data, rebalance, frequency):
    dates = read_fund(data, "SPY")["2013-01-02":"2024-12-31"].index.to_series()
    expected = sorted({"2013-01-02", *dates.groupby(dates.dt.to_period(frequency)).max().astype(str)})
    instruments = get_fund_instruments(data, "SPY")
    # The last week of 2024 ends in 2025.
    expected = expected[:-1] if frequency == "W" else expected
    assert replay_dates(instruments, "2013-01-02", "2024-12-31", rebalance=rebalance) == expected


def test_targets_independent_of_start_date(data):
    instruments = get_fund_instruments(data, "VTI", "BND")
    targets = [
        paperdesk.replay(
            build_config(instruments, start, "inverse-volatility", rebalance="month-end"), end="2021-12-31"
        )
        .targets.query("date >= '2018-03-28'")
        .reset_index(drop=True)
        for start in ("2016-01-04", "2017-07-19", "2018-03-27")
    ]
    assert {"2018-03-29", "2021-05-28"} <= set(list_dates(targets[0]))
    for other_targets in targets[1:]:
        pd.testing.assert_frame_equal(other_targets, targets[0])


def test_unlisted_closure_moves_decision_to_next_session(tmp_path):
    bars = generate_bars(0, "2023-12-01", "2024-03-05").drop(pd.to_datetime(["2024-01-31"]))
    instruments = {"A": write_instrument(tmp_path, "A", bars)}
    assert replay_dates(instruments, "2024-01-10", rebalance="month-end") == [
        "2024-01-10",
        "2024-02-01",
        "2024-02-29",
    ]


def test_configured_calendar_determines_last_session(tmp_path):
    bars = generate_bars(0, "2024-12-27", "2024-12-30")
    instruments = {"A": write_instrument(tmp_path, "A", bars, calendar="XETR")}
    assert replay_dates(instruments, "2024-12-27", rebalance="year-end") == ["2024-12-27", "2024-12-30"]


@pytest.mark.parametrize(
    ("kind", "weekdays", "expected_days"),
    [("equity", [6, 0, 1, 2, 3], [9, 11, 18]), ("crypto", range(7), [9, 14, 21])],
    ids=["Sunday to Thursday", "every day"],
)
def test_week_end_follows_trading_week(tmp_path, kind, weekdays, expected_days):
    bars = generate_bars(0, "2023-12-01", "2024-01-22", weekends=True)
    instruments = {"A": write_instrument(tmp_path, "A", bars[bars.index.day_of_week.isin(weekdays)], kind)}
    dates = replay_dates(instruments, "2024-01-09", rebalance="week-end")
    assert dates == [f"2024-01-{day:02}" for day in expected_days]


def test_live_desk_decides_before_holiday_and_equals_replay(tmp_path):
    holidays = pd.to_datetime(["2024-01-15", "2024-02-19", "2024-03-29"])
    bars, state = generate_bars(0, "2024-01-02", "2024-04-02").drop(holidays), tmp_path / "live"
    for date in bars["2024-03-26":].index:
        instruments = {"A": write_instrument(tmp_path, "A", bars[:date])}
        config = build_config(instruments, "2024-03-26", rebalance="quarter-end")
        run_cycle(config, state, now=f"{date + pd.Timedelta(hours=25)}Z")
    assert list_dates(read_table(state, "targets")) == ["2024-03-26", "2024-03-28"]
    paperdesk.replay(config, state=tmp_path / "replay")
    assert read_exports(tmp_path / "replay") == read_exports(state)
    assert "recomputed 2024-03-26 to 2024-04-02" in verify_ledger(state)


@pytest.mark.parametrize(
    ("declaration", "book", "expected_count"),
    [
        ('rebalance = "month-end"', {}, 3),
        ('rebalance = "month-end"', {"rebalance_every": 10}, 5),
        ("rebalance_every = 10", {"rebalance": "month-end"}, 3),
        ("rebalance: int = 21", {}, 43),
        ("def rebalance(self): pass", {}, 43),
    ],
)
def test_book_overrides_strategy_schedule(tmp_path, declaration, book, expected_count):
    source = f"class Own(Strategy):\n    {declaration}\n    def decide(self, view): return dict(A=1)\n"
    (tmp_path / "own.py").write_text("from paperdesk import Strategy\n" + source)
    instruments = {"A": write_instrument(tmp_path, "A", generate_bars(0, "2024-01-02", "2024-02-29"))}
    assert (
        len(replay_dates(instruments, "2024-01-02", strategy=f"{tmp_path}/own.py:Own", **book))
        == expected_count
    )


def test_invalid_schedules_refused(tmp_path):
    instruments = {"SPY": write_instrument(tmp_path, "A", generate_bars(0, "2024-01-02", "2024-01-09"))}
    with pytest.raises(InputError, match="`rebalance` and `rebalance_every` are both set"):
        replay_dates(instruments, "2024-01-02", rebalance="month-end", rebalance_every=5)
    (tmp_path / "own.py").write_text(MOVING_AVERAGE_STRATEGY.replace("month-end", "monthly"))
    with pytest.raises(InputError, match=r"rebalance should be one of week-end, .* not 'monthly'"):
        replay_dates(instruments, "2024-01-02", strategy=f"{tmp_path}/own.py:MovingAverage")


@pytest.mark.parametrize(("book", "run_count"), [({}, 1), ({"rebalance": "month-end"}, 2)])
def test_replay_of_files_loads_no_calendar_after_first_use(tmp_path, book, run_count):
    instruments = {"A": write_instrument(tmp_path, "A", generate_bars(0, "2024-01-02", "2024-01-09"))}
    path = write_config(tmp_path, build_config(instruments, "2024-01-02", **book))
    code = (
        f"import sys, paperdesk; paperdesk.replay({str(path)!r}); print('exchange_calendars' in sys.modules)"
    )
    outputs = [subprocess.check_output([sys.executable, "-c", code], text=True) for _ in range(run_count)]
    assert outputs[-1] == "False\n"
