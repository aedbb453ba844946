"""The dashboard's HTTP server, which runs on a background thread."""

import os
import socket
import threading

lazy import uvicorn

from paperdesk.config.monitoring import DashboardSettings
from paperdesk.errors import PaperdeskError
from paperdesk.logs import log
from paperdesk.monitor.snapshot import SnapshotReader
lazy from paperdesk.monitor.web.app import create_app

_SHUTDOWN_TIMEOUT_SECONDS = 2


class DashboardServer:
    def __init__(
        self, reader: SnapshotReader, settings: DashboardSettings, allow_any_port: bool = False
    ) -> None:
        """Raise if `settings.host` is not a loopback address and no token is set.

        With `any_port`, a free port is used if the configured one is busy.
        """
        self._reader = reader
        self._host = settings.host
        self._token = settings.get_token()
        self._ports = [settings.port, 0] if allow_any_port else [settings.port]
        self._thread: threading.Thread | None = None
        self._server: uvicorn.Server | None = None
        self._has_attempted_start = False
        self.url: str | None = None

    def start_server(self) -> None:
        listener = self._open_listener()
        # The lazy imports resolve on this thread: concurrent imports can see partially initialized modules.
        app = create_app(self._reader, self._host, self._token)
        config = uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none")
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=[[listener]], daemon=True)
        self._thread.start()
        host = f"[{self._host}]" if ":" in self._host else self._host
        self.url = f"http://{host}:{listener.getsockname()[1]}/"

    def try_start_server(self) -> None:
        """Start the server on the first call. A failure is only logged, because trading must continue."""
        if self._has_attempted_start:
            return
        self._has_attempted_start = True
        try:
            self.start_server()
            log.info("serving the dashboard", url=self.url)
        except PaperdeskError as error:
            log.warning("trading without a dashboard", reason=str(error))

    def close(self) -> None:
        if self._server and self._thread:
            self._server.should_exit = True
            self._thread.join(_SHUTDOWN_TIMEOUT_SECONDS)

    def _open_listener(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        for port in self._ports:
            try:
                return socket.create_server((self._host, port), family=family)
            except OSError as error:
                reason = os.strerror(error.errno or 0)
        raise PaperdeskError(f"cannot listen on {self._host} port {port}: {reason}")
