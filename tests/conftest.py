import os
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import stamina
from hypothesis import HealthCheck, settings

from paperdesk.adapters import registry
from paperdesk.bus.server import PrivateServer, find_server
from paperdesk.cli.main import main
from tests.live_desk import LiveDesk

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Tests run in parallel, and torch's threads would contend for the cores.
os.environ["OMP_NUM_THREADS"] = "1"


def skip_or_fail(reason):
    (pytest.fail if os.environ.get("PAPERDESK_TEST_STRICT") else pytest.skip)(reason)


@pytest.fixture(scope="session", autouse=True)
def _isolate_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, stamina.set_testing(True, attempts=3):
        patch.setenv("PAPERDESK_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("PAPERDESK_REDIS_URL", raising=False)
        yield


@pytest.fixture(autouse=True)
def remote_sources(monkeypatch):
    """The remote sources by scheme. A test can open only those that it adds."""
    sources, open_source = {}, registry.open_source

    def open_offline_source(scheme, directory):
        assert scheme in sources or scheme not in ("yahoo", "coinbase", "kraken", "binance")
        return sources[scheme] if scheme in sources else open_source(scheme, directory)

    monkeypatch.setattr(registry, "open_source", open_offline_source)
    return sources


@pytest.fixture
def yahoo(remote_sources):
    from tests.loopback import YahooServer

    with closing(YahooServer()) as server:
        remote_sources["yahoo"] = server.source
        yield server


@pytest.fixture
def exchange(remote_sources):
    """A function that starts a mock exchange from its id and the dates of its first and last candles."""
    from tests.loopback import ExchangeServer

    def start_server(name, first, last):
        server = stack.enter_context(closing(ExchangeServer(name, first, last)))
        remote_sources[name] = server.source
        return server

    with ExitStack() as stack:
        yield start_server


@pytest.fixture
def empty_cache(tmp_path_factory, monkeypatch):
    """A function that switches to a new, empty cache."""
    return lambda: monkeypatch.setenv("PAPERDESK_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def data():
    directory = Path(os.environ.get("PAPERDESK_TEST_DATA", ""))
    if not (directory / "daily" / "SPY.csv").is_file():
        skip_or_fail("PAPERDESK_TEST_DATA does not name the directory of reference prices")
    return directory.resolve()


@pytest.fixture(scope="session")
def redis_executable():
    return find_server() or skip_or_fail("there is no redis-server or valkey-server")


@pytest.fixture
def redis_server(redis_executable):
    server = PrivateServer(redis_executable)
    server.ensure_running()
    yield server
    server.stop_server()


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """A function that runs a command in this process, in `tmp_path`, and returns (code, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def run_cli(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return exit_info.value.code, *capsys.readouterr()

    return run_cli


@pytest.fixture
def desk(tmp_path):
    return LiveDesk(tmp_path)
