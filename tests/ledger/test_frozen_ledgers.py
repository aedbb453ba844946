"""Regression tests on `format-2.tar.xz`: three desks that commit 0c550e8 wrote, on seeded random prices.

`generate.py`, inside the archive, wrote them in a checkout of that commit, with a simulated clock and a
loopback webhook. `versions.txt` lists the libraries. Do not regenerate them with later code: they are the
reference for ledgers that users already have.

- `operations` (live): futures and spreads with rolls and open orders, a flatten and a resume, a halted book,
  a drawdown cooldown, a corrected bar, dividends, splits, revised and rescaled prices, a rate file, a
  configuration change, online strategies, a user's strategy with state and failures, and delivered alerts.
- `models` (live): stored BiLSTM, forest, ART-DRL and NEPO weights, and a followed book.
- `replay`: a replay of futures and an equity.

Each has its configuration, price files through 2020-12-23, and a ledger through 2020-11-30. `stored/` has
that ledger's exports, hashes and `status --json`. `continued/` has the exports and hashes after 0c550e8 ran
`run --once --until 2020-12-23` on a live desk. No model is refitted in that range.

The tests use only the command line and SQL, so that they do not depend on internal names.
"""

import csv
import hashlib
import io
import json
import sqlite3
import tarfile
import threading
import tomllib
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import tomli_w

from tests.helpers import drop_added_columns

LIVE_DESKS = ["operations", "models"]
ALL_DESKS = [*LIVE_DESKS, "replay"]
LAST_STORED_DAY, LAST_PRICE_DAY = "2020-11-30", "2020-12-23"
LEDGER_PATH = Path("paperdesk-state/ledger.sqlite")
# The changelog's lines that restore the fills of 0.2.0. A migrated desk keeps its risk rules without any.
FORMAT_2_FILL_SETTINGS = {"max_volume_share": 0, "min_order_value": 0, "interest_on_short_proceeds": True}
# `decided_at` is wall-clock time, and the text of new alerts may change.
UNSTABLE_COLUMNS = {"days": "decided_at", "alerts": "message"}


@pytest.fixture
def extract_desk(tmp_path, cli, monkeypatch):
    """Return a function that extracts one desk and makes it the working directory."""
    monkeypatch.delenv("PAPERDESK_ALERT_URLS", raising=False)
    monkeypatch.delenv("PAPERDESK_HEARTBEAT_URL", raising=False)

    def extract_desk(desk_name):
        with tarfile.open(Path(__file__).with_name("format-2.tar.xz")) as archive:
            archive.extractall(tmp_path, filter="data")
        monkeypatch.chdir(tmp_path / desk_name)
        config = tomllib.loads(Path("paperdesk.toml").read_text())
        for book in config["books"].values():
            book |= FORMAT_2_FILL_SETTINGS
        Path("paperdesk.toml").write_text(tomli_w.dumps(config))

    return extract_desk


@pytest.fixture
def run_command(cli):
    def run_command(*arguments, expected_exit_code=0):
        exit_code, output, error_output = cli(*arguments, "-c", "paperdesk.toml")
        assert exit_code == expected_exit_code, error_output
        return output

    return run_command


@pytest.fixture
def webhook():
    """Yield the Apprise URL of a loopback server, and the list of message bodies that it has received."""
    bodies = []

    class WebhookHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["message"])
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), WebhookHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"json://127.0.0.1:{server.server_port}/alerts", bodies
        server.shutdown()


def execute_sql(statement, *parameters):
    with closing(sqlite3.connect(LEDGER_PATH)) as connection, connection:
        return connection.execute(statement, parameters).fetchall()


def read_json(path):
    return json.loads(Path(path).read_text())


def read_hashes():
    return dict(execute_sql("SELECT date, hash FROM chain"))


def read_expected_exports(directory):
    exports = {path.stem: path.read_bytes().decode() for path in Path(directory).glob("*.csv")}
    assert len(exports) == 17
    return exports


def parse_rows(csv_text, excluded_column):
    rows = csv.DictReader(io.StringIO(csv_text))
    return sorted(tuple(item for item in row.items() if item[0] != excluded_column) for row in rows)


