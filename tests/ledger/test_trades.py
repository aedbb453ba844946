"""Round trips against worked calculations, and against each book's total P&L."""

import tarfile
from pathlib import Path

import pandas as pd
import pytest

import paperdesk
from paperdesk.ledger.trades import RoundTrip
from tests.helpers import (
    build_fixed_weight_config,
    generate_bars,
    generate_contract_chain,
    read_table,
    run_cycle,
    select_rows,
    write_event_market,
    write_future,
    write_futures_market,
    write_instrument,
)
from tests.monitor.order_helpers import write_strategy

ALTERNATING_STRATEGY = (
    "count = view.state['count'] = view.state.get('count', 0) + 1",
    "return dict.fromkeys(view.prices.columns, (0.12, 0.06, -0.1, 0, -0.06, 0.1, 0)[count % 7])",
)


def write_prices(directory, closes, **columns):
    dates = pd.bdate_range("2024-01-02", periods=len(closes), name="date")
    return write_instrument(directory, "A", pd.DataFrame({"close": closes, **columns}, dates), prices="raw")


def build_scripted_config(directory, instrument, weights, **book):
    """Return a book that targets the weight of A that `weights` has for the day of the month."""
    book |= write_strategy(
        directory,
        "view.notes['day'] = day = view.prices.index[-1].day",
        f"return {{'A': {weights}[day]}} if day in {weights} else None",
    )
    return build_fixed_weight_config({"A": instrument}, {}, 1, **book)


def list_trips(trades):
    """Return the rows from `side` on, with dates as days of the month and None for missing values."""
    trades = trades.assign(entry_date=trades.entry_date.dt.day, exit_date=trades.exit_date.dt.day)
    return [
        tuple(None if pd.isna(value) else value for value in row[2:])
        for row in trades.itertuples(index=False)
    ]


def assert_pnl_adds_up(trades, equity, tolerance=1e-6):
    for book, days in equity.groupby("book"):
        trips = trades[trades.book == book]
        gains = days.price_moves + days.currency_moves + days.dividends
        assert trips.pnl.sum() == pytest.approx(
            (gains - days.fees - days.slippage - days.borrow).sum(), abs=tolerance
        )
        for column in ("fees", "dividends", "borrow"):
            assert trips[column].sum() == pytest.approx(days[column].sum(), abs=1e-6)


def test_reversal_with_split_and_dividend_matches_worked_calculation(tmp_path):
    instrument = write_prices(
        tmp_path, [100, 100, 110, 55, 60, 58], dividends=[0, 0, 1, 0, 0, 0], stock_splits=[0, 0, 0, 2, 0, 0]
    )
    weights, book = {2: 0.1, 5: -0.11}, {"fee_bps": 10, "dividends": "cash"}
    results = paperdesk.replay(
        build_scripted_config(tmp_path, instrument | {"borrow_rate": 0}, weights, **book)
    )
    # Equity on the 5th is 101,090, so the target is -202 shares. The sale of 402 at 60 costs 24.12.
    assert list_trips(results.trades) == [
        ("long", 3, 8, 200, 50, 60, "rebalance", 22.00, 100, 0, 2078.00, 5),
        ("short", 8, None, 202, 60, None, "open", 12.12, 0, 0, 391.88, 1),
    ]
    assert list(results.notes.body)[:1] == ['{"day":2}']


def test_roll_shifts_entry_price_and_does_not_end_trip(tmp_path):
    chain = generate_contract_chain(
        "CL", "2024-01-02", "2024-01-31", lambda row, index: 70 + row / 10 + index
    )
    results = paperdesk.replay(
        build_scripted_config(tmp_path, write_future(tmp_path, "CL", chain), {2: 0.8, 29: 0})
    )
    assert "roll" in set(results.fills.reason)
    # CLG24 is bought at 71.10, and CLH24 always costs 1.00 more.
    assert list_trips(results.trades) == [("long", 3, 30, 1, 72.1, 74, "rebalance", 0, 0, 0, 1900, 27)]


def test_late_dividend_attributed_by_ex_date(tmp_path):
    closes, state = [100] * 8, tmp_path / "state"
    instrument = write_prices(tmp_path, closes, dividends=0)
    config = build_scripted_config(tmp_path, instrument, {2: 0.1, 4: 0, 5: 0.1})
    run_cycle(config, state, now="2024-01-10T09:00Z")
    write_prices(tmp_path, closes, dividends=[0, 0, 0.5, 0, 0, 0, 0, 0])
    run_cycle(config, state, now="2024-01-11T09:00Z")
    assert list(read_table(state, "trades").dividends) == [50, 0]


