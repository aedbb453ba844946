"""Commissions, opening positions and scheduled deposits, checked against worked calculations."""

import numpy as np
import pytest

import paperdesk
from paperdesk.engine.verify import verify_ledger
from paperdesk.errors import InputError
from paperdesk.market.costs import Costs
from tests.helpers import write_instrument

DATES = ("2024-01-30", "2024-01-31", "2024-02-01", "2024-02-02", "2024-02-05")


@pytest.fixture
def replay_book(tmp_path):
    def run_replays(closes, instrument=(), **book):
        text = "date,close\n" + "".join(
            f"{date},{close}\n" for date, close in zip(DATES, closes, strict=False)
        )
        instruments = {"A": write_instrument(tmp_path, "A", text, prices="raw", **dict(instrument))}
        book = {"strategy": "buy-and-hold", "cash": 10_000, "fee_bps": 0, "slippage_bps": 0} | book
        config = {"start": DATES[0], "instruments": instruments, "books": {"b": book}}
        whole, daily = paperdesk.replay(config, state=tmp_path / "state"), paperdesk.replay(config, span=1)
        assert whole.fills.equals(daily.fills) and whole.equity.equals(daily.equity)
        assert "verified" in verify_ledger(tmp_path / "state", strict=True)
        return whole

    return run_replays


@pytest.mark.parametrize(
    ("instrument", "book", "expected_quantity", "expected_fee"),
    [
        ({"fee_min": 5}, {}, 99, 5),
        ({"fee_min": 5}, {"fee_min": 250}, 97, 250),
        ({"fee_per_unit": 0.05, "fee_min": 1}, {"fee_bps": 10}, 99, 14.85),
        ({"fee_per_unit": 4}, {}, 96, 384),
    ],
)
def test_buy_leaves_cash_for_commission(replay_book, instrument, book, expected_quantity, expected_fee):
    result = replay_book([100, 100], instrument, **book)
    assert result.fills[["quantity", "fee"]].to_numpy().tolist() == [[expected_quantity, expected_fee]]
    assert result.equity.cash.iloc[-1] == pytest.approx(10_000 - 100 * expected_quantity - expected_fee)


def test_cost_rate_is_larger_of_minimum_and_variable_fee():
    costs = Costs(*np.array([[0.001], [0.0002], [0]]), local_commissions=np.array([[0.5], [10]]))
    rates = costs.estimate_rates(0, np.array([100.0, 2000.0]), 2.0, order_value=10_000)
    assert rates == pytest.approx([0.001 + 1 / 100 + 0.0002, 20 / 10_000 + 0.0002])


def test_minimum_commission_widens_band(replay_book):
    # A cost of 1% gives a band of 10.8%, and the rise to 120 moves the weight by 8.3% of itself.
    book = {"strategy": "fixed", "params": {"weights": {"A": 0.5}}, "risk": {"band": 0.05}}
    assert len(replay_book([100, 100, 120, 120], fee_min=100, **book).fills) == 1


def test_opening_positions_cost_nothing_and_are_no_profit(replay_book):
    result = replay_book([100, 110], cash=0, positions={"A": 10}, fee_min=5)
    columns = ["equity", "cash", "price_moves", "cash_flow"]
    assert result.equity[columns].to_numpy().tolist() == [[1000, 0, 0, 1000], [1100, 0, 100, 0]]
    assert result.fills.reason.tolist() == ["opening"]


def test_buy_and_hold_invests_monthly_deposit(replay_book):
    result = replay_book([100] * 5, deposit={"amount": 500, "every": "month"})
    assert result.equity.cash_flow.tolist() == [0, 0, 500, 0, 0]
    assert result.fills.quantity.tolist() == [100, 5]


def test_withdrawal_sells_and_is_no_drawdown(replay_book):
    result = replay_book([100] * 5, deposit={"amount": -6000}, risk={"max_drawdown": 0.25})
    assert result.fills[["quantity", "reason"]].to_numpy().tolist() == [
        [100, "rebalance"],
        [-60, "withdrawal"],
    ]
    assert result.equity.equity.iloc[-1] == 4000
    assert result.alerts.query("book == 'b'").kind.tolist() == []


