"""Calling a book's strategy on each rebalance day, and collecting its decisions."""

import json
import math
import re
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np

from paperdesk.config.base import format_unknown_name
from paperdesk.market.bars import Bars, Floats, round_output
from paperdesk.market.calendar import MIN_DAY, Day, Span, format_days
from paperdesk.market.data import MarketData, Panel
from paperdesk.market.results import Decisions
from paperdesk.market.targets import KEEP, AccountSnapshot, StrategyTargets, Target, validate_target
from paperdesk.portfolio.agents.spec import AgentSpec
from paperdesk.portfolio.loading import BUILT_IN_STRATEGIES, describe_exception
from paperdesk.portfolio.schedule import RebalanceSchedule
from paperdesk.portfolio.strategy import Strategy
from paperdesk.portfolio.view import TradingParameters, View, ViewData

MAX_WEIGHT = 1000
_MAX_JSON_DEPTH = 100

_SURROGATE = re.compile("[\\ud800-\\udfff]")

Policies = dict[str, list[Bars]]
"""The outputs of a book's agents, and the targets of its candidate books."""


class DecisionRequest(msgspec.Struct, frozen=True, tag=True):
    """The inputs of one call of `decide`, apart from the market data of the span."""

    row: int
    """The row of the decision day in the view data."""
    state: str
    """The JSON of `view.state`."""
    account: AccountSnapshot | None = None


class Decision(NamedTuple):
    """The result of one call of `decide`. A failed decision has only `failure`."""

    failure: str | None
    weights: np.ndarray | None = None
    """NaN stands for `KEEP`."""
    notes: str = ""
    state: str = ""
    conditions: dict[int, Target] | None = None
    has_kept_instruments: bool = False


Evaluator = Callable[[DecisionRequest], Decision]


class StrategyRequirements(Protocol):
    """What the engine reads from a `Strategy`, or from the description of one in a subprocess."""

    @property
    def signals(self) -> Sequence[str]: ...

    def get_agent_specs(self, parameters: TradingParameters, /) -> Mapping[str, AgentSpec]: ...

    def get_candidate_books(self) -> Sequence[str]: ...


@dataclass(frozen=True)
class BookStrategy:
    """A strategy with the settings of the book that runs it."""

    book: str
    setting: str
    """The book's `strategy` key."""
    strategy: StrategyRequirements
    trading_parameters: TradingParameters
    schedule: RebalanceSchedule

    def create_evaluator(self, view_data: ViewData) -> Evaluator:
        """Return an evaluator that calls a built-in strategy in this process."""
        assert isinstance(self.strategy, Strategy), "a user's strategy runs only in its subprocess"
        return partial(evaluate_strategy, self.strategy, self.setting, view_data)


EvaluatorFactory = Callable[[BookStrategy, ViewData], Evaluator]


class AccountReader(Protocol):
    def build_snapshot(self) -> AccountSnapshot: ...

    def mark_reported(self) -> None: ...

    def get_ordered_weights(self) -> Floats: ...


class StrategyRunner:
    """Runs one strategy over one span. A failed decision is a hold, and leaves `view.state` unchanged."""

    def __init__(
        self,
        book_strategy: BookStrategy,
        market: MarketData,
        span: Span,
        policies: Policies,
        state: str | None,
        stored_failures: Mapping[Day, str],
        create_evaluator: EvaluatorFactory,
    ) -> None:
        """`stored_failures` has the reasons of the ledger's failed decisions, which are not rerun."""
        parameters = book_strategy.trading_parameters
        panel = Panel(market, parameters.instruments, Span(MIN_DAY, span.last))
        rows = book_strategy.schedule.select_rows(panel, market)
        rows = rows[panel.days[rows] >= span.first]
        self._instruments = parameters.instruments
        self._rows_by_day = dict(zip(panel.days[rows].tolist(), rows.tolist(), strict=True))
        self._evaluate = create_evaluator(
            book_strategy, ViewData(panel, parameters, book_strategy.strategy.signals, policies)
        )
        strategy = book_strategy.strategy
        self.reads_account = not isinstance(strategy, Strategy) or strategy.reads_account
        self._state = state or "{}"
        self._stored_failures = stored_failures
        self._targets: dict[Day, Floats] = {}
        self._notes: dict[Day, str] = {}
        self._failures: dict[Day, str | None] = {}

    def get_targets(self, day: Day, account: AccountReader) -> StrategyTargets | None:
        """Return the targets, or None if `day` is no rebalance day or the strategy holds or fails."""
        if (row := self._rows_by_day.get(day)) is None:
            return None
        if day in self._stored_failures:
            decision = Decision(self._stored_failures[day])
        else:
            snapshot = account.build_snapshot() if self.reads_account else None
            decision = self._evaluate(DecisionRequest(row, self._state, snapshot))
        if not decision.failure:
            account.mark_reported()
        self._state = decision.state or self._state
        self._failures[day] = decision.failure
        if decision.notes:
            self._notes[day] = decision.notes
        if decision.weights is None:
            return None
        weights, is_kept = round_output(decision.weights), None
        if decision.has_kept_instruments:
            is_kept = np.isnan(weights)
            weights = np.where(is_kept, account.get_ordered_weights()[: len(weights)], weights)
        self._targets[day] = weights if is_kept is None else round_output(weights)
        return StrategyTargets(weights, is_kept, decision.conditions)

    def build_decisions(self) -> Decisions:
        weights = np.array([*self._targets.values()]).reshape(len(self._targets), len(self._instruments))
        return Decisions(
            instruments=self._instruments,
            days=np.array([*self._targets], dtype=np.int64),
            weights=weights,
            notes=_pair_with_dates(self._notes),
            state=self._state,
            outcomes=_pair_with_dates(self._failures),
        )


