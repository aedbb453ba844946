"""The day loop of one book, and the stage that runs it for every book of a configuration."""

from dataclasses import replace
from functools import partial

import numpy as np
from msgspec import structs

from paperdesk.config.history import merge_settings
from paperdesk.config.settings import RiskSettings
from paperdesk.engine.history import MAX_DAY, ConfigHistory
from paperdesk.engine.models import ModelRequest, ModelRunner
from paperdesk.engine.resolved_config import ResolvedConfig
from paperdesk.execution.actions import StoredQuantityReader
from paperdesk.execution.broker import Broker, BrokerSettings
from paperdesk.execution.state import encode_state, restore_state
from paperdesk.ledger.commands import get_halt_commands, get_transfers, read_commands
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.inputs import read_contradicted_closes, read_failures
from paperdesk.ledger.results import read_closing_quantity, read_last_target, read_state
from paperdesk.logs import DetailCallback
from paperdesk.market.bars import Bars
from paperdesk.market.calendar import Day, Span
from paperdesk.market.data import MarketData
from paperdesk.market.fx import convert_market
from paperdesk.market.results import BookResults, Decisions, ModelRun
from paperdesk.portfolio.runner import EvaluatorFactory, Policies, StrategyRunner
from paperdesk.portfolio.view import get_candidate_key
from paperdesk.risk.halts import HaltCommands
from paperdesk.risk.manager import RiskManager


def run_book(
    strategy_runner: StrategyRunner | None,
    broker_settings: BrokerSettings,
    risk_settings: RiskSettings,
    market: MarketData,
    span: Span,
    account_state: str | None = None,
    halt_commands: HaltCommands = (),
    read_stored_quantity: StoredQuantityReader = lambda instrument, day: 0.0,
) -> BookResults:
    """Run a book's trading days in order. A removed book has no `strategy_runner`, and only sells."""
    broker = Broker(broker_settings, market, span, read_stored_quantity)
    risk_manager = RiskManager(risk_settings, broker, halt_commands)
    account, instruments = broker.account, broker_settings.instruments
    reporter = broker.reporter
    state_fields = {**risk_manager.state_fields, "fills": (reporter, "unreported_fills")}
    if account_state:
        restore_state(account_state, instruments, account, state_fields)
        risk_manager.clear_removed_targets()

    for day in broker.trading_days:
        broker.open_day(day)
        targets = strategy_runner.get_targets(day, reporter) if strategy_runner else None
        instruction = risk_manager.apply_limits(day, targets)
        broker.close_day(day, instruction, targets)

    reads_account = strategy_runner and strategy_runner.reads_account
    reporter.unreported_fills = reporter.list_unreported_fills() if reads_account else []
    statement = broker.build_statement()
    return BookResults(
        decisions=strategy_runner.build_decisions() if strategy_runner else None,
        statement=statement,
        account_state=encode_state(instruments, account, state_fields),
        is_halted=risk_manager.is_halted,
        exposures=dict(zip(instruments, (account.exposures / account.money_scale).tolist(), strict=True)),
        open_orders=reporter.list_open_orders() if broker.trading_days else None,
    )


def prepare_book_market(market: MarketData, settings: BrokerSettings, day: Day) -> MarketData:
    """Return `market` in the book's currency. With commissions, bars gain `trade_cost` as of `day`."""
    stored = {name: market.currencies[name] for name in settings.instruments if name in market.currencies}
    market = convert_market(market, {**settings.currencies, **stored}, settings.currency, settings.fx_pairs)
    costs = settings.get_fee_schedule(day).costs
    if not costs.has_commissions:
        return market
    order_value = max(settings.opening_cash / len(settings.instruments), 1e-8)
    histories = dict(market.bars)
    for index, name in enumerate(settings.instruments):
        bars = histories[name]
        rates = bars.columns.get("rate", 1.0)
        unit_values = bars.columns.get("notional", bars["close"]) * rates
        trade_costs = costs.estimate_rates(index, unit_values, rates, order_value)
        histories[name] = bars.assign_columns({"trade_cost": trade_costs})
    return structs.replace(market, bars=histories)


