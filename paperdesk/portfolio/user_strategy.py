"""Executing a user's strategy file so that each decision depends only on its view and its parameters.

This module executes user code, so only a subprocess may call it.
"""

import hashlib
import inspect
import json
import os
import sys
from collections.abc import Collection
from contextlib import suppress
from importlib import import_module
from importlib.abc import InspectLoader
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType

from msgspec import Struct

from paperdesk.config.base import format_unknown_name
from paperdesk.errors import InputError
from paperdesk.logs import log
from paperdesk.market.calendar import RebalancePeriod
from paperdesk.portfolio.file_access import is_user_path
from paperdesk.portfolio.loading import build_strategy, describe_exception, get_rebalance_rule
from paperdesk.portfolio.module_state import (
    ModuleSnapshot,
    UnrestorableStateError,
    compute_global_seed,
    seed_global_generators,
)
from paperdesk.portfolio.runner import Decision, DecisionRequest, evaluate_strategy
from paperdesk.portfolio.strategy import Strategy
from paperdesk.portfolio.view import TradingParameters, ViewData


class StrategyDefinition(Struct, frozen=True):
    """Everything that is needed to load a user's strategy."""

    setting: str
    """The book's `strategy` key, as `file.py:Class`."""
    source: str
    params: str
    """As JSON, since MessagePack limits integers to 64 bits."""


class StrategyDescription(Struct, frozen=True):
    """What the engine needs to know about a loaded strategy."""

    signals: list[str] = []
    rebalance_rule: int | RebalancePeriod = 1
    candidate_books: list[str] = []
    agent_specs: dict[str, str] = {}
    """The JSON of each agent's specification."""


_active_modules: dict[str, ModuleType] = {}
"""The user modules that are in `sys.modules`. Each loaded strategy has its own copies."""


class LoadedStrategy:
    """A strategy with its own copy of the user's modules. Raises `InputError` if it does not load."""

    def __init__(self, definition: StrategyDefinition, parameters: TradingParameters, book: str) -> None:
        self._definition = definition
        self._parameters = parameters
        self._book = book
        self._deferred_imports: list[str] = []
        """User modules that `decide` imports."""
        self._snapshot: ModuleSnapshot | None = None
        """None if the modules have to be executed again before the next decision."""
        self._has_warned = False
        self._load_modules()

    def describe_strategy(self) -> StrategyDescription:
        return self._description

    def evaluate_request(self, view_data: ViewData, request: DecisionRequest) -> Decision:
        """Call `decide` on the state that the modules had after loading, and restore that state."""
        try:
            if self._snapshot is None:
                self._load_modules()
        except InputError as error:
            return Decision(str(error))
        assert self._snapshot is not None
        if _active_modules != self._modules:
            _activate_modules(self._modules)
            self._known_module_names = set(sys.modules)

        self._snapshot.seed_generators(int(view_data.panel.days[request.row]))
        decision = evaluate_strategy(self._strategy, self._definition.setting, view_data, request)
        if len(sys.modules) != len(self._known_module_names) and self._detect_deferred_imports():
            # The snapshot has to include these modules as they are before any decision uses them.
            self._snapshot = None
            return self.evaluate_request(view_data, request)
        try:
            self._warn_about_changes(self._snapshot.restore_state())
        except UnrestorableStateError as error:
            self._snapshot = None
            return Decision(decision.failure or str(error))
        return decision

    def _load_modules(self) -> None:
        setting = self._definition.setting
        _activate_modules({})
        earlier_names = set(sys.modules)
        try:
            seed_global_generators(0)
            strategy_class = _load_strategy_class(setting, self._definition.source)
            self._strategy = build_strategy(
                strategy_class, setting, json.loads(self._definition.params), self._parameters, self._book
            )
            self._description = _describe_strategy(self._strategy, setting, self._parameters)
            global_seed = compute_global_seed()
            for name in self._deferred_imports:
                seed_global_generators(0)
                # `decide` repeats an import that fails, and reports it with its line.
                with suppress(Exception):
                    import_module(name)
        finally:
            self._modules = _find_user_modules(sys.modules.keys() - earlier_names)
            _active_modules.update(self._modules)
        self._snapshot = ModuleSnapshot(self._modules, global_seed)
        self._known_module_names = set(sys.modules)

    def _detect_deferred_imports(self) -> bool:
        """Return whether the last decision imported a user module for the first time."""
        modules = _find_user_modules(sys.modules.keys() - self._known_module_names)
        _active_modules.update(modules)
        self._known_module_names = set(sys.modules)
        new_names = sorted(modules.keys() - self._deferred_imports)
        self._deferred_imports += new_names
        return bool(new_names)

    def _warn_about_changes(self, changed_names: list[str]) -> None:
        if changed_names and not self._has_warned:
            self._has_warned = True
            log.warning(
                "module-level state is reset after each decision; keep values in view.state",
                strategy=self._definition.setting,
                variables=", ".join(sorted(set(changed_names))),
            )


def _activate_modules(modules: dict[str, ModuleType]) -> None:
    for name in _active_modules:
        sys.modules.pop(name, None)
    _active_modules.clear()
    _active_modules.update(modules)
    sys.modules.update(modules)


def _find_user_modules(names: Collection[str]) -> dict[str, ModuleType]:
    """Return those of the named modules that are Python source outside the installed packages."""
    modules = {}
    for name in sorted(names):
        spec = inspect.getattr_static(sys.modules[name], "__spec__", None)
        if not isinstance(spec, ModuleSpec):
            continue
        # A namespace package has directories and no file.
        paths = [spec.origin] if spec.origin else [*(spec.submodule_search_locations or ())]
        is_source = not spec.origin or spec.origin.endswith(".py")
        has_user_path = any(is_user_path(os.path.abspath(path)) for path in paths)  # noqa: PTH100
        if isinstance(spec.loader, _SourceLoader) or (is_source and has_user_path):
            modules[name] = sys.modules[name]
    return modules


def _describe_strategy(
    strategy: Strategy, setting: str, parameters: TradingParameters
) -> StrategyDescription:
    try:
        return StrategyDescription(
            [*strategy.signals],
            get_rebalance_rule(strategy, setting),
            [*map(str, strategy.get_candidate_books())],
            {name: spec.model_dump_json() for name, spec in strategy.get_agent_specs(parameters).items()},
        )
    except Exception as error:
        raise InputError(f"cannot load {setting}: {describe_exception(error, setting)}") from None


class _SourceLoader(InspectLoader):
    """Provides a strategy module's source to `linecache`, for tracebacks and warnings."""

    def __init__(self, source: str) -> None:
        self._source = source

    def get_source(self, fullname: str) -> str:
        return self._source


def _load_strategy_class(setting: str, source: str) -> type[Strategy]:
    path, _, class_name = setting.rpartition(":")
    module_name = f"paperdesk_strategy_{hashlib.sha256(source.encode()).hexdigest()[:12]}"
    module = module_from_spec(ModuleSpec(module_name, _SourceLoader(source)))
    # Annotations and dataclasses look their module up by name.
    sys.modules[module_name] = module
    try:
        exec(compile(source, path, "exec"), module.__dict__)
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot load {setting}: {describe_exception(error, setting)}") from None
    classes = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Strategy) and value is not Strategy
    }
    if class_name not in classes:
        raise InputError(f"{path}: {format_unknown_name('subclass of Strategy', class_name, classes)}")
    if inspect.isabstract(classes[class_name]):
        raise InputError(f"{setting} has no `decide` method")
    return classes[class_name]
