"""The trading service of a live desk. Each cycle processes the days that have closed since the last one."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from paperdesk.bus.factory import BusChoice, open_bus, open_event_publisher
from paperdesk.bus.jobs import Bus
from paperdesk.cache import Cache
from paperdesk.config.history import merge_settings
from paperdesk.config.loading import Config, load_config
from paperdesk.config.settings import Settings
from paperdesk.daemon.clock_recovery import reschedule_future_changes
from paperdesk.daemon.config_changes import (
    keep_stored_risk_rules,
    list_config_changes,
    resolve_successor,
    store_config_change,
)
from paperdesk.daemon.held_changes import ChangeHold, list_losses
from paperdesk.daemon.live_sources import LiveSources, get_first_unstored_day, get_instrument_windows
from paperdesk.engine.history import ConfigHistory
from paperdesk.engine.pipeline import Pipeline
from paperdesk.engine.resolved_config import ResolvedConfig, read_strategy_sources
from paperdesk.errors import InputError
from paperdesk.ingest.commit import Ingestor
from paperdesk.ingest.estimates import check_estimated_history
from paperdesk.ingest.fetch import FetchResult, LiveContext
from paperdesk.ledger.alerts import emit_alerts, get_active_alerts, log_alerts
from paperdesk.ledger.commands import CommandRecord, read_commands, set_command_dates
from paperdesk.ledger.configs import read_config_versions, store_config
from paperdesk.ledger.database import LEDGER_FILE_NAME, Ledger
from paperdesk.ledger.file import FileGuard
from paperdesk.logs import ProgressCallback, ignore_progress
from paperdesk.market.alerts import CLEARED_SUFFIX, Alert
from paperdesk.market.calendar import (
    Clock,
    Day,
    Span,
    format_day,
    format_timestamp,
    to_day,
    wall_clock,
)
from paperdesk.processes import lock_directory

# The daemon reads its files when it wakes for a decision, so it detects an earlier edit slightly too late.
_EDIT_DETECTION_DELAY = timedelta(minutes=10)


@dataclass(frozen=True)
class NextCycle:
    """The first trading day whose inputs are not stored yet, and the time at which to fetch them."""

    day: Day
    due_time: datetime
    is_waiting_for_bars: bool = False
    """Whether `day` has closed, and the cycle would have stored it if its bars had been there."""


class CycleObserver:
    """Hooks that a `TradingService` calls on the trading thread. These defaults do nothing."""

    def on_ledger_available(self) -> None:
        """Called in every cycle before an existing ledger changes, and as soon as a new ledger exists."""

    def on_config_changed(self, config: Config) -> None:
        pass

    def on_cycle_started(self) -> None:
        pass

    def on_cycle_succeeded(self, next_cycle: NextCycle) -> None:
        pass

    def on_cycle_failed(self, error: Exception) -> None:
        pass


class _LoadedConfig(NamedTuple):
    config: Config
    resolved_config: ResolvedConfig
    detected_at: datetime
    """When the files were first read with this content."""


class _CommittedInputs(NamedTuple):
    ledger: Ledger
    ingestor: Ingestor
    last_day: Day


class TradingService:
    def __init__(
        self,
        config: Config,
        resolved_config: ResolvedConfig,
        state_directory: Path,
        ledger: Ledger | None,
        bus: Bus,
        clock: Clock,
        observer: CycleObserver | None = None,
        on_commit: Callable[[], None] | None = None,
    ) -> None:
        """`ledger` is None for a new desk. `on_commit` is called after each span's results are committed."""
        self.clock = clock
        self._state_directory = state_directory
        self._ledger = ledger
        self._file_guard = FileGuard(state_directory / LEDGER_FILE_NAME)
        self._change_hold = ChangeHold(state_directory)
        self._bus = bus
        self._observer = observer or CycleObserver()
        self._on_commit = on_commit
        self._start_day = resolved_config.start
        self._is_first_cycle = True
        self._loaded = _LoadedConfig(config, resolved_config, clock())
        """The latest files that loaded without error."""
        self._active_config = None if ledger else resolved_config
        """None until the first cycle has compared the files with an existing ledger's last version."""
        self._daemon_settings = config.settings.daemon
        settings = read_config_versions(ledger)[-1].settings if ledger else resolved_config.settings
        self._sources = self._create_sources(config, settings)
        self._pipeline: Pipeline | None = None

    @property
    def has_ledger(self) -> bool:
        return self._ledger is not None

    @property
    def retry_interval(self) -> timedelta:
        return timedelta(minutes=self._daemon_settings.retry_minutes)

    def run_cycle(self, until: Day | None = None, progress: ProgressCallback = ignore_progress) -> NextCycle:
        """Store and process every completed day, through `until` if given. A failed cycle can be repeated."""
        self.validate_end_day(until)
        with self._observe_cycle():
            # The time is read first: a bar that closes during a slow fetch was incomplete when it was sent.
            now = self.clock()
            self._reload_config(now, progress)
            fetch_result = self._sources.fetch_bars(self._ledger, progress)
            inputs = self._commit_inputs(fetch_result, now, until)
            self._process_days(inputs, until, progress)
            next_cycle = self._get_next_cycle(inputs, now, until)
        self._observer.on_cycle_succeeded(next_cycle)
        return next_cycle

    def validate_end_day(self, until: Day | None) -> None:
        if until is not None and until < self._start_day:
            raise InputError(
                f"--until {format_day(until)} is before the desk's start, {format_day(self._start_day)}"
            )

    def close(self) -> None:
        # Releasing the resolved configurations stops the subprocesses of users' strategies.
        self._pipeline = self._active_config = None
        del self._loaded
        if self._ledger:
            self._ledger.close()

    @contextmanager
    def _observe_cycle(self) -> Iterator[None]:
        if self._ledger:
            self._observer.on_ledger_available()
        self._observer.on_cycle_started()
        try:
            self._file_guard.check_file()
            yield
            self._file_guard.check_file()
        except Exception as error:
            self._observer.on_cycle_failed(error)
            raise

    def _reload_config(self, now: datetime, progress: ProgressCallback) -> None:
        """Apply a changed configuration or strategy file.

        An invalid change raises in the first cycle, when the user is present. In a later cycle it becomes an
        alert, and the previous configuration stays active.
        """
        is_first_cycle, self._is_first_cycle = self._is_first_cycle, False
        if self._ledger is None:
            return
        timestamp = format_timestamp(now)
        try:
            if not is_first_cycle:
                self._load_changed_files(self._ledger, now)
            if self._loaded.resolved_config is not self._active_config:
                self._activate_loaded_config(self._ledger, now, progress)
        except Exception as error:
            # Whatever the files contain, the books continue under the previous configuration.
            if is_first_cycle:
                raise
            kind = "config-refused"
            message = (
                f"the change detected at {timestamp} is refused, "
                f"and the previous configuration stays active: {error}"
            )
        else:
            kind = "config-refused" + CLEARED_SUFFIX
            message = f"the configuration is valid again at {timestamp}"
        emit_alerts(self._ledger, [Alert(now.date().isoformat(), "", "", kind, message)])

    def _commit_inputs(self, fetch_result: FetchResult, now: datetime, until: Day | None) -> _CommittedInputs:
        """Store the completed days' inputs and the dates of new commands in one transaction."""
        commands = read_commands(self._ledger) if self._ledger else []
        ingestor = self._create_ingestor(fetch_result, now, commands)
        first_day = get_first_unstored_day(fetch_result)
        last_day = max(ingestor.get_last_complete_day(self._start_day, until), first_day - 1)
        if self._ledger is None and last_day < first_day:
            raise InputError(f"no source has a finished bar yet at {format_timestamp(now)}")
        if self._ledger is None:
            settings = self._loaded.resolved_config.settings
            check_estimated_history(settings, fetch_result.feeds, Span(self._start_day, last_day))

        ledger = self._ledger or Ledger.create_empty(self._state_directory / LEDGER_FILE_NAME)
        with ledger.begin_transaction():
            if self._ledger is None:
                ledger.initialize_schema("live")
                store_config(ledger, first_day, self._loaded.resolved_config.to_json(), now)
            set_command_dates(ledger, _get_command_days(commands, ingestor, first_day))
            # A clock that is behind the stored days cannot tell which dates are in the future.
            if ingestor.last_closed_day >= first_day - 1:
                target_day = ingestor.get_first_decision_day(now - _EDIT_DETECTION_DELAY)
                if reschedule_future_changes(ledger, ingestor.get_first_decision_day(now), target_day):
                    self._pipeline = None
                    ingestor = self._create_ingestor(fetch_result, now, commands)
                    last_day = max(ingestor.get_last_complete_day(self._start_day, until), first_day - 1)
            new_alerts = []
            if last_day >= first_day:
                new_alerts += ingestor.store_days(ledger, self._start_day, last_day)
            new_alerts += ingestor.store_waiting_alerts(ledger, self._start_day, last_day, until)
        log_alerts(new_alerts)
        if self._ledger is None:
            self._ledger = ledger
            # The dashboard starts now, because a new desk's warm-up can take minutes.
            self._observer.on_ledger_available()
        return _CommittedInputs(ledger, ingestor, last_day)

    def _process_days(self, inputs: _CommittedInputs, until: Day | None, progress: ProgressCallback) -> None:
        """Compute signals, run each book's day loop and commit the results, for all unprocessed days."""
        if self._pipeline is None:
            self._pipeline = Pipeline(
                self._active_config,
                inputs.ledger,
                self._bus,
                Cache.open_default(),
                self.clock,
                strategy_timeout_seconds=self._daemon_settings.strategy_seconds,
                on_commit=self._on_commit,
            )
        last_day = inputs.last_day if until is None else min(inputs.last_day, until)
        first_live_day = inputs.ingestor.get_first_live_day()
        self._pipeline.process_days(last_day, progress=progress, first_live_day=first_live_day)

    def _get_next_cycle(self, inputs: _CommittedInputs, now: datetime, until: Day | None) -> NextCycle:
        day = inputs.ingestor.get_next_trading_day(inputs.last_day)
        ready_time = inputs.ingestor.get_next_ready_time(inputs.last_day)
        if ready_time > now:
            return NextCycle(day, ready_time)
        return NextCycle(day, self.clock() + self.retry_interval, until is None or day <= until)

    def _load_changed_files(self, ledger: Ledger, now: datetime) -> None:
        previous_config, previous_resolved_config, _ = self._loaded
        config = load_config(previous_config.file) if previous_config.file else previous_config
        config = keep_stored_risk_rules(config, ledger)
        if (
            config.settings != previous_config.settings
            or config.has_unterminated_number != previous_config.has_unterminated_number
            or read_strategy_sources(config) != previous_resolved_config.sources
        ):
            self._loaded = _LoadedConfig(
                config, resolve_successor(ResolvedConfig.from_config(config), ledger), now
            )

    def _activate_loaded_config(self, ledger: Ledger, now: datetime, progress: ProgressCallback) -> None:
        config, resolved_config, detected_at = self._loaded
        sources = self._create_sources(config, resolved_config.settings)
        stored_version = read_config_versions(ledger)[-1]
        if changed_keys := list_config_changes(resolved_config, stored_version):
            losses = list_losses(config, resolved_config, stored_version)
            if losses and not self._sources.is_invalid_source_removed(ledger, resolved_config.settings):
                first_read_at = self._change_hold.confirm_change(ledger, resolved_config, losses, now)
                if first_read_at is None:
                    return
                detected_at = first_read_at
            sources.validate_new_sources(ledger)
            # The sources' trading hours determine the first decision after the change.
            ingestor = Ingestor(sources.fetch_bars(ledger, progress), now, self._daemon_settings)
            first_day = ingestor.get_first_decision_day(detected_at - _EDIT_DETECTION_DELAY)
            store_config_change(ledger, resolved_config, changed_keys, first_day, detected_at)
        self._change_hold.release_change(ledger, now)
        self._observer.on_config_changed(config)
        self._active_config = resolved_config
        self._daemon_settings = config.settings.daemon
        self._sources = sources
        self._pipeline = None

    def _create_sources(self, config: Config, settings: Settings) -> LiveSources:
        desk_key = str(self._state_directory.resolve())
        return LiveSources(settings, config, LiveContext(desk_key, self.clock, config.settings.daemon))

    def _create_ingestor(
        self, fetch_result: FetchResult, now: datetime, commands: list[CommandRecord]
    ) -> Ingestor:
        if self._ledger is None:
            instruments = self._loaded.resolved_config.settings.get_fetched_instruments()
            return Ingestor(fetch_result, now, self._daemon_settings, instruments)
        history = ConfigHistory(read_config_versions(self._ledger))
        instruments = merge_settings(history.versions).get_fetched_instruments()
        windows = get_instrument_windows(self._ledger, history, get_first_unstored_day(fetch_result))
        corrections = [record.command for record in commands if record.command.is_correction]
        stale_names = [alert.instrument for alert in get_active_alerts(self._ledger) if alert.kind == "stale"]
        return Ingestor(
            fetch_result,
            now,
            self._daemon_settings,
            instruments,
            windows,
            corrections,
            stale_names=stale_names,
        )


