"""A live desk with a withheld bar: `correct`, `corrections`, provisional equity and sales."""

import json

import pandas as pd
import pytest

from tests.helpers import read_exports, write_instrument
from tests.monitor.helpers import fetch_url, serve_dashboard


def set_prices(desk, factor, last_date="2024-01-31"):
    """A is at 100, and is multiplied by `factor` from 5 January on. The book holds 1,000 of it."""
    prices = pd.DataFrame(100.0, pd.date_range("2023-12-01", last_date, name="date"), ["open", "close"])
    prices.loc["2024-01-05":] *= factor
    desk.add_instrument("A", prices)
    desk.add_book(
        "b", "fixed", params={"weights": {"A": 0.1}}, rebalance_every=999, fee_bps=0, slippage_bps=0
    )
    desk.add_book("other", instruments=["B"])


def get_provisional_books(cli):
    books = json.loads(cli("status", "--json", "-c", "paperdesk.toml")[1])["books"]
    return [name for name, book in books.items() if book["provisional"]]


def run_correct_command(cli, options):
    return cli("correct", "A", "2024-01-05", *options.split(), "-c", "paperdesk.toml")


def test_equity_is_provisional_until_entry_is_added(desk, cli):
    set_prices(desk, 100)
    desk.run_once(5)
    assert get_provisional_books(cli) == []
    desk.run_once(10)
    assert get_provisional_books(cli) == ["b"]
    assert "b's equity is provisional" in cli("status", "-c", "paperdesk.toml")[1]
    with serve_dashboard(desk.state) as url:
        for page in ("", "book"):
            assert "equity is provisional" in fetch_url(f"{url.rstrip('/')}/{page}")[1]
    desk.instruments["A"]["corrections"] = [{"date": "2024-01-05", "unit": 0.01}]
    desk.run_once(11)
    desk.run_once(12)
    assert get_provisional_books(cli) == desk.get_active_alert_kinds() == []
    assert desk.get_days("bars", "instrument == 'A' and date >= '2024-01-04'") == [4, 10, 11]
    assert set(desk["equity"].query("book == 'b'").equity) == {1_000_000}
    assert desk["revisions"].empty and desk.is_verified()


def test_typed_price_is_checked_shown_and_replaceable(desk, cli):
    set_prices(desk, 100, "2024-01-05")
    desk.run_once(6)
    exit_code, _, stderr = run_correct_command(cli, "--close 10417")
    assert exit_code == 2 and "as if in another unit" in stderr and "--force" in stderr
    assert run_correct_command(cli, "--close 104.17 --open 1.04")[0] == 2
    assert desk["commands"].empty
    assert (
        "close 10,417 (+10,317.0% from 100 on 2024-01-04)"
        in run_correct_command(cli, "--close 10417 --force")[1]
    )
    assert "close 104.17 (+4.2% from 100 on 2024-01-04)" in run_correct_command(cli, "--close 104.17")[1]
    desk.run_once(6, 13)
    assert desk.get_rows("equity", "book == 'b' and date >= '2024-01-05'", "equity") == [(1_004_170,)]
    assert "a stored bar cannot change" in run_correct_command(cli, "--close 105")[2]


def test_correction_before_later_stored_bar_says_nothing_changes(desk, cli):
    prices = pd.DataFrame({"close": 100.0}, pd.date_range("2023-12-01", "2024-01-31", name="date"))
    prices.loc["2024-01-05"] = 10_000
    desk.add_instrument("A", prices)
    desk.run_once(9)
    assert "changes nothing" in run_correct_command(cli, "--close 101")[1]


@pytest.mark.parametrize("action", ["remove", "flatten", "wait"])
@pytest.mark.parametrize(("option", "expected_price"), [("--accept", 7), ("--reject", 100)])
def test_nothing_is_sold_at_contradicted_close(desk, cli, monkeypatch, action, option, expected_price):
    monkeypatch.setattr("paperdesk.cli.control.wall_clock", lambda: desk.now)
    set_prices(desk, 0.07, "2024-01-05")
    desk.instruments["A"]["delist_after_days"] = 10
    desk.run_once(10)
    if action == "remove":
        del desk.instruments["A"], desk.books["b"]
    elif action == "flatten":
        cli("halt", "--flatten", "-c", "paperdesk.toml")
    for day in (11, 18, 19):
        desk.run_once(day)
    assert desk.get_rows("fills", "instrument == 'A' and quantity < 0", "price") == []
    assert "stays so" in run_correct_command(cli, option)[1]
    for day in (20, 21, 31):
        desk.run_once(day)
    sales = desk.get_rows("fills", "instrument == 'A' and quantity < 0", "price")
    assert sales == [(pytest.approx(expected_price),)]
    assert desk.is_verified()


@pytest.mark.parametrize("factor", [0.2, 100])
def test_daily_cycles_match_catch_up_with_bad_prices_and_rates(desk, factor):
    set_prices(desk, factor)
    rates = pd.DataFrame({"close": 5.0}, pd.bdate_range("2023-12-01", "2024-01-31", name="date"))
    rates.loc["2024-01-03"] = 500
    rates.loc["2024-01-05":] = 0.25
    desk.config["cash_rate"] = write_instrument(desk.directory, "R", rates)["source"]
    desk.run_once(14)
    caught_up, desk.state = read_exports(desk.state), desk.directory / "daily"
    with desk.start_daemon() as run_cycle_at:
        for day in range(2, 15):
            run_cycle_at(day)
    assert read_exports(desk.state) == caught_up
    assert desk["equity"].interest.max() < 150
