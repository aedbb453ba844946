"""P&L by instrument, monthly returns and cached histories, compared with the ledger."""

import numpy as np
import pytest

import paperdesk as api
from paperdesk.cache import Cache
from paperdesk.monitor import snapshot as snapshot_module
from paperdesk.monitor.benchmark import get_benchmark
from paperdesk.monitor.pnl import InstrumentPnl, compute_instrument_pnl
from paperdesk.monitor.snapshot import SnapshotReader
from tests.helpers import (
    build_fixed_weight_config,
    run_cycle,
    write_event_market,
    write_futures_market,
    write_instrument,
)
from tests.monitor.helpers import create_reader

WEIGHTS = {"FUND": -0.2, "COIN": 0.2, "LATE": 0.1, "GONE": 0.1, "WTI": 0.3, "CRACK": -0.2, "TIME": 0.2}
NO_RULES = {"cash": 1e9, "risk": {"enabled": False}}


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    directory = tmp_path_factory.mktemp("metrics")
    equal_weight = {"strategy": "equal-weight", "rebalance_every": 21} | NO_RULES
    books = {
        "mixed": {"strategy": "fixed", "params": {"weights": WEIGHTS}} | NO_RULES,
        "equal": equal_weight,
        "expensive": {"strategy": "buy-and-hold", "fee_bps": 100} | NO_RULES,
        "fund": {"strategy": "buy-and-hold", "instruments": ["FUND"]},
        "expensive-equal": equal_weight
        | {"instruments": ["FUND", "COIN", "WTI"], "fee_bps": 100, "fill": "close"},
    }
    instruments = write_event_market(directory) | write_futures_market(directory)
    config = {"start": "2020-06-01", "cash_rate": 3, "instruments": instruments, "books": books}
    return config, directory / "state", api.replay(config, end="2021-03-25", state=directory / "state")


@pytest.mark.parametrize("book", ["mixed", "equal", "expensive", "fund", "expensive-equal"])
def test_instrument_pnl_sums_to_book_pnl(desk, book):
    _, state, result = desk
    book_equity = result.equity[result.equity.book == book]
    with create_reader(state).open_snapshot() as snapshot:
        pnls, opening = (
            compute_instrument_pnl(snapshot, book).values(),
            snapshot.get_equity_curve(book).opening_equity,
        )
    assert opening == (1e6 if book == "fund" else 1e9)
    total = sum(pnl.total for pnl in pnls) + book_equity.interest.sum() - book_equity.borrow.sum()
    assert total == pytest.approx(book_equity.equity.iloc[-1] - opening, abs=0.05)
    assert sum(pnl.dividends for pnl in pnls) == pytest.approx(book_equity.dividends.sum(), abs=0.001)


def test_instrument_pnl_includes_late_actions(tmp_path):
    def write_prices(has_actions):
        actions = {4: "1,0", 5: "0,1.5"} if has_actions else {}
        rows = [
            f"2024-01-{day:02},{90 if day < 5 else 60},{actions.get(day, '0,0')}"
            for day in (2, 3, 4, 5, 8, 9, 10)
        ]
        text = "\n".join(["date,close,dividends,stock_splits", *rows, ""])
        return write_instrument(tmp_path, "A", text, prices="raw")

    config = build_fixed_weight_config({"A": write_prices(False)}, {"A": 1}, cash=9090, dividends="cash")
    run_cycle(config, tmp_path / "state", now="2024-01-09T01:00Z")
    write_prices(True)
    run_cycle(config, tmp_path / "state", now="2024-01-11T01:00Z")
    with create_reader(tmp_path / "state").open_snapshot() as snapshot:
        # 101 shares receive 1 each and become 151.5, of which the half share is sold.
        assert compute_instrument_pnl(snapshot, "b") == {"A": InstrumentPnl(0, 101, 0)}
        assert snapshot.get_equity("b")["equity"][-1] == 9191
        assert get_benchmark(snapshot, "b").curve.equity[-1] == 9191


def test_short_position_is_charged_dividends(desk):
    with create_reader(desk[1]).open_snapshot() as snapshot:
        pnls = compute_instrument_pnl(snapshot, "mixed")
    assert set(pnls) == set(WEIGHTS)
    assert [(name, pnl.dividends < 0) for name, pnl in pnls.items() if pnl.dividends] == [("FUND", True)]


def test_monthly_returns_compound_to_total_return(desk):
    _, state, result = desk
    with create_reader(state).open_snapshot() as snapshot:
        months, years = (snapshot.get_equity_curve("mixed").compute_period_returns(unit) for unit in "MY")
    equity = result.equity[result.equity.book == "mixed"].set_index("date").equity
    assert (len(months), list(years)) == (10, ["2020", "2021"])
    assert months["2020-12"] == pytest.approx(equity["2020-12-31"] / equity["2020-11-30"] - 1)
    assert np.prod(1 + np.array([*months.values()])) - 1 == pytest.approx(
        result.summary.total_return["mixed"]
    )


@pytest.mark.parametrize("book", ["equal", "expensive-equal"])
def test_default_benchmark_tracks_equal_weight_book(desk, book):
    with create_reader(desk[1]).open_snapshot() as snapshot:
        # The book trades whole contracts, and its benchmark trades fractions.
        assert get_benchmark(snapshot, book).curve.equity == pytest.approx(
            snapshot.get_equity(book)["equity"], rel=0.0005
        )


def test_cached_futures_history_matches_uncached_history(desk, tmp_path, monkeypatch):
    config = desk[0] | {
        "instruments": {"WTI": desk[0]["instruments"]["WTI"]},
        "books": {"b": {"strategy": "equal-weight"}},
    }
    cached_reader = SnapshotReader(tmp_path / "state", Cache(tmp_path / "cache"))
    for until in ("2020-06-05", "2020-06-07", "2020-09-01"):
        run_cycle(config, tmp_path / "state", until)
        with cached_reader.open_snapshot() as snapshot:
            snapshot.get_history("WTI")
    with create_reader(tmp_path / "state").open_snapshot() as snapshot:
        expected = snapshot.get_history("WTI")
    monkeypatch.delattr(snapshot_module, "read_market_data")
    with cached_reader.open_snapshot() as snapshot:
        for column, values in expected.columns.items():
            np.testing.assert_array_equal(snapshot.get_history("WTI")[column], values)
