"""An instrument whose bars end is closed at its last price, in a live desk as in a replay."""

import numpy as np
import pandas as pd
import pytest

import paperdesk
from paperdesk.engine.verify import verify_ledger
from paperdesk.errors import InputError
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.inputs import read_market_data
from paperdesk.market.calendar import MIN_DAY, Span, to_day
from tests.helpers import (
    build_fixed_weight_config,
    read_alert_rows,
    read_exports,
    read_table,
    run_cycle,
    select_rows,
    write_instrument,
)

DATES = pd.bdate_range("2023-12-01", "2024-04-30", name="date")


def build_prices(payouts=(), relisting_close=np.nan):
    """Return closes of 50 through 2024-01-08, and of `relisting_close` from 2024-03-18."""
    prices = pd.DataFrame({"close": np.nan, "dividends": 0.0}, DATES)
    prices.loc[:"2024-01-08", "close"] = 50
    prices.loc["2024-03-18":, "close"] = relisting_close
    for date, amount in dict(payouts).items():
        prices.loc[date, "dividends"] = amount
    return prices[prices.close.notna() | (prices.dividends > 0)]


def write_desk(directory, prices, **settings):
    """Return a book of 100,000 that buys 2,000 shares of A. The bars of B keep the desk running."""
    instruments = {
        "A": write_instrument(directory, "A", prices, prices="raw", **settings),
        "B": write_instrument(directory, "B", pd.DataFrame({"close": 100}, DATES)),
    }
    return build_fixed_weight_config(instruments, {"A": 1}, dividends="cash")


@pytest.mark.parametrize(
    ("payouts", "closing_price", "expected_equity"),
    [
        ({}, 50, 100_000),
        ({"2024-01-10": 2}, 50, 104_000),
        ({"2024-01-10": 52}, 52, 104_000),
        ({"2024-01-10": 30, "2024-01-24": 18, "2024-02-20": 1}, 48, 98_000),
        ({"2024-02-20": 2}, 50, 104_000),
        ({"2024-02-20": 45}, 50, 90_000),
    ],
)
def test_delisting_and_final_payouts_are_equal_live_and_in_replay(
    tmp_path, payouts, closing_price, expected_equity
):
    prices = build_prices(payouts, relisting_close=400)
    for date in ("01-08", "02-06", "02-07", "02-19", "02-20", "03-15", "03-18", "03-22"):
        config = write_desk(tmp_path, prices[: f"2024-{date}"])
        run_cycle(config, tmp_path / "live", f"2024-{date}")
    result = paperdesk.replay(config, end="2024-03-22", state=tmp_path / "replay")
    assert select_rows(result.fills, "date", "quantity", "price", "reason")[1:] == [
        ("2024-02-07", -2000, closing_price, "delisting")
    ]
    assert result.equity.equity.iloc[-1] == expected_equity
    tables = ("equity", "fills", "actions", "bars")
    assert read_exports(tmp_path / "live", tables) == read_exports(tmp_path / "replay", tables)
    assert read_alert_rows(tmp_path / "live", "date", "kind") == [
        ("2024-01-09", "missing-bar"),
        *[("2024-02-07", kind) for kind in ("missing-bar-cleared", "delisted")],
    ]
    assert verify_ledger(tmp_path / "live").startswith("verified")
    with Ledger.open_readonly(tmp_path / "live") as ledger:
        bars = read_market_data(ledger, {"A": None}, Span(MIN_DAY, to_day("2024-03-22"))).bars["A"]
    assert bars["close"][-1] == 400 and set(bars["index"].tolist()) == {50}


@pytest.mark.parametrize(("delist_after_days", "expected_dates"), [(0, []), (12, ["2024-01-22"]), (80, [])])
def test_delisting_is_on_first_session_after_timeout(tmp_path, delist_after_days, expected_dates):
    config = write_desk(tmp_path, build_prices(relisting_close=51), delist_after_days=delist_after_days)
    assert [date for (date,) in select_rows(paperdesk.replay(config).fills, "date")[1:]] == expected_dates


def test_monthly_prices_are_not_delisted(tmp_path):
    prices = pd.DataFrame({"close": 50}, pd.date_range("2023-12-01", "2024-04-30", freq="BME", name="date"))
    assert paperdesk.replay(write_desk(tmp_path, prices)).fills.reason.tolist() == ["rebalance"]


def test_failed_source_is_not_delisted(tmp_path):
    config = write_desk(tmp_path, build_prices(), delist_after_days=10)
    config["daemon"] = {"grace_days": 0}
    run_cycle(config, tmp_path / "state", "2024-01-08")
    (tmp_path / "A.csv").unlink()
    with pytest.raises(InputError, match="No such file"):
        run_cycle(config, tmp_path / "state", "2024-02-29")
    run_cycle(config, tmp_path / "state", "2024-02-29")
    assert read_table(tmp_path / "state", "fills").reason.tolist() == ["rebalance"]
    write_desk(tmp_path, build_prices())
    run_cycle(config, tmp_path / "state", "2024-03-05")
    assert select_rows(read_table(tmp_path / "state", "fills"), "date", "reason")[1:] == [
        ("2024-03-01", "delisting")
    ]


def test_source_of_delisted_instrument_may_fail(tmp_path):
    config = write_desk(tmp_path, build_prices())
    run_cycle(config, tmp_path / "state", now="2024-02-10T01:00Z")
    alert_count = len(read_table(tmp_path / "state", "alerts"))
    (tmp_path / "A.csv").unlink()
    run_cycle(config, tmp_path / "state", now="2024-02-13T01:00Z")
    assert select_rows(read_table(tmp_path / "state", "days"), "date", "label")[-1] == ("2024-02-12", "live")
    assert len(read_table(tmp_path / "state", "alerts")) == alert_count


def test_position_is_not_closed_at_price_that_withheld_bars_contradict(tmp_path):
    prices = build_prices()
    run_cycle(write_desk(tmp_path, prices[:"2024-01-04"]), tmp_path / "state", "2024-01-04")
    prices.loc["2024-01-05":, "close"] = 0.5
    run_cycle(write_desk(tmp_path, prices), tmp_path / "state", "2024-02-29")
    assert read_table(tmp_path / "state", "fills").reason.tolist() == ["rebalance"]
    run_cycle(write_desk(tmp_path, prices[:"2024-01-04"]), tmp_path / "state", "2024-03-08")
    assert read_table(tmp_path / "state", "fills").reason.tolist() == ["rebalance"]


def test_dividend_reported_after_last_bar_is_paid_with_delisting(tmp_path):
    run_cycle(write_desk(tmp_path, build_prices()), tmp_path / "state", "2024-01-19")
    config = write_desk(tmp_path, build_prices({"2024-01-05": 1}))
    for date in ("2024-02-07", "2024-02-14"):
        run_cycle(config, tmp_path / "state", date)
        assert read_table(tmp_path / "state", "equity").equity.iloc[-1] == 102_000
