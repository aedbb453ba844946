"""One instrument's new inputs for a span: bars, corporate actions, missing bars, revisions and alerts."""

from itertools import groupby

import numpy as np

from paperdesk.adapters.base import Feed
from paperdesk.ingest.corrections import format_entries
from paperdesk.ingest.delistings import ListingGap, find_listing_gaps, find_next_session, settle_listing
from paperdesk.ingest.late_actions import find_new_actions, find_revised_actions
from paperdesk.ingest.restatements import PRICE_TOLERANCE
from paperdesk.ingest.validation import SuspectBar, ValidatedBars, find_gaps
from paperdesk.ledger.inputs import InputBatch, RecentInputs
from paperdesk.market.alerts import CLEARED_SUFFIX, Alert, describe_late_bars
from paperdesk.market.bars import Bars, CorporateAction
from paperdesk.market.calendar import MIN_DAY, Day, Span, TradingHours, format_day
from paperdesk.market.rolls import create_empty_chain


def build_input_batch(
    name: str,
    feed: Feed,
    validated: ValidatedBars,
    recent: RecentInputs,
    span: Span,
    start_day: Day,
    last_closed_day: Day,
    grace_days: float,
) -> InputBatch:
    """Return the inputs of instrument `name` to store for `span`.

    The desk trades the instrument from `start_day`. Earlier bars are only history, and are not checked for
    gaps.
    """
    batch = InputBatch(validated.bars.select_span(span))

    def add_alert(day: Day, kind: str, message: str, key: str = "") -> None:
        batch.alerts.append(Alert(format_day(day), "", name, kind, f"{name}: {message}", key=key))

    if validated.factor != 1:
        message = f"the source rescaled the price history; new bars are multiplied by {validated.factor:.4g}"
        add_alert(span.last, "restated", message, key=f"{validated.factor:.4g}")
    listing_gaps = find_listing_gaps(feed, recent.bars, span.last)
    for action in find_new_actions(validated.actions, validated.bars, recent):
        if (day := _find_booking_day(action, batch.bars, listing_gaps, feed.hours, span)) is not None:
            batch.actions.append((action, day))
            if recent.bars and action.ex_day <= recent.bars.days[-1]:
                ex_date = format_day(action.ex_day)
                message = f"the {action.kind} of {ex_date} was reported late"
                add_alert(day, "late", message, key=f"{action.kind} {ex_date}")
    for action, stored_value in find_revised_actions(validated.actions, recent):
        message = (
            f"the source revised the {action.kind} of {format_day(action.ex_day)} from {stored_value:.7g} to "
            f"{action.value:.7g}; the ledger is unchanged"
        )
        add_alert(action.ex_day, "revised", message, key=action.kind)
    for gap in listing_gaps:
        if (last_close := _find_last_close(gap, validated, recent)) is not None:
            batch.actions += settle_listing(
                gap, last_close, validated.actions, recent.actions, feed.hours, span
            )

    batch.revisions = _find_revisions(validated.bars.select_span(Span(MIN_DAY, span.first - 1)), recent)
    if batch.revisions:
        first_date = format_day(batch.revisions[0][0])
        count = len(batch.revisions)
        if all(stored_close is None for _, _, stored_close, _ in batch.revisions):
            change = f"{count} bar(s) {describe_late_bars(first_date)}"
        else:
            change = f"the source revised {count} stored bar(s) from {first_date}"
        add_alert(span.last, "revised", f"{change}; the ledger is unchanged", key=first_date)

    suspects = [bar for bar in validated.suspects if span.first <= bar.day <= span.last]
    batch.suspects += suspects
    traded_span = Span(max(start_day, span.first), span.last)
    suspects_by_day = {bar.day: bar for bar in suspects if bar.day >= start_day}
    valid_days = batch.bars.select_span(traded_span).days
    checked_days = (
        sorted({*valid_days.tolist(), *suspects_by_day}) if suspects_by_day else valid_days[:1].tolist()
    )
    for is_suspect, run in groupby(checked_days, key=suspects_by_day.__contains__):
        day = next(run)
        if is_suspect:
            batch.alerts.append(_build_suspect_alert(name, suspects_by_day[day], validated))
        else:
            message = f"the bar of {format_day(day)} is valid; trading resumes"
            add_alert(day, "suspect-bar" + CLEARED_SUFFIX, message)

    excluded_days = [
        day
        for day in [*suspects_by_day, *validated.rejected_days]
        if traded_span.first <= day <= traded_span.last
    ]
    gaps = _find_missing_days(feed, recent, span, start_day, last_closed_day, grace_days)
    missing_days = {*gaps, *(day for day in excluded_days if day not in batch.bars.days)}
    batch.missing_bars += _exclude_delisted_days(sorted(missing_days), batch, recent)
    return batch