@pytest.mark.parametrize(
    ("later_target", "risk", "expected_reason"),
    [
        ("None", {}, "withdrawal"),
        ("None", {"enabled": False}, "withdrawal"),
        ("{'A': KEEP}", {}, "withdrawal"),
        ("{'A': KEEP}", {"enabled": False}, "withdrawal"),
        ("{'A': 1}", {}, "rebalance"),
        ("{'A': Target(1, limit=500)}", {}, "withdrawal"),
    ],
)
def test_withdrawal_is_repaid_under_any_strategy(replay_book, tmp_path, later_target, risk, expected_reason):
    (tmp_path / "mine.py").write_text(
        "from paperdesk import KEEP, Strategy, Target\nclass Mine(Strategy):\n"
        f"    def decide(self, view): return {later_target} if view.account.positions else {{'A': 1}}\n"
    )
    book = {"strategy": f"{tmp_path}/mine.py:Mine", "risk": risk, "deposit": {"amount": -2000}}
    result = replay_book([100] * 5, **book)
    assert result.equity.cash.tolist() == [10_000, 0, -2000, 0, 0]
    assert result.fills.quantity.tolist() == [100, -20]
    assert result.fills.reason.iloc[-1] == expected_reason
    assert result.alerts.query("book == 'b'").kind.tolist() == []


def test_band_does_not_skip_sale_for_withdrawal(replay_book):
    book = {"strategy": "equal-weight", "cash": 0, "positions": {"A": 100}, "deposit": {"amount": -2000}}
    result = replay_book([100] * 5, fee_bps=10, risk={"max_gross": 3, "max_weight": 3, "band": 0.5}, **book)
    assert result.fills[["quantity", "reason"]].to_numpy().tolist()[1:] == [[-21, "withdrawal"]]


def test_withdrawal_sale_covers_commission_and_price_decline(replay_book):
    # 3,000 and the commission need 31 shares at 100. At 90 they leave -215, which needs 3 more.
    book = {"cash": 0, "positions": {"A": 100}, "fee_min": 5, "deposit": {"amount": -3000}}
    result = replay_book([100, 100, 100, 90, 90], **book)
    assert result.fills.quantity.tolist() == [100, -31, -3]
    assert result.equity.cash.tolist() == [0, 0, -3000, -215, 50]
    assert result.alerts.query("book == 'b'").kind.tolist() == []


@pytest.mark.parametrize(("amount", "expected_sales"), [(-1000, [["A", -6], ["B", -4]]), (-50, [["A", -1]])])
def test_withdrawal_sells_proportionally_unless_small(tmp_path, amount, expected_sales):
    text = "date,close\n" + "".join(f"{date},100\n" for date in DATES)
    instruments = {name: write_instrument(tmp_path, name, text, prices="raw") for name in "AB"}
    book = {"strategy": "buy-and-hold", "cash": 0, "fee_bps": 0, "slippage_bps": 0}
    book |= {"positions": {"A": 60, "B": 40}, "deposit": {"amount": amount}}
    fills = paperdesk.replay({"start": DATES[0], "instruments": instruments, "books": {"b": book}}).fills
    sales = fills.query("reason != 'opening'")
    assert sales[["instrument", "quantity"]].to_numpy().tolist() == expected_sales


@pytest.mark.parametrize("cash", [0, 0.01, 1])
@pytest.mark.parametrize("late_day_count", [0, 2])
def test_buy_and_hold_keeps_opening_positions(tmp_path, cash, late_day_count):
    instruments = {}
    for name, close, dates in (("A", 33.37, DATES), ("B", 71.13, DATES), ("C", 9.7, DATES[late_day_count:])):
        text = "date,close\n" + "".join(f"{date},{close}\n" for date in dates)
        instruments[name] = write_instrument(tmp_path, name, text, prices="raw")
    book = {"strategy": "buy-and-hold", "cash": cash, "positions": {"A": 1000, "B": 70, "C": 13}}
    result = paperdesk.replay({"start": DATES[0], "instruments": instruments, "books": {"b": book}})
    assert result.fills.reason.tolist() == ["opening"] * 3
    assert result.summary.total_return["b"] == pytest.approx(0)


def test_withdrawal_of_all_equity_is_refused(replay_book):
    result = replay_book([100] * 5, deposit={"amount": -10_000})
    assert result.equity.equity.iloc[-1] == 10_000
    assert result.alerts.query("book == 'b'").kind.tolist() == ["transfer"]


@pytest.mark.parametrize(
    ("book", "message"),
    [({"positions": {"B": 1}}, "books.b.positions: unknown instrument 'B'"), ({"cash": 0}, "books.b.cash")],
)
def test_invalid_opening_balance_is_refused(replay_book, book, message):
    with pytest.raises(InputError, match=message):
        replay_book([100], **book)
