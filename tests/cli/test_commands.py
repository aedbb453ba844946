import json
import socket
import tomllib
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime
from importlib.metadata import version

import numpy as np
import pytest

import paperdesk as api
from paperdesk.config.loading import load_config
from paperdesk.config.monitoring import DashboardSettings
from paperdesk.engine.resolved_config import ResolvedConfig
from tests.helpers import (
    generate_bars,
    read_table,
    run_command,
    write_config,
    write_event_market,
    write_instrument,
)
from tests.monitor.helpers import Webhook

HEADERS = {
    "equity": "date,book,equity,cash",
    "positions": "date,book,instrument,contract,quantity,price",
    "fills": "date,book,instrument,contract,quantity,price,fee,reason,decided",
    "targets": "date,book,instrument,weight",
    "signals": "date,instrument",
    "bars": "date,instrument,contract,open,high,low,close,volume",
    "alerts": "date,book,instrument,kind,message",
}


@pytest.fixture
def config(tmp_path):
    books = {"a [bold]": {"strategy": "equal-weight"}, "b": {"strategy": "buy-and-hold", "fill": "close"}}
    return write_config(
        tmp_path, {"start": "2021-01-04", "instruments": write_event_market(tmp_path), "books": books}
    )


def test_init_writes_default_config_and_strategy(cli, tmp_path):
    code, out, err = cli("init", "--strategy")
    assert (code, err) == (0, "") and out.startswith("wrote paperdesk.toml\nwrote strategy.py\nNote: Yahoo")
    written = tomllib.loads((tmp_path / "paperdesk.toml").read_text())
    sources = [instrument["source"] for instrument in written["instruments"].values()]
    assert sources == [
        *(f"yahoo:{name}" for name in ("SPY", "GLD", "SLV", "CL=F", "WEAT")),
        "coinbase:BTC/USD",
    ]
    assert list(ResolvedConfig.from_config(load_config()).strategies) == [
        "art-drl",
        "equal-weight",
        "momentum",
    ]


def test_run_then_export_status_and_verify(cli, config):
    code, out, err = cli("run", "--once", "--until", "2021-02-26")
    assert (code, out, json.loads(err.splitlines()[-1])["event"]) == (0, "", "settled")
    for name, header in HEADERS.items():
        assert cli("export", name)[1].startswith(header)
    assert cli("export", "equity")[1].splitlines()[1].startswith("2021-01-04,a [bold],1000000.00,1000000.00,")
    status_text = cli("status")[1]
    assert (
        "a [bold] holds" in status_text
        and "b fills at the close" in status_text
        and "GONE: delisted" in status_text
    )
    status = json.loads(cli("status", "--json")[1])
    last = read_table(config.parent / "paperdesk-state", "equity").iloc[-1]
    assert (status["last_day"], status["books"]["b"]["performance"]["equity"]) == ("2021-02-26", last.equity)
    assert cli("verify")[1].startswith("verified 54 days")


def test_replay_prints_state_directory_and_selects_book(cli, config):
    state = cli("replay", "--book", "b", "--end", "2021-01-09")[1].split()[-1]
    assert {line[:12] for line in cli("export", "equity", "--state", state)[1].splitlines()[1:]} == {
        f"2021-01-0{day},b" for day in range(4, 10)
    }


def test_default_start_is_five_years_back_for_replay_and_today_for_run(cli, tmp_path):
    prices = write_instrument(
        tmp_path, "A", generate_bars(0, "2010-01-01", "2020-06-30", weekends=True), "crypto"
    )
    write_config(tmp_path, {"instruments": {"A": prices}, "books": {"b": {"strategy": "equal-weight"}}})
    assert "Replay of 2015-07-01 to 2020-06-30" in cli("replay")[1]
    today = datetime.now(UTC).date().isoformat()
    assert cli("run", "--once")[0] == cli("run", "--once")[0] == 0
    status = json.loads(cli("status", "--json")[1])
    assert status["last_day"] is None and status["start"] >= today


def test_sharpe_is_annualized_by_book_trading_days(config):
    result = api.replay(config, books="b")
    returns = result.equity.equity.pct_change().dropna()
    assert result.summary.sharpe["b"] == pytest.approx(returns.mean() / returns.std() * np.sqrt(365.25))


