"""Futures accounting against worked calculations. CLG24 last trades on 2024-01-22; the 15th is a holiday."""

import io

import numpy as np
import pandas as pd
import pytest

import paperdesk
from tests.helpers import (
    build_fixed_weight_config,
    build_spread,
    generate_bars,
    generate_contract_chain,
    read_alert_rows,
    read_exports,
    run_cycle,
    select_rows,
    write_config,
    write_future,
    write_instrument,
)


def generate_crude_chain(price=lambda row, expiry_index: 70 + 2 * expiry_index, end="2024-01-31"):
    """Row 0 is 2 January. `expiry_index` is 1 for February and 2 for March."""
    return generate_contract_chain("CL", "2024-01-02", end, price).drop(pd.Timestamp("2024-01-15"))


def get_trades(result):
    return select_rows(result.fills, "date", "contract", "quantity", "reason")


def test_calendar_roll_pays_two_fees_and_books_no_gap(tmp_path):
    wti = write_future(
        tmp_path,
        "CL",
        generate_crude_chain(lambda row, expiry_index: 70 + 2 * expiry_index + 0.5 * (row >= 12)),
    )
    result = paperdesk.replay(build_fixed_weight_config({"W": wti}, {"W": 1}, fee_bps=1, slippage_bps=2))
    assert get_trades(result) == [
        ("2024-01-03", "CLG24", 1, "rebalance"),
        ("2024-01-16", "CLG24", -1, "roll"),
        ("2024-01-16", "CLH24", 1, "roll"),
    ]
    assert select_rows(result.fills, "fee", "decided")[1:] == [(7.2, "2024-01-12"), (7.4, "2024-01-12")]
    # Fees are 7.20 + 7.20 + 7.40, slippage is twice that, and the price then rises by 0.50.
    assert select_rows(result.equity, "equity", "cash")[-1] == (100_434.60, 100_434.60)
    assert select_rows(result.equity.query("price_moves != 0"), "date", "price_moves") == [
        ("2024-01-18", 500)
    ]
    assert select_rows(result.alerts, "date", "message") == [
        ("2024-01-12", "book b: W: rolls from CLG24 to CLH24 on its next bar")
    ]


@pytest.mark.parametrize(
    ("column", "settings", "date"),
    [
        ("open_interest", {}, "2024-01-10"),
        ("open_interest", {"open_interest": "previous-day"}, "2024-01-09"),
        ("volume", {}, "2024-01-09"),
    ],
)
def test_crossover_rolls_once_known_and_never_back(tmp_path, column, settings, date):
    bars = generate_crude_chain(
        lambda row, expiry_index: {
            "close": 70,
            column: 100 * (9 if (row, expiry_index) == (4, 2) else 5 - expiry_index),
        }
    )
    result = paperdesk.replay(
        build_fixed_weight_config({"W": write_future(tmp_path, "CL", bars, **settings)}, {"W": 1})
    )
    assert get_trades(result)[1:] == [(date, "CLG24", -1, "roll"), (date, "CLH24", 1, "roll")]


def test_roll_precedes_last_trade_date_without_crossover(tmp_path):
    bars = generate_crude_chain(
        lambda row, expiry_index: {
            "close": 70,
            "open_interest": 9 - expiry_index,
            "volume": 100 * expiry_index * row,
        }
    )
    assert get_trades(
        paperdesk.replay(build_fixed_weight_config({"W": write_future(tmp_path, "CL", bars)}, {"W": 1}))
    )[-1][:2] == (
        "2024-01-18",
        "CLH24",
    )


def test_gold_skips_illiquid_months_and_exits_before_first_notice(tmp_path):
    gold = write_future(
        tmp_path,
        "GC",
        generate_contract_chain("GC", "2024-07-01", "2024-08-30", lambda row, expiry_index: 900, months=7),
    )
    result = paperdesk.replay(build_fixed_weight_config({"G": gold}, {"G": 1}, start="2024-07-01"))
    assert get_trades(result)[1:] == [("2024-07-25", "GCQ24", -1, "roll"), ("2024-07-25", "GCZ24", 1, "roll")]


