"""The daemon's main loop: run a cycle, then sleep until the next day's markets have closed."""

import signal
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from queue import Empty, SimpleQueue
from typing import Literal

from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.triggers.interval import IntervalTrigger

from paperdesk.adapters.base import RateLimitError
from paperdesk.daemon.service import TradingService
from paperdesk.errors import PaperdeskError
from paperdesk.logs import ProgressCallback, ignore_progress, log
from paperdesk.market.calendar import Clock, Day, format_day, format_timestamp
from paperdesk.processes import raise_if_stop_requested

_MAX_OVERSLEEP_TICKS = 3
_MAX_RETRY_MULTIPLE = 4

WakeQueue = SimpleQueue[Literal["due", "reload"]]
"""The reasons to wake the main loop. Unlike an `Event`, it is safe to use in a signal handler."""


class _RelativeIntervalTrigger(IntervalTrigger):  # type: ignore[misc]
    """Fires one interval after the current time.

    `IntervalTrigger` lists every missed tick, which takes gigabytes if the system clock started in 1970.
    """

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
        next_fire_time: datetime = now + self.interval
        return next_fire_time


@contextmanager
def wake_on_hangup() -> Iterator[WakeQueue]:
    """Yield a queue for `run_scheduler`, through which SIGHUP starts a cycle that reloads the files."""
    wake_queue = WakeQueue()
    previous_handler = signal.signal(signal.SIGHUP, lambda *_: wake_queue.put("reload"))
    try:
        yield wake_queue
    finally:
        signal.signal(signal.SIGHUP, previous_handler)


def run_scheduler(
    service: TradingService,
    until: Day | None = None,
    progress: ProgressCallback = ignore_progress,
    tick_seconds: float = 20,
    wake_queue: WakeQueue | None = None,
) -> None:
    """Run cycles until a signal stops the process or the day `until` is processed.

    The scheduled job only compares the clock with the due time. One long sleep would overrun after a suspend
    or a clock change, and cycles stay on the main thread, where a signal can interrupt them.
    """
    service.validate_end_day(until)
    due_time = service.clock()
    wake_queue = wake_queue or WakeQueue()

    def wake_if_due() -> None:
        if service.clock() >= due_time:
            wake_queue.put("due")

    scheduler = BackgroundScheduler(timezone=UTC)
    # Without `timezone`, the trigger calls tzlocal, which raises for a POSIX TZ value such as CST-8.
    trigger = _RelativeIntervalTrigger(seconds=tick_seconds, timezone=UTC)
    scheduler.add_job(wake_if_due, trigger, misfire_grace_time=None, max_instances=100)
    scheduler.start()
    retry_multiple = 1
    try:
        while True:
            try:
                next_cycle = service.run_cycle(until, progress)
            except Exception as error:
                # A failure before the first commit needs the user, unless it is a quota that will reset.
                is_rate_limited = isinstance(error, RateLimitError)
                if not (service.has_ledger or is_rate_limited):
                    raise
                progress("Failed", 1)
                due_time = service.clock() + service.retry_interval * (
                    retry_multiple if is_rate_limited else 1
                )
                retry_multiple = min(2 * retry_multiple, _MAX_RETRY_MULTIPLE) if is_rate_limited else 1
                is_defect = not isinstance(error, PaperdeskError | sqlite3.Error | OSError)
                log.error(
                    "the cycle failed",
                    reason=str(error),
                    retry=format_timestamp(due_time),
                    exc_info=is_defect,
                )
            else:
                retry_multiple = 1
                if until is not None and next_cycle.day > until:
                    return
                due_time = next_cycle.due_time
                log.info("sleeping", until=format_timestamp(due_time), next_day=format_day(next_cycle.day))
            raise_if_stop_requested()
            _sleep_until(due_time, service.clock, wake_queue, tick_seconds)
    finally:
        scheduler.shutdown()


def _sleep_until(due_time: datetime, clock: Clock, wake_queue: WakeQueue, tick_seconds: float) -> None:
    """Return at `due_time` or on a reload request. Ticks queued during the previous cycle are skipped."""
    with suppress(Empty):
        while (remaining_seconds := (due_time - clock()).total_seconds()) > 0:
            # After the system clock is set back, APScheduler does not tick until it reaches the old time.
            if wake_queue.get(timeout=remaining_seconds + _MAX_OVERSLEEP_TICKS * tick_seconds) == "reload":
                log.info("reloading the configuration")
                return
