"""The runs of an audit: one strategy's decisions, repeated under conditions that should not change them.

These functions run in the audit's own worker processes, which take the role of the strategy subprocess so
that they can replace the files that a strategy opens.
"""

import math
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paperdesk.engine.resolved_config import ResolvedConfig
from paperdesk.engine.strategy_process import UserStrategy
from paperdesk.errors import InputError
from paperdesk.ledger.bars import scale_bars
from paperdesk.ledger.configs import read_settings
from paperdesk.ledger.database import Ledger
from paperdesk.market.bars import Bars, round_output
from paperdesk.market.calendar import MIN_DAY, Day, Span
from paperdesk.market.data import MarketData, Panel
from paperdesk.market.targets import KEEP, Keep, Target
from paperdesk.portfolio.file_access import record_file_reads
from paperdesk.portfolio.loading import get_strategy_path
from paperdesk.portfolio.runner import BookStrategy, Decision, DecisionRequest, Evaluator
from paperdesk.portfolio.user_strategy import LoadedStrategy
from paperdesk.portfolio.view import ViewData
from paperdesk.research.dated_files import FileTruncator, truncate_opened_files
from paperdesk.research.replays import JobResults, PriceData, create_lookup_bus, replay_config
from paperdesk.signals.walk_forward import get_next_refit_day

_ALTERED_DAY_COUNT = 45
_ALTERED_VOLATILITY = 0.02


class RecordedDecision(NamedTuple):
    """The comparable part of a decision. The default is a hold."""

    weights: dict[str, float | Target | Keep] | None = None
    notes: str = "{}"
    failure: str = ""


RecordedDecisions = dict[Day, RecordedDecision]


class AuditMode(IntEnum):
    """Each mode includes the lower ones, so the lowest that changes a decision identifies the cause."""

    TRUNCATED_VIEW = 1
    RESTART = 2
    TRUNCATED_FILES = 3


class Difference(NamedTuple):
    day: Day
    expected: RecordedDecision
    actual: RecordedDecision


@dataclass(frozen=True)
class AuditTask:
    """A configuration of one book and its candidates, and the inputs to replay it in another process."""

    config: ResolvedConfig
    book: str
    prices: PriceData
    job_results: JobResults
    device: str


@dataclass
class DailyCheckResult:
    decisions: RecordedDecisions
    difference: tuple[AuditMode, Difference] | None
    truncated_files: set[Path]
    untruncated_files: set[Path]
    """The data files that the strategy read in full."""


@dataclass
class _DecisionRecorder:
    """Observes the day loop, and records the input and the result of each decision of `book`."""

    book: str
    inputs: dict[Day, tuple[ViewData, DecisionRequest]] = field(default_factory=dict)
    decisions: RecordedDecisions = field(default_factory=dict)
    _strategies: dict[str, LoadedStrategy | None] = field(default_factory=dict)

    def create_evaluator(self, book_strategy: BookStrategy, view_data: ViewData) -> Evaluator:
        if book_strategy.book not in self._strategies:
            self._strategies[book_strategy.book] = _load_user_strategy(book_strategy)
        evaluate = _create_evaluator(book_strategy, self._strategies[book_strategy.book], view_data)

        def record_decision(request: DecisionRequest) -> Decision:
            day = int(view_data.panel.days[request.row])
            decision = evaluate(request)
            self.inputs[day] = view_data, request
            if (recorded_decision := _convert_decision(decision, view_data)) != RecordedDecision():
                self.decisions[day] = recorded_decision
            return decision

        return record_decision if book_strategy.book == self.book else evaluate


def find_first_difference(
    expected: RecordedDecisions, actual: RecordedDecisions, last_day: Day
) -> Difference | None:
    for day in sorted(expected | actual):
        pair = Difference(day, expected.get(day, RecordedDecision()), actual.get(day, RecordedDecision()))
        if day <= last_day and pair.expected != pair.actual:
            return pair
    return None


def replay_decisions(task: AuditTask) -> RecordedDecisions:
    return _record_replay(task).decisions


def replay_altered_prices(task: AuditTask, last_unaltered_day: Day) -> RecordedDecisions:
    """Replay with random prices after `last_unaltered_day`, which tests the models too."""
    # Continuing past the next refit would fit models on the altered prices, and detect nothing more.
    last_day_before_refit = get_next_refit_day(last_unaltered_day) - 1
    end = min(task.prices.end, last_unaltered_day + _ALTERED_DAY_COUNT, last_day_before_refit)
    days = range(last_unaltered_day + 1, end + 1)
    random = np.random.default_rng(0)
    with Ledger.deserialize(task.prices.database) as ledger:
        settings = read_settings(ledger)
        with ledger.begin_transaction():
            # Each pair has its own factors, since equal ones could cancel in a converted price.
            for names in ([*settings.instruments], *([pair] for pair in settings.fx)):
                factors = np.exp(random.normal(0, _ALTERED_VOLATILITY, len(days)).cumsum())
                scale_bars(ledger, names, dict(zip(days, factors.tolist(), strict=True)))
        prices = replace(task.prices, end=end, database=ledger.serialize())
    return replay_decisions(replace(task, prices=prices))