def test_missing_next_contract_closes_position_with_alert(tmp_path):
    bars = generate_crude_chain().query("contract != 'CLH24'")
    result = paperdesk.replay(
        build_fixed_weight_config({"W": write_future(tmp_path, "CL", bars)}, {"W": 1}, rebalance_every=1)
    )
    assert get_trades(result)[1:] == [
        ("2024-01-18", "CLG24", -1, "expiry"),
        ("2024-01-22", "CLJ24", 1, "rebalance"),
    ]
    assert select_rows(result.alerts, "date", "kind") == [("2024-01-17", "no-next-contract")]
    assert set(result.equity.equity) == {100_000}


def test_ended_chain_is_closed_before_expiry_at_last_price(tmp_path):
    fund = write_instrument(tmp_path, "F", generate_bars(0, "2024-01-02", "2024-01-31"))
    result = paperdesk.replay(
        build_fixed_weight_config(
            {
                "W": write_future(tmp_path, "CL", generate_crude_chain(end="2024-01-16")[:"2024-01-08"]),
                "F": fund,
            },
            {"W": 1},
        )
    )
    assert select_rows(result.fills, "date", "quantity", "price", "reason")[1:] == [
        ("2024-01-19", -1, 72, "expiry")
    ]
    assert {"missing-bar", "no-next-contract"} <= set(result.alerts.kind)


@pytest.mark.parametrize(
    ("weight", "expected"),
    [
        (0.75, [("CLG24", -2, "rebalance"), ("CLG24", -1, "roll"), ("CLH24", 1, "roll")]),
        (2.9, [("CLG24", -3, "roll"), ("CLH24", 3, "roll"), ("CLH24", 1, "rebalance")]),
        (-0.75, [("CLG24", -3, "rebalance"), ("CLH24", -1, "rebalance")]),
    ],
)
def test_order_on_roll_day_trades_no_unit_twice(tmp_path, weight, expected):
    (tmp_path / "s.py").write_text(
        "from paperdesk import Strategy\nclass S(Strategy):\n"
        f"    def decide(self, view): return {{2: {{'W': 2.2}}, 12: {{'W': {weight}}}}}.get(view.date.day)\n"
    )
    config = build_fixed_weight_config(
        {"W": write_future(tmp_path, "CL", generate_crude_chain())},
        {},
        rebalance_every=1,
        strategy=f"{tmp_path}/s.py:S",
        params={},
    )
    assert [trade[1:] for trade in get_trades(paperdesk.replay(config))[1:]] == expected


@pytest.mark.parametrize(("with_crypto", "price", "price_moves"), [(False, 69, 1000), (True, 70, 0)])
def test_futures_fill_at_open_unless_book_has_crypto(tmp_path, with_crypto, price, price_moves):
    instruments = {
        "W": write_future(
            tmp_path, "CL", generate_crude_chain(lambda row, expiry_index: {"open": 69, "close": 70})
        )
    }
    if with_crypto:
        instruments["C"] = write_instrument(
            tmp_path, "C", generate_bars(0, "2024-01-02", "2024-01-31", weekends=True), "crypto"
        )
    result = paperdesk.replay(build_fixed_weight_config(instruments, {"W": 1}, rebalance_every=1))
    assert (result.fills.price[0], result.equity.price_moves[1]) == (price, price_moves)


def test_wheat_is_quoted_in_cents(tmp_path):
    wheat = write_future(
        tmp_path,
        "ZW",
        generate_contract_chain(
            "ZW", "2024-01-02", "2024-01-04", lambda row, expiry_index: 600 + 0.25 * (row == 2)
        ),
    )
    result = paperdesk.replay(build_fixed_weight_config({"W": wheat}, {"W": -1}))
    assert get_trades(result) == [("2024-01-03", "ZWH24", -3, "rebalance")]
    assert result.equity.equity.iloc[-1] == 100_000 - 3 * 12.50


def test_oversized_contract_is_reported_once_with_micro_root(tmp_path):
    result = paperdesk.replay(
        build_fixed_weight_config(
            {"W": write_future(tmp_path, "CL", generate_crude_chain())}, {"W": 0.5}, rebalance_every=1
        )
    )
    assert result.fills.empty and set(result.cuts.reason) == {"whole-contracts"}
    (message,) = result.alerts.message
    assert "worth 72,000 and its slot is 50,000" in message and "MCL" in message


