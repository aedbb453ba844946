"""The broker alone. `Account` holds money in cents, and the statement's rows hold currency units."""

import json

import pytest

from paperdesk.errors import PaperdeskError
from paperdesk.execution.broker import HaltInstruction
from paperdesk.execution.state import encode_state, restore_state
from paperdesk.market.calendar import to_day
from paperdesk.market.orders import Fill, Order, Position


def test_order_is_sized_at_close_and_filled_at_next_open(create_driver):
    driver = create_driver({"A": {"open": [99, 102], "close": [100, 103]}}, fee=0.001, slippage=0.01)
    driver.run_day([0.5])
    orders, fills, positions = driver.finish_span()
    assert orders == [Order("2024-01-01", "A", "", 50, "rebalance")]
    # 50 shares at 102 * 1.01 cost 5,151, and the fee is 5.15.
    assert fills == [Fill("2024-01-02", "A", "", 50, pytest.approx(103.02), 5.15, "rebalance", "2024-01-01")]
    assert positions == [Position("2024-01-02", "A", "", 50, 103)]
    assert (driver.broker.account.cash, driver.broker.account.equity) == (484_385, 999_385)


def test_account_is_marked_before_targets_are_requested(create_driver):
    driver = create_driver({"A": {"open": [100, 100], "close": [100, 120]}})
    driver.run_day([0.5])
    driver.broker.open_day(to_day("2024-01-02"))
    assert driver.broker.account.quantities.tolist() == [50]
    assert driver.broker.account.equity == 1_100_000


def test_sale_funds_purchase_on_same_bar(create_driver):
    driver = create_driver({"A": {"close": [50] * 3}, "B": {"close": [100] * 3}})
    driver.run_day([0, 1])
    driver.run_day([1, 0])
    _, fills, _ = driver.finish_span()
    assert [(fill.instrument, fill.quantity) for fill in fills] == [("B", 100), ("B", -100), ("A", 200)]


def test_buys_are_scaled_by_one_fraction_when_cash_is_short(create_driver):
    driver = create_driver({"A": {"close": [100, 125]}, "B": {"close": [10, 12.5]}})
    driver.run_day([0.5, 0.5])
    _, fills, _ = driver.finish_span()
    assert [fill.quantity for fill in fills] == [40, 400]
    assert not driver.broker.account.order_quantities.any()


def test_cover_of_short_position_fills_without_cash(create_driver):
    driver = create_driver({"A": {"open": [100, 100, 250], "close": [100, 100, 250]}})
    driver.run_day([-1])
    driver.run_day([0])
    _, fills, _ = driver.finish_span()
    assert [fill.quantity for fill in fills] == [-100, 100]
    assert driver.broker.account.cash == -500_000


@pytest.mark.parametrize(("instruction", "expected"), [("CANCEL_ORDERS", []), ("FLATTEN", [("B", -30)])])
def test_halt_cancels_open_orders(create_driver, instruction, expected):
    driver = create_driver({"A": {"close": [100]}, "B": {"close": [100] * 4}})
    driver.run_day([0.3, 0.3])
    driver.run_day(HaltInstruction[instruction])
    _, fills, _ = driver.finish_span()
    assert [(fill.instrument, fill.quantity) for fill in fills] == [("B", 30), *expected]
    assert not driver.broker.account.order_quantities.any()


def test_removed_instrument_without_bars_is_sold_at_last_close_after_deadline(create_driver):
    instruments = {"A": {"close": [100] * 4}, "B": {"close": [80]}}
    driver = create_driver(instruments, removal_deadlines={"B": to_day("2024-01-02")})
    driver.broker.account.quantities[1] = 10
    _, fills, _ = driver.finish_span()
    assert fills == [Fill("2024-01-03", "B", "", -10, 80, 0, "removed", "2024-01-01")]


def test_state_round_trip_restores_account_by_instrument_name(create_driver):
    columns = {"close": [100, 100]}
    driver = create_driver({"A": columns, "B": columns})
    driver.run_day([0.1, 0.2])
    driver.run_day([0.1, 0.5])
    encoded = encode_state(["A", "B"], driver.broker.account, {})

    account = create_driver({"NEW": columns, "B": columns, "A": columns}).broker.account
    restore_state(encoded, ["NEW", "B", "A"], account, {})
    assert (account.cash, account.equity) == (700_000, 1_000_000)
    assert (account.quantities.tolist(), account.order_quantities.tolist()) == ([0, 20, 10], [0, 30, 0])


def test_unknown_state_key_is_refused(create_driver):
    account = create_driver({"A": {"close": [100]}}).broker.account
    state = json.loads(encode_state(["A"], account, {})) | {"loans": 5}
    with pytest.raises(PaperdeskError, match=r"unknown keys \['loans'\]"):
        restore_state(json.dumps(state), ["A"], account, {})
