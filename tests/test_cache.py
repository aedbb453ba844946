"""The cache returns no entry that was written by other code or for another copy of a ledger."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from paperdesk import versions
from paperdesk.cache import Cache
from paperdesk.monitor.snapshot import create_cached_reader


@pytest.fixture
def edit_source(tmp_path, monkeypatch):
    """A function that modifies a source file in a copy of the package, to simulate another release."""

    def clear_version_caches():
        for name in ("get_source_hash", "get_model_version"):
            getattr(versions, name).cache_clear()

    def append_comment(name):
        with (copy / name).open("a") as file:
            file.write("# changed\n")
        clear_version_caches()

    copy = shutil.copytree(
        versions._PACKAGE_DIRECTORY, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__")
    )
    monkeypatch.setattr(versions, "_PACKAGE_DIRECTORY", copy)
    yield append_comment
    clear_version_caches()


@pytest.mark.parametrize("name", ["ledger/performance.py", "monitor/hit_rates.py", "market/bars.py"])
def test_source_change_recomputes_metrics(desk, edit_source, empty_cache, name):
    def read_metric(computed):
        with create_cached_reader(desk.state).open_snapshot() as snapshot:
            return snapshot.compute_cached("metric", int, lambda: computed)

    empty_cache()
    desk.run_once(3)
    assert (read_metric(1), read_metric(2)) == (1, 1)
    edit_source(name)
    assert read_metric(3) == 3


def test_any_source_change_invalidates_cache(edit_source, tmp_path):
    cache = Cache(tmp_path / "cache")
    for name in ("bus/jobs.py", "execution/broker.py", "ledger/schema.sql"):
        cache.write_entry("job", b"reply")
        assert cache.read_entry("job") == b"reply"
        edit_source(name)
        assert cache.read_entry("job") is None


def test_edited_ledger_copy_does_not_affect_original_metrics(desk, empty_cache):
    def read_total_fees(state):
        with create_cached_reader(state).open_snapshot() as snapshot:
            return sum(snapshot.get_trade_totals("b").fees.values())

    empty_cache()
    desk.run_once(4)
    copy = shutil.copytree(desk.state, desk.directory / "copy")
    with closing(sqlite3.connect(copy / "ledger.sqlite")) as db, db:
        db.execute("DELETE FROM packed_fills")
    assert read_total_fees(copy) == 0
    assert read_total_fees(desk.state) == round(100 * desk["fills"].fee.sum()) > 0


def test_least_recently_used_entries_evicted_at_size_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("PAPERDESK_CACHE", str(tmp_path))
    monkeypatch.setenv("PAPERDESK_CACHE_MB", "1")
    cache = Cache.open_default(lambda: "scope")
    other_file = tmp_path / "ab" / "notes.txt"
    other_file.parent.mkdir()
    other_file.touch()
    cache.write_entry("used", b"value")
    for index in range(200):
        cache.write_entry(str(index), bytes(10_000))
        assert cache.read_entry("used") == b"value"
    assert cache.read_entry("0") is None and cache.read_entry("199") and other_file.exists()
    assert sum(path.stat().st_size for path in tmp_path.glob("*/*")) <= 10**6
