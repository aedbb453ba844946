"""Selecting and opening a bus, and the publisher of its `events` stream."""

import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Literal

from paperdesk.bus.jobs import Bus
from paperdesk.bus.local import JobExecutor, LocalBus
from paperdesk.cache import Cache
from paperdesk.config.settings import DaemonSettings
from paperdesk.errors import InputError, PaperdeskError
from paperdesk.logs import log
from paperdesk.versions import compute_digest
lazy from paperdesk.bus.events import EventPublisher
lazy from paperdesk.bus.redis import RedisBus
lazy from paperdesk.bus.server import INSTALL_HINT, PrivateServer, find_server
lazy from paperdesk.signals.tensors import select_device

BusChoice = Literal["auto", "local", "redis"]


@contextmanager
def open_bus(
    choice: BusChoice, settings: DaemonSettings, url: str | None, state_directory: Path, cache: Cache
) -> Iterator[Bus]:
    """Yield a bus. `auto` selects the server at `url`, else a private server, else the in-process bus."""
    require_device(settings)
    with ExitStack() as stack:
        bus = None if choice == "local" else _create_redis_bus(choice, settings, url, state_directory, stack)
        bus = bus or LocalBus(JobExecutor(settings.device, cache), settings.fit_minutes * 60)
        yield stack.enter_context(closing(bus))


@contextmanager
def open_event_publisher(bus: Bus, state_directory: Path) -> Iterator[Callable[[], None]]:
    """Publish the ledger's events in the background, and yield the function to call after each commit.

    The in-process bus has no streams, so with it the function does nothing.
    """
    # The first test avoids importing redis for the in-process bus.
    if isinstance(bus, LocalBus) or not isinstance(bus, RedisBus):
        yield lambda: None
        return
    with closing(EventPublisher(bus.server, bus.desk_id, state_directory)) as publisher:
        publisher.start_thread()
        yield publisher.notify_commit


def require_device(settings: DaemonSettings) -> None:
    """Raise `InputError` if the daemon's workers are configured for a CUDA device that does not exist."""
    if settings.device.startswith("cuda") and settings.workers:
        select_device(settings.device)


def _create_redis_bus(
    choice: BusChoice, settings: DaemonSettings, url: str | None, state_directory: Path, stack: ExitStack
) -> Bus | None:
    """Return None if `choice` is `auto` and there is no server. `stack` stops a private server."""
    desk_id = compute_digest(f"{socket.gethostname()} {state_directory.resolve()}".encode())[:16]
    if url:
        return RedisBus(url, desk_id, settings)
    if not settings.workers:
        raise InputError("daemon.workers = 0 needs a Redis URL, from which separate workers read the jobs")
    if executable := find_server():
        server = PrivateServer(executable)
        stack.callback(server.stop_server)
        return RedisBus(server, desk_id, settings)
    if choice == "redis":
        raise PaperdeskError(f"no Redis server was found; {INSTALL_HINT}")
    log.warning(
        f"no Redis server was found, so the bus is in-process and has no events stream; {INSTALL_HINT}"
    )
    return None
