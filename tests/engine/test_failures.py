"""A failure of a strategy, a model or the disk raises one alert, loses no data and stops no other book."""

import resource
import sqlite3
from contextlib import closing

import pytest

from paperdesk.engine.verify import verify_ledger
from paperdesk.errors import InputError, PaperdeskError
from tests.helpers import SMALL_SIGNALS, generate_bars, read_exports


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("1 / 0", "own.py, line 8: ZeroDivisionError"),
        ("return {'A': float('nan')}", "the weight of A is nan"),
        ("time.sleep(600)", "no answer in 1 seconds"),
        ("10 ** 10 ** 10", "no answer in 1 seconds"),
        ("os._exit(1)", "its process died"),
    ],
)
def test_failed_decision_holds_and_preserves_state(desk, fault, reason):
    desk.config["daemon"] = {"strategy_seconds": 1}
    desk.add_user_strategy(f"if day in (3, 4): {fault}")
    desk.run_once(4)
    desk.run_once(8)
    assert desk.get_alerts() == [(3, "strategy-failed"), (5, "strategy-failed-cleared")]
    assert reason in desk["alerts"].message[0]
    assert desk.get_days("targets", "book == 'own'") == [1, 2, 5, 6, 7]
    assert (
        desk.get_days("positions", "book == 'own'")
        == desk.get_days("fills", "book == 'b'")
        == [2, 3, 4, 5, 6, 7]
    )
    assert desk["notes"].body.iloc[-1] == '{"asked":5}'
    assert desk.is_verified()


def test_strategy_load_timeout_refused(desk):
    desk.config["daemon"] = {"strategy_seconds": 0.3}
    desk.add_user_strategy()
    (desk.directory / "own.py").write_text("import time; time.sleep(600)")
    with pytest.raises(InputError, match="loading the strategies took more than"):
        desk.run_once(3)


def test_secret_in_strategy_error_redacted_in_ledger_and_backup(desk, cli, monkeypatch):
    monkeypatch.setenv("PAPERDESK_DASHBOARD_TOKEN", token := "dashboard-token-0123456789")
    desk.add_user_strategy("raise ValueError(os.environ['PAPERDESK_DASHBOARD_TOKEN'])")
    desk.config["daemon"] = {"redis_url": "redis://:hunter2pw@127.0.0.1:1"}
    desk.run_once(3)
    cli("backup", "copy")
    stored = b"".join(path.read_bytes() for path in desk.directory.glob("*/ledger*"))
    assert b"ValueError: [secret]" in stored
    assert token.encode() not in stored and b"hunter2pw" not in stored
    assert desk.is_verified()


@pytest.fixture
def trees_desk(desk):
    desk.add_instrument("A", generate_bars(0, "2022-01-01", "2024-02-29", weekends=True))
    desk.config["signals"] = SMALL_SIGNALS
    desk.add_book("trees", "trees", instruments=["A"])
    return desk


def test_truncated_weights_disable_only_their_model_until_restored(trees_desk):
    def replace_weights(weights):
        with closing(sqlite3.connect(trees_desk.state / "ledger.sqlite")) as connection, connection:
            (stored_weights,) = connection.execute(
                "SELECT weights FROM fits WHERE date = '2024-01-01'"
            ).fetchone()
            connection.execute(
                "UPDATE fits SET weights = ? WHERE date = '2024-01-01'", [weights or stored_weights[:-99]]
            )
        return stored_weights

    trees_desk.run_once(3)
    intact_weights = replace_weights(None)
    trees_desk.run_once(4)
    trees_desk.run_once(6)
    with pytest.raises(PaperdeskError, match="2024-01-01"):
        verify_ledger(trees_desk.state)
    replace_weights(intact_weights)
    trees_desk.run_once(8)
    assert trees_desk.get_alerts() == [(3, "model-failed"), (6, "model-failed-cleared")]
    assert trees_desk.get_days("fills", "book == 'b'") == [2, 3, 4, 5, 6, 7]
    assert trees_desk.is_verified()


def test_fit_timeout_stops_no_book(trees_desk, empty_cache):
    empty_cache()
    trees_desk.config["daemon"] = {"fit_minutes": 1e-4}
    trees_desk.run_once(4)
    assert trees_desk.get_alerts() == [(1, "no-fit")] and "took more than" in trees_desk["alerts"].message[0]
    assert (
        trees_desk.get_days("equity", "book == 'trees'")
        == trees_desk.get_days("targets", "book == 'b'")
        == [1, 2, 3]
    )
    assert trees_desk.is_verified()


def test_full_disk_at_any_point_of_cycle_loses_no_data(desk):
    limits, bar_counts = resource.getrlimit(resource.RLIMIT_FSIZE), set()
    desk.run_once(3)
    with desk.start_daemon() as run_cycle:
        # No file may grow past the size, so each transaction fails at each of its pages in turn.
        for size in range(4096, 10**6, 4096):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
            try:
                run_cycle(20)
                break
            except sqlite3.OperationalError:
                pass
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            assert desk.get_days("days") == [1, 2] and desk.is_verified()
            bar_counts.add(len(desk["bars"]))
    assert len(bar_counts) == 2, "both the input commit and the result commit failed"
    resumed_exports, desk.state = read_exports(desk.state), desk.directory / "uninterrupted"
    desk.run_once(20)
    assert read_exports(desk.state) == resumed_exports