class BookStage:
    """Runs the books of the last configuration in `history`, and those that earlier versions had."""

    def __init__(
        self,
        config: ResolvedConfig,
        history: ConfigHistory,
        ledger: Ledger,
        create_evaluator: EvaluatorFactory,
    ) -> None:
        self._seed = config.settings.seed
        self._start_day = history.start
        self._ledger = ledger
        self._create_evaluator = create_evaluator
        self._book_settings = merge_settings(history.versions).books
        self._broker_settings = {book: history.build_broker_settings(book) for book in self._book_settings}
        self._strategies = {
            book: config.get_book_strategy(book, history.get_rebalance_origin(book))
            for book in config.settings.books
        }
        self._strategy_start_days = {book: history.get_strategy_start_day(book) for book in self._strategies}
        self._agent_change_days = {book: history.get_agent_change_day(book) for book in self._strategies}

    def compute_policies(
        self, model_runner: ModelRunner, market: MarketData, span: Span, report: DetailCallback
    ) -> tuple[dict[str, Policies], ModelRun]:
        """Run every book's agents on the workers. A policy depends on no account, so a span is one batch."""
        requests = []
        for book, book_strategy in self._strategies.items():
            parameters = book_strategy.trading_parameters
            book_market = prepare_book_market(market, self._broker_settings[book], span.first)
            histories = {name: book_market.bars[name] for name in parameters.instruments}
            if span.first >= self._start_day and len(market.get_trading_days(parameters.instruments, span)):
                requests += [
                    ModelRequest(
                        agent, book, spec.model_dump_json(), histories, self._agent_change_days[book]
                    )
                    for agent, spec in book_strategy.strategy.get_agent_specs(parameters).items()
                ]
        outputs, run = model_runner.run_models(requests, span, self._seed, report)
        policies: dict[str, Policies] = {book: {} for book in self._strategies}
        for request, output in zip(requests, outputs, strict=True):
            if output:
                policies[request.subject][request.model] = output
        return policies, run

    def run_books(
        self, market: MarketData, span: Span, policies: dict[str, Policies]
    ) -> dict[str, BookResults]:
        commands, results = read_commands(self._ledger), dict[str, BookResults]()
        trading_span = Span(max(span.first, self._start_day), span.last)
        # A candidate book has no candidates of its own, so it is enough to run the followers last.
        for book in sorted(self._book_settings, key=lambda book: bool(self._get_candidate_books(book))):
            state, strategy_runner = read_state(self._ledger, book), None
            book_market = prepare_book_market(market, self._broker_settings[book], span.first)
            if book in self._strategies:
                is_restarting = span.first == self._strategy_start_days[book]
                strategy_runner = StrategyRunner(
                    self._strategies[book],
                    book_market,
                    span,
                    policies[book] | self._collect_candidate_targets(book, span, results),
                    None if is_restarting else state.strategy,
                    read_failures(self._ledger, "", book, span),
                    self._create_evaluator,
                )
            results[book] = run_book(
                strategy_runner,
                self._get_broker_settings(book, get_transfers(commands, book)),
                self._book_settings[book].risk,
                book_market,
                trading_span,
                state.account,
                get_halt_commands(commands, book),
                partial(read_closing_quantity, self._ledger, book),
            )
        return {book: results[book] for book in self._book_settings}

    def _get_broker_settings(self, book: str, transfers: list[tuple[Day, float]]) -> BrokerSettings:
        """A removed instrument whose last close a withheld bar contradicts is sold only on a later bar."""
        settings = self._broker_settings[book]
        deadlines = {
            name: MAX_DAY if (name, "") in read_contradicted_closes(self._ledger, deadline) else deadline
            for name, deadline in settings.removal_deadlines.items()
        }
        funding = settings.funding._replace(transfers=transfers)
        return replace(settings, removal_deadlines=deadlines, funding=funding)

    def _get_candidate_books(self, book: str) -> list[str]:
        return [*self._strategies[book].strategy.get_candidate_books()] if book in self._strategies else []

    def _collect_candidate_targets(self, book: str, span: Span, results: dict[str, BookResults]) -> Policies:
        """Return each candidate's targets on the instruments of `book`, from its last one before `span`."""
        instruments, policies = self._strategies[book].trading_parameters.instruments, {}
        for candidate in self._get_candidate_books(book):
            decisions = results[candidate].decisions
            assert isinstance(decisions, Decisions), "a candidate is a book of the same configuration"
            earlier_days = Span(self._strategy_start_days[candidate], span.first - 1)
            targets = read_last_target(self._ledger, candidate, earlier_days)
            for day, row in zip(decisions.days.tolist(), decisions.weights.tolist(), strict=True):
                targets[day] = dict(zip(decisions.instruments, row, strict=True))
            weights = [[target.get(name, 0.0) for name in instruments] for target in targets.values()]
            days = np.array([*targets], dtype=np.int64)
            policies[get_candidate_key(candidate)] = [Bars(days, {"policy": np.array(weights)})]
        return policies
