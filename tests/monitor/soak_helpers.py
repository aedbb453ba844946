"""The default desk with one more fund from a CSV file, on a clock that this module advances.

The daemon is a separate process, with its scheduler, dashboard, a webhook, a real Redis and a worker. Its
real Yahoo and Coinbase clients are pointed at the loopback servers of `soak_market`.
"""

import datetime as dt
import json
import math
import os
import re
import signal
import subprocess
import sys
import time
import tomllib
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from paperdesk.bus.events import ENDPOINT_FILE_NAME
from paperdesk.bus.server import PrivateServer, connect_redis, find_server
from paperdesk.config.loading import read_preset
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.monitoring import read_delivery_cursors
from paperdesk.ledger.queries import read_alerts_after, read_last_alert_id, read_last_date
from paperdesk.market.calendar import to_day
from tests.helpers import SMALL_AGENTS, SMALL_SIGNALS, wait_until, write_config
from tests.loopback import DAY
from tests.monitor.helpers import Webhook, fetch_url
from tests.monitor.soak_market import FILE_FUND, HOUR, MarketServers

RETRY_MINUTES = 180


class ResourceUsage(NamedTuple):
    """Totals for the daemon, Redis and their descendants. Memory is in megabytes."""

    pss: float
    rss: float
    unshared_by_role: dict[str, float]
    process_count: int
    thread_count: int
    file_count: int
    redis_key_count: int
    redis_megabytes: float
    """Excludes the `events` stream, which grows until it reaches its maximum length."""


class MemorySample(NamedTuple):
    """Totals for the process tree, in megabytes."""

    pss: float
    rss: float
    is_fitting: bool
    """Whether a process that fits models is running."""