def test_margin_limit_reduces_futures_by_notional(tmp_path):
    risk = {"max_gross": 9, "max_weight": 9, "max_margin": 0.3}
    result = paperdesk.replay(
        build_fixed_weight_config(
            {"W": write_future(tmp_path, "CL", generate_crude_chain())}, {"W": 5}, risk=risk
        )
    )
    assert select_rows(result.cuts, "reason", "wanted", "allowed") == [("margin", 5, 3)]
    assert result.fills.quantity[0] == 4


def test_rolls_continue_while_strategy_holds(tmp_path):
    bars = generate_contract_chain("CL", "2024-01-02", "2024-06-28", lambda row, expiry_index: 70)
    result = paperdesk.replay(build_fixed_weight_config({"W": write_future(tmp_path, "CL", bars)}, {"W": 1}))
    assert result.positions.contract.unique().tolist() == [f"CL{month_code}24" for month_code in "GHJKMNQ"]


def test_user_defined_root_is_traded(tmp_path):
    bars = "date,contract,close\n2024-01-02,2024-03,4\n2024-01-03,2024-03,4\n2024-01-04,2024-03,4.01\n"
    copper = {
        "multiplier": 25_000,
        "listed": "HKNUZ",
        "last_trade": [{"month": 0, "day": 31, "business_days": -2}],
    }
    result = paperdesk.replay(
        build_fixed_weight_config({"C": write_future(tmp_path, "HG", bars)}, {"C": 1})
        | {"roots": {"HG": copper}}
    )
    assert get_trades(result) == [("2024-01-03", "HGH24", 1, "rebalance")]
    assert result.equity.equity.iloc[-1] == 100_250


def export_continuous(cli, *options):
    exit_code, stdout, stderr = cli("export", "continuous", "--state", "state", *options)
    assert exit_code == 0, stderr
    return pd.read_csv(io.StringIO(stdout), index_col="date", keep_default_na=False)


def test_gasoil_crack_trades_four_against_three_and_crosses_zero(tmp_path, cli):
    gasoil = write_future(
        tmp_path,
        "G",
        generate_contract_chain(
            "G", "2024-01-02", "2024-02-09", lambda row, expiry_index: 596 + 7.45 * (row >= 5)
        ),
    )
    brent = write_future(
        tmp_path,
        "B",
        generate_contract_chain("B", "2024-01-02", "2024-02-09", lambda row, expiry_index: 80.5),
    )
    config = build_fixed_weight_config(
        {"X": build_spread((gasoil, 4), (brent, -3))}, {"X": 1}, cash=250_000, fee_bps=1
    )
    result = paperdesk.replay(config, state=tmp_path / "state")
    # Brent's March contract expires on 31 January, six weeks before gasoil's.
    assert select_rows(result.fills, "date", "contract", "quantity", "fee") == [
        ("2024-01-03", "GH24", 4, 23.84),
        ("2024-01-03", "BH24", -3, 24.15),
        ("2024-01-25", "GH24", -4, 24.14),
        ("2024-01-25", "BH24", 3, 24.15),
        ("2024-01-25", "GJ24", 4, 24.14),
        ("2024-01-25", "BJ24", -3, 24.15),
    ]
    assert result.equity.price_moves.sum() == 2980
    assert export_continuous(cli).close.unique().tolist() == [-0.5, 0.5]
    assert set(export_continuous(cli, "--adjust", "ratio").adjusted) == {""}


def test_gasoil_time_spread_rolls_both_legs(tmp_path):
    gasoil = write_future(
        tmp_path,
        "G",
        generate_contract_chain(
            "G", "2024-01-02", "2024-01-19", lambda row, expiry_index: 700 + expiry_index * (row - 3)
        ),
    )
    result = paperdesk.replay(
        build_fixed_weight_config({"T": build_spread((gasoil, 1), (gasoil, -1, 1))}, {"T": 1})
    )
    assert [trade[1:3] for trade in get_trades(result)] == [
        *[("GF24", 1), ("GG24", -1)],
        *[("GF24", -1), ("GG24", 1), ("GG24", 1), ("GH24", -1)],
    ]
    assert result.equity.price_moves[2:].tolist() == [-100] * 12


