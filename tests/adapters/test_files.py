"""Raw prices, dividends and splits are derived from whichever columns a file has."""

import numpy as np
import pandas as pd
import pytest

from paperdesk.adapters.base import Request
from paperdesk.adapters.files import FileSource
from paperdesk.errors import InputError
from paperdesk.market.calendar import format_day
from tests.helpers import generate_bars


@pytest.fixture
def read_csv_feed(tmp_path):
    def read_feed(text, prices=None):
        (tmp_path / "p.csv").write_text(text)
        return FileSource(tmp_path).fetch_feed(Request("p.csv", "equity", prices=prices))

    return read_feed


# One history: 200, then 198 after a dividend of 2, then 100 after a 2-for-1 split.
@pytest.mark.parametrize(
    ("columns", "values", "prices"),
    [
        ("close,dividends,splits", ["200,0,0", "198,2,0", "100,0,2"], "raw"),
        ("close,dividends,splits", ["100,0,0", "99,1,0", "100,0,2"], "split-adjusted"),
        ("close,adj_close", ["200,99", "198,99", "100,100"], None),
        ("close,adj_close,dividends,splits", ["200,198,0,0", "198,198,2,0", "100,100,0,2"], None),
        ("close,adj_close,dividends,splits", ["200,200,0,0", "198,198,2,0", "100,100,0,2"], "raw"),
        ("close,adj_close,splits", ["200,99,0", "198,99,0", "100,100,2"], None),
        ("close,adj_close,splits", ["100,99,0", "99,99,0", "100,100,2"], None),
        ("close,adj_close,dividends,splits", ["200,99,0,1", "198,99,2,1", "100,100,0,2"], None),
        ("close,adj_close,dividends,splits", ["100,99,0,0", "99,99,1,0", "100,100,0,2"], None),
    ],
)
def test_every_price_basis_yields_raw_prices(read_csv_feed, columns, values, prices):
    feed = read_csv_feed(
        f"date,{columns}\n" + "".join(f"2024-01-0{day},{row}\n" for day, row in enumerate(values, 2)), prices
    )
    assert feed.bars["close"].tolist() == [200, 198, 100]
    assert [(format_day(day), *rest) for day, *rest in feed.actions] == [
        ("2024-01-03", "dividend", 2),
        ("2024-01-04", "split", 2),
    ]


def test_adjusted_prices_do_not_double_count_dividends(read_csv_feed):
    assert read_csv_feed("date,close,dividends\n2024-01-02,99,0\n2024-01-03,99,1\n", "adjusted").actions == []
    with pytest.raises(InputError, match="set prices"):
        read_csv_feed("date,close,adj close,dividends\n2024-01-02,99,99,0\n2024-01-03,99,99,1\n")


@pytest.mark.parametrize(
    "rows",
    [
        ["100,49.5,0", "99,49.5,0", "99,49.5,1"],  # listed on the payment date
        ["100,99,0", "99,99,0", "99,99,1"],
        ["100,49.5,0", "99,49.5,1", "99,49.5,1"],  # carried forward
        ["100,49.5,0", "99,49.5,0.01"],  # in pounds, beside prices in pence
        ["200,99,0", "99,99,1"],  # on the day of a split that is not listed
        ["100,49.5,0", ",,1", "99,49.5,0"],  # on a day with no bar
    ],
)
def test_dividend_inconsistent_with_adjusted_close_is_rejected(read_csv_feed, rows):
    lines = [f"2024-01-0{day},{row}" for day, row in enumerate(rows, 2)]
    with pytest.raises(InputError, match=r"the dividend of 2024-01-0[34]; .*read\.columns\.dividend = 0"):
        read_csv_feed("\n".join(["date,close,adj_close,dividend", *lines]))


def test_boundary_between_downloads_is_not_split(read_csv_feed):
    lines = ["2024-01-02,100,99", "2024-01-03,99,99", "2024-01-04,100,98", "2024-01-05,98,98"]
    actions = read_csv_feed("\n".join(["date,close,adj_close", *lines])).actions
    assert [action[1:] for action in actions] == [("dividend", 1), ("dividend", 2)]


@pytest.mark.parametrize(
    "titles",
    ["Schluss,Adj. Schluss", "Close,Close (adjusted)", "NAV,Adjusted NAV", "Unadjusted,Adjusted,Close"],
)
def test_adjusted_close_titles_are_recognized(read_csv_feed, titles):
    rows = [",".join(row[: titles.count(",") + 1]) for row in (["100", "98", "100"], ["98"] * 3)]
    (action,) = read_csv_feed(f"date,{titles}\n2024-01-02,{rows[0]}\n2024-01-03,{rows[1]}\n").actions
    assert action[1:] == ("dividend", 2)


def test_capital_gains_are_paid_once(read_csv_feed):
    text = "date,close,dividends,Capital Gains\n2024-01-02,99,0,0\n2024-01-03,93,1,5\n2024-01-04,87,6,5\n"
    assert [action.value for action in read_csv_feed(text, "raw").actions] == [6, 6]


def test_open_is_ignored_with_only_adjusted_close(read_csv_feed):
    bars = read_csv_feed("date,open,adj close\n2024-01-02,100,75\n").bars
    assert np.isnan(bars["open"][0]) and bars["close"][0] == 75


def test_adjusted_close_rounding_is_not_dividend(read_csv_feed):
    prices = generate_bars(0, "2020-01-01", "2021-12-31")[["close"]]
    prices = prices.assign(adj_close=prices.close * 0.31).round(2)
    prices.iloc[-1] += 0.001
    assert read_csv_feed(prices.to_csv()).actions == []


def test_implied_spy_dividends_match_actual_dividends(data):
    feed = FileSource(data).fetch_feed(Request("daily/SPY.csv", "equity"))
    expected = pd.read_csv(data / "daily/SPY_actions.csv").query("dividends > 0 and date <= '2026-02-27'")
    assert [format_day(action.ex_day) for action in feed.actions] == expected.date.tolist()
    np.testing.assert_allclose([action.value for action in feed.actions], expected.dividends, atol=0.002)


def test_apple_split_is_undone(data):
    feed = FileSource(data).fetch_feed(Request("daily/AAPL_actions.csv", "equity"))
    assert [(format_day(day), value) for day, kind, value in feed.actions if kind == "split"] == [
        ("2020-08-31", 4)
    ]
    assert (feed.bars["close"][0], feed.actions[0].value) == pytest.approx((172.26, 0.63))
