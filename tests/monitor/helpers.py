"""Loopback notification servers, and small desk configurations for the monitoring tests."""

import email
import email.policy
import json
import socketserver
import threading
from contextlib import contextmanager
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import override
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from paperdesk.config.monitoring import DashboardSettings
from paperdesk.monitor.snapshot import SnapshotReader
from paperdesk.monitor.web.server import DashboardServer
from tests.helpers import generate_bars, write_instrument

WEBHOOK_SECRET = "s3cret-webhook-key-0123456789"


def _start_server(server):
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    return server


class Webhook:
    """Stores the messages that it accepts. It responds with `status` once `is_unblocked` is set.

    As an ntfy server, it refuses the topic `closed`.
    """

    def __init__(self):
        self.messages, self.ping_count, self.attempt_count, self.status = [], 0, 0, 200
        self.is_unblocked = threading.Event()
        self.is_unblocked.set()
        webhook = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                message, status = (
                    json.loads(self.rfile.read(int(self.headers["Content-Length"]))),
                    webhook.status,
                )
                if message.get("topic") == "closed":
                    status = 403
                webhook.attempt_count += 1
                webhook.is_unblocked.wait()
                if status == 200:
                    webhook.messages.append(message)
                self.send_status(status)

            def do_GET(self):
                webhook.ping_count += 1
                self.send_status(webhook.status)

            def send_status(self, status):
                self.send_response(status)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        self._http = _start_server(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        self.address = f"127.0.0.1:{self._http.server_port}"
        self.url = f"json://user:hunter2pw@{self.address}/{WEBHOOK_SECRET}"

    def pop_messages(self):
        messages, self.messages = self.messages, []
        return [f"{message['title']}\n{message['message']}" for message in messages]

    def close(self):
        self.is_unblocked.set()
        self._http.shutdown()
        self._http.server_close()


class SmtpServer:
    """A minimal SMTP server that stores the mails it receives."""

    def __init__(self):
        self.mails = mails = []

        class Handler(socketserver.StreamRequestHandler):
            @override
            def handle(self):
                self.wfile.write(b"220 ready\r\n")
                for line in self.rfile:
                    if line.upper().startswith(b"DATA"):
                        self.wfile.write(b"354 go on\r\n")
                        text = b"".join(iter(self.rfile.readline, b".\r\n"))
                        mails.append(email.message_from_bytes(text, policy=email.policy.default))
                    self.wfile.write(b"221 bye\r\n" if line.upper().startswith(b"QUIT") else b"250 ok\r\n")

        self._smtp = _start_server(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler))
        port = self._smtp.server_address[1]
        self.url = f"mailto://127.0.0.1:{port}?from=desk@example.com&to=me@example.com"

    def close(self):
        self._smtp.shutdown()
        self._smtp.server_close()


def build_coin_config(directory, books=("b",), name="COIN"):
    """Return a configuration that trades every day of the first quarter of 2024."""
    instrument = write_instrument(
        directory, "COIN", generate_bars(0, "2023-12-01", "2024-03-31", weekends=True), "crypto"
    )
    return {
        "start": "2024-01-01",
        "instruments": {name: instrument},
        "books": {book: {"strategy": "equal-weight", "risk": {"enabled": False}} for book in books},
        "dashboard": {"port": 0},
    }


def create_reader(state_directory, now="2024-01-01T00:00Z", cache=None):
    return SnapshotReader(state_directory, cache, lambda: datetime.fromisoformat(now))


@contextmanager
def serve_dashboard(state_directory, now="2024-01-01T00:00Z"):
    server = DashboardServer(create_reader(state_directory, now), DashboardSettings(port=0))
    server.start_server()
    try:
        yield server.url
    finally:
        server.close()


def fetch_url(url, data=None, **headers):
    """Return the response's status code and body."""
    try:
        with urlopen(Request(url, data, headers)) as response:
            return response.status, response.read().decode()
    except HTTPError as error:
        with error:
            return error.code, error.read().decode()
