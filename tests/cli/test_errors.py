"""Invalid input produces one clear message and no traceback, and leaves the state unchanged."""

import sqlite3
from contextlib import closing

import pytest

from tests.helpers import generate_bars, write_instrument

VALID_CONFIG = """\
start = 2024-01-02
[instruments.A]
kind = "equity"
source = "file:A.csv"
[books.main]
strategy = "equal-weight"
"""


@pytest.fixture
def assert_fails(cli, tmp_path):
    write_instrument(tmp_path, "A", generate_bars(0, "2024-01-01", "2024-03-01"))
    (tmp_path / "paperdesk.toml").write_text(VALID_CONFIG)

    def read_all_files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def assert_command_fails(arguments, code, message):
        before = read_all_files()
        exit_code, out, err = cli(*arguments.split())
        assert (exit_code, out, err.count("\n")) == (code, "", 1), err
        assert err.startswith("paperdesk: ") and message in err
        assert read_all_files() == before
        return err

    return assert_command_fails


@pytest.mark.parametrize("command", ["run", "replay", "check"])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("start", "strat", "unknown key 'strat'; did you mean 'start'?"),
        ("2024-01-02", '"Jan 2"', "start: should be a date"),
        ("2024-01-02", "2024-01-", "not valid TOML"),
        ('"equity"', '"stock"', "instruments.A.kind: should be 'equity', 'crypto'"),
        ('"equity"', '"future"', 'kind = "future" needs `root`'),
        ('"equity"', '"future"\nroot = "CLL"', "unknown root 'CLL'; did you mean 'CL'?"),
        ('"equity"', '"future"\nroot = "CL"\nlot = 0', "whole contracts"),
        ('"equity"', '"future"\nroot = "ZW"\nmonths = "FZ"', "months that every leg lists"),
        ('"equity"', '"spread"', 'kind = "spread" takes no `source`'),
        ("file:A.csv", "A.csv", "instruments.A.source: should look like"),
        ("file:A.csv", "file:B.csv", "B.csv: No such file"),
        ("file:A.csv", "yaho:SPY", "unknown source 'yaho'; did you mean 'yahoo'?"),
        ("instruments.A", 'instruments."=1+1"', "a name starts with a letter"),
        ("equal-weight", "equal_weight", "did you mean 'equal-weight'?"),
        ("equal-weight", "mine.py:Mine", "mine.py: No such file"),
        ('weight"', 'weight"\ncash = -5', "books.main.cash: should be greater"),
        ('weight"', 'weight"\nfee_bps = nan', "books.main.fee_bps: should be a finite number"),
        (
            'weight"',
            'weight"\nrisk.max_wieght = 1',
            "books.main.risk: unknown key 'max_wieght'; did you mean",
        ),
        ('weight"', 'weight"\ninstruments = ["B"]', "unknown instrument 'B'"),
        ('equal-weight"', 'art-drl"\nparams.windw = 3', "books.main.params: unknown key 'windw'"),
        ('equal-weight"', 'fixed"\nparams.weights.Z = 1', "weights: unknown instrument 'Z'"),
        ('weight"', 'weight"\n[daemon]\ndevice = "cuda:9"', "no such CUDA device"),
    ],
)
def test_invalid_setting_is_reported(assert_fails, tmp_path, command, old, new, message):
    (tmp_path / "paperdesk.toml").write_text(VALID_CONFIG.replace(old, new))
    assert_fails(command, 2, message)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def broken(:", "SyntaxError"),
        ("import no_such_module", "mine.py, line 1: ModuleNotFoundError"),
        ("class Mine: pass", "unknown subclass of Strategy 'Mine'"),
        ("from paperdesk import Strategy\nclass Mine(Strategy): pass", "no `decide` method"),
        ("from paperdesk import Strategy\nclass Mine(Strategy):\n lookback = 5", "give `lookback` a type"),
        (
            "from paperdesk import *\nclass Mine(Strategy):\n signals = ['forcast']\n def decide(): 0",
            "mean 'forecast'",
        ),
    ],
)
def test_invalid_strategy_file_is_reported(assert_fails, tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    (tmp_path / "paperdesk.toml").write_text(VALID_CONFIG.replace("equal-weight", "mine.py:Mine"))
    assert_fails("run --once", 2, message)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("status", "there is no ledger in paperdesk-state"),
        ("verify --state elsewhere", "there is no ledger in elsewhere"),
        ("run -c other.toml", "other.toml: No such file"),
        ("run --state A.csv", "cannot use A.csv as a state directory"),
        ("run --once --until 2020-01-01", "before the desk's start"),
        ("replay --start 2025-01-01", "after the last bar, 2024-03-01"),
        ("replay --start 2024-01-06 --end 2024-01-07", "there are no bars"),
        ("replay --book mian", "did you mean 'main'"),
        ("init", "paperdesk.toml already exists"),
        ("init --preset nope", "unknown preset"),
        ("worker", "set PAPERDESK_REDIS_URL"),
        ("demo --state .", "is not empty"),
    ],
)
def test_invalid_command_is_reported(assert_fails, arguments, message):
    assert_fails(arguments, 2, message)


