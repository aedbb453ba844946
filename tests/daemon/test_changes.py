"""Changing a live desk's configuration and strategy files."""

import json
import random

import pytest

from paperdesk.daemon import commands
from paperdesk.errors import InputError
from tests.helpers import SMALL_SIGNALS, generate_bars, generate_contract_chain, read_exports, write_future
from tests.live_desk import PRICES


def test_change_not_backdated_during_catch_up(desk):
    desk.run_once(3)
    desk.books["b"]["fee_bps"] = 0
    desk.run_once(8, 12)
    desk.run_once(12)
    # The order of the 7th was decided under the old fee, and is filled with it.
    assert desk.get_days("fills", "fee > 0") == list(range(2, 9))
    assert desk.get_alerts() == [(8, "config-changed")]
    assert desk.is_verified()


def test_running_daemon_applies_edits_at_next_cycle(desk):
    desk.add_user_strategy()
    desk.set_clock(3)
    with desk.start_daemon() as run_cycle_at:
        run_cycle_at(3)
        desk.add_user_strategy("return {'B': 0.25}")
        run_cycle_at(4)
        desk.books["b"]["instruments"] = ["A"]
        run_cycle_at(5)
        run_cycle_at(6)
    assert desk.get_days("targets", "book == 'own' and weight == 0.25") == [3, 4, 5]
    assert desk.get_days("targets", "book == 'b' and weight == 1") == [4, 5]
    assert desk.get_rows("fills", "reason == 'removed'", "date", "book", "instrument") == [
        ("2024-01-05", "b", "B")
    ]
    # A strategy keeps its state when its file is edited.
    assert json.loads(desk["notes"].body.iloc[-1]) == {"asked": 5}
    assert desk.is_verified()


def test_change_reverted_before_effective_day_never_applies(desk):
    desk.run_once(3)
    desk.add_book("b", "buy-and-hold")
    desk.run_once(3, 12)
    desk.add_book("b")
    desk.run_once(3, 13)
    desk.run_once(6)
    assert len(desk["configs"]) == 1 and desk.get_days("targets") == [1, 2, 3, 4, 5]


def test_adding_and_removing_instruments_and_books_keeps_earlier_hashes(desk):
    desk.add_book("old")
    desk.run_once(4)
    hashes = desk["days"].hash.tolist()
    desk.add_instrument("C")
    desk.add_book("new", cash=5000)
    desk.run_once(4, 12)
    desk.run_once(8)
    del desk.instruments["A"], desk.books["old"]
    (desk.directory / "A.csv").unlink()
    desk.run_once(8, 12)
    desk.run_once(25)
    assert desk["days"].hash.tolist()[:3] == hashes
    assert (
        desk.get_days("positions", "instrument == 'C'")[0]
        == desk.get_days("positions", "book == 'new'")[0]
        == 5
    )
    assert desk.get_days("positions", "book == 'old' and instrument == 'B'")[-1] == 8
    # A's source is gone, so it is sold at its last close when the one-week liquidation period ends.
    assert desk.get_days("positions", "instrument == 'A' and book == 'b'")[-1] == 15
    assert desk.get_days("positions", "instrument == 'A' and book == 'old'")[-1] < 24
    assert desk.is_verified()


def test_removing_instrument_or_book_clears_active_alerts(desk):
    desk.add_instrument("B", PRICES["B"][:"2024-01-02"])
    desk.add_user_strategy("1 / 0")
    desk.run_once(10)
    assert sorted(desk.get_active_alert_kinds()) == ["missing-bar", "strategy-failed"]
    del desk.instruments["B"], desk.books["own"]
    desk.run_once(11)
    desk.run_once(25)
    assert desk.get_active_alert_kinds() == []


