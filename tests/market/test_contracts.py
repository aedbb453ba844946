import numpy as np
import pandas as pd
import pytest

from paperdesk.adapters.futures import normalize_contract_name
from paperdesk.config.roots import get_built_in_spec, read_built_in_roots
from paperdesk.market.calendar import format_day
from paperdesk.market.contracts import MONTH_CODES
from paperdesk.market.rolls import back_adjust_prices

# From the exchanges' published calendars.
LAST_TRADES = {
    "CL": "F15 2014-12-19 K20 2020-04-21 Z20 2020-11-20 N22 2022-06-21 F25 2024-12-19 N25 2025-06-20",
    "MCL": "Z21 2021-11-18 N22 2022-06-17 Z23 2023-11-17 F25 2024-12-18 G25 2025-01-17",
    "BZ": "V25 2025-08-29 F26 2025-11-28 G26 2025-12-30 V26 2026-08-28 Z26 2026-10-30",
    "B": "F15 2014-12-16 G16 2016-01-14 H16 2016-01-29 V20 2020-08-28 G24 2023-12-28 K24 2024-03-28",
    "RB": "F15 2014-12-31 K20 2020-04-30 M21 2021-05-28 F22 2021-12-31 J24 2024-03-28 Z24 2024-11-29",
    "HO": "F15 2014-12-31 K20 2020-04-30 M21 2021-05-28 F22 2021-12-31 J24 2024-03-28 Z24 2024-11-29",
    "G": "J14 2014-04-10 F15 2015-01-12 J17 2017-04-12 K20 2020-05-12 J24 2024-04-11 Z24 2024-12-12",
    "GC": "Z14 2014-12-29 J20 2020-04-28 Z21 2021-12-29 G24 2024-02-27 Z24 2024-12-27",
    "MGC": "M20 2020-06-26 Z21 2021-12-29 G24 2024-02-27 Z24 2024-12-27 J25 2025-04-28",
    "SI": "Z14 2014-12-29 K20 2020-05-27 H24 2024-03-26 K24 2024-05-29 Z24 2024-12-27",
    "ZW": "Z14 2014-12-12 K20 2020-05-14 N23 2023-07-14 H24 2024-03-14 Z24 2024-12-13",
}
FIRST_NOTICES = {
    "CLZ25": "2025-11-24",
    "RBF26": "2026-01-05",
    "HOF26": "2026-01-05",
    "GCJ24": "2024-03-28",
    "GCZ24": "2024-11-29",
    "SIH25": "2025-02-28",
    "ZWN24": "2024-06-28",
}


def parse_delivery_month(contract):
    return 12 * (2000 + int(contract[-2:])) + MONTH_CODES.index(contract[-3])


@pytest.mark.parametrize("root", read_built_in_roots())
def test_last_trade_dates(root):
    tokens = LAST_TRADES[root].split()
    assert [
        format_day(get_built_in_spec(root).get_last_trade_day(parse_delivery_month(code)))
        for code in tokens[::2]
    ] == tokens[1::2]


def test_first_notice_dates():
    assert {
        name: format_day(get_built_in_spec(name[:-3]).get_first_notice_day(parse_delivery_month(name)))
        for name in FIRST_NOTICES
    } == FIRST_NOTICES


def test_twenty_years_of_last_trade_dates(data):
    listed = pd.read_csv(data / "futures/ref/last_trade_dates.csv")
    listed["computed"] = [
        format_day(get_built_in_spec(name[:-3]).get_last_trade_day(parse_delivery_month(name)))
        for name in listed.contract
    ]
    # These match only if the day after Thanksgiving, or Christmas Eve, was no business day that year.
    assert listed.query("computed != last_trade").contract.tolist() == ["CLZ07", "CLF08", "CLZ11", "CLZ12"]


@pytest.mark.parametrize("market", ["BRENT_W", "CRUDE_W", "GOLD", "HEATOIL", "WHEAT"])
def test_back_adjustment_matches_pysystemtrade(data, market):
    daily, rolls = (
        pd.read_csv(data / f"futures/ref/pst_{market}_{part}.csv", index_col="DATETIME")
        for part in ("daily", "roll_prices")
    )
    daily = daily.dropna(subset="PRICE")
    prices = daily.PRICE.combine_first(rolls.PRICE)
    adjusted = back_adjust_prices(
        prices.to_numpy(), rolls.FORWARD.combine_first(prices).to_numpy(), "difference"
    )
    gap = np.abs(pd.Series(adjusted, prices.index)[daily.index] - daily.ADJUSTED).max(skipna=False)
    print(f"{market}: largest gap {gap:.1e}")
    assert gap < 1e-9


@pytest.mark.parametrize("text", ["CLK20", "clk2020", "CLK20.NYM", "K20", "2020-05", "202005", "20200500"])
def test_contract_names(text):
    assert (
        normalize_contract_name(text, get_built_in_spec("CL")),
        normalize_contract_name(text, get_built_in_spec("MCL")),
    ) == (
        "CLK20",
        "MCLK20",
    )


@pytest.mark.parametrize("text", ["RBK20", "CLK0", "CLA20", "2020-13", ""])
def test_invalid_contract_names_are_rejected(text):
    assert normalize_contract_name(text, get_built_in_spec("CL")) is None
