"""Validation of a feed: rescaling to the stored prices, corrections, suspect bars and gaps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from paperdesk.adapters.adjustments import rescale_prices
from paperdesk.adapters.base import Ambiguity, Feed
from paperdesk.config.corrections import Correction
from paperdesk.config.instruments import InstrumentSettings
from paperdesk.ingest.corrections import (
    apply_corrections,
    build_ambiguity,
    convert_units,
    find_accepted_bars,
)
from paperdesk.ingest.delistings import find_listing_gaps
from paperdesk.ingest.restatements import OverlapComparison, compare_overlap
from paperdesk.ingest.suspects import CONFIRMING_BARS, Outcome, SplitRisk, SuspectRun, find_suspect_runs
from paperdesk.ledger.inputs import RecentInputs
from paperdesk.market.bars import OHLCV, PRICES, Bars, CorporateAction, Mask, merge_by_day
from paperdesk.market.calendar import MIN_DAY, Day, Days, Span, TradingHours, to_date, to_day

# Nothing is held before the start day, so there a level that lasts this many bars is accepted.
_PERSISTENT_LEVEL_BARS = 20
_MAX_LISTED_AMBIGUITIES = 20


class SuspectBar(NamedTuple):
    day: Day
    contract: str
    open: float
    close: float
    reason: str


@dataclass(frozen=True)
class ValidatedBars:
    bars: Bars
    actions: list[CorporateAction]
    factor: float
    """The factor by which the source's prices were multiplied."""
    suspects: list[SuspectBar]
    rejected_days: list[Day]
    ambiguities: list[tuple[Ambiguity, Span]]
    """Each question about the suspect bars, with the days on which no replay can end without its answer."""


def validate_bars(
    feed: Feed,
    recent: RecentInputs,
    corrections: Sequence[Correction],
    traded_span: Span,
    split_risk: SplitRisk,
) -> ValidatedBars:
    """Return the bars of `feed` that can be traded on, and those that were excluded.

    `traded_span` runs from the instrument's first day on the desk to the last closed day.
    """
    bars, actions = convert_units(
        feed.bars.select_span(Span(MIN_DAY, traded_span.last)), feed.actions, corrections
    )
    # Sources never rescale futures contracts, and a new listing is unrelated to the stored bars.
    is_relisted = recent.is_delisted and (bars.days > recent.bars.days[-1]).any()
    is_comparable = feed.open_days is None and not is_relisted
    factor, mismatch = compare_overlap(bars, recent.bars) if is_comparable else OverlapComparison()
    if mismatch:
        feed = replace(feed, ambiguities=[*feed.ambiguities, mismatch])
    bars, actions = rescale_prices(bars, actions, factor)
    feed_ambiguities, actions = _select_open_ambiguities(feed, actions, recent, corrections, traded_span)
    bars, actions = apply_corrections(bars, actions, corrections)

    reference_bars, is_new = _split_at_stored_bars(bars, recent.bars)
    series = merge_by_day([reference_bars, bars.take_rows(is_new).select_columns(reference_bars.columns)])
    new_actions = [
        action for action in actions if not reference_bars or action.ex_day > reference_bars.days[-1]
    ]
    # Bars from the feed's first open question on are withheld unchecked, since they depend on its answer.
    checked_row_count = len(series)
    if feed_ambiguities:
        checked_row_count = max(int(series.days.searchsorted(feed_ambiguities[0].day)), len(reference_bars))
    checked_bars = series.take_rows(slice(checked_row_count))
    relisting_days = [gap.next_bar_day for gap in find_listing_gaps(feed, recent.bars, traded_span.last)]
    runs = _find_runs(checked_bars, new_actions, corrections, relisting_days, traded_span.first, split_risk)

    reasons = {row: reason for run in runs for row, reason in run.reasons.items()}
    ambiguities = [
        (build_ambiguity(series, run, _has_valid_sibling(series, run, reasons)), span)
        for run in runs
        if (span := _get_undecided_span(series, run, traded_span))
    ]
    ambiguities += [(ambiguity, Span(ambiguity.day, traded_span.last)) for ambiguity in feed_ambiguities]
    if feed_ambiguities:
        reasons |= dict.fromkeys(range(checked_row_count, len(series)), feed_ambiguities[0].reason)
    contracts, opens, closes = series["contract"], series["open"], series["close"]
    suspects = [
        SuspectBar(int(series.days[row]), str(contracts[row]), float(opens[row]), float(closes[row]), reason)
        for row, reason in sorted(reasons.items())
    ]
    if feed_ambiguities and series and checked_row_count == len(series):
        # An action after the last bar has no bar to withhold, so the last close represents it.
        day = max(feed_ambiguities[0].day, int(series.days[-1]) + 1)
        suspects.append(SuspectBar(day, "", np.nan, float(closes[-1]), feed_ambiguities[0].reason))
    rejected_days = [to_day(correction.date) for correction in corrections if correction.reject]
    return ValidatedBars(
        _drop_suspects(bars, suspects), actions, factor, suspects, rejected_days, ambiguities
    )