def _pair_with_dates[T](values: dict[Day, T]) -> list[tuple[str, T]]:
    return list(zip(format_days(np.array([*values], dtype=np.int64)), values.values(), strict=True))


def evaluate_strategy(
    strategy: Strategy, setting: str, view_data: ViewData, request: DecisionRequest
) -> Decision:
    """Call `decide` in this process. An exception or an invalid result gives a failed decision."""
    is_built_in = setting in BUILT_IN_STRATEGIES
    # The state passes through JSON on every decision, so that a restart cannot change it. msgspec is much
    # faster than json, but would turn a user's NaN into None and a date into a string.
    state = msgspec.json.decode(request.state) if is_built_in else json.loads(request.state)
    view = View(view_data, request.row, state, request.account)
    try:
        # A restart would lose whatever a user's strategy stores on itself, so every decision gets a copy.
        targets = (strategy if is_built_in else strategy.model_copy(deep=True)).decide(view)
        decision = Decision(None) if targets is None else _validate_targets(targets, view_data, request.row)
        return decision._replace(
            notes=_encode_json(view.notes) if view.notes else "",
            state=_encode_built_in_state(view.state) if is_built_in else _encode_json(view.state),
        )
    except (Exception, SystemExit) as error:
        return Decision(describe_exception(error, setting))


def _validate_targets(targets: Mapping[str, Any], view_data: ViewData, row: int) -> Decision:
    """Return the result of `decide` in the order of the book's instruments."""
    if not hasattr(targets, "items"):
        raise TypeError(f"decide returned a {type(targets).__name__}, not a dict of weights or None")
    indices = view_data.instrument_indices
    targets = targets if type(targets) is dict else dict(targets.items())
    if not targets.keys() <= indices.keys():
        name = next(name for name in targets if name not in indices)
        raise ValueError(format_unknown_name("instrument", str(name), indices))
    # Plain weights are the usual result. Anything else raises TypeError here, and is examined below.
    with suppress(TypeError):
        return Decision(None, _validate_weights(targets, indices))

    panel, conditions, plain_targets = view_data.panel, {}, {}
    for name, target in targets.items():
        index = indices[name]
        if isinstance(target, Target):
            is_future = "notional" in panel.bars[index].columns
            conditions[index] = validate_target(name, target, panel["close"][row, index], is_future)
        if target is not KEEP:
            plain_targets[name] = conditions[index].weight if index in conditions else target
    weights = _validate_weights(plain_targets, indices)
    kept_indices = [indices[name] for name in targets if name not in plain_targets]
    weights[kept_indices] = np.nan
    return Decision(None, weights, conditions=conditions, has_kept_instruments=bool(kept_indices))


def _validate_weights(targets: Mapping[str, float], instrument_indices: dict[str, int]) -> Floats:
    values = [*map(targets.get, instrument_indices, repeat(0.0))]
    # Unlike NumPy, `array` rejects a string that looks like a number.
    weights = array("d", values)
    # The Euclidean norm is fast to compute and bounds every weight.
    if not math.hypot(*values) <= MAX_WEIGHT:
        for name, weight in targets.items():
            if not abs(weight) <= MAX_WEIGHT:
                raise ValueError(f"the weight of {name} is {weight}")
    return np.frombuffer(weights)


def _convert_numpy_value(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"view.state and view.notes hold JSON, and a {type(value).__name__} is not JSON")


def _encode_json(value: object) -> str:
    if not value:
        return "{}"
    text = json.dumps(value, default=_convert_numpy_value, separators=(",", ":"))
    # The daemon decodes this text, where a `RecursionError` would stop every book.
    if text.count("[") + text.count("{") > _MAX_JSON_DEPTH and _is_nested_deeper(value, _MAX_JSON_DEPTH):
        raise ValueError(f"view.state or view.notes is nested more than {_MAX_JSON_DEPTH} levels deep")
    # JSON can escape a lone surrogate, but SQLite and UTF-8 output reject the decoded text.
    if "\\ud" in text and (match := _SURROGATE.search(json.dumps(json.loads(text), ensure_ascii=False))):
        raise ValueError(f"view.state and view.notes hold Unicode text, and {match[0]!r} is a lone surrogate")
    return text


def _is_nested_deeper(value: object, depth: int) -> bool:
    if not isinstance(value, dict | list | tuple):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_nested_deeper(item, depth - 1) for item in items)


def _encode_built_in_state(value: object) -> str:
    return msgspec.json.encode(value, enc_hook=_convert_numpy_value).decode()
