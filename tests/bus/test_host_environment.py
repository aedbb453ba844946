"""Unsupported Redis versions and POSIX TZ values."""

import socketserver
import sys
import threading
from contextlib import closing

import pytest

from paperdesk.bus.server import connect_redis, find_server
from tests.helpers import run_command

CONFIG = """
start = 2024-01-02
instruments.A = { kind = "equity", source = "file:A.csv" }
books.b.strategy = "buy-and-hold"
dashboard.enabled = false
"""


@pytest.fixture
def config_path(tmp_path):
    (tmp_path / "A.csv").write_text("date,close\n2024-01-02,100\n2024-01-03,101\n2024-01-04,102\n")
    path = tmp_path / "paperdesk.toml"
    path.write_text(CONFIG)
    return path


@pytest.fixture(params=["5.0.14", "6.0.16"])
def old_server_version(request, monkeypatch):
    """Set PAPERDESK_REDIS_URL to a loopback mock that implements only INFO, and yield its version."""
    info = f"# Server\r\nredis_version:{request.param}\r\n".encode()

    class InfoHandler(socketserver.StreamRequestHandler):
        def handle(self):
            while header := self.rfile.readline():
                lines = [self.rfile.readline() for _ in range(2 * int(header[1:]))]
                if lines[1] == b"INFO\r\n":
                    self.wfile.write(b"$%d\r\n%s\r\n" % (len(info), info))
                else:
                    self.wfile.write(b"-ERR unknown command\r\n")

    with socketserver.TCPServer(("127.0.0.1", 0), InfoHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("PAPERDESK_REDIS_URL", f"redis://127.0.0.1:{server.server_address[1]}")
        yield request.param
        server.shutdown()


def write_server_stub(directory, version):
    directory.mkdir()
    path = directory / "redis-server"
    path.write_text(f"#!/bin/sh\necho 'Redis server v={version} sha=00000000:0 bits=64'\n")
    path.chmod(0o755)
    return path


def test_old_configured_server_is_rejected_with_version_in_error(old_server_version, config_path, cli):
    for arguments in (["run", "--once", "-c", config_path], ["worker", "-c", config_path]):
        exit_code, _, stderr = cli(*arguments)
        assert exit_code == 1
        assert f"version {old_server_version}; paperdesk needs 6.2 or later" in stderr


def test_server_that_denies_info_is_accepted(redis_server):
    with closing(connect_redis(redis_server.url)) as client:
        client.execute_command("ACL", "SETUSER", "default", "-info")
    with closing(connect_redis(redis_server.url)) as client:
        assert client.ping()


@pytest.mark.parametrize("version", ["6.2.0", "10.0.1"])
def test_old_executable_is_skipped_for_later_path_entry(version, tmp_path, monkeypatch):
    old_executable = write_server_stub(tmp_path / "old", "6.0.16")
    expected_executable = write_server_stub(tmp_path / "new", version)
    monkeypatch.setenv("PATH", f"{old_executable.parent}:{expected_executable.parent}")
    assert find_server() == str(expected_executable)


def test_run_uses_in_process_bus_if_only_executable_is_old(config_path, tmp_path, cli, monkeypatch):
    monkeypatch.setenv("PATH", str(write_server_stub(tmp_path / "old", "6.0.16").parent))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    exit_code, _, stderr = cli("run", "--until", "2024-01-04", "-c", config_path)
    assert exit_code == 0
    assert "version 6.0.16 is older than 6.2" in stderr
    assert "the bus is in-process" in stderr


@pytest.mark.parametrize("timezone", ["CST-8", "UTC0"])
def test_run_processes_every_day_with_posix_tz(timezone, config_path, monkeypatch):
    monkeypatch.setenv("TZ", timezone)
    run_command("run", "--until", "2024-01-04", "-c", config_path)
    rows = run_command("export", "days", "-c", config_path).stdout.splitlines()[1:]
    assert [row[:10] for row in rows] == ["2024-01-02", "2024-01-03", "2024-01-04"]
