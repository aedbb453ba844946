"""The engine's side of the strategy subprocess, which is the only process that executes a user's code.

There is one subprocess per strategy file. It starts on first use and after each failure, and is killed with
its process group when no configuration refers to it any longer. It limits time, and is not a sandbox.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from io import BufferedReader
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter

from paperdesk.engine.strategy_worker import (
    SOCKET_DESCRIPTOR,
    LoadReply,
    LoadRequest,
    Request,
    SpanRequest,
    receive_message,
    send_message,
)
from paperdesk.errors import InputError, PaperdeskError
from paperdesk.logs import redact_secrets
from paperdesk.portfolio.agents.spec import AgentSpec, BookSpec, SlotSpec
from paperdesk.portfolio.loading import get_strategy_path
from paperdesk.portfolio.runner import BookStrategy, Decision, DecisionRequest, Evaluator
from paperdesk.portfolio.user_strategy import StrategyDescription
from paperdesk.portfolio.view import TradingParameters, ViewData
from paperdesk.serialization import decode_message

# A process can be killed by accident, but not this many times during one request.
_MAX_ATTEMPTS = 4
_MIN_TIMEOUT_SECONDS = 1
# Applies to the steps that execute no user code, so that a short `strategy_seconds` does not fail them.
_STARTUP_TIMEOUT_SECONDS = 300

# A background shell reads a pipe that only the engine holds. However the engine exits, SIGKILL included, the
# pipe closes and the shell kills the process group, even if the strategy never releases the GIL. The socket
# arrives as stdout and moves to its own descriptor, so that whatever the strategy prints goes to stderr.
_WATCHDOG_SCRIPT = f"""
exec 3<&0
(read _ <&3; kill -KILL 0) >/dev/null 2>&1 &
exec "$@" {SOCKET_DESCRIPTOR}>&1 >&2 </dev/null 3<&-
"""
# The engine's own import path comes last until paperdesk is imported, so that a user's `signal.py` cannot
# shadow the standard library.
_BOOTSTRAP_CODE = (
    "import sys; _, strategy_path, root, *import_path = sys.argv; del sys.argv[1:]; "
    "sys.path[:] = [root, *sys.path, *import_path]; "
    "from paperdesk.engine.strategy_worker import serve_requests; serve_requests(import_path)"
)


class StrategyProcess:
    """A subprocess for the strategy file at `path`. Requests from several threads are serialized.

    A request raises `TimeoutError` if its reply is late, and `EOFError` if the subprocess dies. Either way,
    the process group is killed, and the next request starts a new one.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self.lock = threading.RLock()
        """Held across requests that depend on each other."""
        self.current_span: SpanRequest | None = None
        """The market data that the subprocess holds."""
        self._finalizer: weakref.finalize[..., StrategyProcess] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return get_strategy_process, (self._path,)

    def load_strategy(self, request: LoadRequest, timeout_seconds: float | None) -> LoadReply:
        with self.lock:
            self.current_span = None
            return decode_message(self._send_request(request, timeout_seconds), LoadReply)

    def send_span(self, request: SpanRequest) -> None:
        self._send_request(request, _STARTUP_TIMEOUT_SECONDS)
        self.current_span = request

    def request_decision(self, request: DecisionRequest, timeout_seconds: float | None) -> Decision:
        return decode_message(self._send_request(request, timeout_seconds), Decision)

    def _send_request(self, request: Request, timeout_seconds: float | None) -> bytes:
        try:
            if self._finalizer is None:
                self._start_process()
            if self._connection.gettimeout() != timeout_seconds:
                self._connection.settimeout(timeout_seconds)
            send_message(self._connection, request)
            return receive_message(self._reader)
        except BaseException as error:
            # After an interrupt too, since the pending reply would be taken for that of the next request.
            if self._finalizer:
                self._finalizer()
            self._finalizer = self.current_span = None
            if isinstance(error, ConnectionError):
                raise EOFError from None
            raise

    def _start_process(self) -> None:
        package_root = str(Path(__file__).parents[2])
        command = [sys.executable, "-P", "-u", "-c", _BOOTSTRAP_CODE, self._path, package_root]
        self._connection, child_connection = socket.socketpair()
        with child_connection:
            process = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG_SCRIPT, "sh", *command, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=child_connection.fileno(),
                env=os.environ | {"PYTHONHASHSEED": "0"},
                start_new_session=True,
            )
        self._reader = self._connection.makefile("rb")
        self._finalizer = weakref.finalize(self, _kill_process_group, process, self._connection, self._reader)
        self._connection.settimeout(_STARTUP_TIMEOUT_SECONDS)
        try:
            receive_message(self._reader)
        except TimeoutError:
            raise PaperdeskError(
                f"the subprocess for {self._path} did not start within {_STARTUP_TIMEOUT_SECONDS} seconds"
            ) from None


def _kill_process_group(
    process: subprocess.Popen[bytes], connection: socket.socket, reader: BufferedReader
) -> None:
    with process, connection, reader, suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


_processes = weakref.WeakValueDictionary[object, StrategyProcess]()


