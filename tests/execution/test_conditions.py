"""Limits, stops, take-profits, trailing stops and `view.account`, checked against worked calculations."""

import json

import numpy as np
import pytest

import paperdesk
from paperdesk.market.data import BookedAction
from paperdesk.market.targets import StrategyTargets, Target, validate_target
from tests.execution.conftest import FIRST_DAY
from tests.helpers import (
    generate_bars,
    generate_contract_chain,
    read_table,
    select_rows,
    write_future,
    write_instrument,
)

SCRIPTED_STRATEGY = """
import msgspec
from paperdesk import KEEP, Strategy, Target

class Scripted(Strategy):
    targets: dict

    def decide(self, view):
        view.notes["account"] = msgspec.to_builtins(view.account)
        if (targets := self.targets.get(str(view.date.day))) is None:
            return None
        return {name: KEEP if value == "keep" else Target(**value) for name, value in targets.items()}
"""
PEEKING_STRATEGY = """
from paperdesk import Strategy, Target

class Peek(Strategy):
    def decide(self, view):
        return {"A": Target(0.5, limit=float(view.array("close").base[-1, 0]))}
"""
FLAT = (100, 100, 100, 100)


@pytest.fixture(scope="module")
def strategy_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("strategy") / "scripted.py"
    path.write_text(SCRIPTED_STRATEGY)
    return path


@pytest.fixture
def replay_bars(tmp_path, strategy_file):
    """Return a function that replays bars from 2024-01-01, whole and day by day. `targets` is by day."""

    def run_replays(bars, targets, extra_column="split", **book):
        rows = [f"2024-01-{day:02},{','.join(map(str, bar))}" for day, bar in enumerate(bars, 1)]
        header = "date,open,high,low,close" + f",{extra_column}" * (len(bars[0]) == 5)
        text = "\n".join([header, *rows, ""])
        instruments = {name: write_instrument(tmp_path, name, text, prices="raw") for name in "AB"}
        params = {"targets": {str(day): value for day, value in targets.items()}}
        defaults = {"cash": 10_000, "fee_bps": 0, "slippage_bps": 100, "params": params}
        book = {"strategy": f"{strategy_file}:Scripted"} | defaults | book
        config = {"start": "2024-01-01", "instruments": instruments, "books": {"b": book}}
        whole, daily = paperdesk.replay(config, state=tmp_path / "state"), paperdesk.replay(config, span=1)
        assert whole.fills.equals(daily.fills) and whole.equity.equals(daily.equity)
        fills = whole.fills
        return list(zip(fills.date.dt.day, fills.quantity, fills.price.round(6), fills.reason, strict=True))

    return run_replays


@pytest.mark.parametrize(
    ("levels", "bar", "expected_price"),
    [
        ({"limit": 95}, (99, 99, 94, 97), 95),
        ({"limit": 95}, (93, 99, 92, 97), 93),
        ({"limit": 95}, (99, 99, 96, 97), None),
        ({"entry_stop": 105}, (101, 106, 100, 102), 106.05),
        ({"entry_stop": 105}, (107, 108, 100, 102), 108.07),
        ({"entry_stop": 105, "limit": 106}, (108, 109, 104, 108), 106),
        ({"entry_stop": 105, "limit": 106}, (108, 109, 107, 108), None),
    ],
)
def test_entry_fills_at_level_or_beyond_it_at_open(replay_bars, levels, bar, expected_price):
    fills = replay_bars([FLAT, FLAT, bar], {1: {"A": {"weight": 0.5} | levels}})
    assert fills == ([(3, 50, expected_price, "rebalance")] if expected_price else [])


@pytest.mark.parametrize(
    ("weight", "levels", "bar", "expected_exit"),
    [
        (0.5, {"stop": 95}, (99, 99, 94, 97), (94.05, "stop")),
        (0.5, {"stop": 95}, (90, 99, 89, 97), (89.1, "stop")),
        (0.5, {"take_profit": 110}, (101, 111, 100, 102), (110, "take-profit")),
        (0.5, {"stop": 95, "take_profit": 110}, (101, 111, 94, 110), (94.05, "stop")),
        (0.5, {"stop": 95, "take_profit": 110}, (112, 113, 94, 96), (112, "take-profit")),
        (-0.5, {"stop": 105, "take_profit": 90}, (101, 106, 89, 90), (106.05, "stop")),
        (-0.5, {"take_profit": 90}, (99, 100, 89, 95), (90, "take-profit")),
    ],
)
def test_exit_takes_worse_outcome_and_position_stays_closed(replay_bars, weight, levels, bar, expected_exit):
    fills = replay_bars([FLAT, FLAT, bar, FLAT], {1: {"A": {"weight": weight} | levels}})
    assert fills[1:] == [(3, -100 * weight, *expected_exit)]