def list_ambiguities(
    feed: Feed, corrections: Sequence[Correction], span: Span, split_risk: SplitRisk, last_day: Day
) -> list[Ambiguity]:
    """Return the questions that prevent a replay from `span.first` to `last_day`, oldest first.

    An ambiguous jump withholds every later bar, so each is accepted in turn to find the next.
    """
    ambiguities: list[Ambiguity] = []
    while len(ambiguities) < _MAX_LISTED_AMBIGUITIES:
        validated = validate_bars(feed, RecentInputs(), corrections, span, split_risk)
        if not (blocking_ambiguities := select_blocking_ambiguities(validated, last_day)):
            break
        ambiguities.append(blocking_ambiguities[0])
        corrections = [*corrections, Correction(date=to_date(ambiguities[-1].day), accept=True)]
    return ambiguities


def select_blocking_ambiguities(validated: ValidatedBars, last_day: Day) -> list[Ambiguity]:
    """Return the questions whose answers determine the results through `last_day`."""
    return [ambiguity for ambiguity, span in validated.ambiguities if span.first <= last_day <= span.last]


def carry_close_forward(validated: ValidatedBars, stored_bars: Bars, day: Day) -> Bars:
    """Return one estimated bar on `day` that has only the latest valid close."""
    last_bar = (validated.bars or stored_bars).take_rows(slice(-1, None))
    blanks = {name: np.full(1, np.nan) for name in OHLCV if name != "close"}
    return Bars(np.array([day]), last_bar.columns | blanks | {"estimated": np.ones(1)})


def get_split_risk(instrument: InstrumentSettings, feed: Feed) -> SplitRisk:
    if instrument.kind != "equity" or instrument.prices in ("adjusted", "split-adjusted"):
        return SplitRisk.NONE
    return SplitRisk.REPORTED if feed.reports_splits else SplitRisk.UNREPORTED


def find_gaps(bar_days: Days, hours: TradingHours, span: Span, max_holiday_days: float) -> list[list[Day]]:
    """Return the runs of consecutive sessions in `span` that are not in the sorted `bar_days`.

    A run is a holiday, and is omitted, if a bar follows within `max_holiday_days` of its first day.
    """
    sessions = hours.get_sessions(span)
    is_missing = bar_days.searchsorted(sessions) == bar_days.searchsorted(sessions, side="right")
    gaps = []
    for next_row, run in groupby(sessions[is_missing].tolist(), key=bar_days.searchsorted):
        gap = list(run)
        if next_row == len(bar_days) or bar_days[next_row] - gap[0] > max_holiday_days:
            gaps.append(gap)
    return gaps


def _select_open_ambiguities(
    feed: Feed,
    actions: list[CorporateAction],
    recent: RecentInputs,
    corrections: Sequence[Correction],
    traded_span: Span,
) -> tuple[list[Ambiguity], list[CorporateAction]]:
    """Return the feed's open questions in `traded_span`, and the `actions` that remain in effect.

    Those exclude the ambiguous dividends before `traded_span`, and assumed splits that the user replaced.
    """
    if not feed.ambiguities:
        return [], actions
    answered_days = {to_day(entry.date) for entry in corrections} | {
        action.ex_day for action in recent.actions
    }
    unanswered = [ambiguity for ambiguity in feed.ambiguities if ambiguity.day not in answered_days]
    payout_days = {to_day(entry.date) for entry in corrections if entry.dividend}
    excluded_keys = {
        (ambiguity.day, "dividend") for ambiguity in unanswered if ambiguity.day < traded_span.first
    } | {
        (ambiguity.day, "split")
        for ambiguity in feed.ambiguities
        if ambiguity.is_split_assumed and ambiguity.day in payout_days
    }
    return (
        sorted(
            (ambiguity for ambiguity in unanswered if traded_span.first <= ambiguity.day <= traded_span.last),
            key=lambda ambiguity: ambiguity.day,
        ),
        [action for action in actions if (action.ex_day, action.kind) not in excluded_keys],
    )


