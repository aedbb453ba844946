"""The messages for an outage that passes through several stages."""

from contextlib import suppress
from datetime import datetime

import pytest

from paperdesk.config.loading import load_config
from paperdesk.daemon.startup import open_supervised_service
from paperdesk.errors import InputError
from tests.helpers import generate_bars, read_table, write_instrument
from tests.monitor.helpers import build_coin_config

BARS = generate_bars(1, "2023-12-01", "2024-03-31", weekends=True)


@pytest.fixture
def config(tmp_path):
    config = build_coin_config(tmp_path) | {"alerts": {"digest": False}}
    config["instruments"]["OTHER"] = write_instrument(tmp_path, "OTHER", BARS, "crypto")
    return config


def run_days(config, directory, webhook, days):
    """Run one cycle on each of `days` of January, and return the text of the messages."""
    for day in days:
        now = datetime.fromisoformat(f"2024-01-{day:02}T01:00Z")
        with (
            open_supervised_service(
                load_config(config), directory / "state", lambda now=now: now, "local", once=True
            ) as service,
            suppress(InputError),
        ):
            service.run_cycle()
    return webhook.pop_messages()


def test_outage_past_grace_period_sends_one_alert_and_one_clearing(config, tmp_path, webhook):
    run_days(config, tmp_path, webhook, [3])
    (tmp_path / "OTHER.csv").unlink()
    (failure,) = run_days(config, tmp_path, webhook, [4, 8, 9, 10])
    assert failure.startswith("paperdesk: cycle-failed\n")
    write_instrument(tmp_path, "OTHER", BARS, "crypto")
    assert run_days(config, tmp_path, webhook, [11]) == [
        "paperdesk: source-failed-cleared\n2024-01-11 every primary source answers again"
    ]
    stored_kinds = set(read_table(tmp_path / "state", "alerts").kind)
    assert {"cycle-failed-cleared", "source-failed", "missing-bar", "missed-day"} <= stored_kinds


def test_source_failure_sent_if_cycle_failure_muted(config, tmp_path, webhook):
    config["alerts"]["mute"] = ["cycle-failed"]
    run_days(config, tmp_path, webhook, [3])
    (tmp_path / "OTHER.csv").unlink()
    (message,) = run_days(config, tmp_path, webhook, [4, 8, 9])
    assert "continues without a source for OTHER" in message


def test_missed_day_without_outage_sent(config, tmp_path, webhook):
    run_days(config, tmp_path, webhook, [3])
    (message,) = run_days(config, tmp_path, webhook, [6])
    assert "was missed" in message
