"""Late dividends and splits, and delistings. Each action has its own ex-date."""

import pytest

from paperdesk.market.calendar import to_day
from paperdesk.market.data import BookedAction
from paperdesk.market.orders import Fill
from tests.helpers import build_fixed_weight_config, read_table, run_cycle, select_rows, write_instrument

WEEKDAYS = (1, 2, 3, 4, 5, 8, 9, 10, 11)


def build_action(day, ex_day, kind, value):
    return BookedAction(to_day(f"2024-01-{day:02}"), to_day(f"2024-01-{ex_day:02}"), kind, value)


@pytest.mark.parametrize(
    ("actions", "expected_quantity", "expected_dividends"),
    [
        # The position is 0 at the first close, 50 at the second, and 20 from the third on.
        ([(5, 2, "dividend", 1), (5, 5, "dividend", 2)], 20, 40),
        ([(5, 3, "dividend", 1), (5, 5, "dividend", 2)], 20, 90),
        ([(5, 3, "split", 2)], 70, 0),
        ([(5, 3, "split", 2), (5, 3, "dividend", 1)], 70, 100),
        ([(4, 4, "split", 3), (5, 3, "dividend", 1)], 60, 50),
        ([(4, 4, "split", 3), (5, 3, "split", 2)], 210, 0),
    ],
)
def test_action_applies_to_position_before_ex_date(
    create_driver, actions, expected_quantity, expected_dividends
):
    driver = create_driver(
        {"A": {"close": [100] * 5}}, actions={"A": [build_action(*action) for action in actions]}
    )
    driver.run_day([0.5])
    driver.run_day([0.2])
    driver.finish_span()
    account = driver.broker.account
    assert (account.quantities[0], account.cash / 100) == (expected_quantity, 8000 + expected_dividends)


def test_delisting_pays_final_dividend_and_closes_position(create_driver):
    actions = {"A": [build_action(9, 3, "dividend", 2), build_action(9, 9, "delisting", 50)]}
    driver = create_driver({"A": {"close": [50, 50]}}, fee=0.001, actions=actions)
    driver.run_day([-0.5])
    _, fills, _ = driver.finish_span()
    assert fills[1:] == [Fill("2024-01-09", "A", "", 100, 50, 0, "delisting", "2024-01-09")]
    assert driver.broker.account.cash == 979_500
    assert not driver.broker.inputs.is_tradable[-1, 0]


def test_late_dividend_on_bar_of_timely_one_uses_own_ex_date(tmp_path):
    def write_prices(first_dividend):
        dividends = {2: first_dividend, 9: 2}
        lines = "".join(f"2024-01-{day:02},100,100,{dividends.get(day, 0)}\n" for day in WEEKDAYS)
        return write_instrument(tmp_path, "A", f"date,open,close,dividends\n{lines}", prices="raw")

    config = build_fixed_weight_config(
        {"A": write_prices(0)}, {"A": 1}, start="2024-01-03", cash=10_000, dividends="cash"
    )
    run_cycle(config, tmp_path / "state", now="2024-01-09T01:00Z")
    write_prices(1)
    run_cycle(config, tmp_path / "state", now="2024-01-11T01:00Z")
    assert read_table(tmp_path / "state", "equity").dividends.sum() == 200


def test_late_split_ends_cooldown_that_it_caused(tmp_path):
    def write_prices(ratio):
        lines = "".join(
            f"2024-01-{day:02},{90 if day < 5 else 60},{90 if day < 5 else 60},{ratio * (day == 5)}\n"
            for day in WEEKDAYS
        )
        return write_instrument(tmp_path, "A", f"date,open,close,splits\n{lines}", prices="raw")

    config = build_fixed_weight_config(
        {"A": write_prices(0)}, {"A": 0.9}, 1, cash=10_000, risk={"enabled": True}
    )
    run_cycle(config, tmp_path / "state", now="2024-01-09T01:00Z")
    write_prices(1.5)
    run_cycle(config, tmp_path / "state", now="2024-01-12T01:00Z")
    assert select_rows(read_table(tmp_path / "state", "fills"), "date", "quantity") == [
        ("2024-01-03", 100),
        ("2024-01-08", -100),
        ("2024-01-10", 100),
    ]
    assert read_table(tmp_path / "state", "equity").equity.iloc[-1] == 10_000