@pytest.mark.parametrize("command", ["run", "run --once", "replay"])
def test_unknown_symbol_is_reported(assert_fails, tmp_path, yahoo, command):
    (tmp_path / "paperdesk.toml").write_text(VALID_CONFIG.replace("file:A.csv", "yahoo:NOPE"))
    assert_fails(command, 2, "instruments.A: Yahoo has no prices for the symbol 'NOPE'")


def test_unreachable_source_is_reported(assert_fails, cli, tmp_path, yahoo, exchange):
    (tmp_path / "paperdesk.toml").write_text(VALID_CONFIG.replace("file:A.csv", "yahoo:A"))
    yahoo.serve_symbol("A", {"2024-01-02": 1, "2024-01-03": 2})
    assert cli("run", "--once", "--until", "2024-01-02")[0] == 0
    yahoo.close()
    for command in ("run --once", "run --state new", "replay"):
        assert_fails(command, 1, "instruments.A: Yahoo did not answer")
    exchange("coinbase", "2024-01-01", "2024-01-09").close()
    (tmp_path / "paperdesk.toml").write_text(VALID_CONFIG.replace("file:A.csv", "coinbase:BTC/USD"))
    assert_fails("replay", 1, "instruments.A: coinbase did not answer")


def test_redis_errors_omit_password(assert_fails, tmp_path, monkeypatch):
    monkeypatch.setenv("PAPERDESK_REDIS_URL", f"unix://:hunter2@{tmp_path}/none.sock")
    assert "hunter2" not in assert_fails("run --once", 1, "Redis did not answer")
    monkeypatch.setenv("PAPERDESK_REDIS_URL", "hunter2")
    assert "hunter2" not in assert_fails("run --once", 2, "should look like redis://")


def test_existing_ledger_is_never_overwritten_or_mixed(assert_fails, cli, tmp_path):
    assert cli("run", "--once")[0] == cli("replay", "--state", "past")[0] == 0
    assert_fails("replay --state paperdesk-state", 2, "holds a live desk")
    assert_fails("replay --state past", 2, "holds an earlier replay")
    assert_fails("run --until 2020-01-01", 2, "before the desk's start")
    assert_fails("run --state past", 2, "holds a replay")
    (tmp_path / "paperdesk.toml").write_text(VALID_CONFIG + "cash = 9\n")
    assert_fails("run --once", 2, "books.main.cash cannot change")
    (tmp_path / "paperdesk.toml").write_text(VALID_CONFIG + "cash = 1e6\n[daemon]\ngrace_days = 1\n")
    assert cli("run", "--once")[0] == 0


def test_newer_format_and_corrupt_ledger_are_reported(assert_fails, cli, tmp_path):
    cli("run", "--once")
    with closing(sqlite3.connect(tmp_path / "paperdesk-state/ledger.sqlite")) as db:
        db.execute("PRAGMA user_version = 99")
    assert_fails("run --once", 2, "has format 99")
    (tmp_path / "paperdesk-state/ledger.sqlite").write_text("not a database, but long enough to look at" * 9)
    assert_fails("status", 1, "not a database")


def test_http_webhook_error_shows_expected_url_format(cli, monkeypatch):
    monkeypatch.setenv("PAPERDESK_ALERT_URLS", "http://127.0.0.1/hook")
    code, _, err = cli("test-alerts")
    assert code == 2 and "a webhook is json://HOST/PATH" in err
