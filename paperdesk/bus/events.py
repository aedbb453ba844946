"""Publishing the ledger to the public `events` stream, which docs/events.md specifies.

The cursor is stored in the stream's last entry, in the same Redis transaction as the events. So a killed
daemon continues where the stream ends, and a stream that Redis has lost is refilled from the ledger.
"""

import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import msgspec
import redis

from paperdesk.bus.server import PrivateServer, connect_redis, ensure_server
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.events import EventCursor, read_events
from paperdesk.logs import log
from paperdesk.serialization import replace_atomically

ENDPOINT_FILE_NAME = "events.json"
MAX_STREAM_LENGTH = 50_000
BATCH_SIZE = 1_000
_POLL_SECONDS = 2
_CLOSE_TIMEOUT_SECONDS = 10
_CONSUMER_TIMEOUT_SECONDS = 3
# Without a TTL, a shared server would keep the stream of a deleted desk forever.
_STREAM_TTL_SECONDS = 30 * 86_400


class EventPublisher:
    """Publishes on a separate thread and ledger connection, so that Redis cannot delay or fail a cycle."""

    def __init__(self, server: str | PrivateServer, desk_id: str, state_directory: Path) -> None:
        self.stream_key = f"paperdesk:{desk_id}:events"
        self._server = server
        self._state_directory = state_directory
        self._endpoint_path = state_directory / ENDPOINT_FILE_NAME
        self._client: redis.Redis | None = None
        self._has_written_endpoint = False
        self._is_failing = False
        self._is_closing = False
        self._is_cancelled = False
        self._wakeup = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, name="event-publisher", daemon=True)

    def start_thread(self) -> None:
        self._thread.start()

    def notify_commit(self) -> None:
        """Wake the thread. It also polls, for alerts that are stored outside a span and for a lost stream."""
        self._wakeup.set()

    def publish_events(self) -> None:
        """Append every event that the stream lacks, one batch at a time. Raise if Redis fails."""
        url = ensure_server(self._server)
        self._client = self._client or connect_redis(url)
        has_published = True
        while has_published and not self._is_cancelled:
            # A snapshot for each batch, because a long read transaction would make SQLite's WAL grow.
            if (ledger := Ledger.open_if_exists(self._state_directory)) is None:
                return
            with ledger:
                if not self._has_written_endpoint:
                    self._write_endpoint(url)
                has_published = self._append_batch(self._client, ledger)

    def close(self) -> None:
        """Publish the remaining events, within a timeout. The next start publishes any that are left."""
        self._is_closing = True
        self._wakeup.set()
        if self._thread.is_alive():
            self._thread.join(_CLOSE_TIMEOUT_SECONDS)
        self._is_cancelled = True
        if isinstance(self._server, PrivateServer):
            with suppress(OSError):
                self._endpoint_path.unlink()
        if self._client:
            self._client.close()

    def _run_loop(self) -> None:
        is_last_pass = False
        while not is_last_pass:
            self._wakeup.clear()
            is_last_pass = self._is_closing
            try:
                self.publish_events()
                if is_last_pass and isinstance(self._server, PrivateServer):
                    self._wait_for_consumers()
            except Exception as error:
                if not self._is_failing:
                    reason = str(error).rpartition(" caused error: ")[2]
                    log.warning("could not publish events; retrying", stream=self.stream_key, reason=reason)
                self._is_failing = True
            else:
                self._is_failing = False
            if not is_last_pass:
                self._wakeup.wait(_POLL_SECONDS)

    def _append_batch(self, client: redis.Redis, ledger: Ledger) -> bool:
        """Append the events after the stream's cursor, and return whether to call this again."""
        with client.pipeline() as pipeline:
            # If the stream were lost after its cursor is read, the new cursor would hide the loss.
            pipeline.watch(self.stream_key)  # type: ignore[no-untyped-call]
            last_entries: Any = pipeline.xrevrange(self.stream_key, count=1)
            stored_cursor = last_entries[0][1].get(b"cursor") if last_entries else None
            cursor = msgspec.json.decode(stored_cursor, type=EventCursor) if stored_cursor else None
            events, cursor = read_events(ledger, cursor, BATCH_SIZE, MAX_STREAM_LENGTH)
            if not events:
                return False
            entries: list[Any] = [{"event": msgspec.json.encode(event)} for event in events]
            entries[-1]["cursor"] = msgspec.json.encode(cursor)
            pipeline.multi()
            for fields in entries:
                pipeline.xadd(self.stream_key, fields)
            pipeline.xtrim(self.stream_key, MAX_STREAM_LENGTH, approximate=False)
            pipeline.expire(self.stream_key, _STREAM_TTL_SECONDS)
            with suppress(redis.WatchError):
                pipeline.execute()
        return True

    def _write_endpoint(self, url: str) -> None:
        """Write the server's URL and the stream's key to a file that only the current user can read."""
        with replace_atomically(self._endpoint_path) as path:
            path.touch(0o600)
            path.write_bytes(msgspec.json.encode({"url": _remove_passwords(url), "stream": self.stream_key}))
        self._has_written_endpoint = True

    def _wait_for_consumers(self) -> None:
        """Let consumer groups read the last events, because a private server stops with the daemon."""
        deadline = time.monotonic() + _CONSUMER_TIMEOUT_SECONDS
        client: Any = self._client
        while (entries := client.xrevrange(self.stream_key, count=1)) and time.monotonic() < deadline:
            groups = client.xinfo_groups(self.stream_key)
            if all(group["last-delivered-id"] == entries[0][0] and not group["pending"] for group in groups):
                return
            time.sleep(0.02)


def _remove_passwords(url: str) -> str:
    """Return `url` without passwords, because a state directory may be copied or backed up."""
    parts = urlsplit(url)
    username = f"{parts.username}@" if parts.username else ""
    query = urlencode([(name, value) for name, value in parse_qsl(parts.query) if "password" not in name])
    address = parts.netloc.rpartition("@")[2]
    return f"{parts.scheme}://{username}{address}{parts.path}?{query}".removesuffix("?")
