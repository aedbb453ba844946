"""Fills that a real market would refuse: too large, too small, or during a halt. 2024-01-01 is day 1."""

import numpy as np
import pytest

import paperdesk
from paperdesk.execution.inputs import detect_halts
from tests.execution.conftest import build_bars
from tests.helpers import (
    build_fixed_weight_config,
    generate_contract_chain,
    read_exports,
    select_rows,
    write_future,
    write_instrument,
)


def format_bars(closes, volumes):
    rows = zip(closes, volumes, strict=True)
    lines = (f"2024-01-{day:02},{close},{close},{volume}\n" for day, (close, volume) in enumerate(rows, 1))
    return "date,open,close,volume\n" + "".join(lines)


def replay_weights(instrument, weight, state=None, **book):
    config = build_fixed_weight_config({"A": instrument}, {"A": weight}, start="2024-01-01", **book)
    return paperdesk.replay(config, state=state)


def test_order_above_volume_share_fills_over_several_bars(tmp_path):
    instrument = write_instrument(tmp_path, "A", format_bars([10] * 5, [9, 40_009, 50_000, 90_000, 90_000]))
    result = replay_weights(instrument, 1)
    assert select_rows(result.fills, "date", "quantity", "decided") == [
        ("2024-01-02", 4000, "2024-01-01"),
        ("2024-01-03", 5000, "2024-01-01"),
        ("2024-01-04", 1000, "2024-01-01"),
    ]
    assert select_rows(result.alerts, "date", "kind") == [
        ("2024-01-02", "illiquid"),
        ("2024-01-04", "illiquid-cleared"),
    ]


def test_open_and_close_fills_share_one_bar_capacity(tmp_path):
    instrument = write_instrument(tmp_path, "A", format_bars([10] * 3, [10_000] * 3))
    result = replay_weights(instrument, 1, fill="close", rebalance_every=1)
    assert result.fills.groupby("date").quantity.sum().tolist() == [1000] * 3


@pytest.mark.parametrize(
    ("instrument_share", "book", "expected"), [(0.5, {}, 50), (0.5, {"max_volume_share": 0}, 10_000)]
)
def test_book_overrides_instrument_volume_share(tmp_path, instrument_share, book, expected):
    instrument = write_instrument(
        tmp_path, "A", format_bars([10] * 2, [100] * 2), max_volume_share=instrument_share
    )
    assert replay_weights(instrument, 1, **book).fills.quantity.tolist() == [expected]


def test_coin_volume_may_count_currency(tmp_path):
    # A volume of 2,000 dollars at 0.01 is 200,000 coins.
    instrument = write_instrument(tmp_path, "A", format_bars([0.01] * 2, [2000] * 2), "crypto")
    assert replay_weights(instrument, 1).fills.quantity.tolist() == [20_000]


def test_futures_order_is_capped_and_roll_is_not(tmp_path):
    chain = generate_contract_chain(
        "CL", "2024-01-02", "2024-01-31", lambda row, expiry_index: {"close": 10, "volume": 49 - expiry_index}
    )
    result = replay_weights(write_future(tmp_path, "CL", chain), 1)
    assert select_rows(result.fills, "quantity", "reason") == [
        *[(4, "rebalance"), (4, "rebalance"), (2, "rebalance")],
        *[(-10, "roll"), (10, "roll")],
    ]


def test_halted_bars_fill_nothing(create_driver):
    driver = create_driver({"A": {"close": [100, 100, 100, 100, 60], "volume": [9e5, 9e5, 0, 0, 9e5]}})
    driver.run_day([1])
    driver.run_day([0])
    _, fills, _ = driver.finish_span()
    assert [(fill.date, fill.quantity, fill.price) for fill in fills] == [
        ("2024-01-02", 100, 100),
        ("2024-01-05", -100, 60),
    ]


@pytest.mark.parametrize(
    ("columns", "halted_count"),
    [
        ({"volume": [5] * 30 + [0] * 90}, 90),
        ({"volume": 0}, 0),
        ({"volume": [0] * 30 + [5] + [0] * 89}, 0),
        ({"volume": [5] * 30 + [0] * 90, "high": 11, "low": 9}, 0),
    ],
    ids=["long-halt", "never-has-volume", "stray-volume", "has-range"],
)
def test_halt_needs_flat_bar_and_usual_volume(columns, halted_count):
    assert np.count_nonzero(detect_halts(build_bars([10] * 120, **columns))) == halted_count


def test_dust_orders_are_not_placed(tmp_path):
    instrument = write_instrument(tmp_path, "A", format_bars([3, 3, 7, 11, 13], [1e9] * 5), "crypto")
    result = replay_weights(instrument, 1, rebalance_every=1, fee_bps=25)
    assert len(result.fills) == 1
    assert len(replay_weights(instrument, 1, rebalance_every=1, fee_bps=25, min_order_value=0).fills) > 1


def test_order_that_closes_dust_position_is_placed(create_driver):
    driver = create_driver({"A": {"close": [100, 100, 0.001, 0.001]}})
    for instruction in ([0.01], None, [0]):
        driver.run_day(instruction)
    _, fills, _ = driver.finish_span()
    assert [fill.quantity for fill in fills] == [1, -1]


def test_bankrupt_book_stays_stopped_when_equity_recovers(tmp_path):
    prices = "date,open,close\n2024-01-01,100,100\n2024-01-02,100,210\n" + "".join(
        f"2024-01-0{day},180,180\n" for day in (3, 4, 5)
    )
    config = build_fixed_weight_config(
        {"A": write_instrument(tmp_path, "A", prices)},
        {"A": -1},
        start="2024-01-01",
        rebalance_every=1,
        borrow_rate=0,
    )
    result = paperdesk.replay(config, span=1)
    assert select_rows(result.fills, "quantity", "reason") == [(-1000, "rebalance"), (1000, "bankrupt")]
    assert result.equity.equity.tolist() == [100_000, -10_000, 20_000, 20_000, 20_000]


@pytest.mark.parametrize(
    ("currency", "cash", "price", "expected_fee", "expected_cash"),
    [
        # 0.05 BTC buys 1 coin, for a fee of 25 bp.
        ("BTC", 0.1, 0.05, "0.000125", "0.049875"),
        # 50 units at 999 cost 49,950 yen, and the fee of 124.875 rounds to 125.
        ("JPY", 100_000, 999, "125.00", "49925.00"),
        ("KWD", 100_000, 999, "124.875", "49925.125"),
    ],
)
def test_money_is_rounded_to_currency_unit(tmp_path, cli, currency, cash, price, expected_fee, expected_cash):
    instrument = write_instrument(tmp_path, "A", format_bars([price] * 2, [1e9] * 2), "crypto", lot=1)
    replay_weights(instrument, 0.5, tmp_path / "state", currency=currency, cash=cash, fee_bps=25)
    row = read_exports(tmp_path / "state")["equity"].splitlines()[-1].split(",")
    assert (row[3], row[8]) == (expected_cash, expected_fee)
    assert cli("verify", "--strict", "--state", tmp_path / "state")[0] == 0


@pytest.mark.parametrize(("book", "expected"), [({}, 10), ({"interest_on_short_proceeds": True}, 15)])
def test_short_proceeds_earn_no_interest(tmp_path, book, expected):
    instruments = {"A": write_instrument(tmp_path, "A", format_bars([100] * 2, [1e9] * 2))}
    config = build_fixed_weight_config(instruments, {"A": -0.5}, start="2024-01-01", fill="close", **book)
    assert paperdesk.replay(config | {"cash_rate": 3.65}).equity.interest.tolist() == [0, expected]