def test_added_book_signals_warmed_up(desk):
    desk.add_instrument("A", generate_bars(0, "2021-06-01", "2024-02-29", weekends=True))
    desk.config["signals"] = SMALL_SIGNALS
    desk.run_once(4)
    desk.add_book("trees", "trees", instruments=["A"])
    desk.run_once(5)
    desk.run_once(9)
    assert desk["signals"].set_index("date").up_probability["2023"].nunique() > 5
    assert desk.get_days("equity", "book == 'trees'") == [4, 5, 6, 7, 8]
    assert desk.is_verified()


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda desk: desk.config.update(start="2023-12-15"), "start cannot change"),
        (lambda desk: desk.books["b"].update(cash=5), "books.b.cash cannot change"),
        (lambda desk: desk.instruments["A"].update(kind="equity"), "instruments.A.kind cannot change"),
        (lambda desk: desk.instruments.update(C={"kind": "crypto", "source": "file:C.csv"}), "No such file"),
        (lambda desk: desk.books["b"].update(fee=1), "unknown key 'fee'"),
        (lambda desk: desk.add_user_strategy("if"), "SyntaxError"),
    ],
)
def test_invalid_change_fails_startup_but_not_running_daemon(desk, edit, reason):
    desk.set_clock(3)
    valid_config_json = json.dumps(desk.config)
    with desk.start_daemon() as run_cycle_at:
        run_cycle_at(3)
        edit(desk)
        run_cycle_at(4)
        run_cycle_at(5)
        invalid_config, desk.config = desk.config, json.loads(valid_config_json)
        run_cycle_at(6)
    assert desk.get_alerts() == [(4, "config-refused"), (6, "config-refused-cleared")]
    assert reason in desk["alerts"].message[0]
    desk.config = invalid_config
    with pytest.raises(InputError, match=reason):
        desk.run_once(7)
    assert len(desk["configs"]) == 1 and desk.get_days("targets") == [1, 2, 3, 4, 5]


def test_change_delayed_by_outage_keeps_effective_day(desk):
    desk.set_clock(3)
    with desk.start_daemon() as run_cycle_at:
        run_cycle_at(3)
        desk.books["b"]["fee_bps"] = 0
        (desk.directory / "A.csv").unlink()
        with pytest.raises(InputError):
            run_cycle_at(4)
        desk.add_instrument("A")
        run_cycle_at(4, 2)
    assert (
        desk.get_alerts("config-changed") == [(3, "config-changed")] and desk.get_active_alert_kinds() == []
    )


@pytest.mark.parametrize("seed", range(4))
def test_random_changes_and_halts_verify_and_replay(desk, cli, seed):
    generator = random.Random(seed)
    wti = write_future(
        desk.directory,
        "CL",
        generate_contract_chain("CL", "2023-12-01", "2024-02-29", lambda row, contract_index: 70 + row % 7),
    )
    desk.add_instrument("C")
    all_instruments = desk.instruments | {"WTI": wti}
    for day in sorted(generator.sample(range(2, 31), 10)):
        for _ in range(2):
            name, book = generator.choice(sorted(all_instruments)), generator.choice(["b", "c", "d"])
            match generator.choice(["instrument", "instrument", "book", "remove-book", "rate"]):
                case "instrument" if name in desk.instruments and len(desk.instruments) > 1:
                    del desk.instruments[name]
                case "instrument":
                    desk.instruments[name] = all_instruments[name]
                case "remove-book" if len(desk.books) > 1:
                    desk.books.pop(book, None)
                case "rate":
                    desk.config["cash_rate"] = float(day)
                case _:
                    desk.add_book(
                        book,
                        generator.choice(["equal-weight", "buy-and-hold", "olmar", "inverse-volatility"]),
                        rebalance_every=generator.choice([1, 3]),
                        fee_bps=day,
                        fill=generator.choice(["next", "close"]),
                        risk={"enabled": generator.random() < 0.5},
                    )
        desk.run_once(day, hour := generator.choice([0, 12]), 30)
        # A second cycle confirms a removal.
        desk.run_once(day, hour + 6, 30)
        if generator.random() < 0.3:
            commands.submit_halt(desk.state, None, generator.random() < 0.5, desk.set_clock(day, 13))
            commands.submit_resume(desk.state, None, desk.set_clock(day + 1, 13))
    assert len(desk["configs"]) > 3 and desk.is_verified()
    assert cli("replay", "--from", desk.state, "--state", "replayed", "--span", 1)[0] == 0
    assert read_exports(desk.directory / "replayed") == read_exports(desk.state)
