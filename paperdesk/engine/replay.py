"""Running historical days through the same pipeline as a live desk."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

from paperdesk.bus.factory import BusChoice, open_bus
from paperdesk.cache import Cache
from paperdesk.config.base import format_unknown_name
from paperdesk.config.history import merge_settings
from paperdesk.config.loading import Config
from paperdesk.engine.history import ConfigHistory
from paperdesk.engine.pipeline import Pipeline
from paperdesk.engine.resolved_config import ResolvedConfig
from paperdesk.errors import InputError
from paperdesk.ingest.commit import Ingestor
from paperdesk.ingest.estimates import check_estimated_history, check_stored_warm_up
from paperdesk.ingest.fetch import Fetcher
from paperdesk.ledger.alerts import log_alerts
from paperdesk.ledger.bars import has_bars_since
from paperdesk.ledger.configs import copy_configs, read_config_versions, store_config
from paperdesk.ledger.database import LEDGER_FILE_NAME, Ledger
from paperdesk.ledger.inputs import copy_inputs, delete_fits
from paperdesk.logs import ProgressCallback, ignore_progress
from paperdesk.market.calendar import MIN_DAY, Day, Span, format_day, to_day, wall_clock
from paperdesk.processes import lock_directory
from paperdesk.serialization import replace_atomically
from paperdesk.signals.registry import MODEL_OUTPUTS

_DEFAULT_DAY_COUNT = 1826  # five years


@dataclass(frozen=True)
class ReplayOptions:
    start: Day | None = None
    end: Day | None = None
    books: Sequence[str] = ()
    """The books to run. Empty means all."""
    span: int | None = None
    """The maximum number of days per span."""
    bus: BusChoice = "local"
    from_state: Path | None = None
    """A state directory whose ledger supplies the configuration, inputs and fits instead of the sources."""


class _ReplayInputs(NamedTuple):
    config: ResolvedConfig
    last_day: Day
    store: Callable[[Ledger], None]
    """Stores the configuration and the inputs in a new ledger, inside the caller's transaction."""


@contextmanager
def run_replay(
    config: Config,
    options: ReplayOptions,
    state_directory: Path | None,
    progress: ProgressCallback = ignore_progress,
) -> Iterator[Ledger]:
    """Run a replay and yield its ledger, which is deleted on exit if `state_directory` is None."""
    with ExitStack() as stack:
        if options.from_state:
            source = stack.enter_context(Ledger.open_readonly(options.from_state))
            inputs = _read_ledger_inputs(source, options)
            ledger = stack.enter_context(_create_ledger(state_directory))
        else:
            resolved_config = ResolvedConfig.from_config(config)
            if options.books:
                resolved_config = resolved_config.select_books(options.books, keeps_benchmarks=True)
            # Before fetching, so that an unusable directory is reported without a download.
            ledger = stack.enter_context(_create_ledger(state_directory))
            inputs = _fetch_inputs(resolved_config, config, options, progress)
        with ledger.begin_transaction():
            ledger.initialize_schema("replay")
            inputs.store(ledger)
        if not has_bars_since(ledger, inputs.config.start):
            first_date, last_date = format_day(inputs.config.start), format_day(inputs.last_day)
            raise InputError(f"there are no bars from {first_date} to {last_date}")

        cache, daemon_settings = Cache.open_default(), config.settings.daemon
        bus_namespace = state_directory or Path(uuid4().hex)
        with open_bus(options.bus, daemon_settings, config.redis_url, bus_namespace, cache) as bus:
            pipeline = Pipeline(
                inputs.config,
                ledger,
                bus,
                cache,
                # The source ledger kept its positions after a failed decision, so its replay must too.
                stop_on_strategy_failure=options.from_state is None,
                strategy_timeout_seconds=daemon_settings.strategy_seconds,
            )
            pipeline.process_days(inputs.last_day, options.span, progress)
        yield ledger