def build_suspect_batch(name: str, validated: ValidatedBars, day: Day) -> InputBatch:
    """Return the suspect bars of a `day` that is not stored yet, so that the user can correct them."""
    suspects = [bar for bar in validated.suspects if bar.day == day]
    return InputBatch(
        create_empty_chain(),
        suspects=[*suspects],
        alerts=[_build_suspect_alert(name, suspects[0], validated)],
    )


def _build_suspect_alert(name: str, bar: SuspectBar, validated: ValidatedBars) -> Alert:
    title = f"{name} {bar.contract}".strip()
    message = f"{title}: the bar of {format_day(bar.day)} is withheld: {bar.reason}; see `paperdesk correct`"
    entries = [
        f"{entry} ({meaning})"
        for ambiguity, span in validated.ambiguities
        if span.first <= bar.day <= span.last
        for entry, meaning in format_entries(ambiguity).items()
    ]
    if entries:
        message += f", or add one entry to the instrument's `corrections`: {' or '.join(entries)}"
    return Alert(format_day(bar.day), "", name, "suspect-bar", message)


def _find_booking_day(
    action: CorporateAction, new_bars: Bars, listing_gaps: list[ListingGap], hours: TradingHours, span: Span
) -> Day | None:
    """Return the day of the first new bar from the ex-date on, or of an earlier delisting, or None."""
    row = new_bars.days.searchsorted(action.ex_day)
    days = new_bars.days[row : row + 1].tolist()
    for gap in listing_gaps:
        if action.ex_day <= gap.last_bar_day:
            days.append(find_next_session(hours, max(gap.delisting_day, span.first)))
        elif action.ex_day < gap.next_bar_day:
            # `settle_listing` books the actions after a listing's last bar.
            return None
    return min((day for day in days if day <= span.last), default=None)


def _find_last_close(gap: ListingGap, validated: ValidatedBars, recent: RecentInputs) -> float | None:
    """Return the last valid close before `gap`, or None while a later, withheld bar may contradict it."""
    earlier_span = Span(MIN_DAY, gap.last_bar_day)
    closes = {
        int(bars.days[-1]): float(bars["close"][-1])
        for bars in (validated.bars.select_span(earlier_span), recent.bars.select_span(earlier_span))
        if bars
    }
    if not closes:
        return None
    # `recent.revised` also has the withheld bars that the source no longer serves.
    withheld_days = {bar.day for bar in validated.suspects} | {day for day, _ in recent.revised}
    unresolved_days = withheld_days - set(validated.rejected_days)
    is_contradicted = any(max(closes) < day < gap.next_bar_day for day in unresolved_days)
    return None if is_contradicted else closes[max(closes)]


def _exclude_delisted_days(days: list[Day], batch: InputBatch, recent: RecentInputs) -> list[Day]:
    """Return `days` without those from a delisting until the next bar, on which no bar is expected."""
    actions = [*recent.actions, *(action for action, _ in batch.actions)]
    bar_days = np.concatenate([recent.bars.days[-1:], batch.bars.days])
    for action in actions:
        if action.kind == "delisting":
            relisting_days = bar_days[bar_days > action.ex_day][:1]
            days = [day for day in days if day < action.ex_day or (day >= relisting_days).any()]
    return days


def _find_missing_days(
    feed: Feed, recent: RecentInputs, span: Span, start_day: Day, last_closed_day: Day, grace_days: float
) -> list[Day]:
    """Return the sessions in `span` for which the source has no bar."""
    days = feed.bars.days if feed.open_days is None else feed.open_days
    last_stored_days = recent.bars.days[-1:]
    # Use the feed's days, which include suspect bars: those are not stored, but are not gaps.
    bar_days = np.concatenate(
        [last_stored_days, days[(days > last_stored_days.max(initial=MIN_DAY)) & (days <= last_closed_day)]]
    )
    if not len(bar_days):
        return []
    # In a file, a gap that ends within the grace period is a holiday.
    max_holiday_days = grace_days if feed.has_implicit_holidays else 0
    gaps = find_gaps(
        bar_days, feed.hours, Span(max(int(bar_days[0]), start_day), span.last), max_holiday_days
    )
    return [day for gap in gaps for day in gap if day >= span.first]


def _find_revisions(source_bars: Bars, recent: RecentInputs) -> list[tuple[Day, str, float | None, float]]:
    """Return (day, contract, stored close, source close) for each newly revised bar."""

    def index_closes(bars: Bars) -> dict[tuple[Day, str], float]:
        keys = zip(bars.days.tolist(), bars["contract"].tolist(), strict=True)
        return dict(zip(keys, bars["close"].tolist(), strict=True))

    stored_closes = index_closes(recent.bars)
    oldest_day = recent.bars.days[0] if recent.bars else MIN_DAY
    return [
        (*key, stored_closes.get(key), close)
        for key, close in index_closes(source_bars.take_rows(source_bars.days >= oldest_day)).items()
        if key not in recent.revised and abs(stored_closes.get(key, 0) / close - 1) > PRICE_TOLERANCE
    ]
