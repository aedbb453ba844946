"""At-least-once delivery of a desk's alerts and digests to one channel."""

import sqlite3
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from paperdesk.config.monitoring import AlertSettings
from paperdesk.errors import PaperdeskError
from paperdesk.ledger.database import LEDGER_FILE_NAME, Ledger
from paperdesk.ledger.file import FileGuard
from paperdesk.ledger.monitoring import (
    DeliveryCursor,
    delete_delivery_cursor,
    read_delivery_cursors,
    read_heartbeat,
    write_delivery_cursor,
)
from paperdesk.ledger.queries import read_last_alert_id, read_last_date
from paperdesk.logs import log
from paperdesk.market.alerts import Alert
from paperdesk.market.calendar import Clock, format_timestamp
from paperdesk.monitor.channels import Channel, DeliveryError, Message, PartialDeliveryError
from paperdesk.monitor.jobs import call_with_timeout
from paperdesk.monitor.messages import build_alert_message, build_pending_message

RETRY_SECONDS = 60.0
"""The delay after the first failed delivery. It grows linearly, up to `_MAX_RETRY_MULTIPLE` times this."""
SEND_TIMEOUT_SECONDS = 120.0
_MAX_RETRY_MULTIPLE = 15
_REFUSED_SUFFIX = "-refused"
"""Marks the cursor that stays before the first message that some of a channel's recipients refused."""

LEDGER_ERRORS = (sqlite3.Error, OSError, PaperdeskError)
"""The exceptions that opening or writing a ledger raises on a full or failing disk."""


@contextmanager
def open_write_transaction(state_directory: Path) -> Iterator[Ledger]:
    """Open the ledger for one short transaction, on a connection that belongs to the calling thread."""
    ledger = Ledger.open_if_exists(state_directory, write=True)
    if ledger is None:
        raise PaperdeskError(f"{state_directory} has no ledger yet")
    with ledger, ledger.begin_transaction():
        yield ledger