def test_trailing_stop_follows_earlier_bars_only(replay_bars):
    # The high of 120 gives a stop of 108, which the low of the same bar does not trigger.
    bars = [FLAT, FLAT, (105, 120, 104, 115), (112, 113, 107, 110)]
    assert replay_bars(bars, {1: {"A": {"weight": 0.5, "trail": 0.1}}})[1:] == [(4, -50, 106.92, "trail")]


def test_limit_entry_is_stopped_but_takes_no_profit_on_its_own_bar(replay_bars):
    targets = {
        1: {
            "A": {"weight": 0.2, "limit": 95, "stop": 90},
            "B": {"weight": 0.2, "limit": 95, "take_profit": 98},
        }
    }
    fills = replay_bars([FLAT, (99, 100, 89, 96)], targets)
    assert fills == [(2, 20, 95, "rebalance"), (2, -20, 89.1, "stop"), (2, 20, 95, "rebalance")]


@pytest.mark.parametrize("fill", ["next", "close"])
@pytest.mark.parametrize(
    ("levels", "entry_bar", "expected_exit"),
    [
        # The high of 100 may precede the fill at 90, so the stop is 95% of the close.
        ({"limit": 90}, (99, 100, 89, 92), 0.95 * 92),
        ({"entry_stop": 102}, (101, 110, 100, 108), 0.95 * 110),
    ],
)
def test_trailing_stop_uses_only_prices_after_entry(replay_bars, fill, levels, entry_bar, expected_exit):
    close = entry_bar[-1]
    targets = {1: {"A": {"weight": 0.5, "trail": 0.05} | levels}}
    fills = replay_bars([FLAT, entry_bar, (close, close, 86, 87)], targets, fill=fill, slippage_bps=0)
    assert fills[1:] == [(3, -50, pytest.approx(expected_exit), "trail")]


def test_stop_limit_entry_takes_no_profit_from_high_before_fill(replay_bars):
    targets = {1: {"A": {"weight": 0.5, "entry_stop": 105, "limit": 103, "take_profit": 108}}}
    assert replay_bars([FLAT, (100, 110, 99, 102)], targets) == [(2, 50, 103, "rebalance")]


@pytest.mark.parametrize(
    ("target", "bar", "expected_fills"),
    [
        ({"weight": 0.8, "limit": 90, "trail": 0.05}, (99, 99, 89, 91), [(-50, 95)]),
        ({"weight": 0.8, "limit": 95, "take_profit": 110}, (100, 111, 94, 100), [(-50, 110)]),
        ({"weight": 0.8, "limit": 95, "stop": 90}, (99, 99, 89, 91), [(30, 95), (-80, 90)]),
        ({"weight": 0.2, "limit": 105, "take_profit": 110}, (100, 111, 99, 100), [(-30, 105), (-20, 110)]),
        ({"weight": 0.2, "limit": 105, "stop": 95}, (100, 106, 94, 100), [(-50, 95)]),
    ],
)
def test_order_and_exit_of_held_position_fill_in_price_order(replay_bars, target, bar, expected_fills):
    targets = {1: {"A": {"weight": 0.5}}, 2: {"A": target}}
    fills = replay_bars([FLAT, FLAT, bar], targets, slippage_bps=0)
    assert [fill[1:3] for fill in fills[1:]] == expected_fills


@pytest.mark.parametrize(("low", "expected_reasons"), [(86, ["drawdown", "drawdown"]), (79, ["drawdown"])])
def test_target_stopped_during_cooldown_is_not_restored(replay_bars, low, expected_reasons):
    bars = [FLAT, FLAT, (100, 100, 88, 88), (88,) * 4, (88, 88, low, 88), *[(88,) * 4] * 3]
    risk = {"max_drawdown": 0.05, "cooldown": 3}
    fills = replay_bars(bars, {1: {"A": {"weight": 0.5, "stop": 80}}}, risk=risk)
    assert [fill[-1] for fill in fills[1:]] == expected_reasons


