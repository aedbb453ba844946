"""Commands that run the daemon and its workers."""

import sys
from contextlib import ExitStack, suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated
lazy from tempfile import TemporaryDirectory

import typer

from paperdesk.cli.inspect import Host, Port, print_replay_status, wait_for_stop
from paperdesk.cli.options import (
    ConfigFile,
    NewState,
    State,
    bind_state_directory,
    create_date_option,
    resolve_desk_preset,
    resolve_state_directory,
    show_progress_bar,
    to_optional_day,
)
from paperdesk.errors import InputError
from paperdesk.processes import StopRequested
lazy from paperdesk.bus.worker import run_worker
lazy from paperdesk.config.loading import REDIS_URL_VARIABLE, load_config
lazy from paperdesk.config.settings import DaemonSettings
lazy from paperdesk.daemon.demo import run_demo
lazy from paperdesk.daemon.scheduler import run_scheduler, wake_on_hangup
lazy from paperdesk.daemon.startup import open_supervised_service
lazy from paperdesk.logs import log
lazy from paperdesk.signals.tensors import select_device

app = typer.Typer()


@app.command()
def demo(
    config: Annotated[Path | None, typer.Option("--config", "-c", hidden=True)] = None, state: NewState = None
) -> None:
    """Run the daemon offline on real prices of 2018. It takes about a minute, with a simulated clock."""
    if config:
        raise InputError(
            "the demo has its own configuration; to run yours over history, use `replay -c FILE`"
        )
    with ExitStack() as stack:
        state_directory = state or Path(stack.enter_context(TemporaryDirectory(prefix="paperdesk-demo-")))
        with show_progress_bar() as progress:
            url = stack.enter_context(run_demo(state_directory, progress))
        print_replay_status(state_directory)
        if url and sys.stdin.isatty() and sys.stdout.isatty():
            print(f"\nThe dashboard is at {url}; press Ctrl-C to stop it.")
            wait_for_stop()


@app.command()
def run(
    once: Annotated[bool, typer.Option("--once", help="Catch up and exit, for cron.")] = False,
    until: Annotated[datetime | None, create_date_option("Exit after processing this day.")] = None,
    host: Host = None,
    port: Port = None,
    config: ConfigFile = None,
    state: State = None,
) -> None:
    """Trade each day after its markets close. Missed days are processed first."""
    with ExitStack() as stack:
        if not once:
            stack.enter_context(suppress(StopRequested))
        wake_queue = None if once else stack.enter_context(wake_on_hangup())
        loaded_config = load_config(config)
        state = resolve_state_directory(config, state)
        if config is None and loaded_config.file is None:
            loaded_config = resolve_desk_preset(loaded_config, state)
        dashboard = loaded_config.settings.dashboard.override_address(host, port)
        service = stack.enter_context(
            open_supervised_service(loaded_config, state, once=once, dashboard=dashboard)
        )
        stack.enter_context(bind_state_directory(loaded_config.file, state))
        progress = stack.enter_context(show_progress_bar())
        if once:
            service.run_cycle(to_optional_day(until), progress)
        else:
            run_scheduler(service, to_optional_day(until), progress, wake_queue=wake_queue)
    if not once:
        log.info("stopped")


@app.command()
def worker(
    device: Annotated[
        str | None, typer.Option(help="auto, cpu, cuda or cuda:N. Default: `daemon.device`.")
    ] = None,
    config: ConfigFile = None,
    state: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Fit and run models for the desks on a Redis server."""
    loaded_config = load_config(config)
    if not loaded_config.redis_url:
        raise InputError(f"a worker needs the daemon's Redis: set {REDIS_URL_VARIABLE} or daemon.redis_url")
    device = (
        DaemonSettings.from_table({"device": device}, "").device
        if device
        else loaded_config.settings.daemon.device
    )
    select_device(device)
    run_worker(loaded_config.redis_url, device)