class SoakRun:
    """Times are in seconds since 1970. The daemon's clock differs from the true time during a clock fault."""

    def __init__(self, stack, directory, start, day_count, use_models, faults):
        self.state, self._directory = directory / "state", directory
        self.start, self.faults = start, faults
        self.market = MarketServers(stack, start, start + dt.timedelta(days=day_count + 5))
        self.webhook = stack.enter_context(closing(Webhook()))
        self.stored_alerts, self.delivered_kinds = [], []
        """Pairs of the true time and an alert in the ledger, or the kind of one that the webhook got."""
        self.cycle_count = self._alert_id = self._message_count = 0
        config = tomllib.loads(read_preset("default"))
        config |= {"start": start, "dashboard": {"port": 0}, "daemon": {"retry_minutes": RETRY_MINUTES}}
        config["instruments"][FILE_FUND] = {"kind": "equity", "source": "file:fund.csv", "calendar": "XNYS"}
        config["signals"] = SMALL_SIGNALS
        config["books"]["art-drl"] |= (
            {"params": SMALL_AGENTS} if use_models else {"strategy": "inverse-volatility"}
        )
        self._config_path = write_config(directory, config)
        self._config_text = self._config_path.read_text()
        self._redis = PrivateServer(find_server())
        stack.callback(self._redis.stop_server)
        self._redis.ensure_running()
        with closing(connect_redis(self._redis.url)) as client:
            self._redis_process = psutil.Process(client.info()["process_id"])
        self._log_file = stack.enter_context((directory / "log").open("w"))
        (directory / "due_times").touch()
        self._set_time((to_day(start) + 1) * DAY + 6 * HOUR)
        self._start_daemon()
        stack.callback(self._stop_daemon)
        self._due_time = self._timeout_time = self._clock

    def run_next_cycle(self):
        """Advance the time until the daemon has run one cycle, and return the true time as a datetime."""
        while self._clock < self._due_time and self.market.now < self._timeout_time:
            now = self.market.now
            boundaries = [edge for fault in self.faults for edge in (fault.start, fault.end) if edge > now]
            self._set_time(min([now + self._due_time - self._clock, self._timeout_time, *boundaries]))
        if self._clock < self._due_time:
            # After the clock is set back, a monotonic timeout ends the sleep. SIGHUP simulates it.
            self._daemon.send_signal(signal.SIGHUP)
        if self.market.has_fault("kill"):
            time.sleep(self.market.fault.magnitude * 0.5)
            self._daemon.kill()
            self._daemon.wait()
            self.cycle_count = len(self._read_due_times())
            self._start_daemon()
        wait_until(self._has_cycle_finished, 1800)
        self.cycle_count += 1
        self._due_time = math.ceil(float(self._read_due_times()[-1]))
        self._timeout_time = self.market.now + self._due_time - self._clock
        self._record_alerts()
        return dt.datetime.fromtimestamp(self.market.now, dt.UTC)

    def measure_memory(self):
        """Return a `MemorySample` of the daemon, its descendants and Redis, which may exit meanwhile."""
        pss = rss = 0
        is_fitting = False
        with suppress(psutil.NoSuchProcess):
            for process in [self._daemon, *self._daemon.children(recursive=True), self._redis_process]:
                with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                    is_fitting |= "loky.backend.popen_loky_posix" in process.cmdline()
                    memory_info = process.memory_full_info()
                    pss += memory_info.pss
                    rss += memory_info.rss
        return MemorySample(pss / 1e6, rss / 1e6, is_fitting)

    def get_page_statuses(self):
        with (self._directory / "log").open() as log:
            url = [line for line in log if '"url"' in line][-1].split('"url": "')[1].split('"')[0]
        return [
            fetch_url(url + page)[0]
            for page in ("", "book", "signals", "health", "explain", "metrics", "healthz")
        ]

    def measure_usage(self):
        endpoint_path = self.state / ENDPOINT_FILE_NAME
        wait_until(endpoint_path.exists)
        stream_key = json.loads(endpoint_path.read_text())["stream"]
        with closing(connect_redis(self._redis.url)) as client:
            key_count = client.dbsize()
            server_info = client.info()
            stream_bytes = client.memory_usage(stream_key, samples=0) or 0
        server = psutil.Process(server_info["process_id"])
        processes = [self._daemon, *self._daemon.children(recursive=True), server]
        memory, unshared_by_role = [process.memory_full_info() for process in processes], {}
        for process, memory_info in zip(processes, memory, strict=True):
            is_worker = "paperdesk.bus.worker" in process.cmdline() and process.name() != "sh"
            role = {self._daemon: "daemon", server: "redis"}.get(process, "worker" if is_worker else "other")
            unshared_by_role[role] = (
                unshared_by_role.get(role, 0) + (memory_info.rss - memory_info.shared) / 1e6
            )
        return ResourceUsage(
            sum(memory_info.pss for memory_info in memory) / 1e6,
            sum(memory_info.rss for memory_info in memory) / 1e6,
            unshared_by_role,
            len(processes),
            sum(process.num_threads() for process in processes),
            sum(process.num_fds() for process in processes),
            key_count,
            (server_info["used_memory"] - stream_bytes) / 1e6,
        )

    def _start_daemon(self):
        servers = [server.rewrite_url("http://host") for server in (self.market.yahoo, self.market.coinbase)]
        environment = {
            "PAPERDESK_CACHE": str(self._directory / "cache"),
            "PAPERDESK_REDIS_URL": self._redis.url,
            "PAPERDESK_ALERT_URLS": self.webhook.url,
            "PAPERDESK_HEARTBEAT_URL": f"http://{self.webhook.address}/",
        }
        self._daemon = psutil.Popen(
            [sys.executable, "-m", "tests.monitor.soak_daemon", self._directory, *servers],
            cwd=Path(__file__).parents[2],
            env=os.environ | environment,
            stderr=self._log_file,
            stdin=subprocess.DEVNULL,
        )

    def _stop_daemon(self):
        if self._daemon.poll() is None:
            self._daemon.terminate()
        self._daemon.wait()

    def _set_time(self, now):
        """Set the true time, apply the fault that is active then, and set the daemon's clock last."""
        market = self.market
        fault = next((fault for fault in self.faults if fault.start <= now < fault.end), None)
        market.set_time(now, fault)
        (self._directory / "fund.csv").write_text(market.format_csv())
        config_text = self._config_text
        if market.has_fault("partial-config"):
            config_text = config_text[: int(len(config_text) * fault.magnitude)]
        self._config_path.write_text(config_text)
        if market.has_fault("partial-cache") and now == fault.start:
            for path in (self._directory / "cache").rglob("*"):
                if path.is_file():
                    os.truncate(path, int(path.stat().st_size * fault.magnitude))
        self._clock = now
        if market.has_fault("clock-forward", "clock-backward"):
            offset = round((1 + 4 * fault.magnitude) * DAY)
            self._clock += offset if fault.kind == "clock-forward" else -offset
        (self._directory / "next").write_text(dt.datetime.fromtimestamp(self._clock, dt.UTC).isoformat())
        (self._directory / "next").replace(self._directory / "clock")

    def _read_due_times(self):
        return (self._directory / "due_times").read_text().splitlines()

    def _has_cycle_finished(self):
        assert self._daemon.poll() is None, (self._directory / "log").read_text()[-2000:]
        return len(self._read_due_times()) > self.cycle_count

    def _record_alerts(self):
        """Wait for the cycle's delivery, and record the new alerts in the ledger and in the messages."""

        def is_delivered():
            with Ledger.open_readonly(self.state) as ledger:
                (cursor,) = read_delivery_cursors(ledger).values()
                return (cursor.alert, cursor.day) == (read_last_alert_id(ledger), read_last_date(ledger))

        wait_until(is_delivered)
        with Ledger.open_readonly(self.state) as ledger:
            alerts = read_alerts_after(ledger, self._alert_id)
            self._alert_id = read_last_alert_id(ledger)
        self.stored_alerts += [(self.market.now, alert) for alert in alerts]
        kinds_by_line = {f"{alert.date} {alert.message}": alert.kind for _, alert in self.stored_alerts}
        for message in self.webhook.messages[self._message_count :]:
            self._message_count += 1
            for line in message["message"].splitlines():
                kinds = [kinds_by_line[line]] if line in kinds_by_line else []
                # A long digest only counts some alerts, as in "And 3 roll, 1 regime."
                if line.startswith("And "):
                    for count, kind in re.findall(r"(\d+) ([a-z-]+)", line):
                        kinds += [kind] * int(count)
                self.delivered_kinds += [(self.market.now, kind) for kind in kinds]


@contextmanager
def start_soak(directory, start, day_count, use_models, faults=()):
    """Yield a `SoakRun` whose daemon is starting. The first `run_next_cycle` waits for its first cycle."""
    with ExitStack() as stack:
        yield SoakRun(stack, directory, start, day_count, use_models, faults)
