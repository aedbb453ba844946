"""Whole replays against worked calculations. 2024-01-01 was a Monday."""

import pandas as pd
import pytest

import paperdesk
from tests.helpers import build_fixed_weight_config, select_rows, write_instrument


def replay_fixed_weights(instruments, weights, cash_rate=0.0, **book):
    config = build_fixed_weight_config(instruments, weights, start="2024-01-01", cash=10_000, **book)
    return paperdesk.replay(config | {"cash_rate": cash_rate})


def format_bars(*lines, columns="open,close"):
    return f"date,{columns}\n" + "".join(f"2024-01-{line}\n" for line in lines)


def test_fees_and_slippage(tmp_path):
    prices = format_bars("01,99,100", "02,101,102", "03,103,104.5")
    result = replay_fixed_weights(
        {"A": write_instrument(tmp_path, "A", prices)}, {"A": 0.5}, fee_bps=10, slippage_bps=5
    )
    # 50 shares at 101 * 1.0005 = 101.0505 cost 5,052.525, or 5,052.53; the fee is 5.05.
    assert select_rows(result.fills, "date", "quantity", "fee", "reason", "decided") == [
        ("2024-01-02", 50, 5.05, "rebalance", "2024-01-01")
    ]
    assert result.fills.price[0] == pytest.approx(101.0505)
    assert select_rows(result.equity, "equity", "cash", "price_moves", "fees", "slippage") == [
        (10_000, 10_000, 0, 0, 0),
        (10_042.42, 4_942.42, 50, 5.05, 2.53),
        (10_167.42, 4_942.42, 125, 0, 0),
    ]


DIVIDEND_BARS = format_bars(
    "01,100,100,0", "02,100,100,0.5", "03,98,98,2.125", "04,99,99,0", columns="open,close,dividends"
)


def test_dividend_is_paid_on_previous_close_position(tmp_path):
    result = replay_fixed_weights(
        {"A": write_instrument(tmp_path, "A", DIVIDEND_BARS, prices="raw")}, {"A": 1}, dividends="cash"
    )
    assert select_rows(result.equity, "equity", "cash", "dividends") == [
        (10_000, 10_000, 0),
        (10_000, 0, 0),
        (10_012.50, 212.50, 212.50),
        (10_112.50, 212.50, 0),
    ]


def test_dividend_is_reinvested_at_next_open(tmp_path):
    result = replay_fixed_weights(
        {"A": write_instrument(tmp_path, "A", DIVIDEND_BARS, prices="raw")}, {"A": 1}
    )
    assert select_rows(result.fills, "date", "quantity", "price", "reason")[1:] == [
        ("2024-01-04", 2, 99, "dividend")
    ]
    assert select_rows(result.equity, "equity", "cash")[-1] == (10_112.50, 14.50)


def test_split_rescales_position_and_sells_odd_lot(tmp_path):
    prices = format_bars("01,90,90,0", "02,90,90,0", "03,60,61,1.5", columns="open,close,splits")
    result = replay_fixed_weights({"A": write_instrument(tmp_path, "A", prices, prices="raw")}, {"A": 1})
    # 111 shares become 166.5.
    assert select_rows(result.fills, "quantity", "price", "fee", "reason") == [
        (111, 90, 0, "rebalance"),
        (-0.5, 60, 0, "split"),
    ]
    assert select_rows(result.positions, "quantity") == [(111,), (166,)]
    assert select_rows(result.equity, "equity", "cash")[-1] == (10_166, 40)


def test_split_rescales_open_order(tmp_path):
    prices = format_bars("01,400,400,0", "02,100,101,4", columns="open,close,splits")
    result = replay_fixed_weights({"A": write_instrument(tmp_path, "A", prices, prices="raw")}, {"A": 0.8})
    assert select_rows(result.fills, "quantity", "price") == [(80, 100)]
    assert select_rows(result.equity, "equity", "cash")[-1] == (10_080, 2_000)