def _find_runs(
    bars: Bars,
    actions: list[CorporateAction],
    corrections: Sequence[Correction],
    relisting_days: list[Day],
    start: Day,
    split_risk: SplitRisk,
) -> list[SuspectRun]:
    """Return the suspect runs, after accepting corrected bars, new listings and old levels that persisted."""
    is_relisting = np.isin(bars.days, relisting_days)
    is_accepted = find_accepted_bars(bars, corrections) | is_relisting
    while True:
        runs = find_suspect_runs(bars, actions, split_risk=split_risk, is_accepted=is_accepted)
        persistent_row = _find_persistent_level(bars, runs, start)
        if persistent_row is None:
            break
        is_accepted[persistent_row] = True
    # A new listing is no evidence about the last bars of the previous one.
    last_listing_rows = np.flatnonzero(is_relisting & (np.roll(bars.days, 1) >= start)) - 1
    return [
        run._replace(outcome=Outcome.OPEN) if max(run.reasons) in last_listing_rows else run for run in runs
    ]


def _drop_suspects(bars: Bars, suspects: list[SuspectBar]) -> Bars:
    is_valid = np.ones(len(bars), dtype=bool)
    for suspect in suspects:
        rows = bars.get_row_slice(Span(suspect.day, suspect.day))
        is_valid[rows] &= bars["contract"][rows] != suspect.contract
    return bars.take_rows(is_valid)


def _get_undecided_span(series: Bars, run: SuspectRun, traded_span: Span) -> Span | None:
    """Return the days on which a replay cannot end without an answer about `run`, or None."""
    first_day = int(series.days[run.jump.row])
    last_day = int(series.days[max(run.reasons)])
    if run.outcome is Outcome.OPEN:
        is_expired_contract = series["contract"][run.jump.row] and last_day < series.days[-1]
        if not is_expired_contract:
            return Span(first_day, traded_span.last)
    if last_day < traded_span.first:
        return None
    if run.outcome is Outcome.CONFIRMED:
        return Span(first_day, last_day)
    # A shorter run is a bad tick, which the next valid bar has answered.
    return Span(first_day, traded_span.last) if len(run.reasons) >= CONFIRMING_BARS else None


def _has_valid_sibling(series: Bars, run: SuspectRun, reasons: dict[int, str]) -> bool:
    """Return whether another contract has a valid bar on the day of the run's jump."""
    same_day_rows = np.flatnonzero(series.days == series.days[run.jump.row]).tolist()
    return any(row not in reasons for row in same_day_rows)


def _split_at_stored_bars(source_bars: Bars, stored_bars: Bars) -> tuple[Bars, Mask]:
    """Return each contract's last stored close, and a mask of the `source_bars` that follow it."""
    last_rows = {contract: row for row, contract in enumerate(stored_bars["contract"].tolist())}
    is_new = np.ones(len(source_bars), dtype=bool)
    for contract, row in last_rows.items():
        is_new &= (source_bars["contract"] != contract) | (source_bars.days > stored_bars.days[row])
    reference_bars = stored_bars.take_rows(
        np.array(sorted(last_rows.values()), dtype=np.int64)
    ).select_columns(["contract", "close"])
    blank_prices = {name: np.full(len(reference_bars), np.nan) for name in PRICES if name != "close"}
    return reference_bars.assign_columns(blank_prices), is_new


def _find_persistent_level(series: Bars, runs: list[SuspectRun], start: Day) -> int | None:
    """Return the first row of the first run that has `_PERSISTENT_LEVEL_BARS` bars before `start`."""
    for run in runs:
        rows = [*run.reasons]
        if len(rows) >= _PERSISTENT_LEVEL_BARS and series.days[rows[_PERSISTENT_LEVEL_BARS - 1]] < start:
            return rows[0]
    return None