def select_expected_keys(actual, expected):
    """Drop the keys of `actual` that `expected` lacks, recursively, since JSON output may gain fields."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: select_expected_keys(actual[key], expected[key]) for key in expected if key in actual}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(select_expected_keys, actual, expected, strict=True))
    return actual


def compute_channel_key(url):
    return hashlib.scrypt(url.encode(), salt=b"paperdesk", n=2**14, r=8, p=1, dklen=8).hex()


def assert_stored_outputs(run_command):
    for table, expected in read_expected_exports("stored").items():
        assert drop_added_columns(run_command("export", table), expected) == expected, table
    assert read_hashes() == read_json("stored/hashes.json")


def assert_all_days_recompute(run_command, last_day, hashes):
    output = run_command("verify", "--strict")
    assert output.startswith("verified") and f"through {last_day}" in output
    assert hashes[last_day] in output


@pytest.mark.parametrize("desk_name", ALL_DESKS)
def test_exports_hashes_and_status_are_unchanged(desk_name, extract_desk, run_command):
    extract_desk(desk_name)
    ledger_bytes = LEDGER_PATH.read_bytes()
    assert execute_sql("PRAGMA user_version") == [(2,)]
    assert_stored_outputs(run_command)
    expected = read_json("stored/status.json")
    actual = json.loads(run_command("status", "--json", expected_exit_code=int(expected["behind"])))
    assert select_expected_keys(actual, expected) == expected
    assert LEDGER_PATH.read_bytes() == ledger_bytes


@pytest.mark.parametrize("desk_name", ALL_DESKS)
def test_strict_verify_recomputes_every_stored_day(desk_name, extract_desk, run_command):
    extract_desk(desk_name)
    assert_all_days_recompute(run_command, LAST_STORED_DAY, read_json("stored/hashes.json"))


@pytest.mark.parametrize("desk_name", LIVE_DESKS)
def test_continued_trading_matches_original_code(desk_name, extract_desk, run_command):
    extract_desk(desk_name)
    stored_alerts = execute_sql("SELECT date, book, instrument, kind, message FROM alerts ORDER BY rowid")
    run_command("run", "--once", "--until", LAST_PRICE_DAY)

    for table, expected in read_expected_exports("continued").items():
        actual = drop_added_columns(run_command("export", table), expected)
        if table == "alerts":
            # 0.2.0 cleared a miss only on the next live day.
            expected += f"{LAST_PRICE_DAY},,,missed-day-cleared,\n"
        if column := UNSTABLE_COLUMNS.get(table):
            # For `alerts`, this also fails if an active alert is raised a second time.
            assert parse_rows(actual, column) == parse_rows(expected, column), table
        else:
            assert actual == expected, table
    alerts = execute_sql("SELECT date, book, instrument, kind, message FROM alerts ORDER BY rowid")
    assert alerts[: len(stored_alerts)] == stored_alerts
    expected_hashes = read_json("continued/hashes.json")
    assert read_hashes() == expected_hashes
    assert_all_days_recompute(run_command, LAST_PRICE_DAY, expected_hashes)


def test_stored_alerts_are_not_raised_or_delivered_again(extract_desk, run_command, webhook, monkeypatch):
    extract_desk("operations")
    url, bodies = webhook
    # A channel's key is a hash of its URL, and the server's port differs from the generator's.
    keys = compute_channel_key(url), compute_channel_key(Path("alert-url.txt").read_text())
    assert len(execute_sql("UPDATE channels SET channel = ? WHERE channel = ? RETURNING alert", *keys)) == 1
    monkeypatch.setenv("PAPERDESK_ALERT_URLS", url)
    stored_messages = [message for (message,) in execute_sql("SELECT message FROM alerts")]

    run_command("run", "--once", "--until", LAST_STORED_DAY)
    assert bodies == []
    assert_stored_outputs(run_command)

    run_command("run", "--once", "--until", "2020-12-01")
    assert read_json("continued/hashes.json")["2020-12-01"] in "\n".join(bodies)
    assert [message for message in stored_messages if message in "\n".join(bodies)] == []
