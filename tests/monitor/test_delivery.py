"""Alert delivery through Apprise, to a real webhook and a real SMTP server on loopback."""

import json
import sqlite3
import subprocess
import tarfile
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path

import pytest
from apprise.plugins.discord import NotifyDiscord

from paperdesk.config.loading import load_config
from paperdesk.daemon import supervisor
from paperdesk.daemon.startup import open_supervised_service
from paperdesk.ingest.fetch import Fetcher
from paperdesk.ledger.alerts import append_alerts
from paperdesk.ledger.database import Ledger
from paperdesk.logs import log, redact_secrets
from paperdesk.market.alerts import Alert
from paperdesk.market.calendar import to_day
from paperdesk.monitor import notifications
from paperdesk.monitor.channels import Channel, Message
from tests.helpers import PAPERDESK_COMMAND, read_table, run_cycle, wait_until, write_config
from tests.monitor.helpers import WEBHOOK_SECRET, SmtpServer, Webhook, build_coin_config, fetch_url


@pytest.fixture
def config(tmp_path):
    return build_coin_config(tmp_path)


@pytest.fixture
def state_directory(tmp_path):
    return tmp_path / "paperdesk-state"


@contextmanager
def start_service(config, state_directory, now="2024-04-01T01:00Z", once=False):
    with open_supervised_service(
        load_config(config), state_directory, lambda: datetime.fromisoformat(now), "local", once
    ) as service:
        yield service


def run_once(config, state_directory, date):
    """Do what `run --once` does, one hour after the close of `date`."""
    next_date = datetime.fromordinal(datetime.fromisoformat(date).toordinal() + 1).date()
    with start_service(config, state_directory, f"{next_date}T01:00Z", once=True) as service:
        service.run_cycle()


def insert_alerts(state_directory, *alerts):
    with Ledger.open_if_exists(state_directory, write=True) as ledger:
        append_alerts(ledger, [Alert(*fields) for fields in alerts])


def test_catch_up_sends_one_summary_then_daily_digests_with_hash(config, state_directory, webhook):
    run_once(config, state_directory, "2024-01-20")
    (summary,) = webhook.pop_messages()
    assert summary.startswith("paperdesk: caught up 20 days, 2024-01-01 to 2024-01-20")
    run_once(config, state_directory, "2024-01-21")
    run_once(config, state_directory, "2024-01-21")
    (digest,) = webhook.pop_messages()
    before, after = read_table(state_directory, "equity").equity.iloc[-2:]
    assert digest.startswith("paperdesk: 2024-01-21")
    assert f"b: {after:,.2f} ({after - before:+,.2f}, {after / before - 1:+.2%})" in digest
    assert digest.endswith(read_table(state_directory, "days").hash.iloc[-1])


def test_summary_lists_active_alerts_and_counts_others(config, state_directory, webhook):
    run_once(config, state_directory, "2024-01-01")
    webhook.pop_messages()
    rolls = [(f"2024-01-{day:02}", "b", "X", "roll", f"roll {day}") for day in range(3, 31)]
    insert_alerts(state_directory, ("2024-01-02", "", "X", "suspect-bar", "X looks wrong"), *rolls)
    run_once(config, state_directory, "2024-01-31")
    (summary,) = webhook.pop_messages()
    assert "X looks wrong" in summary and " roll." in summary and len(summary.splitlines()) < 25
    run_once(config, state_directory, "2024-02-01")
    (digest,) = webhook.pop_messages()
    assert "X looks wrong" not in digest and "1 earlier alert still open" in digest


def test_rejected_message_resent_after_restart_only_to_failed_channel(
    config, state_directory, webhook, monkeypatch
):
    with closing(Webhook()) as other_webhook:
        monkeypatch.setenv("PAPERDESK_ALERT_URLS", f"{webhook.url} {other_webhook.url}")
        webhook.status = 500
        run_once(config, state_directory, "2024-01-01")
        insert_alerts(state_directory, ("2024-01-01", "", "", "revised", "a bar was revised"))
        run_once(config, state_directory, "2024-01-01")
        assert (webhook.pop_messages(), len(other_webhook.pop_messages())) == ([], 2)
        webhook.status = 200
        run_once(config, state_directory, "2024-01-01")
        (delayed_message,) = webhook.pop_messages()
        assert (
            "a bar was revised" in delayed_message
            and "Hash of 2024-01-01" in delayed_message
            and not other_webhook.pop_messages()
        )


