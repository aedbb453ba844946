"""Storing the inputs of the days that are complete."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from paperdesk.adapters.base import Feed
from paperdesk.config.corrections import Correction
from paperdesk.config.instruments import InstrumentSettings
from paperdesk.errors import InputError
from paperdesk.ingest.batches import build_input_batch, build_suspect_batch
from paperdesk.ingest.calendars import commit_next_sessions, commit_upcoming_sessions
from paperdesk.ingest.corrections import format_ambiguity, merge_corrections
from paperdesk.ingest.lags import find_lagged_bar, ignore_skipped_bars, move_lagged_bar
from paperdesk.ingest.outages import build_source_alert
from paperdesk.ingest.rates import build_rate_alerts, check_rates_for_replay, validate_rates
from paperdesk.ingest.schedule import Schedule
from paperdesk.ingest.validation import (
    ValidatedBars,
    carry_close_forward,
    get_split_risk,
    list_ambiguities,
    select_blocking_ambiguities,
    validate_bars,
)
from paperdesk.ledger import inputs
from paperdesk.ledger.alerts import store_alerts
from paperdesk.ledger.calendars import store_price_day
from paperdesk.ledger.commands import Command
from paperdesk.ledger.currencies import store_currency
from paperdesk.ledger.database import Ledger
from paperdesk.ledger.sources import store_bar_sources, store_exchange_limits
from paperdesk.market.alerts import Alert
from paperdesk.market.bars import Bars
from paperdesk.market.calendar import MIN_DAY, Day, Span


@dataclass(frozen=True)
class Ingestor(Schedule):
    """Validates one fetch result, and stores the days that are complete at the time `now`."""

    instruments: Mapping[str, InstrumentSettings] = frozendict()
    windows: Mapping[str, Span] | None = None
    """The span in which each instrument is configured. None means all instruments on all days."""
    corrections: Sequence[Command] = ()
    _validation_cache: dict[tuple[str, Day], ValidatedBars] = field(default_factory=dict, init=False)

    def get_last_complete_day(self, start: Day, until: Day | None) -> Day:
        """Return the last day on which each bar is present, a confirmed gap, or past its grace period."""
        spans = self._get_traded_spans(start)
        suspect_days = {name: self._find_pending_suspect_day(name, days) for name, days in spans.items()}
        return self.find_last_storable_day(spans, suspect_days, until)

    def store_days(self, ledger: Ledger, start: Day, through: Day) -> list[Alert]:
        """Store the inputs up to `through` and return the new alerts. Call inside a transaction.

        For a replay, raise `InputError` if a bar or a cash rate up to `through` is ambiguous.
        """
        rates, rate_alerts = self._select_rates(ledger, start, Span(self._first_unstored_day, through))
        if ledger.kind == "replay":
            self._check_ambiguities(start, through)
        contradicted_closes = inputs.read_contradicted_closes(ledger, self._first_unstored_day - 1)
        batches = {}
        for name, days in self._get_traded_spans(start).items():
            added_day = self.windows[name].first if self.windows else MIN_DAY
            if added_day <= through:
                feed = self.fetch_result.feeds[name]
                recent = self.fetch_result.recent[name]
                # An instrument that is new to the ledger is stored with its whole history.
                first_day = (
                    MIN_DAY
                    if added_day >= self._first_unstored_day and not recent.bars
                    else self._first_unstored_day
                )
                span = Span(first_day, min(through, days.last))
                if feed.currency:
                    store_currency(ledger, name, first_day, feed.currency)
                validated = self._get_validated_bars(name, days)
                if (name, "") in contradicted_closes:
                    feed, validated = _add_corrected_close(feed, validated, recent.bars, span)
                lagged_bar = find_lagged_bar(feed, recent, span)
                batches[name] = batch = build_input_batch(
                    name,
                    feed,
                    validated,
                    ignore_skipped_bars(feed, recent),
                    Span(lagged_bar.price_day, span.last) if lagged_bar else span,
                    days.first,
                    self.last_closed_day,
                    self.daemon.grace_days,
                )
                excused_days = self.list_excused_days(name, days)
                batch.missing_bars = [day for day in batch.missing_bars if day not in excused_days]
                if lagged_bar and move_lagged_bar(batch, lagged_bar, span.first):
                    store_price_day(ledger, name, *lagged_bar)
        inputs.store_inputs(
            ledger,
            through,
            batches,
            rates,
            self.now,
        )
        for name, batch in batches.items():
            feed = self.fetch_result.feeds[name]
            store_bar_sources(ledger, name, batch.bars, feed.sources)
            if feed.exchange_limits is not None:
                store_exchange_limits(ledger, name, batch.bars, feed.exchange_limits)
        stored_feeds = {
            name: feed for name, feed in self.fetch_result.traded_feeds.items() if name in batches
        }
        commit_next_sessions(ledger, stored_feeds, Span(max(start, self._first_unstored_day), through))
        commit_upcoming_sessions(ledger, stored_feeds, through)
        return store_alerts(
            ledger, [*rate_alerts, *(alert for batch in batches.values() for alert in batch.alerts)]
        )

    def store_waiting_alerts(
        self, ledger: Ledger, start: Day, through: Day, until: Day | None
    ) -> list[Alert]:
        """Store and return alerts for the suspect or overdue bars that block a live desk.

        Call inside a transaction.
        """
        last_day = self.last_closed_day if until is None else until
        alerts = []
        for name, days in self._get_traded_spans(start).items():
            validated = self._get_validated_bars(name, days)
            suspect_day = self._find_pending_suspect_day(name, days)
            if (
                suspect_day
                and through < suspect_day <= last_day
                and not validated.bars.select_span(Span(through + 1, suspect_day - 1))
            ):
                suspect_batch = build_suspect_batch(name, validated, suspect_day)
                inputs.store_suspects(ledger, name, suspect_batch)
                alerts += suspect_batch.alerts
        alerts += self.build_stale_alerts(self._get_traded_spans(start), through, last_day)
        alerts.append(build_source_alert(self.fetch_result.feeds | self.fetch_result.series, self.now))
        return store_alerts(ledger, alerts)

    def _get_traded_spans(self, start: Day) -> dict[str, Span]:
        """Return the span of closed days in which the desk trades each instrument."""
        windows = self.windows or dict.fromkeys(self.fetch_result.feeds, Span(start, self.last_closed_day))
        return {
            name: Span(max(window.first, start), min(window.last, self.last_closed_day))
            for name, window in windows.items()
            if name in self.fetch_result.feeds
        }

    def _get_validated_bars(self, name: str, days: Span) -> ValidatedBars:
        if (name, days.first) not in self._validation_cache:
            feed = self.fetch_result.feeds[name]
            recent = self.fetch_result.recent[name]
            split_risk = get_split_risk(self.instruments[name], feed)
            self._validation_cache[name, days.first] = validate_bars(
                feed, recent, self._get_corrections(name), days, split_risk
            )
        return self._validation_cache[name, days.first]

    def _get_corrections(self, name: str) -> list[Correction]:
        commands = (command for command in self.corrections if command.instrument == name)
        return merge_corrections(self.instruments[name].corrections, commands)

    def _check_ambiguities(self, start: Day, through: Day) -> None:
        """Raise `InputError` that lists every ambiguous bar with the entries that resolve it."""
        paragraphs = []
        for name, days in self._get_traded_spans(start).items():
            if select_blocking_ambiguities(self._get_validated_bars(name, days), through):
                feed = self.fetch_result.feeds[name]
                split_risk = get_split_risk(self.instruments[name], feed)
                ambiguities = list_ambiguities(feed, self._get_corrections(name), days, split_risk, through)
                paragraphs += [format_ambiguity(name, ambiguity) for ambiguity in ambiguities]
        if paragraphs:
            heading = (
                "the result depends on ambiguous bars. For each, add one entry to the `corrections` list "
                "in its [instruments.NAME] or [fx.PAIR] table:"
            )
            raise InputError("\n".join([heading, *paragraphs]))

    def _find_pending_suspect_day(self, name: str, span: Span) -> Day | None:
        """Return the day of the latest bar if it starts a run of suspect bars, or None.

        The desk waits as for a missing bar, so that the source or the user can correct it.
        """
        suspect_days = {bar.day for bar in self._get_validated_bars(name, span).suspects}
        if not suspect_days:
            return None
        *earlier_days, latest_day = sorted(
            set(self.fetch_result.feeds[name].bars.select_span(Span(MIN_DAY, span.last)).days.tolist())
        )
        is_run_start = latest_day in suspect_days and suspect_days.isdisjoint(earlier_days[-1:])
        return (
            latest_day if is_run_start and latest_day >= max(span.first, self._first_unstored_day) else None
        )

    def _select_rates(self, ledger: Ledger, start: Day, span: Span) -> tuple[Bars, list[Alert]]:
        """Return the valid cash rates for `span`, and alerts for the others.

        A rate published late takes effect on the span's first day.
        """
        last_stored = inputs.read_last_rate(ledger)
        rates, suspects = validate_rates(self.fetch_result.rates, last_stored)
        traded_span = Span(max(start, span.first), span.last)
        if ledger.kind == "replay":
            check_rates_for_replay(suspects, traded_span)
        alerts = build_rate_alerts(rates, suspects, traded_span)
        rows = rates.get_row_slice(span)
        first_row = max(int(rates.find_latest_rows(np.array([span.first]))[0]), 0)
        # Storing an unchanged rate again would make the day's hash depend on the span boundaries.
        if rates and last_stored and rates["close"][first_row] == last_stored[1]:
            first_row = rows.start
        effective_rates = rates.take_rows(slice(first_row, rows.stop))
        return Bars(np.maximum(effective_rates.days, span.first), effective_rates.columns), alerts


def _add_corrected_close(
    feed: Feed, validated: ValidatedBars, stored_bars: Bars, span: Span
) -> tuple[Feed, ValidatedBars]:
    """Add a bar on the first session of `span` if the source's last bars were withheld and are now resolved.

    Their days are already decided, so without it a position would keep its earlier close until it is sold.
    """
    sessions = feed.hours.get_sessions(span)
    if validated.suspects or not (len(sessions) and feed.bars and stored_bars):
        return feed, validated
    if not stored_bars.days[-1] < feed.bars.days[-1] < span.first:
        return feed, validated
    bar = carry_close_forward(validated, stored_bars, int(sessions[0]))
    return replace(feed, bars=feed.bars.concat_rows(bar)), replace(
        validated, bars=validated.bars.concat_rows(bar)
    )