def test_limit_holds_on_day_that_high_volatility_ends(replay_bars, monkeypatch):
    monkeypatch.setattr(
        "paperdesk.risk.manager.detect_high_volatility", lambda bars, window: np.arange(len(bars)) < 3
    )
    targets = {1: {"A": {"weight": 0.8}}, 3: {"A": {"weight": 0, "limit": 110}}}
    fills = replay_bars([*[FLAT] * 5, (100, 111, 100, 100)], targets, risk={"regime_scale": 0.5})
    assert fills[1:] == [(6, -40, 110, "rebalance")]


def test_take_profit_does_not_cancel_partly_filled_sale(replay_bars):
    bars = [(*FLAT, 9000), (*FLAT, 9000), (100, 111, 100, 100, 100), (*FLAT, 9000)]
    targets = {1: {"A": {"weight": 0.5}}, 2: {"A": {"weight": 0.2, "take_profit": 110}}}
    fills = replay_bars(bars, targets, "volume", slippage_bps=0)
    assert fills[1:] == [(3, -10, 100, "rebalance"), (4, -20, 100, "rebalance")]


def test_kept_position_reinvests_dividends(replay_bars):
    bars = [(*FLAT, 0), (*FLAT, 0), (*FLAT, 3), (*FLAT, 0)]
    targets = {1: {"A": {"weight": 0.5}}, 3: {"A": "keep", "B": "keep"}}
    assert replay_bars(bars, targets, "dividend", dividends="reinvest")[1:] == [(4, 1, 101, "dividend")]


def test_trailing_stop_adjusts_only_bars_before_ex_date_of_late_split(create_driver):
    split = BookedAction(day=FIRST_DAY + 4, kind="split", value=2, ex_day=FIRST_DAY + 2)
    columns = {"close": [100, 100, 50, 50, 50], "split": [1, 1, 1, 1, 2]}
    driver = create_driver({"A": columns}, actions={"A": [split]})
    targets = StrategyTargets(np.array([-0.5]), conditions={0: Target(-0.5, trail=0.1)})
    driver.broker.account.conditions.replace_conditions(FIRST_DAY, targets)
    driver.run_day([-0.5])
    _, fills, _ = driver.finish_span()
    assert [fill.reason for fill in fills] == ["rebalance"]
    assert driver.broker.triggers.get_stop_level(0, 5) == (55, "trail")


@pytest.fixture
def replay_with_halt(replay_bars, monkeypatch):
    """Return `replay_bars` for a book that is halted from 3 January until it resumes on the 6th."""
    commands = [(FIRST_DAY + 2, "halt"), (FIRST_DAY + 5, "resume")]
    monkeypatch.setattr("paperdesk.engine.book.get_halt_commands", lambda *_: commands)
    return replay_bars


@pytest.mark.parametrize("keep_days", [(3, 4, 5, 6), (3,)])
def test_kept_position_not_rebalanced_on_resume(replay_with_halt, keep_days):
    targets = {1: {"A": {"weight": 0.5}}} | {day: {"A": "keep", "B": {"weight": 0.11}} for day in keep_days}
    fills = replay_with_halt([*[FLAT] * 3, *[(120,) * 4] * 4], targets, slippage_bps=0, risk={"band": 0})
    assert fills[1:] == [(7, 10, 120, "rebalance")]


def test_kept_order_restored_on_resume(replay_with_halt):
    targets = {1: {"A": {"weight": 0.5, "limit": 95}}} | {day: {"A": "keep"} for day in range(2, 8)}
    low_bar = (100, 100, 94, 100)
    assert replay_with_halt([*[FLAT] * 3, *[low_bar] * 4], targets) == [(7, 50, 95, "rebalance")]


def test_halt_leaves_rest_of_partly_filled_stop(replay_with_halt):
    bars = [(*FLAT, 9000), (*FLAT, 9000), (100, 100, 94, 94, 100), (94, 94, 94, 94, 9000)]
    fills = replay_with_halt(bars, {1: {"A": {"weight": 0.5, "stop": 95}}}, "volume", slippage_bps=0)
    assert fills[1:] == [(3, -10, 95, "stop"), (4, -40, 94, "stop")]


def test_split_rescales_levels(replay_bars):
    bars = [(*FLAT, 1), (100, 110, 100, 100, 1), (50, 50, 50, 50, 2), (50, 50, 44, 46, 1)]
    targets = {1: {"A": {"weight": 0.2, "stop": 90}, "B": {"weight": 0.2, "trail": 0.1}}}
    assert replay_bars(bars, targets)[2:] == [(4, -40, 44.55, "stop"), (4, -40, 49.005, "trail")]


