"""The daemon on historical prices, with an accelerated clock and no network access."""

import datetime as dt
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.metadata import distribution
from pathlib import Path

import pandas as pd

from paperdesk.config.loading import Config, load_config
from paperdesk.daemon.scheduler import run_scheduler
from paperdesk.daemon.startup import supervise_service
from paperdesk.daemon.supervisor import Supervisor
from paperdesk.errors import InputError
from paperdesk.logs import ProgressCallback
from paperdesk.market.calendar import to_day
from paperdesk.monitor.snapshot import create_cached_reader
from paperdesk.monitor.web.server import DashboardServer

# All three series have a bar on the last day, so the daemon does not wait for a missing bar.
_START = dt.date(2018, 1, 2)
_END = dt.date(2018, 12, 28)
_DAYS_PER_SECOND = 60
_CYCLE_TIME = dt.time(1, tzinfo=dt.UTC)
_SERIES = ("sp500", "nasdaq", "wti")

_CONFIG = f"""\
# Two stock indexes and spot crude oil, traded as if they were funds. The prices ship with `arch`.
start = {_START}

[instruments.SP500]
kind = "equity"
source = "file:sp500.csv"

[instruments.NASDAQ]
kind = "equity"
source = "file:nasdaq.csv"

[instruments.WTI]
kind = "equity"
source = "file:wti.csv"

[books.art-drl]
strategy = "art-drl"

[books.inverse-volatility]
strategy = "inverse-volatility"

[books.equal-weight]
strategy = "equal-weight"
rebalance_every = 21
risk.enabled = false

# At the end of the year the demo's clock runs in real time, where the default retry would take 15 minutes.
[daemon]
retry_minutes = 0.01
"""


def write_demo_files(directory: Path) -> Config:
    """Write the demo's prices and configuration to a new or empty directory."""
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise InputError(f"{directory} is not empty; pass a new or empty directory with --state")
    directory.mkdir(parents=True, exist_ok=True)
    for name in _SERIES:
        # Importing `arch` to read three files would take seconds.
        prices = pd.read_csv(
            str(distribution("arch").locate_file(f"arch/data/{name}/{name}.csv.gz")), dtype=str
        )
        prices["Date"] = pd.to_datetime(prices["Date"], format="%m/%d/%Y")
        prices.rename(columns={"DCOILWTICO": "Close"}).to_csv(directory / f"{name}.csv", index=False)
    (directory / "paperdesk.toml").write_text(_CONFIG, encoding="utf-8")
    return load_config(directory / "paperdesk.toml")


@contextmanager
def run_demo(directory: Path, progress: ProgressCallback) -> Iterator[str | None]:
    """Trade the year, then yield the URL of the dashboard, which is served until the context exits.

    The clock runs faster than the daemon, so every cycle has days to catch up.
    """
    config = write_demo_files(directory)
    start_time = time.monotonic()
    first_cycle_time, last_cycle_time = (
        dt.datetime.combine(day + dt.timedelta(days=1), _CYCLE_TIME) for day in (_START, _END)
    )
    warm_up_seconds = 0.0

    def read_clock() -> dt.datetime:
        seconds = time.monotonic() - start_time - warm_up_seconds
        return min(
            first_cycle_time + dt.timedelta(days=seconds * _DAYS_PER_SECOND),
            last_cycle_time + dt.timedelta(seconds=seconds),
        )

    reader = create_cached_reader(directory, read_clock, has_schedule=False)
    # A real desk may be running: the demo takes any free port, and uses no channel or heartbeat URL.
    with closing(DashboardServer(reader, config.settings.dashboard, allow_any_port=True)) as server:
        supervisor = Supervisor(config, directory, read_clock, dashboard_server=server)
        with supervise_service(config, directory, supervisor) as service:
            service.run_cycle(to_day(_START), progress)
            # The simulated year would otherwise elapse during the warm-up.
            warm_up_seconds = time.monotonic() - start_time
            run_scheduler(service, to_day(_END), tick_seconds=0.25)
        yield server.url
