"""Running one trial of a sweep, and the database of every trial that has finished in a sweep's directory."""

import hashlib
import sqlite3
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct

from paperdesk.analytics.equity import EquityCurve
from paperdesk.analytics.performance import Performance
from paperdesk.engine.resolved_config import ResolvedConfig
from paperdesk.engine.strategy_process import UserStrategy
from paperdesk.errors import InputError, PaperdeskError
from paperdesk.ledger.performance import read_cash_returns, read_performance
from paperdesk.ledger.queries import read_daily_equity
from paperdesk.market.bars import Bars
from paperdesk.processes import lock_directory
from paperdesk.research.replays import JobResults, PriceData, create_lookup_bus, replay_config
from paperdesk.serialization import decode_message, encode_message

# A worker keeps its last configuration, so that the next trial reuses the strategy subprocess.
_last_config = deque[ResolvedConfig](maxlen=1)


class TrialResult(Struct, frozen=True, tag="trial/1", rename={"performance": "figures"}):
    performance: Performance
    daily: Bars
    """Each day's return index, as `equity`, and the `risk_free` return since the previous day."""
    files: dict[str, str]
    """The hashes of the files that the strategy read or imported, which are inputs too."""

    @property
    def excess_returns(self) -> Bars:
        """Daily returns minus the risk-free return. A book without equity has a return of 0."""
        previous_equity, equity = self.daily["equity"][:-1], self.daily["equity"][1:]
        growth = np.divide(equity, previous_equity, out=np.ones(len(equity)), where=previous_equity > 0)
        return Bars(self.daily.days[1:], {"return": growth - 1 - self.daily["risk_free"][1:]})


def run_trial(
    config_json: str, book: str, prices: PriceData, job_results: JobResults, device: str
) -> TrialResult | str:
    """Replay `book`, and return its result or the error message."""
    try:
        config = ResolvedConfig.from_json(config_json, records_files=True)
        _last_config.append(config)
        bus = create_lookup_bus(job_results, device)
        with replay_config(config, prices, bus, stop_on_strategy_failure=True) as ledger:
            settings = config.settings.books[book]
            curve = EquityCurve.from_daily_equity(read_daily_equity(ledger, book), settings.cash)
            # The return of cash differs from the risk-free rate only by rounding, which is no excess return.
            risk_free = read_cash_returns(ledger, curve.days) if curve.has_risk else curve.compute_returns()
            daily = Bars(curve.days, {"equity": curve.return_index[1:], "risk_free": np.append(0, risk_free)})
            performance = read_performance(ledger, book, settings)
        strategies = [
            strategy for strategy in config.strategies.values() if isinstance(strategy, UserStrategy)
        ]
        paths = sorted({path for strategy in strategies for path in strategy.list_files_read()})
    except PaperdeskError as error:
        return str(error)
    return TrialResult(performance, daily, {path: _hash_file(path) for path in paths})


def _hash_file(path: str) -> str:
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return "unreadable"


DATABASE_FILE_NAME = "trials.sqlite"
_FORMAT_VERSION = 1
# `key` hashes the software, the configuration and the prices. `files` has the strategy's other inputs.
_SCHEMA = """CREATE TABLE IF NOT EXISTS trials (
    key TEXT, files BLOB, plan TEXT NOT NULL, sharpe REAL, outcome BLOB NOT NULL, PRIMARY KEY (key, files)
)"""


class TrialStore:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._hash_file = cache(_hash_file)

    def find_result(self, key: str) -> TrialResult | None:
        """Return the stored result for `key` whose files are unchanged, if there is one."""
        for (data,) in self._connection.execute("SELECT outcome FROM trials WHERE key = ?", [key]).fetchall():
            result = decode_message(data, TrialResult)
            if all(self._hash_file(path) == stored_hash for path, stored_hash in result.files.items()):
                return result
        return None

    def store_result(self, key: str, config_json: str, result: TrialResult) -> None:
        files = msgspec.json.encode(result.files)
        row = key, files, config_json, result.performance.sharpe, encode_message(result)
        self._connection.execute("REPLACE INTO trials VALUES (?, ?, ?, ?, ?)", row)

    def read_sharpes(self) -> list[float | None]:
        """Return the Sharpe ratio of every stored trial, including those with other inputs or code."""
        rows = self._connection.execute("SELECT sharpe FROM trials ORDER BY key, files")
        return [sharpe for (sharpe,) in rows]


@contextmanager
def open_trial_store(directory: Path) -> Iterator[TrialStore]:
    """Lock `directory` and open its database. Each result is committed when it is stored."""
    path = directory / DATABASE_FILE_NAME
    with lock_directory(directory), closing(sqlite3.connect(path, isolation_level=None)) as connection:
        try:
            if connection.execute("PRAGMA user_version").fetchone()[0] > _FORMAT_VERSION:
                raise InputError(f"{path} was written by a later release; upgrade paperdesk")
            connection.execute(_SCHEMA)
            connection.execute(f"PRAGMA user_version = {_FORMAT_VERSION}")
        except sqlite3.Error as error:
            raise InputError(f"{path}: {error}") from None
        yield TrialStore(connection)