def test_late_split_reopens_closed_trip(tmp_path):
    closes, state = [100, 100, 90, 90, 90, 90, 90], tmp_path / "state"
    config = build_scripted_config(tmp_path, write_prices(tmp_path, closes, stock_splits=0), {2: 0.1, 4: 0})
    run_cycle(config, state, now="2024-01-10T09:00Z")
    assert list(read_table(state, "trades").pnl) == [-1000]
    write_prices(tmp_path, closes, stock_splits=[0, 0, 1.1, 0, 0, 0, 0])
    run_cycle(config, state, now="2024-01-11T09:00Z")
    trades = read_table(state, "trades")
    assert select_rows(trades, "quantity", "exit_reason", "pnl") == [(110, "open", -100)]
    assert_pnl_adds_up(trades, read_table(state, "equity"))


@pytest.mark.parametrize("fill_rule", ["next", "close"])
def test_pnl_adds_up_with_actions_shorts_futures_and_spreads(tmp_path, fill_rule):
    instruments = write_event_market(tmp_path) | write_futures_market(tmp_path)
    costs = {"fee_bps": 3, "slippage_bps": 2, "cash": 5_000_000, "fill": fill_rule}
    config = build_fixed_weight_config(
        instruments, {}, 4, "2020-10-01", **write_strategy(tmp_path, *ALTERNATING_STRATEGY), **costs
    )
    results = paperdesk.replay(config)
    assert set(results.trades.instrument) == set(instruments)
    assert results.trades.borrow.any() and results.trades.dividends.any()
    assert_pnl_adds_up(results.trades, results.equity)
    assert (results.trades.exit_reason == "open").sum() == results.positions.query(
        "date == date.max()"
    ).instrument.nunique()


def test_foreign_trip_has_traded_prices_and_pnl_in_book_currency(tmp_path):
    instrument = write_prices(tmp_path, [100, 100, 110, 110]) | {"currency": "USD"}
    rates = "date,close\n2024-01-02,1.25\n2024-01-03,1.25\n2024-01-04,1.2\n2024-01-05,1.1\n"
    config = build_scripted_config(tmp_path, instrument, {2: 0.08, 4: 0}, currency="EUR")
    config["fx"] = {"EURUSD": write_instrument(tmp_path, "EURUSD", rates)["source"]}
    # 10,000 dollars cost 8,000 euros, and 11,000 dollars return 10,000 euros.
    assert list_trips(paperdesk.replay(config).trades) == [
        ("long", 3, 5, 100, 100, 110, "rebalance", 0, 0, 0, 2000, 2)
    ]


def test_pnl_of_foreign_instruments_adds_up(tmp_path):
    rates = generate_bars(5, "2020-01-01", "2021-03-31")[["close"]] / 90
    instruments = {"FUND": write_event_market(tmp_path)["FUND"], "WTI": write_futures_market(tmp_path)["WTI"]}
    instruments = {name: settings | {"currency": "USD"} for name, settings in instruments.items()}
    book = write_strategy(tmp_path, *ALTERNATING_STRATEGY) | {
        "fee_bps": 3,
        "cash": 5_000_000,
        "currency": "EUR",
    }
    config = build_fixed_weight_config(instruments, {}, 4, "2020-10-01", **book)
    config["fx"] = {"EURUSD": write_instrument(tmp_path, "EURUSD", rates)["source"]}
    results = paperdesk.replay(config)
    assert results.equity.currency_moves.any()
    # The broker rounds each part of a foreign future's daily settlement.
    assert_pnl_adds_up(results.trades, results.equity, tolerance=0.2)


def test_pnl_of_format_2_ledger_adds_up(tmp_path):
    with tarfile.open(Path(__file__).with_name("format-2.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    state = tmp_path / "operations" / "paperdesk-state"
    assert_pnl_adds_up(read_table(state, "trades"), read_table(state, "equity"))


def test_export_of_book_without_fills_has_only_header(tmp_path, cli):
    config = build_scripted_config(tmp_path, write_prices(tmp_path, [100, 101]), {})
    assert paperdesk.replay(config, state=tmp_path / "state").trades.empty
    assert cli("export", "trades", "--state", tmp_path / "state")[1] == ",".join(RoundTrip._fields) + "\n"
