"""Construction of a trading service with its supervisor, alert channels and dashboard."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from paperdesk.bus.factory import BusChoice
from paperdesk.config.loading import Config
from paperdesk.config.monitoring import DashboardSettings, get_heartbeat_url
from paperdesk.daemon.service import TradingService, open_service
from paperdesk.daemon.supervisor import Supervisor
from paperdesk.errors import PaperdeskError
from paperdesk.ledger.database import LEDGER_FILE_NAME
from paperdesk.market.calendar import Clock, wall_clock
from paperdesk.monitor.channels import open_channels
from paperdesk.monitor.snapshot import create_cached_reader
from paperdesk.monitor.web.server import DashboardServer
from paperdesk.processes import lock_directory


@contextmanager
def open_supervised_service(
    config: Config,
    state_directory: Path,
    clock: Clock = wall_clock,
    bus: BusChoice = "auto",
    once: bool = False,
    dashboard: DashboardSettings | None = None,
) -> Iterator[TradingService]:
    """Open a service with the channels and heartbeat URL of the environment. `once` omits the dashboard.

    An invalid URL or a missing dashboard token raises before anything starts.
    """
    channels = open_channels()
    heartbeat_url = get_heartbeat_url()
    dashboard = dashboard or config.settings.dashboard
    with ExitStack() as stack:
        server = None
        if dashboard.enabled and not once:
            reader = create_cached_reader(state_directory, clock, config_file=config.file)
            server = stack.enter_context(closing(DashboardServer(reader, dashboard)))
        supervisor = Supervisor(config, state_directory, clock, channels, heartbeat_url, server, once)
        yield stack.enter_context(supervise_service(config, state_directory, supervisor, bus))


@contextmanager
def supervise_service(
    config: Config, state_directory: Path, supervisor: Supervisor, bus: BusChoice = "auto"
) -> Iterator[TradingService]:
    """Open a service that `supervisor` observes, report a failure to open it, and close both at the end."""
    with ExitStack() as stack:
        try:
            service = stack.enter_context(
                open_service(config, state_directory, supervisor.clock, bus, supervisor)
            )
        except Exception as error:
            # If another daemon holds the lock, the desk is running and there is nothing to report.
            with suppress(PaperdeskError):
                if supervisor.has_channels and (state_directory / LEDGER_FILE_NAME).is_file():
                    stack.enter_context(lock_directory(state_directory))
                    supervisor.report_startup_failure(error)
            supervisor.close()
            raise
        # Deliveries finish first, while the state directory is still locked.
        stack.callback(supervisor.close)
        yield service
