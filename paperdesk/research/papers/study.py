"""The inputs of a reproduction: its options, its preset's configuration and its market data."""

import tomllib
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from paperdesk.config.loading import load_config, read_preset
from paperdesk.engine.replay import ReplayOptions, run_replay
from paperdesk.errors import InputError
from paperdesk.ledger.inputs import read_market_data
from paperdesk.logs import ProgressCallback, ignore_progress
from paperdesk.market.calendar import MIN_DAY, Day, Span
from paperdesk.market.data import MarketData
from paperdesk.processes import count_cores
from paperdesk.research.pools import open_local_pool

type Variant = Literal["protocol", "causal"]
"""`protocol` follows the paper. `causal` uses only the data that was available on each day."""

VARIANTS: tuple[Variant, ...] = ("protocol", "causal")

# Yahoo's Brent is the NYMEX contract, which settles to the ICE contract that data files usually contain.
_EQUIVALENT_ROOTS = frozendict({"BZ": "B"})
_REPLAY_DAYS = 7


@dataclass(frozen=True)
class Study:
    data_directory: Path | None = None
    """Contains price files that replace the presets' sources."""
    is_full_size: bool = False
    progress: ProgressCallback = ignore_progress

    def run_tasks[Key: Hashable, Result](
        self, stage: str, tasks: Mapping[Key, Callable[[], Result]]
    ) -> dict[Key, Result]:
        """Run `tasks` in a process pool and return their results by key. The first failure is raised."""
        self.progress(stage, 0)
        with open_local_pool(min(count_cores(), len(tasks))) as pool:
            futures = {key: pool.submit_task(task) for key, task in tasks.items()}
            for completed_count, future in enumerate(as_completed(futures.values()), start=1):
                future.result()
                self.progress(stage, completed_count / len(tasks))
            return {key: future.result() for key, future in futures.items()}


def build_paper_config(paper: str, study: Study, *extra_funds: str) -> dict[str, Any]:
    """Return the paper's preset plus `extra_funds`, with file sources if the study has a data directory."""
    config = tomllib.loads(read_preset(paper))
    config["instruments"] |= {name: {"kind": "equity", "source": f"yahoo:{name}"} for name in extra_funds}
    if directory := study.data_directory:
        for instrument in config["instruments"].values():
            for leg in instrument.get("legs", [instrument]):
                leg.update(_find_file_source(leg, directory))
            # A reproduction has no configuration file in which to accept a front-month file's estimates.
            if "root" in instrument:
                instrument["allow_estimated"] = True
        if "cash_rate" in config:
            config["cash_rate"] = _find_file_source({"source": config["cash_rate"]}, directory)["source"]
    return config


def find_data_file(data_directory: Path, *file_names: str) -> Path:
    """Return the first of `file_names` that exists in `data_directory` or an immediate subdirectory."""
    if not data_directory.is_dir():
        raise InputError(f"--data {data_directory}: no such directory")
    for name in file_names:
        for directory in (data_directory, *sorted(data_directory.iterdir())):
            if (directory / name).is_file():
                return (directory / name).absolute()
    raise InputError(
        f"--data {data_directory}: no file named {' or '.join(file_names)} "
        "in this directory or its immediate subdirectories"
    )


def _find_file_source(leg: dict[str, Any], data_directory: Path) -> dict[str, str]:
    """Return the keys that point `leg` at a file, preferring individual contracts to Yahoo's front month."""
    roots = [root for root in (leg.get("root"), _EQUIVALENT_ROOTS.get(leg.get("root", ""))) if root]
    symbol = leg["source"].partition(":")[2]
    path = find_data_file(data_directory, *(f"{name}.csv" for name in (*roots, symbol)))
    return {"source": f"file:{path}"} | ({"root": path.stem} if path.stem in roots else {})


def load_market_data(config: dict[str, Any], last_day: Day, study: Study) -> MarketData:
    """Return all history through `last_day`, validated and stored as it would be for trading."""
    idle_config = load_config(config | {"books": {"idle": {"strategy": "fixed", "params": {"weights": {}}}}})
    options = ReplayOptions(last_day - _REPLAY_DAYS, last_day)
    with run_replay(idle_config, options, None, study.progress) as ledger:
        return read_market_data(ledger, idle_config.settings.get_products(), Span(MIN_DAY, last_day))
