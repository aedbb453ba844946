"""Monitoring of a live desk's cycles: failure alerts, notifications, the stored log and the heartbeat."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import override

from paperdesk.cache import Cache
from paperdesk.config.loading import Config
from paperdesk.daemon.service import CycleObserver, NextCycle
from paperdesk.errors import PaperdeskError
from paperdesk.ledger.alerts import append_alerts, get_active_alerts
from paperdesk.ledger.database import LEDGER_FILE_NAME, Ledger
from paperdesk.ledger.file import FileGuard, ReplacedLedgerError
from paperdesk.ledger.monitoring import Heartbeat, write_heartbeat, write_logs
from paperdesk.logs import LogBuffer, format_line, log, redact_secrets
from paperdesk.market.alerts import CLEARED_SUFFIX, CYCLE_FAILED, CYCLE_STUCK, Alert, has_same_reason
from paperdesk.market.calendar import Clock, format_day, format_timestamp, to_day
from paperdesk.monitor.channels import Channel, DeliveryError, send_heartbeat
from paperdesk.monitor.hit_rates import compute_hit_rates
from paperdesk.monitor.jobs import BackgroundJob, JobRunner
from paperdesk.monitor.liveness import publish_daemon_state
from paperdesk.monitor.notifications import LEDGER_ERRORS, Notifier, load_cursors, open_write_transaction
from paperdesk.monitor.snapshot import create_cached_reader
from paperdesk.monitor.web.server import DashboardServer

HEARTBEAT_INTERVAL_SECONDS = 300.0
HOUSEKEEPING_INTERVAL_SECONDS = 10.0
SHUTDOWN_GRACE_SECONDS = 20.0
"""How long an exiting process waits for its jobs. Undelivered messages are sent at the next start."""
STUCK_CYCLE_SECONDS = 3600.0
_MAX_DAILY_REASON_CHANGES = 8
"""Bounds the messages about a failure whose reason changes at every retry."""
_HEARTBEAT_TIMEOUT_SECONDS = 60.0
_JOB_TIMEOUT_SECONDS = 600.0


class Supervisor(CycleObserver):
    """Network calls and slow queries run as background jobs, whose failures never reach a cycle."""

    def __init__(
        self,
        config: Config,
        state_directory: Path,
        clock: Clock,
        channels: Sequence[Channel] = (),
        heartbeat_url: str | None = None,
        dashboard_server: DashboardServer | None = None,
        is_single_run: bool = False,
    ) -> None:
        self.clock = clock
        self.has_channels = bool(channels)
        self._state_directory = state_directory
        self._file_guard = FileGuard(state_directory / LEDGER_FILE_NAME)
        self._settle_minutes = config.settings.daemon.settle_minutes
        self._heartbeat_url = heartbeat_url
        self._dashboard_server = dashboard_server
        self._snapshot_reader = create_cached_reader(state_directory, clock)
        self._notifiers = [
            Notifier(channel, state_directory, config.settings.alerts, clock) for channel in channels
        ]
        # Under cron with no channel, the exit code is the alert, and a failed run leaves the state unchanged.
        self._is_alerting = self.has_channels or not is_single_run
        self._is_single_run = is_single_run
        self._daemon_state: ExitStack | None = None
        self._is_attached = False
        self._cycle_start_time: float | None = None
        self._has_last_cycle_succeeded = False
        self._is_heartbeat_failing = False

        # A process that delivers a failure alert but cannot store it leaves a marker for the next process.
        self._cache = Cache.open_default()
        self._failure_marker_key = f"unstored failure {state_directory.resolve()}"
        failure_marker = self._cache.read_entry(self._failure_marker_key) if channels else None
        self._has_failure_marker = bool(failure_marker)
        self._lock = threading.RLock()
        self._active_messages = {CYCLE_FAILED: failure_marker.decode()} if failure_marker else {}
        """The message of each active condition, by kind."""
        self._reason_change_counts = Counter[str]()
        """By date."""
        self._unstored_alerts: list[Alert] = []
        self._log_buffer = LogBuffer()
        logging.getLogger("paperdesk").addHandler(self._log_buffer)

        self._delivery_jobs = [
            BackgroundJob(notifier.channel.name, notifier.deliver_pending, _JOB_TIMEOUT_SECONDS)
            for notifier in self._notifiers
        ]
        self._heartbeat_job = BackgroundJob("heartbeat", self._send_heartbeat, _HEARTBEAT_TIMEOUT_SECONDS)
        self._housekeeping_job = BackgroundJob("housekeeping", self._run_housekeeping, _JOB_TIMEOUT_SECONDS)
        self._cache_job = BackgroundJob("query cache", self._populate_cache, _JOB_TIMEOUT_SECONDS)
        self._job_runner = JobRunner()

    @override
    def on_ledger_available(self) -> None:
        """Start the dashboard, and load the active alerts and delivery cursors of the previous process."""
        if self._dashboard_server:
            self._dashboard_server.try_start_server()
        if self._is_attached:
            return
        with self._lock, suppress(*LEDGER_ERRORS):
            with Ledger.open_readonly(self._state_directory) as ledger:
                self._file_guard.check_file()
                for alert in get_active_alerts(ledger):
                    self._active_messages.setdefault(alert.kind, alert.message)
                load_cursors(self._notifiers, ledger)
            self._is_attached = True
            if self._is_alerting:
                self._job_runner.submit_job(self._housekeeping_job)

    @override
    def on_config_changed(self, config: Config) -> None:
        self._settle_minutes = config.settings.daemon.settle_minutes
        for notifier in self._notifiers:
            notifier.settings = config.settings.alerts

    @override
    def on_cycle_started(self) -> None:
        # A command that is refused before its first cycle leaves the desk's health unchanged.
        if self._daemon_state is None:
            self._daemon_state = ExitStack()
            self._daemon_state.enter_context(publish_daemon_state(self._state_directory, self._is_single_run))
        self._cycle_start_time = time.monotonic()

    @override
    def on_cycle_succeeded(self, next_cycle: NextCycle) -> None:
        self._cycle_start_time = None
        self._has_last_cycle_succeeded = True
        self._clear_alert(CYCLE_FAILED, "cycles succeed again")
        if self._has_failure_marker:
            self._cache.delete_entry(self._failure_marker_key)
            self._has_failure_marker = False
        self._clear_alert(CYCLE_STUCK, "the long cycle has ended")
        now = self.clock()
        # The awaited day may be a holiday. If it is not, a `stale` alert reports it as overdue.
        next_day = (
            max(next_cycle.day, to_day(now.date())) if next_cycle.is_waiting_for_bars else next_cycle.day
        )
        heartbeat = Heartbeat(
            cycled_at=format_timestamp(now),
            next_day=format_day(next_day),
            due=format_timestamp(next_cycle.due_time),
            settle_minutes=self._settle_minutes,
            channels=" ".join(notifier.channel.key for notifier in self._notifiers),
        )
        self._flush_to_ledger(heartbeat)
        self._submit_deliveries()
        if self._heartbeat_url:
            self._job_runner.submit_job(self._heartbeat_job)
        self._job_runner.submit_job(self._cache_job)

    @override
    def on_cycle_failed(self, error: Exception) -> None:
        self._cycle_start_time = None
        self._has_last_cycle_succeeded = False
        if isinstance(error, ReplacedLedgerError) and self._dashboard_server:
            # It would present the other file as this desk's, with no sign of the failure.
            self._dashboard_server.close()
        if self._is_alerting:
            reason = str(error) if isinstance(error, PaperdeskError) else f"{type(error).__name__}: {error}"
            self._raise_alert(CYCLE_FAILED, f"a cycle failed; trading resumes when one succeeds: {reason}")
            self._submit_deliveries()

    def report_startup_failure(self, error: Exception) -> None:
        """Alert, since cron or systemd may retry unobserved for weeks. Requires the state directory lock."""
        with suppress(*LEDGER_ERRORS), Ledger.open_readonly(self._state_directory) as ledger:
            if ledger.kind != "live":
                return
        self._dashboard_server = None
        self.on_ledger_available()
        self.on_cycle_failed(error)

    def close(self) -> None:
        if self._daemon_state:
            self._daemon_state.close()
        self._job_runner.close(SHUTDOWN_GRACE_SECONDS)
        logging.getLogger("paperdesk").removeHandler(self._log_buffer)
        if self._is_attached and self._is_alerting:
            self._flush_to_ledger()
        is_delivered = self.has_channels and not any(
            notifier.has_unstored_alerts for notifier in self._notifiers
        )
        if is_delivered and self._unstored_alerts and (message := self._active_messages.get(CYCLE_FAILED)):
            self._cache.write_entry(self._failure_marker_key, message.encode())

    def _raise_alert(self, kind: str, message: str) -> None:
        """Emit an alert, unless the condition is active for the same reason."""
        alert = self._create_alert(kind, message)
        with self._lock:
            if active_message := self._active_messages.get(kind):
                if has_same_reason(alert.message, active_message):
                    return
                self._reason_change_counts[alert.date] += 1
                if self._reason_change_counts[alert.date] > _MAX_DAILY_REASON_CHANGES:
                    return
            self._active_messages[kind] = alert.message
            self._emit_alert(alert)

    def _clear_alert(self, kind: str, message: str) -> None:
        with self._lock:
            if self._active_messages.pop(kind, None):
                self._emit_alert(self._create_alert(kind + CLEARED_SUFFIX, message))

    def _create_alert(self, kind: str, message: str) -> Alert:
        # The time distinguishes two failures on one day, which a notifier would otherwise merge.
        now = format_timestamp(self.clock())
        return Alert(now[:10], "", "", kind, f"{format_line(redact_secrets(message))} ({now[11:19]} UTC)")

    def _emit_alert(self, alert: Alert) -> None:
        """Store an alert. If the ledger cannot be written, pass it directly to the notifiers."""
        self._unstored_alerts.append(alert)
        self._flush_to_ledger()
        if self._unstored_alerts:
            for notifier in self._notifiers:
                notifier.add_unstored_alert(alert)

    def _flush_to_ledger(self, heartbeat: Heartbeat | None = None) -> None:
        """Write buffered alerts and log lines. After a failure, the alerts remain for the next call."""
        with self._lock, suppress(*LEDGER_ERRORS):
            log_lines = self._log_buffer.drain_lines()
            if not (heartbeat or log_lines or self._unstored_alerts):
                return
            self._file_guard.check_file()
            with open_write_transaction(self._state_directory) as ledger:
                append_alerts(ledger, self._unstored_alerts)
                write_logs(ledger, log_lines)
                if heartbeat:
                    write_heartbeat(ledger, heartbeat)
            self._unstored_alerts.clear()

    def _submit_deliveries(self) -> None:
        for job in self._delivery_jobs:
            self._job_runner.submit_job(job)

    @property
    def _is_cycle_stuck(self) -> bool:
        start_time = self._cycle_start_time
        return start_time is not None and time.monotonic() - start_time > STUCK_CYCLE_SECONDS

    def _run_housekeeping(self) -> float:
        """Store the log, and report a replaced ledger or a cycle that does not end."""
        if self._has_last_cycle_succeeded:
            try:
                self._file_guard.check_file()
            except ReplacedLedgerError as error:
                self.on_cycle_failed(error)
        self._flush_to_ledger()
        with self._lock:
            if self._is_cycle_stuck and CYCLE_STUCK not in self._active_messages:
                self._raise_alert(CYCLE_STUCK, "a cycle has been running for over an hour; see the log")
                self._submit_deliveries()
        return HOUSEKEEPING_INTERVAL_SECONDS

    def _populate_cache(self) -> None:
        """Run the slow queries on the new days now, so that `status` and the dashboard find them cached."""
        with suppress(*LEDGER_ERRORS), self._snapshot_reader.open_snapshot() as snapshot:
            for name in snapshot.products:
                snapshot.get_history(name)
            for book in snapshot.books:
                snapshot.get_trade_totals(book)
            compute_hit_rates(snapshot)

    def _send_heartbeat(self) -> float:
        """Request the heartbeat URL while cycles succeed. Only the first consecutive failure is logged."""
        if self._heartbeat_url and self._has_last_cycle_succeeded and not self._is_cycle_stuck:
            try:
                send_heartbeat(self._heartbeat_url)
                self._is_heartbeat_failing = False
            except DeliveryError as error:
                if not self._is_heartbeat_failing:
                    log.warning(str(error))
                self._is_heartbeat_failing = True
        return HEARTBEAT_INTERVAL_SECONDS
