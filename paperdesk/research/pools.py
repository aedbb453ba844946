"""Worker pools: local processes or a Dask cluster."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any

lazy import distributed

from paperdesk.errors import InputError, PaperdeskError
from paperdesk.logs import log
from paperdesk.processes import SINGLE_THREAD_ENVIRONMENT, create_process_pool
from paperdesk.research.replays import filter_logs_below
from paperdesk.versions import get_software_hash

_CONNECT_TIMEOUT_SECONDS = 10
# Fits seed process-wide random generators, so a process runs one task at a time.
_task_lock = threading.Lock()


@dataclass(frozen=True)
class Pool:
    executor: Executor
    size: int
    share_argument: Callable[[Any], Any] = lambda data: data
    """Returns a handle to pass instead of a large argument that many tasks use."""

    def submit_task[T](self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        return self.executor.submit(_run_task, get_software_hash(), function, *arguments)


def _run_task[T](expected_hash: str, function: Callable[..., T], *arguments: Any) -> T:
    if get_software_hash() != expected_hash:
        raise PaperdeskError("a worker has another version of paperdesk, or of a library that it uses")
    os.environ.update(SINGLE_THREAD_ENVIRONMENT)
    # Stdout is reserved for the command's results.
    with _task_lock, filter_logs_below(logging.ERROR), redirect_stdout(sys.stderr):
        return function(*arguments)


@contextmanager
def open_local_pool(size: int, environment: Mapping[str, str] = frozendict()) -> Iterator[Pool]:
    executor = create_process_pool(size, environment=environment)
    try:
        yield Pool(executor, size)
    except BrokenExecutor:
        raise PaperdeskError("a worker process died; it may have run out of memory") from None
    finally:
        executor.shutdown(kill_workers=True)


@contextmanager
def open_dask_pool(address: str) -> Iterator[Pool]:
    """Connect to the scheduler at `address`, which reruns the tasks of a worker that it loses."""
    try:
        client_class = distributed.Client
    except ImportError:
        raise InputError("a Dask cluster needs the extra: pip install 'paperdesk[dask]'") from None
    try:
        # A client that fails on its address hangs when it is closed.
        distributed.comm.get_address_host_port(address)
    except ValueError:
        raise InputError(f"{address!r} is not a Dask address such as tcp://host:8786") from None
    try:
        client = client_class(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except OSError:
        raise PaperdeskError(f"no Dask scheduler responds at {address}") from None
    with client:
        if not (worker_count := len(client.nthreads())):
            log.warning("waiting for the cluster's first worker", address=address)
        try:
            # Scattered data is lost with its worker, but the scheduler keeps a task's arguments.
            yield Pool(
                client.get_executor(pure=False),
                max(worker_count, 2),
                lambda data: client.submit(_unwrap_argument, _OpaqueArgument(data), pure=False),
            )
        except distributed.KilledWorker:
            raise PaperdeskError("several Dask workers died while running the same task") from None
        except CancelledError, distributed.client.ClosedClientError:
            raise PaperdeskError(f"the Dask scheduler at {address} was lost") from None
        except ImportError as error:
            raise PaperdeskError(
                f"paperdesk has to be installed on every host of the cluster: {error}"
            ) from None


class _OpaqueArgument:
    """Keeps Dask from searching a large argument for tasks."""

    def __init__(self, data: object) -> None:
        self.data = data


def _unwrap_argument(argument: _OpaqueArgument) -> object:
    return argument.data