def _get_command_days(commands: list[CommandRecord], ingestor: Ingestor, first_day: Day) -> dict[int, Day]:
    """Return the effective day of each command that has none yet, by command number."""
    # A correction states a past price, so it applies from its bar's day unless that day is already stored.
    return {
        record.number: max(to_day(record.command.bar), first_day)
        if record.command.bar
        else ingestor.get_first_decision_day(record.recorded_at)
        for record in commands
        if record.effective_date is None
    }


@contextmanager
def open_service(
    config: Config,
    state_directory: Path,
    clock: Clock = wall_clock,
    bus: BusChoice = "auto",
    observer: CycleObserver | None = None,
) -> Iterator[TradingService]:
    """Lock `state_directory` and open the bus, the ledger and the publisher of the `events` stream.

    Nothing is written to the directory until the settings are valid and every source has responded.
    """
    resolved_config = ResolvedConfig.from_config(config)
    with ExitStack() as stack:
        stack.enter_context(lock_directory(state_directory))
        # Opened read-only, so that a refused configuration leaves a ledger of an older format unmigrated.
        if ledger := Ledger.open_if_exists(state_directory):
            with ledger:
                ledger.check_integrity()
                if ledger.kind != "live":
                    raise InputError(f"{state_directory} holds a replay; pass another --state to `run`")
                config = keep_stored_risk_rules(config, ledger)
                resolved_config = resolve_successor(ResolvedConfig.from_config(config), ledger)
        elif resolved_config.settings.start is None:
            resolved_config = resolved_config.replace_start(to_day(clock().date()))
        job_bus = stack.enter_context(
            open_bus(bus, config.settings.daemon, config.redis_url, state_directory, Cache.open_default())
        )
        ledger = Ledger.open_if_exists(state_directory, write=True)
        # The publisher only reads, so it starts after an older ledger has been migrated.
        publish_events = stack.enter_context(open_event_publisher(job_bus, state_directory))
        service = TradingService(
            config, resolved_config, state_directory, ledger, job_bus, clock, observer, publish_events
        )
        yield stack.enter_context(closing(service))