class Notifier:
    """The cursor advances only after the channel has accepted a message, so a crash loses no message."""

    def __init__(
        self, channel: Channel, state_directory: Path, settings: AlertSettings, clock: Clock
    ) -> None:
        self.channel = channel
        self._state_directory = state_directory
        self._file_guard = FileGuard(state_directory / LEDGER_FILE_NAME)
        self.settings = settings
        self._clock = clock
        # Also kept in memory, so that no message repeats while the ledger cannot be written.
        self._cursor: DeliveryCursor | None = None
        self._unstored_alerts: list[Alert] = []
        self._sent_unstored_alerts: set[Alert] = set()
        self._failure_count = 0

    @property
    def has_unstored_alerts(self) -> bool:
        """Whether an alert passed to `add_unstored_alert` is still undelivered."""
        return bool(self._unstored_alerts)

    def load_cursor(self, ledger: Ledger, abandoned_cursors: Collection[DeliveryCursor] = ()) -> None:
        """Read the channel's cursor. A new one starts at the earliest abandoned cursor, or at the end."""
        self._file_guard.check_file()
        self._cursor = read_delivery_cursors(ledger).get(self.channel.key)
        if self._cursor is not None:
            return
        last_date = read_last_date(ledger)
        # The alerts of a desk that has not processed a day yet are not old.
        alert_id = read_last_alert_id(ledger) if last_date else 0
        if abandoned_cursors:
            earliest = min(abandoned_cursors, key=lambda cursor: (cursor.alert, cursor.day or ""))
            alert_id, last_date = earliest.alert, earliest.day
        self._store_cursor(DeliveryCursor(self.channel.key, self.channel.service, alert_id, last_date))
        for cursor in abandoned_cursors:
            self._delete_cursor(cursor.channel)

    def add_unstored_alert(self, alert: Alert) -> None:
        """Include in the next message an alert that could not be written to the ledger."""
        self._unstored_alerts.append(alert)

    def deliver_pending(self) -> float | None:
        """Send everything after the cursor as one message. On failure, return the retry delay in seconds."""
        unstored_alerts = list(self._unstored_alerts)
        message, next_cursor = self._build_message(unstored_alerts)
        now = format_timestamp(self._clock())
        failing_since = None
        if message:
            try:
                self._send_message(message)
            except PartialDeliveryError as error:
                failing_since = self._record_refusal(error, now)
            except DeliveryError as error:
                return self._record_failure(error, now)
            else:
                if self._cursor and self._cursor.failing_since:
                    self._delete_cursor(self.channel.key + _REFUSED_SUFFIX)
        self._failure_count = 0
        self._sent_unstored_alerts.update(unstored_alerts)
        del self._unstored_alerts[: len(unstored_alerts)]
        if next_cursor:
            self._store_cursor(
                next_cursor._replace(sent_at=now, failing_since=failing_since) if message else next_cursor
            )
        return None

    def _build_message(self, unstored_alerts: list[Alert]) -> tuple[Message | None, DeliveryCursor | None]:
        """Return the pending message and the cursor after it. An unreadable ledger contributes nothing."""
        if cursor := self._cursor:
            with suppress(*LEDGER_ERRORS), self._open_ledger(write=False) as ledger:
                message = build_pending_message(
                    ledger, cursor, self.settings, unstored_alerts, self._sent_unstored_alerts
                )
                return message, cursor._replace(alert=read_last_alert_id(ledger), day=read_last_date(ledger))
        return build_alert_message(unstored_alerts), cursor

    def _send_message(self, message: Message) -> None:
        # Apprise's own `timeout` uses a thread pool that Python joins at exit.
        try:
            call_with_timeout(lambda: self.channel.send_message(message), SEND_TIMEOUT_SECONDS)
        except TimeoutError:
            raise DeliveryError(f"{self.channel.name} timed out after {SEND_TIMEOUT_SECONDS:g} s") from None

    def _record_failure(self, error: DeliveryError, now: str) -> float:
        """Return the seconds until the next attempt."""
        self._failure_count += 1
        if self._failure_count == 1:
            log.warning("alert delivery failed and will be retried", reason=str(error))
        if self._cursor and not self._cursor.failing_since:
            self._store_cursor(self._cursor._replace(failing_since=now))
        return RETRY_SECONDS * min(self._failure_count, _MAX_RETRY_MULTIPLE)

    def _record_refusal(self, error: PartialDeliveryError, now: str) -> str:
        """Keep the refused messages for a corrected URL, and return the channel's `failing_since`."""
        log.warning("alert delivery failed and will not be retried", reason=str(error))
        if self._cursor is None:
            return now
        key = self.channel.key + _REFUSED_SUFFIX
        with suppress(*LEDGER_ERRORS), self._open_ledger(write=True) as ledger:
            if key not in read_delivery_cursors(ledger):
                write_delivery_cursor(ledger, self._cursor._replace(channel=key, failing_since=now))
        return self._cursor.failing_since or now

    def _store_cursor(self, cursor: DeliveryCursor) -> None:
        if cursor != self._cursor:
            self._cursor = cursor
            with suppress(*LEDGER_ERRORS), self._open_ledger(write=True) as ledger:
                write_delivery_cursor(ledger, cursor)

    def _delete_cursor(self, key: str) -> None:
        with suppress(*LEDGER_ERRORS), self._open_ledger(write=True) as ledger:
            delete_delivery_cursor(ledger, key)

    def _open_ledger(self, write: bool) -> AbstractContextManager[Ledger]:
        """Raise if another file has replaced the ledger, since the cursor does not apply to its rows."""
        self._file_guard.check_file()
        return (open_write_transaction if write else Ledger.open_readonly)(self._state_directory)


def load_cursors(notifiers: Collection[Notifier], ledger: Ledger) -> None:
    """Give each notifier its cursor. A new URL takes over the messages that waited for a removed one."""
    cursors = read_delivery_cursors(ledger)
    heartbeat = read_heartbeat(ledger)
    previous_keys = heartbeat.channels.split() if heartbeat else []
    current_keys = {notifier.channel.key for notifier in notifiers}
    abandoned_cursors = [
        cursor
        for key, cursor in cursors.items()
        if key.removesuffix(_REFUSED_SUFFIX) not in current_keys
        and (cursor.failing_since or key in previous_keys)
    ]
    for notifier in notifiers:
        notifier.load_cursor(ledger, abandoned_cursors)