def test_continuous_export_shows_rolls_and_removes_gaps(tmp_path, cli):
    bars = generate_crude_chain(lambda row, expiry_index: 10 * expiry_index + 40 + 5 * (row > 2))
    write_config(tmp_path, build_fixed_weight_config({"W": write_future(tmp_path, "CL", bars)}, {"W": 1}))
    stdout = cli("replay", "--state", "state")[1]
    assert "b holds W (CLH24) 118.2%" in stdout and "rolls from" not in stdout
    assert "rolls from CLG24 to CLH24" in cli("replay", "--end", "2024-01-12")[1]
    series = export_continuous(cli)
    assert select_rows(series.reset_index().query("rolled_to != ''"), "date", "contract", "rolled_to") == [
        ("2024-01-16", "CLG24", "CLH24")
    ]
    assert series.close.unique().tolist() == [50, 55, 65]
    assert series.adjusted.unique().tolist() == [60, 65]
    np.testing.assert_allclose(
        export_continuous(cli, "--adjust", "ratio").adjusted.unique(), [50 * 65 / 55, 65]
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kind": "equity"}, 'set kind = "future"'),
        ({"kind": "future", "root": "RB"}, "line 2: contract 'CLG24' is not a name"),
    ],
)
def test_chain_with_wrong_kind_or_root_is_refused(tmp_path, settings, message):
    source = {"source": write_future(tmp_path, "CL", generate_crude_chain())["source"]}
    with pytest.raises(paperdesk.PaperdeskError, match=message):
        paperdesk.replay(build_fixed_weight_config({"W": source | settings}, {}))


def drop_contract_bars(bars, contract, first, last="2030"):
    return bars[~((bars.contract == contract) & (bars.index >= first) & (bars.index <= last))]


def test_one_missing_bar_of_next_contract_keeps_position(tmp_path):
    bars = generate_crude_chain(lambda row, expiry_index: {"close": 70, "volume": 900 - expiry_index})
    wti = write_future(tmp_path, "CL", drop_contract_bars(bars, "CLH24", "2024-01-17", "2024-01-17"))
    assert get_trades(paperdesk.replay(build_fixed_weight_config({"W": wti}, {"W": 1})))[-1] == (
        "2024-01-18",
        "CLH24",
        1,
        "roll",
    )


def test_stale_contract_is_rolled_at_price_implied_by_next_month(tmp_path):
    bars = drop_contract_bars(
        generate_crude_chain(lambda row, expiry_index: 70 + 2 * expiry_index + 3 * (row >= 4)),
        "CLG24",
        "2024-01-05",
    )
    result = paperdesk.replay(build_fixed_weight_config({"W": write_future(tmp_path, "CL", bars)}, {"W": 1}))
    assert select_rows(result.fills, "date", "price", "reason")[1:] == [
        ("2024-01-09", 75, "roll"),
        ("2024-01-09", 77, "roll"),
    ]
    assert select_rows(result.alerts, "date", "kind") == [
        ("2024-01-05", "missing-bar"),
        ("2024-01-09", "missing-bar-cleared"),
        ("2024-01-09", "estimated"),
    ]
    assert result.equity.equity.iloc[-1] == 103_000


def test_missing_bar_of_current_contract_gives_same_ledger_live_and_replayed(tmp_path):
    bars, fund = (
        drop_contract_bars(generate_crude_chain(), "CLG24", "2024-01-05", "2024-01-05"),
        generate_bars(0, "2024-01-02", "2024-01-31"),
    )

    def build_config_through(date):
        instruments = {
            "W": write_future(tmp_path, "CL", bars[:date]),
            "F": write_instrument(tmp_path, "F", fund[:date]),
        }
        return build_fixed_weight_config(instruments, {"W": 0.8, "F": 0.2}, rebalance_every=5)

    for date in pd.date_range("2024-01-02", "2024-01-31"):
        run_cycle(
            build_config_through(date),
            tmp_path / "live",
            now=f"{(date + pd.Timedelta(days=1)).date()}T01:00Z",
        )
    paperdesk.replay(build_config_through("2024-01-31"), state=tmp_path / "whole")
    tables = ["targets", "fills", "equity"]
    assert read_exports(tmp_path / "live", tables) == read_exports(tmp_path / "whole", tables)
    assert "2024-01-09" in read_exports(tmp_path / "live")["targets"]
    assert (
        read_alert_rows(tmp_path / "live", "date", "message")
        == read_alert_rows(tmp_path / "whole", "date", "message")
        != []
    )