@pytest.mark.parametrize("risk", [{}, {"enabled": False}])
def test_keep_leaves_position_and_stop(replay_bars, risk):
    bars = [FLAT, FLAT, (110, 110, 110, 110), (100, 100, 90, 92)]
    targets = {1: {"A": {"weight": 0.5, "stop": 95}}, 3: {"A": "keep", "B": {"weight": 0.11}}}
    assert replay_bars(bars, targets, risk=risk)[1:] == [(4, 10, 101, "rebalance"), (4, -50, 94.05, "stop")]


@pytest.mark.parametrize("last_decision_day", ["2", "15"])
@pytest.mark.parametrize(("levels", "reason"), [({"stop": 68.4}, "stop"), ({"trail": 0.05}, "trail")])
def test_roll_shifts_levels_by_contract_gap(tmp_path, strategy_file, levels, reason, last_decision_day):
    """CLG24 is 72 and CLH24 is 74, from the roll on 15 January. Both fall by 5 during the 18th."""

    def get_prices(row, expiry_index):
        price = 70 + 2 * expiry_index
        return {"open": price - 5 * (row > 12), "close": price - 5 * (row >= 12)}

    chain = generate_contract_chain("CL", "2024-01-02", "2024-01-19", get_prices)
    params = {"targets": {day: {"W": {"weight": 0.8} | levels} for day in ("2", last_decision_day)}}
    book = {"strategy": f"{strategy_file}:Scripted", "params": params, "cash": 100_000}
    instruments = {"W": write_future(tmp_path, "CL", chain, fee_bps=0, slippage_bps=0)}
    result = paperdesk.replay(
        {"start": "2024-01-02", "instruments": instruments, "books": {"b": book}}, span=3
    )
    level = 68.4 + 2 if reason == "stop" else 0.95 * 74
    assert select_rows(result.fills, "date", "contract", "quantity", "price", "reason")[3:] == [
        ("2024-01-18", "CLH24", -1, pytest.approx(level), reason)
    ]
    assert result.equity.equity.iloc[-1] == pytest.approx(100_000 + 1000 * (level - 74))


def test_audit_finds_look_ahead_in_level(tmp_path):
    (tmp_path / "peek.py").write_text(PEEKING_STRATEGY)
    instruments = {"A": write_instrument(tmp_path, "A", generate_bars(0, "2024-01-01", "2024-02-15"))}
    book = {"strategy": f"{tmp_path / 'peek.py'}:Peek"}
    verdicts = paperdesk.audit({"start": "2024-02-01", "instruments": instruments, "books": {"b": book}})
    assert "gives A Target(weight=0.5, limit=" in str(verdicts["b"])


def test_view_has_account_snapshot(replay_bars, tmp_path):
    bars = [FLAT, FLAT, (110, 110, 110, 110)]
    replay_bars(bars, {1: {"A": {"weight": 0.5, "stop": 95}, "B": {"weight": 0.1, "limit": 90}}})
    notes = read_table(tmp_path / "state", "notes").body
    second, third = (json.loads(body)["account"] for body in notes[1:])
    assert (third["equity"], third["cash"], third["fills"]) == (10_450, 4950, [])
    assert third["positions"] == {
        "A": {"quantity": 50, "weight": 5500 / 10_450, "entry_price": 101, "entry_date": "2024-01-02"}
    }
    keys = ("instrument", "side", "quantity", "type", "reference_price", "reason")
    assert [tuple(map(order.get, keys)) for order in third["orders"]] == [
        ("A", "sell", 50, "stop", 95, "stop"),
        ("B", "buy", 10, "limit", 90, "rebalance"),
    ]
    assert second["fills"] == [["2024-01-02", "A", "", 50, 101, 0, "rebalance", "2024-01-01"]]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (Target(0.5, stop=-1), "the stop of A is -1"),
        (Target(0.5, limit=float("nan")), "the limit of A is nan"),
        (Target(0.5, take_profit="110"), "the take_profit of A is '110'"),
        (Target(0.5, trail=10), "the trail of A is 10"),
        (Target(0.5, stop=101), "the stop of A is 101; for a long position it must be below"),
        (Target(0.5, limit=90, stop=95), "the stop of A is 95"),
        (Target(-0.5, take_profit=101), "the take_profit of A is 101; for a short position it must be below"),
    ],
)
def test_invalid_level_names_instrument_and_value(target, message):
    with pytest.raises(ValueError, match=message):
        validate_target("A", target, 100, allows_negative_prices=False)