def get_strategy_process(path: str) -> StrategyProcess:
    """Return the subprocess for `path`. A subprocess is shared only while what it inherited is unchanged."""
    key = (path, Path.cwd(), tuple(sys.path), frozenset(os.environ.items()))
    return _processes.setdefault(key, StrategyProcess(path))


@dataclass(frozen=True)
class UserStrategy:
    """A user's strategy as its subprocess describes it. It has the members of `Strategy`, except `decide`."""

    request: LoadRequest
    process: StrategyProcess
    description: StrategyDescription
    load_error: str | None
    """If set, every decision fails with it."""

    @classmethod
    def from_request(cls, request: LoadRequest, timeout_seconds: float | None) -> Self:
        process = get_strategy_process(str(get_strategy_path(request.definition.setting)))
        reply = LoadReply(error=f"loading the strategies ended the process: {request.definition.setting}")
        for _ in range(_MAX_ATTEMPTS):
            try:
                reply = process.load_strategy(request, timeout_seconds)
            except TimeoutError:
                reply = LoadReply(error=_format_load_timeout(request, timeout_seconds))
            except EOFError:
                continue
            break
        return cls(request, process, reply.description, reply.error and redact_secrets(reply.error))

    @property
    def signals(self) -> Sequence[str]:
        return self.description.signals

    def get_candidate_books(self) -> Sequence[str]:
        return self.description.candidate_books

    def get_agent_specs(self, parameters: TradingParameters, /) -> Mapping[str, AgentSpec]:
        return {
            name: TypeAdapter(SlotSpec | BookSpec).validate_json(spec)
            for name, spec in self.description.agent_specs.items()
        }

    def list_files_read(self) -> list[str]:
        """Return the user files that the strategy has read, if its request has `records_files`."""
        try:
            return [*map(os.fsdecode, self.process.load_strategy(self.request, None).files)]
        except EOFError:
            raise InputError(f"the subprocess of {self.request.definition.setting} died") from None


def _format_load_timeout(request: LoadRequest, timeout_seconds: float | None) -> str:
    return (
        f"loading the strategies took more than {timeout_seconds:g} seconds: {request.definition.setting}; "
        "make it load faster, or raise daemon.strategy_seconds"
    )


class _Timeout:
    """Halves after each expiry, so that a year of hanging decisions does not block other books for hours."""

    def __init__(self, limit_seconds: float | None) -> None:
        self._limit_seconds = self.seconds = limit_seconds

    def halve_timeout(self) -> None:
        assert self.seconds is not None and self._limit_seconds is not None
        self.seconds = max(self.seconds / 2, min(self._limit_seconds, _MIN_TIMEOUT_SECONDS))

    def reset_timeout(self) -> None:
        self.seconds = self._limit_seconds


class _SubprocessEvaluator:
    """Requests the decisions of one book over one span."""

    def __init__(self, strategy: UserStrategy, view_data: ViewData, timeout_seconds: float | None) -> None:
        self._strategy = strategy
        self._process = strategy.process
        self._view_data = view_data
        self._load_timeout = _Timeout(timeout_seconds)
        self._decision_timeout = _Timeout(timeout_seconds)

    def __call__(self, request: DecisionRequest) -> Decision:
        if self._strategy.load_error:
            return Decision(self._strategy.load_error)
        for _ in range(_MAX_ATTEMPTS):
            try:
                with self._process.lock:
                    decision = self._request_decision(request)
            except EOFError:
                continue
            # The reason is stored in the ledger, and an exception may quote a secret.
            return Decision(redact_secrets(decision.failure)) if decision.failure else decision
        return Decision("its process died")

    def _request_decision(self, request: DecisionRequest) -> Decision:
        if self._process.current_span is not self._span_request and (error := self._prepare_process()):
            return Decision(error)
        timeout_seconds = self._decision_timeout.seconds
        try:
            decision = self._process.request_decision(request, timeout_seconds)
        except TimeoutError:
            self._decision_timeout.halve_timeout()
            return Decision(f"it gave no answer in {timeout_seconds:g} seconds")
        self._decision_timeout.reset_timeout()
        return decision

    def _prepare_process(self) -> str | None:
        """Send the strategy and the market data. Return the error if the strategy no longer loads."""
        timeout_seconds = self._load_timeout.seconds
        try:
            reply = self._process.load_strategy(self._strategy.request, timeout_seconds)
        except TimeoutError:
            self._load_timeout.halve_timeout()
            return _format_load_timeout(self._strategy.request, timeout_seconds)
        self._load_timeout.reset_timeout()
        if not reply.error:
            self._process.send_span(self._span_request)
        return reply.error

    @cached_property
    def _span_request(self) -> SpanRequest:
        panel = self._view_data.panel
        return SpanRequest(panel.build_market_data(), int(panel.days[-1]), self._view_data.policies)


def create_evaluator(
    timeout_seconds: float | None, book_strategy: BookStrategy, view_data: ViewData
) -> Evaluator:
    """Return an evaluator that calls a built-in strategy directly, and a user's in its subprocess."""
    if isinstance(book_strategy.strategy, UserStrategy):
        return _SubprocessEvaluator(book_strategy.strategy, view_data, timeout_seconds)
    return book_strategy.create_evaluator(view_data)
