"""Latency of the commands and the dashboard's pages on a ten-year ledger."""

import logging
import os
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import paperdesk
from benchmarks.harness import Measurement, measure_seconds
from benchmarks.model_free.desks import (
    EQUAL_WEIGHT_BOOK,
    generate_random_walks,
    measure_command,
    write_config,
)
from paperdesk.cache import Cache
from paperdesk.config.loading import load_config
from paperdesk.monitor.snapshot import SnapshotReader
from paperdesk.monitor.web.server import DashboardServer
from paperdesk.research.replays import filter_logs_below

_MAX_SECONDS_BY_COMMAND = {
    "--help": 0.5,
    "status": 0.5,
    "explain 2016-06-01": 1,
    "export equity": 1,
    "export fills": None,
    "export bars": None,
    "check": None,
    "report": None,
    "backup copy": None,
    "verify": None,
    "audit --start 2025-01-01": None,
    "sweep params.lookback=20,40,60,120": None,
}
_PAGES = ("", "book", "signals", "alerts", "health", "explain?date=2016-06-01")


def measure_commands(directory: Path) -> Iterator[Measurement]:
    """Time each command with an empty cache, as on the first read of a ledger."""
    books = {"main": EQUAL_WEIGHT_BOOK | {"strategy": "inverse-volatility", "risk": {"band": 0}}}
    config = write_config(directory, generate_random_walks(36, 2610), books, lot=0)
    state_directory = directory / "paperdesk-state"
    yield Measurement(
        "`replay`, 36 instruments, ten years",
        measure_command(directory, f"replay --state {state_directory.name}").seconds,
    )
    for command_index, (command_line, max_seconds) in enumerate(_MAX_SECONDS_BY_COMMAND.items()):
        seconds = []
        for run_index in range(3 if max_seconds else 1):
            os.environ["PAPERDESK_CACHE"] = str(directory / f"cache-{command_index}-{run_index}")
            seconds.append(measure_command(directory, command_line).seconds)
        yield Measurement(f"`{command_line}`", min(seconds), under=max_seconds)

    opener, seconds = build_opener(ProxyHandler({})), {}
    with closing(
        DashboardServer(
            SnapshotReader(state_directory, Cache(None)),
            load_config(config).settings.dashboard.override_address(None, 0),
        )
    ) as server:
        server.start_server()
        for page in _PAGES:
            seconds[page] = measure_seconds(
                lambda page=page: opener.open(f"{server.url.rstrip('/')}/{page}").read()
            )[0]
    slowest_page = max(seconds, key=seconds.get)
    yield Measurement(f"The slowest page of the dashboard, `/{slowest_page}`", seconds[slowest_page], under=1)
    with filter_logs_below(logging.ERROR):
        yield Measurement(
            "`paperdesk.replay`, imported", measure_seconds(partial(paperdesk.replay, config), 2)[0]
        )
