"""Running a grid of trials. Prices are fetched once, each model is fitted once, and results are reused."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from paperdesk.config.loading import Config
from paperdesk.engine.resolved_config import ResolvedConfig
from paperdesk.errors import InputError
from paperdesk.logs import ProgressCallback, ignore_progress, log
from paperdesk.market.calendar import Day, Span
from paperdesk.processes import count_cores
from paperdesk.research.grid import Grid, GridPoint, describe_point, expand_grid, format_value
from paperdesk.research.pools import Pool, open_dask_pool, open_local_pool
from paperdesk.research.prefetch import ModelPrefetcher, compute_model_key
from paperdesk.research.ranking import METRIC_NAMES, Ranking, rank_trials
from paperdesk.research.replays import JobResults, PriceData, fetch_prices
from paperdesk.research.trials import DATABASE_FILE_NAME, TrialResult, open_trial_store, run_trial
from paperdesk.serialization import write_atomically
from paperdesk.versions import compute_digest, get_software_hash

DEFAULT_DIRECTORY_NAME = "paperdesk-sweep"
RESULTS_FILE_NAME = "results.csv"

_MAX_WORKERS = 256
_MAX_PREFETCH_THREADS = 16
# These settings of an instrument do not affect its prices.
_TRADING_SETTINGS = frozenset({"lot", "fee_bps", "slippage_bps", "borrow_rate"})


@dataclass(frozen=True)
class SweepOptions:
    start: Day | None = None
    end: Day | None = None
    books: Sequence[str] = ()
    workers: int | None = None
    dask: str | None = None


@dataclass(frozen=True)
class SweepResult:
    days: Span
    ranking: Ranking
    failures: list[str]
    reused_trial_count: int
    """The number of trials that were already stored."""
    fit_count: int
    """The number of fits that were not in the cache."""


@dataclass(frozen=True)
class _Trial:
    key: str
    point: GridPoint
    config_json: str
    prices: PriceData
    model_key: str | None
    """Equal for trials that require the same fits and predictions."""


def run_sweep(
    config: Config,
    grid: Grid,
    output_directory: Path,
    options: SweepOptions,
    progress: ProgressCallback = ignore_progress,
) -> SweepResult:
    if options.workers is not None and (options.dask or not 1 <= options.workers <= _MAX_WORKERS):
        raise InputError(
            f"give either a number of local workers, from 1 to {_MAX_WORKERS}, or a Dask address"
        )
    results_path = output_directory / RESULTS_FILE_NAME
    if results_path.exists() and not (output_directory / DATABASE_FILE_NAME).exists():
        raise InputError(f"{results_path} is not from a sweep; choose another directory")
    trials = _build_trials(config, expand_grid(config, grid, options.books), options, progress)
    failures: dict[str, str] = {}
    fit_count = 0
    with open_trial_store(output_directory) as store:
        results = {trial.key: result for trial in trials if (result := store.find_result(trial.key))}
        pending_trials = [trial for trial in trials if trial.key not in results]
        if pending_trials:
            progress(f"Trials {len(results)}/{len(trials)}", len(results) / len(trials))
            with _open_pool(options, pending_trials) as pool:
                prefetcher = ModelPrefetcher(pool, config.settings.daemon.device)
                for trial, outcome in _run_trials(pending_trials, pool, prefetcher):
                    description = describe_point(trial.point.book, trial.point.choices)
                    if isinstance(outcome, str):
                        failures[trial.key] = f"{description}: {outcome}"
                    else:
                        store.store_result(trial.key, trial.config_json, outcome)
                        results[trial.key] = outcome
                    finished_count = len(results) + len(failures)
                    log.info("trial finished", trial=description, finished=finished_count, total=len(trials))
                    progress(f"Trials {finished_count}/{len(trials)}", finished_count / len(trials))
                fit_count = prefetcher.fit_count
        point_results = [(trial.point, results[trial.key]) for trial in trials if trial.key in results]
        ranking = rank_trials(point_results, store.read_sharpes())
        write_atomically(results_path, _format_results(ranking, list(grid)).encode())
    days = Span(trials[0].prices.start, trials[0].prices.end)
    messages = [failures[trial.key] for trial in trials if trial.key in failures]
    return SweepResult(days, ranking, messages, len(trials) - len(pending_trials), fit_count)


def _open_pool(options: SweepOptions, trials: list[_Trial]) -> AbstractContextManager[Pool]:
    if options.dask:
        return open_dask_pool(options.dask)
    # Fits can use every core even if there are few trials.
    has_models = any(trial.model_key for trial in trials)
    default_size = count_cores() if has_models else min(count_cores(), len(trials))
    return open_local_pool(options.workers or default_size)


def _build_trials(
    config: Config, points: list[GridPoint], options: SweepOptions, progress: ProgressCallback
) -> list[_Trial]:
    """Return the distinct trials, all over the same days."""
    groups = _assign_fetch_groups([point.config for point in points])
    start, end = options.start, options.end
    prices = {}
    for group in dict.fromkeys(groups):
        configs = [
            point.config for point, point_group in zip(points, groups, strict=True) if point_group == group
        ]
        prices[group] = fetch_prices(config, configs, start, end, progress)
        start, end = prices[group].start, prices[group].end
    assert start is not None and end is not None
    prices = {group: replace(group_prices, end=end) for group, group_prices in prices.items()}

    hash_prices = cache(lambda group, instruments: prices[group].compute_hash(instruments))
    trials: dict[str, _Trial] = {}
    for point, group in zip(points, groups, strict=True):
        trial_config = point.config.replace_start(start)
        config_json = trial_config.to_json()
        price_hash = hash_prices(group, tuple(trial_config.settings.instruments))
        if model_key := compute_model_key(trial_config):
            model_key = price_hash + model_key
        key = compute_digest(f"{get_software_hash()} {price_hash} {config_json}".encode())
        trial = _Trial(key, replace(point, config=trial_config), config_json, prices[group], model_key)
        trials.setdefault(key, trial)
    return list(trials.values())


def _assign_fetch_groups(configs: list[ResolvedConfig]) -> list[int]:
    """Return a group index for each configuration. Within a group, no name has two definitions."""
    groups: list[dict[tuple[str, str], Any]] = []
    group_indices = []
    for settings in (config.settings for config in configs):
        definitions: dict[tuple[str, str], Any] = {
            ("cash_rate", ""): isinstance(settings.cash_rate, str) and settings.cash_rate,
            ("fx", ""): settings.fx,
        }
        definitions |= {("currency", name): book.currency for name, book in settings.books.items()}
        definitions |= {("root", name): root for name, root in settings.roots.items()}
        definitions |= {
            ("instrument", name): instrument.model_dump(exclude={*_TRADING_SETTINGS})
            for name, instrument in settings.instruments.items()
        }
        compatible = (
            index for index, group in enumerate(groups) if definitions | group == group | definitions
        )
        if (group_index := next(compatible, len(groups))) == len(groups):
            groups.append({})
        groups[group_index] |= definitions
        group_indices.append(group_index)
    return group_indices


def _run_trials(
    trials: list[_Trial], pool: Pool, prefetcher: ModelPrefetcher
) -> Iterator[tuple[_Trial, TrialResult | str]]:
    """Yield each trial when it finishes. Trials with the same models start after one shared prefetch."""
    groups = defaultdict(list)
    for trial in trials:
        groups[trial.model_key].append(trial)
    share_prices = cache(pool.share_argument)
    finished: SimpleQueue[tuple[_Trial, Future[Any]]] = SimpleQueue()

    def submit_trials(group: list[_Trial], job_results: JobResults) -> None:
        shared_results = pool.share_argument(job_results)
        for trial in group:
            arguments = trial.config_json, trial.point.book, share_prices(trial.prices), shared_results
            enqueue_when_done(trial, pool.submit_task(run_trial, *arguments, prefetcher.device))

    def prefetch_and_submit(group: list[_Trial]) -> None:
        submit_trials(group, prefetcher.prefetch_results(group[0].point.config, group[0].prices))

    def enqueue_when_done(trial: _Trial, future: Future[Any]) -> None:
        future.add_done_callback(lambda _: finished.put((trial, future)))

    threads = ThreadPoolExecutor(min(pool.size, _MAX_PREFETCH_THREADS))
    try:
        submit_trials(groups.pop(None, []), {})
        for group in groups.values():
            enqueue_when_done(group[0], threads.submit(prefetch_and_submit, group))
        for _ in range(len(groups) + len(trials)):
            trial, future = finished.get()
            # A prefetch returns None, and is awaited only to propagate its exception.
            if (outcome := future.result()) is not None:
                yield trial, outcome
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _format_results(ranking: Ranking, keys: list[str]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["rank", "book", *keys, *METRIC_NAMES, "deflated_sharpe"])
    for rank, trial in enumerate(ranking.trials, 1):
        choices = trial.point.choices
        values = [format_value(choices[key]) if key in choices else "" for key in keys]
        writer.writerow([rank, trial.point.book, *values, *trial.metrics.values()])
    return text.getvalue()
