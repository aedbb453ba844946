"""The main loop of the strategy subprocess, and the MessagePack messages that it exchanges with the engine.

The engine sends a `LoadRequest` once per strategy, a `SpanRequest` once per span and a `DecisionRequest`
per decision. Each request has one reply.
"""

import os
import socket
import sys
from dataclasses import dataclass, field
from importlib import import_module
from io import BufferedReader
from pathlib import Path
from typing import Any, cast

import msgspec
import numpy as np
from msgspec import Struct

from paperdesk.errors import InputError
from paperdesk.logs import configure_logging
from paperdesk.market.bars import Bars
from paperdesk.market.calendar import MIN_DAY, Day, Span
from paperdesk.market.costs import Costs
from paperdesk.market.data import MarketData, Panel
from paperdesk.market.orders import FillRule
from paperdesk.portfolio.file_access import record_file_reads
from paperdesk.portfolio.loading import get_strategy_path
from paperdesk.portfolio.runner import Decision, DecisionRequest
from paperdesk.portfolio.user_strategy import LoadedStrategy, StrategyDefinition, StrategyDescription
from paperdesk.portfolio.view import TradingParameters, ViewData
from paperdesk.serialization import decode_message, encode_message

SOCKET_DESCRIPTOR = 4

_HEADER_BYTES = 8
# A sweep loads one strategy per trial, and each may hold large module-level data.
_MAX_LOADED_STRATEGIES = 8


class PackedParameters(Struct, frozen=True):
    """`TradingParameters` in types that MessagePack can decode."""

    instruments: tuple[str, ...]
    costs: list[np.ndarray]
    fill: FillRule
    close_fill_indices: frozenset[int]
    rolls_per_year: np.ndarray

    @classmethod
    def from_parameters(cls, parameters: TradingParameters) -> PackedParameters:
        costs = parameters.costs
        return cls(
            parameters.instruments,
            [costs.fee, costs.slippage, costs.borrow, np.asarray(costs.sides)],
            parameters.fill,
            parameters.close_fill_indices,
            np.asarray(parameters.rolls_per_year),
        )

    def to_parameters(self) -> TradingParameters:
        return TradingParameters(
            self.instruments, Costs(*self.costs), self.fill, self.close_fill_indices, self.rolls_per_year
        )


class LoadRequest(Struct, frozen=True, tag=True):
    """Select a strategy for the following requests, and load it unless it is loaded already."""

    load_id: str
    """Differs each time that a configuration is resolved, because the imported modules may have changed."""
    definition: StrategyDefinition
    parameters: PackedParameters
    book: str
    records_files: bool


class LoadReply(Struct, frozen=True):
    description: StrategyDescription = StrategyDescription()
    error: str | None = None
    files: list[bytes] = []
    """With `records_files`, the paths of the user files that the strategy has read so far."""


class SpanRequest(Struct, frozen=True, tag=True):
    """The market data of the following decisions. The reply is None."""

    market: MarketData
    last_day: Day
    policies: dict[str, list[Bars]]


Request = LoadRequest | SpanRequest | DecisionRequest


def send_message(connection: socket.socket, message: object) -> None:
    data = encode_message(message)
    connection.sendall(len(data).to_bytes(_HEADER_BYTES) + data)


def receive_message(reader: BufferedReader) -> bytes:
    """Return the next message. Raises `EOFError` if the other process has exited."""
    size = int.from_bytes(reader.read(_HEADER_BYTES))
    data = reader.read(size)
    if not size or len(data) < size:
        raise EOFError
    return data


@dataclass
class _CacheEntry:
    request: LoadRequest
    files: set[Path] = field(default_factory=set)
    strategy: LoadedStrategy = field(init=False)


class _RequestHandler:
    _view_data: ViewData

    def __init__(self) -> None:
        self._entries: dict[bytes, _CacheEntry] = {}
        """In order of last use."""

    def handle_request(self, request: Request) -> LoadReply | Decision | None:
        match request:
            case DecisionRequest():
                with record_file_reads(self._recorded_paths, self._entry.files):
                    return self._entry.strategy.evaluate_request(self._view_data, request)
            case SpanRequest():
                self._view_data = self._build_view_data(request)
                return None
            case LoadRequest():
                return self._load_strategy(request)

    def _load_strategy(self, request: LoadRequest) -> LoadReply:
        path = str(get_strategy_path(request.definition.setting))
        self._recorded_paths = [path] if request.records_files else []
        # Books with equal settings share one loaded strategy.
        key = encode_message(msgspec.structs.replace(request, book=""))
        entry = self._entries.pop(key, None)
        if entry is None:
            entry = _CacheEntry(request)
            try:
                with record_file_reads(self._recorded_paths, entry.files):
                    parameters = request.parameters.to_parameters()
                    entry.strategy = LoadedStrategy(request.definition, parameters, request.book)
            except InputError as error:
                return LoadReply(error=str(error).encode(errors="backslashreplace").decode())
        self._entries[key] = self._entry = entry
        if len(self._entries) > _MAX_LOADED_STRATEGIES:
            del self._entries[next(iter(self._entries))]
        return LoadReply(entry.strategy.describe_strategy(), files=sorted(map(os.fsencode, entry.files)))

    def _build_view_data(self, request: SpanRequest) -> ViewData:
        # Imported here so that it does not count toward the timeout of the first decision.
        import_module("pandas")
        parameters = self._entry.request.parameters.to_parameters()
        panel = Panel(request.market, parameters.instruments, Span(MIN_DAY, request.last_day))
        return ViewData(panel, parameters, self._entry.strategy.describe_strategy().signals, request.policies)


def serve_requests(import_path: list[str]) -> None:
    """Answer requests until the engine closes the socket. `import_path` is the engine's `sys.path`."""
    sys.path[:] = import_path
    configure_logging()
    connection = socket.socket(fileno=SOCKET_DESCRIPTOR)
    # A child of the strategy that kept the socket open would hide the death of this process.
    connection.set_inheritable(False)
    os.register_at_fork(after_in_child=lambda: os.dup2(sys.stdin.fileno(), SOCKET_DESCRIPTOR))
    reader = connection.makefile("rb")
    handler = _RequestHandler()
    try:
        send_message(connection, None)
        while True:
            request: Request = decode_message(receive_message(reader), cast(Any, Request))
            send_message(connection, handler.handle_request(request))
    except EOFError, ConnectionError:
        return