def check_each_day(task: AuditTask) -> DailyCheckResult:
    """Replay, and then repeat each decision as a live desk would make it right after a restart."""
    recorder = _record_replay(task)
    book_strategy = task.config.get_book_strategy(task.book)
    strategy_paths = [path] if (path := get_strategy_path(book_strategy.setting)) else []
    files_read: set[Path] = set()
    with truncate_opened_files() as truncator, record_file_reads(strategy_paths, files_read):
        repeat = partial(_repeat_decisions, book_strategy, recorder, truncator)
        difference = repeat(AuditMode.TRUNCATED_FILES, task.prices.end)
    untruncated_files = {path for path in files_read if not truncator.is_copy(path) and path.suffix != ".py"}
    result = DailyCheckResult(recorder.decisions, None, truncator.truncated_files, untruncated_files)
    if difference:
        result.difference = AuditMode.TRUNCATED_FILES, difference
        for mode in (AuditMode.TRUNCATED_VIEW, AuditMode.RESTART):
            if lower_mode_difference := repeat(mode, difference.day):
                result.difference = mode, lower_mode_difference
                break
    return result


def _record_replay(task: AuditTask) -> _DecisionRecorder:
    recorder = _DecisionRecorder(task.book)
    bus = create_lookup_bus(task.job_results, task.device)
    with replay_config(task.config, task.prices, bus, evaluator_factory=recorder.create_evaluator):
        return recorder


def _load_user_strategy(book_strategy: BookStrategy) -> LoadedStrategy | None:
    if not isinstance(strategy := book_strategy.strategy, UserStrategy):
        return None
    return LoadedStrategy(strategy.request.definition, book_strategy.trading_parameters, book_strategy.book)


def _create_evaluator(
    book_strategy: BookStrategy, user_strategy: LoadedStrategy | None, view_data: ViewData
) -> Evaluator:
    if user_strategy:
        return partial(user_strategy.evaluate_request, view_data)
    return book_strategy.create_evaluator(view_data)


def _convert_decision(decision: Decision, view_data: ViewData) -> RecordedDecision:
    weights: dict[str, float | Target | Keep] | None = None
    if decision.weights is not None:
        values = round_output(decision.weights).tolist()
        weights = {
            name: KEEP if math.isnan(weight) else (decision.conditions or {}).get(index, weight)
            for index, (name, weight) in enumerate(zip(view_data.panel.names, values, strict=True))
        }
    return RecordedDecision(weights, decision.notes or "{}", decision.failure or "")


def _repeat_decisions(
    book_strategy: BookStrategy,
    recorder: _DecisionRecorder,
    truncator: FileTruncator,
    mode: AuditMode,
    last_day: Day,
) -> Difference | None:
    """Send each recorded request again in `mode`, and return the first decision that differs."""
    user_strategy = None
    for day, (view_data, request) in recorder.inputs.items():
        if day > last_day:
            break
        truncator.last_day = day
        expected = recorder.decisions.get(day, RecordedDecision())
        try:
            if user_strategy is None or mode >= AuditMode.RESTART:
                user_strategy = _load_user_strategy(book_strategy)
        except InputError as error:
            return Difference(day, expected, RecordedDecision(failure=str(error)))
        evaluate = _create_evaluator(book_strategy, user_strategy, _truncate_view_data(view_data, day))
        if (actual := _convert_decision(evaluate(request), view_data)) != expected:
            return Difference(day, expected, actual)
    return None


def _truncate_view_data(view_data: ViewData, last_day: Day) -> ViewData:
    market = view_data.panel.build_market_data()
    truncated_market = MarketData(
        bars={name: _copy_bars(bars, last_day) for name, bars in market.bars.items()},
        missing_bars={},
        cash_rates=market.cash_rates,
        actions={
            name: [action for action in actions if action.day <= last_day]
            for name, actions in market.actions.items()
        },
        conversion_rates={
            name: _copy_bars(rates, last_day) for name, rates in market.conversion_rates.items()
        },
    )
    panel = Panel(truncated_market, view_data.panel.names, Span(MIN_DAY, last_day))
    policies = {
        key: [_copy_bars(output, last_day) for output in outputs]
        for key, outputs in view_data.policies.items()
    }
    return ViewData(panel, view_data.parameters, view_data.signals, policies)


def _copy_bars(bars: Bars, last_day: Day) -> Bars:
    """Return a copy through `last_day`. A slice would expose the later rows through its `base`."""
    stop = int(bars.days.searchsorted(last_day, side="right"))
    return Bars(
        bars.days[:stop].copy(), {name: values[:stop].copy() for name, values in bars.columns.items()}
    )
