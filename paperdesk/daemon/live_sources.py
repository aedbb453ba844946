"""The sources of a live desk, which include those of the instruments that it has just removed."""

from contextlib import suppress
from dataclasses import replace

from paperdesk.config.history import merge_settings
from paperdesk.config.loading import Config
from paperdesk.config.settings import Settings
from paperdesk.engine.history import ConfigHistory
from paperdesk.errors import InputError, PaperdeskError
from paperdesk.ingest.fetch import Fetcher, FetchResult, LiveContext
from paperdesk.ledger.configs import read_config_versions
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.inputs import read_contradicted_closes
from paperdesk.logs import ProgressCallback, ignore_progress, log
from paperdesk.market.calendar import MIN_DAY, Day, Span


class LiveSources:
    """The sources of the latest configuration, and of removed instruments that a book may still hold."""

    def __init__(self, settings: Settings, config: Config, live: LiveContext) -> None:
        self._settings = settings
        self._config = config
        self._fetcher = Fetcher(settings, config.directory, live, config.frames)

    def fetch_bars(self, ledger: Ledger | None, progress: ProgressCallback) -> FetchResult:
        result = self._fetcher.fetch_bars(ledger, progress)
        if ledger is None:
            return result
        history = ConfigHistory(read_config_versions(ledger))
        first_day = get_first_unstored_day(result)
        merged_settings = merge_settings(history.versions)
        # A source is often removed because it has stopped working, so its failure does not fail the cycle.
        for name in get_instrument_windows(ledger, history, first_day).keys() - result.feeds.keys():
            try:
                removed = self._fetch_subset(ledger, merged_settings, [name], include_rates=False)
            except PaperdeskError as error:
                log.info("skipping a removed instrument", instrument=name, reason=str(error))
            else:
                result = replace(
                    result,
                    feeds=result.feeds | removed.feeds,
                    recent=result.recent | removed.recent,
                    pairs=result.pairs | removed.pairs,
                )
        if not isinstance(self._settings.cash_rate, str):
            # The days before a change to a constant rate still use the previous source of rates.
            effective_settings = history.truncate_at(first_day).versions[-1].settings
            with suppress(PaperdeskError):
                series = self._fetch_subset(ledger, effective_settings, [], include_rates=True).series
                result = replace(result, series=series | result.series)
        return result

    def is_invalid_source_removed(self, ledger: Ledger, new_settings: Settings) -> bool:
        """Return whether `new_settings` drops an instrument whose file or symbol no longer exists.

        Such a removal is deliberate, and holding it back would fail every cycle.
        """
        kept_names = new_settings.get_fetched_instruments()
        names = [name for name in self._settings.get_fetched_instruments() if name not in kept_names]
        try:
            self._fetch_subset(ledger, self._settings, names, include_rates=False)
        except PaperdeskError as error:
            return isinstance(error, InputError)
        return False

    def validate_new_sources(self, ledger: Ledger) -> None:
        """Raise unless every source that differs from the stored ones responds, with no grace period."""
        stored_settings = read_config_versions(ledger)[-1].settings
        names = [
            name
            for name in self._settings.get_fetched_instruments()
            if _get_source_settings(self._settings, name) != _get_source_settings(stored_settings, name)
        ]
        has_new_rates = self._settings.cash_rate != stored_settings.cash_rate
        self._fetch_subset(ledger, self._settings, names, include_rates=has_new_rates)

    def _fetch_subset(
        self, ledger: Ledger, settings: Settings, names: list[str], *, include_rates: bool
    ) -> FetchResult:
        overrides = {
            "instruments": {name: settings.instruments[name] for name in names if name not in settings.fx},
            "fx": {name: settings.fx[name] for name in names if name in settings.fx},
            "books": {},
            "cash_rate": settings.cash_rate if include_rates else 0.0,
        }
        subset_settings = settings.model_copy(update=overrides)
        fetcher = Fetcher(subset_settings, self._config.directory, frames=self._config.frames)
        return fetcher.fetch_bars(ledger, ignore_progress)


def _get_source_settings(settings: Settings, name: str) -> object:
    if pair := settings.fx.get(name):
        return pair.source, pair.read
    instrument = settings.instruments.get(name)
    return instrument and (instrument.source, instrument.prices, instrument.read, instrument.legs)


def get_instrument_windows(ledger: Ledger, history: ConfigHistory, first_day: Day) -> dict[str, Span]:
    withheld_names = {
        name for name, contract in read_contradicted_closes(ledger, first_day - 1) if not contract
    }
    return history.get_instrument_windows(first_day, withheld_names)


def get_first_unstored_day(fetch_result: FetchResult) -> Day:
    return (fetch_result.last_input_day or MIN_DAY) + 1