def test_weekend_orders_in_book_with_crypto(tmp_path):
    fund = format_bars("05,50,50", "08,50,52")
    coin = format_bars("05,2000,2000", "06,2000,2400", "07,2400,2500", "08,2500,2600")
    instruments = {
        "F": write_instrument(tmp_path, "F", fund),
        "C": write_instrument(tmp_path, "C", coin, "crypto"),
    }
    result = replay_fixed_weights(instruments, {"F": 0.5, "C": 0.5}, rebalance_every=1)
    # Saturday: 11,000 of equity targets 5,500 / 2,400 = 2.29166666 coins, so 0.20833334 are sold on Sunday.
    # Sunday: 11,229.17 targets 2.245834 coins and 112 shares; that order replaces Friday's and Saturday's.
    assert select_rows(result.fills, "date", "instrument", "quantity", "price", "decided") == [
        ("2024-01-06", "C", 2.5, 2000, "2024-01-05"),
        ("2024-01-07", "C", -0.20833334, 2400, "2024-01-06"),
        ("2024-01-08", "C", -0.04583266, 2500, "2024-01-07"),
        ("2024-01-08", "F", 112, 50, "2024-01-07"),
    ]
    assert select_rows(result.equity, "equity", "cash") == [
        (10_000, 10_000),
        (11_000, 5_000),
        (11_229.17, 5_500),
        (11_677.75, 14.58),
    ]


def test_buy_is_reduced_when_open_gaps_above_cash(tmp_path):
    prices = format_bars("01,100,100", "02,110,111", "03,90,90")
    result = replay_fixed_weights({"A": write_instrument(tmp_path, "A", prices)}, {"A": 1}, fee_bps=10)
    # 100 were ordered. 90 cost 9,900 and a fee of 9.90; the other 10 are not bought later either.
    assert select_rows(result.fills, "quantity", "fee") == [(90, 9.90)]
    assert select_rows(result.equity, "equity", "cash")[1:] == [(10_080.10, 90.10), (8_190.10, 90.10)]
    assert select_rows(result.cuts, "date", "reason", "wanted", "allowed") == [
        ("2024-01-02", "cash", 1.1, 0.99)
    ]


def test_short_position_pays_borrow_cost_and_dividends(tmp_path):
    prices = format_bars("04,100,100,0", "05,100,90,0", "08,88,80,1", columns="open,close,dividends")
    result = replay_fixed_weights(
        {"A": write_instrument(tmp_path, "A", prices, prices="raw")}, {"A": -0.5}, fee_bps=10, borrow_rate=7.3
    )
    # 50 are sold for 5,000 less 5. Over the weekend, 4,500 * 7.3% * 3 / 365 = 2.70.
    assert select_rows(result.equity, "equity", "cash", "dividends", "borrow")[1:] == [
        (10_495, 14_995, 0, 0),
        (10_942.30, 14_942.30, -50, 2.70),
    ]


def test_cash_earns_rate_of_previous_close(tmp_path):
    rates = write_instrument(tmp_path, "R", "date,close\n2023-12-29,3.65\n2024-01-05,7.3\n2024-01-08,99\n")
    prices = {"A": write_instrument(tmp_path, "A", format_bars("04,1,1", "05,1,1", "08,1,1"))}
    assert replay_fixed_weights(prices, {}, cash_rate=rates["source"]).equity.interest.tolist() == [0, 1, 6]
    assert replay_fixed_weights(prices, {}, cash_rate=3.65).equity.interest.tolist() == [0, 1, 3]


