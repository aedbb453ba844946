"""Connecting to Redis: a configured server, or a private server on a Unix socket."""

import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import quote

import redis

from paperdesk.errors import InputError, PaperdeskError
from paperdesk.logs import log
from paperdesk.processes import ChildProcess

INSTALL_HINT = "install redis-server or valkey-server 6.2 or later, or set PAPERDESK_REDIS_URL"
# The first version with XAUTOCLAIM, which workers call.
_MINIMUM_VERSION = "6.2"
_START_TIMEOUT_SECONDS = 10
# A socket's path has to fit in about 104 bytes.
_MAX_TEMP_PATH_LENGTH = 60


def find_server() -> str | None:
    """Return the first server executable of a supported version on PATH or in the virtual environment."""
    directories = [os.environ.get("PATH", ""), f"{sys.prefix}/redis/bin", f"{sys.prefix}/bin"]
    path = os.pathsep.join(filter(None, directories))
    for name in ("redis-server", "valkey-server"):
        for directory in dict.fromkeys(path.split(os.pathsep)):
            if executable := shutil.which(name, path=directory):
                version = _read_executable_version(executable)
                if not _is_unsupported_version(version):
                    return executable
                log.warning(f"skipped {executable}: version {version} is older than {_MINIMUM_VERSION}")
    return None


def _read_executable_version(executable: str) -> str:
    """Return the version that `executable --version` prints, or "" if it prints none."""
    with suppress(OSError, subprocess.TimeoutExpired):
        result = subprocess.run(
            [executable, "--version"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_START_TIMEOUT_SECONDS,
        )
        if match := re.search(rb" v=([\d.]+)", result.stdout):
            return match[1].decode()
    return ""


def _query_server_version(url: str) -> str:
    """Return `redis_version` from INFO, or "" if the server rejects INFO, as an ACL can."""
    # RESP2, because Redis before 6.0 rejects the HELLO command that negotiates RESP3.
    client = redis.Redis.from_url(url, protocol=2, socket_timeout=30, socket_connect_timeout=5)
    with closing(client), suppress(redis.ResponseError):
        return str(client.info("server").get("redis_version", ""))
    return ""


def _is_unsupported_version(version: str) -> bool:
    """Return whether `version` is below `_MINIMUM_VERSION`. An unknown version ("") is accepted."""
    actual, minimum = ([*map(int, re.findall(r"\d+", text))] for text in (version, _MINIMUM_VERSION))
    return bool(actual) and actual < minimum


def connect_redis(url: str) -> redis.Redis:
    """Return a client whose server responded to PING. Errors omit `url`, which may contain a password."""
    try:
        if _is_unsupported_version(version := _query_server_version(url)):
            raise PaperdeskError(
                f"the configured Redis server is version {version}; "
                f"paperdesk needs {_MINIMUM_VERSION} or later, for XAUTOCLAIM"
            )
        client = redis.Redis.from_url(url, socket_timeout=30, socket_connect_timeout=5)
        client.ping()
    except ValueError, TypeError:
        raise InputError(
            "the Redis URL should look like redis://host:6379/0 or unix:///path/to/socket"
        ) from None
    except redis.RedisError as error:
        raise PaperdeskError(f"Redis did not answer: {error}") from None
    return client


def ensure_server(server: str | PrivateServer) -> str:
    """Return the URL of `server`, after starting it if it is a private server that is not running."""
    if isinstance(server, str):
        return server
    server.ensure_running()
    return server.url


class PrivateServer:
    """A server without persistence or a TCP port, on a socket that only the current user can open."""

    def __init__(self, executable: str) -> None:
        temp_directory = tempfile.gettempdir()
        if len(temp_directory) > _MAX_TEMP_PATH_LENGTH:
            temp_directory = "/tmp"
        self._executable = executable
        self._directory = Path(temp_directory, f"paperdesk-{secrets.token_hex(8)}")
        self._socket_path = self._directory / "redis.sock"
        self._process: ChildProcess | None = None
        # The bus and the event publisher restart the server from different threads.
        self._lock = threading.RLock()
        self.url = f"unix://{quote(str(self._socket_path))}"

    def ensure_running(self) -> None:
        with self._lock:
            if not (self._process and self._process.is_alive and self._socket_path.exists()):
                self.stop_server()
                self._start_server()

    def stop_server(self) -> None:
        with self._lock:
            if self._process:
                self._process.stop_process()
                self._process = None
                # The shell of `ChildProcess` has removed the directory, unless it was killed too.
                shutil.rmtree(self._directory, ignore_errors=True)

    def _start_server(self) -> None:
        options = {
            "port": 0,
            "unixsocket": self._socket_path,
            "unixsocketperm": 700,
            "dir": self._directory,
            "save": "",
        }
        arguments = [part for key, value in options.items() for part in (f"--{key}", str(value))]
        self._process = ChildProcess([self._executable, *arguments], directory=self._directory)
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while self._process.is_alive and time.monotonic() < deadline:
            with suppress(PaperdeskError):
                connect_redis(self.url).close()
                return
            time.sleep(0.01)
        raise PaperdeskError(f"{self._executable} did not start listening on {self._socket_path}")
