"""The messages and the delivery guarantees of the `events` stream, on a real Redis server."""

import json
import shutil
import stat
from contextlib import closing

import pytest

from paperdesk.bus import events
from paperdesk.bus.events import EventPublisher
from paperdesk.bus.server import connect_redis
from paperdesk.ledger.alerts import emit_alerts
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.events import read_events
from paperdesk.market.alerts import Alert
from tests.bus.consumer import EVENTS_PAGE
from tests.helpers import build_fixed_weight_config, generate_bars, run_cycle, wait_until, write_instrument

STREAM_KEY = "paperdesk:desk:events"


@pytest.fixture
def client(redis_server):
    with closing(connect_redis(redis_server.url)) as client:
        yield client


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def config(tmp_path):
    instrument = write_instrument(tmp_path, "A", generate_bars(0, "2023-12-01", "2024-03-28"))
    return build_fixed_weight_config({"A": instrument}, {"A": 0.5}, rebalance_every=5)


def publish_events(url, state):
    """Publish from a new publisher, as a restarted daemon does."""
    with closing(EventPublisher(url, "desk", state)) as publisher:
        publisher.publish_events()


def read_stream(client):
    return [json.loads(fields[b"event"]) for _, fields in client.xrange(STREAM_KEY)]


def emit_test_alert(state):
    with Ledger.open_if_exists(state, write=True) as ledger:
        emit_alerts(ledger, [Alert("2024-01-01", "", "", "cycle-stuck", "a test alert")])


def test_messages_match_worked_example_and_manual(tmp_path, state, redis_server, client):
    prices = "date,open,close\n2024-01-01,98,99\n2024-01-02,99,100\n2024-01-03,101,102\n"
    instruments = {"A": write_instrument(tmp_path, "A", prices)}
    run_cycle(build_fixed_weight_config(instruments, {"A": 0.5}, fee_bps=10), state, until="2024-01-03")
    with Ledger.open_if_exists(state, write=True) as ledger:
        ledger.insert_rows("signals", [("2024-01-02", "A", "up_probability", 0.75)])
    emit_test_alert(state)
    publish_events(redis_server.url, state)

    messages = read_stream(client)
    assert [message["id"] for message in messages if message["type"] != "alert"] == [
        "bar:2024-01-02:A",
        "signals:2024-01-02:A",
        "targets:2024-01-02:b",
        "order:2024-01-02:b:0",
        "bar:2024-01-03:A",
        "fill:2024-01-03:b:0",
    ]
    bar, signals, targets, order, _, fill, *_, alert = messages
    assert (bar["open"], bar["close"], bar["volume"], bar["estimated"]) == (99, 100, None, False)
    assert signals["values"] == {"up_probability": 0.75}
    assert targets["weights"] == {"A": 0.5}
    # Half of 100,000 at the close of 100 is 500 shares. The fee is 10 bps of 500 * 101.
    assert order["quantity"] == 500
    assert fill == {
        "version": 1,
        "id": "fill:2024-01-03:b:0",
        "type": "fill",
        "date": "2024-01-03",
        "book": "b",
        "instrument": "A",
        "contract": "",
        "quantity": 500,
        "price": 101,
        "fee": 50.5,
        "reason": "rebalance",
        "decided": "2024-01-02",
    }
    assert (alert["kind"], alert["message"]) == ("cycle-stuck", "a test alert")
    manual_rows = {
        line.split("`")[1]: line for line in EVENTS_PAGE.read_text().splitlines() if line[:3] == "| `"
    }
    for message in messages:
        assert [
            key
            for key in message
            if key not in manual_rows and f"`{key}`" not in manual_rows[message["type"]]
        ] == []


def test_restarted_publisher_continues_without_duplicates(config, state, redis_server, client, monkeypatch):
    monkeypatch.setattr(events, "BATCH_SIZE", 7)
    for last_date in ("2024-01-10", "2024-02-15", "2024-03-28"):
        run_cycle(config, state, until=last_date)
        publish_events(redis_server.url, state)
    incremental_messages = read_stream(client)
    client.flushall()
    publish_events(redis_server.url, state)
    refilled_messages = {message["id"]: message for message in read_stream(client)}
    assert len(incremental_messages) == len(refilled_messages) > 60
    assert {message["id"]: message for message in incremental_messages} == refilled_messages


def test_flush_between_reading_cursor_and_appending_loses_nothing(
    config, state, redis_server, client, monkeypatch
):
    run_cycle(config, state, until="2024-03-28")
    publish_events(redis_server.url, state)
    expected_messages = read_stream(client)
    emit_test_alert(state)

    def flush_then_read(*arguments):
        monkeypatch.setattr(events, "read_events", read_events)
        client.flushall()
        return read_events(*arguments)

    monkeypatch.setattr(events, "read_events", flush_then_read)
    publish_events(redis_server.url, state)
    assert read_stream(client)[:-1] == expected_messages


def test_stream_length_and_refill_are_bounded(config, state, redis_server, client, monkeypatch):
    monkeypatch.setattr(events, "MAX_STREAM_LENGTH", 20)
    for last_date in ("2024-01-10", "2024-03-28"):
        run_cycle(config, state, until=last_date)
        publish_events(redis_server.url, state)
    assert client.xlen(STREAM_KEY) == 20
    client.flushall()
    client.config_resetstat()
    publish_events(redis_server.url, state)
    assert 15 <= client.info("commandstats")["cmdstat_xadd"]["calls"] <= 20
    assert "bar:2024-03-28:A" in [message["id"] for message in read_stream(client)]


def test_replaced_ledger_is_published_from_start(config, state, redis_server, client):
    for weight in (0.5, 0.25):
        shutil.rmtree(state, ignore_errors=True)
        config["books"]["b"]["params"]["weights"]["A"] = weight
        run_cycle(config, state, until="2024-01-04")
        publish_events(redis_server.url, state)
    weights = [message["weights"] for message in read_stream(client) if message["type"] == "targets"]
    assert weights == [{"A": 0.5}, {"A": 0.25}]


def test_thread_survives_redis_failure_and_publishes_alert_outside_commit(
    config, state, redis_server, client, monkeypatch
):
    monkeypatch.setattr(events, "_POLL_SECONDS", 0.02)
    run_cycle(config, state, until="2024-01-04")
    client.config_set("maxmemory", 1)
    with closing(EventPublisher(redis_server.url, "desk", state)) as publisher:
        publisher.start_thread()
        wait_until(lambda: "errorstat_OOM" in client.info("errorstats"))
        client.config_set("maxmemory", 0)
        wait_until(lambda: client.xlen(STREAM_KEY))
        emit_test_alert(state)
        wait_until(lambda: read_stream(client)[-1].get("message") == "a test alert")
    assert read_stream(client)[0]["id"] == "bar:2024-01-02:A"


@pytest.mark.parametrize("url_format", ["unix://:hunter2@{}", "unix://{}?password=hunter2"])
def test_endpoint_file_is_private_and_omits_password(config, state, redis_server, client, url_format):
    run_cycle(config, state, until="2024-01-04")
    client.config_set("requirepass", "hunter2")
    publish_events(url_format.format(redis_server.url.removeprefix("unix://")), state)
    path = state / "events.json"
    assert json.loads(path.read_text()) == {"url": redis_server.url, "stream": STREAM_KEY}
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