def test_buy_waits_for_funding_sale(tmp_path):
    (tmp_path / "s.py").write_text(
        "from paperdesk import Strategy\n"
        "class Swap(Strategy):\n"
        "    def decide(self, view):\n"
        "        return {4: {'F': 1}, 5: {'C': 1}}.get(view.date.day)\n"
    )
    fund = write_instrument(tmp_path, "F", format_bars("04,100,100", "05,100,100", "08,100,100"))
    coin = write_instrument(tmp_path, "C", format_bars(*(f"0{day},500,500" for day in range(4, 9))), "crypto")
    result = replay_fixed_weights(
        {"F": fund, "C": coin}, {}, rebalance_every=1, strategy=f"{tmp_path}/s.py:Swap", params={}
    )
    assert select_rows(result.fills, "date", "instrument", "quantity", "decided")[1:] == [
        ("2024-01-08", "F", -100, "2024-01-05"),
        ("2024-01-08", "C", 20, "2024-01-05"),
    ]


def test_order_fills_at_next_close_without_open_price(tmp_path):
    result = replay_fixed_weights(
        {"A": write_instrument(tmp_path, "A", format_bars("01,100", "02,80", columns="close"))}, {"A": 1}
    )
    assert select_rows(result.fills, "date", "quantity", "price") == [("2024-01-02", 100, 80)]


def test_close_fill_rule_fills_on_decision_day(tmp_path):
    result = replay_fixed_weights(
        {"A": write_instrument(tmp_path, "A", format_bars("01,90,100", "02,95,105"))}, {"A": 1}, fill="close"
    )
    assert select_rows(result.fills, "date", "quantity", "price") == [("2024-01-01", 100, 100)]
    assert result.equity.equity.tolist() == [10_000, 10_500]


def test_lot_size_and_unlisted_instrument(tmp_path):
    instruments = {
        "A": write_instrument(tmp_path, "A", format_bars("01,7,7", "02,7,7"), lot=100),
        "B": write_instrument(tmp_path, "B", format_bars("02,5,5")),
    }
    result = replay_fixed_weights(instruments, {"A": 0.5, "B": 0.5})
    assert select_rows(result.fills, "instrument", "quantity") == [("A", 700)]
    assert select_rows(result.cuts, "instrument", "reason") == [("B", "no-price")]


def test_bankrupt_book_closes_positions(tmp_path):
    prices = format_bars("01,100,100", "02,100,250", "03,260,270", "04,300,300")
    result = replay_fixed_weights(
        {"A": write_instrument(tmp_path, "A", prices)}, {"A": -1}, rebalance_every=1, borrow_rate=0
    )
    assert select_rows(result.fills, "quantity", "reason") == [(-100, "rebalance"), (100, "bankrupt")]
    assert result.equity.equity.tolist() == [10_000, -5_000, -6_000, -6_000]
    assert result.alerts.kind.tolist() == ["bankrupt"]


@pytest.mark.parametrize("dividends", ["implied by the adjusted close", "listed"])
def test_buy_and_hold_spy_tracks_adjusted_close(data, tmp_path, dividends):
    spy = pd.read_csv(data / "daily/SPY.csv", index_col="date", parse_dates=True)
    source = write_instrument(tmp_path, "SPY", spy)
    if dividends == "listed":
        paid = pd.read_csv(data / "daily/SPY_actions.csv", index_col="date", parse_dates=True)["dividends"]
        source = write_instrument(tmp_path, "SPY", spy.drop(columns="adj_close").join(paid), prices="raw")
    book = {"strategy": "buy-and-hold", "fee_bps": 0, "slippage_bps": 0, "risk": {"enabled": False}}
    config = {"instruments": {"SPY": source}, "books": {"b": book}}
    book = paperdesk.replay(config, start="2000-01-03", end="2025-12-31").equity.set_index("date")[1:]
    # SPY opened 1.3% below the close that the order was sized at, and that much stays in cash.
    ratio = (book.equity - book.cash.iloc[0]) / spy.adj_close[book.index]
    gap = (ratio / ratio.iloc[0] - 1).abs().max()
    print(f"largest gap over 26 years: {gap:.3%}")
    assert gap < 0.003