def test_failing_channel_retried_and_shown_on_health_page(config, state_directory, webhook, monkeypatch):
    monkeypatch.setattr(notifications, "RETRY_SECONDS", 0.05)
    webhook.status = 503
    with start_service(config, state_directory) as service:
        service.run_cycle()
        wait_until(lambda: webhook.attempt_count >= 3)
        assert "failing since" in fetch_url(f"{service._observer._dashboard_server.url}health")[1]
        webhook.status = 200
        wait_until(lambda: webhook.messages)
    assert len(webhook.pop_messages()) == 1


def test_hung_channel_delays_neither_trading_nor_exit(config, state_directory, webhook, monkeypatch):
    monkeypatch.setattr(supervisor, "SHUTDOWN_GRACE_SECONDS", 0.1)
    webhook.is_unblocked.clear()
    with start_service(config, state_directory) as service:
        service.run_cycle(to_day("2024-01-01"))
        wait_until(lambda: webhook.attempt_count)
        service.run_cycle(to_day("2024-01-09"))
    assert (len(read_table(state_directory, "days")), webhook.messages) == (9, [])


def test_send_timeout_counts_as_failure_and_is_retried(config, state_directory, webhook, monkeypatch):
    monkeypatch.setattr(notifications, "SEND_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(notifications, "RETRY_SECONDS", 0.05)
    webhook.is_unblocked.clear()
    with start_service(config, state_directory) as service:
        service.run_cycle(to_day("2024-01-01"))
        wait_until(lambda: webhook.attempt_count >= 2)
        health_page = fetch_url(f"{service._observer._dashboard_server.url}health")[1]
        webhook.is_unblocked.set()
    assert "failing since" in health_page


def test_in_flight_message_resent_after_daemon_killed(config, tmp_path, webhook):
    write_config(tmp_path, config)
    webhook.is_unblocked.clear()
    webhook.status = 500
    with subprocess.Popen(
        [*PAPERDESK_COMMAND, "run", "--once", "-c", "paperdesk.toml"], cwd=tmp_path, stderr=subprocess.DEVNULL
    ) as daemon:
        wait_until(lambda: webhook.attempt_count)
        daemon.kill()
    webhook.status = 200
    webhook.is_unblocked.set()
    run_once(config, tmp_path / "paperdesk-state", "2024-03-31")
    assert [message.split(",")[0] for message in webhook.pop_messages()] == ["paperdesk: caught up 91 days"]


def test_new_channel_receives_no_old_alerts(config, state_directory, webhook):
    run_cycle(config, state_directory, "2024-01-09")
    insert_alerts(state_directory, ("2024-01-05", "", "", "revised", "old alert"))
    run_once(config, state_directory, "2024-01-09")
    assert not [message for message in webhook.pop_messages() if "old alert" in message or "Hash" in message]
    run_once(config, state_directory, "2024-01-10")
    (digest,) = webhook.pop_messages()
    assert digest.startswith("paperdesk: 2024-01-10") and "old alert" not in digest


def test_corrected_url_receives_waiting_alerts_once(config, state_directory, webhook, monkeypatch):
    monkeypatch.setenv("PAPERDESK_ALERT_URLS", f"json://{webhook.address}/wrong")
    webhook.status = 401
    run_once(config, state_directory, "2024-01-01")
    insert_alerts(state_directory, ("2024-01-01", "", "", "revised", "waiting alert"))
    run_once(config, state_directory, "2024-01-02")
    webhook.status = 200
    for path, date in [("right", "2024-01-03"), ("another", "2024-01-04")]:
        monkeypatch.setenv("PAPERDESK_ALERT_URLS", f"json://{webhook.address}/{path}")
        run_once(config, state_directory, date)
    assert ["waiting alert" in message for message in webhook.pop_messages()] == [True, False]


def test_refusing_recipient_repeats_nothing_to_others(config, state_directory, webhook, monkeypatch):
    monkeypatch.setenv("PAPERDESK_ALERT_URLS", f"ntfy://{webhook.address}/open/closed?mode=private")
    for date in ("2024-01-01", "2024-01-01", "2024-01-02"):
        run_once(config, state_directory, date)
    titles = [message.splitlines()[0] for message in webhook.pop_messages()]
    assert titles == ["paperdesk: 2024-01-01", "paperdesk: 2024-01-02"]
    monkeypatch.setenv("PAPERDESK_ALERT_URLS", f"ntfy://{webhook.address}/corrected?mode=private")
    run_once(config, state_directory, "2024-01-02")
    (summary,) = webhook.pop_messages()
    assert "2024-01-01 to 2024-01-02" in summary


def test_outage_of_all_recipients_loses_no_message(config, state_directory, webhook, monkeypatch):
    monkeypatch.setenv("PAPERDESK_ALERT_URLS", f"ntfy://{webhook.address}/first/second?mode=private")
    for webhook.status in (503, 403, 200):
        run_once(config, state_directory, "2024-01-01")
    assert sorted(message["topic"] for message in webhook.messages) == ["first", "second"]


@pytest.mark.parametrize("separator", [",", ", ", ";", "\n"])
def test_urls_split_at_separators_but_not_within_url(cli, webhook, monkeypatch, separator):
    urls = [f"json://{webhook.address}/first?:tags=a,b", webhook.url]
    monkeypatch.setenv("PAPERDESK_ALERT_URLS", separator.join(urls) + separator)
    assert cli("test-alerts")[0] == 0
    assert [message.get("tags") for message in webhook.messages] == ["a,b", None]
    assert redact_secrets(f"at {webhook.url}") == "at [secret]"


def test_migrated_format_1_alerts_not_sent(tmp_path, webhook):
    with tarfile.open(Path(__file__).parents[1] / "ledger/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    (path,) = tmp_path.rglob("ledger.sqlite")
    with Ledger.open_if_exists(path.parent, write=True) as ledger:
        assert ledger.fetch_value("SELECT count(*) FROM alerts")
    notifier = notifications.Notifier(
        Channel(webhook.url, 1),
        path.parent,
        load_config(build_coin_config(tmp_path)).settings.alerts,
        datetime.now,
    )
    with Ledger.open_readonly(path.parent) as ledger:
        notifier.load_cursor(ledger)
    assert (notifier.deliver_pending(), webhook.attempt_count) == (None, 0)


def test_only_unmuted_alerts_sent_without_digest(config, state_directory, webhook):
    config["alerts"] = {"digest": False, "mute": ["regime"]}
    run_once(config, state_directory, "2024-01-01")
    kinds = ("regime", "regime-cleared", "revised")
    insert_alerts(state_directory, *(("2024-01-02", "b", "X", kind, f"a {kind}") for kind in kinds))
    run_once(config, state_directory, "2024-01-02")
    assert webhook.pop_messages() == ["paperdesk: revised\n2024-01-02 a revised"]


def test_source_outage_and_recovery_each_reported_once_across_runs(
    config, tmp_path, state_directory, webhook, cli
):
    write_config(tmp_path, config)
    cli("run", "--once", "--until", "2024-01-05")
    webhook.pop_messages()
    (tmp_path / "COIN.csv").rename(tmp_path / "renamed")
    assert all(cli("run", "--once", "--until", "2024-01-06")[0] for _ in range(3))
    (failure,) = webhook.pop_messages()
    assert "cycle-failed" in failure and "COIN.csv" in failure
    assert "(open) a cycle failed" in cli("status")[1]
    (tmp_path / "renamed").rename(tmp_path / "COIN.csv")
    cli("run", "--once", "--until", "2024-01-06")
    (recovery,) = webhook.pop_messages()
    assert "cycles succeed again" in recovery
    kinds = read_table(state_directory, "alerts").kind
    assert list(kinds[kinds.str.startswith("cycle")]) == ["cycle-failed", "cycle-failed-cleared"]


def test_startup_failure_reported_once(config, tmp_path, webhook, cli, monkeypatch):
    write_config(tmp_path, config)
    cli("run", "--once", "--until", "2024-01-05")
    webhook.pop_messages()
    monkeypatch.setenv("PAPERDESK_REDIS_URL", f"unix://{tmp_path}/none.sock")
    assert [cli("run")[0], cli("run")[0]] == [1, 1]
    (failure,) = webhook.pop_messages()
    assert "Redis did not answer" in failure


def test_unreadable_ledger_reported_once_across_restarts(config, tmp_path, state_directory, webhook, cli):
    write_config(tmp_path, config)
    cli("run", "--once", "--until", "2024-01-05")
    webhook.pop_messages()
    ledger_bytes = (state_directory / "ledger.sqlite").read_bytes()
    (state_directory / "ledger.sqlite").write_bytes(bytes(reversed(ledger_bytes)))
    assert [cli("run")[0], cli("run")[0]] == [1, 1]
    (failure,) = webhook.pop_messages()
    (state_directory / "ledger.sqlite").write_bytes(ledger_bytes)
    for _ in range(2):
        cli("run", "--once", "--until", "2024-01-05")
    (recovery,) = webhook.pop_messages()
    assert "not a database" in failure and "cycles succeed again" in recovery


def test_second_daemon_on_same_state_raises_no_alert(config, tmp_path, state_directory, webhook, cli):
    write_config(tmp_path, config)
    with start_service(config, state_directory) as service:
        service.run_cycle()
        assert cli("run", "--once")[0] == 1
    assert not [message for message in webhook.pop_messages() if "failed" in message]


def test_unwritable_ledger_reported_once_and_alert_stored_later(config, state_directory, webhook):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with start_service(config, state_directory) as service:
        service.run_cycle(to_day("2024-01-05"))
        wait_until(webhook.pop_messages)
        # No file can be written, as on a full disk.
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        try:
            for _ in range(3):
                with pytest.raises(Exception, match="disk"):
                    service.run_cycle(to_day("2024-01-06"))
            failures = wait_until(webhook.pop_messages)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        service.run_cycle(to_day("2024-01-06"))
    (failure,), (recovery,) = failures, webhook.pop_messages()
    assert (
        "a cycle failed" in failure
        and "cycles succeed again" in recovery
        and "a cycle failed" not in recovery
    )
    assert {"cycle-failed", "cycle-failed-cleared"} <= set(read_table(state_directory, "alerts").kind)


def test_stuck_cycle_reported(config, state_directory, webhook, monkeypatch):
    run_once(config, state_directory, "2024-01-01")
    monkeypatch.setattr(supervisor, "STUCK_CYCLE_SECONDS", 0)
    monkeypatch.setattr(supervisor, "HOUSEKEEPING_INTERVAL_SECONDS", 0.02)
    fetch_bars = Fetcher.fetch_bars

    def fetch_after_alert(*arguments):
        wait_until(lambda: any("over an hour" in message["message"] for message in webhook.messages))
        return fetch_bars(*arguments)

    monkeypatch.setattr(Fetcher, "fetch_bars", fetch_after_alert)
    run_once(config, state_directory, "2024-01-02")
    assert "the long cycle has ended" in webhook.pop_messages()[-1]


def test_heartbeat_sent_only_while_cycles_succeed(config, tmp_path, state_directory, monkeypatch):
    monkeypatch.setattr(supervisor, "HEARTBEAT_INTERVAL_SECONDS", 0.02)
    with closing(Webhook()) as monitor:
        monkeypatch.setenv("PAPERDESK_HEARTBEAT_URL", f"http://{monitor.address}/{WEBHOOK_SECRET}")
        with start_service(config, state_directory) as service:
            service.run_cycle(to_day("2024-01-05"))
            wait_until(lambda: monitor.ping_count >= 3)
        pings = monitor.ping_count
        run_once(config, state_directory, "2024-01-06")
        assert monitor.ping_count > pings
        pings = monitor.ping_count
        (tmp_path / "COIN.csv").unlink()
        with pytest.raises(Exception, match=r"COIN\.csv"):
            run_once(config, state_directory, "2024-01-07")
        assert monitor.ping_count == pings


def test_alerts_command_reports_delivery_and_invalid_urls(cli, webhook, monkeypatch):
    assert cli("test-alerts")[:2] == (0, "channel 1 (JSON) took the message\n")
    assert webhook.pop_messages() == ["paperdesk: test\nAlerts and digests will arrive here."]
    webhook.status = 404
    assert cli("test-alerts") == (1, "channel 1 (JSON) answered HTTP 404\n", "")
    monkeypatch.setenv("PAPERDESK_ALERT_URLS", f"{webhook.url} nope://{WEBHOOK_SECRET}")
    assert cli("test-alerts") == (
        2,
        "",
        "paperdesk: PAPERDESK_ALERT_URLS: URL 2 is not one that Apprise accepts\n",
    )
    monkeypatch.delenv("PAPERDESK_ALERT_URLS")
    assert cli("test-alerts")[0] == 2


MARKUP = "<b>x</b> *y* [z](u) @everyone"


def test_mail_is_plain_text(tmp_path, state_directory, monkeypatch):
    with closing(SmtpServer()) as smtp_server:
        monkeypatch.setenv("PAPERDESK_ALERT_URLS", smtp_server.url)
        run_once(build_coin_config(tmp_path, [f"a {MARKUP}"]), state_directory, "2024-01-01")
    (mail,) = smtp_server.mails
    assert (mail["subject"], mail.get_content_type()) == ("paperdesk: 2024-01-01", "text/plain")
    assert f"a {MARKUP}: 1,000,000.00" in mail.get_content()


@pytest.mark.parametrize(("body_format", "escaped"), [("html", "&lt;b&gt;x"), ("markdown", r"\*y\* \[z\]")])
def test_markup_escaped_for_html_and_markdown_services(webhook, body_format, escaped):
    Channel(f"{webhook.url}?format={body_format}", 1).send_message(Message("title", MARKUP))
    assert escaped in webhook.pop_messages()[0]


def test_discord_markdown_and_mentions_escaped(webhook, monkeypatch):
    monkeypatch.setattr(NotifyDiscord, "notify_url", f"http://{webhook.address}")
    Channel(f"discord://{'1' * 18}/{'a' * 64}", 1).send_message(Message("title", MARKUP))
    assert webhook.messages[0]["content"].endswith("\\<b\\>x\\</b\\> \\*y\\* \\[z\\](u) @\u200beveryone")


def test_secrets_absent_from_logs_exports_pages_and_ledger(
    config, tmp_path, state_directory, webhook, cli, monkeypatch
):
    token, heartbeat_key = "dashboard-token-0123456789", "heartbeat-key-0123456789"
    monkeypatch.setenv("PAPERDESK_DASHBOARD_TOKEN", token)
    monkeypatch.setenv("PAPERDESK_HEARTBEAT_URL", f"http://{webhook.address}/{heartbeat_key}")
    write_config(tmp_path, config)
    webhook.status = 500
    outputs = [*cli("run", "--until", "2024-01-05")[1:]]
    assert "answered HTTP 500" in outputs[1]

    def raise_with_secrets(*_):
        raise sqlite3.OperationalError(f"could not reach {webhook.url} with hunter2pw or {token}")

    with monkeypatch.context() as patch, start_service(config, state_directory) as service:
        patch.setattr(Fetcher, "fetch_bars", raise_with_secrets)
        with pytest.raises(sqlite3.Error):
            service.run_cycle()
        log.error(f"a library quoted {webhook.url}")
        pages = ("", "book", "alerts", "health", "explain", "metrics", "healthz")
        outputs += [
            fetch_url(service._observer._dashboard_server.url + page, Authorization=f"Bearer {token}")[1]
            for page in pages
        ]
    for command in ("export alerts", "export configs", "status --json", "explain 2024-01-05", "report"):
        outputs += cli(*command.split())[1:]
    outputs += [
        path.read_bytes().decode("latin-1")
        for path in (*state_directory.iterdir(), tmp_path / "paperdesk-report.html")
    ]
    all_output = json.dumps(outputs)
    assert "could not reach [secret]" in all_output and "a library quoted [secret]" in all_output
    assert [
        secret for secret in (WEBHOOK_SECRET, "hunter2pw", token, heartbeat_key) if secret in all_output
    ] == []
