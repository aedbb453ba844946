"""Checking a book's strategy for look-ahead, non-determinism and hidden state."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Literal

from paperdesk.config.loading import Config
from paperdesk.engine.resolved_config import ResolvedConfig
from paperdesk.logs import ProgressCallback, ignore_progress
from paperdesk.market.calendar import Day, format_day, to_date
from paperdesk.processes import count_cores
from paperdesk.research import probes
from paperdesk.research.grid import expand_grid
from paperdesk.research.pools import Pool, open_local_pool
from paperdesk.research.prefetch import ModelPrefetcher, compute_model_key
from paperdesk.research.probes import (
    AuditMode,
    AuditTask,
    DailyCheckResult,
    Difference,
    RecordedDecision,
    RecordedDecisions,
)
from paperdesk.research.replays import PriceData, fetch_prices

Fault = Literal["look-ahead", "non-determinism", "hidden state", "failure", "unchecked"]

_REPEAT_COUNT = 3
# A smaller file cannot hold a price history.
_MAX_UNCHECKED_FILE_BYTES = 1000


@dataclass(frozen=True)
class Verdict:
    book: str
    fault: Fault | None
    """None if the book passed."""
    date: date | None
    """The first day that differs."""
    detail: str
    uncut: tuple[Path, ...] = ()
    """The files that the strategy reads and that could not be truncated, so look-ahead in them is missed."""

    def __str__(self) -> str:
        date_suffix = f" on {self.date}" if self.date else ""
        notes = [
            f"  It reads {path}, which could not be truncated by date and is not checked."
            for path in self.uncut
        ]
        return "\n".join([f"{self.book}: {self.fault or 'passed'}{date_suffix}", f"  {self.detail}", *notes])


def audit_books(
    config: Config,
    start: Day | None,
    end: Day | None,
    books: Sequence[str],
    progress: ProgressCallback = ignore_progress,
) -> list[Verdict]:
    # A book's candidates are audited too, since it inherits their faults.
    configs = {
        book: point.config.select_books([book])
        for point in expand_grid(config, {}, books)
        for book in point.config.settings.books
    }
    prices = fetch_prices(config, list(configs.values()), start, end, progress)
    configs = {book: book_config.replace_start(prices.start) for book, book_config in configs.items()}
    tasks = list(_build_tasks(configs, prices, config.settings.daemon.device, progress))
    verdicts: list[Verdict] = []
    with ExitStack() as stack:
        # The hash seed is that of the strategy subprocess, so sets have the order that they have on a desk.
        main_pool, *repeat_pools = (
            stack.enter_context(open_local_pool(1, {"PYTHONHASHSEED": "0"})) for _ in range(_REPEAT_COUNT + 1)
        )
        for task in tasks:
            progress(f"Auditing {task.book}", len(verdicts) / len(tasks))
            verdicts.append(_audit_book(task, main_pool, repeat_pools))
    progress("Audited", 1)
    return verdicts


def _build_tasks(
    configs: dict[str, ResolvedConfig], prices: PriceData, device: str, progress: ProgressCallback
) -> Iterator[AuditTask]:
    """Fit the models once, so that every run gets the same weights, as it would from a ledger."""
    with open_local_pool(count_cores()) as pool:
        prefetcher = ModelPrefetcher(pool, device)
        for index, (book, config) in enumerate(configs.items()):
            progress(f"Fitting the models of {book}", index / len(configs))
            job_results = prefetcher.prefetch_results(config, prices) if compute_model_key(config) else {}
            yield AuditTask(config, book, prices, job_results, device)


def _audit_book(task: AuditTask, main_pool: Pool, repeat_pools: list[Pool]) -> Verdict:
    start, end = task.prices.start, task.prices.end
    daily_check = main_pool.submit_task(probes.check_each_day, task)
    repeated_runs = [pool.submit_task(probes.replay_decisions, task) for pool in repeat_pools]
    altered_runs = {}
    for index, pool in enumerate(repeat_pools, 1):
        last_unaltered_day = start + (end - start) * index // (len(repeat_pools) + 1)
        altered_runs[last_unaltered_day] = pool.submit_task(
            probes.replay_altered_prices, task, last_unaltered_day
        )
    result = daily_check.result()
    decisions = result.decisions
    untruncated_files = tuple(sorted(result.untruncated_files))

    def build_verdict(fault: Fault | None, day: Day | None, detail: str) -> Verdict:
        return Verdict(task.book, fault, None if day is None else to_date(day), detail, untruncated_files)

    for fault, difference, condition in _find_faults(result, repeated_runs, altered_runs, end):
        return build_verdict(fault, difference.day, _format_difference(difference, condition))
    if failed_days := [day for day, decision in decisions.items() if decision.failure]:
        return build_verdict("failure", min(failed_days), decisions[min(failed_days)].failure)
    if any(path.stat().st_size > _MAX_UNCHECKED_FILE_BYTES for path in untruncated_files):
        return build_verdict("unchecked", None, "It reads a file that may hold future data.")
    if not decisions:
        return build_verdict("unchecked", None, "It never set a target, so nothing could differ.")
    period = f"from {format_day(start)} to {format_day(end)}"
    return build_verdict(None, None, f"{len(decisions):,} decisions {period} were the same in every run.")


def _find_faults(
    result: DailyCheckResult,
    repeated_runs: list[Future[RecordedDecisions]],
    altered_runs: dict[Day, Future[RecordedDecisions]],
    end: Day,
) -> Iterator[tuple[Fault, Difference, str]]:
    """Yield non-determinism first, because it causes a difference in every other run too."""
    differences = [probes.find_first_difference(result.decisions, run.result(), end) for run in repeated_runs]
    if any(differences):
        earliest = min(filter(None, differences), key=lambda difference: difference.day)
        yield "non-determinism", earliest, "in another process"
    match result.difference:
        case AuditMode.TRUNCATED_VIEW, difference:
            yield "look-ahead", difference, "when the arrays behind its view end on that day"
        case AuditMode.RESTART, difference:
            yield "hidden state", difference, "after a restart, which preserves only view.state"
        case AuditMode.TRUNCATED_FILES, difference:
            paths = ", ".join(map(str, sorted(result.truncated_files)))
            yield "look-ahead", difference, f"without the later rows of {paths}"
    for last_day, run in altered_runs.items():
        if altered_difference := probes.find_first_difference(result.decisions, run.result(), last_day):
            yield "look-ahead", altered_difference, f"with other prices after {format_day(last_day)}"


def _format_difference(difference: Difference, condition: str) -> str:
    expected = _describe_decision(difference.expected, difference.actual)
    actual = _describe_decision(difference.actual, difference.expected)
    return f"In a replay it {expected}; {condition}, it {actual}."


def _describe_decision(decision: RecordedDecision, other: RecordedDecision) -> str:
    """Describe the part of `decision` that differs from `other`."""
    if decision.failure:
        return f"fails ({decision.failure})"
    if decision.weights == other.weights and not other.failure:
        return f"notes {decision.notes}"
    if decision.weights is None:
        return "holds"
    other_weights = other.weights or {}
    differing_names = (
        name for name, weight in decision.weights.items() if weight != other_weights.get(name, 0)
    )
    name = next(differing_names, next(iter(decision.weights)))
    if isinstance(target := decision.weights[name], float):
        return f"gives {name} {target:.6f}".rstrip("0").rstrip(".")
    return f"gives {name} {target}"