def _fetch_inputs(
    resolved_config: ResolvedConfig, config: Config, options: ReplayOptions, progress: ProgressCallback
) -> _ReplayInputs:
    now, settings = wall_clock(), resolved_config.settings
    fetch_result = Fetcher(settings, config.directory, frames=config.frames).fetch_bars(None, progress)
    ingestor = Ingestor(fetch_result, now, config.settings.daemon, settings.get_fetched_instruments())
    if ingestor.last_bar_day == MIN_DAY:
        raise InputError("no source has a finished bar yet")
    resolved_config = resolve_start(resolved_config, options, ingestor.last_bar_day)
    last_day = ingestor.get_last_complete_day(resolved_config.start, options.end)
    check_estimated_history(settings, fetch_result.feeds, Span(resolved_config.start, last_day))

    def store_inputs(ledger: Ledger) -> None:
        store_config(ledger, MIN_DAY + 1, resolved_config.to_json(), now)
        log_alerts(ingestor.store_days(ledger, resolved_config.start, last_day))

    return _ReplayInputs(resolved_config, last_day, store_inputs)


def _read_ledger_inputs(source: Ledger, options: ReplayOptions) -> _ReplayInputs:
    last_processed_day = source.get_last_day("settled")
    if last_processed_day is None:
        raise InputError(f"the ledger in {options.from_state} has processed no day yet")
    last_day = last_processed_day if options.end is None else min(last_processed_day, options.end)
    versions = read_config_versions(source, last_day)
    for book in options.books:
        if book not in (known_books := merge_settings(versions).books):
            raise InputError(format_unknown_name("book", book, known_books))

    def apply_options(body: str) -> ResolvedConfig:
        config = ResolvedConfig.from_json(body)
        if options.books:
            books = [book for book in options.books if book in config.settings.books]
            config = config.select_books(books, keeps_benchmarks=True)
        return resolve_start(config, options, last_processed_day)

    if options.start is not None:
        warm_up_span = Span(options.start, min(ConfigHistory(versions).start - 1, last_day))
        check_stored_warm_up(apply_options(versions[-1].body).settings, source, warm_up_span)

    def store_inputs(ledger: Ledger) -> None:
        bodies = [version.body for version in versions]
        if options.books or options.start is not None:
            bodies = [apply_options(body).to_json() for body in bodies]
        copy_configs(source, ledger, bodies)
        copy_inputs(source, ledger, last_day)
        # Without the other books, a signal may warm up later, and must not use a fit of older settings.
        for model in MODEL_OUTPUTS:
            if options.books and ConfigHistory(versions).get_model_change_day(model) > MIN_DAY:
                delete_fits(ledger, model)

    return _ReplayInputs(apply_options(versions[-1].body), last_day, store_inputs)


def resolve_start(config: ResolvedConfig, options: ReplayOptions, last_bar_day: Day) -> ResolvedConfig:
    """The start is `options.start`, or else the configured one, or else five years before the end."""
    last_day = last_bar_day if options.end is None else min(last_bar_day, options.end)
    default_day = to_day(config.settings.start) if config.settings.start else last_day - _DEFAULT_DAY_COUNT
    start_day = default_day if options.start is None else options.start
    if start_day > last_day:
        limit = "the last bar" if last_day == last_bar_day else "the end"
        raise InputError(f"the start, {format_day(start_day)}, is after {limit}, {format_day(last_day)}")
    return config.replace_start(start_day)


@contextmanager
def _create_ledger(state_directory: Path | None) -> Iterator[Ledger]:
    """Write to a temporary name and rename it on success, so that a failed replay leaves no ledger."""
    if state_directory is None:
        with Ledger.create_empty(None) as ledger:
            yield ledger
        return
    with lock_directory(state_directory):
        if existing_ledger := Ledger.open_if_exists(state_directory):
            with existing_ledger:
                contents = "a live desk" if existing_ledger.kind == "live" else "an earlier replay"
            raise InputError(f"{state_directory} holds {contents}; give the replay a new directory")
        with (
            replace_atomically(state_directory / LEDGER_FILE_NAME) as temporary_path,
            Ledger.create_empty(temporary_path) as ledger,
            ledger.disable_durability(),
        ):
            yield ledger