def test_demo_runs_offline_and_prints_results(tmp_path, monkeypatch):
    with ExitStack() as stack:
        webhook = stack.enter_context(closing(Webhook()))
        monkeypatch.setenv("PAPERDESK_ALERT_URLS", webhook.url)
        monkeypatch.setenv("PAPERDESK_HEARTBEAT_URL", f"http://{webhook.address}/")
        # Occupy the default port, unless another process already does.
        with suppress(OSError):
            stack.enter_context(socket.create_server(("127.0.0.1", DashboardSettings().port)))
        process = run_command("demo", "--state", tmp_path / "demo")
    assert "serving the dashboard" in process.stderr and (webhook.attempt_count, webhook.ping_count) == (0, 0)
    assert "2018-01-02 to 2018-12-28" in process.stdout and "Error" not in process.stdout + process.stderr
    assert set(read_table(tmp_path / "demo", "fills").book) == {
        "art-drl",
        "inverse-volatility",
        "equal-weight",
    }
    assert all(json.loads(line)["level"] for line in process.stderr.splitlines())
    assert "hit rate" in process.stdout


def test_version_matches_installed_package(cli):
    assert cli("--version") == (0, f"paperdesk {version('paperdesk')}\n", "")


def test_command_summaries_are_not_truncated(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert "..." not in cli("--help")[1].partition("Commands:")[2]


def test_missing_ledger_error_names_latest_replay(cli, config):
    replay_directories = [cli("replay", "--end", "2021-01-08")[1].split()[-1] for _ in range(2)]
    for command in ("status", "report", "verify", "export fills"):
        code, _, err = cli(*command.split())
        assert code == 2 and err.endswith(f"add --state {replay_directories[1]}\n")


def test_missing_config_file_does_not_switch_desk_to_preset(cli, config, tmp_path, monkeypatch):
    text = config.read_text()
    assert cli("run", "--once", "--until", "2021-01-08")[0] == 0
    config.unlink()
    monkeypatch.setattr(
        "paperdesk.config.loading.read_preset", lambda name: text.replace("books.b", "books.c")
    )
    code, _, err = cli("run", "--once")
    assert code == 2 and "does not run the default preset" in err
    assert len(read_table(tmp_path / "paperdesk-state", "configs")) == 1
    monkeypatch.setattr("paperdesk.config.loading.read_preset", lambda name: text)
    assert cli("run", "--once", "--until", "2021-01-12")[0] == 0


def test_default_state_directory_is_bound_to_one_config_file(cli, config, tmp_path):
    (tmp_path / "other.toml").write_text(config.read_text().replace("books.b", "books.c"))
    run_once_arguments = ("run", "--once", "--until", "2021-01-08")
    assert cli(*run_once_arguments)[0] == 0
    for command in (run_once_arguments, ["halt"], ["status"]):
        code, _, err = cli(*command, "-c", "other.toml")
        assert code == 2 and "is bound to paperdesk.toml, not to other.toml" in err
    assert len(read_table(tmp_path / "paperdesk-state", "configs")) == 1
    assert cli(*run_once_arguments, "-c", "other.toml", "--state", "other")[0] == 0
    assert cli("replay", "-c", "other.toml", "--end", "2021-01-08")[0] == 0
    config.rename("renamed.toml")
    assert cli(*run_once_arguments, "-c", "renamed.toml")[0] == cli("verify")[0] == 0
    assert cli(*run_once_arguments, "-c", "other.toml")[0] == 2


@pytest.mark.parametrize("command", ["--help", "status"])
def test_quick_commands_do_not_import_heavy_libraries(cli, config, monkeypatch, command):
    assert cli("run", "--once", "--until", "2021-01-08", "-c", config)[0] == 0
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    process = run_command(command, "-c", config, check=False) if command == "status" else run_command(command)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.stdout and "typer" in imported
    assert not imported & {"numba", "pandas", "torch"}


def test_dir_lists_public_names():
    assert dir(api) == [
        "KEEP",
        "PaperdeskError",
        "Results",
        "Strategy",
        "Sweep",
        "Target",
        "View",
        "audit",
        "replay",
        "sweep",
    ]
