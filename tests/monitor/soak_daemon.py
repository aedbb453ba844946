"""What `paperdesk run` does, with the clock and the loopback servers of `soak_helpers`."""

import datetime as dt
import re
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import override

import ccxt
import stamina
import yfinance
from curl_cffi.requests import Session

from paperdesk.adapters import exchange, registry
from paperdesk.adapters.base import MAX_ATTEMPTS
from paperdesk.adapters.files import FileSource
from paperdesk.adapters.yahoo import YahooSource
from paperdesk.config.loading import load_config
from paperdesk.daemon import scheduler
from paperdesk.daemon.startup import open_supervised_service
from paperdesk.logs import configure_logging
from paperdesk.processes import StopRequested, stop_on_signals


def main(directory, yahoo, coinbase):
    def read_clock(*_):
        return dt.datetime.fromisoformat((directory / "clock").read_text())

    def replace_host(host, url):
        return re.sub(r"^\w+://[^/]+", host, url)

    class LoopbackSession(Session):
        @override
        def request(self, method, url, *args, **kwargs):
            return super().request(method, replace_host(yahoo, url), *args, **kwargs)

    # Retries keep their number of attempts, without the backoff in real time.
    stamina.set_testing(True, attempts=MAX_ATTEMPTS)
    client = ccxt.coinbase({"enableRateLimit": False})
    client.urls["api"] = {key: replace_host(coinbase, url) for key, url in client.urls["api"].items()}
    sources = {
        "file": FileSource(directory),
        "yahoo": YahooSource(LoopbackSession(trust_env=False)),
        "coinbase": exchange.CcxtSource(client),
    }
    registry.open_source = lambda scheme, *_: sources[scheme]
    # Both clients end their requests at the current date, which must be the simulated one.
    exchange.datetime = SimpleNamespace(now=read_clock)
    history = yfinance.Ticker.history

    def fetch_history_until_today(ticker, **options):
        # The adapter's probe of an expired contract must be sent without dates.
        return history(ticker, **options, end=None if options.get("period") == "5d" else read_clock())

    yfinance.Ticker.history = fetch_history_until_today

    sleep_until = scheduler._sleep_until

    def report_and_sleep(due_time, *arguments):
        with (directory / "due_times").open("a") as file:
            file.write(f"{due_time.timestamp()}\n")
        sleep_until(due_time, *arguments)

    scheduler._sleep_until = report_and_sleep

    configure_logging()
    config = load_config(directory / "paperdesk.toml")
    with (
        suppress(StopRequested),
        stop_on_signals(),
        scheduler.wake_on_hangup() as wake_queue,
        open_supervised_service(config, directory / "state", read_clock) as service,
    ):
        scheduler.run_scheduler(service, tick_seconds=0.02, wake_queue=wake_queue)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
