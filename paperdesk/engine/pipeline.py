"""Processing stored inputs one span at a time: signals, agent policies, day loops, and one commit."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from paperdesk.bus.jobs import Bus, BusError, WorkerError
from paperdesk.cache import Cache
from paperdesk.config.history import merge_settings
from paperdesk.engine.alerts import collect_span_alerts, format_strategy_failure
from paperdesk.engine.book import BookStage
from paperdesk.engine.history import ConfigHistory
from paperdesk.engine.models import ModelRunner
from paperdesk.engine.resolved_config import ResolvedConfig
from paperdesk.engine.signals import SignalStage, join_signals
from paperdesk.engine.strategy_process import create_evaluator
from paperdesk.errors import PaperdeskError
from paperdesk.ledger.alerts import emit_alerts, log_alerts
from paperdesk.ledger.configs import read_config_versions
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.inputs import read_market_data, read_model_failure_boundaries
from paperdesk.ledger.results import SpanResults, commit_results
from paperdesk.logs import DetailCallback, ProgressCallback, ignore_progress, log
from paperdesk.market.alerts import Alert
from paperdesk.market.bars import Bars
from paperdesk.market.calendar import MIN_DAY, Clock, Day, Span, format_day, format_timestamp, wall_clock
from paperdesk.market.contracts import Product
from paperdesk.market.data import MarketData
from paperdesk.market.results import BookResults, ModelRun
from paperdesk.portfolio.runner import EvaluatorFactory
from paperdesk.processes import raise_if_stop_requested
from paperdesk.signals.registry import MODEL_OUTPUTS
from paperdesk.signals.walk_forward import get_next_refit_day
from paperdesk.versions import get_release_id

_MAX_ATTEMPTS = 7


@dataclass
class _ConfigContext:
    """The stages of one configuration version, and the committed market data that they continue from."""

    history: ConfigHistory
    products: dict[str, Product | None]
    signal_stage: SignalStage
    book_stage: BookStage
    market: MarketData | None = None
    """None until a span has been committed under this version, in this process."""

    @property
    def first_day(self) -> Day:
        return self.history.versions[-1].first_day


class Pipeline:
    """Follows the configuration versions that the ledger has when the pipeline is created."""

    def __init__(
        self,
        config: ResolvedConfig | None,
        ledger: Ledger,
        bus: Bus,
        cache: Cache,
        clock: Clock = wall_clock,
        *,
        may_fit: bool = True,
        stop_on_strategy_failure: bool = False,
        strategy_timeout_seconds: float | None = None,
        evaluator_factory: EvaluatorFactory | None = None,
        runs_books: bool = True,
        on_commit: Callable[[], None] | None = None,
    ) -> None:
        """`config` is the ledger's last version, if the caller has already resolved it.

        `evaluator_factory` replaces the default way to call strategies, so that a caller can observe
        decisions. Without `runs_books`, only the models run.
        """
        self._config = config
        self._ledger = ledger
        self._clock = clock
        self._stop_on_strategy_failure = stop_on_strategy_failure
        self._create_evaluator = evaluator_factory or partial(create_evaluator, strategy_timeout_seconds)
        self._runs_books = runs_books
        self._on_commit = on_commit
        self._model_runner = ModelRunner(ledger, bus, cache, may_fit)
        self._history = ConfigHistory(read_config_versions(ledger))
        self._context: _ConfigContext | None = None

    def process_days(
        self,
        last_day: Day,
        max_span_days: int | None = None,
        progress: ProgressCallback = ignore_progress,
        first_live_day: Day | None = None,
    ) -> None:
        """Process stored days through `last_day`. Days before `first_live_day` are labelled caught up."""
        last_processed_day, start_day = self._ledger.get_last_day("settled"), self._history.start
        first_day = (
            self._resolve_config(MIN_DAY).first_day if last_processed_day is None else last_processed_day + 1
        )
        boundaries = {start_day, *(version.first_day for version in self._history.versions)}
        boundaries |= read_model_failure_boundaries(self._ledger)
        for span in _split_into_spans(Span(first_day, last_day), boundaries, start_day, max_span_days):
            raise_if_stop_requested()
            activity = f"{'Warming up' if span.last < start_day else 'Trading'} {format_day(span.first)}"
            fraction = (span.first - first_day) / (last_day - first_day + 1)
            report = partial(_report_progress, progress, activity, fraction)
            report("")
            self._process_span_with_retries(span, report, first_live_day)
        progress("Processed", 1)

    def _process_span_with_retries(
        self, span: Span, report: DetailCallback, first_live_day: Day | None
    ) -> None:
        """Results are stored only by the final commit, so a span can be rerun after a bus failure."""
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            try:
                return self._process_span(span, report, first_live_day)
            except BusError as error:
                if isinstance(error, WorkerError):
                    message = f"{error} at {format_timestamp(self._clock())}; its jobs are submitted again"
                    emit_alerts(self._ledger, [Alert(format_day(span.last), "", "", "dead-worker", message)])
                if attempt == _MAX_ATTEMPTS:
                    raise
                log.warning("retrying the span", reason=str(error), first=format_day(span.first))
                time.sleep(0.05 * 2**attempt)

    def _process_span(self, span: Span, report: DetailCallback, first_live_day: Day | None) -> None:
        context = self._get_context(span.first)
        earlier_market, warm_up_signals = self._read_earlier_market(context, span, report)
        market = earlier_market.concat_data(
            read_market_data(self._ledger, context.products, span, earlier_market)
        )
        signals = context.signal_stage.compute_signals(earlier_market, market, span, report)
        market = join_signals(earlier_market, market, signals)
        policies, agent_run = context.book_stage.compute_policies(self._model_runner, market, span, report)
        books = context.book_stage.run_books(market, span, policies) if self._runs_books else {}

        model_runs = [signals.run, agent_run]
        if self._stop_on_strategy_failure:
            _raise_first_failure(model_runs, books)
        now = format_timestamp(self._clock())
        days = [(date, label, now) for date, label in _label_days(books, first_live_day)]
        results = SpanResults(span, warm_up_signals, signals.signals, model_runs, books, days)
        alerts = collect_span_alerts(
            self._ledger, context.history, market, results, now, first_live_day is not None
        )
        new_alerts = commit_results(self._ledger, results, alerts, get_release_id())
        context.market = market

        log_alerts(new_alerts)
        _log_span(results)
        if self._on_commit:
            self._on_commit()

    def _resolve_config(self, day: Day) -> ResolvedConfig:
        version = self._history.truncate_at(day).versions[-1]
        if self._config and version == self._history.versions[-1]:
            return self._config
        # A live desk has to process the days of a strategy that no longer loads, to reach its replacement.
        return ResolvedConfig.from_json(version.body, is_lenient=self._ledger.kind == "live")

    def _get_context(self, day: Day) -> _ConfigContext:
        history = self._history.truncate_at(day)
        if self._context is None or self._context.first_day != history.versions[-1].first_day:
            config, model_runner = self._resolve_config(day), self._model_runner
            settings = config.settings
            change_days = {model: history.get_model_change_day(model) for model in MODEL_OUTPUTS}
            self._context = _ConfigContext(
                history,
                merge_settings(history.versions).get_fetched_products(),
                SignalStage(
                    config.get_signal_models(), settings.signals, settings.seed, change_days, model_runner
                ),
                BookStage(config, history, self._ledger, self._create_evaluator),
            )
        return self._context

    def _read_earlier_market(
        self, context: _ConfigContext, span: Span, report: DetailCallback
    ) -> tuple[MarketData, dict[str, Bars]]:
        """Return the market data before `span`, and its signals that `span` is the first to require."""
        if context.market is not None:
            return context.market, {}
        market = read_market_data(self._ledger, context.products, Span(MIN_DAY, span.first - 1))
        is_first_span = span.first == context.first_day or self._ledger.get_last_day("settled") is None
        change_day = span.first if is_first_span and context.first_day > MIN_DAY else None
        return context.signal_stage.restore_signals(market, self._ledger, change_day, report)


def _split_into_spans(
    days: Span, boundaries: set[Day], start_day: Day, max_span_days: int | None
) -> Iterator[Span]:
    """Begin a span at each refit day and boundary. `max_span_days` applies from `start_day` on."""
    first_day = days.first
    while first_day <= days.last:
        later_boundaries = (day for day in boundaries if day > first_day)
        stop_day = min(days.last + 1, get_next_refit_day(first_day), *later_boundaries)
        if max_span_days and first_day >= start_day:
            stop_day = min(stop_day, first_day + max_span_days)
        yield Span(first_day, stop_day - 1)
        first_day = stop_day


def _label_days(books: dict[str, BookResults], first_live_day: Day | None) -> Iterator[tuple[str, str]]:
    first_live_date = None if first_live_day is None else format_day(first_live_day)
    for date in sorted({row[0] for results in books.values() for row in results.statement.equity}):
        yield date, "live" if first_live_date and date >= first_live_date else "caught-up"


def _raise_first_failure(model_runs: list[ModelRun], books: dict[str, BookResults]) -> None:
    for run in model_runs:
        for failure in run.failures:
            raise PaperdeskError(f"the {failure.model} of {failure.subject} failed: {failure.reason}")
    for book, results in books.items():
        for date, reason in results.decisions.outcomes if results.decisions else ():
            if reason:
                raise PaperdeskError(format_strategy_failure(book, date, reason))


def _log_span(results: SpanResults) -> None:
    if not results.days:
        return
    statements = {book: book_results.statement for book, book_results in results.books.items()}
    equity = {book: statement.equity[-1][2] for book, statement in statements.items() if statement.equity}
    fill_count = sum(statement.fill_count for statement in statements.values())
    log.info("settled", date=results.days[-1][0], days=len(results.days), fills=fill_count, equity=equity)


def _report_progress(progress: ProgressCallback, activity: str, fraction: float, detail: str) -> None:
    progress(f"{activity} {detail}", fraction)
