"""The packed tables and their views, and the caches that must agree with the file."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

import paperdesk
from paperdesk.cache import Cache
from paperdesk.engine.verify import verify_ledger
from paperdesk.ledger import packed
from paperdesk.ledger.bars import read_bars, store_bars
from paperdesk.ledger.database import LEDGER_FILE_NAME, Ledger
from paperdesk.market.bars import Bars
from paperdesk.market.calendar import Span
from paperdesk.market.results import pack_rows
from paperdesk.market.rolls import to_contract_chain
from paperdesk.monitor.pnl import compute_instrument_pnl
from paperdesk.monitor.snapshot import SnapshotReader
from paperdesk.monitor.status import get_book_status
from tests.helpers import read_table, run_cycle, write_event_market, write_futures_market
from tests.ledger.tampering import execute_ledger_edit

ESCAPED_NAME = 'é "x", y\\'


@pytest.fixture
def config(tmp_path):
    instruments = write_event_market(tmp_path) | write_futures_market(tmp_path)
    instruments[ESCAPED_NAME] = instruments.pop("GONE")
    book = {"strategy": "equal-weight", "cash": 5e6, "risk": {"max_weight": 0.13}}
    return {"start": "2020-12-01", "instruments": instruments, "books": {"b": book}}


def test_sql_views_match_exports(config, tmp_path):
    paperdesk.replay(config, state=tmp_path / "state")
    with closing(sqlite3.connect(tmp_path / "state" / LEDGER_FILE_NAME)) as connection:
        for name, fields in packed.FIELDS.items():
            exported = read_table(tmp_path / "state", name).astype({"date": str})
            view_rows = connection.execute(
                f"SELECT date, book, {', '.join(fields)} FROM {name} ORDER BY 1, 2"
            ).fetchall()
            assert ESCAPED_NAME in set(exported.instrument)
            for (column_name, column), values in zip(
                exported[["date", "book", *fields]].items(), zip(*view_rows, strict=True), strict=True
            ):
                if fields.get(column_name) is float:
                    np.testing.assert_allclose(values, column, rtol=1e-15)
                else:
                    assert list(values) == column.astype(str).tolist()


@pytest.mark.parametrize("body", ["'[['", "'[[1]]'", "'{}'", "7"])
def test_verify_reports_date_of_damaged_json(config, tmp_path, body):
    paperdesk.replay(config, end="2020-12-10", state=tmp_path / "state")
    assert execute_ledger_edit(
        tmp_path / "state", f"UPDATE packed_fills SET body = {body} WHERE date = '2020-12-02'"
    )
    with pytest.raises(paperdesk.PaperdeskError, match="damaged on 2020-12-02: fills"):
        verify_ledger(tmp_path / "state")


def test_verify_rejects_text_in_bar(config, tmp_path):
    paperdesk.replay(config, end="2020-12-10", state=tmp_path / "state")
    assert execute_ledger_edit(tmp_path / "state", "UPDATE bars SET open = 'x' WHERE instrument = 'COIN'")
    with pytest.raises(paperdesk.PaperdeskError, match="damaged in the bars of COIN"):
        verify_ledger(tmp_path / "state")


def test_non_finite_value_is_never_packed():
    assert pack_rows("b", np.array([0, 0]), [np.array([-0.0, 1.5])]) == [("1970-01-01", "b", "[[0.0],[1.5]]")]
    with pytest.raises(ValueError, match="NaN or infinite"):
        pack_rows("b", np.array([0]), [np.array([np.nan])])


@pytest.mark.parametrize("bar_count", [0, 1, 64, 131])
def test_cached_bars_bitwise_equal_to_stored_bars(bar_count):
    random = np.random.default_rng(bar_count)
    columns = {name: random.choice([-0.0, -np.nan, 1 / 3, 1e300], bar_count) for name in ("open", "volume")}
    bars = Bars(np.arange(bar_count) // 2, columns | {"close": np.full(bar_count, 2.0)})
    with Ledger.create_empty(None) as ledger:
        ledger.initialize_schema("replay")
        store_bars(
            ledger, "A", to_contract_chain(bars, np.resize(["CLZ20", "CLF21"], bar_count)), Span(0, 99)
        )
        cached = read_bars(ledger, "A", Span(0, 99))
        ledger.bar_cache.clear()
        stored = read_bars(ledger, "A", Span(0, 99))
    assert len(stored) == bar_count and cached.days.tolist() == stored.days.tolist()
    assert cached.columns.pop("contract").tolist() == stored.columns.pop("contract").tolist()
    assert all(cached[name].tobytes() == values.tobytes() for name, values in stored.columns.items())


def test_rollback_clears_bar_cache():
    with Ledger.create_empty(None) as ledger:
        ledger.initialize_schema("replay")
        with pytest.raises(KeyboardInterrupt), ledger.begin_transaction():
            store_bars(
                ledger, "A", to_contract_chain(Bars(np.arange(3), {"close": np.ones(3)}), ""), Span(0, 9)
            )
            raise KeyboardInterrupt
        assert not read_bars(ledger, "A", Span(0, 9))


def test_incrementally_cached_metrics_equal_uncached_metrics(config, tmp_path):
    def read_metrics(cache):
        with SnapshotReader(tmp_path / "state", cache).open_snapshot() as snapshot:
            pnl = {
                name: vars(components) for name, components in compute_instrument_pnl(snapshot, "b").items()
            }
            indexes = {name: snapshot.get_history(name)["index"].tolist() for name in config["instruments"]}
            return pnl, indexes, get_book_status(snapshot, "b").performance.turnover

    for until in ("2020-12-20", "2021-01-09", "2021-01-10", "2021-03-01"):
        run_cycle(config, tmp_path / "state", until)
        (pnl, *other_metrics), (uncached_pnl, *uncached_metrics) = (
            read_metrics(Cache(tmp_path / "cache")),
            read_metrics(Cache(None)),
        )
        assert (
            pnl == {name: pytest.approx(components) for name, components in uncached_pnl.items()}
            and other_metrics == uncached_metrics
        )
    assert pnl["FUND"]["dividends"] > 0 and other_metrics[1] > 0
